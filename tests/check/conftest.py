import pytest

from tests.check import faults


@pytest.fixture(autouse=True)
def _uproot():
    """A planted fault changes truemesh itself, and would fail whichever test came next."""
    with faults.watching():
        yield
