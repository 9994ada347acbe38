"""`t[index]` and `t[index] = value` in ONNX's operators, for traces and for indices on a device.

arrays/indexing.py has the short way for slices of real tensors.
"""

import dataclasses
from typing import Any

import numpy as np

from wgpu_runtime.arrays.arguments import ints
from wgpu_runtime.arrays.creation import astype
from wgpu_runtime.arrays.elementwise import where
from wgpu_runtime.arrays.indexing import check_fill, check_index
from wgpu_runtime.arrays.manipulation import (
    as_indices,
    permuted,
    reshape,
    sliced,
    stack,
    stretched,
    take,
)
from wgpu_runtime.arrays.primitives import (
    Operand,
    apply,
    array_function,
    assign,
    device_of,
    is_tracing,
    place,
)
from wgpu_runtime.arrays.searching import nonzero
from wgpu_runtime.dtypes import BOOL, INT64, INTEGERS, Shape, stand_in
from wgpu_runtime.errors import BadIndexError
from wgpu_runtime.memory import Tensor, as_array, convert
from wgpu_runtime.ops import broadcast_shapes


@dataclasses.dataclass
class _Selection:
    """An index over `source`, which has an axis of length 1 for each that the index adds."""

    source: Tensor
    #: The positions along each axis that a slice or an integer takes.
    slices: dict[int, range]
    #: The coordinates for each axis that an array indexes.
    arrays: dict[int, Tensor]
    #: Of the result: the shape, and where the arrays' axes start.
    shape: Shape
    start: int

    @property
    def box(self) -> Shape:
        return tuple(len(self.slices.get(i, range(dim))) for i, dim in enumerate(self.source.shape))

    @property
    def order(self) -> list[int]:
        return [*self.arrays, *(i for i in range(self.source.ndim) if i not in self.arrays)]

    def coordinates(self) -> tuple[Tensor, list[int]]:
        """As GatherND takes them, and the axes of its result in the order that NumPy gives."""
        shape = broadcast_shapes(*(x.shape for x in self.arrays.values()))
        parts = [stretched(astype(x, INT64, copy=False), shape) for x in self.arrays.values()]
        rest = range(len(shape), len(self.shape))
        return stack(parts, -1), [*rest[: self.start], *range(len(shape)), *rest[self.start :]]


def _items(index: Any) -> list[Any]:
    """Slices, None, Ellipsis, integers, and arrays or tensors."""
    items = []
    for item in index if isinstance(index, tuple) else (index,):
        if isinstance(item, int | np.integer) and not isinstance(item, bool):
            item = int(item)
        elif not (item is None or item is ... or isinstance(item, slice | Tensor)):
            item = as_array(item, "The index")
            item = item.astype(INT64) if not item.size and item.dtype.kind == "f" else item
        if hasattr(item, "dtype") and item.dtype not in INTEGERS and item.dtype != BOOL:
            raise BadIndexError(f"An index holds {item.dtype}. Use integers, slices or bools.")
        items.append(item)
    return items


def _is_mask(item: Any) -> bool:
    return hasattr(item, "dtype") and item.dtype == BOOL


def _select(tensor: Tensor, items: list[Any]) -> _Selection:
    masks = {at: _found(item) for at, item in enumerate(items) if _is_mask(item)}
    probes = [_probe(item, masks.get(at)) for at, item in enumerate(items)]
    shape = check_index(tensor, tuple(probes))
    is_advanced = any(hasattr(item, "dtype") for item in items)
    spans = [0 if x is None or x is ... else x.ndim if _is_mask(x) else 1 for x in items]
    dims: list[int] = []
    given = iter(tensor.shape)
    slices: dict[int, range] = {}
    arrays: dict[int, Any] = {}
    for at, (item, span) in enumerate(zip(items, spans, strict=True)):
        axis = len(dims)
        span = tensor.ndim - sum(spans) if item is ... else span
        dims += [next(given) for _ in range(span)] or [1] * (item is not ...)
        if at in masks:
            arrays.update(enumerate(masks[at], axis))
        elif isinstance(item, slice):
            slices[axis] = range(dims[axis])[item]
        elif isinstance(item, int) and not is_advanced:
            slices[axis] = range(item % dims[axis], item % dims[axis] + 1)
        elif item is not None and item is not ...:
            arrays[axis] = item
    source = reshape(tensor, (*dims, *given))
    places = [at for at, x in enumerate(items) if isinstance(x, int) or hasattr(x, "dtype")]
    is_adjacent = bool(arrays) and places[-1] - places[0] == len(places) - 1
    return _Selection(
        source,
        {axis: at for axis, at in slices.items() if at != range(dims[axis])},
        {axis: as_indices(item, source) for axis, item in arrays.items()},
        shape,
        min(arrays) if is_adjacent else 0,
    )


