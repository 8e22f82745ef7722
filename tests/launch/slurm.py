"""A real Slurm, whose nodes are network namespaces. It needs root, and Debian's slurmctld, slurmd and munge."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.processes import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples/train.slurm"
NODES = ["node1", "node2", "node3"]
_CONFIG = """\
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket=/run/munge.socket,cred_expire=5
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run/slurmd-%n
SlurmdPidFile=/run/slurmd-%n.pid
SlurmctldPidFile=/run/slurmctld.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=2
GresTypes=gpu
NodeName=node[1-3] CPUs=8 RealMemory=4000 Gres=gpu:8
PartitionName=all Nodes=ALL Default=YES MaxTime=60
"""


def is_available():
    return os.geteuid() == 0 and all(map(shutil.which, ["slurmctld", "slurmd", "munged", "unshare", "ip"]))


def isolated(module, *arguments):
    """The command that runs a module in namespaces of its own. Every mount, link and daemon ends with it."""
    spaces = ["--net", "--mount", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
    return ["unshare", *spaces, sys.executable, "-m", module, *map(str, arguments)]


def shell(command):
    return subprocess.run(command, shell=True, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def on(node, *command):
    named = f'hostname {node}; exec "$@"'
    return ["nsenter", f"--net=/run/netns/{node}", "unshare", "--uts", "sh", "-c", named, "-", *command]


def make_nodes():
    assert os.getpid() == 1, "only for a process that is `isolated`"
    shell("mount -t tmpfs -o mode=755 none /run && hostname head && ip link set lo up")
    shell("ip link add switch type bridge && ip addr add 10.0.0.10/24 dev switch && ip link set switch up")
    hosts = "127.0.0.1 localhost\n10.0.0.10 head\n"
    for number, node in enumerate(NODES, 1):
        hosts += f"10.0.0.{number} {node}\n"
        shell(f"ip netns add {node} && ip link add {node} type veth peer name eth0 netns {node}")
        shell(f"ip link set {node} master switch up && ip -n {node} addr add 10.0.0.{number}/24 dev eth0")
        shell(f"ip -n {node} link set eth0 up && ip -n {node} link set lo up")
    for name, text in {"hosts": hosts, "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n"}.items():
        Path("/run", name).write_text(text)
        shell(f"mount --bind /run/{name} /etc/{name}")


def start_slurm(log):
    os.environ["SLURM_CONF"] = "/run/slurm.conf"
    Path("/run/slurm.conf").write_text(_CONFIG)
    # Slurm hands out device files, and need not know that these are no GPUs.
    Path("/run/gres.conf").write_text("Name=gpu File=/run/gpu[0-7]\n")
    shell("for n in 0 1 2 3 4 5 6 7; do mknod /run/gpu$n c 1 3; done; mkdir /run/slurm-state")
    shell("head -c 64 /dev/urandom > /run/munge.key && chmod 600 /run/munge.key")
    shell("mkdir " + " ".join(f"/run/slurmd-{node}" for node in NODES))
    files = " ".join(f"--{kind}-file /run/munge.{kind}" for kind in ("key", "log", "pid", "seed"))
    shell(f"munged --force --socket /run/munge.socket {files} > /dev/null")
    with log.open("w") as file:
        for command in (["slurmctld", "-D"], *(on(node, "slurmd", "-D") for node in NODES)):
            subprocess.Popen(command, stdout=file, stderr=file)
    wait_until(lambda: shell("sleep 0.5; sinfo -h -o '%D %T'") == f"{len(NODES)} idle", seconds=60)
