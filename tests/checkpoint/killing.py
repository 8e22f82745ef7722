"""Runs the command again and again, killing it with SIGKILL as it is about to make its nth change to the checkpoints.

A process of its own, so that it can import everything once and then fork. Arguments: the command's. Reads a line with
`out` and n, and answers with the run's exit status.
"""

import itertools
import os
import signal
import sys

from transformers import LlamaConfig  # noqa: F401

import truemesh.check.step_types
import truemesh.run.loop  # noqa: F401
from truemesh.cli.main import main

CHANGES = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


def die_at(moment):
    count = itertools.count()

    def hook(event, arguments):
        # A folder's files are removed by their bare names.
        is_ours = event == "os.remove" or (event in CHANGES and "/checkpoints" in str(arguments[0]))
        if is_ours and next(count) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


if __name__ == "__main__":
    for line in sys.stdin:
        out, moment = line.rsplit(maxsplit=1)
        if not (child := os.fork()):
            os.dup2(2, 1)
            die_at(int(moment))
            os._exit(main([*sys.argv[1:], "--out", out]))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
