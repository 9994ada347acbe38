"""Softmax and the normalisations."""

import numpy as np
import pytest
from float64 import run_float64
from graphs import assert_same, build, check, check_op, floats, node, noise, run, run_op, single
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import small_device

import wgpu_runtime as wr

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LOWEST = np.finfo(np.float32).min
#: Beyond this length, a few rows are normalised by reductions, not by one kernel.
LONG = 70_000
shapes = st.lists(st.sampled_from([1, 3, 4, 20]), min_size=2, max_size=4)


def log_softmax(x, axis=-1):
    shifted = x.astype(np.longdouble) - x.max(axis, keepdims=True)
    others = np.delete(np.sort(np.exp(shifted), axis), -1, axis).sum(axis, keepdims=True)
    return np.where(np.isnan(shifted).any(axis, keepdims=True), np.nan, shifted - np.log1p(others))


def standard(x, axes, epsilon=1e-5):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def channels_last(op_type, x, *factors, then=None, opset=21, outputs="y", **attributes):
    """A model whose operator reads `x` in the layout that a convolution leaves."""
    inputs = {"stored": np.ascontiguousarray(np.moveaxis(x, 1, -1))}
    constants = {f"c{index}": factor for index, factor in enumerate(factors)}
    nodes = [
        node("Transpose", "stored", "x", perm=[0, x.ndim - 1, *range(1, x.ndim - 1)]),
        node(op_type, " ".join(["x", *constants]), "normal" if then else outputs, **attributes),
        *(then or []),
    ]
    return build(nodes, inputs, outputs, constants, opset), inputs


@given(
    data=st.data(),
    shape=shapes,
    op_type=st.sampled_from(["Softmax", "LogSoftmax"]),
    opset=st.sampled_from([12, 13]),
    layout=st.sampled_from([single, channels_last]),
)
def test_softmax_over_any_axis(device, data, shape, op_type, opset, layout):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    check(*layout(op_type, noise(*shape) * 5, axis=axis, opset=opset), device)


@pytest.mark.parametrize(("opset", "value"), [(12, 0.25), (13, 0.5)])
def test_softmax_of_old_opsets_joins_axes(device, opset, value):
    assert (
        run_op(device, "Softmax", np.zeros((1, 2, 2), "f4"), axis=1, opset=opset) == value
    ).all()


@pytest.mark.parametrize("length", [2, LONG])
def test_softmax_of_masks_and_nan(device, length):
    x = np.full((5, length), -np.inf, np.float32)
    x[:4, :2] = [[LOWEST, LOWEST], [0, LOWEST], [1, np.nan], [np.inf, 0]]
    expected = log_softmax(x)
    assert_same(run_op(device, "Softmax", x), np.exp(expected).astype("f4"))
    np.testing.assert_allclose(run_op(device, "LogSoftmax", x), expected.astype("f4"), rtol=1e-6)


@pytest.mark.parametrize("length", [4, LONG])
def test_small_log_probabilities_keep_their_digits(device, length):
    x = noise(2, length) + 1000
    x[:, 1] += 40
    np.testing.assert_allclose(run_op(device, "LogSoftmax", x), log_softmax(x).astype("f8"), 2e-5)


def test_float64_rows(software_device):
    x, scale = noise(3, 8, dtype="f8") * 20, noise(8, dtype="f8")
    for op_type, expected in (("LogSoftmax", log_softmax(x)), ("Softmax", np.exp(log_softmax(x)))):
        (y,) = run_float64(*single(op_type, x), software_device)
        np.testing.assert_allclose(y, expected.astype("f8"), rtol=1e-13)
    (y,) = run_float64(*single("LayerNormalization", x, scale, epsilon=0.5), software_device)
    # The host follows the default stash_type, which asks for float32.
    tolerance = 1e-14 if software_device._gpu.target.float64 else 1e-6
    assert_same(y, standard(x, -1, 0.5) * scale, tolerance)


@settings(max_examples=15)
@given(data=st.data(), shape=shapes, outputs=st.sampled_from([1, 3]), has_bias=st.booleans())
def test_layer_normalization(device, data, shape, outputs, has_bias):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    factors = [noise(*shape[axis:], seed=seed) for seed in range(1, 2 + has_bias)]
    options = {"axis": axis, "outputs": outputs, "epsilon": 0.01}
    check_op(device, "LayerNormalization", noise(*shape), *factors, tolerance=1e-4, **options)


@pytest.mark.parametrize("length", [256, LONG])
def test_a_common_offset_cancels(device, length):
    x, one, zero = np.full((1, 1, length), 1234, "f4"), floats(1), floats(0)
    assert not run_op(device, "LayerNormalization", x, np.ones(length, "f4")).any()
    assert not run_op(device, "InstanceNormalization", x, one, zero).any()
    assert not run_op(device, "MeanVarianceNormalization", x, axes=[2]).any()
    x += noise(length)
    y = run_op(device, "InstanceNormalization", x, one, zero)
    assert_same(y, standard(x, 2).astype("f4"), 1e-4)


def test_factors_that_differ_between_rows(hardware_device):
    x, scale = noise(3, 8), noise(3, 1, seed=1)
    y = run_op(hardware_device, "LayerNormalization", x, scale, x[0])
    assert_same(y, (standard(x, 1) * scale + x[0]).astype("f4"))


