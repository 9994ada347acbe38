"""Formulas within the norm before them, or within the reduction or convolution after them."""

import numpy as np
import pytest
from graphs import assert_same, build, check, checked, ints, node, noise, oracle, run
from random_graphs import RandomGraph

X = noise(2, 12, 7)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("maker", ["add_turned_norm", "add_reduced_formula", "add_rotations"])
def test_random_shapes(device, maker, seed):
    graph = RandomGraph(seed, layers=0)
    getattr(graph, maker)("x", *graph.shapes["x"])
    check(graph.model(), graph.inputs, device)


def norm_over_channels(other):
    return [
        node("Conv", "x w", "c"),
        node("Transpose", "c", "t", perm=[0, 2, 1]),
        node("Pow", "t two", "squares"),
        node("ReduceMean", "squares last", "mean"),
        node("Add", "mean epsilon", "variance"),
        node("Sqrt", "variance", "root"),
        node("Div", "t root", "normal"),
        node("Transpose", "normal", "back", perm=[0, 2, 1]),
        node("Erf", "back", "bent"),
        node("Add", f"bent {other}", "sum"),
        node("Conv", "sum w", "y"),
    ], {"w": noise(12, 12, 1), "two": np.float32(2), "last": ints(-1), "epsilon": np.float32(0.1)}


@pytest.mark.parametrize(
    ("other", "shape", "fuses"),
    [("c", (), True), ("z", (2, 1, 7), True), ("z", (1, 12, 7), False), ("z", (7,), False)],
)
def test_a_norm_runs_the_formula_behind_its_transpose(device, other, shape, fuses):
    """With "c", the formula reads what the norm would otherwise write over."""
    nodes, constants = norm_over_channels(other)
    stats, _ = checked(nodes, {"x": X, "z": noise(*shape)}, device, constants)
    copies_in_and_out = convolutions = 2
    assert (stats.dispatches == copies_in_and_out + convolutions + 1) == fuses


def test_such_a_norm_in_float16_storage(device):
    nodes, constants = norm_over_channels("c")
    check(build(nodes, {"x": X}, "y sum", constants), {"x": X}, device, 5e-3, precision="float16")


def test_a_formula_that_broadcasts_a_transposed_product(device):
    nodes = [node("MatMul", "x w", "p"), node("Transpose", "p", "t", perm=[2, 0, 1])]
    inputs = {"x": X[:1], "z": noise(1, 3, 12)}
    checked([*nodes, node("Mul", "z t", "y")], inputs, device, {"w": noise(7, 5)})


@pytest.mark.parametrize("axes", [[], [0], [-1], [0, 2]])
@pytest.mark.parametrize("op_type", ["ReduceSum", "ReduceMin", "ReduceL2"])
def test_the_terms_of_a_reduction_are_not_stored(device, op_type, axes):
    nodes = [node("Sub", "a b", "d"), node("Mul", "d c", "e")]
    nodes += [node(op_type, "e axes", "y", keepdims=len(axes) % 2)]
    inputs = {"a": noise(3, 5, 8), "b": noise(5, 1), "c": noise(8, seed=1)}
    stats, layers = checked(nodes, inputs, device, {"axes": ints(*axes)})
    assert (layers, stats.dispatches) == (["Reduce"], 1)


@pytest.mark.parametrize("length", [0, 300_001])
def test_a_dot_product_of_no_terms_or_of_many(device, length):
    inputs = {"a": abs(noise(length, 1)), "b": abs(noise(1, 2))}
    nodes = [node("Mul", "a b", "p"), node("ReduceSum", "p", "y", axes=[0])]
    (y,) = run(build(nodes, inputs, opset=11), inputs, device)
    assert_same(y, (inputs["a"] * inputs["b"]).sum(0, np.float64, keepdims=True).astype("f4"))


def test_a_count_and_a_maximum_of_rounded_values(device):
    nodes = [node("Greater", "x zero", "g"), node("Cast", "g", "ones", to=7)]
    nodes += [node("ReduceSum", "ones", "y"), node("Cast", "x", "half", to=10)]
    nodes += [node("Add", "half half", "twice"), node("ReduceMax", "twice", "z")]
    checked(nodes, {"x": X}, device, {"zero": np.float32(0)}, "y z", tolerance=0)


@pytest.mark.parametrize(
    ("filters", "options", "fuses"),
    [
        ((12, 12, 3), {"pads": [2, 2], "dilations": [2]}, True),
        ((12, 12, 1), {}, True),
        ((12, 1, 1), {"group": 12}, False),
    ],
)
@pytest.mark.parametrize("channels", [12, 6])
def test_a_convolution_rectifies_what_it_reads(device, channels, filters, options, fuses):
    filters = tuple(channels if dim == 12 else dim for dim in filters)
    options = {**options, "group": channels // filters[1]}
    nodes = [node("LeakyRelu", "x", "r", alpha=0.2), node("Conv", "r w", "c", **options)]
    nodes += [node("Conv", "r v", "z", **options), node("Add", "c x", "y")]
    constants = {"w": noise(*filters), "v": noise(*filters, seed=1)}
    _, layers = checked(nodes, {"x": X[:, :channels]}, device, constants, "y z")
    assert ("LeakyRelu" not in layers) == fuses


def test_a_slope_that_would_spoil_the_padding_stays_outside(device):
    nodes = [node("LeakyRelu", "x", "r", alpha=np.inf), node("Conv", "r w", "y", pads=[1, 1])]
    proto = build(nodes, {"x": X}, constants={"w": noise(4, 12, 3)})
    assert_same(run(proto, {"x": abs(X)}, device)[0], oracle(proto, {"x": abs(X)})[0])
