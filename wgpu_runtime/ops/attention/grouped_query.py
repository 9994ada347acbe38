"""Grouped-query attention, in which several query heads share one key and value head.

Exporters broadcast keys and values to [batch, groups, heads per group, length, size] and merge the
two head axes. Run as written, that would copy the whole cache several times for each token.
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
    """A Reshape whose readers need only its shape. The result has zero strides, so no copy."""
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
    """Keys and values reshaped to `k_shape` and `v_shape`, but without their repeated heads.

    One exporter transposes the keys by reshaping to `flat`, swapping two axes, and reshaping to
    `transposed`. The keys are returned untransposed all the same.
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
    """Fused attention over the results of `shared_heads`, so `k` is not yet transposed."""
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
    # A single query would leave the tile's rows idle, so the group's heads fill them.
    rows = (*groups, 1, members) if q.shape[2] == 1 else (*groups, members, q.shape[2])
    mask = mask and reshape(ctx, mask.broadcast(scores), (*rows, scores[3]))
    out = attention(reshape(ctx, q, (*rows, q.shape[3])), k.transposed(), v, mask, axis=-1)
    return reshape(ctx, out, (*q.shape[:3], v.shape[4]))
