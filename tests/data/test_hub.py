"""Data sets by name, from a hub that the test serves."""

import gzip
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pyarrow.parquet
import pytest

from tests.data.reading import BYTES
from tests.fixtures import flags
from tests.processes import COMMAND

COMMIT = "a" * 40
CARD = """---
configs:
- config_name: short
  default: true
  data_files: [{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]
- config_name: other
  data_files: [{split: sft, path: c.jsonl}]
---
"""
REPOSITORIES = {
    "some/texts": {
        "README.md": CARD,
        "a.jsonl": '{"text": "aa"}\n{"text": "bb"}\n{"text": "cc"}\n',
        "b.jsonl": '{"text": "held"}\n',
        "c.jsonl": '{"body": "first"}\n{"body": "second"}\n{"body": "third"}\n',
    },
    "some/script": {"README.md": "", "script.py": "open('ran', 'w')"},
}


def as_bytes(content):
    return content if isinstance(content, bytes) else content.encode()


def oid(content):
    return hashlib.sha256(as_bytes(content)).hexdigest()[:40]


def shards(suffix, write):
    """Three files of a training split, of four rows each, and one of a test split."""
    names = ["train-0", "train-1", "train-2", "test-0"]
    return {f"{name}.{suffix}": write([{"text": f"{name} row {at}"} for at in range(4)]) for name in names}


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


REPOSITORIES |= {
    "some/parquet": shards("parquet", parquet),
    "some/lines": shards("jsonl.gz", lambda rows: gzip.compress("\n".join(map(json.dumps, rows)).encode(), mtime=0)),
    "some/plain": shards("txt", lambda rows: "\n".join(row["text"] for row in rows)),
    "some/nested": shards("jsonl", lambda rows: json.dumps({"data": rows}))
    | {"README.md": "---\nconfigs:\n- config_name: default\n  field: data\n---\n"},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, commits = unquote(urlparse(self.path).path), self.server.commits
        name = next((name for name in commits[COMMIT] if f"/datasets/{name}" in path), None)
        asked = re.search("/(resolve|tree|paths-info|revision)/([^/]+)", path)
        revision = asked[2] if asked else "main"
        commit = {"main": [*commits][-1], "v1": COMMIT}.get(revision, revision)
        files, body = commits.get(commit, {}).get(name), None
        if files and "/resolve/" in path:
            body = files.get(path.rpartition("/")[2])
            if body and self.command == "GET" and not path.endswith(".md"):
                self.server.fetched.append(path.rpartition("/")[2])
        elif files and ("/tree/" in path or "/paths-info/" in path):
            listed = [{"type": "file", "path": key, "size": len(text), "oid": oid(text)} for key, text in files.items()]
            body = json.dumps(listed) if path.endswith(revision) else None
        elif files:
            body = json.dumps({"id": name, "sha": commit})
        content = as_bytes(body or "")
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header(
                "X-Error-Code", "EntryNotFound" if files else "RevisionNotFound" if name else "RepoNotFound"
            )
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", oid(content))
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_HEAD = do_POST = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.fetched = {COMMIT: REPOSITORIES}, []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(hub, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }
    return lambda *command, **more: subprocess.run(
        command, cwd=tmp_path, env=environment | more, capture_output=True, text=True, timeout=120
    )


@pytest.fixture
def data(run):
    return lambda keys, *more, **variables: run(*COMMAND, "data", "--json", *flags(keys), *more, **variables)


def dumped(result):
    assert result.returncode == 0, result.stderr
    return [BYTES.opened.decode(each["input_ids"][:-1]) for each in json.loads(result.stdout)["dump"]]


def of_library(run, name, split):
    code = f"import datasets, json; print(json.dumps([*datasets.load_dataset({name!r}, split={split!r})['text']]))"
    return json.loads(run(sys.executable, "-c", code).stdout)


def test_configs_splits_slices_and_columns(data):
    other = {"path": "some/texts", "config": "other", "split": "sft[1:]", "columns": {"text": "body"}, "weight": 1}
    result = data({"data.train": [{"path": "some/texts", "weight": 3}, other], "data.validation": "some/texts"})
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert [(each["documents"], each["tokens"], each["share"]) for each in found["sources"]] == [
        (3, 9, 0.75),
        (2, 13, 0.25),
    ]
    assert found["validation_rows"] == 1


@pytest.mark.parametrize("name", ["some/script", pytest.param("some/typo", marks=pytest.mark.slow)])
def test_a_script_is_not_run_and_a_missing_data_set_is_bad_input(data, tmp_path, name):
    result = data({"data.train": name})
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert f"No data file matches {name}" in result.stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "split", "fetched"),
    [
        ("parquet", "train", 3),
        ("lines", "test", 1),
        ("plain", "train", 3),
        ("nested", "test", 1),
        ("parquet", "train[:3]", 1),
        ("lines", "train[2:7]", 2),
        ("plain", "train[:99]", 3),
        ("parquet", "train[-25%:]+test", 4),
    ],
)
def test_only_what_is_needed_is_fetched_and_the_rows_are_the_librarys(hub, run, data, name, split, fetched):
    rows = dumped(data({"data.train": [{"path": f"some/{name}", "split": split}]}, "--dump"))
    assert len(hub.fetched) == fetched
    assert rows == of_library(run, f"some/{name}", split)


