"""The array functions that sort and search."""

from typing import Any

from wgpu_runtime.arrays.arguments import as_axis, as_operands, computable, ints, result_type
from wgpu_runtime.arrays.creation import astype, in_type, zeros
from wgpu_runtime.arrays.elementwise import isnan, minimum, where
from wgpu_runtime.arrays.manipulation import take
from wgpu_runtime.arrays.primitives import (
    apply,
    apply_many,
    array_function,
    as_operand,
    device_of,
)
from wgpu_runtime.dtypes import BFLOAT16, BOOL, FLOAT32, INT64, UINT8
from wgpu_runtime.errors import InputError
from wgpu_runtime.memory import Tensor

__all__ = [
    "argsort", "nonzero", "searchsorted", "sort",
]  # fmt: skip


def sorted_with_order(x: Any, axis: int, descending: bool) -> tuple[Tensor, Tensor]:
    x = as_operand(x)
    along = as_axis(axis, x.ndim)
    if not x.shape[along]:  # ONNX's TopK takes one at least.
        return astype(x, x.dtype), astype(x, INT64)
    keys = astype(x, {BOOL: UINT8, BFLOAT16: FLOAT32}.get(x.dtype, computable(x.dtype)), copy=False)
    values, positions = apply_many(
        "TopK", [keys, ints([x.shape[along]])], outputs=2, axis=along, largest=int(bool(descending))
    )
    return astype(values, x.dtype, copy=False), positions


@array_function
def sort(x: Any, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """NaN counts as the largest value. The sort is always stable."""
    return sorted_with_order(x, axis, descending)[0]


@array_function
def argsort(x: Any, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    """The positions that sort it. Equal values keep their order."""
    return sorted_with_order(x, axis, descending)[1]


@array_function
def nonzero(x: Any, /) -> tuple[Tensor, ...]:
    """For each axis, the coordinates of the elements that are not 0. Their count is read back."""
    x = as_operand(x)
    if not x.ndim:
        raise InputError("it needs 1 axis or more")
    found = apply("NonZero", astype(x, BOOL, copy=False))
    return tuple(apply("Gather", found, ints([axis]).reshape(())) for axis in range(x.ndim))


@array_function
def searchsorted(x1: Any, x2: Any, /, side: str = "left", sorter: Any = None) -> Tensor:
    """Where each of `x2` would go into the sorted vector `x1`: before its equals, or after."""
    if not isinstance(side, str) or side not in ("left", "right"):
        raise InputError(f'side is {side!r}, but it must be "left" or "right"')
    operands = as_operands([x1, x2])
    table, values = (in_type(x, result_type(*operands), device_of(operands)) for x in operands)
    if table.ndim != 1:
        raise InputError("the sorted tensor must have 1 axis")
    table = table if sorter is None else take(table, sorter)
    found = zeros(values.shape, INT64, device=table.device)
    for bit in reversed(range(table.size.bit_length())):
        further = minimum(found + (1 << bit), table.size)
        entry = take(table, further - 1)
        passes = _precedes(entry, values) if side == "left" else ~_precedes(values, entry)
        found = where(passes, further, found)
    return found


def _precedes(a: Tensor, b: Tensor) -> Tensor:
    return (a < b) | (isnan(b) & ~isnan(a))
