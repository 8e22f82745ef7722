import itertools
import json
import pickle
import random
import time
from pathlib import Path

import fsspec
import numpy as np
import pytest

from tests.data.megatron import write_index, write_megatron
from tests.fixtures import VOCABULARY, mesh_keys, write_jsonl
from tests.s3 import s3_server
from truemesh import train
from truemesh.batch import NO_TARGET
from truemesh.checkpoint.reading import saved_steps
from truemesh.data import token_files
from truemesh.data.packing import MOST_HELD_ROWS
from truemesh.data.sources import DataFile, find_files
from truemesh.data.token_files import open_token_file
from truemesh.data.token_rows import TokenCorpus, TokenRows
from truemesh.errors import InputError, RunError
from truemesh.run.job import new_job
from truemesh.run.recipe_file import read_recipe
from truemesh.run.resolving import resolve
from truemesh.spmd import Mesh

END = 1


def numbered(lengths, end=()):
    """Documents in which no token comes twice, but for `end`."""
    ids = itertools.count(2)
    return [[*itertools.islice(ids, length), *end] for length in lengths]


def joined(documents):
    return [*itertools.chain.from_iterable(documents)]


def random_documents(count, seed=0, longest=40):
    draw = random.Random(seed)
    return [[draw.randrange(2, VOCABULARY) for _ in range(draw.randint(2, longest))] for _ in range(count)]


def corpus_of(name, dtype=None, end_token=-1, vocab_size=1 << 40, skips_bad=False):
    shards = tuple(open_token_file(file, dtype, end_token, vocab_size) for file in find_files(str(name)))
    return TokenCorpus(str(name), shards, vocab_size, skips_bad)


def pairs_in(rows, indices):
    """Of token and target. No document of a row may go on past its last target."""
    found = []
    for row in map(rows.row, indices):
        assert sum(len(each.tokens) for each in row) <= rows.seq_len
        for tokens, targets, *_ in row:
            assert (tokens[1:] == targets[:-1]).all()
            found += [pair for pair in zip(tokens.tolist(), targets.tolist(), strict=True) if pair[1] != NO_TARGET]
    return found


def pairs_of(documents):
    return sorted(pair for each in documents for pair in itertools.pairwise(each))


def losses(run):
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture
def reads(monkeypatch):
    """The name and size of each read."""
    found, read = [], DataFile.read
    monkeypatch.setattr(DataFile, "read", lambda file, a, b: found.append((file.name, b - a)) or read(file, a, b))
    return found


@pytest.mark.parametrize("seq_len", [2, 7, 64])
@pytest.mark.parametrize("kind", ["uint16", "int64", "sentences", "modes", "<u2", ">i4", "<u8", "raw"])
def test_an_epoch_has_each_target_once_and_none_across_documents(tmp_path, monkeypatch, kind, seq_len):
    draw, is_flat = random.Random(seq_len), kind[0] in "<>r"
    monkeypatch.setattr(
        token_files, "_BLOCK", 128 if is_flat else 40
    )  # room for a header, and a search of several reads
    documents = numbered([draw.choice([0, 1, 2, 7, 8, 14, 15, 30]) for _ in range(150)], [END] * is_flat)
    for name, own in ("a", documents[:20]), ("b", documents[20:]):
        if kind == "raw":
            np.array(joined(own), "uint32").tofile(tmp_path / f"{name}.npy")
        elif is_flat:
            np.save(tmp_path / name, np.array(joined(own), kind))
        else:
            options = {"sentences": {"sentence": 3}, "modes": {"mode": 0}}.get(kind, {"dtype": kind})
            write_megatron(tmp_path / name, own, **options)
    rows = pickle.loads(pickle.dumps(TokenRows.of(corpus_of(tmp_path, "uint32", END), seq_len, True, seed=3)))
    first, second = (pairs_in(rows, range(epoch * len(rows), (epoch + 1) * len(rows))) for epoch in (0, 1))
    assert sorted(first) == sorted(second) == pairs_of(documents) and first != second
    assert len(rows) <= rows.corpus.tokens / seq_len + 2


