"""From an Engine's recipe to what its ranks start from. All bad input is found here."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from truemesh.check.before_training import check_before_training
from truemesh.checkpoint.index import DamagedCheckpoint
from truemesh.console import note
from truemesh.files import user_path
from truemesh.models.fallback.model import has_plain_head
from truemesh.plan.gate import fit_to_memory
from truemesh.run import identity
from truemesh.run.copy import checkpoint_to_resume, steps_anywhere
from truemesh.run.folder import RunFolder
from truemesh.run.layout import check_machine, check_memory
from truemesh.run.recipe import Recipe
from truemesh.run.reports.overview import show_unadapted, tell_of_muon
from truemesh.run.reproducible import tell_of_bits
from truemesh.run.resolving import resolve_any_batch
from truemesh.run.setup import Setup, find_weights


class Opened(NamedTuple):
    setup: Setup
    identity: dict[str, Any]
    model_files: dict[str, bytes]
    has_plain_head: bool
    # The steps of the checkpoints that were passed over.
    damaged: set[int]


def open_model(recipe: Recipe, found: Sequence[DamagedCheckpoint] = ()) -> Opened:
    settings, source, model = resolve_any_batch(recipe, any_rows=True)
    settings = settings.model_copy(update={"out": str(user_path(settings.out).absolute())})  # the caller may chdir
    check_machine(settings)
    check_memory(settings, model, "engine")
    check_before_training(settings, source)
    # The default folder may hold a run that the caller has forgotten, so only one that is named is resumed.
    run, is_named = RunFolder(user_path(settings.out)), bool(recipe.out or recipe.checkpoint.copy_to)
    checkpoint = checkpoint_to_resume(run, settings, found) if is_named else None
    if checkpoint and recipe.optim.warmup is None:
        settings = settings.changed("optim", warmup=checkpoint.identity["warmup"])
    setup = Setup(settings, source, find_weights(settings, source, model), checkpoint, writes=is_named)
    own, damaged = identity.of_setup(setup), set[int]()
    if checkpoint:
        identity.check_resumable(checkpoint, own)
        own["chats"] = checkpoint.identity["chats"]
        damaged = {step for step in steps_anywhere(run, settings) if step > checkpoint.step}
        note(f"Run    {setup.run.path}, resumed after step {checkpoint.step}")
    note(f"Model  {source.name}, from {setup.whose_weights}")
    show_unadapted(source, model)
    tell_of_muon(settings, source, model)
    tell_of_bits(settings, checkpoint)
    setup = replace(setup, settings=fit_to_memory(recipe, *setup.as_held(model)))
    files = checkpoint.model_files() if checkpoint else source.files
    return Opened(setup, own, files, has_plain_head(model), damaged)
