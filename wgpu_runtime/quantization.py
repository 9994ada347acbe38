"""`quantize`: the same model with smaller weights."""

import math
from typing import Literal

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from wgpu_runtime.dtypes import FLOAT16, FLOAT32, FLOATS, INT8, UINT8, Array, DType
from wgpu_runtime.errors import InputError
from wgpu_runtime.execution.options import check_model
from wgpu_runtime.graph.layer import Layer
from wgpu_runtime.graph.loader import load
from wgpu_runtime.graph.model import Model
from wgpu_runtime.graph.nodes import nested_nodes
from wgpu_runtime.graph.writing import raise_opset, without_weights

#: How many 4-bit weights share a scale and a zero point.
_BLOCK = 32
#: Smaller weights would save next to nothing.
_MIN_ELEMENTS = 1024


def quantize(model: Model, dtype: Literal["float16", "int8", "int4"]) -> Model:
    """A new model whose MatMul, Gemm, Conv and embedding weights are stored as `dtype`.

    Inputs, outputs and arithmetic keep their types, and no sample data is needed. The result is
    plain ONNX, and its weights stay narrow on the device.
    """
    check_model(model)
    if not isinstance(dtype, str) or dtype not in ("float16", "int8", "int4"):
        raise InputError(
            f'Weights cannot be quantised to {dtype!r}. Pass "float16", "int8" or "int4".'
        )
    rewriter = _Rewriter(model, dtype)
    nodes = [node for layer in model.layers for node in rewriter.nodes_for(layer)]
    read: set[str] = set(model.outputs)
    kept = []
    for node, captures in reversed(nodes):
        if not (rewriter.bypassed.issuperset(node.output) and read.isdisjoint(node.output)):
            read.update(node.input, captures)
            kept.append(node)
    proto = without_weights(model._skeleton, reversed(kept), model.inputs)
    weights = {name: model._weights.array(name) for name in model._weights.layouts if name in read}
    weights.update(rewriter.weights)
    proto = raise_opset(proto, weights, rewriter.opset)
    for name, array in weights.items():
        proto.graph.initializer.add().CopyFrom(numpy_helper.from_array(array, name))
    result = load(proto)
    result._name = f"{model._name} as {dtype}"
    return result


