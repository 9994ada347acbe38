"""Operators that keep some elements, so that the length of their result depends on data."""

import math
from collections.abc import Hashable, Mapping

from wgpu_runtime.dtypes import (
    BOOL,
    COMPUTABLE,
    FLOAT64,
    INT32,
    INT64,
    STORABLE,
    UINT32,
    DType,
    Shape,
)
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.casts import cast_formula
from wgpu_runtime.ops.elementwise.kernel import THREADS, evaluate, fill, reshape
from wgpu_runtime.ops.index.gather import gather
from wgpu_runtime.ops.reduce.scan import scan
from wgpu_runtime.ops.reduce.sort import sort
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View, normalize_axis
from wgpu_runtime.sizes import ceil_div

_ALWAYS_RESERVED_BYTES = 256 << 10


def for_each(
    ctx: Context,
    template: str,
    count: int,
    reads: Mapping[str, View],
    writes: Mapping[str, View],
    params: Mapping[str, Param],
    **constants: Hashable,
) -> None:
    """Dispatch a kernel that has one thread for each of `count` items."""
    groups, params = ceil_div(count, THREADS), {"count": count, **params}
    ctx.dispatch(
        template, groups, reads, writes, params, vectors=(), fault=None, flops=None, **constants
    )


def empty_up_to(ctx: Context, shape: Shape, dtype: DType, most: int) -> View:
    """Allocate a result whose size depends on data, and is at most `most` elements.

    If `most` is small, that much is always allocated, so that the size is the same in every run.
    """
    if most * dtype.itemsize > _ALWAYS_RESERVED_BYTES:
        return ctx.empty(shape, dtype)
    return View.over(ctx.empty((most,), dtype).data, shape)


def suffix_sums(ctx: Context, counts: View) -> tuple[View, int]:
    """The sum from each entry to the end, and the total, which is read back to the host."""
    remaining = scan(ctx, counts, reverse=True)
    return remaining, int(ctx.read(remaining.sliced(0, 0, 1))[0]) if counts.size else 0


def _coordinates(ctx: Context, mask: View, dtype: DType) -> View:
    """For each axis, a row of the coordinates at which `mask` is true."""
    flat = reshape(ctx, mask, (mask.size,))
    remaining, total = suffix_sums(ctx, flat)
    out = empty_up_to(ctx, (mask.ndim, total), dtype, mask.ndim * mask.size)
    params: dict[str, Param] = {"shape": mask.shape, "mask_stride": flat.strides[0], "total": total}
    count, reads = flat.size if out.size else 0, {"mask": flat, "remaining": remaining}
    for_each(ctx, "index/selection/coordinates", count, reads, {"y": out}, params)
    return out


def true_positions(ctx: Context, mask: View) -> View:
    """The row-major positions at which `mask` is true, as int32."""
    return _coordinates(ctx, reshape(ctx, mask, (mask.size,)), INT32).picked(0, 0)


@operator("NonZero", types=COMPUTABLE | {FLOAT64}, reads_back=True)
def non_zero(ctx: Context, x: View) -> View:
    return _coordinates(ctx, x if x.dtype == BOOL else evaluate(ctx, cast_formula(BOOL), x), INT64)


def _along(ctx: Context, x: View, axis: int | None) -> tuple[View, int]:
    return (reshape(ctx, x, (x.size,)), 0) if axis is None else (x, normalize_axis(axis, x.ndim))


@operator("Compress", types=STORABLE, reads_back=True)
def compress(ctx: Context, x: View, condition: View, *, axis: int | None = None) -> View:
    if condition.dtype != BOOL or condition.ndim != 1:
        raise InputError("its condition must be one row of bools")
    x, axis = _along(ctx, x, axis)
    mask = condition.sliced(0, 0, min(condition.size, x.shape[axis]))
    return gather(ctx, x, true_positions(ctx, mask), axis=axis)


@operator("Unique", types=COMPUTABLE | {FLOAT64}, reads_back=True)
def unique(ctx: Context, x: View, *, axis: int | None = None, sorted: int = 1) -> list[View]:
    x, axis = _along(ctx, x, axis)
    length, others = x.shape[axis], [each for each in range(x.ndim) if each != axis]
    width = math.prod(x.shape[each] for each in others)
    keys = reshape(ctx, x.permuted([*others, axis]), (width, length))
    if not width:
        keys = ctx.empty((1, length), INT64)
        fill(ctx, keys, 0)
    # Each round replaces two rows of keys by one that sorts as they do together.
    while keys.shape[0] > 1:
        keys = _rank(ctx, keys)[0]
    ranks, order, heads = _rank(ctx, keys)
    inverse = View(ranks.data, INT64, (length,), (1,))
    starts = true_positions(ctx, heads)
    firsts, counts = (ctx.empty(starts.shape, INT64) for _ in range(2))
    reads, writes = {"starts": starts, "order": order}, {"firsts": firsts, "counts": counts}
    for_each(ctx, "index/selection/runs", starts.size, reads, writes, {"length": length})
    if not sorted:
        firsts, arrival = sort(ctx, firsts)
        counts = gather(ctx, counts, arrival)
        if ctx.output_count > 2:
            inverse = gather(ctx, sort(ctx, arrival)[1], inverse)
    return [gather(ctx, x, firsts, axis=axis), firsts, inverse, counts]


def _rank(ctx: Context, keys: View) -> tuple[View, View, View]:
    """Sort each row. Returns dense ranks (paired as in ranks.wgsl), the order, and run starts."""
    rows, length = keys.shape
    values, order = sort(ctx, keys, 1, index_dtype=INT32)
    heads = ctx.empty(keys.shape, BOOL)
    for_each(
        ctx, "index/selection/run_heads", keys.size, {"x": values}, {"y": heads}, {"length": length}
    )
    pairs = ctx.empty((ceil_div(rows, 2), length), INT64)
    reads = {"order": order, "runs": scan(ctx, heads, 1)}
    halves = View(pairs.data, UINT32, (2 * pairs.size,), (1,))
    params = {"length": length, "rows": rows}
    for_each(ctx, "index/selection/ranks", keys.size, reads, {"y": halves}, params)
    return pairs, order, heads