@pytest.mark.parametrize(("seq_len", "count"), [(4, 20), (8, 10), (9, 10), (20, 5), (30, 4)])
def test_the_rows_of_a_2d_array_are_documents(tmp_path, seq_len, count):
    np.save(tmp_path / "a", documents := numbered([9] * 10))
    rows = TokenRows.of(corpus_of(tmp_path), seq_len, True, None)
    assert len(rows) == count and pairs_in(rows, range(count)) == pairs_of(documents)
    unpacked = TokenRows.of(rows.corpus, seq_len, False, None)
    assert [unpacked.row(at)[0].tokens.tolist() for at in range(10)] == [each[:seq_len] for each in documents]


@pytest.mark.parametrize("is_flat", [False, True])
def test_hold_out_takes_whole_documents_from_each_file(tmp_path, is_flat):
    documents = numbered([11] * 60, [END])
    for name, own in ("a", documents[:20]), ("b", documents[20:]):
        np.save(tmp_path / name, joined(own)) if is_flat else write_megatron(tmp_path / name, own, sentence=5)
    kept, held = (TokenRows.of(corpus_of(tmp_path, None, END), 7, True, None, 0.095, side) for side in (False, True))
    assert sorted(pairs_in(held, range(len(held)))) == pairs_of(documents[18:20] + documents[56:])
    assert sorted(pairs_in(kept, range(len(kept)))) == pairs_of(documents[:18] + documents[20:56])
    assert held.where(0) == [f"{tmp_path}/a.{'npy' if is_flat else 'bin'} from token 216"]


def test_a_huge_corpus_costs_a_few_small_reads(tmp_path, reads):
    lengths = np.random.default_rng(0).lognormal(13.3, 1, 1_000_000).astype(np.int64)
    lengths[::2] //= 1000
    write_index(tmp_path / "huge", lengths * 2, np.arange(len(lengths) + 1))
    with (tmp_path / "huge.bin").open("wb") as file:
        file.truncate(4 * lengths.sum())
    corpus = corpus_of(tmp_path / "huge")
    rows, held = (TokenRows.of(corpus, 2048, True, seed, 0.01, side) for seed, side in ((0, False), (None, True)))
    assert corpus.tokens > 0.9e12 and len(held) == MOST_HELD_ROWS and sum(size for _, size in reads) < 100_000
    reads.clear()
    assert {rows.lengths(index)[0] for index in range(4096)} == {2048} and not reads
    assert all(sum(len(each.tokens) for each in rows.row(index)) == 2048 for index in range(100))
    assert len(reads) <= 400 and max(size for _, size in reads) <= 1 << 15


def test_a_rank_reads_only_its_own_rows(awkward, tmp_path, reads):
    np.save(tmp_path / "a", joined(random_documents(40)))
    job = new_job(*resolve(read_recipe(None, awkward() | {"data.train": str(tmp_path), "mesh.dp_shard": 4})))
    reads.clear()
    assert sum(len(batch.tokens) for batch in job.micro_batches(1, Mesh(dp_shard=4))) == len(reads) == 2


def test_a_url_is_read_by_ranges_through_a_passing_error(tmp_path, monkeypatch, capfd):
    write_megatron(tmp_path / "a", documents := numbered([5] * 9))
    storage, failures = fsspec.filesystem("memory"), [ConnectionResetError("reset")]
    storage.put(f"{tmp_path}/", f"{tmp_path}/", recursive=True)
    rows, cat_file = TokenRows.of(corpus_of(f"memory://{tmp_path}/a"), 8, True, None), type(storage).cat_file

    def flaky(*arguments, **options):
        if failures:
            raise failures.pop()
        return cat_file(*arguments, **options)

    monkeypatch.setattr(type(storage), "cat_file", flaky)
    assert pairs_in(rows, range(len(rows))) == pairs_of(documents) and "Trying again" in capfd.readouterr().err
    assert rows.corpus.fingerprint == corpus_of(tmp_path).fingerprint
    storage.rm(str(tmp_path), recursive=True)
    monkeypatch.setattr(token_files, "_WAITS", (0,))
    with pytest.raises(RunError, match="Cannot read memory://"):
        rows.row(0)


def cut(path, count):
    Path(path).write_bytes(Path(path).read_bytes()[:-count])


LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
BAD_FILES = {
    "a.bin has 28 bytes, and": lambda: cut(write_megatron("a", numbered([5] * 3)) + ".bin", 2),
    "a.idx has 94 bytes, and its header asks for 102": lambda: cut(write_megatron("a", numbered([5] * 3)) + ".idx", 8),
    "does not begin as Megatron's": lambda: cut(write_megatron("a", numbered([5] * 3)) + ".idx", 100),
    "a.idx is multimodal": lambda: write_megatron("a", numbered([5]), mode=1),
    "a.bin holds float32": lambda: write_megatron("a", numbered([5]), "float32"),
    "a.bin is a Git LFS pointer": lambda: Path(write_megatron("a", numbered([5])) + ".bin").write_text(LFS),
    "a.idx is a Git LFS pointer": lambda: Path(write_megatron("a", numbered([5])) + ".idx").write_text(LFS),
    "a.npy is a Git LFS pointer": lambda: Path("a.npy").write_text(LFS),
    "a.npy holds float64": lambda: np.save("a", np.ones(9)),
    "a.npy holds object": lambda: np.save("a", np.array([[1], [2, 3]], object)),
    "has the shape (2, 2, 2)": lambda: np.save("a", np.ones((2, 2, 2), int)),
    "rows in C order": lambda: np.save("a", np.ones((2, 3), int, order="F")),
    "a.npy has 199 bytes": lambda: (np.save("a", np.arange(9)), cut("a.npy", 1)),
    "damaged header": lambda: (np.save("a", np.arange(9)), cut("a.npy", 150)),
    'give its type: { path = "...", dtype = "uint16" }': lambda: np.arange(9).tofile("a.npy"),
    "a.npy, token 2: -4 is outside the vocabulary": lambda: np.save("a", [3, 3, -4]),
    "a.bin has no NumPy header, and no .idx": lambda: np.arange(9).tofile("a.bin"),
    "a.idx has no .bin beside it": lambda: write_index("a", [3], [0, 1]),
    "no file has two tokens": lambda: write_megatron("a", []),
}
BAD_KEYS = {
    "a.npy has no index": {"data.pack": False},
    "data.drop_long would have to read": {"data.drop_long": True},
    "token files have no columns": {"data.train": [{"path": "a.npy", "columns": {"text": "b"}}]},
    'which the task "dpo" cannot use': {"task": "dpo"},
    "leaves no target on one side": {"data.hold_out": 0.5},
}


@pytest.mark.parametrize("cause", [*BAD_FILES, *BAD_KEYS])
def test_bad_input_is_refused_with_its_cause(truemesh, awkward, tmp_path, monkeypatch, cause):
    monkeypatch.chdir(tmp_path)
    BAD_FILES.get(cause, lambda: np.save("a", [3, 4, 5]))()
    keys = awkward() | {"data.train": ["."]} | BAD_KEYS.get(cause, {})
    assert cause in truemesh("data", keys=keys, status=2).err


def test_a_raw_array_is_not_read_in_halves(tmp_path):
    np.arange(0, 100_000, 50, dtype="uint32").tofile(tmp_path / "a.npy")
    with pytest.raises(InputError, match="must be wider than uint16"):
        corpus_of(tmp_path, "uint16")


def test_what_megatron_and_dolma_keep_beside_their_tokens_is_left_out(tmp_path):
    write_megatron(tmp_path / "a", numbered([5]))
    for name in ("b", "a_train_indexmap_8ns_16sl_1s_doc_idx", "9f-GPTDataset-train-shuffle_index"):
        np.save(tmp_path / name, [3, 4])
    (tmp_path / "b.csv.gz").write_bytes(b"")
    assert [Path(name).name for name in corpus_of(tmp_path).files] == ["a.bin", "b.npy"]


@pytest.mark.parametrize("name", ["web", "web.bin", ".", "w*", "*b"])
@pytest.mark.parametrize(
    "cached",
    [
        "web/cache/GPTDataset_indices/9f-GPTDataset-train-description.txt",
        "web/cache/GPTDataset_indices/9f-GPTDataset-train-document_index.npy",
        "index-cache/9f_doc_idx.npy",
    ],
)
def test_a_prefix_that_megatron_has_trained_on_is_still_its_pair(tmp_path, name, cached):
    write_megatron(tmp_path / "web", numbered([5]))
    (tmp_path / cached).parent.mkdir(parents=True)
    (tmp_path / cached).write_text("{}")
    assert [Path(file.name).name for file in find_files(str(tmp_path / name))] == ["web.bin"]


