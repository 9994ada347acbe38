"""Tensor data in a range of a device buffer."""

import math
import weakref
from collections.abc import Iterable
from typing import Self

import numpy as np
import numpy.typing as npt

from wgpu_runtime.dtypes import Array, DType, as_bytes, storable
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import LOCK, Clear, notify, observers, storage_ids
from wgpu_runtime.memory.allocation import Allocation, Owner, allocate
from wgpu_runtime.memory.arrays import as_shape
from wgpu_runtime.memory.data import TensorData
from wgpu_runtime.memory.device import Device, device_or_default
from wgpu_runtime.memory.readback import Readback, Staging


class BufferTensorData(TensorData):
    """A range of a wgpu storage buffer. New data is zeroed."""

    #: None once the data is released.
    _allocation: Allocation | None = None
    #: A readback that user code polls for, and how many elements it brings.
    _scheduled: tuple[Readback, int] | None = None

    def __init__(
        self,
        shape: int | Iterable[int],
        dtype: npt.DTypeLike = np.float32,
        device: Device | None = None,
    ) -> None:
        count, element = math.prod(as_shape(shape)), storable(dtype)
        pool = (device := device_or_default(device))._pool
        allocation = allocate(pool, count * element.itemsize, f"Data of {count} {element} elements")
        self._occupy(allocation, element)
        pool.gpu.push([Clear(allocation.range)])

    @classmethod
    def _over(cls, allocation: Allocation, dtype: DType) -> Self:
        data = cls.__new__(cls)
        data._occupy(allocation, dtype)
        return data

    def _occupy(self, allocation: Allocation, dtype: DType) -> None:
        is_whole_buffer = allocation.owner in (Owner.USER, Owner.RUN)
        unique_id = allocation.range.buffer.id if is_whole_buffer else next(storage_ids)
        super().__init__(allocation.nbytes // dtype.itemsize, dtype, unique_id)
        self._allocation, self._device = allocation, allocation.device
        allocation.data = weakref.ref(self)

    @property
    def on_gpu(self) -> bool:
        return True

    @property
    def _memory(self) -> Allocation:
        self._check()
        assert self._allocation is not None
        return self._allocation

    @property
    def _is_shared(self) -> bool:
        return self._allocation is not None and self._allocation.owner is Owner.EXTERNAL

    def _grow(self, count: int) -> None:
        if self._is_shared:
            raise InputError(f"{self!r} is in a buffer of yours, which cannot grow. Make another.")
        with LOCK:
            pool, nbytes = self._memory.pool, count * self._dtype.itemsize
            self._allocation = allocate(pool, nbytes, self._memory.lease.label)
        self._allocation.data, self._scheduled = weakref.ref(self), None

    def _write(self, values: Array) -> None:
        memory, keep_tail = self._memory, values.size < self._capacity
        self._scheduled, memory.written = None, True
        memory.faults = memory.faults if keep_tail else None
        memory.write(as_bytes(values), keep_tail)

    def _start_read(self, count: int) -> Readback:
        with LOCK:
            memory, nbytes = self._memory, count * self._dtype.itemsize
            return Readback(Staging(memory.pool, [(memory, nbytes)], memory.faults), may_wait=False)

    def _read(self, count: int) -> Array:
        scheduled, self._scheduled = self._scheduled, None
        readback = scheduled[0] if scheduled and scheduled[1] >= count else self._start_read(count)
        return readback.wait()[0].view(self._dtype)[:count]

    def _poll_read(self, count: int) -> bool:
        if self._scheduled is None or self._scheduled[1] < count:
            self._scheduled = self._start_read(count), count
        return self._scheduled[0].poll()

    def _free(self, keep: bool) -> None:
        allocation, self._allocation, self._scheduled = self._allocation, None, None
        assert allocation is not None
        if observers:
            notify("releasing", allocation, self._released_by)
        if not keep and allocation.owner in (Owner.USER, Owner.RUN):
            allocation.pool.adopt(allocation.lease, keep=False)
