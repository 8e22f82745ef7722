"""What each command does. torch is imported only once the arguments have been read."""

import json
import math
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rich.text import Text

from truemesh.api.process import files_as_input
from truemesh.checkpoint.places import place_of
from truemesh.cli.flags import recipe_overrides
from truemesh.console import console, note
from truemesh.errors import InputError
from truemesh.files import user_path
from truemesh.imports import importing
from truemesh.launch import torchrun
from truemesh.launch.local import warm_up
from truemesh.launch.memory import allocator_settings
from truemesh.run.folder import RunFolder
from truemesh.run.recipe import Recipe
from truemesh.run.recipe_file import open_recipe

_MOST_DEVICES = 1 << 20


class Outcome(NamedTuple):
    result: dict[str, Any]
    # What is printed without --json, line by line as it comes.
    summary: str | Iterable[str | Text]


Command = Callable[[Namespace], Outcome]


def train(arguments: Namespace) -> Outcome:
    recipe = _recipe(arguments)
    from truemesh.api.training import run_training
    from truemesh.run.finding import is_trained

    start = user_path(recipe.model.name).resolve()
    out = user_path(recipe.out or f"runs/{start.name}").resolve()
    if start == out and is_trained(start) and RunFolder(start).has_own_recipe():
        raise InputError(
            f"A run that starts from {recipe.model.name} needs a folder of its own: name one with --out. "
            f"To resume that run, use `truemesh train {Path(recipe.model.name, 'recipe.toml')}`."
        )
    result = run_training(recipe)
    labels = {"loss": "last loss", "validation_loss": "validation loss"}
    losses = "".join(f", {label} {result[key]:.4f}" for key, label in labels.items() if result.get(key) is not None)
    early = " and stopped early" if result.get("stopped_early") else ""
    summary = [f"Trained {result['steps']} steps{early}{losses}. The run is in {result['out']}."]
    if best := result.get("best"):
        summary.append(f"The lowest validation loss, {best['validation_loss']:.4f}, is that of {best['checkpoint']}.")
    return Outcome(result, summary)


def data(arguments: Namespace) -> Outcome:
    if arguments.samples < 0:
        raise InputError("--samples must be 0 or more.")
    if arguments.step is not None and not 1 <= arguments.step < 1 << 40:
        raise InputError("--step must be a step's number. They count from 1.")
    recipe = _recipe(arguments, starts_ranks=False)
    from truemesh.data.tokenizer import Tokenizer
    from truemesh.run import data
    from truemesh.run.reports import step_rows
    from truemesh.run.reports.data import described, dumped, figures
    from truemesh.run.resolving import resolve_any_batch

    with files_as_input():
        settings, source, _ = resolve_any_batch(recipe, reads_data=True)
        corpora = data.training_corpora(settings, source)
        if arguments.step:
            own = step_rows.documents_of_step(settings, data.training_rows(settings, corpora), arguments.step)
            lines = map(json.dumps, own) if arguments.dump else step_rows.shown(own, Tokenizer(source.files))
            return Outcome({"step": arguments.step, "dump": own}, lines)
        if arguments.dump:
            data.warn_of_left_out(corpora)
            documents = dumped(corpora)
            return Outcome({"dump": list(documents)} if arguments.json else {}, map(json.dumps, documents))
        rows, validation = data.training_rows(settings, corpora), data.validation_rows(settings, source, corpora)
        found = figures(settings, rows, validation)
        data.warn_of_left_out([*corpora, *(part.corpus for part in (validation.parts if validation else ()))])
    return Outcome(found, described(settings, rows, found, Tokenizer(source.files), arguments.samples))


def prepare(arguments: Namespace) -> Outcome:
    recipe = _recipe(arguments, starts_ranks=False)
    from truemesh.api.process import callers
    from truemesh.run import preparing
    from truemesh.run.resolving import resolve_any_batch

    @files_as_input()
    def work() -> dict[str, Any]:
        part = preparing.part_named(arguments.part)
        settings, source, _ = resolve_any_batch(recipe, reads_data=True)
        return preparing.prepare(settings, source, part)

    with callers(recipe.changed("train", device="cpu")) as ranks, preparing.with_every_host(ranks):
        found = ranks.once(work)
    whose = f"Part {found['part']}/{found['parts']}: " * (found["parts"] > 1)
    files = f"{found['files']:,} file{'s' * (found['files'] != 1)}"
    return Outcome(found, f"{whose}{found['tokens']:,} tokens of {files} are ready in {found['cache']}.")


