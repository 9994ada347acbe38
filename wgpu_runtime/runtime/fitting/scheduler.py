"""Finds the cheapest schedule that fits: which weights stay, and where the stretches end."""

import functools
import itertools
import math
from collections.abc import Collection, Hashable, Iterator

from wgpu_runtime.compiler import Step
from wgpu_runtime.gpu import Target
from wgpu_runtime.limits import MAX_HOST_BYTES
from wgpu_runtime.runtime.fitting.cuts import Cutter, Estimate
from wgpu_runtime.runtime.fitting.dataflow import Dataflow
from wgpu_runtime.runtime.fitting.pieces import PieceBuilder, Residence
from wgpu_runtime.runtime.fitting.schedule import Schedule, Stretch
from wgpu_runtime.runtime.weights import weight_bytes, weight_key

#: A cut that costs this little over the uncut layers ends the search.
_CHEAP = 1.1
#: The shares of the room that are tried for activations, with the rest left to weights.
_SHARES = 1 / 16, 1 / 4, 1 / 2


class Scheduler:
    """`staying` are the tensors that are or must end on the device, and `leaving` on the host."""

    def __init__(
        self, flow: Dataflow, target: Target, staying: Collection[str], leaving: Collection[str]
    ) -> None:
        self._flow, self._target = flow, target
        self._staying, self._leaving = frozenset(staying), frozenset(leaving)
        ranked = {
            weight_key(x, flow.constants[x.name]): (
                at in flow.tables(operation),
                weight_bytes(x, flow.constants[x.name]),
            )
            for operation in sorted(flow.operations, key=lambda x: not flow.tables(x))
            for at, x in operation.operands.items()
            if x.name in flow.constants
        }
        #: In the order in which they get to stay. Streaming a table costs least.
        self._weights = {key: ranked[key][1] for key in sorted(ranked, key=ranked.__getitem__)}
        self._frugal = _Partition(flow, target, Residence(frozenset(), self._staying))

    def minimum(self, known: float = 0) -> tuple[float, Step | None]:
        """The layer that takes most alone, with all else on the host, if that is over `known`."""
        most, neediest = known, None
        for position, operation in enumerate(self._flow.operations):
            if (need := self._frugal.least(position, most)) > most:
                most, neediest = need, operation.step
        return most, neediest

    def schedule(self, room: float) -> Schedule | None:
        options = []
        for residence, left in self._residences(room):
            partition = _Partition(self._flow, self._target, residence, left)
            spans, cost = partition.best()
            if cost <= _CHEAP * partition.uncut_cost and (
                found := self._realized(partition, spans)
            ):
                return found
            # Prices are rough, so only a clear gain is worth streaming weights that have room.
            streams = len(residence.weights) < len(self._weights)
            options.append((cost * _CHEAP**streams, partition, spans))
        options.sort(key=lambda option: option[0])
        return next(filter(None, (self._realized(*option[1:]) for option in options)), None)

    def _residences(self, room: float) -> Iterator[tuple[Residence, float]]:
        """Each with the room that it leaves. The last keeps nothing that it need not."""
        flow, limit, seen = self._flow, self._target.max_buffer, set()
        sizes = {key: nbytes for key, nbytes in self._weights.items() if nbytes <= limit}
        for most in (room, *[room * (1 - share) for share in _SHARES], 0):
            resident, left = set[Hashable](), room
            for key, nbytes in sizes.items():
                if room - left + nbytes <= most or room == math.inf:
                    resident.add(key)
                    left -= nbytes
            for largest in (min(left / 4, limit), -1):
                kept = {name for name in flow.maker if flow.nbytes(name) <= largest}
                residence = Residence(frozenset(resident), self._staying | (kept - self._leaving))
                if residence not in seen:
                    seen.add(residence)
                    yield residence, left

    def _realized(self, partition: "_Partition", spans: list[range]) -> Schedule | None:
        if (stretches := partition.realized(spans)) is None:
            return None
        plans = {tile.piece.bound for stretch in stretches for tile in stretch.tiles}
        weights = {key: nbytes for bound in plans for key, nbytes in bound.weights.items()}
        return Schedule(self._flow, partition.residence, stretches, weights)