@pytest.mark.parametrize("types", [("f2", "f2"), ("f2", "f4"), ("f4", "f2")])
def test_rms_normalization_has_the_type_of_its_scale(hardware_device, types):
    x, scale = (noise(3, 64) * 1000).astype(types[0]), noise(64, dtype=types[1])
    expected = x / np.sqrt(np.mean(x.astype("f8") ** 2, 1, keepdims=True)) * scale
    y = run_op(hardware_device, "RMSNormalization", x, scale, opset=23)
    assert_same(y, expected.astype(types[1]), 1e-3 if y.itemsize == 2 else 1e-5)


AFTERWARDS = [None, [node("Relu", "normal", "y")], [node("Add", "normal x", "y")]]


@settings(max_examples=12)
@given(
    groups=st.sampled_from([1, 4, 20]),
    sides=st.lists(st.sampled_from([2, 9, 12]), min_size=1, max_size=2),
    then=st.sampled_from(AFTERWARDS),
)
def test_groups_and_instances(device, groups, sides, then):
    arrays = noise(2, 20, *sides), noise(20), noise(20, seed=1)
    op_type = "InstanceNormalization" if groups == 20 else "GroupNormalization"
    options = {"epsilon": 0.01} | ({} if groups == 20 else {"num_groups": groups})
    check(*channels_last(op_type, *arrays, then=then, **options), device)
    check_op(device, op_type, *arrays, **options)


def test_group_normalization_18_has_factors_for_groups(hardware_device):
    x, scale, bias = noise(2, 6, 4), floats(2, 3), floats(-1, 1)
    y = run_op(hardware_device, "GroupNormalization", x, scale, bias, num_groups=2, opset=18)
    expected = standard(x.reshape(2, 2, -1), 2) * scale[:, None] + bias[:, None]
    assert_same(y, expected.reshape(x.shape).astype("f4"))
    with pytest.raises(wr.Error, match="shape"):
        run_op(hardware_device, "GroupNormalization", x, scale, bias, num_groups=2)


@pytest.mark.parametrize("training", [0, 1])
def test_batch_normalization(device, training):
    factors = [noise(20, seed=seed) ** 2 for seed in range(4)]
    options = {"training_mode": training, "momentum": 0.7, "outputs": "y m v" if training else "y"}
    check(*channels_last("BatchNormalization", noise(3, 20, 7, 5), *factors, **options), device)


def test_batch_normalization_9_trains_if_it_has_five_outputs(hardware_device):
    x, ones = noise(5, 2, 3), floats(1, 1)
    results = run(
        *single("BatchNormalization", x, *[ones] * 4, outputs=5, opset=9), hardware_device
    )
    saved = [x.mean((0, 2)), x.var((0, 2))]
    expected = [standard(x, (0, 2)).astype("f4") + 1, *(0.9 + 0.1 * v for v in saved), *saved]
    for actual, wanted in zip(results, expected, strict=True):
        assert_same(actual, wanted)


@settings(max_examples=10)
@given(
    size=st.sampled_from([1, 3, 5, 9]),
    beta=st.sampled_from([0.5, 0.75]),
    layout=st.sampled_from([single, channels_last]),
)
def test_lrn(hardware_device, size, beta, layout):
    options = {"size": size, "alpha": 0.5, "beta": beta, "bias": 2.0}
    check(*layout("LRN", noise(2, 6, 3, 4), **options), hardware_device)


def test_lrn_of_even_size_reaches_further_up(hardware_device):
    y = run_op(hardware_device, "LRN", floats(1, 2, 3)[None], size=2, alpha=2.0, beta=1.0)
    assert_same(y, floats(1 / 6, 2 / 14, 3 / 10)[None])


@pytest.mark.parametrize("p", [1, 2])
def test_lp_normalization_of_any_magnitude(device, p):
    x = noise(4, 5) * floats(1, 1e30, 1e-30, 0)[:, None]
    lengths = np.linalg.norm(x.astype("f8"), p, axis=1, keepdims=True)
    assert_same(run_op(device, "LpNormalization", x, p=p), np.nan_to_num(x / lengths).astype("f4"))


def test_mean_variance_normalization(device):
    check_op(device, "MeanVarianceNormalization", noise(3, 4, 5, 6))


def test_tensors_larger_than_a_binding():
    device, x, factor = small_device(4096), noise(2, 3, 20, 30), noise(3)
    check_op(device, "InstanceNormalization", x, factor, factor)
    check(*channels_last("LRN", x, size=3, alpha=0.5, then=AFTERWARDS[1]), device)
    for axis in (1, 3):
        check_op(device, "Softmax", x, axis=axis)
    check_op(device, "Softmax", x, axis=1, opset=12)
    check_op(device, "LayerNormalization", x, x[0], axis=1)


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 2, 0)])
def test_empty_tensors(hardware_device, shape):
    x, pair = noise(*shape), floats(1, 2)
    for op_type, factors, attributes in (
        ("Softmax", [], {}),
        ("Hardmax", [], {}),
        ("LpNormalization", [], {}),
        ("LRN", [], {"size": 3}),
        ("LayerNormalization", [noise(shape[2])], {}),
        ("InstanceNormalization", [pair] * 2, {}),
        ("BatchNormalization", [pair] * 4, {}),
    ):
        assert run(*single(op_type, x, *factors, **attributes), hardware_device)[0].shape == shape
