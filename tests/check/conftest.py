import pytest

from tests.check import faults


@pytest.fixture(autouse=True)
def _uproot():
    """A planted fault edits truemesh itself, and would fail whichever test came next."""
    yield
    faults.restore()
