"""Random numbers on the device, as in `numpy.random`."""

from wgpu_runtime.arrays.random import *  # noqa: F403
from wgpu_runtime.arrays.random import __all__ as __all__
