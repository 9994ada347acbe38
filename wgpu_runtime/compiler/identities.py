"""Removes the layers that change nothing, which would hide patterns from fusion."""

import dataclasses
from collections.abc import Hashable

from wgpu_runtime.compiler.graph import Graph, Placement, UseDef
from wgpu_runtime.compiler.placement import reads_only_shape
from wgpu_runtime.dtypes import COMPUTABLE
from wgpu_runtime.ops import FUSIBLE
from wgpu_runtime.pytrees import key_of


def skip_identities(graph: Graph) -> None:
    """Bypass Identity and no-op Cast layers, and the repeats of some others.

    PyTorch writes a Cast for every `x.to(dtype)`, a NonZero, which reads back, for every `x[mask]`,
    and the same tables of positions for every block. Sharing activations would keep them alive.
    """
    use_def = UseDef(graph)
    origins: dict[str, str] = {}
    firsts: dict[Hashable, str] = {}
    for index, layer in enumerate(graph.layers):
        if not origins.keys().isdisjoint(layer.inputs):
            inputs = tuple(origins.get(name, name) for name in layer.inputs)
            graph.layers[index] = dataclasses.replace(layer, inputs=inputs)
            if layer in graph.placements:
                graph.placements[graph.layers[index]] = graph.placements[layer]
        inputs, result = graph.layers[index].inputs, layer.outputs[0]
        is_table = result in graph.static and use_def.is_gpu(layer, *FUSIBLE)
        if use_def.is_gpu(layer, "Cast", "Identity"):
            source = inputs[0]
        elif is_table or use_def.is_gpu(layer, "NonZero"):
            key = layer.op_type, layer.opset, inputs, key_of(dict(layer.attributes))
            source = firsts.setdefault(key, result)
        else:
            continue
        if source != result and _can_replace(graph, use_def, result, source):
            origins[result] = source


def _can_replace(graph: Graph, use_def: UseDef, result: str, source: str) -> bool:
    is_same = graph.dtype(source) in COMPUTABLE and graph.dtype(source) == graph.dtype(result)
    # Other host layers and control layers are keys of more tables, so they cannot be copied.
    has_plain_readers = all(
        (graph.placement(reader) is Placement.GPU and not graph.control(reader))
        or (graph.placement(reader) is Placement.STATIC and reads_only_shape(reader))
        for reader in use_def.readers[result]
    )
    return is_same and has_plain_readers and not use_def.is_output(result)
