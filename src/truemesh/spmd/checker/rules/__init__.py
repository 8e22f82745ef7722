"""The rules for torch's own ops. Each asks: is the result on the pieces a piece of the result on the whole?"""

from truemesh.spmd.checker.rules import contractions, factories, indexing, pointwise, reductions, views

__all__ = ["contractions", "factories", "indexing", "pointwise", "reductions", "views"]
