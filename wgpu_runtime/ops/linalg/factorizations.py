"""Det, and the operators of `wgpu_runtime.linalg` that ONNX lacks.

Those take and give matrices with one more axis, of their numbers' parts: one if they are real, and
two if they are complex. ops/host/linalg.py has them on the host, and those that have no shader.
"""

import math
from collections.abc import Iterator, Sequence

from wgpu_runtime.dtypes import FLOAT32, FLOATS, INT32
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import LINALG
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.casts import cast_formula
from wgpu_runtime.ops.elementwise.generate import positions
from wgpu_runtime.ops.elementwise.kernel import THREADS, copy, evaluate_into, fill, reshape
from wgpu_runtime.ops.index.gather import gather_elements
from wgpu_runtime.ops.linalg import blocks
from wgpu_runtime.ops.reals import real_type
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View, broadcast_shapes, pieces
from wgpu_runtime.sizes import ceil_div


def _check(a: View, *, square: bool = True) -> None:
    if a.ndim < 3 or a.shape[-1] not in (1, 2):
        raise InputError("it takes a matrix, or a batch of matrices")
    if square and a.shape[-2] != a.shape[-3]:
        raise InputError("its last two axes must have the same length")


def _batches(ctx: Context, *views: View) -> Iterator[Sequence[View]]:
    """With one batch axis, in pieces that a binding holds. Those that are written are row-major."""
    count = math.prod(views[0].shape[:-3])
    if views[0].size:
        flat = [reshape(ctx, x, (count, *x.shape[-3:])) for x in views]
        yield from pieces(flat, ctx.target.max_span, axes=1)


def _multiply_pivots(ctx: Context, a: View, *results: View) -> None:
    """Into the determinants, or into their fractions and exponents."""
    _check(a)
    lu = ctx.empty(a.shape, real_type(a.dtype))
    evaluate_into(ctx, cast_formula(lu.dtype), [a], lu)
    for x in results if not a.size else ():
        fill(ctx, x, 0)
        fill(ctx, x.sliced(x.ndim - 1, 0, 1), x is results[0])
    for part, y, *exponent in _batches(ctx, lu, *results):
        blocks.eliminate(ctx, part, pivots=True)
        count, n = part.shape[:2]
        writes = {"y": y, "exponent": exponent[0].permuted([0])} if exponent else {"y": y}
        groups, params = ceil_div(count, THREADS), {"count": count, "n": n}
        blocks.dispatch(ctx, "determinant", groups, {"a": part}, writes, params, count * n)


@operator("Det", types=FLOATS, float64=True)
def determinant(ctx: Context, x: View) -> View:
    out = ctx.empty((*x.shape[:-2], 1, 1, 1), x.dtype)
    _multiply_pivots(ctx, x.unsqueezed(x.ndim), out)
    return reshape(ctx, out, x.shape[:-2])


@operator("ScaledDet", domain=LINALG, types={FLOAT32}, float64=True)
def scaled_determinant(ctx: Context, a: View) -> list[View]:
    """As 1 by 1 matrices: a fraction, and the real power of 2 by which to multiply it."""
    results = [ctx.empty((*a.shape[:-3], 1, 1, *parts), a.dtype) for parts in (a.shape[-1:], [1])]
    _multiply_pivots(ctx, a, *results)
    return results


@operator("Cholesky", domain=LINALG, types={FLOAT32}, float64=True)
def cholesky(ctx: Context, a: View) -> View:
    """Only the lower triangle of the result is defined."""
    _check(a)
    factor = copy(ctx, a)
    for (part,) in _batches(ctx, factor):
        blocks.eliminate(ctx, part, pivots=False)
    return factor


def _system(a: View, b: View) -> tuple[View, View]:
    """Both, with their batch axes broadcast."""
    _check(a)
    if b.ndim < 3 or (b.shape[-3], b.shape[-1], b.dtype) != (a.shape[-3], a.shape[-1], a.dtype):
        raise InputError("the right side must have as many rows as the matrix, and its type")
    batch = broadcast_shapes(a.shape[:-3], b.shape[:-3])
    return a.broadcast(batch + a.shape[-3:]), b.broadcast(batch + b.shape[-3:])


@operator("SolveTriangular", domain=LINALG, types={FLOAT32}, float64=True)
def solve_triangular(ctx: Context, a: View, b: View, *, lower: int, unit: int) -> View:
    a, b = _system(a, b)
    x = copy(ctx, b)
    for triangle, part in _batches(ctx, a, x):
        blocks.substitute(ctx, triangle, part, lower=bool(lower), unit=bool(unit))
    return x


@operator("Solve", domain=LINALG, types={FLOAT32}, float64=True)
def solve(ctx: Context, a: View, b: View) -> View:
    """A matrix that broadcasts is factored once."""
    wide, b = _system(a, b)
    lu, order = copy(ctx, a), ctx.empty((*a.shape[:-2], 1, 1), INT32)
    evaluate_into(ctx, cast_formula(INT32), [positions(ctx, a.shape[-3], 2)], order)
    for part, rows in _batches(ctx, lu, order):
        blocks.eliminate(ctx, part, pivots=True, order=rows.permuted([0, 1]))
    x = gather_elements(ctx, b, order.broadcast(b.shape), axis=-3)
    for factors, part in _batches(ctx, lu.broadcast(wide.shape), x):
        blocks.substitute(ctx, factors, part, lower=True, unit=True)
        blocks.substitute(ctx, factors, part, lower=False)
    return x


@operator("Qr", domain=LINALG, types={FLOAT32}, float64=True)
def qr(ctx: Context, a: View, *, complete: int = 0) -> list[View]:
    """R, of which only the upper triangle is defined, and then Q if the layer has two outputs."""
    _check(a, square=False)
    *batch, m, n, parts = a.shape
    r, v = copy(ctx, a), ctx.empty((*batch, m, min(m, n), parts), a.dtype)
    fill(ctx, v, 0)
    for views in _batches(ctx, r, v):
        blocks.triangulate(ctx, *views)
    r = r.sliced(len(batch), 0, m if complete else min(m, n))
    if ctx.output_count == 1:
        return [r]
    q = ctx.empty((*batch, m, r.shape[-3], parts), a.dtype)
    for part, vectors in _batches(ctx, q, v):
        blocks.form_q(ctx, vectors, part)
    return [r, q]
