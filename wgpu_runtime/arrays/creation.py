"""The array functions that make tensors, or change their type. Floats default to float32."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import numpy.typing as npt

from wgpu_runtime.arrays.arguments import Number, as_element, as_integer, ints, is_number
from wgpu_runtime.arrays.complex_expressions import compute_complex
from wgpu_runtime.arrays.expressions import compute
from wgpu_runtime.arrays.pairs import from_pairs
from wgpu_runtime.arrays.primitives import (
    Operand,
    apply,
    array_function,
    as_operand,
    device_of,
    is_tracing,
    place,
)
from wgpu_runtime.dtypes import COMPLEX64, FLOAT32, REAL_OF, Array, DType, as_pairs, storable
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import LARGEST_BINDING
from wgpu_runtime.memory import (
    Device,
    Tensor,
    as_array,
    as_shape,
    check_size,
    convert,
    device_or_default,
    gpu_of,
    is_python_data,
)
from wgpu_runtime.seam import above

__all__ = [
    "arange", "asarray", "astype", "empty", "empty_like", "eye", "from_dlpack", "full",
    "full_like", "linspace", "ones", "ones_like", "tril", "triu", "zeros", "zeros_like",
]  # fmt: skip

ShapeLike = int | Iterable[int]
DTypeLike = npt.DTypeLike | None


def _type_or(dtype: DTypeLike, default: DType) -> DType:
    return default if dtype is None else storable(dtype)


@array_function
def asarray(
    obj: Any, /, dtype: DTypeLike = None, *, device: Device | None = None, copy: bool | None = None
) -> Tensor:
    """A tensor with these values: `obj` itself where it will do, unless `copy` is true."""
    if isinstance(obj, list | tuple) and any(isinstance(item, Tensor) for item in obj):
        obj = above("arrays", "stack")(obj)  # On the device, and in a trace too.
    if is_python_data(obj) and dtype is not None:
        # Straight to the type that is asked for, not through float32.
        values, wanted = as_array(obj, "The data"), storable(dtype)
        truncates = values.dtype.kind == "f" and wanted.kind in "iu"
        obj = values != 0 if wanted.kind == "b" and values.dtype.kind in "iufc" else values
        obj = convert(np.trunc(obj) if truncates else obj, wanted, "The data")
    x = as_operand(obj)
    if isinstance(x, Tensor) and device is not None:
        x = x.to_device(device)
    made = astype(place(x, device), _type_or(dtype, x.dtype), copy=False)
    if copy is False and made is not obj:
        raise InputError("these values reach the device only as a copy; drop copy=False")
    return made.deep_copy() if copy and (made is obj or is_tracing()) else made


def from_dlpack(x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> Tensor:
    """A copy of another library's array, which must be in host memory.

    With `copy=False` it takes only a tensor that is on the device already.
    """
    return asarray(x, device=device, copy=copy is not False)


@array_function
def astype(
    x: Any, dtype: npt.DTypeLike, /, *, copy: bool = True, device: Device | None = None
) -> Tensor:
    """Floats become integers towards zero, and integers wrap, as in NumPy."""
    x, wanted = as_operand(x), storable(dtype)
    if device is not None:
        moved = asarray(x, device=device)
        return astype(moved, wanted, copy=copy and moved is x)
    if x.dtype != wanted:
        if wanted.kind == "c" or x.dtype.kind == "c":
            return compute_complex(_same, [x], [wanted, wanted])
        return compute(_same, [x], [wanted])
    placed = place(x)
    return placed.deep_copy() if copy and isinstance(x, Tensor) else placed


def _same(term: Any) -> Any:
    return term


def in_type(value: Operand | Number, dtype: DType, device: Device | None) -> Tensor:
    """For reading only: it may be `value` itself."""
    operand: Any = as_element(value, dtype) if is_number(value) else value  # type: ignore[arg-type]
    return astype(place(operand, device), dtype, copy=False)


@array_function
def full(
    shape: ShapeLike, fill_value: Any, dtype: DTypeLike = None, *, device: Device | None = None
) -> Tensor:
    """A tensor with `fill_value` everywhere."""
    dims = as_shape(shape)
    if is_number(fill_value):
        element = _type_or(dtype, as_operand(fill_value if dtype is None else 0).dtype)
        value = as_element(fill_value, element).reshape(1)
        if element.kind == "c":
            return from_pairs(apply("Expand", as_pairs(value)[0], ints((*dims, 2)), device=device))
        return apply("ConstantOfShape", ints(dims), value=value, device=device)
    filler = asarray(fill_value, dtype, device=device)
    made = apply("Expand", filler, ints(dims))
    if made.shape != dims:
        raise InputError(f"a value of shape {filler.shape} cannot fill the shape {dims}")
    return made


def zeros(shape: ShapeLike, dtype: DTypeLike = None, *, device: Device | None = None) -> Tensor:
    return full(shape, 0, _type_or(dtype, FLOAT32), device=device)


def ones(shape: ShapeLike, dtype: DTypeLike = None, *, device: Device | None = None) -> Tensor:
    return full(shape, 1, _type_or(dtype, FLOAT32), device=device)


def empty(shape: ShapeLike, dtype: DTypeLike = None, *, device: Device | None = None) -> Tensor:
    """Its values are not promised. They are never those of another tensor."""
    return zeros(shape, dtype, device=device)


def full_like(
    x: Any, /, fill_value: Any, dtype: DTypeLike = None, *, device: Device | None = None
) -> Tensor:
    x = as_operand(x)
    return full(x.shape, fill_value, _type_or(dtype, x.dtype), device=device or device_of([x]))


def zeros_like(x: Any, /, dtype: DTypeLike = None, *, device: Device | None = None) -> Tensor:
    return full_like(x, 0, dtype, device=device)


def ones_like(x: Any, /, dtype: DTypeLike = None, *, device: Device | None = None) -> Tensor:
    return full_like(x, 1, dtype, device=device)


def empty_like(x: Any, /, dtype: DTypeLike = None, *, device: Device | None = None) -> Tensor:
    return zeros_like(x, dtype, device=device)


def made_by_numpy(
    count: int, dtype: DType, device: Device | None, make: Callable[[], Array]
) -> Tensor:
    """These derive from constants alone, so the host makes them, with NumPy's very roundings."""
    gpu = None if is_tracing() else gpu_of(device_or_default(device))
    limit = gpu.target.max_buffer if gpu else 2 * LARGEST_BINDING
    check_size(f"A tensor of {count:,} {dtype} elements", count * dtype.itemsize, limit)
    try:
        with np.errstate(all="ignore"):
            return place(make().astype(dtype, copy=False), device)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"its arguments must be numbers that fit {dtype} ({error})") from error


