"""A storage's plans, bound to its arena. A warm run is `PlanCache.replay`."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache
from cachetools.keys import hashkey

from wgpu_runtime.compiler import Program, Segment
from wgpu_runtime.dtypes import Array, as_bytes, stand_in
from wgpu_runtime.gpu import LOCK, BoundDispatch, Buffer, Gpu, Range
from wgpu_runtime.memory import Allocation, Pool, at_next_wait
from wgpu_runtime.ops import FAULT_WORD, RUN_COUNTER, TensorSpec, Value, dense_spec
from wgpu_runtime.pytrees import key_of
from wgpu_runtime.runtime.arena import Arena
from wgpu_runtime.runtime.plan import Plan
from wgpu_runtime.runtime.planner import Bindings, Planner
from wgpu_runtime.runtime.progress import with_progress
from wgpu_runtime.runtime.replay import Replayer, bind
from wgpu_runtime.runtime.state import State
from wgpu_runtime.runtime.weights import Weights, weight_key
from wgpu_runtime.sizes import ceil_div

#: The cache holds between so many plans, by their sizes. A sequence has one for each length.
_FEWEST_PLANS, _MOST_PLANS = 64, 512
_LAYERS_OF_A_SMALL_PLAN = 256
_MAX_BINDINGS = 4
#: The arena shrinks after this many changes of shape in a row that needed under a quarter of it.
_SHRINK_AFTER = 32


class Commands(NamedTuple):
    """A plan's dispatches, bound to memory."""

    plan: Plan
    #: The arena's buffers, and how many weights had been evicted by then.
    memory: tuple[list[Buffer], int]
    #: Of each slot, then of the run counter and the fault word.
    ranges: list[Any]
    in_order: list[BoundDispatch]
    #: Where those of each layer are, by its position, if it has any.
    layers: dict[int, slice]

    def upload(self, gpu: Gpu, array_of: Callable[[str], Array]) -> None:
        """All that the host gives the plan. `array_of` has the imports among that."""
        for slot, source in self.plan.uploads.items():
            array = array_of(source) if isinstance(source, str) else source
            gpu.write(self.ranges[slot], as_bytes(array))


@dataclass(eq=False)
class BoundPlan:
    """A plan, and its commands for the memory that it last ran in."""

    program: Program
    segment: Segment
    plan: Plan
    #: The latest first, since outputs swap their buffers. A revision starts with its forebear's.
    commands: list[Commands] = field(default_factory=list)

    @functools.cached_property
    def weights(self) -> dict[Hashable, int]:
        """The bytes of each that it binds."""
        constants, plan = self.program.constants, self.plan
        return {weight_key(x, constants[x.name]): plan.sizes[at] for at, x in plan.weights.items()}

    def label(self) -> str:
        plan, spots = self.plan, range(len(self.plan.slots))
        slot = max(spots, key=lambda at: (plan.slots[at].buffer is not None, plan.sizes[at]))
        name = next((repr(name) for name, at in plan.slot_of.items() if at == slot), "scratch")
        return f"The planned memory of a run (largest tensor: {name})"


#: The last two fields of `Commands`, and the layers that are still to be bound.
_Unfinished = tuple[list[Any], dict[int, slice], set[int]]


def _unbound(plan: Plan) -> _Unfinished:
    ends = [0, *itertools.accumulate(len(x.dispatches) for x in plan.recordings)]
    layers = {at: slice(a, b) for at, (a, b) in enumerate(itertools.pairwise(ends)) if a < b}
    return [None] * ends[-1], layers, set(layers)


