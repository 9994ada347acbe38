"""The operators of ONNX Runtime's own domain, against ONNX Runtime."""

import functools

import numpy as np
import onnx
import pytest
from graphs import assert_same, build, check, check_op, node, noise, run, run_op, single
from hypothesis import given, settings
from hypothesis import strategies as st

import wgpu_runtime as wr
from wgpu_runtime.graph.contrib_inference import as_standard_nodes

DOMAIN = "com.microsoft"
check_theirs = functools.partial(check_op, domain=DOMAIN)
small = st.integers(1, 3)
flag = st.integers(0, 1)


def int32(values):
    return np.array(values, np.int32)


def maybe(draw, array):
    return array if draw(st.booleans()) else None


@pytest.mark.parametrize(
    ("op_type", "has_bias", "attributes"),
    [
        ("Gelu", False, {}),
        ("BiasGelu", True, {}),
        ("FastGelu", False, {}),
        ("FastGelu", True, {}),
        ("QuickGelu", False, {}),
        ("QuickGelu", False, {"alpha": 0.5}),
    ],
)
def test_gelus(software_device, op_type, has_bias, attributes):
    check_theirs(software_device, op_type, 4 * noise(2, 3, 5), *[noise(5)] * has_bias, **attributes)


@settings(max_examples=8)
@given(size=st.sampled_from([5, 16]), centered=st.booleans(), data=st.data())
def test_skip_normalizations(device, size, centered, data):
    skip = noise(*data.draw(st.sampled_from([(2, 3), (1, 3), (3,)])), size, seed=1)
    optional = [maybe(data.draw, noise(size, seed=seed)) for seed in range(2, 3 + centered)]
    op_type = "SkipLayerNormalization" if centered else "SkipSimplifiedLayerNormalization"
    arrays = noise(2, 3, size), skip, noise(size), *optional
    proto, inputs = single(op_type, *arrays, outputs=4, domain=DOMAIN, epsilon=1e-3)
    proto.graph.node[0].output[1:3] = ["", ""]
    del proto.graph.output[1:3]
    check(proto, inputs, device)


@pytest.mark.parametrize("axis", [-1, 1])
def test_simplified_normalization(device, axis):
    x = noise(2, 3, 8)
    check_op(device, "SimplifiedLayerNormalization", x, noise(*x.shape[axis:]), axis=axis)


@settings(max_examples=6)
@given(has_segments=st.booleans(), data=st.data())
def test_embedding_normalization(software_device, has_segments, data):
    ids = noise(2, 5, dtype=np.int32) % 7
    check_theirs(
        software_device,
        "EmbedLayerNormalization",
        ids,
        ids % 2 if has_segments else None,
        noise(7, 8),
        noise(6, 8),
        noise(2, 8) if has_segments else None,
        noise(8),
        noise(8, seed=1),
        maybe(data.draw, int32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])),
        maybe(data.draw, ids[:1] % 6),
        outputs=3,
        constant=[2, 3, 4],
    )


def padding_mask(draw, batch, queries, keys, kinds):
    lengths = int32([draw(st.integers(1, keys)) for _ in range(batch)])
    scattered = noise(batch, queries, keys, dtype=bool) | (np.arange(keys) == 0)
    return {
        "none": None,
        "lengths": lengths,
        "ends and starts": np.concatenate([lengths, lengths * 0 + (lengths > 1) * (queries == 1)]),
        "keys": int32(scattered[:, 0]),
        "pairs": int32(scattered),
    }[draw(st.sampled_from(["none", "lengths", "keys", "pairs", *kinds]))]


@settings(max_examples=12)
@given(batch=small, heads=small, length=st.sampled_from([1, 5]), past=flag, data=st.data())
def test_attention_with_its_projection(device, batch, heads, length, past, data):
    sizes = [4 * heads, 4 * heads, (4 if past else data.draw(st.sampled_from([3, 4]))) * heads]
    check_theirs(
        device,
        "Attention",
        noise(batch, length, 6),
        noise(6, sum(sizes)) / 2,
        noise(sum(sizes)),
        padding_mask(data.draw, batch, length, length + 3 * past, ["ends and starts"]),
        noise(2, batch, heads, 3, 4) if past else None,
        None if past else maybe(data.draw, noise(1, heads, length, length)),
        constant=[1, 2] * data.draw(flag),
        outputs=1 + past,
        num_heads=heads,
        qkv_hidden_sizes=sizes,
        unidirectional=data.draw(flag),
    )


