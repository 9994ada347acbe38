"""Makes the plans of a segment: records each layer, finds the lifetimes, and lays the slots out.

Alike layers share one recording. A plan for new shapes is a revision of an earlier one, in which
only the classes of layers whose inputs changed are recorded again.
"""

import contextlib
import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from wgpu_runtime.compiler import Program, Segment, Step, StepInput, Use
from wgpu_runtime.gpu import ALIGNMENT, Target
from wgpu_runtime.memory import Request, check_size, plan_layout
from wgpu_runtime.ops import Call, Value
from wgpu_runtime.pytrees import Identity
from wgpu_runtime.runtime.congruence import Congruence, DivergedError, value_key
from wgpu_runtime.runtime.next_step import guess_next_step
from wgpu_runtime.runtime.plan import Plan, Slot
from wgpu_runtime.runtime.record import (
    InputSpec,
    Recording,
    Signature,
    aliases_of,
    input_of,
    record_step,
)
from wgpu_runtime.runtime.weights import Weights, weight_bytes
from wgpu_runtime.sizes import round_up

#: Operators may switch between a few ways as a length grows, such as for every fourth.
_MAX_DRAFTS = 4
#: A slot that outgrows its room by a small step gets this much, so that it seldom does so again.
_HEADROOM, _SMALL_STEP = 1.5, 1.25

_Recordings = dict[tuple[Call, Signature], Recording]


class Bindings(NamedTuple):
    """How a run meets a segment, apart from shapes."""

    #: For each import: None if it is on the host alone, else the first import in the same memory.
    on_device: tuple[int | None, ...]
    #: The exports that must outlive the plan, and so lie outside its arena. None means all.
    external: frozenset[str] | None = frozenset()
    #: The (input, output) pairs of the worker's state, where it may be written over or appended to.
    overwritable: frozenset[tuple[str, str]] = frozenset()
    growable: frozenset[tuple[str, str]] = frozenset()

    @classmethod
    def of(cls, imports: Mapping[str, Value], external: frozenset[str] | None) -> "Bindings":
        memories = [value.data for value in imports.values()]
        firsts = zip(memories, aliases_of(memories), strict=True)
        return cls(tuple([None if memory is None else at for memory, at in firsts]), external)


class _Draft(NamedTuple):
    """The latest plan of one structure, with what its revision needs."""

    plan: Plan
    #: The slots of the host's values that it uploads.
    uploaded: Mapping[str, int]
    #: The position of each layer that allocates, and the slots of that.
    allocating: Sequence[tuple[int, slice]]
    #: By name, until the first revision finds the `congruence`. From then on by class.
    values: dict[Any, Value]
    congruence: Congruence | None = None
    #: The capacity of each slot.
    rooms: Sequence[int] = ()

    def value_of(self, name: str) -> Value:
        return self.values[self.congruence.class_of[name] if self.congruence else name]


