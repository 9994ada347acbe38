"""The array functions that multiply matrices and vectors."""

import math
from collections.abc import Sequence
from typing import Any

from wgpu_runtime.arrays.arguments import as_axes, as_integer, as_integers, result_type
from wgpu_runtime.arrays.complex_math import conj
from wgpu_runtime.arrays.creation import astype
from wgpu_runtime.arrays.manipulation import expand_dims, permuted, reshape, squeeze, together
from wgpu_runtime.arrays.out import with_out
from wgpu_runtime.arrays.primitives import apply, array_function
from wgpu_runtime.arrays.statistics import summable
from wgpu_runtime.errors import InputError
from wgpu_runtime.memory import Tensor

__all__ = [
    "matmul", "tensordot", "vecdot",
]  # fmt: skip


@with_out
def matmul(x1: Any, x2: Any, /) -> Tensor:
    """`x1 @ x2`."""
    factors = together([x1, x2])
    dtype = result_type(*factors)
    product = apply("MatMul", *(summable(astype(x, dtype, copy=False)) for x in factors))
    return astype(product, dtype, copy=False)


def _to_end(x: Tensor, axes: Sequence[int]) -> Tensor:
    return permuted(x, [*(axis for axis in range(x.ndim) if axis not in axes), *axes])


@array_function
def tensordot(x1: Any, x2: Any, /, axes: int | Sequence[Any] = 2) -> Tensor:
    """Sums over the last `axes` axes of `x1` and the first of `x2`, or over two lists of axes."""
    a, b = together([x1, x2])
    if not isinstance(axes, list | tuple):
        count = as_integer(axes, "axes")
        if not 0 <= count <= min(a.ndim, b.ndim):
            raise InputError(f"they do not both have {count} axes")
        axes = range(-count, 0), range(count)
    if len(axes) != 2:
        raise InputError("axes must be a count, or a pair of lists")
    ours, theirs = (as_axes(as_integers(axes[i], "axes"), x.ndim) for i, x in enumerate((a, b)))
    summed = [a.shape[axis] for axis in ours]
    if summed != [b.shape[axis] for axis in theirs]:
        raise InputError("the axes that are summed over must have the same lengths")
    kept = [axis for axis in range(b.ndim) if axis not in theirs]
    a, b = _to_end(a, ours), permuted(b, [*theirs, *kept])
    rows, columns, inner = a.shape[: a.ndim - len(ours)], b.shape[len(theirs) :], math.prod(summed)
    flat = matmul(reshape(a, (math.prod(rows), inner)), reshape(b, (inner, math.prod(columns))))
    return reshape(flat, rows + columns)


@with_out
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    """The dot products along an axis, with `x1` conjugated. The other axes broadcast."""
    along = [as_integer(axis, "axis")]
    a, b = (_to_end(x, as_axes(along, x.ndim)) for x in together([x1, x2]))
    a = conj(a) if a.dtype.kind == "c" else a
    return squeeze(matmul(expand_dims(a, -2), expand_dims(b, -1)), (-2, -1))
