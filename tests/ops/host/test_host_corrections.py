"""The CPU backend, where onnx.reference alone would disagree with ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from graphs import assert_same, floats, ints, noise, oracle, single
from host_checks import check_host, on_cpu, strings

import wgpu_runtime as wr

IMAGE = noise(2, 3, 8, 8)
LENGTHS = np.array([4, 0, 2], np.int32)
CEILED = {"kernel_shape": [2, 3], "strides": [2, 3], "pads": [1, 0, 1, 0], "ceil_mode": 1}


def cell(gates):
    weights = noise(2, gates * 5, 2), noise(2, gates * 5, 5), noise(2, gates * 10)
    return noise(4, 3, 2), *weights, LENGTHS, noise(2, 3, 5)


BOTH_WAYS = {"hidden_size": 5, "direction": "bidirectional", "clip": 0.7, "outputs": 2}
LEAKY = {"activations": ["LeakyRelu", "Softsign"], "activation_alpha": [0.1]}
CASES = [
    ("Softmax", [IMAGE], {"opset": 12}),
    ("LogSoftmax", [IMAGE], {"opset": 12, "axis": 2}),
    ("Scatter", [noise(2, 3), ints(2, 0)[:, None], noise(2, 1)], {"opset": 10, "axis": 1}),
    ("MaxPool", [IMAGE], {"kernel_shape": [2, 3], "strides": [2, 3], "auto_pad": "SAME_LOWER"}),
    ("MaxPool", [IMAGE], {"kernel_shape": [2, 2], "outputs": 2, "storage_order": 1}),
    ("AveragePool", [IMAGE], {**CEILED, "dilations": [2, 1], "count_include_pad": 1}),
    ("LpPool", [IMAGE], {**CEILED, "p": 3}),
    ("MaxUnpool", [noise(1, 1, 2), ints(1, 4)[None, None], ints(1, 1, 5)], {"kernel_shape": [2]}),
    ("ConvTranspose", [IMAGE, noise(3, 2, 3, 2), noise(6)], {"group": 3, "strides": [2, 1]}),
    ("Resize", [IMAGE, floats(1, 1, 0.7, 2.5)], {"opset": 10, "mode": "linear"}),
    ("Resize", [noise(1, 1, 10, 3), None, floats(1, 1, 0.7, 7 / 3)], {"mode": "cubic"}),
    ("RoiAlign", [IMAGE, floats(1, 1, 5, 6)[None], ints(1)], {"opset": 10}),
    ("GridSample", [IMAGE, noise(2, 2, 3, 2)], {"mode": "cubic", "padding_mode": "border"}),
    ("GridSample", [IMAGE, noise(2, 2, 3, 2)], {"mode": "bicubic", "opset": 16}),
    ("RNN", cell(1), {**BOTH_WAYS, **LEAKY}),
    ("GRU", cell(3), {**BOTH_WAYS, "linear_before_reset": 1}),
    ("LSTM", [*cell(4), noise(2, 3, 5), noise(2, 15)], {**BOTH_WAYS, "outputs": 3}),
]


@pytest.mark.parametrize(("op_type", "arrays", "options"), CASES, ids=[case[0] for case in CASES])
def test_the_host_agrees_with_onnx_runtime(op_type, arrays, options):
    case = single(op_type, *arrays, **options)
    for actual, expected in zip(on_cpu(*case), oracle(*case), strict=True):
        assert_same(actual, expected)


def test_a_log_probability_near_zero_keeps_its_digits():
    (y,) = on_cpu(*single("LogSoftmax", floats(0, -20)))
    np.testing.assert_allclose(y, [-np.exp(-20), -20], rtol=1e-6)


def test_a_zero_point_for_each_row():
    a, zero = noise(3, 3, dtype=np.uint8), noise(3, dtype=np.uint8)
    (y,) = on_cpu(*single("MatMulInteger", a, a, zero))
    assert_same(y, (a.astype(np.int32) - zero[:, None]) @ a)


def test_the_host_refuses_to_multiply_float8_codes():
    codes = noise(2, 2).astype(ml_dtypes.float8_e4m3fn)
    coding = np.float32(1), np.zeros((), codes.dtype)
    proto, inputs = single("QLinearMatMul", codes, *coding, codes, *coding, *coding)
    with pytest.raises(wr.UnsupportedError, match="float8"):
        wr.Worker(wr.load(proto), backend="cpu").run(inputs)


@pytest.mark.parametrize("lengths", [ints(1, 4), ints(-1, 1), ints(1)])
def test_reverse_sequence_checks_its_lengths(lengths):
    proto, inputs = single("ReverseSequence", noise(3, 2), lengths)
    with pytest.raises(wr.InputError, match="length"):
        wr.Worker(wr.load(proto), backend="cpu").run(inputs)


def test_a_cell_does_not_broadcast_its_weights():
    proto, inputs = single("RNN", noise(2, 1, 4), noise(1, 3, 4), noise(1, 3, 3), noise(1, 2))
    with pytest.raises(wr.InputError, match="B must have the shape"):
        wr.Worker(wr.load(proto), backend="cpu").run(inputs)


@pytest.mark.parametrize(
    ("start", "end", "step"), [(-9, -99, -2), (2, -99, -1), (9, 0, -1), (-9, 9, 2)]
)
@pytest.mark.parametrize("length", [0, 3])
def test_slice_clamps_its_bounds_as_onnx_does(length, start, end, step):
    check_host(*single("Slice", noise(2, length), ints(start), ints(end), ints(-1), ints(step)))


def test_slice_with_its_bounds_in_attributes():
    check_host(*single("Slice", noise(4, 3), starts=[1], ends=[-1], opset=9))


@pytest.mark.parametrize("options", [{}, {"maxsplit": 1}, {"maxsplit": 0}, {"delimiter": " "}])
def test_string_split_drops_the_whitespace_at_both_ends(options):
    check_host(*single("StringSplit", strings("", " a  b c ", "d", "  "), outputs=2, **options))
