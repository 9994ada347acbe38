import bisect
import itertools
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from wgpu_runtime.memory import planner
from wgpu_runtime.memory.planner import Request, live_bytes, plan_layout

requests = st.lists(
    st.builds(
        lambda nbytes, first, length: Request(nbytes, first, first + length),
        st.integers(0, 5000),
        st.integers(0, 100),
        st.integers(0, 70),
    ),
    max_size=40,
)


@settings(max_examples=300)
@given(requests, st.sampled_from([1024, 4096, 1 << 20]), st.sampled_from([16, 256]))
def test_no_two_live_tensors_overlap_and_limits_hold(requests, max_buffer, alignment):
    sizes, placements = plan_layout(requests, max_buffer, alignment)
    placed = list(zip(requests, placements, strict=True))
    for request, (buffer, offset) in placed:
        assert offset % alignment == 0 and offset + request.nbytes <= sizes[buffer]
        assert offset + request.nbytes <= max_buffer or offset == 0
    for index, size in enumerate(sizes):
        largest = max(request.nbytes for request, place in placed if place.buffer == index)
        assert size <= max(max_buffer, largest + alignment)
    for (a, at), (b, bt) in itertools.combinations(placed, 2):
        together = a.first <= b.last and b.first <= a.last and at.buffer == bt.buffer
        assert (
            not together or at.offset + a.nbytes <= bt.offset or bt.offset + b.nbytes <= at.offset
        )
    assert sum(sizes) >= max(live_bytes(requests), default=0)
    assert plan_layout(requests, max_buffer, alignment) == (sizes, placements)


def test_a_chain_needs_only_its_two_largest_neighbours():
    chain = [Request(size * 256, step, step + 1) for step, size in enumerate([1, 8, 2, 6, 3, 1])]
    assert plan_layout(chain, 1 << 20, 256).buffer_sizes == (10 * 256,)


def test_another_heuristic_wins_where_largest_first_does_not():
    # Largest first puts both 4s at offset 0, and then has to stack both 3s above them.
    requests = [Request(4, 0, 0), Request(3, 0, 1), Request(3, 1, 2), Request(4, 2, 2)]
    assert plan_layout(requests, 100, 1).buffer_sizes == (7,)


def assert_apart(requests, layout, max_buffer):
    """By a walk through time, since there are too many pairs."""
    spans = [(*at, at.offset + x.nbytes) for x, at in zip(requests, layout.placements, strict=True)]
    assert all(stop <= layout.buffer_sizes[buffer] for buffer, _, stop in spans)
    assert all(stop <= max_buffer or start == 0 for _, start, stop in spans)
    events = [(x.first, 0, span) for x, span in zip(requests, spans, strict=True)]
    events += [(x.last, 1, span) for x, span in zip(requests, spans, strict=True)]
    alive = []
    for _, is_end, span in sorted(events):
        at = bisect.bisect_left(alive, span)
        alive[at : at + is_end] = [] if is_end else [span]
        for low, high in itertools.pairwise(alive[max(at - 1, 0) : at + 2]):
            assert low[0] != high[0] or low[2] <= high[1]


@settings(max_examples=200)
@given(requests, st.sampled_from([1024, 4096, 1 << 20]))
def test_the_sweep_keeps_tensors_apart_and_within_limits(requests, max_buffer):
    requests = [x._replace(nbytes=x.nbytes // 256 * 256 + 256) for x in requests]
    assert_apart(requests, planner._sweep(requests, max_buffer), max_buffer)


def test_thousands_of_tensors_alive_at_once_need_no_quadratic_search(monkeypatch):
    monkeypatch.delattr(planner, "_place")
    draw = random.Random(0).randint
    wide = [Request(256 * draw(1, 40), step, step + draw(0, 6000)) for step in range(20_000)]
    layout = plan_layout(wide, 1 << 22, 256)
    assert_apart(wide, layout, 1 << 22)
    assert sum(layout.buffer_sizes) <= 1.2 * max(live_bytes(wide))
