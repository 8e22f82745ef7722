"""Real text that every Python installation has, for the demo."""

import json
from pathlib import Path

from filelock import FileLock

from truemesh.errors import InputError
from truemesh.files import write_atomically

PYTHON_DOCS = "builtin:python-docs"


def write_python_docs(cache: Path) -> Path:
    """The language reference behind `help()`, as a JSONL file with a row for each topic."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise InputError("This Python has no pydoc_data, the built-in text. Name files with --data.train.") from None
    content = "".join(json.dumps({"text": text}) + "\n" for text in dict.fromkeys(topics.values()))
    path = cache / f"python-docs-{len(content)}.jsonl"
    with FileLock(cache / "python-docs.lock"):
        if not path.exists() or path.read_bytes() != content.encode():
            write_atomically(path, content)
    return path
