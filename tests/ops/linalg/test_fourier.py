import numpy as np
import pytest
from graphs import assert_same, check_op, noise, run_op
from hypothesis import given, settings
from hypothesis import strategies as st

import wgpu_runtime as wr


def as_complex(x):
    return x @ np.array([1, 1j])[: x.shape[-1]]


def as_pairs(z):
    return np.stack([z.real, z.imag] if np.iscomplexobj(z) else [z], -1).astype(np.float32)


@given(
    shape=st.lists(st.integers(2, 14), min_size=1, max_size=3),
    length=st.none() | st.integers(1, 40),
    inverse=st.integers(0, 1),
    onesided=st.integers(0, 1),
    data=st.data(),
)
def test_dft_agrees_with_numpy(software_device, shape, length, inverse, onesided, data):
    x = noise(*shape, 1 + inverse if onesided else data.draw(st.integers(1, 2)))
    axis = data.draw(st.integers(0, len(shape) - 1))
    transform = [[np.fft.fft, np.fft.ifft], [np.fft.rfft, np.fft.irfft]][onesided][inverse]
    signal = as_complex(x)
    expected = as_pairs(transform(signal if x.shape[-1] == 2 else signal.real, length, axis))
    arrays = x, length and np.int64(length), np.int64(axis - x.ndim)
    options = {"inverse": inverse, "onesided": onesided}
    assert_same(run_op(software_device, "DFT", *arrays, **options), expected)


@pytest.mark.parametrize("length", [2**17, 44100, 10007])
def test_long_signals_keep_their_precision(hardware_device, length):
    x = noise(2, length, 2)
    expected = as_pairs(np.fft.fft(as_complex(x)))
    assert_same(run_op(hardware_device, "DFT", x), expected, 2e-6)


def test_the_default_axis_depends_on_the_opset(software_device):
    for opset in (17, 20):
        check_op(software_device, "DFT", noise(2, 4, 8, 2), opset=opset)


def test_float16(software_device):
    x = noise(2, 12, 2, dtype=np.float16)
    expected = as_pairs(np.fft.fft(as_complex(x))).astype(np.float16)
    assert_same(run_op(software_device, "DFT", x), expected, 1e-3)


@settings(max_examples=12)
@given(
    length=st.sampled_from([1, 8, 11, 400]),
    step=st.integers(1, 200),
    has_window=st.booleans(),
    onesided=st.integers(0, 1),
)
def test_stft_agrees_with_numpy(software_device, length, step, has_window, onesided):
    window = noise(length) if has_window else None
    x = noise(2, 3 * length + 50, 1)
    frames = np.lib.stride_tricks.sliding_window_view(as_complex(x), length, axis=1)[:, ::step]
    spectra = np.fft.fft(frames * (window if has_window else 1))
    arrays = x, np.int64(step), window, np.int64(length)
    actual = run_op(software_device, "STFT", *arrays, onesided=onesided)
    assert_same(actual, as_pairs(spectra[..., : length // 2 + 1] if onesided else spectra))


def test_a_frame_longer_than_the_signal_is_refused(software_device):
    with pytest.raises(wr.InputError, match="frames of 9"):
        run_op(software_device, "STFT", noise(1, 8, 1), np.int64(1), None, np.int64(9))
