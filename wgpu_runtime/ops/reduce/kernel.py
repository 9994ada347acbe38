"""The kernel behind all reductions: map each element, combine them, and map the total."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from wgpu_runtime.dtypes import BOOL, FLOAT32, FLOATS, INTEGERS, UINT32, DType
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.formula import IDENTITY, Formula, Input, Scalar, compile_formula
from wgpu_runtime.ops.elementwise.kernel import evaluate_into, lane_modes, vector_names
from wgpu_runtime.ops.teams import Team, choose_team
from wgpu_runtime.ops.view import View, coalesce, halves, widest_axis
from wgpu_runtime.sizes import ceil_div

#: Longer rows are cut into chunks, so that there are threads enough and sums stay accurate.
_LOADS_PER_THREAD = 64
#: With this many contiguous outputs, one thread per output gives coalesced reads.
_FEWEST_COLUMNS = 16


class Reduction(NamedTuple):
    """An associative operator, with the formulas that run before and after it."""

    combine: str
    #: Maps (element, its uint32 position along the reduced axes, the row's center).
    before: Formula = IDENTITY
    #: Maps (total, the row's center).
    after: Formula = IDENTITY
    #: Gives an element from those of the kernel's operands. See `Computed`.
    source: Formula = IDENTITY


@dataclass(slots=True, eq=False)
class Computed(View):
    """A formula's result that is never stored. Only `reduce` can read it."""

    formula: Formula = IDENTITY
    #: Broadcast to its shape.
    operands: Sequence[View] = ()


def widened(dtype: DType) -> DType:
    """The type in which values of `dtype` are computed."""
    return FLOAT32 if dtype in FLOATS else dtype


def reduce(
    ctx: Context,
    reduction: Reduction,
    x: View,
    axes: Sequence[int],
    keepdims: bool = True,
    *,
    center: View | None = None,
    dtype: DType | None = None,
) -> View:
    """Reduce `x` over `axes`. The result has the type `dtype`, or else that of `x`.

    `center` gives the formulas a value for each row, such as its mean, and has the rank of `x`.
    """
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    order = x.memory_order()
    leading = [axis for axis in order if axis in kept]
    layout = [kept.index(axis) for axis in leading]
    shape = [x.shape[axis] for axis in kept]
    out = ctx.empty(
        shape, x.dtype if dtype is None else dtype, None if ctx.prefers_dense else layout
    )
    columns = [out.permuted(layout)]
    if center is not None:
        one_each = tuple(1 if axis in axes else dim for axis, dim in enumerate(x.shape))
        columns.append(center.broadcast(one_each).permuted(leading))
    if not x.size:
        _reduce_nothing(ctx, reduction, x, columns)
    else:
        xs = x.operands if isinstance(x, Computed) else [x]
        reduction = reduction._replace(source=x.formula) if isinstance(x, Computed) else reduction
        axis_order = leading + [axis for axis in order if axis in axes]
        merged = coalesce([*(view.permuted(axis_order) for view in xs), *columns], len(kept))
        xs, columns = merged[: len(xs)], merged[len(xs) :]
        # With the reduced axes in front, those merge too.
        outer, inner = columns[0].ndim, len(axes)
        xs = coalesce([_rolled(view, outer) for view in xs], inner)
        _reduce(ctx, reduction, [_rolled(view, view.ndim - outer) for view in xs], columns)
    for axis in sorted(axes) if keepdims else ():
        out = out.unsqueezed(axis)
    return out


def _rolled(x: View, first: int) -> View:
    return x.permuted([*range(first, x.ndim), *range(first)])


def _input_types(
    reduction: Reduction, xs: Sequence[View], columns: Sequence[View]
) -> tuple[DType, ...]:
    element = compile_formula(reduction.source, tuple(x.dtype for x in xs), "source").dtype
    return widened(element), UINT32, *(widened(center.dtype) for center in columns[1:])


def _total_type(reduction: Reduction, xs: Sequence[View], columns: Sequence[View]) -> DType:
    types = _input_types(reduction, xs, columns)
    return widened(compile_formula(reduction.before, types, "before").dtype)


def _neutral(combine: str, dtype: DType) -> Formula:
    value: Any = int(combine in ("Mul", "Min"))
    if combine in ("Max", "Min") and dtype != BOOL:
        limits = np.iinfo(dtype) if dtype in INTEGERS else None
        low, high = (limits.min, limits.max) if limits else (-math.inf, math.inf)
        value = low if combine == "Max" else high
    return Formula.of("Sum", Scalar.of(value, dtype))


def _reduce_nothing(ctx: Context, reduction: Reduction, x: View, columns: Sequence[View]) -> None:
    neutral = _neutral(reduction.combine, _total_type(reduction, [x], columns))
    evaluate_into(ctx, neutral.then(reduction.after), columns[1:], columns[0])


