"""Det."""

from wgpu_runtime.dtypes import FLOATS
from wgpu_runtime.errors import InputError
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.casts import cast_formula
from wgpu_runtime.ops.elementwise.kernel import evaluate_into, fill, reshape
from wgpu_runtime.ops.reals import real_type
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.teams import LARGEST_TEAM, Team
from wgpu_runtime.ops.view import View, pieces

#: Up to this order, one thread takes a whole matrix.
_SMALL_ORDER = 12


@operator("Det", types=FLOATS, float64=True)
def determinant(ctx: Context, x: View) -> View:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise InputError("its last two axes must have the same length")
    n, out = x.shape[-1], ctx.empty(x.shape[:-2], x.dtype)
    if not x.size:
        fill(ctx, out, 1)
        return out
    team = Team(1, 64) if n <= _SMALL_ORDER else Team(LARGEST_TEAM, LARGEST_TEAM)
    ctx.check_rounds((n**3 // 3 + n * n) // team.size + 8 * n)
    scratch = ctx.empty(x.shape, real_type(x.dtype))
    evaluate_into(ctx, cast_formula(scratch.dtype), [x], scratch)
    views = [reshape(ctx, scratch, (out.size, n * n)), reshape(ctx, out, (out.size, 1))]
    for matrices, results in pieces(views, ctx.target.max_span, axes=1):
        writes, params = {"a": matrices, "y": results}, {"rows": results.size, "n": n}
        groups, flops = team.groups(results.size), results.size * 2 * n**3 // 3
        ctx.dispatch("linalg/determinant", groups, {}, writes, params, flops=flops, team=team)
    return out
