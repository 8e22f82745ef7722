"""What `train` says of a job before it starts."""

import math
import re
from collections import Counter

from truemesh.console import note, warn
from truemesh.data.packing import Packing
from truemesh.data.rows import Rows
from truemesh.layers.lora import what_is_left_out
from truemesh.layers.model import Model
from truemesh.models.family import is_fallback
from truemesh.models.registry import FAMILIES
from truemesh.models.source import ModelSource
from truemesh.parallel.partition import partition
from truemesh.run.reports.weights import has_checkpoints, of_source
from truemesh.run.settings import Settings


def show_overview(
    settings: Settings, source: ModelSource, model: Model, rows: Rows, validation: Rows | None, is_pretrained: bool
) -> None:
    sizes = {name: math.prod(entry.declaration.shape) for name, entry in model.declared().items()}
    trained = sum(size for name, size in sizes.items() if model.get_parameter(name).requires_grad)
    start = of_source(settings, source, is_pretrained)
    if has_checkpoints(settings):
        start = f"the run's checkpoint. The run began from {start}"
    some = f" ({trained:,} are trained)" if trained < sum(sizes.values()) else ""
    note(f"Model  {source.name}: {sum(sizes.values()):,} parameters{some}, from {start}")
    packed = Counter[str]()
    for name, (declaration, _) in model.declared().items():
        packed.update({declaration.packing.format: sizes[name]} if declaration.packing else {})
    if packed or settings.lora.base == "nf4":
        held = "".join(f"{count:,} parameters in {format}, " for format, count in packed.items())
        note(f"Packed {held}{sum(sizes.values()) - trained - packed.total():,} other frozen ones as they are")
    counts = rows.given(settings.rows_before(settings.train.steps))
    for part, share, count in zip(rows.parts, rows.shares, counts, strict=True):
        corpus, epochs = part.corpus, count / len(part)
        held = f"{corpus.tokens:,} tokens" + (f" and {corpus.images:,} images" if corpus.images else "")
        mixed = f", {share:.1%} of the mixture{' at first' * (len(rows.phases) > 1)}" if len(rows.parts) > 1 else ""
        note(f"Data   {corpus.name}: {held}, {len(part):,} rows to train on, {epochs:.2f} epochs{mixed}")
        if isinstance(part, Packing):
            _warn_of_long_documents(part, settings.data.pack)
        elif not settings.data.pack:
            note(f"       any document is cut at {part.seq_len:,} tokens. `truemesh data` tells how many are.")
    if validation:
        count = sum(part.first_rows[-1] for part in validation.parts)
        note(f"Held   {len(validation):,} rows to validate on" + f", spread over {count:,}" * (count > len(validation)))
    note(f"Mesh   {settings.mesh}, on {settings.train.device} in {settings.train.dtype}")
    tell_of_muon(settings, source, model)
    if settings.mesh.pp > 1:
        stages = (
            f"{names[0]} to {names[-1]}" if len(names) > 1 else "".join(names) or "none"
            for names in partition(model, len(settings.mesh.stage_ranks), settings.data.seq_len)
        )
        note(f"Stages {settings.mesh.schedule}: {' | '.join(stages)}")
    show_unadapted(source, model)
    family = FAMILIES.get(source.config["model_type"])
    if settings.moe.bias_rate and model.routers and family and not family.has_routing_bias:
        warn(f"moe.bias_rate is on, but {family.architecture} has no routing bias: transformers will route without it.")


def show_unadapted(source: ModelSource, model: Model) -> None:
    for what in what_is_left_out(model, source.lora) if source.lora else ():
        note(f"LoRA   leaves out {what}")


def tell_of_muon(settings: Settings, source: ModelSource, model: Model) -> None:
    if settings.optim.kind != "muon":
        return
    declared = model.declared().items()
    trained = {name: entry.declaration for name, entry in declared if model.get_parameter(name).requires_grad}
    matrices = [each for each in trained.values() if each.rows_of_parts]
    if not matrices:
        warn('optim.kind is "muon", but nothing that is trained is declared as a matrix, so AdamW updates it all.')
        return
    count = sum(math.prod(each.shape[:-2]) * len(each.rows_of_parts) for each in matrices)
    size, total = (sum(math.prod(each.shape) for each in some) for some in (matrices, trained.values()))
    others = (name for name, each in trained.items() if not each.rows_of_parts and len(each.shape) > 1)
    kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in others)
    note(
        f"Optim  Muon for {count:,} matrices ({size / total:.0%} of what is trained), and AdamW for "
        + ", ".join([*kinds, "any vectors"])
    )
    if is_fallback(source.config):
        note("Optim  what transformers fuses is one matrix, but for the parts of a gate_up_proj or of GPT-2's c_attn")


def _warn_of_long_documents(part: Packing, pack: bool) -> None:
    corpus = part.corpus
    if not (cut := part.count("cut")):
        return
    if not pack:
        warn(f"{cut:,} documents are cut at {part.seq_len} tokens. Raise data.seq_len or set data.pack to keep it all.")
    elif corpus.images:
        warn(
            f"{cut:,} documents are split between rows, which may part an image from its text. "
            "Raise data.seq_len, or lower data.max_pixels."
        )
    elif corpus.conversations:
        warn(
            f"{cut:,} documents are split between rows, which may part an answer from its question. Raise data.seq_len."
        )
