"""What `import onnxruntime` gives after `patch_onnxruntime()`."""

import enum
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from wgpu_runtime.errors import InputError
from wgpu_runtime.ort import session
from wgpu_runtime.ort.binding import IOBinding
from wgpu_runtime.ort.errors import Subset
from wgpu_runtime.ort.metadata import ModelMetadata, NodeArg
from wgpu_runtime.ort.options import ExecutionOrder
from wgpu_runtime.ort.runner import CPU, WEBGPU, Runner
from wgpu_runtime.ort.values import OrtValue, as_dtype

#: The release of ONNX Runtime whose interface this follows. Packages compare it with their needs.
VERSION = "1.32.0"

#: Functions that only tune ONNX Runtime's logs, telemetry, threads, arenas or CUDA libraries.
_WITHOUT_EFFECT = (
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "preload_dlls",
    "set_default_logger_callback",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
)


class OrtAllocatorType(enum.IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(enum.IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = CPU = -1
    DEFAULT = 0


@dataclass(frozen=True)
class OrtMemoryInfo(Subset):
    """The name "Cpu" means the host, and any other the default device."""

    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType


class OrtArenaCfg:
    def __init__(self, *settings: Any) -> None:
        """They tune ONNX Runtime's arena, and have no effect."""


class TypeHelper(Subset):
    """What optimum needs of onnxruntime.transformers, where the real package is not installed."""

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        element = ort_type.removeprefix("tensor(").removesuffix(")").upper()
        return as_dtype(onnx.TensorProto.DataType.Value(element)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        import torch

        return getattr(torch, np.dtype(TypeHelper.ort_type_to_numpy_type(ort_type)).name)


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: Any = None) -> None:
    if len(src) != len(dst):
        raise InputError(f"There are {len(src)} sources for {len(dst)} targets. Give as many.")
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


def set_seed(seed: int, /) -> None:
    Runner.seed = operator.index(seed)


def _ignore(*arguments: Any, **named: Any) -> None:
    """There is nothing of the kind to tune here."""


_OWN = (
    *(IOBinding, OrtValue, NodeArg, ModelMetadata, ExecutionOrder, copy_tensors, set_seed),
    *(OrtAllocatorType, OrtArenaCfg, OrtMemoryInfo, OrtMemType),
)

MEMBERS: dict[str, Any] = {
    **{name: getattr(session, name) for name in session.__all__},
    **{member.__name__: member for member in _OWN},
    **dict.fromkeys(_WITHOUT_EFFECT, _ignore),
    "get_all_providers": lambda: [WEBGPU, CPU],
    "get_build_info": lambda: f"{session.PACKAGE_NAME}, in place of ONNX Runtime {VERSION}",
    "get_version_string": lambda: VERSION,
    "has_collective_ops": lambda: False,
}