class Planner:
    def __init__(
        self,
        program: Program,
        segment: Segment,
        bindings: Bindings,
        target: Target,
        weights: Weights,
    ) -> None:
        self._segment, self._bindings, self._target = segment, bindings, target
        #: For each step: its inputs, as far as they are constants, and the position of each other.
        self._fixed: list[list[InputSpec]] = []
        self._variable: list[list[tuple[int, str, Use]]] = []
        self._weights: list[list[tuple[int, StepInput, int]]] = []
        for step in segment.steps:
            self._fixed.append([None] * len(step.arguments))
            self._variable.append([])
            self._weights.append([])
            for at, argument in enumerate(step.arguments):
                if argument and (constant := program.constants.get(argument.name)):
                    self._fixed[-1][at] = weights.input(argument, constant)
                    if argument.use is Use.DEVICE:
                        nbytes = weight_bytes(argument, constant)
                        if nbytes > target.max_buffer:
                            check_size(f"The weight {argument.name!r}", nbytes, target.max_buffer)
                        self._weights[-1].append((at, argument, nbytes))
                elif argument:
                    self._variable[-1].append((at, *argument[:2]))
        #: The latest of each structure, the newest first.
        self._drafts: list[_Draft] = []
        #: Of the latest congruence, which each later one refines.
        self._class_of: Mapping[str, int] = {}
        self._recordings: _Recordings = {}
        #: The imports of the last two plans, and what `plan_ahead` made of them.
        self._history: tuple[Mapping[str, Value], Mapping[str, Value]] = {}, {}
        self._ahead: dict[Hashable, _Draft | None] = {}
        #: How many operators ran for the latest plan, if it was no revision.
        self.recorded = 0

    def plan(self, imports: Mapping[str, Value], shared: _Recordings | None = None) -> Plan:
        """Imports have no memory here, and only those that are taken by value have elements."""
        self._recordings, self.recorded = {} if shared is None else shared, 0
        self._history = self._history[1], imports
        draft, ahead, self._ahead = None, self._ahead, {}
        for index, base in enumerate(self._drafts):
            base = self._drafts[index] = base if base.congruence else self._classified(base)
            try:
                draft = ahead.get(self._key(base, imports)) if ahead else None
                draft = draft or self._revise(base, imports)
            except DivergedError:
                del self._drafts[index]  # A new walk replaces it, and gets finer classes.
                break
            if draft:
                del self._drafts[index]
                break
        if draft is None:
            for base in self._drafts[:1]:
                for step, recording in zip(self._segment.steps, base.plan.recordings, strict=True):
                    self._recordings[step.call, recording.signature] = recording
            draft = self._walk(imports)
        self._drafts = [draft, *self._drafts[: _MAX_DRAFTS - 1]]
        return draft.plan

    def plan_ahead(self) -> None:
        """Revise the latest plan for the likely next step of a worker with state.

        Only that very step uses the revision, so a wrong guess changes nothing. Nor does a `plan`
        on another thread meanwhile, or an error, which the real step will meet again.
        """
        with contextlib.suppress(Exception):
            base, pairs = self._drafts[0], self._bindings.overwritable
            state = {x: base.plan.exports[y] for x, y in pairs if y in base.plan.exports}
            imports = base.congruence and guess_next_step(self._segment, *self._history, state)
            if imports:
                self._ahead = {self._key(base, imports): self._revise(base, imports)}

    def _key(self, base: _Draft, imports: Mapping[str, Value]) -> Hashable:
        by_shape = self._segment.by_shape
        return Identity(base.plan), *[value_key(x, name in by_shape) for name, x in imports.items()]

    def _classified(self, draft: _Draft) -> _Draft:
        congruence = Congruence(
            self._segment,
            self._variable,
            draft.values,
            draft.plan.recordings,
            self._class_of,
            self._target,
        )
        self._class_of = congruence.class_of
        values = {self._class_of[name]: value for name, value in draft.values.items()}
        return draft._replace(values=values, congruence=congruence)

    def _inputs(self, position: int, values: Mapping[str, Value]) -> tuple[InputSpec, ...]:
        inputs = self._fixed[position].copy()
        try:
            for at, name, use in self._variable[position]:
                inputs[at] = input_of(values[name], use)
        except Step.ERRORS as error:
            raise self._segment.steps[position].explain(error, ()) from error.__cause__
        return tuple(inputs)

    def _record(self, step: Step, signature: Signature) -> Recording:
        recording = self._recordings.get(key := (step.call, signature))
        if recording is None:
            self.recorded += 1
            recording = self._recordings[key] = record_step(step, self._target, signature)
        return recording

    def _walk(self, imports: Mapping[str, Value]) -> _Draft:
        """Go through all layers, and find the slots and their lifetimes."""
        segment, bindings = self._segment, self._bindings
        start, end = segment.steps[0].index, segment.steps[-1].index
        values, recordings, layer_slots = dict(imports), [], []
        # The first and last layer and the size of each slot, and how many live names it has.
        lives: list[list[int]] = []
        sizes: list[int] = []
        holders: Counter[int | None] = Counter()
        slot_of: dict[str, int] = {}
        weights: dict[StepInput, int] = {}
        uploaded: dict[str, int] = {}
        allocating: list[tuple[int, slice]] = []
        users: dict[Any, list[int]] = defaultdict(list)

        def new_slot(nbytes: int, first: int, last: int) -> int:
            lives.append([first, last])
            sizes.append(nbytes)
            return len(sizes) - 1

        for at, (name, first) in enumerate(zip(segment.imports, bindings.on_device, strict=True)):
            if first is not None:
                is_new = first == at
                slot_of[name] = (
                    new_slot(0, start, start) if is_new else slot_of[segment.imports[first]]
                )
                holders[slot_of[name]] += 1
        imported = {slot: name for name, slot in slot_of.items()}
        for position, step in enumerate(segment.steps):
            inputs = self._inputs(position, values)
            slots: list[int | None] = [None] * len(inputs)
            reads = [(at, name) for at, name, use in self._variable[position] if use is Use.DEVICE]
            for at, name in reads:
                if name not in slot_of:
                    # All uploads come before the first dispatch, so that a run is one batch.
                    slot_of[name] = uploaded[name] = new_slot(0, start, step.index)
                    holders[slot_of[name]] += 1
                slots[at] = slot_of[name]
            aliases, overwritable, growable = aliases_of(slots), [], []
            dying = set(step.dying)
            for at, name in reads:
                pairs = {(name, x) for x in step.layer.outputs} if slots[at] in imported else None
                is_alone = holders[slots[at]] == 1 and aliases[at] == at and not inputs[at].readonly  # type: ignore[union-attr]
                if is_alone and name in dying and (not pairs or pairs & bindings.overwritable):
                    overwritable.append(at)
                if pairs and pairs & bindings.growable and aliases[at] == at:
                    growable.append(at)
            signature = Signature(inputs, aliases, tuple(overwritable), tuple(growable))
            recording = self._record(step, signature)
            for at, argument, nbytes in self._weights[position]:
                slots[at] = weights[argument] = (
                    weights[argument] if argument in weights else new_slot(nbytes, start, end)
                )
            filled = dict(recording.uploads)
            if recording.sizes:
                allocating.append((position, slice(len(sizes), len(sizes) + len(recording.sizes))))
            for nbytes in recording.sizes:
                slots.append(
                    new_slot(nbytes, start if len(slots) in filled else step.index, step.index)
                )
            recordings.append(recording)
            layer_slots.append(tuple(slots))
            for used in {*slots, *recording.run_memories} - {None}:
                users[used].append(position)
            for name, result, memory in zip(
                step.layer.outputs, recording.results, recording.memories, strict=True
            ):
                if name:
                    values[name] = result
                    if memory is not None:
                        slot_of[name] = slots[memory]  # type: ignore[assignment]
                        holders[slots[memory]] += 1
            for name in filter(slot_of.__contains__, step.dying):
                holders[slot_of[name]] -= 1
                lives[slot_of[name]][1] = step.index
        for slot, count in holders.items():
            if count and slot is not None:
                lives[slot][1] = end
        outlive = set(segment.exports) if bindings.external is None else bindings.external
        exported = (slot_of[x] for x in segment.exports if values[x].spec and x in outlive)
        outputs = tuple(slot for slot in dict.fromkeys(exported) if slot not in imported)
        external = {*imported, *weights.values(), *outputs}
        plan = Plan(
            recordings=tuple(recordings),
            layer_slots=tuple(layer_slots),
            slots=tuple(
                Slot(a, b, None if at in external else 0) for at, (a, b) in enumerate(lives)
            ),
            sizes=tuple(sizes),
            buffer_sizes=(),
            tight_bytes=0,
            slot_of=MappingProxyType(slot_of),
            imports=MappingProxyType(imported),
            weights=MappingProxyType({slot: argument for argument, slot in weights.items()}),
            outputs=outputs,
            uploads={},
            exports={},
            users=MappingProxyType({slot: tuple(each) for slot, each in users.items()}),
            overwrites_state=any(
                slots[at] in imported
                for recording, slots in zip(recordings, layer_slots, strict=True)
                for at in recording.overwritten
            ),
        )
        return self._finish(_Draft(plan, uploaded, allocating, values), plan.recordings)

    def _revise(self, draft: _Draft, imports: Mapping[str, Value]) -> _Draft | None:
        assert draft.congruence is not None
        followed = draft.congruence.follow(imports, draft.values, draft.plan.recordings)
        return followed and self._finish(draft._replace(values=followed[0]), followed[1])

    def _finish(self, draft: _Draft, recordings: tuple[Recording, ...]) -> _Draft:
        """Give the draft's plan these recordings, and room for their tensors."""
        old = draft.plan
        sizes, uploads = list(old.sizes), dict(old.uploads)
        for name, slot in draft.uploaded.items():
            array = draft.value_of(name).host
            if array.nbytes > self._target.max_span:
                label = f"The tensor {name!r} {array.dtype}{list(array.shape)}"
                check_size(label, array.nbytes, self._target.max_buffer)
            sizes[slot] = array.nbytes
            uploads[slot] = name if name in self._segment.imported else array
        for position, slots in draft.allocating:
            recording = recordings[position]
            sizes[slots] = recording.sizes
            for memory, array in recording.uploads:
                uploads[old.layer_slots[position][memory]] = array
        places, buffer_sizes, rooms = old.slots, old.buffer_sizes, draft.rooms
        overflows = any(map(operator.gt, itertools.compress(sizes, rooms), filter(None, rooms)))
        if overflows or not rooms:
            places, buffer_sizes = self._lay_out(places, sizes, old.sizes)
            rooms = [slot.capacity for slot in places]
        used = sum(itertools.compress(sizes, rooms))
        plan = old._replace(
            recordings=recordings,
            slots=places,
            sizes=tuple(sizes),
            buffer_sizes=buffer_sizes,
            tight_bytes=sum(buffer_sizes) * used / (1 + sum(rooms)),
            uploads=MappingProxyType(uploads),
            exports=MappingProxyType({x: draft.value_of(x) for x in self._segment.exports}),
        )
        return draft._replace(plan=plan, rooms=rooms)

    def _lay_out(
        self, slots: Sequence[Slot], sizes: Sequence[int], before: Sequence[int]
    ) -> tuple[tuple[Slot, ...], tuple[int, ...]]:
        start, limit = self._segment.steps[0].index, self._target.max_binding
        requests = {}
        for at, (slot, size, was) in enumerate(zip(slots, sizes, before, strict=True)):
            if slot.buffer is not None:
                if was < size <= was * _SMALL_STEP:
                    size = max(size, min(int(was * _HEADROOM), limit))
                room = round_up(size or 1, ALIGNMENT)
                requests[at] = Request(room, slot.first - start, slot.last - start)
        layout = plan_layout(list(requests.values()), limit, ALIGNMENT)
        placed = list(slots)
        for (at, request), placement in zip(requests.items(), layout.placements, strict=True):
            placed[at] = Slot(*slots[at][:2], *placement, request.nbytes)
        return tuple(placed), layout.buffer_sizes
