"""The buffers that all of a storage's plans share."""

import heapq
import itertools
import sys
import weakref
from collections.abc import Callable, Sequence

from wgpu_runtime.errors import OutOfMemoryError
from wgpu_runtime.gpu import ALIGNMENT, Buffer, Range, notify, observers
from wgpu_runtime.memory import Allocation, Lease, Owner, Pool
from wgpu_runtime.runtime.plan import Slot
from wgpu_runtime.sizes import round_up

#: A buffer that must grow takes this much more, so that a growing sequence seldom rebinds.
_HEADROOM = 1.25


class Arena:
    """Whatever is still held when its planned life is over moves out to the pool.

    So a plan always finds its places free, and nobody's tensor is overwritten.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._leases: list[Lease] = []
        #: A heap, by the last layer of each one's slot.
        self._occupants: list[tuple[int, int, weakref.ref[Allocation]]] = []
        self._order = itertools.count()

    @property
    def sizes(self) -> list[int]:
        return [lease.range.nbytes for lease in self._leases]

    @property
    def nbytes(self) -> int:
        return sum(self.sizes)

    def reserve(self, sizes: Sequence[int], label: Callable[[], str]) -> list[Buffer]:
        """Vacant buffers of at least these sizes."""
        self.evict()
        held = self.sizes
        if len(sizes) > len(held) or any(map(int.__gt__, sizes, held)):
            limit, name = self._pool.gpu.target.max_binding, label()
            try:
                for index, (size, has) in enumerate(
                    zip(sizes, held + [0] * len(sizes), strict=False)
                ):
                    if size > has:
                        roomy = min(round_up(int(has * _HEADROOM), ALIGNMENT), limit)
                        self._replace(
                            index, size if self._pool.is_tight else max(size, roomy), name
                        )
            except BaseException as error:
                self.free()
                if not isinstance(error, OutOfMemoryError) or not held:
                    raise
                return self.reserve(sizes, label)
        return [lease.range.buffer for lease in self._leases[: len(sizes)]]

    def _replace(self, index: int, nbytes: int, label: str) -> None:
        del self._leases[index : index + 1]
        self._leases.insert(index, self._pool.lease(nbytes, "activation", label, exact=True))
        self._pool.adopt(self._leases[index], keep=False)

    def range_of(self, slot: Slot) -> Range:
        assert slot.buffer is not None
        return Range(self._leases[slot.buffer].range.buffer, slot.offset, slot.capacity)

    def occupy(self, slot: Slot, nbytes: int) -> Allocation:
        assert slot.buffer is not None
        lease, device = self._leases[slot.buffer], self._pool.device()
        allocation = Allocation(device, lease, self.range_of(slot), nbytes, Owner.ARENA)
        self.track(allocation, slot)
        if observers:
            notify("allocated", allocation)
        return allocation

    def track(self, allocation: Allocation, slot: Slot) -> None:
        heapq.heappush(self._occupants, (slot.last, next(self._order), weakref.ref(allocation)))

    def evict(self, before: int = sys.maxsize) -> None:
        """Move out what should have died before this layer."""
        while self._occupants and self._occupants[0][0] < before:
            if allocation := self._occupants[0][2]():
                allocation.leave_arena()
            heapq.heappop(self._occupants)

    def free(self) -> None:
        """What is still held keeps its buffer, which no plan uses again."""
        self._leases, self._occupants = [], []
