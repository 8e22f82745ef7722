import shutil
import sys

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.fixtures import metrics
from truemesh.run.reports.chart import loss_chart


@pytest.fixture
def keys(awkward, tmp_path):
    reports = {"report.tensorboard": True, "report.picture": True}
    return awkward() | reports | {"out": str(tmp_path), "data.hold_out": 0.2, "checkpoint.every": 2}


def test_tensorboard_has_each_step_once_after_a_resume_and_the_picture_has_both_curves(truemesh, keys, tmp_path):
    truemesh("train", keys=keys)
    shutil.rmtree(tmp_path / "checkpoints/step-00000003")
    truemesh("train", keys=keys | {"train.steps": 4})
    events = EventAccumulator(str(tmp_path / "tensorboard"), purge_orphaned_data=False).Reload()
    expected = [(line["step"], pytest.approx(line["loss"])) for line in metrics(tmp_path)]
    assert [(event.step, event.value) for event in events.Scalars("loss")] == expected
    assert [event.step for event in events.Scalars("validation_loss")] == [0, 2, 4]
    colours = {colour[:3] for _, colour in Image.open(tmp_path / "loss.png").getcolors(1 << 20)}
    assert {(31, 119, 180), (255, 127, 14)} <= colours


@pytest.mark.parametrize(
    ("trained", "held"),
    [({1: 2.0}, {}), ({1: 0.0, 2: 0.0}, {0: float("nan")}), ({at: 1e6 / at for at in range(1, 5000)}, {7: -1.0})],
)
def test_any_losses_make_a_picture(trained, held):
    assert (31, 119, 180) in {colour for _, colour in loss_chart(trained, held).getcolors(1 << 20)}


def test_a_report_that_fails_ends_no_run(truemesh, keys, tmp_path):
    (tmp_path / "tensorboard").touch()
    assert "no longer go to TensorBoard" in truemesh("train", keys=keys).err
    assert (tmp_path / "loss.png").exists()


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_under_tensorboard_gives_only_a_warning(truemesh, keys, monkeypatch):
    def disk_full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("tensorboard.summary.writer.record_writer.RecordWriter.write", disk_full)
    assert "no longer go to TensorBoard: [Errno 28]" in truemesh("train", keys=keys).err


def test_wandb_gets_one_run_across_a_resume(truemesh, keys, tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    import wandb

    logged, log = [], wandb.Run.log
    monkeypatch.setattr(
        wandb.Run, "log", lambda run, line: log(run, line) or logged.append((run.id, run.project, line))
    )
    try:
        for steps in (2, 3):
            truemesh("train", "--report.wandb", "team/tests", keys=keys | {"train.steps": steps})
    finally:
        wandb.teardown()
    assert {(name, project) for name, project, _ in logged} == {((tmp_path / "wandb/id").read_text(), "tests")}
    assert [line["loss"] for _, _, line in logged if "loss" in line] == [line["loss"] for line in metrics(tmp_path)]
    assert [line["step"] for _, _, line in logged if "validation_loss" in line] == [0, 2, 3]
    assert list(tmp_path.glob("wandb/offline-run-*/*.wandb"))


def test_wandb_must_be_installed(truemesh, keys, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in truemesh("train", "--report.wandb", "tests", keys=keys, status=2).err
    assert not list(tmp_path.iterdir())
