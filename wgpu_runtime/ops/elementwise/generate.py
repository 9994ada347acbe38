"""Operators whose values follow from their positions."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import onnx

from wgpu_runtime.dtypes import (
    BOOL,
    COMPUTABLE,
    FLOAT32,
    FLOAT64,
    INT64,
    INTEGERS,
    NUMBERS,
    STORABLE,
    UINT32,
    UNSIGNED,
    Array,
    DType,
)
from wgpu_runtime.errors import InputError
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.casts import convert
from wgpu_runtime.ops.elementwise.formula import (
    IDENTITY,
    Formula,
    Input,
    Scalar,
    Term,
    Writer,
    compile_formula,
)
from wgpu_runtime.ops.elementwise.kernel import THREADS, evaluate, reshape
from wgpu_runtime.ops.reduce.kernel import widened
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View, normalize_axis, pieces
from wgpu_runtime.sizes import ceil_div


def generate(ctx: Context, formula: Formula, shape: Sequence[int], *scalars: View) -> View:
    """A tensor computed by `formula` from each element's flat uint32 index and from `scalars`."""
    if min(shape, default=0) < 0:
        raise InputError(f"the shape {tuple(shape)} has a negative dimension")
    compiled = compile_formula(formula, (UINT32, *(scalar.dtype for scalar in scalars)))
    out = ctx.empty(shape, compiled.dtype)
    for (part,) in pieces([out.restrided((out.size,), (1,))], ctx.target.max_span):
        ctx.dispatch(
            "elementwise/generate",
            ceil_div(part.size, THREADS),
            {f"x{index}": scalar for index, scalar in enumerate(scalars, 1)},
            {"y": part},
            {"count": part.size, "first": part.offset, **compiled.params},
            formula=compiled.code,
        )
    return out


def positions(ctx: Context, count: int, axes_after: int = 0) -> View:
    """0, 1, 2, ... as uint32, followed by axes of length 1."""
    return generate(ctx, IDENTITY, (count, *[1] * axes_after))


def element_type(code: int | None, default: DType) -> DType:
    if code is not None and code not in onnx.helper.get_all_tensor_dtypes():
        raise InputError(f"{code} is not the number of an element type")
    return default if code is None else onnx.helper.tensor_dtype_to_np_dtype(code)


def one_value(name: str, array: Array) -> Any:
    """The array's only element, as a finite Python number."""
    if array.size != 1:
        raise InputError(f"its {name} must be one value, and has the shape {array.shape}")
    value = array.item() if array.dtype in INTEGERS else float(array.reshape(()))
    if not math.isfinite(value):
        raise InputError(f"its {name} must be finite, and is {value}")
    return value


def one_element(name: str, x: View) -> View:
    if x.size != 1:
        raise InputError(f"its {name} must be one value, and has the shape {x.shape}")
    return x.restrided((), ())


def _progression(writer: Writer, index: Term, start: Term, delta: Term, *, dtype: DType) -> Term:
    distance = writer.apply("Mul", convert(writer, index, delta.dtype), delta)
    return convert(writer, writer.apply("Add", start, distance), dtype)


