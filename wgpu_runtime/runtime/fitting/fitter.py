"""Decides whether a segment runs by its plain plan or by a schedule, and makes room for either."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence

from cachetools import LRUCache

from wgpu_runtime.compiler import Program, Segment
from wgpu_runtime.errors import Error, OutOfMemoryError, UnsupportedError
from wgpu_runtime.gpu import LOCK, MIB
from wgpu_runtime.memory import Pool
from wgpu_runtime.ops import Value
from wgpu_runtime.runtime.fitting.schedule import Schedule
from wgpu_runtime.runtime.fitting.search import ROOMIER, WORDS, Ends, Search, beside_arena
from wgpu_runtime.runtime.plan_cache import BoundPlan, PlanCache, abstract, plan_key
from wgpu_runtime.runtime.planner import Bindings
from wgpu_runtime.runtime.weights import Weights

_MAX_SCHEDULES = 8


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
        self._taken = self.taken(words) + ends.later_bytes
        self._budget = math.inf if pool.budget_bytes is None else pool.budget_bytes
        room = self._budget - self._taken
        key = plan_key(segment, imports, Bindings(*bindings[:2])), ends[:4]
        schedule, roomier = self.schedules.get(key, (None, 0))
        if schedule and schedule.need + WORDS <= room <= roomier:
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
        search = Search(program, segment, known, ends, pool.gpu.target, plain)
        schedule = search.schedule(self._budget, self._taken, segment is program.segments[-1])
        roomier = min(room * ROOMIER, math.inf if isinstance(plain, Error) else plain - 1)
        self.schedules[key] = schedule, roomier
        return schedule

    def taken(self, words: int) -> int:
        """The bytes that it cannot free: of live tensors, and of other workers."""
        with LOCK:
            self._pool.reap()
            own = self._plans.arena.nbytes + self._weights.unpinned(self._weights.sizes) + words
            return self._pool.total_bytes - self._pool.cached_bytes - own

    def make_room(self, sizes: Sequence[int], pooled: int, weights: Mapping[Hashable, int]) -> None:
        """Shrink the arena, and evict other weights, only if these would not fit beside them."""
        arena, room = self._plans.arena, self._budget - self._taken - pooled
        grown = sum(map(max, itertools.zip_longest(arena.sizes, sizes, fillvalue=0)))
        loaded = self._weights.unpinned({**self._weights.sizes, **weights})
        if grown + loaded + WORDS > room:
            if grown > sum(sizes):
                arena.free()
            if sum(sizes) + loaded + WORDS > room:
                self._weights.evict(kept=weights)
        self._pool.is_tight = 2 * grown + pooled + loaded + 4 * MIB > room

    def vacate(self) -> None:
        """Leave all that it can of a budget to a layer that no plan foresees."""
        if self._pool.budget_bytes is not None:
            self._plans.arena.free()
            self._weights.evict(kept=())
            self._pool.is_tight = True
