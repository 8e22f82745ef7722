"""What must hold of a run by itself. One device would break these as the layout does."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from truemesh.batch import Batch
from truemesh.checkpoint.reading import Checkpoint
from truemesh.checkpoint.state import WEIGHTS, State
from truemesh.data.collate import collate
from truemesh.data.documents import Document
from truemesh.data.rows import Rows
from truemesh.engine import RankEngine
from truemesh.layers.model import Model, reads_images
from truemesh.parallel.shard import Piece
from truemesh.run.job import Job
from truemesh.sampling import Sampling, sample, sampler
from truemesh.sampling.choice import next_uniform
from truemesh.spmd import Mesh
from truemesh.verifier.comparison import TOLERANCES
from truemesh.verifier.random_weights import router_weights

_LIMIT = TOLERANCES["float64"].limit
# So many random float32 values are nearly all different.
_MOST_DRAWS = 1 << 18
_EPOCHS = 12
_MOST_WITH_IMAGES = 16


def copy_of(state: State) -> dict[str, Tensor]:
    return {key: piece.values.clone() for key, piece in state.pieces().items()}


def first_changed(before: Mapping[str, Tensor], state: State) -> list[str]:
    """Its key, if there is one."""
    now = {key: piece.values for key, piece in state.pieces().items()}
    return [key for key in before if not torch.equal(now[key].double(), before[key].double())][:1]


def faults_after_update(engine: RankEngine, resumed: RankEngine, batches: Sequence[Batch]) -> list[str]:
    """A new engine has no copy left of earlier weights. Every rank calls this."""
    own, fresh = (each.evaluate(batches).loss for each in (engine, resumed))
    fault = "After an update, the model has another loss than one that is resumed with its weights"
    return [] if math.isclose(own, fresh, rel_tol=1e-6) else [fault]


def faults_in_samples_after_update(engine: RankEngine, resumed: RankEngine, prompts: Rows) -> list[str]:
    """As `faults_after_update`. Stale weights move a sample by less than the dtype's tolerance."""
    asked, form = prompts.examples(range(1))[0].documents, prompts.parts[0].corpus.image_format
    with patch.object(sampler, "next_uniform", next_uniform):  # unwatched, since both draw the same numbers
        own, fresh = (sample(each, asked, 2, Sampling(4, 1.0, 1.0, 0), form)[0] for each in (engine, resumed))
    is_alike = all(torch.allclose(one.logprobs, other.logprobs, 1e-6) for one, other in zip(own, fresh, strict=True))
    return (
        [] if is_alike else ["After an update, the model samples otherwise than one that is resumed with its weights"]
    )


def faults_in_reach(engine: RankEngine) -> list[str]:
    """Before an update, every trained parameter has a gradient, but for a vision tower's."""
    towers = {each for unit in filter(reads_images, engine.model.units.values()) for each in unit.parameters()}
    trained = {name: shard for name, shard in engine.shards.items() if shard.parameter.requires_grad}
    missed = [name for name, shard in trained.items() if shard.grad is None and shard.parameter not in towers]
    return [f"{name} is trained, and gets no gradient" for name in missed[:1]]


def faults_in_draws(state: State) -> list[str]:
    """Of initial weights that are all random."""
    shards = [shard for shard in state.shards.values() if shard.parameter.dtype == torch.float64]
    drawn = torch.cat([torch.zeros(0), *(shard.piece(shard.tensor).values.flatten().cpu() for shard in shards)])
    drawn = drawn[:_MOST_DRAWS]
    return ["The initial weights repeat their random numbers"] * (len(drawn.unique()) < 0.9 * len(drawn))


def faults_in_start(engine: RankEngine) -> list[str]:
    """No made-up weight is zero, but for a router's."""
    pieces = {name: shard.piece(shard.tensor).values for name, shard in engine.shards.items()}
    blank = [name for name, values in pieces.items() if values.numel() and not values.any()]
    return [f"{name} is neither read nor drawn" for name in blank if name not in router_weights(engine.model)][:1]


def faults_in_modes(model: Model, job: Job) -> list[str]:
    """Before a step. Other tasks turn dropout off."""
    off = [name for name, module in model.named_modules() if not module.training]
    if not off or job.settings.task not in ("lm", "distill"):
        return []
    bare = replace(job.source, lora=None, freeze=()).build(Mesh())
    meant = tuple(f"{name}." for name, module in bare.named_modules() if not module.training)
    wrong = [name for name in off if not f"{name}.".startswith(meant)]
    return [f"{name or 'The model'} is in eval mode in training" for name in wrong[:1]]


def faults_in_seeding(engine: RankEngine) -> list[str]:
    def first_draw(seed: int) -> float:
        with patch.object(engine, "seed", seed), engine._seeded():
            return torch.rand((), dtype=torch.float64, device=engine.mesh.device).item()

    return ["Dropout draws the same masks whatever train.seed"] * (first_draw(0) == first_draw(1))


