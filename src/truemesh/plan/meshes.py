"""Every mesh that a model and a batch can run on."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, get_args

from truemesh.batch import token_multiple
from truemesh.layers.model import Model, reads_images
from truemesh.models.family import Config
from truemesh.run.layout import divisors, why_no_pipeline
from truemesh.run.recipe import MeshTable
from truemesh.run.reproducible import why_no_mesh
from truemesh.run.settings import Settings

SCHEDULES = get_args(MeshTable.model_fields["schedule"].annotation)


class Split(NamedTuple):
    """The axes that change what a layer runs. The meshes that have the same ones share their traces."""

    tp: int
    cp: int
    ep: int


class Meshes:
    """Of `devices` ranks. `pins` has the dotted keys that are not to be chosen. A teacher is the second model."""

    def __init__(
        self, settings: Settings, models: Sequence[tuple[Config, Model]], devices: int, pins: Mapping[str, Any]
    ) -> None:
        self.settings, self.devices, self.pins, self.model = settings, devices, pins, models[0][1]
        model, has_pipeline = models[0][1], not any(why_no_pipeline(each) for _, each in models)
        self.most_stages = len(model.units) - sum(map(reads_images, model.units.values())) if has_pipeline else 1
        self.divisors = divisors(devices, at_most=devices)
        heads, seq_len = min(config.get("num_attention_heads", math.inf) for config, _ in models), settings.data.seq_len
        experts = math.gcd(*(each.expert_multiple for _, each in models)) if model.expert_multiple else 1
        splits = (
            Split(tp, cp, ep)
            for tp in self._sizes("tp", devices)
            for cp in self._sizes("cp", devices // tp)
            for ep in self._sizes("ep", math.gcd(devices, experts))
            if tp <= heads and (token_multiple(cp, tp) <= seq_len or pins.keys() >= {"mesh.tp", "mesh.cp"})
        )
        self.splits = [split for split in splits if any(self.of(split))]

    def of(self, split: Split) -> Iterator[list[MeshTable]]:
        """For each choice of sizes, a mesh with each schedule that it can run."""
        rest, train = self.devices // split.tp // split.cp, self.settings.train
        for pp, dp_shard in itertools.product(self._sizes("pp", rest), self._sizes("dp_shard", rest)[::-1]):
            dp_replicate, left = divmod(rest, pp * dp_shard)
            if left or dp_replicate != self.pins.get("mesh.dp_replicate", dp_replicate):
                continue
            if (train.batch % (rest // pp) and not train.reproducible) or dp_shard * split.cp * split.tp % split.ep:
                continue
            sizes = {"pp": pp, "dp_replicate": dp_replicate, "dp_shard": dp_shard, **split._asdict()}
            mesh = self.settings.mesh.model_copy(update=sizes)
            if train.reproducible and why_no_mesh(self.settings, mesh, self.model):
                continue
            if scheduled := self._scheduled(mesh):
                yield scheduled

    def micro_batches(self, mesh: MeshTable) -> list[int]:
        """Ascending."""
        if self.settings.train.reproducible:
            return [self.settings.train.micro_batch]
        rows = self.settings.train.batch // mesh.data_ranks
        sizes = [self.pins["train.micro_batch"]] if "train.micro_batch" in self.pins else divisors(rows, at_most=rows)
        return [size for size in sizes if rows % size == 0 and mesh.takes(rows // size)]

    def _sizes(self, axis: str, of: int) -> list[int]:
        return [size for size in self.divisors if of % size == 0 and size == self.pins.get(f"mesh.{axis}", size)]

    def _scheduled(self, mesh: MeshTable) -> list[MeshTable]:
        names = (
            [self.pins["mesh.schedule"]] if "mesh.schedule" in self.pins else SCHEDULES[: 1 if mesh.pp == 1 else None]
        )
        runs = {name: each for name in names if self.micro_batches(each := mesh.model_copy(update={"schedule": name}))}
        if "1f1b" in runs:  # which takes as long as gpipe, with less memory
            runs.pop("gpipe", None)
        filled = [each for each in runs.values() if len(each.stage_ranks) <= self.most_stages]
        # Stages without a unit run, but are of no use to one who has not asked for them.
        return filled or ([*runs.values()] if "mesh.pp" in self.pins and self.most_stages > 1 else [])
