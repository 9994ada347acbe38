"""Operators with a kernel of their own keep the digits of float64."""

import math

import numpy as np
import pytest
from float64 import run_float64
from graphs import assert_same, build, floats, ints, node, noise, oracle, run, single
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import shapes, small_device
from onnx.reference import ReferenceEvaluator

import wgpu_runtime as wr

NEWEST = 29


def doubles(*shape, seed=0):
    return noise(*shape, dtype="f8", seed=seed)


def on_the_host(proto, inputs):
    with wr.Worker(wr.load(proto), backend="cpu") as worker:
        return list(worker.run(inputs).values())


def check_digits(device, op_type, *arrays, reference=on_the_host, opset=NEWEST, **options):
    proto, inputs = single(op_type, *arrays, opset=opset, **options)
    results = run_float64(proto, inputs, device)
    for actual, expected in zip(results, reference(proto, inputs), strict=True):
        assert_same(actual, expected, 1e-13)
    if reference is not on_the_host:
        assert_same(on_the_host(proto, inputs)[0], results[0], 1e-13)


def given_by(*arrays):
    return lambda proto, inputs: arrays


@pytest.fixture(scope="module")
def cramped():
    return small_device(16384)


IMAGE = doubles(2, 4, 9, 8)
POOL = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]}
BOXES = np.array([[-1.3, 0.7, 5.1, 6.2], [2.1, 3.3, 12.6, 4.9], [0.2, 0.1, 0.9, 7.7]])
ORT = {"reference": oracle, "opset": 20}


def cell(gates, ways=1, hidden=4):
    weights = doubles(ways, gates * hidden, 3), doubles(ways, gates * hidden, hidden) / 2
    extras = doubles(ways, 2 * gates * hidden), np.int32([5, 0]), doubles(ways, 2, hidden)
    return doubles(5, 2, 3), *weights, *extras


CASES = [
    ("Conv", (IMAGE, doubles(4, 1, 3, 3), doubles(4)), {"group": 4, "constant": (1,)}),
    ("Conv", (IMAGE, doubles(4, 1, 3, 3)), {"group": 4}),
    ("Conv", (IMAGE, doubles(37, 4, 1, 1)), {"constant": (1,)}),
    ("Conv", (doubles(1, 2, 4, 5, 3), doubles(3, 2, 2, 2, 2)), {"pads": [1] * 6}),
    ("ConvTranspose", (IMAGE, doubles(4, 3, 3, 2), doubles(6)), {"group": 2, "strides": [2, 3]}),
    ("ConvTranspose", (IMAGE, doubles(4, 4, 2, 2)), {"dilations": [2, 1], "constant": (1,)}),
    (
        "DeformConv",
        (IMAGE, doubles(3, 4, 2, 2), doubles(2, 8, 8, 7), doubles(3), doubles(2, 4, 8, 7)),
        {**ORT, "opset": 22},
    ),
    ("Col2Im", (doubles(2, 12, 12), ints(4, 5), ints(2, 2)), {}),
    ("MaxPool", (np.where(IMAGE > 2, np.nan, IMAGE),), POOL),
    ("MaxPool", (1 + IMAGE * 1e-12,), {**POOL, "outputs": 2}),
    ("AveragePool", (IMAGE,), POOL),
    ("AveragePool", (IMAGE,), {**POOL, "count_include_pad": 1}),
    ("LpPool", (IMAGE,), POOL),
    ("LpPool", (IMAGE,), {**POOL, "p": 3}),
    (
        "GlobalLpPool",
        (IMAGE,),
        {"p": 5, "reference": given_by((abs(IMAGE) ** 5).sum((2, 3), keepdims=True) ** 0.2)},
    ),
    ("Det", (doubles(70, 3, 3),), {}),
    ("Det", (doubles(2, 20, 20),), {}),
    ("Det", (np.diag([1e300, 1e300, 1e-250, 1e-250]),), {}),
    ("AffineGrid", (doubles(2, 2, 3), ints(2, 1, 7, 3)), {}),
    ("GridSample", (IMAGE, doubles(2, 3, 5, 2)), ORT),
    (
        "GridSample",
        (IMAGE, doubles(2, 3, 5, 2)),
        {"mode": "cubic", "padding_mode": "reflection", **ORT},
    ),
    ("GridSample", (IMAGE, doubles(2, 3, 5, 2)), {"mode": "nearest", "padding_mode": "border"}),
    ("RoiAlign", (IMAGE, BOXES, ints(1, 0, 1)), {"output_width": 3, **ORT}),
    ("RoiAlign", (IMAGE, BOXES, ints(1, 0, 1)), {"mode": "max", "sampling_ratio": 3, **ORT}),
    ("RNN", cell(1), {"activations": ["ScaledTanh"], "activation_beta": [0.3], "outputs": 2}),
    ("GRU", cell(3), {"clip": 1.1, "outputs": 2, "constant": (1,)}),
    (
        "LSTM",
        (*cell(4, 2), doubles(2, 2, 4, seed=1), doubles(2, 12)),
        {"direction": "bidirectional", "outputs": 3},
    ),
    ("GRU", (doubles(2, 1, 3), doubles(1, 2100, 3), doubles(1, 2100, 700) / 30), {}),
    ("DFT", (doubles(2, 420, 2),), {}),
    ("DFT", (doubles(2, 13, 1),), {"inverse": 1}),
    ("DFT", (doubles(2, 6, 2),), {"inverse": 1, "onesided": 1}),
    ("STFT", (doubles(2, 40, 1), np.int64(7), doubles(12)), {"constant": (1,)}),
    ("GroupedMatMul", (doubles(3, 5), doubles(2, 5, 4), ints(1, 0, 1)[:, None], doubles(2, 4)), {}),
]


