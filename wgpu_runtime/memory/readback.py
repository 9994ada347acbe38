"""Copies device bytes to the host through pooled staging buffers."""

import functools
import sys
from collections.abc import Callable, Sequence

import numpy as np

from wgpu_runtime.dtypes import Array
from wgpu_runtime.gpu import native
from wgpu_runtime.gpu.launch import Place
from wgpu_runtime.gpu.lock import LOCK
from wgpu_runtime.gpu.observers import notify, observers
from wgpu_runtime.gpu.queue import Copy
from wgpu_runtime.memory.faults import raise_fault
from wgpu_runtime.memory.pool import Lease, Pool
from wgpu_runtime.sizes import round_up


class Readback:
    """The bytes of some places as they are now, whatever is queued later.

    Poll it, wait for it or await it. Dropping it gives the staging buffers back.
    """

    def __init__(
        self,
        pool: Pool,
        sources: Sequence[tuple[Place, int]],
        fault_word: Place | None = None,
        may_wait: bool = True,
    ) -> None:
        """Without `may_wait`, a submit that would have to wait is left to a later poll."""
        #: The copies that are queued, and then those whose staging buffers are being mapped.
        self._queued: list[tuple[Lease, int]] = []
        self._staged: list[tuple[Lease, native.Signal, int]] = []
        self._arrived: list[Array] | None = None
        self._gpu = pool.gpu
        self._has_fault_word = fault_word is not None
        sources = [*sources, (fault_word, 4)] if fault_word else sources
        self._sizes = [nbytes for _, nbytes in sources]
        with LOCK:
            self._gpu.check()
            try:
                for place, nbytes in sources:
                    if observers:
                        notify("read_back", place)
                    if size := round_up(nbytes, 4):
                        lease = pool.lease(size, "staging", "A readback", mappable=True)
                        self._queued.append((lease, size))
                        self._gpu.push([Copy(place.buffer, place.offset, lease.buffer, 0, size)])
                if may_wait or self._gpu.can_submit():
                    self._submit()
            except BaseException:
                self.cancel()
                raise

    def _submit(self) -> None:
        with LOCK:
            self._gpu.flush()
            self._gpu.check_alive()
            while self._queued:
                lease, size = self._queued.pop(0)
                self._staged.append(
                    (lease, native.map_for_reading(lease.buffer.handle, size), size)
                )

    def poll(self) -> bool:
        if self._queued:
            if not self._gpu.can_submit():
                return False
            self._submit()
        return all(self._gpu.poll(mapped) for _, mapped, _ in self._staged)

    def wait(self) -> list[Array]:
        """One array of bytes for each source."""
        if self._queued:
            self._submit()
        for _, mapped, _ in self._staged:
            self._gpu.wait(mapped)
        with LOCK:
            if self._arrived is None:
                self._gpu.check_alive()  # After a loss, asking for the bytes aborts.
                copied = (native.copy_mapped(s.buffer.handle, size) for s, _, size in self._staged)
                self._arrived = [
                    next(copied)[:size] if size else np.empty(0, np.uint8) for size in self._sizes
                ]
                self.cancel()
        if self._has_fault_word:
            raise_fault(self._arrived[-1])
            return self._arrived[:-1]
        return self._arrived

    async def wait_async(self) -> list[Array]:
        try:
            await self._gpu.wait_async(self.poll)
            return self.wait()
        finally:
            self.cancel()

    def cancel(self) -> None:
        queued, staged, self._queued, self._staged = self._queued, self._staged, [], []
        for lease, _ in queued:
            LOCK.defer(lease.give_back)
        for lease, mapped, _ in staged:
            LOCK.defer(functools.partial(lease.pool.abandon, lease, mapped))

    def __del__(self, _finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if (self._queued or self._staged) and not _finalizing():
            self.cancel()