def faults_in_order(rows: Rows, count: int, is_shuffled: bool) -> list[str]:
    """Of the first `count` rows and a few later ones, and of each source's first few epochs."""
    taken = [0] * len(rows.parts)
    for index in range(count):
        number, own = rows.source_of(index)
        if own != taken[number]:
            return [f"Row {index} is row {own} of its source, which had given {taken[number]} by then"]
        taken[number] += 1
    for index in (3**power for power in range(6, 16)):  # far into a long run
        number, own = rows.source_of(index)
        if own != (given := rows.given(index)[number]):
            return [f"Row {index} is row {own} of its source, which had given {given} by then"]
    for part in rows.parts:
        size = len(part)
        epochs = [[part.where(epoch * size + index) for index in range(size)] for epoch in range(_EPOCHS)]
        if any(sorted(each) != sorted(epochs[0]) for each in epochs):
            return ["An epoch does not have the rows that the first one has"]
        # A few rows may fall into the same order by chance, but not every time.
        fewest = _EPOCHS if size >= 14 else 3 if size >= 4 else 1
        if is_shuffled and len({repr(each) for each in epochs}) < fewest:
            return ["Two epochs have their rows in the same order"]
    return []


def faults_in_prompts(rows: Rows) -> list[str]:
    """A step has train.batch of them."""
    of_prompts = [part for part in rows.parts if getattr(part.corpus, "shape", None) == "prompts"]
    return ["A row has several prompts to sample from"] * any(len(each) < each.corpus.documents for each in of_prompts)


def faults_in_images(rows: Rows) -> list[str]:
    """Each image token is given its own part of its image, also where a row starts or ends inside one."""
    if not (form := rows.parts[0].corpus.image_format):
        return []
    documents = [each for index in range(len(rows)) for each in rows[index] if each.images][:_MOST_WITH_IMAGES]
    for document in [*documents, *map(_cut_inside_an_image, documents)]:
        parts = [image.start + part for image in document.images for part in range(math.prod(image.grid))]
        wanted = [parts.index(at) if at in parts else -1 for at in range(len(document.tokens))]
        if [slot >= 0 for slot in wanted] != (document.tokens == form.token).tolist():
            return ["A row's images do not lie where their tokens are"]
        images = collate([[document]], len(wanted), Mesh(), form).images
        if not images or images.slots[0, : len(wanted)].tolist() != wanted:
            return ["An image's tokens are not given their own parts of it"]
    return []


def _cut_inside_an_image(document: Document) -> Document:
    first = document.images[0]
    cut = max(0, min(first.start + math.prod(first.grid), len(document.tokens)) - 1)
    images = [image._replace(start=image.start - cut) for image in document.images]
    return Document(document.tokens[cut:], document.targets[cut:], images)


def faults_in_samples(metrics: Mapping[str, Tensor], task: str, limit: float) -> list[str]:
    """Of a step on samples of the present weights."""
    if task == "grpo" and float(metrics.get("clipped", 0)):
        return ["Tokens are clipped in the first update on their samples"]
    gap = float(metrics.get("sampler_gap", 0))
    return [f"The sampler's log-probabilities are {gap:.1e} from those of training"] * (gap > limit)


def faults_in_frozen(saved: Mapping[str, Piece], loaded: Mapping[str, Tensor]) -> list[str]:
    """A checkpoint has frozen weights as their files had them, whatever dtype the run has held them in."""
    return [
        f"The checkpoint does not have {name} as it was loaded"
        for name, values in loaded.items()
        if (piece := saved.get(WEIGHTS + name))
        and not torch.allclose(piece.values.double(), values.double(), 1e-5, 1e-7)
    ][:1]


def faults_in_narrower_reading(checkpoint: Checkpoint, state: State) -> list[str]:
    """Of the checkpoint that `state` was read from. Frozen weights are held in another dtype than they are saved in."""
    weights = {key: piece for key, piece in state.pieces().items() if key.startswith(WEIGHTS)}
    pieces = {key: piece for key, piece in weights.items() if piece.values.dtype == torch.float64}
    narrow = {key: piece._replace(values=torch.zeros_like(piece.values).float()) for key, piece in pieces.items()}
    checkpoint.reader.fill(narrow.items())
    wrong = (key for key, piece in narrow.items() if not torch.equal(piece.values, pieces[key].values.float()))
    return [f"A checkpoint's {key} is not read into a narrower dtype as it is into its own" for key in wrong][:1]


def faults_in_validation(line: Mapping[str, Any], rows: Rows, task: str, is_rounded: bool) -> list[str]:
    count = "examples" if "examples" in line else "tokens"
    if "sources" not in line:  # a task of the user's own
        return []
    if task == "grpo" and any(source["loss"] != -source["reward"] for source in line["sources"]):
        return ["The validation loss is not the negative reward, so a better step has no lower one"]
    faults, sums = [], [source["loss"] * source[count] for source in line["sources"]]
    had = [part.corpus.documents if count == "examples" else part.corpus.targets for part in rows.parts]
    if (counted := [source[count] for source in line["sources"]]) != had:
        faults.append(f"Validation counts {counted} {count}, of sources that have {had}")
    if not math.isclose(line["loss"] * line[count], sum(sums), rel_tol=_LIMIT, abs_tol=_LIMIT):
        faults.append(f"The validation loss is not the mean over its sources' {count}")
    # That of samples is made of their rewards, which may well be whole numbers.
    is_of_logits = is_rounded and getattr(rows.parts[0].corpus, "shape", None) != "prompts"
    if is_of_logits and sums[0] and math.isclose(sums[0], torch.tensor(sums[0]).bfloat16().item(), rel_tol=1e-12):
        faults.append("The validation loss is summed with only bfloat16's precision")
    return faults
