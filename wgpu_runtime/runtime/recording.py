"""Records a segment on tensors that have no place yet, and plans their places.

Alike steps share one recipe. A plan for new shapes is made from an earlier one, by recording only
the steps whose inputs changed.
"""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from wgpu_runtime.compiler.program import Program, Segment
from wgpu_runtime.dtypes import Array
from wgpu_runtime.gpu.target import ALIGNMENT, Target
from wgpu_runtime.memory.allocator import TensorAllocator
from wgpu_runtime.memory.planner import Request, Rooms
from wgpu_runtime.runtime.machine import RunState
from wgpu_runtime.runtime.plans import Alias, Plan, Slot, Wiring
from wgpu_runtime.runtime.recipes import Recipe, Setting, Work, record_step
from wgpu_runtime.runtime.signatures import Known, Signature, content_of, repeats, signature_of
from wgpu_runtime.runtime.weights import Weights

__all__ = ["Alias", "Plan", "Recorder", "Slot", "known_imports", "record"]

#: Operators may switch between a few ways as a length grows, such as for every fourth.
_MAX_DRAFTS = 4


class _Case(NamedTuple):
    """A step among its neighbours: what stays the same while only shapes change."""

    #: Of its kind with this `sharing`, which is as in `record_step`.
    number: int
    sharing: tuple[tuple[int, bool], ...]


class _Entry(NamedTuple):
    """How a step was recorded."""

    case: _Case
    inputs: list[Known]
    key: object
    recipe: Recipe


class _Draft(NamedTuple):
    """A plan, with what it takes to revise it."""

    plan: Plan
    imports: Mapping[str, Known]
    entries: list[_Entry]


