"""The most files that any rank opens, bytes that it reads and bytes that it exchanges, to save and to resume.

The ranks are threads of this process, and the model grows with their number. It counts, and times nothing.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.checkpoint.worlds import costs_of

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[16, 256, 4096])
    sizes = parser.parse_args().ranks
    with tempfile.TemporaryDirectory() as folder:
        costs_of(8, Path(folder, "imports"))
        print("| Ranks | Phase | Files opened | Bytes read | Bytes exchanged |\n|---|---|---|---|---|")
        for size in sizes:
            for phase, cost in costs_of(size, Path(folder, str(size))).items():
                print(f"| {size:,} | {phase} | {cost['files']} | {cost['bytes']:,} | {cost['exchanged']:,} |")
