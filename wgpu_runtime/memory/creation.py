"""Makes tensors from host values: `tensor`, and the classes of one element type that Sentis has."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import numpy as np

from wgpu_runtime.dtypes import FLOAT32, INT32, DType
from wgpu_runtime.errors import InputError
from wgpu_runtime.memory.arrays import as_array, as_shape, flat_range, with_default_type
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.memory.device import Device
from wgpu_runtime.memory.tensor import Tensor, active_trace, uploaded
from wgpu_runtime.seam import above


def tensor(array: Any, device: Device | None = None, *, dtype: Any = None) -> Tensor:
    """Upload a copy of a number, a nested list, or anything with `__array__` or `__dlpack__`.

    Python floats become float32, unless `dtype` names another type.
    """
    is_there = isinstance(array, Tensor) and array.device and device in (None, array.device)
    if active_trace.get() or is_there or dtype is not None:
        return above("arrays", "asarray")(array, dtype, device=device, copy=True)
    if isinstance(device, type | np.dtype):
        raise InputError("tensor() takes a device second. Name the type: tensor(data, dtype=...).")
    values = with_default_type(array)
    return Tensor(uploaded(values, device), values.shape)


class _TypedTensor(Tensor):
    _DTYPE: ClassVar[DType]

    def __init__(
        self, shape: Any, data: Any = None, start: int = 0, *, device: Device | None = None
    ) -> None:
        if data is None:
            shape, data = (), shape
            if as_array(data, "The value").ndim != 0:
                name = type(self).__name__
                raise InputError(
                    f"{name}(value) takes one number. Use {name}(shape, data) or "
                    f"{name}.zeros(shape) for more."
                )
        dims = as_shape(shape)
        values = flat_range(data, start, math.prod(dims), self._DTYPE)
        super().__init__(uploaded(values, device), dims)

    @classmethod
    def zeros(cls, shape: int | Iterable[int], *, device: Device | None = None) -> Self:
        dims = as_shape(shape)
        return cls._over(BufferTensorData(dims, cls._DTYPE, device), dims)


class TensorFloat(_TypedTensor):
    """A float32 tensor: `TensorFloat(3.0)`, `TensorFloat(shape, data, start=0)` or `.zeros`."""

    _DTYPE = FLOAT32


class TensorInt(_TypedTensor):
    """An int32 tensor: `TensorInt(3)`, `TensorInt(shape, data, start=0)` or `.zeros`."""

    _DTYPE = INT32
