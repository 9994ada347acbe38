"""Reads and rearranges weights piece by piece, so that the host never has a second whole copy."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from wgpu_runtime.dtypes import Array, Shape
from wgpu_runtime.graph.constant import Constant, Slicer
from wgpu_runtime.sizes import ceil_div, round_up

_PIECE_BYTES = 2 << 20


class Packing(Protocol):
    """A rearrangement of a weight, done once on the host. Equal ones do the same."""

    def __hash__(self) -> int: ...

    def shape(self, source: Shape) -> Shape: ...

    def pieces(self, source: Constant) -> Iterator[Array]:
        """The result's elements in order. All pieces but the last are whole 32-bit words."""


def spans(constant: Constant, count: int, multiple: int = 4) -> Iterator[range]:
    """Divides the `count` rows or columns of a constant into pieces of a few MiB."""
    step = round_up(ceil_div(_PIECE_BYTES * count, constant.nbytes or 1) or 1, multiple)
    return (range(start, min(start + step, count)) for start in range(0, count, step))


def pieces_of(constant: Constant, packing: Packing | None = None) -> Iterator[Array]:
    if packing:
        return packing.pieces(constant)
    if not constant.shape:
        return iter([constant.array()])
    return map(constant.slicer(0), spans(constant, constant.shape[0]))


def packed(array: Array, packing: Packing) -> Array:
    pieces = packing.pieces(Constant.of(array))
    flat = np.concatenate([np.empty(0, array.dtype), *map(np.ravel, pieces)])
    return flat.reshape(packing.shape(array.shape))


def has_rows_of(constant: Constant, axis: int, other: Constant) -> bool:
    """Whether its slices along `axis`, which is 0 or 1, have the elements of the other's rows."""
    if (constant.shape[axis], constant.size) != (other.shape[0], other.size):
        return False
    own, others = constant.slicer(axis), other.slicer(0)
    return all(
        own(span).swapaxes(0, axis).tobytes() == others(span).tobytes()
        for span in spans(other, other.shape[0])
    )


def rows_of(constant: Constant, indices: Array) -> Array:
    """`array[indices]`, for a vector of them. Of a weight in a file, only those rows are read."""
    rows, positions = np.unique(indices % constant.shape[0], return_inverse=True)
    read = constant.slicer(0)
    found = np.empty((rows.size, *constant.shape[1:]), constant.dtype)
    for at, row in enumerate(rows.tolist()):
        found[at] = read(range(row, row + 1))[0]
    return found[positions]


def concatenated(parts: Sequence[Constant], axis: int) -> Constant:
    lengths = [part.shape[axis] for part in parts]
    starts = [0, *itertools.accumulate(lengths)]

    def slicing(along: int) -> Slicer | None:
        opened: dict[int, Slicer] = {}

        def share(at: int, span: range) -> Array:
            if at not in opened:
                opened.clear()  # It may hold all of its part.
                opened[at] = parts[at].slicer(axis)
            return opened[at](span).copy("K")

        def cut(span: range) -> Array:
            shares = (
                range(max(span.start - start, 0), min(span.stop - start, length))
                for start, length in zip(starts, lengths, strict=False)
            )
            return np.concatenate([share(at, x) for at, x in enumerate(shares) if x], axis)

        return cut if along == axis else None

    shape = *parts[0].shape[:axis], starts[-1], *parts[0].shape[axis + 1 :]
    return Constant.derive(
        ("joined", axis), shape, parts[0].dtype, lambda *x: np.concatenate(x, axis), parts, slicing
    )


def sliced(whole: Constant, axis: int, kept: range) -> Constant:
    def slicing(along: int) -> Slicer | None:
        read = whole.slicer(axis) if along == axis else None
        return read and (lambda span: read(kept[span.start : span.stop]))

    shape = *whole.shape[:axis], len(kept), *whole.shape[axis + 1 :]
    take = functools.partial(np.take, indices=kept, axis=axis)
    return Constant.derive(("sliced", axis, kept), shape, whole.dtype, take, [whole], slicing)


def interleaved(even: Constant, odd: Constant, axis: int) -> Constant:
    """Two constants of one shape, which take turns along `axis`."""

    def weave(*parts: Array) -> Array:
        stacked = np.stack(parts, axis + 1)
        return stacked.reshape(*stacked.shape[:axis], -1, *stacked.shape[axis + 2 :])

    def slicing(along: int) -> Slicer | None:
        if along != axis:
            return None
        slicers = even.slicer(axis), odd.slicer(axis)

        def cut(span: range) -> Array:
            pairs, skip = range(span.start // 2, ceil_div(span.stop, 2)), span.start % 2
            woven = weave(*(read(pairs) for read in slicers))
            return woven[(*[slice(None)] * axis, slice(skip, skip + len(span)))]

        return cut

    shape = *even.shape[:axis], 2 * even.shape[axis], *even.shape[axis + 1 :]
    return Constant.derive(("interleaved", axis), shape, even.dtype, weave, (even, odd), slicing)