@array_function
def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """From `start` up to but without `stop`, or from 0 if only one is given."""
    numbers: Any = (0, start, step) if stop is None else (start, stop, step)
    numbers = tuple(x.item() if isinstance(x, Tensor) else x for x in numbers)
    is_whole = all(isinstance(number, int | np.integer) for number in numbers)
    try:
        count = math.ceil((float(numbers[1]) - float(numbers[0])) / float(step))
    except (TypeError, ValueError, ArithmeticError):
        raise InputError("it needs finite numbers, and a step other than 0") from None
    element = _type_or(dtype, np.dtype(np.int64) if is_whole else FLOAT32)
    exact = element if element.kind in "iu" else None
    return made_by_numpy(count, element, device, lambda: np.arange(*numbers, dtype=exact))


@array_function
def linspace(
    start: float,
    stop: float,
    /,
    num: int = 50,
    *,
    dtype: DTypeLike = None,
    device: Device | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced numbers."""
    is_complex = isinstance(start, complex) or isinstance(stop, complex)
    count, element = as_integer(num, "num"), _type_or(dtype, COMPLEX64 if is_complex else FLOAT32)
    return made_by_numpy(
        count, element, device, lambda: np.linspace(start, stop, count, endpoint, dtype=element)
    )


@array_function
def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: DTypeLike = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """Ones on the diagonal that is `k` above the main one, and zeros elsewhere."""
    shape, element = (n_rows, n_rows if n_cols is None else n_cols), _type_or(dtype, FLOAT32)
    blank = zeros(shape, REAL_OF.get(element, element), device=device)
    return astype(apply("EyeLike", blank, k=_diagonal(blank, k)), element, copy=False)


def _diagonal(x: Operand, k: int) -> int:
    reach = sum(x.shape[-2:])
    return max(-reach, min(as_integer(k, "k"), reach))


@array_function
def tril(x: Any, /, k: int = 0) -> Tensor:
    """With zeros above the diagonal `k` of its last two axes."""
    x = as_operand(x)
    return apply("Trilu", x, ints([_diagonal(x, k)]).reshape(()), upper=0)


@array_function
def triu(x: Any, /, k: int = 0) -> Tensor:
    """With zeros below the diagonal `k` of its last two axes."""
    x = as_operand(x)
    return apply("Trilu", x, ints([_diagonal(x, k)]).reshape(()), upper=1)