class Recorder:
    """Makes the plans of one segment."""

    def __init__(
        self, program: Program, segment: Segment, target: Target, weights: Weights
    ) -> None:
        self._segment = segment
        self._imports = frozenset(segment.imports)
        exports = frozenset(segment.exports)
        self._setting = Setting(program, exports, target, weights, TensorAllocator())
        kinds: dict[object, int] = {}
        self._signatures = [
            signature._replace(kind=kinds.setdefault(signature.kind, len(kinds)))
            for signature in (signature_of(x, program, exports, weights) for x in segment.steps)
        ]
        self._cases: dict[object, _Case] = {}
        #: The latest of each structure, the newest first.
        self._drafts: list[_Draft] = []
        #: Of the latest plan: how many steps were looked at, and how many ran their operator.
        self.visited = self.recorded = 0

    def record(self, imports: Mapping[str, Known], state: RunState) -> Plan:
        self.visited = self.recorded = 0
        recipes: dict[object, Recipe] = {}
        for index, base in enumerate(self._drafts):
            if draft := self._revise(base, imports, state, recipes):
                del self._drafts[index]
                break
        else:
            for base in self._drafts[:1]:
                for signature, entry in zip(self._signatures, base.entries, strict=True):
                    _remember(recipes, signature, entry.key, entry.recipe)
            draft = self._walk(imports, state, recipes)
        self._drafts = [draft, *self._drafts[: _MAX_DRAFTS - 1]]
        return draft.plan

    def _entry(
        self,
        signature: Signature,
        case: _Case,
        inputs: list[Known],
        state: RunState,
        recipes: dict[object, Recipe],
        before: _Entry | None = None,
    ) -> _Entry:
        self.visited += 1
        # A step that reads an uploaded value on the device alone does not depend on its elements.
        pairs = zip(inputs, signature.by_value, strict=True)
        key = case.number, *[x[:2] if by_value or not x.form else x.form for x, by_value in pairs]
        if before is not None and key == before.key:
            return _Entry(case, inputs, key, before.recipe)
        recipe = recipes.get(key) or recipes.get((signature.step, key))
        if recipe is None:
            self.recorded += 1
            recipe = record_step(self._setting, state, signature, inputs, case.sharing)
            _remember(recipes, signature, key, recipe)
        return _Entry(case, inputs, key, recipe)

    def _walk(
        self, imports: Mapping[str, Known], state: RunState, recipes: dict[object, Recipe]
    ) -> _Draft:
        """Go through all steps, and find the lifetimes."""
        start, end = self._segment.steps[0].index, self._segment.steps[-1].index
        values = dict(imports)
        # Where the live values on the device are, and how many of them each place has.
        places: dict[str, Any] = {}
        holders: Counter[Any] = Counter()
        entries, wirings = [], []
        sizes: list[int] = []
        firsts: list[int] = []
        lasts: list[int] = []
        feeds: dict[int, str | Array] = {}
        for signature in self._signatures:
            index, given = signature.step.index, [places.get(name) for name in signature.reads]
            inputs = [values[name] for name in signature.reads]
            case = self._case(signature, given, holders)
            entries.append(entry := self._entry(signature, case, inputs, state, recipes))
            recipe, made = entry.recipe, range(len(sizes), len(sizes) + len(entry.recipe.sizes))
            wiring = Wiring(signature, (*given, *signature.weights, *made), made.start)
            wirings.append(wiring)
            self._add_feeds(feeds, wiring, recipe.work)
            sizes += recipe.sizes
            # All uploads happen before the first launch, so that a run is one stream of commands.
            firsts += [start if slot in feeds else index for slot in made]
            lasts += [index] * len(made)
            for position, result, at in zip(
                recipe.positions, recipe.results, recipe.places, strict=True
            ):
                name = signature.names[position]
                values[name] = result
                if at is not None:
                    places[name] = wiring.places[at] if type(at) is int else at
                    holders[places[name]] += 1
            for name in signature.step.dying:
                holders[place := places.pop(name, None)] -= 1
                if type(place) is int:
                    lasts[place] = index
        for place in places.values():
            if type(place) is int:
                lasts[place] = end
        works = [entry.recipe.work for entry in entries]
        lifetimes = list(zip(firsts, lasts, strict=True))
        rooms = Rooms.tight(self._requests(sizes, lifetimes), self._limit, ALIGNMENT)
        flags = any(work.reports_faults for work in works), any(work.is_random for work in works)
        plan = Plan(wirings, works, lifetimes, sizes, rooms, feeds, {}, {}, *flags)
        for name in self._segment.exports:
            _export(plan, name, values[name], places.get(name))
        return _Draft(plan, imports, entries)

    def _case(self, signature: Signature, given: list[Any], holders: Counter[Any]) -> _Case:
        own = Counter(given)
        has_others = [type(place) is int and holders[place] > own[place] for place in given]
        sharing = tuple(zip(repeats(given), has_others, strict=True))
        return self._cases.setdefault((signature.kind, sharing), _Case(len(self._cases), sharing))

    def _revise(
        self,
        base: _Draft,
        imports: Mapping[str, Known],
        state: RunState,
        recipes: dict[object, Recipe],
    ) -> _Draft | None:
        """Follow the changes through the steps. None if they would change any lifetime."""
        old = base.plan
        changed = {name: x for name, x in imports.items() if x[:2] != base.imports[name][:2]}
        is_untouched = changed.keys().isdisjoint
        entries, works, sizes, feeds = [*base.entries], [*old.works], [*old.sizes], {**old.feeds}
        redone = []
        for index, signature in enumerate(self._signatures):
            if is_untouched(signature.reads):
                continue
            before = entries[index]
            inputs = list(map(changed.get, signature.reads, before.inputs))
            entries[index] = self._entry(signature, before.case, inputs, state, recipes, before)
            recipe, former = entries[index].recipe, before.recipe
            if recipe is not former:
                if recipe.structure != former.structure:
                    return None
                wiring, works[index] = old.wiring[index], recipe.work
                sizes[wiring.first_slot : wiring.first_slot + len(recipe.sizes)] = recipe.sizes
                self._add_feeds(feeds, wiring, recipe.work)
                redone.append(index)
            for position, result, was in zip(
                recipe.positions, recipe.results, former.results, strict=True
            ):
                if result[:2] != was[:2]:
                    changed[signature.names[position]] = result
        rooms = old.rooms
        if not rooms.suit(sizes):
            requests = self._requests(sizes, old.lifetimes)
            rooms = rooms.grown(requests, old.sizes, self._limit, ALIGNMENT)
        plan = dataclasses.replace(
            old, works=works, sizes=sizes, rooms=rooms, feeds=feeds, bound_steps=None, bound=None
        )
        plan.results, plan.host_exports = {**old.results}, {**old.host_exports}
        for name in self._setting.exports.intersection(changed):
            _export(plan, name, changed[name], old.results.get(name, (None,))[0])
        if rooms is old.rooms and old.bound_steps is not None:
            plan.bound_steps = old.bound_steps.without(redone)
        return _Draft(plan, imports, entries)

    def _add_feeds(self, feeds: dict[int, str | Array], wiring: Wiring, work: Work) -> None:
        if work.uploads:
            own = work.names_in(wiring.signature)
            for operand, (name, array) in work.uploads.items():
                source = own.get(name, name)
                feeds[wiring.places[operand]] = source if source in self._imports else array

    @property
    def _limit(self) -> int:
        return self._setting.target.max_binding

    def _requests(self, sizes: list[int], lifetimes: Sequence[tuple[int, int]]) -> list[Request]:
        start = self._segment.steps[0].index
        pairs = zip(sizes, lifetimes, strict=True)
        return [Request(size, first - start, last - start) for size, (first, last) in pairs]


def _remember(
    recipes: dict[object, Recipe], signature: Signature, key: object, recipe: Recipe
) -> None:
    recipes[(signature.step, key) if recipe.is_personal else key] = recipe


def _export(plan: Plan, name: str, value: Known, slot: int | None) -> None:
    if value.content is not None:
        plan.host_exports[name] = value.host
    else:
        assert value.form is not None and type(slot) is int
        plan.results[name] = slot, value.form


def known_imports(segment: Segment, imports: Mapping[str, Array]) -> dict[str, Known]:
    """`imports` may be stand-ins, apart from those that the segment takes by value."""
    return {
        name: Known(None, content_of(x) if name in segment.by_value else (x.dtype, x.shape), x)
        for name, x in imports.items()
    }


def record(
    program: Program,
    segment: Segment,
    imports: Mapping[str, Array],
    target: Target,
    weights: Weights,
    state: RunState,
) -> Plan:
    """A plan that owes nothing to an earlier one."""
    recorder = Recorder(program, segment, target, weights)
    return recorder.record(known_imports(segment, imports), state)
