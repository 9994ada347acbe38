"""Products in which each row picks its matrices from a stack, with no copy of them."""

import math
from typing import NamedTuple

from wgpu_runtime.dtypes import UINT8, UINT32, DType
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.attention.operators import FLOATS_AND_INDICES
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.kernel import dense
from wgpu_runtime.ops.index.gather import check_indices
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.teams import ITEMS_PER_THREAD, Team, choose_team
from wgpu_runtime.ops.view import View, dense_strides
from wgpu_runtime.sizes import ceil_div


class Experts(NamedTuple):
    """A stack of linear layers. A quantised weight is (code - zero point) * scale."""

    #: [experts, outputs, inputs]. Codes are packed into bytes along the inputs.
    weights: View
    bias: View | None = None
    #: Of a code, or 0 for floats.
    bits: int = 0
    #: [experts, outputs, blocks], or [experts, outputs] for one block.
    scales: View | None = None
    #: Like the scales, but packed along their last axis. The middle code if None.
    zeros: View | None = None
    #: How many inputs share a scale, or 0 for all.
    block: int = 0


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
    if (x.ndim, weights.ndim, choices.ndim) != (2, 3, 2) or x.shape[0] != choices.shape[0]:
        raise InputError(
            "its input and indices must be matrices with as many rows, and its weights a stack"
        )
    experts = Experts(weights if transB else weights.transposed(), bias)
    return apply_experts(ctx, x, experts, choices, x.dtype)


def apply_experts(ctx: Context, x: View, experts: Experts, choices: View, dtype: DType) -> View:
    """[rows, choices, outputs]: each row of x through each of the experts that it chose."""
    weights, bias, bits = experts[:3]
    groups, width, stored = weights.shape
    if x.shape[1] != stored * 8 // (bits or 8) or (bias and bias.shape != (groups, width)):
        raise InputError("the sizes of its input, weights and bias do not match")
    out = ctx.empty((*choices.shape, width), dtype)
    beyond = f"a group index is not from 0 to {groups - 1}. Check the router's output."
    if not out.size:
        return out
    if not groups:
        raise InputError(beyond)
    stacks = {"weights": weights, **({"bias": bias} if bias else {})}
    params: dict[str, Param] = {}
    if bits:
        x, vectors = dense(ctx, x), ["x"]
        stacks |= _quantized_operands(ctx, experts)
        depth = stored // 4
        params["block"] = experts.block * bits // 32 or max(depth, 1)
    else:
        in_vectors = stored % 4 == 0 and x.has_vectors() and weights.has_vectors()
        vectors, depth = (["x", "weights"], stored // 4) if in_vectors else ([], stored)
    # Neighbouring threads should read neighbouring weights.
    in_columns = weights.strides[1] == 1 and depth <= 8 * ITEMS_PER_THREAD
    team = Team(1, 64) if in_columns else choose_team(ctx.target, depth)
    ctx.check_rounds(ceil_div(depth, team.size))
    reads = {"x": x, "integers": choices}
    params |= {f"{name}_strides": view.strides for name, view in (reads | stacks).items()}
    if zeros := stacks.get("zeros"):  # These strides count codes.
        row = zeros.strides[1] * 8 // bits if zeros.ndim == 3 else 1
        params["zeros_strides"] = zeros.strides[0] * 8 // bits, row
    params |= {"rows": math.prod(out.shape), "shape": out.shape, "depth": depth, "choices": groups}
    group_bytes = max(abs(view.strides[0]) * view.dtype.itemsize for view in stacks.values())
    per_binding = max(ctx.target.max_span // max(group_bytes, 1), 1)
    for first in range(0, groups, per_binding):
        count = min(per_binding, groups - first)
        ctx.dispatch(
            "linalg/experts",
            team.groups(out.size),
            reads | {name: view.sliced(0, first, count) for name, view in stacks.items()},
            {"y": out},
            {**params, "first": first, "present": count},
            vectors=vectors,
            fault=beyond,
            flops=2 * out.size * x.shape[1] * count // groups,
            team=team,
            bits=bits,
        )
    return out


def _quantized_operands(ctx: Context, experts: Experts) -> dict[str, View]:
    """The codes as words, the scales at rank 3, and any zero points."""
    codes, _, bits, scales, zeros, block = experts
    groups, width, stored = codes.shape
    if (
        codes.dtype != UINT8
        or (zeros or codes).dtype != UINT8
        or (scales and scales.dtype == UINT8)
    ):
        raise InputError("its weights and zero points must be uint8, and its scales floats")
    if stored % 4 or block * bits % 32 or block < 0:
        raise UnsupportedError("the rows and blocks of its weights must fill whole 32-bit words")
    blocks = ceil_div(stored * 8 // bits, block) if block else 1
    grids = [(groups, width, blocks), *[(groups, width)] * (blocks == 1)]
    if scales is None or scales.shape not in grids:
        raise InputError(f"its weights of shape {codes.shape} need scales of shape {grids[-1]}")
    packed = *scales.shape[:-1], ceil_div(scales.shape[-1] * bits, 8)
    if zeros and zeros.shape != packed:
        raise InputError(f"its zero points must have the shape {packed}")
    codes, shape = dense(ctx, codes), (groups, width, stored // 4)
    return {
        "weights": View(codes.data, UINT32, shape, dense_strides(shape), codes.offset // 4),
        "scales": scales if scales.ndim == 3 else scales.unsqueezed(2),
        **({"zeros": dense(ctx, zeros)} if zeros else {}),
    }
