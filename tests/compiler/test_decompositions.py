"""The operators that ONNX Runtime's optimisers and quantisers write, against its own kernels."""

import numpy as np
import pytest
from graphs import assert_same, build, check, check_op, floats, node, noise, oracle, run, single

import wgpu_runtime as wr

MICROSOFT = {"domain": "com.microsoft"}


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [("Relu", {}), ("Clip", {"activation_params": [-0.5, 2.0]}),
     ("HardSigmoid", {"activation_params": [0.3, 0.4]})],
)  # fmt: skip
def test_fused_conv(device, activation, parameters):
    arrays = noise(2, 4, 5, 5), noise(8, 4, 3, 3), noise(8), noise(2, 8, 5, 5)
    options = {"activation": activation, "pads": [1] * 4, **parameters, **MICROSOFT}
    check_op(device, "FusedConv", *arrays, constant=[1, 2], opset=11, **options)


def test_fused_gemm(device):
    options = {"activation": "LeakyRelu", "activation_alpha": 0.3, "transB": 1, "beta": 2.0}
    check_op(device, "FusedGemm", noise(3, 4), noise(5, 4), noise(5), **options, **MICROSOFT)


@pytest.mark.parametrize(
    ("a", "b", "attributes"),
    [
        ((2, 4, 3), (5, 4), {"transA": 1, "transB": 1, "alpha": 0.5}),
        ((3, 2, 4), (5, 2, 4), {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
        ((4, 2, 6, 3), (4, 2, 6, 5), {"transBatchA": 1, "transBatchB": 1, "transA": 1}),
        ((4,), (4, 5), {"transA": 1}),
    ],
)
def test_fused_matmul(device, a, b, attributes):
    check_op(device, "FusedMatMul", noise(*a), noise(*b), **attributes, **MICROSOFT)


def test_attention_fuses_through_a_fused_matmul():
    nodes = [
        node("FusedMatMul", "q k", "scores", transB=1, alpha=0.25, **MICROSOFT),
        node("Softmax", "scores", "weights"),
        node("MatMul", "weights v", "y"),
    ]
    inputs = {name: noise(2, 5, 8, seed=seed) for seed, name in enumerate("qkv")}
    check(proto := build(nodes, inputs), inputs)
    with wr.Worker(wr.load(proto), backend="gpu") as worker:
        assert sum(layer.dispatches for layer in worker.trace(inputs).layers) == 1


@pytest.mark.parametrize("op_type", ["Gelu", "BiasGelu", "FastGelu", "QuickGelu"])
def test_an_activation_joins_its_product(op_type):
    given = "product bias" if op_type in ("BiasGelu", "FastGelu") else "product"
    nodes = [node("MatMul", "x w", "product"), node(op_type, given, "y", **MICROSOFT)]
    inputs = {"x": noise(3, 4)}
    proto = build(nodes, inputs, constants={"w": noise(4, 8), "bias": noise(8)})
    for optimize in (False, True):
        check(proto, inputs, optimize=optimize)
    assert [layer.op_type for layer in wr.Worker(wr.load(proto)).storage.layers] == ["MatMul"]


def test_the_host_runs_them_too():
    proto, inputs = single("FusedMatMul", noise(3, 4), noise(5, 4), transB=1, **MICROSOFT)
    with wr.Worker(wr.load(proto), backend="cpu") as worker:
        assert_same(worker.run(inputs)["y0"], oracle(proto, inputs)[0])


@pytest.mark.parametrize("attributes", [{"activation": "Unheard"}, {"activation": "Clip"}])
def test_an_unknown_form_is_refused(attributes):
    case = single("FusedConv", noise(1, 1, 3), noise(1, 1, 1), **attributes, **MICROSOFT)
    with pytest.raises(wr.UnsupportedError, match="FusedConv"):
        run(*case)


@pytest.mark.parametrize("has_past", [False, True])
def test_quantized_attention(device, has_past):
    codes = noise(2, 3, 16, dtype=np.uint8), noise(16, 48, dtype=np.int8) // 2
    zeros = np.uint8(120), np.zeros(48, np.int8)
    scales = np.float32(0.01), np.abs(noise(48)) / 200
    past = [noise(2, 2, 2, 4, 8)] if has_past else []
    arrays = *codes, noise(48), *scales, np.array([3, 2], np.int32) + 4 * has_past, *zeros, *past
    options = {"num_heads": 2, "unidirectional": int(has_past), "outputs": 1 + has_past}
    check_op(device, "QAttention", *arrays, constant=[1, 2, 4, 7], **options, **MICROSOFT)


@pytest.mark.parametrize("has_segments", [False, True])
def test_quantized_embedding(device, has_segments):
    ids = noise(2, 5, dtype=np.uint8).astype(np.int32) % 10
    shapes = (10, 8), (7, 8), (2, 8), (8,), (8,)
    parts = [
        (noise(*shape, dtype=np.uint8, seed=n), np.float32(0.01 + n / 100), np.uint8(100 + n))
        if has_segments or n != 2
        else (None,) * 3
        for n, shape in enumerate(shapes)
    ]
    codes, scales, zeros = zip(*parts, strict=True)
    mask = (np.arange(5) < [[5], [3]]).astype(np.int32)
    given = (ids % 2, mask) if has_segments else (None, None)
    arrays = ids, given[0], *codes, given[1], *scales, *zeros
    options = {"constant": [*range(2, 7), *range(8, 18)], "outputs": 2, "epsilon": 1e-5}
    check_op(device, "QEmbedLayerNormalization", *arrays, **options, **MICROSOFT)


@pytest.mark.parametrize("columns", [(), (16,)])
def test_quantized_lstm(device, columns):
    """It is the LSTM of its weights, which ONNX Runtime comes near with states of 8 bits."""
    x, bias = noise(3, 2, 6), noise(2, 32)
    w, r = (noise(2, rows, 16, dtype=np.int8) // 2 for rows in (6, 4))
    scale, zero = np.abs(noise(2, *columns)) / 100, np.zeros((2, *columns), np.int8)
    options = {"hidden_size": 4, "direction": "bidirectional", "outputs": 3}
    arrays = x, w, r, bias, *[None] * 4, scale, zero, scale, zero
    case = single("DynamicQuantizeLSTM", *arrays, constant=range(1, 12), **options, **MICROSOFT)
    weights = (codes.swapaxes(1, 2) * scale.reshape(2, -1, 1) for codes in (w, r))
    exact = oracle(*single("LSTM", x, *weights, bias, **options))
    for actual, expected in zip(check(*case, device, tolerance=0.03), exact, strict=True):
        assert_same(actual, expected)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_matmul_bnb4(device, quant_type):
    arrays = noise(3, 21), noise(53, dtype=np.uint8), np.abs(noise(7))
    options = {"K": 21, "N": 5, "block_size": 16, "quant_type": quant_type}
    check_op(device, "MatMulBnb4", *arrays, constant=[1, 2], **options, **MICROSOFT)


def test_older_spellings(device):
    image = noise(1, 3, 4, 4)
    check_op(device, "GridSample", image, noise(1, 2, 2, 2), opset=12, **MICROSOFT)
    check_op(device, "Trilu", image, np.int64(1), upper=0, opset=12, **MICROSOFT)
    check_op(device, "ImageScaler", image, scale=0.5, bias=[1.0, 2.0, 3.0], opset=8)
    check_op(device, "Affine", image, alpha=0.5, beta=2.0, opset=8)
    check_op(device, "LayerNormalization", image, floats(1, 2, 3, 4), noise(4), opset=11)


# ONNX Runtime has kernels of the following for GPUs only.


def standard(op_type, *arrays, **options):
    return oracle(*single(op_type, *arrays, **options))[0]


@pytest.mark.parametrize("skip_shape", [(2, 3, 5, 8), (2, 8)])
def test_group_norms(device, skip_shape):
    x, skip = noise(2, 3, 5, 8), noise(*skip_shape, seed=1)
    scale, shift, bias = noise(3, 8)
    total = x + skip.reshape(2, *skip_shape[1:-1] or (1, 1), 8) + bias
    y = standard("GroupNormalization", total.transpose(0, 3, 1, 2), scale, shift, num_groups=2)
    options = {"groups": 2, "activation": 1, "outputs": 2, **MICROSOFT}
    actual = run(*single("SkipGroupNorm", x, scale, shift, skip, bias, **options), device)
    assert_same(actual[0], (y / (1 + np.exp(-y))).transpose(0, 2, 3, 1))
    assert_same(actual[1], total)
    options = {"groups": 2, "activation": 0, "channels_last": 0, **MICROSOFT}
    case = single("GroupNorm", total.transpose(0, 3, 1, 2), scale, shift, **options)
    assert_same(run(*case, device)[0], y)


def test_the_other_operators_of_diffusion_models(device):
    def ours(op_type, *arrays, **options):
        return run(*single(op_type, *arrays, **options, **MICROSOFT), device)[0]

    x, bias, w = noise(2, 3, 8), noise(8), noise(8, 8)
    assert_same(ours("BiasAdd", x, bias, -2 * x), bias - x)
    left, right = np.split(x + bias, 2, axis=-1)
    assert_same(ours("BiasSplitGelu", x, bias), left * standard("Gelu", right))
    expected = standard("Gelu", x @ w + bias, approximate="tanh")
    assert_same(ours("GemmFastGelu", x, w, bias), expected)
    image, filters = noise(1, 4, 5, 6), noise(8, 4, 3, 2)
    last = (each.transpose(0, 2, 3, 1) for each in (image, filters))
    expected = standard("Conv", image, filters, bias).transpose(0, 2, 3, 1)
    assert_same(ours("NhwcConv", *last, bias, constant=[1]), expected)
