"""Copies device bytes to the host through pooled staging buffers."""

from collections.abc import Sequence

import numpy as np

from wgpu_runtime.dtypes import Array
from wgpu_runtime.gpu import LOCK, Copy, native, notify, observers
from wgpu_runtime.memory.allocation import Allocation, FaultWord
from wgpu_runtime.memory.pool import Lease, Pool


class Readback:
    """The first bytes of some allocations as they are now, whatever is queued later.

    Poll it, wait for it or await it. Dropping it gives the staging buffers back.
    """

    def __init__(
        self,
        pool: Pool,
        sources: Sequence[tuple[Allocation, int]],
        faults: FaultWord | None = None,
        may_wait: bool = True,
    ) -> None:
        """Without `may_wait`, a submit that would have to wait is left to a later poll."""
        sources = [*sources, (faults.allocation, 4)] if faults else sources
        self._gpu, self._faults = pool.gpu, faults
        self._sizes = [nbytes for _, nbytes in sources]
        self._staging: list[tuple[Lease, int]] = []
        #: None until the copies are submitted.
        self._mapped: list[native.Signal] | None = None
        self._arrived: list[Array] | None = None
        with LOCK:
            self._gpu.check()
            for allocation, nbytes in sources:
                if observers:
                    notify("read_back", allocation)
                if (words := allocation.words(nbytes)).nbytes:
                    lease = pool.lease(words.nbytes, "staging", "A readback", mappable=True)
                    self._staging.append((lease, words.nbytes))
                    self._gpu.push([Copy(words, lease.range)])
            if may_wait or self._gpu.can_submit():
                self._submit()

    def _submit(self) -> list[native.Signal]:
        if self._mapped is None:
            with LOCK:
                self._gpu.flush()
                self._gpu.check_alive()
                self._mapped = [lease.pool.map(lease, size, self) for lease, size in self._staging]
        return self._mapped

    def poll(self) -> bool:
        is_submitted = self._mapped is not None or self._gpu.can_submit()
        return is_submitted and all(map(self._gpu.poll, self._submit()))

    def wait(self) -> list[Array]:
        """One array of bytes for each source."""
        for mapped in self._submit():
            self._gpu.wait(mapped)
        with LOCK:
            if self._arrived is None:
                self._gpu.check_alive()  # After a loss, asking for the bytes aborts.
                copied = (native.copy_mapped(x.range.buffer.handle, n) for x, n in self._staging)
                self._arrived = [
                    next(copied)[:size] if size else np.empty(0, np.uint8) for size in self._sizes
                ]
                for lease, _ in self._staging:
                    lease.pool.unmap(lease)
                self._staging = []
        if self._faults is None:
            return self._arrived
        self._faults.check(self._arrived[-1])
        return self._arrived[:-1]

    async def wait_async(self) -> list[Array]:
        await self._gpu.wait_async(self.poll)
        return self.wait()
