"""Recognises a quantised weight among a graph's constants, and packs it for the device."""

import functools
import math
from typing import NamedTuple

import numpy as np

from wgpu_runtime.compiler.graph import Graph
from wgpu_runtime.dtypes import FLOAT32, FLOATS, INT8, UINT8, UINT32, Array, DType, Shape
from wgpu_runtime.graph import Constant, Layer
from wgpu_runtime.ops import CODE_BITS, Encoding, code_range, named_type, panel_shape, to_panels
from wgpu_runtime.sizes import ceil_div


class QuantizedConstant(NamedTuple):
    """The inputs and attributes of a DequantizeLinear, all constant."""

    codes: Constant
    scales: Constant
    zeros: Constant | None
    axis: int
    block: int
    dtype: DType

    @property
    def parts(self) -> list[Constant]:
        return [part for part in (self.codes, self.scales, self.zeros) if part is not None]

    @property
    def grid(self) -> Shape | None:
        """The shape of the scales, at the rank of the codes. None if the two do not match."""
        shape, given = self.codes.shape, {part.shape for part in self.parts[1:] if part.size != 1}
        if not given:
            return (1,) * len(shape)
        if not 0 <= self.axis < len(shape) or self.block < 0:
            return None
        if not self.block:
            grid = tuple(dim if axis == self.axis else 1 for axis, dim in enumerate(shape))
            return grid if given == {(shape[self.axis],)} else None
        grid = tuple(ceil_div(n, self.block) if i == self.axis else n for i, n in enumerate(shape))
        return grid if given == {grid} else None


def as_quantized(graph: Graph, layer: Layer) -> QuantizedConstant | None:
    """The layer's quantised weight, if it is a valid DequantizeLinear of constants."""
    if not all(name in graph.constants for name in layer.inputs):
        return None
    codes, scales, *zeros = (graph.constants[name] for name in layer.inputs)
    axis = layer.attributes.get("axis", 1)
    weight = QuantizedConstant(
        codes,
        scales,
        zeros[0] if zeros else None,
        axis + len(codes.shape) * (axis < 0),
        layer.attributes.get("block_size", 0),
        named_type(layer.attributes.get("output_dtype", 0), scales.dtype),
    )
    return weight if weight.grid is not None and weight.dtype in FLOATS else None


def from_n_bits(graph: Graph, layer: Layer) -> QuantizedConstant | None:
    """The [N, K] weight of a MatMulNBits, if it is constant and has no `g_idx`."""
    names = (*layer.inputs[1:], "", "")[:4]
    packed, scales, zeros = (graph.constants.get(name) for name in names[:3])
    n, k, block = (layer.attributes.get(name, 0) for name in ("N", "K", "block_size"))
    if not packed or not scales or (names[2] and not zeros) or names[3] or min(n, k, block) < 1:
        return None
    bits, blocks = layer.attributes.get("bits", 4), ceil_div(k, block)
    dtype = next(d for d, size in CODE_BITS.items() if size == bits and not code_range(d)[0])

    def unpacked(source: Constant, stored: int, length: int) -> Constant | None:
        if source.dtype != UINT8 or source.size != n * ceil_div(stored * bits, 8):
            return None
        compute = functools.partial(_unpack, (n, length), dtype)
        return Constant.derive(
            ("unpacked", n, length, dtype), (n, length), dtype, compute, [source]
        )

    middle = functools.partial(np.array, 1 << (bits - 1), dtype)
    zeros = (
        unpacked(zeros, blocks, blocks) if zeros else Constant(("middle", dtype), (), dtype, middle)
    )
    codes = unpacked(packed, blocks * block, k)
    if not codes or not zeros or scales.size != n * blocks or scales.dtype not in FLOATS:
        return None
    grid = Constant.derive(
        ("grid", n), (n, blocks), scales.dtype, lambda x: x.reshape(n, -1), [scales]
    )
    return QuantizedConstant(codes, grid, zeros, 1, block, scales.dtype)


def _unpack(shape: Shape, dtype: DType, packed: Array) -> Array:
    bits, rows = CODE_BITS[dtype], packed.reshape(shape[0], -1)
    codes = np.stack([(rows >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)], -1)
    return codes.reshape(shape[0], -1)[:, : shape[1]].view(dtype)


