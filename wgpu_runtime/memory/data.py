"""`TensorData`: the bytes behind tensors, on the host or on the device."""

import abc
import math
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from wgpu_runtime.dtypes import Array, DType
from wgpu_runtime.errors import InputError, TensorDisposedError
from wgpu_runtime.gpu import LOCK
from wgpu_runtime.memory.arrays import as_count, as_shape, flat_range

if TYPE_CHECKING:
    from wgpu_runtime.memory.tensor import Tensor


class TensorData(abc.ABC):
    """Flat storage for elements of one type. Data that nobody refers to frees itself."""

    #: Once released: by what.
    _released_by: str | None = None
    #: The host cache of the first elements, shared by all tensors over this data.
    _cache: Array | None = None
    _has_writes = False

    def __init__(self, capacity: int, dtype: DType, unique_id: int, readonly: bool = False) -> None:
        self._capacity = capacity
        self._dtype = dtype
        self._unique_id = unique_id
        self._readonly = readonly
        self._references: list[weakref.ref[Tensor]] = []

    def _tensors(self) -> "list[Tensor]":
        """Those that are over it now."""
        found = (reference() for reference in self._references)
        return [tensor for tensor in found if tensor is not None and tensor._data is self]

    def _note(self, tensor: "Tensor") -> None:
        # Forgetting the dead ones at each power of two keeps this linear.
        if (count := len(self._references)) > 4 and count.bit_count() == 1:
            self._references = [other._reference for other in self._tensors()]
        self._references.append(tensor._reference)

    @property
    def _is_shared(self) -> bool:
        """Others read and write the bytes behind our back, so no cache may outlast one call."""
        return False

    def _cache_was_written(self) -> None:
        assert self._cache is not None
        if self._is_shared:
            self._write(self._cache)
        else:
            self._has_writes = True

    @property
    def unique_id(self) -> int:
        """Names the storage. A pool's reuse of a buffer shows as the same id."""
        return self._unique_id

    @property
    def capacity(self) -> int:
        """How many elements it holds."""
        return self._capacity

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def in_use(self) -> bool:
        """False once it is disposed or back in a pool."""
        return self._released_by is None

    @property
    @abc.abstractmethod
    def on_gpu(self) -> bool: ...

    def reserve(self, count: int) -> None:
        """Grow to hold `count` elements, whose values are then undefined. Never shrinks."""
        self._check_writable()
        if as_count(count, "count") > self._capacity:
            self._grow(count)
            self._capacity = count
            self._cache, self._has_writes = None, False

    def upload(self, data: Any, shape: int | Iterable[int], start: int = 0) -> None:
        """Copy `prod(shape)` elements in, from index `start` of `data`. The rest stay."""
        self._check_writable()
        values = flat_range(data, start, self._count_of(shape), self._dtype)
        self._drop_cache()
        self._write(values)

    def download(self, shape: int | Iterable[int]) -> Array:
        """A copy of the first elements. Blocks, unless a scheduled download has arrived."""
        dims = as_shape(shape)
        count = self._count_of(dims)
        self._flush_cache()
        return self._read(count).reshape(dims)

    def schedule_async_download(self, count: int) -> bool:
        """Start or poll a readback of `count` elements: true once it is there. Never blocks."""
        count = self._count_of(as_count(count, "count"))
        self._flush_cache()
        return self._poll_read(count)

    def dispose(self) -> None:
        """Free the storage. Tensors over it become invalid. Safe to repeat."""
        self._release("TensorData.dispose()", keep=False)

    def __repr__(self) -> str:
        state = "" if self.in_use else ", disposed"
        state += ", read-only" if self._readonly else ""
        name = type(self).__name__
        return f"{name}(id={self._unique_id}, capacity={self._capacity}, {self._dtype}{state})"

    def _check(self) -> None:
        if self._released_by is not None:
            raise TensorDisposedError(
                f"{self!r} was released by {self._released_by}. Make new data instead."
            )

    def _check_writable(self) -> None:
        self._check()
        if self._readonly:
            raise InputError(f"{self!r} is read-only. Make a copy to change its values.")

    def _count_of(self, shape: int | Iterable[int]) -> int:
        self._check()
        count = math.prod(as_shape(shape))
        if count > self._capacity:
            raise InputError(
                f"{count} elements were asked of {self!r}. Use a smaller shape, or call "
                f"reserve({count}) first."
            )
        return count

    def _release(self, reason: str, keep: bool = True) -> None:
        with LOCK:
            if self._released_by is None:
                self._released_by = reason
                self._cache, self._has_writes = None, False
                self._free(keep)

    def _cached(self, count: int) -> Array:
        if not self._has_cached(count):
            self._cache = self.download(count)
        assert self._cache is not None
        return self._cache[:count]

    def _has_cached(self, count: int) -> bool:
        return self._cache is not None and self._cache.size >= count and not self._is_shared

    def _flush_cache(self) -> None:
        if self._has_writes:
            assert self._cache is not None
            self._write(self._cache)
            self._has_writes = False

    def _drop_cache(self) -> None:
        self._flush_cache()
        self._cache = None

    @abc.abstractmethod
    def _grow(self, count: int) -> None: ...

    @abc.abstractmethod
    def _write(self, values: Array) -> None: ...

    @abc.abstractmethod
    def _read(self, count: int) -> Array: ...

    @abc.abstractmethod
    def _poll_read(self, count: int) -> bool: ...

    @abc.abstractmethod
    def _free(self, keep: bool) -> None:
        """Give the storage up: to its pool if `keep`, else for good."""
