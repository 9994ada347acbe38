"""Operators that read at positions given by another tensor."""

import math
from collections.abc import Mapping

from wgpu_runtime.dtypes import STORABLE, Array, DType, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.graph import Layer, Packing
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.kernel import THREADS, as_bits, reshape
from wgpu_runtime.ops.index.addresses import Addresses, check_indices, in_one_binding, out_of_range
from wgpu_runtime.ops.index.movement import detached
from wgpu_runtime.ops.linalg.panels import MatrixPanels
from wgpu_runtime.ops.quantization.encoding import Encoding
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import Packed, View, halves, normalize_axis, pieces, widest_axis
from wgpu_runtime.sizes import ceil_div


def _pack_table(layer: Layer, constants: Mapping[int, Shape]) -> dict[int, Packing]:
    return {0: MatrixPanels(transposed=True)} if "in_panels" in layer.attributes else {}


@operator("Gather", types=STORABLE, host=["position"], pack=_pack_table)
def gather(
    ctx: Context,
    x: View,
    indices: View,
    position: Array | None = None,
    *,
    axis: int = 0,
    in_panels: bool = False,
) -> View:
    """The compiler repeats a known index as `position`, and has a tied table `in_panels`."""
    if isinstance(x, Packed):
        return gather_columns(ctx, x, indices, x.source_shape, x.dtype)
    check_indices(indices)
    axis = normalize_axis(axis, x.ndim)
    if position is not None and not position.ndim and -x.shape[axis] <= position < x.shape[axis]:
        return detached(ctx, x.picked(axis, int(position) % x.shape[axis]))
    before, dim, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    out = ctx.empty((*before, *indices.shape, *after), x.dtype)
    if out.size:
        if not dim:
            raise InputError(out_of_range(dim))
        outer, inner = math.prod(before), math.prod(after)
        table = as_bits(reshape(ctx, x, (outer, dim, inner)))
        rows = as_bits(reshape(ctx, out, (outer, indices.size, inner)))
        _gather(ctx, table, reshape(ctx, indices, (indices.size,)), rows, 0, dim)
    return out


def _gather(ctx: Context, table: View, indices: View, out: View, first: int, dim: int) -> None:
    """Gather from a piece of the table that starts at entry `first` of `dim`, splitting to fit."""
    largest = max(table, out, key=lambda view: view.span_bytes)
    if max(largest.span_bytes, indices.span_bytes) > ctx.target.max_span:
        is_indices = indices.span_bytes > largest.span_bytes
        largest, axis = (out, 1) if is_indices else (largest, widest_axis(largest))
        for start, count in halves(largest.shape[axis]):
            if axis != 1:
                parts = table.sliced(axis, start, count), indices, out.sliced(axis, start, count)
                _gather(ctx, *parts, first, dim)
            elif largest is table:
                _gather(ctx, table.sliced(1, start, count), indices, out, first + start, dim)
            else:
                parts = table, indices.sliced(0, start, count), out.sliced(1, start, count)
                _gather(ctx, *parts, first, dim)
        return
    lanes = 4 if out.shape[2] % 4 == 0 and table.has_vectors() and out.has_vectors() else 1
    params: dict[str, Param] = {
        "count": out.size // lanes,
        "shape": (*out.shape[:2], out.shape[2] // lanes),
        "table_strides": (*(stride // lanes for stride in table.strides[:2]), table.strides[2]),
        "y_strides": (*(stride // lanes for stride in out.strides[:2]), out.strides[2]),
        "index_stride": indices.strides[0],
        "dim": dim,
        "first": first,
        "entries": table.shape[1],
    }
    ctx.dispatch(
        "index/gather/gather",
        ceil_div(out.size // lanes, THREADS),
        {"table": table, "indices": indices},
        {"y": out},
        params,
        vectors=("table", "y") if lanes == 4 else (),
        fault=out_of_range(dim),
    )


def gather_columns(
    ctx: Context,
    panels: View,
    indices: View,
    shape: Shape,
    dtype: DType,
    encoding: Encoding | None = None,
) -> View:
    """A lookup in a table whose rows are the columns of a product's weight, which it may share."""
    check_indices(indices)
    length = shape[1]
    out = ctx.empty((*indices.shape, length), dtype)
    if out.size:
        whole = reshape(ctx, out, (indices.size, length)), reshape(ctx, indices, (indices.size,))
        for rows, positions in pieces(whole, ctx.target.max_span, 1):
            _gather_columns(ctx, panels, 0, positions, rows, shape[0], encoding)
    return out


def _gather_columns(
    ctx: Context,
    panels: View,
    first: int,
    indices: View,
    out: View,
    dim: int,
    encoding: Encoding | None,
) -> None:
    count, _, width = panels.shape
    if panels.span_bytes > ctx.target.max_span and count > 1:
        for start, part in halves(count):
            piece = panels.sliced(0, start, part)
            _gather_columns(ctx, piece, first + start * width, indices, out, dim, encoding)
        return
    length = out.shape[1]
    items = indices.size * ceil_div(length, 4)
    params: dict[str, Param] = {
        "count": items,
        "k": length,
        "b_width": width // 4,
        "b_steps": panels.strides,
        "index_stride": indices.strides[0],
        "dim": dim,
        "first": first,
        "n": count * width,
    }
    ctx.dispatch(
        "index/gather/panels",
        ceil_div(items, THREADS),
        {"b": panels, "indices": indices},
        {"y": out},
        params,
        vectors=["b"] + ["y"] * (length % 4 == 0),
        fault=out_of_range(dim),
        encoding=encoding,
        right="panels",
    )


@operator("GatherElements", types=STORABLE)
def gather_elements(ctx: Context, x: View, indices: View, *, axis: int = 0) -> View:
    return _gather_at(ctx, x, Addresses.of_elements(x, indices, axis))


@operator("GatherND", types=STORABLE)
def gather_nd(ctx: Context, x: View, indices: View, *, batch_dims: int = 0) -> View:
    return _gather_at(ctx, x, Addresses.of_tuples(x, in_one_binding(ctx, indices), batch_dims))


def _gather_at(ctx: Context, x: View, addresses: Addresses) -> View:
    out = ctx.empty(addresses.own.shape, x.dtype)
    if not out.size:
        return out
    (low, high), longest = x.extent(), ctx.target.max_span // x.dtype.itemsize
    for indices, part, origin, params in addresses.parts(out, ctx.target.max_span):
        for first in range(low, high, longest):
            table = x.restrided((min(longest, high - first),), (1,), first - x.offset)
            ctx.dispatch(
                "index/gather/elements",
                ceil_div(part.size, THREADS),
                {"table": as_bits(table), "indices": indices},
                {"y": as_bits(part)},
                {**params, "origin": origin - first, "entries": table.size},
                fault=out_of_range(*addresses.dims),
            )
    return out
