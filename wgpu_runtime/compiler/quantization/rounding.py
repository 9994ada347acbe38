"""Rounds a weight to the codes, scales and zero points that DequantizeLinear takes."""

import ml_dtypes
import numpy as np

from wgpu_runtime.dtypes import FLOAT32, INT8, UINT8, Array, DType

#: How many 4-bit weights share a scale and a zero point.
BLOCK = 32


def _steps(ranges: Array, count: float, dtype: DType) -> Array:
    """The scales, in the weight's type, that cut `ranges` into `count` steps."""
    return np.maximum(ranges / count, ml_dtypes.finfo(dtype).smallest_normal).astype(dtype)


def to_channels(array: Array, axis: int) -> tuple[Array, ...]:
    """Symmetric int8 codes, with a scale for each index of `axis`."""
    values = array.astype(FLOAT32)
    others = tuple(other for other in range(array.ndim) if other != axis)
    scales = _steps(np.abs(values).max(others, keepdims=True), 127, array.dtype)
    values /= scales.astype(FLOAT32)
    return np.rint(values, out=values).clip(-127, 127).astype(INT8), scales.reshape(-1)


def to_blocks(array: Array, axis: int) -> tuple[Array, ...]:
    """uint4 codes, with a scale and a zero point for each block along `axis`."""
    rows = np.moveaxis(array, axis, 0)
    codes, scales, zeros = np.empty(rows.shape, UINT8), [], []
    for start in range(0, len(rows), BLOCK):
        block = np.ascontiguousarray(rows[start : start + BLOCK], FLOAT32)
        low, high = block.min(0, initial=0), block.max(0, initial=0)
        scales.append(_steps(high / 2 - low / 2, 7.5, array.dtype))
        step = scales[-1].astype(FLOAT32)
        zeros.append(np.rint(-low / step).clip(0, 15))
        codes[start : start + BLOCK] = (np.rint(block / step) + zeros[-1]).clip(0, 15)
    parts = codes.astype(ml_dtypes.uint4), np.stack(scales), np.stack(zeros).astype(ml_dtypes.uint4)
    return tuple(np.moveaxis(part, 0, axis) for part in parts)
