"""These tests run on a real GPU, or with `--simulated` on a simulated one. `benchmarks/gpu.py` runs them."""

import os
from functools import partial

import pytest

from tests.check import faults
from tests.gpu import ranks, simulated
from truemesh import devices
from truemesh._torch import attention as torch_attention
from truemesh.api import process
from truemesh.kernels import attention_choice, delta_fla, grouped, trials
from truemesh.launch import local


@pytest.fixture(autouse=True)
def gpu(monkeypatch, is_simulated):
    if is_simulated:
        monkeypatch.setattr(local, "_run_rank", ranks.run_simulated)
        # There is no driver to break, and forked ranks start far sooner.
        server_for = local.server_for
        for module in (local, process):
            monkeypatch.setattr(module, "server_for", lambda device_type, *modules: server_for("cpu", *modules))
    else:
        count = devices.gpu_count()
        monkeypatch.setattr(devices, "gpu_count", lambda: max(count, ranks.MOST))
        monkeypatch.setattr(local, "_run_rank", partial(ranks.run_on_gpus, count))
    with faults.watching():
        yield devices.current_device("cuda")


@pytest.fixture(scope="session")
def is_simulated(pytestconfig):
    if pytestconfig.getoption("simulated"):
        simulated.install()
        return True
    if not devices.gpu_count():
        pytest.skip("needs a GPU, or --simulated")
    ranks.skip_tuning()
    return False


@pytest.fixture
def untried():
    """No kernel has had its trial, and nothing has been reported."""

    def forget():
        delta_fla._FAULTS.clear()
        for each in (attention_choice._has_cudnn, attention_choice._has_flash, grouped.has_fused_kernel):
            each.cache_clear()
        trials.report_slow_path.cache_clear()
        grouped._zeroes_empty_groups.cache_clear()
        torch_attention._pads_logsumexp.cache_clear()

    forget()
    yield
    forget()


def pytest_runtest_logreport(report):
    """Each result goes into the report as it comes, with the figures that its test recorded."""
    path = os.environ.get("TRUEMESH_GPU_REPORT")
    if path and "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
        figures = "; ".join(f"{name} {value}" for name, value in report.user_properties)
        cause = report.longreprtext.strip().rpartition("\nE ")[2].partition("\n")[0].strip()[:200]
        with open(path, "a") as file:  # noqa: PTH123
            name = report.nodeid.rpartition("/")[2].replace(".py::test_", ": ").removeprefix("test_")
            print(f"| {name} | {report.outcome} | {report.duration:.0f} | {figures} {cause} |", file=file)
