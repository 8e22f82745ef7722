"""Writes into a cast that nothing reads. In float64 a cast is the tensor itself, so only a narrow dtype loses them."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


class LostWrites:
    def __init__(self) -> None:
        # Casts that have not been read. One that has been written has what reports it if it is freed so.
        self.unread = weakref.WeakKeyDictionary[torch.UntypedStorage, Any]()

    def follow(self, cast: Tensor) -> None:
        self.unread[cast.untyped_storage()] = None

    def see(self, op: Any, args: Any, kwargs: Any, reporter: Callable[[], Callable[[], None]]) -> None:
        """`reporter` is called at the first write, and what it returns if that is lost."""
        if not self.unread or op.is_view:
            return
        writes_first = op.overloadpacket.__name__.endswith("_") and isinstance(args[0], Tensor)
        for storage in _storages([*args[writes_first:], *kwargs.values()]):
            if pending := self.unread.pop(storage, None):
                pending.detach()
        for storage in _storages(args[:writes_first]):
            if storage in self.unread and not self.unread[storage]:
                self.unread[storage] = weakref.finalize(storage, reporter())


def _storages(values: Any) -> Iterator[torch.UntypedStorage]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _storages(value)
        elif type(value) is Tensor:
            yield value.untyped_storage()
