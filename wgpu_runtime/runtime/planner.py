"""Makes the plans of a segment: records each layer, finds the lifetimes, and lays the slots out.

Alike layers share one recording. A plan for new shapes is a revision of an earlier one, in which
only the layers whose inputs changed are recorded again.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from wgpu_runtime.compiler import Program, Segment, Step, StepInput, Use
from wgpu_runtime.dtypes import Array
from wgpu_runtime.gpu import ALIGNMENT, Target
from wgpu_runtime.memory import Request, check_size, plan_layout
from wgpu_runtime.ops import Call, Value
from wgpu_runtime.pytrees import key_of
from wgpu_runtime.runtime.plan import Plan, PlannedLayer, Slot
from wgpu_runtime.runtime.record import (
    InputSpec,
    Recording,
    Signature,
    aliases_of,
    host_inputs,
    input_of,
    record,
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
    """A plan, with all its values and the names of those that it uploads, for a revision."""

    plan: Plan
    values: dict[str, Value]
    uploaded: Mapping[str, int]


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
        self._reads = [[name for _, name, _ in each] for each in self._variable]
        self._forms = [tuple(at for at, *_ in each) for each in self._variable]
        #: The latest of each structure, the newest first.
        self._drafts: list[_Draft] = []
        self._recordings: _Recordings = {}
        #: How many operators ran for the latest plan.
        self.recorded = 0

    def plan(self, imports: Mapping[str, Value], shared: _Recordings | None = None) -> Plan:
        """Imports have no memory here, and only those that are taken by value have elements."""
        self._recordings, self.recorded = {} if shared is None else shared, 0
        for index, base in enumerate(self._drafts):
            if draft := self._revise(base, imports):
                del self._drafts[index]
                break
        else:
            for base in self._drafts[:1]:
                for step, layer in zip(self._segment.steps, base.plan.layers, strict=True):
                    self._recordings[step.call, layer.signature] = layer.recording
            draft = self._walk(imports)
        self._drafts = [draft, *self._drafts[: _MAX_DRAFTS - 1]]
        return draft.plan

    def _inputs(self, position: int, values: Mapping[str, Value]) -> tuple[InputSpec, ...]:
        inputs = self._fixed[position].copy()
        for at, name, use in self._variable[position]:
            inputs[at] = input_of(values[name], use)
        return tuple(inputs)

    def _record(self, step: Step, signature: Signature) -> Recording:
        recording = self._recordings.get(key := (step.call, signature))
        if recording is None:
            self.recorded += 1
            try:
                recording = self._recordings[key] = record(*key, self._target)
            except Step.ERRORS as error:
                raise step.explain(error, host_inputs(signature)) from error.__cause__
        return recording

    def _walk(self, imports: Mapping[str, Value]) -> _Draft:
        """Go through all layers, and find the slots and their lifetimes."""
        segment, bindings = self._segment, self._bindings
        start, end = segment.steps[0].index, segment.steps[-1].index
        values, layers = dict(imports), []
        # The first and last layer and the size of each slot, and how many live names it has.
        lives: list[list[int]] = []
        sizes: list[int] = []
        holders: Counter[int | None] = Counter()
        slot_of: dict[str, int] = {}
        weights: dict[StepInput, int] = {}
        uploaded: dict[str, int] = {}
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
            try:
                inputs = self._inputs(position, values)
            except Step.ERRORS as error:
                raise step.explain(error, ()) from error.__cause__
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
            for nbytes in recording.sizes:
                slots.append(
                    new_slot(nbytes, start if len(slots) in filled else step.index, step.index)
                )
            layers.append(PlannedLayer(signature, recording, tuple(slots)))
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
            layers=(),
            slots=tuple(
                Slot(a, b, None if at in external else 0) for at, (a, b) in enumerate(lives)
            ),
            sizes=(),
            buffer_sizes=(),
            slot_of=MappingProxyType(slot_of),
            imports=MappingProxyType(imported),
            weights=MappingProxyType({slot: argument for argument, slot in weights.items()}),
            outputs=outputs,
            uploads={},
            exports={},
            users=MappingProxyType({slot: tuple(each) for slot, each in users.items()}),
            overwrites_state=False,
        )
        return self._finish(_Draft(plan, values, uploaded), layers, range(len(layers)), sizes)

    def _revise(self, base: _Draft, imports: Mapping[str, Value]) -> _Draft | None:
        """Follow the changes through the layers. None if they would change any lifetime."""
        values, layers = {**base.values, **imports}, list(base.plan.layers)
        by_shape = self._segment.by_shape
        changed = {
            name for name, x in imports.items() if _differs(x, base.values[name], name in by_shape)
        }
        redone, steps, is_untouched = [], self._segment.steps, changed.isdisjoint
        # Alike layers get the very same values from alike layers, so one answer serves them all.
        answers: dict[Hashable, tuple[Signature, Recording, list[bool]]] = {}
        for position, reads in enumerate(self._reads):
            if is_untouched(reads):
                continue
            (former, before, slots), step = layers[position], steps[position]
            key = id(before), self._forms[position], *[id(values[name]) for name in reads]
            if (answer := answers.get(key)) is None:
                signature = Signature(self._inputs(position, values), *former[1:])
                recording = before if signature == former else self._record(step, signature)
                if not recording.has_structure_of(before):
                    return None
                differ = list(map(_differs, recording.results, before.results))
                answer = answers[key] = signature, recording, differ
            signature, recording, differ = answer
            if recording is not before:
                layers[position] = PlannedLayer(signature, recording, slots)
                redone.append(position)
                for name, result, differs in zip(
                    step.layer.outputs, recording.results, differ, strict=True
                ):
                    if differs and name:
                        changed.add(name)
                        values[name] = result
        return self._finish(base._replace(values=values), layers, redone, list(base.plan.sizes))

    def _finish(
        self, draft: _Draft, layers: list[PlannedLayer], new: Sequence[int], sizes: list[int]
    ) -> _Draft:
        """Give the draft's plan these layers, some of them `new`, and room for their tensors."""
        old, values = draft.plan, draft.values
        uploads: dict[int, str | Array] = dict(old.uploads)
        for name, slot in draft.uploaded.items():
            array = values[name].host
            if array.nbytes > self._target.max_span:
                label = f"The tensor {name!r} {array.dtype}{list(array.shape)}"
                check_size(label, array.nbytes, self._target.max_buffer)
            sizes[slot], uploads[slot] = (
                array.nbytes,
                name if name in self._segment.imported else array,
            )
        for position in new:
            _, recording, slots = layers[position]
            if recording.sizes:
                first = slots[-len(recording.sizes)]
                sizes[first : first + len(recording.sizes)] = recording.sizes
                for memory, array in recording.uploads:
                    uploads[slots[memory]] = array
        places, buffer_sizes = old.slots, old.buffer_sizes
        if not old.sizes or any(map(_outgrows, sizes, places)):
            places, buffer_sizes = self._lay_out(places, sizes, old.sizes or sizes)
        updaters = (layers[at] for slot in old.imports for at in old.users.get(slot, ()))
        plan = dataclasses.replace(
            old,
            layers=tuple(layers),
            slots=places,
            sizes=tuple(sizes),
            buffer_sizes=buffer_sizes,
            uploads=MappingProxyType(uploads),
            exports=MappingProxyType({name: values[name] for name in self._segment.exports}),
            overwrites_state=bool(self._bindings.overwritable)
            and any(x.slots[at] in old.imports for x in updaters for at in x.recording.overwritten),
        )
        return draft._replace(plan=plan)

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


def _differs(new: Value, old: Value, by_shape: bool = False) -> bool:
    if (has_other_spec := new.spec != old.spec) or new.host is old.host:
        return has_other_spec
    if by_shape:
        return (new.shape, new.dtype) != (old.shape, old.dtype)
    return key_of(new.host) != key_of(old.host)


def _outgrows(size: int, slot: Slot) -> bool:
    return size > slot.capacity and slot.buffer is not None
