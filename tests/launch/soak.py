"""`python -m tests.launch.soak [SEED]`: examples/train.slurm on a real Slurm, on a bad day.

A run meets a kill, a suspended rank, SIGTERM, a full disk and new meshes, in an order and at steps that the seed
chooses. It must end with the bits of one that ran undisturbed, in one process. See `slurm.py` for what it needs.
"""

import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests import fixtures
from tests.launch import slurm
from tests.launch.slurm import EXAMPLE, shell
from tests.processes import COMMAND, wait_until

STEPS = 72
KEYS = {
    "model.name": "llama-tiny",
    "data.train": ["rows.jsonl"],
    "data.cache": "cache",
    "data.seq_len": 32,
    "train.steps": STEPS,
    "train.batch": 6,
    "train.device": "cpu",
    "train.reproducible": True,
    "train.check": False,
    "train.timeout": 8,
    "checkpoint.every": 4,
    "checkpoint.keep": 2,
    "report.tensorboard": False,
    "report.picture": False,
}
RUN, RECIPE = Path("disk/run"), Path("recipe.toml")


def say(text, started=time.monotonic()):  # noqa: B008
    print(f"{time.monotonic() - started:4.0f} s  {text}", flush=True)


def until(condition):
    wait_until(lambda: time.sleep(0.05) or condition(), seconds=300)


def steps_done():
    return path.read_text().count("\n") if (path := RUN / "metrics.jsonl").exists() else 0


class Job:
    def __init__(self, nodes):
        command = ["sbatch", "--parsable", f"--nodes={nodes}", "--ntasks-per-node=1", EXAMPLE, RECIPE]
        self.id = subprocess.check_output([*command, *fixtures.flags(KEYS)], text=True).strip()

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", shell(f"scontrol show job {self.id}"))[1]

    def count(self, words):
        return path.read_text().count(words) if (path := Path(f"slurm-{self.id}.out")).exists() else 0

    def ranks(self):
        found = [each for each in psutil.process_iter(["cmdline"]) if (each.info["cmdline"] or [""])[0] == "python"]
        return sorted(found, key=lambda each: each.environ()["RANK"])

    def end(self):
        until(lambda: time.sleep(0.5) or self.field("JobState") in ("COMPLETED", "FAILED", "CANCELLED"))
        return self.field("JobState"), self.field("ExitCode"), int(self.field("Restarts"))


def disturb(job, fault, chance):
    rank, requeues, full = chance.randrange(2), job.count("Requeueing"), job.count("No space left")
    say(f"step {steps_done()}: {fault}" + f", rank {rank}" * (fault in ("SIGKILL", "SIGSTOP")))
    if fault == "SIGTERM":
        shell(f"scancel --signal=TERM {job.id}")  # to the ranks alone, as before the time limit
    elif fault == "full disk":
        with suppress(OSError):
            Path("disk/filler").write_bytes(bytes(64 << 20))
    else:
        job.ranks()[rank].send_signal(getattr(signal, fault))
    until(lambda: job.count("Requeueing") > requeues)
    Path("disk/filler").unlink(missing_ok=True)
    assert fault != "SIGTERM" or job.count("Stopped, and saved") == 1
    assert fault != "SIGSTOP" or job.count(f"rank {rank} has given no sign of life")
    assert fault != "full disk" or job.count("No space left") > full


def soak(seed):
    chance = random.Random(seed)
    os.environ.update(OMP_NUM_THREADS="1", EXIT_WAIT="4", PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    slurm.make_nodes()
    slurm.start_slurm(Path("slurm.log"))
    shell("mkdir disk && mount -t tmpfs -o size=48m none disk")
    fixtures.write_jsonl(Path("rows.jsonl"), fixtures.documents(200))
    faults = chance.sample(["SIGKILL", "SIGSTOP", "SIGTERM", "full disk"], 4)
    meshes = chance.sample(["dp_shard = 2", "pp = 2", "dp_replicate = 2"], 3)

    RECIPE.write_text(f'out = "{RUN}"\n[mesh]\n{meshes[0]}\n')
    job = Job(2)
    for start, fault in enumerate(faults, 1):
        goal = steps_done() + chance.randint(5, 10)
        until(lambda goal=goal: steps_done() >= goal)
        RECIPE.write_text(f'out = "{RUN}"\n[mesh]\n{meshes[start % 3]}\n')
        if start == len(faults):  # so that the next start is bad input, and the last
            RECIPE.write_text("no_such_key = 1")
        disturb(job, fault, chance)
    assert job.end() == ("FAILED", "2:0", len(faults)), job.end()
    say(f"step {steps_done()}: bad input was not requeued. On three nodes now")
    RECIPE.write_text(f'out = "{RUN}"')
    assert steps_done() < STEPS and Job(3).end() == ("COMPLETED", "0:0", 0)

    say("the undisturbed run")
    subprocess.run([*COMMAND, "train", "--out", "calm", *fixtures.flags(KEYS)], check=True, capture_output=True)
    assert len(calm := fixtures.metrics(Path("calm"))) == STEPS and fixtures.metrics(RUN) == calm
    for run, folder in ((RUN, "a"), ("calm", "b")):
        subprocess.run([*COMMAND, "export", run, folder], check=True, capture_output=True)
    assert Path("a/model.safetensors").read_bytes() == Path("b/model.safetensors").read_bytes()
    say(f"All {STEPS} losses and the weights have the same bits.")


if __name__ == "__main__":
    if os.getpid() != 1:
        sys.exit(subprocess.call(slurm.isolated("tests.launch.soak", *sys.argv[1:])))
    with tempfile.TemporaryDirectory(prefix="truemesh-soak-") as folder:
        os.chdir(folder)
        try:
            soak(int(sys.argv[1]) if sys.argv[1:] else 0)
        except BaseException:
            subprocess.call("tail -n 60 slurm*", shell=True)
            raise
        finally:
            subprocess.call(["umount", "--lazy", "disk"])
