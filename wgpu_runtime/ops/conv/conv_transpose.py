"""ConvTranspose and Col2Im, which add overlapping windows into an image.

ConvTranspose is a matrix product that gives every tap of every input pixel, followed by that
overlap-add. So it skips the zeros that a convolution over the upsampled input would multiply.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from wgpu_runtime.dtypes import COMPUTABLE, FLOATS, Array, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import MIB, Param
from wgpu_runtime.graph import Constant, Layer, Packing, Slicer
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.conv.windows import (
    SlidingWindow,
    channels_last,
    make_window,
    transposed_window,
)
from wgpu_runtime.ops.elementwise.epilogue import ADD_BIAS, Epilogue
from wgpu_runtime.ops.elementwise.formula import IDENTITY, CompiledFormula, Formula
from wgpu_runtime.ops.elementwise.kernel import THREADS, copy, lane_modes, reshape, vector_names
from wgpu_runtime.ops.index.movement import integers
from wgpu_runtime.ops.linalg.gemm import OperandFormats, multiply_matrices
from wgpu_runtime.ops.linalg.matmul import source_shape
from wgpu_runtime.ops.linalg.panels import Panels
from wgpu_runtime.ops.reals import real_type
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import Packed, View, halves, pieces
from wgpu_runtime.sizes import ceil_div

#: Larger inputs are processed in parts, which reuse one scratch buffer of this size.
MOST_SCRATCH_BYTES = 64 * MIB


@dataclass(frozen=True)
class TapPanels(Panels):
    """Packs filters as panels: for each group, [input channels, taps × output channels]."""

    groups: int

    def matrices(self, source: Shape) -> Shape:
        return self.groups, source[0] // self.groups, math.prod(source[1:])

    def columns(self, source: Constant) -> Slicer:
        groups, k, n = self.matrices(source.shape)
        filters = source.array().reshape(groups, k, source.shape[1], -1)

        def read(span: range) -> Array:
            taps, channels = np.divmod(np.array(span) % n, source.shape[1])
            return np.asarray(filters[span.start // n, :, channels, taps])

        return read


def _pack_filters(layer: Layer, constants: Mapping[int, Shape]) -> dict[int, Packing]:
    shape, groups = constants.get(1, ()), layer.attributes.get("group", 1)
    is_valid = len(shape) > 2 and all(shape) and groups > 0 and shape[0] % groups == 0
    return {1: TapPanels(groups)} if is_valid else {}


@operator("ConvTranspose", types=FLOATS, float64=True, pack=_pack_filters)
def conv_transpose(
    ctx: Context,
    x: View,
    w: View,
    bias: View | None = None,
    *extras: View,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    epilogue: Formula = IDENTITY,
) -> View:
    filters = source_shape(w)
    window = transposed_window(
        x, filters[2:], strides, dilations, pads, auto_pad, output_padding, output_shape
    )
    channels, kernel = filters[1] * group, tuple(kernel_shape or filters[2:])
    if group < 1 or x.shape[1] != filters[0] or filters[0] % group or kernel != filters[2:]:
        raise InputError(f"filters of shape {filters} do not suit its input, group or kernel_shape")
    if bias is not None and bias.shape != (channels,):
        raise InputError(f"its bias must have the shape {(channels,)}")
    own = Epilogue()
    if bias is not None:
        own = Epilogue(ADD_BIAS, (reshape(ctx, bias, (channels, *[1] * len(kernel))),))
    shape, order = (x.shape[0], channels, *window.output), channels_last(x.ndim)
    inline, rest = own.split(Epilogue(epilogue, extras), shape, x.dtype)
    compiled = inline.compile(x.dtype)
    out = ctx.empty(shape, compiled.dtype, order)
    if not out.size:
        return rest.finish(ctx, out)
    if not isinstance(w, Packed):
        w = reshape(ctx, w.permuted(order), (group, filters[0] // group, math.prod(filters[1:])))
    operands = [
        (copy(ctx, view, order) if view.span_bytes > ctx.target.max_span else view).broadcast(shape)
        for view in (_with_rank(operand, x.ndim) for operand in inline.operands)
    ]
    columns = math.prod(filters[1:])
    real = real_type(x.dtype)
    limit = min(ctx.target.max_span, MOST_SCRATCH_BYTES) // (real.itemsize * group * columns)
    parts = list(_parts(window, x, [out, *operands], limit, ctx.target.max_span))
    products = ctx.empty((max(_pixels(part) for _, part, _ in parts), group, columns), real)
    for part, source, results in parts:
        taps = _products(ctx, source, w, products.sliced(0, 0, _pixels(source)), filters[1])
        _overlap_add(ctx, part, taps, [_in_groups(view, group) for view in results], compiled)
    return rest.finish(ctx, out)


def _with_rank(x: View, rank: int) -> View:
    return x.broadcast((1,) * (rank - x.ndim) + x.shape)


def _pixels(x: View) -> int:
    return x.shape[0] * math.prod(x.shape[2:])


def _in_groups(x: View, groups: int) -> View:
    (batch, channels, *dims), (batch_stride, stride, *strides) = x.shape, x.strides
    each = channels // groups
    return x.restrided(
        (batch, groups, each, *dims), (batch_stride, each * stride, stride, *strides)
    )


def _parts(
    window: SlidingWindow, x: View, results: Sequence[View], pixels: int, span: int
) -> Iterator[tuple[SlidingWindow, View, Sequence[View]]]:
    """Cut the results until each part fits `span` bytes and draws on at most `pixels` of `x`."""
    shape = results[0].shape
    is_wide = max(view.span_bytes for view in results) > span
    # Neighbouring parts recompute the windows on their border, so do not cut below one window.
    reaches = [1, shape[1], *([1] * len(window.reach) if is_wide else window.reach)]
    axis = next((axis for axis, reach in enumerate(reaches) if shape[axis] > reach), None)
    if axis is None or (_pixels(x) <= pixels and not is_wide):
        yield window, x, results
        return
    for start, count in halves(shape[axis]):
        part, first, last = window, start, start + count - 1
        if axis:
            at, pads = axis - 2, list(window.pads_before)
            low, step = start + pads[at], window.strides[at]
            first = min(max(ceil_div(low - window.reach[at] + 1, step), 0), x.shape[axis])
            last = min((low + count - 1) // step, x.shape[axis] - 1)
            pads[at] = low - first * step
            part = window._replace(pads_before=tuple(pads))
        source = x.sliced(axis, first, max(last - first + 1, 0))
        yield from _parts(
            part, source, [v.sliced(axis, start, count) for v in results], pixels, span
        )


def _products(ctx: Context, x: View, w: View, out: View, channels: int) -> View:
    """Multiply into `out`, [pixels, groups, columns]. Returns it as `_overlap_add` reads it."""
    pixels, groups, columns = out.shape
    if pixels:
        rows = x.permuted(channels_last(x.ndim))
        rows = reshape(ctx, rows, (pixels, groups, x.shape[1] // groups))
        if rows.span_bytes > ctx.target.max_span or (
            rows.shape[2] % 4 == 0 and rows.strides[2] != 1
        ):
            rows = copy(ctx, rows)
        left, result = (view.permuted((1, 0, 2)) for view in (rows, out))
        multiply_matrices(
            ctx, left, w, OperandFormats.of(w), result, Epilogue().compile(out.dtype), ()
        )
    taps = reshape(ctx, out, (x.shape[0], *x.shape[2:], groups, columns // channels, channels))
    rank = x.ndim - 2
    return taps.permuted((0, rank + 1, rank + 3, rank + 2, *range(1, rank + 1)))


def _overlap_add(
    ctx: Context, window: SlidingWindow, x: View, results: Sequence[View], epilogue: CompiledFormula
) -> None:
    """Shapes as in shaders/conv/overlap_add.wgsl. `results` are y and the extra operands."""
    out, *extras = results
    named = {f"x{index}": extra for index, extra in enumerate(extras, 1)}
    lanes = 4 if out.shape[2] % 4 == 0 and x.has_vectors(2) and out.has_vectors(2) else 1
    modes = lane_modes(named, 2, lanes)
    is_last = out.strides[2] == 1
    order = (0, *range(3, out.ndim), 1, 2) if is_last else tuple(range(out.ndim))
    is_dilated = max(window.dilations) > 1
    steps = (1,) * len(window.kernel) if is_dilated else window.strides
    ctx.check_rounds(
        2 * math.prod(ceil_div(k, s) + 1 for k, s in zip(window.kernel, steps, strict=True))
    )
    params: dict[str, Param] = {
        "count": out.size // lanes,
        "shape": tuple(out.shape[axis] // (lanes if axis == 2 else 1) for axis in order),
        **window.params(x),
        "input": x.shape[4:],
        **epilogue.params,
    }
    for name, view in {"x": x, **named, "y": out}.items():
        params[f"{name}_strides"], params[f"{name}_step"] = view.strides, view.strides[2]
    ctx.dispatch(
        "conv/overlap_add",
        ceil_div(out.size // lanes, THREADS),
        {"x": x, **named},
        {"y": out},
        params,
        vectors=["x", "y", *vector_names(modes)] if lanes == 4 else (),
        flops=x.size,
        formula=epilogue.code,
        modes=modes,
        order=order,
        is_dilated=is_dilated,
    )


@operator("Col2Im", types=COMPUTABLE, float64=True, host=["image_shape", "block_shape"])
def col2im(
    ctx: Context,
    x: View,
    image_shape: Array,
    block_shape: Array,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> View:
    image, block = integers(image_shape), integers(block_shape)
    taps = math.prod(block)
    if x.ndim != 3 or min(block, default=0) < 1 or min(image, default=-1) < 0 or x.shape[1] % taps:
        raise InputError(f"its input does not hold blocks of {block} for an image of {image}")
    out = ctx.empty((x.shape[0], x.shape[1] // taps, *image), x.dtype)
    window = make_window(out, block, strides, dilations, pads, "NOTSET")
    if x.shape[2] != math.prod(window.output):
        raise InputError(f"an image of {image} has {math.prod(window.output)} blocks")
    if out.size:
        blocks = reshape(ctx, x, (x.shape[0], 1, out.shape[1], taps, *window.output))
        for source, target in pieces([blocks, out.unsqueezed(1)], ctx.target.max_span, 3):
            _overlap_add(ctx, window, source, [target], Epilogue().compile(x.dtype))
    return out
