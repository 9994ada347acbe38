"""Operators that only rearrange elements. Most return a view; the rest use the strided copy."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from wgpu_runtime.dtypes import STORABLE, Array, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.kernel import THREADS, as_bits, copy, copy_into, fill, reshape
from wgpu_runtime.ops.registry import FUSED, operator
from wgpu_runtime.ops.view import View, broadcast_shapes, normalize_axis
from wgpu_runtime.sizes import ceil_div

#: An input in newer opsets, an attribute in older ones.
Integers: TypeAlias = Array | Sequence[int]

#: A slice smaller than this share of its data is copied, so that the rest can be freed.
_SMALLEST_VIEW_SHARE = 1 / 4
#: For a tensor up to this size, a dispatch costs more than all its memory or its elements do.
_TINY_BYTES, _SMALL_ELEMENTS = 4096, 1 << 14


def integers(values: Integers) -> list[int]:
    return [x if isinstance(x, int) else int(x) for x in np.asarray(values).ravel().tolist()]


def distinct_axes(axes: Integers, rank: int) -> list[int]:
    found = [normalize_axis(axis, rank) for axis in integers(axes)]
    if len(set(found)) < len(found):
        raise InputError(f"the axes {integers(axes)} name one twice")
    return found


@operator("Identity", types=STORABLE)
def identity(ctx: Context, x: View) -> View:
    return x


@operator("Reshape", types=STORABLE, host=["shape"])
def reshape_to(ctx: Context, x: View, shape: Integers, *, allowzero: int = 0) -> View:
    dims = integers(shape)
    if not allowzero:
        dims = [x.shape[i] if dim == 0 and i < x.ndim else dim for i, dim in enumerate(dims)]
    if dims.count(-1) == 1 and (rest := -math.prod(dims)) > 0:
        dims[dims.index(-1)] = x.size // rest
    if math.prod(dims) != x.size or min(dims, default=0) < 0:
        raise InputError(f"{x.size} elements cannot take the shape {tuple(integers(shape))}")
    return reshape(ctx, x, tuple(dims))


@operator("Flatten", types=STORABLE)
def flatten(ctx: Context, x: View, *, axis: int = 1) -> View:
    axis = axis if axis == x.ndim else normalize_axis(axis, x.ndim)
    return reshape(ctx, x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze", types=STORABLE, host=["axes"])
def squeeze(ctx: Context, x: View, axes: Integers | None = None) -> View:
    ones = [axis for axis, dim in enumerate(x.shape) if dim == 1]
    dropped = ones if axes is None or not np.size(axes) else distinct_axes(axes, x.ndim)
    if not set(dropped) <= set(ones):
        raise InputError(f"the axes {dropped} do not all have length 1")
    return x.permuted([axis for axis in range(x.ndim) if axis not in dropped])


@operator("Unsqueeze", types=STORABLE, host=["axes"])
def unsqueeze(ctx: Context, x: View, axes: Integers) -> View:
    for axis in sorted(distinct_axes(axes, x.ndim + np.size(axes))):
        x = x.unsqueezed(axis)
    return x


@operator("Transpose", types=STORABLE)
def transpose(ctx: Context, x: View, *, perm: Sequence[int] | None = None) -> View:
    axes = range(x.ndim)[::-1] if perm is None else distinct_axes(perm, x.ndim)
    if len(axes) != x.ndim:
        raise InputError(f"the permutation {perm} does not have rank {x.ndim}")
    return x.permuted(axes)


@operator("ConstantOfShape", domain=FUSED, types=STORABLE, host=["shape"])
@operator("Expand", types=STORABLE, host=["shape"])
def expand(ctx: Context, x: View, shape: Integers) -> View:
    dims = tuple(integers(shape))
    if min(dims, default=0) < 0:
        raise InputError(f"the shape {dims} has a negative dimension")
    return x.broadcast(broadcast_shapes(x.shape, dims))


def slice_ranges(
    shape: Shape,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Iterator[tuple[int, range]]:
    """Each sliced axis and the indices that it keeps.

    Unlike in NumPy, a backward slice that starts before the first element keeps that element.
    """
    starts, ends = integers(starts), integers(ends)
    count = len(starts)
    chosen = distinct_axes(range(count) if axes is None else axes, len(shape))
    strides = [1] * count if steps is None else integers(steps)
    if not count == len(ends) == len(chosen) == len(strides) or 0 in strides:
        raise InputError("starts, ends, axes and steps must have one length, and no step may be 0")
    for axis, start, end, step in zip(chosen, starts, ends, strides, strict=True):
        dim = shape[axis]
        start, end = (value + dim if value < 0 else value for value in (start, end))
        last = dim if step > 0 else dim - 1
        start, end = min(max(start, 0), last), min(max(end, 0 if step > 0 else -1), last)
        yield axis, range(start, end, step)


@operator("Slice", types=STORABLE, host=["starts", "ends", "axes", "steps"])
def slice_of(
    ctx: Context,
    x: View,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> View:
    for axis, kept in slice_ranges(x.shape, starts, ends, axes, steps):
        x = x.sliced(axis, kept.start, len(kept), kept.step if len(kept) > 1 else 1)
    return detached(ctx, x)


def detached(ctx: Context, x: View) -> View:
    """The view, or a copy if it would keep much more memory alive than it shows."""
    is_small = x.size < x.data.capacity * _SMALLEST_VIEW_SHARE and not x.data.readonly
    return copy(ctx, x) if is_small and x.data.nbytes > _TINY_BYTES else x


@operator("Split", types=STORABLE, host=["split"])
def split_into(
    ctx: Context,
    x: View,
    split: Integers | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
) -> list[View]:
    axis = normalize_axis(axis, x.ndim)
    dim = x.shape[axis]
    if split is None or not np.size(split):
        parts = num_outputs or ctx.output_count
        each = ceil_div(dim, parts)
        sizes = [max(min(each, dim - index * each), 0) for index in range(parts)]
    else:
        sizes = integers(split)
    if sum(sizes) != dim or min(sizes) < 0 or len(sizes) < ctx.output_count:
        raise InputError(f"a length of {dim} cannot be split into {sizes}")
    starts = itertools.accumulate(sizes, initial=0)
    return [x.sliced(axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@operator("Concat", types=STORABLE)
def concat(ctx: Context, *parts: View, axis: int) -> View:
    parts = tuple(part for part in parts if part.size) if _has_stray_empties(parts) else parts
    first = max(parts, key=lambda part: part.size)
    axis = normalize_axis(axis, first.ndim)
    others = [(part.ndim, *part.shape[:axis], *part.shape[axis + 1 :]) for part in parts]
    if others.count(others[0]) < len(parts):
        raise InputError(f"its inputs may differ in shape only along axis {axis}")
    shape = list(first.shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    out, is_in_place = ctx.grow(parts[0], axis, shape[axis]) or (None, False)
    out = out or ctx.empty(shape, first.dtype, kept_order(ctx, first))
    start = 0
    with ctx.together():
        for index, part in enumerate(parts):
            if index or not is_in_place:
                copy_into(ctx, part, out.sliced(axis, start, part.shape[axis]))
            start += part.shape[axis]
    return out


def _has_stray_empties(parts: Sequence[View]) -> bool:
    """Whether ranks differ, as when PyTorch exports an empty cache with the shape [0]."""
    return len({part.ndim for part in parts}) > 1 and any(part.size for part in parts)


def kept_order(ctx: Context, x: View) -> Sequence[int] | None:
    """The memory order for a result like `x`: channels-last stays so between convolutions."""
    channels_last = (0, *range(2, x.ndim), 1)
    keeps = x.ndim > 2 and not ctx.prefers_dense and not x.is_dense and x.has_order(channels_last)
    return channels_last if keeps else None


@operator("Tile", types=STORABLE, host=["repeats"])
def tile(ctx: Context, x: View, repeats: Integers) -> View:
    counts = integers(repeats)
    if len(counts) != x.ndim or min(counts, default=0) < 0:
        raise InputError(f"the repeats {counts} must be one number of 0 or more for each axis")
    shape = tuple(count * dim for count, dim in zip(counts, x.shape, strict=True))
    doubled = [n for pair in zip(counts, x.shape, strict=True) for n in pair]
    strides = [n for stride in x.strides for n in (0, stride)]
    return View.over(copy(ctx, x.restrided(doubled, strides)).data, shape)


@operator("Pad", types=STORABLE, host=["pads", "axes"])
def pad(
    ctx: Context,
    x: View,
    pads: Integers,
    constant_value: View | None = None,
    axes: Integers | None = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> View:
    chosen = distinct_axes(range(x.ndim) if axes is None else axes, x.ndim)
    amounts = integers(pads)
    if len(amounts) != 2 * len(chosen) or mode not in ("constant", "edge", "reflect", "wrap"):
        raise InputError(f"the pads {amounts} in mode {mode!r} do not suit the axes {chosen}")
    shape, before = list(x.shape), [0] * x.ndim
    for axis, low, high in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        shape[axis] += low + high
        before[axis] = max(low, 0)
        kept = max(x.shape[axis] + min(low, 0) + min(high, 0), 0)
        x = x.sliced(axis, max(-low, 0), kept)
    if min(shape, default=0) < 0 or (mode != "constant" and all(shape) and not x.size):
        raise InputError(f"the pads {amounts} leave nothing to pad from")
    if tuple(shape) == x.shape:
        return x
    out = inner = ctx.empty(shape, x.dtype, kept_order(ctx, x))
    given = constant_value if constant_value is not None and constant_value.size else None
    is_plain = given.dtype == x.dtype if given else repr(value) == "0.0"
    is_small = x.size and max(out.size, x.span_bytes // 4) <= _SMALL_ELEMENTS
    if mode == "constant" and is_plain and is_small and x.dtype.itemsize == 4:
        _pad_in_one_dispatch(ctx, x, given, before, out)
        return out
    if mode == "constant" and given:
        copy_into(ctx, given.restrided((), ()), out)
    elif mode == "constant":
        fill(ctx, out, value)
    for axis, dim in enumerate(x.shape):
        inner = inner.sliced(axis, before[axis], dim)
    copy_into(ctx, x, inner)
    if mode != "constant" and out.size:
        # Each axis is extended in turn, over all that the earlier ones have filled.
        for axis, dim in enumerate(x.shape):
            inner = inner.sliced(axis, -before[axis], shape[axis])
            _extend(ctx, inner, axis, before[axis], dim, mode)
            backwards = inner.sliced(axis, shape[axis] - 1, shape[axis], -1)
            _extend(ctx, backwards, axis, shape[axis] - before[axis] - dim, dim, mode)
    return out


def _pad_in_one_dispatch(
    ctx: Context, x: View, value: View | None, before: Sequence[int], out: View
) -> None:
    """For small tensors: it moves single words, where a fill and a copy move vectors."""
    order = out.memory_order()
    inner, outer = as_bits(x).permuted(order), as_bits(out).permuted(order)
    params: dict[str, Param] = {"count": out.size, "shape": outer.shape, "inner": inner.shape}
    params |= {"before": tuple(before[axis] for axis in order), "x_strides": inner.strides}
    reads = {"x": inner, **({"value": as_bits(value)} if value else {})}
    ctx.dispatch("index/pad", ceil_div(out.size, THREADS), reads, {"y": outer}, params, flops=0)


def _extend(ctx: Context, out: View, axis: int, start: int, dim: int, mode: str) -> None:
    """Fill the padding along `axis` that follows the `dim` data elements starting at `start`."""
    end = start + dim
    while (missing := out.shape[axis] - end) > 0:
        # Whole periods of what is filled serve as the source, so each round doubles it.
        if mode == "edge" or dim == 1:
            source = out.sliced(axis, end - 1, missing, 0)
        elif mode == "wrap":
            source = out.sliced(axis, start, min(missing, end - start))
        else:
            source = out.sliced(axis, end - 2, min(missing, end - start - 1), -1)
        copy_into(ctx, source, out.sliced(axis, end, source.shape[axis]))
        end += source.shape[axis]
