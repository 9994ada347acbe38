"""Chooses the order of layers that keeps the least memory alive."""

import math
from collections.abc import Mapping, Sequence

from wgpu_runtime.compiler.graph import Graph, Placement, UseDef
from wgpu_runtime.graph import Layer, guess_shape, reads_of
from wgpu_runtime.memory import Request, live_bytes

#: Shapes are not known yet, so each open dimension is taken to be this long.
_OPEN_DIMENSION = 64


def order_for_memory(graph: Graph) -> None:
    """Try depth-first orders, which finish one branch before they start another."""
    if any(graph.placement(layer) is Placement.HOST for layer in graph.layers):
        return  # Moving these could add round trips to the host.
    use_def = UseDef(graph)
    sizes = {name: _estimated_bytes(graph, name) for name in use_def.producers}
    orders = [graph.layers, *(_depth_first(graph, use_def, step) for step in (1, -1))]
    graph.layers = min(orders, key=lambda order: _peak(graph, order, sizes))


def _estimated_bytes(graph: Graph, name: str) -> int:
    info = graph.types.get(name)
    if info is None or info.dtype is None:
        return 0
    shape = guess_shape(info, _OPEN_DIMENSION)
    return math.prod((_OPEN_DIMENSION,) * 3 if shape is None else shape) * info.dtype.itemsize


def _depth_first(graph: Graph, use_def: UseDef, step: int) -> list[Layer]:
    """A post-order from the outputs. `step`, 1 or -1, is the order of visiting inputs."""
    order: dict[Layer, None] = {}
    stack = [
        (use_def.producers[name], False) for name in graph.outputs if name in use_def.producers
    ]
    while stack:
        layer, is_ready = stack.pop()
        if is_ready:
            order[layer] = None
        elif layer not in order:
            stack.append((layer, True))
            reads = reads_of(layer)[::step]
            stack += [
                (use_def.producers[name], False) for name in reads if name in use_def.producers
            ]
    return list(order)


def _peak(graph: Graph, order: Sequence[Layer], sizes: Mapping[str, int]) -> int:
    last = {name: index for index, layer in enumerate(order) for name in reads_of(layer)}
    last.update(dict.fromkeys(graph.outputs, len(order) - 1))
    requests = [
        Request(sizes[name], index, last.get(name, index))
        for index, layer in enumerate(order)
        for name in filter(None, layer.outputs)
    ]
    return max(live_bytes(requests), default=0)
