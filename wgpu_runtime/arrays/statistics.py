"""The array functions that reduce or accumulate along axes."""

import builtins
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from wgpu_runtime.arrays.arguments import (
    as_axes,
    as_axis,
    as_integer,
    computable,
    ints,
    is_real,
)
from wgpu_runtime.arrays.creation import DTypeLike, astype, full
from wgpu_runtime.arrays.elementwise import abs, multiply, not_equal, sqrt, square, subtract
from wgpu_runtime.arrays.manipulation import broadcast_to, concat, reshape, sliced, together
from wgpu_runtime.arrays.out import with_out
from wgpu_runtime.arrays.primitives import (
    Operand,
    apply,
    array_function,
    as_operand,
    has_shape,
    place,
)
from wgpu_runtime.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    INT64,
    REAL_OF,
    UINT8,
    UINT64,
    UNSIGNED,
    DType,
    storable,
)
from wgpu_runtime.errors import InputError
from wgpu_runtime.memory import Tensor

__all__ = [
    "all", "any", "argmax", "argmin", "count_nonzero", "cumulative_prod", "cumulative_sum",
    "diff", "max", "mean", "min", "prod", "std", "sum", "var",
]  # fmt: skip

Axes = int | Sequence[int] | None


def summable(x: Operand) -> Tensor:
    """In a type that ONNX sums and multiplies: it has nothing for integers below 32 bits."""
    is_narrow = not is_real(computable(x.dtype)) and x.dtype.itemsize < 4
    return astype(x, INT32 if is_narrow else x.dtype, copy=False)


def _reduce(op_type: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    if op_type == "ReduceProd" and x.dtype in REAL_OF:
        return _complex_product(x, as_axes(axis, x.ndim), keepdims)
    options = {"keepdims": int(bool(keepdims))}
    if axis is None:
        return apply(op_type, x, **options)
    axes = as_axes(axis, x.ndim)
    return apply(op_type, x, ints(axes), **options) if axes else x.deep_copy()


def _complex_product(x: Tensor, axes: Sequence[int], keepdims: bool) -> Tensor:
    """Multiplies the halves of each axis, until one element is left."""
    for axis in axes:
        while (length := x.shape[axis]) != 1:
            if length % 2 or not length:
                x = concat([x, _edge(x, axis, 1)], axis)
            else:
                x = multiply(*(sliced(x, {axis: range(at, length, 2)}) for at in (0, 1)))
    return reshape(x, [n for at, n in enumerate(x.shape) if keepdims or at not in axes], copy=True)


def _complex_running_product(x: Tensor, axis: int) -> Tensor:
    """Each round doubles the reach of every partial product."""
    positions = range(x.shape[axis])
    for reach in (1 << bit for bit in range((len(positions) - 1).bit_length())):
        cuts = positions[:reach], positions[:-reach], positions[reach:]
        done, earlier, later = (sliced(x, {axis: cut}) for cut in cuts)
        x = concat([done, earlier * later], axis)
    return x.deep_copy()


def _edge(x: Tensor, axis: int, value: int) -> Tensor:
    return full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), value, x.dtype, device=x.device)


def _is_inexact(dtype: DType) -> bool:
    return is_real(dtype) or dtype in REAL_OF


def _total_type(x: Operand, dtype: DTypeLike) -> DType:
    if dtype is not None:
        return storable(dtype)
    return x.dtype if _is_inexact(x.dtype) else UINT64 if x.dtype in UNSIGNED else INT64


def _total(op_type: str, x: Any, axis: Axes, dtype: DTypeLike, keepdims: bool) -> Tensor:
    x = as_operand(x)
    wanted = _total_type(x, dtype)
    is_small = op_type == "ReduceSum" and wanted.kind in "iu" and _sums_in_32_bits(x, axis)
    terms = summable(x if is_small else astype(x, wanted, copy=False))
    return astype(_reduce(op_type, terms, axis, keepdims), wanted, copy=False)


def _sums_in_32_bits(x: Operand, axis: Axes) -> bool:
    """Then it need not be copied in 64, at eight times its size."""
    if x.dtype.kind not in "biu" or x.dtype.itemsize > 1 or not has_shape(x):
        return False
    count = math.prod(x.shape[each] for each in as_axes(axis, x.ndim))
    return count * (1 if x.dtype == BOOL else 255) < 1 << 31


@with_out
def sum(x: Any, /, axis: Axes = None, *, dtype: DTypeLike = None, keepdims: bool = False) -> Tensor:
    """Integers and bools are summed in 64 bits, unless `dtype` says otherwise."""
    return _total("ReduceSum", x, axis, dtype, keepdims)


@with_out
def prod(
    x: Any, /, axis: Axes = None, *, dtype: DTypeLike = None, keepdims: bool = False
) -> Tensor:
    return _total("ReduceProd", x, axis, dtype, keepdims)


def as_inexact(x: Any) -> Tensor:
    x = as_operand(x)
    return astype(x, x.dtype if _is_inexact(computable(x.dtype)) else FLOAT64, copy=False)


