"""An oracle for plans: one frame records all of a segment's steps, and remembers nothing."""

import math

import numpy as np

from wgpu_runtime.memory.allocator import TensorAllocator
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.runtime.frame import Frame, Value
from wgpu_runtime.runtime.machine import Machine, RunState
from wgpu_runtime.runtime.weights import Borrowed


class State(RunState):
    def __init__(self):
        self._word, self._counter = (
            BufferTensorData._over(Borrowed(None), 2, np.dtype(np.uint32), None, None) for _ in "ab"
        )

    def fault_word(self):
        return self._word

    def run_counter(self):
        return self._counter


class _Slot:
    def __init__(self, machine, shape, dtype):
        self.machine, self.shape, self.dtype = machine, shape, dtype
        self.first, self.last, self.aliases = machine.step.index, None, []

    def give_back(self, keep=True):
        self.last = self.machine.step.index


class _Recorder(Machine):
    works_in_place = True

    def __init__(self, segment, target, weights, state):
        self.segment, self.target, self.weights, self.state = segment, target, weights, state
        self.slots, self.launches, self.feeds = [], {}, {}
        self.reports_faults = self.is_random = False

    def allocate(self, shape, dtype):
        self.slots.append(_Slot(self, shape, dtype))
        return BufferTensorData._over(self.slots[-1], math.prod(shape), dtype, None, None)

    def upload(self, array, name=""):
        self.feeds[len(self.slots)] = name if name in self.segment.imports else array
        data, slot = self.allocate(array.shape, array.dtype), self.slots[-1]
        slot.first = self.segment.steps[0].index
        slot.aliases += [(name, array.shape, slot.first)] * bool(name)
        return data

    def launch(self, launch):
        self.launches.setdefault(self.step.index, []).append(launch)

    def fault_word(self):
        self.reports_faults = True
        return self.state.fault_word()

    def run_counter(self):
        self.is_random = True
        return self.state.run_counter()

    def read(self, view):
        raise AssertionError

    def note_name(self, name, view):
        if isinstance(slot := view.data._claim, _Slot):
            slot.aliases.append((name, view.shape, self.step.index))


def plain_description(program, segment, imports, target, weights, state):
    made = _Recorder(segment, target, weights, state)
    frame = Frame(program, TensorAllocator(), made, lambda _, name: Value(imports[name]))
    frame.exports = frozenset(segment.exports)
    frame.run(segment.steps)
    values = {name: frame.get(name) for name in segment.exports}
    made.host_exports = {name: x.host for name, x in values.items() if x.on_host}
    made.exports = {n: (x.view.data._claim, x.shape) for n, x in values.items() if not x.on_host}
    for slot in made.slots:
        slot.last = segment.steps[-1].index if slot.last is None else slot.last
    return description(made)


def description(plan):
    """All of a plan but its layout, in a form that `==` compares."""
    numbers = {slot: number for number, slot in enumerate(plan.slots)}

    def spelled(launch):
        spans = [(numbers.get(place, place), *rest) for place, *rest in launch.spans]
        return launch.kernel, spans, launch.params, launch.groups

    def elements(x):
        return (x.dtype, x.shape, x.tobytes()) if isinstance(x, np.ndarray) else x

    return {
        "slots": [(x.shape, x.dtype, x.first, x.last, x.aliases) for x in plan.slots],
        "launches": {step: list(map(spelled, each)) for step, each in plan.launches.items()},
        "feeds": {slot: elements(source) for slot, source in plan.feeds.items()},
        "exports": {name: (numbers[slot], shape) for name, (slot, shape) in plan.exports.items()},
        "host exports": {name: elements(x) for name, x in plan.host_exports.items()},
        "flags": (plan.reports_faults, plan.is_random),
    }
