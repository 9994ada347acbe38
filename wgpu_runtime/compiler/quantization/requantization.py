"""Fuses an activation's QuantizeLinear or DequantizeLinear into the layer that produces it."""

import dataclasses
from types import MappingProxyType

from wgpu_runtime.compiler.graph import Graph, Placement, UseDef, fused_layer, sources_of
from wgpu_runtime.dtypes import FLOAT32, UINT8
from wgpu_runtime.graph import Layer, reads_of
from wgpu_runtime.ops import (
    FUSED,
    FUSIBLE,
    IDENTITY,
    Formula,
    Input,
    Scalar,
    find_operator,
    named_type,
)

#: A longer formula would overflow a dispatch's uniforms.
_MAX_INSTRUCTIONS = 28


def fuse_requantization(graph: Graph) -> None:
    use_def = UseDef(graph)
    replacements: dict[Layer, list[Layer]] = {}
    for layer in graph.layers:
        if not (formula := _as_formula(graph, use_def, layer)):
            continue
        name = layer.inputs[0]
        source = use_def.producers.get(name)
        joined = None
        if source and len(use_def.readers[name]) == 1 and not use_def.is_output(name):
            is_on_gpu = graph.placement(source) is Placement.GPU
            joined = (
                _joined(replacements.get(source, [source])[0], formula, layer)
                if is_on_gpu
                else None
            )
        replacements[layer] = [
            joined or fused_layer("Elementwise", [layer], [name], formula=formula)
        ]
    graph.replace(replacements)


def _as_formula(graph: Graph, use_def: UseDef, layer: Layer) -> Formula | None:
    """The layer as a formula, if its float32 scale and its zero point are constant scalars."""
    if not use_def.is_gpu(layer, "QuantizeLinear", "DequantizeLinear"):
        return None
    values = [value for name in layer.inputs[1:] if (value := graph.scalar(name)) is not None]
    if len(values) < len(layer.inputs) - 1 or values[0].dtype != FLOAT32:
        return None
    if layer.attributes.get("precision") or not layer.attributes.get("saturate", 1):
        return None
    op_type = layer.op_type.removesuffix("Linear")
    usual = FLOAT32 if op_type == "Dequantize" else values[1].dtype if values[1:] else UINT8
    if named_type(layer.attributes.get("output_dtype", 0), usual) != usual:
        return None
    scalars = (Scalar(value.tobytes(), value.dtype) for value in values)
    return Formula.of(op_type, Input(0), *scalars, to=usual)


def _joined(source: Layer, formula: Formula, layer: Layer) -> Layer | None:
    operator = find_operator(source)
    if (
        source.domain == ""
        and source.op_type in FUSIBLE
        and len(reads_of(source)) == len(source.inputs) <= 2
    ):
        own = Formula.of(
            source.op_type, *map(Input, range(len(source.inputs))), **source.attributes
        )
        return fused_layer("Elementwise", [source, layer], source.inputs, formula=own.then(formula))
    if (source.domain, source.op_type) == (FUSED, "Elementwise"):
        key = "formula"
    elif operator and operator.takes_epilogue and len(source.outputs) == 1:
        key = "epilogue"
    else:
        return None
    whole = source.attributes.get(key, IDENTITY).then(formula)
    if len(whole.instructions) > _MAX_INSTRUCTIONS:
        return None
    attributes = MappingProxyType({**source.attributes, key: whole})
    sources = sources_of([source, layer])
    return dataclasses.replace(
        source, outputs=layer.outputs, attributes=attributes, sources=sources
    )
