"""The com.microsoft operators whose weights are quantised in blocks."""

import math
from collections.abc import Sequence

import numpy as np

from wgpu_runtime.dtypes import FLOAT64, FLOATS, INT32, STORABLE, UINT8, DType
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.kernel import apply, reshape
from wgpu_runtime.ops.index.gather import gather
from wgpu_runtime.ops.linalg.matmul import matmul
from wgpu_runtime.ops.norm.contrib import MICROSOFT
from wgpu_runtime.ops.quantization.bit_packing import unpack
from wgpu_runtime.ops.quantization.linear import dequantize_linear
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View, normalize_axis
from wgpu_runtime.sizes import ceil_div


def _unknown_layout(layer: Layer, types: Sequence[DType | None]) -> str | None:
    if layer.attributes.get("weight_prepacked"):
        return "its weight is packed for another runtime's kernels"
    return None if layer.attributes.get("bits", 4) in (2, 4, 8) else "its bits must be 2, 4 or 8"


@operator("MatMulNBits", domain=MICROSOFT, types=FLOATS | {UINT8, INT32}, check=_unknown_layout)
def matmul_nbits(
    ctx: Context,
    a: View,
    b: View,
    scales: View,
    zeros: View | None = None,
    block_of_row: View | None = None,
    bias: View | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> View:
    """The general case, through a float copy. The compiler packs constant weights instead."""
    blocks = ceil_div(K, max(block_size, 1))

    def by_column(view: View, count: int) -> View:
        is_packed = view.dtype == UINT8
        shape = N, ceil_div(count * bits, 8) if is_packed else count
        if view.size != math.prod(shape) or block_size < 1:
            raise InputError(
                f"an input of shape {view.shape} does not suit its K, N and block_size"
            )
        rows = reshape(ctx, view, shape)
        return unpack(ctx, rows, count, bits=bits) if is_packed else rows

    codes = by_column(b, blocks * block_size).sliced(1, 0, K)
    middle = np.array(1 << (bits - 1), UINT8)
    zeros = by_column(zeros, blocks) if zeros else ctx.upload(middle).broadcast((N, blocks))
    parameters = [by_column(scales, blocks), zeros]
    if block_of_row:
        parameters = [gather(ctx, x, block_of_row, axis=1) for x in parameters]
    weight = dequantize_linear(
        ctx, codes, *parameters, block_size=1 if block_of_row else block_size
    )
    y = matmul(ctx, a, weight.permuted((1, 0)))
    return apply(ctx, "Add", y, bias) if bias else y


def _blocks_along_gather(layer: Layer, types: Sequence[DType | None]) -> str | None:
    if layer.attributes.get("gather_axis", 0) == layer.attributes.get("quantize_axis", 1):
        return "no shader gathers along the axis of the blocks"
    return _unknown_layout(layer, types)


@operator(
    "GatherBlockQuantized", domain=MICROSOFT, types=STORABLE - {FLOAT64}, check=_blocks_along_gather
)
def gather_block_quantized(
    ctx: Context,
    table: View,
    indices: View,
    scales: View,
    zeros: View | None = None,
    *,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> View:
    """Only the rows that are asked for are decoded."""
    axis, blocked = (normalize_axis(each, table.ndim) for each in (gather_axis, quantize_axis))
    is_packed = table.dtype == UINT8 and bits < 8
    if axis == blocked or (is_packed and axis == table.ndim - 1) or scales.ndim != table.ndim:
        raise InputError("its blocks and packed codes must not lie along its gather_axis")
    wanted = list(table.shape)
    wanted[-1] *= 8 // bits if is_packed else 1
    wanted[blocked] = scales.shape[blocked]
    grid = gather(ctx, scales.broadcast(tuple(wanted)), indices, axis=axis)
    codes = gather(ctx, table, indices, axis=axis)
    zeros = zeros and gather(ctx, zeros, indices, axis=axis)
    if is_packed:
        codes = unpack(ctx, codes, codes.shape[-1] * 8 // bits, bits=bits)
        zeros = zeros and unpack(ctx, zeros, grid.shape[-1], bits=bits)
    if not zeros and table.dtype == UINT8:
        zeros = ctx.upload(np.array(1 << (bits - 1), UINT8)).broadcast(grid.shape)
    blocked += (indices.ndim - 1) * (blocked > axis)
    block = block_size or codes.shape[blocked]
    return dequantize_linear(ctx, codes, grid, zeros, axis=blocked, block_size=block)
