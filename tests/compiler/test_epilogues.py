"""A formula over one tensor and scalars runs within the stores of a layer that has no epilogue."""

import dataclasses
import itertools

import numpy as np
import pytest
from conftest import open_device
from graphs import assert_same, build, checked, ints, node, noise, oracle

import wgpu_runtime as wr

CONSTANTS = {
    "axis": np.int64(1),
    "axes": ints(1),
    "pads": ints(0, 1, 0, 2),
    "rows": ints(3, 0, 3).reshape(3, 1),
    "half": np.float32(0.5),
}
PRODUCERS = {
    "CumSum": "x axis",
    "GatherND": "x rows",
    "LogSoftmax": "x",
    "Pad": "x pads",
    "ReduceMax": "x axes",
    "ReduceMean": "x axes",
    "ReduceSum": "x axes",
    "Softmax": "x",
}
AFTER = [node("Mul", "gain r", "scaled"), node("Sub", "scaled half", "z"), node("Tanh", "z", "y")]


def graph(op_type, shape=(5, 8), **attributes):
    inputs = {"x": noise(*shape), "gain": np.array(0.25, np.float32)}
    return [node(op_type, PRODUCERS[op_type], "r", **attributes), *AFTER], inputs


@pytest.mark.parametrize("width", [7, 8])
@pytest.mark.parametrize("op_type", PRODUCERS)
def test_it_adds_no_dispatch(device, op_type, width):
    nodes, inputs = graph(op_type, (5, width))
    stats, layers = checked(nodes, inputs, device, CONSTANTS)
    assert layers == [f"Fused{op_type}"]
    assert stats.dispatches == checked(nodes[:1], inputs, device, CONSTANTS, "r")[0].dispatches


@pytest.mark.parametrize(
    ("op_type", "shape", "attributes"),
    [
        ("Pad", (5, 8), {"mode": "reflect"}),
        ("Pad", (300, 100), {}),
        ("Softmax", (5, 8), {"axis": 0}),
        ("Softmax", (0, 8), {}),
        ("CumSum", (2, 30_000), {}),
        ("ReduceSum", (2, 30_000), {}),
        ("ReduceMax", (5, 1), {}),
    ],
)
def test_a_result_that_takes_several_dispatches_or_none(device, op_type, shape, attributes):
    nodes, inputs = graph(op_type, shape, **attributes)
    assert checked(nodes, inputs, device, CONSTANTS, tolerance=1e-4)[1] == [f"Fused{op_type}"]


def test_a_view_that_others_read_is_not_written_over(device):
    nodes = [node("Neg", "given", "x"), *graph("ReduceMax")[0], node("Add", "x y", "both")]
    nodes.append(node("Abs", "y", "also"))
    inputs = {"given": noise(5, 1), "gain": np.array(2, np.float32)}
    checked(nodes, inputs, device, CONSTANTS, "both also x")


@pytest.mark.parametrize("op_type", ["GatherND", "Softmax"])
def test_tensors_beyond_one_binding(op_type):
    device = open_device(poison=True)
    device._gpu.target = dataclasses.replace(device._gpu.target, max_binding=16384)
    checked(*graph(op_type, (12, 1000)), device, CONSTANTS)


@pytest.mark.parametrize(
    ("op_type", "dtype"),
    [*itertools.product(["CumSum", "GatherND", "ReduceSum"], ["i4", "i8"]), ("GatherND", "f2")],
)
def test_other_types(software_device, op_type, dtype):
    nodes = [node(op_type, PRODUCERS[op_type], "r"), node("Mul", "r gain", "y")]
    inputs = {"x": (8 * noise(5, 8)).round().astype(dtype), "gain": np.array(-3, dtype)}
    assert checked(nodes, inputs, software_device, CONSTANTS)[1] == [f"Fused{op_type}"]


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [("ReduceMean", {"axes": [1]}), ("Pad", {"pads": [0, 1, 0, 2]}), ("Softmax", {})],
)
@pytest.mark.parametrize("budget", [None, 100_000])
def test_an_opset_that_has_attributes_for_inputs(software_device, op_type, attributes, budget):
    inputs = graph(op_type, (600, 100))[1]
    nodes = [node(op_type, "x", "r", **attributes), *AFTER]
    proto = build(nodes, inputs, "y", {"half": CONSTANTS["half"]}, opset=10)
    with wr.Worker(wr.load(proto), device=software_device, budget_bytes=budget) as worker:
        assert_same(worker.run(inputs)["y"], oracle(proto, inputs)[0])


def test_a_gather_takes_the_formula_before_it_too(device):
    nodes, inputs = graph("GatherND")
    inputs["given"] = inputs.pop("x")
    stats, layers = checked([node("Div", "given gain", "x"), *nodes], inputs, device, CONSTANTS)
    assert (layers, stats.dispatches) == (["FusedGatherND"], 1)


@pytest.mark.parametrize(
    ("outputs", "gain"), [("y r", ()), ("y", (8,)), ("y", (1, 1, 1))], ids=["needed", "row", "rank"]
)
def test_other_formulas_stay_apart(device, outputs, gain):
    nodes, inputs = graph("Softmax")
    inputs["gain"] = noise(*gain)
    assert "Softmax" in checked(nodes, inputs, device, CONSTANTS, outputs)[1]


@pytest.mark.parametrize("op_type", ["CumSum", "Pad", "ReduceMean", "Softmax"])
def test_each_tile_of_a_budget_has_it(software_device, op_type):
    nodes, inputs = graph(op_type, (600, 100))
    proto = build(nodes, inputs, "y", CONSTANTS)
    with wr.Worker(wr.load(proto), device=software_device, budget_bytes=100_000) as worker:
        assert_same(worker.run(inputs)["y"], oracle(proto, inputs)[0])