def evaluate(arguments: Namespace) -> Outcome:
    chosen = _take_folder(arguments)
    recipe = _recipe(arguments)
    from truemesh.api.training import on_ranks
    from truemesh.run import eval_job, evaluation

    result = on_ranks(recipe, partial(eval_job.prepare_evaluation, chosen=chosen), evaluation.evaluate)
    if recipe.task != "lm":
        return Outcome(result, [evaluation.figures_of(result), *evaluation.source_lines(result)])
    perplexity = math.exp(min(result["loss"], 700))
    accuracy = f" The token accuracy is {result['accuracy']:.2%}." if "accuracy" in result else ""
    summary = f"Loss {result['loss']:.4f} (perplexity {perplexity:.4g}) over {result['tokens']:,} tokens.{accuracy}"
    return Outcome(result, [summary, *evaluation.source_lines(result)])


def _take_folder(arguments: Namespace) -> Path | None:
    """A folder in the recipe's place stands for its run's recipe, or else for model.name. Returns that folder."""
    if not (arguments.recipe and (folder := user_path(arguments.recipe)).is_dir()):
        return None
    run = folder.resolve().parents[1] if folder.resolve().parent.name == "checkpoints" else folder
    if RunFolder(run).has_own_recipe():
        if "out" in arguments:
            raise InputError(f"Both {folder} and --out name the run to measure. Give one.")
        arguments.recipe = RunFolder(run).recipe
        return folder
    if "model.name" in arguments:
        raise InputError(f"Both {folder} and --model.name name the model to measure. Give one.")
    vars(arguments).update({"recipe": None, "model.name": str(folder)})
    return folder


def check(arguments: Namespace) -> Outcome:
    recipe = _recipe(arguments, starts_ranks=False)
    from truemesh.check import explain, step_types
    from truemesh.plan.gate import with_chosen_modes
    from truemesh.run.resolving import resolve_any_batch

    with files_as_input():
        check_step = step_types.check if recipe.train.dtype or recipe.train.device else step_types.check_for_any_device
        settings, source, model = resolve_any_batch(recipe)
        report = check_step(with_chosen_modes(settings, source, model), source)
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
    if arguments.ranks is not None and arguments.ranks < 1:
        raise InputError("--ranks must be 1 or more.")
    if torchrun.torchrun_ranks():
        raise InputError("verify starts its own ranks. Run it without torchrun.")
    recipe = _recipe(arguments, forks="truemesh.verifier.runs", on_cpus=not arguments.full)
    from truemesh.verifier.verify import USUAL_RANKS, verify

    if arguments.full:
        own = f"the weights of {recipe.model.name}, if it has any" if recipe.model.pretrained else "random weights"
        note(f"Starting as a new run does, from {own}")
    with files_as_input():
        verdict = verify(recipe, arguments.full, arguments.timeout, ranks=arguments.ranks or USUAL_RANKS)
    if verdict.first_difference:
        summary = "The layout does not match one device.\n" * verdict.blames_layout + verdict.first_difference
    else:
        summary = f"The layout matches one device. The largest relative error is {verdict.max_error:.1e}."
        summary += "".join(f"\nNot covered: {gap}." for gap in verdict.not_covered)
    found = {name: value for name, value in verdict._asdict().items() if name != "blames_layout"}
    return Outcome({"ok": verdict.first_difference is None, **found}, summary)


def plan(arguments: Namespace) -> Outcome:
    if arguments.top < 1 or not (arguments.devices is None or 1 <= arguments.devices <= _MOST_DEVICES):
        raise InputError(f"--top must be 1 or more, and --devices from 1 to {_MOST_DEVICES:,}.")
    recipe, path = _recipe(arguments, starts_ranks=False), arguments.write and user_path(arguments.write)
    if path and (path.is_dir() or any(folder.is_file() for folder in path.parents)):
        raise InputError(f"{path} cannot be a file. Name one in a folder, as in --write best.toml.")
    if path and path.exists() and not arguments.overwrite:
        raise InputError(f"{path} is there already. Name another file, or replace it with --overwrite.")
    from truemesh.plan import planner, report

    with files_as_input():
        made = planner.make_plan(recipe, arguments.devices, arguments.hardware, recipe_overrides(arguments))
        lines, fits = [*report.described(made, arguments.top)], made.found.estimates[0].fits
        if path and fits:
            planner.write_best(made, path)
    if path:
        lines.append(f"Wrote layout 1 to {path}. It passes `truemesh check`." if fits else f"{path} was not written.")
    return Outcome((report.as_json(made) if arguments.json else {}) | ({"ok": fits} if path else {}), lines)


