"""The demo runs outside the checkout, from each kind of installation."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fixtures import metrics

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_demo_learns(tmp_path, source):
    def run(*command, **environment):
        result = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        requirement = next(tmp_path.glob("*.whl"))
    run(sys.executable, "-m", "venv", "venv")
    run(tmp_path / "venv/bin/pip", "install", "--constraint", ROOT / "constraints.txt", requirement)

    assert json.loads(run(tmp_path / "venv/bin/truemesh", "train", "--json", HF_HUB_OFFLINE="1"))["ranks"] == 2
    lines = metrics(tmp_path / "runs" / "demo")
    assert lines[-1]["loss"] < 0.6 * lines[0]["loss"]
