"""The assignment to a slice, which ONNX spells as a Pad and a Where for each axis."""

from collections.abc import Sequence

from wgpu_runtime.dtypes import STORABLE, Array
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.kernel import apply, copy_into
from wgpu_runtime.ops.index.movement import integers, pad
from wgpu_runtime.ops.index.scatter import writable_copy
from wgpu_runtime.ops.registry import FUSED, operator
from wgpu_runtime.ops.view import View


@operator("Paste", domain=FUSED, types=STORABLE, host=["pads"])
def slice_update(ctx: Context, x: View, value: View, pads: Array, *masks: View) -> View:
    """`x` with `value` written into the slice that `pads` leaves.

    Each mask is true, along one axis, exactly within the slice.
    """
    part = _part(x, value, integers(pads), masks)
    if part is None:
        result = pad(ctx, value, pads)
        for mask in masks:
            result = apply(ctx, "Where", mask, result, x)
        return result
    out = target = writable_copy(ctx, x, value)
    for axis, (start, count) in enumerate(part):
        target = target.sliced(axis, start, count)
    copy_into(ctx, value, target)
    return out


def _part(
    x: View, value: View, pads: Sequence[int], masks: Sequence[View]
) -> list[tuple[int, int]] | None:
    """The slice's start and length along each axis, or None if `x` or a mask would broadcast."""
    if value.ndim != x.ndim or any(mask.ndim > x.ndim for mask in masks):
        return None
    lengths = {x.ndim - mask.ndim: mask.size for mask in masks}
    part = []
    for axis, (dim, given) in enumerate(zip(x.shape, value.shape, strict=True)):
        before, after = pads[axis], pads[axis + x.ndim]
        if axis in lengths and not lengths[axis] == dim == before + given + after:
            return None
        if axis not in lengths and given not in (1, dim):
            return None
        part.append((before, dim - before - after))
    return part
