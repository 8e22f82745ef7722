"""How long a collective takes, by where the ranks of its axis lie."""

import functools
import math

from truemesh.check.traffic import sent_of
from truemesh.plan.hardware import Hardware
from truemesh.spmd import Axis, Mesh


class Links:
    """A host has consecutive ranks, and each device has a network port of its own."""

    def __init__(self, mesh: Mesh, hardware: Hardware) -> None:
        self.mesh, self.hardware = mesh, hardware
        self._together = functools.cache(self._ranks_on_a_host)

    def seconds(self, kind: str, axis: Axis, size: float) -> float:
        """For `size` bytes from each rank."""
        if axis.size == 1 or not size:
            return 0.0
        hardware, ranks, together = self.hardware, axis.size, self._together(axis)
        link, network = hardware.link_gb_per_s * 1e9, hardware.network_gb_per_s * 1e9
        near, far = hardware.link_microseconds / 1e6, hardware.network_microseconds / 1e6
        crosses = together < ranks
        if kind == "send":
            return size / network + far if crosses else size / link + near
        if kind == "all-to-all":
            return size / ranks * max((together - 1) / link, (ranks - together) / network) + (far if crosses else near)
        # Several rings run side by side, and each leaves a host by another port.
        rate = min(link, together * network) if crosses else link
        hosts = math.ceil(ranks / together)
        delay = ((hosts - 1) * far + (ranks - hosts) * near) * (2 if kind == "all-reduce" else 1)
        return sent_of(kind, ranks, size) / rate + delay

    def _ranks_on_a_host(self, axis: Axis) -> int:
        host, together, stride, span = self.hardware.devices_per_host, 1, 1, 1
        if self.mesh.size <= host:
            return axis.size
        for atom, size in reversed(self.mesh.atoms.items()):
            if atom in axis.atoms and size > 1:
                together, span = together * max(1, min(size, host // stride)), stride * size
            stride *= size
        # Groups that do not tile a host have some of their number across two.
        return max(1, together // 2) if span < host and host % span else together
