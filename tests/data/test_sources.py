"""Which files a recipe's names stand for: in folders with links and strays, and behind URLs."""

import functools
import json
import os
import pickle
import socket
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

import truemesh
from tests.data.reading import BYTES
from tests.s3 import s3_server
from truemesh import remote
from truemesh.data.corpus import open_corpus
from truemesh.data.sources import DataSource, find_files
from truemesh.errors import InputError
from truemesh.run.data import check_sources
from truemesh.run.recipe_file import read_recipe

TREE = ("b.jsonl", "a.jsonl", "a/c.jsonl", ".hidden/d.jsonl", "notes.md", "t.bin", "t.idx", "u.npy")


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(json.dumps({"text": name}) + "\n")
    return folder


def names(pattern, **keys):
    return [file.path.name for file in find_files(str(pattern), **keys)]


def texts(pattern, cache):
    corpus = open_corpus([DataSource(str(pattern))], BYTES, 257, cache)
    return [BYTES.opened.decode(corpus.document(at)[0][:-1]) for at in range(corpus.documents)]


@pytest.mark.timeout(20)
@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*.jsonl", "**/**/*.jsonl"])
def test_links_lead_to_each_file_once(tmp_path, capfd, pattern):
    data = write(tmp_path / "data", "a.jsonl", "sub/b.jsonl")
    write(tmp_path, "outside.jsonl", "elsewhere/c.jsonl")
    links = {"loop": ".", "loop2": ".", "sub/up": "../..", "sub2": "sub", "x.jsonl": "a.jsonl", "y.jsonl": "y.jsonl"}
    for name, target in (links | {"z": "../elsewhere"}).items():
        (data / name).symlink_to(target)
    os.link(data / "a.jsonl", data / "hard.jsonl")
    assert names(data / pattern) == ["a.jsonl", "b.jsonl", "c.jsonl"]
    warnings = capfd.readouterr().err
    assert all(name in warnings for name in ("loop2", "sub/up", "hard.jsonl (which is", "x.jsonl (which is"))


@pytest.mark.parametrize("target", ["gone", os.devnull])
def test_a_data_file_that_is_not_there_is_refused(tmp_path, target):
    (write(tmp_path, "a.jsonl") / "b.jsonl").symlink_to(target)
    with pytest.raises(InputError, match=r"b\.jsonl is a broken link"):
        names(tmp_path)


def test_a_file_in_two_entries_is_reported_unless_they_read_other_columns(tmp_path, capfd):
    data = write(tmp_path / "data", "a.jsonl", "b.jsonl")
    one = str(data / "b.jsonl")
    check_sources(read_recipe(None, {"data.train": [one, {"path": one, "columns": {"text": "other"}}]}))
    assert not capfd.readouterr().err
    check_sources(read_recipe(None, {"data.train": [one, str(data)]}))
    assert "b.jsonl is in several entries" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("files", "splits", "odd"),
    [
        ("train.jsonl test.jsonl LICENSE.txt README.txt", "train", "LICENSE.txt, README.txt, test.jsonl"),
        ("train/a.jsonl validation/a.jsonl wiki_val-01.jsonl", "train", "validation/a.jsonl, wiki_val-01.jsonl"),
        ("train.jsonl test.jsonl", "validation", "train.jsonl"),
        ("latest.jsonl values.jsonl devices.jsonl", "train", ""),
        ("test-0.jsonl test-1.jsonl", "train", ""),
    ],
)
def test_names_that_suggest_another_purpose_are_reported(tmp_path, capfd, files, splits, odd):
    assert len(names(write(tmp_path, *files.split()), splits=(splits,))) == len(files.split())
    assert " ".join(capfd.readouterr().err.split()).partition(" data: ")[2].partition(". They")[0] == odd
    names(tmp_path / files.split()[-1])
    assert not capfd.readouterr().err


def test_a_file_beside_its_compressed_copy_is_reported(tmp_path, capfd):
    assert len(names(write(tmp_path, "a.jsonl", "a.jsonl.gz", "b.jsonl.zst"))) == 3
    said = " ".join(capfd.readouterr().err.split())
    assert "only in their compression: a.jsonl.gz." in said


