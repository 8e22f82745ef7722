"""Preparing text at scale: shards, workers, interruptions, damage, and packing by file."""

import hashlib
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from types import SimpleNamespace

import fsspec
import numpy as np
import psutil
import pytest
from filelock import FileLock

from tests.data.reading import BYTES
from tests.fixtures import flags, metrics, write_jsonl
from tests.processes import COMMAND, alive, started, wait_until
from truemesh.data import cache, corpus, packing, shards, table, tokenising
from truemesh.data.corpus import open_corpus
from truemesh.data.packing import Packing
from truemesh.data.sources import DataFile, DataSource
from truemesh.data.table import DamagedCache, Table
from truemesh.data.tokenising import Keeping
from truemesh.data.tokenizer import Tokenizer
from truemesh.errors import InputError, RunError
from truemesh.files import json_digest
from truemesh.run.preparing import part_named


def texts(count, seed=0, longest=80):
    draw = random.Random(seed)
    return [{"text": f"{seed}.{at} " + draw.randbytes(draw.randint(1, longest) // 2).hex()} for at in range(count)]


def folder_of(tmp_path, files=3, rows=60, **options):
    (folder := tmp_path / "data").mkdir()
    for number in range(files):
        write_jsonl(folder / f"{number}.jsonl", texts(rows, number, **options))
    return folder


def opened(source, cache, tokenizer=BYTES, vocab_size=257, **options):
    return open_corpus([DataSource(str(source))], tokenizer, vocab_size, cache, **options)


def all_rows(rows, epoch=0):
    indices = range(epoch * len(rows), (epoch + 1) * len(rows))
    return [[(each.tokens.tolist(), each.targets.tolist()) for each in rows.row(index)] for index in indices]


@pytest.fixture
def small(monkeypatch):
    """Each file is a shard, of many chunks."""
    monkeypatch.setattr(shards, "_SMALL_FILE", 0)
    monkeypatch.setattr(tokenising, "_CHUNK_BYTES", 400)
    monkeypatch.setattr(tokenising, "usable_cores", lambda: 1)


@pytest.fixture
def encoded(monkeypatch):
    """The texts that this process tokenises."""
    seen, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, texts: seen.extend(texts) or encode(self, texts))
    return seen


def test_the_fingerprint_is_that_of_the_arrays_as_they_were_released(tmp_path, small):
    folder = folder_of(tmp_path)
    documents = BYTES.encode([row["text"] for seed in range(3) for row in texts(60, seed)])
    tokens = np.array([token for ids in documents for token in ids], np.int32)
    targets = np.array([token for ids in documents for token in [*ids[1:], -100]], np.int32)
    digests = [hashlib.sha256(each).hexdigest() for each in (tokens, targets, np.cumsum([*map(len, documents)]))]
    assert opened(folder, tmp_path / "cache").fingerprint == json_digest(digests)


def test_workers_change_neither_the_tokens_nor_what_is_said(tmp_path, small, monkeypatch, capfd, encoded):
    folder, rows = folder_of(tmp_path), texts(200)
    rows[70], rows[150], rows[151] = {"input_ids": [999]}, {"body": "x"}, {"text": ""}
    write_jsonl(folder / "1.jsonl", rows)
    (folder / "3.jsonl").touch()
    with (folder / "2.jsonl").open("a") as file:
        file.write('{"text": 5}\n')

    def outcome(cores):
        monkeypatch.setattr(tokenising, "usable_cores", lambda: cores)
        with pytest.raises(InputError, match=r"1\.jsonl:71: token 999"):
            opened(folder, tmp_path / f"{cores}")
        encoded.clear()
        found = opened(folder, tmp_path / f"{cores}", keeping=Keeping(True))
        return len(encoded), (found.fingerprint, found.left_out, found.skipped, capfd.readouterr().err)

    (here, alone), (still_here, shared) = outcome(1), outcome(3)
    assert alone == shared and alone[1]["bad"]["count"] == 3 and "3.jsonl has no rows" in alone[3]
    monkeypatch.setattr(tokenising, "MOST_WORKERS", 2)  # so that there are two readers
    assert outcome(4)[1] == alone and still_here < here / 10
    assert not [child for child in psutil.Process().children() if child.cmdline() == psutil.Process().cmdline()]


def test_ctrl_c_ends_the_other_readers_at_once(tmp_path, small, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    parent, began = os.getpid(), time.monotonic()

    def encode(*given):
        if os.getpid() != parent:  # a file that takes long
            os.kill(parent, signal.SIGINT)
        time.sleep(60)

    monkeypatch.setattr(Tokenizer, "encode", encode)
    monkeypatch.setattr(tokenising, "usable_cores", lambda: 2)
    monkeypatch.setattr(tokenising, "MOST_WORKERS", 1)
    with pytest.raises(KeyboardInterrupt):
        opened(folder_of(tmp_path), tmp_path / "cache")
    assert time.monotonic() - began < 50
    assert not [child for child in psutil.Process().children() if child.cmdline() == psutil.Process().cmdline()]


def test_files_are_not_read_again_on_a_mount_with_other_inodes(tmp_path, monkeypatch):
    def stat(*given, real=os.stat, **options):
        status = real(*given, **options)
        fields = {key: getattr(status, key) for key in dir(status) if key.startswith("st_")}
        return SimpleNamespace(**fields | {"st_ino": status.st_ino + 1000})

    monkeypatch.setattr("truemesh.data.sources._SETTLED_SECONDS", 0)
    first = opened(folder := folder_of(tmp_path), tmp_path / "cache")
    monkeypatch.setattr(shards, "_digest", None)
    monkeypatch.setattr(os, "stat", stat)
    assert opened(folder, tmp_path / "cache") == first


@pytest.mark.parametrize("target", ["", "0.jsonl"])
def test_a_link_that_comes_to_lead_to_a_file_of_the_same_size_and_age(tmp_path, target):
    def digest(name):
        (tmp_path / name).mkdir()
        write_jsonl(tmp_path / name / "0.jsonl", [{"text": name}])
        (link := tmp_path / "link").unlink(missing_ok=True)
        link.symlink_to(tmp_path / name / target)
        path = str(link if target else link / "0.jsonl")
        return shards.digests_of([DataFile(path, path, 14, "one stamp")], tmp_path / "cache")

    assert digest("a") != digest("b")


def test_a_table_that_another_process_has_mended_meanwhile_stays(tmp_path, monkeypatch):
    path = table.cached_table(tmp_path, "rows", 0, lambda writer: {"is": "sound"}).path
    sound = path.read_bytes()
    path.write_bytes(sound[1:])
    monkeypatch.setattr(table, "warn", lambda text: path.write_bytes(sound))
    assert not Table.find(path) and Table.find(path).figures == {"is": "sound"}


def test_a_worker_that_dies_gives_an_error(tmp_path, small, monkeypatch):
    parent, encode = os.getpid(), Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda *given: encode(*given) if os.getpid() == parent else os._exit(1))
    monkeypatch.setattr(tokenising, "usable_cores", lambda: 2)
    with pytest.raises(RunError, match=r"ended while it tokenised .*0\.jsonl"):
        opened(folder_of(tmp_path), tmp_path / "cache")


def test_a_new_file_costs_only_itself(tmp_path, small, encoded):
    opened(folder := folder_of(tmp_path), tmp_path / "cache")
    write_jsonl(folder / "1a.jsonl", [{"text": "new"}])
    encoded.clear()
    found = opened(folder, tmp_path / "cache")
    assert encoded == ["new"] and found.fingerprint == opened(folder, tmp_path / "other").fingerprint


def test_small_files_share_shards_and_a_new_one_changes_only_its_own(tmp_path):
    files = [DataFile("", f"data/{number}.txt", 500 + number % 3000, "") for number in range(10_000)]
    before, after = (
        {tuple(file.name for file in group) for group in shards.grouped(each)}
        for each in (files[:5000] + files[5001:], files)
    )
    assert 10 < len(after) < 40 and len(after - before) <= 2
    opened(folder_of(tmp_path, files=300, rows=1), tmp_path / "cache")
    assert len([*(tmp_path / "cache").rglob("*")]) < 20


def test_an_interrupted_file_goes_on_from_where_it_was(tmp_path, small, monkeypatch, encoded, capfd):
    monkeypatch.setattr(tokenising, "_MARK_SECONDS", 0)
    monkeypatch.setattr(tokenising.time, "monotonic", lambda: 0)
    folder, encode = folder_of(tmp_path, rows=300), Tokenizer.encode

    def interrupted(self, texts):
        if any(text.startswith("1.250 ") for text in texts):
            raise KeyboardInterrupt
        return encode(self, texts)

    expected = opened(folder, tmp_path / "whole").fingerprint
    for is_damaged in (False, True):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Tokenizer, "encode", interrupted)
            opened(folder, cache := tmp_path / f"{is_damaged}")
        if is_damaged:
            overwrite(next(cache.rglob("*.partial")), 100)
        encoded.clear()
        assert opened(folder, cache).fingerprint == expected
        assert 350 <= len(encoded) - 300 * is_damaged < 365 and "Going on with" in capfd.readouterr().err
        assert not [path for path in cache.rglob("*") if path.suffix in (".partial", ".mark")]


def test_a_file_that_another_process_has_is_passed_and_taken_over_if_that_lets_go(
    tmp_path, small, monkeypatch, encoded
):
    folder = folder_of(tmp_path, rows=1)
    key = [[(str(folder / "0.jsonl"), {})], BYTES.fingerprint]
    (lock := FileLock(tmp_path / "tokens" / f".{cache.entry_name('shard', key)}.lock")).acquire()
    monkeypatch.setattr(tokenising.time, "sleep", lambda seconds: seconds and lock.release())
    assert opened(folder, tmp_path).documents == 3
    assert [text[0] for text in encoded] == ["1", "2", "0"]


def test_a_remote_file_is_fetched_only_if_its_tokens_are_not_cached(tmp_path, small, monkeypatch):
    folder, fetched, local = folder_of(tmp_path), [], DataFile.local
    storage = fsspec.filesystem("memory")
    storage.put(str(folder), url := f"memory://{tmp_path.name}", recursive=True)
    expected = opened(folder, tmp_path / "other").fingerprint
    monkeypatch.setattr(DataFile, "local", lambda file, cache: fetched.append(file.name[-7:]) or local(file, cache))
    assert opened(url, tmp_path / "cache").fingerprint == expected
    storage.pipe(f"{url}/1.jsonl", b'{"text": "other"}')
    assert opened(url, tmp_path / "cache").documents == 121
    assert fetched == ["0.jsonl", "1.jsonl", "2.jsonl", "1.jsonl"]


def test_a_token_takes_less_than_four_bytes_with_everything_counted(tmp_path):
    """With the largest vocabularies, ids that do not compress, short documents, and labels."""
    draw = np.random.default_rng(0)
    ids = draw.integers(0, 1 << 18, (3000, 40))
    labels = np.where(np.arange(40) < draw.integers(0, 30, (3000, 1)), -100, ids)
    labels[0, -1] = 0
    rows = [{"input_ids": own, "labels": its} for own, its in zip(ids.tolist(), labels.tolist(), strict=True)]
    found = opened(write_jsonl(tmp_path / "ids.jsonl", rows), tmp_path / "cache", Tokenizer({}), 1 << 18)
    Packing.of(found, 128, True, 0)
    assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*") if path.is_file()) < 3.6 * ids.size
    assert [found.document(index) for index in range(0, 3000, 7)] == [tuple(row.values()) for row in rows[::7]]


def test_each_document_of_a_row_is_named_by_its_file_and_line(tmp_path):
    folder = folder_of(tmp_path, longest=200)
    (folder / "1.jsonl").write_text("\n\n" + (folder / "1.jsonl").read_text())
    rows = Packing.of(opened(folder, tmp_path / "cache"), 64, True, 0)
    for index in range(len(rows)):
        for document, where in zip(rows.row(index), rows.where(index), strict=True):
            name, line = where.split(":")
            text = json.loads((folder / name).read_text().split("\n")[int(line) - 1])["text"]
            assert BYTES.opened.decode(document.tokens.tolist()) in text + "<|endoftext|>"


def overwrite(path, start):
    """Keeps the size and the time of writing."""
    before, content = path.stat(), path.read_bytes()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        with path.open("r+b") as file:
            file.seek(start)
            file.write(bytes([content[start] ^ 1]))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_bytes_overwritten_in_any_file_of_the_cache_are_noticed_at_the_start(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("truemesh.data.sources._SETTLED_SECONDS", 0)
    folder = folder_of(tmp_path, rows=20)

    def rows():
        found = opened(folder, tmp_path / "cache")
        return found.fingerprint, found.files, all_rows(Packing.of(found, 64, True, 0))

    expected = rows()
    paths = [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.stat().st_size]
    assert len(paths) == 8
    for path in paths:
        for share in (0, 0.3, 0.7, 0.9, 0.999):
            overwrite(path, int(share * path.stat().st_size))
            assert rows() == expected
            assert (f"{path} in the cache is damaged" in capfd.readouterr().err) == (path.suffix != ".seal")


def test_bytes_overwritten_during_a_run_are_noticed_as_they_are_read(tmp_path):
    folder = folder_of(tmp_path)
    expected = all_rows(rows := Packing.of(opened(folder, tmp_path / "cache"), 64, True, 0))
    for path in (rows.corpus.shards[0].table.path, rows.tables[0].path):
        overwrite(path, 20)
        table._seal(path).write_text(cache.stamp_of(path))  # as when a disk decays
        table._block.cache_clear()
        with pytest.raises(DamagedCache, match=path.name):
            all_rows(rows)
        rows = Packing.of(opened(folder, tmp_path / "cache"), 64, True, 0)
        assert all_rows(rows) == expected


def test_a_folder_of_the_cache_is_made_again_if_a_file_of_it_is_overwritten(tmp_path):
    def made():
        return cache.cached_folder(tmp_path, "image", 0, lambda to: (to / "image").write_text("pixels")) / "image"

    overwrite(made(), 2)
    assert made().read_text() == "pixels"


def test_a_full_disk_names_the_path_and_what_was_finished_stays(tmp_path, small, encoded):
    folder = folder_of(tmp_path)
    write_jsonl(folder / "2.jsonl", texts(2000))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, before[1]))
    try:
        with pytest.raises(InputError, match=rf"Cannot write {tmp_path}/cache/tokens/.*Make room"):
            opened(folder, tmp_path / "cache")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    encoded.clear()
    assert opened(folder, tmp_path / "cache").documents == 2120 and len(encoded) <= 2000


