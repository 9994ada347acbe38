"""Copies device bytes to the host through pooled staging buffers."""

import contextvars
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from wgpu_runtime.dtypes import Array
from wgpu_runtime.gpu import LOCK, VECTOR_BYTES, Copy, Range, native, notify, observers
from wgpu_runtime.memory.allocation import Allocation, FaultWord
from wgpu_runtime.memory.pool import Lease, Pool
from wgpu_runtime.sizes import round_up

#: Sources share a staging buffer up to this size. Mapping one takes as long as copying that much.
_SHARED_BYTES = 1 << 20

_idle_work = contextvars.ContextVar[weakref.WeakMethod[Callable[[], None]] | None](
    "idle_work", default=None
)


def at_next_wait(method: Callable[[], None]) -> None:
    """Call it when this thread next waits for a readback, in place of any earlier one."""
    _idle_work.set(weakref.WeakMethod(method))


def _do_idle_work() -> None:
    if reference := _idle_work.get():
        _idle_work.set(None)
        if work := reference():
            contextvars.Context().run(work)  # The wait may be within a trace of `compile`.


class Staging:
    """Buffers for the first bytes of some allocations, and the copies that fill them.

    It serves one readback at a time. Dropping it gives the buffers back.
    """

    def __init__(
        self, pool: Pool, sources: Sequence[tuple[Allocation, int]], faults: FaultWord | None = None
    ) -> None:
        self.gpu, self.faults = pool.gpu, faults
        sources = [*sources, (faults.allocation, 4)] if faults else sources
        self.sizes = [nbytes for _, nbytes in sources]
        #: Each with the bytes that it is to map.
        self.leases: list[tuple[Lease, int]] = []
        if observers:
            for allocation, _ in sources:
                notify("read_back", allocation)
        words, places = [allocation.words(nbytes) for allocation, nbytes in sources if nbytes], []
        for parts, nbytes in _packed(words, min(_SHARED_BYTES, self.gpu.target.max_buffer)):
            lease = pool.lease(nbytes, "staging", "A readback", mappable=True)
            self.leases.append((lease, nbytes))
            places += [lease.range.part(start, size) for start, size in parts]
        self.copies = list(map(Copy, words, places))

    @property
    def is_mapped(self) -> bool:
        return any(lease.pool.is_mapped(lease) for lease, _ in self.leases)


class Readback:
    """Bytes as they are now, whatever is queued later. Poll it, wait for it or await it."""

    def __init__(self, staging: Staging, may_wait: bool = True, is_queued: bool = False) -> None:
        """Without `may_wait`, a submit that would have to wait is left to a later poll.

        `is_queued` if the caller has seen to the copies.
        """
        self._staging, self._gpu, self._faults = staging, staging.gpu, staging.faults
        #: None until the copies are submitted.
        self._mapped: list[native.Signal] | None = None
        self._arrived: list[Array] | None = None
        with LOCK:
            if not is_queued:
                self._gpu.push(staging.copies)
            if may_wait or self._gpu.can_submit():
                self._submit()

    def _submit(self) -> list[native.Signal]:
        if self._mapped is None:
            if _idle_work.get() and not self._gpu.can_submit():
                _do_idle_work()  # On lavapipe, the wait is in the submit.
            with LOCK:
                self._gpu.flush()
                self._gpu.check_alive()
                self._mapped = [x.pool.map(x, size, self) for x, size in self._staging.leases]
        return self._mapped

    def poll(self) -> bool:
        is_submitted = self._mapped is not None or self._gpu.can_submit()
        return is_submitted and all(map(self._gpu.poll, self._submit()))

    def wait(self) -> list[Array]:
        """One array of bytes for each source."""
        signals = self._submit()
        _do_idle_work()
        for mapped in signals:
            self._gpu.wait(mapped)
        with LOCK:
            self._gpu.readbacks += 1
            if self._arrived is None:
                self._gpu.check_alive()  # After a loss, asking for the bytes aborts.
                staging = self._staging
                copied = (
                    native.copy_mapped(x.handle, n, at) for _, (x, at, n), _ in staging.copies
                )
                self._arrived = [
                    next(copied)[:size] if size else np.empty(0, np.uint8) for size in staging.sizes
                ]
                for lease, _ in staging.leases:
                    lease.pool.unmap(lease)
                del self._staging
        if self._faults is None:
            return self._arrived
        self._faults.check(self._arrived[-1])
        return self._arrived[:-1]

    async def wait_async(self) -> list[Array]:
        await self._gpu.wait_async(self.poll)
        return self.wait()


def _packed(sources: Sequence[Range], most: int) -> Iterator[tuple[list[tuple[int, int]], int]]:
    """For each staging buffer: the start and size of its sources, and the end of the last."""
    parts, end = list[tuple[int, int]](), 0
    for source in sources:
        start = round_up(end, VECTOR_BYTES)
        if parts and start + source.nbytes > most:
            yield parts, end
            parts, start = [], 0
        parts.append((start, source.nbytes))
        end = start + source.nbytes
    if parts:
        yield parts, end
