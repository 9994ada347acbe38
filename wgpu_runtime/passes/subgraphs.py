"""Opens the subgraphs of If, Loop, Scan and SequenceMap as graphs that the passes can work on."""

import copy
from collections.abc import Sequence

import onnx
from onnx import helper

from wgpu_runtime.errors import ModelError
from wgpu_runtime.graph.layer import Layer, TensorInfo
from wgpu_runtime.graph.nodes import rename_values
from wgpu_runtime.graph.source import Source
from wgpu_runtime.graph.weights import read_tensor
from wgpu_runtime.passes.fragments import add_nodes, literal
from wgpu_runtime.passes.graph import Graph

SUBGRAPH_ATTRIBUTES = {
    "If": ("then_branch", "else_branch"),
    "Loop": ("body",),
    "Scan": ("body",),
    "SequenceMap": ("body",),
}


def open_subgraph(graph: Graph, layer: Layer, attribute: str, outputs: Sequence[str] = ()) -> Graph:
    """Its values get names that are unique in the model, or `outputs` where those are given."""
    _check_signature(layer, attribute)
    prefix = f"{layer.name}/{attribute}/"
    origin = Source(f"the subgraph {prefix[:-1]!r}")
    proto = _renamed(graph, layer.attributes[attribute], prefix)
    body = copy.copy(graph)
    weights = {x.name: literal(read_tensor(x, x.name, origin)) for x in proto.initializer}
    graph.constants.update(weights)
    inputs = [x for x in proto.input if x.name not in weights]
    for declared, given in zip(inputs, _input_types(graph, layer, inputs), strict=True):
        graph.types[declared.name] = TensorInfo._from_onnx(declared.name, given)
    body.inputs = tuple(x.name for x in inputs)
    # A value from outside leaves through a layer, which decides whether host or device has it.
    made = {name for node in proto.node for name in node.output}
    names: list[str] = []
    for index, output in enumerate(proto.output):
        name = outputs[index] if index < len(outputs) else ""
        if name or output.name not in made:
            name = name or graph.fresh_name(f"{prefix}output {index}'")
            proto.node.append(helper.make_node("Identity", [output.name], [name]))
        names.append(name or output.name)
    for index, node in enumerate(proto.node):
        node.name = prefix + (node.name or f"{node.op_type}_{index}")
    given_names = [*body.inputs, *weights, *layer._captures]
    body.layers = add_nodes(body, proto.node, given_names, origin, layer.sources)
    body.outputs = tuple(names)
    body.declared_outputs = tuple(
        _best_type(graph.type_of(name), output)
        for name, output in zip(names, layer.attributes[attribute].output, strict=True)
    )
    return body


def _check_signature(layer: Layer, attribute: str) -> None:
    proto, fault = layer.attributes.get(attribute), None
    if not isinstance(proto, onnx.GraphProto):
        fault = f"it has no subgraph {attribute!r}"
    else:
        count = len({x.name for x in proto.input} - {x.name for x in proto.initializer})
        given = len(layer.inputs) - _has_lengths(layer)
        scanned = layer.attributes.get("num_scan_inputs", 0)
        inputs, fewest_outputs = {
            "If": (0, len(layer.outputs)),
            "Loop": (max(given, 2), 1 + max(given - 2, len(layer.outputs))),
            "Scan": (given, max(given - scanned, len(layer.outputs))),
        }.get(layer.op_type, (given, len(layer.outputs)))
        if count != inputs or len(proto.output) < fewest_outputs:
            fault = (
                f"its {attribute} has {count} inputs and {len(proto.output)} outputs, and needs "
                f"{inputs} and {fewest_outputs}"
            )
        elif layer.op_type == "Scan" and not 0 < scanned <= given:
            fault = f"it cannot scan {scanned} of {given} inputs"
        elif layer.op_type != "Loop" and not layer.inputs:
            fault = "it has no input"
        elif "" in layer.inputs[2 if layer.op_type == "Loop" else _has_lengths(layer) :]:
            fault = "it leaves out an input that is not optional"
    if fault:
        raise ModelError(
            f"The node {layer.name!r} ({layer.op_type}) is not valid ONNX: {fault}. "
            "Export the model again."
        )


def _has_lengths(layer: Layer) -> bool:
    return layer.op_type == "Scan" and layer.opset < 9


def _renamed(graph: Graph, original: onnx.GraphProto, prefix: str) -> onnx.GraphProto:
    holder = helper.make_node("Holder", [], [], subgraph=original)
    own = {x.name for x in (*original.input, *original.initializer)}
    own.update(name for node in original.node for name in node.output)
    rename_values(holder, lambda name: graph.fresh_name(prefix + name) if name in own else name)
    return holder.attribute[0].g


def _best_type(inferred: TensorInfo, declared: onnx.ValueInfoProto) -> TensorInfo:
    is_known = inferred.shape is not None or not declared.type.tensor_type.elem_type
    return TensorInfo._from_onnx(declared.name, inferred._type if is_known else declared.type)


def _input_types(
    graph: Graph, layer: Layer, declared: Sequence[onnx.ValueInfoProto]
) -> list[onnx.TypeProto]:
    """From the layer's own inputs where those are known, since declared shapes are often stale."""
    if layer.op_type == "If":
        return []
    given = [copy.deepcopy(graph.type_of(name)._type) for name in layer.inputs]
    if layer.op_type == "Loop":
        kinds = zip((onnx.TensorProto.INT64, onnx.TensorProto.BOOL), declared, strict=False)
        ranks = [(kind, len(x.type.tensor_type.shape.dim)) for kind, x in kinds]
        counters = [helper.make_tensor_type_proto(kind, [1] * rank) for kind, rank in ranks]
        given = counters + [_without_shape(each) for each in given[2:]]
    elif layer.op_type == "Scan":
        given = given[_has_lengths(layer) :]
        _drop_scanned_axes(layer, given)
    else:
        given = [x.sequence_type.elem_type if x.HasField("sequence_type") else x for x in given]
    return [
        outer if outer.WhichOneof("value") else _without_shape(inner.type)
        for outer, inner in zip(given, declared, strict=True)
    ]


def _drop_scanned_axes(layer: Layer, types: Sequence[onnx.TypeProto]) -> None:
    states = len(types) - layer.attributes["num_scan_inputs"]
    axes = dict(enumerate(layer.attributes.get("scan_input_axes", ()), states))
    for index, each in enumerate(types):
        dims = each.tensor_type.shape.dim
        for axis in [0] * _has_lengths(layer) + [axes.get(index, 0)] * (index >= states):
            if -len(dims) <= axis < len(dims):
                del dims[axis]


def _without_shape(declared: onnx.TypeProto) -> onnx.TypeProto:
    """A value that a loop carries may change its shape in every round."""
    inner = result = copy.deepcopy(declared)
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if kind == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return result
