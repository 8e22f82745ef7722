"""Running micro-batches through a pipeline, by the schedules of torch.distributed.pipelining."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import pipelining

from truemesh._torch import pipelining as torch_pipelining
from truemesh.kernels.precision import sum_dtype
from truemesh.layers.model import Model
from truemesh.parallel.crossing import Crossing
from truemesh.parallel.options import Options
from truemesh.parallel.stage import Stage, StageForward
from truemesh.spmd import Mesh

SCHEDULE_CLASSES = {
    "gpipe": "ScheduleGPipe",
    "1f1b": "Schedule1F1B",
    "interleaved": "ScheduleInterleaved1F1B",
    "zero_bubble": "ScheduleZBVZeroBubble",
    "dualpipe": "ScheduleDualPipeV",
}


def splits_backward(model: Model, options: Options) -> bool:
    """Whether the schedules that can do so may put off the weights' gradients, to fill their bubbles."""
    # A recomputed or compiled block would run all of its backward in each half of a split one.
    # torch cannot split it at all where a weight is used twice, as it may be in a user's model.
    # And it runs no hooks, by which a reproducible run takes each micro-batch's gradients.
    is_plain = not options.recomputes and options.compile == "none" and not options.reproducible
    return is_plain and model.uses_weights_once and torch_pipelining.can_split_backward()


class Schedule:
    """For so many micro-batches, of one shape. `crossings` has what follows each stage."""

    forward: StageForward

    def __init__(
        self, stages: list[Stage], mesh: Mesh, options: Options, count: int, crossings: list[Crossing], split: bool
    ) -> None:
        self.stages, self.count, self.crossings, self.splits_backward = stages, count, crossings, split
        self.sum_dtype = sum_dtype(options.dtype)
        own = [_TorchStage(self, stage, mesh) for stage in stages]
        # The loss has its scale already, so the gradients must not be divided by the number of micro-batches.
        self._torch_schedule = torch_pipelining.schedule_class(SCHEDULE_CLASSES[options.schedule])(
            own if len(own) > 1 else own[0], count, lambda loss, _: loss.sum(), scale_grads=False
        )

    def fits(self, count: int, crossings: list[Crossing]) -> bool:
        return (count, crossings) == (self.count, self.crossings)

    def run(self, forward: StageForward) -> list[Tensor]:
        self.forward, losses = forward, list[Tensor]()
        # torch cuts its inputs into micro-batches. Ours are cut already, so it is given only their numbers.
        numbers = torch.arange(self.count)
        self._torch_schedule.step(*[numbers] * self.stages[0].is_first, target=numbers, losses=losses)
        del self.forward  # which holds the batches
        return [loss.detach() for loss in losses]


class _TorchStage(pipelining.PipelineStage):
    def __init__(self, schedule: Schedule, stage: Stage, mesh: Mesh) -> None:
        def message_after(index: int) -> Tensor:
            return schedule.crossings[index].empty_message(mesh.device).requires_grad_()

        loss = torch.empty(1, dtype=schedule.sum_dtype, device=mesh.device, requires_grad=True)
        # With both shapes given, torch does not run the stage once more to find them.
        super().__init__(
            stage.weights.model,
            stage.index,
            stage.count,
            mesh.device,
            input_args=(torch.arange(1) if stage.is_first else message_after(stage.index - 1),),
            output_args=(loss if stage.is_last else message_after(stage.index),),
            group=mesh.process_group(mesh.pp),
        )
        self.schedule, self.stage, self.number = schedule, stage, 0

    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        """Older torch greets the neighbours first, in ways that gloo refuses: to itself, and in two dtypes."""
        greetings = [op for op in super()._get_init_p2p_neighbors_ops() if op.group_peer != self.group_rank]
        for op in greetings:
            op.tensor = op.tensor.float()
        return greetings

    def forward_one_chunk(self, fwd_chunk_id: int, *args: Any, **kwargs: Any) -> Any:
        self.number = fwd_chunk_id
        return super().forward_one_chunk(fwd_chunk_id, *args, **kwargs)

    def forward_maybe_with_nosync(self, message: Tensor) -> Tensor:
        crossings, index = self.schedule.crossings, self.stage.index
        is_cut_off = not (self.is_first or self.stage.follows_training)
        x = None if self.is_first else crossings[index - 1].unpack(message.detach() if is_cut_off else message)
        y = self.schedule.forward(self.stage, self.number, x)
        y = y.reshape(1).clone() if self.is_last else crossings[index].pack(y)
        # torch always sends a gradient back. This one is zeros, and takes no backward through the frozen units.
        return y + message[:0].sum().to(y.dtype) if is_cut_off else y

    def backward_maybe_with_nosync(self, backward_type: str, bwd_kwargs: dict, last_backward: bool = False) -> Any:
        result = self._backward(backward_type, bwd_kwargs, last_backward)
        self.stage.weights.graph.finish_micro_batch()
        return result

    def _backward(self, backward_type: str, bwd_kwargs: dict, last_backward: bool) -> Any:
        if backward_type == "weight":
            torch_pipelining.make_room_for_gradients(bwd_kwargs["param_groups"], self.schedule.sum_dtype)
        if backward_type != "input" or self.schedule.splits_backward:
            return super().backward_maybe_with_nosync(backward_type, bwd_kwargs, last_backward)
        # For a split backward torch wraps the loss in a tuple, in which a whole one would silently pass it over.
        whole = bwd_kwargs | ({"stage_output": bwd_kwargs["stage_output"][0]} if self.is_last else {})
        return super().backward_maybe_with_nosync("full", whole, last_backward)[0], []
