"""Users' own kernels and operators, with the reading of their WGSL."""

from wgpu_runtime.custom import kernel_operator
from wgpu_runtime.custom.kernels import kernel
