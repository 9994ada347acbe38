"""Element types, and how each is stored on the device.

A buffer holds exactly the bytes of the little-endian NumPy array, on every adapter. Kernels
unpack narrow types from 32-bit words and treat 64-bit types as pairs of words, so no type needs
an optional feature to be stored, moved or converted.
"""

import functools
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from wgpu_runtime.errors import InputError

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
UINT32: DType = np.dtype(np.uint32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)

FLOATS = frozenset({FLOAT32, FLOAT16, BFLOAT16})
SIGNED = frozenset(np.dtype(f"i{size}") for size in (1, 2, 4, 8))
UNSIGNED = frozenset(np.dtype(f"u{size}") for size in (1, 2, 4, 8))
INTEGERS = SIGNED | UNSIGNED
NUMBERS = FLOATS | INTEGERS
#: The types that kernels compute with.
COMPUTABLE = NUMBERS | {BOOL}
#: These and the small integers take a byte an element, as in NumPy.
SMALL_FLOATS = frozenset(
    np.dtype(getattr(ml_dtypes, name))
    for name in (
        "float8_e4m3fn",
        "float8_e4m3fnuz",
        "float8_e5m2",
        "float8_e5m2fnuz",
        "float8_e8m0fnu",
        "float6_e2m3fn",
        "float6_e3m2fn",
        "float4_e2m1fn",
    )
)
SMALL_INTEGERS = frozenset(
    np.dtype(getattr(ml_dtypes, name)) for name in ("int4", "uint4", "int2", "uint2")
)
#: The types that kernels load as plain bits. Formulas convert them.
OPAQUE = SMALL_FLOATS | SMALL_INTEGERS | {FLOAT64}
#: The types that operators take.
STORABLE = COMPUTABLE | OPAQUE
#: Tensors also hold complex numbers, which operators get as pairs of real ones.
REAL_OF = {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}
COMPLEX_OF = {FLOAT32: COMPLEX64, FLOAT64: COMPLEX128}


def wgsl_type(dtype: DType) -> str:
    """The WGSL type that an element has once it is loaded."""
    if dtype in FLOATS:
        return "f32"
    if dtype == BOOL:
        return "bool"
    if dtype.itemsize == 8:
        return "vec2u"
    return "i32" if dtype in SIGNED else "u32"


def storable(dtype: npt.DTypeLike) -> DType:
    """`dtype` in native byte order, if a tensor can hold it."""
    try:
        found = np.dtype(dtype)
    except TypeError as error:
        raise InputError(f"{dtype!r} is not a data type. Pass one such as np.float32.") from error
    found = found if found.isnative else found.newbyteorder("=")
    if found not in STORABLE and found not in REAL_OF:
        raise InputError(
            f"A tensor cannot hold {found} elements. Convert them to a bool, integer, "
            "floating-point or complex type."
        )
    return found


def as_bytes(array: Array) -> Array:
    """The bytes of an array in row-major order, with no copy where it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def as_pairs(array: Array) -> Array:
    """Complex numbers as real ones, with a last axis of 2."""
    return as_bytes(array).view(REAL_OF[array.dtype]).reshape(*array.shape, 2)


def stand_in(shape: Shape, dtype: DType) -> Array:
    """An array that has a shape and a type but takes no memory."""
    return np.ndarray(shape, dtype, _zero(dtype), strides=(0,) * len(shape))


@functools.cache
def _zero(dtype: DType) -> Array:
    return np.broadcast_to(np.zeros((), dtype), ())  # Read-only.
