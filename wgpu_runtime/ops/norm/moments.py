"""Means and variances over any axes, and standardising by them."""

import math
from collections.abc import Sequence

from wgpu_runtime.dtypes import DType
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.casts import convert
from wgpu_runtime.ops.elementwise.formula import IDENTITY, Formula, Input, Term, Writer
from wgpu_runtime.ops.elementwise.kernel import evaluate
from wgpu_runtime.ops.reduce.kernel import Reduction, reduce, widened
from wgpu_runtime.ops.view import View


def _distance(writer: Writer, x: Term, position: Term, center: Term) -> Term:
    return writer.apply("Sub", x, center)


def _average(writer: Writer, total: Term, pivot: Term | None = None, *, count: int) -> Term:
    mean = writer.apply("Div", total, writer.like(total, count))
    return mean if pivot is None else writer.apply("Add", mean, pivot)


def mean_and_variance(
    ctx: Context, x: View, axes: Sequence[int], *, centered: bool = True
) -> tuple[View | None, View]:
    """Both in float32 or wider, at the rank of `x`. If not `centered`: None and the mean square."""
    count, dtype = math.prod(x.shape[axis] for axis in axes), widened(x.dtype)
    average = Formula.over(_average, 1, count=count)
    mean, deviation = None, IDENTITY
    if centered and not x.size:
        mean = reduce(ctx, Reduction("Add", after=average), x, axes, dtype=dtype)
    elif centered:
        # Sum differences from one of the values, so that a large common offset costs no precision.
        pivot = x.restrided([1 if a in axes else dim for a, dim in enumerate(x.shape)], x.strides)
        deviation = Formula.over(_distance, 3)
        distances = Reduction("Add", deviation, Formula.over(_average, 2, count=count))
        mean = reduce(ctx, distances, x, axes, center=pivot, dtype=dtype)
    squares = Reduction("Add", deviation.then(Formula.of("Mul", Input(0), Input(0))), average)
    return mean, reduce(ctx, squares, x, axes, center=mean, dtype=dtype)


def _inverse_deviation(writer: Writer, variance: Term, *, epsilon: float) -> Term:
    padded = writer.apply("Add", variance, writer.like(variance, epsilon))
    return writer.apply("Reciprocal", writer.apply("Sqrt", padded))


def inverse_deviation(ctx: Context, variance: View, epsilon: float) -> View:
    return evaluate(ctx, Formula.over(_inverse_deviation, 1, epsilon=epsilon), variance)


def in_type(writer: Writer, x: Term, dtype: DType) -> Term:
    """As a term of `dtype`. Narrow floats are rounded only when they are stored."""
    is_same = widened(x.dtype) == widened(dtype)
    return Term((x if is_same else convert(writer, x, widened(dtype))).code, dtype)


def _standardized(writer: Writer, x: Term, *given: Term | None, epsilon: float) -> Term:
    mean, variance, scale, bias = (term and in_type(writer, term, x.dtype) for term in given)
    assert variance is not None
    inverse = _inverse_deviation(writer, variance, epsilon=epsilon)
    for op_type, term in (("Sub", mean), ("Mul", inverse), ("Mul", scale), ("Add", bias)):
        x = x if term is None else writer.apply(op_type, x, term)
    return x


def standardize(
    ctx: Context,
    x: View,
    mean: View | None,
    variance: View,
    epsilon: float,
    scale: View | None,
    bias: View | None,
    after: Formula = IDENTITY,
) -> View:
    """`after` of (x - mean) / sqrt(variance + epsilon) * scale + bias. It may overwrite `x`."""
    operands = [x, mean, variance, scale, bias]
    count = iter(range(len(operands)))
    arguments = [None if view is None else Input(next(count)) for view in operands]
    formula = Formula.of(_standardized, *arguments, epsilon=epsilon).then(after)
    inputs = (view.broadcast(x.shape) for view in operands if view is not None)
    return evaluate(ctx, formula, *inputs, in_place=True)
