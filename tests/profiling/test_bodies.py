"""Traces and plans see inside If, Loop and Scan."""

import dataclasses

import numpy as np
import pytest
from graphs import build, declare, node, noise
from onnx import helper
from traced import branching, looping

import wgpu_runtime as wr


def scanning():
    like = noise(8)
    nodes = [node("Add", "total row", "more", name="add"), node("Softmax", "more", "soft")]
    ends = ([declare(x, like) for x in names] for names in (("total", "row"), ("more", "soft")))
    body = helper.make_graph(nodes, "body", *ends)
    scan = node("Scan", "start x", "last y", name="scan", body=body, num_scan_inputs=1)
    inputs = {"start": like, "x": noise(3, 8)}
    return wr.load(build([scan], inputs, "last y")), inputs


def long_branch():
    """It has a plan of its own."""
    return branching(70)


@pytest.mark.parametrize("make", [branching, long_branch, looping, scanning])
def test_a_plan_foretells_the_layers_of_bodies(hardware_device, make):
    model, inputs = make()
    with wr.Worker(model, device=hardware_device) as worker:
        trace = worker.trace(inputs)
        assert sum(layer.dispatches for layer in trace.layers) == worker.stats.dispatches
    planned = wr.plan(model)
    assert planned.layers == tuple(dataclasses.replace(x, seconds=None) for x in trace.layers)
    assert max(planned.live_bytes) == max(trace.live_bytes)
    assert planned.weights == trace.weights


@pytest.mark.parametrize("length", [2, 70])
def test_a_branch_has_its_own_names_and_times(software_device, length):
    model, inputs = branching(length)
    with wr.Worker(model, device=software_device) as worker:
        trace, other = worker.trace(inputs), worker.trace({**inputs, "flag": np.array(False)})
    working = [layer for layer in trace.layers if layer.dispatches]
    names = [*(f"product{n}" for n in range(length)), "softmax"]
    assert [layer.name for layer in working] == [f"choice/then_branch/{x}" for x in names]
    assert all(layer.seconds is not None for layer in working)
    (first,) = (x for x in trace.tensors if x.name == "choice/then_branch/p1")
    assert [trace.layers[at] for at in (first.producer, *first.readers)] == working[:2]
    assert [x.name for x in other.layers if x.dispatches] == ["choice/else_branch/negate"]


def test_a_loops_tensor_has_the_readers_of_its_round(device):
    model, inputs = looping()
    with wr.Worker(model, device=device) as worker:
        trace = worker.trace(inputs)
    rounds = [x for x in trace.tensors if x.name == "loop/body/twice"]
    assert len(rounds) >= 2
    assert all(x.readers == (x.producer + 1,) for x in rounds)


def test_a_plan_says_what_it_assumed():
    planned = wr.plan(branching()[0])
    (note,) = planned.notes
    assert "'flag'" in note and "Planned for True" in note
    assert wr.plan(looping()[0]).notes == ()
