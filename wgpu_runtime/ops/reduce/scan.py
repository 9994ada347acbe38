"""The parallel prefix scan: total each chunk of a row, scan the totals, then scan each chunk."""

import math
from typing import NamedTuple

import numpy as np

from wgpu_runtime.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    NUMBERS,
    UINT32,
    UINT64,
    Array,
    DType,
    Shape,
    wgsl_type,
)
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.formula import Formula, FormulaCode, Input, compile_formula
from wgpu_runtime.ops.elementwise.kernel import THREADS, copy, dense, reshape
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View, halves, normalize_axis, pieces
from wgpu_runtime.sizes import ceil_div

_CHUNK = 32
#: Up to this length, one thread for a whole row is faster than three dispatches.
_LONGEST_SERIAL_ROW = 128


class Accumulator(NamedTuple):
    """How running totals are kept and combined. See shaders/reduce/scan/totals.wgsl."""

    kind: str
    dtype: DType
    code: FormulaCode | None = None
    #: 4 where a total is a vector of `dtype`.
    lanes: int = 1

    @classmethod
    def of(cls, combine: str, dtype: DType) -> "Accumulator":
        """`combine` is "LogAddExp" or the name of an associative elementwise operator."""
        if dtype == FLOAT64 and combine == "LogAddExp":
            return cls("LogAddExp64", dtype)
        if dtype == FLOAT64 and combine == "Mul":
            return cls("scaled_product64", UINT32, lanes=4)
        if combine == "LogAddExp":
            return cls(combine, FLOAT32)
        if combine == "Mul" and dtype in FLOATS:
            return cls("scaled_product", UINT64)
        wide = FLOAT32 if dtype in FLOATS else np.dtype(f"{dtype.kind}{max(dtype.itemsize, 4)}")
        formula = Formula.of(combine, Input(0), Input(1))
        return cls(combine, wide, compile_formula(formula, (wide, wide)).code)

    @property
    def type(self) -> str:
        return "vec4u" if self.lanes == 4 else wgsl_type(self.dtype)

    def empty(self, ctx: Context, shape: Shape) -> View:
        """A total for each position. Strides count elements of `dtype`, not totals."""
        return ctx.empty((*shape, self.lanes), self.dtype).permuted(range(len(shape)))


def as_rows(ctx: Context, x: View, axis: int) -> View:
    """`x` as [all axes before, `axis`, all axes after]."""
    shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    return reshape(ctx, x, shape)


def rows_are_scattered(ctx: Context, x: View, axis: int, itemsize: int) -> bool:
    """Whether a row along `axis`, of `x` or of a row-major result, strides beyond one binding."""
    stride = max(abs(x.strides[axis]), math.prod(x.shape[axis + 1 :]))
    reach = stride * (x.shape[axis] - 1) * max(itemsize, x.dtype.itemsize)
    return bool(x.size) and stride > 1 and reach > ctx.target.max_span // 2


def axis_last(ctx: Context, x: View, axis: int) -> View:
    """A copy in which `axis` is the last, so that its rows are contiguous."""
    return copy(ctx, x.permuted([*(other for other in range(x.ndim) if other != axis), axis]))


def axis_restored(ctx: Context, rows: View, axis: int) -> View:
    """The inverse of `axis_last`, row-major."""
    last = rows.ndim - 1
    return dense(ctx, rows.permuted([*range(axis), last, *range(axis, last)]))


