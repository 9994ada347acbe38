"""Softmax and the normalisations."""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence

from wgpu_runtime.dtypes import FLOAT32, FLOATS, DType
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph.layer import Layer
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.formula import Formula, Input, Result, Scalar, Step
from wgpu_runtime.ops.mapping import apply, dense, evaluate, reshape
from wgpu_runtime.ops.registry import FUSED, operator
from wgpu_runtime.ops.teams import choose_team
from wgpu_runtime.ops.view import View, broadcast_shapes, normalize_axis, pieces
from wgpu_runtime.sizes import ceil_div


def over_rows(
    ctx: Context,
    template: str,
    x: View,
    axis: int,
    shared: Mapping[str, View],
    statistics: Mapping[str, View],
    params: Mapping[str, float],
    **constants: Hashable,
) -> View:
    """Run a kernel that makes up to three passes over each row: the axes from `axis` on.

    `shared` operands have the length of a row, and `statistics` get one value for each row.
    """
    shape = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
    rows = dense(ctx, x)
    reusable = rows.offset == 0 and (rows.data is not x.data or ctx.may_overwrite(x))
    reusable &= all(view.data is not rows.data for view in shared.values())
    out = rows if reusable else ctx.empty(x.shape, x.dtype)
    if not x.size:
        return out
    lanes = 4 if shape[1] % 4 == 0 else 1
    items = shape[1] // lanes
    team = choose_team(ctx.target, items)
    ctx.check_rounds(3 * ceil_div(items, team.size))
    matrices = [reshape(ctx, view, shape) for view in (rows, out)]
    matrices += [reshape(ctx, view, (shape[0], 1)) for view in statistics.values()]
    for source, target, *columns in pieces(matrices, ctx.target.max_span, axes=1):
        ctx.dispatch(
            template,
            team.groups(source.shape[0]),
            {"x": source, **shared},
            {"y": target, **dict(zip(statistics, columns, strict=True))},
            {"rows": source.shape[0], "items": items, **params},
            vectors=("x", "y", *shared) if lanes == 4 else (),
            fault=None,
            team=team,
            **constants,
        )
    return out


def _softmax(logarithm: bool, ctx: Context, x: View, *, axis: int | None = None) -> View:
    # Before opset 13, all axes from `axis` on count as one.
    is_old = ctx.opset < 13
    axis = normalize_axis((1 if is_old else -1) if axis is None else axis, x.ndim)
    run = functools.partial(over_rows, ctx, "normalize/softmax", logarithm=logarithm)
    if is_old:
        return run(x, axis, {}, {}, {})
    order = [*(other for other in range(x.ndim) if other != axis), axis]
    out = run(x.permuted(order), x.ndim - 1, {}, {}, {})
    return out.permuted([order.index(other) for other in range(x.ndim)])


softmax = operator("Softmax", types=FLOATS)(functools.partial(_softmax, False))
operator("LogSoftmax", types=FLOATS)(functools.partial(_softmax, True))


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
) -> list[View]:
    """The result, then the requested `statistics`: "mean" and "inverse_deviation"."""
    axis = normalize_axis(axis, x.ndim)
    row = x.shape[axis:]
    factors = {name: v for name, v in (("scale", scale), ("bias", bias)) if v is not None}
    # Factors that differ from row to row are rare, and get a pass of their own.
    inline = all(
        v.ndim <= x.ndim and broadcast_shapes(v.shape, row)[-len(row) :] == row
        and math.prod(v.shape[: -len(row)]) == 1 and v.data is not x.data
        for v in factors.values()
    )  # fmt: skip
    shared = {
        name: dense(ctx, reshape(ctx, v, v.shape[-len(row) :]).broadcast(row))
        for name, v in (factors.items() if inline else ())
    }
    columns = {name: ctx.empty((*x.shape[:axis], *[1] * len(row)), FLOAT32) for name in statistics}
    source = x if inline else apply(ctx, "Sum", x)
    params = {"epsilon": float(epsilon)}
    out = over_rows(
        ctx, "normalize/layer_norm", source, axis, shared, columns, params, centered=centered
    )
    for name, view in () if inline else factors.items():
        out = apply(ctx, "Mul" if name == "scale" else "Add", out, view)
    return [out, *columns.values()]


def _unusual_stash(layer: Layer, types: Sequence[DType | None]) -> str | None:
    is_usual = len(layer.outputs) == 1 or layer.attributes.get("stash_type", 1) == 1
    return None if is_usual else "no shader gives statistics in another type than float32"


@operator("LayerNormalization", types=FLOATS, check=_unusual_stash)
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
    return normalize(ctx, x, scale, bias, axis, epsilon, centered=True, statistics=wanted)


def _mixed_types(layer: Layer, types: Sequence[DType | None]) -> str | None:
    return None if types[0] == types[1] else "no shader takes a scale of another type"


@operator("RMSNormalization", types=FLOATS, check=_mixed_types)
def rms_normalization(
    ctx: Context,
    x: View,
    scale: View,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[View]:
    return normalize(ctx, x, scale, None, axis, epsilon, centered=False)


@operator("Normalization", domain=FUSED, types=FLOATS)
def fused_normalization(
    ctx: Context,
    x: View,
    scale: View | None = None,
    bias: View | None = None,
    *,
    axis: int,
    epsilon: float,
    centered: bool,
) -> list[View]:
    return normalize(ctx, x, scale, bias, axis, epsilon, centered=centered)


def is_training(layer: Layer, types: Sequence[DType | None] = ()) -> str | None:
    trains = layer.attributes.get("training_mode") or len(layer.outputs) > 1
    return "no shader runs it in training mode" if trains else None


@operator("BatchNormalization", types=FLOATS, check=is_training)
def batch_normalization(
    ctx: Context,
    x: View,
    scale: View,
    bias: View,
    mean: View,
    variance: View,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> View:
    factors = [scale, bias, mean, variance]
    expected = (x.shape[1:2] or (1,)) if spatial else x.shape[1:]
    if any(factor.shape != expected for factor in factors):
        raise InputError(f"its scale, bias, mean and variance must have the shape {expected}")
    shape = (*expected, *[1] * (x.ndim - 1 - len(expected)))
    steps = (
        Step("Sub", (Input(0), Input(3))),
        Step("Add", (Input(4), Scalar.of(epsilon, FLOAT32))),
        Step("Sqrt", (Result(1),)),
        Step("Div", (Result(0), Result(2))),
        Step("Mul", (Result(3), Input(1))),
        Step("Add", (Result(4), Input(2))),
    )
    channels = [reshape(ctx, factor, shape) for factor in factors]
    return evaluate(ctx, Formula(5, steps), x, *channels, in_place=True)
