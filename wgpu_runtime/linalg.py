"""Linear algebra: the array API's `linalg` extension."""

from wgpu_runtime.arrays.linalg import *  # noqa: F403
from wgpu_runtime.arrays.linalg import __all__ as __all__
