"""Scaled dot-product attention, which never stores its matrix of scores."""

import math

from wgpu_runtime.dtypes import BOOL, FLOAT32, FLOATS
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.epilogue import ADD_BIAS, Epilogue
from wgpu_runtime.ops.elementwise.formula import Formula, Input, Instruction, Intermediate, Scalar
from wgpu_runtime.ops.elementwise.kernel import copy, evaluate
from wgpu_runtime.ops.index.movement import pad
from wgpu_runtime.ops.linalg.matmul import product
from wgpu_runtime.ops.linalg.tiles import choose_attention_tile
from wgpu_runtime.ops.norm.rows import softmax
from wgpu_runtime.ops.registry import FUSED, operator
from wgpu_runtime.ops.view import View, broadcast_shapes, coalesce, pieces
from wgpu_runtime.sizes import ceil_div

#: The kernels keep a query and its result in registers.
MAX_HEAD_SIZE = 256

_NAN_TO_ZERO = Formula(
    1,
    (
        Instruction("IsNaN", (Input(0),)),
        Instruction("Where", (Intermediate(0), Scalar.of(0, FLOAT32), Input(0))),
    ),
)
_AS_BIAS = Formula(
    2,
    (
        Instruction("Where", (Input(1), Scalar.of(0, FLOAT32), Scalar.of(-math.inf, FLOAT32))),
        Instruction("Add", (Input(0), Intermediate(0))),
    ),
)


def attend(
    ctx: Context,
    q: View,
    k: View,
    v: View,
    scale: float,
    mask: View | None = None,
    causal_offset: int | None = None,
    zero_if_masked: bool = False,
    zero_if_nan: bool = False,
    adds_mask: bool = False,
) -> View:
    """softmax(scale q kᵀ + mask) v, for q [..., Lq, D], k [..., Lk, D] and v [..., Lk, Dv].

    The leading axes broadcast, and head sizes are at most MAX_HEAD_SIZE. `mask` broadcasts to
    [..., Lq, Lk]: a float one is added, a bool one keeps the keys where it is true, and an int32
    one names the last key to keep. With `causal_offset`, query i sees the keys up to i +
    causal_offset. A query that sees no key gives NaN, or zeros if `zero_if_masked`; `zero_if_nan`
    does the same for a NaN among its scores. With `adds_mask`, a bool mask adds 0 or -inf, and so
    hides no NaN. In memory the result has the order of q.
    """
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise InputError("the sizes of its queries, keys and values do not match")
    views = [q, k, v, *([mask] if mask else [])]
    batch = broadcast_shapes(*(view.shape[:-2] for view in views))
    queries, keys, size = q.shape[-2], k.shape[-2], v.shape[-1]
    q, k, v = (_in_vectors(ctx, x) for x in (q, k, v))
    q, k, v = (x.broadcast((*batch, *x.shape[-2:])) for x in (q, k, v))
    order = (
        None if ctx.prefers_dense else (*q.permuted(range(q.ndim - 1)).memory_order(), q.ndim - 1)
    )
    out = ctx.empty((*batch, queries, v.shape[-1]), q.dtype, order)
    named = {"q": q, "k": k, "v": v, "y": out}
    if mask is not None:
        named["mask"] = mask.broadcast((*batch, queries, keys))
    if out.size:
        whole = coalesce(list(named.values()), len(batch))
        for part in pieces(whole, ctx.target.max_span, axes=whole[0].ndim - 2):
            _dispatch(
                ctx,
                dict(zip(named, part, strict=True)),
                scale,
                causal_offset,
                zero_if_masked=zero_if_masked,
                zero_if_nan=zero_if_nan,
                adds_mask=adds_mask,
            )
    return out.sliced(out.ndim - 1, 0, size)


def _in_vectors(ctx: Context, x: View) -> View:
    """`x` with rows of aligned vec4s, zero-padded to a multiple of 4."""
    if missing := -x.shape[-1] % 4:
        x = pad(ctx, x, (0, missing), None, (-1,))
    return x if x.has_vectors() else copy(ctx, x)


def _dispatch(
    ctx: Context,
    views: dict[str, View],
    scale: float,
    causal_offset: int | None,
    **flags: bool,
) -> None:
    *batch, queries, size = views["q"].shape
    keys, value_size = views["v"].shape[-2:]
    tile = choose_attention_tile(ctx.target, math.prod(batch), queries, keys, max(size, value_size))
    ctx.check_rounds(tile.rounds(keys, max(size, value_size)))
    blocks = ceil_div(queries, tile.height)
    params: dict[str, Param] = {
        "batch": (*batch, blocks),
        "queries": queries,
        "keys": keys,
        "scale": float(scale),
        "causal_offset": causal_offset or 0,
    }
    for name, view in views.items():
        lanes = 1 if name == "mask" else 4
        params[f"{name}_batch"] = (*(stride // lanes for stride in view.strides[:-2]), 0)
        params[f"{name}_row"] = view.strides[-2] // lanes
    if "mask" in views:
        params["mask_step"] = views["mask"].strides[-1]
    ctx.dispatch(
        "attention/by_query" if tile.lanes == 1 else "attention/by_team",
        math.prod(batch) * blocks,
        {name: view for name, view in views.items() if name != "y"},
        {"y": views["y"]},
        params,
        vectors=("q", "k", "v", "y"),
        flops=2 * math.prod(batch) * queries * keys * (size + value_size),
        tile=tile,
        is_one_subgroup=tile.teams == ctx.target.subgroup_size,
        key_vectors=size // 4,
        value_vectors=value_size // 4,
        causal=causal_offset is not None,
        fault=None,
        **flags,
    )


@operator("Attention", domain=FUSED, types=FLOATS | {BOOL})
def fused_attention(
    ctx: Context,
    q: View,
    keys: View,
    v: View,
    mask: View | None = None,
    *,
    scale: float,
    axis: int,
    guarded: bool,
) -> View:
    """MatMul, Softmax and MatMul as exporters write them: `keys` is [..., D, Lk].

    If `guarded`, the probabilities pass through Where(IsNaN(x), 0, x).
    """
    scores = (q.shape[-2], keys.shape[-1]) if min(q.ndim, keys.ndim, v.ndim) >= 2 else None
    fits = (
        scores is not None
        and axis in (-1, max(q.ndim, keys.ndim, mask.ndim if mask else 0) - 1)
        and all(x.size and not x.exceeds(ctx.target.max_span) for x in (q, keys, v))
        and max(q.shape[-1], v.shape[-1]) <= MAX_HEAD_SIZE
        and (mask is None or broadcast_shapes(mask.shape[-2:], scores) == scores)
    )
    if fits:
        return attend(ctx, q, keys.transposed(), v, scale, mask, None, guarded, guarded, True)
    # Fusion cannot see shapes, so those that the kernel does not take run unfused.
    scaled = Epilogue(Formula.of("Mul", Input(0), Scalar.of(scale, FLOAT32)))
    add = _AS_BIAS if mask and mask.dtype == BOOL else ADD_BIAS
    masked = Epilogue(add, (mask,)) if mask else Epilogue()
    x = product(ctx, q, keys, keys.shape, scaled, masked)
    x = softmax(ctx, x, axis=axis)
    x = evaluate(ctx, _NAN_TO_ZERO, x) if guarded else x
    return product(ctx, x, v, v.shape, Epilogue(), Epilogue())
