"""A recipe with every default worked out, and what each part below is given of it."""

import math
from typing import Literal

import torch
from pydantic import ConfigDict, Field

from truemesh.layers.router import Balancing
from truemesh.optim.options import OptimOptions
from truemesh.optim.schedule import LrSchedule
from truemesh.parallel.options import BlockModes, Options
from truemesh.run.recipe import DataTable, MoeTable, OptimTable, Recipe, TrainTable

_FROZEN = ConfigDict(frozen=True)


class DataSettings(DataTable):
    model_config = _FROZEN
    seq_len: int
    cache: str


class TrainSettings(TrainTable):
    model_config = _FROZEN
    micro_batch: int
    dtype: Literal["bfloat16", "float32", "float64"]
    device: Literal["cpu", "cuda"]
    compile: Literal["none", "blocks", "full"]
    hold_weights: bool
    validate_every: int
    # What recompute = "auto" stands for. It is no key: each start chooses anew, for its own mesh and memory.
    block_modes: BlockModes = Field((), exclude=True)


class OptimSettings(OptimTable):
    model_config = _FROZEN
    warmup: int


class MoeSettings(MoeTable):
    model_config = _FROZEN
    aux_loss: float
    bias_rate: float


class Settings(Recipe):
    model_config = _FROZEN
    out: str
    data: DataSettings
    train: TrainSettings
    optim: OptimSettings
    moe: MoeSettings

    def rows_before(self, step: int) -> int:
        """Of the data, that are taken once so many steps are done."""
        return math.ceil(step / self.grpo.updates) * self.train.batch

    def steps_for(self, rows: int) -> int:
        """Of the whole run, on data with so many rows in an epoch."""
        if not (epochs := self.train.epochs):
            return self.train.steps
        return max(1, math.ceil(round(epochs * rows / self.train.batch, 9))) * self.grpo.updates

    @property
    def micro_batches(self) -> int:
        """Of a data rank in a step."""
        if self.train.reproducible:
            return self.mesh.turns_for(self.train.batch // self.train.micro_batch)
        return self.train.batch // self.mesh.data_ranks // self.train.micro_batch

    @property
    def options(self) -> Options:
        train, base = self.train, self.lora.base
        # As FSDP2 does in a pipeline. Otherwise each micro-batch under way would keep a cast of the weights.
        holds = train.hold_weights or (train.weights == "fsdp2" and self.mesh.pp > 1)
        return Options(
            dtype=getattr(torch, train.dtype),
            weights=train.weights,
            recompute=train.recompute,
            block_modes=train.block_modes,
            memory_gib=train.memory_gib,
            compile=train.compile,
            compiler=train.compiler,
            kernels=train.kernels,
            schedule=self.mesh.schedule,
            seq_len=self.data.seq_len,
            packs=self.data.pack,
            holds_weights=holds,
            accumulates=self.micro_batches > 1,
            frozen_dtype=getattr(torch, base) if base and base != "nf4" else None,
            holds_packed=holds,
            reproducible=train.reproducible,
        )

    @property
    def optim_options(self) -> OptimOptions:
        optim = self.optim
        return OptimOptions(
            lr=optim.lr,
            weight_decay=optim.weight_decay,
            betas=(optim.betas[0], optim.betas[1]),
            eps=optim.eps,
            clip=optim.clip,
            schedule=LrSchedule(
                optim.schedule, optim.warmup, self.train.steps, optim.final_lr_ratio, optim.decay_ratio
            ),
            overrides=[(group.match, group.model_dump(exclude={"match"}, exclude_none=True)) for group in optim.groups],
            balancing=Balancing(self.moe.aux_loss, self.moe.bias_rate),
            kind=optim.kind,
        )
