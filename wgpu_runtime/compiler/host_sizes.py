"""Estimates a host layer's result size before it runs, to refuse one beyond the limits."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from wgpu_runtime.dtypes import Array
from wgpu_runtime.errors import Error, OutOfMemoryError
from wgpu_runtime.graph import (
    SMALL_ELEMENTS,
    Layer,
    TensorInfo,
    guess_shape,
    infer_types,
    operator_name,
    reads_of,
)
from wgpu_runtime.limits import MAX_HOST_BYTES, MAX_RANK, check_rank
from wgpu_runtime.ops import FUSIBLE, HostOperator

#: Operators whose results are never larger than an input.
_NEVER_GROW = frozenset(
    {"Flatten", "Identity", "Reshape", "Shape", "Size", "Slice", "Split", "Squeeze", "Transpose"}
    | {"Unsqueeze"}
)
#: Operators whose result has at most the product of its inputs' element counts.
_GROW_BY_SHAPE = FUSIBLE | {"Cast", "CumSum", "Gather", "MatMul", "Trilu", "Where"}
#: The size of the widest element type, complex128.
_WIDEST_BYTES = 16


class BoundedHostOperator(HostOperator):
    """A host operator that refuses a result beyond the limits before allocating it."""

    def __init__(
        self, layer: Layer, opsets: Mapping[str, int], types: Mapping[str, TensorInfo]
    ) -> None:
        super().__init__(layer, opsets, types)
        self._bounded_layer = layer
        self._bounded_opsets = opsets
        self._may_grow = operator_name(layer) not in _NEVER_GROW
        #: The key of the last inputs whose results were within the limit.
        self._accepted: Hashable = None

    def __call__(self, *values: Any) -> list[Any]:
        layer = self._bounded_layer
        if self._may_grow and (key := _size_key(layer, values)) != self._accepted:
            limit = max([MAX_HOST_BYTES, *(x.nbytes for x in values if isinstance(x, np.ndarray))])
            if nbytes := oversized_result_bytes(limit, layer, self._bounded_opsets, values):
                raise OutOfMemoryError(
                    f"The tensor {layer.outputs[0]!r} of the layer {layer.name!r} "
                    f"({layer.op_type}) would take {nbytes:,} bytes on the host, and the limit is "
                    f"{limit:,}. Use smaller inputs."
                )
            self._accepted = key
        results = super().__call__(*values)
        for name, result in zip(layer.outputs, results, strict=False):
            if isinstance(result, np.ndarray) and result.ndim > MAX_RANK:
                check_rank(result.ndim, f"The tensor {name!r} of the layer {layer.name!r}")
        return results


def _size_key(layer: Layer, values: Sequence[Any]) -> Hashable:
    """All that the results' size depends on: input shapes and types, and small inputs' values."""
    # No size in the ml domain depends on a value.
    most = -1 if layer.domain == "ai.onnx.ml" else SMALL_ELEMENTS
    return tuple(
        (x.shape, x.dtype, x.size <= most and x.dtype.kind != "O" and x.tobytes())
        if isinstance(x, np.ndarray)
        else None
        for x in values
    )


def oversized_result_bytes(
    limit: int, layer: Layer, opsets: Mapping[str, int], values: Sequence[Any]
) -> int:
    """The size of the layer's results if that is over `limit`, and else 0.

    It is also 0 for a layer that cannot grow, or whose inputs the evaluator will refuse.
    """
    op_type = operator_name(layer)
    if op_type in _NEVER_GROW or not all(isinstance(x, np.ndarray) for x in values):
        return 0
    # Shape arithmetic runs at each new length, so the common cases are settled without inference.
    if (most := _most_elements(layer, values)) is not None and most * _WIDEST_BYTES <= limit:
        return 0
    nbytes = _inferred_bytes(layer, opsets, values, most if op_type in _BY_VALUE else None)
    return nbytes if nbytes > limit else 0


def _range_length(start: Array, limit: Array, delta: Array) -> int:
    return max(math.ceil((limit.item() - start.item()) / delta.item()), 0)


def _expanded_size(x: Array, shape: Array) -> int:
    dims = shape.flat[: MAX_RANK * 4].tolist()
    rank = max(x.ndim, len(dims))
    pairs = zip(*((*[1] * (rank - len(each)), *each) for each in (x.shape, dims)), strict=True)
    return math.prod(own if wanted == 1 else max(int(wanted), 0) for own, wanted in pairs)


def _product(counts: Array) -> int:
    return math.prod(max(int(count), 0) for count in counts.flat[: MAX_RANK * 4])


#: Result sizes computed from input values, where shape inference would overflow or give up.
_BY_VALUE: dict[str, Any] = {
    "ConstantOfShape": _product,
    "Expand": _expanded_size,
    "Range": _range_length,
    "Tile": lambda x, repeats, *_: x.size * _product(repeats),
    "MaxUnpool": lambda x, indices, shape: _product(shape),
}


def _most_elements(layer: Layer, values: Sequence[Array]) -> int | None:
    """A cheap upper bound on the result's element count, or None if there is no rule."""
    op_type = operator_name(layer)
    if op_type == "Concat":
        return sum(x.size for x in values)
    if op_type in _GROW_BY_SHAPE:
        return math.prod(x.size or math.prod(filter(None, x.shape)) for x in values)
    if op_type in _BY_VALUE:
        try:
            return int(_BY_VALUE[op_type](*values))
        except (TypeError, ValueError, ArithmeticError):
            return None
    return None


def _inferred_bytes(
    layer: Layer, opsets: Mapping[str, int], values: Sequence[Array], count: int | None
) -> int:
    """The results' size by shape inference. `count` is the element count, if already known."""
    try:
        given = dict(zip(reads_of(layer), values, strict=True))
        types = infer_types((), [layer], given, {**opsets, layer.domain: layer.opset})
    except (Error, ValueError):
        types = {}
    results = [types[name] for name in layer.outputs if name in types]
    widths = [8 if info.dtype is None else info.dtype.itemsize for info in results]
    if count is not None:
        return count * max(widths, default=8)
    sizes = (math.prod(guess_shape(info, 1) or ()) for info in results)
    return sum(size * width for size, width in zip(sizes, widths, strict=True))
