"""How the engine treats its caller: wrong calls, lost ranks, second passes, and the ways that it can be run."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F

from tests import fixtures
from tests.api.engines import ROWS, assert_close, engine_on, exercise, of_a_row, ranking
from tests.processes import alive, wait_until
from truemesh import Engine, InputError, RunError
from truemesh.checkpoint import saving
from truemesh.layers import Embedding, Experts, Head, Layer, Model, MoE, Router, normal


class Boom(Exception):
    pass


def boom(*_):
    raise Boom


def late_boom(logprobs, index):
    """After some micro-batches have had their backward."""
    return boom() if index == len(ROWS) - 1 else logprobs.sum()


def wrong_calls(engine):
    call, row = engine.forward_backward, ROWS[0]
    yield InputError, r"rows\[1\]: token 999", lambda: call([row, {"input_ids": [1, 999]}])
    yield InputError, r"rows\[0\]: the row's keys are txt", lambda: engine.logprobs([{"txt": "a"}])
    yield InputError, r"rows\[0\] is text, but the model has no tokenizer", lambda: call([{"text": "a"}])
    yield InputError, r"rows\[0\] has 25 tokens", lambda: call([{"input_ids": [1] * 25}])
    yield InputError, r"rows\[1\] is empty", lambda: call([row, {"input_ids": []}])
    yield InputError, "must be a list", lambda: call(row)
    yield InputError, "no target", lambda: call([])
    yield InputError, "no target", lambda: call([{"input_ids": [1, 2], "labels": [1, -100]}])
    yield InputError, "must be a function", lambda: call(ROWS, loss="dpo")
    yield InputError, "not both", lambda: call(ROWS, loss=ranking, row_loss=of_a_row)
    for rows in (ROWS, ROWS[:1]):
        yield Boom, None, lambda rows=rows: call(rows, loss=boom)
    yield Boom, None, lambda: call(ROWS, row_loss=late_boom)
    yield InputError, "scalar .* shape", lambda: call(ROWS, loss=torch.cat)
    yield InputError, "scalar .* 1.5", lambda: call(ROWS, row_loss=lambda *_: 1.5)
    yield InputError, "no gradient", lambda: call(ROWS, loss=lambda rows: ranking(rows).detach())
    yield InputError, "No row's loss has a gradient", lambda: call(ROWS, row_loss=lambda row, _: row.sum().detach())
    yield InputError, "not finite", lambda: call(ROWS, loss=lambda rows: ranking(rows) * torch.nan)
    yield InputError, "in another call", lambda: call(ROWS, loss=lambda _: engine.logprobs(ROWS))
    yield InputError, "dtype must be", lambda: engine.export("nowhere", dtype="int8")


@pytest.mark.parametrize("layout", ["", "dp_shard=2,tp=2", "pp=2,ep=2,cp=2"])
def test_a_wrong_call_changes_nothing(awkward, layout):
    name, keys = awkward("deepseek")["model.name"], {"moe.aux_loss": 0.1, "moe.bias_rate": 0.02}
    with engine_on(name, **keys) as clean, engine_on(name, layout, **keys) as engine:
        with pytest.raises(InputError, match="no gradient to apply"):
            engine.step()
        for each in (clean, engine):
            each.forward_backward(ROWS[:5])
        for kind, message, wrong in wrong_calls(engine):
            with pytest.raises(kind, match=message):
                wrong()
        assert_close((engine.step(), dict(engine.weights())), (clean.step(), dict(clean.weights())))
        with pytest.raises(InputError, match="no gradient to apply"):
            engine.step()
    engine.close()
    for late in (engine.step, engine.weights, engine.save, lambda: engine.logprobs(ROWS)):
        with pytest.raises(InputError, match="closed"):
            late()


def test_rows_as_in_files_and_as_tokenizers_give_them(truemesh, tmp_path):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    rows = [{"text": "ab"}, {"messages": chat}, {"prompt": "Q", "completion": "A"}, {"input_ids": [5]}]
    data = fixtures.write_jsonl(tmp_path / "rows.jsonl", rows)
    dumped = json.loads(truemesh("data", "--dump", "--json", "--data.train", data).out)["dump"]
    with engine_on("llama-tiny", **{"data.seq_len": 64}) as engine, torch.no_grad():
        logprobs = engine.logprobs(rows)
        assert [len(row) for row in logprobs] == [2, 6, 2, 0]
        for form in (list, tuple, np.array, torch.tensor, lambda ids: list(np.array(ids))):
            assert_close(engine.logprobs({key: form(ids) for key, ids in row.items()} for row in dumped), logprobs, 0)
        assert engine.logprobs([]) == []
        assert engine.forward_backward(rows) == pytest.approx(-torch.cat(logprobs).mean().item())


def test_a_save_never_mixes_two_runs(awkward, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with engine_on("llama-tiny") as first:
        first.forward_backward(ROWS)
        first.step()
        first.save()
    with engine_on("llama-tiny") as second:
        second.forward_backward(ROWS)
        assert second.step()["step"] == 1, "the default folder was resumed"
        with pytest.raises(InputError, match="not this engine's"):
            second.save()
        second.save("elsewhere")
        tensors = second.weights()
        next(tensors)
        second.forward_backward(ROWS)
        second.step()
        with pytest.raises(InputError, match="has taken a step"):
            next(tensors)
    with pytest.raises(InputError, match="another model"):
        engine_on(awkward()["model.name"], out="elsewhere")
    with pytest.raises(InputError, match=r"Did you mean mesh\.tp"):
        Engine(train={"tp": 2})


class Noisy(Layer):
    """Drops features before it routes, and notes each forward in a file."""

    def __init__(self, mesh):
        super().__init__(mesh)
        init = normal(0.5)
        self.moe = MoE(
            mesh, Router(mesh, 8, experts=4, top_k=2, init=init), Experts(mesh, 8, experts=4, hidden=4, init=init)
        )

    def forward(self, x, batch):
        if self.training and (path := os.environ.get("FORWARDS")):
            with Path(path).open("a") as file:
                file.write(".")
        return x + self.moe(F.dropout(x, 0.5, self.training), batch)


def noisy(mesh, small):
    units = {"embed": Embedding(mesh, 67, 8, normal(1)), "a": Noisy(mesh), "b": Noisy(mesh)}
    return Model(units | {"head": Head(mesh, 67, 8, normal(1))}, 67)


@pytest.mark.parametrize("layout", ["", "pp=2,dp_shard=2,schedule=interleaved"])
def test_a_second_pass_repeats_the_first_and_a_sum_needs_none(tmp_path, monkeypatch, layout):
    def run(**loss):
        monkeypatch.setenv("FORWARDS", str(path := tmp_path / "".join(["forwards", *loss])))
        with engine_on(f"{__name__}:noisy", layout, **{"moe.aux_loss": 0.1, "moe.bias_rate": 0.02}) as engine:
            engine.forward_backward(ROWS)
            path.write_text("")
            seen = engine.forward_backward(ROWS, **loss), engine.step(), dict(engine.weights())
            assert_close(engine.logprobs(ROWS), engine.logprobs(ROWS), 0)
        return seen, len(path.read_text())

    in_two, forwards = run(loss=lambda rows: sum(map(of_a_row, rows, range(len(rows)))))
    in_one, fewer = run(row_loss=of_a_row)
    assert_close(in_two, in_one)
    assert forwards == 2 * fewer == 2 * run()[1]


class Wrapping(Head):
    def forward(self, x, batch):
        return super().forward(x, batch) + 1


def wrapping(mesh, small):
    return Model({"embed": Embedding(mesh, 67, 8, normal(1)), "head": Wrapping(mesh, 67, 8, normal(1))}, 67)


def test_a_head_that_may_add_to_its_result_gives_no_logprobs():
    with engine_on(f"{__name__}:wrapping") as engine:
        assert engine.forward_backward(ROWS) > 0
        with pytest.raises(InputError, match="need a Head"):
            engine.logprobs(ROWS)


@pytest.mark.parametrize("moment", ["between calls", "in the loss"])
def test_a_rank_that_dies_is_an_exception(awkward, moment):
    before = set(psutil.Process().children(recursive=True))
    with engine_on(awkward()["model.name"], "pp=2") as engine:
        ranks = sorted(set(psutil.Process().children(recursive=True)) - before, key=lambda each: each.pid)

        def kill(logprobs):
            ranks[1].kill()
            return ranking(logprobs)

        if moment == "between calls":
            ranks[1].kill()
        with pytest.raises(RunError, match="Rank 1 was killed by signal 9"):
            engine.forward_backward(ROWS, loss=kill)
        assert not any(map(alive, ranks))
        with pytest.raises(RunError, match="have been stopped"):
            engine.logprobs(ROWS)


@pytest.mark.parametrize("layout", ["", "dp_shard=2"])
def test_a_loss_may_have_parameters_of_its_own(layout):
    own = torch.zeros((), dtype=torch.float64, requires_grad=True)
    with engine_on("llama-tiny", layout) as engine:
        scale = own.exp()
        with pytest.raises(Boom):
            engine.forward_backward(ROWS, row_loss=lambda *row: scale * late_boom(*row))
        assert own.grad is None
        loss = engine.forward_backward(ROWS, row_loss=lambda row, _: scale * row.sum())
    assert own.grad.item() == pytest.approx(loss)


def test_the_callers_modes_change_nothing():
    def run():
        with engine_on("examples.long_skip:build", **{"train.dtype": "float32"}) as engine:
            return engine.logprobs(ROWS), engine.forward_backward(ROWS, loss=ranking), engine.step()

    plain = run()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
            swayed = run()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(swayed, plain, 0)


def test_ctrl_c_in_a_save_and_a_change_of_folder_lose_nothing(tmp_path, monkeypatch):
    write = saving.write_pieces
    monkeypatch.chdir(tmp_path)
    with engine_on("llama-tiny", out="run") as engine:
        monkeypatch.chdir(tmp_path.parent)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(saving, "write_pieces", lambda *rest: os.kill(os.getpid(), signal.SIGINT) or write(*rest))
            engine.save()
        engine.forward_backward(ROWS)
        engine.step()
        engine.save()
    assert len(list((tmp_path / "run/checkpoints").iterdir())) == 2


def test_ctrl_c_leaves_the_engine_of_use(awkward):
    def interrupted(logprobs):
        signal.raise_signal(signal.SIGINT)
        return ranking(logprobs)

    with engine_on(awkward()["model.name"], "dp_shard=2") as engine:
        with pytest.raises(KeyboardInterrupt):
            engine.forward_backward(ROWS, loss=interrupted)
        assert engine.step()["step"] == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_train_stops_when_asked_and_goes_on(truemesh, awkward, tmp_path, ranks):
    from truemesh import train

    keys, lines = awkward() | {"mesh.dp_shard": ranks, "train.steps": 4}, []
    result = train(**keys, out=tmp_path / "run", on_step=lambda line: lines.append(line) or np.True_)
    assert (result["steps"], result["loss"], result["ranks"]) == (1, lines[0]["loss"], ranks)
    with pytest.raises(Boom):
        train(tmp_path / "run/recipe.toml", on_step=boom)
    assert (tmp_path / "run/checkpoints/step-00000002").exists()
    result = train(tmp_path / "run/recipe.toml", optim={"betas": (0.9, 0.95)}, on_step=len)
    whole = json.loads(truemesh("train", "--json", "--out", tmp_path / "whole", keys=keys).out)
    assert result == whole | {"out": str(tmp_path / "run")}


def script(folder, text):
    (path := folder / "script.py").write_text(textwrap.dedent(text))
    return path


def run(*arguments, cwd):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return re.sub(r"(?m)^\[Gloo\] Rank \d+ is connected .*\n", "", done.stdout)  # which torch 2.9 prints


def test_the_example_learns(pytestconfig, tmp_path):
    example = pytestconfig.rootpath / "examples/own_loss.py"
    losses = [float(line.split()[-1]) for line in run(example, cwd=tmp_path).splitlines()]
    assert len(losses) == 10 and losses[-1] < losses[0] / 2
    assert len(example.read_text().splitlines()) < 40
    assert not list(tmp_path.iterdir())


def test_the_callers_process_is_left_as_it_was(tmp_path):
    text = """
        import os, signal, sys
        import psutil, torch, torch._dynamo, torch._functorch.config, torch._inductor.config

        def state():
            configs = torch._dynamo.config, torch._functorch.config, torch._inductor.config
            return {
                **os.environ,
                **{(each, key): repr(value) for each in configs for key, value in each.get_config_copy().items()},
                **{("F", name): value for name, value in vars(torch.nn.functional).items() if name[0] != "_"},
                "random": torch.get_rng_state().tolist(),
                "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
                "denormals": sys.float_info.min / 2,
                "group": torch.distributed.is_initialized(),
                "mm": torch._C._dispatch_dump("aten::mm"),
                "path": list(sys.path),
                "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
                "children": psutil.Process().children(recursive=True),
            }

        before = state()
        import truemesh
        for mesh, compiled in ({}, "blocks"), ({"tp": 2}, "none"):
            train = {"device": "cpu", "compile": compiled, "compiler": "aot_eager"}
            with truemesh.Engine(mesh=mesh, train=train) as engine:
                engine.forward_backward([{"text": "one"}], loss=lambda rows: os.environ.update(OWN="") or rows[0].sum())
                engine.step()
        truemesh.train(model={"name": "llama-tiny"}, data={"seq_len": 16}, train={"steps": 1, "device": "cpu"})
        after = state()
        print([key for key in before | after if before.get(key) != after.get(key)])
    """
    assert run(script(tmp_path, text), cwd=tmp_path).strip() == "['OWN']"


def test_no_rank_outlives_a_killed_caller(tmp_path):
    text = """
        import sys, truemesh
        engine = truemesh.Engine(mesh={"dp_shard": 2}, train={"device": "cpu", "check": False})
        print(flush=True)
        sys.stdin.read()
    """
    with psutil.Popen(
        [sys.executable, script(tmp_path, text)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as caller:
        caller.stdout.readline()
        family = caller.children(recursive=True)
        family[-1].suspend()
        caller.kill()
    assert len(family) == 3
    wait_until(lambda: not any(map(alive, family)), seconds=10)


def test_under_torchrun_every_rank_gets_the_same(awkward, tmp_path):
    name = awkward()["model.name"]
    text = f"""
        import os, pytest, torch, truemesh
        from tests.api.engines import ROWS, engine_on, exercise
        from tests.api.test_calls import Boom, boom, late_boom

        with engine_on({name!r}, "pp=2", out="run") as engine, engine_on({name!r}) as reference:
            with pytest.raises(Boom):
                engine.forward_backward(ROWS, loss=boom)
            with pytest.raises((Boom, truemesh.RunError)):
                engine.forward_backward(ROWS, row_loss=late_boom)
            with pytest.raises(truemesh.InputError, match="different rows"):
                engine.logprobs(ROWS[int(os.environ["RANK"]) :])
            seen = [exercise(engine), exercise(reference)]
            engine.save()
            engine.export("export")
            with pytest.raises(truemesh.InputError, match="not empty"):
                engine.export("export")
        with engine_on({name!r}, "tp=2", out="run") as engine:
            seen.append(dict(engine.weights()))
        keys = {awkward()!r}
        seen.append(truemesh.train(**keys, out="loop", on_step=lambda line: os.environ["RANK"] == "1")["steps"])
        assert not torch.distributed.is_initialized()
        torch.save(seen, os.environ["RANK"])
    """
    port = ["--master-addr", "127.0.0.1", "--master-port", 20_000 + os.getpid() % 10_000]
    run("-m", "torch.distributed.run", "--nproc-per-node", 2, *port, script(tmp_path, text), cwd=tmp_path)
    with engine_on(name) as engine:
        expected = exercise(engine)
    for rank in "01":
        assert_close(torch.load(tmp_path / rank), [expected, expected, expected["weights"], 1])
    assert fixtures.opened(tmp_path / "export")


def test_from_a_notebook_with_a_model_of_its_own(tmp_path):
    from jupyter_client.manager import start_new_kernel

    cell = """
        import torch, truemesh
        from truemesh.layers import Embedding, Head, Layer, Model, normal

        class Squash(Layer):
            def forward(self, x, batch):
                return x.tanh()

        def build(mesh, small):
            units = Embedding(mesh, 257, 8, normal(1)), Squash(mesh), Head(mesh, 257, 8, normal(1))
            return Model(dict(zip(("embed", "squash", "head"), units)), 257)

        engine = truemesh.Engine(model={"name": "__main__:build"}, mesh={"pp": 2}, train={"device": "cpu"})
    """
    manager, client = start_new_kernel(cwd=str(tmp_path))
    try:
        for code in (
            textwrap.dedent(cell),
            "engine.forward_backward([{'text': 'hi'}], loss=lambda rows: -rows[0].sum())",
        ):
            reply = client.execute_interactive(code, timeout=120)["content"]
            assert reply["status"] == "ok", reply
        reply = client.execute_interactive("", user_expressions={"step": "engine.step()['step']"}, timeout=60)
        assert reply["content"]["user_expressions"]["step"]["data"]["text/plain"] == "1"
        family = psutil.Process(manager.provisioner.pid).children(recursive=True)
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    wait_until(lambda: not any(map(alive, family)), seconds=10)
