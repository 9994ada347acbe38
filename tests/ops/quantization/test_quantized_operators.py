"""Quantising, integer products, and the operators that ONNX Runtime's quantisers write."""

import dataclasses

import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import (
    assert_same,
    build,
    check,
    check_op,
    floats,
    node,
    noise,
    oracle,
    run,
    run_op,
    single,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import small_device
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

import wgpu_runtime as wr
from wgpu_runtime.ops import Context
from wgpu_runtime.ops.quantization.gguf import BLOCKS

MICROSOFT = "com.microsoft"
few = settings(max_examples=8)
bytes_types = st.sampled_from([np.uint8, np.int8])


def scale(*shape, size=0.02):
    return np.asarray(size * (1 + np.abs(noise(*shape))), np.float32)


def assert_neighbours(actual, expected, share=0.02):
    """Codes of an operator whose rounding is not specified: a few may be off by one."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    gaps = np.abs(actual.astype(int) - expected)
    assert gaps.max() <= 1 and gaps.mean() <= share


@few
@given(st.data())
def test_quantize_and_dequantize(device, data):
    dtype = data.draw(st.sampled_from([np.uint8, np.int8, np.int16, ml_dtypes.int4]))
    shape, axis = (3, 10, 8), data.draw(st.integers(-2, 2))
    block = data.draw(st.sampled_from([None, 0, 2, 3]))
    grid = () if block is None else (shape[axis],)
    if block:
        grid = tuple(-(-n // block) if i == axis % 3 else n for i, n in enumerate(shape))
    constants = {"s": scale(*grid), "z": (noise(*grid, dtype=np.uint8) % 7).astype(dtype)}
    nodes = [
        node("QuantizeLinear", "x s z", "q", axis=axis, block_size=block or 0),
        node("DequantizeLinear", "q s z", "y", axis=axis, block_size=block or 0),
    ]
    inputs = {"x": noise(*shape) * 3}
    check(build(nodes, inputs, "y", constants), inputs, device, tolerance=0)


def test_ties_round_as_an_exact_division_does(device):
    scales = np.exp(noise(4096) * 10)
    halves = (np.arange(4096, dtype=np.float32) * 13 - 26000.5) * scales
    x = np.stack([halves, np.nextafter(halves, np.inf), np.nextafter(halves, -np.inf)])
    y = run_op(device, "QuantizeLinear", x, scales, np.ones(4096, np.int16))
    np.testing.assert_array_equal(y, np.rint(x / scales) + 1)


def test_quantize_saturates(device):
    x = floats(np.inf, -np.inf, 1e30, -1e30, 0, 0.5, 1.5, 1e-40)
    y = run_op(device, "QuantizeLinear", x, np.float32(1), np.int8(3))
    assert y.tolist() == [127, -128, 127, -128, 3, 3, 5, 3]


@pytest.mark.parametrize("x", [noise(3, 7), noise(300, 400) - 9, np.zeros(4, np.float32)])
def test_dynamic_quantize(device, x):
    check_op(device, "DynamicQuantizeLinear", x, outputs=3, tolerance=0)


def test_dynamic_quantize_beyond_a_binding():
    check_op(small_device(), "DynamicQuantizeLinear", noise(150, 130), outputs=3, tolerance=0)


def test_mismatched_parameters_are_refused(software_device):
    with pytest.raises(wr.InputError, match="one value, or 3 for the axis 1"):
        run_op(software_device, "QuantizeLinear", noise(2, 3), scale(2))
    with pytest.raises(wr.InputError, match=r"of the shape \(2, 2\)"):
        run_op(software_device, "QuantizeLinear", noise(2, 3), scale(2, 3), block_size=2)


@few
@given(st.data())
def test_integer_products(device, data):
    m, k, n = (data.draw(st.sampled_from(s)) for s in ([1, 3, 21], [5, 64, 400], [6, 40]))
    a, b = noise(2, m, k, dtype=data.draw(bytes_types)), noise(k, n, dtype=data.draw(bytes_types))
    a_zero = noise(*data.draw(st.sampled_from([(), (m,)])), dtype=a.dtype)
    b_zero = noise(*data.draw(st.sampled_from([(), (n,)])), dtype=b.dtype, seed=1)
    constant = data.draw(st.sampled_from([(), (1, 3)]))
    y = run_op(device, "MatMulInteger", a, b, a_zero, b_zero, constant=constant)
    assert_same(y, (a.astype(np.int32) - a_zero[..., None]) @ (b.astype(np.int32) - b_zero))


@pytest.mark.parametrize(("k", "constant"), [(1001, ()), (5001, (1,)), (33001, (1,))])
def test_sums_stay_exact_past_24_bits(device, k, constant):
    a, b = noise(2, k, dtype=np.uint8) | 249, noise(k, 4, dtype=np.uint8) | 249
    y = run_op(device, "MatMulInteger", a, b, constant=constant)
    assert_same(y, a.astype(np.int32) @ b.astype(np.int32))


@pytest.mark.parametrize("in_pairs", [False, True])
@pytest.mark.parametrize("rows", [13, 61])
def test_the_largest_codes_do_not_spill_into_other_rows(
    software_device, monkeypatch, in_pairs, rows
):
    gpu = software_device._gpu
    target = dataclasses.replace(gpu.target, wide_products=in_pairs and gpu.target.wide_words)
    monkeypatch.setattr(gpu, "target", target)
    for dtype, top in (np.uint8, 255), (np.int8, 127):
        a, b = noise(rows, 1072, dtype=dtype), noise(1072, 133, dtype=np.int8)
        a[::3], b[:, ::2], b[:, 1] = top, 127, -128
        y = run_op(software_device, "MatMulInteger", a, b, dtype(7), constant=(1, 2))
        assert_same(y, (a.astype(np.int32) - 7) @ b.astype(np.int32))


def test_sums_that_cannot_be_exact_are_refused(software_device):
    a = np.full((1, 70000), 255, np.uint8)
    with pytest.raises(wr.UnsupportedError, match="too long to be exact"):
        run_op(software_device, "MatMulInteger", a, a.T)


@few
@given(st.data())
def test_quantized_convolutions(device, data):
    group, channels, filters = data.draw(st.sampled_from([(1, 3, 8), (2, 32, 6), (8, 1, 8)]))
    kernel = data.draw(st.sampled_from([(1, 1), (3, 3), (2,)]))
    x = noise(2, group * channels, *[5] * len(kernel), dtype=np.uint8)
    w = noise(filters, channels, *kernel, dtype=np.uint8)
    options = {"group": group, "pads": [data.draw(st.integers(0, 1))] * 2 * len(kernel)}
    is_constant, zeros = data.draw(st.booleans()), (np.uint8(121), np.uint8(130))
    if data.draw(st.booleans()):
        check_op(device, "ConvInteger", x, w, *zeros, constant=(1, 3) * is_constant, **options)
        return
    inputs = x, scale(), zeros[0], w, scale(filters), zeros[1], scale(size=1), np.uint8(99)
    bias = noise(filters, dtype=np.int16).astype(np.int32)
    check_op(device, "QLinearConv", *inputs, bias, constant=range(1, 9 * is_constant), **options)


@pytest.mark.parametrize("constant", [(), range(1, 9)])
def test_rescaled_products(device, constant):
    a, b = noise(5, 48, dtype=np.uint8), noise(48, 12, dtype=np.uint8)
    left, result = (a, scale(), np.uint8(120)), (scale(size=1), np.uint8(99))
    columns = scale(12), noise(12, dtype=np.uint8)
    check_op(device, "QLinearMatMul", *left, b, *columns, *result, constant=constant)
    options = {"domain": MICROSOFT, "constant": constant}
    bias = noise(12, dtype=np.int16).astype(np.int32)
    for output in (result, ()):
        check_op(
            device, "QGemm", *left, b.T, *columns, bias, *output, transB=1, alpha=0.5, **options
        )
    check_op(device, "DynamicQuantizeMatMul", noise(5, 48), b, *columns, noise(12), **options)


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_wide_integer_products_wrap_exactly(software_device, hardware_device, dtype):
    a, b = noise(2, 5, 7, dtype=dtype), noise(7, 37, dtype=dtype)
    for constant in ((), (1,)):
        assert_same(run_op(software_device, "MatMul", a, b, constant=constant), a @ b)
    assert_same(run_op(software_device, "MatMul", a, b[:, 0]), a @ b[:, 0])
    y = run_op(software_device, "Gemm", a[0], b.T, b[0], transB=1, alpha=3.0, constant=(1,))
    assert_same(y, 3 * (a[0] @ b) + b[0])
    with pytest.raises(wr.UnsupportedError, match="no float64"):
        run_op(hardware_device, "Gemm", a[0], b, alpha=0.5)


@settings(max_examples=9)
@given(st.data())
def test_matmul_n_bits(device, data):
    bits, block = data.draw(st.sampled_from([4, 8])), data.draw(st.sampled_from([16, 32, 128]))
    m, k, n = (data.draw(st.sampled_from(s)) for s in ([1, 3, 18], [96, 150, 1280], [5, 40]))
    blocks = -(-k // block)
    packed_zeros = noise(n, -(-blocks * bits // 8), dtype=np.uint8)
    zeros = data.draw(st.sampled_from([None, packed_zeros]))
    bias = noise(n) if data.draw(st.booleans()) else None
    codes = noise(n, blocks, block * bits // 8, dtype=np.uint8)
    inputs = noise(1, m, k), codes, scale(n, blocks), zeros, None, bias
    attributes = {"K": k, "N": n, "bits": bits, "block_size": block, "domain": MICROSOFT}
    constant = data.draw(st.sampled_from([(1, 2, 3, 5), (1, 2, 3), ()]))
    check_op(device, "MatMulNBits", *inputs, constant=constant, **attributes)


def test_matmul_n_bits_in_its_rarer_forms(software_device):
    attributes = {"K": 64, "N": 8, "block_size": 16, "domain": MICROSOFT, "constant": (1, 2, 3, 4)}
    inputs = noise(2, 64), noise(8, 4, 8, dtype=np.uint8), scale(8, 4)
    check_op(software_device, "MatMulNBits", *inputs, noise(8, 4) + 8, **attributes)
    shuffled = np.arange(64, dtype=np.int32) % 4
    check_op(software_device, "MatMulNBits", *inputs, None, shuffled, **attributes)
    with pytest.raises(wr.InputError, match="does not suit its K, N and block_size"):
        run_op(software_device, "MatMulNBits", *inputs, **{**attributes, "N": 7})


def test_fusion_goes_on_after_matmul_n_bits(software_device):
    attributes = {"K": 32, "N": 32, "block_size": 32, "domain": MICROSOFT}
    nodes = [
        node("MatMulNBits", "x q s _ _ bias", "a", **attributes),
        node("Add", "a x", "b"),
        node("Relu", "b", "y"),
    ]
    constants = {"q": noise(32, 1, 16, dtype=np.uint8), "s": scale(32), "bias": noise(32)}
    inputs = {"x": noise(1, 32)}
    proto = build(nodes, inputs, "y", constants)
    with wr.Worker(wr.load(proto), device=software_device) as worker:
        assert_same(worker.run(inputs)["y"], oracle(proto, inputs)[0])
        assert len(worker.storage.layers) == 1


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.int4])
def test_gather_block_quantized(software_device, dtype, has_zeros):
    per_item = 2 if dtype == np.uint8 else 1
    table, zeros = (noise(9, -(-n // per_item), dtype=np.uint8) for n in (48, 3))
    table, zeros = (x if per_item == 2 else (x % 8).astype(dtype) for x in (table, zeros))
    inputs = table, np.array([[8, 0, -2]]), scale(9, 3), zeros if has_zeros else None
    options = {"block_size": 16, "constant": (0, 2, 3), "domain": MICROSOFT}
    check_op(software_device, "GatherBlockQuantized", *inputs, **options)


@pytest.mark.parametrize("name", BLOCKS)
def test_gguf_blocks(software_device, name):
    size, nbytes = BLOCKS[name]
    blocks = noise(40, nbytes, dtype=np.uint8)
    proto, inputs = single(
        "DequantizePacked", blocks.ravel(), format=name, shape=[40, size], opset=29
    )
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(proto).run(None, inputs)
    (y,) = run(proto, inputs, software_device)
    # Random bytes make some scales infinite.
    kept = np.isfinite(expected).all(1)
    assert kept.sum() > 20
    np.testing.assert_allclose(y[kept], expected[kept], rtol=1e-6, atol=1e-35)


X = noise(2, 4, 6, 6, dtype=np.int8), scale(), np.int8(-3)
OTHER = noise(2, 4, 6, 6, dtype=np.int8, seed=1), scale(size=0.0313), np.int8(9)
RESULT = scale(size=0.0411), np.int8(5)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("Add", (*X, *OTHER, *RESULT), {}),
        ("Mul", (*X, *OTHER, *RESULT), {}),
        ("Where", (noise(6, dtype=bool), *X, *OTHER, *RESULT), {}),
        ("Sigmoid", (*X, *RESULT), {}),
        ("LeakyRelu", (*X, *RESULT), {"alpha": 0.2}),
        ("GlobalAveragePool", (*X, *RESULT), {"channels_last": 1}),
        ("AveragePool", (*X, *RESULT), {"kernel_shape": [3, 3], "pads": [1] * 4}),
        ("Concat", (*RESULT, *X, *OTHER), {"axis": 1}),
        ("Softmax", (*X, np.float32(1 / 256), np.int8(-128)), {"axis": 1}),
    ],
)
def test_qlinear_operators(software_device, op_type, inputs, attributes):
    constant = [index for index, array in enumerate(inputs) if not array.ndim]
    proto, given = single(
        f"QLinear{op_type}", *inputs, constant=constant, domain=MICROSOFT, **attributes
    )
    if op_type == "Softmax":
        proto.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", 13))
    assert_neighbours(run(proto, given, software_device)[0], oracle(proto, given)[0])


@settings(max_examples=15)
@given(st.data())
def test_pack_and_unpack(software_device, data):
    radix, group = data.draw(st.sampled_from([(2, 1), (8, 1), (256, 1), (3, 5), (3, 39), (255, 7)]))
    shape = data.draw(st.sampled_from([(83,), (3, 41, 2), (2, 0)]))
    axis = data.draw(st.integers(-1, len(shape) - 1))
    options = {"radix": radix, "group_size": group, "axis": axis, "opset": 29}
    x = (noise(*shape, dtype=np.uint16) % radix).astype(np.uint8)
    words = data.draw(st.sampled_from([onnx.TensorProto.UINT8, onnx.TensorProto.UINT32]))
    proto, inputs = single("Pack", x, output_type=words, **options)
    (packed,) = run(proto, inputs, software_device)
    assert_same(packed, ReferenceEvaluator(proto).run(None, inputs)[0])
    assert_same(run_op(software_device, "Unpack", packed, np.int64(shape[axis]), **options), x)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = ({"x": noise(2, 3, 12, 12, seed=seed)} for seed in range(4))

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_network_from_onnx_runtimes_quantizer(device, tmp_path, form):
    nodes = [
        node("Conv", "x stem bias", "a", pads=[1] * 4),
        node("Relu", "a", "b"),
        node("MaxPool", "b", "c", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "c depthwise", "d", pads=[1] * 4, group=16),
        node("Conv", "d pointwise bias", "e"),
        node("Add", "c e", "f"),
        node("GlobalAveragePool", "f", "g"),
        node("Flatten", "g", "h"),
        node("Gemm", "h head shift", "y", transB=1),
    ]
    shapes = {"stem": (16, 3, 3, 3), "depthwise": (16, 1, 3, 3), "pointwise": (16, 16, 1, 1)}
    shapes |= {"bias": (16,), "head": (10, 16), "shift": (10,)}
    inputs, path = {"x": noise(2, 3, 12, 12)}, tmp_path / "quantized.onnx"
    proto = build(nodes, inputs, "y", {name: noise(*s) / 3 for name, s in shapes.items()}, 17)
    proto.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, (2, 10)))
    # On some processors, ONNX Runtime's sums of uint8 times int8 saturate.
    types = {"weight_type": quantization.QuantType.QUInt8}
    if form == "dynamic":
        quantization.quantize_dynamic(proto, path, **types)
    else:
        types["activation_type"] = quantization.QuantType.QUInt8
        style = quantization.QuantFormat[form]
        quantization.quantize_static(proto, path, Calibration(), style, per_channel=True, **types)
    # One code of the result is 1/255 of its range.
    check(onnx.load(path), inputs, device, 0.01)
    with wr.Worker(wr.load(path), device=device) as worker:
        assert form != "QDQ" or len(worker.storage.layers) <= 12


def templates_of(proto, inputs, device, monkeypatch):
    """The results, and for each dispatch its template and whether it multiplied packed codes."""
    seen, dispatch = [], Context.dispatch

    def note(self, template, *arguments, **constants):
        seen.append((template, bool(constants.get("left_codes"))))
        dispatch(self, template, *arguments, **constants)

    monkeypatch.setattr(Context, "dispatch", note)
    return run(proto, inputs, device), seen


@pytest.mark.parametrize(
    ("rows", "k", "n", "dtype", "zero"),
    [
        ((), 16, 5, np.uint8, 255),
        ((2, 3), 48, 33, np.int8, -128),
        ((70,), 4096, 40, np.uint8, None),
        ((300,), 80, 256, np.int8, 3),
        ((300,), 528, 256, np.uint8, 7),  # On hardware, through workgroup memory.
    ],
)
def test_packed_products_are_exact(device, monkeypatch, rows, k, n, dtype, zero):
    a, b = noise(*rows, k, dtype=dtype), noise(k, n, dtype=np.int8)
    a[..., : k // 2], b[: k // 2, 0] = np.iinfo(dtype).max, -128  # Sums beyond 2^24.
    zeros = [] if zero is None else [dtype(zero)]
    case = single("MatMulInteger", a, b, *zeros, constant=[1])
    (y,), seen = templates_of(*case, device, monkeypatch)
    assert_same(y, (a.astype(np.int32) - (zero or 0)) @ b.astype(np.int32))
    assert seen == [("linalg/gemm/gemm", True)]


@pytest.mark.parametrize(
    ("filters", "options"),
    [
        ((6, 16, 3, 3), {"pads": [1, 2, 0, 1], "group": 2, "strides": [2, 1]}),
        ((40, 32, 1, 1), {}),
    ],
)
@pytest.mark.parametrize("zero", [np.uint8(200), np.int8(-3)])
def test_packed_convolutions_pad_with_the_zero_point(device, monkeypatch, filters, options, zero):
    x, w = noise(2, 32, 7, 6, dtype=zero.dtype), noise(*filters, dtype=np.int8)
    case = single("ConvInteger", x, w, zero, constant=[1], **options)
    (y,), seen = templates_of(*case, device, monkeypatch)
    (expected,) = oracle(*single("Conv", np.float32(x) - zero, np.float32(w), **options))
    assert_same(y, expected.astype(np.int32))
    assert ("linalg/gemm/gemm", True) in seen


@pytest.mark.parametrize(
    ("op_type", "shape", "filters", "axis"),
    [("Conv", (2, 16, 5, 4), (8, 16, 3, 3), 0), ("MatMul", (2, 5, 32), (32, 8), 1)],
)
def test_a_product_of_two_dequantized_factors_multiplies_codes(
    device, monkeypatch, op_type, shape, filters, axis
):
    is_conv = op_type == "Conv"
    nodes = [
        node("DequantizeLinear", "x scale zero", "a"),
        node("DequantizeLinear", "w scales", "b", axis=axis),
        node("DequantizeLinear", "shift scale", "bias"),
        node(op_type, "a b" + " bias" * is_conv, "y", **{"pads": [1] * 4} if is_conv else {}),
    ]
    constants = {"scale": np.float32(0.1), "zero": np.uint8(77), "scales": noise(8)}
    constants |= {"w": noise(*filters, dtype=np.int8), "shift": np.arange(8, dtype=np.int32) * 999}
    inputs = {"x": noise(*shape, dtype=np.uint8)}
    proto = build(nodes, inputs, constants=constants)
    (y,), seen = templates_of(proto, inputs, device, monkeypatch)
    assert_same(y, oracle(proto, inputs)[0])
    assert ("linalg/gemm/gemm", True) in seen


@pytest.mark.parametrize("size", [0, 7, 1 << 16, (1 << 16) + 1, 200_000])
def test_dynamic_quantize_in_one_dispatch_or_two(device, monkeypatch, size):
    case = single("DynamicQuantizeLinear", noise(size), outputs=3)
    results, seen = templates_of(*case, device, monkeypatch)
    for actual, expected in zip(results, oracle(*case) if size else (), strict=bool(size)):
        assert_same(actual, expected, 0)
    assert size or results[1:] == [1, 0]
    assert len(seen) == 1 + (size > 1 << 16)
