"""Goes through a program as a run would, with its plans and its control flow but no device."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from wgpu_runtime.compiler import Program, Segment, Step, StepInput, Use
from wgpu_runtime.dtypes import BOOL, STORABLE, UINT8, Array, stand_in
from wgpu_runtime.errors import Error, OutOfMemoryError, UnsupportedError
from wgpu_runtime.gpu import Target
from wgpu_runtime.graph import (
    Model,
)
from wgpu_runtime.memory import size_class
from wgpu_runtime.ops import Body, Call, Runner, TensorSpec, Value, dense_spec
from wgpu_runtime.profiling.lifetimes import Life, tensor_rows, title_of
from wgpu_runtime.profiling.modules import nodes_of
from wgpu_runtime.profiling.timeline import Timeline
from wgpu_runtime.profiling.trace import Trace
from wgpu_runtime.profiling.weights import weight_rows
from wgpu_runtime.runtime import (
    SPILLING_NOTE,
    Bindings,
    BoundPlan,
    DependsOnDataError,
    Ends,
    Plan,
    Planner,
    Schedule,
    Search,
    Signature,
    Weights,
    aliases_of,
    as_spilled,
    beside_arena,
    infer_results,
    record,
)

#: Beyond this many layers, loops are no longer followed round by round.
_MOST_STAGES = 20_000
#: The buffer of a life that is in the pool, until `trace` gives it one.
_POOLED = -1


class DryRun:
    """A device value has a `Life` for its memory.

    `conditions` has those that only data decides, and gains a True for each that it lacks. If it
    is None, nothing is assumed, no body is entered and nothing is cut to fit.
    """

    def __init__(
        self,
        model: Model,
        program: Program,
        target: Target,
        conditions: dict[str, bool] | None,
        budget: float = math.inf,
        spills: bool = False,
    ) -> None:
        self.model, self.program, self.target, self.conditions = model, program, target, conditions
        self.values: dict[str, Value] = {}
        self.timeline, self.notes = Timeline(), dict[str, None]()
        self.timeline.nodes, self._spills = nodes_of(model), spills
        if spills:
            self.notes[SPILLING_NOTE] = None
        self._weights, self._lives = Weights(), list[Life]()
        self._arena: list[int] = []
        self._budget, self._is_fitted = budget, spills
        #: The bytes of activations and of weights, in the segment or stretch that takes most.
        self._peak = 0, 0
        self._planners: dict[Hashable, Planner] = {}
        #: The host arrays whose elements are made up, by id.
        self._unknown: dict[int, Array] = {}

    @property
    def now(self) -> int:
        return len(self.timeline) - 1

    def run(self, inputs: Mapping[str, Array]) -> None:
        self.values.update((name, self._made_up(array)) for name, array in inputs.items())
        self.walk(self.program, self.values)

    def walk(self, program: Program, values: dict[str, Value]) -> None:
        for segment in program.segments:
            if segment.recordable:
                self._replay(program, segment, values)
            else:
                self._run_directly(program, segment, values)

    def get(self, program: Program, values: Mapping[str, Value], name: str) -> Value:
        if name in program.weights:
            spec = self._weights.value(StepInput(name, Use.DEVICE), program.constants[name]).spec
            return Value(None, spec, Life((), UINT8, 0, _POOLED, 0, 0, program))
        if name in values:
            return values[name]
        return Value(program.constants[name].array() if name in program.constants else None)

    def is_known(self, value: Value) -> bool:
        return value.on_host and id(value.host) not in self._unknown

    def assume(self, name: str) -> bool:
        """The value of a condition."""
        assert self.conditions is not None
        value = self.conditions.setdefault(name, True)
        note = f"The condition {name!r} depends on the inputs' values. Planned for {value}, which"
        self.notes[f"{note} needs at least as much memory."] = None
        return value

    def allocate(self, nbytes: int, first: int, buffer: int = _POOLED, offset: int = 0) -> Life:
        self._lives.append(Life((), UINT8, nbytes, buffer, offset, first, self.program, first))
        return self._lives[-1]

    def hold(self, values: Iterable[Value]) -> None:
        """They live at least until now."""
        for value in values:
            self.hold(value.items or ())
            if value.data is not None:
                value.data.last = self.now

    def _made_up(self, array: Array) -> Value:
        self._unknown[id(array)] = array
        return Value(array)

    def _replay(self, program: Program, segment: Segment, values: dict[str, Value]) -> None:
        imports = {name: self.get(program, values, name) for name in segment.imports}
        for name in sorted(x for x in segment.by_value if not self.is_known(imports[x])):
            value = imports[name]
            if self.conditions is None or value.dtype != BOOL or np.prod(value.shape) != 1:
                raise DependsOnDataError.at(name)
            imports[name] = value._replace(host=np.full(value.shape, self.assume(name)))
        is_last = segment is self.program.segments[-1]
        ends = Ends(program.output_set if program is self.program else frozenset())
        if self._spills:
            ends = Ends(spilled=frozenset(segment.exports))
            imports = {name: as_spilled(x) for name, x in imports.items()}
        bindings = Bindings.of(imports, frozenset() if is_last and not self._spills else None)
        taken = sum(life.nbytes for life in {x.data for x in imports.values() if x.data})
        plain: int | Error
        try:
            if (segment, bindings) not in self._planners:
                planner = Planner(program, segment, bindings, self.target, self._weights)
                self._planners[segment, bindings] = planner
            plan = self._planners[segment, bindings].plan(imports)
            weights = sum(BoundPlan(program, segment, plan).weights.values())
            plain = weights + sum(plan.buffer_sizes) + beside_arena(plan, ends)
            if taken + plain <= self._budget:
                self._peak = max(self._peak, (taken + sum(plan.buffer_sizes), weights), key=sum)
                return values.update(self._follow_plan(plan, segment, imports))
        except (OutOfMemoryError, UnsupportedError) as error:
            if self.conditions is None:
                raise
            plain = error
        search = Search(program, segment, imports, ends, self.target, plain)
        schedule = search.schedule(self._budget, taken, is_last)
        weights = sum(schedule.weights.values())
        self._peak = max(self._peak, (taken + schedule.need - weights, weights), key=sum)
        self._follow_schedule(schedule, values)

    def _follow_schedule(self, schedule: Schedule, values: dict[str, Value]) -> None:
        self._is_fitted = True
        self.notes.update(dict.fromkeys(schedule.notes()))
        flow = schedule.flow
        values.update(flow.static)
        for stretch in schedule.stretches:
            for name in (exports := flow.exports(stretch.span)):
                spec = flow.specs[name]
                values[name] = self._made_up(stand_in(spec.shape, spec.dtype))
                if name in schedule.residence.tensors:
                    values[name] = self._new(name, spec)
            for piece, feeds, _ in stretch.tiles:
                parts = {
                    name: self._new(name, x.spec) if x.spec else x
                    for name, x in piece.imports.items()
                }
                self._follow_plan(piece.bound.plan, piece.segments[0], parts)
                self.hold(
                    values[x] for x in (*exports, *(x.name for x in feeds.values())) if x in values
                )

    def _new(self, name: str, spec: TensorSpec) -> Value:
        life = self.allocate(spec.capacity * spec.dtype.itemsize, self.now + 1)
        life.name(name, spec.dtype, spec.shape, self.now + 1)
        return Value(None, spec, life)

    def _follow_plan(
        self, plan: Plan, segment: Segment, imports: Mapping[str, Value]
    ) -> dict[str, Value]:
        columns = itertools.zip_longest(self._arena, plan.buffer_sizes, fillvalue=0)
        self._arena = list(map(max, columns))
        lives = {slot: imports[name].data for slot, name in plan.imports.items()}
        for at, slot in enumerate(plan.slots):
            if slot.buffer is not None or at in plan.outputs:
                buffer = _POOLED if slot.buffer is None else slot.buffer
                lives[at] = self.allocate(plan.sizes[at], self.now + 1, buffer, slot.offset)
        ends = {step.index: self._follow(step, plan, lives, segment) for step in segment.steps}
        for at, life in lives.items():
            life.last = ends[plan.slots[at].last]
        return {
            name: x._replace(data=x.spec and lives[plan.slot_of[name]])
            for name, x in plan.exports.items()
        }

    def _follow(self, step: Step, plan: Plan, lives: Mapping[int, Life], segment: Segment) -> int:
        """Add a planned step's stages, and describe its tensors. Returns the last stage."""
        recording, slots = plan.layer(step.index - segment.steps[0].index)
        self.timeline.begin(step)
        specs = recording.signature.inputs
        for argument, spec, slot in zip(step.arguments, specs, slots, strict=False):
            if argument and isinstance(spec, TensorSpec) and slot in plan.uploads:
                lives[slot].name(argument.name, spec.dtype, spec.shape, self.now)
        made = list(zip(slots[recording.inputs :], recording.allocations, strict=True))
        for part, dispatches, allocations in recording.stretches():
            if part.marker is not None:
                self.timeline.begin(part.marker)
            self.timeline[-1].dispatches += recording.dispatches[dispatches]
            for slot, layout in made[allocations]:
                lives[slot].name("", *layout, self.now)
                if slot not in plan.uploads:
                    lives[slot].first = self.now
            for name, spec, memory in part.values:
                if life := lives.get(slots[memory]):
                    life.name(name, spec.dtype, spec.shape, self.now)
        for name, result in zip(step.layer.outputs, recording.results, strict=True):
            self.timeline[-1].gives(name)
            if name and result.spec and (life := lives.get(plan.slot_of[name])):
                life.name(name, result.dtype, result.shape, self.now)
        return self.now

    def _run_directly(self, program: Program, segment: Segment, values: dict[str, Value]) -> None:
        (step,), layer = segment.steps, segment.steps[0].layer
        self.timeline.begin(step)
        results, stages, lives = None, len(self.timeline), len(self._lives)
        if step.control and self.conditions is not None:
            runner = _Runner(self, step)
            inputs = [self.get(program, values, x) if x else None for x in layer.inputs]
            bodies = {key: _Body(runner, x, program, values) for key, x in step.bodies.items()}
            try:
                given = step.control.run(runner, *inputs, **{**layer.attributes, **bodies})
                results = dict(zip(layer.outputs, _listed(given), strict=False))
            except DependsOnDataError:
                del self.timeline[stages:], self._lives[lives:]
                for life in self._lives:
                    life.names = [x for x in life.names if x.first < stages]
                self.notes[f"What {layer.name!r} does inside is not in the plan."] = None
            except Step.ERRORS as error:
                raise step.explain(error, ()) from error.__cause__
        if results is None:
            arrays = infer_results(self.model, program, segment, values)
            results = {name: self._made_up(array) for name, array in arrays.items()}
        values.update(results)
        self.hold([*results.values(), *(values[x] for x in segment.imports if x in values)])
        for name, value in results.items():
            self.timeline[-1].gives(name)
            if name and value.data is not None:
                value.data.name(name, value.dtype, value.shape, self.now)

    def trace(self) -> Trace:
        for life in self._lives:
            life.released_by = "the end of its last reader" if life.names else "its layer's end"
        for name in self.program.output_set & self.values.keys():
            if life := self.values[name].data:
                life.last = life.released_by = None
        sizes = self._arena + _place_in_pool(self._lives, len(self._arena))
        layers = [stage.row() for stage in self.timeline]
        weights = weight_rows(self.model, self.program, [x.step for x in self.timeline])
        tensors = tensor_rows(layers, self._lives, {at: at for at in range(len(sizes))})
        weight_bytes, title = sum(weight.nbytes for weight in weights), title_of(self.model)
        peak = sum(sizes)
        if self._is_fitted:  # Buffers and weights then make way for each other.
            peak, weight_bytes = self._peak
        trace = Trace(layers, tensors, sizes, weight_bytes, peak_bytes=peak, title=title)
        trace.weights, trace.notes = tuple(weights), tuple(self.notes)
        trace._details["kind"] = "plan"
        return trace