def test_an_earlier_versions_cache_is_spoken_of_once(tmp_path, capfd):
    (old := tmp_path / "cache" / "corpus-0123").mkdir(parents=True)
    (old / "corpus.json").write_text("{}")
    folder = folder_of(tmp_path)
    for times in (1, 0):
        opened(folder, tmp_path / "cache")
        assert capfd.readouterr().err.count("tokenised again") == times


@pytest.fixture
def large(small, monkeypatch):
    monkeypatch.setattr(corpus, "MOST_DOCUMENTS", 100)
    monkeypatch.setattr(packing, "_WINDOW", 25)


def test_a_large_corpus_has_each_target_once_an_epoch_and_holds_out_copies_together(tmp_path, large):
    folder = folder_of(tmp_path, longest=200)
    write_jsonl(folder / "copy.jsonl", texts(60, 1, longest=200))
    (folder / "1a.jsonl").touch()
    found = opened(folder, tmp_path / "cache")
    trained, held = Packing.of(found, 64, True, 5, 0.2), Packing.of(found, 64, True, None, 0.2, held=True)

    def pairs(rows):
        return Counter(pair for row in rows for piece in row for pair in zip(*piece, strict=True) if pair[1] != -100)

    first, second, other_seed = all_rows(trained), all_rows(trained, 1), all_rows(Packing.of(found, 64, True, 6, 0.2))
    assert found.is_by_file and first != second != other_seed != first and sorted(first) == sorted(second)
    assert pairs(first + all_rows(held)) == pairs([[(found.array("tokens"), found.array("targets"))]])
    places = [{where for at in range(len(rows)) for where in rows.where(at)} for rows in (trained, held)]
    assert not places[0] & places[1] and 25 < len(places[1]) == trained.count("other") < 75
    assert {where.replace("copy.jsonl", "1.jsonl") for where in places[1]} <= places[1]
    assert len({trained.where(at)[0].split(":")[0] for at in range(20)}) == 4
    unpacked = all_rows(Packing.of(found, 512, False, None))
    assert [row[0][0] for row in unpacked] == [found.document(index)[0] for index in range(240)]


