"""`TensorAllocator`: who owns which tensor, and the pools that its data comes from."""

import enum
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Self, TypeVar

import numpy.typing as npt

from wgpu_runtime.dtypes import DType, Shape, storable
from wgpu_runtime.errors import InputError, TensorDisposedError
from wgpu_runtime.gpu import LOCK
from wgpu_runtime.memory.allocation import Owner, allocate
from wgpu_runtime.memory.array_data import ArrayTensorData, HostPool
from wgpu_runtime.memory.arrays import as_count, as_shape
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.memory.data import TensorData
from wgpu_runtime.memory.device import Device, device_or_default, live_tensors
from wgpu_runtime.memory.pool import Pool
from wgpu_runtime.memory.stats import MemoryStats
from wgpu_runtime.memory.tensor import Tensor


class DeviceType(enum.StrEnum):
    GPU = "gpu"
    CPU = "cpu"


class AllocScope(enum.StrEnum):
    #: Lives until it is released.
    LAYER_OUTPUT = "layer_output"
    #: Scratch, released by `post_layer_cleanup`.
    INTERNAL_TO_LAYER = "internal_to_layer"


Choice = TypeVar("Choice", DeviceType, AllocScope)


def as_choice(kind: type[Choice], value: str, name: str) -> Choice:
    try:
        return kind(value)
    except ValueError:
        choices = " or ".join(repr(choice.value) for choice in kind)
        raise InputError(f"{name} is {value!r}, but it must be {choices}.") from None


