import functools
import os

import pytest
from hypothesis import settings

from tests import fixtures
from truemesh.launch.local import warm_up

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--simulated", action="store_true", help="run tests/gpu on a simulated GPU")


@pytest.fixture(scope="session", autouse=True)
def _private_cache_and_quick_ranks(tmp_path_factory):
    from huggingface_hub import constants

    os.environ["HF_HOME"] = constants.HF_HOME  # downloads stay where they are
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["OMP_NUM_THREADS"] = "1"
    warm_up("truemesh.run.loop", "pytest")


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    """`awkward(name)` is a recipe's keys for that fixture model, on rows that can show a wrong scale."""
    root = tmp_path_factory.mktemp("awkward")
    data = fixtures.write_jsonl(root / "rows.jsonl", fixtures.documents(40))
    with_images = fixtures.write_jsonl(root / "images.jsonl", fixtures.documents_with_images(40, root))

    def keys(name="llama"):
        if not (root / name).exists():
            fixtures.save_model(root / name, fixtures.CONFIGS[name])
        rows = with_images if "vision" in name else data
        return {"model.name": str(root / name), "data.train": [str(rows)], **fixtures.RECIPE}

    return keys


@pytest.fixture(scope="session")
def one_device(awkward):
    """In one pass and with all the work done, so that accumulation and the shortcuts are under test too."""
    from tests.tracing import trace

    return functools.cache(
        lambda model, batch=8: trace(
            awkward(model) | {"train.batch": batch, "train.micro_batch": batch}, takes_shortcuts=False
        )
    )


@pytest.fixture
def truemesh(capfd):
    """Runs the command in this process. Keys become flags."""
    from truemesh.cli.main import main

    def run(*arguments, keys=None, status=0):
        capfd.readouterr()
        code = main([*map(str, arguments), *fixtures.flags(keys or {})])
        output = capfd.readouterr()
        assert code == status, output.err + output.out
        return output

    return run
