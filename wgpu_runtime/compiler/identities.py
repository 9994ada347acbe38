"""Removes the layers that change nothing, which would hide patterns from fusion."""

import dataclasses
from collections.abc import Callable, Hashable

import numpy as np

from wgpu_runtime.compiler.graph import Graph, Placement, UseDef
from wgpu_runtime.compiler.placement import reads_only_shape
from wgpu_runtime.dtypes import COMPUTABLE, INT64
from wgpu_runtime.graph import Layer, operator_name
from wgpu_runtime.ops import FUSIBLE
from wgpu_runtime.pytrees import key_of

_SHAPED_LIKE_FIRST_INPUT = "Clip", "Identity", "ScatterElements", "ScatterND"


def skip_identities(graph: Graph) -> None:
    """Bypass Identity and no-op Cast, Expand and Slice layers, and the repeats of some others.

    PyTorch writes a Cast for every `x.to(dtype)`, a NonZero, which reads back, for every `x[mask]`,
    and the same tables of positions for every block. Sharing activations would keep them alive.
    """
    use_def = UseDef(graph)
    like = _same_shapes(graph)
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
        keeps_shape = use_def.is_gpu(layer, "Expand") and like(result) == like(layer.inputs[0])
        if (
            keeps_shape
            or _takes_all(graph, use_def, layer)
            or use_def.is_gpu(layer, "Cast", "Identity")
        ):
            source = inputs[0]
        elif is_table or use_def.is_gpu(layer, "NonZero"):
            key = layer.op_type, layer.opset, inputs, key_of(dict(layer.attributes))
            source = firsts.setdefault(key, result)
        else:
            continue
        if source != result and _can_replace(graph, use_def, result, source):
            origins[result] = source


def _takes_all(graph: Graph, use_def: UseDef, layer: Layer) -> bool:
    """Whether it is what `x[:]` exports as."""
    if not use_def.is_gpu(layer, "Slice") or len(layer.inputs) != 5:
        return False
    start, end, axis, step = map(graph.scalar, layer.inputs[1:])
    is_axis = axis is not None and 0 <= axis < (graph.rank(layer.inputs[0]) or 0)
    return bool(is_axis and start == 0 and step == 1 and end == np.iinfo(INT64).max)


def _same_shapes(graph: Graph) -> Callable[[str], str]:
    """Gives for each value the first one that is known to have its shape in every run."""
    firsts: dict[str, str] = {}
    #: For the results of Shape layers.
    measured: dict[str, str] = {}
    for layer in graph.layers:
        kind, inputs = operator_name(layer), [firsts.get(x, x) for x in layer.inputs if x]
        if kind == "Shape" and not layer.attributes:
            measured[layer.outputs[0]] = inputs[0]
        elif kind in _SHAPED_LIKE_FIRST_INPUT:
            firsts[layer.outputs[0]] = inputs[0]
        elif kind in FUSIBLE or kind in ("ConstantOfShape", "Expand"):
            if kind not in FUSIBLE:
                inputs[-1] = measured.get(layer.inputs[-1], layer.outputs[0])
            if len(broadcast := {x for x in inputs if graph.rank(x) != 0}) == 1:
                firsts[layer.outputs[0]] = broadcast.pop()
    return lambda name: firsts.get(name, name)


def _can_replace(graph: Graph, use_def: UseDef, result: str, source: str) -> bool:
    is_same = graph.dtype(source) in COMPUTABLE and graph.dtype(source) == graph.dtype(result)
    # Other host layers and control layers are keys of more tables, so they cannot be copied.
    has_plain_readers = all(
        (graph.placement(reader) is Placement.GPU and not graph.control(reader))
        or (graph.placement(reader) is Placement.STATIC and reads_only_shape(reader))
        for reader in use_def.readers[result]
    )
    return is_same and has_plain_readers and not use_def.is_output(result)