@pytest.mark.parametrize(
    ("files", "read"),
    [
        ("a.jsonl a.bin a.idx b.npy", "a.jsonl"),
        ("LICENSE.txt a.bin a.idx b.npy model.bin", "a.bin b.npy"),
        ("a.txt model.bin embeddings.npy", "a.txt"),
        ("a.bin a.idx gpt2-merges.txt tokenizer.json", "a.bin"),
        ("a.bin b.bin", "a.bin b.bin"),
        ("MyDataset-description.txt", "MyDataset-description.txt"),
    ],
)
def test_a_folder_is_read_as_rows_or_as_tokens(tmp_path, capfd, files, read):
    assert names(write(tmp_path, *files.split())) == read.split()
    assert ("left out" in capfd.readouterr().err) == (files != read)


@pytest.mark.slow
def test_a_run_of_the_release_goes_on_with_its_repeats(tmp_path, capfd):
    data = write(tmp_path / "data", "a.jsonl")
    (data / "loop").symlink_to(".")
    keys = {"out": tmp_path / "run", "data": {"train": [data, data / "a.jsonl"], "seq_len": 16}, "mesh": {"tp": 1}}
    truemesh.train(**keys | {"data": keys["data"] | {"repeat_files": True}}, train={"steps": 1})
    recipe = tmp_path / "run/recipe.toml"
    recipe.write_text(recipe.read_text().replace("repeat_files = true\n", ""))
    for steps in (2, 3):
        truemesh.train(**keys, train={"steps": steps})
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 3
    assert "are not followed" not in capfd.readouterr().err
    with pytest.raises(InputError, match=r"was \d\d documents.* now 2 documents"):
        truemesh.train(**keys | {"data": keys["data"] | {"repeat_files": False}}, train={"steps": 4})


