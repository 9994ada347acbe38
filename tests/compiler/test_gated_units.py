"""A formula over two products of one input runs as one product, with interleaved columns."""

import dataclasses

import numpy as np
import onnx
import pytest
from conftest import open_device
from graphs import assert_same, build, checked, ints, node, noise, oracle

import wgpu_runtime as wr
from wgpu_runtime.graph import Constant, interleaved

SWIGLU = [
    node("MatMul", "x gate", "g"),
    node("MatMul", "x up", "u"),
    node("Sigmoid", "g", "s"),
    node("Mul", "g s", "silu"),
    node("Mul", "silu u", "y"),
]


def weights(k, n):
    return {name: noise(k, n, seed=at) / k**0.5 for at, name in enumerate(["gate", "up"])}


def result(model, x, **options):
    with wr.Worker(model, **options) as worker:
        return worker.run(x)["y"], worker.stats


@pytest.mark.parametrize(("rows", "n"), [((), 40), ((1,), 1), ((2, 3), 7), ((70,), 50), ((0,), 8)])
def test_it_is_one_dispatch(device, rows, n):
    stats, layers = checked(SWIGLU, {"x": noise(*rows, 12)}, device, weights(12, n))
    assert layers == ["MatMul"]
    assert stats.dispatches == (0 not in rows)


def test_the_first_input_of_the_formula_may_be_the_later_product(device):
    nodes = [*SWIGLU[:2], node("Sub", "u g", "y")]
    assert checked(nodes, {"x": noise(5, 12)}, device, weights(12, 9))[1] == ["MatMul"]


@pytest.mark.parametrize("kind", ["int4", "int8"])
@pytest.mark.parametrize("rows", [1, 3, 40])
def test_quantised_weights_are_interleaved_too(device, kind, rows):
    x = noise(rows, 128)
    model = wr.quantize(wr.load(build(SWIGLU, {"x": x}, constants=weights(128, 37))), kind)
    actual, stats = result(model, x, device=device)
    assert_same(actual, result(model, x, backend="cpu")[0])
    assert stats.dispatches == 1


@pytest.mark.parametrize(
    ("nodes", "outputs", "more"),
    [
        (SWIGLU, "y g", {}),
        (SWIGLU, "y", {"up": noise(12, 1)}),
        ([*SWIGLU, node("MatMul", "z up", "other")], "y other", {}),
        ([SWIGLU[0], node("MatMul", "z up", "u"), *SWIGLU[2:]], "y", {}),
        ([*SWIGLU, node("Mul", "y two", "wide")], "wide", {"two": np.full((1, 1, 1), 2, "f")}),
    ],
    ids=["a result is needed", "it broadcasts", "a shared weight", "two inputs", "a higher rank"],
)
def test_other_products_stay_apart(device, nodes, outputs, more):
    inputs = {"x": noise(5, 12), "z": noise(5, 12, seed=1)}
    _, layers = checked(nodes, inputs, device, weights(12, 8) | more, outputs)
    assert layers.count("MatMul") == sum(each.op_type == "MatMul" for each in nodes)


@pytest.mark.parametrize(("m", "k", "n"), [(3, 16, 333), (301, 64, 9), (2, 300, 13)])
def test_operands_beyond_one_binding(m, k, n):
    device = open_device(poison=True)
    device._gpu.target = dataclasses.replace(device._gpu.target, max_binding=16384)
    stats, layers = checked(SWIGLU, {"x": noise(m, k)}, device, weights(k, n))
    assert layers == ["MatMul"]
    assert stats.dispatches > 1


@pytest.mark.parametrize("kind", [None, "int8"])
def test_a_budget_streams_the_columns_in_pairs(software_device, kind, tmp_path):
    x = noise(3, 32)
    proto = build(SWIGLU, {"x": x}, constants=weights(32, 1501))
    expected = oracle(proto, {"x": x})[0]
    onnx.save(proto, path := tmp_path / "gated.onnx", save_as_external_data=True)
    model = wr.load(path)
    if kind:
        model = wr.quantize(model, kind)
        expected, _ = result(model, x, backend="cpu")
    actual, stats = result(model, x, device=software_device, budget_bytes=40_000)
    assert_same(actual, expected)
    assert stats.dispatches > 2


