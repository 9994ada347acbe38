"""Runs steps on the device: directly from the pool, or by replaying a plan."""

import math
import secrets
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import numpy as np

from wgpu_runtime.compiler.program import Program, Segment, Step
from wgpu_runtime.dtypes import UINT32, Array, DType, Shape, as_bytes, stand_in
from wgpu_runtime.gpu.buffer import Buffer
from wgpu_runtime.gpu.launch import Launch
from wgpu_runtime.gpu.lock import LOCK
from wgpu_runtime.gpu.observers import notify, observers
from wgpu_runtime.gpu.queue import Clear, Copy
from wgpu_runtime.memory.allocator import TensorAllocator
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.memory.pool import Pool
from wgpu_runtime.memory.tensor import Tensor
from wgpu_runtime.ops.view import View
from wgpu_runtime.runtime.arena import Arena
from wgpu_runtime.runtime.binding import Spot, bound_commands, poison, timed_commands
from wgpu_runtime.runtime.eager import EagerContext
from wgpu_runtime.runtime.frame import Frame, Value
from wgpu_runtime.runtime.machine import Machine, RunState
from wgpu_runtime.runtime.plans import Plan, Slot
from wgpu_runtime.runtime.recording import Recorder, known_imports
from wgpu_runtime.runtime.weights import DeviceWeights
from wgpu_runtime.sizes import round_up

_MAX_PLANS = 64

Key = TypeVar("Key")
Item = TypeVar("Item")
Words = TypeVar("Words", bound=BufferTensorData)


class _FaultWord(BufferTensorData):
    """Tensors that leave a run take a copy of it, which nothing writes to. So one serves all."""

    _latest_copy: "weakref.ref[BufferTensorData] | None" = None

    def _copy(self, count: int, pool: Pool | None = None) -> BufferTensorData:
        copy = self._latest_copy() if self._latest_copy else None
        if copy is None:
            copy = super()._copy(count, pool)
            self._latest_copy = weakref.ref(copy)
        return copy

    def may_change(self) -> None:
        self._latest_copy = None


