"""Tensors over a user's own wgpu buffers."""

import functools
import math
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from wgpu_runtime.dtypes import storable
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import (
    ALIGNMENT,
    LOCK,
    RENDER_USAGE,
    VECTOR_BYTES,
    Gpu,
    Range,
    SharedBuffer,
    owner_of_buffer,
)
from wgpu_runtime.memory.allocation import Allocation, Owner
from wgpu_runtime.memory.allocator import check_tensor
from wgpu_runtime.memory.arrays import as_count, as_shape
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.memory.device import Device, device_over
from wgpu_runtime.memory.tensor import Tensor
from wgpu_runtime.sizes import round_up

__all__ = ["from_wgpu", "to_wgpu"]


def from_wgpu(
    buffer: Any,
    shape: int | Iterable[int],
    dtype: npt.DTypeLike = np.float32,
    *,
    offset: int = 0,
    device: Device | None = None,
) -> Tensor:
    """A tensor over the bytes of your `wgpu.GPUBuffer` from `offset`, with no copy.

    Work on it is submitted at once. The buffer stays yours, and its other bytes are not touched.
    """
    device = device_over(owner_of_buffer(buffer), device, "The buffer")
    dims, element, start = as_shape(shape), storable(dtype), as_count(offset, "offset")
    count = math.prod(dims)
    nbytes, alignment = count * element.itemsize, max(element.itemsize, 4)
    title = f"The tensor {element}{list(dims)}"
    if start % alignment:
        raise InputError(f"offset is {start}, but it must be a multiple of {alignment} bytes.")
    if nbytes % 4:
        raise InputError(
            f"{title} takes {nbytes:,} bytes, and a device writes whole words of 4. Use a shape "
            "that fills its last word."
        )
    if max(start + nbytes, 4) > buffer.size:
        raise InputError(
            f"{title} takes {nbytes:,} bytes from offset {start:,}, but the buffer has "
            f"{buffer.size:,}. Use a larger buffer, or a smaller shape or offset."
        )
    return Tensor(BufferTensorData._over(_within(device, buffer, start, nbytes), element), dims)


class _Share:
    """While it lives, the device knows that a tensor is in this buffer of a user's."""

    def __init__(self, gpu: Gpu, handle: Any) -> None:
        with LOCK:
            gpu.check_alive()
            self.buffer = gpu.shared.enter(handle)
            leave = functools.partial(self._leave, gpu, self.buffer)
            weakref.finalize(self, LOCK.defer, leave).atexit = False

    @staticmethod
    def _leave(gpu: Gpu, buffer: SharedBuffer) -> None:
        if gpu.shared.leave(buffer) and not gpu.lifetime.disposed:
            gpu.pipelines.forget(buffer)


def _within(device: Device, handle: Any, start: int, nbytes: int) -> Allocation:
    share, skip = _Share(device._gpu, handle), start % ALIGNMENT
    where = Range(share.buffer, start - skip, skip + nbytes)
    allocation = Allocation(device, share, where, nbytes, Owner.EXTERNAL)
    allocation.skip = skip
    return allocation


def to_wgpu(tensor: Tensor) -> Any:
    """The `wgpu.GPUBuffer` that holds the tensor, for a renderer to bind.

    The first call moves the tensor to the start of a buffer of its own. From then on it is like a
    tensor from `from_wgpu`: writes to it reach the buffer at once, and the buffer is yours.
    """
    with LOCK:
        data = check_tensor(tensor).data
        if not isinstance(data, BufferTensorData):
            raise InputError(f"{tensor!r} is in host memory. Upload it with wgpu_runtime.tensor().")
        memory, gpu = data._memory, data._device._gpu
        if memory.owner is not Owner.EXTERNAL:
            # A pooled buffer would show other tensors' bytes later, and lacks a renderer's usages.
            data._device._share()
            data._drop_cache()
            nbytes = round_up(max(memory.nbytes, 1), VECTOR_BYTES)
            own = _within(data._device, gpu.allocate(nbytes, RENDER_USAGE), 0, nbytes)
            memory.copy_to(own, memory.nbytes)
            memory.move_to(own, Owner.EXTERNAL)
            memory.written = True
        buffer = memory.range.buffer
        assert isinstance(buffer, SharedBuffer)
        gpu.check_alive()
        buffer.check()
        return buffer.handle
