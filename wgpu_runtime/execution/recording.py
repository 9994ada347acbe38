"""Records a segment on tensors that have no place yet, and plans their places."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wgpu_runtime.dtypes import Array, DType, Shape
from wgpu_runtime.errors import OutOfMemoryError
from wgpu_runtime.execution.arena import Arena
from wgpu_runtime.execution.frame import Frame, Value
from wgpu_runtime.execution.machine import Machine, RunState
from wgpu_runtime.execution.program import Program, Segment, Step
from wgpu_runtime.execution.weights import Weights
from wgpu_runtime.gpu.buffer import Buffer
from wgpu_runtime.gpu.launch import Launch
from wgpu_runtime.gpu.queue import Dispatch
from wgpu_runtime.gpu.target import ALIGNMENT, Target
from wgpu_runtime.memory.allocator import TensorAllocator
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.memory.planner import Placement, Request, plan_layout
from wgpu_runtime.memory.pool import too_large
from wgpu_runtime.ops.view import View


class Alias(NamedTuple):
    """A name that a slot's bytes go by from step `first` on."""

    name: str
    shape: Shape
    first: int


@dataclass(eq=False)
class Slot:
    """One allocation of a recorded run. Steps are counted over the whole program."""

    shape: Shape
    dtype: DType
    first: int
    #: None until it is given back.
    last: int | None = None
    aliases: list[Alias] = field(default_factory=list)
    placement: Placement = field(default=Placement(0, 0))
    arena: Arena | None = None
    label: object = None
    on_release: Callable[["Slot"], None] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def buffer(self) -> Buffer:
        assert self.arena is not None
        return self.arena.data(self.placement.buffer)._place.buffer

    @property
    def offset(self) -> int:
        return self.placement.offset

    def give_back(self, keep: bool = True) -> None:
        if self.on_release is not None:
            self.on_release(self)


class Export(NamedTuple):
    slot: Slot
    shape: Shape


@dataclass(eq=False)
class Plan:
    """A segment's work for one set of shapes, ready to be replayed."""

    slots: list[Slot] = field(default_factory=list)
    buffer_sizes: tuple[int, ...] = ()
    #: Each step's launches, and the slots that it allocated, in order.
    launches: dict[int, list[Launch]] = field(default_factory=dict)
    allocations: dict[int, list[Slot]] = field(default_factory=dict)
    #: The slots to fill before the launches: from an import, or with a fixed array.
    feeds: list[tuple[Slot, str | Array]] = field(default_factory=list)
    exports: dict[str, Export] = field(default_factory=dict)
    host_exports: dict[str, Any] = field(default_factory=dict)
    reports_faults: bool = False
    is_random: bool = False
    #: The launches as bound to these arena buffers.
    bound: tuple[tuple[Buffer, ...], list[Dispatch]] | None = None

    @functools.cached_property
    def dispatches(self) -> int:
        return sum(map(len, self.launches.values()))

    @functools.cached_property
    def label(self) -> str:
        slot = max(self.slots, key=lambda slot: slot.nbytes)
        name = f"{slot.aliases[0].name!r} " if slot.aliases else ""
        return f"The planned memory of a run (largest tensor: {name}{slot.dtype}{list(slot.shape)})"


class Recorder(Machine):
    works_in_place = True

    def __init__(
        self,
        segment: Segment,
        target: Target,
        weights: Weights,
        state: RunState,
    ) -> None:
        self.target = target
        self.weights = weights
        self.plan = Plan()
        self._segment = segment
        self._state = state
        self._index = segment.steps[0].index

    def enter(self, step: Step) -> None:
        super().enter(step)
        self._index = step.index

    def _new_slot(self, shape: Shape, dtype: DType, first: int) -> tuple[Slot, BufferTensorData]:
        slot = Slot(shape, dtype, first, on_release=self._release)
        self.plan.slots.append(slot)
        return slot, BufferTensorData._over(slot, math.prod(shape), dtype, None, None)

    def _release(self, slot: Slot) -> None:
        slot.last = self._index

    def allocate(self, shape: Shape, dtype: DType) -> BufferTensorData:
        slot, data = self._new_slot(shape, dtype, self._index)
        self.plan.allocations.setdefault(self._index, []).append(slot)
        return data

    def upload(self, array: Array, name: str = "") -> BufferTensorData:
        if array.nbytes > self.target.max_buffer:
            label = f"The tensor {name!r} {array.dtype}{list(array.shape)}"
            raise OutOfMemoryError(too_large(label, array.nbytes, self.target.max_buffer))
        # All uploads happen before the first launch, so that a run is one stream of commands.
        first = self._segment.steps[0].index
        slot, data = self._new_slot(array.shape, array.dtype, first)
        self.plan.feeds.append((slot, name if name in self._segment.imports else array))
        if name:
            slot.aliases.append(Alias(name, array.shape, first))
        return data

    def launch(self, launch: Launch) -> None:
        self.plan.launches.setdefault(self._index, []).append(launch)

    def fault_word(self) -> BufferTensorData:
        self.plan.reports_faults = True
        return self._state.fault_word()

    def run_counter(self) -> BufferTensorData:
        self.plan.is_random = True
        return self._state.run_counter()

    def read(self, view: View) -> Array:
        raise AssertionError("A segment ends before any value is read back.")

    def note_name(self, name: str, view: View) -> None:
        if isinstance(slot := view.data._claim, Slot):
            slot.aliases.append(Alias(name, view.shape, self._index))


def record(
    program: Program,
    segment: Segment,
    imports: Mapping[str, Array],
    target: Target,
    weights: Weights,
    state: RunState,
) -> Plan:
    """`imports` may be stand-ins, apart from those that the segment takes by value."""
    recorder = Recorder(segment, target, weights, state)
    frame = Frame(program, TensorAllocator(), recorder, lambda _, name: Value(imports[name]))
    frame.exports = frozenset(segment.exports)
    frame.run(segment.steps)
    plan = recorder.plan
    for name in segment.exports:
        value = frame.get(name)
        if value.on_host:
            plan.host_exports[name] = value.host
        else:
            slot = value.view and value.view.data._claim
            assert isinstance(slot, Slot)
            plan.exports[name] = Export(slot, value.shape)
    first, last = segment.steps[0].index, segment.steps[-1].index
    requests = []
    for slot in plan.slots:
        slot.on_release, slot.last = None, last if slot.last is None else slot.last
        requests.append(Request(slot.nbytes, slot.first - first, slot.last - first))
    plan.buffer_sizes, placements = plan_layout(requests, target.max_binding, ALIGNMENT)
    for slot, placement in zip(plan.slots, placements, strict=True):
        slot.placement = placement
    return plan
