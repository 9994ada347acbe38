"""`Tensor`: a shape and a type over `TensorData`."""

import math
import weakref
from collections.abc import Coroutine, Iterable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from wgpu_runtime.callers import user_line
from wgpu_runtime.dtypes import Array, DType, Shape, storable
from wgpu_runtime.errors import BadIndexError, InputError, NotPicklableError, TensorDisposedError
from wgpu_runtime.gpu import LOCK, notify, observers
from wgpu_runtime.memory.allocation import Owner, allocate
from wgpu_runtime.memory.array_data import ArrayTensorData
from wgpu_runtime.memory.arrays import as_array, as_shape, convert
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.memory.data import TensorData
from wgpu_runtime.memory.device import Device, all_tensors, device_or_default
from wgpu_runtime.memory.lost_writes import UnreadWrite
from wgpu_runtime.memory.operators import ArrayOperators
from wgpu_runtime.seam import above

if TYPE_CHECKING:
    from wgpu_runtime.memory.allocator import TensorAllocator

#: The graph that array functions add to while `compile` traces a function. See arrays/traced.py.
active_trace: ContextVar[Any] = ContextVar("active_trace", default=None)


class Tensor(ArrayOperators):
    """A row-major array over the first elements of `data`.

    Most come from `tensor`, a worker or an allocator. After its release, any use but `shape`,
    `size`, `dtype` and `repr` raises TensorDisposedError.
    """

    _name = ""
    _released_by = ""
    #: The allocator whose `reset` releases it. None if it is the user's.
    _owner: "TensorAllocator | None" = None
    #: Indexing made it, and no other tensor shares its data.
    _is_part = False
    _unread_write: UnreadWrite | None = None

    def __init__(self, data: TensorData, shape: int | Iterable[int]) -> None:
        if not isinstance(data, TensorData):
            raise InputError(
                f"Tensor() wraps TensorData, not {type(data).__name__}. To upload values, call "
                "wgpu_runtime.tensor(array)."
            )
        self._attach(data, as_shape(shape))

    @classmethod
    def _over(
        cls, data: TensorData, shape: Shape, name: str = "", owner: "TensorAllocator | None" = None
    ) -> Self:
        made = cls.__new__(cls)
        made._name, made._owner = name, owner
        made._attach(data, shape)
        return made

    def _attach(self, data: TensorData, shape: Shape) -> None:
        self._shape, self._size, self._dtype = shape, math.prod(shape), data._dtype
        if self._size > data._capacity or data._released_by is not None:
            data._count_of(shape)
        self._made_at = user_line()
        self._reference = weakref.ref(self, all_tensors.discard)
        all_tensors.add(self._reference)
        self._move_to(data)

    def _move_to(self, data: TensorData) -> None:
        self._data: TensorData | None = data
        data._note(self)
        if isinstance(data, BufferTensorData):
            memory = data._memory
            if memory.owner in (Owner.USER, Owner.RUN):
                memory.lease.holder = self._reference
            if observers:
                notify("wrapped", memory, self._dtype, self._shape, self._name)

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def size(self) -> int:
        return self._size

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def nbytes(self) -> int:
        return self._size * self._dtype.itemsize

    @property
    def device(self) -> Device | None:
        """None for a tensor in host memory."""
        return data._device if isinstance(data := self.data, BufferTensorData) else None

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def data(self) -> TensorData:
        if self._unread_write is not None:
            note_use(self)
        data = self._data
        if data is None or data._released_by is not None:
            cause = self._released_by if data is None else data._released_by
            raise TensorDisposedError(
                f"The tensor {self._title()} was released by {cause}. To keep values beyond "
                "that, take ownership of the tensor or deep_copy() it first."
            )
        return data

    @property
    def has_cache(self) -> bool:
        return self.data._has_cached(self._size)

    @property
    def flat(self) -> "_FlatIndexer":
        """Reads and writes single elements by their row-major offset."""
        return _FlatIndexer(self)

    def numpy(self) -> Array:
        """A new array with the values. Blocks until they arrive."""
        if active_trace.get() or self.has_cache:
            return self._values().reshape(self._shape).copy()
        return self.data.download(self._shape)

    def numpy_async(self) -> Coroutine[Any, Any, Array]:
        """Await this for the values as they are at the call, while the event loop goes on."""
        data, shape, dtype = self.data, self._shape, self._dtype
        if self.has_cache or not isinstance(data, BufferTensorData):
            return _ready(self.numpy())
        data._flush_cache()
        readback = data._start_read(self._size)

        async def arrival() -> Array:
            return (await readback.wait_async())[0].view(dtype).reshape(shape)

        return arrival()

    def item(self) -> Any:
        """Its only element, as a Python number. Blocks."""
        if self._size != 1:
            raise InputError(
                f"A tensor with {self._size} elements is no single number or truth. Pick one "
                "element, or reduce them, as with t.any()."
            )
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def to_device(self, device: Device, /, *, stream: None = None) -> "Tensor":
        """Itself if it is there already, else a copy made through the host."""
        if stream is not None:
            raise InputError("A device has one queue, and no streams. Drop stream=.")
        is_there = active_trace.get() or self.device is device_or_default(device)
        return self if is_there else Tensor(uploaded(self.numpy(), device), self._shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InputError("A tensor's values reach NumPy only as a copy. Drop copy=False.")
        return self.numpy().astype(dtype or self._dtype, copy=False)

    def prepare_cache_for_access(self, blocking: bool = True) -> bool:
        """Fill the host cache. With `blocking=False`, start or poll the readback instead."""
        data = self.data
        if not (self.has_cache or blocking or data.schedule_async_download(self._size)):
            return False
        data._cached(self._size)
        return True

    def to_readonly_array(self) -> Array:
        """The host cache, as a flat array that refuses writes."""
        data = self.data
        if isinstance(data, ArrayTensorData):
            data._block = None  # The caller keeps this memory, so no pool may hand it on.
        view = self._values().view()
        view.flags.writeable = False
        return view

    def upload_if_dirty(self) -> None:
        """Send pending writes to the data. Any use on the device does so too."""
        self.data._flush_cache()

    def clear_cache(self) -> None:
        """Drop the host cache, after uploading its pending writes."""
        self.data._drop_cache()

    def shallow_reshape(self, shape: int | Iterable[int]) -> Self:
        """The same data and cache in another shape. Either tensor may be disposed first."""
        if builder := active_trace.get():
            return builder.traced(self).shallow_reshape(shape)
        dims = reshaped(self, shape)
        with LOCK:
            return self._over(self.data, dims, self._name, self._owner)

    def deep_copy(self) -> Self:
        """An independent tensor that is the caller's, copied where the data is."""
        if builder := active_trace.get():
            return builder.traced(self).deep_copy()
        data = self.data
        if not isinstance(data, BufferTensorData):
            return self._over(ArrayTensorData(self.numpy()), self._shape, self._name)
        data._flush_cache()
        copy = BufferTensorData._over(data._memory.copy(self.nbytes), self._dtype)
        return self._over(copy, self._shape, self._name)

    def dispose(self) -> None:
        """Release the tensor. Its data goes to the pool with the last one. Safe to repeat."""
        self._release("Tensor.dispose()")

    def __copy__(self) -> Self:
        return self.deep_copy()

    def __deepcopy__(self, memo: object) -> Self:
        return self.deep_copy()

    def __reduce__(self) -> NoReturn:
        raise NotPicklableError(
            "A Tensor's memory belongs to one process, so it cannot be pickled. Pickle "
            "tensor.numpy()."
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.dispose()

    def __getitem__(self, index: Any) -> Any:
        if self._needs_operators(index):
            part = self._through_operators("getitem", index)
        elif (offset := self._offset_of(index)) is None:
            part = above("arrays", "read_part")(self, index)
        else:
            return self.data._cached(self._size)[offset]
        part._is_part = True
        return part

    def __setitem__(self, index: Any, value: Any) -> None:
        is_on_device = isinstance(value, Tensor) and value.device and self.device
        if self._needs_operators(index):
            self._through_operators("setitem", index, value)
        elif is_on_device:
            above("arrays", "write_part")(self, index, value.astype(self._dtype, copy=False))
        elif (offset := self._offset_of(index)) is None:
            above("arrays", "write_part")(self, index, value)
        else:
            self._write_element(offset, value)
        note_write(self)

    def _through_operators(self, function: str, *arguments: Any) -> Any:
        is_part = self._is_part  # The function's own reshapes do not outlast it.
        result = above("arrays", function)(self, *arguments)
        self._is_part = is_part
        return result

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("A tensor of rank 0 has no length. Read its value with t[()].")
        return self._shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self._shape or self._dtype.kind not in "iu":
            raise TypeError(f"Only an integer tensor of rank 0 is an index, not {self._title()}.")
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __str__(self) -> str:
        """The values, as NumPy prints them. Blocks, which `repr` never does."""
        return str(self.numpy()) if self._is_valid else repr(self)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A copy in host memory, since wgpu shares no buffer with another library."""
        if copy is False:
            raise BufferError("A tensor's values reach another library only as a copy.")
        return self.numpy().__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __repr__(self) -> str:
        data = self._data
        state = "disposed" if not self._is_valid else "gpu" if data and data.on_gpu else "cpu"
        return f"{type(self).__name__}({self._title()}, {state})"

    def _repr_html_(self) -> str:
        return above("widgets.reprs", "tensor_html")(self)

    @property
    def _is_valid(self) -> bool:
        return self._data is not None and self._data.in_use

    def _title(self) -> str:
        return (f"{str(self._name)!r} " if self._name else "") + f"{self._dtype}{list(self._shape)}"

    def _lives_on(self, device: Device) -> bool:
        data = self._data
        return isinstance(data, BufferTensorData) and data.in_use and data._device is device

    def _release(self, reason: str) -> None:
        with LOCK:
            if self._data is not None:
                self._released_by = self._data._released_by or reason
                self._detach(reason)
                if self._owner is not None:
                    self._owner._disown(self)

    def _detach(self, reason: str, keep: bool = True) -> None:
        """Let go of the data, which is released if no other tensor is over it."""
        data, self._data = self._data, None
        assert data is not None
        if not data._tensors():
            if self._owner is not None and keep:
                self._owner._take_in(data)
            data._release(reason, keep)

    def _values(self) -> Array:
        """The host cache, for reading."""
        data = self.data
        if builder := active_trace.get():
            builder.watch(self)
        return data._cached(self._size)

    def _needs_operators(self, index: Any) -> bool:
        """Whether this is part of a trace, or picks elements of the device by arrays."""
        if active_trace.get():
            return True
        items = index if isinstance(index, tuple) else (index,)
        return self.data.on_gpu and not all(
            item is None or item is ... or isinstance(item, slice) or _is_integer(item)
            for item in items
        )

    def _offset_of(self, index: Any) -> int | None:
        """The offset of one element, if `index` is an integer for every axis."""
        items = index if isinstance(index, tuple) else (index,)
        if len(items) != len(self._shape) or not all(map(_is_integer, items)):
            return None
        offset = 0
        for axis, (item, dim) in enumerate(zip(items, self._shape, strict=True)):
            offset = offset * dim + _position(item, dim, f"axis {axis} of {self._title()}")
        return offset

    def _write_element(self, offset: int, value: Any) -> None:
        data = self.data
        data._check_writable()
        element = convert(as_array(value, "The value"), self._dtype, "The value")
        if element.size != 1:
            raise InputError(f"One element cannot take {element.size} values. Assign a scalar.")
        if active_trace.get():
            self.shallow_reshape(self._size)[offset] = element
            return
        if not data._cached(self._size).flags.writeable:
            data._cache = np.array(data._cache)  # A compiled function watches the old one.
        data._cached(self._size)[offset] = element.reshape(())
        data._cache_was_written()


async def _ready(array: Array) -> Array:
    return array


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _position(index: Any, length: int, where: str) -> int:
    if not _is_integer(index) or not -length <= index < length:
        raise BadIndexError(
            f"The index {index!r} is out of range for {where}. Use an integer from {-length} to "
            f"{length - 1}."
        )
    return int(index) % length


class _FlatIndexer:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __len__(self) -> int:
        return self._tensor.size

    def __getitem__(self, offset: int) -> Any:
        return self._tensor._values()[self._checked(offset)]

    def __setitem__(self, offset: int, value: Any) -> None:
        self._tensor._write_element(self._checked(offset), value)
        note_write(self._tensor)

    def _checked(self, offset: int) -> int:
        return _position(offset, len(self), f"the flat view of {self._tensor._title()}")


def uploaded(array: Array, device: Device | None) -> BufferTensorData:
    device = device_or_default(device)
    dtype = storable(array.dtype)
    data = BufferTensorData._over(allocate(device._pool, array.nbytes), dtype)
    data._write(array)
    return data


def note_use(tensor: Tensor) -> None:
    """Its last write is not lost."""
    if write := tensor._unread_write:
        write.line = tensor._unread_write = None


def note_write(tensor: Tensor) -> None:
    """If indexing made it, warn unless it is used again."""
    if tensor._is_part:
        note_use(tensor)
        tensor._unread_write = UnreadWrite()


def reshaped(tensor: Tensor, shape: int | Iterable[int]) -> Shape:
    """The shape for a second tensor over its data, with its -1 filled in."""
    note_use(tensor)
    tensor._is_part = False
    dims = as_shape(shape, tensor._size)
    if math.prod(dims) != tensor._size:
        raise InputError(
            f"The tensor {tensor._title()} has {tensor._size} elements, so it cannot take the "
            f"shape {dims}. Keep the product of the dimensions."
        )
    return dims
