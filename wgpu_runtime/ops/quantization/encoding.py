"""The device format of a quantised weight. shaders/quantization/codes.wgsl decodes it.

Each column of the K by N matrix becomes a column of 32-bit words: its packed codes, then a float32
scale for each block, then any zero points, four to a word, or else any sum of its codes. So one
binding holds it all, and it is cut into panels as a float matrix is.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wgpu_runtime.dtypes import FLOAT32, INT32, UINT8, UINT32, Array, DType
from wgpu_runtime.ops.view import Packed, View
from wgpu_runtime.sizes import ceil_div, round_up


class Encoding(NamedTuple):
    """The format of a weight that is (code - zero point) * scale, with unsigned codes."""

    #: 4 or 8.
    bits: int
    #: How many rows share a scale: a multiple of 4, or 0 for all.
    block: int
    #: Whether zero points are stored. If not, the zero point is the middle code.
    has_zeros: bool
    #: Whether each column's sum of (code - zero point) is stored, as packed dot products need.
    has_sums: bool = False

    def blocks(self, k: int) -> int:
        return ceil_div(k, self.block) if self.block else 1

    def words(self, k: int) -> int:
        """The words in a column of `k` codes."""
        blocks = self.blocks(k)
        extra = ceil_div(blocks, 4) * self.has_zeros + self.has_sums
        return ceil_div(k * self.bits, 32) + blocks + extra

    def encode(self, codes: Array, scales: Array, zeros: Array) -> Array:
        """[N, K] codes, with [N, blocks] scales and zero points, as [N, words]."""
        codes = _filled(codes, 32 // self.bits, zeros[:, -1:])
        if self.bits == 4:
            codes = codes[:, 0::2] | (codes[:, 1::2] << 4)
        parts = [codes, scales.astype(FLOAT32), *[_filled(zeros, 4, 0)] * self.has_zeros]
        if self.has_sums:
            parts.append(codes.sum(1, INT32, keepdims=True) - np.int32(128 * codes.shape[1]))
        return np.hstack([np.ascontiguousarray(part).view(UINT32) for part in parts])


def _filled(rows: Array, multiple: int, filler: Array | int) -> Array:
    count, length = rows.shape
    padded = np.empty((count, round_up(length, multiple)), UINT8)
    padded[:, :length], padded[:, length:] = rows, filler
    return padded


class LeftCodes(NamedTuple):
    """Says that the other factor's int32 elements are words of four codes."""

    dtype: DType
    zero: View | None


@dataclass(slots=True, eq=False)
class QuantizedPanels(Packed):
    """A view of a quantised weight's panels, with their encoding."""

    encoding: Encoding | None = None
    left_codes: LeftCodes | None = None
