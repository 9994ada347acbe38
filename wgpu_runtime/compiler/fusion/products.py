"""Rewrites products with weights, so that fewer and larger kernels do the same work."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from wgpu_runtime.compiler.graph import Graph, UseDef, other_input, sources_of
from wgpu_runtime.compiler.placement import reads_only_shape
from wgpu_runtime.dtypes import FLOAT32, FLOATS, INT32, INT64, DType
from wgpu_runtime.graph import Constant, Layer, concatenated, operator_name
from wgpu_runtime.ops import FUSED, FUSIBLE
from wgpu_runtime.pytrees import key_of

#: Merged weights stay well within one buffer of any device.
MAX_MERGED_BYTES = 64 << 20
_MAX_DISTANCE = 16
_PACKED = "MatMulInteger", f"{FUSED}.QuantizedProduct"
#: For standard layers that are made beside a fused one.
_OPSET = 13
_PASSED_THROUGH = FUSIBLE | {
    *(
        "Concat",
        "Expand",
        "Reshape",
        "RotaryEmbedding",
        "Slice",
        "Squeeze",
        "Transpose",
        "Unsqueeze",
    )
}


def _layer(
    like: Layer, op_type: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any
) -> Layer:
    name = like.name if op_type == "MatMul" else f"{like.name}/{op_type}"
    opset = _OPSET if like.domain else like.opset
    details = "", MappingProxyType(attributes), opset, like.sources
    return Layer(name, op_type, tuple(inputs), tuple(outputs), *details)


def _integers(graph: Graph, hint: str, values: Sequence[int]) -> str:
    compute = functools.partial(np.array, values, INT64)
    constant = Constant.derive(("integers", *values), (len(values),), INT64, compute, ())
    return graph.add_constant(hint, constant)


def _matrix(graph: Graph, name: str) -> Constant | None:
    weight = graph.constants.get(name)
    return weight if weight and len(weight.shape) == 2 and weight.dtype in FLOATS else None


def is_1d_convolution(graph: Graph, layer: Layer) -> bool:
    """In one group, so that it has no faster kernel than a product."""
    is_conv = operator_name(layer) == "Conv" and layer.attributes.get("group", 1) == 1
    return is_conv and graph.rank(layer.inputs[1]) == 3


def reshape_before_gemm(graph: Graph) -> None:
    """Rewrite Gemm then Reshape as Reshape, MatMul and Add, so that an epilogue can fuse.

    Exporters flatten a tensor for Gemm and restore its shape afterwards.
    """
    use_def = UseDef(graph)
    replacements: dict[Layer, list[Layer]] = {}
    for gemm in graph.layers:
        if not use_def.is_gpu(gemm, "Gemm") or len(gemm.inputs) != 3:
            continue
        x, w, b = gemm.inputs
        plain = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}
        weight, bias = _matrix(graph, w), graph.constants.get(b)
        reshape = use_def.match_reader(gemm.outputs[0], "Reshape")
        shape = reshape and graph.constants.get(reshape.inputs[1])
        if not (weight and bias and reshape and shape and gemm.attributes.items() <= plain.items()):
            continue
        *rows, columns = shape.array().reshape(-1).tolist() or [0]
        if bias.shape != (columns,) or weight.shape[1] != columns or 0 in (*rows, *weight.shape):
            continue
        shaped, product = (graph.new_value(f"{gemm.name}/{n}", weight.dtype) for n in "xy")
        target = _integers(graph, f"{gemm.name}/shape", [*rows, weight.shape[0]])
        replacements[reshape] = [
            _layer(reshape, "Reshape", (x, target), (shaped,)),
            _layer(gemm, "MatMul", (shaped, w), (product,)),
            _layer(gemm, "Add", (product, b), reshape.outputs),
        ]
    graph.replace(replacements)


class _Projection(NamedTuple):
    #: The product, any scaling of its integer sums, and the addition of its bias if it has one.
    layers: list[Layer]
    weight: Constant
    width: int
    #: For integer sums: the name of the input's scale, and the weight's.
    input_scale: str = ""
    scale: Constant | None = None
    bias: Constant | None = None


def merge_projections(graph: Graph) -> None:
    """Merge products of one input with several weights (Q, K, V) into one, and a Split."""
    use_def = UseDef(graph)
    siblings = defaultdict(list)
    for layer in graph.layers:
        if layer not in graph.placements and (found := _projection(graph, use_def, layer)):
            # Merge only results that feed one layer: they are live together, so the peak stays.
            meeting: Hashable = _destination(use_def, found.layers[-1])
            kind: Hashable = found.weight.shape[0]
            shared = layer.op_type, layer.inputs[0], layer.inputs[2:3], found.input_scale
            if packed := layer.attributes.get("weight"):
                kind = packed.encoding, packed.shape[0], packed.dtype
            elif layer.op_type == "Conv":
                # Relative positions spread the attention of speech models over several layers. Its
                # projections are no wider than their input, so holding them costs little.
                meeting = None if found.width <= found.weight.shape[1] else meeting
                shared = "Conv", layer.inputs[0], (), ""
                kind = found.weight.shape[1:], key_of(dict(layer.attributes))
            siblings[shared, meeting, kind, found.weight.dtype].append(found)
    replacements: dict[Layer, list[Layer]] = {}
    for group in siblings.values():
        if len(group) > 1 and sum(each.weight.nbytes for each in group) <= MAX_MERGED_BYTES:
            replacements.update({layer: [] for each in group for layer in each.layers})
            replacements[group[0].layers[0]] = _merged(graph, group)
    graph.replace(replacements)


def _destination(use_def: UseDef, layer: Layer) -> Layer:
    """The first layer downstream that does more than rearrange or adjust the result."""
    for _ in range(_MAX_DISTANCE):
        readers = [x for x in use_def.readers[layer.outputs[0]] if not reads_only_shape(x)]
        layer = readers[-1] if readers else layer
        if layer.op_type not in _PASSED_THROUGH:
            break
    return layer


def _projection(graph: Graph, use_def: UseDef, product: Layer) -> _Projection | None:
    found = None
    if use_def.is_gpu(product, "MatMul"):
        weight = _matrix(graph, product.inputs[1])
        if weight and weight.shape[1] % 4 == 0:
            found = _Projection([product], weight, weight.shape[1])
    elif is_1d_convolution(graph, product):
        weight, bias = (graph.constants.get(x) for x in (*product.inputs, "")[1:3])
        has_bias = weight and bias and bias.shape == weight.shape[:1]
        if weight and has_bias and weight.shape[0] % 4 == 0 and weight.shape[2] == 1:
            found = _Projection([product], weight, weight.shape[0], bias=bias)
    elif operator_name(product) in _PACKED and (packed := product.attributes.get("weight")):
        if packed.shape[-1] % 4:
            return None
        whole = _Projection([product], graph.constants[product.inputs[1]], packed.shape[-1])
        if use_def.is_gpu(product, "MatMulInteger"):
            found = _with_scales(graph, use_def, whole)
        elif product.attributes.get("kind") == "MatMul" and not any(product.inputs[2:]):
            found = whole
    if found is None:
        return None
    add = use_def.match_reader(result := found.layers[-1].outputs[0], "Add")
    bias = graph.constants.get(other_input(add, result)) if add else None
    is_bias = bias and (bias.shape, bias.dtype) == ((found.width,), graph.dtype(result))
    if add and is_bias and product.op_type != "Conv":
        found, result = found._replace(layers=[*found.layers, add], bias=bias), add.outputs[0]
    # Merging would lose a fused epilogue, or add a copy of a graph output.
    has_more_work = any(reader.op_type in FUSIBLE for reader in use_def.readers[result])
    is_typed = graph.dtype(result) in FLOATS
    return None if has_more_work or use_def.is_output(result) or not is_typed else found


def _with_scales(graph: Graph, use_def: UseDef, found: _Projection) -> _Projection | None:
    """Match Cast(sums) * (the input's scale * the weight's), as dynamic quantisation writes it."""
    cast = use_def.match_reader(found.layers[0].outputs[0], "Cast")
    scaled = cast and use_def.match_reader(cast.outputs[0], "Mul")
    factor = cast and scaled and use_def.match_producer(other_input(scaled, cast.outputs[0]), "Mul")
    if not (cast and scaled and factor):
        return None
    name, weights = factor.inputs
    scale, source = graph.constants.get(weights), use_def.producers.get(name)
    if not scale or (scale.dtype, scale.shape) not in [
        (FLOAT32, x) for x in ((), (1,), (found.width,))
    ]:
        return None
    if graph.rank(name) != 0 or source is not use_def.producers.get(found.layers[0].inputs[0]):
        return None
    layers = [*found.layers, cast, factor, scaled]
    return found._replace(layers=layers, input_scale=name, scale=scale)


def _merged(graph: Graph, group: Sequence[_Projection]) -> list[Layer]:
    first, widths = group[0].layers[0], [each.width for each in group]
    like = dataclasses.replace(first, sources=sources_of([x for p in group for x in p.layers]))
    dtype, layers = graph.dtype(group[0].layers[-1].outputs[0]), []
    assert dtype is not None

    def joined(title: str, parts: Sequence[Constant], axis: int = 0) -> str:
        return graph.add_constant(f"{first.name}/{title}", concatenated(parts, axis))

    def then(op_type: str, title: str, *inputs: str, **attributes: Any) -> str:
        result = graph.new_value(f"{first.name}/{title}", dtype)
        layers.append(_layer(like, op_type, inputs, (result,), **attributes))
        return result

    attributes = dict(first.attributes)
    if packed := attributes.get("weight"):
        bound = max(each.layers[0].attributes["weight"].max_l1_norm for each in group)
        shape = packed.shape[0], sum(widths)
        attributes["weight"] = packed._replace(shape=shape, max_l1_norm=bound)
    is_conv = first.op_type == "Conv"
    weights = joined("weights", [each.weight for each in group], 0 if packed or is_conv else 1)
    biases = [each.bias or _zeros(each.width, dtype) for each in group]
    result = graph.new_value(f"{first.name}/products", INT32 if group[0].scale else dtype)
    third = [joined("biases", biases)] if is_conv else first.inputs[2:3]
    inputs, frozen = (first.inputs[0], weights, *third), MappingProxyType(attributes)
    layers.append(dataclasses.replace(like, inputs=inputs, outputs=(result,), attributes=frozen))
    if scales := [_by_column(each.scale, each.width) for each in group if each.scale]:
        factor = then("Mul", "factors", group[0].input_scale, joined("scales", scales))
        result = then("Mul", "scaled", then("Cast", "floats", result, to=TensorProto.FLOAT), factor)
    if any(each.bias for each in group) and not is_conv:
        result = then("Add", "sums", result, joined("biases", biases))
    outputs = [each.layers[-1].outputs[0] for each in group]
    axis = 1 if is_conv else -1
    return [*layers, _layer(like, "Split", (result,), outputs, axis=axis, split=tuple(widths))]


def _by_column(scale: Constant, width: int) -> Constant:
    repeat = functools.partial(np.broadcast_to, shape=(width,))
    return Constant.derive(("repeated", width), (width,), scale.dtype, repeat, [scale])


def _zeros(count: int, dtype: DType) -> Constant:
    compute = functools.partial(np.zeros, count, dtype)
    return Constant.derive(("zeros", count, dtype), (count,), dtype, compute, ())
