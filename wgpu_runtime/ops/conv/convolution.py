"""Convolution at any rank: a direct depthwise kernel, and an implicit matrix product for the rest.

Results are channels-last in memory, which is how the next convolution wants to read them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from wgpu_runtime.dtypes import FLOAT64, FLOATS, Array, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.graph import Constant, Layer, Packing
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.conv import winograd
from wgpu_runtime.ops.conv.windows import SlidingWindow, channels_last, make_window, window_pieces
from wgpu_runtime.ops.elementwise.epilogue import ADD_BIAS, Epilogue, finish_params, unchanging
from wgpu_runtime.ops.elementwise.formula import IDENTITY, CompiledFormula, Formula
from wgpu_runtime.ops.elementwise.kernel import (
    THREADS,
    copy,
    dense,
    lane_modes,
    reshape,
    vector_names,
)
from wgpu_runtime.ops.linalg.gemm import (
    LeftOperand,
    OperandFormats,
    multiply,
    multiply_matrices,
)
from wgpu_runtime.ops.linalg.matmul import source_shape
from wgpu_runtime.ops.linalg.panels import FilterPanels
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import Packed, View
from wgpu_runtime.sizes import ceil_div

#: The depthwise kernel is unrolled over its taps.
_MAX_DEPTHWISE_TAPS = 49


@dataclass(frozen=True)
class TapsByChannel:
    """Packs depthwise filters as [taps, channels]."""

    def shape(self, source: Shape) -> Shape:
        return math.prod(source[1:]), source[0]

    def pieces(self, source: Constant) -> Iterator[Array]:
        yield source.array().reshape(source.shape[0], -1).T


def is_depthwise(filters: Shape, groups: int) -> bool:
    is_small = len(filters) <= 4 and math.prod(filters[2:]) <= _MAX_DEPTHWISE_TAPS
    return groups > 1 and filters[:2] == (groups, 1) and is_small


def _pack_filters(layer: Layer, constants: Mapping[int, Shape]) -> dict[int, Packing]:
    shape, groups = constants.get(1, ()), layer.attributes.get("group", 1)
    if len(shape) < 3 or 0 in shape or groups < 1 or shape[0] % groups:
        return {}
    return {1: TapsByChannel() if is_depthwise(shape, groups) else FilterPanels(groups)}


@operator("Conv", types=FLOATS, float64=True, pack=_pack_filters)
def conv(
    ctx: Context,
    x: View,
    w: View,
    bias: View | None = None,
    *extras: View,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    epilogue: Formula = IDENTITY,
    prologue: Formula = IDENTITY,
) -> View:
    """Only float32 layers that run as a plain product get a `prologue`, or are gated units."""
    filters = source_shape(w)
    window = make_window(x, filters[2:], strides, dilations, pads, auto_pad)
    if group < 1 or x.shape[1] != filters[1] * group or filters[0] % group:
        raise InputError(
            f"filters of shape {filters} in {group} groups do not suit {x.shape[1]} channels"
        )
    if kernel_shape and tuple(kernel_shape) != filters[2:]:
        raise InputError(f"its kernel_shape {kernel_shape} is not that of its filters {filters}")
    own = Epilogue()
    if bias is not None:
        if bias.shape != filters[:1]:
            raise InputError(f"its bias must have the shape {filters[:1]}")
        own = own.then(ADD_BIAS, [reshape(ctx, bias, (filters[0], *[1] * (x.ndim - 2)))])
    fused = Epilogue(epilogue, extras)
    shape = (x.shape[0], filters[0] // fused.columns_per_result, *window.output)
    inline, rest = own.split(fused, shape, x.dtype)
    compiled = inline.compile(x.dtype)
    order = channels_last(x.ndim)
    out = ctx.empty(shape, compiled.dtype, order)
    if not out.size:
        return rest.finish(ctx, out)
    depthwise = is_depthwise(filters, group)
    is_wide = x.dtype == FLOAT64
    in_vectors = (group if depthwise else filters[1]) % 4 == 0 and not is_wide
    if x.span_bytes > ctx.target.max_span or in_vectors:
        is_ready = x.has_vectors(1) if in_vectors else x.has_order(order)
        x = x if is_ready else copy(ctx, x, order)
    if not isinstance(w, Packed):
        w = _arrange_on_device(ctx, w, group)
    if depthwise and is_wide:
        # Only the product has a float64 form. Each channel's taps are a matrix of one column.
        w, depthwise = w.permuted((1, 0)).unsqueezed(2), False
    results = [out, *(_by_pixel(ctx, operand.broadcast(shape)) for operand in inline.operands)]
    for part, source, targets in window_pieces(window, x, results, ctx.target.max_span):
        if depthwise:
            _depthwise(ctx, part, source, w, compiled, targets)
        elif group == 1 and not is_wide and winograd.is_faster(ctx, part, source, w, targets[0]):
            winograd.convolve(ctx, part, source, w, compiled, targets)
        else:
            _as_product(ctx, part, source, w, group, prologue, compiled, targets)
    return rest.finish(ctx, out)


def _arrange_on_device(ctx: Context, w: View, groups: int) -> View:
    """Rearrange non-constant filters at run time as their packing would, but without panels."""
    if is_depthwise(w.shape, groups):
        return dense(ctx, reshape(ctx, w, (groups, w.size // groups)).permuted((1, 0)))
    shape = groups, w.shape[0] // groups, math.prod(w.shape[1:])
    return reshape(ctx, w.permuted(channels_last(w.ndim)), shape).permuted((0, 2, 1))


def _pixel_rows(view: View, groups: int) -> View | None:
    """[N, C, spatial...] as [groups, pixels, C / groups], if its strides allow that."""
    shape = view.size // view.shape[1], groups, view.shape[1] // groups
    rows = view.permuted(channels_last(view.ndim)).try_reshape(shape)
    return rows and rows.permuted((1, 0, 2))


def _by_pixel(ctx: Context, view: View) -> View:
    """An epilogue operand with one stride from pixel to pixel, and within reach of a binding."""
    order = channels_last(view.ndim)
    is_near = view.span_bytes <= ctx.target.max_span or view.has_order(order)
    return view if is_near and _pixel_rows(view, 1) else copy(ctx, view, order)


def _as_product(
    ctx: Context,
    window: SlidingWindow,
    x: View,
    w: View,
    groups: int,
    prologue: Formula,
    epilogue: CompiledFormula,
    results: Sequence[View],
) -> None:
    formats = OperandFormats.of(w)._replace(prologue=prologue, has_pixel_rows=x.ndim > 3)
    channels = x.shape[1] // groups
    out, *extras = (rows for view in results if (rows := _pixel_rows(view, groups)))
    assert len(extras) == len(results) - 1
    is_matrix = window.is_pointwise and x.shape[2:] == window.output and channels
    matrix = _pixel_rows(x, groups) if is_matrix else None
    if groups == 1:
        w, out, *extras = (view.permuted(range(1, view.ndim)) for view in (w, out, *extras))
        matrix = matrix and matrix.permuted((1, 2))
    if matrix:
        multiply_matrices(ctx, matrix, w, formats, out, epilogue, extras)
        return
    has_vectors = channels % 4 == 0 and x.has_vectors(1)
    params: dict[str, Param] = {
        **window.params(x),
        "pixel": (x.shape[0], *window.output),
        "tap": (*window.kernel, channels),
        "a_strides": x.strides,
    }
    left = LeftOperand(
        x, "rows_of_windows", has_vectors, (channels * x.strides[1],)[: groups - 1], params
    )
    multiply(ctx, left, math.prod(window.kernel) * channels, w, formats, out, epilogue, extras)


def _depthwise(
    ctx: Context,
    window: SlidingWindow,
    x: View,
    w: View,
    epilogue: CompiledFormula,
    results: Sequence[View],
) -> None:
    if x.ndim == 3:
        x, results = x.unsqueezed(2), [view.unsqueezed(2) for view in results]
        window = SlidingWindow(*((1, *field) for field in window))._replace(
            pads_before=(0, *window.pads_before)
        )
    out, *extras = results
    named = {f"x{index}": extra for index, extra in enumerate(extras, 1)}
    lanes = 4 if x.shape[1] % 4 == 0 and x.has_vectors(1) and out.has_vectors(1) else 1
    modes = lane_modes(named, 1, lanes)
    # A thread computes a strip of pixels, whose windows share most of their loads.
    height = window.output[0]
    block = (ceil_div(height, ceil_div(height, 16)), 4) if ctx.target.software else (1, 2)
    blocks = (ceil_div(dim, size) for dim, size in zip(window.output, block, strict=True))
    shape = (x.shape[0], *blocks, x.shape[1] // lanes)
    params: dict[str, Param] = {
        "count": math.prod(shape),
        "shape": shape,
        "rows": block[0],
        "input": x.shape[2:],
        "pad": window.pads_before,
        "x_strides": x.strides,
        **finish_params(out, named, epilogue),
    }
    ctx.dispatch(
        "conv/depthwise",
        ceil_div(math.prod(shape), THREADS),
        {"x": x, "w": w, **named},
        {"y": out},
        params,
        vectors=["x", "w", "y", *vector_names(modes)] if lanes == 4 else (),
        flops=2 * out.size * math.prod(window.kernel),
        formula=epilogue.code,
        modes=modes,
        unchanging=unchanging(named, slice(2, 4)),
        width=block[1],
        kernel=window.kernel,
        stride=window.strides,
        dilation=window.dilations,
    )
