import numpy as np
import pytest
from graphs import assert_same, build, check, check_op, floats, ints, node, noise, run_op, single
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from layouts import LAYOUTS, check_strided, run_strided, shapes, small_device
from onnx.reference import ReferenceEvaluator

import wgpu_runtime as wr

TRANSFORMATIONS = st.sampled_from(
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
ROUNDINGS = st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
SCALES = st.sampled_from([0.3, 0.5, 0.6, 0.7, 1 / 3, 1.3, 1.5, 1.7, 2, 7 / 3, 3])
MANY = settings(max_examples=3 * settings().max_examples)


@st.composite
def images(draw):
    """An image, and either scales or sizes that change both of its spatial axes."""
    shape = (draw(st.integers(1, 2)), draw(st.sampled_from([3, 8])), *draw(shapes(2, 2, 4, 20)))
    if draw(st.booleans()):
        return noise(*shape), None, floats(1, 1, draw(SCALES), draw(SCALES))
    sizes = draw(shapes(2, 2, 1, 40))
    assume(sizes[0] != shape[2] and sizes[1] != shape[3])
    return noise(*shape), None, None, ints(*shape[:2], *sizes)


@MANY
@given(images(), TRANSFORMATIONS | st.just("tf_half_pixel_for_nn"), ROUNDINGS, LAYOUTS)
def test_nearest(hardware_device, arrays, transformation, rounding, layout):
    options = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    opset = 11 if transformation.startswith("tf") else 19
    if opset == 11:
        arrays = arrays[0], floats(), floats() if arrays[2] is None else arrays[2], *arrays[3:]
    check_strided(hardware_device, layout, "Resize", *arrays, tolerance=0, opset=opset, **options)


@MANY
@given(images(), TRANSFORMATIONS, st.sampled_from(["linear", "cubic"]), LAYOUTS, st.data())
def test_interpolation(hardware_device, arrays, transformation, mode, layout, data):
    options = {"coordinate_transformation_mode": transformation, "mode": mode}
    options["antialias"] = data.draw(st.integers(0, 1))
    if mode == "cubic":
        options["cubic_coeff_a"] = data.draw(st.sampled_from([-0.5, -0.75]))
    if mode == "cubic" or options["antialias"]:
        options["exclude_outside"] = data.draw(st.integers(0, 1))
    check_strided(hardware_device, layout, "Resize", *arrays, **options)


@given(images(), st.sampled_from(["nearest", "linear", "cubic"]), st.integers(0, 99))
def test_crop_and_resize(hardware_device, arrays, mode, seed):
    low, high = np.random.default_rng(seed).uniform(-0.3, 1.3, (2, 2))
    x, _, *target = arrays
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.5}
    roi = floats(0, 0, *low, 1, 1, *high)
    check_op(hardware_device, "Resize", x, roi, *target, mode=mode, **options)


@given(shapes(2, 2, 2, 30), st.sampled_from(["stretch", "not_larger", "not_smaller"]))
def test_axes_and_aspect_ratio(hardware_device, sizes, policy):
    options = {"axes": [3, 2], "keep_aspect_ratio_policy": policy, "mode": "linear"}
    check_op(hardware_device, "Resize", noise(1, 3, 31, 37), None, None, ints(*sizes), **options)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets(hardware_device, mode):
    x, scales = noise(1, 3, 5, 7), floats(1, 1, 1.7, 2)
    check_op(hardware_device, "Upsample", x, scales=scales.tolist(), mode=mode, opset=7)
    check_op(hardware_device, "Upsample", x, scales, mode=mode, opset=9)
    check_op(hardware_device, "Resize", x, floats(1, 1, 0.7, 2.5), mode=mode, opset=10)


@pytest.mark.parametrize(
    ("dtype", "mode"),
    [
        ("?", "nearest"),
        ("i8", "nearest"),
        ("f8", "nearest"),
        ("f2", "cubic"),
        ("i1", "cubic"),
        ("u1", "linear"),
    ],
)
def test_every_axis_in_other_types(hardware_device, dtype, mode):
    x, scales = noise(3, 4, 2, 5, dtype=dtype), floats(1.41, 0.83, 2.67, 1.39)
    wide = np.arange(x.size, dtype="f8").reshape(x.shape) if mode == "nearest" else x.astype("f8")
    proto, inputs = single("Resize", wide, None, scales, mode=mode)
    (expected,) = ReferenceEvaluator(proto).run(None, inputs)
    if mode == "nearest":
        expected = x.ravel()[expected.astype(int)]
    elif x.dtype.kind in "iu":
        expected = expected.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    (actual,) = run_strided(hardware_device, "transposed", "Resize", x, None, scales, mode=mode)
    assert_same(actual, expected.astype(dtype), 1e-3)


@pytest.mark.parametrize("layout", ["dense", "channels_last", "backwards"])
def test_tensors_larger_than_a_binding(layout):
    device, x = small_device(16384), noise(2, 4, 50, 60)
    for scale, mode in [(2, "nearest"), (1.3, "nearest"), (1.3, "linear"), (0.4, "cubic")]:
        options = {"mode": mode, "antialias": int(mode == "cubic")}
        check_strided(device, layout, "Resize", x, None, floats(1, 1, scale, scale), **options)
    check_strided(device, layout, "Resize", noise(1, 5000), None, floats(1, 1.5), mode="linear")


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_between_convolutions_it_is_one_dispatch(hardware_device, mode):
    nodes = [
        node("Conv", "x w", "a"),
        node("Resize", "a _ s", "b", mode=mode),
        node("Conv", "b w", "y"),
    ]
    inputs, constants = {"x": noise(1, 8, 9, 9)}, {"w": noise(8, 8, 3, 3), "s": floats(1, 1, 2, 2)}
    counts = []
    for middle in (nodes[1], node("Identity", "a", "b")):
        proto = build([nodes[0], middle, nodes[2]], inputs, constants=constants)
        check(proto, inputs, hardware_device)
        with wr.Worker(wr.load(proto), device=hardware_device) as worker:
            worker.run(inputs)
            counts.append(worker.stats.dispatches)
    assert counts[0] == counts[1] + 1


def test_empty_and_wrong_sizes(hardware_device):
    assert run_op(hardware_device, "Resize", noise(0, 3), None, floats(1, 2)).shape == (0, 6)
    for scales in (floats(1, -1), floats(1, np.nan), floats(2)):
        with pytest.raises(wr.InputError, match="scales"):
            run_op(hardware_device, "Resize", noise(2, 3), None, scales)


def test_scales_that_change_no_length_change_nothing(hardware_device):
    x = noise(1, 1, 5, 5)
    check_op(hardware_device, "Resize", x, None, floats(1, 1, 1.15, 1.15), mode="linear")
