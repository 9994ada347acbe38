"""What exporters write for real models, in small."""

import numpy as np
import pytest
from graphs import assert_same, build, check, check_op, ints, node, noise, run

import wgpu_runtime as wr


def dispatches(proto, inputs, device):
    with wr.Worker(wr.load(proto), backend="gpu", device=device) as worker:
        return [(x.op_type, x.dispatches) for x in worker.trace(inputs).layers if x.dispatches]


@pytest.mark.parametrize("op_type", ["AveragePool", "MaxPool"])
@pytest.mark.parametrize("side", [3, 300])
def test_a_window_far_larger_than_the_image(device, op_type, side):
    window = {"kernel_shape": [1280] * 2, "strides": [1280] * 2, "ceil_mode": 1}
    check_op(device, op_type, noise(1, 2, side, side) + 1, **window, tolerance=1e-4)


@pytest.mark.parametrize("optimize", [False, True])
def test_constants_may_feed_an_operator_that_the_host_lacks(optimize):
    nodes = [
        node("SkipLayerNormalization", "w w b b", "g", domain="com.microsoft"),
        node("Add", "x g", "y"),
    ]
    inputs = {"x": noise(3, 4)}
    proto = build(nodes, inputs, constants={"w": noise(1, 1, 4), "b": noise(4)})
    check(proto, inputs, optimize=optimize)


@pytest.mark.parametrize("optimize", [False, True])
def test_an_empty_bin_has_the_phase_0_and_the_others_what_the_graph_says(optimize):
    nodes = [
        node("STFT", "x step _ length", "spectrum"),
        node("Gather", "spectrum zero", "real", axis=3),
        node("Gather", "spectrum one", "imaginary", axis=3),
        node("Div", "imaginary real", "ratio"),
        node("Atan", "ratio", "angle"),
        node("Greater", "imaginary nothing", "is_above"),
        node("Add", "angle pi", "above"),
        node("Sub", "angle pi", "below"),
        node("Where", "is_above above below", "turned"),
        node("Less", "real nothing", "is_left"),
        node("Where", "is_left turned angle", "y"),
        node("Div", "x x", "other_ratio"),
        node("Atan", "other_ratio", "z"),
    ]
    inputs = {"x": np.concatenate([np.zeros(8), -np.ones(8), noise(8)], dtype="f")[None]}
    constants = {"step": 8, "length": 8, "zero": 0, "one": 1}
    constants |= {"nothing": np.float32(0), "pi": np.float32(np.pi)}
    y, z = run(build(nodes, inputs, "y z", constants), inputs, optimize=optimize)
    spectrum = np.fft.rfft(noise(8).astype(np.float64))
    expected = np.stack([np.zeros(5), [np.pi, 0, 0, 0, 0], np.angle(spectrum + 0j)])
    expected[np.isclose(expected, np.pi)] = -np.pi  # The graph's choice for a negative real bin.
    assert_same(y[0], expected.astype(np.float32))
    assert np.isnan(z[0, :8]).all()
    again, ratio = run(build(nodes, inputs, "y ratio", constants), inputs, optimize=optimize)
    np.testing.assert_array_equal(again, y)
    assert np.isnan(ratio[0, 0]).all()


@pytest.mark.parametrize(("order", "count"), [((0, 3, 1, 2), 1), ((0, 1, 2, 3), None)])
def test_a_normalization_over_channels_fuses(device, order, count):
    nodes = [
        node("Transpose", "given", "x", perm=order),
        node("ReduceMean", "x", "mean", axes=[1]),
        node("Sub", "x mean", "centered"),
        node("Mul", "centered centered", "square"),
        node("ReduceMean", "square", "variance", axes=[1]),
        node("Add", "variance epsilon", "padded"),
        node("Sqrt", "padded", "deviation"),
        node("Div", "centered deviation", "unit"),
        node("Mul", "unit scale", "scaled"),
        node("Add", "scaled bias", "shifted"),
        node("Transpose", "shifted", "y", perm=np.argsort(order).tolist()),
    ]
    inputs = {"given": noise(2, 8, 3, 8)}
    constants = {"epsilon": np.float32(0.01), "scale": noise(8, 1, 1), "bias": noise(1, 8, 1, 1)}
    proto = build(nodes, {"given": (np.float32, None)}, constants=constants, opset=17)
    check(proto, inputs, device)
    ((op_type, actual),) = dispatches(proto, inputs, device)
    assert op_type == "Normalization" and count in (None, actual)


