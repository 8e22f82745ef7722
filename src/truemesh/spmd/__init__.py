"""Meshes, sharding types, typed collectives and their checker. Needs only torch."""

from truemesh.spmd.checker.errors import MissingRule, ShardingError
from truemesh.spmd.checker.registry import register_rule, register_signature
from truemesh.spmd.checking import assert_type, typecheck
from truemesh.spmd.collectives import maximum, redistribute
from truemesh.spmd.mesh import Axis, Mesh
from truemesh.spmd.routing import Route, combine, dispatch, plan_route
from truemesh.spmd.types import I, P, R, S

__all__ = [
    "Axis",
    "I",
    "Mesh",
    "MissingRule",
    "P",
    "R",
    "Route",
    "S",
    "ShardingError",
    "assert_type",
    "combine",
    "dispatch",
    "maximum",
    "plan_route",
    "redistribute",
    "register_rule",
    "register_signature",
    "typecheck",
]
