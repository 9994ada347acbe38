"""Adds nodes to a `Graph` from a function body, a decomposition or a subgraph."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence

import onnx

from wgpu_runtime.compiler.graph import Graph
from wgpu_runtime.dtypes import Array, as_bytes
from wgpu_runtime.graph import (
    SMALL_ELEMENTS,
    Constant,
    Layer,
    Origin,
    constant_value,
    infer_types,
    is_constant,
    onnx_type,
    sort_layers,
    to_layers,
)


def literal(array: Array) -> Constant:
    """A constant keyed by its content, so that equal ones share an upload."""
    is_text = array.dtype.kind == "O"
    content = tuple(array.flat) if is_text else hashlib.sha256(as_bytes(array).data).digest()
    return Constant.of(array, (array.shape, array.dtype, content))


def add_nodes(
    graph: Graph,
    nodes: Sequence[onnx.NodeProto],
    given: Sequence[str],
    origin: Origin,
    sources: tuple[str, ...] = (),
) -> list[Layer]:
    """The nodes as sorted layers that read `given`. The graph gains their constants and types.

    They stand for the ONNX nodes `sources`, or else each for itself.
    """
    literals = dict(constant_value(node, origin) for node in nodes if is_constant(node))
    graph.constants.update((name, literal(array)) for name, array in literals.items())
    known = dict.fromkeys([*given, *literals])
    others = [node for node in nodes if not is_constant(node)]
    layers = sort_layers(to_layers(others, graph.opsets), known)
    small = _small_values(graph, known)
    inputs = [graph.type_of(name) for name in known if name not in small]
    for name, info in infer_types(inputs, layers, small, graph.opsets).items():
        if not onnx_type(graph.type_of(name)).WhichOneof("value"):
            graph.types[name] = info
    graph.types.update((name, graph.type_of(name)) for name in literals)
    return [dataclasses.replace(layer, sources=sources or layer.sources) for layer in layers]


def _small_values(graph: Graph, names: Mapping[str, None]) -> dict[str, Array]:
    constants = {name: graph.constants[name] for name in names if name in graph.constants}
    return {name: x.array() for name, x in constants.items() if x.size <= SMALL_ELEMENTS}
