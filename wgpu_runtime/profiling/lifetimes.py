"""Turns allocations, planned or observed, into the rows of a trace."""

import bisect
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from wgpu_runtime.compiler import Program
from wgpu_runtime.dtypes import DType, Shape
from wgpu_runtime.graph import Layer, Model, model_data, reads_of
from wgpu_runtime.profiling.trace import TracedLayer, TracedTensor


class Alias(NamedTuple):
    """A name that an allocation goes by from the layer `first` on."""

    name: str
    shape: Shape
    first: int


@dataclass(eq=False)
class Life:
    """One allocation while it is being followed."""

    shape: Shape
    dtype: DType
    nbytes: int
    #: Any number that tells its buffer from the others.
    buffer: int
    offset: int
    first: int
    #: None for a tensor that user code made.
    program: Program | None
    last: int | None = None
    names: list[Alias] = field(default_factory=list)
    readbacks: list[int] = field(default_factory=list)
    released_by: str | None = None
    #: Its values were moved here after the work of the layer `first`.
    was_moved: bool = False
    #: User code has had a tensor over it.
    is_wrapped: bool = False

    @property
    def scope(self) -> str:
        if self.program is None:
            return "user"
        if not self.names:
            return "scratch"
        if self.names[0].name in self.program.input_set:
            return "input"
        is_output = any(alias.name in self.program.output_set for alias in self.names)
        return "output" if is_output else "intermediate"


def title_of(model: Model) -> str:
    """Without the file's folder, which a shared trace should not give away."""
    data = model_data(model)
    if data.name in ("the ModelProto", "the given bytes", "the stream"):
        return data.skeleton.graph.name or "Model"
    return data.name if data.name.startswith("hf://") else os.path.basename(data.name)


def layer_row(layer: Layer, dispatches: int = 0) -> TracedLayer:
    outputs = tuple(name for name in layer.outputs if name)
    return TracedLayer(
        layer.name, layer.op_type, reads_of(layer), outputs, layer.sources, dispatches
    )


def tensor_rows(
    layers: Sequence[TracedLayer], lives: Sequence[Life], buffer_numbers: Mapping[int, int]
) -> list[TracedTensor]:
    reading = defaultdict(list)
    for index, layer in enumerate(layers):
        for name in layer.inputs:
            reading[name].append(index)
    owners: defaultdict[int, _Owners] = defaultdict(_Owners)
    rows = []
    for index, life in enumerate(sorted(lives, key=lambda life: life.first)):
        first, last = life.first, len(layers) - 1 if life.last is None else life.last
        own, *aliases = life.names or [Alias(f"scratch of {layers[first].name}", life.shape, first)]
        readers: set[int] = set()
        for alias in life.names:
            found = reading.get(alias.name, [])
            start, stop = bisect.bisect_left(found, alias.first), bisect.bisect(found, last)
            readers.update(found[start:stop])
        if life.was_moved:
            readers.discard(first)
        is_made = life.scope in ("scratch", "user") or own.name in layers[own.first].outputs
        row = TracedTensor(
            name=own.name,
            shape=own.shape,
            dtype=life.dtype.name,
            nbytes=life.nbytes,
            scope=life.scope,
            buffer=buffer_numbers[life.buffer],
            offset=life.offset,
            first=first,
            last=last,
            aliases=tuple(alias.name for alias in aliases),
            alias_layers=tuple(alias.first for alias in aliases),
            alias_shapes=tuple(alias.shape for alias in aliases),
            producer=own.first if is_made and not life.was_moved else None,
            readers=tuple(sorted(readers)),
            reuses=owners[life.buffer].take(life.offset, life.nbytes, index),
            readbacks=tuple(life.readbacks),
            released_by=life.released_by,
        )
        rows.append(row)
    return rows


class _Owners:
    """Which tensor last had each range of one buffer."""

    def __init__(self) -> None:
        self._starts = [0]
        self._owners = [-1]

    def take(self, offset: int, nbytes: int, owner: int) -> int | None:
        """Give a range to `owner`, and return the latest of those that it had."""
        if not nbytes:
            return None
        starts, end = self._starts, offset + nbytes
        before = self._owners[bisect.bisect(starts, offset) - 1 : bisect.bisect_left(starts, end)]
        low, high = bisect.bisect_left(starts, offset), bisect.bisect(starts, end)
        self._owners[low:high] = owner, self._owners[high - 1]
        starts[low:high] = offset, end
        return max(before) if max(before) >= 0 else None
