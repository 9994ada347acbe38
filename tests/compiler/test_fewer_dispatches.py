"""Rewrites that save dispatches or weights give the results of the graph as it was written."""

import numpy as np
import onnx
import pytest
from graphs import assert_same, build, check, checked, ints, node, noise, oracle, run

import wgpu_runtime as wr

MICROSOFT = "com.microsoft"
X = noise(2, 4, 9)


@pytest.mark.parametrize("inputs", ["t zeros", "zeros t"])
def test_arithmetic_with_a_fill_of_the_same_shape_fuses(device, inputs):
    nodes = [
        node("MatMul", "x w", "t"),
        node("Shape", "t", "shape"),
        node("ConstantOfShape", "shape", "zeros"),
        node("Sub", inputs, "y"),
    ]
    declared = {"x": (np.float32, ["a", "b", 9])}
    stats, _ = checked(nodes, {"x": X}, device, {"w": noise(9, 4)}, declared=declared)
    assert stats.dispatches == 1


@pytest.mark.parametrize(
    ("pads", "value", "mode", "folds"),
    [
        ([0, 0, 2, 0, 0, 1], 0, "constant", True),
        ([0, 0, 2, 0, 0, 1], 1, "constant", False),
        ([0, 0, 2, 0, 0, 1], 0, "reflect", False),
        ([0, 0, -1, 0, 0, 1], 0, "constant", False),
        ([1, 0, 0, 0, 0, 0], 0, "constant", False),
    ],
)
def test_only_zeros_around_the_picture_join_a_convolution(device, pads, value, mode, folds):
    nodes = [node("Pad", "x pads value", "p", mode=mode), node("Conv", "p w", "y", pads=[1, 0])]
    constants = {"pads": ints(*pads), "value": np.float32(value), "w": noise(5, 4, 3)}
    _, layers = checked(nodes, {"x": X}, device, constants)
    assert ("Pad" not in layers) == folds


@pytest.mark.parametrize("position", [-4, 3])
def test_a_gather_at_a_constant_position_is_a_view(device, position):
    nodes = [node("Gather", "x at", "g", axis=1), node("Exp", "g", "y")]
    assert checked(nodes, {"x": X}, device, {"at": np.int64(position)})[0].dispatches == 1


@pytest.mark.parametrize("back", [1, 5])
def test_so_is_one_at_a_position_that_follows_from_the_shape(device, back):
    nodes = [node("Shape", "x", "dims"), node("Gather", "dims one", "length")]
    nodes += [node("Sub", "length back", "at"), node("Gather", "x at", "g", axis=1)]
    constants, declared = {"one": np.int64(1), "back": np.int64(back)}, {"x": ("f4", [2, "n", 9])}
    stats, _ = checked(
        [*nodes, node("Exp", "g", "y")], {"x": X}, device, constants, declared=declared
    )
    assert stats.dispatches == 1


@pytest.mark.parametrize("budget", [None, 30_000])
@pytest.mark.parametrize("dtype", [None, "int8"])
def test_a_row_of_a_table_at_the_length_of_the_input(device, dtype, budget):
    nodes = [node("Shape", "x", "dims"), node("Gather", "dims zero", "length")]
    nodes += [node("Gather", "table length", "row"), node("Add", "x row", "y")]
    x, table = noise(3, 64), noise(999, 64)
    proto = build(nodes, {"x": ("f4", ["n", 64])}, constants={"zero": np.int64(0), "table": table})
    model = wr.quantize(wr.load(proto), dtype) if dtype else wr.load(proto)
    expected = wr.Worker(model, backend="cpu").run(x)["y"]
    with wr.Worker(model, device=device, budget_bytes=budget) as worker:
        assert_same(worker.run(x)["y"], expected)


def test_a_constant_position_out_of_range_is_refused(device):
    nodes, declared = [node("Gather", "x at", "y", axis=1)], {"x": (np.float32, None)}
    with pytest.raises(wr.Error, match="out of range"):
        run(build(nodes, declared, constants={"at": np.int64(4)}), {"x": X}, device)


