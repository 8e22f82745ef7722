"""fla's real kernels, under Triton's interpreter, called as truemesh calls them.

They run in a process of their own: transformers takes to fla wherever it can import it, on a CPU too.
"""

import builtins
import os
import subprocess
import sys
from pathlib import Path

import pytest

# Where `make gpu-simulated` installs Triton and fla.
PACKAGES = Path(sys.prefix) / "interpreted"


@pytest.mark.parametrize("branches", [False, True])
def test_fla_matches_the_recurrence(pytestconfig, record_property, branches):
    paths = os.pathsep.join(map(str, [PACKAGES, pytestconfig.rootpath, pytestconfig.rootpath / "src"]))
    environment = os.environ | {"PYTHONPATH": paths, "TRITON_INTERPRET": "1"}
    command = [sys.executable, __file__, str(branches)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    record_property("error", done.stdout.split()[-1])
    assert float(done.stdout.split()[-1]) < 1e-5


class _Index(int):
    """Compiled, a loop's index is a tensor."""

    def to(self, dtype):
        return self


def _largest_error(branches):
    import torch
    import torch.nn.functional as F
    from triton.runtime.autotuner import Autotuner

    from truemesh.kernels import delta_fla, mamba
    from truemesh.kernels.delta_rule import delta_rule
    from truemesh.kernels.gradients import by_autograd
    from truemesh.kernels.places import DOCUMENT_STRIDE

    # There is nothing to time.
    Autotuner._bench = lambda *args, **kwargs: [0.0] * 3
    Autotuner.check_disk_cache = lambda self, key, configs, tune: tune()
    delta_fla._kernel()
    for name, module in list(sys.modules.items()):
        if name.startswith("fla."):
            module.range = lambda *bounds: map(_Index, builtins.range(*bounds))

    # The interpreter has no bfloat16. Documents end within a chunk, at its end, and after one token.
    torch.manual_seed(0)
    rows = [[(0, 70), (0, 1), (0, 9)], [(0, 64), (0, 16)]]
    if branches:
        rows = [[(0, 70), (66, 1), (66, 9)], [(0, 64), (64, 7), (3, 9)]]
    places = torch.tensor(
        [[i * DOCUMENT_STRIDE + first + t for i, (first, n) in enumerate(row) for t in range(n)] for row in rows]
    )
    q, k = F.normalize(torch.randn(2, 2, 80, 1, 16), dim=-1)
    (v, grad), (decay, beta) = torch.randn(2, 2, 80, 2, 16), torch.rand(2, 2, 80, 2)
    inputs = [q, k, v, -decay / 10, beta]
    got, right = (
        [forward(*inputs, places), *by_autograd(forward, grad, inputs, places)]
        for forward in (delta_fla.forward, lambda *each: delta_rule(*each, "reference"))
    )
    scanned = [v.unsqueeze(2), -decay.unsqueeze(2) / 10, 10 * k, 10 * q]
    for results, scan in ((got, mamba._in_fla), (right, lambda *each: mamba.selective_scan(*each, "reference"))):
        results += by_autograd(scan, grad.unsqueeze(2), scanned, places)
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(got, right, strict=True)]).max().item()


if __name__ == "__main__":
    print(f"{_largest_error(sys.argv[1] == 'True'):.1e}")