@operator("Range", types=NUMBERS, float64=True, host=["start", "limit", "delta"])
def arange(ctx: Context, start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> View:
    first, end, step = map(one_value, ("start", "limit", "delta"), (start, limit, delta))
    if not step:
        raise InputError("its delta must not be 0")
    dtype = start.dtype
    count = math.ceil(Fraction(end - first, step) if dtype in INTEGERS else (end - first) / step)
    scalars = (Scalar.of(value, widened(dtype)) for value in (first, step))
    return generate(ctx, Formula.of(_progression, Input(0), *scalars, dtype=dtype), [max(count, 0)])


def _diagonal(writer: Writer, row: Term, column: Term) -> Term:
    """The diagonal that an element is on: column - row."""
    return writer.apply("Sub", convert(writer, column, INT64), convert(writer, row, INT64))


def _rows_and_columns(ctx: Context, rows: int, columns: int) -> tuple[View, View]:
    counts = positions(ctx, max(rows, columns))
    return counts.sliced(0, 0, rows).unsqueezed(1), counts.sliced(0, 0, columns)


def _eye(writer: Writer, row: Term, column: Term, *, k: int, dtype: DType) -> Term:
    is_on = writer.apply("Equal", _diagonal(writer, row, column), writer.scalar(k, INT64))
    return convert(writer, is_on, dtype)


@operator("EyeLike", types=STORABLE)
def eye_like(ctx: Context, x: View, *, dtype: int | None = None, k: int = 0) -> View:
    if x.ndim != 2:
        raise InputError(f"its input must have 2 axes, and has {x.ndim}")
    formula = Formula.over(_eye, 2, k=k, dtype=element_type(dtype, x.dtype))
    return evaluate(ctx, formula, *_rows_and_columns(ctx, *x.shape))


def _triangle(writer: Writer, x: Term, row: Term, column: Term, k: Term, *, upper: int) -> Term:
    comparison = "GreaterOrEqual" if upper else "LessOrEqual"
    is_kept = writer.apply(comparison, _diagonal(writer, row, column), convert(writer, k, INT64))
    return writer.apply("Where", is_kept, x, writer.like(x, 0))


@operator("Trilu", types=COMPUTABLE | {FLOAT64})
def trilu(ctx: Context, x: View, k: View | None = None, *, upper: int = 1) -> View:
    if x.ndim < 2:
        raise InputError(f"its input must have 2 axes or more, and has {x.ndim}")
    inputs = [x, *_rows_and_columns(ctx, *x.shape[-2:])]
    inputs += [] if k is None else [one_element("k", k)]
    shift = Scalar.of(0, INT64) if k is None else Input(3)
    formula = Formula.of(_triangle, Input(0), Input(1), Input(2), shift, upper=upper)
    return evaluate(ctx, formula, *inputs, in_place=True)


def _hot(writer: Writer, index: Term, position: Term, off: Term, on: Term, *, wrap: int) -> Term:
    """`on` where the index equals the position, else `off`. A negative index has `wrap` added."""
    if index.dtype not in INTEGERS:
        # What int64 cannot hold must not become an index that matches.
        size = writer.apply("Abs", convert(writer, index, FLOAT32))
        on = writer.apply("Where", writer.apply("Less", size, writer.like(size, 2.0**62)), on, off)
    index, position = convert(writer, index, INT64), convert(writer, position, INT64)
    wrapped = writer.apply("Add", index, writer.like(index, wrap))
    index = writer.apply("Where", writer.let(f"is_negative64({index.code})", BOOL), wrapped, index)
    return writer.apply("Where", writer.apply("Equal", index, position), on, off)


@operator("OneHot", types=COMPUTABLE | {FLOAT64}, host=["depth"])
def one_hot(ctx: Context, indices: View, depth: Array, values: View, *, axis: int = -1) -> View:
    axis, count = normalize_axis(axis, indices.ndim + 1), int(one_value("depth", depth))
    if values.size != 2:
        raise InputError(f"its values must be a pair, and have the shape {values.shape}")
    off, on = (reshape(ctx, values, (2,)).sliced(0, index, 1) for index in range(2))
    wrap = 0 if ctx.opset < 11 or indices.dtype in UNSIGNED else count
    along = positions(ctx, count, axes_after=indices.ndim - axis)
    return evaluate(ctx, Formula.over(_hot, 4, wrap=wrap), indices.unsqueezed(axis), along, off, on)


def _cosine_sum(
    writer: Writer, index: Term, *, period: int, weights: tuple[float, float, float], dtype: DType
) -> Term:
    """a - b cos(t) + c cos(2t), as a polynomial in sin(t / 2)^2: small values keep their digits."""
    a, b, c = weights
    nearer = writer.apply("Min", index, writer.apply("Sub", writer.like(index, period), index))
    n = convert(writer, nearer, FLOAT64 if dtype == FLOAT64 else FLOAT32)
    angle = writer.apply("Mul", n, writer.like(n, math.pi / period if period else math.nan))
    sine = writer.apply("Sin", angle)
    square, total = writer.apply("Mul", sine, sine), writer.like(n, 8 * c)
    for coefficient in (2 * b - 8 * c, math.fsum([a, c, -b])):
        total = writer.apply("Add", writer.apply("Mul", total, square), writer.like(n, coefficient))
    return convert(writer, total, dtype)


def _window(ctx: Context, size: Array, periodic: int, dtype: int, *weights: float) -> View:
    count = one_value("size", size)
    period = count if periodic else count - 1
    result = element_type(dtype, FLOAT32)
    formula = Formula.over(_cosine_sum, 1, period=max(period, 0), weights=weights, dtype=result)
    return generate(ctx, formula, [count])


@operator("HannWindow", float64=True, host=["size"])
def hann_window(ctx: Context, size: Array, *, periodic: int = 1, output_datatype: int = 1) -> View:
    return _window(ctx, size, periodic, output_datatype, 0.5, 0.5, 0)


@operator("HammingWindow", float64=True, host=["size"])
def hamming_window(
    ctx: Context,
    size: Array,
    *,
    periodic: int = 1,
    output_datatype: int = 1,
    alpha: float = 0.54,
    beta: float = 0.46,
) -> View:
    weights = (25 / 46, 21 / 46) if ctx.opset < 29 else (alpha, beta)
    return _window(ctx, size, periodic, output_datatype, *weights, 0)


@operator("BlackmanWindow", float64=True, host=["size"])
def blackman_window(
    ctx: Context, size: Array, *, periodic: int = 1, output_datatype: int = 1
) -> View:
    return _window(ctx, size, periodic, output_datatype, 0.42, 0.5, 0.08)


def _mel_weight(writer: Writer, *bins: Term, dtype: DType) -> Term:
    """A triangle with 1 at `center`. A side of no width counts as one bin wide."""
    at, left, center, right = (
        convert(writer, term, FLOAT64 if dtype == FLOAT64 else FLOAT32) for term in bins
    )
    foot = writer.apply("Where", writer.apply("Less", at, center), left, right)
    width = writer.apply(
        "Max", writer.apply("Abs", writer.apply("Sub", center, foot)), writer.like(at, 1)
    )
    height = writer.apply("Sub", width, writer.apply("Abs", writer.apply("Sub", at, center)))
    weight = writer.apply("Div", writer.apply("Relu", height), width)
    return convert(writer, weight, dtype)


@operator("MelWeightMatrix", float64=True, host=["bands", "length", "rate", "lowest", "highest"])
def mel_weight_matrix(
    ctx: Context,
    bands: Array,
    length: Array,
    rate: Array,
    lowest: Array,
    highest: Array,
    *,
    output_datatype: int = 1,
) -> View:
    count, size = one_value("num_mel_bins", bands), one_value("dft_length", length)
    hertz = [one_value("lower_edge_hertz", lowest), one_value("upper_edge_hertz", highest)]
    samples = one_value("sample_rate", rate)
    if min(count, size, *hertz) < 0 or samples <= 0 or hertz[0] > hertz[1]:
        raise InputError("its inputs must be positive, with the lower edge below the upper")
    # The triangles' corners are indices. Found in float32, some would be off by one.
    low, high = (math.log1p(edge / 700) for edge in hertz)
    mels = np.linspace(low, high, count + 2, endpoint=False)
    frequencies = np.concatenate([hertz[:1], 700 * np.expm1(mels[1:])])
    corners = ctx.upload(((size + 1) * frequencies // samples).astype(UINT32))
    formula = Formula.over(_mel_weight, 4, dtype=element_type(output_datatype, FLOAT32))
    triples = (corners.sliced(0, start, count) for start in range(3))
    return evaluate(ctx, formula, positions(ctx, size // 2 + 1, axes_after=1), *triples)