class Engine(Machine):
    """All that one storage has on the device."""

    weights: DeviceWeights

    def __init__(self, allocator: TensorAllocator) -> None:
        self.device = allocator._device
        self.gpu = self.device._gpu
        self.target = self.gpu.target
        self.pool = allocator._pool
        self.weights = DeviceWeights(self.device, self.pool)
        self.arena = Arena(allocator)
        #: Of the latest execution.
        self.dispatches = 0
        self.buffers_used: dict[int, int] = {}
        #: The plan whose places a hand-written loop gets.
        self.guide: Plan | None = None
        self._upcoming: list[Slot] = []
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._recorders: OrderedDict[Segment, Recorder] = OrderedDict()
        self._word: _FaultWord | None = None
        #: The words of this execution's inputs that are merged into it.
        self._merged_words: weakref.WeakSet[BufferTensorData] = weakref.WeakSet()
        self._may_have_faults = False
        self._counter: BufferTensorData | None = None
        self._count_and_seed = np.array([0, secrets.randbits(32)], UINT32)
        weakref.finalize(self, LOCK.defer, self.weights.release).atexit = False

    def begin(self, reason: str) -> None:
        """Start an execution."""
        self.arena.vacate(reason)
        self.dispatches, self.buffers_used, self.step, self._upcoming = 0, {}, None, []
        if self._word is not None and self._may_have_faults:
            self._word.may_change()
            self.gpu.push([Clear(self._word._place.buffer)])
        self._may_have_faults = False
        self._merged_words.clear()

    def dispose(self) -> None:
        self.guide = None
        self._plans.clear()
        self._recorders.clear()
        self.arena.free()
        self.weights.release()
        for words in (self._word, self._counter):
            if words is not None:
                words.dispose()

    # The direct way.

    def enter(self, step: Step) -> None:
        super().enter(step)
        self._upcoming = list(self.guide.allocations.get(step.index, ())) if self.guide else []
        if observers:
            notify("entered", step)

    def note_name(self, name: str, view: View) -> None:
        if observers:
            notify("named", view.data, view.shape, name)

    @property
    def works_in_place(self) -> bool:
        return self.guide is not None

    def allocate(self, shape: Shape, dtype: DType) -> BufferTensorData:
        # A planned place is only a hint: a loop that strays from the plan gets pooled buffers.
        for slot in self._upcoming:
            if (slot.shape, slot.dtype) == (shape, dtype):
                self._upcoming.remove(slot)
                if self.arena.is_vacant(slot.placement, slot.nbytes):
                    return self._noted(self.arena.occupy(slot.placement, math.prod(shape), dtype))
                break
        return self._pooled(shape, dtype, f"of {self.step.title}" if self.step else "")

    def _pooled(self, shape: Shape, dtype: DType, detail: str) -> BufferTensorData:
        label = f"The tensor {dtype}{list(shape)} {detail}".rstrip()
        count = math.prod(shape)
        return self._noted(BufferTensorData._leased(self.device, self.pool, count, dtype, label))

    def _noted(self, data: BufferTensorData) -> BufferTensorData:
        self.buffers_used[data._place.buffer.id] = data._place.buffer.nbytes
        return data

    def upload(self, array: Array, name: str = "") -> BufferTensorData:
        data = self._pooled(array.shape, array.dtype, f"named {name!r}" if name else "")
        data._write(array)
        return data

    def launch(self, launch: Launch) -> None:
        self.gpu.run(launch)
        self.dispatches += 1

    def read(self, view: View) -> Array:
        self.guard(view.data)
        return view.data.download(view.shape)

    # State that outlasts a plan.

    def _new_words(self, kind: type[Words], count: int) -> Words:
        lease = self.pool.lease(count * UINT32.itemsize, "staging", "The state of a worker")
        return kind._over(lease, count, UINT32, self.device, self.pool)

    def counter_data(self) -> BufferTensorData:
        self._counter = self._counter or self._new_words(BufferTensorData, 2)
        return self._counter

    def run_counter(self) -> BufferTensorData:
        self._count_and_seed[0] += 1
        self.counter_data()._write(self._count_and_seed)
        return self.counter_data()

    def fault_word(self) -> BufferTensorData:
        self._may_have_faults = True
        if self._word is None:
            self._word = self._new_words(_FaultWord, 1)
            self.gpu.push([Clear(self._word._place.buffer)])
        self._word.may_change()
        return self._word

    @property
    def faults(self) -> BufferTensorData | None:
        """The word to read back with this execution's results, if any kernel could set it."""
        return self._word if self._may_have_faults else None

    def guard(self, data: BufferTensorData) -> None:
        """Make reading `data` raise this execution's faults, unless it is a user's own."""
        if all(tensor._owner is not None for tensor in data._tensors.values()):
            data._fault_word = self.faults or data._fault_word

    def inherit_faults(self, data: BufferTensorData) -> None:
        word = data._fault_word
        if word is not None and word is not self._word and word not in self._merged_words:
            ctx = EagerContext(self.device, self.pool, "a fault check")
            ctx.merge_faults(word, self.fault_word())
            self._merged_words.add(word)

    # The planned way.

    def plan(self, program: Program, segment: Segment, imports: Mapping[str, Array]) -> Plan:
        known = known_imports(segment, imports)
        key = segment, *[value.content for value in known.values()]
        plan = self._plans.pop(key, None)
        if plan is None:
            recorder = self._recorders.pop(segment, None)
            recorder = recorder or Recorder(program, segment, self.target, self.weights)
            _keep(self._recorders, segment, recorder)
            plan = recorder.record(known, _Recording(self))
            plan.arena = self.arena
        _keep(self._plans, key, plan)
        return plan

    @property
    def has_plans(self) -> bool:
        return bool(self._plans)

    def forget_plans(self) -> None:
        """The next plans are tight, and so is the arena. Call it only while that is vacant."""
        self._plans.clear()
        self._recorders.clear()
        self.arena.free()

    def make_room(self, plan: Plan) -> tuple[Buffer, ...]:
        if not plan.sizes:
            return ()
        buffers = self.arena.ensure(plan.buffer_sizes, plan.label)
        self.buffers_used.update((buffer.id, buffer.nbytes) for buffer in buffers)
        if observers:
            notify("reserved", buffers)
        return buffers

    def run_segment(
        self, frame: Frame, segment: Segment, lent: Mapping[str, Tensor] | None = None
    ) -> None:
        """`lent` has imports that are only copied in, and so need no place in the frame."""
        lent = lent or {}
        imports = {name: _import(frame, segment, name, lent.get(name)) for name in segment.imports}
        plan = self.plan(frame.program, segment, imports)
        buffers = self.make_room(plan)
        commands = bound_commands(self.gpu, plan, buffers)
        if plan.is_random:
            self.run_counter()
        self._feed(frame, plan, buffers, lent)
        if observers:
            commands, laps = timed_commands(self.gpu, plan, buffers)
            notify("replayed", self.gpu, segment, plan, buffers, laps)
        if plan.reports_faults:
            self.fault_word()
        self.gpu.push(commands, plan.dispatches)
        self.dispatches += plan.dispatches
        for name in segment.consumed:
            frame.release(name, "the end of its last reader")
        for name, array in plan.host_exports.items():
            frame.bind(name, Value(array))
        with LOCK:
            self._export(frame, segment, plan)

    def _export(self, frame: Frame, segment: Segment, plan: Plan) -> None:
        # A subgraph's results must outlast the plans that run after it.
        is_last = segment is frame.program.segments[-1] and not frame.program.results
        placements = plan.rooms.layout.placements
        for name, (slot, form) in plan.results.items():
            data = self.arena.occupy(placements[slot], math.prod(form.shape), form.stored)
            if not is_last:
                data._leave_plan()
                self._noted(data)
            view = View.over(data, form.shape)
            frame.bind(name, Value(None, view, frame.allocator._wrap(data, form.shape, name=name)))

    def _feed(
        self, frame: Frame, plan: Plan, buffers: tuple[Buffer, ...], lent: Mapping[str, Tensor]
    ) -> None:
        copies = []
        if self.gpu.poison:
            self.gpu.push(poison(self.gpu, plan.slots))
        for slot, source in plan.feeds.items():
            buffer, offset = plan.rooms.layout.placements[slot]
            data = _data_of(frame, source, lent) if isinstance(source, str) else source
            if not isinstance(data, BufferTensorData):
                self.gpu.write(Spot(buffers[buffer], offset), as_bytes(data))
            elif nbytes := round_up(plan.sizes[slot], 4):
                place = data._place
                copies.append(Copy(place.buffer, place.offset, buffers[buffer], offset, nbytes))
        # After the writes, which would otherwise have to submit these first.
        self.gpu.push(copies)


class _Recording(RunState):
    """The engine's state as a recording sees it: only a replay advances the counter."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def fault_word(self) -> BufferTensorData:
        return self._engine.fault_word()

    def run_counter(self) -> BufferTensorData:
        return self._engine.counter_data()


def _import(frame: Frame, segment: Segment, name: str, lent: Tensor | None) -> Array:
    if name in segment.by_value:
        return np.array(frame.host(name))
    value = frame.get(name) if lent is None else lent
    return stand_in(value.shape, value.dtype)


def _data_of(frame: Frame, name: str, lent: Mapping[str, Tensor]) -> Any:
    """Row-major, on the device or else on the host."""
    if name in lent:
        return lent[name].data
    value = frame.whole(name)
    return value.host if value.view is None else value.view.data


def _keep(cache: OrderedDict[Key, Item], key: Key, item: Item) -> None:
    cache[key] = item
    if len(cache) > _MAX_PLANS:
        cache.popitem(last=False)