@settings(max_examples=12)
@given(batch=small, heads=small, queries=st.sampled_from([1, 5]), past=flag, data=st.data())
def test_multi_head_attention(device, batch, heads, queries, past, data):
    new = queries if past else data.draw(st.sampled_from([5, 7]))
    is_split = not past and data.draw(st.booleans())
    shape = (batch, heads, new, 4) if is_split else (batch, new, heads * 4)
    keys = new + 3 * past
    check_theirs(
        device,
        "MultiHeadAttention",
        noise(batch, queries, heads * 4),
        noise(*shape, seed=1),
        noise(*shape, seed=2),
        maybe(data.draw, noise(12 * heads)),
        padding_mask(data.draw, batch, queries, keys, []),
        maybe(data.draw, noise(batch, 1, queries, keys)),
        *(noise(batch, heads, 3, 4, seed=seed) for seed in range(2 * past)),
        outputs=1 + 2 * past,
        num_heads=heads,
        unidirectional=data.draw(flag) * (queries in (1, new)),
        scale=data.draw(st.sampled_from([0.0, 0.2])),
    )


def test_packed_inputs_give_what_separate_ones_do(software_device):
    packed = noise(2, 5, 3, 3, 4)
    q, k, v = (packed[:, :, :, index].reshape(2, 5, 12) for index in range(3))
    options = {"domain": DOMAIN, "num_heads": 3}
    (expected,) = check_op(software_device, "MultiHeadAttention", q, k, v, **options)
    for arrays in ([packed], [q, packed[:, :, :, 1:]]):
        assert_same(run_op(software_device, "MultiHeadAttention", *arrays, **options), expected)


@st.composite
def grouped_cases(draw):
    phase = draw(st.sampled_from(["prompt", "token", "more"]))
    batch = 1 if phase == "more" else draw(small)
    queries, past = {"prompt": (5, 0), "token": (1, 6), "more": (3, 4)}[phase]
    key_heads, size, total = draw(st.integers(1, 2)), 16, queries + past
    heads = key_heads * draw(small)
    qkv = [noise(batch, queries, n * size, seed=i) for i, n in enumerate([heads, *[key_heads] * 2])]
    if draw(st.booleans()):
        qkv = [np.concatenate(qkv, axis=2), None, None]
    room = draw(st.sampled_from([past, total + 2]))
    cache = [noise(batch, key_heads, room, size, seed=seed) for seed in (3, 4)]
    last = int32([total - 1 - index * (phase == "token") for index in range(batch)])
    rotates = draw(flag)
    tables = [noise(12, 8, seed=seed) / 2 if rotates else None for seed in (5, 6)]
    positions = maybe(draw, noise(batch, queries, dtype=np.int64) % 7) if rotates else None
    bias = maybe(draw, noise(batch, 1, queries, total))
    extra = draw(st.sampled_from([{}, {}, {"softcap": 2.0}, {"smooth_softmax": 1}, {"causal": 0}]))
    sink = maybe(draw, noise(heads)) if "smooth_softmax" in extra else None
    attributes = {
        "num_heads": heads,
        "kv_num_heads": key_heads,
        "do_rotary": rotates,
        "rotary_interleaved": draw(flag),
        "local_window_size": -1 if "causal" in extra else draw(st.sampled_from([-1, 2])),
    }
    return [*qkv, *cache, last, int32(total), *tables, positions, bias, sink], attributes | extra


@settings(max_examples=15)
@given(case=grouped_cases())
def test_group_query_attention(device, case):
    arrays, attributes = case
    check_theirs(device, "GroupQueryAttention", *arrays, outputs=3, **attributes)


def test_a_prompt_counts_on_from_its_first_position(software_device):
    arrays = *[noise(2, 3, 16)] * 3, None, None, int32([2, 2]), int32(3), noise(9, 8), noise(9, 8)
    options = {"num_heads": 1, "kv_num_heads": 1, "do_rotary": 1, "outputs": 3}
    positions = np.array([[4, 0, 1], [2, 2, 2]])
    check_theirs(software_device, "GroupQueryAttention", *arrays, positions, **options)


def test_causal_attention_between_unequal_lengths_is_refused(software_device):
    arrays = noise(1, 2, 4), noise(1, 3, 4), noise(1, 3, 4)
    options = {"domain": DOMAIN, "num_heads": 1, "unidirectional": 1}
    with pytest.raises(wr.UnsupportedError, match="how to align"):
        run_op(software_device, "MultiHeadAttention", *arrays, **options)


def test_a_length_beyond_the_cache_is_an_error(software_device):
    arrays = *[noise(1, 1, 8)] * 3, *[noise(1, 1, 2, 8)] * 2, int32([5]), int32(3)
    options = {"domain": DOMAIN, "num_heads": 1, "kv_num_heads": 1, "outputs": 3}
    with pytest.raises(wr.InputError, match="seqlens_k does not fit"):
        run(*single("GroupQueryAttention", *arrays, **options), software_device)


@settings(max_examples=10)
@given(is_split=st.booleans(), is_partial=st.booleans(), interleaved=flag, data=st.data())
def test_rotary_embedding(software_device, is_split, is_partial, interleaved, data):
    positions = data.draw(st.sampled_from([np.array([4]), noise(2, 3, dtype=np.int64) % 9]))
    check_theirs(
        software_device,
        "RotaryEmbedding",
        noise(2, 2, 3, 8) if is_split else noise(2, 3, 16),
        positions,
        *(noise(9, 2 if is_partial else 4, seed=seed) for seed in (1, 2)),
        interleaved=interleaved,
        **({"num_heads": 2, "rotary_embedding_dim": 4} if is_partial else {}),
    )


