"""Tensor data in a range of a device buffer."""

import functools
import math
import sys
from collections.abc import Callable, Iterable
from typing import Self

import numpy as np
import numpy.typing as npt

from wgpu_runtime.dtypes import Array, DType, as_bytes, storable
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu.buffer import storage_ids
from wgpu_runtime.gpu.lock import LOCK
from wgpu_runtime.gpu.observers import notify, observers
from wgpu_runtime.gpu.queue import Clear, Copy
from wgpu_runtime.gpu.shared import SharedRange
from wgpu_runtime.memory.arrays import as_shape
from wgpu_runtime.memory.data import TensorData
from wgpu_runtime.memory.device import Device, device_or_default
from wgpu_runtime.memory.pool import Claim, Lease, Pool
from wgpu_runtime.memory.readback import Readback
from wgpu_runtime.sizes import round_up


class BufferTensorData(TensorData):
    """A range of a wgpu storage buffer. New data is zeroed."""

    _claim: Claim | None = None

    def __init__(
        self,
        shape: int | Iterable[int],
        dtype: npt.DTypeLike = np.float32,
        device: Device | None = None,
    ) -> None:
        count, element = math.prod(as_shape(shape)), storable(dtype)
        device = device_or_default(device)
        label = f"Data of {count} {element} elements"
        lease = device._pool.lease(count * element.itemsize, "activation", label)
        self._occupy(lease, count, element, device, device._pool)
        device._gpu.push([Clear(lease.buffer)])

    @classmethod
    def _over(
        cls, claim: Claim, count: int, dtype: DType, device: Device | None, pool: Pool | None
    ) -> Self:
        """Data at `claim`. While a run is only recorded there may be no device."""
        data = cls.__new__(cls)
        data._occupy(claim, count, dtype, device, pool)
        return data

    @classmethod
    def _leased(
        cls,
        device: Device,
        pool: Pool,
        count: int,
        dtype: DType,
        label: object = "A tensor",
        exact: bool = False,
    ) -> Self:
        """Pooled data with undefined values."""
        lease = pool.lease(count * dtype.itemsize, "activation", label, exact=exact)
        return cls._over(lease, count, dtype, device, pool)

    def _occupy(
        self, claim: Claim, count: int, dtype: DType, device: Device | None, pool: Pool | None
    ) -> None:
        unique_id = claim.buffer.id if isinstance(claim, Lease) else next(storage_ids)
        super().__init__(count, dtype, unique_id)
        self._claim = claim
        self._maybe_device = device
        self._home = pool
        self._scheduled: tuple[Readback, int] | None = None
        #: Set by the run that made these values if one of its kernels could report a fault.
        self._fault_word: BufferTensorData | None = None
        if observers:
            notify("allocated", self)

    @property
    def on_gpu(self) -> bool:
        return True

    @property
    def _is_shared(self) -> bool:
        return isinstance(self._claim, SharedRange)

    def _overlaps(self, other: TensorData) -> bool:
        """Two ranges of a user's own buffer may overlap without being the same data."""
        ours, theirs = self._claim, other._claim if isinstance(other, BufferTensorData) else None
        if isinstance(ours, SharedRange) and isinstance(theirs, SharedRange):
            return other is self or ours.overlaps(theirs)
        return other is self

    @property
    def _device(self) -> Device:
        assert self._maybe_device is not None
        return self._maybe_device

    @property
    def _pool(self) -> Pool:
        """Where staging buffers and copies of this data come from. It stays open under the lock."""
        return self._device._pool if self._home is None or self._home.closed else self._home

    @property
    def _place(self) -> Claim:
        self._check()
        assert self._claim is not None
        return self._claim

    def _grow(self, count: int) -> None:
        if self._is_shared:
            raise InputError(f"{self!r} is in a buffer of yours, which cannot grow. Make another.")
        nbytes = count * self._dtype.itemsize
        self._move_to(self._new_lease(nbytes))
        self._scheduled = self._fault_word = None

    def _leave_plan(self) -> None:
        """Move from a planned place, which the next run reuses, to a buffer of its own."""
        with LOCK:
            if not self._device._gpu.lifetime.is_alive():
                return  # A worker's disposal comes here, and must not raise.
        if not isinstance(self._place, Lease | SharedRange):
            nbytes = self._capacity * self._dtype.itemsize
            lease = self._new_lease(nbytes)
            self._copy_bytes_to(lease, self._capacity)
            self._move_to(lease)
        self._inherit_faults(self)

    def _new_lease(self, nbytes: int) -> Lease:
        with LOCK:
            return self._pool.lease(nbytes, "activation", self._place.label)

    def _move_to(self, claim: Claim) -> None:
        old, self._claim = self._place, claim
        if observers:
            notify("moved", self, old)
        old.give_back()

    def _write(self, values: Array) -> None:
        self._scheduled = None
        keep_tail = values.size < self._capacity
        self._fault_word = self._fault_word if keep_tail else None
        self._device._gpu.write(self._place, as_bytes(values), keep_tail)

    def _start_read(self, count: int) -> Readback:
        with LOCK:
            fault_word = self._fault_word._place if self._fault_word else None
            sources = [(self._place, count * self._dtype.itemsize)]
            return Readback(self._pool, sources, fault_word, may_wait=False)

    def _read(self, count: int) -> Array:
        scheduled, self._scheduled = self._scheduled, None
        readback = scheduled[0] if scheduled and scheduled[1] >= count else self._start_read(count)
        return readback.wait()[0].view(self._dtype)[:count]

    def _poll_read(self, count: int) -> bool:
        if self._scheduled is None or self._scheduled[1] < count:
            self._scheduled = self._start_read(count), count
        return self._scheduled[0].poll()

    def _copy(self, count: int, pool: Pool | None = None) -> "BufferTensorData":
        """The first `count` elements in a pooled buffer of their own, copied on the device."""
        self._flush_cache()
        with LOCK:
            copy = BufferTensorData._leased(self._device, pool or self._pool, count, self._dtype)
        self._copy_bytes_to(copy._place, count)
        copy._inherit_faults(self)
        return copy

    def _inherit_faults(self, source: "BufferTensorData") -> None:
        # A worker clears its own word at each run, so the copy takes a snapshot.
        word = source._fault_word
        with LOCK:
            self._fault_word = word and word._copy(1, self._pool)

    def _copy_bytes_to(self, target: Claim, count: int) -> None:
        """`target` is in another buffer, and may be overwritten up to the next word."""
        if nbytes := round_up(count * self._dtype.itemsize, 4):
            place = self._place
            copy = Copy(place.buffer, place.offset, target.buffer, target.offset, nbytes)
            self._device._gpu.push([copy])

    def _free(self, keep: bool) -> None:
        claim, self._claim = self._claim, None
        self._scheduled = self._fault_word = None
        if claim is not None:
            if observers:
                notify("released", claim, self._released_by)
            claim.give_back(keep)

    def __del__(self, _finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # Late in the exit, this module's names are gone.
        if self._claim is not None and not _finalizing():
            if observers:
                reason = "the end of its last reference"
                LOCK.defer(functools.partial(notify, "released", self._claim, reason))
            LOCK.defer(self._claim.give_back)