def test_a_mask_is_searched_once(device):
    nodes = [node("NonZero", "m", name) for name in "ab"]
    nodes += [node("Shape", "b", "z"), node("Add", "a b", "y")]
    _, layers = checked(nodes, {"m": X > 0}, device, outputs="y z")
    assert layers.count("NonZero") == 1


@pytest.mark.parametrize("size", [8, 260])
def test_attention_takes_the_condition_of_its_mask_and_hides_no_nan(device, size):
    nodes = [
        node("MatMul", "q k", "s"),
        node("Where", "keep zero lowest", "mask"),
        node("Add", "s mask", "masked"),
        node("Softmax", "masked", "p"),
        node("MatMul", "p v", "y"),
    ]
    inputs = {"q": noise(2, 3, size), "k": noise(2, size, 5), "v": noise(2, 5, 4)}
    inputs["keep"] = np.tri(3, 5, dtype=bool)
    inputs["k"][1, 0, 4] = np.nan
    constants = {"zero": np.float32(0), "lowest": np.float32(-np.inf)}
    proto = build(nodes, inputs, constants=constants)
    (y,) = run(proto, inputs, device)
    assert_same(y[0], oracle(proto, inputs)[0][0])
    assert np.isnan(y[1]).all()
    assert [x.op_type for x in wr.Worker(wr.load(proto)).storage.layers] == ["Attention"]


@pytest.mark.parametrize(("kind", "more"), [("", " shift bias"), ("Simplified", " bias")])
def test_the_sum_of_a_skip_norm_joins_its_product(device, kind, more):
    norm = node(f"Skip{kind}LayerNormalization", "t x gain" + more, "y _ _ sum", domain=MICROSOFT)
    constants = {name: noise(9, seed=at) for at, name in enumerate(["gain", *more.split()])}
    constants["w"] = noise(9, 9)
    stats, _ = checked([node("MatMul", "x w", "t"), norm], {"x": X}, device, constants, "y sum")
    assert stats.dispatches == 2


def attention_over(project):
    nodes = [each for name in "qkv" for each in project(name)]
    nodes += [node("Transpose", "k", "t", perm=[0, 2, 1]), node("MatMul", "q t", "s")]
    return [*nodes, node("Softmax", "s", "p"), node("MatMul", "p v", "y")]


def test_dynamically_quantized_projections_merge(device):
    def project(name):
        yield node("MatMulInteger", f"codes {name}.w zero", f"{name}.sums")
        yield node("Cast", f"{name}.sums", f"{name}.floats", to=1)
        yield node("Mul", f"scale {name}.scale", f"{name}.factor")
        yield node("Mul", f"{name}.floats {name}.factor", f"{name}.scaled")
        yield node("Add", f"{name}.bias {name}.scaled", name)

    nodes = [node("DynamicQuantizeLinear", "x", "codes scale zero"), *attention_over(project)]
    constants = {}
    for seed, (name, width) in enumerate(zip("qkv", (32, 32, 64), strict=True)):
        # Seven bits, or ONNX Runtime's sums saturate on some processors.
        constants[f"{name}.w"] = noise(16, width, dtype=np.int8, seed=seed) >> 1
        constants[f"{name}.scale"] = noise(*[width] * (seed > 0), seed=seed) / 300
        constants[f"{name}.bias"] = noise(width, seed=9 + seed)
    assert checked(nodes, {"x": noise(2, 5, 16)}, device, constants)[0].dispatches == 3


def four_bits(name, n, seed=0):
    constants = {f"{name}.w": noise(n, 2, 16, dtype=np.uint8, seed=seed)}
    constants[f"{name}.scales"] = noise(n, 2, seed=seed) / 30
    options = {"K": 64, "N": n, "bits": 4, "block_size": 32, "domain": MICROSOFT}
    return node("MatMulNBits", f"x {name}.w {name}.scales", name, **options), constants


def test_four_bit_projections_merge(device):
    products = {name: four_bits(name, 32, seed) for seed, name in enumerate("qkv")}
    constants = {key: x for _, own in products.values() for key, x in own.items()}
    nodes = attention_over(lambda name: products[name][:1])
    assert checked(nodes, {"x": noise(1, 3, 64)}, device, constants)[0].dispatches == 2


