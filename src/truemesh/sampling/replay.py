"""Decoding in CUDA graphs. A GPU ends a step's small kernels far sooner than the host can launch them one by one."""

from collections.abc import Callable

from torch import Tensor

from truemesh import devices
from truemesh.batch import Batch
from truemesh.engine import RankEngine
from truemesh.layers.cache import Decode
from truemesh.layers.head import Head


class ReplayedSteps:
    """While the cache keeps its shapes: the first step runs as usual, the second is recorded, and all others replay it.

    So whatever happens only once, such as a kernel's trial or the growth of the cache, is never recorded.
    """

    def __init__(self, engine: RankEngine, forward: Callable[[Batch], object], cache: Decode) -> None:
        self.engine, self.forward, self.cache = engine, forward, cache
        self.replay: Callable[[], None] | None = None

    def hidden_states(self, given: Tensor) -> tuple[Head, Tensor]:
        """`given` stacks the row's tokens and their positions. The result is what the head is given."""
        if self.cache.has_new_shapes:
            self.replay, self.given = None, given
            self._run()
        else:
            self.given.copy_(given)
            self.replay = self.replay or self._record()
            self.replay()
        return self.result

    def _record(self) -> Callable[[], None]:
        if not devices.is_gpu(self.engine.mesh.device):
            return self._run
        for stage in self.engine.pipeline.stages:
            stage.weights.prepare_to_record()
        return devices.recorded(self._run)

    def _run(self) -> None:
        def keep(head: Head, x: Tensor) -> Tensor:
            self.result = head, x[0]
            return x.new_zeros(())

        tokens, positions = self.given
        self.forward(Batch(tokens, tokens, positions, positions, cache=self.cache, instead_of_loss=keep))
