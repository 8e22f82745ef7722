from truemesh.data.collate import collate
from truemesh.data.corpus import open_corpus
from truemesh.data.sources import DataSource
from truemesh.data.tokenizer import Tokenizer
from truemesh.data.tokenizer_files import byte_tokenizer_files
from truemesh.spmd import Mesh

BYTES = Tokenizer(byte_tokenizer_files())


def corpus_of(folder, content, name="data.jsonl", tokenizer=BYTES, **columns):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return open_corpus([DataSource(str(folder / name), columns)], tokenizer, 257, folder / "cache")


def batch_of(rows, indices, tp=1, with_images=False):
    """None stands for a row of padding."""
    form = rows.parts[0].corpus.image_format if with_images else None
    return collate([[] if index is None else rows[index] for index in indices], rows.seq_len, Mesh(tp=tp), form)
