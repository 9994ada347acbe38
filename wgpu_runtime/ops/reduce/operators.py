"""The Reduce operators and the global pools."""

import functools
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from wgpu_runtime.dtypes import (
    COMPUTABLE,
    FLOAT32,
    FLOATS,
    INT64,
    INTEGERS,
    NUMBERS,
    SIGNED,
    STORABLE,
    UINT64,
    DType,
)
from wgpu_runtime.errors import InputError
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.casts import convert
from wgpu_runtime.ops.elementwise.formula import (
    Formula,
    Input,
    Scalar,
    Term,
    Writer,
    compile_formula,
)
from wgpu_runtime.ops.elementwise.kernel import evaluate
from wgpu_runtime.ops.index.movement import Integers, distinct_axes
from wgpu_runtime.ops.reduce.kernel import Computed, Reduction, reduce, widened
from wgpu_runtime.ops.registry import FUSED, OPERATORS, operator
from wgpu_runtime.ops.view import View, broadcast_shapes

#: `function(ctx, x, axes, keepdims)`
Reducer = Callable[[Context, View, Sequence[int], bool], View]

SQUARE = Formula.of("Mul", Input(0), Input(0))
MAGNITUDE = Formula.over("Abs", 1)


def _reduce_operator(
    op_type: str, types: Collection[DType] = NUMBERS
) -> Callable[[Reducer], Reducer]:
    def register(function: Reducer) -> Reducer:
        @operator(op_type, types=types, float64=True, host=["axes"])
        def run(
            ctx: Context,
            x: View,
            axes: Integers | None = None,
            *,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> View:
            if axes is not None and np.size(axes):
                return function(ctx, x, distinct_axes(axes, x.ndim), bool(keepdims))
            return function(ctx, x, () if noop_with_empty_axes else range(x.ndim), bool(keepdims))

        return function

    return register


def _plain(
    reduction: Reduction, ctx: Context, x: View, axes: Sequence[int], keepdims: bool
) -> View:
    picks = reduction in (Reduction("Max"), Reduction("Min")) and not isinstance(x, Computed)
    if picks and all(x.shape[axis] == 1 for axis in axes):  # As over a batch of one.
        return x if keepdims else x.permuted([axis for axis in range(x.ndim) if axis not in axes])
    return reduce(ctx, reduction, x, axes, keepdims)


def _logarithm(writer: Writer, x: Term) -> Term:
    real = convert(writer, x, FLOAT32) if x.dtype in INTEGERS else x
    return convert(writer, writer.apply("Log", real), x.dtype)


for _op_type, _reduction, _types in (
    ("ReduceSum", Reduction("Add"), NUMBERS),
    ("ReduceProd", Reduction("Mul"), NUMBERS),
    ("ReduceMax", Reduction("Max"), COMPUTABLE),
    ("ReduceMin", Reduction("Min"), COMPUTABLE),
    ("ReduceSumSquare", Reduction("Add", SQUARE), NUMBERS),
    ("ReduceL1", Reduction("Add", MAGNITUDE), NUMBERS),
    ("ReduceLogSum", Reduction("Add", after=Formula.over(_logarithm, 1)), NUMBERS),
):
    _reduce_operator(_op_type, _types)(functools.partial(_plain, _reduction))


def _to_64_bits(writer: Writer, x: Term) -> Term:
    """Widen integers, whose sum may overflow their type even where the final result does not."""
    if x.dtype not in INTEGERS:
        return x
    return convert(writer, x, INT64 if x.dtype in SIGNED else UINT64)


def _average(writer: Writer, total: Term, *, count: int, dtype: DType) -> Term:
    mean = writer.apply("Div", total, writer.like(total, count))
    return convert(writer, mean, dtype) if dtype in INTEGERS else mean


@_reduce_operator("ReduceMean")
def mean_of(ctx: Context, x: View, axes: Sequence[int], keepdims: bool) -> View:
    count = math.prod(x.shape[axis] for axis in axes)
    after = Formula.over(_average, 1, count=count, dtype=x.dtype)
    return reduce(ctx, Reduction("Add", Formula.over(_to_64_bits, 1), after), x, axes, keepdims)


def _root(writer: Writer, total: Term, *, dtype: DType) -> Term:
    if dtype not in INTEGERS:
        return writer.apply("Sqrt", total)
    return convert(writer, writer.let(f"vec2u(sqrt_u64({total.code}), 0u)", UINT64), dtype)


@_reduce_operator("ReduceL2")
def _length(ctx: Context, x: View, axes: Sequence[int], keepdims: bool) -> View:
    before, after = Formula.over(_to_64_bits, 1).then(SQUARE), Formula.over(_root, 1, dtype=x.dtype)
    return reduce(ctx, Reduction("Add", before, after), x, axes, keepdims)


def _finite_or_zero(writer: Writer, x: Term) -> Term:
    if x.dtype in INTEGERS:
        return x
    return writer.apply("Where", writer.apply("IsInf", x), writer.like(x, 0), x)


def _exp_below(writer: Writer, x: Term, position: Term, peak: Term) -> Term:
    gap = writer.apply("Sub", peak, x)
    if x.dtype in INTEGERS:
        gap = convert(writer, convert(writer, gap, np.dtype(f"u{x.dtype.itemsize}")), FLOAT32)
    return writer.apply("Exp", writer.apply("Neg", gap))


def _log_above(writer: Writer, total: Term, peak: Term) -> Term:
    rise = writer.apply("Log", total)
    if peak.dtype in INTEGERS:
        # The sum is cut towards zero, without passing a large integer through a float.
        is_negative = writer.apply(
            "Less", convert(writer, peak, FLOAT32), writer.apply("Neg", rise)
        )
        whole = writer.apply("Where", is_negative, writer.apply("Ceil", rise), rise)
        rise = convert(writer, whole, peak.dtype)
    return writer.apply("Add", rise, peak)


@_reduce_operator("ReduceLogSumExp")
def _log_sum_exp(ctx: Context, x: View, axes: Sequence[int], keepdims: bool) -> View:
    largest = Reduction("Max", after=Formula.over(_finite_or_zero, 1))
    peak = reduce(ctx, largest, x, axes, dtype=widened(x.dtype))
    total = Reduction("Add", Formula.over(_exp_below, 3), Formula.over(_log_above, 2))
    return reduce(ctx, total, x, axes, keepdims, center=peak)


@operator("Reduce", domain=FUSED, types=STORABLE, float64=True, host=["axes"])
def reduce_formula(
    ctx: Context, axes: Integers | None, *inputs: View, formula: Formula, kind: str, **own: int
) -> View:
    """The standard reduction `kind` of a formula's result, which is computed as it is read."""
    dtype = compile_formula(formula, tuple(x.dtype for x in inputs)).dtype
    shape = broadcast_shapes((1,) * formula.rank, *(x.shape for x in inputs))
    if dtype != widened(dtype):  # Storing it is what rounds it.
        x = evaluate(ctx, formula, *inputs)
    else:
        operands = [x.broadcast(shape) for x in inputs]
        x = max(operands, key=lambda view: view.distinct_bytes)
        x = Computed(x.data, dtype, shape, x.strides, x.offset, formula, operands)
    return OPERATORS["", kind](ctx, x, axes, **own)


@operator("GlobalAveragePool", types=FLOATS, float64=True)
def global_average_pool(ctx: Context, x: View) -> View:
    return mean_of(ctx, x, range(2, x.ndim), True)


@operator("GlobalMaxPool", types=FLOATS, float64=True)
def global_max_pool(ctx: Context, x: View) -> View:
    return reduce(ctx, Reduction("Max"), x, range(2, x.ndim))


@operator("GlobalLpPool", types=FLOATS, float64=True)
def global_lp_pool(ctx: Context, x: View, *, p: int = 2) -> View:
    if p < 1:
        raise InputError(f"its p must be 1 or more, and is {p}")
    power, root = (Formula.of("Pow", Input(0), Scalar.of(n, widened(x.dtype))) for n in (p, 1 / p))
    return reduce(ctx, Reduction("Add", MAGNITUDE.then(power), root), x, range(2, x.ndim))
