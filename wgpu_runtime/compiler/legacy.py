"""Rewrites old forms of standard operators as their current forms, which shaders and host run."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from wgpu_runtime.compiler.decompositions import DECOMPOSITION_OPSETS, NodeBuilder
from wgpu_runtime.compiler.graph import Graph
from wgpu_runtime.dtypes import INT64
from wgpu_runtime.graph import Layer
from wgpu_runtime.limits import MAX_RANK
from wgpu_runtime.ops import REALS, real_type

_BROADCASTING = ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")


def upgrade(graph: Graph, layer: Layer) -> tuple[list[onnx.NodeProto], dict[str, int]] | None:
    """The nodes that replace the layer, and their opsets. None if it needs no rewriting."""
    if layer.domain or layer.opset >= 17 or not layer.inputs:
        return None
    op = NodeBuilder(graph, layer)
    if layer.op_type == "LayerNormalization":
        results = _mixed_layer_norm(op, layer)
    else:
        results = _before_opset_7(op, layer) if layer.opset < 7 else None
    return (op.nodes_giving(results), DECOMPOSITION_OPSETS) if results else None


def _before_opset_7(op: NodeBuilder, layer: Layer) -> list[str] | None:
    x, attributes, count = layer.inputs[0], layer.attributes, len(layer.outputs)
    match layer.op_type:
        case "Reshape" if "shape" in attributes:
            return [op("Reshape", x, np.array(attributes["shape"], INT64))]
        case "Concat" if layer.opset < 4:
            return [op("Concat", *layer.inputs, axis=attributes.get("axis", 1))]
        case "Cast" if attributes.get("to") in onnx.TensorProto.DataType.keys():  # noqa: SIM118
            return [op("Cast", x, to=onnx.TensorProto.DataType.Value(attributes["to"]))]
        case "Clip" if layer.opset < 6:
            bounds = (op.like(x, attributes[n]) if n in attributes else "" for n in ("min", "max"))
            return [op("Clip", x, *bounds)]
        case "Dropout" if attributes.get("is_test") and count == 1:
            return [op("Identity", x)]
        case "Split" if layer.opset < 2 and len(layer.inputs) == 1:
            sizes = [np.array(attributes["split"], INT64)] if "split" in attributes else []
            parts: dict[str, Any] = {} if sizes else {"num_outputs": count}
            return op.many(count, "Split", x, *sizes, axis=attributes.get("axis", 0), **parts)
        case name if name in _BROADCASTING and attributes.get("axis", -1) >= 0:
            # The second input lines up with the first from `axis` on, and not from the end.
            y, axis = layer.inputs[1], np.array([attributes["axis"]], INT64)
            rank = op("Sub", op("Shape", op("Shape", x)), axis)
            padded = op("Concat", op("Shape", y), np.ones(MAX_RANK, INT64), axis=0)
            shape = op("Slice", padded, np.zeros(1, INT64), rank)
            aligned = op("Reshape", y, shape, allowzero=1) if attributes.get("broadcast") else y
            return [op(name, x, aligned)]
    return None


def _mixed_layer_norm(op: NodeBuilder, layer: Layer) -> list[str] | None:
    """ONNX Runtime's form, from before opset 17: the result has the type of the scale."""
    dtypes = [dtype for dtype in map(op.graph.dtype, layer.inputs) if dtype in REALS]
    if len(dtypes) < len(layer.inputs) or len(set(dtypes[:2])) < 2:
        return None
    wide = helper.np_dtype_to_tensor_dtype(real_type(*dtypes))
    inputs = (op("Cast", name, to=wide) for name in layer.inputs)
    y, *statistics = op.many(len(layer.outputs), layer.op_type, *inputs, **layer.attributes)
    return [op("CastLike", y, layer.inputs[1]), *statistics]
