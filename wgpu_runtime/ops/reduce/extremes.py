"""ArgMax, ArgMin and Hardmax."""

import functools
import math

from wgpu_runtime.dtypes import FLOAT64, FLOATS, INT64, NUMBERS, SIGNED, UINT32, UINT64, DType
from wgpu_runtime.errors import InputError
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.casts import convert
from wgpu_runtime.ops.elementwise.formula import Formula, Term, Writer
from wgpu_runtime.ops.elementwise.generate import positions
from wgpu_runtime.ops.elementwise.kernel import evaluate, reshape
from wgpu_runtime.ops.reduce.kernel import Reduction, reduce
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View, normalize_axis


def ranking_key(writer: Writer, x: Term, position: Term, *, largest: bool, last: bool) -> Term:
    """A uint64 whose maximum finds the extreme: the value's order in the high word, position below.

    NaN wins, as in NumPy. `x` has 32 bits at most.
    """
    bits = f"bitcast<u32>({x.code})"
    if x.dtype in FLOATS:
        bits = f"select(0x80000000u + {bits}, 0u - {bits}, {bits} >= 0x80000000u)"
    elif x.dtype in SIGNED:
        bits = f"{bits} ^ 0x80000000u"
    order = bits if largest else f"~({bits})"
    order = f"select({order}, ~0u, is_nan({x.code}))" if x.dtype in FLOATS else order
    return writer.let(f"vec2u({'' if last else '~'}{position.code}, {order})", UINT64)


def position_of_key(writer: Writer, rank: Term, *, last: bool, dtype: DType) -> Term:
    """The position in a `ranking_key`."""
    return convert(writer, writer.let(f"{'' if last else '~'}{rank.code}.x", UINT32), dtype)


def _key_by_match(writer: Writer, x: Term, position: Term, best: Term, *, last: bool) -> Term:
    matches = writer.apply("Equal", x, best)
    if x.dtype == FLOAT64:
        matches = writer.apply("Or", matches, writer.apply("IsNaN", x))
    return ranking_key(writer, convert(writer, matches, UINT32), position, largest=True, last=last)


def _position_of_extreme(
    largest: bool,
    ctx: Context,
    x: View,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> View:
    axis, last = normalize_axis(axis, x.ndim), bool(select_last_index)
    if not x.shape[axis]:
        raise InputError(f"the axis {axis} is empty, so it has no largest or smallest value")
    before, best = Formula.over(ranking_key, 2, largest=largest, last=last), None
    if x.dtype.itemsize == 8:
        # A key has no room for a 64-bit value, so find the value first and then its position.
        best = reduce(ctx, Reduction("Max" if largest else "Min"), x, [axis])
        before = Formula.over(_key_by_match, 3, last=last)
    reduction = Reduction("Max", before, Formula.over(position_of_key, 1, last=last, dtype=INT64))
    return reduce(ctx, reduction, x, [axis], bool(keepdims), center=best, dtype=INT64)


operator("ArgMax", types=NUMBERS, float64=True)(functools.partial(_position_of_extreme, True))
operator("ArgMin", types=NUMBERS, float64=True)(functools.partial(_position_of_extreme, False))


def _marks(writer: Writer, position: Term, best: Term, *, dtype: DType) -> Term:
    return convert(writer, writer.apply("Equal", convert(writer, position, INT64), best), dtype)


@operator("Hardmax", types=FLOATS, float64=True)
def hardmax(ctx: Context, x: View, *, axis: int | None = None) -> View:
    shape = x.shape
    axis = normalize_axis((1 if ctx.opset < 13 else -1) if axis is None else axis, x.ndim)
    if not x.size:
        return x
    if ctx.opset < 13:
        # All axes from `axis` on count as one.
        x = reshape(ctx, x, (*shape[:axis], math.prod(shape[axis:])))
    best = _position_of_extreme(True, ctx, x, axis=axis)
    along = positions(ctx, x.shape[axis], axes_after=x.ndim - 1 - axis)
    return reshape(ctx, evaluate(ctx, Formula.over(_marks, 2, dtype=x.dtype), along, best), shape)