def test_faults_deep_in_a_file_are_found_as_read(tmp_path, capfd):
    tokens = np.full(200_000, 5, np.uint16)
    tokens[9::10], tokens[50_003] = END, 999
    np.save(tmp_path / "a", tokens)
    strict, lenient = (TokenRows.of(corpus_of(tmp_path, None, END, 9, skips), 100, True, None) for skips in (0, 1))
    with pytest.raises(RunError, match=r"a\.npy, token 50,003: 999 is outside the vocabulary of 9\."):
        strict.row(500)
    assert len(lenient.row(500)) == 9 and "token 50,003" in capfd.readouterr().err
    cut(tmp_path / "a.npy", 1000)
    with pytest.raises(RunError, match="It has changed"):
        strict.row(1999)
    write_megatron(tmp_path / "b", numbered([5] * 4))
    write_index(tmp_path / "b", [9, -4, 10, 5], range(5))
    with pytest.raises(RunError, match=r"b\.idx is damaged"):
        TokenRows.of(corpus_of(tmp_path / "b"), 8, True, None).row(0)


def test_data_shows_what_it_does_of_the_same_documents_as_rows(truemesh, awkward, tmp_path):
    documents = random_documents(30)
    as_rows = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": each} for each in documents])
    prefix = write_megatron(tmp_path / "corpus_text_document", documents, sentence=6)
    np.array(joined([*each, END] for each in documents), "uint16").tofile(tmp_path / "train.bin")

    def shown(source, *flags):
        return truemesh("data", *flags, keys=awkward() | {"data.train": [source], "data.pack": False}).out

    expected = json.loads(shown(str(as_rows), "--json")) | {"sources": [], "efficiency": 0}
    for name in (prefix, f"{prefix}.bin", f"{prefix}.idx", f"{tmp_path}/corp*.bin", f"{tmp_path}/corp*.idx"):
        assert json.loads(shown(name, "--json")) | {"sources": [], "efficiency": 0} == expected
    assert shown(prefix, "--dump") == shown(str(as_rows), "--dump")
    assert shown(prefix).split("Document 1")[1] == shown(str(as_rows)).split("Document 1")[1]
    raw = {"data.train": [{"path": str(tmp_path / "train.bin"), "dtype": "uint16", "end_token": END}]}
    assert json.loads(truemesh("data", "--json", keys=awkward() | raw).out)["documents"] == 30


def test_data_counts_empty_and_huge_documents_and_ends_on_a_file_of_end_tokens(truemesh, awkward, tmp_path):
    def shown(source, *flags):
        return truemesh("data", *flags, keys=awkward() | {"data.train": [source]}).out

    assert json.loads(shown(write_megatron(tmp_path / "a", [[], [2], [3, 4, 5], []]), "--json"))["targets"] == 2
    write_index(tmp_path / "b", [10**9] * 5, range(6))
    with (tmp_path / "b.bin").open("wb") as file:
        file.truncate(10**10)
    assert json.loads(shown(str(tmp_path / "b"), "--json"))["cut"] == 5
    (tmp_path / "b.idx").unlink()
    assert "of which 0 are targets" in shown({"path": str(tmp_path / "b.bin"), "dtype": "uint16", "end_token": 0})


def test_images_are_kept_in_a_mixture_that_starts_with_token_files(awkward, tmp_path):
    keys = awkward("qwen3-vl-vision")
    entries = [write_megatron(tmp_path / "a", [[2, 3, 4]]), *keys["data.train"]]
    keys["data.train"] = [{"path": path, "weight": 1} for path in entries]
    assert new_job(*resolve(read_recipe(None, keys))).rows.image_format(range(16))


def test_training_matches_that_on_the_same_documents_as_rows(truemesh, awkward, tmp_path):
    documents = random_documents(20)
    as_rows = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": each} for each in documents])
    keys = awkward() | {"data.pack": False, "data.shuffle": False}
    for name, source in ("rows", str(as_rows)), ("tokens", write_megatron(tmp_path / "a", documents)):
        truemesh("train", "--out", tmp_path / name, keys=keys | {"data.train": [source]})
    assert losses(tmp_path / "tokens") == pytest.approx(losses(tmp_path / "rows"), rel=1e-9)
    documents[7][1] = 0
    write_megatron(tmp_path / "a", documents)
    assert "a.bin has changed" in truemesh("train", tmp_path / "tokens/recipe.toml", status=2).err


