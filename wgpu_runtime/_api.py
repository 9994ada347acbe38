"""Every public name of the package, and nothing else."""

from wgpu_runtime.arrays.images import *
from wgpu_runtime.arrays.namespace import *
from wgpu_runtime.compiler.quantization.quantize import quantize
from wgpu_runtime.custom.kernels import *
from wgpu_runtime.custom.operators import *
from wgpu_runtime.errors import (
    DeviceError,
    Error,
    InputError,
    ModelError,
    OutOfMemoryError,
    TensorDisposedError,
    UnsupportedError,
)
from wgpu_runtime.graph.layer import Layer
from wgpu_runtime.graph.loader import load
from wgpu_runtime.graph.model import Model
from wgpu_runtime.jit.compiling import CompiledFunction, compile
from wgpu_runtime.jit.control import *
from wgpu_runtime.memory.allocator import AllocScope, DeviceType, TensorAllocator
from wgpu_runtime.memory.array_data import ArrayTensorData
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.memory.creation import TensorFloat, TensorInt, tensor
from wgpu_runtime.memory.data import TensorData
from wgpu_runtime.memory.device import Device, default_device
from wgpu_runtime.memory.interop import *
from wgpu_runtime.memory.tensor import Tensor
from wgpu_runtime.ort.patching import patch_onnxruntime
from wgpu_runtime.ort.session import *
from wgpu_runtime.ort.values import OrtValue
from wgpu_runtime.profiling.comparison import compare
from wgpu_runtime.profiling.planning import plan
from wgpu_runtime.profiling.trace import Trace
from wgpu_runtime.profiling.tracing import record
from wgpu_runtime.runtime.storage import ModelStorage
from wgpu_runtime.runtime.worker import Worker
from wgpu_runtime.text.language_model import LanguageModel
