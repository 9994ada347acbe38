import numpy as np
import onnxruntime
import pytest
from array_checks import assert_equal, check, values
from hypothesis import given, settings
from hypothesis import strategies as st

import wgpu_runtime as wr

NORMS = st.sampled_from(["backward", "ortho", "forward"])
ONE_AXIS = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]
MANY_AXES = [name for name in wr.fft.__all__ if name[-1] in "2n"]


def signal(name, shape, precision="f4"):
    dtype = precision if name.startswith(("rfft", "ihfft")) else np.result_type(precision, 1j)
    return values(shape, dtype, awkward=False)


@pytest.mark.parametrize("name", ONE_AXIS)
@settings(max_examples=5)
@given(n=st.sampled_from([None, 1, 3, 8, 11]), axis=st.integers(-2, 1), norm=NORMS)
def test_along_one_axis(software_device, name, n, axis, norm):
    def function(xp, x):
        return getattr(xp.fft, name)(x, n=n, axis=axis, norm=norm)

    check(software_device, function, signal(name, (4, 6)), sums=True)


@pytest.mark.parametrize("name", MANY_AXES)
def test_along_many_axes(software_device, name):
    def function(xp, x):
        transform = getattr(xp.fft, name)
        return transform(x), transform(x, s=(3, 8), axes=(2, 0), norm="ortho")

    check(software_device, function, signal(name, (2, 3, 4)), sums=True)


def test_types_follow_numpy(software_device):
    def function(xp, single, double, whole):
        return xp.fft.fft(single), xp.fft.irfft(single), xp.fft.ifft(double), xp.fft.rfft(whole)

    operands = (values((4,), dtype, awkward=False) for dtype in ("f4", "c16", "i2"))
    check(software_device, function, *operands, sums=True)
    assert wr.fft.rfft(wr.ones(4, wr.float16, device=software_device)).dtype == wr.complex64
    assert wr.fft.fft(wr.ones((0, 4), device=software_device)).shape == (0, 4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("length", [10007, 3 << 14])
def test_a_long_signal_comes_back_without_the_host(hardware_device, length):
    x = values((2, length), "f4", awkward=False)
    spectrum = wr.fft.rfft(wr.tensor(x, hardware_device))
    assert_equal([spectrum, wr.fft.irfft(spectrum, length)], [np.fft.rfft(x), x], sums=True)


def test_frequencies_and_shifts(software_device):
    def function(xp, x):
        return xp.fft.fftshift(x), xp.fft.ifftshift(x), xp.fft.fftshift(x, axes=-1)

    check(software_device, function, values((3, 4), "f4"))
    for name in ("fftfreq", "rfftfreq"):
        assert_equal(getattr(wr.fft, name)(5, d=0.1), getattr(np.fft, name)(5, 0.1).astype("f4"))
    assert wr.fft.fftfreq(2, dtype=wr.float64).dtype == wr.float64


def test_a_saved_filter_runs_in_onnx_runtime(tmp_path):
    def smooth(xp, x):
        return xp.fft.irfft(xp.fft.rfft(x) * xp.exp(-1j * xp.fft.rfftfreq(12)))

    x = values((2, 12), "f4", awkward=False)
    wr.compile(lambda x: smooth(wr, x), x).save(tmp_path / "smooth.onnx")
    (result,) = onnxruntime.InferenceSession(tmp_path / "smooth.onnx").run(None, {"x": x})
    np.testing.assert_allclose(result, smooth(np, x), atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: wr.fft.fft(x, n=0), r"In fft\(float32\[2, 1\]\): n is 0"),
        (lambda x: wr.fft.fft(x, norm="unit"), "norm is 'unit'"),
        (lambda x: wr.fft.fft(x, axis=2), "out of range"),
        (lambda x: wr.fft.irfft(x), "points"),
        (lambda x: wr.fft.rfft(x * 1j), "takes real numbers"),
        (lambda x: wr.fft.fftn(x, s=(2,), axes=(0, 1)), "equally long"),
        (lambda x: wr.fft.rfftn(x, axes=()), "needs an axis"),
        (lambda x: wr.fft.fftfreq(4, d=0), "other than 0"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(wr.InputError, match=message):
        call(wr.ones((2, 1)))
