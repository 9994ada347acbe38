"""The nodes and the named values of a graph."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import onnx

from wgpu_runtime.dtypes import Array, DType, Shape

#: A number, the name of an open dimension, or None for an open one without a name.
Dimension = int | str | None


@dataclass(frozen=True, eq=False)
class Layer:
    """One operator. An optional input or output that is left out has the name ""."""

    name: str
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    domain: str = ""
    attributes: Mapping[str, Any] = field(default_factory=dict, repr=False)
    #: The version of its domain's operator set.
    opset: int = field(default=0, repr=False)
    #: The names of the ONNX nodes that it stands for: its own, or several after fusion.
    sources: tuple[str, ...] = field(default=(), repr=False)
    #: The outer values that its subgraphs read.
    _captures: tuple[str, ...] = field(default=(), repr=False)
    _node: onnx.NodeProto | None = field(default=None, repr=False)

    @functools.cached_property
    def _reads(self) -> tuple[str, ...]:
        return tuple(name for name in self.inputs if name) + self._captures

    @property
    def _operator_name(self) -> str:
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type


class TensorInfo(str):
    """The name of a model's input or output, with what the model declares of it.

    `dtype` is None for a value that is not a tensor, and `shape` where the rank is unknown.
    """

    dtype: DType | None
    shape: tuple[Dimension, ...] | None
    _type: onnx.TypeProto

    @classmethod
    def _from_onnx(cls, name: str, declared: onnx.TypeProto) -> Self:
        info = cls(name)
        info.dtype = info.shape = None
        info._type = onnx.TypeProto()
        info._type.CopyFrom(declared)
        if declared.HasField("tensor_type"):
            tensor = declared.tensor_type
            if tensor.elem_type:
                info.dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            if tensor.HasField("shape"):
                info.shape = tuple(_dimension(dim) for dim in tensor.shape.dim)
        return info

    @classmethod
    def _of(cls, name: str, array: Array) -> Self:
        element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        return cls._from_onnx(name, onnx.helper.make_tensor_type_proto(element, array.shape))

    def _named(self, name: str) -> Self:
        """The same type under another name. The two share `_type`."""
        info = type(self)(name)
        vars(info).update(vars(self))
        return info

    @property
    def name(self) -> str:
        return str(self)

    @property
    def _is_tensor(self) -> bool:
        return self._type.WhichOneof("value") in ("tensor_type", None)

    @property
    def _is_optional(self) -> bool:
        return self._type.HasField("optional_type")

    def _shape_text(self) -> str:
        if self.shape is None:
            return "any shape"
        dims = ["?" if dim is None else str(dim) for dim in self.shape]
        return f"({', '.join(dims)}{',' * (len(dims) == 1)})"

    def _guess_shape(self, open_dimension: int) -> Shape | None:
        if self.shape is None:
            return None
        return tuple(dim if isinstance(dim, int) else open_dimension for dim in self.shape)

    def __repr__(self) -> str:
        return f"TensorInfo({self.name!r}, {self.dtype}, {self._shape_text()})"


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> Dimension:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return dim.dim_param if dim.dim_param not in ("", "?", "-1", "None") else None
