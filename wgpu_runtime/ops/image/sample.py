"""GridSample, AffineGrid and DeformConv: sampling an image at points that a tensor gives."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from wgpu_runtime.dtypes import COMPUTABLE, FLOAT64, FLOATS, Array, DType
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.conv.conv_transpose import MOST_SCRATCH_BYTES
from wgpu_runtime.ops.conv.windows import ChannelLanes, channels_last, make_window, order_like
from wgpu_runtime.ops.elementwise.casts import cast_formula
from wgpu_runtime.ops.elementwise.epilogue import ADD_BIAS, Epilogue
from wgpu_runtime.ops.elementwise.kernel import THREADS, copy, evaluate, fill, reshape
from wgpu_runtime.ops.index.movement import integers
from wgpu_runtime.ops.linalg.exact_products import WIDE_INTEGERS
from wgpu_runtime.ops.linalg.gemm import OperandFormats, multiply_matrices
from wgpu_runtime.ops.reals import NO_FLOAT64, REALS, real_type, require_float64
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View, halves, pieces, widest_axis
from wgpu_runtime.sizes import ceil_div

#: The channels of one thread, which share the work of finding the taps.
_CHANNEL_BLOCK = 4


def _blends_in_float64(layer: Layer, types: Sequence[DType | None]) -> str | None:
    blends = layer.attributes.get("mode") != "nearest"
    return NO_FLOAT64 if blends and types[0] in WIDE_INTEGERS else None


@operator("GridSample", types=COMPUTABLE, float64=True, check=_blends_in_float64)
def grid_sample(
    ctx: Context,
    x: View,
    grid: View,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> View:
    mode, rank = mode.removeprefix("bi"), x.ndim - 2
    is_padding = padding_mode in ("zeros", "border", "reflection")
    if mode not in ("nearest", "linear", "cubic") or not is_padding:
        raise InputError(f"there is no mode {mode!r} with the padding_mode {padding_mode!r}")
    suits = rank > 0 and grid.ndim == x.ndim and grid.dtype in REALS
    if not suits or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        raise InputError(f"its grid must hold {rank} floats for each point of each image")
    if mode != "nearest" and x.dtype not in REALS:
        real = FLOAT64 if x.dtype in WIDE_INTEGERS else real_type(grid.dtype)
        require_float64(ctx, real)
        x, dtype = evaluate(ctx, cast_formula(real), x), x.dtype
        out = grid_sample(
            ctx, x, grid, align_corners=align_corners, mode=mode, padding_mode=padding_mode
        )
        return evaluate(ctx, cast_formula(dtype), out)
    order = order_like(x)
    out = ctx.empty((*x.shape[:2], *grid.shape[1:-1]), x.dtype, order)
    if not x.size or not out.size:
        fill(ctx, out, 0)
        return out
    limit = ctx.target.max_span
    if x.sliced(0, 0, 1).span_bytes > limit and not x.is_dense:
        x = copy(ctx, x)  # Only then can it be cut between channels.
    points = grid.unsqueezed(1).broadcast((*out.shape, rank))
    for image, target, part in _grid_pieces(x, out, points, limit):
        layout = ChannelLanes.of(image, target, grid.dtype != FLOAT64)
        block = 1 if order[-1] == 1 else _CHANNEL_BLOCK
        shape = (layout.shape[0], ceil_div(layout.shape[1], block), *layout.shape[2:])
        params: dict[str, Param] = {
            "count": math.prod(shape),
            "shape": tuple(shape[axis] for axis in order),
            "input": x.shape[2:],
            "channels": layout.shape[1],
            "block": block,
            "x_strides": layout.x_strides,
            "y_strides": layout.y_strides,
            "grid_strides": part.strides,
        }
        ctx.dispatch(
            "image/grid",
            ceil_div(math.prod(shape), THREADS),
            {"x": image, "grid": part},
            {"y": target},
            params,
            vectors=layout.vectors,
            order=order,
            mode=mode,
            padding=padding_mode,
            align_corners=bool(align_corners),
        )
    return out


def _grid_pieces(x: View, out: View, points: View, limit: int) -> Iterator[tuple[View, ...]]:
    """Any point may read any pixel, so `x` is cut only between images and channels."""
    largest = max(x, out, points, key=lambda view: view.span_bytes)
    axis = widest_axis(largest, 2 if largest is x else out.ndim)
    if largest.span_bytes <= limit or out.shape[axis] == 1:
        yield x, out, points
        return
    for start, count in halves(out.shape[axis]):
        image = x.sliced(axis, start, count) if axis < 2 else x
        target, part = (view.sliced(axis, start, count) for view in (out, points))
        yield from _grid_pieces(image, target, part, limit)


@operator("AffineGrid", types=FLOATS, float64=True, host=["size"])
def affine_grid(ctx: Context, theta: View, size: Array, *, align_corners: int = 0) -> View:
    dims = integers(size)
    rank = len(dims) - 2
    if rank < 1 or min(dims) < 0 or theta.shape != (dims[0], rank, rank + 1):
        raise InputError(f"its theta does not hold a matrix for each image of the size {dims}")
    out = ctx.empty((dims[0], *dims[2:], rank), theta.dtype)
    for (part,) in pieces([out], ctx.target.max_span, rank + 1) if out.size else ():
        image, *first, _ = map(int, np.unravel_index(part.offset, out.shape))
        params: dict[str, Param] = {
            "count": part.size,
            "shape": part.shape,
            "size": tuple(dims[2:]),
            "first": tuple(first),
            "margin": not align_corners,
            "theta_strides": theta.strides,
            "y_strides": part.strides,
        }
        reads = {"theta": theta.sliced(0, image, part.shape[0])}
        ctx.dispatch("image/affine_grid", ceil_div(part.size, THREADS), reads, {"y": part}, params)
    return out


@operator("DeformConv", types=FLOATS, float64=True)
def deform_conv(
    ctx: Context,
    x: View,
    w: View,
    offsets: View,
    bias: View | None = None,
    mask: View | None = None,
    *,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    offset_group: int = 1,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> View:
    """One kernel samples the windows, and the matrix product applies the filters to them."""
    window = make_window(x, w.shape[2:], strides, dilations, pads, "NOTSET")
    (batch, channels), (filters, each), taps = x.shape[:2], w.shape[:2], math.prod(window.kernel)
    is_even = min(group, offset_group) > 0 and not (filters % group or channels % offset_group)
    if not is_even or channels != each * group or tuple(kernel_shape or w.shape[2:]) != w.shape[2:]:
        raise InputError("its filters do not suit its input, groups or kernel_shape")
    for name, view, shape in (
        ("offset", offsets, (batch, offset_group * taps * (x.ndim - 2), *window.output)),
        ("mask", mask, (batch, offset_group * taps, *window.output)),
        ("bias", bias, (filters,)),
    ):
        if view is not None and view.shape != shape:
            raise InputError(f"its {name} must have the shape {shape}")
    order, pixels = channels_last(x.ndim), batch * math.prod(window.output)
    out = ctx.empty((batch, filters, *window.output), x.dtype, order)
    if not out.size:
        return out
    real = real_type(x.dtype, offsets.dtype, *([mask.dtype] if mask else []))
    lanes = 4 if math.gcd(each, channels // offset_group) % 4 == 0 and real != FLOAT64 else 1
    x = copy(ctx, x, order) if lanes == 4 and not x.has_vectors(1) else x
    right = reshape(ctx, w.permuted(order), (group, filters // group, taps * each)).permuted(
        (0, 2, 1)
    )
    rows = reshape(ctx, out.permuted(order), (pixels, group, filters // group))
    biases = [reshape(ctx, bias, rows.shape[1:]).broadcast(rows.shape)] if bias else []
    epilogue = (Epilogue(ADD_BIAS, tuple(biases)) if bias else Epilogue()).compile(x.dtype)
    reads = {"x": x, "offsets": offsets, **({"mask": mask} if mask else {})}
    pixel_bytes = max(real.itemsize * taps * channels, 1)
    most = max(min(ctx.target.max_span, MOST_SCRATCH_BYTES) // pixel_bytes, 1)
    windows = ctx.empty((min(most, pixels), group, taps * each), real)
    for first in range(0, pixels, most):
        count = min(most, pixels - first)
        left = windows.sliced(0, 0, count)
        params: dict[str, Param] = {
            "count": left.size // lanes,
            "shape": (count, group, taps, each // lanes),
            "first": first,
            "pixel": (batch, *window.output),
            "channels_per_offset": channels // offset_group,
            **window.params(x),
            **{f"{name}_strides": view.strides for name, view in reads.items()},
        }
        groups, vectors = ceil_div(left.size // lanes, THREADS), ("x", "y") * (lanes == 4)
        ctx.dispatch("image/deform", groups, reads, {"y": left}, params, vectors=vectors)
        result, *extras = (v.sliced(0, first, count).permuted((1, 0, 2)) for v in (rows, *biases))
        multiply_matrices(
            ctx, left.permuted((1, 0, 2)), right, OperandFormats.of(right), result, epilogue, extras
        )
    return out
