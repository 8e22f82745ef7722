"""As many of the run's true sizes as a few seconds allow."""

import math

from truemesh.models.family import has_tower, text_of
from truemesh.models.fit import TrueSizes
from truemesh.models.registry import family_of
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
# Of a step. The run on one device takes it in one pass, with its logits whole.
_MOST_TOKENS, _MOST_LOGITS = 4096, 1 << 23


def truest_scale(settings: Settings, source: ModelSource, mesh: MeshTable, base: Scale) -> Scale | None:
    """Of a family's model. None if even its heads and experts are too many."""
    for true_sizes in _options(settings, source):
        scale = base._replace(true_sizes=true_sizes)
        if not (small := small_source(settings, source, mesh, scale)):
            continue
        model, text = small.build(Mesh()), text_of(small.config)
        parameters = sum(map(math.prod, model.shapes().values()))
        if parameters > _MOST_PARAMETERS or (mesh.ep > 1 and model.expert_multiple % mesh.ep):
            continue
        of_step = _MOST_TOKENS_OF_HEADS if true_sizes == "heads" else _MOST_WORK // parameters
        tokens = max(1, min(of_step, _MOST_TOKENS, _MOST_LOGITS // text["vocab_size"]) // mesh.data_ranks)
        longest = math.isqrt(_MOST_SCORES // text["num_attention_heads"] // text["num_hidden_layers"])
        length = min(settings.data.seq_len, tokens, longest)
        micro_batch = min(settings.train.micro_batch, tokens // length)
        return scale._replace(tokens=length, micro_batch=micro_batch, passes=tokens // length // micro_batch)
    return None


def _options(settings: Settings, source: ModelSource) -> list[TrueSizes]:
    """The truest first."""
    # A teacher's tower is always small, and must read images as the student's does.
    whole: list[TrueSizes] = [] if has_tower(source.config) and settings.task == "distill" else ["all"]
    # Only of truemesh's own families is it known which sizes go together.
    is_ours = getattr(family_of(source.config).build, "__module__", "").startswith("truemesh.")
    return [*whole, "widths", "heads"] if is_ours else whole
