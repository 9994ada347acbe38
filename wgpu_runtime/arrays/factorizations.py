"""The functions of `linalg` that factor matrices. Each takes a batch in its leading axes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from wgpu_runtime.arrays import namespace as xp
from wgpu_runtime.arrays.arguments import computable, is_complex, is_real
from wgpu_runtime.arrays.manipulation import together
from wgpu_runtime.arrays.pairs import from_pairs, pairs_of
from wgpu_runtime.arrays.primitives import apply, apply_many, array_function, current_builder
from wgpu_runtime.dtypes import FLOAT32, FLOAT64, FLOATS, DType, Shape
from wgpu_runtime.errors import InputError, LinAlgError
from wgpu_runtime.graph import LINALG
from wgpu_runtime.memory import Tensor
from wgpu_runtime.sizes import ceil_div

__all__ = [
    "cholesky", "det", "eig", "eigh", "eigvals", "eigvalsh", "inv", "qr", "slogdet", "solve",
    "solve_triangular", "svd", "svdvals",
]  # fmt: skip

#: A taller matrix is cut into bands of rows, which are factored side by side in short sums.
_BAND_ROWS = 256


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def inexact(*values: Any) -> tuple[list[Tensor], DType]:
    """In the type in which they are computed, and the type of results. Integers give float64."""
    tensors = together(values)
    dtype = computable(xp.result_type(*tensors))
    dtype = dtype if is_real(dtype) or dtype.kind == "c" else FLOAT64
    return [xp.astype(x, FLOAT32 if dtype in FLOATS else dtype, copy=False) for x in tensors], dtype


def as_result(x: Tensor, dtype: DType) -> Tensor:
    """Back in 16 bits, if the input had them."""
    return xp.astype(x, dtype, copy=False) if dtype in FLOATS else x


def check_matrix(x: Tensor, *, square: bool = False) -> Tensor:
    if x.ndim < 2:
        raise LinAlgError("it takes a matrix, or a batch of matrices")
    if square and x.shape[-1] != x.shape[-2]:
        raise LinAlgError("its last two axes must have the same length")
    return x


def _matrix(x: Any, *, square: bool = True) -> tuple[Tensor, DType]:
    (a,), dtype = inexact(x)
    return check_matrix(a, square=square), dtype


def adjoint(x: Tensor) -> Tensor:
    return xp.matrix_transpose(xp.conj(x) if is_complex(x) else x)


def _run(
    op_type: str, *matrices: Tensor, outputs: int = 1, shapes: Sequence[Shape] = (), **options: Any
) -> list[Tensor]:
    """An operator of ours, which takes and gives the parts of each number in a last axis.

    One that has no shader cannot tell a trace its results' `shapes`.
    """
    given = [pairs_of(x) if is_complex(x) else xp.expand_dims(x, -1) for x in matrices]
    results = apply_many(op_type, given, outputs=outputs, domain=LINALG, **options)
    if shapes and (builder := current_builder()):
        pairs = zip(results, shapes, strict=False)
        results = [builder.value(builder.name_of(x), x.dtype, shape) for x, shape in pairs]
    return [from_pairs(x) if x.shape[-1] == 2 else xp.squeeze(x, -1) for x in results]


def _checked(x: Tensor) -> Tensor:
    """Outside a trace, wait for a fault, so that `except LinAlgError` around the call sees it."""
    if not current_builder():
        x.data.download(0)
    return x


@array_function
def cholesky(x: Any, /, *, upper: bool = False) -> Tensor:
    """L with `L @ conj(L).mT == x`, from the lower triangle. With `upper`, the mirror."""
    a, dtype = _matrix(x)
    lower = _checked(xp.tril(_run("Cholesky", adjoint(a) if upper else a)[0]))
    return as_result(adjoint(lower) if upper else lower, dtype)


def _solved(op_type: str, x1: Any, x2: Any, **options: Any) -> Tensor:
    (a, b), dtype = inexact(x1, x2)
    columns = xp.expand_dims(b, -1) if b.ndim == 1 else b
    x = _checked(_run(op_type, check_matrix(a, square=True), columns, **options)[0])
    return as_result(xp.squeeze(x, -1) if b.ndim == 1 else x, dtype)


@array_function
def solve(x1: Any, x2: Any, /) -> Tensor:
    """The x with `x1 @ x == x2`, by LU with partial pivoting. `x2` is one vector, or matrices."""
    return _solved("Solve", x1, x2)


@array_function
def solve_triangular(
    a: Any, b: Any, /, *, lower: bool = False, unit_diagonal: bool = False
) -> Tensor:
    """Like `solve`, with only the upper or the lower triangle of `a`, as in SciPy."""
    return _solved("SolveTriangular", a, b, lower=int(bool(lower)), unit=int(bool(unit_diagonal)))


@array_function
def inv(x: Any, /) -> Tensor:
    a, dtype = _matrix(x)
    return as_result(solve(a, xp.eye(a.shape[-1], dtype=a.dtype, device=a.device)), dtype)


def _scaled_det(a: Tensor) -> list[Tensor]:
    """A fraction, and the power of 2 by which to multiply it."""
    return [xp.squeeze(y, (-2, -1)) for y in _run("ScaledDet", a, outputs=2)]


@array_function
def det(x: Any, /) -> Tensor:
    a, dtype = _matrix(x)
    if not is_complex(a):
        return as_result(apply("Det", a), dtype)
    fraction, exponent = _scaled_det(a)
    return xp.where(fraction, fraction * 2**exponent, 0)


@array_function
def slogdet(x: Any, /) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its magnitude: 0 and -inf if it is singular."""
    a, dtype = _matrix(x)
    fraction, exponent = _scaled_det(a)
    logarithm = xp.log(xp.abs(fraction)) + exponent * math.log(2)
    return SlogdetResult(as_result(xp.sign(fraction), dtype), as_result(logarithm, dtype))


