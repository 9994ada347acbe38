"""Reads the values of Constant nodes."""

from collections.abc import Container

import numpy as np
import onnx

from wgpu_runtime.dtypes import Array
from wgpu_runtime.errors import ModelError
from wgpu_runtime.graph.source import Origin
from wgpu_runtime.graph.weights import Weight, open_tensor, read_sparse, values_of

_CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": object}


def is_constant(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and node.domain in ("", "ai.onnx")


def constant_value(node: onnx.NodeProto, origin: Origin) -> tuple[str, Array]:
    name, weight = open_constant(node, origin, ())
    return name, values_of(weight)


def open_constant(
    node: onnx.NodeProto, origin: Origin, taken: Container[str]
) -> tuple[str, Weight]:
    if len(node.attribute) == len(node.output) == 1 and node.output[0] not in taken:
        name, attribute = node.output[0], node.attribute[0]
        if attribute.name == "value":
            return name, open_tensor(attribute.t, name, origin)
        if attribute.name == "sparse_value":
            return name, read_sparse(attribute.sparse_tensor, name, origin)
        kind = onnx.AttributeProto.AttributeType.Name(attribute.type).lower()
        dtype = _CONSTANT_TYPES.get(kind.removesuffix("s"))
        if dtype and attribute.name == f"value_{kind}" and not attribute.ref_attr_name:
            array = np.array(onnx.helper.get_attribute_value(attribute), dtype)
            if dtype is object:
                texts = [text.decode(errors="replace") for text in array.flat]
                array = np.array(texts, object).reshape(array.shape)
            array.flags.writeable = False
            return name, array
    raise ModelError(
        f"The Constant node {node.name!r} of {origin.name} must have one value and one output of "
        "its own. Export the model again."
    )
