import numpy as np
import pytest
from graphs import assert_same, build, check, check_op, ints, node, noise, oracle, run_op, single
from hypothesis import assume, given
from hypothesis import strategies as st
from layouts import LAYOUTS, check_strided, run_strided, shapes, small_device
from onnx.reference import ReferenceEvaluator

import wgpu_runtime as wr


@st.composite
def geometries(draw):
    rank = draw(st.integers(1, 3))
    size, kernel, strides = (draw(shapes(rank, rank, largest=n)) for n in (6, 4, 3))
    dilations = draw(shapes(rank, rank, largest=draw(st.sampled_from([1, 3]))))
    pads = draw(shapes(2 * rank, 2 * rank, 0, 2))
    full = (np.array(size) - 1) * strides + (np.array(kernel) - 1) * dilations + 1
    image = full - pads[:rank] - pads[rank:]
    assume(image.min() > 0)
    return size, kernel, image, {"strides": strides, "dilations": dilations, "pads": pads}


@given(
    geometries(), st.sampled_from([(1, 3, 5), (1, 8, 4), (2, 4, 8), (3, 1, 1)]), LAYOUTS, st.data()
)
def test_conv_transpose(device, geometry, channels, layout, data):
    (size, kernel, image, options), (group, inputs, outputs) = geometry, channels
    padding = data.draw(st.sampled_from(["pads", "VALID", "SAME_UPPER", "SAME_LOWER", "shape"]))
    if padding != "pads":
        del options["pads"]
        options |= {"output_shape": image.tolist()} if padding == "shape" else {"auto_pad": padding}
    options["output_padding"] = [data.draw(st.integers(0, n - 1)) for n in options["strides"]]
    x, w = noise(2, group * inputs, *size), noise(group * inputs, outputs, *kernel)
    bias = data.draw(st.sampled_from([noise(group * outputs), None]))
    options |= {"group": group, "constant": data.draw(st.sampled_from([(1, 2), ()]))}
    check_strided(device, layout, "ConvTranspose", x, w, bias, **options)


def test_a_vocoder_stage_with_its_activation_fused(device):
    nodes = [
        node("ConvTranspose", "x w b", "up", strides=[8], pads=[4, 4]),
        node("Add", "up skip", "sum"),
        node("LeakyRelu", "sum", "y"),
    ]
    inputs = {"x": noise(1, 64, 50), "skip": noise(1, 32, 400)}
    proto = build(nodes, inputs, constants={"w": noise(64, 32, 16), "b": noise(32)})
    check(proto, inputs, device)


def test_float16_is_summed_in_float32(hardware_device):
    x, w = noise(1, 8, 5, 5, dtype="f2"), noise(8, 4, 3, 3, dtype="f2")
    (expected,) = oracle(*single("ConvTranspose", x.astype("f4"), w.astype("f4")))
    actual = run_op(hardware_device, "ConvTranspose", x, w, constant=[1])
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)


def test_an_output_shape_beyond_the_last_window(hardware_device):
    arrays = noise(1, 1, 3, 3), noise(1, 2, 3, 3), noise(2)
    check_op(hardware_device, "ConvTranspose", *arrays, strides=[3, 2], output_shape=[10, 8])


def test_empty_and_wrong_inputs(hardware_device):
    w = noise(4, 2, 3)
    assert run_op(hardware_device, "ConvTranspose", noise(0, 4, 5), w).shape == (0, 2, 7)
    with pytest.raises(wr.InputError, match="do not suit"):
        run_op(hardware_device, "ConvTranspose", noise(1, 3, 5), w)


@given(geometries(), LAYOUTS)
def test_col2im(hardware_device, geometry, layout):
    size, kernel, image, options = geometry
    x = noise(2, 3 * np.prod(kernel), np.prod(size))
    # ONNX Runtime gets dilations wrong unless the image has two axes.
    proto, inputs = single("Col2Im", x, image, ints(*kernel), **options)
    (expected,) = ReferenceEvaluator(proto).run(None, inputs)
    (actual,) = run_strided(hardware_device, layout, "Col2Im", x, image, ints(*kernel), **options)
    assert_same(actual, expected)


@pytest.mark.parametrize("dtype", ["?", "i1", "i8"])
def test_col2im_in_other_types(hardware_device, dtype):
    x = noise(1, 2, 4, dtype=dtype)
    expected = np.pad(x[:, :1], [(0, 0), (0, 0), (0, 1)]) + np.pad(
        x[:, 1:], [(0, 0), (0, 0), (1, 0)]
    )
    assert_same(run_op(hardware_device, "Col2Im", x, ints(5), ints(2)), expected)


@pytest.mark.parametrize("layout", ["dense", "channels_last"])
def test_tensors_larger_than_a_binding(layout):
    device = small_device(16384)
    for size, kernel, step in [((900,), (8,), 4), ((30, 20), (3, 3), 2), ((9, 30), (1, 2), 3)]:
        arrays = noise(2, 8, *size), noise(8, 4, *kernel), noise(4)
        options = {"strides": [step] * len(size), "pads": [1] * 2 * len(size), "constant": (1, 2)}
        check_strided(device, layout, "ConvTranspose", *arrays, **options)
    check_op(device, "Col2Im", noise(2, 40, 400), ints(21, 21), ints(2, 2))