def _householder(a: Tensor, outputs: int, complete: bool = False) -> list[Tensor]:
    """R, and then Q if there are two `outputs`."""
    *batch, m, n = a.shape
    bands = ceil_div(m, max(_BAND_ROWS, 4 * n))
    if complete or bands < 2 or not a.size:
        r, *q = _run("Qr", a, outputs=outputs, complete=int(complete))
        return [xp.triu(r), *q]
    # Tall and skinny: the bands' R, one above another, have the R of the whole.
    height = ceil_div(m, bands)
    padding = xp.zeros((*batch, bands * height - m, n), a.dtype, device=a.device)
    padded = xp.concat([a, padding], -2) if padding.size else a
    triangles, *first = _householder(padded.reshape(*batch, bands, height, n), outputs)
    r, *second = _householder(triangles.reshape(*batch, bands * n, n), outputs)
    if outputs == 1:
        return [r]
    whole = (first[0] @ second[0].reshape(*batch, bands, n, n)).reshape(padded.shape)
    return [r, whole[..., :m, :] if padding.size else whole]


@array_function
def qr(x: Any, /, mode: str = "reduced") -> Any:
    """By Householder's reflections. "complete" gives a square Q, and "r" only R."""
    if not isinstance(mode, str) or mode not in ("reduced", "complete", "r"):
        raise InputError(f'mode is {mode!r}, but it must be "reduced", "complete" or "r"')
    a, dtype = _matrix(x, square=False)
    r, *q = (as_result(y, dtype) for y in _householder(a, 1 + (mode != "r"), mode == "complete"))
    return QRResult(q[0], r) if q else r


def _spectrum(op_type: str, a: Tensor, outputs: int) -> list[Tensor]:
    """Of square matrices, from the host: the values, and then matrices of vectors."""
    parts = 2 if op_type == "Eig" else 1
    row, square = (*a.shape[:-2], 1, a.shape[-1], parts), (*a.shape, 2 if is_complex(a) else parts)
    values, *vectors = _run(op_type, a, outputs=outputs, shapes=(row, square, square))
    return [xp.squeeze(values, -2), *vectors]


def _svd(a: Tensor, full: bool) -> tuple[Tensor, Tensor, Tensor]:
    m, n = a.shape[-2:]
    if m < n:
        u, s, vh = _svd(adjoint(a), full)
        return adjoint(vh), s, adjoint(u)
    if m == n:
        s, u, vh = _spectrum("Svd", a, 3)
        return u, s, vh
    r, q = _householder(a, 2, full)
    u, s, vh = _svd(r[..., :n, :], full)
    return xp.concat([q[..., :n] @ u, q[..., n:]], -1) if full else q @ u, s, vh


@array_function
def svd(x: Any, /, full_matrices: bool = True) -> SVDResult:
    """QR on the device reduces it to a square of its shorter side, which the host finishes."""
    a, dtype = _matrix(x, square=False)
    return SVDResult(*(as_result(y, dtype) for y in _svd(a, bool(full_matrices))))


@array_function
def svdvals(x: Any, /) -> Tensor:
    """The singular values, from the largest down. The host finishes, as in `svd`."""
    a, dtype = _matrix(x, square=False)
    m, n = a.shape[-2:]
    square = a if m == n else _householder(a if m > n else adjoint(a), 1)[0]
    return as_result(_spectrum("Svd", square, 1)[0], dtype)


@array_function
def eigh(x: Any, /) -> EighResult:
    """Of a Hermitian matrix, from its lower triangle, with the smallest first. On the host."""
    a, dtype = _matrix(x)
    return EighResult(*(as_result(y, dtype) for y in _spectrum("Eigh", a, 2)))


@array_function
def eigvalsh(x: Any, /) -> Tensor:
    """The eigenvalues of `eigh`."""
    a, dtype = _matrix(x)
    return as_result(_spectrum("Eigh", a, 1)[0], dtype)


@array_function
def eig(x: Any, /) -> EigResult:
    """Of any square matrix, in no order, and always complex. On the host."""
    return EigResult(*_spectrum("Eig", _matrix(x)[0], 2))


@array_function
def eigvals(x: Any, /) -> Tensor:
    """The eigenvalues of `eig`."""
    return _spectrum("Eig", _matrix(x)[0], 1)[0]
