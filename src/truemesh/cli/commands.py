"""What each command does. torch is imported only once the arguments have been read."""

import json
import math
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rich.text import Text

from truemesh.cli.flags import recipe_overrides
from truemesh.console import console, note
from truemesh.errors import InputError
from truemesh.files import user_path
from truemesh.parallel import torchrun
from truemesh.parallel.launch import launch, warm_up
from truemesh.parallel.memory import prefer_expandable_segments, prefer_huge_pages
from truemesh.train.recipe import Recipe
from truemesh.train.recipe_file import read_recipe
from truemesh.train.run_folder import RunFolder

if TYPE_CHECKING:
    from truemesh.state.checkpoint import Checkpoint

_DEMO = {
    "out": "runs/demo",
    "data.seq_len": 256,
    "train.steps": 200,
    "train.batch": 8,
    "train.device": "cpu",
    "optim.lr": 3e-3,
}
_MOST_DEVICES = 1 << 20


class Outcome(NamedTuple):
    result: dict[str, Any]
    # What is printed without --json, line by line as it comes.
    summary: str | Iterable[str | Text]


Command = Callable[[Namespace], Outcome]


def train(arguments: Namespace) -> Outcome:
    recipe = _recipe(arguments)
    from truemesh.audit.check import check_before_training
    from truemesh.train import job, loop, reports

    def prepare(recipe: Recipe, held: ExitStack) -> job.Job:
        reports.check_reports(recipe)
        ready = job.prepare_training(recipe, held, check_before_training)
        held.enter_context(reports.reporting(ready.recipe, ready.run, ready.checkpoint.step if ready.checkpoint else 0))
        return ready

    result = _on_ranks(recipe, prepare, loop.train)
    labels = {"loss": "last loss", "validation_loss": "validation loss"}
    losses = "".join(f", {label} {result[key]:.4f}" for key, label in labels.items() if result.get(key) is not None)
    return Outcome(result, f"Trained {result['steps']} steps{losses}. The run is in {result['out']}.")


def data(arguments: Namespace) -> Outcome:
    if arguments.samples < 0:
        raise InputError("--samples must be 0 or more.")
    recipe = _recipe(arguments, starts_ranks=False)
    from truemesh.data.tokenizer import Tokenizer
    from truemesh.train import data, data_report
    from truemesh.train.job import settle_for_audit

    with _files_as_input():
        data.check_sources(recipe.data)
        recipe, source = settle_for_audit(recipe)
        corpora = data.training_corpora(recipe, source)
        if arguments.dump:
            documents = data_report.dumped(corpora)
            return Outcome({"dump": list(documents)} if arguments.json else {}, map(json.dumps, documents))
        rows = data.training_rows(recipe, corpora)
        found = data_report.figures(recipe, rows, data.validation_rows(recipe, source, corpora))
    return Outcome(found, data_report.described(recipe, rows, found, Tokenizer(source.files), arguments.samples))


def evaluate(arguments: Namespace) -> Outcome:
    recipe = _recipe(arguments)
    from truemesh.train import evaluation, job

    result = _on_ranks(recipe, job.prepare_evaluation, evaluation.evaluate)
    perplexity = math.exp(min(result["loss"], 700))
    return Outcome(result, f"Loss {result['loss']:.4f} (perplexity {perplexity:.4g}) over {result['tokens']:,} tokens.")


def check(arguments: Namespace) -> Outcome:
    recipe = _recipe(arguments, starts_ranks=False)
    from truemesh.audit import check, explain
    from truemesh.train.job import settle_for_audit

    with _files_as_input():
        report = check.check(*settle_for_audit(recipe))
    result = {
        "ok": not report.errors,
        "ranks": report.ranks,
        "errors": report.errors,
        "bytes": report.bytes,
        "verdict": report.verdict,
    }
    details = explain.explanation(report) if arguments.explain else ""
    if details and arguments.json:
        note(details)
    return Outcome(result, details + explain.summary(report))


def verify(arguments: Namespace) -> Outcome:
    if arguments.timeout is not None and not 0 < arguments.timeout < 1e6:
        raise InputError("--timeout must be a positive number of seconds.")
    if torchrun.torchrun_ranks():
        raise InputError("verify starts its own ranks. Run it without torchrun.")
    recipe = _recipe(arguments)
    from truemesh.audit.verify import verify

    with _files_as_input():
        verdict = verify(recipe, arguments.full, arguments.timeout)
    if verdict.first_difference:
        summary = f"The layout does not match one device.\n{verdict.first_difference}"
    else:
        summary = f"The layout matches one device. The largest relative error is {verdict.max_error:.1e}."
    return Outcome({"ok": verdict.first_difference is None, **verdict._asdict()}, summary)


def plan(arguments: Namespace) -> Outcome:
    if arguments.top < 1 or not (arguments.devices is None or 1 <= arguments.devices <= _MOST_DEVICES):
        raise InputError(f"--top must be 1 or more, and --devices from 1 to {_MOST_DEVICES:,}.")
    recipe, path = _recipe(arguments, starts_ranks=False), arguments.write and user_path(arguments.write)
    if path and (path.is_dir() or any(folder.is_file() for folder in path.parents)):
        raise InputError(f"{path} cannot be a file. Name one in a folder, as in --write best.toml.")
    if path and path.exists() and not arguments.overwrite:
        raise InputError(f"{path} is there already. Name another file, or replace it with --overwrite.")
    from truemesh.audit.plan import planner, report

    with _files_as_input():
        made = planner.make_plan(recipe, arguments.devices, arguments.hardware, recipe_overrides(arguments))
        lines, fits = [*report.described(made, arguments.top)], made.found.estimates[0].fits
        if path and fits:
            planner.write_best(made, path)
    if path:
        lines.append(f"Wrote layout 1 to {path}. It passes `truemesh check`." if fits else f"{path} was not written.")
    return Outcome((report.as_json(made) if arguments.json else {}) | ({"ok": fits} if path else {}), lines)


