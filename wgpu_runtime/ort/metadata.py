"""A model's inputs, outputs and metadata, as ONNX Runtime describes them."""

from dataclasses import dataclass

import onnx

from wgpu_runtime.graph import Dimension, Model, TensorInfo, is_tensor_type, model_data, onnx_type

#: What ONNX Runtime reports for a model that states no version.
_NO_VERSION = 2**63 - 1


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    #: Empty for a scalar, and also where the rank is unknown.
    shape: list[Dimension]

    def copy(self) -> "NodeArg":
        """Packages write into the shape that they are given."""
        return NodeArg(self.name, self.type, list(self.shape))


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def model_metadata(model: Model) -> ModelMetadata:
    proto = model_data(model).skeleton
    return ModelMetadata(
        proto.producer_name,
        proto.graph.name,
        proto.graph.doc_string,
        proto.domain,
        proto.doc_string,
        proto.model_version if proto.HasField("model_version") else _NO_VERSION,
        {entry.key: entry.value for entry in proto.metadata_props},
    )


def describe_input(info: TensorInfo) -> NodeArg:
    return NodeArg(info.name, _type_text(onnx_type(info)), _shape(onnx_type(info)) or [])


def describe_output(model: Model, info: TensorInfo) -> NodeArg:
    """What the model declares, completed by the types and lengths that inference found."""
    found = onnx_type(model_data(model).types.get(info, info))
    declared, inferred = _shape(onnx_type(info)), _shape(found)
    is_typed = info.dtype is not None or not is_tensor_type(info)
    text = _type_text(onnx_type(info) if is_typed else found)
    return NodeArg(info.name, text, _merged(declared, inferred))


def _merged(declared: list[Dimension] | None, inferred: list[Dimension] | None) -> list[Dimension]:
    if declared is None or inferred is None:
        return declared or inferred or []
    if len(declared) != len(inferred):
        return []
    pairs = list(zip(declared, inferred, strict=True))
    if any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        return [a if a == b else None for a, b in pairs]
    return [b if isinstance(b, int) else a for a, b in pairs]


def _shape(declared: onnx.TypeProto) -> list[Dimension] | None:
    if declared.HasField("optional_type"):
        return _shape(declared.optional_type.elem_type)
    if not declared.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in declared.tensor_type.shape.dim
    ]


def _type_text(declared: onnx.TypeProto) -> str:
    match declared.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_text(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_text(declared.optional_type.elem_type)})"
        case "map_type":
            entry = declared.map_type
            return f"map({element_text(entry.key_type)},{_type_text(entry.value_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({element_text(declared.sparse_tensor_type.elem_type)})"
    return f"tensor({element_text(declared.tensor_type.elem_type)})"


def element_text(element: int) -> str:
    known = element in onnx.TensorProto.DataType.values()
    return onnx.TensorProto.DataType.Name(element if known else 0).lower()