class Files(SimpleHTTPRequestHandler):
    def send_head(self):
        return self.send_error(403) if "private" in self.path else super().send_head()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def web(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(params=["path", "file", "memory", "http", pytest.param("s3", marks=pytest.mark.slow)])
def root(request, tmp_path):
    """The name of a folder that holds TREE."""
    data = write(tmp_path / "data", *TREE)
    if request.param == "s3":
        with s3_server(tmp_path) as storage:
            storage.put(str(data), "bucket/data", recursive=True)
            yield "s3://bucket/data"
    elif request.param == "memory":
        fsspec.filesystem("memory").put(str(data), url := f"memory://{tmp_path.name}", recursive=True)
        yield url
    else:
        yield (
            f"{request.getfixturevalue('web')}/data"
            if request.param == "http"
            else f"{'file://' * (request.param == 'file')}{data}"
        )


def test_any_storage_gives_the_files_of_a_local_folder(root, tmp_path):
    assert names(f"{root}/") == names(f"{root}/**") == ["c.jsonl", "a.jsonl", "b.jsonl"]
    assert names(root) == names(f"{root}/")
    assert texts(f"{root}/**/*.jsonl", tmp_path / "cache") == ["a/c.jsonl", "a.jsonl", "b.jsonl"]
    assert texts(f"{root}/b.jsonl", tmp_path / "cache") == ["b.jsonl"]
    assert not list(tmp_path.glob("cache/downloads/*/*"))
    for name in ("t", "t.bin", "t.idx", "t.*", "*.bin"):
        (file,) = pickle.loads(pickle.dumps(find_files(f"{root}/{name}")))
        assert (file.name, file.index.name, file.size, file.has_tokens) == (f"{root}/t.bin", f"{root}/t.idx", 18, True)
    assert file.stamp or not file.is_remote
    for name in ("gone.jsonl", "gone*"):
        with pytest.raises(InputError, match="No data file matches"):
            names(f"{root}/{name}")


def test_a_download_is_checked_and_what_a_killed_process_left_is_removed(tmp_path):
    (file,) = find_files(f"file://{write(tmp_path, 'a.jsonl')}/a.jsonl")
    left = write(tmp_path / "downloads" / socket.gethostname() / "99999999-x", "a.jsonl")
    with file.local(tmp_path) as path:
        assert path.read_bytes() == file.read(0, file.size) == b'{"text": "a.jsonl"}\n'
    assert not path.exists()
    assert not left.exists()
    (tmp_path / "a.jsonl").write_text("other")
    with pytest.raises(InputError, match="changed while it was being read"), file.local(tmp_path):
        pass


def refusal(url):
    with pytest.raises(InputError) as error:
        check_sources(read_recipe(None, {"data.train": url}))
    return str(error.value)


def test_secrets_in_a_link_are_never_shown(web, tmp_path):
    signed = web.replace("//", "//me:hunter2@") + "/{}?X-Amz-Signature=hunter2&a=*"
    write(tmp_path, "a.jsonl")
    assert texts(signed.format("a.jsonl"), tmp_path / "cache") == ["a.jsonl"]
    assert DataSource(signed.format("a.jsonl")).name == f"{web}/a.jsonl"
    for name, cause in [("gone.jsonl", "No data file matches"), ("private.jsonl", "403")]:
        assert cause in (message := refusal(signed.format(name)))
        assert "hunter2" not in message
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.glob("cache/**/*") if path.is_file())


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_a_server_that_is_down_and_a_package_that_is_missing(closed_port, monkeypatch):
    for name in ("a.jsonl", "*.jsonl", ""):
        assert "Cannot connect" in refusal(f"http://127.0.0.1:{closed_port}/{name}")
    assert "Protocol not known" in refusal("nothing://a.jsonl")
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    assert "pip install 'truemesh[s3]'" in refusal("s3://bucket/a.jsonl")


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_faults_of_s3_are_named(tmp_path, closed_port, monkeypatch):
    monkeypatch.setattr(remote, "_PATIENCE", 3)
    silent = socket.create_server(("127.0.0.1", 0))
    nowhere = {"AWS_SHARED_CREDENTIALS_FILE": os.devnull, "AWS_CONFIG_FILE": os.devnull}
    faults = [
        ({}, "other", "bucket does not exist"),
        ({"AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}, "bucket", "Check AWS_ACCESS_KEY_ID"),
        (nowhere | {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "bucket", "Unable to locate credentials"),
        ({"AWS_ENDPOINT_URL": f"http://127.0.0.1:{closed_port}"}, "bucket", "Could not connect"),
        ({"AWS_ENDPOINT_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}, "bucket", "no answer in 3 seconds"),
    ]
    with silent, s3_server(tmp_path) as storage:
        for variables, bucket, cause in faults:
            for name in ("a.jsonl", "data/*.jsonl", ""):
                with pytest.MonkeyPatch.context() as patch:
                    for key, value in variables.items():
                        patch.setenv(key, value)
                    storage.clear_instance_cache()
                    message = refusal(f"s3://{bucket}/{name}")
                assert cause in message
                assert "a-wrong-secret" not in message


@pytest.mark.slow
@pytest.mark.parametrize("task", ["lm", "dpo"])
def test_training_and_validating_from_s3_is_as_from_a_folder(tmp_path, task):
    for split in ("train", "held"):
        rows = [{"prompt": f"{split} {at}", "chosen": "yes", "rejected": "no"} for at in range(4)]
        rows = rows if task == "dpo" else [{"text": row["prompt"]} for row in rows]
        for at, row in enumerate(rows):
            write(tmp_path / "data" / split, f"{at}.jsonl").joinpath(f"{at}.jsonl").write_text(json.dumps(row))

    def losses(root, out):
        data = {"train": f"{root}/train", "validation": f"{root}/held/*", "seq_len": 32, "cache": out / "cache"}
        truemesh.train(task=task, out=out, data=data, train={"steps": 2, "batch": 2})
        lines = [
            line for name in ("metrics", "validation") for line in (out / f"{name}.jsonl").read_text().splitlines()
        ]
        return [json.loads(line)["loss"] for line in lines]

    with s3_server(tmp_path) as storage:
        storage.put(str(tmp_path / "data"), "bucket/data", recursive=True)
        assert losses("s3://bucket/data", tmp_path / "remote") == losses(tmp_path / "data", tmp_path / "local")
