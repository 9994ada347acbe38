"""Operators on a batch of sequences, each with a length or a position of its own."""

import math

from wgpu_runtime.dtypes import STORABLE
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.kernel import THREADS, as_bits, copy_into, reshape
from wgpu_runtime.ops.index.addresses import check_indices
from wgpu_runtime.ops.index.scatter import writable_copy
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View, normalize_axis, pieces
from wgpu_runtime.sizes import ceil_div


def _by_sequence(ctx: Context, x: View, axis: int) -> View:
    """`x` as [batch, axes before `axis`, axes after it, `axis`]."""
    shape = x.shape[0], math.prod(x.shape[1:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    return as_bits(reshape(ctx, x, shape)).permuted((0, 1, 3, 2))


def _dispatch(
    ctx: Context, template: str, x: View, indices: View, out: View, fault: str, **constants: bool
) -> None:
    """A thread for each element of `x`. Both tensors come from `_by_sequence`."""
    check_indices(indices)
    if indices.shape != x.shape[:1]:
        raise InputError(f"it needs one number for each of {x.shape[0]} sequences")
    if not x.size:
        return
    spread = indices.restrided(x.shape[:3], (indices.strides[0], 0, 0))
    for *tensors, part in pieces([x, out, spread], ctx.target.max_span, 3):
        source, target = (view.permuted((0, 1, 3, 2)) for view in tensors)
        params: dict[str, Param] = {
            "count": source.size,
            "shape": source.shape,
            "x_strides": source.strides,
            "y_strides": target.strides,
            "index_stride": part.strides[0],
            "length": target.shape[2],
        }
        groups, reads = ceil_div(source.size, THREADS), {"x": source, "indices": part}
        ctx.dispatch(
            template, groups, reads, {"y": target}, params, vectors=(), fault=fault, **constants
        )


@operator("ReverseSequence", types=STORABLE)
def reverse_sequence(
    ctx: Context, x: View, lengths: View, *, batch_axis: int = 1, time_axis: int = 0
) -> View:
    if x.ndim < 2 or {batch_axis, time_axis} != {0, 1}:
        raise InputError("its batch_axis and time_axis must be the axes 0 and 1 of its input")
    out = ctx.empty(x.shape, x.dtype)
    order = (batch_axis, time_axis, *range(2, x.ndim))
    source, target = (_by_sequence(ctx, view.permuted(order), 1) for view in (x, out))
    fault = "a length is negative or longer than the time axis. Check sequence_lens."
    _dispatch(ctx, "index/gather/reverse_sequence", source, lengths, target, fault)
    return out


@operator("TensorScatter", types=STORABLE)
def tensor_scatter(
    ctx: Context,
    cache: View,
    update: View,
    starts: View | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> View:
    axis = normalize_axis(axis, cache.ndim)
    if axis == 0 or mode not in ("linear", "circular"):
        raise InputError("its axis cannot be the batch, and its mode must be linear or circular")
    length = update.shape[axis] if update.ndim == cache.ndim else 0
    fits = length <= cache.shape[axis] and update.shape == cache.sliced(axis, 0, length).shape
    if not fits or update.dtype != cache.dtype:
        raise InputError(f"its update may differ from its cache only in a shorter axis {axis}")
    out = writable_copy(ctx, cache, update, starts or update)
    if starts is None:
        copy_into(ctx, update, out.sliced(axis, 0, length))
        return out
    source, target = (_by_sequence(ctx, view, axis) for view in (update, out))
    fault = "an update does not fit in the cache. Check write_indices, or use a longer cache."
    _dispatch(
        ctx, "index/scatter/sequence", source, starts, target, fault, is_circular=mode != "linear"
    )
    return out