def _listed(given: Value | list[Value]) -> list[Value]:
    return [given] if isinstance(given, Value) else given


def _place_in_pool(lives: Sequence[Life], first_buffer: int) -> list[int]:
    """Give each pooled life a buffer, reusing those of its size class. Returns their sizes."""
    sizes: list[int] = []
    taken = defaultdict[int, list[tuple[float, int]]](list)
    for life in sorted((x for x in lives if x.buffer == _POOLED), key=lambda x: x.first):
        heap = taken[size := size_class(life.nbytes)]
        if heap and heap[0][0] < life.first:
            life.buffer = heapq.heappop(heap)[1]
        else:
            life.buffer = first_buffer + len(sizes)
            sizes.append(size)
        heapq.heappush(heap, (np.inf if life.last is None else life.last, life.buffer))
    return sizes


class _Runner(Runner):
    def __init__(self, run: DryRun, step: Step) -> None:
        self.layer, self.run, self.rounds = step.layer, run, 0

    def call(self, call: Call, *values: Value) -> list[Value]:
        run, values = self.run, tuple(map(self.place, values))
        memories: list[Any] = [value.data for value in values]
        signature = Signature(tuple(value.spec for value in values), aliases_of(memories))
        recording = record(call, signature, run.target)
        run.hold(values)
        run.timeline[-1].dispatches += recording.dispatches
        for nbytes, layout in zip(recording.sizes, recording.allocations, strict=True):
            memories.append(run.allocate(nbytes, run.now))
            memories[-1].name("", *layout, run.now)
        pairs = zip(recording.results, recording.memories, strict=True)
        return [x if at is None else x._replace(data=memories[at]) for x, at in pairs]

    def read(self, value: Value) -> Array:
        if not self.run.is_known(value):
            raise DependsOnDataError.at(next(filter(None, self.layer.outputs), self.layer.name))
        return value.host

    def scalar(self, value: Value, what: str) -> int:
        layer = self.layer
        if self.run.is_known(value) or layer.op_type not in ("If", "Loop"):
            return super().scalar(value, what)
        if layer.op_type == "If":
            return self.run.assume(layer.inputs[0])
        note = f"The rounds of {layer.name!r} depend on the inputs' values. Planned for one."
        self.run.notes[note] = None
        return int(not self.rounds)

    def place(self, value: Value) -> Value:
        if value.spec or value.dtype not in STORABLE:
            return value
        life = self.run.allocate(value.host.nbytes, self.run.now)
        life.name("", value.dtype, value.shape, self.run.now)
        return Value(value.host, dense_spec(value.dtype, value.shape), life)


class _Body(Body):
    def __init__(
        self, runner: _Runner, program: Program, outer: Program, values: dict[str, Value]
    ) -> None:
        self.inputs, self.outputs = program.parameters, program.results
        self._runner, self._program, self._outer = runner, program, (outer, values)

    def __call__(self, *arguments: Value) -> list[Value]:
        run, program, (_, outer) = self._runner.run, self._program, self._outer
        if self._runner.rounds and run.now > _MOST_STAGES:
            raise DependsOnDataError.at(self._runner.layer.name)
        self._runner.rounds += 1
        values = {info.name: x for info, x in zip(self.inputs, arguments, strict=True)}
        for name, value in values.items():
            if value.data is not None:
                value.data.name(name, value.dtype, value.shape, run.now + 1)
        for name in program.captures:
            values[name] = value = run.get(*self._outer, name)
            if name in program.device_reads and not value.spec:
                outer[name] = values[name] = self._runner.place(value)
                values[name].data.name(name, value.dtype, value.shape, run.now)
        run.walk(program, values)
        run.timeline.begin(program)
        results = [run.get(program, values, name) for name in program.outputs]
        run.hold([*results, *arguments])
        return results
