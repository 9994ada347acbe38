"""Removes the layers that change nothing, which would hide patterns from fusion."""

import dataclasses

from wgpu_runtime.compiler.graph import Graph, Placement, UseDef
from wgpu_runtime.dtypes import COMPUTABLE
from wgpu_runtime.graph import Layer


def skip_identities(graph: Graph) -> None:
    """Bypass Identity and no-op Cast layers. PyTorch writes a Cast for every `x.to(dtype)`."""
    use_def = UseDef(graph)
    origins: dict[str, str] = {}
    for index, layer in enumerate(graph.layers):
        if not origins.keys().isdisjoint(layer.inputs):
            inputs = tuple(origins.get(name, name) for name in layer.inputs)
            graph.layers[index] = dataclasses.replace(layer, inputs=inputs)
        if use_def.is_gpu(layer, "Cast", "Identity") and _can_skip(graph, use_def, layer):
            origins[layer.outputs[0]] = graph.layers[index].inputs[0]


def _can_skip(graph: Graph, use_def: UseDef, layer: Layer) -> bool:
    source, result = layer.inputs[0], layer.outputs[0]
    is_same = graph.dtype(source) in COMPUTABLE and graph.dtype(source) == graph.dtype(result)
    # Host and control layers are keys of the graph's tables, so they cannot be replaced by copies.
    has_plain_readers = all(
        graph.placement(reader) is Placement.GPU and not graph.control(reader)
        for reader in use_def.readers[result]
    )
    return is_same and has_plain_readers and not use_def.is_output(result)
