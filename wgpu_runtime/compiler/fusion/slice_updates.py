"""Fuses the Pad and Where layers of a slice assignment, so that only the slice is written."""

import numpy as np

from wgpu_runtime.compiler.graph import Graph, UseDef, fused_layer
from wgpu_runtime.dtypes import BOOL
from wgpu_runtime.graph import Layer


def fuse_slice_updates(graph: Graph) -> None:
    use_def = UseDef(graph)
    found = (
        _slice_update(graph, use_def, layer)
        for layer in graph.layers
        if use_def.is_gpu(layer, "Pad")
    )
    graph.replace(dict(filter(None, found)))


def _slice_update(
    graph: Graph, use_def: UseDef, padding: Layer
) -> tuple[Layer, list[Layer]] | None:
    """Match a Pad followed by Wheres that replace exactly its padding with another tensor."""
    if len(padding.inputs) != 2 or padding.attributes or padding.inputs[1] not in graph.constants:
        return None
    pads = graph.constants[padding.inputs[1]].array()
    if pads.ndim != 1 or pads.size % 2 or (pads < 0).any():
        return None
    # A mask's rank tells its axis, since it broadcasts from the end.
    ends = pads.reshape(2, -1).T[::-1].tolist()
    pending = {rank: pair for rank, pair in enumerate(ends, 1) if any(pair)}
    chain = [padding]
    while pending:
        choice = use_def.match_reader(chain[-1].outputs[0], "Where")
        mask = choice and graph.constants.get(choice.inputs[0])
        if not (choice and mask) or mask.dtype != BOOL or len(mask.shape) not in pending:
            return None
        before, after = pending.pop(len(mask.shape))
        positions = np.arange(mask.size).reshape(-1, *[1] * (len(mask.shape) - 1))
        inside = (positions >= before) & (positions < mask.size - after)
        other = (chain[1] if len(chain) > 1 else choice).inputs[2]
        is_chosen = choice.inputs[1:] == (chain[-1].outputs[0], other) and other != choice.inputs[1]
        if not (is_chosen and np.array_equal(mask.array(), inside)):
            return None
        chain.append(choice)
    if len(chain) == 1:
        return None
    inputs = [chain[1].inputs[2], *padding.inputs, *(choice.inputs[0] for choice in chain[1:])]
    return chain[-1], [fused_layer("Paste", chain, inputs)]
