import numpy as np
import pytest
from conftest import open_device
from graphs import assert_same, build, check, ints, node, noise, oracle, run, run_op
from hypothesis import given
from hypothesis import strategies as st

import wgpu_runtime as wr

X = noise(2, 6, 8)


def compiled(proto):
    return [layer.op_type for layer in wr.Worker(wr.load(proto)).storage.layers]


def test_constants_fold_and_dead_layers_go():
    nodes = [node("Transpose", "w", "t"), node("Exp", "x", "dead"), node("MatMul", "x t", "y")]
    proto = build(nodes, {"x": X}, constants={"w": noise(4, 8)})
    assert compiled(proto) == ["MatMul"]
    check(proto, {"x": X})


def test_a_huge_constant_is_not_folded():
    nodes = [node("Expand", "one shape", "huge"), node("Slice", "huge starts ends", "y")]
    constants = {
        "one": np.float32(1),
        "shape": ints(10**5, 10**5),
        "starts": ints(0, 0),
        "ends": ints(2, 3),
    }
    np.testing.assert_array_equal(
        run(build(nodes, {}, constants=constants), {})[0], np.ones((2, 3))
    )


def test_fusion_hides_no_output(device):
    x, nodes = noise(1, 4, 5, 5), [node("Conv", "x w", "c"), node("Relu", "c", "y")]
    results = check(build(nodes, {"x": x}, "c y", {"w": noise(4, 4, 3, 3)}), {"x": x}, device)
    assert results[0].min() < 0 == results[1].min()


@pytest.mark.parametrize("bias", ["", " b"])
def test_batch_norm_folds_into_its_convolution(bias):
    x = noise(1, 4, 5, 5)
    nodes = [
        node("Conv", "x w" + bias, "c", name="conv"),
        node("BatchNormalization", "c scale shift mean variance", "n", name="norm", epsilon=0.1),
        node("Relu", "n", "y", name="relu"),
    ]
    constants = {name: noise(8, seed=i) for i, name in enumerate(["b", "scale", "shift", "mean"])}
    proto = build(
        nodes, {"x": x}, constants=constants | {"w": noise(8, 4, 3, 3), "variance": noise(8) ** 2}
    )
    (layer,) = wr.Worker(wr.load(proto)).storage.layers
    assert layer.sources == ("conv", "norm", "relu")
    check(proto, {"x": x})


@pytest.mark.parametrize(
    "shape", [(), (4,), (6, 1), (2, 6, 4), (3, 1, 1, 1), (1, 1, 1, 1)], ids=str
)
@pytest.mark.parametrize("constant", [False, True])
def test_an_epilogue_takes_any_operand_that_broadcasts(device, shape, constant):
    nodes = [node("MatMul", "x w", "p"), node("Sub", "e p", "d"), node("Mul", "d p", "y")]
    inputs, constants = {"x": X}, {"w": noise(8, 4)}
    (constants if constant else inputs)["e"] = noise(*shape)
    proto = build(nodes, inputs, constants=constants)
    assert compiled(proto) == ["MatMul"]
    check(proto, inputs, device)


def normalization(centered, reciprocal, axes=(-1,), scale=(8,)):
    source = "centred" if centered else "x"
    nodes = [node("ReduceMean", "x axes", "mean"), node("Sub", "x mean", "centred")] * centered
    nodes += [
        node("Mul", f"{source} {source}", "sq")
        if reciprocal
        else node("Pow", f"{source} two", "sq"),
        node("ReduceMean", "sq axes", "variance"),
        node("Add", "epsilon variance", "padded"),
        node("Sqrt", "padded", "root"),
        *[node("Reciprocal", "root", "inverse"), node("Mul", f"inverse {source}", "unit")]
        * reciprocal,
        *[node("Div", f"{source} root", "unit")] * (not reciprocal),
        node("Mul", "scale unit", "scaled"),
        node("Add", "scaled shift", "y"),
    ]
    constants = {"axes": ints(*axes), "two": np.float32(2), "epsilon": np.float32(0.25)}
    return build(
        nodes, {"x": X}, constants=constants | {"scale": noise(*scale), "shift": noise(8, seed=1)}
    )


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("reciprocal", [False, True])
def test_spelled_out_normalisation_becomes_one_layer(centered, reciprocal):
    proto = normalization(centered, reciprocal)
    assert compiled(proto) == ["Normalization"]
    check(proto, {"x": X})


@pytest.mark.parametrize(
    "options", [{"axes": (1,)}, {"axes": (1, 2)}, {"scale": (3, 1, 1, 1)}], ids=str
)
def test_near_misses_of_normalisation_are_right(options):
    check(normalization(True, False, **options), {"x": X})


