"""Replaces a layer that has no shader by its ONNX function body, if all of that has shaders."""

import copy
import dataclasses
from collections import ChainMap

from wgpu_runtime.errors import Error
from wgpu_runtime.graph.functions import function_body
from wgpu_runtime.graph.layer import Layer
from wgpu_runtime.graph.source import Source
from wgpu_runtime.passes.folding import drop_dead_layers, fold_constants
from wgpu_runtime.passes.fragments import add_nodes
from wgpu_runtime.passes.graph import Graph
from wgpu_runtime.passes.sites import is_static, why_no_shader


def expand_functions(graph: Graph, *, optimize: bool) -> None:
    _expand(graph, set(graph.constants), optimize)
    drop_dead_layers(graph)


def _expand(graph: Graph, static: set[str], optimize: bool) -> bool:
    """Returns whether no layer is left for the host fallback."""
    layers, is_complete = [], True
    for layer in graph.layers:
        if is_static(layer, static):
            static.update(layer.outputs)
        elif why_no_shader(graph, layer):
            if body := _expansion(graph, layer, static, optimize):
                layers += [dataclasses.replace(x, sources=layer.sources) for x in body.layers]
                continue
            is_complete = False
        layers.append(layer)
    graph.layers = layers
    return is_complete


def _expansion(graph: Graph, layer: Layer, static: set[str], optimize: bool) -> Graph | None:
    """The layer's body as a graph. Only if it is usable does `graph` learn of its values."""
    body = copy.copy(graph)
    body.constants, body.types = ChainMap({}, graph.constants), ChainMap({}, graph.types)
    body.outputs = tuple(filter(None, layer.outputs))
    input_types = [graph.type_of(name)._type for name in layer.inputs]
    function = function_body(layer, input_types, lambda x: graph.fresh_name(f"{layer.name}/{x}'"))
    if function is None:
        return None
    nodes, opsets = function
    body.opsets = {**graph.opsets, **opsets}
    try:
        body.layers = add_nodes(body, nodes, layer._reads, Source(f"the body of {layer.op_type}"))
    except Error:
        return None  # Some bodies read an optional input that this layer leaves out.
    drop_dead_layers(body)
    if optimize:
        fold_constants(body)
    inner_static = static.union(body.constants.maps[0])
    made = {name for inner in body.layers for name in inner.outputs}.union(body.constants.maps[0])
    if not made.issuperset(body.outputs) or not _expand(body, inner_static, optimize):
        return None
    graph.constants.update(body.constants.maps[0])
    graph.types.update(body.types.maps[0])
    static.update(inner_static)
    return body
