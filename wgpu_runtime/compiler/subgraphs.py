"""Opens the subgraphs of If, Loop, Scan and SequenceMap as graphs that the passes can work on."""

import copy
from collections.abc import Sequence

import onnx
from onnx import helper

from wgpu_runtime.compiler.fragments import add_nodes, literal
from wgpu_runtime.compiler.graph import Graph
from wgpu_runtime.graph import (
    Layer,
    Origin,
    TensorInfo,
    body_input_types,
    body_node_name,
    body_prefix,
    captures_of,
    info_from_onnx,
    onnx_type,
    read_tensor,
    rename_values,
)


def open_subgraph(graph: Graph, layer: Layer, attribute: str, outputs: Sequence[str] = ()) -> Graph:
    """The layer's subgraph `attribute` as a `Graph`, with value names unique in the model.

    `outputs` names its results, for a branch that is inlined in place of its If.
    """
    prefix = body_prefix(layer.name, attribute)
    origin = Origin(f"the subgraph {prefix[:-1]!r}")
    proto = _renamed(graph, layer.attributes[attribute], prefix)
    body = copy.copy(graph)
    weights = {x.name: literal(read_tensor(x, x.name, origin)) for x in proto.initializer}
    graph.constants.update(weights)
    inputs = [x for x in proto.input if x.name not in weights]
    types = body_input_types(layer, inputs, lambda name: onnx_type(graph.type_of(name)))
    for declared, given in zip(inputs, types, strict=True):
        graph.types[declared.name] = info_from_onnx(declared.name, given)
    body.inputs = tuple(x.name for x in inputs)
    # An outer value is returned through an Identity, so that placement covers it too.
    made = {name for node in proto.node for name in node.output}
    names: list[str] = []
    for index, output in enumerate(proto.output):
        name = outputs[index] if index < len(outputs) else ""
        if name or output.name not in made:
            name = name or graph.fresh_name(f"{prefix}output {index}'")
            proto.node.append(helper.make_node("Identity", [output.name], [name]))
        names.append(name or output.name)
    for index, node in enumerate(proto.node):
        node.name = body_node_name(prefix, node, index)
    given_names = [*body.inputs, *weights, *captures_of(layer)]
    body.layers = add_nodes(body, proto.node, given_names, origin)
    body.outputs = tuple(names)
    body.declared_outputs = tuple(
        _best_type(graph.type_of(name), output)
        for name, output in zip(names, layer.attributes[attribute].output, strict=True)
    )
    return body


def _renamed(graph: Graph, original: onnx.GraphProto, prefix: str) -> onnx.GraphProto:
    holder = helper.make_node("Holder", [], [], subgraph=original)
    own = {x.name for x in (*original.input, *original.initializer)}
    own.update(name for node in original.node for name in node.output)
    rename_values(holder, lambda name: graph.fresh_name(prefix + name) if name in own else name)
    return holder.attribute[0].g


def _best_type(inferred: TensorInfo, declared: onnx.ValueInfoProto) -> TensorInfo:
    is_known = inferred.shape is not None or not declared.type.tensor_type.elem_type
    return info_from_onnx(declared.name, onnx_type(inferred) if is_known else declared.type)
