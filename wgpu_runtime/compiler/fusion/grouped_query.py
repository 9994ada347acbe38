"""Grouped-query attention: skips the Expand and Reshape that repeat key and value heads."""

import dataclasses

from wgpu_runtime.compiler.graph import Graph, UseDef, fused_layer
from wgpu_runtime.compiler.placement import reads_only_shape
from wgpu_runtime.dtypes import FLOATS
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops import FUSED


def fuse_grouped_query(graph: Graph) -> None:
    use_def = UseDef(graph)
    replacements: dict[Layer, list[Layer]] = {}
    for layer in graph.layers:
        is_spelled_out = (layer.domain, layer.op_type) == (FUSED, "Attention")
        has_cache = any(layer.inputs[4:6] + layer.outputs[1:3])
        if not is_spelled_out and (not use_def.is_gpu(layer, "Attention") or has_cache):
            continue
        q, keys, values, *rest = layer.inputs
        turning = _transposition(use_def, keys) if is_spelled_out else []
        keys = turning[0].inputs[0] if turning else keys
        merges = [x for name in (keys, values) if (x := _repetition(graph, use_def, name))]
        if len(set(merges)) < 2 or is_spelled_out != bool(turning) or graph.dtype(q) not in FLOATS:
            continue
        reshapes = [*merges, *(x for x in turning if x.op_type == "Reshape")]
        inputs = q, *(x.inputs[0] for x in merges), *(x.inputs[1] for x in reshapes)
        allowzero = tuple(x.attributes.get("allowzero", 0) for x in reshapes)
        shared = fused_layer("SharedHeads", [*turning, *merges], inputs, allowzero=allowzero)
        outputs = tuple(graph.new_value(f"{name}/shared", name) for name in (keys, values))
        attention = dataclasses.replace(
            layer,
            op_type="GroupedAttention" if is_spelled_out else layer.op_type,
            inputs=(q, *outputs, *rest),
        )
        replacements[layer] = [dataclasses.replace(shared, outputs=outputs), attention]
        for x in merges:
            replacements[x] = [fused_layer("ReshapedShape", [x], x.inputs, **x.attributes)]
    graph.replace(replacements)


def _transposition(use_def: UseDef, name: str) -> list[Layer]:
    """The layers that swap the last two of four axes: one, or a Transpose between Reshapes."""
    if swap := use_def.match_producer(name, "Einsum"):
        return [swap] if swap.attributes["equation"] == "...ij->...ji" else []
    after = use_def.match_producer(name, "Reshape")
    turn = use_def.match_producer(after.inputs[0] if after else name, "Transpose")
    order = turn and tuple(turn.attributes.get("perm", ()))
    if turn and not after:
        return [turn] if order == (0, 1, 3, 2) else []
    before = turn and order == (0, 2, 1) and use_def.match_producer(turn.inputs[0], "Reshape")
    return [before, turn, after] if before and turn and after and before.inputs[1:] else []


def _repetition(graph: Graph, use_def: UseDef, name: str) -> Layer | None:
    """The Reshape of an Expand that produces `name`, if only one layer reads its elements."""
    readers = use_def.readers[name]
    merge = use_def.match_producer(name, "Reshape", readers=len(readers))
    is_private = sum(not reads_only_shape(x) for x in readers) == 1
    if not merge or not is_private or len(merge.inputs) != 2 or graph.dtype(name) not in FLOATS:
        return None
    is_read_once = all(x.inputs.count(name) == 1 for x in readers)
    return merge if is_read_once and use_def.match_producer(merge.inputs[0], "Expand") else None