def test_validation_on_a_large_corpus_does_not_grow_with_it(tmp_path, large, monkeypatch):
    monkeypatch.setattr(packing, "MOST_HELD_ROWS", 6)
    held = Packing.of(opened(folder_of(tmp_path, longest=200), tmp_path / "cache"), 64, True, None, 0.5, held=True)
    assert len(held) == 6 and len({held.where(at)[0].split(":")[0] for at in range(6)}) == 3


def test_a_large_corpus_that_is_prepared_opens_without_reading_a_block(tmp_path, large, monkeypatch, encoded):
    folder = folder_of(tmp_path)
    expected = all_rows(Packing.of(opened(folder, tmp_path / "cache"), 64, True, 5))
    folder.rename(moved := tmp_path / "moved")
    with monkeypatch.context() as patch:
        patch.setattr(Table, "_stored", None)
        patch.setattr(Table, "read", None)
        patch.setattr(packing, "_permutation", None)
        rows = Packing.of(opened(moved, tmp_path / "cache"), 64, True, 5)
    assert all_rows(rows) == expected and len(encoded) == 180


def keys_of(folder, **more):
    keys = {"model.name": "llama-tiny", "data.train": [str(folder)], "data.cache": str(folder.parent / "cache")}
    return keys | {"data.seq_len": 32, "train.batch": 2} | more


