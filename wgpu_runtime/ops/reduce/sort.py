"""A parallel, stable merge sort. For a top-k, each run keeps only its first k entries."""

import functools
import math
from collections.abc import Mapping

import numpy as np

from wgpu_runtime.dtypes import (
    FLOAT64,
    FLOATS,
    INT64,
    NUMBERS,
    SIGNED,
    UINT32,
    UINT64,
    Array,
    DType,
    Shape,
)
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.expression import compute
from wgpu_runtime.ops.elementwise.formula import Scalar
from wgpu_runtime.ops.elementwise.kernel import THREADS, as_bits
from wgpu_runtime.ops.index.gather import gather_elements
from wgpu_runtime.ops.index.movement import concat
from wgpu_runtime.ops.reduce.scan import (
    as_rows,
    axis_last,
    axis_restored,
    one_integer,
    rows_are_scattered,
)
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View, halves, normalize_axis, pieces
from wgpu_runtime.sizes import ceil_div

#: The length of the runs that are sorted in registers.
_FIRST_RUN = 16


def sort(
    ctx: Context,
    x: View,
    axis: int = 0,
    *,
    descending: bool = False,
    count: int | None = None,
    index_dtype: DType = INT64,
) -> tuple[View, View]:
    """The first `count` (or all) values in order along `axis`, and their positions, row-major.

    Equal values keep their order in both directions. NaN is the largest value, and -0 equals 0.
    It takes bools and all numbers, float64 too, and three pipelines for each width of them.
    """
    axis = normalize_axis(axis, x.ndim)
    count = x.shape[axis] if count is None else count
    if not 0 <= count <= x.shape[axis]:
        raise InputError(f"it cannot take {count} values from an axis of {x.shape[axis]}")
    length = x.shape[axis]
    top = functools.partial(sort, ctx, descending=descending, index_dtype=index_dtype)
    if x.size and 8 * count <= length and length * _entry_bytes(x) > ctx.target.max_span:
        # The best of a row are among the best of its halves.
        (_, cut), (_, rest) = halves(length)
        first, early = top(x.sliced(axis, 0, cut), axis, count=count)
        second, late = top(x.sliced(axis, cut, rest), axis, count=count)
        late = compute(ctx, ("Add", late, Scalar.of(cut, index_dtype)))
        values, picks = top(concat(ctx, first, second, axis=axis), axis, count=count)
        return values, gather_elements(ctx, concat(ctx, early, late, axis=axis), picks, axis=axis)
    # A row of positions may be wider than a row of `x`, but has only `count` elements.
    if rows_are_scattered(ctx, x, axis, ceil_div(index_dtype.itemsize * count, length or 1)):
        values, positions = top(axis_last(ctx, x, axis), -1, count=count)
        return axis_restored(ctx, values, axis), axis_restored(ctx, positions, axis)
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    values, positions = ctx.empty(shape, x.dtype), ctx.empty(shape, index_dtype)
    if values.size:
        order = {**_key_params(x.dtype), "flip": -int(descending)}
        rows = [as_rows(ctx, view, axis).permuted((0, 2, 1)) for view in (x, values, positions)]
        for source, target, places in pieces(rows, ctx.target.max_span, 2):
            _sort(ctx, as_bits(source), as_bits(target), places, order)
    return values, positions


def _entry_bytes(x: View) -> int:
    """The size of a key with its position."""
    return 16 if x.dtype.itemsize == 8 else 8


def _key_params(dtype: DType) -> dict[str, int]:
    """The sign bit and infinity, or 0 where there is none, at the top of a 32-bit word."""
    if dtype not in FLOATS and dtype != FLOAT64:
        return {"sign": (dtype in SIGNED) << 31, "infinity": 0}
    bits = int.from_bytes(np.array(np.inf, dtype).tobytes(), "little")
    return {"sign": 1 << 31, "infinity": bits << 32 >> 8 * dtype.itemsize}


def _sort(ctx: Context, x: View, values: View, positions: View, order: Mapping[str, int]) -> None:
    """Sort along the last axis. `x`, `values` and `positions` are [outer, inner, sorted axis]."""
    *rows, length = x.shape
    count, is_wide = values.shape[2], x.dtype.itemsize == 8
    runs, held = ceil_div(length, _FIRST_RUN), min(_FIRST_RUN, count)
    row = min(runs * held, length)
    size = math.prod(rows) * row
    if size * _entry_bytes(x) > ctx.target.max_span and max(rows) > 1:
        axis = rows.index(max(rows))
        for start, part in halves(rows[axis]):
            source, target, places = (v.sliced(axis, start, part) for v in (x, values, positions))
            _sort(ctx, source, target, places, order)
        return
    entries, spare = (
        ctx.empty((size, 4), UINT32) if is_wide else ctx.empty((size,), UINT64) for _ in range(2)
    )

    def launch(
        name: str, shape: Shape, reads: dict[str, View], writes: dict[str, View], **more: Param
    ) -> None:
        params = {"count": math.prod(shape), "shape": shape, "length": length, "row": row, **more}
        groups, vectors = ceil_div(math.prod(shape), THREADS), ("entries", "merged") * is_wide
        ctx.dispatch(
            f"reduce/sort/{name}", groups, reads, writes, params, vectors=vectors, run=_FIRST_RUN
        )

    first: dict[str, Param] = {"x_strides": x.strides, "kept": held, **order}
    launch("first_runs", (*rows, runs), {"x": x}, {"entries": entries}, **first)
    covered, share = _FIRST_RUN, 32 if ctx.target.software else 8
    # Even one run is merged, so that a longer row later needs no new pipeline.
    while runs > 1 or covered == _FIRST_RUN:
        runs, kept = ceil_div(runs, 2), min(2 * held, count)
        shape = math.prod(rows), runs, ceil_div(kept, share)
        sizes = {"covered": covered, "held": held, "kept": kept, "share": share}
        launch("merge", shape, {"entries": entries}, {"merged": spare}, **sizes)
        entries, spare, covered, held = spare, entries, 2 * covered, kept
    reads, writes = {"x": x, "entries": entries}, {"y": values, "positions": positions}
    launch("results", values.shape, reads, writes, x_strides=x.strides, y_strides=values.strides)


@operator("TopK", types=NUMBERS | {FLOAT64}, host=["k"])
def top_k(
    ctx: Context, x: View, k: Array | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[View]:
    return list(sort(ctx, x, axis, descending=bool(largest), count=one_integer(k, "k")))
