"""Seconds to tokenise one long conversation, at two lengths, under templates that TRL ships."""

import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.data.chatting import TOOLS, answer, calling, result, tokenizer_for, user
from truemesh.data.shapes import parse_row


def turns(count):
    return {"messages": [each for n in range(count // 2) for each in (user(f"Question {n}?"), answer(f"Answer {n}."))]}


def calls(count):
    steps = [each for n in range(count) for each in (calling(f"Port{n}"), result(f"Port{n}", "At nine."))]
    return {"messages": [user("Tides?"), *steps, answer("At nine.")], "tools": TOOLS}


CASES = [
    ("qwen2_5", False, turns, 2000),
    ("qwen3", True, turns, 2000),
    ("qwen3", False, turns, 500),
    ("qwen2_5", False, calls, 100),
    ("gptoss", False, calls, 100),
    ("qwen3", False, calls, 100),
]


def main():
    print(f"{'template':10}{'single_pass':13}{'length':>12}{'tokens':>12}{'seconds':>9}{'µs a token':>12}")
    for template, single_pass, make, count in CASES:
        tokenizer = tokenizer_for(template, single_pass)
        for number, size in enumerate((4, count // 4, count)):
            row, started = parse_row(make(size), "row", Path(), Path(), {}), time.process_time()
            tokens = sum(len(part.ids) for part in tokenizer.encode_chat(row, None))
            seconds, length = time.process_time() - started, f"{size:,} {make.__name__}"
            if number:  # the first opens the tokenizer
                figures = f"{tokens:12,}{seconds:9.2f}{seconds / tokens * 1e6:12.1f}"
                print(f"{template:10}{single_pass!s:13}{length:>12}{figures}")


if __name__ == "__main__":
    main()
