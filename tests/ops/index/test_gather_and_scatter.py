import ml_dtypes
import numpy as np
import pytest
from graphs import assert_same, build, check, check_op, floats, ints, node, noise, run_op
from hypothesis import given
from hypothesis import strategies as st
from layouts import LAYOUTS, axes_of, check_strided, run_strided, shapes, small_device

import wgpu_runtime as wr

MILLION = 1_000_003
#: One type of each width.
WIDTHS = st.sampled_from(["?", "f2", "f4", "i8"])
UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def positions(dim, *shape, dtype="i8"):
    """`dim` may hold one length for each entry of the last axis."""
    dim = np.asarray(dim)
    return np.asarray(np.random.default_rng(shape).integers(-dim, dim, shape)).astype(dtype)


@st.composite
def element_indices(draw):
    shape = draw(shapes())
    axis = draw(axes_of(shape))
    dims = [draw(st.integers(1, dim)) for dim in shape]
    dims[axis] = draw(st.integers(1, 9))
    return shape, axis, positions(shape[axis], *dims, dtype=draw(st.sampled_from(["i4", "i8"])))


@given(shapes(max_rank=8, largest=3), shapes(0, 2, 0), WIDTHS, LAYOUTS, st.data())
def test_gather(hardware_device, shape, picks, dtype, layout, data):
    axis = data.draw(axes_of(shape))
    x, indices = noise(*shape, dtype=dtype), positions(shape[axis], *picks)
    check_strided(hardware_device, layout, "Gather", x, indices, axis=axis, tolerance=0)


@given(element_indices(), WIDTHS, LAYOUTS)
def test_gather_elements(hardware_device, case, dtype, layout):
    shape, axis, indices = case
    x = noise(*shape, dtype=dtype)
    check_strided(hardware_device, layout, "GatherElements", x, indices, axis=axis, tolerance=0)


@given(shapes(), shapes(0, 2), WIDTHS, LAYOUTS, st.data())
def test_gather_nd(hardware_device, shape, picks, dtype, layout, data):
    batch = data.draw(st.integers(0, len(shape) - 1))
    dims = shape[batch : batch + data.draw(st.integers(1, len(shape) - batch))]
    x, indices = noise(*shape, dtype=dtype), positions(dims, *shape[:batch], *picks, len(dims))
    check_strided(hardware_device, layout, "GatherND", x, indices, batch_dims=batch, tolerance=0)


@given(
    element_indices(), st.sampled_from(["none", *UFUNCS]), st.sampled_from(["f4", "i8"]), LAYOUTS
)
def test_scatter_elements(hardware_device, case, reduction, dtype, layout):
    shape, axis, indices = case
    arrays = noise(*shape, dtype=dtype), indices, noise(*indices.shape, dtype=dtype, seed=1)
    options = {"axis": axis, "reduction": reduction}
    check_strided(hardware_device, layout, "ScatterElements", *arrays, **options)


@given(shapes(), shapes(0, 2), st.sampled_from(["none", *UFUNCS]), LAYOUTS, st.data())
def test_scatter_nd(hardware_device, shape, picks, reduction, layout, data):
    depth = data.draw(st.integers(1, len(shape)))
    indices, updates = (
        positions(shape[:depth], *picks, depth),
        noise(*picks, *shape[depth:], seed=1),
    )
    arrays = noise(*shape), indices, updates
    check_strided(hardware_device, layout, "ScatterND", *arrays, reduction=reduction)


def test_scatter_of_opset_9(hardware_device):
    arrays = noise(3, 4), positions(4, 2, 3) % 4, noise(2, 3)
    check_op(hardware_device, "Scatter", *arrays, axis=1, opset=9)


def test_an_empty_tuple_addresses_the_whole_tensor(hardware_device):
    arrays = floats(1, 2), np.zeros((3, 0), "i8"), np.ones((3, 2), "f4")
    assert run_op(hardware_device, "ScatterND", *arrays, reduction="add").tolist() == [4, 5]


def scattered(x, indices, updates, reduction):
    is_float = x.dtype.kind not in "biu"
    result = x.astype("f8" if is_float else object if reduction == "mean" else x.dtype)
    if reduction == "none":
        result[indices] = updates
        return result.astype(x.dtype)
    UFUNCS.get(reduction, np.add).at(result, indices, updates.astype(result.dtype))
    if reduction == "mean":
        counts = np.bincount(indices % len(x), minlength=len(x)) + 1
        result = result / counts if is_float else result // counts.astype(object)
    return result.astype(x.dtype)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i4", "u8", "i8", "f2", ml_dtypes.bfloat16])
def test_duplicates_in_every_type(hardware_device, dtype):
    x, updates = noise(7, dtype=dtype), noise(700, dtype=dtype)
    indices = np.concatenate([positions(3, 690), positions(7, 10)])
    for reduction in ["none", *UFUNCS, *["mean"] * (dtype != "?")]:
        options = {"reduction": reduction, "opset": 29}
        values = updates | 1 if reduction == "mul" and x.dtype.kind in "iu" else updates
        result = run_op(hardware_device, "ScatterElements", x, indices, values, **options)
        assert_same(result, scattered(x, indices, values, reduction), 1e-3)


