"""Host operators that `onnx.reference` lacks, or passes through float32 whatever their type."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from wgpu_runtime.dtypes import FLOAT32, FLOAT64, Array
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.conv.windows import make_window
from wgpu_runtime.ops.host.evaluator import replaces_reference, widened

#: The interpolation taps along one axis: pixel indices and weights, one of each per sample point.
_Taps = list[tuple[Array, Array]]


@replaces_reference("Erf")
def erf(layer: Layer, x: Array) -> list[Array]:
    y = np.vectorize(math.erf, otypes=[FLOAT64 if x.dtype == FLOAT64 else FLOAT32])(widened(x))
    return [y.astype(x.dtype)]


@replaces_reference("Gelu")
def gelu(layer: Layer, x: Array) -> list[Array]:
    wide, approximate = x.astype(FLOAT64), layer.attributes.get("approximate", "none")
    if approximate == "tanh":
        share = 1 / (1 + np.exp(-math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3)))
    elif approximate == "none":
        share = np.vectorize(math.erfc, otypes=[FLOAT64])(-wide * math.sqrt(0.5)) / 2
    else:
        raise InputError(f"its approximate must be none or tanh, not {approximate!r}")
    return [(wide * share).astype(x.dtype)]


@replaces_reference("LRN")
def local_response_normalization(layer: Layer, x: Array) -> list[Array]:
    get, size, wide = layer.attributes.get, layer.attributes["size"], widened(x)
    if size < 1:
        raise InputError(f"its size must be 1 or more, and is {size}")
    sums = np.empty_like(wide)
    for channel in range(x.shape[1]):
        near = wide[:, max(channel - (size - 1) // 2, 0) : channel + size // 2 + 1]
        sums[:, channel] = (near * near).sum(1)
    level = get("bias", 1.0) + float(np.float32(get("alpha", 1e-4))) / size * sums
    return [(wide / level ** get("beta", 0.75)).astype(x.dtype)]


def _taps(at: Array, size: int, mode: str, padding: str = "zeros", margin: float = 0) -> _Taps:
    """The taps at coordinates `at`, as in shaders/image/grid.wgsl. Index `size` is zero padding."""
    at = np.nan_to_num(np.round(at) if mode == "nearest" else at, nan=-(2.0**30))
    at = at.clip(-(2.0**30), 2.0**30)
    t, s = at - np.floor(at), 1 - (at - np.floor(at))
    weights = {"nearest": [s], "linear": [s, t]}.get(mode) or [
        -0.75 * t * s * s,
        *((1.25 * d - 2.25) * d * d + 1 for d in (t, s)),
        -0.75 * s * t * t,
    ]
    taps = []
    for step, weight in enumerate(weights, -(len(weights) // 4)):
        pixel, length = np.floor(at) + step, size - 1 + 2 * margin
        if padding == "reflection":
            pixel = length - abs((pixel + margin) % max(2 * length, 1) - length) - margin
        kept = pixel.clip(0, size - 1)
        pixel = np.where(pixel == kept, pixel, size) if padding == "zeros" else kept
        taps.append((pixel.astype(np.intp), weight))
    return taps


def _sampled(x: Array, axes: Sequence[_Taps]) -> Array:
    """Interpolate images [N, C, pixels...] at points [N, points...], giving [N, points..., C]."""
    padded = np.pad(np.moveaxis(x, 1, -1), [(0, 0), *[(0, 1)] * len(axes), (0, 0)])
    images = np.arange(len(x)).reshape(-1, *[1] * (axes[0][0][0].ndim - 1))
    if len(axes[0]) == 1:
        return padded[(images, *(taps[0][0] for taps in axes))]
    total: Any = 0
    for corner in itertools.product(*axes):
        pixels, weights = zip(*corner, strict=True)
        total = total + np.prod(weights, 0)[..., None] * widened(padded[(images, *pixels)])
    return np.asarray(total)


@replaces_reference("GridSample")
def grid_sample(layer: Layer, x: Array, grid: Array) -> list[Array]:
    get = layer.attributes.get
    mode, padding = get("mode", "linear").removeprefix("bi"), get("padding_mode", "zeros")
    is_padding = padding in ("zeros", "border", "reflection")
    if mode not in ("nearest", "linear", "cubic") or not is_padding:
        raise InputError(f"there is no mode {mode!r} with the padding_mode {padding!r}")
    if x.ndim < 3 or (grid.ndim, len(grid), grid.shape[-1]) != (x.ndim, len(x), x.ndim - 2):
        raise InputError(f"its grid must hold {x.ndim - 2} floats for each point of each image")
    is_wide = x.dtype == FLOAT64 or (mode != "nearest" and widened(x[:0]).dtype == FLOAT64)
    points = np.moveaxis(grid.astype(FLOAT64) if is_wide else widened(grid), -1, 0)[::-1] + 1
    margin, axes = 0 if get("align_corners") else 0.5, []
    for size, along in zip(x.shape[2:], points, strict=True):
        at = (along * size - 1) / 2 if margin else along / 2 * (size - 1)
        axes.append(_taps(at, size, mode, padding, margin))
    return [np.moveaxis(_sampled(x, axes), -1, 1).astype(x.dtype)]


@replaces_reference("DeformConv")
def deform_conv(
    layer: Layer, x: Any, w: Array, offsets: Array, bias: Any = None, mask: Any = None
) -> list[Array]:
    get, rank = layer.attributes.get, x.ndim - 2
    window = make_window(x, w.shape[2:], get("strides"), get("dilations"), get("pads"), "NOTSET")
    groups, parts, taps = get("group", 1), get("offset_group", 1), math.prod(window.kernel)
    pixels = math.prod(window.output)
    if offsets.shape != (shape := (len(x), parts * taps * rank, *window.output)):
        raise InputError(f"its offset must have the shape {shape}")
    # Each offset group has its own offsets, so it is sampled as a separate image.
    images = x.reshape(len(x) * parts, x.shape[1] // parts, *x.shape[2:])
    shifts = widened(offsets).reshape(len(images), taps, rank, pixels)
    starts = np.indices(window.output).reshape(rank, pixels).T * window.strides - window.pads_before
    steps = np.indices(window.kernel).reshape(rank, taps).T * window.dilations
    at = shifts + (steps[:, :, None] + starts.T).astype(shifts.dtype)
    values = _sampled(images, [_taps(at[:, :, a], x.shape[2 + a], "linear") for a in range(rank)])
    if mask is not None:
        values = values * widened(mask).reshape(len(images), taps, pixels, 1)
    depth = math.prod(w.shape[1:])
    columns = np.moveaxis(values, -1, 1).reshape(len(x), groups, depth, pixels)
    y = widened(w).reshape(groups, len(w) // groups, depth) @ columns
    y = y.reshape(len(x), len(w), pixels) + (0 if bias is None else widened(bias)[:, None])
    return [y.reshape(len(x), len(w), *window.output).astype(x.dtype)]


@replaces_reference("MaxRoiPool")
def max_roi_pool(layer: Layer, x: Array, rois: Array) -> list[Array]:
    bins, rois = layer.attributes["pooled_shape"], widened(rois)
    if x.ndim != 4 or rois.shape[1:] != (5,) or len(bins) != 2 or min(bins) < 1:
        raise InputError("it needs images of rank 4, five numbers a region, and a positive shape")
    if not ((rois[:, 0] > -1) & (rois[:, 0] < len(x))).all():
        raise InputError("a region's batch index is out of range")
    scaled = (rois[:, 1:] * layer.attributes.get("spatial_scale", 1.0)).clip(-(2**22), 2**22)
    boxes = np.trunc(scaled) + np.sign(scaled) * (abs(scaled - np.trunc(scaled)) >= 0.5)
    out = np.zeros((len(rois), x.shape[1], *bins), x.dtype)
    for region, (left, top, right, bottom) in enumerate(boxes):
        rows = _bins(top, bottom, bins[0], x.shape[2])
        columns = _bins(left, right, bins[1], x.shape[3])
        for i, j in np.ndindex(*bins):
            if (part := x[int(rois[region, 0]), :, rows[i], columns[j]]).size:
                out[region, :, i, j] = part.max((1, 2))
    return [out]


def _bins(first: Any, last: Any, count: int, size: int) -> list[slice]:
    edges = np.arange(count + 1, dtype=first.dtype) * (np.maximum(last - first + 1, 1) / count)
    starts, ends = ((cut(edges) + first).clip(0, size).astype(int) for cut in (np.floor, np.ceil))
    return [slice(*pair) for pair in zip(starts[:-1], ends[1:], strict=True)]
