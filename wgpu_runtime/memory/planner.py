"""Packs tensors with known sizes and lifetimes into as little memory as it can.

A pure function. The heuristics start from Pisarchyk and Lee, "Efficient Memory Management for
Deep Neural Net Inference" (arXiv 2001.03288): place requests one by one, in some order, each in
the tightest gap left by those that are alive at the same time. That is quadratic where many
are, so large graphs start with a sweep through time, as a heap would meet the requests.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from wgpu_runtime.sizes import round_up

#: Placed requests are indexed by stretches of this many steps, so that a search stays local.
_STRETCH = 32
#: With more requests, a sweep comes first, and only two orders are tried.
_MANY_REQUESTS = 256
#: Beyond this effort the sweep is all, which keeps the time about linear.
_FREE_EFFORT = 2_000_000
_EFFORT_A_REQUEST = 64
#: How near to the least possible size is enough.
_CLOSELY = 1.01


class Request(NamedTuple):
    nbytes: int
    #: The first and last step at which it is alive, both included.
    first: int
    last: int


class Position(NamedTuple):
    buffer: int
    offset: int


class Layout(NamedTuple):
    buffer_sizes: tuple[int, ...]
    placements: tuple[Position, ...]


def live_bytes(requests: Sequence[Request]) -> list[int]:
    """The total that is alive at each step. No layout is smaller than its maximum."""
    changes = [0] * (max((request.last for request in requests), default=-1) + 2)
    for nbytes, first, last in requests:
        changes[first] += nbytes
        changes[last + 1] -= nbytes
    return list(itertools.accumulate(changes))[:-1]


def plan_layout(
    requests: Sequence[Request], max_buffer: int, alignment: int, tolerance: float = _CLOSELY
) -> Layout:
    """Place every request, so that none shares a byte with another that is alive with it.

    Offsets are multiples of `alignment`. A buffer exceeds `max_buffer` only to hold a single
    request that does, at offset 0. The search ends within `tolerance` of the least possible size.
    """
    aligned = [Request(round_up(max(n, 1), alignment), first, last) for n, first, last in requests]
    load = live_bytes(aligned)
    good_enough = max(load, default=0) * tolerance
    best: Layout | None = None
    for layout in _layouts(aligned, load, max_buffer):
        if best is None or sum(layout.buffer_sizes) < sum(best.buffer_sizes):
            best = layout
        if sum(best.buffer_sizes) <= good_enough:
            break
    assert best is not None
    return best


def _layouts(requests: Sequence[Request], load: Sequence[int], max_buffer: int) -> Iterator[Layout]:
    orders = _orders(requests, load)
    if len(requests) > _MANY_REQUESTS:
        yield _sweep(requests, max_buffer)
        is_crowded = _search_effort(requests) > _FREE_EFFORT + _EFFORT_A_REQUEST * len(requests)
        orders = itertools.islice(orders, 0 if is_crowded else 2)
    for key in orders:
        yield _place(requests, sorted(range(len(requests)), key=key), max_buffer)


def _search_effort(requests: Sequence[Request]) -> int:
    """About how many neighbours `_place` would look at."""
    stretched = [Request(1, first // _STRETCH, last // _STRETCH) for _, first, last in requests]
    return sum(count * count for count in live_bytes(stretched)) // 2


def _orders(
    requests: Sequence[Request], load: Sequence[int]
) -> Iterator[Callable[[int], tuple[int, ...]]]:
    size = [request.nbytes for request in requests]
    length = [request.last - request.first + 1 for request in requests]
    yield lambda i: (-size[i], requests[i].first)
    yield lambda i: (-size[i] * length[i],)
    yield lambda i: (-size[i], -length[i])
    # By breadth: whatever is alive at the fullest steps goes first.
    fullest = [max(load[request.first : request.last + 1]) for request in requests]
    yield lambda i: (-fullest[i], -size[i])
    yield lambda i: (-fullest[i], -length[i])
    yield lambda i: (-length[i], -size[i])
    yield lambda i: (requests[i].first, -size[i])


def _place(requests: Sequence[Request], order: Sequence[int], max_buffer: int) -> Layout:
    sizes: list[int] = []
    placements: dict[int, Position] = {}
    by_stretch: defaultdict[int, list[int]] = defaultdict(list)
    for index in order:
        nbytes, first, last = requests[index]
        stretches = range(first // _STRETCH, last // _STRETCH + 1)
        taken: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for other in {other for stretch in stretches for other in by_stretch[stretch]}:
            if requests[other].first <= last and first <= requests[other].last:
                buffer, offset = placements[other]
                taken[buffer].append((offset, offset + requests[other].nbytes))
        # The least growth wins, then the tightest gap. A new buffer is the last resort.
        options = [(nbytes, max_buffer + 1, len(sizes), 0)]
        for buffer, size in enumerate(sizes):
            end = 0
            for start, stop in sorted(taken[buffer]):
                if start - end >= nbytes:
                    options.append((0, start - end, buffer, end))
                end = max(end, stop)
            if end + nbytes <= (max(size, max_buffer) if end == 0 else max_buffer):
                options.append((max(end + nbytes - size, 0), max_buffer, buffer, end))
        _, _, buffer, offset = min(
            option for option in options if option[3] == 0 or option[3] + nbytes <= max_buffer
        )
        if buffer == len(sizes):
            sizes.append(0)
        sizes[buffer] = max(sizes[buffer], offset + nbytes)
        placements[index] = Position(buffer, offset)
        for stretch in stretches:
            by_stretch[stretch].append(index)
    return Layout(tuple(sizes), tuple(placements[index] for index in range(len(requests))))


def _sweep(requests: Sequence[Request], max_buffer: int) -> Layout:
    heap = _Heap(max_buffer)
    placements = [Position(0, 0)] * len(requests)
    # At each step, what lives longest goes first, and so lies below what is soon freed.
    events = [(x.first, 0, -x.last, -x.nbytes, index) for index, x in enumerate(requests)]
    events += [(x.last, 1, 0, 0, index) for index, x in enumerate(requests)]
    for _, is_end, _, _, index in sorted(events):
        if is_end:
            heap.free(*placements[index], requests[index].nbytes)
        else:
            placements[index] = heap.take(requests[index].nbytes)
    return Layout(tuple(heap.sizes), tuple(placements))


class _Heap:
    """Best fit, over buffers that grow at their ends."""

    def __init__(self, max_buffer: int) -> None:
        self.sizes: list[int] = []
        self._max_buffer = max_buffer
        #: Length, buffer and offset, in order; and the lengths by where they start and end.
        self._gaps: list[tuple[int, int, int]] = []
        self._starting: dict[tuple[int, int], int] = {}
        self._ending: dict[tuple[int, int], int] = {}

    def take(self, nbytes: int) -> Position:
        found = bisect.bisect_left(self._gaps, (nbytes,))
        if found < len(self._gaps):
            length, buffer, offset = self._gaps[found]
            self._remove(length, buffer, offset)
            if length > nbytes:
                self._add(length - nbytes, buffer, offset + nbytes)
            return Position(buffer, offset)
        # The longest gap at an end needs the least growth.
        options = []
        for buffer, size in enumerate(self.sizes):
            size = min(size, self._max_buffer)
            offset = size - self._ending.get((buffer, size), 0)
            if offset == 0 or offset + nbytes <= self._max_buffer:
                options.append((offset - size, buffer, offset))
        shortfall, buffer, offset = min(options, default=(0, len(self.sizes), 0))
        if shortfall:
            self._remove(-shortfall, buffer, offset)
        if buffer == len(self.sizes):
            self.sizes.append(0)
        self.sizes[buffer] = max(self.sizes[buffer], offset + nbytes)
        return Position(buffer, offset)

    def free(self, buffer: int, offset: int, nbytes: int) -> None:
        """What lies beyond `max_buffer` serves no other request, so it makes no gap."""
        nbytes = min(nbytes, self._max_buffer)
        if after := self._starting.get((buffer, offset + nbytes), 0):
            self._remove(after, buffer, offset + nbytes)
        if before := self._ending.get((buffer, offset), 0):
            self._remove(before, buffer, offset - before)
        self._add(before + nbytes + after, buffer, offset - before)

    def _add(self, length: int, buffer: int, offset: int) -> None:
        bisect.insort(self._gaps, (length, buffer, offset))
        self._starting[buffer, offset] = self._ending[buffer, offset + length] = length

    def _remove(self, length: int, buffer: int, offset: int) -> None:
        del self._gaps[bisect.bisect_left(self._gaps, (length, buffer, offset))]
        del self._starting[buffer, offset], self._ending[buffer, offset + length]