def scan(
    ctx: Context,
    x: View,
    axis: int = 0,
    combine: str = "Add",
    *,
    exclusive: bool = False,
    reverse: bool = False,
) -> View:
    """The running totals along `axis`, row-major, by "Add", "Mul" or "LogAddExp".

    Bools are counted in int32. A type of 32 bits or more takes one pipeline at every length, and
    a narrower one at most three.
    """
    axis = normalize_axis(axis, x.ndim)
    dtype = INT32 if x.dtype == BOOL else x.dtype
    if rows_are_scattered(ctx, x, axis, dtype.itemsize):
        rows = scan(ctx, axis_last(ctx, x, axis), -1, combine, exclusive=exclusive, reverse=reverse)
        return axis_restored(ctx, rows, axis)
    out = ctx.empty(x.shape, dtype)
    if not out.size:
        return out
    views = [as_rows(ctx, view, axis).permuted((0, 2, 1)) for view in (x, out)]
    if reverse:
        views = [view.sliced(2, x.shape[axis] - 1, x.shape[axis], -1) for view in views]
    accumulator = Accumulator.of(combine, out.dtype)
    for part in pieces(views, ctx.target.max_span, 2):
        source, target = (view.permuted((0, 2, 1)) for view in part)
        _scan(ctx, accumulator, source, target, exclusive)
    return out


def _scan(ctx: Context, accumulator: Accumulator, x: View, out: View, exclusive: bool) -> None:
    outer, length, inner = x.shape
    chunk = length if length <= _LONGEST_SERIAL_ROW else _CHUNK
    shape = outer, ceil_div(length, chunk), inner
    has_carries = chunk < length
    carries = accumulator.empty(ctx, shape if has_carries else (1,))

    def sweep(x: View, carries: View, y: View, stores_each: bool) -> None:
        reads = {"x": x, "carries": carries}
        shape = outer, ceil_div(x.shape[1], chunk), inner
        is_too_long = max(view.span_bytes for view in (x, y)) > ctx.target.max_span
        if is_too_long and outer == inner == 1 and shape[1] > 1:
            for first, count in halves(shape[1]):
                span = first * chunk, min(count * chunk, x.shape[1] - first * chunk)
                target = y.sliced(1, *span) if stores_each else y.sliced(1, first, count)
                sweep(x.sliced(1, *span), carries.sliced(1, first, count), target, stores_each)
            return
        is_total = {name: v.dtype == accumulator.dtype for name, v in {**reads, "y": y}.items()}
        lanes = {name: accumulator.lanes if found else 1 for name, found in is_total.items()}
        params: dict[str, Param] = {
            "count": math.prod(shape),
            "shape": shape,
            "length": x.shape[1],
            "chunk": chunk,
            "x_strides": tuple(stride // lanes["x"] for stride in x.strides),
            "y_strides": tuple(stride // lanes["y"] for stride in y.strides),
            "stores_each": stores_each,
            "has_carries": has_carries and stores_each,
            "exclusive": exclusive,
        }
        ctx.dispatch(
            "reduce/scan/scan",
            ceil_div(math.prod(shape), THREADS),
            reads,
            {"y": y},
            params,
            vectors=[name for name in lanes if lanes[name] == 4],
            accumulator=accumulator,
        )

    if has_carries:
        totals = accumulator.empty(ctx, shape)
        sweep(x, carries, totals, stores_each=False)
        _scan(ctx, accumulator, totals, carries, exclusive=True)
    sweep(x, carries, out, stores_each=True)


def one_integer(value: Array | int, name: str) -> int:
    if np.size(value) != 1:
        raise InputError(f"its {name} must be one number, and has the shape {np.shape(value)}")
    return int(np.ravel(value)[0])


@operator("CumSum", types=NUMBERS, float64=True, host=["axis"])
def cum_sum(ctx: Context, x: View, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> View:
    along = one_integer(axis, "axis")
    return scan(ctx, x, along, "Add", exclusive=bool(exclusive), reverse=bool(reverse))


@operator("CumProd", types=NUMBERS, float64=True, host=["axis"])
def cum_prod(ctx: Context, x: View, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> View:
    along = one_integer(axis, "axis")
    return scan(ctx, x, along, "Mul", exclusive=bool(exclusive), reverse=bool(reverse))


@operator("LogCumSumExp", types=FLOATS, float64=True)
def log_cum_sum_exp(ctx: Context, x: View, *, axis: int = 0) -> View:
    return scan(ctx, x, axis, "LogAddExp")