TABLE, IDS = noise(301, 18), {"ids": ints(0, 300, -2, 33)}
LOOKUP = node("Gather", "table ids", "x")


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        ([node("Transpose", "table", "w"), node("MatMul", "x w", "y")], {}),
        ([node("MatMul", "x w", "y")], {"w": TABLE.T}),
        ([node("Gemm", "x table bias", "y", transB=1, alpha=0.5)], {"bias": noise(301)}),
    ],
)
def test_a_tied_table_is_on_the_device_once(device, nodes, constants):
    stats, _ = checked([LOOKUP, *nodes], IDS, device, {"table": TABLE, **constants}, "x y")
    assert stats.weight_bytes < 1.3 * TABLE.nbytes


def test_a_table_that_differs_in_its_last_element_is_not_tied(device):
    weight = TABLE.T.copy()
    weight[-1, -1] += 1
    nodes = [LOOKUP, node("MatMul", "x w", "y")]
    check(build(nodes, IDS, constants={"table": TABLE, "w": weight}), IDS, device)


def test_a_tied_table_streams_under_a_budget_and_checks_its_indices(device):
    table, nodes = noise(4000, 64), [LOOKUP, node("MatMul", "x w", "y")]
    proto = build(nodes, IDS, constants={"table": table, "w": table.T})
    check(proto, IDS, device, budget_bytes=table.nbytes // 4)
    with pytest.raises(wr.InputError, match="out of range"):
        run(proto, {"ids": ints(0, 1, 2, 4000)}, device)


def test_a_tied_four_bit_table_is_on_the_device_once(device):
    product, constants = four_bits("y", 320)
    options = {"bits": 4, "block_size": 32, "domain": MICROSOFT}
    nodes = [
        node("Reshape", "y.w shape", "table"),
        node("GatherBlockQuantized", "table ids y.scales", "x", **options),
        product,
    ]
    stats, _ = checked(nodes, IDS, device, {**constants, "shape": ints(320, 32)}, "x y")
    assert stats.weight_bytes < 1.3 * sum(x.nbytes for x in constants.values())


@pytest.mark.parametrize("count", [2 * 544 + 3, 2 * 544 + 40])
def test_a_tied_table_in_a_file_is_compared_and_packed_in_pieces(device, tmp_path, count):
    table, nodes = noise(count, 1001), [LOOKUP, node("MatMul", "x w", "y")]
    proto = build(nodes, IDS, constants={"table": table, "w": table.T})
    (expected,) = oracle(proto, IDS)
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True)
    with wr.Worker(wr.load(tmp_path / "model.onnx"), device=device) as worker:
        assert_same(worker.run(IDS)["y"], expected)
        assert worker.stats.weight_bytes < 1.3 * table.nbytes


@pytest.mark.parametrize(("second", "dispatches"), [("Cos", 4), ("Sin", 5)])
def test_a_table_of_positions_is_computed_once(device, second, dispatches):
    nodes = [node("Shape", "x", "dims"), node("Gather", "dims two", "length")]
    nodes += [node("Cast", "length", "stop", to=1), node("Range", "zero stop one", "angles")]
    nodes += [node("Cos", "angles", "a"), node(second, "angles", "b")]
    nodes += [node("MatMul", "x a", "y"), node("MatMul", "x b", "z")]
    constants = {"two": np.int64(2), "zero": np.float32(0), "one": np.float32(1)}
    declared = {"x": ("f4", [2, 4, "n"])}
    stats, _ = checked(nodes, {"x": X}, device, constants, "y z", declared=declared)
    assert stats.dispatches == dispatches


@pytest.mark.parametrize(("like", "searches"), [("x", 1), ("zeros", 1), ("wide", 2), ("sum", 2)])
def test_a_mask_that_is_expanded_to_its_own_shape_is_searched_once(device, like, searches):
    """As PyTorch writes `y[m] = x[m]`. Only the run shows whether `wide` has the shape of x."""
    nodes = [
        node("Greater", "x zero", "m"),
        node("Shape", "x", "dims"),
        node("ConstantOfShape", "dims", "zeros"),
        node("Add", "x wide", "sum"),
        node("Shape", like, "target"),
        node("Expand", "m target", "expanded"),
        node("NonZero", "m", "a"),
        node("NonZero", "expanded", "b"),
        node("Concat", "a b", "y", axis=1),
    ]
    inputs = {"x": noise(1, 9), "wide": noise(3, 9)}
    declared = dict.fromkeys(inputs, (np.float32, (None, None)))
    _, layers = checked(nodes, inputs, device, {"zero": np.float32(0)}, declared=declared)
    assert layers.count("NonZero") == searches