@pytest.mark.parametrize(
    ("op_type", "arrays", "options"), CASES, ids=lambda x: x if isinstance(x, str) else ""
)
def test_an_operator_keeps_its_digits(software_device, op_type, arrays, options):
    check_digits(software_device, op_type, *arrays, **options)


@settings(max_examples=10)
@given(shapes(2, 2, 1, 3), shapes(2, 2, 1, 2), shapes(4, 4, 0, 2), st.integers(1, 2), st.booleans())
def test_convolutions(software_device, kernel, steps, pads, group, is_constant):
    options = {"strides": steps, "dilations": steps[::-1], "pads": pads, "group": group}
    arrays = IMAGE, doubles(10, 4 // group, *kernel), doubles(10)
    check_digits(software_device, "Conv", *arrays, constant=(1,) * is_constant, **options)


def test_a_network_that_ends_in_float32(software_device):
    nodes = [
        node("Conv", "x w", "a", pads=[1] * 4),
        node("Add", "a x", "b"),
        node("MaxPool", "b", "c", kernel_shape=[2, 2]),
        node("Conv", "c w", "d"),
        node("Cast", "d", "y", to=1),
    ]
    proto = build(nodes, {"x": IMAGE}, "c y", {"w": doubles(4, 4, 3, 3)})
    c, y = run_float64(proto, {"x": IMAGE}, software_device)
    expected = on_the_host(proto, {"x": IMAGE})
    assert_same(c, expected[0], 1e-13)
    assert_same(y, expected[1], 1e-7)


def test_tensors_larger_than_a_binding(cramped):
    x = doubles(2, 4, 37, 30)
    check_digits(cramped, "Conv", x, doubles(6, 4, 3, 3), pads=[2, 1, 3, 1], constant=(1,))
    check_digits(cramped, "ConvTranspose", x, doubles(4, 2, 2, 2), strides=[2, 1])
    check_digits(cramped, "MatMul", doubles(70, 64), doubles(64, 70))
    check_digits(cramped, "Resize", x, None, None, ints(2, 4, 50, 19), mode="linear")
    arrays = doubles(3000), np.arange(5000) % 2900, 1 + doubles(5000) / 9
    check_digits(cramped, "ScatterElements", *arrays, reduction="mul")


def test_products_longer_than_a_drivers_loop_limit(software_device):
    a, b, c = doubles(2, 70_001), doubles(70_001, 5), doubles(5)
    check_digits(software_device, "Gemm", a, b, c, alpha=0.5, constant=(1,))
    check_digits(
        software_device, "MatMul", noise(3, 2, 9001, dtype="i8"), noise(3, 9001, 1, dtype="i8")
    )
    check_digits(software_device, "Conv", doubles(1, 300, 4, 4), doubles(6, 150, 3, 3), group=2)


def test_operands_may_run_backwards(software_device):
    bounds = {"start": ints(-1, -1, -1), "end": ints(-99, -99, -99), "axes": ints(1, 2, 3)}
    nodes = [
        node("Slice", "x start end axes start", "a"),
        node("Conv", "a a", "conv", pads=[1] * 4),
        node("MatMul", "a w", "product"),
        node("AveragePool", "a", "pool", kernel_shape=[2, 2]),
        node("Resize", "a _ _ sizes", "resized", mode="linear"),
    ]
    constants = {**bounds, "w": doubles(8, 3), "sizes": ints(2, 4, 5, 11)}
    proto = build(nodes, {"x": IMAGE}, "conv product pool resized", constants)
    results = run_float64(proto, {"x": IMAGE}, software_device)
    for actual, expected in zip(results, on_the_host(proto, {"x": IMAGE}), strict=True):
        assert_same(actual, expected, 1e-13)


def test_lrn(software_device):
    squares = np.pad(IMAGE**2, [(0, 0), (1, 1), (0, 0), (0, 0)])
    sums = squares[:, :-2] + squares[:, 1:-1] + squares[:, 2:]
    expected = given_by(IMAGE / (2 + 0.5 / 3 * sums) ** 0.75)
    check_digits(software_device, "LRN", IMAGE, size=3, alpha=0.5, bias=2.0, reference=expected)


@pytest.mark.parametrize(
    ("mask", "is_causal"),
    [(None, 1), (noise(5, 6, dtype="?"), 0), (doubles(5, 6), 1), (np.int8([[0, 3] * 3]), 0)],
)
def test_attention(software_device, mask, is_causal):
    q, k, v = doubles(2, 4, 5, 3), doubles(2, 2, 6, 3), doubles(2, 2, 6, 7)
    scores = 2 * np.tanh(q @ k.repeat(2, 1).swapaxes(2, 3) / 3**0.5 / 2)
    weights = np.exp(scores) * (np.tri(5, 6) if is_causal else 1)
    weights *= 1 if mask is None else mask if mask.dtype == bool else np.exp(mask.astype("f8"))
    expected = weights / weights.sum(3, keepdims=True).clip(1e-300) @ v.repeat(2, 1)
    options = {"softcap": 2.0, "is_causal": is_causal, "reference": given_by(expected)}
    check_digits(software_device, "Attention", q, k, v, mask, **options)


def test_attention_with_only_its_softmax_in_float64(software_device):
    proto, inputs = single("Attention", *[noise(1, 2, 5, 4)] * 3, softmax_precision=11, opset=24)
    (y,) = run_float64(proto, inputs, software_device)
    assert_same(y, on_the_host(proto, inputs)[0], 1e-6)


def test_max_roi_pool(software_device):
    rois = np.array([[1, 0.2, 0.8, 5.3, 6.1]])
    expected = given_by(IMAGE[1:, :, 1:7, :6].reshape(1, 4, 2, 3, 3, 2).max((3, 5)))
    check_digits(
        software_device, "MaxRoiPool", IMAGE, rois, pooled_shape=[2, 3], reference=expected
    )


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "linear"},
        {"mode": "linear", "antialias": 1},
        {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"},
    ],
    ids=str,
)
def test_resize(software_device, options):

    def reference(proto, inputs):
        return ReferenceEvaluator(proto).run(None, inputs)

    arrays = IMAGE[0, 0], np.array([0.1, -0.31, 0.9, 0.7]), None, ints(4, 11)
    check_digits(software_device, "Resize", *arrays, reference=reference, **options)


