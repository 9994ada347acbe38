"""A strided view of device data, which is what operators take and return.

Transposes, slices and broadcasts only change a view, and the kernel that reads it follows the
strides. So a convolution can leave its result channels-last without any layout pass.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from wgpu_runtime.dtypes import DType, Shape
from wgpu_runtime.errors import BadIndexError, InputError


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """`order` lists the axes from the slowest in memory to the fastest; row-major if None."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


@dataclass(slots=True, eq=False)
class Memory:
    """The device memory under a view, as an operator sees it: a size, but no address yet."""

    #: A recording counts its layer's inputs first, and then what the layer allocates.
    number: int
    dtype: DType
    #: In elements. The real memory is padded to whole vectors.
    capacity: int
    #: It is a weight.
    readonly: bool = False

    @property
    def nbytes(self) -> int:
        return self.capacity * self.dtype.itemsize


@dataclass(slots=True, eq=False)
class View:
    """Strides and offset count elements of `dtype`. Treat a view as immutable."""

    data: Memory
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def over(cls, data: Memory, shape: Shape) -> "View":
        return cls(data, data.dtype, shape, dense_strides(shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        """Row-major without gaps."""
        return self.has_order(range(self.ndim))

    @property
    def is_whole(self) -> bool:
        """Whether a user's tensor over the same data would show just these elements."""
        is_own = self.dtype == self.data.dtype and not self.data.readonly
        return is_own and self.offset == 0 and self.is_dense

    def has_order(self, order: Sequence[int]) -> bool:
        """Whether it has no gaps, with its axes in this order in memory."""
        step = 1
        for axis in reversed(order):
            if self.shape[axis] != 1 and self.strides[axis] != step:
                return 0 in self.shape
            step *= self.shape[axis]
        return True

    def memory_order(self) -> tuple[int, ...]:
        """The axes from the slowest in memory to the fastest. Those of length 1 stay put."""
        long = [axis for axis, dim in enumerate(self.shape) if dim != 1]
        moved = iter(sorted(long, key=lambda axis: -abs(self.strides[axis])))
        return tuple(axis if dim == 1 else next(moved) for axis, dim in enumerate(self.shape))

    def extent(self) -> tuple[int, int]:
        """The lowest element offset that it touches, and one past the highest."""
        low = high = self.offset
        for dim, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (dim - 1) * stride
            else:
                high += (dim - 1) * stride
        return low, high + 1

    @property
    def span_bytes(self) -> int:
        low, high = self.extent()
        return (high - low) * self.dtype.itemsize

    def exceeds(self, nbytes: int) -> bool:
        """Whether it stretches over more memory than this."""
        return self.data.nbytes > nbytes and self.span_bytes > nbytes

    @property
    def distinct_bytes(self) -> int:
        """Of its elements, with those that a broadcast repeats counted once."""
        return math.prod(itertools.compress(self.shape, self.strides)) * self.dtype.itemsize

    def has_vectors(self, axis: int = -1) -> bool:
        """Whether `axis` is contiguous, with every run along it starting on a multiple of 4."""
        axis %= self.ndim
        return (
            self.strides[axis] == 1
            and self.offset % 4 == 0
            and self.dtype.itemsize <= 4
            and all(
                stride % 4 == 0 or dim == 1 or other == axis
                for other, (dim, stride) in enumerate(zip(self.shape, self.strides, strict=True))
            )
        )

    def restrided(self, shape: Iterable[int], strides: Iterable[int], skip: int = 0) -> "View":
        return View(self.data, self.dtype, tuple(shape), tuple(strides), self.offset + skip)

    def permuted(self, axes: Sequence[int]) -> "View":
        shape, strides = map(self.shape.__getitem__, axes), map(self.strides.__getitem__, axes)
        return self.restrided(shape, strides)

    def transposed(self) -> "View":
        """With its last two axes swapped."""
        return self.permuted((*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    def sliced(self, axis: int, start: int, count: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return self.restrided(shape, strides, start * self.strides[axis] if count else 0)

    def picked(self, axis: int, position: int) -> "View":
        """At one position of an axis, without that axis."""
        others = [other for other in range(self.ndim) if other != axis]
        return self.sliced(axis, position, 1).permuted(others)

    def unsqueezed(self, axis: int) -> "View":
        shape, strides = self.shape, self.strides
        return self.restrided(
            (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:])
        )

    def broadcast(self, shape: Shape) -> "View":
        if shape == self.shape:
            return self
        added = len(shape) - self.ndim
        pairs = list(zip(self.shape, shape[max(added, 0) :], strict=False))
        if added < 0 or any(own not in (1, wanted) for own, wanted in pairs):
            raise InputError(f"the shape {self.shape} does not broadcast to {shape}")
        kept = [s if own != 1 else 0 for own, s in zip(self.shape, self.strides, strict=True)]
        return self.restrided(shape, [0] * added + kept)

    def try_reshape(self, shape: Shape) -> "View | None":
        """The same elements in row-major order, if strides can express that."""
        if self.is_dense:
            return self.restrided(shape, dense_strides(shape))
        (merged,) = coalesce([self])
        runs = list(zip(merged.shape, merged.strides, strict=True))
        strides = []
        length, stride = runs.pop()
        for dim in reversed(shape):
            if length == 1 and dim != 1:
                length, stride = runs.pop()
            if length % dim:
                return None
            strides.append(stride)
            length, stride = length // dim, stride * dim
        return self.restrided(shape, strides[::-1])


@dataclass(slots=True, eq=False)
class Packed(View):
    """A weight in the arrangement that its operator asked for. See `registry.Packing`."""

    source_shape: Shape = ()


class TensorSpec(NamedTuple):
    """All that an operator can see of a view, which is all but the identity of its memory."""

    dtype: DType
    shape: Shape
    strides: Shape
    offset: int
    #: Of the memory.
    stored: DType
    capacity: int
    readonly: bool = False
    #: Of a packed weight.
    source_shape: Shape | None = None

    @classmethod
    def of(cls, view: View) -> "TensorSpec":
        data, source = view.data, view.source_shape if isinstance(view, Packed) else None
        layout = view.dtype, view.shape, view.strides, view.offset
        return cls(*layout, data.dtype, data.capacity, data.readonly, source)

    def memory(self, number: int) -> Memory:
        return Memory(number, self.stored, self.capacity, self.readonly)

    def view(self, data: Memory | None = None) -> View:
        layout = data or self.memory(0), self.dtype, self.shape, self.strides, self.offset
        return View(*layout) if self.source_shape is None else Packed(*layout, self.source_shape)


@functools.lru_cache(maxsize=1024)
def dense_spec(dtype: DType, shape: Shape, capacity: int | None = None) -> TensorSpec:
    """Row-major from the start of its memory, which by default holds nothing else."""
    count = math.prod(shape) if capacity is None else capacity
    return TensorSpec(dtype, shape, dense_strides(shape), 0, dtype, count)


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    result = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = dim
            elif dim not in (1, result[axis]):
                raise InputError(f"the shapes {', '.join(map(str, shapes))} do not broadcast")
    return tuple(result)


def coalesce(views: Sequence[View], axes: int | None = None, order: Shape = ()) -> list[View]:
    """Merge the first `axes` axes, which all the views share, into as few as possible (not 0).

    They are taken in `order`, if that is given.
    """
    dims, shape, kept = views[0].shape[:axes], list[int](), list[int]()
    for axis in order or range(len(dims)):
        if (dim := dims[axis]) == 1:
            continue
        if kept and all(x.strides[kept[-1]] == x.strides[axis] * dim for x in views):
            shape[-1] *= dim
            kept[-1] = axis
        else:
            shape.append(dim)
            kept.append(axis)
    rest, merged = len(dims), []
    for x in views:
        strides = *(map(x.strides.__getitem__, kept) if kept else [1]), *x.strides[rest:]
        merged.append(View(x.data, x.dtype, (*(shape or [1]), *x.shape[rest:]), strides, x.offset))
    return merged


def halves(length: int, multiple: int = 4) -> list[tuple[int, int]]:
    """Start and count of two parts. The cut keeps vectors whole where the length allows."""
    cut = length // 2 // multiple * multiple or length // 2
    return [(0, cut), (cut, length - cut)]


def widest_axis(view: View, axes: int | None = None) -> int:
    """Of the first `axes` axes, the one that stretches over the most memory."""
    reach = [abs(s) * (dim - 1) for dim, s in zip(view.shape[:axes], view.strides, strict=False)]
    return reach.index(max(reach))


def pieces(views: Sequence[View], limit: int, axes: int | None = None) -> Iterator[Sequence[View]]:
    """Cut views along their first `axes` axes, which they share, until each fits one binding.

    What cannot be cut small enough is yielded as it is, for the dispatch to refuse.
    """
    if large := [view for view in views if view.data.nbytes > limit]:
        largest = max(large, key=lambda view: view.span_bytes)
        axis = widest_axis(largest, axes)
        if largest.span_bytes > limit and largest.shape[axis] != 1 and largest.strides[axis]:
            for start, count in halves(largest.shape[axis]):
                yield from pieces([view.sliced(axis, start, count) for view in views], limit, axes)
            return
    yield views


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise BadIndexError(f"the axis {axis} is out of range for rank {rank}")
    return int(axis) % rank
