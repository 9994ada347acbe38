"""NumPy's reductions that skip NaN, and the median, which shares its code with one of them."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

from wgpu_runtime.arrays import statistics
from wgpu_runtime.arrays.arguments import as_axes, is_real
from wgpu_runtime.arrays.creation import asarray, astype, full
from wgpu_runtime.arrays.elementwise import isnan, maximum, sqrt, square, where
from wgpu_runtime.arrays.manipulation import permuted, take_along_axis
from wgpu_runtime.arrays.numpy_names import cumprod, cumsum
from wgpu_runtime.arrays.out import TakesOut, with_out
from wgpu_runtime.arrays.searching import sort
from wgpu_runtime.arrays.statistics import Axes, as_inexact, count_nonzero
from wgpu_runtime.dtypes import FLOAT32, FLOATS, REAL_OF
from wgpu_runtime.memory import Tensor

__all__ = [
    "median", "nanargmax", "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmedian",
    "nanmin", "nanprod", "nanstd", "nansum", "nanvar",
]  # fmt: skip


def _skipping(reduce: Any, neutral: float, of_nothing: float | None = None) -> TakesOut[...]:
    """`reduce` with `neutral` in place of NaN. Where all are NaN, it gives `of_nothing`."""

    @functools.wraps(inspect.unwrap(reduce))  # For its signature, without `out`.
    def function(x: Any, /, axis: Axes = None, *rest: Any, **options: Any) -> Tensor:
        x = asarray(x)
        if x.dtype.kind in "biu":
            return reduce(x, axis, *rest, **options)
        found = reduce(where(is_nan := isnan(x), neutral, x), axis, *rest, **options)
        if of_nothing is None:
            return found
        return where(statistics.all(is_nan, axis, **options), of_nothing, found)

    function.__name__ = function.__qualname__ = f"nan{reduce.__name__}"
    function.__doc__ = f"`{reduce.__name__}` of the elements that are not NaN."
    return with_out(function)


nansum, nancumsum = _skipping(statistics.sum, 0), _skipping(cumsum, 0)
nanprod, nancumprod = _skipping(statistics.prod, 1), _skipping(cumprod, 1)
nanmax = _skipping(statistics.max, -math.inf, math.nan)
nanmin = _skipping(statistics.min, math.inf, math.nan)
nanargmax = _skipping(statistics.argmax, -math.inf, -1)
nanargmin = _skipping(statistics.argmin, math.inf, -1)


def _average(x: Tensor, counted: Tensor, axis: Axes, keepdims: bool, ddof: float = 0) -> Tensor:
    """In float32 at least. It is NaN where no more than `ddof` are counted."""
    total = statistics.sum(where(counted, _widened(x), 0), axis, keepdims=keepdims)
    count = count_nonzero(counted, axis, keepdims=keepdims)
    divisor = astype(count, REAL_OF.get(total.dtype, total.dtype)) - float(ddof)
    return total / where(divisor > 0, divisor, math.nan)


def _widened(x: Tensor) -> Tensor:
    return astype(x, FLOAT32 if x.dtype in FLOATS else x.dtype, copy=False)


@with_out
def nanmean(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`mean` of the elements that are not NaN."""
    x = as_inexact(x)
    return astype(_average(x, ~isnan(x), axis, keepdims), x.dtype, copy=False)


def _spread(name: str, finish: Callable[[Tensor], Tensor]) -> TakesOut[...]:
    def function(
        x: Any, /, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False
    ) -> Tensor:
        x = as_inexact(x)
        counted = ~isnan(x)
        squares = square(abs(x - _average(x, counted, axis, True)))
        variance = _average(squares, counted, axis, keepdims, ddof)
        return astype(finish(variance), REAL_OF.get(x.dtype, x.dtype), copy=False)

    function.__name__ = function.__qualname__ = f"nan{name}"
    function.__doc__ = f"`{name}` of the elements that are not NaN."
    return with_out(function)


nanvar, nanstd = _spread("var", asarray), _spread("std", sqrt)


def _median(x: Any, axis: Axes, keepdims: bool, *, skips_nan: bool) -> Tensor:
    x = asarray(x)
    axes = as_axes(axis, x.ndim)
    kept = [each for each in range(x.ndim) if each not in axes]
    shape = [1 if at in axes else n for at, n in enumerate(x.shape) if keepdims or at in kept]
    if not x.size:
        return full(shape, math.nan, as_inexact(x).dtype, device=x.device)
    rows = sort(permuted(x, kept + axes).reshape(math.prod(shape), -1))  # NaN comes last.
    count = count_nonzero(~isnan(rows), -1, keepdims=True)
    middle = maximum(count - 1, 0) // 2, count // 2
    low, high = (as_inexact(take_along_axis(rows, at)) for at in middle)
    found = where(low == high, low, low / 2 + high / 2)  # Their sum could overflow.
    if is_real(x.dtype) and not skips_nan:
        found = where(count < rows.shape[-1], math.nan, found)
    return found.reshape(shape)


@with_out
def median(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The middle value, or the mean of the middle two. It is NaN if any value is."""
    return _median(x, axis, keepdims, skips_nan=False)


@with_out
def nanmedian(x: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`median` of the elements that are not NaN."""
    return _median(x, axis, keepdims, skips_nan=True)
