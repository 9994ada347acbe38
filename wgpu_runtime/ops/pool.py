"""Pooling over a sliding window, at any rank."""

import math
from collections.abc import Sequence

from wgpu_runtime.dtypes import FLOATS, INT8, UINT8, DType
from wgpu_runtime.gpu.kernel import Param
from wgpu_runtime.graph.layer import Layer
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.mapping import THREADS
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View
from wgpu_runtime.ops.windows import Window, channels_last, make_window, window_pieces
from wgpu_runtime.sizes import ceil_div


def _pool(ctx: Context, x: View, window: Window, mode: str) -> View:
    is_last = x.strides[1] == 1 and x.shape[1] > 1
    order = channels_last(x.ndim) if is_last else tuple(range(x.ndim))
    out = ctx.empty((*x.shape[:2], *window.output), x.dtype, order)
    if not out.size:
        return out
    ctx.check_rounds(2 * math.prod(window.kernel))
    for part, source, (target,) in window_pieces(window, x, [out], ctx.target.max_span, True):
        lanes = (
            4 if source.shape[1] % 4 == 0 and source.has_vectors(1) and target.has_vectors(1) else 1
        )
        shape = [dim // lanes if axis == 1 else dim for axis, dim in enumerate(target.shape)]
        params: dict[str, Param] = {
            "count": math.prod(shape),
            "shape": tuple(shape[axis] for axis in order),
            "pad_after": part.pads_after,
            **part.params(source),
        }
        for name, view in (("x", source), ("y", target)):
            strides = (s if axis == 1 else s // lanes for axis, s in enumerate(view.strides))
            params[f"{name}_strides"] = tuple(strides)
        ctx.dispatch(
            "window/pool",
            ceil_div(math.prod(shape), THREADS),
            {"x": source},
            {"y": target},
            params,
            vectors=("x", "y") if lanes == 4 else (),
            mode=mode,
            order=order,
        )
    return out


def _wants_indices(layer: Layer, types: Sequence[DType | None]) -> str | None:
    return "no shader gives the indices of the maxima" if len(layer.outputs) > 1 else None


@operator("MaxPool", types=FLOATS | {INT8, UINT8}, check=_wants_indices)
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
) -> View:
    window = make_window(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return _pool(ctx, x, window, "max")


@operator("AveragePool", types=FLOATS)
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
    return _pool(ctx, x, window, "padded_average" if count_include_pad else "average")
