"""Tensors over a user's own wgpu buffers."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from wgpu_runtime.dtypes import storable
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu.lock import LOCK
from wgpu_runtime.gpu.shared import RENDER_USAGE, SharedRange, owner_of_buffer
from wgpu_runtime.gpu.target import VECTOR_BYTES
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
    with LOCK:
        claim = SharedRange(device._gpu, buffer, start, nbytes)
        return Tensor(BufferTensorData._over(claim, count, element, device, None), dims)


def to_wgpu(tensor: Tensor) -> Any:
    """The `wgpu.GPUBuffer` that holds the tensor, for a renderer to bind.

    The first call moves the tensor to the start of a buffer of its own. From then on it is like a
    tensor from `from_wgpu`: writes to it reach the buffer at once, and the buffer is yours.
    """
    with LOCK:
        data = check_tensor(tensor).data
        if not isinstance(data, BufferTensorData):
            raise InputError(f"{tensor!r} is in host memory. Upload it with wgpu_runtime.tensor().")
        if not data._is_shared:
            _move_out(data)
        place = data._place
        assert isinstance(place, SharedRange)
        data._device._gpu.check_alive()
        place.buffer.check()
        return place.buffer.handle


def _move_out(data: BufferTensorData) -> None:
    """A pooled buffer would show other tensors' bytes later, and lacks a renderer's usages."""
    gpu = data._device._gpu
    data._device._share()
    data._drop_cache()
    data._inherit_faults(data)
    nbytes = round_up(max(data.capacity * data.dtype.itemsize, 1), VECTOR_BYTES)
    claim = SharedRange(gpu, gpu.allocate(nbytes, RENDER_USAGE), 0, nbytes)
    try:
        data._copy_bytes_to(claim, data.capacity)
    except BaseException:
        claim.give_back()
        raise
    data._move_to(claim)
