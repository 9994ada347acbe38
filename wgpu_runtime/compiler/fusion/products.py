"""Rewrites products with weights, so that fewer and larger kernels do the same work."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from wgpu_runtime.compiler.graph import Graph, UseDef, other_input, sources_of
from wgpu_runtime.compiler.placement import reads_only_shape
from wgpu_runtime.dtypes import FLOATS, INT64, Array, DType
from wgpu_runtime.graph import Constant, Layer, info_from_array
from wgpu_runtime.ops import FUSIBLE

#: Merged weights stay well within one buffer of any device.
_MAX_MERGED_BYTES = 64 << 20
_MAX_DISTANCE = 16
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
    details = "", MappingProxyType(attributes), like.opset, like.sources
    return Layer(name, op_type, tuple(inputs), tuple(outputs), *details)


def _new_value(graph: Graph, hint: str, dtype: DType) -> str:
    name = graph.fresh_name(hint)
    graph.types[name] = info_from_array(name, np.zeros((), dtype))
    graph.types[name].shape = None
    return name


def _integers(graph: Graph, hint: str, values: Sequence[int]) -> str:
    compute = functools.partial(np.array, values, INT64)
    constant = Constant.derive(("integers", *values), (len(values),), INT64, compute, ())
    return graph.add_constant(hint, constant)


def _matrix(graph: Graph, name: str) -> Constant | None:
    weight = graph.constants.get(name)
    return weight if weight and len(weight.shape) == 2 and weight.dtype in FLOATS else None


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
        shaped, product = (_new_value(graph, f"{gemm.name}/{n}", weight.dtype) for n in "xy")
        target = _integers(graph, f"{gemm.name}/shape", [*rows, weight.shape[0]])
        replacements[reshape] = [
            _layer(reshape, "Reshape", (x, target), (shaped,)),
            _layer(gemm, "MatMul", (shaped, w), (product,)),
            _layer(gemm, "Add", (product, b), reshape.outputs),
        ]
    graph.replace(replacements)


class _Projection(NamedTuple):
    #: The product, and the addition of its bias if it has one.
    layers: list[Layer]
    weight: Constant
    bias: Constant | None


def merge_projections(graph: Graph) -> None:
    """Merge products of one input with several weights (Q, K, V) into a MatMul and a Split."""
    use_def = UseDef(graph)
    siblings = defaultdict(list)
    for layer in graph.layers:
        if use_def.is_gpu(layer, "MatMul") and (found := _projection(graph, use_def, layer)):
            # Merge only results that feed one layer: they are live together, so the peak stays.
            meeting = _destination(use_def, found.layers[-1])
            siblings[layer.inputs[0], meeting, found.weight.shape[0], found.weight.dtype].append(
                found
            )
    replacements: dict[Layer, list[Layer]] = {}
    for group in siblings.values():
        if len(group) > 1 and sum(each.weight.nbytes for each in group) <= _MAX_MERGED_BYTES:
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
    weight, result = _matrix(graph, product.inputs[1]), product.outputs[0]
    if weight is None or weight.shape[1] % 4:
        return None
    add = use_def.match_reader(result, "Add")
    bias = add and graph.constants.get(other_input(add, result))
    found = _Projection([product], weight, None)
    if add and bias and (bias.shape, bias.dtype) == (weight.shape[1:], weight.dtype):
        found, result = _Projection([product, add], weight, bias), add.outputs[0]
    # Merging would lose a fused epilogue, or add a copy of a graph output.
    has_more_work = any(reader.op_type in FUSIBLE for reader in use_def.readers[result])
    return None if has_more_work or use_def.is_output(result) else found


def _merged(graph: Graph, group: Sequence[_Projection]) -> list[Layer]:
    first, (depth, _), dtype = group[0].layers[0], group[0].weight.shape, group[0].weight.dtype
    like = dataclasses.replace(first, sources=sources_of([x for p in group for x in p.layers]))
    widths = [each.weight.shape[1] for each in group]

    def side_by_side(parts: Sequence[Constant], *rows: int) -> str:
        merged = Constant.derive("side by side", (*rows, sum(widths)), dtype, _concatenate, parts)
        return graph.add_constant(f"{first.name}/{'weights' if rows else 'biases'}", merged)

    result = _new_value(graph, f"{first.name}/products", dtype)
    weights = side_by_side([each.weight for each in group], depth)
    layers = [_layer(like, "MatMul", (first.inputs[0], weights), (result,))]
    if any(each.bias for each in group):
        biases = [each.bias or _zeros(each.weight.shape[1], dtype) for each in group]
        inputs, result = (
            (result, side_by_side(biases)),
            _new_value(graph, f"{first.name}/sums", dtype),
        )
        layers.append(_layer(like, "Add", inputs, (result,)))
    outputs = [each.layers[-1].outputs[0] for each in group]
    return [*layers, _layer(like, "Split", (result,), outputs, axis=-1, split=tuple(widths))]


def _concatenate(*parts: Array) -> Array:
    return np.concatenate(parts, axis=-1)


def _zeros(count: int, dtype: DType) -> Constant:
    compute = functools.partial(np.zeros, count, dtype)
    return Constant.derive(("zeros", count, dtype), (count,), dtype, compute, ())
