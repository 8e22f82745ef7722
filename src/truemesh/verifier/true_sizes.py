"""As many of the run's true sizes as a few seconds allow."""

import math

from truemesh.models.family import text_of
from truemesh.models.fit import TrueSizes
from truemesh.models.source import ModelSource
from truemesh.run.recipe import MeshTable
from truemesh.run.settings import Settings
from truemesh.spmd import Mesh
from truemesh.verifier.shrink import Scale, small_source

_MOST_PARAMETERS = 8_000_000
# Of a step: its tokens times the parameters.
_MOST_WORK = 2_000_000_000
# True heads on a narrow model take far more time and memory than their parameters tell.
_MOST_TOKENS_OF_HEADS = 192
# Of a row, in all heads and layers. transformers may hold them all.
_MOST_SCORES = 1 << 25
_BY_TRUTH: tuple[TrueSizes, ...] = ("all", "widths", "heads")


def truest_scale(settings: Settings, source: ModelSource, mesh: MeshTable, base: Scale) -> Scale | None:
    """Of a family's model. None if even its heads and experts are too many."""
    for true_sizes in _BY_TRUTH:
        scale = base._replace(true_sizes=true_sizes)
        if not (small := small_source(settings, source, mesh, scale)):
            continue
        model, text = small.build(Mesh()), text_of(small.config)
        parameters = sum(map(math.prod, model.shapes().values()))
        if parameters > _MOST_PARAMETERS or (mesh.ep > 1 and model.expert_multiple % mesh.ep):
            continue
        of_step = _MOST_TOKENS_OF_HEADS if true_sizes == "heads" else _MOST_WORK // parameters
        tokens = max(1, of_step // mesh.data_ranks)
        longest = math.isqrt(_MOST_SCORES // text["num_attention_heads"] // text["num_hidden_layers"])
        length = min(settings.data.seq_len, tokens, longest)
        micro_batch = min(settings.train.micro_batch, tokens // length)
        return scale._replace(tokens=length, micro_batch=micro_batch, passes=tokens // length // micro_batch)
    return None
