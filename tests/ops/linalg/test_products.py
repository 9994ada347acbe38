"""MatMul, Gemm, Conv and attention."""

import ml_dtypes
import numpy as np
import pytest
from float64 import run_float64
from graphs import assert_same, build, check, check_op, node, noise, oracle, run, run_op, single
from hypothesis import assume, given
from hypothesis import strategies as st

import wgpu_runtime as wr
from wgpu_runtime.ops.linalg import tiles
from wgpu_runtime.profiling.tuner import planned_launches

sizes = st.sampled_from([1, 2, 4, 7, 16, 33, 68])


@pytest.mark.parametrize("constant", [(), (1,)])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((1, 5, 6), (6, 3)),
        ((6,), (6, 3)),
        ((2, 5, 6), (6,)),
        ((6,), (6,)),
        ((6,), (2, 6, 3)),
        ((5, 6), (2, 1, 6, 3)),
        ((2, 1, 5, 8), (3, 8, 12)),
        ((3, 1, 8), (3, 8, 1)),
        ((0, 6), (6, 3)),
        ((5, 0), (0, 3)),
        ((130, 72), (72, 100)),
    ],
    ids=str,
)
def test_matmul_follows_numpy(device, a, b, constant):
    a, b = noise(*a), noise(*b, seed=1)
    assert_same(run_op(device, "MatMul", a, b, constant=constant), np.asarray(a @ b))


@given(sizes, sizes, sizes, st.data())
def test_gemm(device, m, n, k, data):
    flip_a, flip_b, packed = (data.draw(st.booleans()) for _ in "abc")
    a, b = noise(*(m, k)[:: 1 - 2 * flip_a]), noise(*(k, n)[:: 1 - 2 * flip_b], seed=1)
    c = data.draw(st.sampled_from([None, noise(n), noise(m, 1), noise(m, n), noise()]))
    alpha, beta = data.draw(st.sampled_from([(1.0, 1.0), (0.5, -2.0)]))
    options = {"transA": flip_a, "transB": flip_b, "alpha": alpha, "beta": beta}
    check_op(device, "Gemm", a, b, c, constant=(1,) * packed, **options)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("n", [8, 5])
def test_narrow_floats_accumulate_in_float32(device, dtype, n):
    a, b = np.ones((3, 4096), dtype), np.ones((4096, n), dtype)
    assert_same(run_op(device, "MatMul", a, b, constant=(1,)), np.full((3, n), 4096, dtype), 0)


@pytest.mark.parametrize("constant", [(), (1, 2)])
def test_float64_keeps_its_digits(device, constant):
    a, b, c = (noise(*shape, dtype="f8") for shape in ((5, 70), (37, 70), (37,)))
    proto, inputs = single("Gemm", a, b, c, constant=constant, transB=1, alpha=0.5)
    assert_same(run_float64(proto, inputs, device)[0], 0.5 * a @ b.T + c, 1e-14)


def test_a_product_longer_than_a_drivers_loop_limit(device):
    a = np.ones((1, 300_000), np.float32)
    assert run_op(device, "MatMul", a, a.T.copy()) == 300_000


@pytest.mark.parametrize("tile", [None, tiles._LARGE], ids=str)
def test_a_long_sum_of_like_terms_keeps_its_digits(fresh_device, monkeypatch, tile):
    """In one pass, these would be off by 1e-4 or more. The last terms differ from the rest."""
    if tile:
        monkeypatch.setattr("wgpu_runtime.ops.linalg.gemm.choose_tile", lambda *problem: tile)
    a = np.full((30_003, 5), 0.1, np.float32)
    a[-7:] = noise(7, 5)
    gram = run_op(fresh_device, "MatMul", a.T.copy(), a)
    np.testing.assert_allclose(gram, a.T.astype("f8") @ a, 4e-6)


