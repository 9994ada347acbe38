"""Operators whose values follow from positions, and the random ones."""

import math

import numpy as np
import pytest
from float64 import run_float64
from graphs import assert_same, build, check_op, floats, ints, node, noise, run, run_op, single
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto

import wgpu_runtime as wr

COUNT = 100_000
#: Five standard errors of a mean of COUNT values, each with a deviation of 1.
MARGIN = 5 / COUNT**0.5


@given(
    bounds=st.tuples(st.integers(-40, 40), st.integers(-40, 40), st.integers(-9, 9).filter(bool)),
    dtype=st.sampled_from(["int16", "int64", "float32"]),
)
def test_range(hardware_device, bounds, dtype):
    values = np.array(bounds, dtype) / 4 if dtype == "float32" else np.array(bounds, dtype)
    check_op(hardware_device, "Range", *values)


def test_range_is_exact_for_large_integers(hardware_device):
    y = run_op(hardware_device, "Range", *ints(2**60, 2**61 + 1, 2**59))
    assert y.tolist() == [2**60, 3 * 2**59, 2**61]
    with pytest.raises(wr.InputError, match="delta"):
        run_op(hardware_device, "Range", *ints(0, 1, 0))


@given(
    shape=st.lists(st.integers(0, 5), min_size=2, max_size=3),
    k=st.one_of(st.integers(-5, 5), st.sampled_from([2**32, -(2**32)])),
    upper=st.booleans(),
    dtype=st.sampled_from(["bool", "float16", "float64"]),
)
def test_triangles_and_diagonals(hardware_device, shape, k, upper, dtype):
    x = noise(*shape, dtype=dtype)
    y = run_op(hardware_device, "Trilu", x, np.int64(k), upper=int(upper))
    assert_same(y, (np.triu if upper else np.tril)(x, np.clip(k, -9, 9)), 0)
    y = run_op(hardware_device, "EyeLike", noise(*shape[-2:], dtype=dtype), k=k)
    assert_same(y, np.eye(*shape[-2:], k, dtype), 0)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_one_hot(hardware_device, axis, dtype):
    indices = np.array([[0, 4, 5], [-1, -5, -6], [2**32, -(2**32), 2]], dtype)
    check_op(hardware_device, "OneHot", indices, np.array(5, dtype), floats(-1, 3), axis=axis)


def test_one_hot_9_has_no_negative_indices(hardware_device):
    y = run_op(hardware_device, "OneHot", ints(-1, 1), np.int64(2), ints(0, 2**40), opset=9)
    assert y.tolist() == [[0, 0], [0, 2**40]]


@pytest.mark.parametrize("op_type", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(hardware_device, op_type, periodic):
    check_op(hardware_device, op_type, np.int64(401), periodic=periodic)


def test_a_window_in_float64(software_device):
    model = single("HannWindow", np.int64(64), periodic=0, output_datatype=TensorProto.DOUBLE)
    # The host follows ONNX's function body, which computes a window in float32.
    tolerance = 1e-15 if software_device._gpu.target.float64 else 1e-6
    assert_same(run_float64(*model, software_device)[0], np.hanning(64), tolerance)


@pytest.mark.parametrize("sizes", [(80, 400, 16000), (8, 16, 16000), (128, 2048, 44100)])
def test_mel_weights(hardware_device, sizes):
    check_op(hardware_device, "MelWeightMatrix", *ints(*sizes), *floats(20, 7600))


def runs(device, proto, inputs, count=3):
    with wr.Worker(wr.load(proto), device=device, host_fallback=False) as worker:
        return np.array([list(worker.run(inputs).values()) for _ in range(count)])


@pytest.mark.parametrize("seed", [None, 1.5])
def test_runs_and_layers_differ_and_a_seed_repeats(hardware_device, seed):
    inputs = {"x": noise(50)}
    nodes = [node("RandomNormalLike", "x", name, seed=seed) for name in "ab"]
    first, second = (runs(hardware_device, build(nodes, inputs, "a b"), inputs) for _ in range(2))
    # Two draws can be the same float32 by chance. Two neighbours, as one word, cannot.
    first, second = first.view(np.uint64), second.view(np.uint64)
    assert np.unique(first).size == first.size
    assert (first == second).all() if seed else (first != second).all()


def largest_gap(values, distribution):
    """Kolmogorov and Smirnov's statistic."""
    return np.abs(distribution(np.sort(values)) - np.arange(values.size) / values.size).max()


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE])
def test_distributions(software_device, dtype):
    options = {"shape": [COUNT], "dtype": dtype, "seed": 1.0}
    nodes = [
        node("RandomUniform", "", "u", low=-2.0, high=2.0, **options),
        node("RandomNormal", "", "n", mean=1.0, scale=2.0, **options),
    ]
    execute = run_float64 if dtype == TensorProto.DOUBLE else run
    uniform, normal = (
        y.astype("f8") for y in execute(build(nodes, {}, "u n"), {}, software_device)
    )
    assert -2 <= uniform.min() < uniform.max() < 2
    assert largest_gap(uniform, lambda x: (x + 2) / 4) < MARGIN / 2
    assert (
        largest_gap(normal, lambda x: (1 + np.vectorize(math.erf)((x - 1) / 8**0.5)) / 2)
        < MARGIN / 2
    )
    assert np.abs(np.corrcoef([uniform[1:], uniform[:-1], normal[1:]]) - np.eye(3)).max() < MARGIN
    assert (uniform != uniform.astype("f4")).any() == (dtype == TensorProto.DOUBLE)


def test_bernoulli(hardware_device):
    chances = np.tile(floats(0, 0.2, 1), (COUNT, 1))
    y = run_op(hardware_device, "Bernoulli", chances, dtype=TensorProto.BOOL, seed=1.0)
    assert y.dtype == bool
    assert y.mean(0).tolist() == [0, pytest.approx(0.2, abs=MARGIN / 2), 1]


def test_multinomial(device):
    chances = np.array([[0.1, 0, 0.6, 0.3], [0.25] * 4])
    logits = np.array([[np.log(0.1), -np.inf, np.log(0.6), np.log(0.3)], [1e9] * 4], "f4")
    y = run_op(device, "Multinomial", logits, sample_size=COUNT, seed=1.0)
    assert (y.dtype, y.shape, (y[0] == 1).any()) == (np.int32, (2, COUNT), False)
    np.testing.assert_allclose([np.bincount(row) / COUNT for row in y], chances, atol=MARGIN / 2)


def test_dropout(hardware_device):
    x = noise(COUNT)
    model = single("Dropout", x, np.float32(0.75), np.True_, outputs=2, seed=1)
    y, mask = run(*model, hardware_device)
    assert mask.mean() == pytest.approx(0.25, abs=MARGIN / 2)
    assert_same(y, np.where(mask, x * 4, 0))
    check_op(hardware_device, "Dropout", x, np.float32(0.75), np.False_, outputs=2)
    y, mask = run(*single("Dropout", x, ratio=0.75, outputs=2, opset=7), hardware_device)
    assert_same(np.stack([y, mask]), np.stack([x, np.ones_like(x)]), 0)
