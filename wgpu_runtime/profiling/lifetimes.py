"""Turns allocations, planned or observed, into the rows of a trace."""

import bisect
import math
import operator
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from wgpu_runtime.compiler import Program
from wgpu_runtime.dtypes import DType, Shape
from wgpu_runtime.graph import Model, model_data
from wgpu_runtime.profiling.rows import TracedLayer, TracedTensor

#: What an allocation that has no name is called, before the name of its layer.
SCRATCH = "scratch of "
_first = operator.attrgetter("first")


class Alias(NamedTuple):
    """A name that an allocation goes by from the layer `first` on."""

    name: str
    dtype: DType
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

    def name(self, name: str, dtype: DType, shape: Shape, layer: int) -> None:
        """A layer gave it this type and shape, and unless it is scratch this name."""
        if not self.names:
            self.dtype, self.shape = dtype, shape
        if name and not (self.names and self.names[-1].name == name):
            self.names.append(Alias(name, dtype, shape, layer))

    def scope_of(self, name: str) -> str:
        if self.program is None:
            return "user"
        if name in self.program.input_set:
            return "input"
        return "output" if name in self.program.output_set else "intermediate"

    @property
    def scope(self) -> str:
        scopes = [self.scope_of(alias.name) for alias in self.names] or ["scratch"]
        return "output" if "output" in scopes and scopes[0] != "input" else scopes[0]


def title_of(model: Model) -> str:
    """Without the file's folder, which a shared trace should not give away."""
    data = model_data(model)
    if data.name in ("the ModelProto", "the given bytes", "the stream"):
        return data.skeleton.graph.name or "Model"
    return data.name if data.name.startswith("hf://") else os.path.basename(data.name)


def tensor_rows(
    layers: Sequence[TracedLayer], lives: Sequence[Life], buffer_numbers: Mapping[int, int]
) -> list[TracedTensor]:
    reading = defaultdict(list)
    for index, layer in enumerate(layers):
        for name in layer.inputs:
            reading[name].append(index)
    # Each round of a loop gives the same names again.
    given = defaultdict(list)
    for alias in sorted((x for life in lives for x in life.names[life.was_moved :]), key=_first):
        given[alias.name].append(alias.first)
    owners: defaultdict[int, _Owners] = defaultdict(_Owners)
    rows = []
    for index, life in enumerate(sorted(lives, key=_first)):
        first, last = life.first, len(layers) - 1 if life.last is None else life.last
        unnamed = Alias(SCRATCH + layers[first].name, life.dtype, life.shape, first)
        own, *aliases = life.names or [unnamed]
        readers: set[int] = set()
        for alias in life.names:
            found, again = reading.get(alias.name, []), given[alias.name]
            later = again[(at := bisect.bisect(again, alias.first)) : at + 1]
            start, stop = (
                bisect.bisect_left(found, x) for x in (alias.first, min([last + 1, *later]))
            )
            readers.update(found[start:stop])
        if life.was_moved:
            readers.discard(first)
        is_made = life.scope in ("scratch", "user") or own.name in layers[own.first].outputs
        # An If in a plan is one layer there, which holds all of its tensors to its end.
        is_in_branch = life.released_by and layers[last].op_type == "If" and last not in readers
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
            released_by="the end of its branch" if is_in_branch else life.released_by,
            alias_dtypes=tuple(alias.dtype.name for alias in aliases),
            alias_nbytes=tuple(math.prod(x.shape) * x.dtype.itemsize for x in aliases),
            alias_scopes=tuple(life.scope_of(alias.name) for alias in aliases),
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
