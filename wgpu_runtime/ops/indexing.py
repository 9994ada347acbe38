"""`tensor[index]` and `tensor[index] = value` for more than one element, with NumPy's meaning."""

from typing import Any

import numpy as np

from wgpu_runtime.dtypes import INT64, Array
from wgpu_runtime.errors import BadIndexError, InputError
from wgpu_runtime.memory.array_data import ArrayTensorData
from wgpu_runtime.memory.arrays import as_array, convert
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.memory.tensor import Tensor
from wgpu_runtime.ops.eager import EagerContext
from wgpu_runtime.ops.gather import gather
from wgpu_runtime.ops.mapping import copy, copy_into
from wgpu_runtime.ops.view import View, dense_strides


def read_part(tensor: Tensor, index: Any) -> Tensor:
    data, items = tensor.data, _checked(tensor, index)
    if not isinstance(data, BufferTensorData):
        part = np.array(data._cached(tensor.size).reshape(tensor.shape)[items], order="C")
        return Tensor(ArrayTensorData(part), part.shape)
    ctx = EagerContext.beside(data, "indexing")
    whole = ctx.view_of(tensor)
    if _is_basic(items):
        return ctx.result(_basic_view(whole, items))
    flat = whole.restrided((tensor.size,), (1,))
    return ctx.result(gather(ctx, flat, ctx.upload(_offsets(tensor, items))))


def write_part(tensor: Tensor, index: Any, value: Any) -> None:
    data, items = tensor.data, _checked(tensor, index)
    data._check_writable()
    shape = _stand_in(tensor)[items].shape
    on_device = isinstance(data, BufferTensorData) and _is_basic(items)
    is_neighbour = (
        on_device
        and isinstance(value, Tensor)
        and isinstance(data, BufferTensorData)
        and value._lives_on(data._device)
        and value.dtype == tensor.dtype
    )
    if not is_neighbour:
        value = convert(as_array(value, "The value"), tensor.dtype, "The value")
    try:
        np.broadcast_to(_stand_in(value), shape)
    except ValueError:
        raise InputError(
            f"A value of shape {value.shape} cannot fill a part of shape {shape}. Pass one that "
            "broadcasts to it."
        ) from None
    if not on_device:
        data._cached(tensor.size).reshape(tensor.shape)[items] = value
        data._cache_is_dirty = True
        return
    assert isinstance(data, BufferTensorData)
    ctx = EagerContext.beside(data, "indexing")
    source = ctx.view_of(value) if is_neighbour else ctx.upload(value)
    target = _basic_view(ctx.view_of(tensor), items)
    copy_into(ctx, copy(ctx, source) if source.data is data else source, target)
    data._cache = data._scheduled = None
    data._fault_word = ctx._word


def _stand_in(like: Tensor | Array) -> Array:
    """An array of the same shape that takes no memory, for NumPy to check an index against."""
    return np.broadcast_to(np.empty((), bool), like.shape)


def _checked(tensor: Tensor, index: Any) -> tuple[Any, ...]:
    items = index if isinstance(index, tuple) else (index,)
    items = tuple(item.numpy() if isinstance(item, Tensor) else item for item in items)
    try:
        _stand_in(tensor)[items]
    except (IndexError, TypeError, ValueError) as error:
        raise BadIndexError(f"{tensor!r} cannot take this index: {error}.") from None
    return items


def _is_basic(items: tuple[Any, ...]) -> bool:
    return all(
        item is None
        or item is ...
        or (isinstance(item, int | np.integer | slice) and type(item) is not bool)
        for item in items
    )


def _basic_view(view: View, items: tuple[Any, ...]) -> View:
    skipped = view.ndim - sum(item is not None and item is not ... for item in items)
    axis = 0
    for item in items:
        if item is ...:
            axis += skipped
        elif item is None:
            view, axis = view.unsqueezed(axis), axis + 1
        elif isinstance(item, slice):
            positions = range(view.shape[axis])[item]
            step = positions.step if len(positions) > 1 else 1
            view, axis = view.sliced(axis, positions.start, len(positions), step), axis + 1
        else:
            view = view.sliced(axis, int(item) % view.shape[axis], 1)
            view = view.permuted([other for other in range(view.ndim) if other != axis])
    return view


def _offsets(tensor: Tensor, items: tuple[Any, ...]) -> Array:
    """The flat offset of every element that the index selects."""
    offsets = np.zeros(_stand_in(tensor)[items].shape, INT64)
    grids = np.indices(tensor.shape, INT64, sparse=True)
    for grid, stride in zip(grids, dense_strides(tensor.shape), strict=True):
        offsets += np.broadcast_to(grid * stride, tensor.shape)[items]
    return offsets