def test_values_beyond_an_edge_never_leak_in(device):
    """The operands are slices of a tensor that is otherwise NaN."""
    x = np.full((8, 8), np.nan, np.float32)
    x[:7, :7] = noise(7, 7)
    nodes = [node("Slice", "x starts ends", "part"), node("MatMul", "part part", "y")]
    check(build(nodes, {"x": x}, constants={"starts": [0, 0], "ends": [7, 7]}), {"x": x}, device)


@pytest.mark.parametrize("tile", [*tiles.SOFTWARE_TILES, *tiles.HARDWARE_TILES], ids=str)
def test_every_tile_multiplies_and_convolves(fresh_device, monkeypatch, tile):
    if not tile.suits(fresh_device._gpu.target):
        tile = tile._replace(loop="none")
    monkeypatch.setattr("wgpu_runtime.ops.linalg.gemm.choose_tile", lambda *problem: tile)
    x, constants = (
        noise(2, 12, 9, 8),
        {"w": noise(140, 12, 3, 3), "b": noise(140), "v": noise(8, 5)},
    )
    nodes = [node("Conv", "x w b", "c", pads=[1] * 4), node("MatMul", "c v", "p")]
    inputs = {"x": x, "by_row": noise(2, 140, 9, 1)}
    nodes.append(node("Add", "p by_row", "y"))
    check(build(nodes, inputs, constants=constants), inputs, fresh_device)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("channels", "filters", "side", "groups"), [(3, 36, 3, 1), (20, 41, 1, 1), (64, 24, 1, 2)]
)
def test_a_short_sum_for_each_of_many_pixels(
    software_device, dtype, channels, filters, side, groups
):
    """Its rows, columns and quads all have ragged ends."""
    nodes = [
        node("Conv", "x w b", "c", pads=[side // 2] * 4, group=groups),
        node("Add", "c r", "y"),
    ]
    inputs = {"x": noise(2, channels, 39, 37), "r": noise(2, filters, 39, 37)}
    constants = {"w": noise(filters, channels // groups, side, side), "b": noise(filters)}
    inputs, constants = (
        {k: x.astype(dtype) for k, x in each.items()} for each in (inputs, constants)
    )
    tolerance = 1e-5 if dtype is np.float32 else 2e-3
    check(build(nodes, inputs, constants=constants), inputs, software_device, tolerance)


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (2, 2), (1, 3), (3, 2), (5, 1)])
def test_a_depthwise_convolution_of_several_strips(device, stride, dilation):
    options = {"group": 8, "strides": [stride, 1], "dilations": [dilation, 1], "pads": [2, 1, 0, 1]}
    nodes = [node("Conv", "x w b", "c", **options), node("Mul", "c by_image", "y")]
    inputs = {"x": noise(2, 8, 43, 6), "by_image": noise(2, 8, 1, 1)}
    check(build(nodes, inputs, constants={"w": noise(8, 1, 4, 3), "b": noise(8)}), inputs, device)


@st.composite
def convolutions(draw):
    rank = draw(st.sampled_from([1, 2, 2, 2, 3]))
    each = lambda values: [draw(st.sampled_from(values)) for _ in range(rank)]  # noqa: E731
    groups, channels, filters = draw(
        st.sampled_from(
            [(1, 3, 5), (1, 8, 12), (2, 4, 4), (3, 2, 1), (8, 1, 1), (3, 1, 1), (4, 1, 2)]
        )
    )
    kernel, dilations = each([1, 1, 2, 3]), each([1, 1, 2])
    options = {"group": groups, "strides": each([1, 1, 2, 3])}
    if draw(st.booleans()):
        options |= {"pads": each([0, 1, 2]) + each([0, 1]), "dilations": dilations}
    else:
        options["auto_pad"] = draw(st.sampled_from(["SAME_UPPER", "SAME_LOWER", "VALID"]))
        assume(all(k >= s for k, s in zip(kernel, options["strides"], strict=True)))
    x = noise(draw(st.integers(1, 2)), groups * channels, *each([5, 6, 9]))
    bias = noise(groups * filters) if draw(st.booleans()) else None
    constant = draw(st.sampled_from([(), (1, 2)]))
    return single(
        "Conv", x, noise(groups * filters, channels, *kernel), bias, constant=constant, **options
    )


@given(convolutions())
def test_conv(device, case):
    check(*case, device)


@pytest.mark.parametrize(
    ("shape", "pads"), [((3, 32, 23, 18), [1] * 4), ((1, 36, 11, 12), [2, 0, 1, 3])]
)
def test_winograd_convolution(software_device, shape, pads):
    x, constants = noise(*shape), {"w": noise(44, shape[1], 3, 3), "b": noise(44)}
    nodes = [node("Conv", "x w b", "c", pads=pads), node("Mul", "c z", "d"), node("Relu", "d", "y")]
    inputs = {"x": x, "z": noise(shape[2] - 2 + pads[0] + pads[2], 1)}
    proto = build(nodes, inputs, constants=constants)
    worker = wr.Worker(wr.load(proto), device=software_device)
    assert_same(worker.run(inputs)["y"], oracle(proto, inputs)[0])
    templates = {x.kernel.template for _, each in planned_launches(worker) for x, _ in each}
    assert "conv/winograd/outputs" in templates


def test_conv_pads_at_the_end_for_same_upper(device):
    ones = np.ones((1, 1, 4, 4), np.float32)
    result = run_op(device, "Conv", ones, ones[..., :3, :3], strides=[2, 2], auto_pad="SAME_UPPER")
    assert result.ravel().tolist() == [9, 6, 6, 4]


@pytest.mark.parametrize("stride", [1, 2])
def test_an_inverted_residual_block_takes_one_dispatch_a_convolution(device, stride):
    x = noise(2, 8, 11, 10)
    nodes = [
        node("Conv", "x stem", "a", pads=[1] * 4),
        node("Conv", "a widen", "b"),
        node("Clip", "b low high", "c"),
        node("Conv", "c depth bias", "d", group=16, pads=[1] * 4, strides=[stride] * 2),
        node("HardSwish", "d", "e"),
        node("Conv", "e narrow", "f"),
        node("MaxPool", "a", "skip", kernel_shape=[1, 1], strides=[stride] * 2),
        node("Add", "f skip", "g"),
        node("GlobalAveragePool", "g", "y"),
    ]
    shapes = {
        "stem": (8, 8, 3, 3),
        "widen": (16, 8, 1, 1),
        "depth": (16, 1, 3, 3),
        "narrow": (8, 16, 1, 1),
    }
    constants = {name: noise(*shape) / 4 for name, shape in shapes.items()}
    constants |= {"bias": noise(16), "low": np.float32(0), "high": np.float32(6)}
    proto = build(nodes, {"x": x}, constants=constants)
    worker = wr.Worker(wr.load(proto), device=device)
    assert_same(worker.run({"x": x})["y"], oracle(proto, {"x": x})[0])
    # Beside them: the input's change of layout, and the two pools.
    assert worker.stats.dispatches == 4 + 3


@pytest.mark.parametrize(
    ("op_type", "a", "b", "message"),
    [
        ("MatMul", (2, 3), (4, 5), "cannot be multiplied"),
        ("MatMul", (2, 2, 3), (3, 3, 5), "do not broadcast"),
        ("Conv", (1, 3, 5, 5), (2, 4, 3, 3), "do not suit 3 channels"),
        ("Conv", (1, 3, 2, 2), (2, 3, 3, 3), "does not fit"),
        ("Conv", (1, 3, 5), (2, 3, 3, 3), "wrong rank"),
    ],
)
def test_shapes_that_do_not_go_together_are_refused(op_type, a, b, message):
    with pytest.raises(wr.InputError, match=f"{op_type}.*{message}"):
        run_op(None, op_type, noise(*a), noise(*b))


def attention(inputs, guard=False, opset=21, axis=-1):
    nodes = [
        node("Mul", "q half", "scaled"),
        node("MatMul", "scaled k", "products"),
        node("Div", "products two", "unmasked" if "mask" in inputs else "scores"),
        *[node("Add", "mask unmasked", "scores")] * ("mask" in inputs),
        node("Softmax", "scores", "raw" if guard else "weights", axis=axis),
        *[node("IsNaN", "raw", "void"), node("Where", "void zero raw", "weights")] * guard,
        node("MatMul", "weights v", "y"),
    ]
    declared = {name: (array.dtype, None) for name, array in inputs.items()}
    constants = {"half": np.float32(0.5), "two": np.float32(2), "zero": np.float32(0)}
    proto = build(nodes, declared, constants=constants, opset=opset)
    assert [layer.op_type for layer in wr.Worker(wr.load(proto)).storage.layers] == ["Attention"]
    return proto


@given(
    st.sampled_from([1, 9, 40]),
    st.sampled_from([1, 5, 64, 150]),
    st.sampled_from([(8, 8), (6, 72)]),
    st.sampled_from([None, "keys", "full"]),
)
def test_attention(device, queries, keys, heads, mask):
    inputs = {
        "q": noise(2, 3, queries, heads[0]),
        "k": noise(2, 1, heads[0], keys),
        "v": noise(3, keys, heads[1]),
    }
    if mask:
        inputs["mask"] = 4 * (noise(2, 1, 1, keys) if mask == "keys" else noise(queries, keys))
    check(attention(inputs), inputs, device)


@pytest.mark.parametrize("tile", [*tiles.SOFTWARE_ATTENTION, *tiles.HARDWARE_ATTENTION], ids=str)
@pytest.mark.parametrize("guard", [False, True])
def test_attention_with_extreme_masks_on_every_tile(fresh_device, monkeypatch, tile, guard):
    if not tile.suits(fresh_device._gpu.target):
        tile = tile._replace(rows=1, chunk=8)
    monkeypatch.setattr(
        "wgpu_runtime.ops.attention.kernel.choose_attention_tile", lambda *problem: tile
    )
    mask = np.zeros((70, 103), np.float32)
    mask[0], mask[1], mask[2, :90], mask[3, 5] = -np.inf, np.finfo("f4").min, -np.inf, np.nan
    mask[4, 77] = 500
    inputs = {"q": noise(70, 8), "k": noise(8, 103), "v": noise(103, 12), "mask": mask}
    scores = (inputs["q"] @ inputs["k"] / 4 + mask).astype(np.float64)
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(1, keepdims=True))
    weights /= weights.sum(1, keepdims=True)
    expected = (np.nan_to_num(weights) if guard else weights) @ inputs["v"]
    assert_same(run(attention(inputs, guard), inputs, fresh_device)[0], expected.astype("f4"))


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ({"q": (8,), "k": (8, 5), "v": (5, 3)}, {}),
        ({"q": (1, 8), "k": (8, 5), "v": (5, 3), "mask": (4, 5)}, {}),
        ({"q": (2, 300), "k": (300, 5), "v": (5, 3)}, {"guard": True}),
        ({"q": (2, 4, 8), "k": (8, 5), "v": (5, 3)}, {"axis": 1}),
        ({"q": (2, 4, 8), "k": (8, 5), "v": (5, 3)}, {"axis": 1, "opset": 12}),
    ],
    ids=str,
)
def test_what_only_looks_like_attention_is_still_right(software_device, shapes, options):
    inputs = {name: noise(*shape) for name, shape in shapes.items()}
    check(attention(inputs, **options), inputs, software_device)


def test_a_mask_hides_no_nan_of_the_queries(device):
    q, keep = noise(1, 1, 3, 4), np.array([[True] * 3, [True] * 3, [False] * 3])
    q[0, 0, 0, 0] = np.nan
    result = run_op(device, "Attention", q, noise(1, 1, 3, 4), noise(1, 1, 3, 4), keep, opset=23)[
        0, 0
    ]
    assert np.isnan(result[0]).all() and np.isfinite(result[1]).all() and not result[2].any()
