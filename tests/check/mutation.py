"""Changes each collective, size and rank in `layers`, `parallel` and the engine, one at a time.

A mutant that `check` passes is run for real wherever it gives its expression another value. If the run then ends with
another result, `verify` must refuse that recipe, or the mutant has survived. Run it with `make mutation`.
"""

import argparse
import ast
import builtins
import dataclasses
import importlib.machinery
import importlib.util
import json
import math
import os
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

from tests.check import real_runs

SOURCE = Path(importlib.util.find_spec("truemesh").origin).parent
FILES = [*sorted(SOURCE.glob("layers/*.py")), *sorted(SOURCE.glob("parallel/*.py")), SOURCE / "engine.py"]
FILES.remove(SOURCE / "layers/lora.py")  # whose ranks are those of adapters
SEQ_LEN, SECONDS = 50, 60
NARROWER = {"dp_cp": "dp", "dp": "dp_shard", "shard": "dp_shard", "expert_shard": "shard", "expert_tp": "tp"}
COLLECTIVES = ("redistribute", "maximum", "overall_maximum", "whole_rows", "own_tokens")


def _is_count(value):
    return isinstance(value, int) and not isinstance(value, bool)


def _dropped(function, changes):
    def call(x, axis, *rest, **more):
        return function(x, dataclasses.replace(axis, size=1, rank=0) if changes(axis.size > 1) else axis, *rest, **more)

    return call


def _retyped(side):
    """The forward stays, and the backward gains or loses a sum."""

    def mutant(function, changes):
        from truemesh.spmd import I, R

        def call(x, axis, *types):
            types = list(types)
            if changes(axis.size > 1 and types[side] in (I, R)):
                types[side] = R if types[side] is I else I
            return function(x, axis, *types)

        return call

    return mutant


def _counts(change):
    return lambda value, changes: change(value) if _is_count(value) and changes(change(value) != value) else value


def _other_axis(name):
    def mutant(mesh, changes):
        class Swapped:
            def __getattr__(self, asked):
                own, other = getattr(mesh, asked), getattr(mesh, name, None)
                return other if other and changes(other.size != own.size) else own

        return Swapped()

    return mutant


def _rounded_down(function, changes):
    def call(size, parts, multiple_of=1):
        own, lower = function(size, parts, multiple_of), size // (parts * multiple_of) * multiple_of
        return lower if changes(lower != own) else own

    return call


# Each takes a value, and `changes`, which is told whether it would change the value and says whether it is to.
MUTATIONS = {
    "dropped": _dropped,
    "source retyped": _retyped(0),
    "result retyped": _retyped(1),
    "size is 1": _counts(lambda size: 1),
    "size is at most 2": _counts(lambda size: min(size, 2)),
    "rank is 0": _counts(lambda rank: 0),
    "rank is at most 1": _counts(lambda rank: min(rank, 1)),
    "one more": _counts(lambda value: value + 1),
    "rounded down": _rounded_down,
    **{f"axis is {name}": _other_axis(name) for name in NARROWER.values()},
}


class Sites(ast.NodeTransformer):
    """Passes each expression that has mutants through `mutated`."""

    def __init__(self, path):
        self.file, self.mutants = str(path.relative_to(SOURCE)), []

    def wrapped(self, node, *kinds, shown):
        names = [f"{self.file}:{node.lineno}:{node.col_offset} {shown} ({kind})" for kind in kinds]
        self.mutants += names
        mutants = ast.Constant(tuple(zip(names, kinds, strict=True)))
        return ast.fix_missing_locations(
            ast.copy_location(ast.Call(ast.Name("mutated", ast.Load()), [mutants, node], []), node)
        )

    def visit_Call(self, node):
        name, text = getattr(node.func, "id", None), ast.unparse(node)[:60]
        sides = [*map(ast.unparse, node.args[2:])]
        self.generic_visit(node)
        if name in COLLECTIVES:
            types = zip(("source retyped", "result retyped"), sides, strict=False) if name == "redistribute" else ()
            retyped = [kind for kind, side in types if side != "P" and not side.startswith("S(")]
            node.func = self.wrapped(node.func, "dropped", *retyped, shown=text)
        elif name == "share":
            node.func = self.wrapped(node.func, "rounded down", shown=text)
        return node

    def visit_Attribute(self, node):
        text = ast.unparse(node)
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            return node
        if node.attr in NARROWER and text.removesuffix(f".{node.attr}").endswith("mesh"):
            node.value = self.wrapped(node.value, f"axis is {NARROWER[node.attr]}", shown=text)
        kinds = {"size": ("size is 1", "size is at most 2"), "rank": ("rank is 0", "rank is at most 1")}
        return self.wrapped(node, *kinds[node.attr], shown=text) if node.attr in kinds else node

    def visit_BinOp(self, node):
        is_arithmetic = any(getattr(side, "attr", "") in ("size", "rank") for side in (node.left, node.right))
        text = ast.unparse(node)[:60]
        self.generic_visit(node)
        return self.wrapped(node, "one more", shown=text) if is_arithmetic else node


class Switch:
    """With no mutant on, it notes those that would change something."""

    def __init__(self, active):
        self.active, self.reached = active, set()

    def __call__(self, mutants, value):
        for name, kind in mutants:
            if self.active in (None, name):
                value = MUTATIONS[kind](value, lambda would, name=name: self.changes(name, would))
        return value

    def changes(self, name, would):
        if would:
            self.reached.add(name)
        return would and self.active == name


