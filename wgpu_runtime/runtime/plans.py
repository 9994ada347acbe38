"""A segment's work for one set of shapes, with a place for each of its tensors."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wgpu_runtime.dtypes import Array, DType, Shape
from wgpu_runtime.gpu.buffer import Buffer
from wgpu_runtime.gpu.launch import Launch, Place, SelfBinding
from wgpu_runtime.gpu.queue import Dispatch
from wgpu_runtime.memory.planner import Placement, Rooms
from wgpu_runtime.runtime.arena import Arena
from wgpu_runtime.runtime.recipes import Work
from wgpu_runtime.runtime.signatures import Form, Signature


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
    last: int
    placement: Placement
    arena: Arena | None
    aliases: list[Alias] = field(default_factory=list)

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


class Export(NamedTuple):
    slot: Slot
    shape: Shape


class Wiring(NamedTuple):
    """Where a step's operands are."""

    signature: Signature
    #: For each operand, the number of a slot or a weight; None for a read on the host.
    places: tuple[Any, ...]
    #: The number of the first slot that it allocates.
    first_slot: int

    def located(self, slots: Sequence[Place]) -> list[Any]:
        return [slots[at] if type(at) is int else at for at in self.places]

    def launches(self, work: Work, slots: Sequence[Place]) -> list[Launch | SelfBinding]:
        return work.launches_of(self.signature.step, self.located(slots))


class BoundSteps(NamedTuple):
    """Each step's launches, as bound to the slots' places in these arena buffers."""

    buffers: tuple[Buffer, ...]
    places: Sequence[Place]
    steps: list[list[Dispatch]]
    #: The positions of the steps that are yet to be bound.
    missing: Sequence[int]

    def without(self, positions: Sequence[int]) -> "BoundSteps":
        return self._replace(steps=[*self.steps], missing=sorted({*self.missing, *positions}))


@dataclass(eq=False)
class Plan:
    """It may share any part with the plan that it was made from, so none is changed later."""

    #: For each step.
    wiring: Sequence[Wiring]
    works: list[Work]
    #: For each slot, by number: its first and last step, and its bytes.
    lifetimes: Sequence[tuple[int, int]]
    sizes: list[int]
    rooms: Rooms
    #: The slots to fill before the launches: from an import, or with a fixed array.
    feeds: dict[int, str | Array]
    #: The exports that are on the device, each with its slot, and those on the host.
    results: dict[str, tuple[int, Form]]
    host_exports: dict[str, Any]
    reports_faults: bool
    is_random: bool
    arena: Arena | None = None
    bound_steps: BoundSteps | None = None
    #: All commands of a run in these arena buffers.
    bound: tuple[tuple[Buffer, ...], list[Dispatch]] | None = None

    @property
    def buffer_sizes(self) -> tuple[int, ...]:
        return self.rooms.layout.buffer_sizes

    @functools.cached_property
    def dispatches(self) -> int:
        return sum([len(work.launches) for work in self.works])

    # A replay needs none of the following, which spell the plan out for traces and guided loops.

    @functools.cached_property
    def slots(self) -> list[Slot]:
        slots: list[Slot] = []
        placements = self.rooms.layout.placements
        for index, wiring, work in self._steps():
            for number, (shape, dtype) in enumerate(work.allocations, wiring.first_slot):
                slots.append(
                    Slot(shape, dtype, *self.lifetimes[number], placements[number], self.arena)
                )
            own = work.names_in(wiring.signature)
            for operand, (name, array) in work.uploads.items():
                slot = slots[wiring.places[operand]]
                slot.aliases += [Alias(own.get(name, name), array.shape, slot.first)] * bool(name)
            for operand, name, shape in work.aliases:
                if type(number := wiring.places[operand]) is int:
                    slots[number].aliases.append(Alias(own.get(name, name), shape, index))
        return slots

    @functools.cached_property
    def launches(self) -> dict[int, list[Any]]:
        """Of each step that has any."""
        steps = (step for step in self._steps() if step[2].launches)
        return {index: wiring.launches(work, self.slots) for index, wiring, work in steps}

    @functools.cached_property
    def allocations(self) -> dict[int, list[Slot]]:
        """The slots that each step allocates, in order. Uploads are not among them."""
        return {
            index: [
                self.slots[number]
                for number in range(wiring.first_slot, wiring.first_slot + len(work.allocations))
                if number not in self.feeds
            ]
            for index, wiring, work in self._steps()
        }

    @property
    def exports(self) -> dict[str, Export]:
        return {name: Export(self.slots[at], x.shape) for name, (at, x) in self.results.items()}

    def label(self) -> str:
        slot = max(self.slots, key=lambda slot: slot.nbytes)
        name = f"{slot.aliases[0].name!r} " if slot.aliases else ""
        return f"The planned memory of a run (largest tensor: {name}{slot.dtype}{list(slot.shape)})"

    def _steps(self) -> Iterator[tuple[int, Wiring, Work]]:
        for wiring, work in zip(self.wiring, self.works, strict=True):
            yield wiring.signature.step.index, wiring, work
