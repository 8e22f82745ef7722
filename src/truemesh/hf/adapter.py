"""A LoRA run's adapters, in peft's files."""

import json
import re
from collections import defaultdict
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from truemesh.errors import InputError
from truemesh.hf.adapter_reading import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from truemesh.hf.whole_weights import WholeWeights
from truemesh.models.forms import Part
from truemesh.models.registry import family_of


def adapter_files(saved: WholeWeights, dtype: torch.dtype) -> dict[str, bytes]:
    if not saved.lora:
        raise InputError("The run trained no adapters (lora.rank is 0). Leave --adapter out.")
    if not saved.base_name:
        raise InputError("The run started from random weights, which no adapter can name. Leave --adapter out.")
    parts: dict[str, list[tuple[Part, Tensor, Tensor]]] = defaultdict(list)
    for name, (down, up) in saved.factors.items():
        (part,) = family_of(saved.config).forms(name, (len(up), down.shape[1]), saved.config)[0]
        parts[part.key.removesuffix(".weight")].append((part, down, up))

    tensors, (rank, alpha, *_) = {}, saved.lora
    for module, own in parts.items():
        for factor, tensor in zip("AB", _joined(own), strict=True):
            tensors[f"base_model.model.{module}.lora_{factor}.weight"] = tensor.to(dtype)
    fused = {re.escape(module): len(own) for module, own in parts.items() if len(own) > 1}
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": saved.base_name,
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": list(parts),
        "rank_pattern": {module: rank * count for module, count in fused.items()},
        "alpha_pattern": {module: alpha * count for module, count in fused.items()},
        "inference_mode": True,
    }
    return {ADAPTER_WEIGHTS: save(tensors, {"format": "pt"}), ADAPTER_CONFIG: json.dumps(config, indent=2).encode()}


def _joined(own: list[tuple[Part, Tensor, Tensor]]) -> list[Tensor]:
    """Where transformers fuses projections, their adapters make one of the summed rank, with B zero off its blocks."""
    ups = []
    for part, _, up in own:
        ups.append(up.new_zeros(part.shape[0], up.shape[1]))
        ups[-1][part.where] = up
    return [torch.cat([down for _, down, _ in own]), torch.cat(ups, 1)]
