"""`verify` reads the recipe's own data, at the true length of a row."""

import json

import numpy as np
import pytest

from tests.check.test_verify import instead
from tests.data.megatron import write_megatron
from tests.fixtures import write_jsonl
from truemesh.data import mixture, packing, token_rows
from truemesh.data.rows import Rows
from truemesh.run import data
from truemesh.run.recipe_file import read_recipe
from truemesh.run.resolving import resolve_any_batch
from truemesh.verifier import own_data
from truemesh.verifier.gaps import NotCovered
from truemesh.verifier.own_data import fault_in_data
from truemesh.verifier.verify import verify

END = 256


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("own"), np.random.default_rng(0)
    documents = [[*draw.integers(END, size=size).tolist(), END] for size in draw.choice([0, 1, 9, 31, 32, 70], 200)]
    flat = np.concatenate(documents).astype(np.uint16)
    np.save(folder / "flat.npy", flat)
    np.save(folder / "endless.npy", flat % END)
    flat.tofile(folder / "raw.bin")
    for width in (10, 33, 50):
        np.save(folder / f"rows{width}.npy", flat[: len(flat) // width * width].reshape(-1, width))
    (folder / "ids.jsonl").write_text("".join(json.dumps({"input_ids": each}) + "\n" for each in documents))
    return {path.stem: str(path) for path in folder.iterdir()} | {
        "raw": {"path": str(folder / "raw.bin"), "dtype": "uint16"},
        "megatron": write_megatron(folder / "indexed", [[], *documents], sentence=7),
    }


def fault(tmp_path, train, **keys):
    own = {f"data.{key}": value for key, value in keys.items()}
    recipe = read_recipe(None, {"model.name": "llama-tiny", "data.seq_len": 32, "data.train": train} | own)
    return fault_in_data(*resolve_any_batch(recipe)[:2], tmp_path)


@pytest.mark.parametrize("hold_out", [0.0, 0.1])
@pytest.mark.parametrize("kind", ["flat", "endless", "raw", "rows10", "rows33", "rows50", "megatron", "ids"])
def test_sound_rows_pass(files, tmp_path, kind, hold_out):
    for pack in [True] if kind in ("flat", "endless", "raw") else [True, False]:
        assert fault(tmp_path, [files[kind]], hold_out=hold_out, pack=pack) is None


def test_held_rows_that_are_trained_on(files, tmp_path, monkeypatch):
    def spans(real, shard, share):
        kept, held = real(shard, share)
        return kept, held._replace(start=0, stop=held.stop - held.start)

    instead(monkeypatch, token_rows, "_spans", spans)
    assert "more often than the data does" in fault(tmp_path, [files["flat"]], hold_out=0.1)


def test_a_cut_that_misses_a_documents_start(files, tmp_path, monkeypatch):
    def spans(real, shard, share):
        kept, held = real(shard, share)
        return kept._replace(stop=kept.stop - 2), held._replace(start=held.start - 2)

    instead(monkeypatch, token_rows, "_spans", spans)
    assert " of the data's " in fault(tmp_path, [files["flat"]], hold_out=0.1)


def test_held_rows_that_stop_short(files, tmp_path, monkeypatch):
    monkeypatch.setattr(token_rows, "MOST_HELD_ROWS", 5)
    instead(monkeypatch, token_rows.TokenRows, "_window", lambda real, own, at: real(own, at // (1 + own.is_held)))
    assert "not spread over all" in fault(tmp_path, [files["flat"]], hold_out=0.1)


def test_lost_tails(files, tmp_path, monkeypatch):
    instead(monkeypatch, packing, "cut_documents", lambda real, *given, keep_tails: real(*given, False))
    assert " of the data's " in fault(tmp_path, [files["ids"]])


def test_epochs_reach_their_last_rows(files, tmp_path, monkeypatch):
    keys = {"model.name": "llama-tiny", "data.seq_len": 32, "data.train": [files["ids"]], "train.epochs": 1.5}
    settings, source, _ = resolve_any_batch(read_recipe(None, keys))
    assert fault_in_data(settings, source, tmp_path) is None
    instead(monkeypatch, type(settings), "steps_for", lambda real, *given: real(*given) - 1)
    assert "train.epochs = 1.5 asks for" in fault_in_data(settings, source, tmp_path)


def test_an_epoch_has_the_sources_that_come_in_later(files, tmp_path, monkeypatch):
    weights = {"flat": 1, "ids": {"0": 0, "2": 1}, "endless": 0}
    train = [{"path": files[kind], "weight": weight} for kind, weight in weights.items()]
    keys = {"model.name": "llama-tiny", "data.seq_len": 32, "data.train": train, "train.epochs": 1}
    settings, source, _ = resolve_any_batch(read_recipe(None, keys))
    assert fault_in_data(settings, source, tmp_path) is None
    monkeypatch.setattr(Rows, "__len__", lambda rows: len(rows.parts[0]))
    assert "train.epochs = 1 asks for" in fault_in_data(settings, source, tmp_path)


def test_sources_without_weights_give_each_row_once(files, tmp_path, monkeypatch):
    train = [files["rows10"], files["ids"]]
    assert fault(tmp_path, train, pack=False) is None
    instead(monkeypatch, Rows, "of", lambda real, *parts: real(*parts, weights=[1] * len(parts)))
    assert "each row of the sources once" in fault(tmp_path, train, pack=False)


def test_epochs_in_one_order(files, tmp_path, monkeypatch):
    instead(monkeypatch, token_rows, "permuted", lambda real, index, count, seed, _: real(index, count, seed))
    assert "Two epochs" in fault(tmp_path, [files["flat"]])


def test_a_mixture_gives_its_weights(files, tmp_path, monkeypatch):
    train = [{"path": files["flat"], "weight": {"0": 1, "500": 0, "600": 3}}, {"path": files["ids"], "weight": 2}]
    assert fault(tmp_path, train) is None
    monkeypatch.setattr(data, "turns_of", lambda weights: mixture.turns_of([each**2 for each in weights]))
    assert "its weight asks for" in fault(tmp_path, train)


def test_a_short_runs_weights_are_not_rounded(files, tmp_path, monkeypatch):
    train = [{"path": files["flat"], "weight": 0.58}, {"path": files["ids"], "weight": 0.42}]
    keys = {"model.name": "llama-tiny", "data.seq_len": 32, "data.train": train, "train.steps": 4, "train.batch": 4}
    settings, source, _ = resolve_any_batch(read_recipe(None, keys))
    assert fault_in_data(settings, source, tmp_path) is None
    monkeypatch.setattr(data, "turns_of", lambda weights: dict.fromkeys(range(len(weights)), 1))
    assert fault_in_data(settings, source, tmp_path).startswith("With 1,000 steps for each")


def test_examples_that_an_epoch_lacks(tmp_path, monkeypatch):
    rows = [{"prompt": f"Ask {number}", "chosen": "Good", "rejected": "Bad"} for number in range(20)]
    keys = {"task": "dpo", "model.name": "llama-tiny", "data.seq_len": 32, "data.hold_out": 0.2}
    keys |= {"data.train": str(write_jsonl(tmp_path / "pairs.jsonl", rows))}
    settings, source, _ = resolve_any_batch(read_recipe(None, keys))
    assert fault_in_data(settings, source, tmp_path) is None
    instead(
        monkeypatch, packing.Packing, "pieces_of", lambda real, own, at: real(own, 0 if own.seed is not None else at)
    )
    assert "each example once" in fault_in_data(settings, source, tmp_path)


def test_a_short_runs_weights_change_on_time(files, tmp_path, monkeypatch):
    train = [{"path": files["flat"], "weight": {"0": 2, "2": 1}}, {"path": files["ids"], "weight": 1}]
    keys = {"model.name": "llama-tiny", "data.seq_len": 32, "data.train": train, "train.steps": 4, "train.batch": 4}
    settings, source, _ = resolve_any_batch(read_recipe(None, keys))
    assert fault_in_data(settings, source, tmp_path) is None
    instead(monkeypatch, data, "phases_of", lambda real, changes: real((2 * row, turns) for row, turns in changes))
    assert fault_in_data(settings, source, tmp_path).startswith("With 1,000 steps for each")


def test_what_is_too_large_is_named(files, tmp_path, monkeypatch):
    monkeypatch.setattr(own_data, "_MOST_TOKENS", 100)
    with pytest.raises(NotCovered, match=r"flat\.npy has each target once"):
        fault(tmp_path, [files["flat"]])
    monkeypatch.setattr(own_data, "_MOST_BYTES", 1024)
    with pytest.raises(NotCovered, match="more than 1 KiB to tokenise"):
        fault(tmp_path, [files["ids"]])


def test_data_that_cannot_be_read_is_not_covered(deep_model, tmp_path):
    verdict = verify(read_recipe(None, deep_model | {"data.train": str(tmp_path / "none.jsonl")}))
    assert verdict.first_difference is None
    assert len(verdict.not_covered) == 1 and "none.jsonl" in verdict.not_covered[0]