def test_a_run_that_packed_a_large_corpus_whole_keeps_its_rows(truemesh, tmp_path, small, monkeypatch):
    keys = keys_of(folder_of(tmp_path)) | {"optim.warmup": 0, "optim.lr": 0.0}

    def losses(out, steps):
        copy = {"checkpoint.copy_to": str(tmp_path / f"copy of {out}")}
        truemesh("train", "--out", tmp_path / out, "--train.steps", steps, keys=keys | copy)
        return [line["loss"] for line in metrics(tmp_path / out)]

    whole, _ = losses("whole", 2), losses("older", 1)
    monkeypatch.setattr(corpus, "MOST_DOCUMENTS", 100)
    assert losses("older", 2) == whole != losses("new", 2)
    assert len(losses("new", 3)) == 3
    shutil.rmtree(tmp_path / "older")
    assert losses("older", 3)[:2] == whole


def test_the_parts_of_a_job_array_leave_nothing_to_do(truemesh, tmp_path, large, monkeypatch, encoded):
    keys = keys_of(folder_of(tmp_path, files=5), **{"data.hold_out": 0.1})
    parts = [json.loads(truemesh("prepare", "--json", "--part", f"{at}/3", keys=keys).out) for at in (1, 2)]
    for name, value in {"ID": 10, "MIN": 10, "MAX": 14, "STEP": 2, "COUNT": 3}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    parts.append(json.loads(truemesh("prepare", "--json", keys=keys).out))
    assert [(each["part"], each["files"]) for each in parts] == [(1, 2), (2, 1), (0, 2)] and len(encoded) == 300
    monkeypatch.setattr(packing, "_write_rows", None)
    assert json.loads(truemesh("data", "--json", keys=keys).out)["tokens"] == sum(each["tokens"] for each in parts)
    assert "of 5 files are ready" in truemesh("prepare", "--part", "0/1", keys=keys).out and len(encoded) == 300
    monkeypatch.setenv("SLURM_ARRAY_TASK_COUNT", "2")
    for text in (None, "4/3", "1/0", "1", "-1/2"):
        with pytest.raises(InputError, match="I/N"):
            part_named(text)


