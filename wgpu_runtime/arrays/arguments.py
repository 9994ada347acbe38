"""Checks of the axes, counts and types that array functions are given."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from wgpu_runtime.arrays.primitives import Operand, as_operand
from wgpu_runtime.dtypes import (
    BFLOAT16,
    BOOL,
    COMPLEX64,
    COMPLEX128,
    COMPUTABLE,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT64,
    REAL_OF,
    Array,
    DType,
    storable,
)
from wgpu_runtime.errors import InputError, OutOfMemoryError
from wgpu_runtime.memory import Tensor, as_array, is_python_data
from wgpu_runtime.ops import distinct_axes, normalize_axis

Number = bool | int | float | complex
_NUMBERS = int, float, complex


def as_integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InputError(f"{name} is {value!r}, but it must be an integer") from None


def as_integers(values: Any, name: str) -> list[int]:
    return [as_integer(value, name) for value in (values if np.iterable(values) else [values])]


def as_axis(axis: Any, rank: int) -> int:
    return normalize_axis(as_integer(axis, "axis"), rank)


def as_axes(axes: Any, rank: int) -> list[int]:
    """None means all."""
    return list(range(rank)) if axes is None else distinct_axes(as_integers(axes, "axis"), rank)


def as_operands(values: Any) -> list[Operand]:
    """Python floats are not rounded to float32 on their way into a float64 result."""
    if not np.iterable(values) or not (given := list(values)):
        raise InputError("it needs a list of at least one tensor")
    operands = [as_operand(value) for value in given]
    plain = [index for index, value in enumerate(given) if is_python_data(value)]
    typed = (x.dtype for index, x in enumerate(operands) if index not in plain)
    if plain and any(
        x in (FLOAT64, COMPLEX128) or (x.kind in "iu" and x.itemsize > 2) for x in typed
    ):
        for index in plain:
            operands[index] = as_operand(as_array(given[index], "The data"))
    return operands


def ints(values: Iterable[int]) -> Array:
    numbers = list(values)
    try:
        return np.array(numbers, INT64)
    except OverflowError:
        largest = max(numbers, key=abs)
        raise OutOfMemoryError(f"no device can hold as many elements as {largest}") from None


def is_number(value: object) -> bool:
    """A Python number, which takes the type of the tensor that it meets."""
    return isinstance(value, _NUMBERS) and not isinstance(value, np.generic)


def computable(dtype: DType) -> DType:
    if dtype not in COMPUTABLE and dtype != FLOAT64 and dtype not in REAL_OF:
        raise InputError(f"{dtype} is only stored, not computed with; convert it with astype")
    return dtype


def is_real(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def is_complex(value: Any) -> bool:
    """Of an operand or a Python number."""
    return isinstance(value, complex) if is_number(value) else value.dtype.kind == "c"


def as_numpy_would(dtypes: Iterable[DType]) -> tuple[dict[DType, DType], dict[DType, DType]]:
    """Stand-ins for NumPy's promotion, in which bfloat16 behaves like float16, and the way back."""
    present = set(dtypes)
    if BFLOAT16 not in present:
        return {}, {}
    if FLOAT16 in present:
        return {BFLOAT16: FLOAT32}, {}
    return {BFLOAT16: FLOAT16}, {FLOAT16: BFLOAT16}


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The type in which they meet, by NumPy's rules. Python floats alone give float32."""
    numbers = [x for x in arrays_and_dtypes if is_number(x)]
    dtypes = [
        x.dtype if isinstance(x, Tensor | np.ndarray | np.generic) else storable(x)
        for x in arrays_and_dtypes
        if not is_number(x)
    ]
    if not dtypes:
        kinds = {type(number) for number in numbers}
        inexact = COMPLEX64 if complex in kinds else FLOAT32
        return BOOL if kinds == {bool} else INT64 if kinds <= {bool, int} else inexact
    if not numbers and len(set(dtypes)) == 1:
        return dtypes[0]
    there, back = as_numpy_would(map(computable, dtypes))
    found = np.result_type(*(there.get(dtype, dtype) for dtype in dtypes), *numbers)
    return back.get(found, found)


def as_element(number: Number, dtype: DType) -> Array:
    try:
        with np.errstate(over="ignore"):
            return np.asarray(float(number) if is_real(dtype) else number, dtype)  # type: ignore[arg-type]
    except (OverflowError, TypeError, ValueError):
        raise InputError(
            f"{dtype} cannot hold the number {number}; convert the tensor with astype first"
        ) from None