def export(arguments: Namespace) -> Outcome:
    run, dest = user_path(arguments.run), user_path(arguments.dest)
    if not run.is_dir():
        raise InputError(f"There is no folder {run}. Name a run's folder, or one checkpoint's.")
    if not 0 < arguments.shard_gb < math.inf:
        raise InputError("--shard-gb must be a positive number.")
    import torch

    from truemesh.state import export

    with _files_as_input():
        export.check_destination(dest, arguments.overwrite)
        source, dtype = _checkpoint_in(run), arguments.dtype and getattr(torch, arguments.dtype)
        files = export.export(source, dest, dtype, int(arguments.shard_gb * 1e9), arguments.adapter, arguments.model)
    return Outcome({"path": str(dest), "step": source.step, "files": files}, f"Exported step {source.step} to {dest}.")


def generate(arguments: Namespace) -> Outcome:
    if not (arguments.max_tokens > 0 and 0 <= arguments.temperature < math.inf and 0 < arguments.top_p <= 1):
        raise InputError("--max-tokens must be positive, --temperature 0 or more, and --top-p above 0 and at most 1.")
    if arguments.prompt is None and arguments.json:
        raise InputError("--json needs a PROMPT.")
    from truemesh.train import generation

    with _files_as_input():
        run = user_path(arguments.run)
        if run.is_dir() and not (run / "config.json").exists():
            speaker = generation.from_checkpoint(_checkpoint_in(run), arguments.model)
        else:
            speaker = generation.from_name(arguments.run)
    sampling = generation.Sampling(arguments.max_tokens, arguments.temperature, arguments.top_p, arguments.seed % 2**63)
    chats = arguments.chat
    if chats is None:
        chats = bool(arguments.system or arguments.image) or (
            speaker.chats is not False and speaker.tokenizer.has_template
        )
    history = [{"role": "system", "content": arguments.system}] if arguments.system else []

    def answer(prompt: str) -> tuple[str, int]:
        if re.search(r"[\ud800-\udfff]", prompt + (arguments.system or "")):
            raise InputError("The prompt is not valid UTF-8.")
        history.append({"role": "user", "content": prompt})
        text, tokens = speaker.reply(history if chats else prompt, arguments.image, sampling)
        history.append({"role": "assistant", "content": text})
        return text, tokens

    if arguments.prompt is None:
        return Outcome({}, (answer(prompt)[0] for prompt in _typed_lines()))
    text, tokens = answer(arguments.prompt)
    return Outcome({"text": text, "tokens": tokens}, text)


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            console.print("> ", end="")
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.removesuffix("\n")


def _checkpoint_in(run: Path) -> "Checkpoint":
    """The newest sound one of a run's folder, or the one whose folder it is."""
    from truemesh.state import checkpoint

    if (run / checkpoint.MANIFEST).exists() or any(run.glob("rank-*.safetensors")):
        return checkpoint.open_checkpoint(run)
    if (run / "adapter_config.json").exists():
        raise InputError(f"{run} holds an exported adapter. Name the run's folder, or an export without --adapter.")
    if not (newest := checkpoint.newest_checkpoint(RunFolder(run).checkpoints)):
        raise InputError(f"{run} holds no checkpoint. Name the --out folder of a run that has saved one.")
    return newest


def _recipe(arguments: Namespace, starts_ranks: bool = True) -> Recipe:
    overrides = recipe_overrides(arguments)
    if arguments.recipe is None and not overrides.keys() & {"model.name", "data.train"}:
        has_mesh = torchrun.torchrun_ranks() or any(key.startswith("mesh.") for key in overrides)
        demo = {key: value for key, value in _DEMO.items() if key != "train.steps" or "train.epochs" not in overrides}
        overrides = demo | ({} if has_mesh else {"mesh.dp_shard": 2}) | overrides
    recipe = read_recipe(arguments.recipe, overrides)
    if (
        arguments.recipe
        and (run := RunFolder(arguments.recipe.parent)).recipe == arguments.recipe
        and run.has_own_recipe()
    ):
        # A run's own recipe means that run wherever it has moved, and on any mesh.
        recipe.out = overrides.get("out", str(run.path))
        if "train.micro_batch" not in overrides and recipe.train.micro_batch:
            recipe.train.micro_batch = recipe.mesh.micro_batch_for(recipe.train.batch, recipe.train.micro_batch)
        if "train.hold_weights" not in overrides and any(key.startswith("mesh.") for key in overrides):
            recipe.train.hold_weights = None
    prefer_huge_pages()
    prefer_expandable_segments()
    if starts_ranks and recipe.mesh.ranks > 1 and not torchrun.torchrun_ranks():
        warm_up("truemesh.train.loop")
    return recipe


def _on_ranks(recipe: Recipe, prepare: Callable[[Recipe, ExitStack], Any], work: Callable[[Any], Any]) -> Any:
    from truemesh.train.device import device_type

    longest_wait = timedelta(seconds=recipe.train.longest_wait)
    with ExitStack() as held:

        def prepared() -> Callable[[], Any]:
            with _files_as_input():
                return partial(work, prepare(recipe, held))

        if torchrun.torchrun_ranks():
            return torchrun.join(prepared, device_type(recipe), recipe.train.timeout, longest_wait)
        return launch(prepared(), recipe.mesh.ranks, device_type(recipe), longest_wait=longest_wait)


@contextmanager
def _files_as_input() -> Iterator[None]:
    """A path that cannot be read or written is the user's to mend, and needs no traceback."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.") from None
