"""`Layer`, a node of the graph, and `TensorInfo`, a value's name with its type.

Users see both classes, so what only the runtime needs of them is a function and not a member.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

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
    _captures: tuple[str, ...] = field(default=(), repr=False)
    _node: onnx.NodeProto | None = field(default=None, repr=False)

    @functools.cached_property
    def _reads(self) -> tuple[str, ...]:
        return tuple(name for name in self.inputs if name) + self._captures


def reads_of(layer: Layer) -> tuple[str, ...]:
    """Every value that the layer reads: its inputs without the omitted ones, then its captures."""
    return layer._reads


def captures_of(layer: Layer) -> tuple[str, ...]:
    """The values of the enclosing graph that the layer's subgraphs read."""
    return layer._captures


def node_of(layer: Layer) -> onnx.NodeProto | None:
    """The ONNX node that the layer came from. None for a layer that a pass made."""
    return layer._node


def operator_name(layer: Layer) -> str:
    """The operator with its domain, such as "Relu" or "com.microsoft.Gelu"."""
    return f"{layer.domain}.{layer.op_type}" if layer.domain else layer.op_type


class TensorInfo(str):
    """The name of a model's input or output, with what the model declares of it.

    `dtype` is None for a value that is not a tensor, and `shape` where the rank is unknown.
    """

    dtype: DType | None
    shape: tuple[Dimension, ...] | None
    _type: onnx.TypeProto

    @property
    def name(self) -> str:
        return str(self)

    def __repr__(self) -> str:
        return f"TensorInfo({self.name!r}, {self.dtype}, {format_shape(self)})"


def info_from_onnx(name: str, declared: onnx.TypeProto) -> TensorInfo:
    """Raises KeyError for an unknown element type."""
    info = TensorInfo(name)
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


def info_from_array(name: str, array: Array) -> TensorInfo:
    element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return info_from_onnx(name, onnx.helper.make_tensor_type_proto(element, array.shape))


def renamed_info(info: TensorInfo, name: str) -> TensorInfo:
    """The same type under another name. The two share one TypeProto."""
    renamed = TensorInfo(name)
    vars(renamed).update(vars(info))
    return renamed


def onnx_type(info: TensorInfo) -> onnx.TypeProto:
    """The full type, which also describes sequences, optionals and maps. Do not modify it."""
    return info._type


def is_tensor_type(info: TensorInfo) -> bool:
    """A value of unknown type counts as a tensor."""
    return info._type.WhichOneof("value") in ("tensor_type", None)


def is_optional_type(info: TensorInfo) -> bool:
    return info._type.HasField("optional_type")


def format_shape(info: TensorInfo) -> str:
    """The shape for a message, such as "(batch, 3, ?)"."""
    if info.shape is None:
        return "any shape"
    dims = ["?" if dim is None else str(dim) for dim in info.shape]
    return f"({', '.join(dims)}{',' * (len(dims) == 1)})"


def guess_shape(info: TensorInfo, open_dimension: int) -> Shape | None:
    """The shape with `open_dimension` for each unknown length. None if the rank is unknown."""
    if info.shape is None:
        return None
    return tuple(dim if isinstance(dim, int) else open_dimension for dim in info.shape)


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> Dimension:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return dim.dim_param if dim.dim_param not in ("", "?", "-1", "None") else None
