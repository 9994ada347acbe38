import numpy as np
import pytest
from graphs import assert_same, check_op, floats, ints, noise, run_op, single
from hypothesis import given
from hypothesis import strategies as st
from layouts import LAYOUTS, check_strided, shapes, small_device
from onnx.reference import ReferenceEvaluator

import wgpu_runtime as wr

CHANNELS = st.sampled_from([1, 5, 8])
PADDINGS = st.sampled_from(["zeros", "border", "reflection"])


@given(
    st.sampled_from([("nearest", 2), ("linear", 2), ("cubic", 2), ("linear", 3), ("nearest", 3)]),
    PADDINGS,
    st.integers(0, 1),
    CHANNELS,
    LAYOUTS,
    st.data(),
)
def test_grid_sample(hardware_device, kind, padding, align, channels, layout, data):
    mode, rank = kind
    size, points = data.draw(shapes(rank, rank, 2, 7)), data.draw(shapes(rank, rank))
    arrays = noise(2, channels, *size), 1.5 * noise(2, *points, rank, seed=1)
    options = {"mode": mode, "padding_mode": padding, "align_corners": align}
    check_strided(hardware_device, layout, "GridSample", *arrays, **options)


def test_grid_sample_at_other_ranks_and_types(hardware_device):
    for x, grid, mode in [
        (noise(1, 2, 6), noise(1, 9, 1) / 2, "linear"),
        (noise(1, 1, 3, 4, 3), noise(1, 2, 1, 2, 3) / 2, "cubic"),
        (noise(1, 2, 3, 4, dtype="i8"), noise(1, 3, 3, 2), "nearest"),
    ]:
        proto, inputs = single("GridSample", x, grid, mode=mode)
        (expected,) = ReferenceEvaluator(proto).run(None, inputs)
        assert_same(run_op(hardware_device, "GridSample", x, grid, mode=mode), expected)
    check_op(
        hardware_device,
        "GridSample",
        noise(1, 1, 4, 4),
        noise(1, 3, 3, 2),
        mode="bicubic",
        opset=16,
    )


@pytest.mark.parametrize(("padding", "expected"), [("zeros", [0, 0, 0]), ("border", [1, 3, 3])])
def test_grid_sample_far_outside(hardware_device, padding, expected):
    x, grid = floats(1, 2, 3).reshape(1, 1, 3), floats(-1e30, 1e30, np.inf).reshape(1, 3, 1)
    result = run_op(hardware_device, "GridSample", x, grid, padding_mode=padding)
    assert result.ravel().tolist() == expected


@pytest.mark.parametrize("align", [0, 1])
def test_reflection_in_one_pixel(hardware_device, align):
    options = {"padding_mode": "reflection", "align_corners": align}
    result = run_op(
        hardware_device, "GridSample", floats(7)[None, None], 3 * noise(1, 9, 1), **options
    )
    np.testing.assert_allclose(result, 7, rtol=1e-6)


@given(shapes(2, 3, 2, 9), st.integers(0, 1), LAYOUTS)
def test_affine_grid(hardware_device, size, align, layout):
    arrays = noise(2, len(size), len(size) + 1), ints(2, 3, *size)
    check_strided(hardware_device, layout, "AffineGrid", *arrays, align_corners=align)


def boxes(count, seed):
    """Some reach outside an image of 20 by 20."""
    generator = np.random.default_rng(seed)
    corners = generator.uniform(-5, 18, (count, 2))
    return np.hstack([corners, corners + generator.uniform(0.2, 15, (count, 2))]).astype("f4")


@given(CHANNELS, shapes(2, 2), st.integers(0, 3), st.sampled_from([1.0, 0.5]), LAYOUTS, st.data())
def test_roi_align(hardware_device, channels, bins, samples, scale, layout, data):
    options = {"output_height": bins[0], "output_width": bins[1], "sampling_ratio": samples}
    options |= {"spatial_scale": scale, "mode": data.draw(st.sampled_from(["avg", "max"]))}
    options["opset"] = data.draw(st.sampled_from([10, 16]))
    arrays = noise(2, channels, 17, 20), boxes(6, bins), ints(0, 1, 1, 0, 1, 0)
    check_strided(hardware_device, layout, "RoiAlign", *arrays, **options)


