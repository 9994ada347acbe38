"""Softmax and the normalisations over rows. Those over channels are in channels.py."""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence

from wgpu_runtime.dtypes import FLOAT32, FLOATS, DType
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.casts import cast_formula
from wgpu_runtime.ops.elementwise.epilogue import NO_EPILOGUE, Epilogue
from wgpu_runtime.ops.elementwise.formula import IDENTITY, Formula, Term, Writer
from wgpu_runtime.ops.elementwise.generate import element_type
from wgpu_runtime.ops.elementwise.kernel import (
    apply,
    dense,
    evaluate,
    lane_modes,
    reshape,
    vector_names,
)
from wgpu_runtime.ops.norm.moments import inverse_deviation, mean_and_variance, standardize
from wgpu_runtime.ops.reduce.kernel import Reduction, reduce, widened
from wgpu_runtime.ops.registry import FUSED, operator
from wgpu_runtime.ops.teams import ITEMS_PER_THREAD, LARGEST_TEAM, choose_team
from wgpu_runtime.ops.view import View, broadcast_shapes, normalize_axis, pieces
from wgpu_runtime.sizes import ceil_div

#: A few rows longer than this would leave most of a GPU idle, with one team for each.
_LONG_ROW = 1 << 16


def _suits_teams(ctx: Context, x: View, length: int) -> bool:
    """Whether `over_rows` suits rows of this length. If not, general reductions are used."""
    longest = _LONG_ROW if x.size < 64 * length else LARGEST_TEAM * ITEMS_PER_THREAD
    return x.dtype in FLOATS and 0 < length <= min(longest, ctx.target.max_span // 4)


def over_rows(
    ctx: Context,
    template: str,
    x: View,
    axis: int,
    shared: Mapping[str, View],
    statistics: Mapping[str, View],
    params: Mapping[str, float],
    epilogue: Epilogue = NO_EPILOGUE,
    **constants: Hashable,
) -> View:
    """Run a kernel that makes up to three passes over each row: the axes from `axis` on.

    `shared` operands have the length of a row, and `statistics` get one value for each row. Those
    of the `epilogue` are matrices, with a row for each.
    """
    shape = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
    rows, finish = dense(ctx, x), epilogue.compile(x.dtype)
    reusable = rows.offset == 0 and finish.dtype == x.dtype
    reusable &= all(view.data is not rows.data for view in shared.values())
    reusable = reusable and (rows.data is not x.data or ctx.may_overwrite(x))
    out = rows if reusable else ctx.empty(x.shape, finish.dtype)
    if not x.size:
        return out
    lanes = 4 if shape[1] % 4 == 0 else 1
    items = shape[1] // lanes
    team = choose_team(ctx.target, items)
    ctx.check_rounds(3 * ceil_div(items, team.size))
    matrices = [reshape(ctx, view, shape) for view in (rows, out)]
    matrices += [reshape(ctx, view, (shape[0], 1)) for view in statistics.values()]
    matrices += epilogue.operands
    for source, target, *others in pieces(matrices, ctx.target.max_span, axes=1):
        extras = {f"x{index}": x for index, x in enumerate(others[len(statistics) :], 1)}
        modes = lane_modes(extras, lanes=lanes)
        uniforms: dict[str, Param] = {"rows": source.shape[0], "items": items, **finish.params}
        for name, view in extras.items():
            uniforms[f"{name}_row"], uniforms[f"{name}_step"] = view.strides
        ctx.dispatch(
            template,
            team.groups(source.shape[0]),
            {"x": source, **shared, **extras},
            {"y": target, **dict(zip(statistics, others, strict=False))},
            {**uniforms, **params},
            vectors=("x", "y", *shared, *vector_names(modes)) if lanes == 4 else (),
            fault=None,
            flops=5 * source.size,
            team=team,
            formula=finish.code,
            modes=modes,
            **constants,
        )
    return out


def _weight(writer: Writer, x: Term, position: Term, peak: Term) -> Term:
    return writer.apply("Exp", writer.apply("Sub", x, peak))


def _weight_of(writer: Writer, x: Term, position: Term, peak: Term, *, peaks: bool) -> Term:
    """A softmax term, counting only the row's maxima if `peaks`, and else only the other values."""
    gap, zero = writer.apply("Sub", x, peak), writer.like(x, 0)
    choices = (writer.like(x, 1), zero) if peaks else (zero, writer.apply("Exp", gap))
    return writer.apply("Where", writer.apply("Equal", gap, zero), *choices)


def _probability(writer: Writer, x: Term, peak: Term, total: Term) -> Term:
    return writer.apply("Div", writer.apply("Exp", writer.apply("Sub", x, peak)), total)


def _log_probability(writer: Writer, x: Term, peak: Term, peaks: Term, others: Term) -> Term:
    """Log-softmax. The maxima are counted apart, so that their 1 does not swamp small terms."""
    more_peaks = writer.apply("Relu", writer.apply("Sub", peaks, writer.like(peaks, 1)))
    shift = writer.apply("Log1p", writer.apply("Add", more_peaks, others))
    return writer.apply(
        "Sub", writer.apply("Min", writer.apply("Sub", x, peak), writer.like(x, 0)), shift
    )


def _softmax_by_reductions(ctx: Context, x: View, axes: Sequence[int], logarithm: bool) -> View:
    peak = reduce(ctx, Reduction("Max"), x, axes)
    terms = [Formula.over(_weight, 3)]
    if logarithm:
        terms = [Formula.over(_weight_of, 3, peaks=peaks) for peaks in (True, False)]
    sums = [
        reduce(ctx, Reduction("Add", term), x, axes, center=peak, dtype=widened(x.dtype))
        for term in terms
    ]
    formula = Formula.over(_log_probability if logarithm else _probability, 2 + len(sums))
    return evaluate(ctx, formula, x, peak, *sums, in_place=True)


def _softmax(logarithm: bool, ctx: Context, x: View, *, axis: int | None = None) -> View:
    # Before opset 13, all axes from `axis` on count as one.
    is_old = ctx.opset < 13
    axis = normalize_axis((1 if is_old else -1) if axis is None else axis, x.ndim)
    axes = range(axis, x.ndim) if is_old else [axis]
    # Reductions read any layout in place, which costs less than transposing there and back.
    is_strided = 1 not in (x.strides[each] for each in axes)
    if is_strided or not _suits_teams(ctx, x, math.prod(x.shape[each] for each in axes)):
        return _softmax_by_reductions(ctx, x, axes, logarithm)
    order = [*(other for other in x.memory_order() if other not in axes), *axes]
    rows, start = x.permuted(order), x.ndim - len(axes)
    out = over_rows(ctx, "norm/softmax", rows, start, {}, {}, {}, logarithm=logarithm)
    return out.permuted([order.index(other) for other in range(x.ndim)])


softmax = operator("Softmax", types=FLOATS, float64=True)(functools.partial(_softmax, False))
operator("LogSoftmax", types=FLOATS, float64=True)(functools.partial(_softmax, True))


def normalize(
    ctx: Context,
    x: View,
    scale: View | None,
    bias: View | None,
    axis: int,
    epsilon: float,
    *,
    centered: bool,
    statistics: Sequence[str] = (),
    epilogue: Epilogue = NO_EPILOGUE,
) -> list[View]:
    """The result, then the requested `statistics`: "mean" and "inverse_deviation"."""
    axis = normalize_axis(axis, x.ndim)
    row = x.shape[axis:]
    factors = {name: v for name, v in (("scale", scale), ("bias", bias)) if v is not None}
    is_inline = all(
        v.ndim <= x.ndim and broadcast_shapes(v.shape, row)[-len(row) :] == row
        and math.prod(v.shape[: -len(row)]) == 1 and v.data is not x.data and v.dtype in FLOATS
        for v in factors.values()
    )  # fmt: skip
    if not is_inline or not _suits_teams(ctx, x, math.prod(row)):
        mean, variance = mean_and_variance(ctx, x, range(axis, x.ndim), centered=centered)
        inverse = inverse_deviation(ctx, variance, epsilon) if statistics else variance
        out = epilogue.finish(ctx, standardize(ctx, x, mean, variance, epsilon, scale, bias))
        return [out, *(mean if name == "mean" and mean else inverse for name in statistics)]
    shared = {
        name: dense(ctx, reshape(ctx, v, v.shape[-len(row) :]).broadcast(row))
        for name, v in factors.items()
    }
    columns = {name: ctx.empty((*x.shape[:axis], *[1] * len(row)), FLOAT32) for name in statistics}
    params, (inline, rest) = {"epsilon": float(epsilon)}, _by_rows(epilogue, x, axis)
    out = over_rows(
        ctx, "norm/layer_norm", x, axis, shared, columns, params, inline, centered=centered
    )
    return [rest.finish(ctx, out), *columns.values()]


def _by_rows(epilogue: Epilogue, x: View, axis: int) -> tuple[Epilogue, Epilogue]:
    """As `Epilogue.split`, for `over_rows`."""
    if not epilogue.formula.instructions:
        return epilogue, epilogue
    matrix = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
    inline, rest = NO_EPILOGUE.split(epilogue, x.shape, x.dtype)
    rows = tuple(m for v in inline.operands if (m := v.broadcast(x.shape).try_reshape(matrix)))
    fits = len(rows) == len(inline.operands)
    return (Epilogue(inline.formula, rows), rest) if fits else (NO_EPILOGUE, epilogue)


def _as_type(ctx: Context, x: View, dtype: DType) -> View:
    return x if x.dtype == dtype else evaluate(ctx, cast_formula(dtype), x)


@operator("LayerNormalization", types=FLOATS, float64=True)
def layer_normalization(
    ctx: Context,
    x: View,
    scale: View,
    bias: View | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[View]:
    wanted = ("mean", "inverse_deviation")[: ctx.output_count - 1]
    out, *found = normalize(ctx, x, scale, bias, axis, epsilon, centered=True, statistics=wanted)
    return [out, *(_as_type(ctx, view, element_type(stash_type, FLOAT32)) for view in found)]


@operator("RMSNormalization", types=FLOATS, float64=True)
def rms_normalization(
    ctx: Context,
    x: View,
    scale: View,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> View:
    # The result has the type of the scale.
    x = _as_type(ctx, x, scale.dtype) if scale.dtype.itemsize > x.dtype.itemsize else x
    (out,) = normalize(ctx, x, scale, None, axis, epsilon, centered=False)
    return _as_type(ctx, out, scale.dtype)


@operator("Normalization", domain=FUSED, types=FLOATS, float64=True)
def fused_normalization(
    ctx: Context,
    x: View,
    scale: View | None = None,
    bias: View | None = None,
    *extras: View,
    axes: Sequence[int],
    epsilon: float,
    centered: bool,
    epilogue: Formula = IDENTITY,
) -> View:
    axes, after = sorted({normalize_axis(a, x.ndim) for a in axes}), Epilogue(epilogue, extras)
    ctx.overwritable -= {view.data for view in extras}
    shapes = (view.shape for view in (x, scale, bias, *extras) if view)
    if broadcast_shapes((1,) * epilogue.rank, *shapes) != x.shape:
        # They were separate layers, so they may broadcast the result.
        out = fused_normalization(ctx, x, axes=axes, epsilon=epsilon, centered=centered)
        out = apply(ctx, "Mul", out, scale) if scale else out
        return after.finish(ctx, apply(ctx, "Add", out, bias) if bias else out)
    if 1 not in (x.strides[axis] for axis in axes):
        # As for a softmax, reductions cost less than transposing there and back.
        mean, variance = mean_and_variance(ctx, x, axes, centered=centered)
        return after.finish(ctx, standardize(ctx, x, mean, variance, epsilon, scale, bias))
    order = [*(other for other in range(x.ndim) if other not in axes), *axes]

    def turned(view: View) -> View:
        return view.broadcast((*[1] * (x.ndim - view.ndim), *view.shape)).permuted(order)

    factors = scale and turned(scale), bias and turned(bias)
    after = Epilogue(epilogue, tuple(map(turned, extras)))
    (out,) = normalize(
        ctx, turned(x), *factors, -len(axes), epsilon, centered=centered, epilogue=after
    )
    return out.permuted([order.index(axis) for axis in range(x.ndim)])


def _relative_power(writer: Writer, x: Term, position: Term, largest: Term, *, p: int) -> Term:
    ratio = writer.apply("Div", writer.apply("Abs", x), _usable_divisor(writer, largest))
    return writer.apply("Pow", ratio, writer.like(ratio, p))


def _usable_divisor(writer: Writer, x: Term) -> Term:
    is_zero = writer.apply("Equal", x, writer.like(x, 0))
    is_unusable = writer.apply("Or", is_zero, writer.apply("IsInf", x))
    return writer.apply("Where", is_unusable, writer.like(x, 1), x)


def _unit(writer: Writer, x: Term, largest: Term, total: Term, *, p: int) -> Term:
    # The total is at least 1, unless all values are 0.
    total = writer.apply("Max", total, writer.like(total, 1))
    ratio = writer.apply("Div", x, _usable_divisor(writer, largest))
    return writer.apply("Div", ratio, total if p == 1 else writer.apply("Sqrt", total))


@operator("LpNormalization", types=FLOATS, float64=True)
def lp_normalization(ctx: Context, x: View, *, axis: int = -1, p: int = 2) -> View:
    if p not in (1, 2):
        raise InputError(f"its p must be 1 or 2, and is {p}")
    axes = [normalize_axis(axis, x.ndim)]
    # Relative to the largest value, no square overflows or vanishes.
    largest = reduce(ctx, Reduction("Max", Formula.over("Abs", 1)), x, axes)
    powers = Reduction("Add", Formula.over(_relative_power, 3, p=p))
    total = reduce(ctx, powers, x, axes, center=largest, dtype=widened(x.dtype))
    return evaluate(ctx, Formula.over(_unit, 3, p=p), x, largest, total, in_place=True)