def test_cubic_resize(software_device):
    """onnx.reference has float32 weights here."""
    taps = np.arange(-6, 15)
    d = abs(taps - ((np.arange(4)[:, None] + 0.5) * 9 / 4 - 0.5)) * 4 / 9
    weights = np.where(d < 1, 1.25 * d**3 - 2.25 * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2) * (
        d < 2
    )
    rows = weights / weights.sum(1, keepdims=True) @ IMAGE[0, 0, taps.clip(0, 8)]
    options = {"mode": "cubic", "antialias": 1, "reference": given_by(rows)}
    check_digits(software_device, "Resize", IMAGE[0, 0], None, None, ints(4, 8), **options)


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min", "mean"])
def test_scatter_reductions(software_device, reduction):
    x, indices, updates = doubles(5), np.arange(900) % 3, 1 + doubles(900) / 9
    combine = {"mul": math.prod, "max": max, "min": min}.get(reduction, math.fsum)
    groups = [[x[n], *updates[indices == n]] for n in range(5)]
    expected = [combine(group) / (len(group) if reduction == "mean" else 1) for group in groups]
    options = {"reduction": reduction, "reference": given_by(np.array(expected))}
    check_digits(software_device, "ScatterElements", x, indices, updates, **options)


def test_a_mean_survives_a_sum_that_overflows(software_device):
    arrays = np.array([1.5e308, 1]), ints(0, 0, 1), np.array([1.5e308, 1.2e308, np.inf])
    options = {"reduction": "mean", "reference": given_by(np.array([1.4e308, np.inf]))}
    check_digits(software_device, "ScatterElements", *arrays, **options)


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8"])
def test_wide_integers_are_blended_and_scaled_in_float64(software_device, dtype):
    x = np.array([[[2**31 - 101, 2**31 - 1, 3, 7]]], dtype)
    sizes = None, None, ints(1, 1, 7)
    options = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    expected = np.array([[[2**31 - 101, 2**31 - 51, 2**31 - 1, 2**30 + 1, 3, 5, 7]]], dtype)
    check_digits(software_device, "Resize", x, *sizes, reference=given_by(expected), **options)
    check_digits(software_device, "Resize", x, *sizes, mode="cubic")
    grid = floats(-0.5, 0, 0.625).reshape(1, 3, 1)
    expected = np.array([[[2**31 - 51, 2**30 + 1, 6]]], dtype)
    check_digits(software_device, "GridSample", x, grid, reference=given_by(expected))
    a, b = np.array([[2**30 + 3], [5]], dtype), np.array([[1]], dtype)
    expected = given_by(np.array([[2**29 + 2], [3]], dtype))
    check_digits(software_device, "Gemm", a, b, b, alpha=0.5, beta=0.75, reference=expected)


