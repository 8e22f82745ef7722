"""A model that is wrong in the same way on every mesh, so that only transformers can tell."""

from dataclasses import replace

import torch

from tests.check.faults.planting import patch, watched, wrap
from tests.check.faults.table import EP, TP, fault, moe_fault
from truemesh.layers import Rope, context
from truemesh.models.registry import FAMILIES
from truemesh.spmd.mesh import TOKENS

WRONG_LOSS = r"the loss of the packed evaluation is off by (\S+)"


def as_one_document(places):
    return places * 0 + torch.arange(places.shape[TOKENS])


def attend_across_boundaries(module):
    def attend(real, q, k, v, places, cp, **options):
        return real(q, k, v, as_one_document(places), cp, **options)

    wrap(module, "attend_across", attend)


@fault(TP, "transformers", WRONG_LOSS)
def rope_scaling_ignored():
    def unscaled(real, rope, width, settings, *rest, **options):
        real(rope, width, {**settings, "rope_type": "default"}, *rest, **options)

    wrap(Rope, "__init__", unscaled)


@fault(TP, "transformers", WRONG_LOSS)
def attention_across_documents():
    attend_across_boundaries(context)


@moe_fault(EP, "transformers", WRONG_LOSS)
def experts_sorted_as_strings():
    family = FAMILIES["deepseek_v3"]

    def forms(name, shape, config):
        apart, *others = family.forms(name, shape, config)
        keys = sorted(part.key for part in apart)
        return [[part._replace(key=key) for part, key in zip(apart, keys, strict=True)], *others]

    wrong = watched("Family.forms", forms, family.forms, when=lambda name, *rest: name.endswith(".experts.down_proj"))
    patch.setitem(FAMILIES, family.model_type, replace(family, forms=wrong))