def test_stand_ins_carry_types_past_these_operators(software_device):
    nodes = [
        node("SimplifiedLayerNormalization", "x scale", "a"),
        node("MultiHeadAttention", "a a a", "b", domain=DOMAIN, num_heads=2),
        node("SkipSimplifiedLayerNormalization", "b x scale", "c _ _ d", domain=DOMAIN),
        node("QuickGelu", "c", "e", domain=DOMAIN),
        node("Add", "e d", "f"),
        node("Relu", "f", "y"),
    ]
    inputs = {"x": noise(2, 5, 8, dtype=np.float16)}
    constants = {"scale": noise(8, dtype=np.float16)}
    check(build(nodes, inputs, "y", constants), inputs, software_device, tolerance=4e-3)
    seen = [stand_in for each in nodes for stand_in in as_standard_nodes(each, 21)]
    inferred = onnx.shape_inference.infer_shapes(build(seen, inputs, "y", constants))
    types = {value.name: value.type.tensor_type.elem_type for value in inferred.graph.value_info}
    assert {types[name] for name in "abcdef"} == {onnx.TensorProto.FLOAT16}


@pytest.mark.parametrize("rotates", [0, 1])
@pytest.mark.parametrize(("queries", "room", "total"), [(3, 3, 3), (3, 6, 3), (1, 1, 1), (2, 5, 5)])
def test_grouped_attention_over_a_shared_cache(device, queries, room, total, rotates):
    empty, cache = noise(1, 0, 16), [noise(1, 1, room, 16, seed=seed) for seed in (1, 2)]
    tables = [noise(8, 8, seed=seed) for seed in (3, 4)] * rotates
    arrays = noise(1, queries, 32), empty, empty, *cache, int32([total - 1]), int32(total), *tables
    options = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": rotates, "outputs": 3}
    check_theirs(device, "GroupQueryAttention", *arrays, **options)


@pytest.mark.parametrize("qk_output", [1, 2])
def test_grouped_scores_as_an_output(software_device, qk_output):
    arrays = noise(1, 1, 16), *[noise(1, 1, 8)] * 2, *[noise(1, 1, 2, 8)] * 2, int32([2]), int32(3)
    options = {"num_heads": 2, "kv_num_heads": 1, "outputs": 4, "qk_output": qk_output}
    check_theirs(software_device, "GroupQueryAttention", *arrays, **options)


def test_multi_head_scores_as_an_output(software_device):
    arrays = *[noise(2, 3, 8)] * 3, None, None, noise(1, 2, 3, 5), *[noise(2, 2, 2, 4)] * 2
    proto, inputs = single("MultiHeadAttention", *arrays, domain=DOMAIN, num_heads=2, outputs=4)
    proto.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    check(proto, inputs, software_device)


def test_grouped_heads_are_normalized_first(software_device):
    q, k, v, weights = noise(1, 3, 16), noise(1, 3, 8), noise(1, 3, 8, seed=1), noise(2, 8)

    def normalized(x, weight):
        heads = x.reshape(1, 3, -1, 8)
        return (heads * weight / np.sqrt((heads**2).mean(-1, keepdims=True) + 1e-6)).reshape(
            x.shape
        )

    rest = v, None, None, int32([2]), int32(3)
    options = {"domain": DOMAIN, "num_heads": 2, "kv_num_heads": 1, "outputs": 3}
    arrays = normalized(q, weights[0]), normalized(k, weights[1]), *rest
    expected = check_op(software_device, "GroupQueryAttention", *arrays, **options)[0]
    arrays = q, k, *rest, *[None] * 7, *weights
    assert_same(run_op(software_device, "GroupQueryAttention", *arrays, **options), expected)


def test_attention_rotates_the_halves_of_each_head(software_device):
    x, weights = noise(1, 5, 6), noise(6, 96) / 3
    q, k, v = np.split(x @ weights, 3, axis=2)
    turns = np.exp(1j * np.outer(np.arange(5), 10000 ** (-np.arange(16) / 16)))
    pairs = [(t[..., :16] + 1j * t[..., 16:]) * turns for t in (q, k)]
    q, k = (np.concatenate([z.real, z.imag], axis=2, dtype=np.float32) for z in pairs)
    (expected,) = check_theirs(software_device, "MultiHeadAttention", q, k, v, num_heads=1)
    options = {"domain": DOMAIN, "num_heads": 1, "do_rotary": 1}
    assert_same(run_op(software_device, "Attention", x, weights, **options), expected)


def test_a_negative_id_has_no_embedding(software_device):
    arrays = int32([[1, -1]]), None, noise(7, 8), noise(6, 8), None, noise(8), noise(8)
    with pytest.raises(wr.InputError, match="out of range"):
        run_op(software_device, "EmbedLayerNormalization", *arrays, outputs=2, domain=DOMAIN)
