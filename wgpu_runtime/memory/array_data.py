"""Tensor data in host memory."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import numpy.typing as npt

from wgpu_runtime.dtypes import Array, DType, storable
from wgpu_runtime.errors import InputError, OutOfMemoryError
from wgpu_runtime.gpu import LOCK, storage_ids
from wgpu_runtime.memory.arrays import as_count, as_shape
from wgpu_runtime.memory.data import TensorData
from wgpu_runtime.memory.idle import IdleBlocks, size_class
from wgpu_runtime.sizes import format_bytes

_MAX_IDLE_HOST_BYTES = 256 << 20


class HostBlock(NamedTuple):
    id: int
    nbytes: int
    memory: Array


def _new_block(nbytes: int) -> HostBlock:
    try:
        return HostBlock(next(storage_ids), nbytes, np.zeros(nbytes, np.uint8))
    except (MemoryError, ValueError) as error:
        raise OutOfMemoryError(
            f"The host could not allocate {format_bytes(nbytes)}. Use a smaller shape."
        ) from error


class HostPool:
    def __init__(self) -> None:
        self.hits = 0
        self._idle = IdleBlocks[HostBlock]()

    def take(self, nbytes: int) -> HostBlock:
        with LOCK:
            block = self._idle.take(nbytes)
            self.hits += block is not None
        return block or _new_block(size_class(nbytes))

    def put(self, block: HostBlock) -> None:
        with LOCK:
            self._idle.put(block)
            list(self._idle.take_stale(_MAX_IDLE_HOST_BYTES))

    def trim(self) -> None:
        self._idle = IdleBlocks[HostBlock]()


class ArrayTensorData(TensorData):
    """Host memory: `ArrayTensorData(count or shape, dtype=float32)` is new and zeroed.

    `ArrayTensorData(array or ArrayTensorData, offset=0, count=None, readonly=False)` shares the
    memory of its source, with no copy.
    """

    def __init__(
        self,
        source: "int | Iterable[int] | Array | ArrayTensorData",
        *args: object,
        **options: object,
    ) -> None:
        #: Set while the memory is this object's alone, so that a pool may reuse it.
        self._block: HostBlock | None = None
        self._pool: HostPool | None = None
        if isinstance(source, np.ndarray | ArrayTensorData):
            self._share(source, *args, **options)  # type: ignore[arg-type]
        else:
            self._allocate(source, *args, **options)  # type: ignore[arg-type]

    def _allocate(self, shape: int | Iterable[int], dtype: npt.DTypeLike = np.float32) -> None:
        count, element = math.prod(as_shape(shape)), storable(dtype)
        self._occupy(_new_block(count * element.itemsize), count, element)

    @classmethod
    def _from_pool(cls, pool: HostPool, count: int, dtype: DType) -> Self:
        data = cls.__new__(cls)
        data._pool = pool
        data._occupy(pool.take(count * dtype.itemsize), count, dtype)
        return data

    def _occupy(self, block: HostBlock, count: int, dtype: DType) -> None:
        super().__init__(count, dtype, block.id)
        self._block = block
        self._array = block.memory[: count * dtype.itemsize].view(dtype)

    def _share(
        self,
        source: "Array | ArrayTensorData",
        offset: int = 0,
        count: int | None = None,
        readonly: bool = False,
    ) -> None:
        if isinstance(source, ArrayTensorData):
            source._check()
            source._drop_cache()
            source._block = None
            source = source._array
        if not source.flags.c_contiguous or source.dtype != storable(source.dtype):
            raise InputError(
                "Only a C-contiguous array in native byte order can be shared. Pass "
                "np.ascontiguousarray(array, array.dtype.newbyteorder('='))."
            )
        offset = as_count(offset, "offset")
        count = max(source.size - offset, 0) if count is None else as_count(count, "count")
        if offset + count > source.size:
            raise InputError(
                f"{count} elements from offset {offset} reach past the source's {source.size}. "
                "Use a smaller offset or count."
            )
        self._array = np.asarray(source).reshape(-1)[offset : offset + count]
        readonly = readonly or not source.flags.writeable
        self._array.flags.writeable = not readonly
        super().__init__(count, source.dtype, next(storage_ids), readonly)

    @property
    def on_gpu(self) -> bool:
        return False

    def _cached(self, count: int) -> Array:
        # The memory is its own cache, so that writes through a shared array are always seen.
        self._cache = self._array
        return self._array[:count]

    def _grow(self, count: int) -> None:
        self._block = _new_block(count * self._dtype.itemsize)
        self._array = self._block.memory.view(self._dtype)

    def _write(self, values: Array) -> None:
        if values is not self._array:
            self._array[: values.size] = values

    def _read(self, count: int) -> Array:
        return self._array[:count].copy()

    def _poll_read(self, count: int) -> bool:
        return True

    def _free(self, keep: bool) -> None:
        if keep and self._pool is not None and self._block is not None:
            self._pool.put(self._block)
        self._block, self._array = None, np.empty(0, self._dtype)