def import_with_mutants():
    """Returns their names."""
    codes, mutants, get_code = {}, [], importlib.machinery.SourceFileLoader.get_code
    for path in FILES:
        sites = Sites(path)
        codes[str(path)] = compile(sites.visit(ast.parse(path.read_text())), str(path), "exec")
        mutants += sites.mutants
    importlib.machinery.SourceFileLoader.get_code = lambda self, name: codes.get(self.path) or get_code(self, name)
    builtins.mutated = Switch("")
    for name in ("verifier.verify", "check.step_types", "parallel.fsdp2", "parallel.schedules"):
        importlib.import_module(f"truemesh.{name}")
    return [*dict.fromkeys(mutants)]


def in_a_copy(mutant, work):
    """In a process of its own, with ranks of its own. Returns None if it fails or hangs."""
    with tempfile.TemporaryDirectory() as name:
        if not (child := os.fork()):
            os.setsid()
            signal.alarm(3 * SECONDS if work.func is refusal else SECONDS)
            tempfile.tempdir, builtins.mutated = name, Switch(mutant)
            if mutant:
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            try:
                from truemesh.launch.local import warm_up

                warm_up(is_fresh=True)
                Path(name, "result").write_text(json.dumps(work(Path(name))))
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        os.killpg(child, signal.SIGKILL)
        os.waitpid(child, 0)
        return json.loads(Path(name, "result").read_text()) if Path(name, "result").exists() else None


def real_result(keys, folder):
    """The numbers that it logs and a sum of each tensor that it saves, and the mutants that it reaches."""
    import torch

    from truemesh.run.finding import checkpoint_in
    from truemesh.verifier.comparison import numbers_in
    from truemesh.verifier.exports import whole_state

    def noting(work, rank):
        work(rank)
        (folder / f"{os.getpid()}.reached").write_text(json.dumps([*builtins.mutated.reached]))

    lines = real_runs.train(
        keys | {"train.dtype": "float64", "train.steps": 2, "optim.eps": 1e-6, "train.longest_wait": 15},
        folder / "run",
        noting,
    )
    numbers = {name: float(piece.values) for name, piece in numbers_in(lines, "").items()}
    for name, piece in whole_state(checkpoint_in(folder / "run")).items():
        weights = torch.rand(piece.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        numbers[name] = float((piece.values.abs() * weights).sum()) if name.startswith("weights/") else 0
    reached = {name for path in folder.glob("*.reached") for name in json.loads(path.read_text())}
    return numbers, sorted(reached | builtins.mutated.reached)


def is_ill_typed(keys, folder):
    from truemesh.check.step_types import check
    from truemesh.run.recipe_file import read_recipe
    from truemesh.run.resolving import resolve_any_batch

    return check(*resolve_any_batch(read_recipe(None, keys | {"train.device": "cpu"}))[:2]).verdict == "bug"


def refusal(keys, folder):
    from truemesh.run.recipe_file import read_recipe
    from truemesh.verifier.verify import verify

    verdict = verify(read_recipe(None, keys), seconds=SECONDS, locate=False)
    return "found by verify" if verdict.first_difference else "SURVIVED"


def fate_of(mutant, recipes, clean):
    fate = "is never reached"
    for name, keys in recipes.items():
        numbers, reached = clean[name]
        if mutant not in reached:
            continue
        # The quickest way to be rid of most.
        if fate == "is never reached" and in_a_copy(mutant, partial(is_ill_typed, keys)):
            return "found by check", name
        if not (result := in_a_copy(mutant, partial(real_result, keys))):
            return "stops the run", name
        fate = "changes no result"
        if agree(result[0], numbers):
            continue
        verdict = in_a_copy(mutant, partial(refusal, keys)) or "SURVIVED: verify did not finish"
        if verdict == "SURVIVED" and keys.get("lora.dropout"):  # other masks, which pass all checks, are as right
            without = partial(real_result, keys | {"lora.dropout": 0.0})
            if agree(*(in_a_copy(each, without)[0] for each in (mutant, None))):
                continue
        return verdict, name
    return fate, ""


def agree(own, clean):
    """The sampler's gap from training is nothing but the rounding of float64, so its ratio says nothing."""
    return own.keys() == clean.keys() and all(
        math.isclose(own[key], clean[key], rel_tol=1e-8, abs_tol=1e-14 * key.endswith("sampler_gap")) for key in own
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="Run only the mutants that have one of these in their names.")
    parser.add_argument("--runs", nargs="+", default=[*real_runs.RUNS], help="Use only these real runs.")
    parser.add_argument("--part", default="1/1", help="As 1/2 and 2/2, to use two cores.")
    arguments, started = parser.parse_args(), time.time()
    part, parts = map(int, arguments.part.split("/"))
    mutants = [name for name in import_with_mutants() if any(text in name for text in arguments.only or [""])]
    fates = Counter()
    with tempfile.TemporaryDirectory() as folder:
        recipes = {name: real_runs.keys_of(name, Path(folder, name), SEQ_LEN) for name in arguments.runs}
        clean = {name: in_a_copy(None, partial(real_result, keys)) for name, keys in recipes.items()}
        if failed := [name for name, result in clean.items() if not result]:
            sys.exit(f"Without a mutant, these runs fail: {', '.join(failed)}")
        for mutant in mutants[part - 1 :: parts]:
            fate, run = fate_of(mutant, recipes, clean)
            fates[fate] += 1
            print(f"{time.time() - started:5.0f} s  {fate:18} {run:12} {mutant}", flush=True)
    print(", ".join(f"{count} {fate}" for fate, count in fates.most_common()))
    sys.exit(any(fate.startswith("SURVIVED") for fate in fates))


if __name__ == "__main__":
    main()
