"""Conversions between element types, as WGSL for a formula."""

import ml_dtypes
import onnx

from wgpu_runtime.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    SIGNED,
    SMALL_FLOATS,
    SMALL_INTEGERS,
    STORABLE,
    UINT32,
    UINT64,
    DType,
    wgsl_type,
)
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.ops.elementwise.formula import Formula, Input, Term, Writer

#: What each `round_mode` adds to the fraction of a float32 that is cut to a power of two.
_INCREMENTS = {"up": 0x7FFFFF, "nearest": 0x400000, "down": 0}


def cast_formula(dtype: DType, **options: int | str) -> Formula:
    return Formula.of("Cast", Input(0), to=onnx.helper.np_dtype_to_tensor_dtype(dtype), **options)


def convert(
    writer: Writer, x: Term, dtype: DType, saturate: int = 1, round_mode: str = "up"
) -> Term:
    """ONNX's Cast. A term of a small float or integer type holds its bits, as a u32."""
    for each in (x.dtype, dtype):
        if each not in STORABLE:
            raise UnsupportedError(f"no shader takes {'string' if each.kind == 'O' else each} here")
    if SMALL_FLOATS & {x.dtype, dtype} or FLOAT64 in (x.dtype, dtype):
        writer.libraries.add("conversions")
    x = unpacked(writer, x)
    if dtype in SMALL_INTEGERS:
        return _to_small_integer(writer, x, dtype)
    if dtype in SMALL_FLOATS:
        arguments = [_to_float(x, dtype), "true" if saturate else "false"]
        if dtype.name == "float8_e8m0fnu":
            if round_mode not in _INCREMENTS:
                raise InputError(f"its round_mode must be up, down or nearest, not {round_mode!r}")
            arguments.append(f"{_INCREMENTS[round_mode]}u")
        code = f"{dtype.name}_bits({', '.join(arguments)})"
    elif dtype in FLOATS:
        code = _to_float(x, dtype)
        code = code if dtype == FLOAT32 else f"{dtype.name}_value({dtype.name}_bits({code}))"
    elif dtype == FLOAT64:
        code = _to_float64(x)
    elif dtype == BOOL:
        code = _to_bool(x)
    else:
        code = _to_wide(x)
        code = code if dtype.itemsize == 8 else f"bitcast<{wgsl_type(dtype)}>({code}.x)"
    return writer.let(code, dtype)


def unpacked(writer: Writer, x: Term) -> Term:
    """A small float as a float32 and a small integer in 32 bits; any other term as it is."""
    if x.dtype in SMALL_FLOATS:
        writer.libraries.add("conversions")
        return writer.let(f"{x.dtype.name}_value({x.code})", FLOAT32)
    if x.dtype in SMALL_INTEGERS:
        limits = ml_dtypes.iinfo(x.dtype)
        dtype, unused = INT32 if limits.min else UINT32, 32 - limits.bits
        return writer.let(f"bitcast<{wgsl_type(dtype)}>({x.code} << {unused}u) >> {unused}u", dtype)
    return x


def _to_bool(x: Term) -> str:
    if x.dtype in FLOATS:
        return f"(bitcast<u32>({x.code}) << 1u) != 0u"
    if x.dtype == FLOAT64:
        return f"({x.code}.x | ({x.code}.y << 1u)) != 0u"
    return f"any({x.code} != vec2u())" if x.dtype.itemsize == 8 else f"bool({x.code})"


def _to_wide(x: Term) -> str:
    if x.dtype in (INT64, UINT64):
        return x.code
    if x.dtype in FLOATS or x.dtype == FLOAT64:
        return f"{'float64' if x.dtype == FLOAT64 else 'float'}_to_64({x.code})"
    return f"sign_extend({x.code})" if x.dtype in SIGNED else f"vec2u(u32({x.code}), 0u)"


def _to_float(x: Term, goal: DType) -> str:
    """An f32, which is rounded again if `goal` is narrower."""
    if x.dtype == FLOAT64:
        return f"float64_to_float({x.code}, {'false' if goal == FLOAT32 else 'true'})"
    return f"{x.dtype.name}_to_float({x.code})" if x.dtype.itemsize == 8 else f"f32({x.code})"


def _to_float64(x: Term) -> str:
    if x.dtype == FLOAT64:
        return x.code
    if x.dtype in FLOATS:
        return f"float_to_float64({x.code})"
    return f"{'int64' if x.dtype in SIGNED else 'uint64'}_to_float64({_to_wide(x)})"


def _to_small_integer(writer: Writer, x: Term, dtype: DType) -> Term:
    limits = ml_dtypes.iinfo(dtype)
    code = f"{_to_wide(x)}.x & {2**limits.bits - 1}u"
    if x.dtype in FLOATS or x.dtype == FLOAT64:
        # ONNX leaves floats out of range undefined. They give 0, as they do on the host.
        value = writer.let(_to_float(x, dtype), FLOAT32).code
        fits = f"({value} > {limits.min - 1}.0) & ({value} < {limits.max + 1}.0)"
        code = f"select(0u, {code}, {fits})"
    return writer.let(code, dtype)