class TensorAllocator:
    """Pools buffers and owns the tensors that it hands out.

    `budget_bytes` bounds its device memory, the weights of its workers included. The device is
    opened when it is first needed.
    """

    def __init__(self, device: Device | None = None, budget_bytes: int | None = None) -> None:
        self._given_device = device and device_or_default(device)
        self._budget = None if budget_bytes is None else as_count(budget_bytes, "budget_bytes")
        self._open_pool: Pool | None = None
        self._host_pool = HostPool()
        #: The storages on it, each with the function that drops its memory at a reset.
        self._holders = weakref.WeakKeyDictionary[object, Callable[..., object]]()
        self._scratch: dict[int, Tensor] = {}
        self._disposed = False
        #: Held for a whole run: workers that share an allocator share its scratch scope.
        self._run_lock = threading.RLock()

    @property
    def _pool(self) -> Pool:
        with LOCK:
            self._check()
            if self._open_pool is None:
                device = self._given_device = device_or_default(self._given_device)
                self._open_pool = device._new_pool(self._budget)
                self._close = functools.partial(self._open_pool.close, device._pool)
                weakref.finalize(self, LOCK.defer, self._close).atexit = False
            return self._open_pool

    def alloc(
        self,
        shape: int | Iterable[int],
        dtype: npt.DTypeLike,
        device_type: DeviceType | str = DeviceType.GPU,
        scope: AllocScope | str = AllocScope.LAYER_OUTPUT,
        *,
        data: TensorData | None = None,
    ) -> Tensor:
        """A tensor with undefined values, from the pool if a buffer fits; or one over `data`."""
        dims, element = as_shape(shape), storable(dtype)
        scope = as_choice(AllocScope, scope, "scope")
        if data is None:
            data = self._new_data(dims, element, as_choice(DeviceType, device_type, "device_type"))
        else:
            _check_data(data, element)
        self._check()
        tensor = Tensor._over(data, dims, owner=self)
        if scope == AllocScope.INTERNAL_TO_LAYER:
            self._scratch[id(tensor)] = tensor
        return tensor

    def release(self, tensor: Tensor) -> None:
        """Invalidate the tensor. Its data goes to the pool with the last reference."""
        check_tensor(tensor)._release("TensorAllocator.release()")

    def post_layer_cleanup(self) -> None:
        """Release every tensor in AllocScope.INTERNAL_TO_LAYER."""
        for tensor in list(self._scratch.values()):
            tensor._release("post_layer_cleanup()")

    def move_to_device(
        self, tensor: Tensor, new_data: TensorData, dispose_detached: bool = False
    ) -> None:
        """Carry the tensor's values over to `new_data`, which grows if it must.

        Unless other tensors are over it, the old data is pooled, or destroyed if asked.
        """
        old = check_tensor(tensor).data
        _check_data(new_data, tensor.dtype)
        if new_data is old:
            return
        new_data.reserve(tensor.size)
        if _can_copy_on_device(old, new_data, tensor.size):
            assert isinstance(old, BufferTensorData) and isinstance(new_data, BufferTensorData)
            old._flush_cache()
            new_data._drop_cache()
            new_data._scheduled = None
            old._memory.copy_to(new_data._memory, tensor.nbytes)
            new_data._memory.written = True
        else:
            new_data.upload(tensor.numpy(), tensor.size)
        with LOCK:
            if not dispose_detached and len(old._tensors()) == 1:
                self._take_in(old)
            tensor._detach("move_to_device()", keep=not dispose_detached)
            tensor._move_to(new_data)

    def waive_ownership(self, tensor: Tensor) -> None:
        """Make the tensor the caller's: it survives `reset` and `dispose`."""
        data = check_tensor(tensor).data
        if tensor._owner not in (self, None):
            raise InputError(f"{tensor!r} belongs to another allocator. Waive it there.")
        if isinstance(data, BufferTensorData) and data._memory.owner is not Owner.EXTERNAL:
            data._memory.leave_arena()
            data._memory.owner = Owner.USER
        self._disown(tensor)

    def reset(self, keep_cached_memory: bool) -> None:
        """Invalidate all tensors that it owns, and keep or free their buffers."""
        self._reset("TensorAllocator.reset()", keep_cached_memory)

    def trim(self) -> None:
        """Free the idle buffers."""
        self._host_pool.trim()
        if self._open_pool is not None:
            self._open_pool.trim()

    def dispose(self) -> None:
        """Invalidate its tensors and free their memory. Safe to repeat."""
        self._dispose("TensorAllocator.dispose()")

    @property
    def stats(self) -> MemoryStats:
        pool = self._open_pool
        if pool is None:
            return MemoryStats(pool_hits=self._host_pool.hits)
        with LOCK:
            pool.reap()
            return MemoryStats(
                weight_bytes=pool.charged_bytes,
                activation_bytes=pool.active["activation"],
                staging_bytes=pool.active["staging"],
                cached_bytes=pool.cached_bytes,
                total_bytes=pool.total_bytes,
                peak_bytes=pool.peak_bytes,
                buffers_created=pool.buffers_created,
                pool_hits=pool.hits + self._host_pool.hits,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.dispose()

    def _check(self) -> None:
        if self._disposed:
            raise TensorDisposedError("The allocator was disposed. Make a new one.")

    def _new_data(self, shape: Shape, dtype: DType, device_type: DeviceType) -> TensorData:
        self._check()
        if device_type == DeviceType.CPU:
            return ArrayTensorData._from_pool(self._host_pool, math.prod(shape), dtype)
        nbytes, label = math.prod(shape) * dtype.itemsize, f"The tensor {dtype}{list(shape)}"
        return BufferTensorData._over(allocate(self._pool, nbytes, label), dtype)

    def _disown(self, tensor: Tensor) -> None:
        with LOCK:
            tensor._owner = None
            self._scratch.pop(id(tensor), None)

    def _take_in(self, data: TensorData) -> None:
        """Make data that is about to be released come to this allocator's pool."""
        if isinstance(data, ArrayTensorData):
            data._pool = self._host_pool
        elif isinstance(data, BufferTensorData) and (memory := data._allocation):
            is_foreign = memory.owner is Owner.USER and memory.pool is not self._open_pool
            if is_foreign and not self._disposed and memory.device is self._pool.device():
                self._pool.adopt(memory.lease)

    def _reset(self, reason: str, keep_cached_memory: bool) -> None:
        with self._run_lock, LOCK:
            for holder, release in list(self._holders.items()):
                release(holder, reason)
            for tensor in live_tensors():
                if tensor._owner is self:
                    tensor._release(reason)
            if not keep_cached_memory:
                self.trim()
            if self._open_pool is not None:
                # What is still out was waived, and from now on counts on the device alone.
                for lease in self._open_pool.leases("activation"):
                    self._open_pool.device()._pool.adopt(lease)

    def _dispose(self, reason: str) -> None:
        self._reset(reason, keep_cached_memory=False)
        self._disposed = True
        if self._open_pool is not None:
            self._close()


def check_tensor(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise InputError(f"A Tensor is needed, not {type(tensor).__name__}.")
    return tensor


def _check_data(data: TensorData, dtype: DType) -> None:
    if not isinstance(data, TensorData):
        raise InputError(
            f"TensorData is needed, not {type(data).__name__}. Wrap an array in ArrayTensorData."
        )
    if data.dtype != dtype:
        raise InputError(f"{data!r} cannot hold a {dtype} tensor. Make data of that type.")


def _can_copy_on_device(source: TensorData, target: TensorData, count: int) -> bool:
    """A device copy moves whole words, between different buffers."""
    return (
        isinstance(source, BufferTensorData)
        and isinstance(target, BufferTensorData)
        and source._device is target._device
        and source._memory.range.buffer is not target._memory.range.buffer
        and (count * source.dtype.itemsize % 4 == 0 or count == target.capacity)
    )
