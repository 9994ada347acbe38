"""ONNX's Attention, LinearAttention and RotaryEmbedding."""

import numpy as np
import pytest
from graphs import assert_same, check_op, ints, noise, oracle, run, run_op, single
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

import wgpu_runtime as wr

small = st.integers(1, 3)


def merged(x):
    return x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], -1)


@st.composite
def attention_cases(draw):
    batch, key_heads, group = draw(small), draw(st.integers(1, 2)), draw(small)
    queries, new, past = (draw(st.sampled_from(n)) for n in ([1, 3, 11], [1, 6, 70], [0, 4]))
    new = queries if past else new
    heads, size = key_heads * group, draw(st.sampled_from([3, 4]))
    qkv = [
        noise(batch, heads, queries, size),
        noise(batch, key_heads, new, size, seed=1),
        noise(batch, key_heads, new, 4, seed=2),
    ]
    attributes = {"is_causal": draw(st.integers(0, 1))}
    if draw(st.booleans()):
        qkv = [merged(x) for x in qkv]
        attributes |= {"q_num_heads": heads, "kv_num_heads": key_heads}
    attributes |= draw(st.sampled_from([{}, {"scale": 0.3}, {"softcap": 1.5}]))
    leading = draw(st.sampled_from([(), (batch, 1), (batch, heads)]))
    dtype = draw(st.sampled_from([None, bool, np.float32]))
    mask = dtype and noise(*leading, queries, past + new, dtype=dtype)
    cache = [noise(batch, key_heads, past, n, seed=3) for n in (size, 4)] if past else [None] * 2
    return [*qkv, mask, *cache], attributes


@settings(max_examples=12)
@given(case=attention_cases())
def test_attention_agrees_with_onnx_runtime(device, case):
    arrays, attributes = case
    check_op(device, "Attention", *arrays, outputs=3, opset=23, **attributes)


@settings(max_examples=12)
@given(
    case=attention_cases(),
    window=st.tuples(st.integers(-1, 3), st.integers(-1, 3)),
    mode=st.none() | st.integers(0, 3),
    data=st.data(),
)
def test_windows_lengths_and_scores_agree_with_the_reference(device, case, window, mode, data):
    arrays, attributes = case
    attributes |= {"left_window_size": window[0], "right_window_size": window[1]}
    attributes |= {"qk_matmul_output_mode": mode or 0, "outputs": 1 if mode is None else 4}
    if mode == 0:
        attributes.pop("softcap", None)  # The reference caps these scores, against its schema.
    if arrays[4] is None:
        lengths = st.integers(0, arrays[1].shape[-2])
        arrays.append(ints(*(data.draw(lengths) for _ in arrays[0])))
    proto, inputs = single("Attention", *arrays, opset=25, **attributes)
    expected = ReferenceEvaluator(proto).run(None, inputs)
    for actual, wanted in zip(run(proto, inputs, device), expected, strict=True):
        assert_same(actual, wanted)


def test_heads_too_large_for_the_fused_kernel(device):
    check_op(device, "Attention", *[noise(1, 2, 3, 260)] * 3, opset=23, is_causal=1)


def test_a_short_mask_hides_the_last_keys(device):
    q, k, v = (noise(1, 1, 5, 4, seed=seed) for seed in range(3))
    short = run_op(device, "Attention", q, k, v, np.ones((5, 2), bool), opset=24)
    assert_same(short, run_op(device, "Attention", q, k[:, :, :2], v[:, :, :2], opset=24))


def test_heads_that_do_not_divide_are_refused(software_device):
    arrays = noise(1, 3, 2, 4), noise(1, 2, 2, 4), noise(1, 2, 2, 4)
    with pytest.raises(wr.InputError, match="3 query heads cannot share 2"):
        run_op(software_device, "Attention", *arrays, opset=23)


@settings(max_examples=15)
@given(
    shape=st.tuples(small, small, small, st.sampled_from([4, 6, 16])),
    flags=st.tuples(*[st.booleans()] * 4),
    dtype=st.sampled_from([np.float32, np.float16]),
)
def test_rotary_embedding(software_device, shape, flags, dtype):
    batch, heads, length, size = shape
    is_merged, is_partial, has_positions, interleaved = flags
    pairs = 1 if is_partial else size // 2
    x = noise(*shape, dtype=dtype)
    rows = (9,) if has_positions else (batch, length)
    check_op(
        software_device,
        "RotaryEmbedding",
        merged(x) if is_merged else x,
        *(noise(*rows, pairs, dtype=dtype, seed=seed) for seed in (1, 2)),
        noise(batch, length, dtype=np.int64) % 9 if has_positions else None,
        opset=23,
        num_heads=heads,
        interleaved=int(interleaved),
        rotary_embedding_dim=2 * is_partial,
        tolerance=1e-5 if dtype == np.float32 else 2e-3,
    )


@pytest.mark.parametrize("position", [9, -1, 2**32])
def test_a_position_beyond_the_tables_is_an_error(software_device, position):
    arrays = noise(1, 1, 1, 4), noise(9, 2), noise(9, 2), ints([position])
    with pytest.raises(wr.InputError, match="position is out of range"):
        run_op(software_device, "RotaryEmbedding", *arrays, opset=23)


@settings(max_examples=10)
@given(
    rule=st.sampled_from(["linear", "gated", "delta", "gated_delta"]),
    heads=st.sampled_from([(2, 2, 0), (4, 2, 0), (2, 2, 4)]),
    shape=st.sampled_from([(2, 1, 3), (2, 5, 4), (1, 300, 64)]),
    flags=st.tuples(*[st.booleans()] * 3),
)
def test_linear_attention_agrees_with_the_reference(software_device, rule, heads, shape, flags):
    (batch, length, size), (has_past, is_fine, has_history) = shape, flags
    states = heads[2] or heads[1]
    decay = -abs(noise(batch, length, states * (size if is_fine else 1)))
    beta = abs(noise(batch, length, states if is_fine else 1)) / 3
    proto, inputs = single(
        "LinearAttention",
        noise(batch, length, heads[0] * size),
        noise(batch, length, heads[1] * size, seed=1) / size,
        noise(batch, length, states * 5),
        noise(batch, states, size, 5) if has_past else None,
        decay if "gated" in rule else None,
        beta if "delta" in rule else None,
        outputs=2 + has_history,
        opset=29,
        update_rule=rule,
        **dict(zip(["q_num_heads", "kv_num_heads", "v_num_heads"], heads, strict=True)),
    )
    expected = ReferenceEvaluator(proto).run(None, inputs)
    for actual, wanted in zip(run(proto, inputs, software_device), expected, strict=True):
        assert_same(actual, wanted)


@pytest.mark.parametrize("backend", ["gpu", "cpu"])
def test_a_mask_for_one_key_is_broadcast_in_opset_23_and_padded_after(software_device, backend):
    q, k, v = noise(1, 1, 3, 2), noise(1, 1, 4, 2), noise(1, 1, 4, 2, seed=1)
    mask = np.ones((3, 1), bool)
    for opset, keys in ((23, 4), (24, 1)):
        proto, inputs = single("Attention", q, k, v, mask, opset=opset)
        with wr.Worker(wr.load(proto), backend=backend, device=software_device) as worker:
            seen = single("Attention", q, k[:, :, :keys], v[:, :, :keys], opset=23)
            assert_same(worker.run(inputs)["y0"], oracle(*seen)[0])
