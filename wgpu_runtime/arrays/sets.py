"""The array functions that treat a tensor as a set of values. Each NaN is a value of its own."""

from typing import Any, NamedTuple

import numpy as np

from wgpu_runtime.arrays.arguments import ints
from wgpu_runtime.arrays.complex_math import imag, real
from wgpu_runtime.arrays.creation import full, ones
from wgpu_runtime.arrays.elementwise import equal, minimum, not_equal
from wgpu_runtime.arrays.manipulation import concat, reshape, sliced, take, together
from wgpu_runtime.arrays.primitives import apply, array_function, as_operand, place
from wgpu_runtime.arrays.searching import argsort, nonzero, searchsorted, sort, sorted_with_order
from wgpu_runtime.arrays.statistics import cumulative_sum
from wgpu_runtime.dtypes import BOOL, INT64
from wgpu_runtime.memory import Tensor

__all__ = [
    "isin", "unique_all", "unique_counts", "unique_inverse", "unique_values",
]  # fmt: skip


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


class _Runs:
    """The runs of equal elements in a sorted tensor. Their number is read back, once."""

    def __init__(self, x: Any) -> None:
        x = place(as_operand(x))
        flat, self._shape, positions = reshape(x, x.size), x.shape, range(x.size)
        if x.dtype.kind == "c":  # By the real part, and where that is equal by the imaginary one.
            order = argsort(imag(flat))
            self._order = take(order, argsort(take(real(flat), order)))
            ordered = take(flat, self._order)
        else:
            ordered, self._order = sorted_with_order(flat, 0, descending=False)
        changes = not_equal(*(sliced(ordered, {0: at}) for at in (positions[1:], positions[:-1])))
        self._is_start = concat([ones(min(x.size, 1), BOOL, device=x.device), changes])
        (self._starts,) = nonzero(self._is_start)
        self.values = apply("Gather", ordered, self._starts)

    def indices(self) -> Tensor:
        return apply("Gather", self._order, self._starts)

    def inverse(self) -> Tensor:
        runs = cumulative_sum(self._is_start) - 1
        return reshape(apply("ScatterElements", runs, self._order, runs), self._shape)

    def counts(self) -> Tensor:
        bounds = apply("Concat", self._starts, ints([self._order.size]), axis=0)
        return apply("Slice", bounds, ints([1]), ints([np.iinfo(INT64).max])) - self._starts


@array_function
def unique_values(x: Any, /) -> Tensor:
    """Its distinct values, in rising order."""
    return _Runs(x).values


@array_function
def unique_counts(x: Any, /) -> UniqueCountsResult:
    """Its distinct values, and how often each occurs."""
    runs = _Runs(x)
    return UniqueCountsResult(runs.values, runs.counts())


@array_function
def unique_inverse(x: Any, /) -> UniqueInverseResult:
    """Its distinct values, and the position of each element among them."""
    runs = _Runs(x)
    return UniqueInverseResult(runs.values, runs.inverse())


@array_function
def unique_all(x: Any, /) -> UniqueAllResult:
    """Also where each value first occurs in the flattened tensor."""
    runs = _Runs(x)
    return UniqueAllResult(runs.values, runs.indices(), runs.inverse(), runs.counts())


@array_function
def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` is among those of `x2`."""
    values, members = together([x1, x2])
    if not members.size:
        return full(values.shape, bool(invert), device=values.device)
    table = sort(reshape(members, members.size))
    nearest = take(table, minimum(searchsorted(table, values), table.size - 1))
    return (not_equal if invert else equal)(nearest, values)
