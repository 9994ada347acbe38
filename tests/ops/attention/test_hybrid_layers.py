"""ONNX Runtime's operators for the recurrent layers and the M-RoPE of hybrid language models."""

import numpy as np
import pytest
from graphs import assert_same, build, check, check_op, node, noise, oracle, run_op, single

import wgpu_runtime as wr

MICROSOFT = {"domain": "com.microsoft"}


@pytest.mark.parametrize(
    ("rule", "queries", "keys", "states"),
    [
        ("gated_delta", 2, 2, 4),
        ("gated_delta", 2, 4, 4),
        ("gated", 4, 2, 2),
        ("delta", 8, 2, 4),
        ("linear", 4, 1, 4),
    ],
)
def test_linear_attention(software_device, rule, queries, keys, states):
    check_op(
        software_device,
        "LinearAttention",
        noise(2, 5, queries * 4),
        noise(2, 5, keys * 4, seed=1) / 4,
        noise(2, 5, states * 3),
        None if rule == "linear" else noise(2, states, 4, 3),
        -abs(noise(2, 5, states * (4 if rule == "gated" else 1))) if "gated" in rule else None,
        abs(noise(2, 5, states, seed=1)) / 3 if "delta" in rule else None,
        outputs=2,
        update_rule=rule,
        q_num_heads=queries,
        kv_num_heads=states,
        **MICROSOFT,
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float16, 1e-3)])
def test_gates(software_device, dtype, tolerance):
    def agrees(op_type, *arrays, **options):
        check_op(software_device, op_type, *arrays, tolerance=tolerance, **options, **MICROSOFT)

    a, b = 30 * noise(2, 3, 8, dtype=dtype), noise(2, 3, 8, dtype=dtype, seed=1)
    agrees("LinearAttentionGate", a, noise(8), -abs(noise(8, seed=1)), b, outputs=2)
    agrees("LinearAttentionGate", a, noise(8), -abs(noise(8, seed=1)))
    agrees("GatedAdd", a, b, noise(2, 3, 1, dtype=dtype))
    agrees("GatedRMSNorm", a, noise(4, dtype=dtype), b, epsilon=0.5)
    agrees("GatedRMSNorm", a, noise(8, dtype=dtype), b, activation="sigmoid")


def test_a_gate_that_is_the_input_itself(software_device):
    nodes = [node("Neg", "x", "z"), node("GatedRMSNorm", "z scale z", "y", **MICROSOFT)]
    inputs = {"x": noise(3, 8)}
    check(build(nodes, inputs, constants={"scale": noise(4)}), inputs, software_device)


@pytest.mark.parametrize(
    ("x", "taps", "past", "options"),
    [
        ((2, 8, 5), 4, (2, 8, 3), {"activation": "silu", "constant": [1, 2]}),
        ((1, 3, 2), 3, None, {"dilation": 2}),
        ((1, 1, 4), 1, None, {"constant": [1]}),
        ((2, 5, 2, 4), 3, (2, 2, 2, 4), {"channels_last": 1}),
    ],
)
def test_causal_convolution(device, x, taps, past, options):
    channels = 8 if "channels_last" in options else x[1]
    arrays = noise(*x), noise(channels, 1, taps), noise(channels), past and noise(*past)
    check_op(device, "CausalConvWithState", *arrays, outputs=2, **options, **MICROSOFT)


def test_states_carried_from_token_to_token_give_one_long_run(software_device):
    heads = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear"}
    nodes = [
        node("CausalConvWithState", "x w _ taps", "mixed new_taps", **MICROSOFT),
        node("Transpose", "mixed", "q", perm=[0, 2, 1]),
        node("LinearAttention", "q q q memory", "y new_memory", **heads, **MICROSOFT),
    ]
    x, zeros = noise(1, 8, 9), {"taps": noise(1, 8, 3) * 0, "memory": noise(1, 2, 4, 4) * 0}
    inputs = {"x": (np.float32, (1, 8, "n")), **zeros}
    proto = build(nodes, inputs, "y new_taps new_memory", {"w": noise(8, 1, 4)})
    state = {name: f"new_{name}" for name in zeros}
    with wr.Worker(wr.load(proto), device=software_device, state=state) as worker:
        parts = [worker.run({"x": part})["y"] for part in np.split(x, [5, 6, 7, 8], 2)]
    assert_same(np.concatenate(parts, 1), oracle(proto, {"x": x, **zeros})[0])


@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 3, 40), {"num_heads": 2, "rotary_embedding_dim": 16, "scale": 1.5}),
        ((2, 2, 3, 16), {"interleaved": 1}),
    ],
)
def test_multimodal_rotary_embedding(software_device, layout, shape, options):
    arrays = noise(*shape), noise(3, 2, 3, dtype=np.int64) % 9, noise(9, 8), noise(9, 8, seed=1)
    options = {"mrope_section": [3, 4, 1], "mrope_layout": layout, **options, **MICROSOFT}
    check_op(software_device, "MRotaryEmbedding", *arrays, **options)
    with pytest.raises(wr.InputError, match="position is out of range"):
        run_op(software_device, "MRotaryEmbedding", arrays[0], ~arrays[1], *arrays[2:], **options)


@pytest.mark.parametrize(
    ("op_type", "shapes", "options", "message"),
    [
        ("CausalConvWithState", [(1, 2, 3), (2, 1, 2)], {"state_window": 2}, "state_window=2"),
        ("CausalConvWithState", [(1, 2, 3), (2, 1, 2)], {"state_length": 4}, "state_length"),
        ("CausalConvWithState", [(1, 2, 3), (2, 1, 2), (2,), (1, 2, 2)], {}, r"\(1, 2, 1\)"),
        ("CausalConvWithState", [(1, 2, 3), (4, 1, 2)], {}, r"\[2, 1, taps\]"),
        ("GatedRMSNorm", [(2, 6), (4,), (2, 6)], {}, "must divide"),
        ("GatedRMSNorm", [(2, 6), (3,), (2, 6)], {"activation": "tanh"}, "activation='tanh'"),
    ],
)
def test_what_cannot_be_computed_is_named(op_type, shapes, options, message):
    proto, inputs = single(op_type, *(noise(*x) for x in shapes), **options, **MICROSOFT)
    with pytest.raises(wr.Error, match=message):
        wr.Worker(wr.load(proto), backend="gpu").run(inputs)
