"""Bugs that real trainers have shipped, each planted in the real code by replacing a method or a module's global.

A fault is also a model, `tests.check.faults:NAME`, so that every rank plants it as it builds.
"""

from tests.check.faults import hangs, hybrid, models, pieces, scales, state, sums, wrong_models  # noqa: F401
from tests.check.faults.models import recomputing, sound, sound_moe
from tests.check.faults.planting import plant, restore, watching
from tests.check.faults.table import FAULTS, HYBRID_FAULTS

__all__ = ["FAULTS", "HYBRID_FAULTS", "plant", "recomputing", "restore", "sound", "sound_moe", "watching"]


def __getattr__(name):
    if name.removesuffix("_twin") not in FAULTS:
        raise AttributeError(name)
    fault = FAULTS[name.removesuffix("_twin")]

    def build(mesh, small):
        plant(fault.twin if name.endswith("_twin") else fault.bug)
        return getattr(models, fault.model)(mesh, small)

    return build
