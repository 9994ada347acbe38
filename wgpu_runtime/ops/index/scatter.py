"""Operators that write at positions given by another tensor.

No result depends on the order in which threads run. Of several updates to one place the last
stays, and reductions sort the updates by place and combine them in a fixed tree.
"""

import math
from collections.abc import Sequence

import numpy as np

from wgpu_runtime.dtypes import BOOL, COMPUTABLE, FLOAT64, STORABLE, UINT32, DType
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.kernel import THREADS, as_bits, copy, reshape
from wgpu_runtime.ops.index.addresses import Addresses, in_one_binding, out_of_range
from wgpu_runtime.ops.reals import NO_FLOAT64, require_float64
from wgpu_runtime.ops.reduce.scan import Accumulator
from wgpu_runtime.ops.reduce.sort import sort
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View, dense_strides
from wgpu_runtime.sizes import ceil_div

_COMBINE = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min", "mean": "Add"}
#: How many updates or totals one thread combines. A power of two.
_FAN_IN = 256
#: Up to this many comparisons, looking through the later updates costs less than three dispatches.
_FEW_PAIRS = 1 << 14


def writable_copy(ctx: Context, x: View, *others: View) -> View:
    """`x` in writable row-major memory: its own if nothing else reads that, and else a copy."""
    is_alone = x.is_whole and all(other.data is not x.data for other in others)
    out = x if is_alone and ctx.may_overwrite(x) else copy(ctx, x)
    return out.restrided(out.shape, dense_strides(out.shape))


def _cannot_reduce(layer: Layer, types: Sequence[DType | None]) -> str | None:
    reduces = layer.attributes.get("reduction", "none") != "none"
    if not reduces or types[0] is None or types[0] in COMPUTABLE:
        return None
    return NO_FLOAT64 if types[0] == FLOAT64 else f"no shader reduces {types[0]}"


@operator("Scatter", "ScatterElements", types=STORABLE, check=_cannot_reduce)
def scatter_elements(
    ctx: Context, x: View, indices: View, updates: View, *, axis: int = 0, reduction: str = "none"
) -> View:
    out = writable_copy(ctx, x, indices, updates)
    addresses = Addresses.of_elements(out, indices, axis)
    if updates.shape != indices.shape:
        raise InputError("its indices and updates must have one shape")
    scatter(ctx, reshape(ctx, out, (out.size, 1)), addresses, updates, reduction)
    return out


@operator("ScatterND", types=STORABLE, check=_cannot_reduce)
def scatter_nd(
    ctx: Context, x: View, indices: View, updates: View, *, reduction: str = "none"
) -> View:
    out = writable_copy(ctx, x, indices, updates)
    if updates.shape != (shape := Addresses.of_tuples(out, indices).own.shape):
        raise InputError(f"its updates must have the shape {shape}")
    indices = in_one_binding(ctx, indices)
    picked, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    addresses = Addresses.of_tuples(out.restrided(picked, dense_strides(picked)), indices)
    rows = reshape(ctx, out, (math.prod(picked), math.prod(rest)))
    scatter(ctx, rows, addresses, updates, reduction)
    return out


