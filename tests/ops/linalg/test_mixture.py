"""MoE and QMoE, against ONNX Runtime's CPU kernels."""

import math

import numpy as np
import pytest
from graphs import assert_same, check_op, noise, oracle, run_op, single

import wgpu_runtime as wr

EXPERTS, SIZE, INNER = 5, 64, 32
PLAIN = {"domain": "com.microsoft", "k": 2}
SWIGLU = {**PLAIN, "activation_type": "swiglu", "swiglu_fusion": 1}
GPT_OSS = {**SWIGLU, "activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}
X, LOGITS = noise(2, 3, SIZE), noise(6, EXPERTS)


def layer(outputs, inputs):
    return noise(EXPERTS, outputs, inputs) / 6, noise(EXPERTS, outputs)


def quantized(outputs, inputs, bits=4, block=0):
    """Codes, scales, bias and zero points."""
    grid = (EXPERTS, outputs, inputs // block) if block else (EXPERTS, outputs)
    codes = noise(EXPERTS, outputs, inputs * bits // 8, dtype=np.uint8)
    zeros = noise(*grid[:-1], math.ceil(grid[-1] * bits / 8), dtype=np.uint8)
    return codes, noise(*grid) / 2**bits / 3, noise(EXPERTS, outputs, seed=1), zeros


def decoded(codes, scales, bias, zeros, bits):
    def unpacked(x):
        parts = [(x >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        return np.stack(parts, -1).reshape(*x.shape[:-1], -1).astype(np.float32)

    blocks = unpacked(codes).reshape(*scales.shape, -1)
    centered = blocks - unpacked(zeros)[..., : scales.shape[-1], None]
    return (centered * scales[..., None]).reshape(*codes.shape[:2], -1), bias


@pytest.mark.parametrize("normalizes", [0, 1])
def test_gated_experts(device, normalizes):
    arrays = X, LOGITS, *layer(2 * INNER, SIZE), *layer(SIZE, INNER)
    options = {"constant": range(2, 6), "normalize_routing_weights": normalizes}
    check_op(device, "MoE", *arrays, **options, **GPT_OSS)


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "identity"])
def test_plain_experts_of_odd_sizes(software_device, activation):
    arrays = noise(6, 7), LOGITS, layer(9, 7)[0], None, layer(7, 9)[0]
    check_op(software_device, "MoE", *arrays, activation_type=activation, **PLAIN)


def test_the_layouts_that_only_cuda_takes_equal_the_interleaved_one(software_device):
    first, second = layer(2 * INNER, SIZE), layer(SIZE, INNER)
    gate, linear = ([each[:, start::2] for each in first] for start in (0, 1))
    (expected,) = oracle(*single("MoE", X, LOGITS, *first, *second, **SWIGLU))
    halves = [np.concatenate(pair, 1) for pair in zip(gate, linear, strict=True)]
    for arrays, options in [
        ((*halves, *second), {**SWIGLU, "swiglu_fusion": 2}),
        ((*gate, *second, *linear), {**SWIGLU, "swiglu_fusion": 0}),
        ((*gate, *second, *linear), {**PLAIN, "activation_type": "silu"}),
    ]:
        assert_same(run_op(software_device, "MoE", X, LOGITS, *arrays, **options), expected)


def test_geglu_with_a_linear_part_of_one_is_gelu(software_device):
    gate, second = layer(INNER, SIZE), layer(SIZE, INNER)
    (expected,) = oracle(*single("MoE", X, LOGITS, *gate, *second, activation_type="gelu", **PLAIN))
    first = [np.concatenate([x, x * 0 + one], 1) for one, x in enumerate(gate)]
    options = {**PLAIN, "activation_type": "geglu", "swiglu_fusion": 2}
    assert_same(run_op(software_device, "MoE", X, LOGITS, *first, *second, **options), expected)


@pytest.mark.parametrize(
    ("bits", "block", "has_zeros"), [(4, 0, False), (4, 16, True), (8, 0, True), (2, 16, False)]
)
def test_quantized_experts(device, bits, block, has_zeros):
    first, second = quantized(2 * INNER, SIZE, bits, block), quantized(SIZE, INNER, bits, block)
    zeros = (None, None, None, first[3], second[3]) if has_zeros else ()
    options = {**GPT_OSS, "expert_weight_bits": bits, **({"block_size": block} if block else {})}
    arrays = X, LOGITS, *first[:3], *second[:3], *zeros
    check_op(device, "QMoE", *arrays, constant=range(2, len(arrays)), **options)


def test_layers_of_two_widths_equal_their_decoded_weights(software_device):
    """ONNX Runtime would round the inputs of 8-bit blocks to 8 bits too."""
    first, second = quantized(2 * INNER, SIZE, 8, 32), quantized(SIZE, INNER, 2, 32)
    options = {**SWIGLU, "normalize_routing_weights": 1}
    plain = single("MoE", X, LOGITS, *decoded(*first, 8), *decoded(*second, 2), **options)
    arrays = X, LOGITS, *first[:3], *second[:3], None, None, None, first[3], second[3]
    options |= {"expert_weight_bits": 8, "fc2_expert_weight_bits": 2, "block_size": 32}
    assert_same(run_op(software_device, "QMoE", *arrays, **options), oracle(*plain)[0])


@pytest.mark.parametrize(
    ("normalizes", "dtype", "tolerance"), [(0, np.float32, 1e-5), (1, np.float16, 2e-3)]
)
def test_shares_apart_from_the_logits(software_device, normalizes, dtype, tolerance):
    layers = *quantized(2 * INNER, SIZE)[:3], *quantized(SIZE, INNER)[:3]
    arrays = X, LOGITS, *layers, *[None] * 6, abs(noise(6, EXPERTS, seed=1))
    arrays = [x if x is None or x.dtype == np.uint8 else x.astype(dtype) for x in arrays]
    options = {**SWIGLU, "normalize_routing_weights": normalizes}
    check_op(software_device, "QMoE", *arrays, tolerance=tolerance, **options)


def test_no_tokens(software_device):
    arrays = X[:, :0], LOGITS[:0], *layer(2 * INNER, SIZE), *layer(SIZE, INNER)
    assert run_op(software_device, "MoE", *arrays, **SWIGLU).shape == (2, 0, SIZE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_sparse_mixer": 1}, "use_sparse_mixer=1"),
        ({"quant_type": "fp4"}, "quant_type='fp4'"),
        ({"weights_prepacked": 1}, "weights_prepacked=1"),
        ({"expert_weight_bits": 3}, "expert_weight_bits=3"),
        ({"from_the_future": 1}, "from_the_future=1"),
        ({"k": 6}, "6 or more experts"),
        ({"block_size": 16}, r"need scales of shape \(5, 64, 4\)"),
        ({"swiglu_fusion": 0}, "swiglu needs fc3"),
    ],
)
def test_what_cannot_be_computed_is_named(software_device, options, message):
    arrays = X, LOGITS, *quantized(2 * INNER, SIZE)[:3], *quantized(SIZE, INNER)[:3]
    with pytest.raises(wr.Error, match=message):
        run_op(software_device, "QMoE", *arrays, **{**SWIGLU, **options})


def test_floats_are_not_read_as_codes(software_device):
    codes, *rest = quantized(SIZE, INNER)[:3]
    arrays = X, LOGITS, *quantized(2 * INNER, SIZE)[:3], codes.astype(np.float32), *rest
    with pytest.raises(wr.InputError, match="must be uint8"):
        run_op(software_device, "QMoE", *arrays, **SWIGLU)


def test_weights_that_were_packed_for_cuda_are_refused(software_device):
    """The builder marks them by no attribute, but stores them as [experts, inputs, outputs]."""
    codes, *rest = quantized(SIZE, INNER)[:3]
    arrays = X, LOGITS, *quantized(2 * INNER, SIZE)[:3], codes.reshape(EXPERTS, INNER, -1), *rest
    with pytest.raises(wr.InputError, match="packed for CUDA"):
        run_op(software_device, "QMoE", *arrays, **SWIGLU)
