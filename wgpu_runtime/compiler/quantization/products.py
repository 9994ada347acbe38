"""Makes products and embeddings read quantised and float16 weights with no float32 copy."""

import dataclasses
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from wgpu_runtime.compiler.graph import Graph, Placement, UseDef, fused_layer, sources_of
from wgpu_runtime.compiler.quantization.weights import (
    QuantizedConstant,
    as_integers,
    as_quantized,
    dequantized,
    from_n_bits,
    max_l1_norm,
    pack_weight,
)
from wgpu_runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOATS, INT8, SMALL_INTEGERS, UINT8
from wgpu_runtime.graph import Constant, Layer, has_rows_of, operator_name
from wgpu_runtime.ops import QuantizedWeight, is_depthwise

_SMALL_ELEMENTS = 1 << 14
#: The positions of each integer product's right factor and of its zero point.
_INTEGER_FACTORS = {
    "MatMulInteger": (1, 3),
    "ConvInteger": (1, 3),
    "QLinearMatMul": (3, 5),
    "QLinearConv": (3, 5),
    "com.microsoft.QGemm": (3, 5),
    "com.microsoft.MatMulIntegerToFloat": (1, 5),
    "com.microsoft.DynamicQuantizeMatMul": (1, 3),
}


def dequantize_vectors(graph: Graph) -> None:
    """Small quantised biases, gains and scalars, to save a dispatch in each run."""
    use_def = UseDef(graph)
    replacements: dict[Layer, list[Layer]] = {}
    for layer in graph.layers:
        if use_def.is_gpu(layer, "DequantizeLinear") and (vector := _vector(graph, layer)):
            graph.constants[layer.outputs[0]], replacements[layer] = vector, []
    graph.replace(replacements)


def keep_weights_quantized(graph: Graph) -> None:
    use_def = UseDef(graph)
    replacements: dict[Layer, list[Layer]] = {}
    for layer in graph.layers:
        new: Layer | None = None
        if graph.placement(layer) is not Placement.GPU:
            continue
        if use_def.is_gpu(layer, "MatMul", "Gemm", "Conv"):
            new = _product(graph, use_def, _with_plain_bias(graph, use_def, layer))
        elif use_def.is_gpu(layer, "Gather"):
            new = _embedding(graph, use_def, layer)
        elif operator_name(layer) == "com.microsoft.MatMulNBits":
            new = _n_bits(graph, layer)
        elif operator_name(layer) == "com.microsoft.GatherBlockQuantized":
            new = _tied_embedding(graph, use_def, layer) or _blocked_embedding(graph, layer)
        elif operator_name(layer) in _INTEGER_FACTORS:
            new = _integer_product(graph, layer, *_INTEGER_FACTORS[operator_name(layer)])
        replacements[layer] = [new or layer]
    graph.replace(replacements)


def _vector(graph: Graph, layer: Layer) -> Constant | None:
    weight = as_quantized(graph, layer)
    if not weight or weight.block or weight.codes.dtype.kind not in "iu":
        return None
    is_small = weight.codes.size <= _SMALL_ELEMENTS and len(weight.codes.shape) < 2
    return dequantized(weight) if is_small and weight.dtype == FLOAT32 else None


def _weight_behind(
    graph: Graph, use_def: UseDef, name: str
) -> tuple[QuantizedConstant, list[Layer]] | None:
    """The quantised weight behind `name`, and its DequantizeLinear and any Transpose."""
    parts = []
    layer = use_def.producers.get(name)
    if layer and use_def.is_gpu(layer, "Transpose") and graph.rank(name) == 2:
        if layer.attributes.get("perm", (1, 0)) != (1, 0):
            return None
        parts, layer = [layer], use_def.producers.get(layer.inputs[0])
    if (
        not layer
        or layer.op_type != "DequantizeLinear"
        or graph.placement(layer) is not Placement.GPU
    ):
        return None
    weight = as_quantized(graph, layer)
    return (weight, [layer, *parts]) if weight else None


def _with_input(layer: Layer, index: int, name: str, parts: Sequence[Layer] = ()) -> Layer:
    inputs = (*layer.inputs[:index], name, *layer.inputs[index + 1 :])
    return dataclasses.replace(layer, inputs=inputs, sources=sources_of([*parts, layer]))