def export(arguments: Namespace) -> Outcome:
    run, dest = place_of(arguments.run), user_path(arguments.dest)
    if isinstance(run, Path) and not run.is_dir():
        raise InputError(f"There is no folder {run}. Name a run's folder, or one checkpoint's.")
    if not 0 < arguments.shard_gb < math.inf:
        raise InputError("--shard-gb must be a positive number.")
    with _importing_torch():
        import torch

        from truemesh.cli.weights import adapters_alone, whole_weights
        from truemesh.data.tokenizer_files import for_transformers_4
        from truemesh.hf import export

    _import_modules(arguments)
    with files_as_input():
        export.check_destination(dest, arguments.overwrite)
        if isinstance(run, Path) and dest.resolve() == run.resolve() and (run / "adapter_config.json").exists():
            raise InputError(f"The export would replace the adapter in {run}. Name another folder.")
        weights, checkpoint = (adapters_alone if arguments.adapter else whole_weights)(run, arguments.model)
        weights = replace(weights, files=for_transformers_4(weights.files))
        dtype = arguments.dtype and getattr(torch, arguments.dtype)
        files = export.export(weights, dest, dtype, int(arguments.shard_gb * 1e9), arguments.adapter)
    step, what = (checkpoint.step, f"step {checkpoint.step}") if checkpoint else (None, "the merged model")
    return Outcome({"path": str(dest), "step": step, "files": files}, f"Exported {what} to {dest}.")


def generate(arguments: Namespace) -> Outcome:
    if not (arguments.max_tokens > 0 and 0 <= arguments.temperature < math.inf and 0 < arguments.top_p <= 1):
        raise InputError("--max-tokens must be positive, --temperature 0 or more, and --top-p above 0 and at most 1.")
    if arguments.prompt is None and arguments.json:
        raise InputError("--json needs a PROMPT.")
    with _importing_torch():
        from truemesh import generation
        from truemesh.cli.weights import any_weights
        from truemesh.sampling import Sampling

    _import_modules(arguments)
    with files_as_input():
        speaker = generation.speaker_of(*any_weights(arguments.run, arguments.model), arguments.model)
    sampling = Sampling(arguments.max_tokens, arguments.temperature, arguments.top_p, arguments.seed % 2**63)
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


def _recipe(
    arguments: Namespace, starts_ranks: bool = True, forks: str = "truemesh.run.loop", on_cpus: bool = False
) -> Recipe:
    """Also sets this process up to be a rank, or starts what the ranks are forked from, which imports `forks`."""
    recipe = open_recipe(arguments.recipe, recipe_overrides(arguments), or_demo=True)
    os.environ.update(allocator_settings())
    is_fresh, has_ranks = "torch" not in sys.modules, recipe.mesh.ranks > 1 and not torchrun.torchrun_ranks()
    with _importing_torch():
        from truemesh._torch import COMPILER_MODULES
        from truemesh.launch.process import tune_process
        from truemesh.run.resolving import device_type

        if starts_ranks and has_ranks and (on_cpus or device_type(recipe) == "cpu"):
            compiles = recipe.train.compile != "none" if recipe.train.compile else device_type(recipe) != "cpu"
            warm_up(forks, *COMPILER_MODULES * compiles, is_fresh=is_fresh)
    tune_process(device_type(recipe), torchrun.local_ranks())
    _import_modules(arguments)
    return recipe


def _importing_torch() -> AbstractContextManager[None]:
    """Where it is there already, other code has called the command, and the process is not truemesh's own."""
    return importing(for_good="torch" not in sys.modules)


def _import_modules(arguments: Namespace) -> None:
    """Those of --import, which may register families."""
    from truemesh.models.custom import import_users_module

    for name in arguments.imports:
        import_users_module(name)
