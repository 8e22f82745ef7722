"""How many rows a forward pass has, if the recipe does not say."""

from truemesh.layers.model import Model, reads_images
from truemesh.parallel.room import weight_bytes
from truemesh.run.reproducible import fixed_micro_batch
from truemesh.run.settings import Settings
from truemesh.run.tasks.finding import task_class

# Of a rank. A GPU gets the first that gives its blocks enough work, as far as its memory allows.
_PASS_TOKENS = (4096, 8192, 16384)
# What an H100 works through in the 3.5 ms that the host takes to launch a block's forward and backward.
_ENOUGH_FLOPS = 1.6e12
# Of a GPU's memory. The rest is for the logits, and for what the estimate leaves out.
_SHARE = 2 / 3
_PATCHES_OF_A_TOKEN = 4


def default_micro_batch(settings: Settings, model: Model, memory: float, any_rows: bool = False) -> int:
    """`model` is on one device, and `memory` is a rank's."""
    train, seq_len, has_examples = settings.train, settings.data.seq_len, hasattr(task_class(settings), "shape")
    if train.reproducible:  # examples share rows already
        return 1 if has_examples else fixed_micro_batch(train.batch, seq_len)
    if train.device == "cpu" and has_examples:  # see row_room
        return 1
    # A compiled pass is padded to its full size, so a larger one only pays if the step is sure to fill it.
    has_full_rows = settings.task == "lm" and settings.data.pack and not any_rows
    tokens = _pass_tokens(settings, model, memory) if has_full_rows else _PASS_TOKENS[0]
    return settings.mesh.default_micro_batch(train.batch, seq_len, tokens)


def _pass_tokens(settings: Settings, model: Model, memory: float) -> int:
    tokens, mesh = _PASS_TOKENS[0], settings.mesh
    # The memory of other code and of a pipeline's micro-batches under way is not known here.
    is_known = model.has_only_known_layers() and mesh.pp == 1
    if settings.train.device == "cpu" or not is_known:
        return tokens
    dtype, blocks = settings.options.dtype, [block for block in model.blocks if not reads_images(block)]
    flops = model.training_flops_per_token(settings.data.seq_len) / max(1, len(blocks)) / mesh.tp
    # As if no weight were sharded: the weight, its gradient, two moments, and room for the layers' own copies.
    room = _SHARE * memory - weight_bytes(model, settings.options.frozen_dtype or dtype, dtype, copies=5) / mesh.tp
    bytes_of_a_token = _kept_features(model) * dtype.itemsize
    for more in _PASS_TOKENS[1:]:
        if tokens * flops < _ENOUGH_FLOPS and more * bytes_of_a_token <= room:
            tokens = more
    return tokens


def _kept_features(model: Model) -> int:
    """More than a token keeps for the backward: the input and the output of every projection."""
    declared = {model.get_parameter(name): entry.declaration for name, entry in model.declared().items()}
    # A gate and an up projection are one parameter.
    of_experts = 2 * max((router.top_k for router in model.routers), default=0)
    return sum(
        sum(own.shape[-2:]) * (of_experts if own.per_expert else _PATCHES_OF_A_TOKEN if reads_images(block) else 1)
        for block in model.blocks
        for own in map(declared.__getitem__, block.parameters())
        if own.matrix
    )
