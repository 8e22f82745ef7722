"""What `truemesh eval` measures, and on whose weights."""

from contextlib import ExitStack
from pathlib import Path

from truemesh.checkpoint.reading import Checkpoint, newest_checkpoint
from truemesh.console import note, warn
from truemesh.errors import InputError
from truemesh.files import user_path
from truemesh.models.custom import is_custom
from truemesh.models.source import ModelSource
from truemesh.run import identity
from truemesh.run.copy import copies_of
from truemesh.run.corrected_data import warn_if_held_out_anew
from truemesh.run.data import check_sources, validation_rows, warn_of_left_out
from truemesh.run.finding import TrainedSource, checkpoint_in
from truemesh.run.folder import RunFolder
from truemesh.run.job import Job
from truemesh.run.layout import check_machine, check_memory
from truemesh.run.recipe import Recipe
from truemesh.run.recipe_file import read_recipe
from truemesh.run.resolving import resolve
from truemesh.run.settings import Settings
from truemesh.run.setup import find_weights
from truemesh.run.tasks.finding import task_class


def prepare_evaluation(recipe: Recipe, held: ExitStack, chosen: Path | None = None) -> Job:
    """`chosen` is the folder that must be measured: that of the model, or else of its run or of one checkpoint."""
    data = recipe.data
    if not (data.validation or data.hold_out):
        raise InputError("There is nothing to evaluate: set data.validation or data.hold_out.")
    check_sources(recipe, validation_only=bool(data.validation))
    named = checkpoint_in(chosen) if chosen and str(chosen) != recipe.model.name else None
    # A reference is the model that the run started from.
    needs_start = getattr(task_class(recipe), "shape", None) in ("pairs", "labelled")
    recipe = _as_saved(recipe, named) if named and not needs_start else recipe
    # Without a backward, one stage a rank is best.
    settings, source, model = resolve(recipe.changed("mesh", schedule="gpipe"))
    check_machine(settings)
    check_memory(settings, model, "eval")
    checkpoint = named if chosen else _checkpoint_of(recipe, settings, source)
    pretrained = None if checkpoint and not (checkpoint.base or needs_start) else find_weights(settings, source, model)
    if checkpoint:  # the weights that the run started from matter only if the checkpoint leaves them out
        started_from = {} if checkpoint.base or needs_start else {"weights": checkpoint.identity["model"]["weights"]}
        identity.check_same_model(checkpoint, identity.of_model(source, pretrained) | started_from)
        if not data.validation and data.hold_out > (then := checkpoint.identity["data"].get("data.hold_out", 1)):
            raise InputError(
                f"The run held out only {then:g} of its data, and trained on the rest. Lower data.hold_out."
            )
    rows = validation_rows(settings, source)
    assert rows is not None
    if checkpoint:
        warn_if_held_out_anew(checkpoint, identity.of_rows(settings, rows)["data"]["data.train"], data)
    warn_of_left_out(part.corpus for part in rows.parts)
    job = Job(settings, source, pretrained, checkpoint, rows).with_task(model)
    if needs_start and not checkpoint and getattr(job.new_task(), "has_reference", False):
        warn("This model is its own reference, so every margin is 0. To measure a run, use `truemesh eval RUN`.")
    note(f"Evaluating {job.whose_weights}")
    return job


def _as_saved(recipe: Recipe, checkpoint: Checkpoint) -> Recipe:
    """With the checkpoint's own config and tokenizer, since those that the run began with may have changed or gone."""
    files, run = str(checkpoint.folder / "model"), RunFolder(user_path(recipe.out or ""))
    if recipe.model != read_recipe(run.recipe, {}).model or is_custom(checkpoint.identity["model"]["config"]):
        return recipe  # flags have changed it, or it is a function
    if checkpoint.base:
        return recipe.changed("model", name=checkpoint.base, chat_template=recipe.model.chat_template and files)
    return recipe.changed("model", name=files, tokenizer="", chat_template="", new_tokens=[])


def _checkpoint_of(recipe: Recipe, settings: Settings, source: ModelSource) -> Checkpoint | None:
    run = RunFolder(user_path(settings.out))
    checkpoint = newest_checkpoint(run.checkpoints) or newest_checkpoint(None, copies_of(run, settings))
    if isinstance(source, TrainedSource) and checkpoint and checkpoint.identity["model"]["name"] != source.name:
        return None  # the run did not start from what is named, and may be the very one that holds it
    is_of_a_run = recipe.out or recipe.lora.rank or "train" in recipe.data.model_fields_set
    if is_of_a_run and not checkpoint:
        warn(
            f"There is no checkpoint in {settings.out}, so this is the loss before any training. "
            "To measure a run, name its folder: truemesh eval RUN."
        )
    return checkpoint