@pytest.mark.parametrize(("cut", "angles"), [(4, (5, 8)), (4, (2, 1, 1, 5, 1)), (3, (5, 8))])
def test_a_rotary_embedding_fuses(device, cut, angles):
    nodes = [
        node("Slice", "x start cut last", "low"),
        node("Slice", "x cut end last", "high"),
        node("Neg", "high", "negated"),
        node("Concat", "negated low", "swapped", axis=-1),
        node("Mul", "swapped sin", "turned"),
        node("Mul", "x cos", "kept"),
        node("Add", "kept turned", "y"),
    ]
    inputs = {"x": noise(2, 3, 5, 8), "cos": noise(*angles), "sin": noise(*angles, seed=1)}
    constants = {"start": ints(0), "cut": ints(cut), "end": ints(8), "last": ints(-1)}
    check(proto := build(nodes, inputs, constants=constants), inputs, device)
    ((op_type, count),) = dispatches(proto, inputs, device)
    assert op_type == "Rotation" and (count == 1) == ((cut, angles) == (4, (5, 8)))


@pytest.mark.parametrize(
    ("queries", "merged", "mask"),
    [
        (1, (2, 6, 7, 8), (2, 1, 1, 7)),
        (5, (2, 6, 7, 8), (6, 5, 7)),
        (5, (1, 6, 14, 8), (14,)),
        (5, (2, 6, 7, 8), (3, 1, 1, 1, 7)),
    ],
)
@pytest.mark.parametrize("flat", [None, (-1, 7, 8), (-1, 8, 7)])
def test_repeated_heads_are_not_copied(device, queries, merged, mask, flat):
    nodes = [
        *(node("Expand", f"{x} groups", f"{x}5") for x in "kv"),
        *(node("Reshape", f"{x}5 merged", f"{x}4") for x in "kv"),
        node("Transpose", "k4", "keys", perm=[0, 1, 3, 2]),
        node("MatMul", "q keys", "scores"),
        node("Add", "scores mask", "masked"),
        node("Softmax", "masked", "weights"),
        node("MatMul", "weights v4", "y"),
    ]
    inputs = {x: noise(2, 2, 1, 7, 8, seed=seed) for seed, x in enumerate("kv")}
    inputs |= {"q": noise(2, 6, queries, 8), "mask": noise(*mask)}
    constants = {"groups": ints(2, 2, 3, 7, 8), "merged": ints(*merged)}
    if flat:
        nodes[4:5] = [
            node("Shape", "k4", "dims"),
            node("Gather", "dims order", "swapped"),
            node("Reshape", "k4 flat", "stack"),
            node("Transpose", "stack", "turned", perm=[0, 2, 1]),
            node("Reshape", "turned swapped", "keys"),
        ]
        constants |= {"order": ints(0, 1, 3, 2), "flat": ints(*flat)}
    check(proto := build(nodes, inputs, constants=constants), inputs, device)
    if merged[0] == 2 and len(mask) < 5 and flat != (-1, 8, 7):
        assert dispatches(proto, inputs, device) == [("GroupedAttention", 1)]
        nodes[4:] = [node("Attention", "q k4 v4", "y")]
        check(proto := build(nodes, inputs, constants=constants, opset=23), inputs, device)
        assert dispatches(proto, inputs, device) == [("Attention", 1)]


def test_a_cast_to_the_same_type_hides_no_pattern(device):
    nodes = [
        node("MatMul", "x x", "scores"),
        node("Softmax", "scores", "weights"),
        node("Cast", "weights", "same", to=1),
        node("Cast", "same", "still", to=1),
        node("MatMul", "still x", "y"),
    ]
    inputs = {"x": noise(2, 8, 8)}
    check(proto := build(nodes, inputs), inputs, device)
    assert [op_type for op_type, _ in dispatches(proto, inputs, device)] == ["Attention"]


def test_quantized_vectors_are_decoded_once(device):
    nodes = [node("DequantizeLinear", "codes scale zero", "bias"), node("Add", "x bias", "y")]
    constants = {"codes": noise(8, dtype=np.int8), "scale": np.float32(0.1), "zero": np.int8(3)}
    inputs = {"x": noise(3, 8)}
    check(proto := build(nodes, inputs, constants=constants), inputs, device)
    assert dispatches(proto, inputs, device) == [("Add", 1)]


def test_a_rotation_of_two_empty_halves():
    nodes = [node("Slice", "x zero zero last", name) for name in ("low", "high")]
    nodes += [node("Neg", "high", "n"), node("Concat", "n low", "turned", axis=-1)]
    nodes += [node("Mul", "x cos", "a"), node("Mul", "turned sin", "b"), node("Add", "a b", "y")]
    inputs = {"x": noise(2, 1), "cos": noise(2, 0), "sin": noise(2, 0)}
    check(build(nodes, inputs, constants={"zero": ints(0), "last": ints(-1)}), inputs)
