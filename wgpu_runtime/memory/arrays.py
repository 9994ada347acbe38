"""Checks and converts the shapes and arrays that users pass."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from wgpu_runtime.dtypes import (
    BOOL,
    COMPLEX64,
    COMPLEX128,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INTEGERS,
    Array,
    DType,
    Shape,
)
from wgpu_runtime.errors import InputError
from wgpu_runtime.limits import check_rank
from wgpu_runtime.memory.foreign import from_other_library

_PYTHON_DATA = list, tuple, range, int, float, complex
_DEFAULTS = {FLOAT64: FLOAT32, COMPLEX128: COMPLEX64}


def as_shape(shape: int | Iterable[int], size: int | None = None) -> Shape:
    """Given the `size` to reach, one dimension may be -1."""
    try:
        items: Any = shape if np.iterable(shape) else (shape,)
        dims = tuple(operator.index(dim) for dim in items)
    except TypeError:
        raise InputError(f"{shape!r} is not a shape. Pass integers, such as (2, 3).") from None
    if size is not None and dims.count(-1) == 1 and (rest := -math.prod(dims)) > 0:
        dims = tuple(size // rest if dim == -1 else dim for dim in dims)
    if any(dim < 0 for dim in dims):
        raise InputError(f"The shape {dims} has a negative dimension. Use 0 or more.")
    check_rank(len(dims), "The shape")
    return dims


def as_count(value: int, name: str) -> int:
    if not isinstance(value, int | np.integer) or value < 0:
        raise InputError(f"{name} is {value!r}, but it must be an integer of 0 or more.")
    return int(value)


def is_python_data(value: object) -> bool:
    """Lists and Python numbers, which have no element type of their own."""
    return isinstance(value, _PYTHON_DATA) and not isinstance(value, np.generic)


def as_array(value: Any, what: str) -> Array:
    try:
        array = np.asarray(from_other_library(value))
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{what} is not an array: {error} Pass a NumPy array or evenly nested lists."
        ) from error
    check_rank(array.ndim, what)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def with_default_type(value: Any) -> Array:
    """Python's floats become float32 or complex64. Arrays keep their type, also within lists."""
    array = as_array(value, "The data")
    narrow = _DEFAULTS.get(array.dtype)
    return array.astype(narrow) if narrow is not None and _is_untyped(value) else array


def _is_untyped(value: Any) -> bool:
    """Whether it holds Python's own numbers alone."""
    if not isinstance(value, list | tuple):
        return is_python_data(value)
    return set(map(type, value)) <= {float, int, bool, complex} or all(map(_is_untyped, value))


def convert(array: Array, dtype: DType, what: str) -> Array:
    """Convert where that only rounds. Refuse to drop fractions or wrap integers."""
    if array.dtype == dtype:
        return array
    if array.size == 0:
        return np.empty(array.shape, dtype)
    drops_imaginary = array.dtype.kind == "c" and dtype.kind != "c"
    if array.dtype.kind in "OUSMm" or drops_imaginary or issubclass(array.dtype.type, np.void):
        raise InputError(f"{what} holds {array.dtype} values. Pass numbers that fit {dtype}.")
    with np.errstate(invalid="ignore", over="ignore"):
        converted = array.astype(dtype)
    if dtype in INTEGERS or dtype == BOOL:
        exact = array.astype(FLOAT64) if array.dtype in FLOATS else array
        if not np.array_equal(converted, exact):
            lost = array[converted != exact].flat[0]
            raise InputError(
                f"{what} holds {lost}, which {dtype} cannot represent. Use values that fit, or "
                "convert them yourself with astype."
            )
    return converted


def flat_range(data: Any, start: int, count: int, dtype: DType) -> Array:
    """`count` elements of `data`, from index `start` in row-major order."""
    flat = as_array(data, "The data").reshape(-1)
    if as_count(start, "start") + count > flat.size:
        raise InputError(
            f"{count} elements are needed from index {start}, but the data has only {flat.size}. "
            "Pass more data or a smaller shape."
        )
    return convert(flat[start : start + count], dtype, "The data")
