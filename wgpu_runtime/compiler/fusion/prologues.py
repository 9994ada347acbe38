"""Fuses formulas into the layers that read them, so that their results are never stored."""

import dataclasses
from types import MappingProxyType

import numpy as np

from wgpu_runtime.compiler.fragments import literal
from wgpu_runtime.compiler.fusion.elementwise import as_formula
from wgpu_runtime.compiler.fusion.products import is_1d_convolution
from wgpu_runtime.compiler.graph import Graph, UseDef, fused_layer, sources_of
from wgpu_runtime.dtypes import FLOAT32, INT64
from wgpu_runtime.graph import Layer, operator_name, reads_of
from wgpu_runtime.ops import FUSED, FUSIBLE, Formula

#: Those that read their input once.
_REDUCTIONS = (
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceMax", "ReduceMean", "ReduceMin"),
    *("ReduceProd", "ReduceSum", "ReduceSumSquare"),
)
#: A product computes these again for each tap and tile, and on its padding of zeros.
_RECTIFIERS = "LeakyRelu", "Relu"


def fuse_prologues(graph: Graph) -> None:
    use_def = UseDef(graph)
    replacements: dict[Layer, list[Layer]] = {}
    for layer in graph.layers:
        reader = layer.outputs and use_def.match_reader(layer.outputs[0], *_REDUCTIONS)
        is_reduced = reader and reader.inputs[0] == layer.outputs[0]
        if reader and is_reduced and (source := formula_layer(graph, use_def, layer)):
            replacements[reader] = [_reduction(graph, source, reader)]
        elif use_def.is_gpu(layer, *_RECTIFIERS):
            replacements |= _into_convolutions(graph, use_def, layer)
    graph.replace(replacements)


def formula_layer(graph: Graph, use_def: UseDef, layer: Layer) -> Layer | None:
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


def _into_convolutions(graph: Graph, use_def: UseDef, layer: Layer) -> dict[Layer, list[Layer]]:
    """For an activation whose input is needed again, as in a vocoder's residual blocks."""
    (source,), (result,) = layer.inputs, layer.outputs
    readers = use_def.readers[result]
    is_finite = np.isfinite(layer.attributes.get("alpha", 0))
    if use_def.is_output(result) or graph.dtype(result) != FLOAT32 or not is_finite:
        return {}
    if not all(use_def.is_gpu(x, "Conv") and _is_plain_product(graph, x, result) for x in readers):
        return {}
    prologue = Formula.over(layer.op_type, 1, **layer.attributes)
    return {
        conv: [
            dataclasses.replace(
                conv,
                inputs=(source, *conv.inputs[1:]),
                attributes=MappingProxyType({**conv.attributes, "prologue": prologue}),
                sources=sources_of([layer, conv]),
            )
        ]
        for conv in readers
    }


def _is_plain_product(graph: Graph, conv: Layer, name: str) -> bool:
    """Whether it reads `name` only as its images, and has no faster kernel than a product."""
    return is_1d_convolution(graph, conv) and name not in conv.inputs[1:]
