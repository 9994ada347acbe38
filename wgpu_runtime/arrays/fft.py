"""Fourier transforms, as ONNX's DFT along one axis after another."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wgpu_runtime.arrays.arguments import as_axes, as_axis, as_integer, as_integers, is_real
from wgpu_runtime.arrays.complex_math import conj
from wgpu_runtime.arrays.creation import DTypeLike, astype, made_by_numpy
from wgpu_runtime.arrays.manipulation import Axes, expand_dims, roll, squeeze
from wgpu_runtime.arrays.pairs import from_pairs, pairs_of
from wgpu_runtime.arrays.primitives import Operand, apply, array_function, as_operand, place
from wgpu_runtime.arrays.ufuncs import named
from wgpu_runtime.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, REAL_OF, storable
from wgpu_runtime.errors import InputError
from wgpu_runtime.memory import Device, Tensor

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

#: The power of the number of points that a forward transform is divided by.
_NORMS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}

Lengths = Sequence[int] | None


def _transform(
    x: Any, s: Any, axes: Any, norm: Any, inverse: bool, onesided: bool, hermitian: bool = False
) -> Tensor:
    """`onesided` is about the last of the axes. `hermitian` swaps signal and spectrum."""
    x = place(as_operand(x))
    if not isinstance(norm, str | None) or norm not in _NORMS:
        raise InputError(f'norm is {norm!r}, but it must be "backward", "ortho" or "forward"')
    is_to_real, is_complex = onesided and inverse, x.dtype in REAL_OF
    if onesided and not inverse and is_complex:
        raise InputError("it takes real numbers; use fft for complex ones")
    steps = _steps(x, s, axes, is_to_real)
    if not steps:
        if onesided:
            raise InputError("it needs an axis to transform")
        return x.deep_copy()
    real = REAL_OF.get(x.dtype, FLOAT32 if x.dtype in FLOATS else FLOAT64)
    x = conj(x) if hermitian and is_complex else x
    if is_to_real and not is_complex:
        x, is_complex = x + np.zeros((), np.result_type(real, 1j)), True
    signal: Operand = pairs_of(x) if is_complex else expand_dims(astype(x, real, copy=False), -1)
    for index in range(len(steps))[:: 1 if is_to_real else -1]:
        axis, length = (np.array(number, INT64) for number in steps[index])
        is_half = onesided and index == len(steps) - 1
        signal = apply("DFT", signal, length, axis, inverse=int(inverse), onesided=int(is_half))
    assert isinstance(signal, Tensor)
    # DFT itself divides an inverse transform by the number of points.
    share = 1 - _NORMS[norm] if hermitian else _NORMS[norm]
    if share:
        signal = signal * math.prod(n for _, n in steps) ** (share if inverse else -share)
    if is_to_real:
        return squeeze(signal, -1)
    return conj(from_pairs(signal)) if hermitian else from_pairs(signal)


def _steps(x: Tensor, s: Any, axes: Any, is_to_real: bool) -> list[tuple[int, int]]:
    """Each axis, and the length of its transform."""
    given = None if s is None else as_integers(s, "s")
    if axes is None:
        axes = range(x.ndim) if given is None else range(-len(given), 0)
    along = [as_axis(axis, x.ndim) for axis in as_integers(axes, "axes")]
    lengths = [x.shape[axis] for axis in along]
    if given is None:
        if is_to_real and along:
            lengths[-1] = 2 * (lengths[-1] - 1)
    elif len(given) != len(along):
        raise InputError("s and axes must be equally long")
    else:
        lengths = [whole if n == -1 else n for whole, n in zip(lengths, given, strict=True)]
    if not 0 < min(lengths, default=1) <= max(lengths, default=1) < 1 << 32:
        raise InputError(f"a transform has from 1 to 2**32 - 1 points, and these have {lengths}")
    return list(zip(along, lengths, strict=True))


def _one_axis(name: str, *kind: bool) -> Callable[..., Tensor]:
    def function(x: Any, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
        if n is not None and as_integer(n, "n") < 1:
            raise InputError(f"n is {n}, but it must be 1 or more")
        return _transform(x, n, as_integer(axis, "axis"), norm, *kind)

    return named(function, name, "numpy.fft")


def _many_axes(name: str, default: Lengths, *kind: bool) -> Callable[..., Tensor]:
    def function(
        x: Any, /, s: Lengths = None, axes: Lengths = default, norm: str = "backward"
    ) -> Tensor:
        return _transform(x, s, axes, norm, *kind)

    return named(function, name, "numpy.fft")


def _family(name: str, *, inverse: bool, onesided: bool) -> tuple[Callable[..., Tensor], ...]:
    return (
        _one_axis(name, inverse, onesided),
        _many_axes(f"{name}2", (-2, -1), inverse, onesided),
        _many_axes(f"{name}n", None, inverse, onesided),
    )


fft, fft2, fftn = _family("fft", inverse=False, onesided=False)
ifft, ifft2, ifftn = _family("ifft", inverse=True, onesided=False)
rfft, rfft2, rfftn = _family("rfft", inverse=False, onesided=True)
irfft, irfft2, irfftn = _family("irfft", inverse=True, onesided=True)
hfft, ihfft = _one_axis("hfft", True, True, True), _one_axis("ihfft", False, True, True)


def _frequencies(
    make: Callable[..., Any], n: int, d: float, dtype: DTypeLike, device: Device | None
) -> Tensor:
    count, element = as_integer(n, "n"), FLOAT32 if dtype is None else storable(dtype)
    if count < 1 or not d or not is_real(element):
        raise InputError("it needs an n of 1 or more, a d other than 0 and a real floating type")
    return made_by_numpy(count, element, device, lambda: make(count, float(d)))


@array_function
def fftfreq(
    n: int, /, d: float = 1.0, *, dtype: DTypeLike = None, device: Device | None = None
) -> Tensor:
    """The frequency of each result of `fft`, for `n` samples that are `d` apart."""
    return _frequencies(np.fft.fftfreq, n, d, dtype, device)


@array_function
def rfftfreq(
    n: int, /, d: float = 1.0, *, dtype: DTypeLike = None, device: Device | None = None
) -> Tensor:
    """The frequency of each result of `rfft`, for `n` samples that are `d` apart."""
    return _frequencies(np.fft.rfftfreq, n, d, dtype, device)


def _shifted(x: Any, axes: Axes | None, direction: int) -> Tensor:
    x = as_operand(x)
    along = as_axes(axes, x.ndim)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in along], along)


@array_function
def fftshift(x: Any, /, axes: Axes | None = None) -> Tensor:
    """With the zero frequency in the middle."""
    return _shifted(x, axes, 1)


@array_function
def ifftshift(x: Any, /, axes: Axes | None = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted(x, axes, -1)