def _room(bound: BoundPlan) -> int:
    small_plans = ceil_div(len(bound.plan.recordings), _LAYERS_OF_A_SMALL_PLAN)
    return min(small_plans, _MOST_PLANS // _FEWEST_PLANS)


class PlanCache:
    def __init__(self, pool: Pool, weights: Weights) -> None:
        self.arena = Arena(pool)
        self.plans = LRUCache[Hashable, BoundPlan](_MOST_PLANS, _room)
        self._gpu, self._weights = pool.gpu, weights
        #: Each with the latest plan that it made.
        self._planners = LRUCache[Hashable, tuple[Planner, BoundPlan | None]](_FEWEST_PLANS)
        self._needs = self._last_needs = 0.0
        self._small_runs = 0

    def clear(self) -> None:
        """The next plans are tight, and so is the arena."""
        self.plans.clear()
        self._planners.clear()
        self.arena.free()
        self._small_runs = 0

    def end_run(self) -> None:
        if self._needs not in (0, self._last_needs):
            self._small_runs = (self._small_runs + 1) * (4 * self._needs < self.arena.nbytes)
            self._last_needs = self._needs
        self._needs = 0
        if self._small_runs >= _SHRINK_AFTER:
            self.clear()

    def find(
        self,
        program: Program,
        segment: Segment,
        imports: Mapping[str, Value],
        bindings: Bindings,
        create: bool = True,
    ) -> BoundPlan | None:
        key = plan_key(segment, imports, bindings)
        found = self.plans.get(key)
        if found is None and create:
            planner, last = self._planners.get(key[:2]) or (None, None)
            planner = planner or Planner(
                program, segment, bindings, self._gpu.target, self._weights
            )
            plan = planner.plan({name: abstract(segment, name, x) for name, x in imports.items()})
            found = self.plans[key] = BoundPlan(program, segment, plan)
            found.commands = last.commands[:1] if last else []
            self._planners[key[:2]] = planner, found
            if bindings.overwritable:
                at_next_wait(planner.plan_ahead)
        return found

    def reserve(self, bound: BoundPlan, replayer: Replayer) -> list[Buffer]:
        buffers = self.arena.reserve(bound.plan.buffer_sizes, bound.label)
        self._needs = max(self._needs, bound.plan.tight_bytes)
        for buffer in buffers:
            replayer.buffers[buffer.id] = buffer.nbytes
            if self._gpu.poison:
                self._gpu.push(self._gpu.fill(Range(buffer, 0, buffer.nbytes)))
        return buffers

    def replay(
        self,
        bound: BoundPlan,
        replayer: Replayer,
        imports: Mapping[str, Value],
        targets: Mapping[int, Allocation],
        state: State,
    ) -> dict[str, Value]:
        """Queue all of a plan's layers, and return its exports. `targets` fill some outputs."""
        plan, buffers = bound.plan, self.reserve(bound, replayer)
        memories = {slot: imports[name].data for slot, name in plan.imports.items()}
        replayer.title = "a run's results"
        if plan.outputs:
            with LOCK:  # Once for all of them: taking it anew costs two system calls.
                for slot in plan.outputs:
                    memories[slot] = targets.get(slot) or replayer.allocate(plan.sizes[slot])
        memory, last = (buffers, self._weights.evictions), bound.commands and bound.commands[0]
        is_same = last and last.plan.slots is plan.slots and last.memory == memory
        ranges = last.ranges.copy() if last and is_same else self._fixed_ranges(bound)
        for slot, allocation in memories.items():
            ranges[slot] = allocation.range
        if RUN_COUNTER in plan.users:
            ranges[RUN_COUNTER] = replayer.next_count()
        if FAULT_WORD in plan.users:
            ranges[FAULT_WORD] = replayer.fault_word().allocation.range
        if not (last and is_same and last.plan is plan and ranges == last.ranges):
            last = self._bind(bound, ranges, memory)
        with LOCK:
            last.upload(self._gpu, lambda name: imports[name].host)
            state.is_overwritten |= plan.overwrites_state
            if self._gpu.poison:
                self._push_with_poison(last, bound.segment, replayer)
            else:
                replayer.push(last.in_order)
        exports = {}
        for name, value in plan.exports.items():
            if value.spec is not None:
                if (slot := plan.slot_of[name]) not in memories:
                    memories[slot] = self.arena.occupy(plan.slots[slot], plan.sizes[slot])
                value = Value(None, value.spec, memories[slot])
            exports[name] = value
        return exports

    def _fixed_ranges(self, bound: BoundPlan) -> list[Any]:
        plan, constants = bound.plan, bound.program.constants
        ranges = [slot.buffer is not None and self.arena.range_of(slot) for slot in plan.slots]
        for slot, argument in plan.weights.items():
            ranges[slot] = self._weights.value(argument, constants[argument.name]).data.range
        return [*ranges, None, None]

    def _bind(self, bound: BoundPlan, ranges: list[Any], memory: Any) -> Commands:
        """Only the layers that were recorded anew, or whose memory has moved."""
        plan, steps = bound.plan, bound.segment.steps
        for known in bound.commands:
            if known.plan is plan and known.ranges == ranges:
                others = [x for x in bound.commands if x is not known]
                bound.commands = [known._replace(memory=memory), *others]
                return known
        if not bound.commands:
            self._compile(plan)
        revised = bound.commands and self._revised(bound.commands[0], plan, ranges)
        in_order, layers, stale = revised or _unbound(plan)
        for at in with_progress(sorted(stale), "Compiling shaders"):
            slots = plan.layer_slots[at]
            memories = [None if slot is None else ranges[slot] for slot in slots] + ranges[-2:]
            with LOCK:
                in_order[layers[at]] = bind(
                    self._gpu, plan.recordings[at], memories, steps[at].title
                )
        made = Commands(plan, memory, ranges, in_order, layers)
        bound.commands = [made, *bound.commands[: _MAX_BINDINGS - 1]]
        return made

    def _revised(self, last: Commands, plan: Plan, ranges: list[Any]) -> _Unfinished | None:
        """The commands with the new plan's kernels, uniforms and grids, if it has as many."""
        if last.plan.users is not plan.users:
            return None
        in_order, layers, alike = last.in_order.copy(), last.layers, defaultdict(list)
        moved: set[int] = set()
        for at in itertools.compress(itertools.count(), map(operator.is_not, ranges, last.ranges)):
            if ranges[at] != last.ranges[at]:
                moved.update(plan.users.get(at if at < len(plan.slots) else at - len(ranges), ()))
        stale, recordings, before = layers.keys() & moved, plan.recordings, last.plan.recordings
        for at in layers:
            if recordings[at] is not before[at]:
                alike[id(recordings[at]), id(before[at])].append(at)
        for positions in alike.values():
            old, new = before[positions[0]].dispatches, recordings[positions[0]].dispatches
            if len(old) != len(new):
                return None
            for index, dispatch in enumerate(new):
                places = [layers[at].start + index for at in positions]
                if not self._gpu.revise(in_order, places, old[index], dispatch):
                    stale.update(positions)
        return in_order, layers, stale

    def _compile(self, plan: Plan) -> None:
        dispatches = (x for recording in plan.recordings for x in recording.dispatches)
        kernels, threads = self._gpu.pipelines.missing(dispatches), self._gpu.compiler_threads
        count = 4 * threads  # Ctrl-C waits for so many.
        starts = range(0, len(kernels) - 1, count) if threads > 1 else ()
        for start in with_progress(starts, "Compiling shaders"):
            with LOCK:
                self._gpu.check()
                self._gpu.pipelines.compile_in_parallel(kernels[start : start + count], threads)

    def _push_with_poison(self, bound: Commands, segment: Segment, replayer: Replayer) -> None:
        plan, start = bound.plan, segment.steps[0].index
        dying: list[list[Range]] = [[] for _ in plan.recordings]
        for at, slot in enumerate(plan.slots):
            if slot.buffer is not None and slot.last - start < len(dying) - 1:
                dying[slot.last - start].append(bound.ranges[at])
        for at, dead in enumerate(dying):
            replayer.push(bound.in_order[bound.layers.get(at, slice(0))])
            self._gpu.push([fill for each in dead for fill in self._gpu.fill(each)])


def plan_key(segment: Segment, imports: Mapping[str, Value], bindings: Bindings) -> tuple[Any, ...]:
    shapes = [x.spec or (x.dtype, x.shape) for x in imports.values()]
    values = [key_of(imports[name].host) for name in segment.by_value]
    return hashkey(segment, bindings, *shapes, *values)  # It is hashed once.


def abstract(segment: Segment, name: str, value: Value) -> Value:
    """What a plan may know and keep of an import."""
    if name in segment.by_value:
        return Value(np.array(value.host), value.spec)
    return _without_elements(value.spec or dense_spec(value.dtype, value.shape), bool(value.spec))


@functools.lru_cache(maxsize=64)
def _without_elements(spec: TensorSpec, is_on_device: bool) -> Value:
    """One object for alike imports, which the planner then need not compare."""
    return Value(None, spec) if is_on_device else Value(stand_in(spec.shape, spec.dtype))
