"""What one segment needs: by its plain plan, by a schedule, and at the least."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from wgpu_runtime.compiler import Program, Segment, Step
from wgpu_runtime.errors import Error, OutOfMemoryError
from wgpu_runtime.gpu import VECTOR_BYTES, Target
from wgpu_runtime.ops import FAULT_WORD, RUN_COUNTER, Value
from wgpu_runtime.runtime.fitting.cuts import padded
from wgpu_runtime.runtime.fitting.dataflow import MAX_TILES, Dataflow
from wgpu_runtime.runtime.fitting.schedule import Schedule
from wgpu_runtime.runtime.fitting.scheduler import Scheduler
from wgpu_runtime.runtime.plan import Plan
from wgpu_runtime.sizes import both_units

#: The run counter, the fault word and its readback.
WORDS = 3 * VECTOR_BYTES
#: Room counts as clearly more from this factor on.
ROOMIER = 1.25


class Ends(NamedTuple):
    """Where a segment's exports are going, as far as they are the run's results."""

    #: To the host; to the user as device tensors; into tensors of theirs.
    read_back: frozenset[str] = frozenset()
    handed_out: frozenset[str] = frozenset()
    written: frozenset[str] = frozenset()
    #: To the host, to wait there for later segments. They are read in as many chunks as it takes.
    spilled: frozenset[str] = frozenset()
    #: What the readback of the results that are already there will take.
    later_bytes: int = 0


def beside_arena(plan: Plan, ends: Ends) -> int:
    """The bytes that a plain run takes from the pool, for its results and their readback."""
    names = [name for name, value in plan.exports.items() if value.spec]
    lent = {plan.slot_of[name] for name in ends.written.intersection(names)}
    total = sum([padded(plan.sizes[slot]) for slot in plan.outputs if slot not in lent])
    taken = set(plan.imports)
    for name in names:
        if name in ends.read_back or name in ends.handed_out:
            value, slot = plan.exports[name], plan.slot_of[name]
            nbytes = padded(value.nbytes)
            total += nbytes * ((name in ends.read_back) + (slot in taken))  # See `separate`.
            taken.add(slot)
    if ends.spilled:
        largest = max([plan.sizes[plan.slot_of[name]] for name in names], default=0)
        return total + padded(largest // MAX_TILES) + WORDS
    faults, draws = FAULT_WORD in plan.users, RUN_COUNTER in plan.users
    return total + VECTOR_BYTES * (faults * (1 + bool(ends.read_back)) + draws)


class Need(NamedTuple):
    nbytes: int
    #: What sets it.
    cause: str

    def error(self, budget: float, taken: int, is_final: bool) -> OutOfMemoryError:
        """`taken` of the budget is not the run's to use."""
        return OutOfMemoryError(
            f"This run needs a budget of at least {both_units(self.nbytes + taken)}, however it "
            f"is cut and streamed, and has {both_units(int(budget))}. That is set by {self.cause}"
            + f", beside {both_units(taken)} that other tensors take" * bool(taken)
            + ". Raise budget_bytes, or use smaller inputs."
            + " Layers whose work depends on computed values may need more." * (not is_final)
        )


class Search:
    """For a segment whose plain plan does not fit. `plain` is its need, or why there is none."""

    def __init__(
        self,
        program: Program,
        segment: Segment,
        imports: Mapping[str, Value],
        ends: Ends,
        target: Target,
        plain: int | Error,
    ) -> None:
        self._plain, self._segment = plain, segment
        try:
            self.flow = flow = Dataflow(program, segment, imports, target)
        except Error as error:
            raise (plain if isinstance(plain, Error) else error) from None
        made = ends.handed_out & flow.maker.keys()
        staying = made.union(name for name, x in imports.items() if x.spec)
        leaving = ends.read_back | ends.written | ends.spilled
        self._scheduler = Scheduler(flow, target, staying, leaving)
        self._is_too_large = any(flow.nbytes(name) > target.max_buffer for name in made)

    def schedule(self, budget: float, taken: int, is_final: bool) -> Schedule:
        """No budget below the one that its error states is accepted, so that figure is exact."""
        room = budget - taken - WORDS
        least, neediest = self._scheduler.minimum(room) if room < math.inf else (0, None)
        if not (neediest or self._is_too_large) and (found := self._scheduler.schedule(room)):
            return found
        raise self._need(least, neediest).error(budget, taken, is_final)

    def shortfall(self, room: float) -> Need | None:
        """Its need, if that is over `room`."""
        least, neediest = self._scheduler.minimum(room - WORDS)
        return self._need(least, neediest) if neediest else None

    def _need(self, least: float, neediest: Step | None) -> Need:
        flow, plain = self.flow, self._plain
        # Only tensors that the host cannot hold may keep the neediest layer's room from sufficing.
        while neediest is None or flow.has_huge_tensors:
            if self._is_too_large or least in (0, math.inf) or least > flow.total_bytes:
                least = math.inf
            if least == math.inf or self._scheduler.schedule(least):
                break
            least = math.ceil(least * ROOMIER)
        if isinstance(plain, Error) and (self._is_too_large or least == math.inf):
            raise plain
        least = min(least + WORDS, math.inf if isinstance(plain, Error) else plain)
        return Need(int(least), (neediest or self._segment.steps[0]).title)
