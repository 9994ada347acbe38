"""Reads the values of Constant nodes."""

from collections.abc import Mapping

import numpy as np
import onnx

from wgpu_runtime.dtypes import Array
from wgpu_runtime.errors import ModelError
from wgpu_runtime.graph.source import Source
from wgpu_runtime.graph.weights import read_sparse, read_tensor

_CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": object}


def is_constant(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and node.domain in ("", "ai.onnx")


def constant_value(
    node: onnx.NodeProto, origin: Source, weights: Mapping[str, Array]
) -> tuple[str, Array]:
    if len(node.attribute) == len(node.output) == 1 and node.output[0] not in weights:
        name, attribute = node.output[0], node.attribute[0]
        if attribute.name == "value":
            return name, read_tensor(attribute.t, name, origin)
        if attribute.name == "sparse_value":
            return name, read_sparse(attribute.sparse_tensor, name, origin)
        if dtype := _CONSTANT_TYPES.get(attribute.name.removeprefix("value_").removesuffix("s")):
            array = np.array(onnx.helper.get_attribute_value(attribute), dtype)
            if dtype is object:
                array = np.array(np.frompyfunc(bytes.decode, 1, 1)(array), object)
            array.flags.writeable = False
            return name, array
    raise ModelError(
        f"The Constant node {node.name!r} of {origin.name} must have one value and one output of "
        "its own. Export the model again."
    )
