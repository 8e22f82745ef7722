"""What is known of each fault. The decorators enter a function that plants one, under the function's name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

TP, DP, CP, PP = "tp=2", "dp_shard=2", "cp=2", "pp=2"
NO_SP, EP = "tp=2,sequence_parallel=false", "dp_shard=2,ep=2"


@dataclass
class Fault:
    bug: Callable[[], None]
    layout: str
    finder: str
    # A pattern for what the finder says.
    message: str
    # The sound model that it is planted in.
    model: str
    # Plants the same change done right, where the real code is not that already.
    twin: Callable[[], None] | None = None


FAULTS, HYBRID_FAULTS = {}, {}


def fault(layout, finder, message, model="sound", table=FAULTS):
    def enter(bug):
        table[bug.__name__] = Fault(bug, layout, finder, message, model)
        return bug

    return enter


moe_fault = partial(fault, model="sound_moe")
hybrid_fault = partial(fault, model="qwen3.5-vision", table=HYBRID_FAULTS)


def twin(right):
    FAULTS[right.__name__.removesuffix("_twin")].twin = right
    return right
