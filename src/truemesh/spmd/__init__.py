"""Meshes, sharding types and typed collectives. Needs only torch."""

from truemesh.spmd.collectives import maximum, redistribute
from truemesh.spmd.mesh import Axis, Mesh
from truemesh.spmd.types import I, P, R, S

__all__ = ["Axis", "I", "Mesh", "P", "R", "S", "maximum", "redistribute"]
