"""The array functions that work on the bits of floats. Saved, they need ONNX's BitCast."""

from typing import Any

import numpy as np
import onnx

from wgpu_runtime.arrays.creation import astype, in_type
from wgpu_runtime.arrays.elementwise import isnan, less, logical_or
from wgpu_runtime.arrays.expressions import Element, compute
from wgpu_runtime.arrays.out import with_out
from wgpu_runtime.arrays.primitives import apply, as_operand, device_of
from wgpu_runtime.arrays.ufuncs import loop_types, operands_and_numbers
from wgpu_runtime.dtypes import BOOL, DType
from wgpu_runtime.memory import Tensor

__all__ = [
    "copysign", "nextafter", "signbit",
]  # fmt: skip


def _viewed(x: Tensor, dtype: DType) -> Tensor:
    return apply("BitCast", x, to=onnx.helper.np_dtype_to_tensor_dtype(dtype))


def _bits(x: Tensor) -> Tensor:
    return _viewed(x, np.dtype(f"i{x.dtype.itemsize}"))


def _floats(name: str, *values: Any) -> list[Tensor]:
    operands = operands_and_numbers(*values)
    dtype = loop_types(name, operands)[0]
    device = device_of(operands)
    return [in_type(x, dtype, device) for x in operands]


def _magnitude(bits: Element) -> Element:
    return bits.op("BitwiseAnd", int(np.iinfo(bits.dtype).max))


def _with_sign(magnitude: Element, is_negative: Element) -> Element:
    lowest = int(np.iinfo(magnitude.dtype).min)
    return is_negative.choose(magnitude.op("BitwiseOr", lowest), magnitude)


@with_out
def signbit(x: Any, /) -> Tensor:
    """Whether the sign is set, as it is in -0."""
    x = as_operand(x)
    return less(_bits(astype(x, loop_types("signbit", [x])[0], copy=False)), 0)


@with_out
def copysign(x1: Any, x2: Any, /) -> Tensor:
    """The magnitude of `x1` with the sign of `x2`."""
    floats = _floats("copysign", x1, x2)
    bits = [_bits(x) for x in floats]
    result = compute(lambda a, b: _with_sign(_magnitude(a), b < 0), bits, [bits[0].dtype] * 2)
    return _viewed(result, floats[0].dtype)


@with_out
def nextafter(x1: Any, x2: Any, /) -> Tensor:
    """The float next to `x1` in the direction of `x2`."""
    floats = _floats("nextafter", x1, x2)
    bits = [_bits(x) for x in floats]

    def rule(a: Element, b: Element, is_nan: Element) -> Element:
        start, goal = ((x < 0).choose(-_magnitude(x), x) for x in (a, b))
        end = (start < goal).choose(start + 1, start - 1)
        moved = _with_sign(end.op("Abs"), end.equals(0).choose(a, end) < 0)
        return is_nan.choose(int(np.iinfo(a.dtype).max), start.equals(goal).choose(b, moved))

    either = logical_or(*map(isnan, floats))
    result = compute(rule, [*bits, either], [bits[0].dtype, bits[0].dtype, BOOL])
    return _viewed(result, floats[0].dtype)
