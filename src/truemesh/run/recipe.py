"""Every key of a recipe. The flags and their help are made from these classes.

A default of None is worked out from the model or the machine before the run starts. This module imports no torch, so
that `--help` and mistakes in a recipe are answered at once.
"""

import itertools
import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_serializer, model_validator
from pydantic_core import PydanticCustomError

from truemesh.data.builtin import PYTHON_DOCS
from truemesh.parallel.stage_ranks import ranks_of_stages

TASKS = ("lm", "dpo", "kto", "reward", "distill", "grpo")
Name = Annotated[str, Field(min_length=1)]
_OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str | dict) else value)
Patterns = Annotated[list[Name], _OneOrMore]


def _key(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class ModelTable(Table):
    name: Name = _key(
        "llama-tiny",
        "The folder of a model, run, checkpoint or peft adapter, else a preset, else a hub id; or my.module:function.",
    )
    pretrained: bool = _key(True, "Load the model's weights if it has any. Otherwise initialise from train.seed.")
    tokenizer: str = _key("", 'A folder, a hub id or "bytes", in place of the model\'s own. Presets use "bytes".')
    chat_template: str = _key("", "A .jinja file, or a folder or a hub id whose template to use in place of its own.")
    new_tokens: Patterns = _key([], "Special tokens to add to the tokenizer. The embeddings grow if they lack room.")
    freeze: Patterns = _key([], 'Globs over the names of parameters that are not to change, such as "*visual*".')
    mtp_weight: float = _key(
        0.0,
        "Train multi-token prediction, with this weight on its loss; 0.1 to 0.3 is usual. 0 only copies its layers.",
        ge=0,
    )


class LoraTable(Table):
    rank: int = _key(0, "Train low-rank adapters of this rank, and freeze the model. 0 trains the model itself.", ge=0)
    alpha: float | None = _key(None, "An adapter's output is scaled by alpha / rank. Default: twice the rank.", gt=0)
    targets: Patterns = _key(
        [],
        'The projections to adapt, as "q_proj" or as globs, and "experts" for routed ones. '
        "Default: all dense ones in the language model's blocks.",
    )
    dropout: float = _key(0.0, "The share of an adapter's inputs that training sets to zero.", ge=0, lt=1)
    rslora: bool = _key(False, "Scale by alpha / sqrt(rank), as rank-stabilised LoRA does.")
    full: Patterns = _key([], 'Modules to train in full beside the adapters, as "lm_head" or as globs.')
    tokens: Patterns | None = _key(
        None,
        "Tokens whose rows of the embedding and the head are trained, as those of model.new_tokens are. "
        "Default: the chat template's markers, if the model was not tuned to it.",
    )
    base: Literal["float32", "bfloat16", "nf4"] | None = _key(
        None, 'How the frozen weights are held. "nf4" is QLoRA, with four-bit projections. Default: train.dtype.'
    )


def _as_weight(value: Any) -> Any:
    by_step = {str(step): each for step, each in value.items()} if isinstance(value, dict) else {"0": value}
    are_valid = (
        re.fullmatch("0|[1-9][0-9_]{0,15}(?<!_)", step) and type(each) in (int, float) and 0 <= each <= 1e18
        for step, each in by_step.items()
    )
    if value is not None and not (by_step and all(are_valid)):
        raise PydanticCustomError("weight", "It should be 0 to 1e18, or a table by step, as { 0 = 3, 5000 = 1 }")
    return by_step if isinstance(value, dict) else value


class SourceTable(Table):
    """One entry of a list of data. A string stands for a table with only a path."""

    path: Name = Field(description="A file, folder or glob, here or as a URL, or a hub data set as OWNER/NAME.")
    weight: Annotated[float | dict[str, float] | None, BeforeValidator(_as_weight)] = _key(
        None, "Its share of the rows, relative to the others. { 0 = 3, 5000 = 1 } changes it after step 5000."
    )
    config: Name | None = _key(None, "Of a data set. Default: its own default.")
    split: Name | None = _key(None, "Of a data set. Default: train, or for data.validation, validation or else test.")
    files: Name | None = _key(None, "Of a data set: a glob in its repository, in place of the files of its split.")
    revision: Name | None = _key(None, "Of a data set: a commit, tag or branch. A run keeps the commit it began with.")
    columns: dict[str, Name] | None = _key(None, 'The columns to read, as { text = "body" }.')
    dtype: Literal["uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64"] | None = _key(
        None, "Of token arrays that have no header, as Dolma's .npy and nanoGPT's .bin."
    )
    end_token: int | None = _key(
        None, "The id that ends a document in token arrays, or -1 for none. Default: the end-of-text token.", ge=-1
    )

    @property
    def weights(self) -> dict[int, float]:
        """By the step after which each holds. Empty if it has none."""
        given = self.weight if isinstance(self.weight, dict) else {} if self.weight is None else {"0": self.weight}
        return {int(step.replace("_", "")): weight for step, weight in given.items()}

    @model_validator(mode="before")
    @classmethod
    def _from_a_string(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value

    @model_serializer(mode="wrap")
    def _to_a_string(self, as_table: Any) -> Any:
        return as_table(self) if any(value is not None for key, value in self if key != "path") else self.path


Sources = Annotated[list[SourceTable], _OneOrMore]


class DataTable(Table):
    train: Sources = _key(
        [PYTHON_DOCS],
        'Files, folders, globs or data sets of the hub. For a mixture, tables: { path = "a.jsonl", weight = 3 }.',
        min_length=1,
        validate_default=True,
    )
    validation: Sources = _key([], "Data to measure the loss on, in training and by `truemesh eval`.")
    hold_out: float = _key(0.0, "The share of data.train's documents to validate on, and not train on.", ge=0, lt=1)
    seq_len: int | None = _key(None, "Tokens in a row. Default: 2048, or the model's limit if lower.", ge=2, lt=1 << 24)
    pack: bool = _key(True, "Fill each row with several documents. false: one document a row, cut if too long.")
    drop_long: bool = _key(False, "Drop the documents that are longer than a row, and count them, in place of cutting.")
    skip_bad: bool = _key(False, "Skip the rows that cannot be read, and count them, in place of refusing the file.")
    repeat_files: bool = _key(False, "Read a file as often as the links in a folder lead to it, in place of once.")
    chat_template_kwargs: dict[str, Any] = _key(
        {}, "Arguments of the chat template, as { enable_thinking = false }. A row's own win over them."
    )
    single_pass: bool = _key(
        False,
        "Make one document of a conversation even if the template rewrites its history. That is cheaper, "
        "but earlier turns are then learnt as history has them, without their reasoning.",
    )
    shuffle: bool = _key(True, "Shuffle by train.seed, anew in each epoch.")
    max_pixels: int | None = _key(None, "Larger images are shrunk to this. Default: the model's own limit.", ge=1)
    cache: Name | None = _key(None, "Where tokenised data is kept. Default: truemesh in the user's cache folder.")


class TrainTable(Table):
    steps: int = _key(1000, "Optimizer steps.", ge=1)
    epochs: float | None = _key(None, "Passes over the data, in place of train.steps.", gt=0, le=1e9)
    batch: int = _key(8, "Rows in an optimizer step, over all ranks and with gradient accumulation.", ge=1)
    micro_batch: int | None = _key(
        None,
        "Rows in one forward pass of one data rank. Default: up to 4096 tokens a rank, and fewer in a pipeline. "
        "With task lm and packed rows, small blocks get up to 16384 on a GPU that has the room.",
        ge=1,
    )
    dtype: Literal["bfloat16", "float32", "float64"] | None = _key(
        None, "bfloat16 keeps float32 masters and sums. Default: bfloat16 on a GPU that has it, else float32."
    )
    device: Literal["cpu", "cuda"] | None = _key(None, "Default: cuda (which includes ROCm) if there is a GPU.")
    recompute: Literal["none", "selective", "full", "auto"] = _key(
        "none",
        "Activation checkpointing: redo all of each block in the backward, or all but its matmuls and attention. "
        "auto chooses for each block, and redoes only as much as the memory asks for.",
    )
    memory_gib: float | None = _key(
        None,
        "A budget for each rank's tensors. Unless train.recompute is given, it selects auto. Default: all there is.",
        gt=0,
        le=1e9,
    )
    compile: Literal["none", "blocks", "full"] | None = _key(
        None,
        'Compile each block, or the model and its loss as one graph, which selects weights = "graph". '
        "Default: blocks on a GPU, and none on a CPU or for a model of your own.",
    )
    compiler: Literal["inductor", "aot_eager"] = _key("inductor", "The backend. aot_eager only traces, for debugging.")
    weights: Literal["fsdp2", "graph"] = _key(
        "fsdp2", "What gathers sharded weights: FSDP2's hooks, or ordinary differentiable ops."
    )
    hold_weights: bool | None = _key(
        None,
        'With weights = "graph", or one data rank: gather the weights and reduce their gradients once a step, '
        "not once a micro-batch. Default: if a step has several, and that takes under a quarter of the memory.",
    )
    kernels: Literal["auto", "torch", "reference"] = _key(
        "auto",
        "For the delta rule and Mamba-2: the fastest that is installed, PyTorch's in chunks, or one token at a time. "
        "Compiled for a CPU, auto builds truemesh's own kernels for these and for attention. "
        "Only auto samples in CUDA graphs.",
    )
    validate_every: int | None = _key(
        None, "Steps between validations, or 0 for only those at the run's two ends. Default: checkpoint.every.", ge=0
    )
    patience: int = _key(0, "End the run after so many validations in a row bring no lower loss. 0 never does.", ge=0)
    min_improvement: float = _key(0.0, "What the validation loss must fall by, to count for train.patience.", ge=0)
    skip_spikes: float = _key(
        0.0, "Skip a step whose loss is so many standard deviations above the last 100 steps' mean. 0 never does.", ge=0
    )
    stop_after_skips: int = _key(3, "Save and stop after so many steps in a row are not finite, or are spikes.", ge=1)
    check: bool = _key(True, "Type-check the step before starting more than one rank, as `truemesh check` does.")
    timeout: float = _key(120.0, "Seconds after which a rank that gives no sign of life is lost.", ge=5)
    longest_wait: float = _key(1800.0, "Seconds that a rank waits for the others in a collective.", ge=1, le=1e6)
    profile: list[Annotated[int, Field(ge=1)]] = _key([], "Steps of which to write a profiler trace, into OUT/traces.")
    reproducible: bool = _key(
        False,
        "Give the same bits whatever dp_shard, dp_replicate, pp, ep, the schedule and recomputation are. "
        'It chooses train.micro_batch and selects weights = "graph". The batch need not divide between the ranks.',
    )
    seed: int = _key(0, "Decides the initial weights and the order of the data.", ge=0, lt=1 << 63)

    @model_validator(mode="after")
    def _one_graph_has_no_hooks(self) -> "TrainTable":
        if self.compile == "full" and self.weights != "graph":
            self.weights = "graph"
        return self

    @model_validator(mode="after")
    def _a_budget_is_there_to_be_met(self) -> "TrainTable":
        if self.memory_gib and "recompute" not in self.model_fields_set:
            self.recompute = "auto"
        return self


class GroupTable(Table):
    match: Name = Field(description="A glob over parameter names.")
    lr: float | None = _key(None, "The group's peak learning rate.", ge=0)
    weight_decay: float | None = _key(None, "The group's weight decay, on parameters of any shape.", ge=0)


class OptimTable(Table):
    kind: Literal["adamw", "muon"] = _key(
        "adamw", "The optimizer. muon updates the matrices, and leaves embeddings, the head and vectors to AdamW."
    )
    lr: float = _key(3e-4, "The peak learning rate.", ge=0)
    betas: list[Annotated[float, Field(ge=0, lt=1)]] = _key([0.9, 0.95], "AdamW's betas.", min_length=2, max_length=2)
    eps: float = _key(1e-8, "AdamW's epsilon.", gt=0)
    weight_decay: float = _key(0.1, "On every parameter of two or more dimensions.", ge=0)
    clip: float = _key(1.0, "The limit on the global gradient norm. 0 turns clipping off.", ge=0)
    schedule: Literal["cosine", "linear", "constant", "wsd"] = _key(
        "cosine", "What the learning rate does after the warm-up."
    )
    warmup: int | None = _key(None, "Steps of linear warm-up. Default: a tenth of train.steps, at most 100.", ge=0)
    final_lr_ratio: float = _key(0.1, "The share of the peak rate at which a decay ends.", ge=0, le=1)
    decay_ratio: float = _key(0.2, "The share of the steps over which wsd decays, linearly.", gt=0, le=1)
    groups: list[GroupTable] = _key(
        [],
        'Settings by parameter name, as [{ match = "*embed*", lr = 1e-4, weight_decay = 0.0 }]. The first match wins.',
    )


class MoeTable(Table):
    aux_loss: float | None = _key(None, "The balancing loss's weight; 0 turns it off. Default: the family's.", ge=0)
    bias_rate: float | None = _key(None, "The routing bias's step; 0 turns it off. Default: the family's.", ge=0)


class MeshTable(Table):
    pp: int = _key(1, "Pipeline parallelism: the layers split between ranks.", ge=1)
    dp_replicate: int = _key(1, "Data parallelism with a copy of the weights on each rank. With dp_shard, HSDP.", ge=1)
    dp_shard: int = _key(
        1, "FSDP: data parallelism with the weights, gradients and optimizer split between ranks.", ge=1
    )
    cp: int = _key(1, "Context parallelism: each row split between ranks, which also shard the weights.", ge=1)
    tp: int = _key(1, "Tensor parallelism: heads, hidden features and the vocabulary split between ranks.", ge=1)
    ep: int = _key(1, "Expert parallelism: experts split between ranks. Laid over dp_shard * cp * tp.", ge=1)
    sequence_parallel: bool = _key(True, "Under tp, also split the tokens between layers.")
    schedule: Literal["1f1b", "gpipe", "interleaved", "zero_bubble", "dualpipe"] = _key(
        "1f1b", "The order of a pipeline's work. The last three give each rank two stages."
    )

    @property
    def layout(self) -> dict[str, Any]:
        """The arguments of a Mesh."""
        return self.model_dump(exclude={"schedule"})

    @property
    def sizes(self) -> dict[str, int]:
        """Of the axes that multiply to the number of ranks."""
        return self.model_dump(exclude={"ep", "sequence_parallel", "schedule"})

    @property
    def data_ranks(self) -> int:
        return self.dp_replicate * self.dp_shard

    @property
    def ranks(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def stage_ranks(self) -> list[int]:
        return ranks_of_stages(self.schedule, self.pp)

    def takes(self, count: int) -> bool:
        """Whether torch's schedule can run this many micro-batches."""
        if self.pp > 1 and self.schedule == "interleaved":
            return count % max(1, count // self.pp) == 0
        return self.pp == 1 or count >= self.pp * {"1f1b": 1, "dualpipe": 2}.get(self.schedule, 0)

    def turns_for(self, micro_batches: int) -> int:
        """How many each data rank runs, with empty ones, if they share so many."""
        return next(
            count for count in itertools.count(max(1, -(-micro_batches // self.data_ranks))) if self.takes(count)
        )

    def micro_batch_for(self, batch: int, at_most: int) -> int | None:
        """The largest that this mesh can run."""
        rows = batch // self.data_ranks
        sizes = [n for n in range(1, min(rows, at_most) + 1) if rows % n == 0 and self.takes(rows // n)]
        return max(sizes, default=None)

    def default_micro_batch(self, batch: int, seq_len: int, tokens: int) -> int:
        """Within so many tokens a rank. A pipeline needs many micro-batches to keep its stages busy."""
        enough = 4 * self.pp if self.pp > 1 else 1
        at_most = min(tokens * self.cp // seq_len, batch // self.data_ranks // enough)
        return self.micro_batch_for(batch, at_most) or 1

    def __str__(self) -> str:
        sizes = {**self.sizes, "ep": self.ep}
        return ", ".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1) or "one device"


class CheckpointTable(Table):
    every: int = _key(100, "Steps between checkpoints. The last step is always saved; 0 saves only that.", ge=0)
    keep: int = _key(0, "Delete all but so many of the newest. 0 keeps them all.", ge=0)
    keep_best: bool = _key(False, "Also save and keep the step with the lowest validation loss.")
    background: bool = _key(False, "Write while training goes on, from a copy of the state in the host's memory.")
    copy_to: str = _key("", "Also copy the checkpoints to this URL or folder, and resume from it if it is ahead.")


class ReportTable(Table):
    tensorboard: bool = _key(True, "Write the metrics for TensorBoard, into OUT/tensorboard.")
    picture: bool = _key(True, "Draw the loss curves, as OUT/loss.png.")
    wandb: str = _key("", "Send the metrics to this project of Weights & Biases, as PROJECT or ENTITY/PROJECT.")


class DpoTable(Table):
    beta: float = _key(
        0.1, "The scale of the margin. For orpo, the weight of the odds ratio. simpo wants about 2.", gt=0
    )
    variant: Literal["sigmoid", "ipo", "simpo", "orpo"] = _key("sigmoid", "The last two have no reference model.")
    gamma: float = _key(0.5, "For simpo: the margin to reach.", ge=0)


class KtoTable(Table):
    beta: float = _key(0.1, "The scale of an answer's log-probability, less the reference's.", gt=0)
    desirable_weight: float = _key(1.0, "On the loss of the answers whose label is true.", ge=0)
    undesirable_weight: float = _key(1.0, "On the loss of the answers whose label is false.", ge=0)


class RewardTable(Table):
    center: float = _key(0.0, "The weight of a term that draws the sum of a pair's scores to 0. 0.01 is usual.", ge=0)


class DistillTable(Table):
    teacher: str = _key("", "As model.name. It must have the model's vocabulary.")
    temperature: float = _key(1.0, "Both models' logits are divided by it, for the divergence.", gt=0)
    hard_share: float = _key(0.0, "The share of the loss that is the cross-entropy of the data's targets.", ge=0, le=1)


class GrpoTable(Table):
    rewards: Patterns = _key([], 'Functions that score the samples, as "my.module:function".')
    weights: list[float] = _key([], "One for each reward. Default: 1 for each.")
    group: int = _key(8, "Samples of each prompt.", ge=2, le=1 << 16)
    max_tokens: int = _key(256, "A sample is cut at so many tokens.", ge=1)
    temperature: float = _key(1.0, "Of sampling, and so of the loss.", gt=0)
    top_p: float = _key(1.0, "Sample only from the likeliest tokens that have this much probability.", gt=0, le=1)
    clip: float = _key(0.2, "How far from 1 the ratio to the sampling policy may go, and still have a gradient.", gt=0)
    clip_high: float | None = _key(None, "Likewise, above 1. Default: grpo.clip.", gt=0)
    beta: float = _key(0.0, "The weight of the KL divergence from the model as it started.", ge=0)
    updates: int = _key(1, "Steps that are taken on each batch of samples.", ge=1)
    ratio: Literal["token", "sequence"] = _key(
        "token", "sequence is GSPO: a sample's tokens share their mean log-ratio."
    )
    drop_cut: bool = _key(
        False, "Learn nothing from a sample that grpo.max_tokens cut. Its reward still counts in its group."
    )


class Recipe(Table):
    task: Name = _key("lm", f"What is learnt: {', '.join(TASKS)}, or a task of your own as my.module:Class.")
    out: Name | None = _key(None, "The run's folder. A run that is already there is resumed. Default: runs/MODEL.")
    model: ModelTable = Field(default_factory=ModelTable)
    lora: LoraTable = Field(default_factory=LoraTable)
    data: DataTable = Field(default_factory=DataTable)
    train: TrainTable = Field(default_factory=TrainTable)
    optim: OptimTable = Field(default_factory=OptimTable)
    moe: MoeTable = Field(default_factory=MoeTable)
    mesh: MeshTable = Field(default_factory=MeshTable)
    checkpoint: CheckpointTable = Field(default_factory=CheckpointTable)
    report: ReportTable = Field(default_factory=ReportTable)
    dpo: DpoTable = Field(default_factory=DpoTable)
    kto: KtoTable = Field(default_factory=KtoTable)
    reward: RewardTable = Field(default_factory=RewardTable)
    distill: DistillTable = Field(default_factory=DistillTable)
    grpo: GrpoTable = Field(default_factory=GrpoTable)

    @property
    def rows_per_step(self) -> float:
        """Of the data, on average."""
        return self.train.batch / self.grpo.updates

    def rows_of_step(self, step: int) -> range:
        """Steps count from 1. GRPO's updates on the same samples have the same rows."""
        start = (step - 1) // self.grpo.updates * self.train.batch
        return range(start, start + self.train.batch)

    def unused_tables(self) -> list[str]:
        """Those of other tasks. A user's own task may read any."""
        return [name for name in TASKS[1:] if name != self.task] if self.task in TASKS else []

    def changed(self, table: str, **keys: Any) -> Self:
        """A copy, with these keys of one table."""
        return self.model_copy(update={table: getattr(self, table).model_copy(update=keys)})

    def on_one_device(self) -> Self:
        return self.model_copy(update={"mesh": MeshTable()})


def recipe_keys() -> dict[str, Any]:
    """Each dotted key, with its pydantic field."""
    keys: dict[str, Any] = {}
    for name, field in Recipe.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Table):
            keys |= {f"{name}.{key}": inner for key, inner in field.annotation.model_fields.items()}
        else:
            keys[name] = field
    return keys
