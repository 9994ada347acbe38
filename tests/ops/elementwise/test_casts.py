"""Cast, CastLike and BitCast between all types, against NumPy and ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from graphs import build, floats, node, noise, run, run_op
from onnx import helper, numpy_helper

import wgpu_runtime as wr
from wgpu_runtime.dtypes import COMPUTABLE, INTEGERS, SMALL_FLOATS, SMALL_INTEGERS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
code_of = helper.np_dtype_to_tensor_dtype


def by_name(dtypes):
    return sorted(map(np.dtype, dtypes), key=str)


def cast_all(device, x, dtypes, **attributes):
    names = [f"y{index}" for index in range(len(dtypes))]
    nodes = [
        node("Cast", "x", name, to=code_of(np.dtype(dtype)), **attributes)
        for name, dtype in zip(names, dtypes, strict=True)
    ]
    return run(build(nodes, {"x": x}, " ".join(names), opset=28), {"x": x}, device)


def assert_identical(actual, expected):
    assert actual.dtype == expected.dtype
    if expected.dtype.kind not in "biu":
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        known = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(actual[known]), np.signbit(expected[known]))
    np.testing.assert_array_equal(actual, expected)


def every_value(dtype):
    limits = ml_dtypes.iinfo if dtype in SMALL_INTEGERS else ml_dtypes.finfo
    return np.arange(2 ** limits(dtype).bits).astype(f"u{dtype.itemsize}").view(dtype)


def ties_and_neighbours(dtype=np.float32):
    """Every tie of the 8-bit formats is a float16, or a power of two times one."""
    ties = every_value(np.dtype(np.float16))[::16].astype(dtype)
    ties = np.concatenate([ties, ties * 4, ties / 256])
    return np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])


@pytest.mark.parametrize("dtype", by_name(SMALL_FLOATS | SMALL_INTEGERS), ids=str)
def test_every_value_of_a_small_type_is_read(hardware_device, dtype):
    x = every_value(dtype)
    assert_identical(cast_all(hardware_device, x, [np.float32])[0], x.astype(np.float32))


@pytest.mark.parametrize("saturate", [0, 1])
def test_small_floats_round_to_even(hardware_device, saturate):
    dtypes = by_name(SMALL_FLOATS - {E8M0})
    x = ties_and_neighbours()
    for dtype, y in zip(
        dtypes, cast_all(hardware_device, x, dtypes, saturate=saturate), strict=True
    ):
        expected = numpy_helper.saturate_cast(x, dtype) if saturate else x.astype(dtype)
        kept = ~np.isnan(x) | (ml_dtypes.finfo(dtype).bits == 8)
        assert_identical(y[kept], expected[kept])


@pytest.mark.parametrize("round_mode", ["up", "down", "nearest"])
def test_powers_of_two_follow_the_round_mode(hardware_device, round_mode):
    x = np.abs(ties_and_neighbours())
    x = np.concatenate([x[np.isfinite(x)], floats(2**-127, 1.4 * 2**-127, 1.5 * 2**-127, 3e38)])
    (y,) = cast_all(hardware_device, x, [E8M0], round_mode=round_mode)
    assert_identical(y, numpy_helper.to_float8e8m0(x, True, round_mode))


@pytest.mark.parametrize(("saturate", "bits"), [(1, [0, 254, 254, 255]), (0, [255] * 4)])
def test_powers_of_two_out_of_range(hardware_device, saturate, bits):
    (y,) = cast_all(hardware_device, floats(0, 3e38, np.inf, np.nan), [E8M0], saturate=saturate)
    assert y.view(np.uint8).tolist() == bits


@pytest.mark.parametrize("x", [np.arange(-20, 20, dtype=np.int32), floats(-2, -1.5, 0.9, 1, 7, 99)])
def test_small_integers_are_written(hardware_device, x):
    dtypes = by_name(SMALL_INTEGERS)
    for dtype, y in zip(dtypes, cast_all(hardware_device, x, dtypes), strict=True):
        assert_identical(y, x.astype(dtype))


@pytest.mark.parametrize("source", ["int8", "uint32", "int64", "uint64", "bool"])
def test_integers_wrap_and_round_once(hardware_device, source):
    x = noise(999, dtype=source)
    if source != "bool":
        x = x >> (np.arange(999) % (8 * x.itemsize)).astype(source)
        x[:2] = np.iinfo(source).min, np.iinfo(source).max
    dtypes = by_name(["bool", "uint8", "int16", "int64", "float16", "float32", "float64"])
    for dtype, y in zip(dtypes, cast_all(hardware_device, x, dtypes), strict=True):
        assert_identical(y, x.astype(dtype))


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_floats_convert_exactly_without_the_float64_feature(hardware_device, source):
    spread = noise(4000, dtype="f8") * 2.0 ** np.linspace(-170, 140, 4000)
    x = np.concatenate([spread.astype(source), ties_and_neighbours(source)])
    dtypes = by_name(["bool", "float16", "float32", "float64"])
    for dtype, y in zip(dtypes, cast_all(hardware_device, x, dtypes), strict=True):
        assert_identical(y, x.astype(dtype))
    dtypes = by_name(["int8", "uint32", "int64", "uint64"])
    for dtype, y in zip(dtypes, cast_all(hardware_device, x, dtypes), strict=True):
        fits = (x > np.iinfo(dtype).min - 1) & (x < np.iinfo(dtype).max)
        assert_identical(y[fits], x[fits].astype(dtype))


def test_cast_like_takes_its_options(hardware_device):
    like = np.zeros(1, ml_dtypes.float8_e5m2)
    y = run_op(hardware_device, "CastLike", floats(1e9, 3), like, saturate=0)
    assert y.astype(np.float32).tolist() == [np.inf, 3]


@pytest.mark.parametrize("dtype", by_name(INTEGERS), ids=str)
def test_bit_cast_keeps_every_bit(hardware_device, dtype):
    x = noise(3, 50, dtype=dtype)
    for target in by_name({t for t in COMPUTABLE | {E8M0} if t.itemsize == dtype.itemsize}):
        y = run_op(hardware_device, "BitCast", x, to=code_of(target), opset=26)
        assert (y.dtype, y.tobytes()) == (target, x.tobytes())


def test_bit_cast_refuses_another_width(hardware_device):
    with pytest.raises(wr.Error, match="width"):
        run_op(hardware_device, "BitCast", floats(1), to=code_of(np.dtype("i2")), opset=26)


@pytest.mark.parametrize("name", ["int2", "uint2", "int4", "uint4"])
def test_a_fraction_beyond_a_small_integers_range_is_cut_first(software_device, name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    limits, to = ml_dtypes.iinfo(dtype), helper.np_dtype_to_tensor_dtype(dtype)
    x = np.float32([limits.max + 0.75, limits.min - 0.75, limits.max + 1, limits.min - 1])
    y = run_op(software_device, "Cast", x, to=to, opset=25)
    assert y.astype(int).tolist() == [limits.max, limits.min, 0, 0]
