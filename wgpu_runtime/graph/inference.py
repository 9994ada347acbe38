"""Finds the type, and where it can the shape, of every value."""

from collections.abc import Mapping, Sequence

import onnx
from onnx import helper, numpy_helper

from wgpu_runtime.dtypes import Array
from wgpu_runtime.errors import ModelError
from wgpu_runtime.graph.layer import Layer, TensorInfo
from wgpu_runtime.graph.stand_ins import for_inference

#: Weights up to this size may be shapes or axes, so inference gets their values.
SMALL_ELEMENTS = 64


def infer_types(
    inputs: Sequence[TensorInfo],
    layers: Sequence[Layer],
    weights: Mapping[str, Array],
    opsets: Mapping[str, int],
) -> dict[str, TensorInfo]:
    """The shapes that a file records for inner values are often stale, so they play no part."""
    graph = onnx.GraphProto(name="inference")
    for info in inputs:
        declared = graph.input.add(name=info.name, type=info._type)
        for dim, size in zip(declared.type.tensor_type.shape.dim, info.shape or (), strict=False):
            if size is None:
                dim.Clear()
    for name, array in weights.items():
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(helper.make_tensor_value_info(name, element, array.shape))
        if array.size <= SMALL_ELEMENTS:
            graph.initializer.append(numpy_helper.from_array(array, name))
    graph.node.extend(
        node
        for layer in layers
        if layer._node is not None and not (layer.outputs and layer.outputs[0] in weights)
        for node in for_inference(layer._node)
    )
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    try:
        model = onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=imports))
        values = (*model.graph.input, *model.graph.value_info)
        return {value.name: TensorInfo._from_onnx(value.name, value.type) for value in values}
    except (onnx.shape_inference.InferenceError, ValueError, KeyError, RuntimeError) as error:
        raise ModelError(f"The graph is not valid ONNX: {error} Export the model again.") from error