@pytest.mark.slow
@pytest.mark.parametrize(("characters", "status"), [(16_000_000, 2), (5_500_000, None)])
def test_a_huge_row_under_a_cap_on_memory_ends_in_a_message(tmp_path, characters, status):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"text": "漢字" * (characters // 2)}, ensure_ascii=False))

    def capped():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    run = subprocess.run(
        [*COMMAND, "prepare", *flags(keys_of(path))], preexec_fn=capped, capture_output=True, text=True
    )
    if status:
        assert run.returncode == 2 and "a.jsonl:1: the text has 48,000,000 bytes" in run.stderr
    else:
        assert run.returncode == 0 or (run.returncode == 1 and "for want of memory" in run.stderr), run.stderr
    assert "Traceback" not in run.stderr


@pytest.mark.slow
def test_a_killed_preparation_leaves_no_worker_and_goes_on(truemesh, tmp_path):
    keys = keys_of(folder_of(tmp_path, files=1, rows=30_000, longest=2000))
    with started("prepare", *flags(keys)) as process:
        wait_until(lambda: any(tmp_path.rglob("*.mark")), 200)
        time.sleep(0.2)
        workers = process.children()
        process.send_signal(signal.SIGKILL)
        wait_until(lambda: not any(map(alive, workers)), 30)
    output = truemesh("prepare", "--json", keys=keys)
    assert "Going on with" in output.err
    assert json.loads(output.out)["tokens"] == sum(len(row["text"]) + 1 for row in texts(30_000, longest=2000))


_HOST = """
import os, sys, truemesh
from truemesh.data import corpus, tokenising
import torch.distributed
torch.distributed.new_group = lambda *_, real=torch.distributed.new_group, **keys: (
    sys.exit("a group over all ranks") if keys.get("backend") == "gloo" else real(*_, **keys)
)
os.environ["LOCAL_WORLD_SIZE"] = "1"  # each rank stands for a host
corpus.MOST_DOCUMENTS, records_of = 100, tokenising.records_of

def noting(files, *rest):
    os.write(1, f"READ {os.environ['RANK']} {files[0].path.name}\\n".encode())
    return records_of(files, *rest)

tokenising.records_of = noting
data = {"train": ["data"], "cache": "cache", "seq_len": 32}
truemesh.train(model={"name": "llama-tiny"}, data=data, train={"steps": 1}, mesh={"dp_shard": 2}, out="run")
"""


@pytest.mark.slow
@pytest.mark.parametrize("has_bad_rows", [False, True])
def test_the_hosts_of_a_job_take_different_files(tmp_path, has_bad_rows):
    """From a script that has no guard for __main__."""
    folder = folder_of(tmp_path, files=16, rows=500, longest=2000)
    for name in ("10", "11") * has_bad_rows:
        write_jsonl(folder / f"{name}.jsonl", [*texts(500 * (name == "10"), longest=2000), {"text": 5}])
    (tmp_path / "script.py").write_text(_HOST)
    port = ["--master-addr", "127.0.0.1", "--master-port", str(30_000 + os.getpid() % 2_000)]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *port, "script.py"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=220)
    read = [line.split()[1:] for line in run.stdout.splitlines() if line.startswith("READ")]
    if has_bad_rows:
        assert "10.jsonl:501" in run.stderr and "11.jsonl" not in run.stderr and "9.jsonl" not in run.stdout
    else:
        assert run.returncode == 0, run.stderr
        assert len(read) == len({name for _, name in read}) == 16 and {rank for rank, _ in read} == {"0", "1"}