def _found(mask: Operand) -> tuple[Any, ...]:
    vector = mask if mask.ndim else mask.reshape(1)
    return nonzero(vector) if isinstance(vector, Tensor) else np.nonzero(vector)


def _probe(item: Any, found: tuple[Any, ...] | None) -> Any:
    """What NumPy can check in place of a tensor, whose values stay on the device."""
    if not isinstance(item, Tensor):
        return item
    if found is None:
        return stand_in(item.shape, INT64)
    probe = np.zeros(item.shape, BOOL)
    probe.reshape(-1)[: found[0].size] = True
    return probe


def _leading_mask(tensor: Tensor, items: list[Any]) -> Tensor | None:
    """The index, if it is one tensor of bools that fits the first axes."""
    is_mask = len(items) == 1 and isinstance(items[0], Tensor) and _is_mask(items[0])
    return items[0] if is_mask and items[0].shape == tensor.shape[: items[0].ndim] else None


@array_function
def getitem(tensor: Tensor, index: Any) -> Tensor:
    items = _items(index)
    if (mask := _leading_mask(tensor, items)) is not None:
        rows = reshape(tensor, (mask.size, *tensor.shape[mask.ndim :]))
        return apply("Compress", rows, reshape(mask, mask.size), axis=0)
    chosen = _select(place(tensor), items)
    if not chosen.arrays:
        return reshape(sliced(chosen.source, chosen.slices), chosen.shape)
    box = sliced(chosen.source, chosen.slices) if chosen.slices else chosen.source
    coordinates, axes = chosen.coordinates()
    return permuted(apply("GatherND", permuted(box, chosen.order), coordinates), axes)


@array_function
def setitem(tensor: Tensor, index: Any, value: Any) -> None:
    if not isinstance(value, Tensor):
        value = convert(as_array(value, "The value"), tensor.dtype, "The value")
    value = astype(place(value, device_of([tensor])), tensor.dtype, copy=False)
    items = _items(index)
    if (mask := _leading_mask(tensor, items)) is not None:
        rest = tensor.shape[mask.ndim :]
        if value.ndim <= len(rest):
            # All that are chosen get the same, so nothing needs to be counted.
            check_fill(value.shape, rest)
            assign(tensor, where(reshape(mask, mask.shape + (1,) * len(rest)), value, tensor))
            return
    chosen = _select(place(tensor), items)
    value = reshape(value, check_fill(value.shape, chosen.shape))
    if 0 not in chosen.shape:
        box = _scattered(chosen, value) if chosen.arrays else _in_box(chosen, value)
        if not is_tracing() and any(isinstance(item, Tensor) for item in items):
            box.data.download(0)  # An index out of range must raise before it spoils the tensor.
        assign(tensor, reshape(_pasted(chosen, box), tensor.shape))


def _scattered(chosen: _Selection, value: Tensor) -> Tensor:
    box = sliced(chosen.source, chosen.slices) if chosen.slices else chosen.source
    coordinates, axes = chosen.coordinates()
    updates = permuted(stretched(value, chosen.shape), np.argsort(axes).tolist())
    changed = apply("ScatterND", permuted(box, chosen.order), coordinates, updates)
    return permuted(changed, np.argsort(chosen.order).tolist())


def _in_box(chosen: _Selection, value: Tensor) -> Tensor:
    """With the axes that integers dropped. It still broadcasts."""
    padded = (1,) * (len(chosen.shape) - value.ndim) + value.shape
    long = (dim for dim, wanted in zip(padded, chosen.shape, strict=True) if wanted != 1)
    return reshape(value, [1 if dim == 1 else next(long) for dim in chosen.box])


def _pasted(chosen: _Selection, box: Tensor) -> Tensor:
    """The source with `box` at its slices: spread to the full size, and chosen axis by axis."""
    source = chosen.source
    pads = np.zeros((2, source.ndim), INT64)
    for axis, at in chosen.slices.items():
        if box.shape[axis] > 1 and at.step == 1:
            pads[:, axis] = at.start, source.shape[axis] - at.stop
        elif box.shape[axis] > 1:
            origins = np.zeros(source.shape[axis], INT64)
            origins[ints(at)] = np.arange(len(at))
            box = take(box, origins, axis)
    result = apply("Pad", box, pads.reshape(-1)) if pads.any() else box
    # The padded axes come first, which is the form that compiler/fusion/slice_updates.py fuses.
    for axis, at in sorted(chosen.slices.items(), key=lambda item: not pads[:, item[0]].any()):
        is_inside = np.zeros(source.shape[axis], BOOL)
        is_inside[ints(at)] = True
        result = where(is_inside.reshape(-1, *[1] * (source.ndim - 1 - axis)), result, source)
    return stretched(result, source.shape)
