"""Run ONNX models on any GPU through WebGPU.

The names in `__all__` are the public API. The subpackages are internal.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from wgpu_runtime._checkout import find_sibling_packages as _find_sibling_packages
from wgpu_runtime.errors import (
    DeviceError,
    Error,
    InputError,
    ModelError,
    OutOfMemoryError,
    TensorDisposedError,
    UnsupportedError,
)
from wgpu_runtime.execution.comparison import compare
from wgpu_runtime.execution.planning import plan
from wgpu_runtime.execution.storage import ModelStorage
from wgpu_runtime.execution.trace import Trace
from wgpu_runtime.execution.tracing import record
from wgpu_runtime.execution.worker import Worker
from wgpu_runtime.graph.layer import Layer
from wgpu_runtime.graph.loader import load
from wgpu_runtime.graph.model import Model
from wgpu_runtime.memory.allocator import AllocScope, DeviceType, TensorAllocator
from wgpu_runtime.memory.array_data import ArrayTensorData
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.memory.data import TensorData
from wgpu_runtime.memory.device import Device, default_device
from wgpu_runtime.memory.tensor import Tensor, TensorFloat, TensorInt, tensor
from wgpu_runtime.quantization import quantize

__version__ = "0.1.0"

__all__ = [
    "AllocScope",
    "ArrayTensorData",
    "BufferTensorData",
    "Device",
    "DeviceError",
    "DeviceType",
    "Error",
    "InputError",
    "Layer",
    "Model",
    "ModelError",
    "ModelStorage",
    "OutOfMemoryError",
    "Tensor",
    "TensorAllocator",
    "TensorData",
    "TensorDisposedError",
    "TensorFloat",
    "TensorInt",
    "Trace",
    "UnsupportedError",
    "Worker",
    "compare",
    "default_device",
    "load",
    "plan",
    "quantize",
    "record",
    "tensor",
]

_find_sibling_packages()

if not _TYPE_CHECKING:  # A type checker would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name == "widgets":
            return _import_module("wgpu_runtime.widgets")
        raise AttributeError(f"module 'wgpu_runtime' has no attribute {name!r}")