def mixture(awkward, folder, root):
    """Of Megatron's files, a flat array and text, which are written to `folder` and named under `root`."""
    (folder / "shards").mkdir()
    for seed in range(3):
        write_megatron(folder / f"shards/{seed}", random_documents(30, seed), sentence=9)
    np.save(folder / "flat", np.array(joined([*each, END] for each in random_documents(9000)), "uint16"))
    entries = [
        {"path": f"{root}/shards", "weight": {"0": 2, "2": 1}},
        {"path": f"{root}/flat.npy", "weight": 1, "end_token": END},
        {"path": awkward()["data.train"][0], "weight": 1},
    ]
    return awkward() | {"data.train": entries, "data.hold_out": 0.001, "optim.schedule": "constant", "optim.warmup": 0}


@pytest.mark.slow
def test_a_mixture_resumes_on_any_mesh_and_is_evaluated_and_distilled(truemesh, awkward, tmp_path):
    keys, run = mixture(awkward, tmp_path, tmp_path), tmp_path / "run"
    time.sleep(2)  # until the files' timestamps count
    whole = json.loads(truemesh("train", "--out", tmp_path / "whole", "--json", keys=keys).out)
    truemesh("train", "--out", run, keys=keys | {"train.steps": 1, "mesh.dp_shard": 2, "mesh.cp": 2})
    (tmp_path / "flat.npy").touch()
    assert "flat.npy may have been written" in truemesh("train", "--out", run, keys=keys | {"mesh.pp": 2}).err
    assert losses(run) == pytest.approx(losses(tmp_path / "whole"), rel=1e-9)
    assert json.loads(truemesh("eval", run, "--json").out)["loss"] == pytest.approx(whole["validation_loss"], rel=1e-9)
    taught = {"task": "distill", "distill.teacher": str(run), "train.steps": 1}
    truemesh("train", "--out", tmp_path / "student", keys=keys | taught)
    assert losses(tmp_path / "student")[0] > 0


@pytest.mark.slow
def test_an_id_that_one_rank_finds_saves_and_ends_the_run(truemesh, awkward, tmp_path):
    tokens = np.full(200_000, 5, np.uint16)
    tokens[4500] = 999
    np.save(tmp_path / "a", tokens)
    own = {"data.train": [str(tmp_path / "a.npy")], "data.shuffle": False, "train.steps": 30, "mesh.dp_shard": 2}
    told = truemesh("train", "--out", tmp_path / "run", keys=awkward() | own, status=1).err
    assert told.count("a.npy, token 4,500: 999") == 1
    assert "Traceback" not in told and "Step 24 is saved" in told
    told = truemesh("train", tmp_path / "run/recipe.toml", "--data.skip-bad").err
    assert "resumed after step 24" in told and told.count("Its document is left out") == 1


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "mesh", ["", *(pytest.param(each, marks=pytest.mark.slow) for each in ("dp_shard=2", "dp_shard=2,pp=2"))]
)
def test_validation_rows_that_cannot_be_read_lose_no_step(awkward, tmp_path, mesh):
    for name in ("a", "held"):
        np.save(tmp_path / name, np.full(200_000 if name == "a" else 2_000, 5, np.uint16))
    files = {"data.train": [str(tmp_path / "a.npy")], "data.validation": [str(tmp_path / "held.npy")]}
    keys = awkward() | files | mesh_keys(mesh) | {"out": str(tmp_path / "run"), "train.validate_every": 2}
    with pytest.raises(RunError, match=r"(?s)held\.npy.*Step 2 is saved"):
        train(on_step=lambda _: cut(tmp_path / "held.npy", 0), **keys | {"train.steps": 4})
    assert list(saved_steps(tmp_path / "run/checkpoints")) == [2]


@pytest.mark.slow
def test_training_from_s3_matches_that_from_a_disk(truemesh, awkward, tmp_path):
    for name in ("here", "there"):
        (tmp_path / name).mkdir()
    truemesh("train", "--out", tmp_path / "local", keys=mixture(awkward, tmp_path / "here", tmp_path / "here"))
    keys = mixture(awkward, tmp_path / "there", "s3://bucket/corpus") | {"mesh.dp_shard": 2}
    with s3_server(tmp_path) as storage:
        storage.put(f"{tmp_path}/there/", "bucket/corpus/", recursive=True)
        truemesh("train", "--out", tmp_path / "remote", keys=keys | {"train.steps": 1})
        truemesh("train", "--out", tmp_path / "remote", keys=keys)
        assert corpus_of("s3://bucket/corpus/shards/1").fingerprint == corpus_of(tmp_path / "here/shards/1").fingerprint
    assert losses(tmp_path / "remote") == pytest.approx(losses(tmp_path / "local"), rel=1e-9)
