"""A shuffled order of any number of things, without a table. Runs resume by it, so it must never change."""

import functools
import hashlib
import math

_MASK = (1 << 64) - 1
_ROUNDS = 8
# A Feistel network reaches few of the orders of fewer things than this.
_FEW = 256


def permuted(index: int, count: int, *key: int) -> int:
    """What comes at `index` in the order of range(count) that `key` stands for, such as a seed and an epoch."""
    if not 0 <= index < count:
        raise IndexError(f"{index} is not in range({count})")
    if count <= _FEW:
        return _order_of_few(count, key)[index]
    side, keys = math.isqrt(count - 1) + 1, _round_keys(count, key)
    while True:  # the network permutes a square, so go on along the cycle until it is back in the range
        left, right = divmod(index, side)
        for round_key in keys:
            left, right = right, (left + _mixed(right ^ round_key)) % side
        if (index := left * side + right) < count:
            return index


@functools.lru_cache(maxsize=1024)
def _order_of_few(count: int, key: tuple[int, ...]) -> list[int]:
    return sorted(range(count), key=lambda index: _mixed(index ^ _round_keys(count, key)[0]))


@functools.lru_cache(maxsize=1024)
def _round_keys(count: int, key: tuple[int, ...]) -> list[int]:
    digest = hashlib.sha512(" ".join(map(str, (count, *key))).encode()).digest()
    return [int.from_bytes(digest[8 * at :][:8], "little") for at in range(_ROUNDS)]


def _mixed(value: int) -> int:
    """SplitMix64's finaliser."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31