def _reduce(
    ctx: Context, reduction: Reduction, xs: Sequence[View], columns: Sequence[View], first: int = 0
) -> None:
    """Reduce the trailing axes of the operands `xs`, in two stages if their rows are long.

    `columns` are the result and any centers, whose axes are the leading ones of `xs`. `first` is
    the position at which the rows start.
    """
    out, *centers = columns
    kept, x = out.ndim, max(xs, key=lambda view: view.distinct_bytes)
    largest = max(*xs, *columns, key=lambda view: view.span_bytes)
    too_large = largest.span_bytes > ctx.target.max_span
    axis = widest_axis(largest)
    if too_large and axis < kept:
        for start, count in halves(x.shape[axis]):
            parts = [view.sliced(axis, start, count) for view in (*xs, *columns)]
            _reduce(ctx, reduction, parts[: len(xs)], parts[len(xs) :], first)
        return
    lanes = 4 if x.shape[-1] % 4 == 0 and x.has_vectors() else 1
    items = math.prod(x.shape[kept:]) // lanes
    in_columns = x.strides[kept - 1] == 1 and x.shape[kept - 1] >= _FEWEST_COLUMNS
    team = Team(1, 64) if in_columns else choose_team(ctx.target, items)
    chunks = ceil_div(items, team.size * _LOADS_PER_THREAD) if in_columns or team.size > 1 else 1
    chunk_axis = 0 if in_columns and not too_large else kept
    if chunks == 1 and not too_large:
        whole = [view.unsqueezed(chunk_axis) for view in columns]
        _dispatch(ctx, reduction, xs, whole, lanes, team, chunk_axis, first)
        return
    shape = (*out.shape[:chunk_axis], 2 if too_large else chunks, *out.shape[chunk_axis:])
    partial = ctx.empty(shape, _total_type(reduction, xs, columns))
    by_row = partial.permuted([*(a for a in range(kept + 1) if a != chunk_axis), chunk_axis])
    first_stage = reduction._replace(after=IDENTITY)
    if too_large:
        for index, (start, count) in enumerate(halves(x.shape[axis])):
            column = by_row.sliced(kept, index, 1).permuted(range(kept))
            parts = [view.sliced(axis, start, count) for view in xs]
            _reduce(ctx, first_stage, parts, [column, *centers], first + start)
    else:
        repeated = [view.unsqueezed(chunk_axis) for view in centers]
        _dispatch(ctx, first_stage, xs, [partial, *repeated], lanes, team, chunk_axis, first)
    _reduce(ctx, reduction._replace(before=IDENTITY, source=IDENTITY), [by_row], columns)


def _dispatch(
    ctx: Context,
    reduction: Reduction,
    xs: Sequence[View],
    columns: Sequence[View],
    lanes: int,
    team: Team,
    chunk_axis: int,
    first: int,
) -> None:
    """One stage. `columns` have an extra axis here, over the chunks into which each row is cut."""
    out, *centers = columns
    kept = out.ndim - 1
    inner = (*xs[0].shape[kept:-1], xs[0].shape[-1] // lanes)
    types, total = _input_types(reduction, xs, columns), _total_type(reduction, xs, columns)
    formulas = {
        "source": compile_formula(reduction.source, tuple(x.dtype for x in xs), "source"),
        "neutral": compile_formula(_neutral(reduction.combine, total), (), "neutral"),
        "before": compile_formula(reduction.before, types, "before"),
        "combine": compile_formula(Formula.of(reduction.combine, Input(0), Input(1)), (total,) * 2),
        "after": compile_formula(reduction.after, (total, *types[2:]), "after"),
    }
    params: dict[str, Param] = {
        "rows": out.size,
        "outer": out.shape,
        "y_strides": out.strides,
        "inner": inner,
        "items": math.prod(inner),
        "chunk": ceil_div(math.prod(inner), out.shape[chunk_axis]),
        "first": first,
    }
    reads = {f"x{index}": x for index, x in enumerate(xs)}
    modes = lane_modes(reads, lanes=lanes)
    for name, x in reads.items():
        params[f"{name}_outer"] = (*x.strides[:chunk_axis], 0, *x.strides[chunk_axis:kept])
        params[f"{name}_inner"] = (*x.strides[kept:-1], x.strides[-1] * lanes)
        params[f"{name}_step"] = x.strides[-1]
    if centers:
        reads["center"], params["center_strides"] = centers[0], centers[0].strides
    for formula in formulas.values():
        params.update(formula.params)
    ctx.dispatch(
        "reduce/reduce",
        team.groups(out.size),
        reads,
        {"y": out},
        params,
        vectors=vector_names(modes),
        flops=xs[0].size,
        modes=modes,
        lanes=lanes,
        team=team,
        chunk_axis=chunk_axis,
        formulas=tuple((name, formula.code) for name, formula in formulas.items()),
    )
