"""The signatures and input types of the subgraphs of If, Loop, Scan and SequenceMap."""

import copy
from collections.abc import Callable, Sequence

import onnx
from onnx import helper

from wgpu_runtime.errors import ModelError
from wgpu_runtime.graph.layer import Layer

SUBGRAPH_ATTRIBUTES = {
    "If": ("then_branch", "else_branch"),
    "Loop": ("body",),
    "Scan": ("body",),
    "SequenceMap": ("body",),
}


def check_signature(layer: Layer, attribute: str) -> None:
    """Raise ModelError unless the subgraph's inputs and outputs match the layer's."""
    proto, fault = layer.attributes.get(attribute), None
    if not isinstance(proto, onnx.GraphProto):
        fault = f"it has no subgraph {attribute!r}"
    elif layer.op_type == "Scan" and (name := _mistyped_scan_attribute(layer)):
        fault = f"its attribute {name!r} has the wrong type"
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


def _mistyped_scan_attribute(layer: Layer) -> str | None:
    for name, value in layer.attributes.items():
        if name == "num_scan_inputs" and not isinstance(value, int):
            return name
        is_list = isinstance(value, tuple) and all(isinstance(item, int) for item in value)
        if name.endswith(("_axes", "directions")) and not is_list:
            return name
    return None


def _has_lengths(layer: Layer) -> bool:
    """Whether it is a Scan of opset 8, whose first input is `sequence_lens`."""
    return layer.op_type == "Scan" and layer.opset < 9


def body_input_types(
    layer: Layer, declared: Sequence[onnx.ValueInfoProto], type_of: Callable[[str], onnx.TypeProto]
) -> list[onnx.TypeProto]:
    """The types of a subgraph's inputs.

    They come from the layer's own inputs where those are known, as declared shapes are often stale.
    """
    if layer.op_type == "If":
        return []
    given = [copy.deepcopy(type_of(name)) for name in layer.inputs]
    if layer.op_type == "Loop":
        kinds = zip((onnx.TensorProto.INT64, onnx.TensorProto.BOOL), declared, strict=False)
        ranks = [(kind, len(x.type.tensor_type.shape.dim)) for kind, x in kinds]
        counters = [helper.make_tensor_type_proto(kind, [1] * rank) for kind, rank in ranks]
        given = counters + [without_shape(each) for each in given[2:]]
    elif layer.op_type == "Scan":
        given = given[_has_lengths(layer) :]
        _drop_scanned_axes(layer, given)
    else:
        given = [x.sequence_type.elem_type if x.HasField("sequence_type") else x for x in given]
    return [
        outer if outer.WhichOneof("value") else without_shape(inner.type)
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


def without_shape(declared: onnx.TypeProto) -> onnx.TypeProto:
    """A copy of the type with its shape removed, as for a value that changes in every iteration."""
    inner = result = copy.deepcopy(declared)
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if kind == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return result