@st.composite
def random_graphs(draw):
    """Every value is [4, 4, 4], so that any layer can read any of them."""
    names, nodes = ["x", "z"], []
    for index in range(draw(st.integers(3, 12))):
        a, b = (draw(st.sampled_from(names[-4:])) for _ in "ab")
        op_type, inputs, attributes = draw(
            st.sampled_from(
                [
                    ("Add", f"{a} {b}", {}),
                    ("Mul", f"{a} half", {}),
                    ("Sub", f"row {a}", {}),
                    ("Max", f"{a} {b}", {}),
                    ("Tanh", a, {}),
                    ("Identity", a, {}),
                    ("Transpose", a, {"perm": [2, 0, 1]}),
                    ("Slice", f"{a} last before_first one back", {}),
                    ("Softmax", a, {}),
                    ("MatMul", f"{a} w", {}),
                    ("MatMul", f"{a} {b}", {}),
                    ("Conv", f"{a} filters row", {"pads": [1, 1]}),
                    ("LayerNormalization", f"{a} row", {"epsilon": 1.0}),
                ]
            )
        )
        nodes.append(node(op_type, inputs, f"t{index}", **attributes))
        names.append(f"t{index}")
    outputs = {names[-1], *draw(st.lists(st.sampled_from(names[2:]), max_size=2))}
    constants = {
        "half": np.float32(0.5),
        "row": noise(4),
        "w": noise(4, 4) / 2,
        "filters": noise(4, 4, 3) / 3,
    }
    constants |= {"last": ints(-1), "before_first": ints(-5), "one": ints(1), "back": ints(-1)}
    inputs = {"x": noise(4, 4, 4) / 2, "z": noise(4, 4, 4, seed=1) / 2}
    return build(nodes, inputs, " ".join(sorted(outputs)), constants), inputs


@given(random_graphs())
def test_random_graphs_agree_with_and_without_optimisation(software_device, case):
    expected = oracle(*case)
    for optimize in (True, False):
        for actual, wanted in zip(
            run(*case, software_device, optimize=optimize), expected, strict=True
        ):
            assert_same(actual, wanted, 1e-4)


def test_sibling_products_become_one(device):
    nodes = [node("MatMul", f"x w{i}", f"p{i}") for i in range(4)]
    nodes += [node("Add", "b0 p0", "q"), node("Add", "p2 b2", "v"), node("Tanh", "p3", "gate")]
    nodes += [node("Concat", "v p1 q gate", "y", axis=-1)]
    constants = {f"w{i}": noise(8, 4 * i + 4) for i in range(4)} | {"b0": noise(4), "b2": noise(12)}
    proto = build(nodes, {"x": X}, constants=constants)
    assert sorted(compiled(proto)) == ["Concat", "MatMul", "MatMul", "Split"]
    check(proto, {"x": X}, device)


@pytest.mark.parametrize(
    ("shape", "fused"), [((2, -1, 4), True), ((2, 12, 2), False), ((0, 1, 4), False)]
)
def test_an_epilogue_reaches_a_gemm_through_its_reshape(shape, fused):
    nodes = [node("Gemm", "x w b", "p"), node("Reshape", "p shape", "r"), node("Tanh", "r", "y")]
    inputs, constants = (
        {"x": noise(12, 8)},
        {"w": noise(8, 4), "b": noise(4), "shape": ints(*shape)},
    )
    proto = build(nodes, inputs, constants=constants)
    assert (compiled(proto) == ["Reshape", "MatMul"]) == fused
    check(proto, inputs)


@pytest.mark.parametrize("outputs", ["y", "y mean variance"])
def test_batch_norm_in_training_mode_is_not_folded(outputs):
    inputs = {"x": noise(2, 3, 4, 4)}
    nodes = [
        node("Conv", "x w", "c"),
        node("BatchNormalization", "c s b m v", "y mean variance", training_mode=1),
    ]
    constants = {name: abs(noise(4, seed=ord(name))) for name in "sbmv"}
    check(build(nodes, inputs, outputs, {"w": noise(4, 3, 1, 1), **constants}), inputs)


def test_division_is_rounded_exactly():
    """Else the Floor of 21 / 7 could be 2."""
    a, b = noise(4000), noise(4000, seed=1)
    a[:999], b[:999] = 3 * np.arange(1, 1000), np.arange(1, 1000)
    for device in (None, open_device(kernels="hardware")):
        np.testing.assert_array_equal(run_op(device, "Div", a, b), a / b)


@pytest.mark.parametrize("kernels", ["software", "hardware"])
def test_long_rows_are_summed_through_subgroups_where_there_are_some(kernels):
    x = noise(3, 4100)
    nodes = [node("LayerNormalization", "x w", "n"), node("Softmax", "n", "y")]
    proto = build(nodes, {"x": x}, "n y", {"w": noise(4100)})
    check(proto, {"x": x}, open_device(kernels=kernels))