@with_out
def mean(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("ReduceMean", as_inexact(x), axis, keepdims)


def _variance(x: Tensor, axis: Axes, correction: float, ddof: float, keepdims: bool) -> Tensor:
    if ddof != 0 and correction != 0:
        raise InputError("ddof is another name for correction, so give only one")
    correction = correction if ddof == 0 else ddof
    if not isinstance(correction, numbers.Real):
        raise InputError(f"correction is {correction!r}, but it must be a real number")
    x = astype(x, FLOAT32 if x.dtype in FLOATS else x.dtype, copy=False)
    count = math.prod(x.shape[each] for each in as_axes(axis, x.ndim))
    deviations = x - mean(x, axis, keepdims=True)
    deviations = abs(deviations) if x.dtype in REAL_OF else deviations
    squares = sum(square(deviations), axis, keepdims=keepdims)
    return squares / builtins.max(count - float(correction), 0.0)


@with_out
def var(
    x: Any, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False, ddof: float = 0
) -> Tensor:
    """The squared deviations are divided by their count less `correction`, alias `ddof`."""
    x = as_inexact(x)
    return astype(
        _variance(x, axis, correction, ddof, keepdims), REAL_OF.get(x.dtype, x.dtype), copy=False
    )


@with_out
def std(
    x: Any, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False, ddof: float = 0
) -> Tensor:
    x = as_inexact(x)
    return astype(
        sqrt(_variance(x, axis, correction, ddof, keepdims)),
        REAL_OF.get(x.dtype, x.dtype),
        copy=False,
    )


def _extreme(op_type: str, x: Any, axis: Axes, keepdims: bool) -> Tensor:
    x = as_operand(x)
    if not builtins.all(x.shape[each] for each in as_axes(axis, x.ndim)):
        raise InputError("an empty axis has no largest or smallest value")
    return astype(_reduce(op_type, summable(x), axis, keepdims), x.dtype, copy=False)


@with_out
def max(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _extreme("ReduceMax", x, axis, keepdims)


@with_out
def min(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _extreme("ReduceMin", x, axis, keepdims)


def _position(op_type: str, x: Any, axis: int | None, keepdims: bool) -> Tensor:
    x = as_operand(x)
    x = astype(x, UINT8 if x.dtype == BOOL else computable(x.dtype), copy=False)
    if axis is not None:
        return apply(op_type, x, axis=as_axis(axis, x.ndim), keepdims=int(bool(keepdims)))
    return reshape(apply(op_type, reshape(x, x.size), axis=0), (1,) * x.ndim if keepdims else ())


@with_out
def argmax(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The first position of the largest value: along the axis, or in the flattened tensor."""
    return _position("ArgMax", x, axis, keepdims)


@with_out
def argmin(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    return _position("ArgMin", x, axis, keepdims)


@with_out
def all(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("ReduceMin", astype(x, BOOL, copy=False), axis, keepdims)


@with_out
def any(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return _reduce("ReduceMax", astype(x, BOOL, copy=False), axis, keepdims)


@array_function
def count_nonzero(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return sum(astype(x, BOOL, copy=False), axis, keepdims=keepdims)


def _running(
    op_type: str, initial: int | None, x: Any, axis: int | None, dtype: DTypeLike
) -> Tensor:
    x = as_operand(x)
    if axis is None and x.ndim > 1:
        raise InputError("a tensor of several axes needs an axis")
    x = astype(x if x.ndim else reshape(x, 1), _total_type(x, dtype), copy=False)
    along = as_axis(0 if axis is None else axis, x.ndim)
    if op_type == "CumProd" and x.dtype in REAL_OF:
        totals = _complex_running_product(x, along)
    else:
        totals = astype(apply(op_type, summable(x), np.array(along, INT64)), x.dtype, copy=False)
    return totals if initial is None else concat([_edge(x, along, initial), totals], along)


@with_out
def cumulative_sum(
    x: Any, /, axis: int | None = None, *, dtype: DTypeLike = None, include_initial: bool = False
) -> Tensor:
    return _running("CumSum", 0 if include_initial else None, x, axis, dtype)


@with_out
def cumulative_prod(
    x: Any, /, axis: int | None = None, *, dtype: DTypeLike = None, include_initial: bool = False
) -> Tensor:
    return _running("CumProd", 1 if include_initial else None, x, axis, dtype)


@array_function
def diff(x: Any, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    """The differences between neighbours, taken `n` times."""
    x = place(as_operand(x))
    along, times = as_axis(axis, x.ndim), as_integer(n, "n")
    if times <= 0:
        if times:
            raise InputError(f"n is {n}, but it must be 0 or more")
        return x.deep_copy()
    edge = (*x.shape[:along], 1, *x.shape[along + 1 :])
    parts = together(each for each in (prepend, x, append) if each is not None)
    if len(parts) > 1:
        x = concat([each if each.ndim else broadcast_to(each, edge) for each in parts], along)
    for _ in range(builtins.min(times, x.shape[along] + 1)):
        positions = range(x.shape[along])
        later, earlier = (sliced(x, {along: part}) for part in (positions[1:], positions[:-1]))
        x = (not_equal if x.dtype == BOOL else subtract)(later, earlier)
    return x