@given(CHANNELS, shapes(2, 2, 1, 7), st.sampled_from([1.0, 0.5, 2.0]), LAYOUTS)
def test_max_roi_pool(hardware_device, channels, bins, scale, layout):
    rois = np.hstack([np.arange(40, dtype="f4")[:, None] % 2, boxes(40, bins).round()])
    options = {"pooled_shape": bins, "spatial_scale": scale, "tolerance": 0}
    check_strided(
        hardware_device, layout, "MaxRoiPool", noise(2, channels, 37, 40), rois, **options
    )


def test_regions_that_are_wrong_huge_or_missing(hardware_device):
    x = np.ones((2, 1, 4, 4), "f4")
    for index in (2, -1):
        with pytest.raises(wr.InputError, match="batch index is out of range"):
            run_op(hardware_device, "RoiAlign", x, boxes(1, 0), ints(index))
        with pytest.raises(wr.InputError, match="batch index is out of range"):
            run_op(
                hardware_device,
                "MaxRoiPool",
                x,
                floats(index, 0, 0, 1, 1)[None],
                pooled_shape=[1, 1],
            )
    huge = floats(-1e5, -1e5, 1e5, 1e5)[None]
    assert run_op(hardware_device, "RoiAlign", x, huge, ints(0)).item() == pytest.approx(36 / 4e10)
    assert run_op(hardware_device, "RoiAlign", x, boxes(0, 0), ints()).shape == (0, 1, 1, 1)


@given(
    shapes(2, 2, 1, 3),
    shapes(2, 2, 1, 2),
    shapes(4, 4, 0, 2),
    st.sampled_from([(1, 1, 3), (2, 1, 8), (2, 3, 6), (1, 2, 8)]),
    LAYOUTS,
    st.booleans(),
)
def test_deform_conv(hardware_device, kernel, steps, pads, groups, layout, has_extras):
    group, offset_group, channels = groups
    room = np.add((6, 7), pads[:2]) + pads[2:] - (np.array(kernel) - 1) * steps[::-1] - 1
    output, taps = room // steps + 1, offset_group * kernel[0] * kernel[1]
    arrays = [
        noise(2, channels, 6, 7),
        noise(8, channels // group, *kernel),
        2 * noise(2, 2 * taps, *output),
    ]
    arrays += [noise(8), noise(2, taps, *output)] * has_extras
    options = {"strides": steps, "dilations": steps[::-1], "pads": pads, "group": group}
    check_strided(
        hardware_device,
        layout,
        "DeformConv",
        *arrays,
        offset_group=offset_group,
        opset=22,
        **options,
    )


def test_deform_conv_with_no_offsets_is_conv_at_any_rank(hardware_device):
    x, w = noise(1, 2, 3, 4, 5), noise(3, 2, 2, 2, 2)
    (expected,) = check_op(hardware_device, "Conv", x, w)
    assert_same(
        run_op(hardware_device, "DeformConv", x, w, np.zeros((1, 24, 2, 3, 4), "f4")), expected
    )


@pytest.mark.parametrize("layout", ["dense", "channels_last"])
def test_tensors_larger_than_a_binding(layout):
    device, x = small_device(), noise(3, 8, 17, 20)
    check_strided(device, layout, "GridSample", x, noise(3, 40, 50, 2))
    check_strided(device, layout, "RoiAlign", x, boxes(90, 0), np.arange(90) % 3, output_width=7)
    check_op(device, "AffineGrid", noise(2, 2, 3), ints(2, 1, 40, 50))
    arrays = noise(1, 8, 12, 12), noise(4, 8, 3, 3), noise(1, 18, 10, 10)
    check_strided(device, layout, "DeformConv", *arrays, opset=22)
