"""`Plan`: all that one segment does at fixed shapes, as frozen data without any device object."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from wgpu_runtime.compiler import StepInput
from wgpu_runtime.dtypes import Array
from wgpu_runtime.ops import Value
from wgpu_runtime.runtime.record import Recording


class Slot(NamedTuple):
    """The memory of a tensor and its views, alive from the layer `first` to `last` of the program.

    An external slot has no `buffer`: each run binds an input, an output or a weight to it.
    """

    first: int
    last: int
    buffer: int | None = None
    offset: int = 0
    #: The room that it has there, which may be more than its size.
    capacity: int = 0


class PlannedLayer(NamedTuple):
    recording: Recording
    #: The slot of each of the recording's memories, or None for an input that has none.
    slots: tuple[Any, ...]


class Plan(NamedTuple):
    """A plan that is revised for new shapes shares all that stays the same with the old one."""

    #: For each step of the segment. A revision has new recordings for the same slots.
    recordings: tuple[Recording, ...]
    layer_slots: tuple[tuple[Any, ...], ...]
    slots: tuple[Slot, ...]
    #: The bytes of each slot, and of each buffer of the arena.
    sizes: tuple[int, ...]
    buffer_sizes: tuple[int, ...]
    #: About how much of those it would take in a layout of its own.
    tight_bytes: float
    #: The slot of each value that is on the device.
    slot_of: Mapping[str, int]
    #: The external slots: those of the imports, the weights, and the exports that outlive the plan.
    imports: Mapping[int, str]
    weights: Mapping[int, StepInput]
    outputs: tuple[int, ...]
    #: The slots that the host fills before the first dispatch: from an import, or with an array.
    uploads: Mapping[int, str | Array]
    exports: Mapping[str, Value]
    #: The positions of the layers that use each slot, the run counter and the fault word.
    users: Mapping[int, tuple[int, ...]]
    #: Whether a layer writes over the worker's state.
    overwrites_state: bool

    def layer(self, position: int) -> PlannedLayer:
        return PlannedLayer(self.recordings[position], self.layer_slots[position])
