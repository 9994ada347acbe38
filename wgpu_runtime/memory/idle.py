"""The reuse policy of every pool. It knows sizes and ages, and no device."""

import bisect
import time
from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

#: A block is reused only for a request of at least half its size, or if it is tiny anyway.
_WASTE_FACTOR = 2
_TINY_BYTES = 2048
#: A block goes when it has sat through this many requests, or seconds.
MAX_IDLE_REQUESTS = 1024
MAX_IDLE_SECONDS = 60.0


class Block(Protocol):
    @property
    def id(self) -> int: ...

    @property
    def nbytes(self) -> int: ...


B = TypeVar("B", bound=Block)


def size_class(nbytes: int) -> int:
    """Round up by at most an eighth, so that slowly growing requests share a size."""
    step = max(16, 1 << max(nbytes.bit_length() - 4, 0))
    return max(16, -(-nbytes // step) * step)


class IdleBlocks(Generic[B]):
    def __init__(self) -> None:
        self.nbytes = 0
        self._by_size: list[tuple[int, int]] = []
        self._by_age: dict[int, tuple[B, int, float]] = {}
        self._requests = 0

    def put(self, block: B) -> None:
        bisect.insort(self._by_size, (block.nbytes, block.id))
        self._by_age[block.id] = block, self._requests, time.monotonic()
        self.nbytes += block.nbytes

    def take(self, nbytes: int, at_most: int | None = None) -> B | None:
        """The smallest block that fits without much waste."""
        self._requests += 1
        limit = max(nbytes * _WASTE_FACTOR, _TINY_BYTES) if at_most is None else at_most
        index = bisect.bisect_left(self._by_size, (nbytes, 0))
        if index == len(self._by_size) or self._by_size[index][0] > limit:
            return None
        return self._remove(self._by_size[index][1])

    def take_outgrown(self, nbytes: int) -> B | None:
        """A block a little smaller than `nbytes`, whose requests a new one would serve too."""
        index = bisect.bisect_left(self._by_size, (nbytes, 0)) - 1
        if index < 0 or self._by_size[index][0] * _WASTE_FACTOR <= nbytes:
            return None
        return self._remove(self._by_size[index][1])

    def take_oldest(self) -> B | None:
        return self._remove(next(iter(self._by_age))) if self._by_age else None

    def take_stale(self, keep_bytes: int) -> Iterator[B]:
        """Blocks that are too old, and the oldest of whatever exceeds `keep_bytes`."""
        while self._by_age:
            block, requests, seconds = next(iter(self._by_age.values()))
            if (
                self.nbytes <= keep_bytes
                and self._requests - requests <= MAX_IDLE_REQUESTS
                and time.monotonic() - seconds <= MAX_IDLE_SECONDS
            ):
                return
            yield self._remove(block.id)

    def _remove(self, block_id: int) -> B:
        block = self._by_age.pop(block_id)[0]
        del self._by_size[bisect.bisect_left(self._by_size, (block.nbytes, block_id))]
        self.nbytes -= block.nbytes
        return block