def scatter(
    ctx: Context,
    out: View,
    addresses: Addresses,
    updates: View,
    reduction: str = "none",
    **index_rules: bool,
) -> None:
    """Update the rows of the row-major matrix `out`. The addresses count rows."""
    if updates.dtype != out.dtype:
        raise InputError(f"its updates must be {out.dtype} like its data, and are {updates.dtype}")
    if reduction not in ("none", *_COMBINE) or (reduction == "mean" and out.dtype == BOOL):
        raise InputError(f"there is no reduction {reduction!r} of {out.dtype}")
    if not updates.size:
        return
    limit, (rows, width) = ctx.target.max_span, out.shape
    is_near = max(out.span_bytes, updates.span_bytes, addresses.indices.span_bytes) <= limit
    if reduction == "none" and addresses.own.size * updates.size <= _FEW_PAIRS and is_near:
        _replace_few(ctx, as_bits(out), addresses, as_bits(updates), index_rules)
        return
    targets = ctx.empty(addresses.own.shape, UINT32)
    for indices, part, origin, params in addresses.parts(targets, limit):
        ctx.dispatch(
            "index/scatter/locate",
            ceil_div(part.size, THREADS),
            {"indices": indices},
            {"y": part},
            {**params, "origin": origin},
            vectors=(),
            fault=out_of_range(*addresses.dims),
            **index_rules,
        )
    count = targets.size
    targets, updates = reshape(ctx, targets, (count,)), reshape(ctx, updates, (count, width))
    updates = copy(ctx, updates) if updates.span_bytes > limit else updates
    # Updates can be applied in batches, except for a mean, which needs them all at once.
    row_bytes = width * out.dtype.itemsize
    total_bytes = 16 if out.dtype == FLOAT64 else 8
    batch = max(limit // (max(row_bytes, 4) if reduction == "none" else total_bytes * width), 1)
    batch = count if reduction == "mean" else batch
    height = max(limit // max(row_bytes, 4), 1)
    for start in range(0, count, batch):
        places, values = (v.sliced(0, start, min(batch, count - start)) for v in (targets, updates))
        order = None
        if reduction != "none":
            places, order = sort(ctx, places, index_dtype=UINT32)
        for first in range(0, rows, height):
            part = out.sliced(0, first, min(height, rows - first))
            if order is None:
                _replace(ctx, as_bits(part), first, places, as_bits(values))
            else:
                _reduce(ctx, part, first, places, order, values, reduction)


def _replace_few(
    ctx: Context, out: View, addresses: Addresses, updates: View, index_rules: dict[str, bool]
) -> None:
    count, width = addresses.own.size, out.shape[1]
    updates = reshape(ctx, updates, (count, width))
    ((indices, _, origin, params),) = addresses.parts(addresses.own, ctx.target.max_span)
    params |= {"origin": origin, "count": updates.size, "updates": updates.shape}
    ctx.dispatch(
        "index/scatter/replace_few",
        ceil_div(updates.size, THREADS),
        {"indices": indices, "updates": updates},
        {"y": out},
        {**params, "update_strides": updates.strides},
        vectors=(),
        fault=out_of_range(*addresses.dims),
        flops=None,
        **index_rules,
    )


def _replace(ctx: Context, out: View, first: int, targets: View, updates: View) -> None:
    rows, (count, width) = out.shape[0], updates.shape
    owners = ctx.empty((rows,), UINT32)
    for clears in (True, False):
        ctx.dispatch(
            "index/scatter/claim",
            ceil_div(count, THREADS),
            {"targets": targets},
            {"owners": View(owners.data, np.dtype(np.uint16), (2 * rows,), (1,))},
            {"count": count, "first": first, "rows": rows, "clears": clears},
        )
    lanes = 4 if width % 4 == 0 and updates.has_vectors() and out.has_vectors() else 1
    params: dict[str, Param] = {
        "count": updates.size // lanes,
        "shape": (count, width // lanes),
        "update_strides": (updates.strides[0] // lanes, updates.strides[1]),
        "first": first,
        "rows": rows,
    }
    ctx.dispatch(
        "index/scatter/replace",
        ceil_div(updates.size // lanes, THREADS),
        {"targets": targets, "owners": owners, "updates": updates},
        {"y": out},
        params,
        vectors=("updates", "y") if lanes == 4 else (),
    )


def _reduce(
    ctx: Context, out: View, first: int, targets: View, order: View, updates: View, reduction: str
) -> None:
    """Combine updates into rows. `targets` are sorted, and `order` maps each to its update."""
    require_float64(ctx, out.dtype)
    combine = _COMBINE[reduction]
    if out.dtype == BOOL:
        out, updates = as_bits(out), as_bits(updates)
        combine = "Max" if combine in ("Add", "Max") else "Min"
    accumulator = None if reduction == "mean" else Accumulator.of(combine, out.dtype)
    size = updates.size if targets.size > _FAN_IN else 1
    lanes = accumulator.lanes if accumulator else 4
    partial = ctx.empty((size, lanes), accumulator.dtype if accumulator else UINT32)
    step = 1
    while step < max(targets.size, 2):
        params: dict[str, Param] = {
            "count": updates.size,
            "shape": updates.shape,
            "update_strides": updates.strides,
            "first": first,
            "rows": out.shape[0],
            "step": step,
            "block": min(step * _FAN_IN, 1 << 31),
        }
        ctx.dispatch(
            "index/scatter/reduce",
            ceil_div(updates.size, THREADS),
            {"targets": targets, "order": order, "updates": updates},
            {"partial": partial, "y": out},
            params,
            vectors=("partial",) if lanes == 4 else (),
            accumulator=accumulator,
        )
        step *= _FAN_IN
