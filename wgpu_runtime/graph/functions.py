"""Expands an operator into the function body that its ONNX schema defines."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx

from wgpu_runtime.graph.layer import Layer, node_of
from wgpu_runtime.graph.nodes import nested_nodes, rename_values
from wgpu_runtime.limits import MAX_RANK

_LOSSES = ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")


def function_body(
    layer: Layer, input_types: Sequence[onnx.TypeProto], local_name: Callable[[str], str]
) -> tuple[list[onnx.NodeProto], dict[str, int]] | None:
    """Nodes that compute the layer's outputs from its inputs, and the opsets that they are in."""
    call = node_of(layer)
    if call is None or not onnx.defs.has(layer.op_type, layer.opset, layer.domain):
        return None
    schema = onnx.defs.get_schema(layer.op_type, layer.opset, layer.domain)
    function = _function(schema, call, layer.opset, input_types)
    if function is None or not function.node:
        return None
    names = dict.fromkeys(["", *function.input], "")
    names.update(zip(function.input, layer.inputs, strict=False))
    names.update(pair for pair in zip(function.output, layer.outputs, strict=False) if pair[1])
    attributes = {name: a.default_value for name, a in schema.attributes.items()}
    attributes.update((a.name, a) for a in call.attribute)
    for index, node in enumerate(function.node):
        node.name = f"{layer.name}/{node.op_type}_{index}"
        rename_values(node, lambda name: names[name] if name in names else local_name(name))
        resolve_attributes(node, attributes)
    guard = _label_guard(layer, function, local_name) if layer.op_type in _LOSSES else []
    return [*guard, *function.node], {
        entry.domain: entry.version for entry in function.opset_import
    }


def _label_guard(
    layer: Layer, function: onnx.FunctionProto, local_name: Callable[[str], str]
) -> list[onnx.NodeProto]:
    """Nodes that fail unless the labels match the scores in shape. ONNX's body does not check."""
    scores, labels = layer.inputs[:2]
    names = {x: local_name(f"labels {x}") for x in ("0", "1", "2", "end", "all", "N", "d", "shape")}
    guarded, make = local_name("labels checked"), onnx.helper.make_node
    for node in function.node:
        node.input[:] = [guarded if name == labels else name for name in node.input]
    bounds = {"0": 0, "1": 1, "2": 2, "end": MAX_RANK}
    return [
        *(make("Constant", [], [names[x]], value_ints=[value]) for x, value in bounds.items()),
        make("Shape", [scores], [names["all"]]),
        make("Slice", [names["all"], names["0"], names["1"]], [names["N"]]),
        make("Slice", [names["all"], names["2"], names["end"]], [names["d"]]),
        make("Concat", [names["N"], names["d"]], [names["shape"]], axis=0),
        make("Reshape", [labels, names["shape"]], [guarded], f"{layer.name}/labels"),
    ]


def _function(
    schema: onnx.defs.OpSchema,
    call: onnx.NodeProto,
    opset: int,
    input_types: Sequence[onnx.TypeProto],
) -> onnx.FunctionProto | None:
    plain = schema.function_opset_versions  # type: ignore[attr-defined]
    versions = [*plain, *schema.context_dependent_function_opset_versions]  # type: ignore[attr-defined]
    if not versions:
        return None
    # A body for a newer opset means the same: its layers carry their own opset.
    version = max((each for each in versions if each <= opset), default=min(versions))
    if version in plain:
        serialized = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        try:
            serialized = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                version,
                call.SerializeToString(),
                [each.SerializeToString() for each in input_types],
            )
        except (RuntimeError, ValueError, IndexError, onnx.shape_inference.InferenceError):
            return None  # It needs a type or a shape that is not known.
    return onnx.FunctionProto.FromString(serialized)


def resolve_attributes(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    """Put the caller's attributes in place of the references to them, in subgraphs too."""
    # Inner nodes first, so that a subgraph that the caller gave is not searched.
    for inner in reversed(list(nested_nodes(node))):
        if any(attribute.ref_attr_name for attribute in inner.attribute):
            resolved = list(_resolved_attributes(inner, given))
            del inner.attribute[:]
            inner.attribute.extend(resolved)


def _resolved_attributes(
    node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]
) -> Iterator[onnx.AttributeProto]:
    for attribute in node.attribute:
        source = given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None and source.type:
            resolved = onnx.AttributeProto()
            resolved.CopyFrom(source)
            resolved.name = attribute.name
            yield resolved
