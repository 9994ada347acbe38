"""Weights, and the values that are computed from them before any run."""

import math
from collections.abc import Callable, Hashable, Sequence

from wgpu_runtime.dtypes import Array, DType, Shape

#: Values up to this size stay on the host once computed; larger ones are computed again.
_SMALL_BYTES = 4096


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
    ) -> None:
        #: The cache key: equal for equal values, so that a model's workers share their uploads.
        self.key = key
        self.shape = shape
        self.dtype = dtype
        self._compute = compute
        self.parents = parents
        self._value = value

    @classmethod
    def derive(
        cls,
        transform: Hashable,
        shape: Shape,
        dtype: DType,
        compute: Callable[..., Array],
        parents: Sequence["Constant"],
    ) -> "Constant":
        """A lazy `compute(*parent arrays)`. `transform` identifies `compute` in the cache key."""
        return cls((transform, *(parent.key for parent in parents)), shape, dtype, compute, parents)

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
