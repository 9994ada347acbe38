"""The operators of `wgpu_runtime.linalg` on the host, through NumPy's LAPACK.

Svd, Eigh and Eig run only here. For their operands, see ops/linalg/factorizations.py.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wgpu_runtime.dtypes import Array
from wgpu_runtime.errors import NOT_DEFINITE, SINGULAR, LinAlgError
from wgpu_runtime.graph import LINALG, Layer
from wgpu_runtime.ops.host.evaluator import replaces_reference

_DIVERGED = "it did not converge. Check the matrix for NaN and infinity."


def _register(op_type: str, function: Callable[..., Sequence[Array]], failure: str = "") -> None:
    """`function(outputs, *matrices, **attributes)` takes and gives real or complex matrices."""

    @replaces_reference(op_type, domain=LINALG)
    def run(layer: Layer, *inputs: Array) -> list[Array]:
        dtype, is_complex = inputs[0].dtype, inputs[0].shape[-1] == 2
        whole = np.result_type(dtype, 1j) if is_complex else dtype
        matrices = (np.ascontiguousarray(x).view(whole)[..., 0] for x in inputs)
        try:
            results = function(len(layer.outputs), *matrices, **layer.attributes)
        except np.linalg.LinAlgError:
            raise LinAlgError(f"In {op_type}, {failure}") from None
        return [np.array(x, order="C")[..., None].view(dtype) for x in results]


def _scaled_det(_: int, a: Array) -> list[Array]:
    sign, logarithm = (np.asarray(x)[..., None, None] for x in np.linalg.slogdet(a))
    return [sign, np.where(sign == 0, 0, logarithm / np.log(2, dtype=logarithm.dtype))]


def _solve_triangular(_: int, a: Array, b: Array, lower: int, unit: int) -> list[Array]:
    """An upper triangle needs no pivoting, so a lower one is turned into that."""
    way: Any = slice(None, None, -1 if lower else 1)
    a = np.where(unit * np.eye(a.shape[-1]), 1, np.triu(a[..., way, way]))
    return [np.linalg.solve(a, b[..., way, :])[..., way, :]]


def _qr(outputs: int, a: Array, complete: int = 0) -> Sequence[Array]:
    return np.linalg.qr(a, "complete" if complete else "reduced")[::-1]


def _svd(outputs: int, a: Array) -> list[Array]:
    if not np.isfinite(a).all():  # LAPACK can loop for ever on an infinity.
        raise np.linalg.LinAlgError
    u, s, vh = np.linalg.svd(a) if outputs > 1 else (a, np.linalg.svdvals(a), a)
    return [s[..., None, :], u, vh]


def _eigh(outputs: int, a: Array) -> list[Array]:
    values, vectors = np.linalg.eigh(a) if outputs > 1 else (np.linalg.eigvalsh(a), a)
    return [values[..., None, :], vectors]


def _eig(outputs: int, a: Array) -> list[Array]:
    """NumPy's results are real wherever they can be, but a graph's types are fixed."""
    values, vectors = np.linalg.eig(a) if outputs > 1 else (np.linalg.eigvals(a), a)
    return [x.astype(np.result_type(a, 1j)) for x in (values[..., None, :], vectors)]


_register("ScaledDet", _scaled_det)
_register("Cholesky", lambda _, a: [np.linalg.cholesky(a)], NOT_DEFINITE)
_register("Solve", lambda _, a, b: [np.linalg.solve(a, b)], SINGULAR)
_register("SolveTriangular", _solve_triangular, SINGULAR)
_register("Qr", _qr)
_register("Svd", _svd, _DIVERGED)
_register("Eigh", _eigh, _DIVERGED)
_register("Eig", _eig, _DIVERGED)
