"""Turns a plan into the commands of a run."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from wgpu_runtime.execution.plans import BoundSteps, Plan, Slot
from wgpu_runtime.execution.progress import with_progress
from wgpu_runtime.gpu.buffer import Buffer
from wgpu_runtime.gpu.gpu import Gpu
from wgpu_runtime.gpu.launch import Place
from wgpu_runtime.gpu.queue import Dispatch
from wgpu_runtime.gpu.timing import Lap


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
        spots: Sequence[Place] = [
            Spot(buffers[buffer], offset) for buffer, offset in plan.rooms.layout.placements
        ]
        plan.bound_steps = BoundSteps(
            buffers, spots, [[]] * len(plan.works), range(len(plan.works))
        )
    _, spots, steps, missing = plan.bound_steps
    for index in with_progress(missing, "Compiling shaders"):
        steps[index] = list(map(gpu.bind, plan.wiring[index].launches(plan.works[index], spots)))
    plan.bound_steps = BoundSteps(buffers, spots, steps, ())
    return steps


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
