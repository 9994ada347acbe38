"""Walks and renames ONNX nodes, and turns them into validated layers in topological order."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import onnx
from onnx import numpy_helper

from wgpu_runtime.errors import ModelError
from wgpu_runtime.graph.bodies import SUBGRAPH_ATTRIBUTES
from wgpu_runtime.graph.layer import Layer, reads_of

#: What onnx's C++ and its helpers raise for a bad node.
ONNX_ERRORS = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    *(ValueError, TypeError, LookupError, RuntimeError, OverflowError, MemoryError),
)


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested_nodes(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """The node, and every node of its subgraphs."""
    stack = [node]
    while stack:
        yield (top := stack.pop())
        stack += [inner for graph in subgraphs(top) for inner in graph.node]


def body_prefix(owner: str, attribute: str) -> str:
    """What the names within a subgraph start with, such as "decode/body/"."""
    return f"{owner}/{attribute}/"


def body_node_name(prefix: str, node: onnx.NodeProto, index: int) -> str:
    return prefix + (node.name or f"{node.op_type}_{index}")


def named_nodes(name: str, node: onnx.NodeProto) -> Iterator[tuple[str, onnx.NodeProto, str]]:
    """The nodes of its subgraphs, outer ones first, each with its qualified name and its prefix."""
    for attribute in node.attribute:
        prefix = body_prefix(name, attribute.name)
        for index, inner in enumerate(attribute.g.node):
            yield (qualified := body_node_name(prefix, inner, index)), inner, prefix
            yield from named_nodes(qualified, inner)


def defined_names(graph: onnx.GraphProto) -> Iterator[str]:
    """The values that the graph defines, not counting those of its subgraphs."""
    yield from (value.name for value in (*graph.input, *graph.initializer))
    yield from (sparse.values.name for sparse in graph.sparse_initializer)
    yield from (name for node in graph.node for name in node.output)


def rename_values(node: onnx.NodeProto, rename: Callable[[str], str]) -> None:
    """Rename every value that the node or its subgraphs mention."""
    for inner in nested_nodes(node):
        inner.input[:] = [name and rename(name) for name in inner.input]
        inner.output[:] = [name and rename(name) for name in inner.output]
        for graph in subgraphs(inner):
            _rename_declared(graph, rename)


def _rename_declared(graph: onnx.GraphProto, rename: Callable[[str], str]) -> None:
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = rename(value.name)
    for tensor in (*graph.initializer, *(x.values for x in graph.sparse_initializer)):
        tensor.name = rename(tensor.name)


def rename_shadows(node: onnx.NodeProto, outer: Collection[str]) -> None:
    """Rename the values of the node's subgraphs that shadow a name in `outer`.

    Call it before substituting the `outer` names: two of them may map to one value, or to none,
    after which a shadow can no longer be told apart.
    """
    for graph in (graph for inner in nested_nodes(node) for graph in subgraphs(inner)):
        if hiding := {name for name in defined_names(graph) if name in outer}:

            def rename(name: str, hiding: set[str] = hiding) -> str:
                return f"{name} of a subgraph" if name in hiding else name

            _rename_declared(graph, rename)
            for inner in graph.node:
                rename_values(inner, rename)


def _captures(node: onnx.NodeProto) -> list[str]:
    """The free variables of the node's subgraphs."""
    found: list[str] = []
    for graph in subgraphs(node):
        local = set(defined_names(graph))
        read = [name for inner in graph.node for name in (*inner.input, *_captures(inner))]
        read += [value.name for value in graph.output]
        found += [name for name in read if name and name not in local]
    return list(dict.fromkeys(found))


def _attribute_value(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, list):
        return tuple(_plain(item) for item in value)
    return _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        array = numpy_helper.to_array(value)
        array.flags.writeable = False
        return array
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def to_layers(nodes: Sequence[onnx.NodeProto], opsets: Mapping[str, int]) -> list[Layer]:
    """Validate each node and make it a layer. A missing or duplicate name is replaced."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    context.opset_imports = dict(opsets)
    reserved, used = {node.name for node in nodes}, {""}
    layers = []
    for index, node in enumerate(nodes):
        name = node.name
        while name in used or (name != node.name and name in reserved):
            name = f"{name or node.op_type}_{index}"
        used.add(name)
        opset = opsets.get(node.domain, 0)
        try:
            if _can_be_checked(node, opset):
                onnx.checker.check_node(node, context)
            attributes = {a.name: _attribute_value(a) for a in node.attribute}
        except ONNX_ERRORS as error:
            raise ModelError(
                f"The node {name!r} ({node.op_type}) is not valid ONNX: "
                f"{next(iter(str(error).splitlines()), error)} Export the model again."
            ) from error
        inputs, outputs = _without_trailing_gaps(node.input), _without_trailing_gaps(node.output)
        details = node.domain, MappingProxyType(attributes), opset, (name,), tuple(_captures(node))
        layers.append(Layer(name, node.op_type, inputs, outputs, *details, node))
    return layers


def _can_be_checked(node: onnx.NodeProto, opset: int) -> bool:
    """Whether onnx's checker applies. It knows no contrib operator, and no enclosing scope."""
    if node.op_type == "Constant" or (node.op_type in SUBGRAPH_ATTRIBUTES and any(subgraphs(node))):
        return False
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return False
    return not onnx.defs.get_schema(node.op_type, opset, node.domain).deprecated


def _without_trailing_gaps(names: Sequence[str]) -> tuple[str, ...]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return tuple(kept)


def sort_layers(layers: Sequence[Layer], given: Collection[str]) -> list[Layer]:
    """A stable topological sort. `given` names the inputs and weights."""
    producers: dict[str, int] = {}
    for index, layer in enumerate(layers):
        for name in filter(None, layer.outputs):
            if name in producers or name in given:
                raise ModelError(
                    f"The tensor {name!r} is defined twice, the second time by the node "
                    f"{layer.name!r}. Export the model again."
                )
            producers[name] = index
    readers = defaultdict(list)
    waiting = [0] * len(layers)
    for index, layer in enumerate(layers):
        for name in reads_of(layer):
            if name in producers:
                readers[producers[name]].append(index)
                waiting[index] += 1
            elif name not in given:
                raise ModelError(
                    f"The node {layer.name!r} reads {name!r}, which is undefined: no input, "
                    "weight or node provides it. Export the model again."
                )
    ready = [index for index, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(layers[index])
        for reader in readers[index]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(layers):
        stuck = next(layer for layer, count in zip(layers, waiting, strict=True) if count)
        raise ModelError(
            f"The graph has a cycle: the node {stuck.name!r} can never run. Export the model again."
        )
    return ordered
