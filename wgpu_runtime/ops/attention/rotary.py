"""The fused layer for a decomposed rotary embedding: one dispatch."""

import numpy as np

from wgpu_runtime.dtypes import FLOATS
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.expression import Expression, compute
from wgpu_runtime.ops.elementwise.kernel import apply, reshape
from wgpu_runtime.ops.index.movement import Integers, concat, integers, slice_of
from wgpu_runtime.ops.registry import FUSED, operator
from wgpu_runtime.ops.view import View, broadcast_shapes, normalize_axis

_BOUNDS = [f"{half}_{part}" for half in ("high", "low") for part in ("start", "end", "axis")]


@operator("Rotation", domain=FUSED, types=FLOATS, host=_BOUNDS)
def fused_rotary_embedding(
    ctx: Context,
    x: View,
    cos: View,
    sin: View,
    high_start: Integers,
    high_end: Integers,
    high_axis: Integers,
    low_start: Integers,
    low_end: Integers,
    low_axis: Integers,
    signs: View,
    *,
    axis: int,
) -> View:
    """x * cos + Concat(-high, low) * sin, where `high` and `low` are slices of x.

    `signs` is the constant [[-1], [1]].
    """
    slices = (high_start, high_end, high_axis), (low_start, low_end, low_axis)
    half = x.shape[normalize_axis(axis, x.ndim)] // 2
    are_halves = (
        x.size
        and half
        and axis in (-1, x.ndim - 1)
        and [_along_last(x, *bounds) for bounds in slices] == [range(half, 2 * half), range(half)]
        and broadcast_shapes(x.shape, cos.shape, sin.shape) == (*x.shape[:-1], 2 * half)
    )
    turned: Expression
    if not are_halves:
        high, low = (slice_of(ctx, x, *bounds) for bounds in slices)
        turned = concat(ctx, apply(ctx, "Neg", high), low, axis=axis)
        return compute(ctx, ("Add", ("Mul", x, cos), ("Mul", turned, sin)))
    # With an axis for the two halves, swapping them is a matter of strides.
    shape = x.shape
    x, cos, sin = (reshape(ctx, v.broadcast(shape), (*shape[:-1], 2, half)) for v in (x, cos, sin))
    turned = "Mul", x.sliced(x.ndim - 2, 1, 2, -1), signs
    return reshape(ctx, compute(ctx, ("Add", ("Mul", x, cos), ("Mul", turned, sin))), shape)


def _along_last(x: View, start: Integers, end: Integers, axis: Integers) -> range | None:
    if list(integers(axis)) not in ([-1], [x.ndim - 1]) or np.size(start) * np.size(end) != 1:
        return None
    return range(x.shape[-1])[integers(start)[0] : integers(end)[0]]
