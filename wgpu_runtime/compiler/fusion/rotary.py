"""Fuses the decomposed rotary embeddings that exporters write into one layer each."""

import numpy as np

from wgpu_runtime.compiler.fragments import literal
from wgpu_runtime.compiler.graph import Graph, UseDef, fused_layer, other_input
from wgpu_runtime.dtypes import FLOATS, DType
from wgpu_runtime.graph import Layer


def fuse_rotary_embeddings(graph: Graph) -> None:
    """x * cos + Concat(-high, low) * sin, where `low` and `high` are the halves of x."""
    use_def = UseDef(graph)
    replacements: dict[Layer, list[Layer]] = {}
    signs: dict[DType | None, str] = {}
    for join in graph.layers:
        if not use_def.is_gpu(join, "Concat") or len(join.inputs) != 2:
            continue
        negation = use_def.match_producer(join.inputs[0], "Neg")
        turned = use_def.match_reader(join.outputs[0], "Mul")
        total = turned and use_def.match_reader(turned.outputs[0], "Add")
        kept = (
            turned
            and total
            and use_def.match_producer(other_input(total, turned.outputs[0]), "Mul")
        )
        if not (negation and turned and total and kept):
            continue
        high, low = (_plain_slice(graph, use_def, x) for x in (negation.inputs[0], join.inputs[1]))
        if not high or not low or (x := high.inputs[0]) != low.inputs[0] or x not in kept.inputs:
            continue
        factors = x, other_input(kept, x), other_input(turned, join.outputs[0])
        if {graph.dtype(name) for name in factors} <= FLOATS:
            parts = high, low, negation, join, turned, kept, total
            if (dtype := graph.dtype(x)) not in signs:
                signs[dtype] = graph.add_constant("signs", literal(np.array([[-1], [1]], dtype)))
            inputs = *factors, *high.inputs[1:4], *low.inputs[1:4], signs[dtype]
            axis = join.attributes["axis"]
            replacements[total] = [fused_layer("Rotation", parts, inputs, axis=axis)]
    graph.replace(replacements)


def _plain_slice(graph: Graph, use_def: UseDef, name: str) -> Layer | None:
    """The Slice that makes `name`, if it names its axes and takes steps of 1."""
    layer = use_def.match_producer(name, "Slice")
    if not layer or len(layer.inputs) < 4 or not layer.inputs[3]:
        return None
    return layer if all(graph.scalar(step) == 1 for step in layer.inputs[4:] if step) else None
