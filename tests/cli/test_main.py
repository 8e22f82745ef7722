import re
import subprocess
import sys

import pytest

from truemesh.cli.flags import recipe_overrides, with_dashes
from truemesh.cli.main import build_parser
from truemesh.run.recipe import recipe_keys
from truemesh.run.recipe_file import read_recipe


def test_help_lists_every_key_and_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "truemesh", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(with_dashes(f"--{key}") in result.stdout for key in recipe_keys())
    assert not re.search(r"\| +(torch|transformers)$", result.stderr, re.MULTILINE)


def test_a_recipe_is_read_before_torch_is_imported():
    code = "import sys, truemesh.cli.commands; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--data.seq-len 512 --mesh.dp_shard=2", {"data.seq_len": 512, "mesh.dp_shard": 2}),
        ("--data.pack False --mesh.sequence-parallel", {"data.pack": False, "mesh.sequence_parallel": True}),
        ("--data.no-shuffle --out 007", {"data.shuffle": False, "out": "007"}),
        ("--data.train a_b.txt 1 --data.train c", {"data.train": ["a_b.txt", "1", "c"]}),
        ('--data.train ["a","b"] --optim.betas .8 0.9', {"data.train": ["a", "b"], "optim.betas": [0.8, 0.9]}),
        ('--optim.groups {match="*",lr=1e-4}', {"optim.groups": [{"match": "*", "lr": 1e-4}]}),
    ],
)
def test_flags(flags, expected):
    assert recipe_overrides(build_parser().parse_args(["train", *map(with_dashes, flags.split())])) == expected


def test_a_flag_wins_over_the_file(tmp_path):
    (tmp_path / "r.toml").write_text('[train]\nsteps = 5\nbatch = 4\n[data]\ntrain = "a.txt"', encoding="utf-8-sig")
    recipe = read_recipe(tmp_path / "r.toml", {"train.steps": 7})
    assert (recipe.train.steps, recipe.train.batch, recipe.data.train[0].path) == (7, 4, "a.txt")


@pytest.fixture
def refusal(truemesh, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("truemesh.api.process.LocalRanks", None)  # bad input must not get as far as starting ranks

    def message(*arguments):
        output = truemesh(*arguments, status=2)
        assert not output.out
        assert not (tmp_path / "runs").exists()
        return output.err

    return message


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train --train.step 5", "Unknown key train.step. Did you mean train.steps?"),
        ("train --lr 1", "Did you mean optim.lr?"),
        ("train --train.steps many", "train.steps should be a valid integer, not 'many'"),
        ("train --mesh.tp 0", "mesh.tp should be greater than or equal to 1"),
        ("train --optim.lr nan", "optim.lr should be a finite number"),
        ("train --train.dtype half", "'bfloat16', 'float32' or 'float64'"),
        ("train --train.steps", "expected one argument"),
        ("train absent.toml", "absent.toml"),
        ("train --data.train absent.jsonl", "No data file matches absent.jsonl"),
        ("train --data.validation absent.jsonl", "No data file matches absent.jsonl"),
        ('train --optim.groups {match="embed"}', "matches no parameter"),
        ("train --out /dev/null/run", "Choose another --out"),
        ("eval", "data.validation"),
        ("export absent dest", "no folder absent"),
        ("export . dest", "holds no checkpoint"),
        ("trian", "invalid choice"),
    ],
)
def test_bad_arguments(refusal, arguments, cause):
    assert cause in refusal(*arguments.split())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[mesh]\ndp_shrad = 2", "r.toml: Unknown key mesh.dp_shrad. Did you mean mesh.dp_shard?"),
        ("[optimizer]\nlr = 1", "Did you mean optim?"),
        ("[train]\nseq_len = 8", "Did you mean data.seq_len?"),
        ('[optim]\ngroups = [{match = "*", rl = 1}]', "Unknown key optim.groups.rl"),
        ("[optim]\ngroups = [{lr = 1}]", "optim.groups.match is missing"),
        ("[train]\nsteps = true", "train.steps should be a valid integer"),
        ('model = "llama-tiny"', "model should be a table"),
        ("[train\n", "line 1"),
        ('"\\u001b[31m" = 1', "\\x1b[31m"),
    ],
)
def test_bad_recipes(refusal, tmp_path, text, cause):
    (tmp_path / "r.toml").write_text(text)
    assert cause in refusal("train", "r.toml")


@pytest.mark.parametrize("flags", ["--mesh.tp 8", "--mesh.tp 5", "--mesh.dp-shard 3", "--train.micro-batch 3"])
def test_an_impossible_layout_comes_with_one_that_works(refusal, flags):
    from truemesh.run.resolving import resolve

    advice = refusal("train", "--model.name", "llama-tiny", *flags.split()).partition("This would work: ")[2]
    for fix in advice.strip(".\n").split(", or "):
        assert fix.startswith("--")
        overrides = recipe_overrides(build_parser().parse_args(["train", *flags.split(), *fix.split()]))
        assert resolve(read_recipe(None, overrides))[0].train.micro_batch
