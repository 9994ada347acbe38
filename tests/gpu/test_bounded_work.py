"""No dispatch and no submit is long enough for a display's watchdog to reset the driver."""

import dataclasses

import numpy as np
import pytest
from conftest import open_device
from graphs import assert_same, build, check, check_op, ints, node, noise
from samples import lookup, mlp, mlp_output, slow

import wgpu_runtime as wr
from wgpu_runtime.gpu import adapters, native
from wgpu_runtime.runtime import Planner

#: A tenth of a second at 200 GFLOP/s.
BOUND = 20e9
SQUARE, HEADS = (8192, 8192), (1, 32, 16384, 128)


def planned_dispatches(monkeypatch, op_type, shapes, dtype=np.float32, **attributes):
    plans, plan = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *given: plans.append(plan(*given)) or plans[-1])
    inputs = {f"x{index}": (dtype, shape) for index, shape in enumerate(shapes)}
    proto = build([node(op_type, " ".join(inputs), "y", **attributes)], inputs, opset=23)
    wr.plan(wr.load(proto), limits=None)
    return [x for each in plans for recording in each.recordings for x in recording.dispatches]


@pytest.mark.parametrize(
    ("op_type", "shapes", "options", "flops", "bound"),
    [
        ("MatMul", [SQUARE, SQUARE], {}, 2 * 8192**3, BOUND),
        ("MatMul", [(256, 1 << 19), (1 << 19, 256)], {}, 1 << 36, BOUND),
        ("MatMul", [(2048, 2048)] * 2, {"dtype": np.int64}, 2 * 2048**3, BOUND / 50),
        ("Conv", [(2, 512, 512, 512), (512, 512, 3, 3)], {"pads": [1] * 4}, 9 << 38, BOUND),
        ("Attention", [HEADS] * 3, {}, 4 * 32 * 16384**2 * 128, BOUND),
        ("MaxPool", [(1, 64, 1054, 1054)], {"kernel_shape": [31, 31]}, 961 << 26, BOUND / 10),
    ],
)
def test_a_large_layer_is_planned_in_short_dispatches(
    monkeypatch, op_type, shapes, options, flops, bound
):
    counts = [x.flops for x in planned_dispatches(monkeypatch, op_type, shapes, **options)]
    assert sum(counts) == flops
    assert bound / 2 < max(counts) <= bound


def test_a_layer_within_the_bound_stays_one_dispatch(monkeypatch):
    assert len(planned_dispatches(monkeypatch, "MatMul", [(2048, 2048)] * 2)) == 1


def test_only_software_adapters_have_no_bound(fresh_device):
    gpu = fresh_device._gpu
    bounds = {
        kind: adapters.describe_target(dataclasses.replace(gpu.adapter, kind=kind), gpu.handle)
        for kind in ("integrated", "unknown", "discrete", "software")
    }
    assert [x.max_work for x in bounds.values()][:3] == [BOUND, BOUND, 5 * BOUND]
    assert bounds["software"].max_work > 1e18


def device_with_bound(max_work, kernels=None):
    with pytest.MonkeyPatch.context() as patch:
        for kind in ("integrated", "unknown", "discrete", "software"):
            patch.setitem(adapters._MAX_WORK, kind, max_work)
        return open_device(kernels=kernels, poison=kernels is not None)


@pytest.fixture(scope="module", params=["software", "hardware"])
def hurried(request):
    """Even small layers are split."""
    return device_with_bound(20_000, request.param)


def test_a_worker_follows_lengths_that_change_its_kernels_and_their_number(hurried):
    counts = set()
    with wr.Worker(mlp(), device=hurried) as worker:
        for rows in (40, 41, 42, 43, 44, 3, 2, 1, 4, 90, 91, 5, 45, 17):
            assert_same(worker.run(x := noise(rows, 32))["y"], mlp_output(x))
            counts.add(worker.stats.dispatches)
    assert len(counts) > 2


@pytest.mark.parametrize(
    ("op_type", "arrays", "options"),
    [
        ("MatMul", (noise(3, 70, 36), noise(36, 44)), {}),
        ("Conv", (noise(1, 8, 19, 17), noise(12, 8, 3, 3)), {"constant": (1,)}),
        ("Attention", (noise(2, 3, 37, 8),) * 3, {"opset": 23, "is_causal": 1}),
        ("Gather", (noise(50, 37), np.arange(-50, 50)), {}),
    ],
)
def test_split_dispatches_give_the_whole_result(hurried, op_type, arrays, options):
    before = hurried.stats.dispatches
    check_op(hurried, op_type, *arrays, **options)
    assert hurried.stats.dispatches - before > 1


def test_a_split_layer_that_works_in_place_does_each_row_once(hurried):
    x = noise(701, 12)
    check(build([node("Neg", "x", "h"), node("Softmax", "h", "y")], {"x": x}), {"x": x}, hurried)


def test_the_last_part_of_a_split_dispatch_reports_a_fault(hurried):
    with wr.Worker(lookup(), device=hurried) as worker, pytest.raises(wr.InputError, match="embed"):
        worker.run({"ids": ints(*[0] * 3000, 3)})


def test_a_submit_ends_at_the_bound_also_after_a_change_of_shape(monkeypatch):
    product = 2 * 128**3
    device, passes, encode = device_with_bound(5 * product // 2), [], native.encode_pass
    with wr.Worker(slow(128), device=device) as worker:
        worker.run(noise(16, 128))
        monkeypatch.setattr(
            native, "encode_pass", lambda *given: passes.append(len(given[1])) or encode(*given)
        )
        for rows, longest in ((128, 2), (128, 2), (12, 6)):
            passes.clear()
            np.testing.assert_array_equal(worker.run(x := noise(rows, 128))["h6"], x)
            assert (sum(passes), max(passes)) == (6, longest)
