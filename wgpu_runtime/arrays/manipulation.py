"""The array functions that rearrange elements. Reshapes share their data; the rest copy."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from wgpu_runtime.arrays.arguments import (
    as_axes,
    as_axis,
    as_integers,
    as_operands,
    ints,
    result_type,
)
from wgpu_runtime.arrays.creation import astype, in_type, made_by_numpy
from wgpu_runtime.arrays.elementwise import minimum
from wgpu_runtime.arrays.out import with_out
from wgpu_runtime.arrays.primitives import (
    Operand,
    apply,
    array_function,
    as_operand,
    device_of,
    is_tracing,
    place,
)
from wgpu_runtime.dtypes import INT32, INT64, INTEGERS, UINT64
from wgpu_runtime.errors import InputError
from wgpu_runtime.memory import Tensor, as_shape
from wgpu_runtime.ops import broadcast_shapes as common_shape

__all__ = [
    "broadcast_arrays", "broadcast_shapes", "broadcast_to", "concat", "expand_dims", "flip",
    "matrix_transpose", "meshgrid", "moveaxis", "permute_dims", "repeat", "reshape", "roll",
    "squeeze", "stack", "take", "take_along_axis", "tile", "unstack",
]  # fmt: skip

Axes = int | Sequence[int]


def together(values: Any) -> list[Tensor]:
    """Tensors on one device."""
    operands = as_operands(values)
    device = device_of(operands)
    return [place(x, device) for x in operands]


@array_function
def reshape(x: Any, /, shape: int | Iterable[int], *, copy: bool | None = None) -> Tensor:
    """Shares the data unless `copy` is true. One dimension may be -1."""
    tensor = x if isinstance(x, Tensor) and not is_tracing() else place(as_operand(x))
    return (tensor.deep_copy() if copy else tensor).shallow_reshape(shape)


@array_function
def expand_dims(x: Any, /, axis: Axes = 0) -> Tensor:
    x, axes = as_operand(x), as_integers(axis, "axis")
    rank = x.ndim + len(axes)
    added, dims = as_axes(axes, rank), iter(x.shape)
    return reshape(x, [1 if each in added else next(dims) for each in range(rank)])


@array_function
def squeeze(x: Any, /, axis: Axes | None = None) -> Tensor:
    x = as_operand(x)
    ones = [each for each, dim in enumerate(x.shape) if dim == 1]
    dropped = ones if axis is None else as_axes(axis, x.ndim)
    if not set(dropped) <= set(ones):
        raise InputError("only axes of length 1 can be dropped")
    return reshape(x, [dim for each, dim in enumerate(x.shape) if each not in dropped])


@array_function
def permute_dims(x: Any, /, axes: Sequence[int] | None = None) -> Tensor:
    """With its axes in this order, or in reverse."""
    x = as_operand(x)
    order = range(x.ndim)[::-1] if axes is None else as_axes(axes, x.ndim)
    return apply("Transpose", x, perm=tuple(order)) if x.ndim else apply("Identity", x)


def permuted(x: Tensor, axes: Sequence[int]) -> Tensor:
    """For reading only: it may be `x` itself."""
    return x if list(axes) == sorted(axes) else permute_dims(x, axes)


@array_function
def moveaxis(x: Any, source: Axes, destination: Axes, /) -> Tensor:
    x = as_operand(x)
    moved, places = (as_axes(as_integers(each, "axis"), x.ndim) for each in (source, destination))
    if len(moved) != len(places):
        raise InputError("source and destination must name as many axes as each other")
    rest = (axis for axis in range(x.ndim) if axis not in moved)
    arrivals = dict(zip(places, moved, strict=True))
    return permute_dims(x, [arrivals[at] if at in arrivals else next(rest) for at in range(x.ndim)])


@array_function
def matrix_transpose(x: Any, /) -> Tensor:
    x = as_operand(x)
    if x.ndim < 2:
        raise InputError("it needs 2 axes or more")
    return moveaxis(x, -1, -2)


@array_function
def broadcast_shapes(*shapes: int | Iterable[int]) -> tuple[int, ...]:
    return common_shape(*map(as_shape, shapes))


@array_function
def broadcast_to(x: Any, /, shape: int | Iterable[int]) -> Tensor:
    x, dims = as_operand(x), as_shape(shape)
    if common_shape(x.shape, dims) != dims:
        raise InputError(f"it does not broadcast to {dims}")
    return apply("Expand", x, ints(dims))


@array_function
def broadcast_arrays(*arrays: Any) -> tuple[Tensor, ...]:
    tensors = together(arrays) if arrays else []
    shape = common_shape(*(x.shape for x in tensors))
    return tuple(broadcast_to(x, shape) for x in tensors)


@array_function
def meshgrid(*arrays: Any, indexing: str = "xy") -> tuple[Tensor, ...]:
    """A grid of coordinates for each vector. With "xy", the first varies along the second axis."""
    if indexing not in ("xy", "ij"):
        raise InputError(f'indexing is {indexing!r}, but it must be "xy" or "ij"')
    axes = list(range(len(arrays)))
    axes[:2] = axes[:2][:: -1 if indexing == "xy" else 1]
    vectors = together(arrays) if arrays else []
    shapes = (
        [x.size if each == axis else 1 for each in sorted(axes)]
        for x, axis in zip(vectors, axes, strict=True)
    )
    return broadcast_arrays(*map(reshape, vectors, shapes))


@with_out
def concat(arrays: Sequence[Any], /, axis: int | None = 0) -> Tensor:
    """Joined along an axis that they have, or flattened and joined if it is None."""
    tensors = together(arrays)
    dtype = result_type(*tensors)
    parts = [
        astype(x if axis is not None else reshape(x, x.size), dtype, copy=False) for x in tensors
    ]
    if len({x.ndim for x in parts}) > 1:
        raise InputError("its tensors must have the same number of axes")
    return apply("Concat", *parts, axis=as_axis(0 if axis is None else axis, parts[0].ndim))


@with_out
def stack(arrays: Sequence[Any], /, axis: int = 0) -> Tensor:
    """Joined along a new axis."""
    tensors = together(arrays)
    if len({x.shape for x in tensors}) > 1:
        raise InputError("its tensors must have one shape")
    along = as_axis(axis, tensors[0].ndim + 1)
    return concat([expand_dims(x, along) for x in tensors], along)


def sliced(x: Operand, parts: Mapping[int, range]) -> Tensor:
    """A copy of these positions along these axes."""
    if not parts:
        return apply("Identity", x)
    # In ONNX, an end of -1 would count from the back.
    rows = [
        (at[0], at[-1] + 1 if at.step > 0 else at[-1] - 1 - x.shape[axis], axis, at.step)
        if len(at) > 1
        else (at[0] if at else 0, at[0] + 1 if at else 0, axis, 1)
        for axis, at in parts.items()
    ]
    return apply("Slice", x, *np.array([*zip(*rows, strict=True)], INT64))


@array_function
def unstack(x: Any, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    x = place(as_operand(x))
    along = as_axis(axis, x.ndim)
    parts = (sliced(x, {along: range(at, at + 1)}) for at in range(x.shape[along]))
    return tuple(squeeze(part, along) for part in parts)


@array_function
def flip(x: Any, /, axis: Axes | None = None) -> Tensor:
    x = as_operand(x)
    return sliced(x, {each: range(x.shape[each])[::-1] for each in as_axes(axis, x.ndim)})


@array_function
def roll(x: Any, /, shift: Axes, axis: Axes | None = None) -> Tensor:
    """Elements move on by `shift`, and those that fall off the end come back at the start."""
    source = result = place(as_operand(x))
    shifts = as_integers(shift, "shift")
    if axis is None:
        return reshape(roll(reshape(source, source.size), sum(shifts), 0), source.shape)
    axes = [as_axis(each, source.ndim) for each in as_integers(axis, "axis")]
    (count,) = common_shape((len(shifts),), (len(axes),))
    for index in range(count):
        along = axes[index % len(axes)]
        positions = range(source.shape[along])
        if positions and (cut := -shifts[index % len(shifts)] % len(positions)):
            halves = [sliced(result, {along: part}) for part in (positions[cut:], positions[:cut])]
            result = concat(halves, along)
    return source.deep_copy() if result is source else result


@array_function
def tile(x: Any, repetitions: Axes, /) -> Tensor:
    x, counts = as_operand(x), as_shape(repetitions)
    rank = max(x.ndim, len(counts))
    padded = reshape(x, (1,) * (rank - x.ndim) + x.shape)
    return apply("Tile", padded, ints((1,) * (rank - len(counts)) + counts))


@array_function
def repeat(x: Any, repeats: Any, /, axis: int | None = None) -> Tensor:
    """Each element so many times. `repeats` shapes the result, so a tensor of them is read back."""
    x = as_operand(x)
    x, along = (reshape(x, x.size), 0) if axis is None else (x, as_axis(axis, x.ndim))
    counts, dim = np.asarray(as_operand(repeats)), x.shape[along]
    is_integer = counts.dtype in INTEGERS or not counts.size
    if not is_integer or counts.shape not in ((), (1,), (dim,)) or (counts < 0).any():
        raise InputError(f"repeats must be an integer of 0 or more, or {dim} of them")
    if counts.size != 1:
        positions = made_by_numpy(
            sum(counts.tolist()),
            INT64,
            device_of([x]),
            lambda: np.repeat(np.arange(dim), counts.astype(INT64)),
        )
        return take(x, positions, along)
    before, after = x.shape[:along], x.shape[along + 1 :]
    copies = broadcast_to(expand_dims(x, along + 1), (*before, dim, counts.item(), *after))
    return reshape(copies, (*before, dim * counts.item(), *after))


def as_indices(indices: Any, beside: Operand) -> Tensor:
    given = as_operand(indices)
    if given.dtype not in INTEGERS and given.size:
        raise InputError(f"indices must be integers, and are {given.dtype}")
    placed = place(given, device_of([beside]))
    if given.dtype == UINT64:
        placed = minimum(placed, np.iinfo(INT64).max)  # It must not wrap into the range.
    return in_type(placed, INT32 if given.dtype == INT32 else INT64, None)


@with_out
def take(x: Any, indices: Any, /, axis: int | None = None) -> Tensor:
    """The entries at these positions of an axis. One out of range raises when it is read."""
    x, indices = together([x, indices])
    x, along = (reshape(x, x.size), 0) if axis is None else (x, as_axis(axis, x.ndim))
    return apply("Gather", x, as_indices(indices, x), axis=along)


@array_function
def take_along_axis(x: Any, indices: Any, /, axis: int = -1) -> Tensor:
    """For each index, the element at that position of the axis, as from `argsort`."""
    x, indices = together([x, indices])
    along = as_axis(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise InputError("indices must have as many axes as the tensor")
    shape = common_shape(*((*t.shape[:along], 1, *t.shape[along + 1 :]) for t in (x, indices)))
    x, indices = (
        stretched(t, (*shape[:along], t.shape[along], *shape[along + 1 :])) for t in (x, indices)
    )
    return apply("GatherElements", x, as_indices(indices, x), axis=along)


def stretched(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """For reading only: it may be `x` itself."""
    return x if x.shape == shape else broadcast_to(x, shape)
