"""How other packages reach the inside of tensors, devices and allocators, which is not public."""

import threading
import weakref
from collections.abc import Callable

import numpy as np

from wgpu_runtime.dtypes import Array, DType, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import LOCK, Gpu
from wgpu_runtime.memory.allocation import Allocation, FaultWord, Owner
from wgpu_runtime.memory.allocator import TensorAllocator
from wgpu_runtime.memory.array_data import ArrayTensorData
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.memory.device import Device, device_or_default
from wgpu_runtime.memory.pool import Pool
from wgpu_runtime.memory.tensor import Tensor, note_write

# Devices and allocators.


def gpu_of(device: Device) -> Gpu:
    return device._gpu


def pool_of(owner: Device | TensorAllocator) -> Pool:
    return owner._pool


def open_untuned(adapter: str | None, limits: str | None) -> Device:
    return Device._open(adapter, limits, tuned=False)


def is_baseline_device(device: Device) -> bool:
    return device._baseline


def pending_readbacks(device: Device) -> int:
    return sum(x.range.buffer.mappable for pool in device._pools for x in pool.leases())


def open_allocator(allocator: TensorAllocator, device: Device | None, needed: bool) -> None:
    """Give the allocator this device, or if one is `needed` and it has none, the default one."""
    if device is not None and allocator._given_device not in (None, device_or_default(device)):
        raise InputError(
            "The allocator belongs to another device. Make it with TensorAllocator(device)."
        )
    allocator._given_device = device or allocator._given_device
    if needed:
        allocator._given_device = device_or_default(allocator._given_device)


def run_lock_of(allocator: TensorAllocator) -> threading.RLock:
    return allocator._run_lock


def on_reset(allocator: TensorAllocator, holder: object, release: Callable[..., object]) -> None:
    """While `holder` lives, `release(holder, reason)` must drop its memory when this is reset."""
    allocator._holders[holder] = release


def dispose_allocator(allocator: TensorAllocator, reason: str) -> None:
    allocator._dispose(reason)


# From tensors to their memory.


def allocation_of(tensor: Tensor) -> Allocation | None:
    """Its device memory, with pending writes uploaded. None for a tensor on the host."""
    data = tensor.data
    if data._has_writes:
        data._flush_cache()
    return getattr(data, "_allocation", None)


def host_values(tensor: Tensor) -> Array:
    """Its host cache, filled if need be. For a tensor on the host, that is its own memory."""
    data = tensor.data
    if isinstance(data, ArrayTensorData):
        data._block = None  # The caller may keep a view of it, so no pool may hand it on.
    return data._cached(tensor.size).reshape(tensor.shape)


def check_writable(tensor: Tensor) -> None:
    tensor.data._check_writable()


def shares_memory(a: Tensor, b: Tensor) -> bool:
    """Two parts of a user's own buffer may overlap without being the same data."""
    if not (a.data._is_shared and b.data._is_shared):
        return a.data is b.data
    (buffer, start, size), (other, at, length) = (allocation_of(x).words() for x in (a, b))  # type: ignore[union-attr]
    return a.data is b.data or (buffer is other and start < at + length and at < start + size)


def mark_written(tensor: Tensor, faults: FaultWord | None) -> None:
    """Call it after work on the device that changed the tensor."""
    data = tensor.data
    assert isinstance(data, BufferTensorData)
    data._cache = data._scheduled = None
    data._memory.faults, data._memory.written = faults, True
    note_write(tensor)


def is_valid(tensor: Tensor) -> bool:
    return tensor._is_valid


def title_of_tensor(tensor: Tensor) -> str:
    return tensor._title()


def is_polled(tensor: Tensor) -> bool:
    """Whether user code waits for a readback of it."""
    return tensor._is_valid and getattr(tensor.data, "_scheduled", None) is not None


# From memory to tensors, and their release.


def tensor_over(
    memory: Allocation | Array,
    dtype: DType,
    shape: Shape,
    name: str = "",
    owner: TensorAllocator | None = None,
) -> Tensor:
    """A tensor for user code. All tensors over one allocation share their data."""
    if isinstance(memory, np.ndarray):
        return Tensor._over(ArrayTensorData(memory), shape, name, owner)
    return Tensor._over(memory.shown or BufferTensorData._over(memory, dtype), shape, name, owner)


def adopt(tensor: Tensor, name: str, owner: TensorAllocator, as_alias: bool) -> Tensor:
    """The tensor, or a second one over its data, named and owned as a value of a run."""
    if as_alias:
        return Tensor._over(tensor.data, tensor.shape, name, owner)
    tensor._name, tensor._owner = name, tensor._owner or owner
    return tensor


def is_owned(tensor: Tensor) -> bool:
    """Whether an allocator owns it, and not the user."""
    return tensor._owner is not None


def has_aliases(tensor: Tensor) -> bool:
    """Whether other tensors are over its data, or it cannot be written."""
    return len(tensor.data._tensors()) > 1 or tensor.data._readonly


def release(tensor: Tensor, reason: str, aliases: bool = False) -> None:
    """With `aliases`, also the reshapes that users made of it, if a run made its memory."""
    with LOCK:
        data = tensor._data
        memory = data._allocation if aliases and isinstance(data, BufferTensorData) else None
        if data is not None and memory is not None and memory.owner in (Owner.RUN, Owner.ARENA):
            for alias in data._tensors():
                if alias._owner is not None:
                    alias._release(reason)
        tensor._release(reason)


class Watch:
    """Tells whether a tensor, whose values a compiled function has used, is still as it was.

    Every write on the device drops the host cache, and a write to an element replaces a frozen one.
    """

    def __init__(self, tensor: Tensor) -> None:
        if tensor.data._is_shared:
            raise InputError(
                "A compiled function cannot tell when a wgpu buffer that you share changes. Pass "
                "its tensor as an argument."
            )
        tensor.upload_if_dirty()
        values = tensor.data._cached(tensor.size)
        self.tensor = weakref.ref(tensor)
        self._cache = tensor.data._cache
        self._host_bytes = None if tensor.data.on_gpu else values.tobytes()
        if self._cache is not None and tensor.data.on_gpu:
            self._cache.flags.writeable = False

    def is_current(self) -> bool:
        tensor = self.tensor()  # If it is gone, another has taken its place.
        if tensor is None or not tensor._is_valid or tensor.data._cache is not self._cache:
            return False
        return self._host_bytes is None or self._host_bytes == tensor.numpy().tobytes()
