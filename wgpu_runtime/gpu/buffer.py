"""A wgpu buffer, and a range of one."""

import itertools
from typing import Any, NamedTuple

storage_ids = itertools.count(1)


class Buffer:
    """Made and destroyed by `Gpu`. `handle` is None once it is destroyed."""

    __slots__ = ("bind_groups", "handle", "id", "mappable", "nbytes")

    def __init__(self, handle: Any, nbytes: int, mappable: bool) -> None:
        self.id = next(storage_ids)
        self.handle = handle
        self.nbytes = nbytes
        self.mappable = mappable
        #: Keys of the cached bind groups that must go when it does.
        self.bind_groups: set[Any] = set()

    def destroy(self) -> None:
        handle, self.handle = self.handle, None
        handle.destroy()


class Range(NamedTuple):
    """Some bytes of a buffer."""

    buffer: Buffer
    offset: int
    nbytes: int

    def part(self, start: int, nbytes: int) -> "Range":
        return Range(self.buffer, self.offset + start, nbytes)
