"""Resize and Upsample, at any rank and along any axes. They preserve a channels-last layout."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wgpu_runtime.dtypes import (
    COMPUTABLE,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INTEGERS,
    STORABLE,
    UINT64,
    Array,
    DType,
)
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.gpu import Param
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.casts import cast_formula, convert
from wgpu_runtime.ops.elementwise.formula import Formula, Term, Writer
from wgpu_runtime.ops.elementwise.kernel import THREADS, as_bits, copy_into, evaluate
from wgpu_runtime.ops.image.resampling import Axis, Sampling, Taps
from wgpu_runtime.ops.index.movement import distinct_axes, integers, kept_order
from wgpu_runtime.ops.linalg.exact_products import BEYOND_FLOAT32
from wgpu_runtime.ops.reals import NO_FLOAT64, real_type, require_float64
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View, halves, widest_axis
from wgpu_runtime.sizes import ceil_div

#: Several axes are resized in one pass while an output needs at most this many taps.
_MOST_TAPS = 16
#: The host builds a table with a row for each position of a resized axis.
_LONGEST_AXIS = 1 << 26
_MOST_UNROLLED = 4
#: The types that float32 holds exactly.
_BLENDABLE = COMPUTABLE - BEYOND_FLOAT32


def _cannot_blend(layer: Layer, types: Sequence[DType | None]) -> str | None:
    blends = layer.attributes.get("mode", "nearest") != "nearest"
    if not blends or types[0] is None or types[0] in _BLENDABLE:
        return None
    return NO_FLOAT64 if types[0] in BEYOND_FLOAT32 else f"no shader interpolates {types[0]}"


@operator("Upsample", types=STORABLE, host=["scales"], check=_cannot_blend)
def upsample(ctx: Context, x: View, scales: Array, *, mode: str = "nearest") -> View:
    return resample(ctx, x, *resampling_of(9, x, scales, mode=mode))


def resampling_of(
    opset: int,
    x: View,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> tuple[dict[int, Axis], Sampling, float | None]:
    """The axes that change, how they are sampled, and the value for what lies outside."""
    if opset < 11:  # There the second input is the scales.
        roi, scales = None, scales if roi is None else roi
        coordinate_transformation_mode, nearest_mode = "asymmetric", "legacy"
    chosen = distinct_axes(axes or range(x.ndim), x.ndim)
    plan = _plan(x, chosen, scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    if crops and roi is not None and roi.size:
        if roi.size != 2 * len(chosen):
            raise InputError(f"its roi must hold a start and an end for each of the axes {chosen}")
        for axis, start, end in zip(chosen, *roi.astype(FLOAT64).reshape(2, -1), strict=True):
            plan[axis] = plan[axis]._replace(start=start, end=end)
    filtering = bool(antialias), cubic_coeff_a, bool(exclude_outside)
    sampling = Sampling(mode, coordinate_transformation_mode, nearest_mode, *filtering)
    # Scales that change no length change no value either, as in ONNX Runtime and PyTorch.
    is_same = not crops and all(axis.resized == axis.length for axis in plan.values())
    changed = {at: axis for at, axis in plan.items() if not (is_same or axis.is_kept)}
    return changed, sampling, extrapolation_value if crops else None


@operator("Resize", types=STORABLE, host=["roi", "scales", "sizes"], check=_cannot_blend)
@functools.wraps(resampling_of, ())  # It takes the same inputs and attributes.
def resize(ctx: Context, x: View, *inputs: Array | None, **attributes: Any) -> View:
    return resample(ctx, x, *resampling_of(ctx.opset, x, *inputs, **attributes))


def _plan(
    x: View, axes: Sequence[int], scales: Array | None, sizes: Array | None, policy: str
) -> dict[int, Axis]:
    given = [values for values in (scales, sizes) if values is not None and np.size(values)]
    if len(given) != 1 or np.size(given[0]) != len(axes):
        raise InputError(f"it needs either scales or sizes, one for each of the axes {list(axes)}")
    real = FLOAT64 if x.dtype in BEYOND_FLOAT32 else FLOAT32
    lengths = np.array([x.shape[axis] for axis in axes], FLOAT32)
    if given[0] is scales:
        factors = np.ravel(np.asarray(scales, FLOAT32))
        if not (np.isfinite(factors) & (factors > 0)).all():
            raise InputError(f"its scales {factors.tolist()} must be positive")
        resized = integers(np.minimum(factors, 2.0**40) * lengths)
    else:
        resized = integers(given[0])
        if any(n < 0 or (n and not length) for n, length in zip(resized, lengths, strict=True)):
            raise InputError(f"it cannot give the sizes {resized}")
        factors = np.array(resized, real) / np.maximum(lengths, 1)
        if policy in ("not_larger", "not_smaller"):
            factors[:] = factors.min() if policy == "not_larger" else factors.max()
            resized = integers(factors.astype(FLOAT32) * lengths + 0.5)
        elif policy != "stretch":
            raise InputError(f"there is no keep_aspect_ratio_policy {policy!r}")
    for axis, count in zip(axes, resized, strict=True):
        if count > max(x.shape[axis], _LONGEST_AXIS):
            raise UnsupportedError(
                f"it would stretch an axis to {count:,}, and the limit is {_LONGEST_AXIS:,}"
            )
    return {
        axis: Axis(x.shape[axis], count, factor)
        for axis, count, factor in zip(axes, resized, factors.astype(real), strict=True)
    }


def resample(
    ctx: Context, x: View, plan: Mapping[int, Axis], sampling: Sampling, outside: float | None
) -> View:
    shape = list(x.shape)
    for axis, along in plan.items():
        shape[axis] = len(along.part) if along.part else along.resized
    if not math.prod(shape):
        return ctx.empty(shape, x.dtype)
    if not plan:
        return x
    # The axes that shrink most go first, which leaves later passes less to do.
    taps = {axis: sampling.taps(plan[axis]) for axis in sorted(plan, key=lambda a: plan[a].scale)}
    if sampling.mode != "nearest" and x.dtype in BEYOND_FLOAT32:
        require_float64(ctx, FLOAT64)
        if x.dtype != FLOAT64:
            wide = resample(ctx, evaluate(ctx, cast_formula(FLOAT64), x), plan, sampling, outside)
            return evaluate(ctx, Formula.over(_saturated, 1, to=x.dtype), wide)
    order = kept_order(ctx, x)
    out = ctx.empty(shape, x.dtype, order)
    if all(along.repeats(x.shape[axis]) for axis, along in taps.items()):
        _repeat(ctx, x, out)
    elif sampling.mode == "nearest":
        _sample(ctx, as_bits(x), as_bits(out), taps, _words(outside, x.dtype, is_raw=True))
    else:
        while len(taps) > 1 and math.prod(along.width for along in taps.values()) > _MOST_TAPS:
            axis = next(iter(taps))
            dims = (*x.shape[:axis], shape[axis], *x.shape[axis + 1 :])
            source, x = x, ctx.empty(dims, real_type(x.dtype), order)
            _sample(ctx, source, x, {axis: taps.pop(axis)}, _words(outside, x.dtype))
        _sample(ctx, x, out, taps, _words(outside, out.dtype))
    return out


def _saturated(writer: Writer, x: Term, *, to: DType) -> Term:
    """The nearest integer of the type `to`."""
    limits, rounded = np.iinfo(to), writer.apply("Round", x)
    whole = convert(writer, rounded, to)
    for limit, comparison in ((limits.min, "LessOrEqual"), (limits.max, "GreaterOrEqual")):
        is_beyond = writer.apply(comparison, rounded, writer.like(x, float(limit)))
        whole = writer.apply("Where", is_beyond, writer.scalar(limit, to), whole)
    return whole


def _words(value: float | None, dtype: DType, is_raw: bool = False) -> tuple[int, int] | None:
    """The bits of `value` as two u32: as a shader holds `dtype`, or as stored if `is_raw`."""
    if value is None:
        return None
    if dtype in INTEGERS:
        value = min(max(round(value), np.iinfo(dtype).min), np.iinfo(dtype).max)
    element: Any = np.asarray(value).astype(dtype)
    if not is_raw and dtype != FLOAT64:
        element = element.astype(FLOAT32 if dtype in FLOATS else np.int32)
    bits = int.from_bytes(element.tobytes(), "little")
    return bits, bits >> 32


def _repeat(ctx: Context, x: View, out: View) -> None:
    """Upsampling by whole factors needs no table: it is a broadcast."""
    shape, sources, targets = [], [], []
    for dim, resized, source, target in zip(
        x.shape, out.shape, x.strides, out.strides, strict=True
    ):
        shape += [dim, resized // dim]
        sources += [source, 0]
        targets += [target * (resized // dim), target]
    copy_into(ctx, x.restrided(shape, sources), out.restrided(shape, targets))


def _sample(
    ctx: Context, x: View, out: View, taps: Mapping[int, Taps], outside: tuple[int, int] | None
) -> None:
    """Cuts the result until it, the part of `x` that it reads and the table fit a binding."""
    largest, limit = max(x, out, key=lambda view: view.span_bytes), ctx.target.max_span
    lengths = [
        1 if count == 1 else dim for count, dim in zip(out.shape, largest.shape, strict=True)
    ]
    axis = widest_axis(largest.restrided(lengths, largest.strides))
    is_long = 2 * sum(along.weights.nbytes for along in taps.values()) > limit
    axis = max(taps, key=lambda at: taps[at].positions.size) if is_long else axis
    if (largest.span_bytes <= limit and not is_long) or out.shape[axis] == 1:
        _dispatch(ctx, x, out, taps, outside)
        return
    for start, count in halves(out.shape[axis]):
        first, length, part = start, count, dict(taps)
        if axis in taps:
            positions, weights = (table[start : start + count] for table in taps[axis])
            first, length = int(positions.min()), int(np.ptp(positions)) + 1
            part[axis] = Taps(positions - first, weights)
        _sample(ctx, x.sliced(axis, first, length), out.sliced(axis, start, count), part, outside)


def _table(taps: Taps, stride: int) -> Array:
    """An offset and the bits of a weight for each tap, in integers as wide as the weights."""
    words = np.dtype(f"u{taps.weights.itemsize}")
    return np.stack([(taps.positions * stride).astype(words), taps.weights.view(words)], -1).ravel()


def _dispatch(
    ctx: Context, x: View, out: View, taps: Mapping[int, Taps], outside: tuple[int, int] | None
) -> None:
    order = out.memory_order()
    last = order[-1]
    in_vectors = last not in taps and x.has_vectors(last) and out.has_vectors(last)
    lanes = 4 if in_vectors and out.shape[last] % 4 == 0 else 1
    x_strides, y_strides = (
        [s if axis == last else s // lanes for axis, s in enumerate(view.strides)]
        for view in (x, out)
    )
    resized = [axis for axis in order if axis in taps]
    tables = [_table(taps[axis], x_strides[axis]) for axis in resized]
    widths = tuple(taps[axis].width for axis in resized)
    ctx.check_rounds(math.prod(widths))
    params: dict[str, Param] = {
        "count": out.size // lanes,
        "shape": (*(out.shape[axis] for axis in order[:-1]), out.shape[last] // lanes),
        "x_strides": tuple(0 if axis in taps else x_strides[axis] for axis in order),
        "y_strides": tuple(y_strides[axis] for axis in order),
        "starts": tuple(sum(t.size for t in tables[:n]) // 2 for n in range(len(tables))),
        "widths": widths,
        **({} if outside is None else {"outside": outside}),
    }
    ctx.dispatch(
        "image/resize",
        ceil_div(out.size // lanes, THREADS),
        {"x": x, "table": ctx.upload(np.concatenate(tables).view(UINT64))},
        {"y": out},
        params,
        vectors=("x", "y") if lanes == 4 else (),
        flops=2 * out.size * math.prod(widths) if max(widths) > 1 else 0,
        axes=tuple(order.index(axis) for axis in resized),
        taps=tuple(width if width <= _MOST_UNROLLED else 0 for width in widths),
        is_nearest=max(widths) == 1,
    )