@pytest.mark.parametrize("axis", [0, 1])
def test_any_slice_of_an_interleaved_constant(axis):
    even, odd = noise(4, 4), noise(4, 4, seed=1)
    woven = interleaved(Constant.of(even), Constant.of(odd), axis)
    read, whole = woven.slicer(axis), np.insert(odd, range(4), even, axis)
    for span in (range(8), range(1, 4), range(3, 7), range(7, 8)):
        np.testing.assert_array_equal(read(span), whole.take(span, axis))
    np.testing.assert_array_equal(woven.array(), whole)


END = np.iinfo(np.int64).max
GATE = [node("Sigmoid", "b", "s"), node("Sub", "a s", "y")]


def halves(kind, n, cut="Split", k=12):
    """A formula over the halves of one product with a bias, and its constants."""
    axis = -1 if kind == "MatMul" else 1
    nodes = [node("MatMul", "x w", "p"), node("Add", "p bias", "r")]
    constants = {"w": noise(k, 2 * n) / k**0.5, "bias": noise(2 * n, seed=1)}
    if kind == "Conv":
        nodes = [node("Conv", "x w bias", "p", pads=[1, 1]), node("Relu", "p", "r")]
        constants["w"] = noise(2 * n, k, 3) / k**0.5
    if cut == "Split":
        return [*nodes, node("Split", "r", "a b", axis=axis, num_outputs=2), *GATE], constants
    constants |= {"zero": ints(0), "n": ints(n), "end": ints(END), "axis": ints(axis)}
    nodes += [
        node("Slice", "r zero end zero one", "all"),
        node("Slice", "all n end axis", "a"),
        node("Slice", "all zero n axis one", "b"),
    ]
    return [*nodes, *GATE], constants | {"one": ints(1)}


@pytest.mark.parametrize("n", [1, 7, 40])
@pytest.mark.parametrize("cut", ["Split", "Slice"])
@pytest.mark.parametrize("kind", ["MatMul", "Conv"])
def test_the_halves_of_one_product(device, kind, cut, n):
    nodes, constants = halves(kind, n, cut)
    assert checked(nodes, {"x": noise(3, 12, 12)}, device, constants)[1] == [kind]


@pytest.mark.parametrize(
    ("cut", "outputs", "more", "given"),
    [
        ("Split", "y a", {}, {}),
        ("Split", "y r", {}, {}),
        ("Split", "y", {"bias": noise(12, 12)}, {}),
        ("Split", "y", {}, {"bias": noise(12)}),
        ("Slice", "y", {"axis": ints(1)}, {}),
        ("Slice", "y", {"n": ints(1)}, {}),
        ("Slice", "y", {}, {"n": ints(6)}),
    ],
    ids=["a half", "the whole", "a matrix", "an input", "rows", "unequal", "a given bound"],
)
def test_other_halves_stay_apart(device, cut, outputs, more, given):
    nodes, constants = halves("MatMul", 6, cut)
    constants = {name: x for name, x in (constants | more).items() if name not in given}
    _, layers = checked(nodes, {"x": noise(3, 12, 12), **given}, device, constants, outputs)
    assert cut in layers


@pytest.mark.parametrize("kind", ["MatMul", "Conv"])
def test_a_budget_and_a_binding_cut_the_halves_in_pairs(kind, tmp_path):
    x, (nodes, constants) = noise(1, 32, 32), halves(kind, 301, k=32)
    proto = build(nodes, {"x": x}, constants=constants)
    expected, device = oracle(proto, {"x": x})[0], open_device(poison=True)
    onnx.save(proto, path := tmp_path / "halves.onnx", save_as_external_data=True)
    assert_same(result(wr.load(path), x, device=device, budget_bytes=60_000)[0], expected)
    device._gpu.target = dataclasses.replace(device._gpu.target, max_binding=32768)
    assert_same(result(wr.load(path), x, device=device)[0], expected)
