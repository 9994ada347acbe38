"""Index arithmetic shared by GatherElements, GatherND, ScatterElements and ScatterND."""

from collections.abc import Iterator
from typing import NamedTuple

from wgpu_runtime.dtypes import INT32, INT64, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.kernel import dense
from wgpu_runtime.ops.view import View, coalesce, normalize_axis, pieces


def check_indices(indices: View) -> None:
    if indices.dtype not in (INT32, INT64):
        raise InputError(f"its indices must be int32 or int64, and are {indices.dtype}")


def out_of_range(*dims: int) -> str:
    axes = f"the axis has {dims[0]}" if len(dims) == 1 else f"the axes have {dims}"
    return (
        f"an index is out of range: {axes} entries. Check the run's inputs, such as "
        "token ids against the vocabulary."
    )


def in_one_binding(ctx: Context, tuples: View) -> View:
    """The index tuples, copied to dense memory if they span more than one binding."""
    return dense(ctx, tuples) if tuples.span_bytes > ctx.target.max_span else tuples


class Addresses(NamedTuple):
    """An offset into a table for each item. See shaders/index/gather/addresses.wgsl."""

    #: The table viewed with the items' shape. Its strides give the offset before any index is
    #: added.
    own: View
    #: The items' shape, then one axis for the components of an index.
    indices: View
    #: The lengths and strides of the table's axes that the components pick from.
    dims: Shape
    strides: Shape

    @classmethod
    def of_elements(cls, table: View, indices: View, axis: int) -> "Addresses":
        """For GatherElements and ScatterElements: each index replaces one coordinate."""
        check_indices(indices)
        axis = normalize_axis(axis, table.ndim)
        pairs = enumerate(zip(indices.shape, table.shape, strict=False))
        if indices.ndim != table.ndim or any(a > b for at, (a, b) in pairs if at != axis):
            raise InputError(
                f"its indices must have the rank of its data, and be longer only along axis {axis}"
            )
        strides = [0 if at == axis else stride for at, stride in enumerate(table.strides)]
        own = table.restrided(indices.shape, strides)
        picked = slice(axis, axis + 1)
        return cls(own, indices.unsqueezed(table.ndim), table.shape[picked], table.strides[picked])

    @classmethod
    def of_tuples(cls, table: View, indices: View, batch: int = 0) -> "Addresses":
        """For GatherND and ScatterND: items run over the tuples, then the table's other axes."""
        check_indices(indices)
        if not 0 <= batch < indices.ndim or batch + indices.shape[-1] > table.ndim:
            raise InputError(f"its indices do not suit data of rank {table.ndim}")
        *tuples, depth = indices.shape
        if any(dim not in (1, n) for dim, n in zip(table.shape[:batch], tuples, strict=False)):
            raise InputError(f"its data and indices must agree in their first {batch} axes")
        picked, rest = slice(batch, batch + depth), slice(batch + depth, None)
        own = table.permuted([*range(batch), *range(table.ndim)[rest]])
        for _ in tuples[batch:]:
            own = own.unsqueezed(batch)
        for _ in table.shape[rest]:
            indices = indices.unsqueezed(indices.ndim - 1)
        shape = (*tuples, *table.shape[rest])
        indices = indices.broadcast((*shape, depth))
        return cls(own.broadcast(shape), indices, table.shape[picked], table.strides[picked])

    def parts(self, out: View, limit: int) -> Iterator[tuple[View, View, int, dict[str, Param]]]:
        """Split to fit a binding. Yields (indices, part of `out`, base offset, uniforms)."""
        if not all(self.dims):
            raise InputError(out_of_range(*self.dims))
        whole = coalesce([out, self.own, self.indices], out.ndim)
        for part, own, indices in pieces(whole, limit, whole[0].ndim):
            params: dict[str, Param] = {
                "count": part.size,
                "shape": part.shape,
                "y_strides": part.strides,
                "own_strides": own.strides,
                "index_strides": indices.strides[:-1],
                "index_step": indices.strides[-1],
                "dims": self.dims,
                "picked_strides": self.strides,
            }
            yield indices, part, own.offset, params