@pytest.mark.parametrize(
    ("reduction", "dtype", "places"),
    [("none", "i1", 1001), ("add", "i8", 1), ("mean", "f4", 1001), ("max", "f4", MILLION)],
)
def test_a_million_updates(software_device, reduction, dtype, places):
    x, updates = noise(places, dtype=dtype, seed=1), noise(MILLION, dtype=dtype)
    indices = positions(places, MILLION)
    options = {"reduction": reduction, "opset": 29}
    result = run_op(software_device, "ScatterND", x, indices[:, None], updates, **options)
    assert_same(result, scattered(x, indices, updates, reduction))


def test_a_mean_survives_a_sum_that_overflows(hardware_device):
    arrays = floats(3e38, np.inf, 1), ints(0, 1, 2), floats(3e38, -np.inf, np.inf)
    result = run_op(hardware_device, "ScatterElements", *arrays, reduction="mean", opset=29)
    assert_same(result, floats(3e38, np.nan, np.inf))


def test_a_scatter_spares_data_that_is_read_again(hardware_device):
    nodes = [
        node("Neg", "x", "a"),
        node("ScatterElements", "a i a", "b"),
        node("ScatterElements", "b i x", "c", reduction="add"),
        node("ScatterElements", "c i a", "d", reduction="add"),
        node("Add", "b d", "y"),
    ]
    inputs = {"x": noise(500), "i": np.arange(500)[::-1].copy()}
    check(build(nodes, inputs), inputs, hardware_device)


@given(shapes(2), st.integers(0, 1), WIDTHS, LAYOUTS)
def test_reverse_sequence(hardware_device, shape, time, dtype, layout):
    lengths = positions(99, shape[1 - time]) % (shape[time] + 1)
    x = noise(*shape, dtype=dtype)
    result = x.swapaxes(0, 1 - time).copy()
    for row, length in zip(result, lengths, strict=True):
        row[:length] = row[:length][::-1]
    options = {"time_axis": time, "batch_axis": 1 - time}
    (actual,) = run_strided(hardware_device, layout, "ReverseSequence", x, lengths, **options)
    assert_same(actual, result.swapaxes(0, 1 - time), 0)


@given(shapes(2), st.sampled_from(["linear", "circular"]), WIDTHS, LAYOUTS, st.data())
def test_tensor_scatter(hardware_device, shape, mode, dtype, layout, data):
    axis = data.draw(st.integers(1, len(shape) - 1))
    length = data.draw(st.integers(1, shape[axis]))
    cache = noise(*shape, dtype=dtype)
    update = noise(*shape[:axis], length, *shape[axis + 1 :], dtype=dtype, seed=1)
    starts = positions(2**40, shape[0]) % (shape[axis] - length + 1 if mode == "linear" else 2**40)
    arrays = cache, update, data.draw(st.sampled_from([starts, starts, None]))
    options = {"axis": axis, "mode": mode, "opset": 24, "tolerance": 0}
    check_strided(hardware_device, layout, "TensorScatter", *arrays, **options)


@pytest.mark.parametrize("index", [4, -5, 2**32, -(2**32), 2**32 + 1, 2**63 - 1, -(2**63)])
def test_an_index_out_of_range_is_an_error(hardware_device, index):
    x, at, one = noise(3, 3), ints(0, index, 1), noise(3)
    cases = [
        ("Gather", (x, at), {}),
        ("GatherElements", (x, at[None]), {}),
        ("GatherND", (x, at[None, :2]), {}),
        ("ScatterElements", (one, at, one), {}),
        ("ScatterND", (x, at[:, None], x), {"reduction": "add"}),
        ("ReverseSequence", (x, at), {}),
        ("TensorScatter", (x, one[:, None], at), {"axis": 1, "opset": 24}),
    ]
    for op_type, arrays, options in cases:
        with pytest.raises(wr.InputError, match=rf"\({op_type}\), an? (index|length|update)"):
            run_op(hardware_device, op_type, *arrays, **options)


def test_empty_indices(hardware_device):
    x, none = noise(2, 3), np.zeros((0, 2), "i8")
    assert run_op(hardware_device, "GatherND", x, none).shape == (0,)
    assert run_op(hardware_device, "GatherElements", x, none).shape == (0, 2)
    assert_same(run_op(hardware_device, "ScatterND", x, none, noise(0), reduction="add"), x, 0)


@pytest.mark.parametrize("layout", ["dense", "transposed", "backwards"])
def test_tensors_larger_than_a_binding(layout):
    device, x, wide = small_device(), noise(90, 60), positions(90, 70, 60)
    for axis in (0, 1):
        check_strided(device, layout, "Gather", x, positions(60, 100), axis=axis)
    check_strided(device, layout, "Gather", noise(3000), positions(3000, 2500))
    check_strided(device, layout, "GatherElements", x, wide)
    check_strided(device, layout, "GatherND", x, positions((90, 60), 3000, 2))
    for reduction in ("none", "add"):
        options = {"reduction": reduction}
        check_strided(device, layout, "ScatterElements", x, wide, noise(70, 60), **options)
        check_strided(device, layout, "ScatterND", x, wide[:, :1], noise(70, 60), **options)
    cache, starts = noise(6, 5, 20, 8), ints(0, 3, 17, 5, 1, 9)
    check_op(device, "TensorScatter", cache, noise(6, 5, 3, 8), starts, opset=24)
    check_op(device, "ReverseSequence", cache, starts % 5 + 1, batch_axis=0, time_axis=1)
