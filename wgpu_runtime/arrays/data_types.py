"""The names of element types and constants, and the functions that ask about types."""

import builtins
import math
import types
from typing import Any

import ml_dtypes
import numpy as np

from wgpu_runtime.arrays.arguments import result_type
from wgpu_runtime.dtypes import BFLOAT16, FLOAT32, DType, storable
from wgpu_runtime.errors import InputError

__all__ = [
    "bfloat16",
    "bool",
    "can_cast",
    "complex64",
    "complex128",
    "e",
    "finfo",
    "float16",
    "float32",
    "float64",
    "iinfo",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "isdtype",
    "nan",
    "newaxis",
    "pi",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
]  # fmt: skip

bool: DType = np.dtype(np.bool_)
int8, int16, int32, int64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
uint8, uint16, uint32, uint64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
float16, float32, float64 = (np.dtype(f"f{size}") for size in (2, 4, 8))
bfloat16 = BFLOAT16
complex64, complex128 = (np.dtype(f"c{size}") for size in (8, 16))

e, inf, nan, pi = math.e, math.inf, math.nan, math.pi
newaxis = None


def _type_of(value: Any) -> DType:
    return storable(value if isinstance(value, type) else getattr(value, "dtype", value))


def can_cast(from_: Any, to: Any, /) -> builtins.bool:
    """Whether the first type is promoted to the second."""
    return result_type(_type_of(from_), _type_of(to)) == _type_of(to)


def finfo(type: Any, /) -> Any:
    """The limits of a floating-point type, or of a tensor's: NumPy's, as Python floats."""
    try:
        limits = ml_dtypes.finfo(_type_of(type))
    except ValueError as error:
        raise InputError(f"finfo takes a floating-point type, not {type!r}.") from error
    fields = {name: getattr(limits, name) for name in dir(limits) if not name.startswith("_")}
    floats = {name: float(fields[name]) for name in ("eps", "max", "min", "smallest_normal")}
    return types.SimpleNamespace(**fields | floats)


def iinfo(type: Any, /) -> Any:
    """The limits of an integer type, or of a tensor's."""
    try:
        return ml_dtypes.iinfo(_type_of(type))
    except ValueError as error:
        raise InputError(f"iinfo takes an integer type, not {type!r}.") from error


def isdtype(dtype: Any, kind: Any) -> builtins.bool:
    """Whether it is this type, or of a kind such as "real floating", or of one in a tuple."""
    found = _type_of(dtype)
    if isinstance(kind, tuple):
        return any(isdtype(found, each) for each in kind)
    if not isinstance(kind, str):
        return found == _type_of(kind)
    try:
        return np.isdtype(FLOAT32 if found == BFLOAT16 else found, kind)
    except (ValueError, TypeError) as error:
        raise InputError(f"{kind!r} is no kind of {found}: {error}") from error
