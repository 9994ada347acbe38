import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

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