class _Rewriter:
    def __init__(self, model: Model, dtype: str) -> None:
        self.weights: dict[str, Array] = {}
        #: The oldest opset that has what the new nodes need.
        self.opset = 0
        #: The results of nodes that only passed a weight on, and may have no reader now.
        self.bypassed: set[str] = set()
        self._model = model
        self._dtype = dtype
        self._producers = {name: layer for layer in model.layers for name in layer.outputs}
        self._names = {*model.inputs, *model._weights.layouts} | {
            name
            for outer in model._skeleton.graph.node
            for node in nested_nodes(outer)
            for name in (node.name, *node.input, *node.output)
        }
        self._stored: dict[tuple[str, int], str | None] = {}
        self._nodes: list[onnx.NodeProto] = []

    def nodes_for(self, layer: Layer) -> list[tuple[onnx.NodeProto, tuple[str, ...]]]:
        """What stands for the layer, each node with the outer values that its subgraphs read."""
        assert layer._node is not None
        if (layer.domain, layer.op_type) == ("", "Constant"):
            return []
        node = onnx.NodeProto()
        node.CopyFrom(layer._node)
        self._nodes = []
        if layer.domain == "" and layer.op_type in ("MatMul", "Gemm", "Conv", "Gather"):
            self._rewire(layer, node)
        if not self._nodes or self._nodes[-1].output != layer._node.output:
            self._nodes.append(node)
        return [(each, layer._captures) for each in self._nodes]

    def _rewire(self, layer: Layer, node: onnx.NodeProto) -> None:
        index = int(layer.op_type != "Gather")
        name, is_transposed = self._source(layer.inputs[index])
        shape, dtype = self._model._weights.layouts.get(name, ((), None))
        if dtype not in FLOATS or math.prod(shape) < _MIN_ELEMENTS or not _suits(layer, shape):
            return
        reads_rows = layer.op_type in ("Conv", "Gather") or bool(layer.attributes.get("transB"))
        key = name, 1 if self._dtype == "float16" else int(reads_rows != is_transposed)
        if key not in self._stored:
            self._stored[key] = self._store(*key)
        if (value := self._stored[key]) is None:
            return
        if is_transposed:
            value = self._add_node("Transpose", [value], perm=[1, 0])
        if self._dtype == "float16" and index:
            value = self._add_node("Cast", [value], to=onnx.TensorProto.FLOAT)
        node.input[index] = value
        if self._dtype == "float16" and not index:
            node.output[0] = self._fresh(node.output[0])
            cast = helper.make_node("Cast", node.output, layer.outputs, to=onnx.TensorProto.FLOAT)
            self._nodes += [node, cast]

    def _source(self, name: str) -> tuple[str, bool]:
        """What Identity and Transpose layers made `name` of, and whether it is transposed."""
        is_transposed = False
        while (layer := self._producers.get(name)) and layer.domain == "":
            info = self._model._types.get(name)
            is_matrix = info is not None and len(info.shape or ()) == 2
            if layer.op_type == "Transpose" and is_matrix:
                is_transposed ^= layer.attributes.get("perm", (1, 0)) == (1, 0)
            elif layer.op_type != "Identity":
                break
            self.bypassed.add(name)
            name = layer.inputs[0]
        return name, is_transposed

    def _store(self, name: str, k_axis: int) -> str | None:
        """Add the narrow form of a weight, whose products sum over `k_axis`, unless it has none."""
        array = self._model._weights.array(name)
        peak = max(float(array.max()), -float(array.min()))
        if not math.isfinite(peak) or _is_rotary_table(array, peak):
            return None
        if self._dtype == "float16":
            fits = array.dtype == FLOAT32 and peak <= np.finfo(FLOAT16).max
            return self._add_weight(f"{name}_float16", array.astype(FLOAT16)) if fits else None
        has_whole_blocks = math.prod(array.shape[2:]) == 1 or array.shape[1] % _BLOCK == 0
        if self._dtype == "int4" and has_whole_blocks:
            parts, opset = _to_blocks(array, k_axis), 21
            attributes = {"axis": k_axis, "block_size": _BLOCK}
        else:
            parts, opset = _to_channels(array, 1 - k_axis), 19
            attributes = {"axis": 1 - k_axis}
        self.opset = max(self.opset, opset)
        roles = zip(("quantized", "scale", "zero_point"), parts, strict=False)
        inputs = [self._add_weight(f"{name}_{role}", part) for role, part in roles]
        return self._add_node("DequantizeLinear", inputs, **attributes)

    def _fresh(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def _add_weight(self, hint: str, array: Array) -> str:
        name = self._fresh(hint)
        self.weights[name] = array
        return name

    def _add_node(self, op_type: str, inputs: list[str], **attributes: int | list[int]) -> str:
        name = self._fresh(f"{inputs[0]}/{op_type}")
        node = helper.make_node(op_type, inputs, [name], name)
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        self._nodes.append(node)
        return name


def _suits(layer: Layer, shape: tuple[int, ...]) -> bool:
    if layer.op_type == "Conv":
        # Depthwise filters are few, and suffer the most.
        return len(shape) > 2 and (shape[1] > 1 or layer.attributes.get("group", 1) == 1)
    return len(shape) == 2 and layer.attributes.get("axis", 0) in (0, -2)


def _is_rotary_table(array: Array, peak: float) -> bool:
    """Sines and cosines by position are gathered as embeddings are, but are not learnt."""
    return array.ndim == 2 and 0.999 < peak <= 1 and bool(np.isin(array[0], (0, 1)).all())


def _steps(ranges: Array, count: float, dtype: DType) -> Array:
    """The scales, in the weight's type, that cut `ranges` into `count` steps."""
    return np.maximum(ranges / count, ml_dtypes.finfo(dtype).smallest_normal).astype(dtype)


def _to_channels(array: Array, axis: int) -> tuple[Array, ...]:
    """Symmetric int8 codes, with a scale for each index of `axis`."""
    values = array.astype(FLOAT32)
    others = tuple(other for other in range(array.ndim) if other != axis)
    scales = _steps(np.abs(values).max(others, keepdims=True), 127, array.dtype)
    values /= scales.astype(FLOAT32)
    return np.rint(values, out=values).clip(-127, 127).astype(INT8), scales.reshape(-1)


def _to_blocks(array: Array, axis: int) -> tuple[Array, ...]:
    """uint4 codes, with a scale and a zero point for each block along `axis`."""
    rows = np.moveaxis(array, axis, 0)
    codes, scales, zeros = np.empty(rows.shape, UINT8), [], []
    for start in range(0, len(rows), _BLOCK):
        block = np.ascontiguousarray(rows[start : start + _BLOCK], FLOAT32)
        low, high = block.min(0, initial=0), block.max(0, initial=0)
        scales.append(_steps(high / 2 - low / 2, 7.5, array.dtype))
        step = scales[-1].astype(FLOAT32)
        zeros.append(np.rint(-low / step).clip(0, 15))
        codes[start : start + _BLOCK] = (np.rint(block / step) + zeros[-1]).clip(0, 15)
    parts = codes.astype(ml_dtypes.uint4), np.stack(scales), np.stack(zeros).astype(ml_dtypes.uint4)
    return tuple(np.moveaxis(part, 0, axis) for part in parts)
