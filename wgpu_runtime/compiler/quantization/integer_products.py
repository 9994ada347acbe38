"""Multiplies the codes themselves, where a product's factors both come from DequantizeLinear."""

import dataclasses
import functools

import numpy as np
from onnx import TensorProto

from wgpu_runtime.compiler.graph import Graph, UseDef, sources_of
from wgpu_runtime.compiler.quantization.weights import as_quantized
from wgpu_runtime.dtypes import FLOAT32, INT8, INT32, UINT8, Array, Shape
from wgpu_runtime.graph import Constant, Layer
from wgpu_runtime.ops import is_depthwise

#: A longer sum of codes could overflow int32.
_MAX_DEPTH = 1 << 16


def multiply_codes(graph: Graph) -> None:
    use_def = UseDef(graph)
    products = (x for x in graph.layers if use_def.is_gpu(x, "MatMul", "Conv"))
    graph.replace({x: new for x in products if (new := _as_integers(graph, use_def, x))})


def _as_integers(graph: Graph, use_def: UseDef, layer: Layer) -> list[Layer]:
    """Only where packed dot products will run it. The float kernels serve the rest as well."""
    left, right = (use_def.match_producer(name, "DequantizeLinear") for name in layer.inputs[:2])
    weight = right and as_quantized(graph, right)
    if not (left and right and weight) or graph.dtype(left.inputs[0]) not in (INT8, UINT8):
        return []
    is_conv, shape = layer.op_type == "Conv", weight.codes.shape
    if weight.block or weight.codes.dtype != INT8 or (weight.zeros and weight.zeros.array().any()):
        return []
    if (len(shape) > 2) != is_conv or len(shape) < 2 or 0 in shape:
        return []
    count, depth = shape[:2] if is_conv else shape[::-1]
    is_by_column = weight.scales.size == 1 or weight.axis == int(not is_conv)
    if depth % 16 or weight.codes.size // count > _MAX_DEPTH or not is_by_column:
        return []
    scale, bias = graph.constants.get(left.inputs[1]), (*layer.inputs, "")[2]
    is_per_tensor = all(graph.scalar(name) is not None for name in filter(None, left.inputs[1:]))
    types = {graph.dtype(x) for x in (*layer.inputs[:2], left.inputs[1], right.inputs[1])}
    if not scale or not is_per_tensor or types != {FLOAT32}:
        return []
    if is_depthwise(shape, layer.attributes.get("group", 1)):
        return []
    shift = graph.constants.get(bias)
    if bias and (not shift or shift.shape != (count,)):
        return []
    columns = (count, *[1] * (len(shape) - 2))
    sources, layers = sources_of([left, right, layer]), []

    def then(op_type: str, *inputs: str, **attributes: int) -> str:
        name = graph.new_value(f"{layer.name}/{op_type}", FLOAT32)
        layers.append(Layer(name, op_type, inputs, (name,), "", attributes, layer.opset, sources))
        return name

    def by_column(*factors: Constant) -> str:
        compute = functools.partial(_product_of, columns)
        constant = Constant.derive(("product", columns), columns, FLOAT32, compute, factors)
        return graph.add_constant(f"{layer.name}/factors", constant)

    sums = graph.new_value(f"{layer.name}/sums", INT32)
    inputs = left.inputs[0], right.inputs[0], *filter(None, left.inputs[2:])
    integers = dataclasses.replace(
        layer, op_type=f"{layer.op_type}Integer", inputs=inputs, outputs=(sums,), sources=sources
    )
    result = then("Mul", then("Cast", sums, to=TensorProto.FLOAT), by_column(scale, weight.scales))
    if shift:
        then("Add", result, by_column(shift))
    return [integers, *layers[:-1], dataclasses.replace(layers[-1], outputs=layer.outputs)]


def _product_of(shape: Shape, *factors: Array) -> Array:
    product = functools.reduce(np.multiply, map(np.ravel, factors))
    return np.broadcast_to(product, shape[:1]).reshape(shape)
