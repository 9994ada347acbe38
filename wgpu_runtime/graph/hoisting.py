"""Hoists the large weights of subgraphs into the main graph, to be treated as any other weight."""

import math
from collections import Counter

import onnx

from wgpu_runtime.graph.inference import SMALL_ELEMENTS
from wgpu_runtime.graph.literals import is_constant, open_constant
from wgpu_runtime.graph.nodes import defined_names, nested_nodes, rename_values, subgraphs
from wgpu_runtime.graph.source import Origin
from wgpu_runtime.graph.weights import Weight, open_tensor, read_sparse


def hoist_weights(main: onnx.GraphProto, weights: dict[str, Weight], origin: Origin) -> None:
    """Move them into `weights`. Small ones stay: inference sees no values outside a subgraph."""
    graphs = [g for top in main.node for node in nested_nodes(top) for g in subgraphs(node)]
    if not graphs:
        return
    definitions = Counter(weights.keys())
    for graph in (main, *graphs):
        definitions.update(defined_names(graph))
    # Inner graphs go first, so that renaming for an outer one cannot hit a name that they define.
    for serial, graph in enumerate(reversed(graphs)):
        names = {}
        for name, array in _take_weights(graph, origin).items():
            unique = name
            while definitions[unique] > (unique == name):
                unique += f"'{serial}"
            definitions[unique] += 1
            names[name], weights[unique] = unique, array
        for node in graph.node:
            rename_values(node, lambda name: names.get(name, name))  # noqa: B023
        for index, output in enumerate(graph.output):
            if output.name in names:
                # ONNX does not let a subgraph return an outer value as it is.
                source, output.name = names[output.name], f"{names[output.name]} as output {index}"
                graph.node.add(op_type="Identity", input=[source], output=[output.name])


def _take_weights(graph: onnx.GraphProto, origin: Origin) -> dict[str, Weight]:
    """Remove the graph's sparse and large initializers and its large Constants, and return them."""
    taken: dict[str, Weight] = {
        x.values.name: read_sparse(x, x.values.name, origin) for x in graph.sparse_initializer
    }
    del graph.sparse_initializer[:]
    inputs = {x.name for x in graph.input}
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if math.prod(tensor.dims) > SMALL_ELEMENTS and tensor.name not in inputs:
            taken[tensor.name] = open_tensor(tensor, tensor.name, origin)
            del graph.initializer[index]
    for index, node in reversed(list(enumerate(graph.node))):
        if is_constant(node):
            name, array = open_constant(node, origin, {})
            if array.size > SMALL_ELEMENTS:
                taken[name] = array
                del graph.node[index]
    return taken
