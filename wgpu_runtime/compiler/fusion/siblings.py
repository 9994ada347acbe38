"""Horizontal fusion: joins neighbouring layers of one kind, such as the appends to two caches."""

import dataclasses
from collections.abc import Collection, Hashable

from wgpu_runtime.compiler.graph import Graph, Placement, fused_layer
from wgpu_runtime.graph import Layer, reads_of
from wgpu_runtime.ops import MAX_SIBLINGS, OPERATORS, SIBLINGS
from wgpu_runtime.pytrees import key_of

_VIEWS = frozenset(
    {"Expand", "Gather", "Reshape", "ReshapedShape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
)


def fuse_siblings(graph: Graph) -> None:
    """A layer waits for siblings until its result is needed for more than a view or a shape."""
    layers: list[Layer] = []
    #: By kind: the layers that wait, and the views of their results.
    groups: dict[Hashable, tuple[list[Layer], list[Layer]]] = {}
    kind_of: dict[str, Hashable] = {}
    inputs = frozenset(graph.inputs)

    def close(kind: Hashable) -> None:
        members, views = groups.pop(kind)
        layers.extend([_fused(members) if len(members) > 1 else members[0], *views])
        for name in {name for layer in members + views for name in layer.outputs if name}:
            del kind_of[name]

    for layer in graph.layers:
        needed = list(dict.fromkeys(kind_of[x] for x in reads_of(layer) if x in kind_of))
        is_view = layer.op_type in _VIEWS or graph.placement(layer) is Placement.STATIC
        kind = needed.pop() if is_view and needed else _kind(graph, inputs, layer)
        for each in needed:
            close(each)
        if kind is None:
            layers.append(layer)
            continue
        members, views = groups.setdefault(kind, ([], []))
        (views if is_view else members).append(layer)
        kind_of.update((name, kind) for name in layer.outputs if name)
        if len(members) == MAX_SIBLINGS:
            close(kind)
    for kind in list(groups):
        close(kind)
    graph.layers = layers


def _kind(graph: Graph, inputs: Collection[str], layer: Layer) -> Hashable:
    """What siblings have in common, or None if the layer has none.

    Their tensors are all alive at once. So of Concats only those of an input count, and of gathers
    those with the same indices.
    """
    operator = layer.domain, layer.op_type
    if operator not in SIBLINGS or layer in graph.placements:
        return None
    if layer.op_type == "Concat" and layer.inputs[0] not in inputs:
        return None
    indices = layer.inputs[1] if layer.op_type == "GatherElements" else ""
    return operator, len(layer.inputs), key_of(dict(layer.attributes)), indices


def _fused(members: list[Layer]) -> Layer:
    first = members[0]
    operator = first.domain, first.op_type
    left_out = [""] * (OPERATORS[operator].arity - len(first.inputs))
    inputs = [name for layer in members for name in (*layer.inputs, *left_out)]
    return dataclasses.replace(
        fused_layer(SIBLINGS[operator], members, inputs, **first.attributes),
        name=" & ".join(layer.name for layer in members),
        outputs=tuple(layer.outputs[0] for layer in members),
    )