def _with_plain(
    graph: Graph, layer: Layer, index: int, weight: QuantizedConstant, by: Layer
) -> Layer:
    if weight.block:
        return layer
    return _with_input(layer, index, graph.add_constant(by.outputs[0], dequantized(weight)), [by])


def _with_plain_bias(graph: Graph, use_def: UseDef, layer: Layer) -> Layer:
    """Dequantise the bias at compile time: it is int32, so it is no larger as a float."""
    found = _weight_behind(graph, use_def, layer.inputs[2]) if len(layer.inputs) > 2 else None
    if not found or len(found[1]) > 1 or found[0].codes.dtype.itemsize < 4:
        return layer
    return _with_plain(graph, layer, 2, found[0], found[1][0])


def _product(graph: Graph, use_def: UseDef, layer: Layer) -> Layer:
    found = _weight_behind(graph, use_def, layer.inputs[1])
    if not found:
        return _with_half_weight(graph, use_def, layer)
    weight, parts = found
    is_transposed = len(parts) > 1
    shape = weight.codes.shape[:: -1 if is_transposed else 1]
    if layer.op_type != "Conv":
        n_axis = int(is_transposed == bool(layer.attributes.get("transB")))
        panels = pack_weight(weight, n_axis) if len(shape) == 2 else None
    elif (groups := layer.attributes.get("group", 1)) < 1 or len(shape) < 3 or shape[0] % groups:
        return layer
    elif is_depthwise(shape, groups):
        # The depthwise kernel reads only floats, and its filters are small.
        return _with_plain(graph, layer, 1, weight, parts[0])
    else:
        panels = pack_weight(weight, 0)
    if not panels:
        return layer
    inputs = layer.inputs[0], graph.add_constant(parts[0].inputs[0], panels[1]), *layer.inputs[2:]
    details: dict[str, Any] = {
        "weight": QuantizedWeight(panels[0], shape, weight.dtype),
        **layer.attributes,
    }
    return fused_layer("QuantizedProduct", [*parts, layer], inputs, kind=layer.op_type, **details)


def _with_half_weight(graph: Graph, use_def: UseDef, layer: Layer) -> Layer:
    """Bypass a weight's Cast from float16 or bfloat16: the product kernels load any float type."""
    name = layer.inputs[1]
    cast = use_def.producers.get(name)
    if cast and use_def.is_gpu(cast, "Cast") and graph.dtype(name) == FLOAT32:
        if cast.inputs[0] in graph.constants and _is_half(graph.constants[cast.inputs[0]]):
            return _with_input(layer, 1, cast.inputs[0], [cast])
    elif (wide := graph.constants.get(name)) and wide.dtype == FLOAT32 and len(wide.parents) == 1:
        # Constant folding has already applied the Cast, so look at the constant's parent.
        (half,) = wide.parents
        if _is_half(half) and np.array_equal(half.array(), wide.array()):
            wide.forget()
            return _with_input(layer, 1, graph.add_constant(name, half))
    return layer


def _is_half(constant: Constant) -> bool:
    return constant.dtype in (FLOAT16, BFLOAT16)


def _embedding(graph: Graph, use_def: UseDef, layer: Layer) -> Layer | None:
    found = _weight_behind(graph, use_def, layer.inputs[0])
    if (
        not found
        or len(found[0].codes.shape) != 2
        or layer.attributes.get("axis", 0) not in (0, -2)
    ):
        return None
    weight, parts = found
    n_axis = len(parts) - 1
    if not (panels := pack_weight(weight, n_axis)):
        return None
    inputs = graph.add_constant(parts[0].inputs[0], panels[1]), layer.inputs[1]
    table = QuantizedWeight(panels[0], weight.codes.shape[:: -1 if n_axis else 1], weight.dtype)
    return fused_layer("QuantizedGather", [*parts, layer], inputs, weight=table)


