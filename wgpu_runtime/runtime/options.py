"""Settles a worker's options: its backend, device and allocator."""

import functools

from wgpu_runtime.callers import warn
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu.adapters import INSTALL_HINT, NoAdapterError
from wgpu_runtime.memory.allocator import TensorAllocator
from wgpu_runtime.memory.device import Device, device_or_default


def check_precision(precision: str) -> None:
    if precision not in ("float32", "float16"):
        raise InputError(f'precision is {precision!r}, but it must be "float32" or "float16".')


def runs_on_gpu(backend: str, device: Device | None, allocator: TensorAllocator) -> bool:
    """Also gives the allocator its device, if it has none yet."""
    if backend not in ("auto", "gpu", "cpu"):
        raise InputError(f'backend is {backend!r}, but it must be "auto", "gpu" or "cpu".')
    if device is not None:
        if allocator._given_device not in (None, device_or_default(device)):
            raise InputError(
                "The allocator belongs to another device. Make it with TensorAllocator(device)."
            )
        allocator._given_device = device
    try:
        return backend != "cpu" and allocator._device is not None
    except NoAdapterError:
        if backend == "gpu":
            raise
        _warn_of_no_adapter()
        return False


@functools.cache
def _warn_of_no_adapter() -> None:
    warn(f"No WebGPU adapter was found, so models run slowly on the CPU. {INSTALL_HINT}")
