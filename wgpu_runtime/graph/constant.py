"""Weights, and the values that are computed from them before any run."""

import math
from collections.abc import Callable, Container, Hashable, Sequence
from typing import TypeAlias

from wgpu_runtime.dtypes import Array, DType, Shape

#: Values up to this size stay on the host once computed; larger ones are computed again.
_SMALL_BYTES = 4096

#: Gives a range of an array's positions along one axis.
Slicer: TypeAlias = Callable[[range], Array]
#: Given an axis, a slicer that never has the whole array, or None if there is none.
Slicing: TypeAlias = Callable[[int], Slicer | None]


class Constant:
    """A lazily computed array, so that the host need not keep what the device already has."""

    def __init__(
        self,
        key: Hashable,
        shape: Shape,
        dtype: DType,
        compute: Callable[..., Array],
        parents: Sequence["Constant"] = (),
        value: Array | None = None,
        slicing: Slicing | None = None,
    ) -> None:
        #: The cache key: equal for equal values, so that a model's workers share their uploads.
        self.key = key
        self.shape = shape
        self.dtype = dtype
        self._compute = compute
        self.parents = parents
        self._value = value
        self._slicing = slicing

    @classmethod
    def of(cls, array: Array, key: Hashable = None) -> "Constant":
        return cls(key, array.shape, array.dtype, lambda: array)

    @classmethod
    def derive(
        cls,
        transform: Hashable,
        shape: Shape,
        dtype: DType,
        compute: Callable[..., Array],
        parents: Sequence["Constant"],
        slicing: Slicing | Container[int] = (),
    ) -> "Constant":
        """A lazy `compute(*parent arrays)`. `transform` identifies `compute` in the cache key.

        `slicing` may be the axes along which it gives a slice for the same slice of each parent.
        """

        def alike(axis: int) -> Slicer | None:
            if callable(slicing):
                return slicing(axis)
            if axis not in slicing:
                return None
            slicers = [parent.slicer(axis) for parent in parents]
            return lambda span: compute(*(read(span) for read in slicers))

        key = transform, *(parent.key for parent in parents)
        return cls(key, shape, dtype, compute, parents, slicing=alike)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def array(self) -> Array:
        # A stack in place of recursion: chains of folded layers can be long.
        known: dict[Constant, Array] = {}
        stack = [self]
        while stack:
            top = stack[-1]
            value = known.get(top, top._value)
            if value is None:
                if missing := [parent for parent in top.parents if parent not in known]:
                    stack += missing
                    continue
                value = top._compute(*(known[parent] for parent in top.parents))
                if top.nbytes <= _SMALL_BYTES:
                    top._value = value
            known[stack.pop()] = value
        return known[self]

    def slicer(self, axis: int) -> Slicer:
        """It holds the whole array only where slices cannot be made alone."""
        if self._value is None and self._slicing and (found := self._slicing(axis)):
            return found
        array = self.array()
        return lambda span: array[(*[slice(None)] * axis, slice(span.start, span.stop))]

    def keep(self, array: Array) -> None:
        """Cache `array` as the value, until `forget`."""
        self._value = array

    def forget(self) -> None:
        """Drop the large arrays that this constant and its ancestors hold."""
        seen, stack = {self}, [self]
        while stack:
            top = stack.pop()
            if top.nbytes > _SMALL_BYTES:
                top._value = None
            stack += [parent for parent in top.parents if parent not in seen]
            seen.update(top.parents)
