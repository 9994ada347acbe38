"""Decides whether a segment runs by its plain plan or by a schedule, and makes room for either."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from cachetools import LRUCache

from wgpu_runtime.compiler import Program, Segment
from wgpu_runtime.errors import Error, OutOfMemoryError, UnsupportedError
from wgpu_runtime.gpu import LOCK, MIB, VECTOR_BYTES, Target
from wgpu_runtime.memory import Pool
from wgpu_runtime.ops import FAULT_WORD, RUN_COUNTER, Value
from wgpu_runtime.runtime.fitting.cuts import padded
from wgpu_runtime.runtime.fitting.dataflow import Dataflow
from wgpu_runtime.runtime.fitting.schedule import Schedule
from wgpu_runtime.runtime.fitting.scheduler import Scheduler
from wgpu_runtime.runtime.plan import Plan
from wgpu_runtime.runtime.plan_cache import BoundPlan, PlanCache, abstract, plan_key
from wgpu_runtime.runtime.planner import Bindings
from wgpu_runtime.runtime.weights import Weights
from wgpu_runtime.sizes import both_units

_MAX_SCHEDULES = 8
#: The run counter, the fault word and its readback.
_WORDS = 3 * VECTOR_BYTES
#: A schedule serves until there is this much more room than it was made for.
_ROOMIER = 1.25


class Ends(NamedTuple):
    """Where a segment's exports are going, as far as they are the run's results."""

    #: To the host; to the user as device tensors; into tensors of theirs.
    read_back: frozenset[str] = frozenset()
    handed_out: frozenset[str] = frozenset()
    written: frozenset[str] = frozenset()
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
            nbytes = padded(math.prod(value.shape) * value.dtype.itemsize)
            total += nbytes * ((name in ends.read_back) + (slot in taken))  # See `separate`.
            taken.add(slot)
    faults, draws = FAULT_WORD in plan.users, RUN_COUNTER in plan.users
    return total + VECTOR_BYTES * (faults * (1 + bool(ends.read_back)) + draws)


def find_schedule(
    program: Program,
    segment: Segment,
    imports: Mapping[str, Value],
    ends: Ends,
    target: Target,
    budget: float,
    taken: int,
    plain: int | Error,
) -> Schedule:
    """`taken` of the budget is not the segment's to use. `plain` is what its plain plan needs.

    No budget below the one that the error states is accepted, so that figure is exact.
    """
    try:
        flow = Dataflow(program, segment, imports, target)
    except Error as error:
        raise (plain if isinstance(plain, Error) else error) from None
    made = ends.handed_out & flow.maker.keys()
    staying = made.union(name for name, x in imports.items() if x.spec)
    scheduler = Scheduler(flow, target, staying, ends.read_back | ends.written)
    room = budget - taken - _WORDS
    least, neediest = scheduler.minimum(room) if room < math.inf else (0, None)
    too_large = any(flow.nbytes(name) > target.max_buffer for name in made)
    if neediest is None and not too_large and (found := scheduler.schedule(room)):
        return found
    # Only tensors that the host cannot hold may keep the neediest layer's room from being enough.
    while neediest is None or flow.has_huge_tensors:
        if too_large or least in (0, math.inf) or least > flow.total_bytes:
            least = math.inf
        if least == math.inf or scheduler.schedule(least):
            break
        least = math.ceil(least * _ROOMIER)
    if isinstance(plain, Error) and (too_large or least == math.inf):
        raise plain
    least = min(least + _WORDS, math.inf if isinstance(plain, Error) else plain)
    step = neediest or segment.steps[0]
    raise OutOfMemoryError(
        f"This run needs a budget of at least {both_units(int(least) + taken)}, however it is cut "
        f"and streamed, and has {both_units(int(budget))}. That is set by {step.title}"
        + f", beside {both_units(taken)} that other tensors take" * bool(taken)
        + ". Raise budget_bytes, or use smaller inputs."
        + " Layers that wait for its results may need more." * (segment is not program.segments[-1])
    )


class Fitter:
    def __init__(self, pool: Pool, weights: Weights, plans: PlanCache) -> None:
        self._pool, self._weights, self._plans = pool, weights, plans
        #: Each with the room from which on a better one may be found.
        self.schedules = LRUCache[Hashable, tuple[Schedule, float]](_MAX_SCHEDULES)
        self._budget, self._taken = math.inf, 0

    def find(
        self,
        program: Program,
        segment: Segment,
        imports: Mapping[str, Value],
        bindings: Bindings,
        ends: Ends,
        words: int,
    ) -> BoundPlan | Schedule:
        """`words` are the bytes of the run's counter and fault word, if it has them already."""
        pool, plans = self._pool, self._plans
        with LOCK:
            pool.reap()
            own = plans.arena.nbytes + self._weights.unpinned(self._weights.sizes) + words
            self._taken = pool.total_bytes - pool.cached_bytes - own + ends.later_bytes
        self._budget = math.inf if pool.budget_bytes is None else pool.budget_bytes
        room = self._budget - self._taken
        key = plan_key(segment, imports, Bindings(*bindings[:2])), ends[:3]
        schedule, roomier = self.schedules.get(key, (None, 0))
        if schedule and schedule.need + _WORDS <= room <= roomier:
            return schedule
        plain: int | Error
        try:
            # Room for growth, in the layout or in the state, may be all that is too much.
            for is_tight in (False, True):
                if is_tight:
                    plans.clear()
                    bindings = bindings._replace(growable=frozenset())
                bound = plans.find(program, segment, imports, bindings)
                assert bound is not None
                pooled, sizes = beside_arena(bound.plan, ends), bound.plan.buffer_sizes
                plain = sum(sizes) + pooled + self._weights.unpinned(bound.weights)
                if plain <= max(room, 0):
                    self.make_room(sizes, pooled, bound.weights)
                    return bound
        except (OutOfMemoryError, UnsupportedError) as error:
            plain = error
        known = {
            name: abstract(segment, name, x)._replace(data=x.data) for name, x in imports.items()
        }
        details = ends, pool.gpu.target, self._budget, self._taken, plain
        schedule = find_schedule(program, segment, known, *details)
        roomier = min(room * _ROOMIER, math.inf if isinstance(plain, Error) else plain - 1)
        self.schedules[key] = schedule, roomier
        return schedule

    def make_room(self, sizes: Sequence[int], pooled: int, weights: Mapping[Hashable, int]) -> None:
        """Shrink the arena, and evict other weights, only if these would not fit beside them."""
        arena, room = self._plans.arena, self._budget - self._taken - pooled
        grown = sum(map(max, itertools.zip_longest(arena.sizes, sizes, fillvalue=0)))
        loaded = self._weights.unpinned({**self._weights.sizes, **weights})
        if grown + loaded + _WORDS > room:
            if grown > sum(sizes):
                arena.free()
            if sum(sizes) + loaded + _WORDS > room:
                self._weights.evict(kept=weights)
        self._pool.is_tight = 2 * grown + pooled + loaded + 4 * MIB > room

    def vacate(self) -> None:
        """Leave all that it can of a budget to a layer that no plan foresees."""
        if self._pool.budget_bytes is not None:
            self._plans.arena.free()
            self._weights.evict(kept=())
            self._pool.is_tight = True
