"""What `train.reproducible` selects and refuses, and what must stay the same beside the recipe."""

import math
import platform
from typing import Any

import torch

from truemesh import devices
from truemesh.checkpoint.reading import Checkpoint
from truemesh.console import note, warn
from truemesh.errors import InputError
from truemesh.kernels.blas import better_blas
from truemesh.layers.model import Model
from truemesh.layers.stacked import StackAdapter
from truemesh.models.fallback.model import FallbackModel
from truemesh.parallel.repeatable import fixed_threads
from truemesh.run.layout import divisors
from truemesh.run.recipe import TASKS, MeshTable, Recipe
from truemesh.run.settings import Settings

# Those that leave a compiled block's graph as it is.
COMPILED_MODES = ("none", "full")
# In tokens: about what a micro-batch costs beside its own, and a size at which that no longer matters.
_OVERHEAD, _ENOUGH_TOKENS = 128, 1024
_FEW_RANKS = 4
_WHY_NOT = {
    "tp": "it splits the sums inside a row's matmuls between ranks",
    "cp": "it splits the sum over a row's tokens between ranks",
}


def fixed_micro_batch(batch: int, seq_len: int) -> int:
    """The bits depend on it, so the mesh has no say. Short rows go together, as suits the worst of a few data ranks."""

    def slowdown(size: int, ranks: int) -> float:
        return math.ceil(batch / size / ranks) * (_OVERHEAD + size * seq_len) / (_OVERHEAD + batch * seq_len / ranks)

    sizes = divisors(batch, at_most=min(_ENOUGH_TOKENS // seq_len, batch // _FEW_RANKS))
    return min(sizes, key=lambda size: max(slowdown(size, ranks) for ranks in divisors(batch, at_most=_FEW_RANKS)))


def select_keys(recipe: Recipe) -> None:
    """In place, once the device is known and before the other defaults."""
    train = recipe.train
    train.micro_batch, train.weights, train.compile = None, "graph", train.compile or "none"
    if train.device != "cpu" and train.kernels == "auto":  # fla chooses its kernels by timing them, on each rank
        train.kernels = "torch"


def is_pinned_by_compiler(settings: Settings) -> bool:
    """Whether the weights must be held, and recomputation be one of COMPILED_MODES, for all graphs to be alike."""
    return settings.train.reproducible and settings.train.compile != "none"


def must_hold(settings: Settings, model: Model) -> bool:
    return is_pinned_by_compiler(settings) or (settings.train.reproducible and isinstance(model, FallbackModel))


def why_no_mesh(settings: Settings, mesh: MeshTable, model: Model) -> str:
    """Empty if the bits are the same on this mesh."""
    for axis, reason in _WHY_NOT.items():
        if (size := getattr(mesh, axis)) > 1:
            ranks = mesh.dp_shard * mesh.tp * mesh.cp
            flags = " ".join(f"--mesh.{each} 1" for each in _WHY_NOT if getattr(mesh, each) > 1)
            return f"mesh.{axis} = {size}, since {reason}. This would work: {flags} --mesh.dp-shard {ranks}."
    if mesh.pp > 1 and (shared := [name for name, entry in model.declared().items() if len(entry.holders) > 2]):
        return (
            f"mesh.pp with {shared[0]}, which three layers or more share: the stages would decide the order of its "
            "sums. This would work: --mesh.pp 1."
        )
    if mesh.ep == 1:
        return ""
    if not model.has_only_known_layers():
        return "mesh.ep with layers of your own, whose experts would mix the ranks' rows. This would work: --mesh.ep 1."
    if any(isinstance(layer, StackAdapter) and layer.lora_dropout for layer in model.modules()):
        return (
            "mesh.ep with lora.dropout in the experts, whose masks are drawn by the rank that has the expert. "
            "This would work: --lora.dropout 0."
        )
    if settings.train.compile != "none":
        return "mesh.ep with train.compile, which would make other kernels for it. Leave one of them out."
    if settings.train.device == "cpu" and fixed_threads() > 1:
        return "mesh.ep on several threads, which share the experts' rows by their number. Set OMP_NUM_THREADS=1."
    return ""


def check_covered(settings: Settings, model: Model) -> None:
    if reason := why_no_mesh(settings, settings.mesh, model) or _why_not(settings, model):
        raise InputError(f"train.reproducible does not cover {reason}")


def _why_not(settings: Settings, model: Model) -> str:
    train = settings.train
    if settings.task == "grpo":
        return 'the task "grpo", whose sampler runs as many sequences together as the mesh has room for.'
    if settings.task not in TASKS:
        return f"the task {settings.task}, since a task of your own may batch or sum by the mesh."
    if train.compile == "full":
        return 'train.compile = "full", whose graph follows the mesh. This would work: --train.compile blocks.'
    if train.compile != "none" and train.recompute not in COMPILED_MODES:
        return (
            f'train.compile with train.recompute = "{train.recompute}", which would change what the compiler fuses. '
            "This would work: --train.recompute full."
        )
    if must_hold(settings, model) and not train.hold_weights:
        cause = (
            "a compiled graph would have the gathers in it"
            if train.compile != "none"
            else "transformers' code may gather more often on one rank"
        )
        return f"train.hold_weights = false here, since {cause}. This would work: --train.hold-weights true."
    return ""


def conditions(settings: Settings) -> dict[str, Any]:
    """What the bits depend on, of all that a resume may change. A checkpoint keeps it."""
    train = settings.train
    if train.device == "cpu":
        hardware = {"the device": f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"}
        hardware |= {"the number of threads": str(fixed_threads()), "BLAS": "OpenBLAS" if better_blas() else "torch's"}
    else:
        hardware = {"the device": devices.gpu_name(devices.current_device(train.device))}
    keys = {f"train.{key}": getattr(train, key) for key in ("dtype", "micro_batch", "compile", "compiler", "kernels")}
    return hardware | {"torch": str(torch.__version__)} | keys


def tell_of_bits(settings: Settings, resumed: Checkpoint | None) -> None:
    train, then = settings.train, resumed.identity.get("reproducible", {}) if resumed else {}
    if not train.reproducible:
        if then:
            warn("The run had train.reproducible until now. From here on, its bits depend on the mesh.")
        return
    threads = f", on {fixed_threads()} thread{'s' * (fixed_threads() > 1)} a rank" * (train.device == "cpu")
    note(f'Bits   the same on any mesh, with micro_batch = {train.micro_batch} and weights = "graph"{threads}')
    run = settings.micro_batches * settings.mesh.data_ranks
    if idle := run - train.batch // train.micro_batch:
        note(f"Bits   {idle:,} of a step's {run:,} micro-batches are empty, to fill the mesh")
    if settings.mesh.ep > 1 and train.device != "cpu":
        warn(
            "With mesh.ep, the bits are the same only if the GPU's grouped matmul gives an expert the same whatever "
            "the other groups are, which torch does not promise. Compare a few steps with mesh.ep = 1."
        )
    if resumed and not then:
        warn("The run did not have train.reproducible until now. It has the same bits only from this checkpoint on.")
    now = conditions(settings) if then else {}
    if changes := [f"{key} was {was} and is now {now[key]}" for key, was in then.items() if now.get(key, was) != was]:
        warn(f"The bits will not be those of a run that had not stopped: {'; '.join(changes)}.")
