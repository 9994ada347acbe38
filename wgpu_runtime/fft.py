"""Fourier transforms: the array API's `fft` extension."""

from wgpu_runtime.arrays.fft import *  # noqa: F403
from wgpu_runtime.arrays.fft import __all__ as __all__
