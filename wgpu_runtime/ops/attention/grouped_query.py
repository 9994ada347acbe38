"""Attention in which a group of query heads shares one head of keys and values.

Exporters broadcast those to [batch, groups, heads of a group, length, size] and join the two axes
of heads, which would copy the whole cache several times for each token.
"""

import functools
from collections.abc import Sequence

from wgpu_runtime.dtypes import BOOL, FLOATS, Array, Shape
from wgpu_runtime.ops.attention.kernel import fused_attention
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.kernel import reshape
from wgpu_runtime.ops.index.movement import integers, reshape_to, transpose
from wgpu_runtime.ops.registry import FUSED, operator
from wgpu_runtime.ops.view import View, broadcast_shapes


@operator("ReshapedShape", domain=FUSED, types=FLOATS, host=["shape"])
def reshaped_shape(ctx: Context, x: View, shape: Array, *, allowzero: int = 0) -> View:
    """A Reshape for readers of its shape alone: all elements are the first, so nothing moves."""
    return reshape_to(ctx, x.restrided(x.shape, (0,) * x.ndim), shape, allowzero=allowzero)


@operator(
    "SharedHeads", domain=FUSED, types=FLOATS, host=["k_shape", "v_shape", "flat", "transposed"]
)
def shared_heads(
    ctx: Context,
    q: View,
    k: View,
    v: View,
    k_shape: Array,
    v_shape: Array,
    flat: Array | None = None,
    transposed: Array | None = None,
    *,
    allowzero: Sequence[int],
) -> list[View]:
    """Keys and values in these shapes, but without the heads that only repeat others.

    One exporter transposes the keys as a stack of matrices, of the shape `flat`, and then gives
    them the shape `transposed`. They come back as they were before that.
    """
    if _repeats(q, k, k_shape) and _repeats(q, v, v_shape) and k.shape[:4] == v.shape[:4]:
        stack = q.shape[0] * q.shape[1], *k.shape[3:]
        if flat is None or (
            _is_shape(flat, stack) and _is_shape(transposed, (*q.shape[:2], *stack[:0:-1]))
        ):
            return [x.permuted((0, 1, 3, 4)) for x in (k, v)]
    k = reshape_to(ctx, k, k_shape, allowzero=allowzero[0])
    if flat is not None and transposed is not None:
        k = transpose(ctx, reshape_to(ctx, k, flat, allowzero=allowzero[2]), perm=(0, 2, 1))
        k = reshape_to(ctx, k, transposed, allowzero=allowzero[3]).transposed()
    return [k, reshape_to(ctx, v, v_shape, allowzero=allowzero[1])]


def _repeats(q: View, x: View, shape: Array) -> bool:
    if (q.ndim, x.ndim) != (4, 5) or not x.size or x.strides[2]:
        return False
    merged = x.shape[0], x.shape[1] * x.shape[2], *x.shape[3:]
    return merged[:2] == q.shape[:2] and _is_shape(shape, merged)


def _is_shape(given: Array | None, shape: Shape) -> bool:
    dims = [] if given is None else list(integers(given))
    is_plain = len(dims) == len(shape) and dims.count(-1) < 2
    return is_plain and all(dim in (-1, own) for dim, own in zip(dims, shape, strict=True))


@operator("GroupedAttention", domain=FUSED, types=FLOATS | {BOOL})
def grouped_attention(
    ctx: Context,
    q: View,
    k: View,
    v: View,
    mask: View | None = None,
    *,
    scale: float,
    axis: int,
    guarded: bool,
) -> View:
    """The fused attention, for what `shared_heads` gives: `k` is yet to be transposed."""
    attention = functools.partial(fused_attention, ctx, scale=scale, guarded=guarded)
    is_shared = q.ndim == k.ndim == v.ndim == 4 and q.shape[0] == k.shape[0]
    if not is_shared or k.shape[:3] != v.shape[:3] or not k.size or q.shape[1] % k.shape[1]:
        return attention(q, k.transposed(), v, mask, axis=axis)
    groups, scores = k.shape[:2], (*q.shape[:3], k.shape[2])
    members = q.shape[1] // groups[1]
    k, v = k.unsqueezed(2), v.unsqueezed(2)
    if axis not in (-1, 3) or (mask and broadcast_shapes(mask.shape, scores) != scores):
        repeated = (x.broadcast((*groups, members, *x.shape[3:])) for x in (k, v))
        k, v = (reshape(ctx, x, (*q.shape[:2], *x.shape[3:])) for x in repeated)
        return attention(q, k.transposed(), v, mask, axis=axis)
    # A lone query leaves the kernel's rows idle, so the heads of a group take its place.
    rows = (*groups, 1, members) if q.shape[2] == 1 else (*groups, members, q.shape[2])
    mask = mask and reshape(ctx, mask.broadcast(scores), (*rows, scores[3]))
    out = attention(reshape(ctx, q, (*rows, q.shape[3])), k.transposed(), v, mask, axis=-1)
    return reshape(ctx, out, (*q.shape[:3], v.shape[4]))
