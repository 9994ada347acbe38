"""The array API's `linalg` extension: the factorisations, and the functions made from them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from wgpu_runtime.arrays import namespace as xp
from wgpu_runtime.arrays.arguments import as_axes, as_integer
from wgpu_runtime.arrays.creation import DTypeLike
from wgpu_runtime.arrays.factorizations import (
    adjoint,
    as_result,
    check_matrix,
    cholesky,
    det,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    inexact,
    inv,
    qr,
    slogdet,
    solve,
    solve_triangular,
    svd,
    svdvals,
)
from wgpu_runtime.arrays.manipulation import sliced, together
from wgpu_runtime.arrays.namespace import matmul, matrix_transpose, tensordot, vecdot
from wgpu_runtime.arrays.primitives import array_function
from wgpu_runtime.errors import InputError, LinAlgError
from wgpu_runtime.memory import Tensor

__all__ = [
    "LinAlgError", "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh",
    "inv", "lstsq", "matmul", "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose",
    "norm", "outer", "pinv", "qr", "slogdet", "solve", "solve_triangular", "svd", "svdvals",
    "tensordot", "trace", "vecdot", "vector_norm",
]  # fmt: skip

Axes = int | Sequence[int] | None


@array_function
def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    """The cross products along an axis of length 3. The other axes broadcast."""
    a, b = (xp.moveaxis(x, axis, -1) for x in together([x1, x2]))
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise InputError("both must have the length 3 along the axis")
    return xp.moveaxis(xp.roll(a * xp.roll(b, -1, -1) - xp.roll(a, -1, -1) * b, -1, -1), -1, axis)


@array_function
def diagonal(x: Any, /, *, offset: int = 0) -> Tensor:
    """A copy of the diagonal of the last two axes that is `offset` above the main one."""
    a, k = check_matrix(*together([x])), as_integer(offset, "offset")
    *batch, m, n = a.shape
    first, count = k if k > 0 else -k * n, min(m + min(k, 0), n - max(k, 0))
    positions = range(first, first + count * (n + 1), n + 1)
    return sliced(a.reshape(*batch, m * n), {len(batch): positions})


@array_function
def trace(x: Any, /, *, offset: int = 0, dtype: DTypeLike = None) -> Tensor:
    return xp.sum(diagonal(x, offset=offset), -1, dtype=dtype)


@array_function
def outer(x1: Any, x2: Any, /) -> Tensor:
    a, b = together([x1, x2])
    if (a.ndim, b.ndim) != (1, 1):
        raise InputError("it takes two vectors")
    return xp.expand_dims(a, 1) * b


@array_function
def matrix_power(x: Any, n: int, /) -> Tensor:
    """By repeated squaring, of the inverse if `n` is negative."""
    a, power = check_matrix(*together([x]), square=True), as_integer(n, "n")
    if not power:
        return xp.broadcast_to(xp.eye(a.shape[-1], dtype=a.dtype, device=a.device), a.shape)
    result = a = a.deep_copy() if power > 0 else inv(a)
    for bit in f"{abs(power):b}"[1:]:
        result = result @ result @ a if bit == "1" else result @ result
    return result


def _largest(magnitudes: Tensor, axis: Axes, keepdims: bool = False) -> Tensor:
    """0 for none."""
    return (xp.max if magnitudes.size else xp.sum)(magnitudes, axis, keepdims=keepdims)


@array_function
def vector_norm(x: Any, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    if not isinstance(ord, int | float | np.integer | np.floating):
        raise InputError(f"ord is {ord!r}, but it must be a number")
    (a,), dtype = inexact(x)
    a, power = xp.abs(a), float(ord)
    if math.isinf(power):
        return as_result((_largest if power > 0 else xp.min)(a, axis, keepdims=keepdims), dtype)
    terms = xp.astype(a != 0, a.dtype) if not power else a * a if power == 2 else a**power
    total = xp.sum(terms, axis, keepdims=keepdims)
    root = xp.sqrt(total) if power == 2 else total if power in (0, 1) else total ** (1 / power)
    return as_result(root, dtype)


@array_function
def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    (a,), dtype = inexact(x)
    check_matrix(a)
    if not np.isscalar(ord) or ord not in ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise InputError(f'ord is {ord!r}, but it must be "fro", "nuc", or ±1, ±2 or ±inf')
    if isinstance(ord, str):
        found = vector_norm(a, axis=(-2, -1)) if ord == "fro" else xp.sum(svdvals(a), -1)
    else:
        sizes = svdvals(a) if abs(ord) == 2 else xp.sum(xp.abs(a), -2 if abs(ord) == 1 else -1)
        found = (_largest if ord > 0 else xp.min)(sizes, -1)
    return as_result(xp.expand_dims(found, (-2, -1)) if keepdims else found, dtype)


@array_function
def norm(x: Any, /, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """As in NumPy: `vector_norm` along one axis, or `matrix_norm` along two."""
    (a,) = together([x])
    axes = as_axes(axis, a.ndim)
    if ord is None or len(axes) == 1:
        return vector_norm(a, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise InputError("with an ord, it takes one axis or two")
    found = matrix_norm(xp.moveaxis(a, axes, (-2, -1)), ord=ord)
    return xp.expand_dims(found, axes) if keepdims else found


def _are_significant(a: Tensor, singular_values: Tensor, rtol: Any) -> Tensor:
    rtol = max(a.shape[-2:]) * float(xp.finfo(a.dtype).eps) if rtol is None else rtol
    return singular_values > xp.expand_dims(_largest(singular_values, -1) * rtol, -1)


@array_function
def matrix_rank(x: Any, /, *, rtol: Any = None) -> Tensor:
    """How many singular values exceed `rtol` times the largest. By default it is max(m, n) eps."""
    (a,), _ = inexact(x)
    return xp.count_nonzero(_are_significant(a, svdvals(a), rtol), -1)


def _pseudo_inverse(a: Tensor, rtol: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Its two factors, the singular values, and which of those count."""
    u, s, vh = svd(a, full_matrices=False)
    counts = _are_significant(a, s, rtol)
    return adjoint(vh) * xp.expand_dims(xp.where(counts, 1 / s, 0), -2), adjoint(u), s, counts


@array_function
def pinv(x: Any, /, *, rtol: Any = None) -> Tensor:
    """The pseudo-inverse, from the singular values that `matrix_rank` counts."""
    (a,), dtype = inexact(x)
    left, right, _, _ = _pseudo_inverse(a, rtol)
    return as_result(left @ right, dtype)


@array_function
def lstsq(a: Any, b: Any, /, rcond: Any = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The least-squares solution, the squared residuals, the rank and the singular values.

    As in NumPy, but the residuals are there whatever the rank and shape.
    """
    (a, b), dtype = inexact(a, b)
    columns = xp.expand_dims(b, -1) if b.ndim == 1 else check_matrix(b)
    left, right, s, counts = _pseudo_inverse(a, rcond)
    x = left @ (right @ columns)
    residuals = xp.sum(xp.square(xp.abs(a @ x - columns)), -2)
    x, residuals, s = (as_result(y, dtype) for y in (x, residuals, s))
    return xp.squeeze(x, -1) if b.ndim == 1 else x, residuals, xp.count_nonzero(counts, -1), s
