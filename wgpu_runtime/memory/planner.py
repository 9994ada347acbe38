"""Packs tensors with known sizes and lifetimes into as little memory as it can.

A pure function. The heuristics start from Pisarchyk and Lee, "Efficient Memory Management for
Deep Neural Net Inference" (arXiv 2001.03288): place requests one by one, in some order, each in
the tightest gap left by those that are alive at the same time.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from wgpu_runtime.sizes import round_up

#: Placed requests are indexed by stretches of this many steps, so that a search stays local.
_STRETCH = 32
#: With more requests, only two orders are tried: a language model is planned at every token.
_MANY_REQUESTS = 256


class Request(NamedTuple):
    nbytes: int
    #: The first and last step at which it is alive, both included.
    first: int
    last: int


class Placement(NamedTuple):
    buffer: int
    offset: int


class Layout(NamedTuple):
    buffer_sizes: tuple[int, ...]
    placements: tuple[Placement, ...]


def live_bytes(requests: Sequence[Request]) -> list[int]:
    """The total that is alive at each step. No layout is smaller than its maximum."""
    changes = [0] * (max((request.last for request in requests), default=-1) + 2)
    for nbytes, first, last in requests:
        changes[first] += nbytes
        changes[last + 1] -= nbytes
    return list(itertools.accumulate(changes))[:-1]


def plan_layout(requests: Sequence[Request], max_buffer: int, alignment: int) -> Layout:
    """Place every request, so that none shares a byte with another that is alive with it.

    Offsets are multiples of `alignment`. A buffer exceeds `max_buffer` only to hold a single
    request that does, at offset 0.
    """
    aligned = [r._replace(nbytes=round_up(max(r.nbytes, 1), alignment)) for r in requests]
    load = live_bytes(aligned)
    bound = max(load, default=0)
    best: Layout | None = None
    tries = 2 if len(requests) > _MANY_REQUESTS else None
    for key in itertools.islice(_orders(aligned, load), tries):
        layout = _place(aligned, sorted(range(len(aligned)), key=key), max_buffer)
        if best is None or sum(layout.buffer_sizes) < sum(best.buffer_sizes):
            best = layout
        if sum(best.buffer_sizes) <= bound * 1.01:
            break
    assert best is not None
    return best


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
    placements: dict[int, Placement] = {}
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
        placements[index] = Placement(buffer, offset)
        for stretch in stretches:
            by_stretch[stretch].append(index)
    return Layout(tuple(sizes), tuple(placements[index] for index in range(len(requests))))
