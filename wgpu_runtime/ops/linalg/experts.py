"""GroupedMatMul, whose function body would copy a whole weight matrix for each token."""

import math

from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.attention.operators import FLOATS_AND_INDICES
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.index.gather import check_indices
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.teams import ITEMS_PER_THREAD, Team, choose_team
from wgpu_runtime.ops.view import View
from wgpu_runtime.sizes import ceil_div


@operator("GroupedMatMul", types=FLOATS_AND_INDICES, float64=True)
def grouped_matmul(
    ctx: Context,
    x: View,
    weights: View,
    choices: View,
    bias: View | None = None,
    *,
    transB: int = 0,
) -> View:
    check_indices(choices)
    if (x.ndim, weights.ndim, choices.ndim) != (2, 3, 2):
        raise InputError("its input and indices must be matrices, and its weights a stack of them")
    weights = weights.permuted((0, 2, 1)) if transB else weights
    groups, depth, width = weights.shape
    if x.shape != (choices.shape[0], depth) or (bias and bias.shape != (groups, width)):
        raise InputError("the sizes of its input, weights, indices and bias do not match")
    out = ctx.empty((*choices.shape, width), x.dtype)
    beyond = f"a group index is not from 0 to {groups - 1}. Check the router's output."
    if not out.size:
        return out
    if not groups:
        raise InputError(beyond)
    # Neighbouring threads should read neighbouring weights.
    in_columns = weights.strides[2] == 1 and depth <= 8 * ITEMS_PER_THREAD
    team = Team(1, 64) if in_columns else choose_team(ctx.target, depth)
    ctx.check_rounds(ceil_div(depth, team.size))
    reads = {"x": x, "weights": weights, "integers": choices, **({"bias": bias} if bias else {})}
    params: dict[str, Param] = {f"{name}_strides": view.strides for name, view in reads.items()}
    params |= {"rows": math.prod(out.shape), "shape": out.shape, "depth": depth, "choices": groups}
    group_bytes = max(abs(weights.strides[0]) * weights.dtype.itemsize, 1)
    per_binding = max(ctx.target.max_span // group_bytes, 1)
    for first in range(0, groups, per_binding):
        part = weights.sliced(0, first, min(per_binding, groups - first))
        ctx.dispatch(
            "linalg/experts",
            team.groups(out.size),
            {**reads, "weights": part},
            {"y": out},
            {**params, "first": first, "present": part.shape[0]},
            fault=beyond,
            flops=2 * out.size * depth * part.shape[0] // groups,
            team=team,
        )
    return out
