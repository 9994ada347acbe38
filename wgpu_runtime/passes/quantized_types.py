"""ONNX infers no type after a com.microsoft operator, and fusion needs them."""

from onnx import helper

from wgpu_runtime.errors import ModelError
from wgpu_runtime.graph.inference import SMALL_ELEMENTS, infer_types
from wgpu_runtime.graph.layer import TensorInfo
from wgpu_runtime.passes.graph import Graph

#: Which input, a scale, has the type of the result.
_SCALES = {
    "com.microsoft.MatMulNBits": 2,
    "com.microsoft.GatherBlockQuantized": 2,
    "com.microsoft.MatMulIntegerToFloat": 3,
    "com.microsoft.DynamicQuantizeMatMul": 2,
    "com.microsoft.DequantizeLinear": 1,
}


def infer_past_quantized_layers(graph: Graph) -> None:
    known = {}
    for layer in graph.layers:
        at = _SCALES.get(layer._operator_name, len(layer.inputs))
        if at < len(layer.inputs) and (dtype := graph.dtype(layer.inputs[at])) is not None:
            declared = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), None)
            known[layer.outputs[0]] = TensorInfo._from_onnx(layer.outputs[0], declared)
    if not known:
        return
    layers = [x for x in graph.layers if x._node and known.keys().isdisjoint(x.outputs)]
    made = {name for layer in layers for name in layer.outputs}
    given = {name for layer in layers for name in layer._reads} - made - known.keys()
    small = {
        name: constant.array()
        for name in given
        if (constant := graph.constants.get(name)) and constant.size <= SMALL_ELEMENTS
    }
    inputs = [*known.values(), *map(graph.type_of, given - small.keys())]
    try:
        found = infer_types(inputs, layers, small, graph.opsets)
    except ModelError:
        return  # The layer that is at fault reports it when it runs.
    for name in found.keys() & {*made, *known}:
        if graph.dtype(name) is None:
            graph.types[name] = found[name]