def test_narrow_integers_are_sampled_on_any_device(hardware_device):
    x, grid = np.int8([[[-100, -51, 4, 8]]]), floats(-0.5, 0.625).reshape(1, 2, 1)
    assert run(*single("GridSample", x, grid), hardware_device)[0].tolist() == [[[-75, 7]]]


def test_selection_needs_no_float64_arithmetic(hardware_device):
    x = np.array([1, np.nan, 0, 1 + 2.0**-52, -0.0, 5e-324, 1, -np.nan, np.inf])
    assert run(*single("NonZero", x), hardware_device)[0].tolist() == [[0, 1, 3, 5, 6, 7, 8]]
    np.testing.assert_array_equal(run(*single("Unique", x), hardware_device)[0], np.unique(x))


@pytest.mark.parametrize(
    ("op_type", "arrays", "options"),
    [
        ("Conv", (IMAGE, doubles(2, 4, 1, 1)), {}),
        ("Resize", (doubles(3), None, floats(2)), {"mode": "linear"}),
        ("ScatterND", (doubles(3), ints(1)[None], doubles(1)), {"reduction": "add"}),
    ],
)
def test_without_float64_they_are_declared_host_layers(
    hardware_device, quiet_fallback, op_type, arrays, options
):
    proto, _ = single(op_type, *arrays, **options)
    with wr.Worker(wr.load(proto), device=hardware_device) as worker:
        assert [x[1:] for x in worker.host_layers] == [(op_type, "the device has no float64")]
