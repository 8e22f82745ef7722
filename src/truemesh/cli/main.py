"""The command line: its grammar, its output and its exit status. Imports no torch, so `--help` answers at once."""

import argparse
import contextlib
import importlib.metadata
import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from truemesh.cli import commands
from truemesh.cli.flags import Parser, add_recipe_flags, with_dashes
from truemesh.console import note, show
from truemesh.errors import InputError, RunError, Stopped
from truemesh.launch.torchrun import is_first_process, message_for
from truemesh.run.recipe_file import nearest_key

_TRAIN = """\
Train a model, starting the mesh's ranks on this machine. Under torchrun, join the
ranks that it started. Run again with the same --out to resume, on any mesh.

With no recipe, model or data, it trains a tiny model on two ranks on Python's own
documentation, offline, in about a minute.

examples:
  truemesh train
  truemesh train recipe.toml --mesh.dp-shard 2 --mesh.tp 2
  truemesh train --model.name HuggingFaceTB/SmolLM2-135M --data.train 'corpus/*.jsonl'
  torchrun --nproc-per-node 8 -m truemesh train recipe.toml"""

_EVAL = """\
Print the mean loss over all of data.validation, for the newest checkpoint in --out,
or for the model as named if there is none. In place of RECIPE, name the folder of a
run, of one checkpoint, of a peft adapter or of a Hugging Face model.

examples:
  truemesh eval runs/example
  truemesh eval my-adapter --data.validation held.jsonl"""

_DATA = """\
Show what the model will learn from: counts, lengths, how full the rows are, what is
skipped or cut, and a sample with its targets marked. It needs no weights.

examples:
  truemesh data recipe.toml
  truemesh data recipe.toml --dump | head -1
  truemesh data runs/example/recipe.toml --step 4711"""

_PREPARE = """\
Tokenise and pack the recipe's data into data.cache, on every core, so that a run starts
at once. What is there already is kept, and an interrupted preparation goes on. Under
torchrun the hosts share the files, and in a Slurm job array the tasks do.

examples:
  truemesh prepare recipe.toml
  truemesh prepare recipe.toml --part 3/16
  sbatch --array 0-15 --cpus-per-task 16 --wrap 'truemesh prepare recipe.toml'"""

_GENERATE = """\
Continue a prompt. A run that was trained on conversations takes it as the user's
message, and so does any other model that has a chat template. With no PROMPT, each
line of standard input is one, in a single conversation.

examples:
  truemesh generate runs/example "What is a mesh?"
  truemesh generate HuggingFaceTB/SmolLM2-135M-Instruct --temperature 0.7"""

_CHECK = """\
Type-check one whole training step at the recipe's full size, on fake tensors. It needs
no devices, weights or data, and finds missing or extra sums, wrong slices and hangs.

example:
  truemesh check --model.name llama-3.1-405b --mesh.dp-shard 512 --mesh.tp 8 --explain"""

_VERIFY = """\
Run the layout on real ranks in float64, and compare it with one device: the initial
weights, then the loss, every gradient and every update over five steps and two resumes,
the validation and the export. By default the model is first shrunk to a size that a laptop
runs, and is also tried with long rows and in the run's own dtype.

example:
  truemesh verify recipe.toml"""

_PLAN = """\
Rank the layouts of so many devices, with estimates of their memory, traffic and speed
from a trace of the model. It needs no devices, weights or data. It chooses [mesh],
train.micro_batch, train.recompute and train.hold_weights anew; give one of them as a
flag to keep it.

examples:
  truemesh plan recipe.toml --devices 64 --hardware h100 --write best.toml
  truemesh plan --model.name llama-3.1-8b --data.seq-len 8192 --devices 8 --mesh.pp 1"""

_EXPORT = """\
Write a checkpoint as a Hugging Face folder that from_pretrained opens: config,
tokenizer, chat template and weights.

example:
  truemesh export runs/example my-model --dtype bfloat16"""


