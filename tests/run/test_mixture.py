import json
import random
from contextlib import ExitStack

import numpy as np
import pytest

from tests.fixtures import write_jsonl
from truemesh.data.mixture import phases_of, turns_of
from truemesh.run.job import prepare_training
from truemesh.run.mixture import _turns_of_an_older_run
from truemesh.run.recipe_file import read_recipe


def as_released(turns):
    parts, own = np.repeat(np.arange(len(turns)), turns), np.concatenate([np.arange(count) for count in turns])
    return np.stack([parts, own], 1)[np.argsort((own + 0.5) / np.array(turns)[parts], kind="stable")]


def random_weights(draw):
    choose = draw.choice([lambda: draw.randint(1, 4), draw.random, lambda: 10 ** draw.uniform(-7, 0)])
    return [choose() for _ in range(draw.choice([1, 2, 3, 7, 40]))]


@pytest.mark.parametrize("seed", range(6))
def test_steady_weights_give_the_rows_of_the_release(seed):
    draw = random.Random(seed)
    turns = turns_of(random_weights(draw))
    expected, (phase,) = as_released([*turns.values()]), phases_of([(0, turns)])
    for index in [*range(50), *range(4070, 4130), *range(len(expected) - 50, len(expected) + 50)]:
        rounds, place = divmod(index, len(expected))
        part, turn = expected[place]
        assert phase.find(index) == (part, rounds * turns[part] + turn)


def test_the_turns_of_an_older_run_are_found_from_its_shares():
    draw = random.Random(0)
    for _ in range(150):
        turns = turns_of(random_weights(draw))
        shares = ", ".join(f"{each / sum(turns.values()):.4%}" for each in turns.values())
        assert _turns_of_an_older_run(shares, [*turns.values()]) == [*turns.values()]
        if len(turns) < 4 and max(turns.values()) < 0.7 * sum(turns.values()):
            found = _turns_of_an_older_run(shares, [0] * len(turns))
            assert phases_of([(0, dict(enumerate(found)))]) == phases_of([(0, turns)])


def test_each_part_gives_its_rows_in_order_through_any_changes():
    draw = random.Random(0)
    starts = [0, *sorted(draw.sample(range(1, 20_000), 12))]
    phases = phases_of((at, turns_of([draw.choice([0, 1, 2.5]), draw.random(), draw.choice([0, 3])])) for at in starts)
    counts = [0, 0, 0]
    for phase, stop in zip(phases, [*(each.start for each in phases[1:]), 21_000], strict=True):
        for part, own in map(phase.find, range(phase.start, stop)):
            assert own == counts[part]
            counts[part] += 1
    assert min(counts) > 1000


def test_parts_of_billions_of_rows_need_no_table():
    (phase,) = phases_of([(0, {0: 10**10 + 1, 1: 7})])
    assert phase.given(10**10 + 8) == {0: 10**10 + 1, 1: 7}
    assert phase.given(10**10 + 7) == {0: 10**10, 1: 7}


@pytest.fixture
def mixed(awkward, tmp_path):
    """Keys for a mixture of these weights, by source. A row's first two tokens are its source and its number."""
    for source in range(3):
        write_jsonl(tmp_path / f"{source}.jsonl", [{"input_ids": [source, row, 9]} for row in range(40)])

    def keys(weights, out, steps, **more):
        entries = [{"path": str(tmp_path / f"{source}.jsonl"), "weight": each} for source, each in weights.items()]
        own = {"data.train": entries, "data.pack": False, "optim.schedule": "constant", "optim.warmup": 0}
        return awkward() | own | {"out": str(tmp_path / out), "train.steps": steps} | more

    return keys


def rows_of(keys):
    with ExitStack() as held:
        job = prepare_training(read_recipe(None, keys), held)
    return [tuple(job.rows[index][0].tokens[:2].tolist()) for index in range(8 * keys["train.steps"])]


def test_changes_on_resumes_give_the_rows_of_the_same_changes_planned(truemesh, mixed, tmp_path):
    plan = {2: {"3": 1}, 0: {"0": 3, "2": 1, "3": 0}, 1: 1}
    told = truemesh("train", keys=mixed(plan, "planned", 5)).err
    assert told.count("Mix    after step") == 2 and "Mix    after step 3: 50.0%" in told
    truemesh("train", keys=mixed({0: 3, 1: 1}, "edited", 1))
    assert "Mix " not in truemesh("train", keys=mixed({1: 2, 0: 6}, "edited", 2)).err
    assert "Mix    after step 2: 50.0%" in truemesh("train", keys=mixed({0: 1, 1: 1}, "edited", 3)).err
    refused = truemesh("train", keys=mixed({2: 1, 1: 1}, "edited", 4), status=2).err
    assert "0.jsonl is gone" in refused and "weight = 0" in refused
    truemesh("train", keys=mixed({2: 1, 0: 0, 1: 1}, "edited", 4))
    assert "Mix " not in truemesh("train", tmp_path / "edited/recipe.toml", "--train.steps", 5).err

    planned, edited = (
        [json.loads(line)["loss"] for line in (tmp_path / run / "metrics.jsonl").read_text().splitlines()]
        for run in ("planned", "edited")
    )
    assert planned == edited
    rows = rows_of(mixed({2: 1, 0: 0, 1: 1}, "edited", 5))
    assert rows == rows_of(mixed(plan, "planned", 5))
    assert len(set(rows)) == 40
    assert [[[source for source, _ in rows[at : at + 8]].count(n) for n in range(3)] for at in range(0, 40, 8)] == [
        *[[6, 2, 0]] * 2,
        [4, 4, 0],
        *[[0, 4, 4]] * 2,
    ]
