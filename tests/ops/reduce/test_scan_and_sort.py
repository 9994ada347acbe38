import ml_dtypes
import numpy as np
import pytest
from float64 import run_float64
from graphs import assert_same, build, check_op, floats, ints, node, noise, run_op, single
from hypothesis import given
from hypothesis import strategies as st
from layouts import LAYOUTS, axes_of, check_strided, run_strided, shapes, small_device

import wgpu_runtime as wr

MILLION = 1_000_003


@st.composite
def rows(draw):
    """A shape, and an axis of it that may be long."""
    shape = list(draw(shapes(max_rank=3, largest=3)))
    axis = draw(axes_of(shape))
    shape[axis] = draw(st.sampled_from([1, 2, 15, 16, 17, 33, 128, 129, 500, 4200]))
    return shape, axis


@given(rows(), LAYOUTS, st.sampled_from(["f4", "i4", "i8"]), st.booleans(), st.booleans())
def test_cum_sum(hardware_device, row, layout, dtype, exclusive, reverse):
    shape, axis = row
    x = noise(*shape, dtype=dtype)
    options = {"exclusive": int(exclusive), "reverse": int(reverse)}
    check_strided(hardware_device, layout, "CumSum", x, np.int64(axis), **options)


@pytest.mark.parametrize("dtype", ["i8", "f4"])
def test_cum_sum_of_a_million(hardware_device, dtype):
    x = noise(MILLION, dtype=dtype)
    expected = np.cumsum(x, dtype="f8" if dtype == "f4" else dtype).astype(dtype)
    assert_same(run_op(hardware_device, "CumSum", x, np.int64(0)), expected, 1e-6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_are_summed_in_float32(hardware_device, dtype):
    result = run_op(hardware_device, "CumSum", np.ones(5000, dtype), np.int64(0))
    assert_same(result, np.arange(1, 5001, dtype="f4").astype(dtype), 0)


def test_cum_prod(hardware_device):
    def cum_prod(x, **options):
        return run_op(hardware_device, "CumProd", x, np.int64(-1), opset=26, **options)

    odd = noise(2, 700, dtype="i8") | 1
    assert_same(cum_prod(odd), np.cumprod(odd, -1))
    x = (1 + noise(2, 5000) / 50) * np.sign(noise(2, 5000, seed=1))
    np.testing.assert_allclose(cum_prod(x), np.cumprod(x, -1, "f8"), rtol=1e-4)
    assert_same(cum_prod(floats(2, 3, 4), exclusive=1, reverse=1), floats(12, 4, 1), 0)
    assert_same(cum_prod(floats(1e30, -1e30, 2)), floats(1e30, -np.inf, -np.inf), 0)
    # The product of a chunk overflows, and no prefix does.
    assert not cum_prod(floats(0, *[1000] * 500)).any()


def test_log_cum_sum_exp(hardware_device):
    x = noise(4, 5000) * 30
    x[0, :200], x[1, 300:302], x[2, 400] = -np.inf, np.inf, np.nan
    x[3] += 1000
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp.accumulate(x.astype("f8"), 1)
    result = run_op(hardware_device, "LogCumSumExp", x, axis=1, opset=29)
    np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-6)


@given(rows(), LAYOUTS, st.sampled_from(["f4", "f8", "i4", "i8"]), st.booleans(), st.data())
def test_top_k(hardware_device, row, layout, dtype, largest, data):
    shape, axis = row
    x = noise(*shape, dtype=dtype)
    if data.draw(st.booleans(), label="has ties"):
        x = np.random.default_rng(0).choice(x.ravel()[:5], shape)
    k = ints(data.draw(st.integers(0, shape[axis]) | st.just(shape[axis])))
    options = {"axis": axis, "largest": int(largest), "outputs": 2, "tolerance": 0}
    check_strided(hardware_device, layout, "TopK", x, k, **options)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u4", "u8", "f2", ml_dtypes.bfloat16])
def test_top_k_of_other_types(software_device, dtype):
    x = noise(3, 200, dtype=dtype)
    values, positions = run_strided(
        software_device, "dense", "TopK", x, ints(77), largest=0, outputs=2, opset=24
    )
    comparable = x if x.dtype.kind in "iu" else x.astype("f4")
    assert_same(positions, np.argsort(comparable, kind="stable")[:, :77])
    assert_same(values, np.take_along_axis(x, positions, 1), 0)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_top_k_takes_nan_as_largest_and_both_zeros_as_equal(software_device, dtype):
    x = np.array([-0.0, np.inf, -np.nan, 0.0, -np.inf, np.nan, -0.0, -1], dtype)
    _, positions = run_strided(software_device, "dense", "TopK", x, ints(8), outputs=2)
    assert positions.tolist() == [2, 5, 1, 0, 3, 6, 7, 4]


@pytest.mark.parametrize("k", [50, MILLION])
def test_top_k_of_a_million(software_device, k):
    x = noise(MILLION).round(3)
    values, positions = run_strided(software_device, "dense", "TopK", x, ints(k), outputs=2)
    assert_same(positions, np.argsort(-x, kind="stable")[:k])
    assert_same(values, x[positions], 0)


def test_top_k_with_k_as_an_attribute(software_device):
    check_op(software_device, "TopK", noise(3, 40), k=5, outputs=2, opset=9)


def test_top_k_refuses_more_than_there_are(software_device):
    with pytest.raises(wr.InputError, match="cannot take 4 values from an axis of 3"):
        run_op(software_device, "TopK", noise(3), ints(4), outputs=2, constant=[1])


def test_rows_go_in_pieces_that_fit_a_binding():
    device, x = small_device(), noise(40, 300)
    check_op(device, "CumSum", x, np.int64(1), reverse=1)
    check_op(device, "TopK", x, ints(200), outputs=2)


def test_float64_scans(software_device):
    def scanned(op_type, *arrays, **options):
        return run_float64(*single(op_type, *arrays, opset=29, **options), software_device)[0]

    x, axis = noise(3, 5000, dtype="f8"), np.int64(1)
    assert_same(scanned("CumSum", x, axis), np.cumsum(x, 1), 1e-13)
    factors = (1 + x / 50) * np.sign(x)
    factors[0], factors[0, 0], factors[1, :2] = 1e20, 0, (1e-310, 1e300)
    products = scanned("CumProd", factors, axis)
    np.testing.assert_allclose(products, np.cumprod(factors, 1), rtol=1e-12, atol=1e-308)
    x[0, :200], x[1, 300:302], x[2, 400] = -np.inf, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        assert_same(scanned("LogCumSumExp", x, axis=1), np.logaddexp.accumulate(x, 1), 1e-13)


def test_a_new_length_compiles_nothing(fresh_device):
    nodes = [node("CumSum", "x axis", "sums"), node("TopK", "sums k", "y positions")]
    proto = build(nodes, {"x": ("f4", ["n"])}, "y positions", {"axis": np.int64(0), "k": ints(3)})
    counts = set()
    with wr.Worker(wr.load(proto), device=fresh_device) as worker:
        for length in (3, 17, 200, 70_000):
            result = worker.run({"x": np.ones(length, "f4")})["y"]
            assert result.tolist() == [length, length - 1, length - 2]
            counts.add(fresh_device._gpu.pipelines.pipelines_created)
    assert len(counts) == 1
