"""Layers that ONNX does not define, as the fuzzer found them. Each gets an error with the cause."""

import numpy as np
import pytest
from fuzzing.corpus import body_of
from graphs import build, floats, ints, node, noise, run, run_op, single

import wgpu_runtime as wr

THEIRS = {"domain": "com.microsoft"}
X, HEADS, CODES = noise(2, 3), noise(1, 2, 8), noise(2, 2, dtype=np.uint8)
STEP, ZERO = np.float32(1), np.uint8(0)


@pytest.mark.parametrize("backend", ["gpu", "cpu"])
@pytest.mark.parametrize(
    ("op_type", "arrays", "options", "cause"),
    [
        ("Sigmoid", [ints(1)], {}, "is int64, and it takes floating-point"),
        ("Neg", [np.array([True])], {}, "is bool"),
        ("Slice", [X, floats(0), floats(1)], {}, "is float32, and it takes integers"),
        ("Mul", [X, X.astype(np.float16)], {}, "differ in type: float32 and float16"),
        ("Concat", [X, None, X], {"axis": 0}, "input 1 is missing"),
        ("Cast", [X], {"to": 0}, "no element type"),
        ("RandomUniformLike", [X], {"dtype": 99}, "no element type"),
        ("ReduceSum", [X], {"keepdims": 2}, "must be 0 or 1"),
        ("NegativeLogLikelihoodLoss", [X, ints(0, 1)], {"reduction": "max"}, "must be one of"),
        ("Split", [X], {"num_outputs": 2**29, "outputs": 2}, "and it has 2"),
        ("Gelu", [X], {"pads": [1], "opset": 13}, "unknown attribute"),
        ("SwiGLU", [X] * 5, {}, "has 5 inputs"),
        ("SequenceLength", [X], {}, "takes a sequence"),
        ("MultiHeadAttention", [HEADS] * 3, THEIRS, "lacks the attribute 'num_heads'"),
        ("MultiHeadAttention", [HEADS] * 3, {"num_heads": "2", **THEIRS}, "of the type int"),
        ("MultiHeadAttention", [None, HEADS], {"num_heads": 2, **THEIRS}, "input 0 is missing"),
        ("BiasGelu", [X] * 3, THEIRS, "has 3 inputs"),
        ("QGemm", [X, STEP, ZERO, CODES, STEP, ZERO], THEIRS, "is float32"),
        ("QLinearSigmoid", [CODES, STEP, ZERO, STEP], {"x": 1, **THEIRS}, "unknown attribute"),
    ],
)
def test_a_layer_outside_its_definition(software_device, backend, op_type, arrays, options, cause):
    proto, _ = single(op_type, *arrays, **options)
    with pytest.raises(wr.ModelError, match=cause):
        wr.Worker(wr.load(proto), backend=backend, device=software_device)


def test_a_type_that_only_a_later_opset_lists_still_runs(software_device):
    (y,) = run(*single("Relu", ints(-1, 2), opset=13), software_device)
    assert y.tolist() == [0, 2]


def test_a_loop_cannot_change_the_type_that_it_carries(software_device):
    ends = {"i": np.int64(0), "go": np.True_, "state": X}
    body = body_of("again = Identity go\nnext = Cast state; to=7", ends, "again next")
    proto = build([node("Loop", "two _ x", "y", body=body)], {"x": X}, "y", {"two": np.int64(2)})
    with pytest.raises(wr.InputError, match="its body takes float32"):
        run(proto, {"x": X}, software_device)


@pytest.mark.parametrize(
    "case",
    [
        single("LayerNormalization", X, X[0], outputs=2, stash_type=0),
        single("QuantizeLinear", X, STEP, precision=-1, opset=23),
    ],
)
def test_arithmetic_in_an_unknown_type(software_device, case):
    with pytest.raises(wr.InputError, match="not the number of an element type"):
        run(*case, software_device)


def test_a_sequence_of_unknown_type_is_no_tensor(software_device):
    nodes = [node("SplitToSequence", "x", "parts"), node("Neg", "parts", "y")]
    with pytest.raises(wr.Error, match="sequence"):
        run(build(nodes, {"x": X}, opset=10), {"x": X}, software_device)


def test_a_size_that_kernels_would_cut_to_32_bits(software_device):
    arrays, options = [noise(1, 1, 3)] * 2, {"dilations": [2**40], "auto_pad": "SAME_UPPER"}
    with pytest.raises(wr.UnsupportedError, match="holds 1,099,511,627,776"):
        run(*single("ConvTranspose", *arrays, **options), software_device)


def test_one_hot_of_a_float_far_out_of_range(software_device):
    y = run_op(software_device, "OneHot", floats(1, 1e30, np.nan, -2), np.int64(2), floats(0, 1))
    assert y.tolist() == [[0, 1], [0, 0], [0, 0], [1, 0]]


@pytest.mark.parametrize("backend", ["gpu", "cpu"])
@pytest.mark.parametrize("ends", [(floats(1, 1e30),), (floats(1, 3e38),), (None, ints(2, 2**31))])
def test_a_resize_too_long_for_its_tables(software_device, backend, ends):
    proto, inputs = single("Resize", X, None, *ends)
    with pytest.raises((wr.UnsupportedError, wr.OutOfMemoryError), match="limit"):
        wr.Worker(wr.load(proto), backend=backend, device=software_device).run(inputs)


def test_more_outputs_than_an_operator_gives(software_device):
    with pytest.raises(wr.InputError, match="names 3 outputs of its 1"):
        run(*single("BatchNormalization", X, *[floats(1, 1, 1)] * 4, outputs=3), software_device)


def test_a_sequence_of_unknown_type_is_no_position(software_device):
    nodes = [node("SplitToSequence", "x", "parts"), node("SequenceAt", "parts parts", "y")]
    with pytest.raises(wr.Error, match=r"must be a tensor|is a sequence"):
        run(build(nodes, {"x": X}, opset=10), {"x": X}, software_device)


@pytest.mark.parametrize(
    "case",
    [
        single("SkipLayerNormalization", HEADS, noise(2, 2, 8), noise(8), **THEIRS),
        single("Col2Im", noise(1, 2, 3), ints(), ints(2)),
    ],
)
def test_operands_of_shapes_that_do_not_fit(software_device, case):
    with pytest.raises(wr.InputError):
        run(*case, software_device)
