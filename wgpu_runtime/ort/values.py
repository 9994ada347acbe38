"""`OrtValue`: a NumPy array, or a tensor on the device, behind ONNX Runtime's interface."""

import ctypes
import math
import weakref
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import onnx

from wgpu_runtime.arrays import asarray
from wgpu_runtime.dtypes import Array, DType
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.memory import Tensor, as_array, as_shape
from wgpu_runtime.ort.errors import Subset
from wgpu_runtime.ort.metadata import element_text

#: All of these mean the default device.
_ACCELERATORS = ("webgpu", "gpu", "cuda", "dml", "cann", "npu")
#: WebGPU memory has no address, so `data_ptr` gives a key of this table instead.
_handles: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class OrtValue(Subset):
    """As in ONNX Runtime. `OrtValue(x)` wraps a Tensor or an array without a copy."""

    def __init__(self, value: Any) -> None:
        #: An output may also be a list, a dict, or None for an empty optional.
        self._value = value
        #: An output for the CPU stays a Tensor until it is read, since it may only be fed back.
        self._is_on_cpu = not (isinstance(value, Tensor) and value.device)

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """On "cpu" it shares the array's memory. Any other device gets a copy."""
        array = np.asarray(as_array(numpy_obj, "The OrtValue's data"), order="C")
        return cls(array if is_cpu(device_type) else asarray(array))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> Self:
        """Reads the array's bits as that type, such as bfloat16."""
        array, dtype = as_array(data, "The OrtValue's data"), as_dtype(onnx_element_type)
        if array.itemsize != dtype.itemsize:
            raise InputError(f"{array.dtype} cannot be read as {dtype}. Use a type of its size.")
        return cls.ortvalue_from_numpy(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: Any = None,
    ) -> Self:
        """Zeros of a NumPy type or an ONNX element type."""
        if memory_info is not None:
            device_type = "cpu" if memory_info.name == "Cpu" else "webgpu"
        zeros = np.zeros(as_shape(shape), as_dtype(element_type))
        return cls.ortvalue_from_numpy(zeros, device_type)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        return cls.ortvalue_from_numpy(data)

    def numpy(self) -> Array:
        """On the CPU, the value's own memory. From the device, a copy."""
        if self._is_on_cpu and isinstance(self._value, Tensor):
            self._value = self._value.numpy()
        return np.asarray(self._tensor)

    def update_inplace(self, data: "Array | OrtValue") -> None:
        """Overwrite the elements, so that every binding of this value sees the new ones."""
        target = self.numpy() if self._is_on_cpu else self._tensor
        source = data._tensor if isinstance(data, OrtValue) else as_array(data, "The new data")
        if (source.dtype, source.size) != (target.dtype, target.size):
            raise InputError(
                f"{self!r} cannot take {source.size} elements of {source.dtype}. Pass data of its "
                "type and size."
            )
        target[...] = source.reshape(target.shape)

    def data_ptr(self) -> int:
        """On the CPU, the address. On the device, a handle that only an `IOBinding` understands."""
        if self._is_on_cpu:
            return self.numpy().ctypes.data
        _handles[id(self._value)] = self._value
        return id(self._value)

    def device_name(self) -> str:
        return "cpu" if self._is_on_cpu else "webgpu"

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def element_type(self) -> int:
        dtype = self._tensor.dtype
        return onnx.helper.np_dtype_to_tensor_dtype(
            np.dtype(object) if dtype.kind == "U" else dtype
        )

    def data_type(self) -> str:
        return f"tensor({element_text(self.element_type())})"

    def tensor_size_in_bytes(self) -> int:
        return self._tensor.nbytes

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray | Tensor)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy() if self._is_on_cpu else self._tensor, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return (self.numpy() if self._is_on_cpu else self._tensor).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()

    def __repr__(self) -> str:
        held = f"{self.data_type()} {self.shape()}" if self.is_tensor() else "no tensor"
        return f"OrtValue({held}, {self.device_name()})"

    @property
    def _tensor(self) -> Array | Tensor:
        if not self.is_tensor():
            raise InputError("The OrtValue holds no tensor. Get that output from run().")
        return self._value


def is_cpu(device_type: str) -> bool:
    if (name := str(device_type).lower()) != "cpu" and name not in _ACCELERATORS:
        raise InputError(f'The device type is {device_type!r}, but it must be "cpu" or "webgpu".')
    return name == "cpu"


def as_dtype(element_type: Any) -> DType:
    try:
        if isinstance(element_type, int):
            return onnx.helper.tensor_dtype_to_np_dtype(element_type)
        if element_type is not None:  # NumPy would take that for float64.
            return np.dtype(element_type)
    except (KeyError, TypeError):
        pass
    raise InputError(
        f"{element_type!r} is no element type. Pass one such as np.float32 or TensorProto.FLOAT."
    )


def value_at(pointer: int, device_type: str, element_type: Any, shape: Sequence[int]) -> OrtValue:
    """The memory at a host address, or at a handle from `data_ptr`, without a copy."""
    dtype, dims = as_dtype(element_type), as_shape(shape)
    if (held := _handles.get(pointer)) is not None:
        if held.dtype != dtype:
            raise InputError(f"That memory holds {held.dtype}, not {dtype}. Bind it as that type.")
        return OrtValue(held if held.shape == dims else Tensor(held.data, dims))
    if not is_cpu(device_type):
        raise UnsupportedError(
            f"WebGPU cannot reach {device_type} memory by its address. Bind an array or an "
            "OrtValue, or the data_ptr() of an OrtValue that is still alive."
        )
    nbytes = math.prod(dims) * dtype.itemsize
    if dtype.hasobject or not isinstance(pointer, int) or (nbytes and pointer <= 0):
        raise InputError(f"There are no {dtype} values at {pointer!r}. Bind an array instead.")
    memory = memoryview((ctypes.c_char * nbytes).from_address(pointer))
    return OrtValue(np.ndarray(dims, dtype, memory))
