"""Data sets by name, from a hub that the test serves."""

import hashlib
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import pytest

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


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlparse(self.path).path)
        name = next((name for name in REPOSITORIES if f"/datasets/{name}" in path), None)
        files, body = REPOSITORIES.get(name), None
        if files and "/resolve/" in path:
            body = files.get(path.rpartition("/")[2])
        elif files and ("/tree/" in path or "/paths-info/" in path):
            listed = [{"type": "file", "path": key, "size": len(text), "oid": COMMIT} for key, text in files.items()]
            body = json.dumps(listed) if path.endswith((COMMIT, "main")) else None
        elif files:
            body = json.dumps({"id": name, "sha": COMMIT})
        content = (body or "").encode()
        self.send_response(404 if body is None else 200)
        self.send_header("X-Error-Code", "EntryNotFound" if files else "RepoNotFound") if body is None else None
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(content).hexdigest()[:40])
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_HEAD = do_POST = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def data(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }

        def run(keys):
            command = [*COMMAND, "data", "--json", *flags(keys)]
            return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)

        yield run
        server.shutdown()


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
