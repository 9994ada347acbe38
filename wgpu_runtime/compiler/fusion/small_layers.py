"""Saves the dispatches of the fills, lookups, pads and residual sums that exporters scatter."""

import dataclasses
import functools
from collections.abc import Sequence
from types import MappingProxyType

import numpy as np

from wgpu_runtime.compiler.graph import Graph, UseDef, fused_layer, sources_of
from wgpu_runtime.dtypes import FLOAT32, INT32, INT64
from wgpu_runtime.graph import Constant, Layer, operator_name, renamed_info

_ARITHMETIC = "Add", "Sub", "Mul", "Div"
_SKIP_NORMS = {
    "com.microsoft.SkipLayerNormalization": True,
    "com.microsoft.SkipSimplifiedLayerNormalization": False,
}


def simplify_small_layers(graph: Graph) -> None:
    use_def = UseDef(graph)
    rewrites = _fill, _without_fill, _single_index, _padded_convolution, _skip_norm
    graph.replace(
        {
            layer: new
            for layer in graph.layers
            if layer not in graph.placements
            for rewrite in rewrites
            if (new := rewrite(graph, use_def, layer))
        }
    )


def _fill_value(graph: Graph, fill: Layer) -> str:
    value = fill.attributes.get("value", np.zeros(1, FLOAT32)).reshape(())
    key = "scalar", value.dtype, value.tobytes()
    constant = Constant(key, (), value.dtype, functools.partial(np.asarray, value))
    return graph.add_constant(f"{fill.name}/value", constant)


def _fill(graph: Graph, use_def: UseDef, layer: Layer) -> Sequence[Layer]:
    """ConstantOfShape as a view of one element, which is uploaded with the weights."""
    if not use_def.is_gpu(layer, "ConstantOfShape"):
        return []
    return [fused_layer("ConstantOfShape", [layer], (_fill_value(graph, layer), *layer.inputs))]


def _without_fill(graph: Graph, use_def: UseDef, layer: Layer) -> Sequence[Layer]:
    """`x + zeros_like(x)` takes a scalar. Nothing then reads x for its shape, so it can fuse."""
    for at in (0, 1) if use_def.is_gpu(layer, *_ARITHMETIC) else ():
        fill = use_def.match_producer(layer.inputs[at], "ConstantOfShape")
        shape = fill and use_def.producers.get(fill.inputs[0])
        is_whole_shape = shape and operator_name(shape) == "Shape" and not shape.attributes
        if fill and shape and is_whole_shape and shape.inputs[0] == layer.inputs[1 - at]:
            inputs = (_fill_value(graph, fill), shape.inputs[0])[:: -1 if at else 1]
            return [dataclasses.replace(layer, inputs=inputs, sources=sources_of([fill, layer]))]
    return []


def _single_index(graph: Graph, use_def: UseDef, layer: Layer) -> Sequence[Layer]:
    """A Gather at one position that the host knows is a view. In a loop, that would replan."""
    if not use_def.is_gpu(layer, "Gather") or graph.rank(index := layer.inputs[1]) != 0:
        return []
    is_from_shapes = graph.is_static(index) and use_def.producers.get(index) in graph.placements
    is_known = index in graph.constants or (is_from_shapes and not graph.declared_outputs)
    if not is_known or graph.dtype(index) not in (INT32, INT64):
        return []
    return [dataclasses.replace(layer, inputs=(*layer.inputs, index))]


def _padded_convolution(graph: Graph, use_def: UseDef, conv: Layer) -> Sequence[Layer]:
    pad = use_def.is_gpu(conv, "Conv") and use_def.match_producer(conv.inputs[0], "Pad")
    if not pad or conv.attributes.get("auto_pad", "NOTSET") != "NOTSET" or any(pad.inputs[3:]):
        return []
    _, amounts, value = (*pad.inputs, "", "")[:3]
    is_zero = not value or graph.scalar(value) == 0
    if (
        amounts not in graph.constants
        or not is_zero
        or pad.attributes.get("mode") not in (None, "constant")
    ):
        return []
    rank, added = graph.rank(conv.inputs[1]) or 0, graph.constants[amounts].array()
    own = np.array(conv.attributes.get("pads", [0] * 2 * (rank - 2)))
    if rank < 3 or added.shape != (2 * rank,) or own.shape != (2 * rank - 4,):
        return []
    added = added.reshape(2, rank)
    if added[:, :2].any() or min(added.min(), own.min()) < 0:
        return []
    attributes = {**conv.attributes, "pads": tuple((own + added[:, 2:].ravel()).tolist())}
    inputs, sources = (pad.inputs[0], *conv.inputs[1:]), sources_of([pad, conv])
    return [
        dataclasses.replace(
            conv, inputs=inputs, attributes=MappingProxyType(attributes), sources=sources
        )
    ]


def _skip_norm(graph: Graph, use_def: UseDef, layer: Layer) -> Sequence[Layer]:
    """A sum and a norm, so that the sum can be the epilogue of the product before it."""
    centered = _SKIP_NORMS.get(operator_name(layer))
    if centered is None or not layer.outputs[0] or any(layer.outputs[1:3]):
        return []
    x, skip, scale, *rest = layer.inputs
    shift, bias = (*rest, "", "")[:2] if centered else ("", *rest, "")[:2]
    shapes = (graph.type_of(name).shape for name in (x, skip))
    ones = {tuple(dim == 1 for dim in shape) for shape in shapes if shape is not None}
    if graph.dtype(x) is None or len(ones) > 1:
        return []  # A Sum would broadcast x too, where this operator refuses.
    total = (*layer.outputs[3:], "")[0] or graph.fresh_name(f"{layer.name}/sum")
    graph.types[total] = renamed_info(graph.type_of(x), total)
    terms = tuple(filter(None, (x, skip, bias)))
    add = Layer(f"{layer.name}/Sum", "Sum", terms, (total,), opset=13, sources=layer.sources)
    details = {"axes": (-1,), "epsilon": layer.attributes.get("epsilon", 1e-12)}
    norm = fused_layer(
        "Normalization", [layer], (total, scale, shift), centered=centered, **details
    )
    return [add, dataclasses.replace(norm, outputs=layer.outputs[:1])]
