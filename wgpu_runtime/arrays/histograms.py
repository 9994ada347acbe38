"""`bincount` and `histogram`. They add in a fixed order, so weighted sums repeat exactly."""

from typing import Any

import numpy as np

from wgpu_runtime.arrays import statistics
from wgpu_runtime.arrays.arguments import as_integer, as_operands, is_real
from wgpu_runtime.arrays.creation import astype, ones, zeros
from wgpu_runtime.arrays.elementwise import where
from wgpu_runtime.arrays.manipulation import as_indices, stack, together
from wgpu_runtime.arrays.numpy_names import flattened
from wgpu_runtime.arrays.primitives import apply, array_function, is_tracing, place
from wgpu_runtime.arrays.searching import searchsorted
from wgpu_runtime.dtypes import BOOL, FLOAT32, FLOATS, INT32, INT64, UINT8
from wgpu_runtime.errors import InputError
from wgpu_runtime.memory import Tensor

__all__ = ["bincount", "histogram"]


def _numbers(x: Any, weights: Any) -> tuple[Tensor, Tensor | None]:
    """On one device, with no bools, and no 16-bit floats, whose sums would soon stop growing."""
    wider = dict.fromkeys(FLOATS, FLOAT32) | {BOOL: UINT8}
    given = together([x] if weights is None else [x, weights])
    x, *rest = (astype(each, wider.get(each.dtype, each.dtype), copy=False) for each in given)
    if rest and rest[0].shape != x.shape:
        raise InputError("weights must have the shape of the values")
    return x, rest[0] if rest else None


def _totals(bins: Tensor, weights: Tensor | None, length: int) -> Tensor:
    """For each bin below `length`, the sum of its weights, or how often it occurs."""
    terms = ones(bins.shape, INT32, device=bins.device) if weights is None else weights
    if weights is not None and weights.dtype.kind in "iu" and weights.dtype.itemsize < 8:
        terms = astype(weights, INT64)  # As in `sum`, so that no total wraps.
    empty = zeros(length, terms.dtype, device=bins.device)
    totals = apply("ScatterElements", empty, bins, terms, reduction="add")
    return astype(totals, INT64) if weights is None else totals


def _extremes(x: Tensor) -> Any:
    """The least and the most, read back at once. None of either if it is empty."""
    return (stack([statistics.min(x), statistics.max(x)]) if x.size else x).numpy()


@array_function
def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Tensor:
    """How often each integer from 0 up occurs, or the sum of its weights.

    The largest is read back, since it shapes the result. In `compile`, the length is `minlength`.
    """
    x, weights = _numbers(x, weights)
    bins, length = as_indices(x, x), as_integer(minlength or 0, "minlength")
    if x.ndim != 1 or length < 0:
        raise InputError("it takes a vector, and a minlength of 0 or more")
    if not is_tracing():
        least, most = _extremes(bins).tolist() or (0, -1)
        if least < 0:
            raise InputError(f"its values must be 0 or more, and one is {least}")
        length = max(length, most + 1)
    elif length:
        bins = where(bins < 0, length, bins)  # Out of range, where ONNX would count from the end.
    else:
        raise InputError("in a compiled function it needs a minlength above all its values")
    return _totals(bins, None if weights is None else statistics.as_inexact(weights), length)


@array_function
def histogram(
    x: Any, /, bins: Any = 10, range: Any = None, density: bool = False, weights: Any = None
) -> tuple[Tensor, Tensor]:
    """The count in each bin, and the bins' edges. The last bin includes its upper edge.

    `bins` is their number or their edges. A number with no `range` reads the extremes back.
    """
    x, weights = _numbers(x, weights)
    known = np.empty(0, x.dtype)
    if np.ndim(bins):
        bins = np.asarray(as_operands([x, bins])[1])
    else:
        bins = as_integer(bins, "bins")
        if range is None and is_tracing():
            raise InputError("in a compiled function it needs a range, or the edges as bins")
        known = _extremes(flattened(x)) if range is None else known
    try:
        edges = place(np.histogram_bin_edges(known, bins, range), x.device)
    except (TypeError, ValueError) as error:
        raise InputError(f"its bins cannot be made: {str(error).rstrip('.')}") from None
    # Bin 0 takes what is outside them all, and NaN.
    x = flattened(x)
    found = where(x <= edges[-1:], searchsorted(edges[:-1], x, "right"), 0)
    counts = _totals(found, None if weights is None else flattened(weights), edges.size)[1:]
    if density:
        widths = statistics.as_inexact(statistics.diff(edges))
        shares = counts if is_real(counts.dtype) else astype(counts, widths.dtype)
        counts = shares / widths / statistics.sum(shares)
    return counts, edges
