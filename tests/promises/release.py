"""What release 27af201 did, as `release.json` has it. That file was made from the release and is never written anew.

Nor is `gated_bigram.py`, the release's example. A test here that fails has found a change that breaks a user's program,
so mend the change. These tests use only what the release's manual shows, and allow anything to be added.
"""

import json
from pathlib import Path

import pytest

from tests import fixtures

RELEASE = json.loads(Path(__file__).with_name("release.json").read_text())


def assert_kept(section, name, found):
    _assert_holds(found, RELEASE[section][name], name)


def _assert_holds(found, recorded, where):
    """A table may have gained keys, and a list of names may have gained names."""
    if isinstance(recorded, dict):
        assert isinstance(found, dict), f"{where} was a table, and is {found!r}"
        for key, value in recorded.items():
            assert key in found, f"{where} has lost {key}"
            _assert_holds(found[key], value, f"{where}: {key}")
    elif isinstance(found, set):
        assert set(recorded) <= found, f"{where} has lost {sorted(set(recorded) - found)}"
    elif isinstance(recorded, list) and any(isinstance(item, float) for item in recorded):
        assert found == pytest.approx(recorded, rel=1e-9, abs=0), f"{where} was {recorded}, and is {found}"
    else:
        assert (type(found), found) == (type(recorded), recorded), f"{where} was {recorded!r}, and is {found!r}"


def write_rows(folder):
    """Documents of unequal lengths, so that micro-batches have unequal numbers of targets."""
    rows = [{"input_ids": [(7 * row + at * at) % 31 for at in range(5 + row % 9)]} for row in range(40)]
    return str(fixtures.write_jsonl(folder / "rows.jsonl", rows))


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