class _Partition:
    """Divides a segment into stretches, for one choice of what stays on the device."""

    def __init__(
        self, flow: Dataflow, target: Target, residence: Residence, room: float = 0
    ) -> None:
        self.residence = residence
        self._flow, self._room, self._limit = flow, room, target.max_span
        builder = PieceBuilder(flow, residence, target)
        self._cutter = functools.cache(functools.partial(Cutter, flow, builder, residence, target))
        self._all = range(len(flow.operations))
        changes = [0] * (len(self._all) + 2)
        for name, position in flow.maker.items():
            changes[position + 1] += flow.nbytes(name)
            changes[flow.last_reader.get(name, position) + 1] -= flow.nbytes(name)
        #: The bytes that a border before each position would have to carry over.
        self._crossing = list(itertools.accumulate(changes))

    @property
    def uncut_cost(self) -> float:
        return next(self._cutter(self._all).path()).cost

    def best(self) -> tuple[list[range], float]:
        """By estimates. Halving may part what is better together, so neighbours join again."""
        spans: list[range] = []
        for span in self._divided(self._all)[0]:
            joined = range(spans[-1].start, span.stop) if spans else None
            if joined and self._cost(joined) < self._cost(spans[-1]) + self._cost(span):
                spans[-1] = joined
            else:
                spans.append(span)
        return spans, sum(map(self._cost, spans))

    def _divided(self, span: range) -> tuple[list[range], float]:
        cost = self._cost(span)
        is_table = any(map(self._flow.tables, self._flow.operations[span.start + 1 : span.stop]))
        is_cheap = cost <= _CHEAP * next(self._cutter(span).path()).cost
        if len(span) == 1 or (is_cheap and not (is_table and self._streams(span))):
            return [span], cost
        (before, first), (after, second) = map(self._divided, self._halves(span))
        return ([span], cost) if cost < first + second else (before + after, first + second)

    def _streams(self, span: range) -> bool:
        flow = self._flow
        tables = (x for at in span for x in flow.tables(flow.operations[at]).values())
        return any(
            weight_key(x, flow.constants[x.name]) not in self.residence.weights for x in tables
        )

    def _halves(self, span: range) -> tuple[range, range]:
        margin, middle = max(len(span) // 4, 1), (span.start + span.stop) / 2
        borders = range(span.start + margin, span.stop - margin + 1)
        border = min(borders, key=lambda at: (self._crossing[at], abs(at - middle)))
        return range(span.start, border), range(border, span.stop)

    def _fits(self, estimate: Estimate, scale: float = 1) -> bool:
        return estimate.need * scale <= self._room and estimate.largest * scale <= self._limit

    def _spills_too_much(self, span: range) -> bool:
        spilled = set(self._flow.exports(span)) - self.residence.tensors
        return any(self._flow.nbytes(name) > MAX_HOST_BYTES for name in spilled)

    def _cost(self, span: range) -> float:
        cutter = self._cutter(span)
        if self._spills_too_much(span) or not self._fits(cutter.finest):
            return math.inf
        return next((x.cost for x in cutter.path() if self._fits(x)), math.inf)

    def realized(self, spans: list[range]) -> list[Stretch] | None:
        """Where real plans take more than was estimated, it cuts finer, and then divides."""
        stretches, pending = [], spans[::-1]
        while pending:
            if stretch := self._stretch(span := pending.pop()):
                stretches.append(stretch)
            elif len(span) > 1:
                pending += self._halves(span)[::-1]
            else:
                return None
        return stretches

    def _stretch(self, span: range) -> Stretch | None:
        if self._spills_too_much(span):
            return None
        cutter, scale = self._cutter(span), 1.0
        for estimate in cutter.path() if self._fits(cutter.finest) else ():
            if self._fits(estimate, scale):
                stretch = cutter.stretch(estimate.lengths)
                if stretch and stretch.need <= self._room:
                    return stretch
                scale = stretch.need / max(estimate.need, 1) if stretch else scale * 1.5
        if len(span) > 1:
            return None
        return next((x for x in self._extremes(span, self._room) if x.need <= self._room), None)

    def _extremes(self, span: range, room: float) -> Iterator[Stretch]:
        """Whole and in its finest cut. The whole comes first if it is likely to fit."""
        cutter = self._cutter(span)
        whole = next(cutter.path())
        if whole.need <= room and (stretch := cutter.stretch(whole.lengths)):
            yield stretch
        *_, finest = cutter.path()
        yield from filter(None, map(cutter.stretch, dict.fromkeys([finest.lengths, whole.lengths])))

    def least(self, position: int, enough: float) -> float:
        """The room that one layer takes at the least, or any that is no more than `enough`."""
        need = math.inf
        for stretch in self._extremes(range(position, position + 1), enough):
            if (need := min(need, stretch.need)) <= enough:
                break
        return need
