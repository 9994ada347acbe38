"""Blocked factorisations, in place: kernels take narrow panels, and matrix products do the rest.

So no thread loops for long and no dispatch does much, however large the matrix is. Every view here
has the axes (matrix, row, column, part). A real number has one part, and a complex number two.
"""

import itertools
from collections.abc import Mapping
from typing import Any

from wgpu_runtime.errors import NOT_DEFINITE, SINGULAR
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.formula import Formula, Input, Scalar, compile_formula
from wgpu_runtime.ops.elementwise.kernel import THREADS, fill
from wgpu_runtime.ops.linalg.gemm import OperandFormats, multiply_matrices
from wgpu_runtime.ops.teams import choose_team
from wgpu_runtime.ops.view import View
from wgpu_runtime.sizes import ceil_div, round_up

#: The most columns that a kernel takes.
_PANEL = 16
#: The longest sum of a product that updates a whole matrix, which bounds one dispatch's work.
_BLOCK = 256
_ALL = slice(None)


def _part(x: View, rows: slice, columns: slice = _ALL) -> View:
    for axis, at in ((1, range(x.shape[1])[rows]), (2, range(x.shape[2])[columns])):
        x = x.sliced(axis, at.start, len(at), at.step)
    return x


def _halves(first: int, end: int) -> tuple[slice, slice]:
    cut = first + min(round_up((end - first) // 2, _PANEL), _BLOCK)
    return slice(first, cut), slice(cut, end)


def _transposed(x: View) -> View:
    return x.permuted((0, 2, 1, 3))


def dispatch(
    ctx: Context,
    template: str,
    groups: int,
    reads: Mapping[str, View],
    writes: Mapping[str, View],
    params: Mapping[str, int],
    flops: int,
    fault: str | None = None,
    **constants: Any,
) -> None:
    """For a kernel that imports shaders/linalg/numbers.wgsl."""
    views = {**reads, **writes}
    uniforms: dict[str, Param] = {
        f"{name}_strides": x.strides for name, x in views.items() if x.ndim == 4
    }
    uniforms.update(params)
    parts = views["a"].shape[3]
    options = {"fault": fault, "flops": flops * parts**2, "parts": parts, **constants}
    ctx.dispatch(f"linalg/{template}", groups, reads, writes, uniforms, **options)


def _add_product(
    ctx: Context, out: View, sign: int, a: View, b: View, conjugates: tuple[int, int] = (0, 0)
) -> None:
    """`out += sign * a @ b`, where either factor may be conjugated."""
    for i, j in itertools.product(range(a.shape[3]), repeat=2) if out.size else ():
        flips = i * j + i * conjugates[0] + j * conjugates[1]
        scaled = Formula.of("Mul", Input(0), Scalar.of(sign * (-1) ** flips, out.dtype))
        epilogue = compile_formula(scaled.then(Formula.over("Add", 2)), (out.dtype,) * 2)
        left, right, total = (
            x.sliced(3, part, 1).permuted(range(3)) for x, part in ((a, i), (b, j), (out, i ^ j))
        )
        multiply_matrices(ctx, left, right, OperandFormats(False), total, epilogue, [total])


def substitute(ctx: Context, a: View, b: View, *, lower: bool, unit: bool = False) -> None:
    """Replace `b` by the solution of a triangular system. With `unit`, the diagonal counts as 1."""
    count, n, columns, _ = b.shape
    if n > _PANEL:
        solved, rest = _halves(0, n)[:: 1 if lower else -1]
        substitute(ctx, _part(a, solved, solved), _part(b, solved), lower=lower, unit=unit)
        _add_product(ctx, _part(b, rest), -1, _part(a, rest, solved), _part(b, solved))
        substitute(ctx, _part(a, rest, rest), _part(b, rest), lower=lower, unit=unit)
        return
    way = slice(None, None, 1 if lower else -1)
    views = {"a": _part(a, way, way)}, {"b": _part(b, way)}
    params = {"count": count * columns, "columns": columns, "n": n}
    groups = ceil_div(count * columns, THREADS)
    dispatch(
        ctx,
        "substitute",
        groups,
        *views,
        params,
        count * columns * n * n,
        None if unit else SINGULAR,
    )


def _by_teams(
    ctx: Context,
    template: str,
    panel: tuple[int, int],
    writes: Mapping[str, View],
    params: Mapping[str, int],
    fault: str | None = None,
    **constants: Any,
) -> None:
    """A team takes the panel of each matrix, which has this height and width."""
    (height, width), count = panel, writes["a"].shape[0]
    team = choose_team(ctx.target, height * height // 4)  # A lone thread takes only a small one.
    ctx.check_rounds(width * (width + 5) * (ceil_div(height, team.size) + 2))
    groups, params, flops = team.groups(count), {**params, "rows": count}, count * height * width**2
    dispatch(ctx, template, groups, {}, writes, params, flops, fault, team=team, **constants)


def eliminate(
    ctx: Context, a: View, *, pivots: bool, order: View | None = None, columns: slice = _ALL
) -> None:
    """With `pivots`, replace `a` by its L and U. Else, its lower triangle by Cholesky's factor.

    `order` has a row for each matrix, whose entries are swapped as the matrix's rows are.
    """
    n = a.shape[1]
    first, end, _ = columns.indices(n)
    if end - first <= _PANEL:
        writes = {"a": a, "order": order} if order else {"a": a}
        params, fault = {"n": n, "first": first, "end": end}, None if pivots else NOT_DEFINITE
        _by_teams(ctx, "eliminate", (n, min(n, _PANEL)), writes, params, fault, pivots=pivots)
        return
    left, right = _halves(first, end)
    below = slice(right.start, n)
    eliminate(ctx, a, pivots=pivots, order=order, columns=left)
    top = _part(a, left, right) if pivots else _transposed(_part(a, right, left))
    if pivots:
        substitute(ctx, _part(a, left, left), top, lower=True, unit=True)
    _add_product(ctx, _part(a, below, right), -1, _part(a, below, left), top, (0, not pivots))
    eliminate(ctx, a, pivots=pivots, order=order, columns=right)


def zeros(ctx: Context, like: View, rows: int, columns: int) -> View:
    out = ctx.empty((like.shape[0], rows, columns, like.shape[3]), like.dtype)
    fill(ctx, out, 0)
    return out


def _reflect(ctx: Context, v: View, x: View, *, adjoint: bool) -> None:
    """Multiply `x` by the product of the reflections in the columns of `v`, or by its adjoint.

    That product is I - V inv(T) V*, where T is the upper triangle of V* V with a diagonal of 1.
    """
    if x.size:
        gram, shares = (zeros(ctx, v, v.shape[2], each.shape[2]) for each in (v, x))
        _add_product(ctx, gram, 1, _transposed(v), v, (1, 0))
        _add_product(ctx, shares, 1, _transposed(v), x, (1, 0))
        substitute(ctx, gram, shares, lower=adjoint, unit=True)
        _add_product(ctx, x, -1, v, shares)


def triangulate(ctx: Context, a: View, v: View) -> None:
    """Replace `a` by the R of its QR. `v` starts as zeros, and gets Householder's vectors."""
    _, height, width, _ = v.shape
    left, right = _halves(0, width) if width > _PANEL else (slice(width), slice(width, width))
    panel, vectors, rest = _part(a, _ALL, left), _part(v, _ALL, left), slice(right.start, None)
    if width > _PANEL:
        triangulate(ctx, panel, vectors)
    else:
        params = {"height": height, "width": width}
        _by_teams(ctx, "householder", (height, width), {"a": panel, "v": vectors}, params)
    _reflect(ctx, vectors, _part(a, _ALL, rest), adjoint=True)
    if width > _PANEL:
        triangulate(ctx, _part(a, rest, rest), _part(v, rest, rest))


def form_q(ctx: Context, v: View, q: View) -> None:
    """Fill `q` with the first columns of the product of the reflections in `v`."""
    matrices, rows, columns, _ = q.strides
    fill(ctx, q, 0)
    fill(ctx, q.restrided((q.shape[0], min(q.shape[1:3])), (matrices, rows + columns)), 1)
    for first in reversed(range(0, v.shape[2], _BLOCK)):
        rest, block = slice(first, None), slice(first, first + _BLOCK)
        _reflect(ctx, _part(v, rest, block), _part(q, rest, rest), adjoint=False)
