"""Formula rules for quantisation. They are internal, and no ONNX operators."""

import ml_dtypes
import numpy as np

from wgpu_runtime.dtypes import FLOAT32, INT32, DType
from wgpu_runtime.ops.elementwise import operators  # noqa: F401 (it makes operators of the rules so far)
from wgpu_runtime.ops.elementwise.casts import convert
from wgpu_runtime.ops.elementwise.formula import Term, Writer
from wgpu_runtime.ops.elementwise.rules import rule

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
    """Saturate `x`, in units of the scale, to a code. Integers are rounded before adding `zero`."""
    x = writer.let(f"round({x.code})" if to in CODE_BITS else x.code, FLOAT32)
    if zero:
        x = writer.apply("Add", x, convert(writer, zero, FLOAT32))
    if to not in CODE_BITS:
        return convert(writer, x, to, saturate)
    low, high = code_range(to)
    kept = f"select(clamp({x.code}, {low}.0, {high}.0), {low}.0, is_nan({x.code}))"
    # Beside 1.5 × 2^23, a small whole number is a float's last bits. llvmpipe's own conversion
    # goes lane by lane.
    whole = f"bitcast<i32>({kept} + 12582912.0) - 0x4b400000"
    return convert(writer, writer.let(whole, INT32), to)


@rule("Rescale")
def rescale(
    writer: Writer, total: Term, alpha: Term, a: Term, b: Term, y: Term | None = None
) -> Term:
    """An integer product of codes with the scales `a` and `b`, in units of the scale `y`."""
    factor = writer.apply("Mul", writer.apply("Mul", alpha, a), b)
    factor = divide_exactly(writer, factor, y) if y else factor
    return writer.apply("Mul", convert(writer, total, FLOAT32), factor)


@rule("Digit")
def digit(writer: Writer, x: Term, shift: int, bits: int) -> Term:
    """Some bits of a whole number's magnitude, with its sign."""
    magnitude = f"(i32(abs({x.code})) >> {shift}u) & {(1 << bits) - 1}"
    return writer.let(f"sign({x.code}) * f32({magnitude})", FLOAT32)
