"""What `truemesh eval` measures, and on whose weights."""

from contextlib import ExitStack

from truemesh.checkpoint.reading import newest_checkpoint
from truemesh.console import note
from truemesh.errors import InputError
from truemesh.files import user_path
from truemesh.run import identity
from truemesh.run.data import check_sources, validation_rows
from truemesh.run.folder import RunFolder
from truemesh.run.job import Job
from truemesh.run.layout import check_machine
from truemesh.run.recipe import Recipe
from truemesh.run.resolving import resolve
from truemesh.run.setup import find_weights


def prepare_evaluation(recipe: Recipe, held: ExitStack) -> Job:
    data = recipe.data
    if not (data.validation or data.hold_out):
        raise InputError("There is nothing to evaluate: set data.validation or data.hold_out.")
    check_sources(data, validation_only=bool(data.validation))
    # Without a backward, one stage a rank is best.
    settings, source, model = resolve(recipe.changed("mesh", schedule="gpipe"))
    check_machine(settings)
    checkpoint = newest_checkpoint(RunFolder(user_path(settings.out)).checkpoints)
    pretrained = None if checkpoint and not checkpoint.base else find_weights(settings, source, model)
    if checkpoint:  # the weights that the run started from matter only if the checkpoint leaves them out
        started_from = {} if checkpoint.base else {"weights": checkpoint.identity["model"]["weights"]}
        identity.check_same_model(checkpoint, identity.of_model(source, pretrained) | started_from)
        if not data.validation and data.hold_out > (then := checkpoint.identity["data"].get("data.hold_out", 1)):
            raise InputError(
                f"The run held out only {then:g} of its data, and trained on the rest. Lower data.hold_out."
            )
    rows = validation_rows(settings, source)
    assert rows is not None
    note(f"Evaluating {checkpoint.folder if checkpoint else f'{source.name} (no checkpoint in {settings.out})'}")
    return Job(settings, source, pretrained, checkpoint, rows)
