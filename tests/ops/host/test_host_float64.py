"""The host's own sampling operators, against ONNX Runtime."""

import numpy as np
from graphs import assert_same, noise, oracle, single
from hypothesis import given
from hypothesis import strategies as st
from layouts import shapes

import wgpu_runtime as wr


def check_host(op_type, *arrays, **options):
    proto, inputs = single(op_type, *arrays, **options)
    with wr.Worker(wr.load(proto), backend="cpu") as worker:
        assert_same(worker.run(inputs)["y0"], oracle(proto, inputs)[0])


@given(
    st.sampled_from([("nearest", 2), ("linear", 2), ("cubic", 2), ("linear", 3)]),
    st.sampled_from(["zeros", "border", "reflection"]),
    st.integers(0, 1),
    st.data(),
)
def test_grid_sample(kind, padding, align, data):
    mode, rank = kind
    size, points = data.draw(shapes(rank, rank, 2, 7)), data.draw(shapes(rank, rank))
    arrays = noise(2, 3, *size), 1.5 * noise(2, *points, rank, seed=1)
    check_host("GridSample", *arrays, mode=mode, padding_mode=padding, align_corners=align)


@given(st.sampled_from([(1, 1), (2, 1), (2, 3), (1, 2)]), st.booleans())
def test_deform_conv(groups, has_extras):
    group, parts = groups
    arrays = [noise(2, 6, 6, 7), noise(4, 6 // group, 3, 2), 2 * noise(2, 12 * parts, 3, 6)]
    arrays += [noise(4), noise(2, 6 * parts, 3, 6)] * has_extras
    options = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1], "opset": 22}
    check_host("DeformConv", *arrays, group=group, offset_group=parts, **options)


@given(shapes(2, 2, 1, 7), st.sampled_from([1.0, 0.5]))
def test_max_roi_pool(bins, scale):
    rois = np.random.default_rng(bins).uniform(-5, 30, (20, 5)).astype("f4")
    rois[:, 0] = np.arange(20) % 2
    check_host("MaxRoiPool", noise(2, 3, 17, 20), rois, pooled_shape=bins, spatial_scale=scale)