@pytest.mark.slow
def test_a_glob_chooses_files_for_training_and_validation(hub, data):
    train, held = ({"path": "some/parquet", "files": files} for files in ("*-[12].parquet", "train-0*"))
    result = data({"data.train": [train], "data.validation": [held]})
    assert json.loads(result.stdout)["sources"][0]["documents"] == 8
    assert sorted(hub.fetched) == [f"train-{at}.parquet" for at in range(3)]


@pytest.mark.slow
def test_a_run_keeps_its_commit_when_the_hub_moves_on(hub, run, data, tmp_path):
    def train(steps):
        keys = {"data.train": "some/texts", "data.seq_len": 8, "train.steps": steps, "out": "run"}
        keys["checkpoint.copy_to"] = "copy"
        result = run(*COMMAND, "train", *flags(keys), XDG_CACHE_HOME=str(tmp_path / f"cache-{steps}"))
        assert result.returncode == 0, result.stderr
        assert f'revision = "{COMMIT}"' in (tmp_path / "run/recipe.toml").read_text()

    train(1)
    hub.commits["b" * 40] = {"some/texts": REPOSITORIES["some/texts"] | {"a.jsonl": '{"text": "new"}'}}
    train(2)
    shutil.rmtree(tmp_path / "run")
    train(3)
    assert dumped(data({"data.train": "some/texts"}, "--dump")) == ["new"]
    assert dumped(data({"data.train": [{"path": "some/texts", "revision": "v1"}]}, "--dump")) == ["aa", "bb", "cc"]
    result = data({"data.train": [{"path": "some/texts", "revision": "v9"}]})
    assert (result.returncode, "Revision Not Found" in result.stderr) == (2, True), result.stderr


@pytest.mark.slow
def test_what_is_cached_is_read_offline(run, data):
    rows = dumped(data({"data.train": "some/lines"}, "--dump"))
    assert dumped(data({"data.train": "some/lines", "data.skip_bad": True}, "--dump", HF_HUB_OFFLINE="1")) == rows
    # As an earlier version left it.
    rows = of_library(run, "some/parquet", "train")
    for split, expected in [("train", rows), ("train[:2]", rows[:2])]:
        source = {"path": "some/parquet", "split": split}
        assert dumped(data({"data.train": [source]}, "--dump", HF_HUB_OFFLINE="1")) == expected
    result = data({"data.train": [source | {"revision": "c" * 40}]}, HF_HUB_OFFLINE="1")
    assert (result.returncode, "is not in the cache" in result.stderr) == (2, True), result.stderr


@pytest.mark.slow
def test_a_large_split_is_on_disk_one_file_at_a_time(hub, run, tmp_path):
    code = """
from pathlib import Path
from truemesh.data import hub, sources
hub._MOST_KEPT = 0
for file in sources.DataSource("some/parquet").files(Path("cache")):
    with file.local(Path("cache")):
        print(*(path.name for path in Path().rglob("*.parquet") if path.is_symlink()))
"""
    assert run(sys.executable, "-c", code).stdout.splitlines() == [f"train-{at}.parquet" for at in range(3)]
