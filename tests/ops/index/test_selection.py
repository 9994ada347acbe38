"""Operators whose result's shape depends on data."""

import numpy as np
import pytest
from graphs import assert_same, build, check, check_op, floats, ints, node, noise, run, single
from hypothesis import given
from hypothesis import strategies as st

import wgpu_runtime as wr

shapes = st.lists(st.integers(0, 5), min_size=1, max_size=3)
seeds = st.integers(0, 99)


def few_values(shape, dtype, seed):
    return np.random.default_rng(seed).integers(-1, 2, shape).astype(dtype)


@given(shapes, st.sampled_from([np.float32, np.int64, np.bool_]), seeds)
def test_non_zero(device, shape, dtype, seed):
    check_op(device, "NonZero", few_values(shape, dtype, seed))


def test_non_zero_of_special_values_and_strided_views(device):
    x = floats(0, -0.0, np.nan, np.inf, 1e-30, 0).reshape(2, 3)
    nodes = [node("Transpose", "x", "t"), node("NonZero", "t", "y")]
    check(build(nodes, {"x": x}), {"x": x}, device)
    assert run(*single("NonZero", np.int64(1 << 32)), device)[0].shape == (0, 1)


def test_non_zero_of_a_million(software_device):
    check_op(software_device, "NonZero", few_values((1000, 1001), np.float32, 0))


@given(shapes, st.data(), seeds)
def test_compress(device, shape, data, seed):
    axis = data.draw(st.none() | st.integers(-len(shape), len(shape) - 1))
    x = noise(*shape)
    length = data.draw(st.integers(0, x.size if axis is None else shape[axis]))
    condition = noise(length, dtype=bool, seed=seed)
    (y,) = run(*single("Compress", x, condition, axis=axis), device)
    assert_same(y, np.compress(condition, x, axis))


@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.data(), st.booleans(), seeds)
def test_unique(device, shape, data, in_order, seed):
    axis = data.draw(st.none() | st.integers(-len(shape), len(shape) - 1))
    x = few_values(shape, data.draw(st.sampled_from([np.float32, np.int64])), seed)
    x = np.concatenate([x, x[::-1]])
    check_op(device, "Unique", x, outputs=4, axis=axis, sorted=int(in_order))


@pytest.mark.parametrize(
    "x", [floats(np.nan, -0.0, 1, 0, np.nan), floats(), noise(100_000, dtype=np.int64) >> 50]
)
def test_unique_as_numpy(software_device, x):
    results = run(*single("Unique", x, outputs=4), software_device)
    for actual, expected in zip(results, np.unique(x, True, True, True), strict=True):
        assert_same(actual, expected, 0)


def random_boxes(batches, classes, count, seed):
    generator = np.random.default_rng(seed)
    starts = generator.uniform(0, 100, (batches, count, 2))
    boxes = np.concatenate([starts, starts + generator.uniform(-20, 20, starts.shape)], -1)
    scores = generator.random((batches, classes, count)).round(2)
    return boxes.astype(np.float32), scores.astype(np.float32)


@given(
    st.tuples(st.integers(1, 2), st.integers(1, 3), st.sampled_from([1, 7, 256, 700]), seeds),
    st.sampled_from([0, 3, 300, 2**62]),
    st.sampled_from([0, 0.3, 0.7, 1]),
    st.sampled_from([None, 0.5, 2]),
    st.integers(0, 1),
)
def test_non_max_suppression(device, sizes, most, overlap, threshold, centered):
    boxes, scores = random_boxes(*sizes)
    settings = [ints(most), floats(overlap), *([floats(threshold)] if threshold else [])]
    arrays = np.abs(boxes), scores, *settings
    check_op(device, "NonMaxSuppression", *arrays, center_point_box=centered)


def test_non_max_suppression_at_a_detectors_size(software_device):
    arrays = *random_boxes(1, 2, 8400, 0), ints(8400), floats(0.3), floats(0.25)
    check_op(software_device, "NonMaxSuppression", *arrays)


def test_a_nan_score_is_not_over_the_threshold(device):
    boxes, scores = random_boxes(1, 1, 9, 0)
    scores[..., ::4] = np.nan
    check_op(device, "NonMaxSuppression", boxes, scores, ints(9), floats(0.5), floats(0.1))


@pytest.mark.parametrize("reads_the_boxes", [False, True])
def test_a_detector_makes_no_pipeline_or_buffer_once_warm(fresh_device, reads_the_boxes):
    nodes = [
        node("NonMaxSuppression", "boxes scores most overlap threshold", "selected"),
        node("Gather", "selected two", "indices", axis=1),
        node("Gather", "boxes indices", "found", axis=1),
        node("Mul", "found overlap", "y"),
    ]
    constants = {"most": ints(300), "overlap": floats(0.5), "threshold": floats(0.5), "two": 2}

    def frame(count):
        boxes, scores = random_boxes(1, 1, 300, count)
        scores[..., count:] = 0
        return {"boxes": boxes, "scores": scores}

    proto = build(nodes, frame(0), constants=constants)
    worker = wr.Worker(wr.load(proto), device=fresh_device, host_fallback=False)

    def detect(count):
        worker.execute(frame(count))
        return (worker.peek_output().numpy() if reads_the_boxes else worker.peek_output()).shape

    def made():
        return fresh_device._gpu.pipelines.pipelines_created, fresh_device.stats.buffers_created

    for count in (300, 0, 1, 2, 3, 4):
        detect(count)
    warm = made()
    assert len({detect(count) for count in range(3, 280, 7)}) > 25
    assert made() == warm
    check(proto, frame(123), fresh_device)
