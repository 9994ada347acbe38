"""Operators that rearrange or crop images, by the strided copy."""

from collections.abc import Sequence

from wgpu_runtime.dtypes import STORABLE
from wgpu_runtime.errors import InputError
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.kernel import copy_into, reshape
from wgpu_runtime.ops.index.movement import Integers, distinct_axes, integers, kept_order, pad
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View


def _paired(ctx: Context, deep: View, wide: View, size: int, mode: str) -> tuple[View, View]:
    """Both as [N, C, rows, row in block, columns, column in block]. Neither is copied."""
    (batch, _, rows, columns), channels = deep.shape, wide.shape[1]
    if mode == "DCR":
        blocks = reshape(ctx, deep, (batch, size, size, channels, rows, columns))
        blocks = blocks.permuted((0, 3, 4, 1, 5, 2))
    else:
        blocks = reshape(ctx, deep, (batch, channels, size, size, rows, columns))
        blocks = blocks.permuted((0, 1, 4, 2, 5, 3))
    return blocks, reshape(ctx, wide, blocks.shape)


def _check_blocks(x: View, size: int, mode: str) -> None:
    if x.ndim != 4 or size < 1 or mode not in ("DCR", "CRD"):
        raise InputError("it needs an input of rank 4, a positive blocksize, and mode DCR or CRD")


@operator("DepthToSpace", types=STORABLE)
def depth_to_space(ctx: Context, x: View, *, blocksize: int, mode: str = "DCR") -> View:
    _check_blocks(x, blocksize, mode)
    batch, channels, rows, columns = x.shape
    if channels % blocksize**2:
        raise InputError(f"{channels} channels do not make blocks of {blocksize} by {blocksize}")
    shape = batch, channels // blocksize**2, rows * blocksize, columns * blocksize
    out = ctx.empty(shape, x.dtype, kept_order(ctx, x))
    copy_into(ctx, *_paired(ctx, x, out, blocksize, mode))
    return out


@operator("SpaceToDepth", types=STORABLE)
def space_to_depth(ctx: Context, x: View, *, blocksize: int, mode: str = "DCR") -> View:
    _check_blocks(x, blocksize, mode)
    batch, channels, rows, columns = x.shape
    if rows % blocksize or columns % blocksize:
        raise InputError(f"its height and width must be multiples of {blocksize}")
    shape = batch, channels * blocksize**2, rows // blocksize, columns // blocksize
    out = ctx.empty(shape, x.dtype, kept_order(ctx, x))
    target, source = _paired(ctx, out, x, blocksize, mode)
    copy_into(ctx, source, target)
    return out


@operator("CenterCropPad", types=STORABLE, host=["shape"])
def center_crop_pad(
    ctx: Context, x: View, shape: Integers, *, axes: Sequence[int] | None = None
) -> View:
    chosen, dims = distinct_axes(axes or range(x.ndim), x.ndim), integers(shape)
    if len(dims) != len(chosen) or min(dims, default=0) < 0:
        raise InputError(f"the shape {dims} must give a length for each of the axes {chosen}")
    added = [dim - x.shape[axis] for axis, dim in zip(chosen, dims, strict=True)]
    # An odd element is added or dropped at the end.
    before = [int(count / 2) for count in added]
    after = [count - first for count, first in zip(added, before, strict=True)]
    return pad(ctx, x, before + after, axes=chosen)
