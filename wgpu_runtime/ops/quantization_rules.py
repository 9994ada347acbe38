"""The steps that formulas quantise with. They are no ONNX operators."""

import ml_dtypes
import numpy as np
import onnx

from wgpu_runtime.dtypes import FLOAT32, INT32, DType
from wgpu_runtime.ops import elementwise  # noqa: F401 (it makes operators of the rules so far)
from wgpu_runtime.ops.formula import Term, Writer
from wgpu_runtime.ops.rules import convert, rule

#: The integer types that weights and activations are quantised to, and their bits.
CODE_BITS: dict[DType, int] = {
    np.dtype(getattr(ml_dtypes if bits < 8 else np, f"{sign}int{bits}")): bits
    for bits in (2, 4, 8, 16)
    for sign in ("", "u")
}


def code_range(dtype: DType) -> tuple[int, int]:
    limits = ml_dtypes.iinfo(dtype)
    return int(limits.min), int(limits.max)


@rule("DivideExactly")
def divide_exactly(writer: Writer, a: Term, b: Term) -> Term:
    writer.libraries.add("division")
    codes = [convert(writer, term, FLOAT32).code for term in (a, b)]
    return writer.let(f"divide_exactly({codes[0]}, {codes[1]})", FLOAT32)


@rule("Center")
def center(writer: Writer, x: Term, zero: Term | None = None) -> Term:
    """A code less its zero point, as float32."""
    value = convert(writer, x, FLOAT32)
    return writer.apply("Sub", value, convert(writer, zero, FLOAT32)) if zero else value


@rule("Dequantize")
def dequantize(
    writer: Writer, x: Term, scale: Term, zero: Term | None = None, to: DType = FLOAT32
) -> Term:
    value = writer.apply("Mul", center(writer, x, zero), convert(writer, scale, FLOAT32))
    return convert(writer, value, to)


@rule("Quantize")
def quantize(
    writer: Writer,
    x: Term,
    scale: Term,
    zero: Term | None = None,
    *,
    to: DType,
    precision: DType = FLOAT32,
    saturate: int = 1,
) -> Term:
    ratio = divide_exactly(writer, *(convert(writer, term, precision) for term in (x, scale)))
    return to_code(writer, convert(writer, ratio, precision), zero, to=to, saturate=saturate)


@rule("ToCode")
def to_code(
    writer: Writer, x: Term, zero: Term | None = None, *, to: DType, saturate: int = 1
) -> Term:
    """`x` is in units of the scale. Integers are rounded before the zero point is added."""
    x = writer.let(f"round({x.code})" if to in CODE_BITS else x.code, FLOAT32)
    if zero:
        x = writer.apply("Add", x, convert(writer, zero, FLOAT32))
    if to not in CODE_BITS:
        element = onnx.helper.np_dtype_to_tensor_dtype(to)
        return writer.apply("Cast", x, to=element, saturate=saturate)
    low, high = code_range(to)
    kept = f"select(clamp({x.code}, {low}.0, {high}.0), {low}.0, is_nan({x.code}))"
    return convert(writer, writer.let(f"i32({kept})", INT32), to)