def _tied_embedding(graph: Graph, use_def: UseDef, layer: Layer) -> Layer | None:
    """A GatherBlockQuantized in the weight of a MatMulNBits reads that layer's panels."""
    table, indices, *parameters = layer.inputs
    codes, own = graph.constants.get(table), layer.attributes
    is_by_row = (own.get("gather_axis", 0), own.get("quantize_axis", 1)) in ((0, 1), (0, -1))
    for product in use_def.readers[parameters[0]] if codes and is_by_row else ():
        if operator_name(product) != "com.microsoft.MatMulNBits":
            continue
        weight, bits = from_n_bits(graph, product), product.attributes.get("bits", 4)
        if not codes or not weight or list(filter(None, product.inputs[2:4])) != parameters:
            continue
        (n, k), stored = weight.codes.shape, graph.constants[product.inputs[1]]
        form = codes.dtype, codes.shape, own.get("bits", 4), own.get("block_size", 128)
        if (
            form == (UINT8, (n, k * bits / 8), bits, weight.block)
            and has_rows_of(codes, 0, stored)
            and (panels := pack_weight(weight, 0))
        ):
            inputs = graph.add_constant(table, panels[1]), indices
            tied = QuantizedWeight(panels[0], (n, k), weight.dtype)
            return fused_layer("QuantizedGather", [layer], inputs, weight=tied)
    return None


def _blocked_embedding(graph: Graph, layer: Layer) -> Layer | None:
    """Pack the table of a GatherBlockQuantized, whose 4-bit codes would take a byte each.

    A uint8 table is packed already, and is left alone.
    """
    parts = [graph.constants.get(name) for name in (layer.inputs[0], *layer.inputs[2:])]
    codes, scales, zeros = (*parts, None, None)[:3]
    axes = layer.attributes.get("gather_axis", 0), layer.attributes.get("quantize_axis", 1)
    if not codes or not scales or None in parts or codes.dtype not in SMALL_INTEGERS:
        return None
    weight = QuantizedConstant(
        codes, scales, zeros, 1, layer.attributes.get("block_size", 128), scales.dtype
    )
    is_table = len(codes.shape) == 2 and axes in ((0, 1), (0, -1)) and scales.dtype in FLOATS
    if not is_table or not (panels := pack_weight(weight, 0)):
        return None
    inputs = graph.add_constant(layer.inputs[0], panels[1]), layer.inputs[1]
    table = QuantizedWeight(panels[0], codes.shape, weight.dtype)
    return fused_layer("QuantizedGather", [layer], inputs, weight=table)


def _n_bits(graph: Graph, layer: Layer) -> Layer | None:
    weight = from_n_bits(graph, layer)
    if not weight or not (panels := pack_weight(weight, 0)):
        return None
    inputs = layer.inputs[0], graph.add_constant(layer.inputs[1], panels[1]), *layer.inputs[5:]
    matrix = QuantizedWeight(panels[0], weight.codes.shape[::-1], weight.dtype)
    return fused_layer("QuantizedProduct", [layer], inputs, kind="MatMul", weight=matrix)


def _integer_product(graph: Graph, layer: Layer, at: int, zero_at: int) -> Layer | None:
    name, zero_name = ((*layer.inputs, *[""] * zero_at)[index] for index in (at, zero_at))
    codes, zeros = graph.constants.get(name), graph.constants.get(zero_name)
    if not codes or codes.dtype not in (INT8, UINT8) or (zero_name and not zeros):
        return None
    shape, n_axis = codes.shape, 1
    if "Conv" in layer.op_type:
        n_axis, groups = 0, layer.attributes.get("group", 1)
        if groups < 1 or len(shape) < 3 or shape[0] % groups or is_depthwise(shape, groups):
            return None
    elif len(shape) != 2:
        return None
    elif layer.attributes.get("transB"):
        shape, n_axis = shape[::-1], 0
    weight = as_integers(codes, zeros, n_axis)
    # Packed dot products read 16 codes at a time, all of one tap.
    in_words = codes.shape[1 - n_axis] % 16 == 0
    if not (panels := pack_weight(weight, n_axis, wants_sums=in_words)):
        return None
    layer = _with_input(layer, at, graph.add_constant(name, panels[1]))
    attributes = {
        **layer.attributes,
        "weight": QuantizedWeight(panels[0], shape, FLOAT32, max_l1_norm(weight)),
    }
    return dataclasses.replace(layer, attributes=MappingProxyType(attributes))
