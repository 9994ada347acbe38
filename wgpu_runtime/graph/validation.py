"""Checks a ModelProto against the limits, before anything copies it or recurses over it."""

from collections.abc import Iterator
from typing import Any

import onnx
from google.protobuf.message import Message

from wgpu_runtime.errors import UnsupportedError
from wgpu_runtime.limits import MAX_NESTING, MAX_NODES, MAX_TYPE_NESTING

_TENSOR_FIELDS = [onnx.TensorProto.DESCRIPTOR.fields_by_name[x] for x in ("name", "external_data")]


def check_node_count(count: int, label: str) -> None:
    if count > MAX_NODES:
        # A count that is exponential in the file's size may have too many digits to print.
        shown = f"{count:,}" if count < 10**18 else "over 10^18"
        raise UnsupportedError(
            f"{label} has {shown} nodes, and the limit is {MAX_NODES:,}. Export repeated parts as "
            "a Loop, or split the model."
        )


def check_nesting(depth: int, label: str) -> None:
    if depth > MAX_NESTING:
        raise UnsupportedError(
            f"{label} nests subgraphs {depth:,} deep, and the limit is {MAX_NESTING}. Flatten its "
            "branches and loops."
        )


def check_type_nesting(depth: int, label: str) -> None:
    if depth > MAX_TYPE_NESTING:
        raise UnsupportedError(
            f"{label} nests sequences, optionals or maps {depth:,} deep, and the limit is "
            f"{MAX_TYPE_NESTING}. Use flatter values."
        )


def validate_proto(proto: onnx.ModelProto, name: str) -> onnx.ModelProto:
    """Check the limits. Returns `proto`, or a copy with its invalid UTF-8 escaped like \\xff."""
    check_node_count(len(proto.graph.node), name)
    if not list(_broken_texts(proto, name)):
        return proto
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    for message, field in list(_broken_texts(copy, name)):
        value = getattr(message, field)
        if isinstance(value, bytes):
            setattr(message, field, _decoded(value))
        else:
            value[:] = [_decoded(item) for item in value]
    return copy


def _decoded(text: str | bytes) -> str:
    return text.decode(errors="backslashreplace") if isinstance(text, bytes) else text


def _broken_texts(proto: onnx.ModelProto, name: str) -> Iterator[tuple[Message, str]]:
    """The string fields that are not UTF-8, which protobuf returns as bytes.

    The same walk checks the node count and the nesting depths.
    """
    stack: list[tuple[Message, int, int]] = [(proto, 0, -1)]
    nodes = deepest = deepest_type = 0
    while stack:
        message, graphs, types = stack.pop()
        kind = type(message)
        if kind is onnx.NodeProto:
            nodes += 1
        elif kind is onnx.GraphProto and message is not proto.graph:
            deepest = max(deepest, graphs := graphs + 1)
        elif kind is onnx.TypeProto:
            deepest_type = max(deepest_type, types := types + 1)
        for field, value in _fields(message):
            if field.type == field.TYPE_MESSAGE:
                inner = (value,) if isinstance(value, Message) else value
                stack += [(each, graphs, types) for each in inner]
            elif field.type == field.TYPE_STRING and not isinstance(value, str):
                is_broken = isinstance(value, bytes) or bytes in map(type, value)
                if is_broken:
                    yield message, field.name
    check_node_count(nodes, name)
    check_nesting(deepest, name)
    check_type_nesting(deepest_type, f"A type of {name}")


def _fields(message: Message) -> list[tuple[Any, Any]]:
    if type(message) is onnx.TensorProto:  # Listing all of them would copy its data.
        return [(field, getattr(message, field.name)) for field in _TENSOR_FIELDS]
    return list(message.ListFields())
