"""LoRA: low-rank adapters on a model's projections, with everything else frozen."""

from fnmatch import fnmatchcase
from typing import NamedTuple

from truemesh.errors import InputError
from truemesh.layers.linear import Linear
from truemesh.layers.model import Model, reads_images

FACTORS = ("lora_A", "lora_B")


class Lora(NamedTuple):
    rank: int
    alpha: float
    # With none, every projection outside the vision tower.
    targets: tuple[str, ...] = ()


def is_adapter(name: str) -> bool:
    return name.rpartition(".")[2] in FACTORS


def add_adapters(model: Model, lora: Lora) -> None:
    in_text = {layer for unit in model.units.values() if not reads_images(unit) for layer in unit.modules()}
    projections = {name: layer for name, layer in model.named_modules() if isinstance(layer, Linear)}
    if not projections:
        raise InputError("lora.rank is set, but the model has no ColumnLinear or RowLinear to adapt.")
    for target in lora.targets:
        if not any(_matches(target, name) for name in projections):
            known = ", ".join(dict.fromkeys(_as_in_transformers(name).rpartition(".")[2] for name in projections))
            raise InputError(f'lora.targets: "{target}" matches no projection. The model has {known}.')
    model.requires_grad_(False)
    for name, layer in projections.items():
        if any(_matches(target, name) for target in lora.targets) if lora.targets else layer in in_text:
            layer.add_adapter(lora.rank, lora.alpha / lora.rank)


def _matches(target: str, name: str) -> bool:
    """As in peft, the end of a name is enough."""
    names = (name, _as_in_transformers(name))
    return any(fnmatchcase(each, pattern) for each in names for pattern in (target, f"*.{target}"))


def _as_in_transformers(name: str) -> str:
    """Where it has queries, keys and values in one projection, they are three here."""
    owner, _, leaf = name.rpartition(".")
    return owner if owner.endswith("qkv") and leaf in ("q", "k", "v") else name
