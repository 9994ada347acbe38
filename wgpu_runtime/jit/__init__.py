"""`compile`: traces a function of tensors into a model."""

from wgpu_runtime.jit.calls import call_model
from wgpu_runtime.jit.compiling import compile
