"""Pooling over a sliding window, at any rank."""

import math
from collections.abc import Sequence

import numpy as np

from wgpu_runtime.dtypes import FLOAT64, FLOATS, INT8, INT64, UINT8, Array, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.conv.windows import (
    ChannelLanes,
    SlidingWindow,
    make_window,
    order_like,
    transposed_window,
    window_pieces,
)
from wgpu_runtime.ops.elementwise.kernel import THREADS, fill, reshape
from wgpu_runtime.ops.index.addresses import Addresses
from wgpu_runtime.ops.index.movement import integers
from wgpu_runtime.ops.index.scatter import scatter
from wgpu_runtime.ops.reduce.operators import global_average_pool, global_max_pool
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View, dense_strides
from wgpu_runtime.sizes import ceil_div

#: A thread loops over a whole window, so a global one with more taps runs as a reduction.
_MANY_TAPS = 256
_WHOLE_IMAGE = {
    "max": global_max_pool,
    "average": global_average_pool,
    "padded_average": global_average_pool,
}


def _within_padding(window: SlidingWindow, x: View) -> SlidingWindow:
    """Clip the kernel to the padded image, which `ceil_mode` lets it exceed by far."""
    lengths = map(sum, zip(window.pads_before, x.shape[2:], window.pads_after, strict=True))
    taps = (max(ceil_div(n, gap), 1) for n, gap in zip(lengths, window.dilations, strict=True))
    return window._replace(kernel=tuple(map(min, window.kernel, taps)))


def _is_global(window: SlidingWindow, x: View) -> bool:
    is_padded = any(window.pads_before + window.pads_after)
    is_whole = window.kernel == window.reach == x.shape[2:] and math.prod(window.output) == 1
    return is_whole and not is_padded and math.prod(window.kernel) > _MANY_TAPS


def _pool(
    ctx: Context,
    x: View,
    window: SlidingWindow,
    mode: str,
    power: float = 1.0,
    numbering: Shape = (),
) -> list[View]:
    """The pooled values, and with `numbering`, the strides that define an index, their indices."""
    window = _within_padding(window, x)
    if mode in _WHOLE_IMAGE and not numbering and x.dtype in FLOATS and _is_global(window, x):
        return [_WHOLE_IMAGE[mode](ctx, x)]
    order = tuple(range(x.ndim)) if numbering else order_like(x)
    dtypes = (x.dtype, INT64) if numbering else (x.dtype,)
    outputs = [ctx.empty((*x.shape[:2], *window.output), dtype, order) for dtype in dtypes]
    if not outputs[0].size:
        return outputs
    ctx.check_rounds(math.prod(size + 1 for size in window.kernel))
    for part, source, targets in window_pieces(window, x, outputs, ctx.target.max_span, True):
        layout = ChannelLanes.of(source, targets[0], not numbering)
        params: dict[str, Param] = {
            "count": math.prod(layout.shape),
            "shape": tuple(layout.shape[axis] for axis in order),
            "x_strides": layout.x_strides,
            "y_strides": layout.y_strides,
            "pad_after": part.pads_after,
            "power": power,
            **part.params(source),
        }
        if numbering:
            origin = np.array(np.unravel_index(targets[0].offset, outputs[0].shape))
            origin[2:] = origin[2:] * window.strides - window.pads_before + part.pads_before
            params |= {"numbering": numbering, "first_index": int(origin @ numbering)}
        ctx.dispatch(
            "conv/pool",
            ceil_div(math.prod(layout.shape), THREADS),
            {"x": source},
            dict(zip(("y", "indices"), targets, strict=False)),
            params,
            vectors=layout.vectors,
            flops=targets[0].size * math.prod(window.kernel),
            mode=mode,
            order=order,
        )
    return outputs


@operator("MaxPool", types=FLOATS | {INT8, UINT8}, float64=True)
def max_pool(
    ctx: Context,
    x: View,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> list[View]:
    window = make_window(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    order = (0, 1, *range(x.ndim - 1, 1, -1)) if storage_order else None
    numbering = dense_strides(x.shape, order) if ctx.output_count > 1 else ()
    return _pool(ctx, x, window, "max", numbering=numbering)


@operator("AveragePool", types=FLOATS, float64=True)
def average_pool(
    ctx: Context,
    x: View,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> View:
    window = make_window(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return _pool(ctx, x, window, "padded_average" if count_include_pad else "average")[0]


@operator("LpPool", types=FLOATS, float64=True)
def lp_pool(
    ctx: Context,
    x: View,
    *,
    kernel_shape: Sequence[int],
    p: int = 2,
    ceil_mode: int = 0,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
) -> View:
    if p < 1:
        raise InputError(f"its p must be 1 or more, and is {p}")
    window = make_window(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return _pool(ctx, x, window, f"l{p}" if p <= 2 else "lp", float(p))[0]


@operator("MaxUnpool", types=FLOATS | {FLOAT64, INT64}, host=["output_shape"])
def max_unpool(
    ctx: Context,
    x: View,
    indices: View,
    output_shape: Array | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> View:
    window = transposed_window(x, kernel_shape, strides, None, pads)
    shape = [*x.shape[:2], *window.output] if output_shape is None else integers(output_shape)
    if indices.shape != x.shape or len(shape) != x.ndim or min(shape) < 0:
        raise InputError("its indices must have the shape of its input, and output_shape its rank")
    out = ctx.empty(shape, x.dtype)
    fill(ctx, out, 0)
    addresses = Addresses.of_tuples(reshape(ctx, out, (out.size,)), indices.unsqueezed(x.ndim))
    scatter(ctx, reshape(ctx, out, (out.size, 1)), addresses, x, from_start_only=True)
    return out
