"""Turns a plan into the commands of a run."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from wgpu_runtime.gpu.buffer import Buffer
from wgpu_runtime.gpu.gpu import Gpu
from wgpu_runtime.gpu.launch import Launch, Place
from wgpu_runtime.gpu.queue import Dispatch
from wgpu_runtime.gpu.relocation import Relocatable
from wgpu_runtime.gpu.timing import Lap
from wgpu_runtime.runtime.plans import BoundSteps, Plan, Slot, Wiring
from wgpu_runtime.runtime.progress import with_progress
from wgpu_runtime.runtime.recipes import Work


class Spot(NamedTuple):
    buffer: Buffer
    offset: int


def bound_commands(gpu: Gpu, plan: Plan, buffers: tuple[Buffer, ...]) -> list[Dispatch]:
    if plan.bound is None or plan.bound[0] != buffers:
        plan.bound = buffers, _joined(gpu, plan, _bound_steps(gpu, plan, buffers))
    return plan.bound[1]


def timed_commands(
    gpu: Gpu, plan: Plan, buffers: tuple[Buffer, ...]
) -> tuple[list[Dispatch], dict[int, list[Lap]]]:
    """The commands with a lap for each of the plan's launches, and each step's laps."""
    steps, laps = [], {}
    for wiring, bound in zip(plan.wiring, _bound_steps(gpu, plan, buffers), strict=True):
        own = laps[wiring.signature.step.index] = [Lap() for _ in bound]
        steps.append(list(map(gpu.timed, bound, own)))
    return _joined(gpu, plan, steps), laps


def poison(gpu: Gpu, slots: Iterable[Slot]) -> list[Dispatch]:
    return [gpu.bind(fill) for slot in slots for fill in gpu.poison_launches(slot, slot.nbytes)]


def _bound_steps(gpu: Gpu, plan: Plan, buffers: tuple[Buffer, ...]) -> list[list[Dispatch]]:
    """Binds only the steps that the plan did not inherit."""
    if plan.bound_steps is None or plan.bound_steps.buffers != buffers:
        count, placements = len(plan.works), plan.rooms.layout.placements
        places = [Spot(buffers[buffer], offset) for buffer, offset in placements]
        plan.bound_steps = BoundSteps(buffers, places, [[]] * count, range(count))
    _, spots, steps, missing = plan.bound_steps
    binder = _Binder(gpu, spots)
    for index in with_progress(missing, "Compiling shaders"):
        steps[index] = binder.bind(plan.wiring[index], plan.works[index])
    plan.bound_steps = BoundSteps(buffers, spots, steps, ())
    return steps


class _Binder:
    """Steps that do the same work in the same buffers are bound once, and then only moved."""

    def __init__(self, gpu: Gpu, slots: Sequence[Place]) -> None:
        self._gpu = gpu
        self._slots = slots
        self._models: dict[object, list[Relocatable]] = {}
        self._first_uses: dict[object, list[Dispatch]] = {}

    def bind(self, wiring: Wiring, work: Work) -> list[Dispatch]:
        if not work.launches:
            return []
        places = wiring.located(self._slots)
        key = work, *[place and place.buffer for place in places]
        if key in self._first_uses and key not in self._models:
            self._models[key] = self._relocatable(work, self._first_uses[key])
        if models := self._models.get(key):
            offsets = [place and place.offset for place in places]
            return [model.at(offsets) for model in models]
        launches = wiring.launches(work, self._slots)
        self._first_uses[key] = list(map(self._gpu.bind, launches))
        return self._first_uses[key]

    def _relocatable(self, work: Work, bound: list[Dispatch]) -> list[Relocatable]:
        """Empty unless all are."""
        models = []
        for launch, dispatch in zip(work.launches, bound, strict=True):
            if (
                not isinstance(launch, Launch)
                or any(span.place not in work.operands for span in launch.spans)
                or any(buffer.nbytes > self._gpu.target.max_binding for buffer in dispatch.buffers)
            ):
                return []
            models.append(Relocatable(launch, dispatch, work.operands))
        return models


def _joined(gpu: Gpu, plan: Plan, steps: Sequence[list[Dispatch]]) -> list[Dispatch]:
    if not gpu.poison:
        return [command for step in steps for command in step]
    exported = {slot for slot, _ in plan.results.values()}
    dying: defaultdict[int, list[Slot]] = defaultdict(list)
    for number, slot in enumerate(plan.slots):
        dying[slot.last] += [slot] * (number not in exported)
    commands = []
    for wiring, step in zip(plan.wiring, steps, strict=True):
        commands += step + poison(gpu, dying[wiring.signature.step.index])
    return commands
