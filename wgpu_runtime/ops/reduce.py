"""Reductions: a formula on each element, an associative operator, and a formula on the total."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from wgpu_runtime.dtypes import BOOL, COMPUTABLE, FLOAT32, FLOATS, NUMBERS, DType
from wgpu_runtime.gpu.kernel import Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.formula import IDENTITY, Formula, Input, Scalar, Step, compile_formula
from wgpu_runtime.ops.mapping import evaluate, evaluate_into
from wgpu_runtime.ops.movement import Integers, distinct_axes
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.teams import ITEMS_PER_THREAD, Team, choose_team
from wgpu_runtime.ops.view import View, coalesce, halves, widest_axis
from wgpu_runtime.sizes import ceil_div


class Reduction(NamedTuple):
    combine: str
    before: Formula = IDENTITY
    after: Formula = IDENTITY


_SQUARE = Formula.of("Mul", Input(0), Input(0))
_REDUCTIONS = {
    "ReduceSum": (Reduction("Add"), NUMBERS),
    "ReduceProd": (Reduction("Mul"), NUMBERS),
    "ReduceMax": (Reduction("Max"), COMPUTABLE),
    "ReduceMin": (Reduction("Min"), COMPUTABLE),
    "ReduceSumSquare": (Reduction("Add", _SQUARE), NUMBERS),
    "ReduceL1": (Reduction("Add", Formula.of("Abs", Input(0))), NUMBERS),
    "ReduceL2": (Reduction("Add", _SQUARE, Formula.of("Sqrt", Input(0))), FLOATS),
    "ReduceLogSum": (Reduction("Add", after=Formula.of("Log", Input(0))), FLOATS),
}


def _neutral(combine: str, dtype: DType) -> Any:
    if combine in ("Add", "Mul") or dtype == BOOL:
        return int(combine in ("Mul", "Min"))
    low, high = (
        (-math.inf, math.inf) if dtype in FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return low if combine == "Max" else high


def reduce(
    ctx: Context, reduction: Reduction, x: View, axes: Sequence[int], keepdims: bool = True
) -> View:
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    reduced = [axis for axis in x.memory_order() if axis in axes]
    out = ctx.empty([x.shape[axis] for axis in kept], x.dtype)
    if not x.size:
        neutral = Formula.of("Sum", Scalar.of(_neutral(reduction.combine, x.dtype), x.dtype))
        evaluate_into(ctx, neutral.then(reduction.after), [], out)
    else:
        rows, flat = coalesce([x.permuted(kept + reduced), out], len(kept))
        inner = coalesce([rows.restrided(rows.shape[flat.ndim :], rows.strides[flat.ndim :])])[0]
        x = rows.restrided(flat.shape + inner.shape, rows.strides[: flat.ndim] + inner.strides)
        _reduce(ctx, reduction, x, flat)
    for axis in sorted(axes) if keepdims else ():
        out = out.unsqueezed(axis)
    return out


def mean_of(ctx: Context, x: View, axes: Sequence[int], keepdims: bool = True) -> View:
    count = math.prod(x.shape[axis] for axis in axes)
    divisor = Scalar.of(count, FLOAT32 if x.dtype in FLOATS else x.dtype)
    return reduce(
        ctx, Reduction("Add", after=Formula.of("Div", Input(0), divisor)), x, axes, keepdims
    )


def _reduce(ctx: Context, reduction: Reduction, x: View, out: View) -> None:
    """The leading axes of `x` are those of `out`; the rest are reduced."""
    kept, limit = out.ndim, ctx.target.max_span
    too_large = max(x.span_bytes, out.span_bytes) > limit
    axis = widest_axis(x if x.span_bytes > limit else out)
    if too_large and axis < kept:
        for start, count in halves(x.shape[axis]):
            _reduce(ctx, reduction, x.sliced(axis, start, count), out.sliced(axis, start, count))
        return
    lanes = 4 if x.shape[-1] % 4 == 0 and x.has_vectors() else 1
    items = math.prod(x.shape[kept:]) // lanes
    # Where neighbouring outputs read neighbouring elements, a thread for each reads best.
    in_columns = x.strides[kept - 1] == 1 and out.size >= 64 and items <= 64
    team = Team(1, 64) if in_columns else choose_team(ctx.target, items)
    chunks = 2 if too_large else ceil_div(items, team.size * ITEMS_PER_THREAD // 16)
    if chunks == 1 or (not too_large and team.size == 1):
        _dispatch(ctx, reduction, x, out.unsqueezed(kept), lanes, team)
        return
    partial = ctx.empty((*out.shape, chunks), FLOAT32 if x.dtype in FLOATS else x.dtype)
    first_stage = reduction._replace(after=IDENTITY)
    if too_large:
        for index, (start, count) in enumerate(halves(x.shape[axis])):
            column = partial.sliced(kept, index, 1).permuted(range(kept))
            _reduce(ctx, first_stage, x.sliced(axis, start, count), column)
    else:
        _dispatch(ctx, first_stage, x, partial, lanes, team)
    _reduce(ctx, reduction._replace(before=IDENTITY), partial, out)


def _dispatch(
    ctx: Context, reduction: Reduction, x: View, out: View, lanes: int, team: Team
) -> None:
    """The last axis of `out` counts the chunks into which each row is cut."""
    kept = out.ndim - 1
    dtype = FLOAT32 if x.dtype in FLOATS else x.dtype
    inner = (*x.shape[kept:-1], x.shape[-1] // lanes)
    strides = (*(stride // lanes for stride in x.strides[:-1]), x.strides[-1])
    neutral = Formula(0, (Step("Sum", (Scalar.of(_neutral(reduction.combine, dtype), dtype),)),))
    formulas = {
        "neutral": compile_formula(neutral, (), "neutral"),
        "before": compile_formula(reduction.before, (dtype,), "before"),
        "combine": compile_formula(Formula.of(reduction.combine, Input(0), Input(1)), (dtype,) * 2),
        "after": compile_formula(reduction.after, (dtype,), "after"),
    }
    params: dict[str, Param] = {
        "rows": out.size,
        "outer": out.shape,
        "outer_strides": (*strides[:kept], 0),
        "y_strides": out.strides,
        "inner": inner,
        "inner_strides": strides[kept:],
        "items": math.prod(inner),
        "chunk": ceil_div(math.prod(inner), out.shape[-1]),
    }
    for formula in formulas.values():
        params.update(formula.params)
    ctx.dispatch(
        "reduce/reduce",
        team.groups(out.size),
        {"x": x},
        {"y": out},
        params,
        vectors=("x",) if lanes == 4 else (),
        team=team,
        formulas=tuple((name, formula.code) for name, formula in formulas.items()),
    )


def chosen_axes(x: View, axes: Integers | None, noop_with_empty_axes: int) -> list[int]:
    if axes is not None and np.size(axes):
        return distinct_axes(axes, x.ndim)
    return [] if noop_with_empty_axes else list(range(x.ndim))


def _reduce_operator(
    reduction: Reduction,
    ctx: Context,
    x: View,
    axes: Integers | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> View:
    if chosen := chosen_axes(x, axes, noop_with_empty_axes):
        return reduce(ctx, reduction, x, chosen, bool(keepdims))
    return evaluate(ctx, reduction.before.then(reduction.after), x)


for _op_type, (_reduction, _types) in _REDUCTIONS.items():
    operator(_op_type, types=_types, host=["axes"])(functools.partial(_reduce_operator, _reduction))


@operator("ReduceMean", types={t for t in NUMBERS if t in FLOATS or t.itemsize >= 4}, host=["axes"])
def reduce_mean(
    ctx: Context,
    x: View,
    axes: Integers | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> View:
    chosen = chosen_axes(x, axes, noop_with_empty_axes)
    return mean_of(ctx, x, chosen, bool(keepdims)) if chosen else x


@operator("GlobalAveragePool", types=FLOATS)
def global_average_pool(ctx: Context, x: View) -> View:
    return mean_of(ctx, x, range(2, x.ndim))


@operator("GlobalMaxPool", types=FLOATS)
def global_max_pool(ctx: Context, x: View) -> View:
    return reduce(ctx, Reduction("Max"), x, range(2, x.ndim))