def as_integers(codes: Constant, zeros: Constant | None, n_axis: int) -> QuantizedConstant:
    """The right operand of an integer product, as a quantised weight with scale 1."""
    one = Constant("one", (), FLOAT32, functools.partial(np.ones, (), FLOAT32))
    return QuantizedConstant(codes, one, zeros, n_axis, 0, FLOAT32)


def max_l1_norm(weight: QuantizedConstant) -> int:
    """The largest L1 norm among the columns of an integer operand, less its zero points."""
    values = weight.codes.array().astype(np.int16)
    if weight.zeros:
        values -= _on_grid(weight.zeros.array(), weight.grid or ())
    others = tuple(axis for axis in range(values.ndim) if axis != weight.axis)
    return int(np.abs(values, out=values).sum(others, np.int64).max())


def dequantized(weight: QuantizedConstant) -> Constant:
    """The weight as floats. It must be quantised per tensor or per axis, not in blocks."""
    transform = "dequantized", weight.grid, weight.dtype
    compute = functools.partial(_dequantize, weight.grid or (), weight.dtype)
    return Constant.derive(transform, weight.codes.shape, weight.dtype, compute, weight.parts)


def _dequantize(grid: Shape, dtype: DType, codes: Array, *parameters: Array) -> Array:
    scales, *zeros = (_on_grid(part, grid).astype(FLOAT32) for part in parameters)
    return np.asarray((codes.astype(FLOAT32) - sum(zeros)) * scales).astype(dtype)


def _on_grid(parameter: Array, grid: Shape) -> Array:
    return np.broadcast_to(parameter.reshape(grid if parameter.size > 1 else ()), grid)


def pack_weight(
    weight: QuantizedConstant, n_axis: int, groups: int = 0, *, wants_sums: bool = False
) -> tuple[Encoding, Constant] | None:
    """The weight's encoding and its packed panels, or None if no encoding can hold it.

    The panels' columns run along `n_axis`. Pass `groups` for convolution filters.
    """
    shape, grid, dtype = weight.codes.shape, weight.grid, weight.codes.dtype
    bits = CODE_BITS.get(dtype, 32)
    if grid is None or bits > 8 or 0 in shape or (weight.zeros and weight.zeros.dtype != dtype):
        return None
    n, k, k_axis = shape[n_axis], math.prod(shape) // shape[n_axis], 1 - n_axis
    block = 0
    if math.prod(grid) > grid[n_axis] or grid[n_axis] not in (1, n):
        block = min(weight.block, shape[k_axis])
        # K runs over a filter's taps, then its channels. Each tap must start a block.
        is_aligned = block and block % 4 == 0 and (k == shape[k_axis] or shape[k_axis] % block == 0)
        if weight.axis != k_axis or not is_aligned:
            return None
    bits, lowest = max(bits, 4), code_range(dtype)[0]
    zeros = weight.zeros.array().astype(np.int16) if weight.zeros else 0
    has_zeros = bool(np.any(zeros - lowest != 1 << (bits - 1)))
    encoding = Encoding(bits, block, has_zeros, wants_sums and not has_zeros)
    transform = "coded", encoding, grid, n_axis, groups
    panels = (*[groups] * bool(groups), *panel_shape(encoding.words(k), n // (groups or 1)))
    compute = functools.partial(_encode, *transform[1:])
    return encoding, Constant.derive(transform, panels, UINT32, compute, weight.parts)


def _encode(
    encoding: Encoding,
    grid: Shape,
    n_axis: int,
    groups: int,
    codes: Array,
    scales: Array,
    zeros: Array | None = None,
) -> Array:
    count = codes.shape[n_axis]

    def by_column(array: Array) -> Array:
        rows = array.T if n_axis else np.moveaxis(array, 1, -1).reshape(len(array), -1)
        return np.broadcast_to(rows, (count, rows.shape[1]))

    zeros = np.zeros((), codes.dtype) if zeros is None else zeros
    words = encoding.encode(
        by_column(_unsigned(codes)),
        by_column(_on_grid(scales, grid)),
        by_column(_on_grid(_unsigned(zeros), grid)),
    )
    return to_panels(
        words.reshape(groups, -1, words.shape[1]).swapaxes(1, 2) if groups else words.T
    )


def _unsigned(codes: Array) -> Array:
    lowest, _ = code_range(codes.dtype)
    if not lowest:
        return codes.astype(UINT8, copy=False)
    return np.asarray(np.add(codes.astype(INT8, copy=False).view(UINT8), np.uint8(-lowest)))
