"""What a recipe may ask of a model that runs as transformers wrote it."""

from truemesh.console import note, warn
from truemesh.errors import InputError
from truemesh.models.fallback.model import FallbackModel
from truemesh.models.fallback.positions import positions_of
from truemesh.models.family import Config
from truemesh.run.recipe import Recipe

_BATCHING = {
    "packed": "Documents are packed, since a trial shows that they do not see each other",
    "padded": "Each document gets a padded row, since packed ones gave other results in a trial",
    "alone": "Each document gets a forward pass, which is slow, since padded ones gave other results in a trial",
}
_UNTRIED = (
    "Each document gets a forward pass, which is slow, since no miniature of it would run to show that packing is safe "
    "or that it is causal"
)


def fit_recipe(recipe: Recipe, model: FallbackModel, config: Config) -> None:
    """In place. Says once how the model runs."""
    mesh, train, kind = recipe.mesh, recipe.train, config["model_type"]
    if axes := [axis for axis in ("tp", "cp", "pp", "ep") if getattr(mesh, axis) > 1]:
        flags = " ".join(f"--mesh.{axis} 1" for axis in axes)
        raise InputError(
            f"mesh.{axes[0]} is {getattr(mesh, axes[0])}, but {kind} is not one of truemesh's families. It runs as "
            "transformers wrote it, and so only on dp_shard and dp_replicate. "
            f"This would work: {flags} --mesh.dp-shard {mesh.ranks // mesh.dp_replicate}."
        )
    positions = positions_of(model.inner)
    if (recipe.data.seq_len or 0) > positions.most and positions.why_no_more:
        raise InputError(
            f"data.seq_len is {recipe.data.seq_len}, but {kind} takes {positions.most} positions: "
            f"{positions.why_no_more}."
        )
    if recipe.moe.aux_loss or recipe.moe.bias_rate:
        raise InputError(f"[moe] balances only the experts of truemesh's own families, and {kind} is none. Remove it.")
    trial = model.trial
    note(
        f"Code   {kind} runs as transformers wrote it, on dp_shard and dp_replicate only. "
        f"{_BATCHING[trial.batching] if trial.config else _UNTRIED}."
    )
    if trial.unused:
        note(f"Frozen {len(trial.unused)} tensors get no gradient from text, such as {min(trial.unused)}")
    if not trial.has_plain_loss:
        warn(
            f"transformers' loss for {kind} is not the next token's cross-entropy alone. truemesh trains only on that."
        )
    elif any("expert" in name for name, _ in model.named_parameters()):
        warn(f"Nothing balances the experts of {kind}: it has no auxiliary loss, and its routing bias stays as it is.")
    gathers_each_use = mesh.ranks > 1 and not train.reproducible  # which holds the weights
    for key, refused, used, cause in (
        ("weights", ("graph",) * gathers_each_use, "fsdp2", "its code may read a weight more often on one rank"),
        ("compile", ("blocks", "full"), "none", "its code need not be one graph"),
        (
            "recompute",
            ("selective", "full", "auto") * (not trial.can_recompute),
            "none",
            "its layers do not give the same twice",
        ),
        ("recompute", ("selective",), "full", "its code may change a kept result in place"),
        ("recompute", ("auto",), "full", "the planner cannot trace its code, to know what fits"),
    ):
        if getattr(train, key) in refused:
            warn(f'train.{key} is "{used}" for {kind}, and not "{getattr(train, key)}", since {cause}.')
            setattr(train, key, used)