@pytest.mark.parametrize("has_second_product", [False, True])
def test_heads_merge_after_a_product_without_a_copy(device, has_second_product):
    nodes = [
        node("Transpose", "v", "heads", perm=[0, 2, 1, 3]),
        node("MatMul", "p heads", "first"),
        node("MatMul", "p table", "second"),
        node("Add", "first second", "sum"),
        node("Transpose", "sum" if has_second_product else "first", "rows", perm=[0, 2, 1, 3]),
        node("Reshape", "rows merged", "y"),
    ]
    inputs = {"p": noise(2, 3, 5, 7), "v": noise(2, 7, 3, 6), "table": noise(1, 1, 7, 6)}
    stats, _ = checked(nodes, inputs, device, {"merged": np.array([2, 5, 18])})
    assert stats.dispatches == 1 + has_second_product


@pytest.mark.parametrize(("strides", "count"), [(1, 1), (2, 2)])
def test_pointwise_convolutions_of_one_sequence_merge_if_alike(device, strides, count):
    nodes = [
        node("Conv", "x wq bq", "q", strides=[1]),
        node("Conv", "x wk bk", "k", strides=[strides]),
        node("Transpose", "q", "t", perm=[0, 2, 1]),
        node("MatMul", "t k", "y"),
    ]
    shapes = {"wq": (8, 12, 1), "wk": (8, 12, 1), "bq": (8,), "bk": (8,)}
    constants = {name: noise(*x, seed=at) for at, (name, x) in enumerate(shapes.items())}
    assert checked(nodes, {"x": noise(2, 12, 7)}, device, constants)[1].count("Conv") == count


def test_wide_convolutions_that_are_never_alive_together_stay_apart(device):
    nodes = [node("Conv", f"x w{at} b{at}", f"c{at}") for at in "01"]
    nodes += [node("GlobalMaxPool", f"c{at}", f"m{at}") for at in "01"]
    shapes = {"w0": (256, 4, 1), "w1": (256, 4, 1), "b0": (256,), "b1": (256,)}
    constants = {name: noise(*x, seed=at) for at, (name, x) in enumerate(shapes.items())}
    stats, _ = checked(nodes, {"x": noise(1, 4, 1000)}, device, constants, "m0 m1")
    assert stats.activation_bytes < 1.5 * 256 * 1000 * 4


def test_a_scalar_from_a_shape_is_computed_on_the_host(device):
    nodes = [
        node("Size", "x", "count"),
        node("Cast", "count", "real", to=1),
        node("Sqrt", "real", "root"),
        node("Div", "x root", "y"),
        node("Mul", "x root", "z"),
    ]
    inputs, declared = {"x": noise(3, 5)}, {"x": (np.float32, ["n", 5])}
    assert checked(nodes, inputs, device, outputs="y z", declared=declared)[0].dispatches == 2


def test_a_scalar_from_a_table_of_floats_is_not(device):
    nodes = [
        node("Shape", "x", "shape"),
        node("ConstantOfShape", "shape", "table"),
        node("ReduceSum", "table", "total", keepdims=0),
        node("Exp", "total", "y"),
    ]
    inputs, declared = {"x": noise(3, 5)}, {"x": (np.float32, ["n", 5])}
    assert checked(nodes, inputs, device, declared=declared)[0].dispatches == 1


@pytest.mark.parametrize("keepdims", [0, 1])
def test_the_largest_of_one_element_is_a_view(device, keepdims):
    nodes = [node("Neg", "x", "minus"), node("ReduceMax", "minus axes", "y", keepdims=keepdims)]
    stats, _ = checked(nodes, {"x": noise(1, 5)}, device, {"axes": ints(0)})
    assert stats.dispatches == 1
