"""Fuses formulas into the layers that read them, so that their results are never stored."""

import numpy as np

from wgpu_runtime.compiler.fragments import literal
from wgpu_runtime.compiler.fusion.elementwise import as_formula
from wgpu_runtime.compiler.graph import Graph, UseDef, fused_layer
from wgpu_runtime.dtypes import INT64
from wgpu_runtime.graph import Layer, operator_name, reads_of
from wgpu_runtime.ops import FUSED, FUSIBLE

#: Those that read their input once.
_REDUCTIONS = (
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceMax", "ReduceMean", "ReduceMin"),
    *("ReduceProd", "ReduceSum", "ReduceSumSquare"),
)


def fuse_prologues(graph: Graph) -> None:
    use_def = UseDef(graph)
    replacements: dict[Layer, list[Layer]] = {}
    for layer in graph.layers:
        reader = layer.outputs and use_def.match_reader(layer.outputs[0], *_REDUCTIONS)
        source = reader and reader.inputs[0] == layer.outputs[0] and _formula(graph, use_def, layer)
        if reader and source:
            replacements[reader] = [_reduction(graph, source, reader)]
    graph.replace(replacements)


def _formula(graph: Graph, use_def: UseDef, layer: Layer) -> Layer | None:
    """The layer as a fused formula that has inputs, if it is elementwise."""
    if use_def.is_gpu(layer, *FUSIBLE) and None not in map(graph.dtype, reads_of(layer)):
        layer = as_formula(graph, layer) or layer
    return layer if operator_name(layer) == f"{FUSED}.Elementwise" and layer.inputs else None


def _reduction(graph: Graph, source: Layer, reader: Layer) -> Layer:
    attributes, (_, axes) = dict(reader.attributes), (*reader.inputs, "")[:2]
    if "axes" in attributes:
        given = literal(np.array(attributes.pop("axes"), INT64))
        axes = graph.add_constant(f"{reader.name}/axes", given)
    attributes |= {"kind": reader.op_type, "formula": source.attributes["formula"]}
    return fused_layer("Reduce", [source, reader], (axes, *source.inputs), **attributes)
