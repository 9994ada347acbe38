"""What `__array_namespace_info__()` tells code that works with any array library."""

from typing import Any

import numpy as np

from wgpu_runtime.arrays.data_types import isdtype
from wgpu_runtime.dtypes import COMPLEX64, FLOAT32, INT64, DType
from wgpu_runtime.limits import MAX_RANK
from wgpu_runtime.memory import Device, default_device, device_or_default, gpu_of, usable_devices

_EVERYWHERE = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float32 complex64"


class NamespaceInfo:
    """The array API's inspection functions."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Device:
        return default_device()

    def devices(self) -> tuple[Device, ...]:
        """The default one, and the others that are open."""
        return tuple(dict.fromkeys([default_device(), *usable_devices()]))

    def default_dtypes(self, *, device: Device | None = None) -> dict[str, DType]:
        """They are the same on every device."""
        floats = {"real floating": FLOAT32, "complex floating": COMPLEX64}
        return {**floats, "integral": INT64, "indexing": INT64}

    def dtypes(self, *, device: Device | None = None, kind: Any = None) -> dict[str, DType]:
        """Those of the standard that the device computes with, and not the host in its place."""
        has_float64 = gpu_of(device_or_default(device)).target.float64
        names = _EVERYWHERE.split() + ["float64", "complex128"] * has_float64
        return {name: np.dtype(name) for name in names if kind is None or isdtype(name, kind)}
