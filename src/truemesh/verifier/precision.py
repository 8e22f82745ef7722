"""Whether a bfloat16 run keeps its sums and its state in float32.

Beside the rounding of the activations, that of a sum is too small to see in a comparison with one device. But a step's
gradient is the sum of its parts' gradients to float32's precision, and a float32 value has bits that bfloat16 lacks.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from truemesh.batch import NO_TARGET, Batch
from truemesh.engine import RankEngine
from truemesh.parallel.ranks import gather_objects
from truemesh.spmd import R

# Far above float32's rounding, and far below bfloat16's.
_LIMIT = 2**-15
# Fewer values than this may agree or differ by chance.
_ENOUGH = 24
_LOSS = "the loss"
# Within it, the engine has the loss and the gradients of these micro-batches alone, scaled as the whole step's are.
RunPart = Callable[[Sequence[Batch]], AbstractContextManager[None]]


def faults_in_sums(engine: RankEngine, batches: Sequence[Batch], run: RunPart) -> list[str]:
    """After the step's `forward_backward`. Every rank calls this."""

    def of(is_kept: Callable[[int], bool]) -> dict[str, Tensor]:
        with run([batch if is_kept(index) else _blank(batch) for index, batch in enumerate(batches)]):
            return _results(engine)

    mesh, faults, shards = engine.mesh, [], engine.shards
    whole = first = _results(engine)
    experts = {name for name in whole if name != _LOSS and shards[name].declaration.per_expert}
    # Under ep, the tokens of several data ranks meet in one product, which is rounded as a whole.
    are_mixed = math.prod(mesh.atoms[atom] for atom in mesh.ep.atoms if atom in mesh.dp.atoms) > 1
    splits = [(mesh.dp.rank == 0, whole.keys() - experts if are_mixed else whole.keys())]
    splits = [(True, experts)] * (are_mixed and len(batches) > 1) + splits * (len(batches) * mesh.dp.size > 1)
    for is_first, names in splits:
        first, rest = (of(lambda at: (is_first and at == 0) == wanted) for wanted in (True, False))  # noqa: B023
        if wrong := [
            name for name in whole if name in names and _is_rounded(whole[name], first.get(name), rest.get(name))
        ]:
            what = wrong[0] if wrong[0] == _LOSS else f"the gradient of {wrong[0]}"
            faults.append(f"The sum of {what} over micro-batches and data ranks has less than float32's precision")
    dense = [name for name in first if name != _LOSS and name not in experts]
    for axis, summed in ((mesh.cp, dense), (mesh.tp, [name for name in dense if shards[name].declaration.tp is R])):
        if axis.size > 1 and _is_bfloat16(first[name] for name in summed):
            faults.append(f"The sum of the gradients over {axis.name} has only bfloat16's precision")
    return faults


def faults_in_state(engine: RankEngine) -> list[str]:
    """After an update."""
    trained = {name for name, shard in engine.shards.items() if shard.parameter.requires_grad}
    # Muon's first momentum may be one gradient as it is.
    kept = {key: piece for key, piece in engine.state.pieces().items() if key.startswith(("weights/", "exp_avg"))}
    short = [key for key, piece in kept.items() if key.partition("/")[2] in trained and _is_bfloat16([piece.values])]
    short += [name for name, buffer in engine.model.saved_buffers().items() if buffer.dtype == torch.bfloat16]
    return [f"{key} has only bfloat16's precision" for key in short[:1]]


def gradient_norm(engine: RankEngine) -> float:
    """Worked out apart from the step's own. Every rank calls this."""
    shards = [shard for shard in engine.shards.values() if shard.is_first_copy]
    own = sum(
        float(shard.piece(grad).values.double().square().sum()) for shard in shards if (grad := shard.grad) is not None
    )
    return math.sqrt(sum(gather_objects(own)))


def faults_in_norm(of_step: Tensor, apart: float) -> list[str]:
    is_right = math.isclose(float(of_step), apart, rel_tol=_LIMIT)
    return [] if is_right else [f"The gradient norm is {float(of_step):.7g}, and that of the gradients {apart:.7g}"]


def _results(engine: RankEngine) -> dict[str, Tensor]:
    grads = {
        name: shard.piece(grad).values.clone()
        for name, shard in engine.shards.items()
        if (grad := shard.grad) is not None
    }
    return {_LOSS: engine.pending[-1].loss, **grads}


def _blank(batch: Batch) -> Batch:
    """It takes the same forward, and adds nothing to any loss."""
    none: dict = {
        "targets": torch.full_like(batch.targets, NO_TARGET),
        "past_end": torch.ones_like(batch.targets).bool(),
    }
    return batch._replace(**none, ahead=tuple(each._replace(**none) for each in batch.ahead))


def _is_rounded(whole: Tensor, first: Tensor | None, rest: Tensor | None) -> bool:
    if first is None or rest is None:
        return False
    whole, first, rest = (each.double() for each in (whole, first, rest))
    is_off = ((whole - first - rest).abs() > _LIMIT * (first.abs() + rest.abs()))[(first != 0) & (rest != 0)]
    return (not whole.ndim or len(is_off) >= _ENOUGH) and bool(is_off.sum() > len(is_off) / 4)


def _is_bfloat16(tensors: Iterable[Tensor]) -> bool:
    values = torch.cat([torch.zeros(0), *(tensor[tensor != 0].cpu() for tensor in tensors)])
    return len(values.unique()) >= _ENOUGH and torch.equal(values, values.bfloat16().to(values.dtype))
