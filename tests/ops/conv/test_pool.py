import numpy as np
import pytest
from graphs import assert_same, check_op, floats, ints, noise, run, run_op, single
from hypothesis import given
from hypothesis import strategies as st
from layouts import LAYOUTS, check_strided, shapes, small_device

import wgpu_runtime as wr


@st.composite
def windows(draw):
    """The shape of an input, and the attributes of a window that never lies wholly in padding."""
    rank = draw(st.integers(1, 3))
    kernel, strides = (draw(shapes(rank, rank, largest=3)) for _ in range(2))
    options = {"kernel_shape": kernel, "strides": strides}
    padding = draw(st.sampled_from(["NOTSET"] * 3 + ["VALID", "SAME_UPPER", "SAME_LOWER"]))
    if padding == "NOTSET":
        options["pads"] = [draw(st.integers(0, size - 1)) for size in kernel * 2]
        options["dilations"] = draw(shapes(rank, rank, largest=2))
        options["ceil_mode"] = draw(st.integers(0, 1))
    else:
        # Where this padding comes out negative, ONNX Runtime shifts the windows.
        options |= {"auto_pad": padding, "strides": np.minimum(strides, kernel).tolist()}
    return (2, draw(st.sampled_from([1, 3, 8])), *draw(shapes(rank, rank, 5, 9))), options


@given(windows(), st.sampled_from(["f4", "f4", "i1", "u1"]), LAYOUTS)
def test_max_pool(hardware_device, window, dtype, layout):
    shape, options = window
    x = noise(*shape, dtype=dtype)
    check_strided(hardware_device, layout, "MaxPool", x, tolerance=0, **options)


@given(windows(), st.integers(0, 1), LAYOUTS)
def test_max_pool_with_indices(hardware_device, window, order, layout):
    shape, options = window
    x = noise(*shape).round()
    check_strided(hardware_device, layout, "MaxPool", x, outputs=2, storage_order=order, **options)


@given(windows(), st.integers(0, 1), LAYOUTS)
def test_average_pool(hardware_device, window, counts_pads, layout):
    shape, options = window
    options["count_include_pad"] = counts_pads
    check_strided(hardware_device, layout, "AveragePool", noise(*shape), **options)


@given(windows(), st.integers(1, 3), LAYOUTS)
def test_lp_pool(hardware_device, window, p, layout):
    shape, options = window
    check_strided(hardware_device, layout, "LpPool", noise(*shape), p=p, **options)


def test_ceil_mode(hardware_device):
    x, options = (
        floats(1, 2, 3, 4, 5)[None, None],
        {"kernel_shape": [2], "strides": [2], "ceil_mode": 1},
    )
    assert run_op(hardware_device, "MaxPool", x, **options).ravel().tolist() == [2, 4, 5]
    # What a last window reaches beyond the pads is not counted, as in PyTorch.
    (result,) = check_op(hardware_device, "AveragePool", x, count_include_pad=1, **options)
    assert result.ravel().tolist() == [1.5, 3.5, 5]


def test_float16_is_summed_in_float32(hardware_device):
    x = np.full((1, 1, 128, 128), 8, "f2")
    assert run_op(hardware_device, "AveragePool", x, kernel_shape=[128, 128]).item() == 8
    assert run_op(hardware_device, "LpPool", x, kernel_shape=[128, 128]).item() == 1024


def test_max_pool_keeps_nan_and_infinity(hardware_device):
    x = floats(1, np.nan, 2, -np.inf, -np.inf, -np.inf)[None, None]
    options = {"kernel_shape": [3], "strides": [3]}
    values, indices = run(*single("MaxPool", x, outputs=2, **options), hardware_device)
    assert indices.ravel().tolist() == [1, 3]
    for result in (values, run_op(hardware_device, "MaxPool", x, **options)):
        assert_same(result.ravel(), floats(np.nan, -np.inf))


def test_an_empty_batch(hardware_device):
    result = run_op(hardware_device, "MaxPool", noise(0, 3, 4), kernel_shape=[2])
    assert result.shape == (0, 3, 3)


@given(shapes(1, 3, 4, 7), st.integers(2, 3), st.integers(1, 3), LAYOUTS)
def test_max_unpool(hardware_device, size, kernel, stride, layout):
    x = noise(2, 3, *size)
    options = {"kernel_shape": [kernel] * len(size), "strides": [stride] * len(size)}
    values, indices = check_op(hardware_device, "MaxPool", x, outputs=2, **options)
    shape = [ints(*x.shape)] * any((dim - kernel) % stride for dim in size)
    check_strided(hardware_device, layout, "MaxUnpool", values, indices, *shape, **options)


@pytest.mark.parametrize("index", [-1, 2])
def test_max_unpool_refuses_an_index_out_of_range(hardware_device, index):
    with pytest.raises(wr.InputError, match="out of range"):
        run_op(
            hardware_device, "MaxUnpool", noise(1, 1, 1), ints(index)[None, None], kernel_shape=[2]
        )


@pytest.mark.parametrize("layout", ["dense", "channels_last", "backwards"])
def test_tensors_larger_than_a_binding(layout):
    device, x = small_device(), noise(2, 4, 70, 45)
    options = {"kernel_shape": [3, 3], "strides": [2, 1], "pads": [1, 2, 1, 0], "ceil_mode": 1}
    check_strided(device, layout, "MaxPool", x, outputs=2, **options)
    check_strided(device, layout, "AveragePool", x, count_include_pad=1, **options)
