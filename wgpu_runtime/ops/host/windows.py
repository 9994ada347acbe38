"""Pooling, ConvTranspose and Resize on the host, with the geometry that the kernels use.

`onnx.reference` pads, numbers or rounds these differently from ONNX Runtime.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from wgpu_runtime.dtypes import FLOAT32, FLOAT64, INT64, Array, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.conv.windows import SlidingWindow, make_window, transposed_window
from wgpu_runtime.ops.host.evaluator import replaces_reference, widened
from wgpu_runtime.ops.image.resampling import Sampling
from wgpu_runtime.ops.image.resize import _plan
from wgpu_runtime.ops.index.movement import distinct_axes, integers
from wgpu_runtime.ops.view import dense_strides


def _geometry(layer: Layer) -> tuple[Any, Any, Any, str]:
    get = layer.attributes.get
    return get("strides"), get("dilations"), get("pads"), get("auto_pad", "NOTSET")


def _taps(window: SlidingWindow, counts: Shape) -> Iterator[tuple[Shape, tuple[Array, ...]]]:
    """Each kernel offset, with the pixel that it covers in each of a grid of `counts` windows."""
    for tap in np.ndindex(window.kernel):
        axes = zip(counts, window.strides, tap, window.dilations, window.pads_before, strict=True)
        yield tap, np.ix_(*(np.arange(n) * step + k * gap - pad for n, step, k, gap, pad in axes))


def _within(positions: Sequence[Array], low: Sequence[int], high: Sequence[int]) -> Array:
    inside = np.ones((), bool)
    for at, start, end in zip(positions, low, high, strict=True):
        inside = inside & (at >= start) & (at < end)
    return inside


def _pooled(layer: Layer, x: Any) -> Iterator[tuple[Array, Array, Array, tuple[Array, ...]]]:
    """For each kernel offset: values, masks of the image and the padded image, and coordinates."""
    get, size = layer.attributes.get, x.shape[2:]
    window = make_window(x, get("kernel_shape", ()), *_geometry(layer), get("ceil_mode", 0))
    padded = [-pad for pad in window.pads_before], np.add(size, window.pads_after).tolist()
    for _, at in _taps(window, window.output):
        values = x[(..., *(each.clip(0, dim - 1) for each, dim in zip(at, size, strict=True)))]
        yield values, _within(at, [0] * len(size), size), _within(at, *padded), at


@replaces_reference("MaxPool")
def max_pool(layer: Layer, x: Array) -> list[Array]:
    order = (0, 1, *range(x.ndim - 1, 1, -1)) if layer.attributes.get("storage_order") else None
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * (x.ndim - 2))
    best = np.array(np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf, x.dtype)
    indices, strides = np.array(-1, INT64), dense_strides(x.shape, order)
    for values, inside, _, at in _pooled(layer, x):
        wins = inside & ((indices < 0) | (values > best) | ((values != values) & (best == best)))
        number = planes * strides[1] + sum(a * s for a, s in zip(at, strides[2:], strict=True))
        best, indices = np.where(wins, values, best), np.where(wins, number, indices)
    return [best, indices]


@replaces_reference("AveragePool")
def average_pool(layer: Layer, x: Array) -> list[Array]:
    total, count = np.zeros((), FLOAT32), np.zeros((), FLOAT32)
    for values, inside, padded, _ in _pooled(layer, widened(x)):
        total = total + np.where(inside, values, 0)
        count = count + (padded if layer.attributes.get("count_include_pad") else inside)
    return [(total / np.maximum(count, 1)).astype(x.dtype)]


@replaces_reference("LpPool")
def lp_pool(layer: Layer, x: Array) -> list[Array]:
    p, taps = layer.attributes.get("p", 2), _pooled(layer, widened(x))
    total = sum(np.where(inside, np.abs(values) ** p, 0) for values, inside, _, _ in taps)
    return [np.power(total, 1 / p).astype(x.dtype)]


@replaces_reference("MaxUnpool")
def max_unpool(layer: Layer, x: Any, indices: Array, shape: Array | None = None) -> list[Array]:
    window = transposed_window(x, layer.attributes["kernel_shape"], *_geometry(layer))
    out = np.zeros((*x.shape[:2], *window.output) if shape is None else integers(shape), x.dtype)
    if ((indices < 0) | (indices >= out.size)).any():
        raise InputError("an index is out of range")
    out.reshape(-1)[indices] = x
    return [out]


@replaces_reference("ConvTranspose")
def conv_transpose(layer: Layer, x: Any, w: Array, bias: Array | None = None) -> list[Array]:
    get, size = layer.attributes.get, x.shape[2:]
    ends, groups = (get("output_padding"), get("output_shape")), get("group", 1)
    window = transposed_window(x, w.shape[2:], *_geometry(layer), *ends)
    inputs = widened(x).reshape(len(x), groups, len(w) // groups, math.prod(size))
    filters: Any = widened(w).reshape(groups, len(w) // groups, *w.shape[1:])
    out: Any = np.zeros((len(x), groups * w.shape[1], *window.output), inputs.dtype)
    for tap, at in _taps(window, size):
        products = (filters[(..., *tap)].swapaxes(1, 2) @ inputs).reshape(*out.shape[:2], *size)
        inside = _within(at, [0] * len(size), window.output)
        out[(..., *(np.broadcast_to(each, size)[inside] for each in at))] += products[..., inside]
    if bias is not None:
        out += widened(bias).reshape(-1, *[1] * len(size))
    return [out.astype(x.dtype)]


@replaces_reference("Resize", "Upsample")
def resize(
    layer: Layer, x: Any, roi: Any = None, scales: Array | None = None, sizes: Array | None = None
) -> list[Array]:
    get = layer.attributes.get
    axes, mode = distinct_axes(get("axes") or range(x.ndim), x.ndim), get("mode", "nearest")
    if layer.opset < 11:
        scales, sampling = get("scales", roi), Sampling(mode, "asymmetric", "legacy")
    else:
        how = get("coordinate_transformation_mode", "half_pixel")
        filtering = get("antialias", 0), get("cubic_coeff_a", -0.75), get("exclude_outside", 0)
        sampling = Sampling(mode, how, get("nearest_mode", "round_prefer_floor"), *filtering)
    plan = _plan(x, axes, scales, sizes, get("keep_aspect_ratio_policy", "stretch"))
    if sampling.transformation == "tf_crop_and_resize" and roi is not None and roi.size:
        for axis, start, end in zip(axes, *roi.astype(FLOAT64).reshape(2, -1), strict=True):
            plan[axis] = plan[axis]._replace(start=start, end=end)
    y, outside = x if mode == "nearest" else widened(x), np.zeros((), bool)
    for axis, along in plan.items():
        if not along.is_kept:
            positions, weights = sampling.taps(along)
            columns = weights.T.reshape(weights.shape[1], -1, *[1] * (x.ndim - 1 - axis))
            picked = (y.take(column, axis) for column in positions.T)
            blend = (values * column for values, column in zip(picked, columns, strict=True))
            y = next(picked) if mode == "nearest" else sum(blend)
            outside = outside | np.isnan(columns[0])
    if outside.any():
        y = np.where(outside, get("extrapolation_value", 0.0), y)
    if x.dtype.kind in "iu" and y.dtype != x.dtype:
        y = y.round().clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return [y.astype(x.dtype)]