def build_parser() -> Parser:
    parser = Parser(prog="truemesh", description="Train language models on any mesh, with the single-device result.")
    parser.add_argument("--version", action="version", version=f"truemesh {_version()}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")

    def add_command(name: str, command: commands.Command, summary: str, description: str, usage: str) -> Parser:
        sub = subparsers.add_parser(name, help=summary, description=description, usage=f"truemesh {name} {usage}")
        sub.add_argument("--json", action="store_true", help="Print the result as one JSON object.")
        sub.add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="MODULE",
            help="One that registers a family.",
        )
        sub.set_defaults(command=command)
        return sub

    def add_recipe_command(name: str, command: commands.Command, summary: str, description: str) -> Parser:
        sub = add_command(name, command, summary, description, "[RECIPE] [--KEY VALUE ...]")
        sub.add_argument("recipe", nargs="?", type=Path, metavar="RECIPE", help="A TOML file. Flags win over its keys.")
        add_recipe_flags(sub)
        return sub

    add_recipe_command("train", commands.train, "train a model, or resume a run", _TRAIN)
    add_recipe_command("eval", commands.evaluate, "measure the loss on held-out data", _EVAL)

    sub = add_recipe_command("data", commands.data, "show what the model will learn from", _DATA)
    sub.add_argument(
        "--dump", action="store_true", help="Print each document as a JSON line of input_ids and labels, in file order."
    )
    sub.add_argument("--step", type=int, metavar="N", help="Show the rows of this step, each with its file and place.")
    sub.add_argument("--samples", type=int, default=1, metavar="N", help="Documents to show. Default: 1.")

    sub = add_recipe_command("prepare", commands.prepare, "tokenise the data ahead of a run", _PREPARE)
    sub.add_argument("--part", metavar="I/N", help="One of N shares of the files. Default: the Slurm array's task.")

    sub = add_recipe_command("plan", commands.plan, "rank the layouts for so many devices", _PLAN)
    sub.add_argument("--devices", type=int, metavar="N", help="Default: the ranks of the recipe's mesh.")
    sub.add_argument(
        "--hardware",
        metavar="NAME",
        help="a100, h100, h200, b200, mi300x, l4, a10g, l40s, rtx3090, rtx4090, rtx5090, "
        "local (this machine, measured) or a TOML file. "
        'Default: h100, or local if train.device is "cpu".',
    )
    sub.add_argument("--top", type=int, default=10, metavar="N", help="Layouts to show. Default: 10. --json has all.")
    sub.add_argument("--write", type=Path, metavar="FILE", help="Write the recipe with the best layout, once checked.")
    sub.add_argument("--overwrite", action="store_true", help="Let --write replace a file.")

    sub = add_recipe_command("check", commands.check, "type-check a layout, without devices", _CHECK)
    sub.add_argument("--explain", action="store_true", help="Show each module's types and each collective.")

    sub = add_recipe_command("verify", commands.verify, "compare a layout's numbers with one device's", _VERIFY)
    sub.add_argument("--full", action="store_true", help="Run the recipe's own model, mesh and data.")
    sub.add_argument("--ranks", type=int, metavar="N", help="Run a mesh of up to so many ranks as it is. Default: 8.")
    sub.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="Take ranks that run longer as hung. Default: 15 a rank and at least 120, or none with --full.",
    )

    sub = add_command("export", commands.export, "write a Hugging Face folder", _EXPORT, "RUN DEST [options]")
    sub.add_argument(
        "run",
        metavar="RUN",
        help="A run's folder or its copy's URL, for its newest checkpoint; one checkpoint's; or an adapter's.",
    )
    sub.add_argument("dest", type=Path, metavar="DEST", help="The folder to write.")
    sub.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32", "float64"], help="Default: the checkpoint's."
    )
    sub.add_argument("--shard-gb", type=float, default=5.0, metavar="X", help="The size of a weights file. Default: 5.")
    sub.add_argument("--overwrite", action="store_true", help="Replace the model in DEST, and keep its other files.")
    sub.add_argument("--adapter", action="store_true", help="Write a LoRA run's adapters for peft, and not merged.")
    sub.add_argument("--model", metavar="NAME", help="The moved model that has its frozen or untrained weights.")

    sub = add_command("generate", commands.generate, "continue a prompt", _GENERATE, "RUN [PROMPT] [options]")
    sub.add_argument(
        "run", metavar="RUN", help="The folder of a run, a checkpoint, an adapter or a model; or a hub id."
    )
    sub.add_argument("prompt", nargs="?", metavar="PROMPT")
    sub.add_argument("--max-tokens", type=int, default=128, metavar="N", help="The most to write. Default: 128.")
    sub.add_argument("--temperature", type=float, default=0.0, metavar="X", help="Default: 0, the likeliest token.")
    sub.add_argument(
        "--top-p", type=float, default=1.0, metavar="X", help="Draw from this much of the odds. Default: 1."
    )
    sub.add_argument("--seed", type=int, default=0, metavar="N", help="Of the draws. Default: 0.")
    sub.add_argument("--chat", action=argparse.BooleanOptionalAction, help="Whether to use the chat template.")
    sub.add_argument("--system", metavar="TEXT", help="The system prompt.")
    sub.add_argument("--image", type=Path, action="append", default=[], metavar="FILE", help="For the first message.")
    sub.add_argument("--model", metavar="NAME", help="The adapters' moved base model, or your own model's function.")
    return parser


def _version() -> str:
    try:
        return importlib.metadata.version("truemesh")
    except importlib.metadata.PackageNotFoundError:
        return "(from source, not installed)"


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parse(sys.argv[1:] if argv is None else argv)
        if str(Path.cwd()) not in sys.path:  # for what a user's model imports late
            sys.path.append(str(Path.cwd()))
        with _printing_to_stderr():
            outcome = arguments.command(arguments)
        if is_first_process():
            show(json.dumps(outcome.result) if arguments.json else outcome.summary)
    except (InputError, RunError) as error:
        if message := message_for(error):
            note(f"error: {message}", style="red")
        return 2 if isinstance(error, InputError) else 1
    except Stopped as stopped:
        if is_first_process():
            note(stopped.args[1])
        return 128 + stopped.args[0]
    except KeyboardInterrupt:
        note("Interrupted.")
        return 128 + signal.SIGINT
    except BrokenPipeError:  # its reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 0
    return 0 if outcome.result.get("ok", True) else 1


@contextlib.contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Libraries and users' models print, from C too, and standard output is for the result alone."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = build_parser()
    arguments, extra = parser.parse_known_args([with_dashes(argument) for argument in argv])
    if len(extra) == 1 and not extra[0].startswith("--") and getattr(arguments, "prompt", "") is None:
        arguments.prompt = extra.pop()  # argparse passes over an optional positional that follows a flag
    if extra and extra[0].startswith("--") and "recipe" in arguments:
        key = extra[0][2:].partition("=")[0].replace("-", "_")
        raise InputError(f"Unknown key {key}.{nearest_key(key)}")
    if extra:
        parser.error(f"unexpected argument {extra[0]}")
    if "command" not in arguments:
        parser.print_help(sys.stderr)
        raise InputError("Name a command. `truemesh train` alone runs a demo.")
    return arguments
