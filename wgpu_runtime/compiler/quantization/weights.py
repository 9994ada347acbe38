"""Recognises a quantised weight among a graph's constants, and packs it for the device."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from wgpu_runtime.compiler.graph import Graph
from wgpu_runtime.dtypes import FLOAT32, FLOATS, INT8, UINT8, UINT32, Array, DType, Shape
from wgpu_runtime.graph import Constant, Layer, Slicer, pieces_of, spans
from wgpu_runtime.ops import CODE_BITS, Encoding, code_range, named_type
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
        compute = functools.partial(_unpack, source.size // n, length, dtype)
        return _in_rows(("unpacked", length, dtype), (n, length), dtype, compute, source)

    middle = functools.partial(np.array, 1 << (bits - 1), dtype)
    zeros = (
        unpacked(zeros, blocks, blocks) if zeros else Constant(("middle", dtype), (), dtype, middle)
    )
    codes = unpacked(packed, blocks * block, k)
    if not codes or not zeros or scales.size != n * blocks or scales.dtype not in FLOATS:
        return None
    grid = _in_rows("grid", (n, blocks), scales.dtype, lambda x: x.reshape(-1, blocks), scales)
    return QuantizedConstant(codes, grid, zeros, 1, block, scales.dtype)


def _in_rows(
    transform: Hashable, shape: Shape, dtype: DType, compute: Callable[..., Array], source: Constant
) -> Constant:
    """Each row is computed from its share of the source, which may be flat."""
    axes = [0] if source.shape[:1] == shape[:1] else []
    return Constant.derive((transform, shape), shape, dtype, compute, [source], axes)


def _unpack(stored: int, length: int, dtype: DType, packed: Array) -> Array:
    bits, rows = CODE_BITS[dtype], packed.reshape(-1, stored)
    codes = np.stack([(rows >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)], -1)
    return codes.reshape(len(rows), -1)[:, :length].view(dtype)


def as_integers(codes: Constant, zeros: Constant | None, n_axis: int) -> QuantizedConstant:
    """The right operand of an integer product, as a quantised weight with scale 1."""
    one = Constant("one", (), FLOAT32, functools.partial(np.ones, (), FLOAT32))
    return QuantizedConstant(codes, one, zeros, n_axis, 0, FLOAT32)


def max_l1_norm(weight: QuantizedConstant) -> int:
    """The largest L1 norm among the columns of an integer operand, less its zero points."""
    count = weight.codes.shape[weight.axis]
    parts = map(_columns(weight, weight.axis), spans(weight.codes, count))
    centered = (codes.astype(np.int16) - zeros for codes, _, zeros in parts)
    return max(int(np.abs(values).sum(1, np.int64).max()) for values in centered)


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
    weight: QuantizedConstant, n_axis: int, *, wants_sums: bool = False
) -> tuple[Encoding, Constant] | None:
    """The weight's encoding, and a row of words for each position along `n_axis`.

    None if no encoding can hold it.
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
    zeros = pieces_of(weight.zeros) if weight.zeros else [np.zeros(())]
    has_zeros = any(np.any(x.astype(np.int16) - lowest != 1 << (bits - 1)) for x in zeros)
    encoding = Encoding(bits, block, has_zeros, wants_sums and not has_zeros)

    def rows() -> Slicer:
        columns = _columns(weight, n_axis)
        return lambda span: encoding.encode(*columns(span))

    transform = "coded", encoding, grid, n_axis
    return encoding, Constant.derive(
        transform,
        (n, encoding.words(k)),
        UINT32,
        lambda *_: rows()(range(n)),
        weight.parts,
        lambda axis: None if axis else rows(),
    )


def _columns(weight: QuantizedConstant, n_axis: int) -> Callable[[range], list[Array]]:
    """Gives the unsigned codes, scales and zero points of some columns, each in a row for each."""
    grid, dtype = weight.grid or (), weight.codes.dtype

    def on_grid(parameter: Constant) -> Slicer:
        if parameter.shape == grid and grid[n_axis] > 1:
            return parameter.slicer(n_axis)
        shape = *grid[:n_axis], weight.codes.shape[n_axis], *grid[n_axis + 1 :]
        array = np.broadcast_to(_on_grid(parameter.array(), grid), shape)
        return Constant.of(array).slicer(n_axis)

    zeros = weight.zeros or Constant.of(np.zeros((), dtype))
    slicers = weight.codes.slicer(n_axis), on_grid(weight.scales), on_grid(zeros)

    def columns(span: range) -> list[Array]:
        codes, scales, zeros = (read(span) for read in slicers)
        parts = _unsigned(codes), scales, _unsigned(zeros)
        return [x.T if n_axis else np.moveaxis(x, 1, -1).reshape(len(x), -1) for x in parts]

    return columns


def _unsigned(codes: Array) -> Array:
    lowest, _ = code_range(codes.dtype)
    if not lowest:
        return codes.astype(UINT8, copy=False)
    return np.asarray(np.add(codes.astype(INT8, copy=False).view(UINT8), np.uint8(-lowest)))
