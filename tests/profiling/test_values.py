"""Snapshots, and the search for a NaN."""

import numpy as np
import pytest
from graphs import build, node, noise
from traced import blocks, branching, looping, with_nan

import wgpu_runtime as wr
from wgpu_runtime.profiling import details_of, rerun_of, snapshots_of


def test_a_snapshot_of_what_fusion_removed_knows_its_layer(software_device):
    model, inputs = blocks()
    with wr.Worker(model, device=software_device) as worker:
        trace = worker.trace(inputs, values=["raw1", "wide1"])
    raw, wide = snapshots_of(trace).values()
    assert "raw1" not in {name for x in trace.tensors for name in (x.name, *x.aliases)}
    assert raw["layer"] == wide["layer"] == 3
    assert raw["min"] < wide["min"] == 0 and raw["max"] == wide["max"]


@pytest.mark.parametrize("make", [blocks, branching, looping])
def test_each_name_that_is_shown_has_values_or_a_reason(software_device, make):
    model, inputs = make()
    with wr.Worker(model, device=software_device) as worker:
        trace = worker.trace(inputs)
        shown = [x for x in trace.tensors if x.scope != "scratch"]
        names = {name for x in shown for name in (x.name, *x.aliases)}
        assert snapshots_of(worker.trace(inputs, values=sorted(names))).keys() == names
        for name in {x.name for x in trace.tensors} - names:
            with pytest.raises(wr.InputError, match="working memory"):
                worker.trace(inputs, values=[name])


def test_random_values_are_those_of_the_traced_run(software_device):
    nodes = [
        node("RandomNormalLike", "x", "drawn"),
        node("Neg", "drawn", "fused"),
        node("Abs", "fused", "y"),
    ]
    with wr.Worker(wr.load(build(nodes, {"x": noise(4)})), device=software_device) as worker:
        trace = worker.trace(noise(4), values=["y"])
        assert snapshots_of(trace)["y"]["max"] == worker.peek_output().numpy().max()
        with pytest.raises(wr.UnsupportedError, match="random"):
            worker.trace(noise(4), values=["fused"])


def test_values_within_a_branch(device):
    model, inputs = branching()
    with wr.Worker(model, device=device) as worker:
        trace = worker.trace(inputs, values=["choice/then_branch/p1"])
        (snapshot,) = snapshots_of(trace).values()
        assert snapshot["max"] == pytest.approx((inputs["x"] @ noise(32, 32) / 6).max(), rel=1e-5)
        with pytest.raises(wr.InputError, match="branch that is not taken"):
            worker.trace(inputs, values=["choice/else_branch/minus"])


def test_each_round_has_its_own_values(software_device):
    model, inputs = looping()
    with wr.Worker(model, device=software_device) as worker:
        trace = worker.trace(inputs, values=[name := "loop/body/sums"])
    expected = inputs["x"]
    for tensor in (x for x in trace.tensors if x.name == name):
        expected = np.cumsum(2 * expected, axis=1)
        found = rerun_of(trace).values([name], tensor.producer)[name]
        np.testing.assert_allclose(found.array, expected, rtol=1e-5, atol=1e-5)
    assert snapshots_of(trace)[name]["layer"] == found.layer


def test_the_first_nan_is_found(software_device):
    model, inputs = with_nan()
    with wr.Worker(model, device=software_device, optimize=False) as worker:
        details = details_of(worker.trace(inputs))
        assert details["nan_outputs"] == ["y"]
        assert details["first_nan"] == {"layer": 2, "name": "ratio"}
        spoiled = worker.trace(np.full((2, 4), np.nan, np.float32))
        assert details_of(spoiled)["first_nan"] == {"layer": 0, "name": "x"}
