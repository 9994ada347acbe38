"""Where the operators that rearrange elements find those of a part of their result."""

import math
from collections.abc import Sequence
from typing import Any

from wgpu_runtime.dtypes import Shape
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.cutting.demand import Demand, cut_rule, shape_of
from wgpu_runtime.ops.elementwise.kernel import reshape
from wgpu_runtime.ops.index.movement import Integers, distinct_axes, integers, pad, slice_ranges
from wgpu_runtime.ops.registry import FUSED
from wgpu_runtime.ops.view import View
from wgpu_runtime.sizes import ceil_div


def scaled(it: Demand, axis: int, unit: int, own: int, own_unit: int) -> None:
    """Each `unit` positions of the result's axis come from `own_unit` of the input's axis `own`."""
    if part := it.wanted.get(axis):
        first, end = part.start // unit, ceil_div(part.stop, unit)
        it.made[axis] = range(first * unit, end * unit)
        it.reads[0][own] = range(first * own_unit, end * own_unit)


@cut_rule("Identity Reshape Flatten Squeeze Unsqueeze")
def _reshape(it: Demand, x: View, *_: Any, **__: Any) -> None:
    """Two axes with as many elements before them start with the same factor of both lengths."""
    starts = {math.prod(x.shape[:own]): own for own, dim in enumerate(x.shape) if dim > 1}
    for axis in it.wanted:
        if (own := starts.get(math.prod(it.shape[:axis]))) is not None:
            shared = math.gcd(it.shape[axis], x.shape[own])
            scaled(it, axis, it.shape[axis] // shared, own, x.shape[own] // shared)
    it.run(_reshaped, shape=shape_of(it.made, it.shape))


def _reshaped(ctx: Context, x: View, *_: Any, shape: Shape) -> View:
    return reshape(ctx, x, shape)


@cut_rule("Transpose")
def _transpose(it: Demand, x: View, *, perm: Sequence[int] | None = None) -> None:
    for axis, own in enumerate(range(x.ndim)[::-1] if perm is None else perm):
        it.link(axis, (0, own))


@cut_rule("ConstantOfShape", FUSED)
@cut_rule("Expand")
def _expand(it: Demand, *_: Any, **__: Any) -> None:
    it.broadcast([0])
    it.run(_expanded, shape=shape_of(it.made, it.shape))


def _expanded(ctx: Context, x: View, *_: Any, shape: Shape) -> View:
    return x.broadcast(shape)


@cut_rule("Concat")
def _concat(it: Demand, *parts: View, axis: int) -> None:
    if all(part.ndim == len(it.shape) for part in parts):
        it.broadcast(but=[axis])


@cut_rule("Split")
def _split(it: Demand, *_: Any, axis: int = 0, **__: Any) -> None:
    it.broadcast([0], but=[axis])


@cut_rule("Slice")
def _slice(it: Demand, x: View, *bounds: Any, **named: Any) -> None:
    kept = dict(slice_ranges(x.shape, *bounds, **named))
    it.broadcast([0], but=kept)
    for axis, positions in kept.items():
        it.made[axis] = part = it.along(axis)
        ends = positions[part.start], positions[part.stop - 1]
        it.reads[0][axis] = range(min(ends), max(ends) + 1)
    it.run(_strided, steps=tuple((axis, positions.step) for axis, positions in kept.items()))


def _strided(ctx: Context, x: View, *_: Any, steps: Sequence[tuple[int, int]]) -> View:
    for axis, step in steps:
        dim = x.shape[axis]
        if dim > 1:
            x = x.sliced(axis, 0 if step > 0 else dim - 1, ceil_div(dim, abs(step)), step)
    return x


@cut_rule("Pad")
def _pad(
    it: Demand, x: View, pads: Integers, _: Any = None, axes: Integers | None = None, **more: Any
) -> None:
    chosen, given = distinct_axes(range(x.ndim) if axes is None else axes, x.ndim), integers(pads)
    before, after = [0] * x.ndim, [0] * x.ndim
    for axis, low, high in zip(chosen, given, given[len(chosen) :], strict=False):
        before[axis], after[axis] = low, high
    for axis, part in it.wanted.items():
        low, high, dim = before[axis], after[axis], x.shape[axis]
        if min(low, high) < 0 or not dim or (more.get("mode") == "wrap" and low + high):
            continue
        first, end = part.start - low, part.stop - low
        # A part that reaches into the padding needs the elements that it mirrors, or at least one.
        start = max(min(first, 2 * dim - 1 - end), 0) if end > dim else max(first, 0)
        stop = min(max(end, 1 - first), dim) if first < 0 else min(end, dim)
        before[axis], after[axis] = max(-first, 0), max(end - dim, 0)
        it.reads[0][axis] = range(start, stop)
        it.made[axis] = range(start + low - before[axis], stop + low + after[axis])
    it.run(_padded, amounts=(*before, *after), **more)


def _padded(ctx: Context, x: View, *inputs: Any, amounts: Shape, **more: Any) -> View:
    return pad(ctx, x, amounts, *inputs[1:2], **more)


@cut_rule("Gather")
def _gather(it: Demand, x: View, indices: View, *_: Any, axis: int = 0, **__: Any) -> None:
    axis %= x.ndim
    for at in it.wanted:
        if axis <= at < axis + indices.ndim:
            it.link(at, (1, at - axis))
        else:
            it.link(at, (0, at if at < axis else at - len(it.shape)))
