"""`tensor[index]` and its assignment: slices on the device, and any index on the host."""

import math
from typing import Any

import numpy as np

from wgpu_runtime.arrays.shortcuts import call_by_shortcut
from wgpu_runtime.dtypes import Shape, as_pairs
from wgpu_runtime.errors import BadIndexError, InputError
from wgpu_runtime.memory import (
    ArrayTensorData,
    Pairs,
    Tensor,
    allocation_of,
    as_array,
    check_writable,
    convert,
    host_values,
    retyped,
    shares_memory,
)
from wgpu_runtime.ops import COPY_INTO, View, dense_strides
from wgpu_runtime.runtime import Replayer


def read_part(tensor: Tensor, index: Any) -> Tensor:
    return call_by_shortcut(_read_part, (tensor, index), {})


def _read_part(tensor: Tensor, index: Any) -> Tensor:
    memory, items = allocation_of(tensor), _items(index)
    check_index(tensor, items)
    if memory is None:
        part = np.array(host_values(tensor)[items], order="C")
        return Tensor(ArrayTensorData(part), part.shape)
    if tensor.dtype.kind == "c":
        pairs = _read_part(Pairs(tensor), (*items, slice(None)))
        return retyped(pairs, tensor.dtype, pairs.shape[:-1])
    replayer = Replayer(memory.pool, "indexing")
    whole = replayer.value_of(tensor)
    return replayer.tensor(replayer.copy(whole.viewed(_basic_view(whole.view, items))))


def write_part(tensor: Tensor, index: Any, value: Any) -> None:
    """A tensor on a device must have the type of the target."""
    memory, items = allocation_of(tensor), _items(index)
    check_writable(tensor)
    device = tensor.device
    if not (isinstance(value, Tensor) and device and value.device):
        value = convert(as_array(value, "The value"), tensor.dtype, "The value")
    elif value.device is not device:
        raise InputError("The value is on another device. Move it with value.to_device(device).")
    shape = check_fill(value.shape, part := check_index(tensor, items))
    if memory is None:
        host_values(tensor)[items] = value.reshape(shape)
        return
    replayer, is_tensor = Replayer(memory.pool, "indexing"), isinstance(value, Tensor)
    is_shared, target = is_tensor and shares_memory(tensor, value), tensor
    if tensor.dtype.kind == "c":
        target, items, shape = Pairs(tensor), (*items, slice(None)), (*shape, 2)
        value = Pairs(value) if is_tensor else as_pairs(value)
    source = replayer.value_of(value) if is_tensor else replayer.upload(value)
    source = source.viewed(source.view.restrided(shape, dense_strides(shape)))
    source = replayer.copy(source) if is_shared else source
    # If all is replaced, nothing is left of the values that an earlier fault was about.
    whole = replayer.value_of(target, is_read=math.prod(part) < tensor.data.capacity)
    replayer.call(COPY_INTO, source, whole.viewed(_basic_view(whole.view, items)))
    replayer.wrote(tensor, whole)


def _items(index: Any) -> tuple[Any, ...]:
    items = index if isinstance(index, tuple) else (index,)
    return tuple(item.numpy() if isinstance(item, Tensor) else item for item in items)


def check_index(tensor: Tensor, items: tuple[Any, ...]) -> Shape:
    """The shape of what they select. NumPy works it out, on elements that take no memory."""
    try:
        return np.broadcast_to(np.empty((), []), tensor.shape)[items].shape
    except (IndexError, TypeError, ValueError, OverflowError) as error:
        cause = str(error).rstrip(". ")
        raise BadIndexError(f"{tensor!r} cannot take this index: {cause}.") from None


def check_fill(shape: Shape, part: Shape) -> Shape:
    """`shape` without leading ones that the part lacks, if it broadcasts to the part."""
    extra = max(len(shape) - len(part), 0)
    pairs = zip(shape[::-1], part[::-1], strict=False)
    if any(dim != 1 for dim in shape[:extra]) or any(dim not in (1, to) for dim, to in pairs):
        raise InputError(
            f"A value of shape {shape} cannot fill a part of shape {part}. Pass one that "
            "broadcasts to it."
        )
    return shape[extra:]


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
            view = view.picked(axis, int(item) % view.shape[axis])
    return view
