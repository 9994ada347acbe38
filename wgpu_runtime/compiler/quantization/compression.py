"""Weight compression: rewrites nodes to read float16, int8 or int4 copies of their weights."""

import math
from collections import ChainMap
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from wgpu_runtime.compiler.quantization.rounding import BLOCK, to_blocks, to_channels
from wgpu_runtime.dtypes import FLOAT16, FLOAT32, FLOATS, Array, Shape
from wgpu_runtime.graph import ModelData, nested_nodes, subgraphs

#: Smaller weights would save next to nothing.
_MIN_ELEMENTS = 1024
#: Which input of each operator is its weight.
_WEIGHT_INPUTS = {"MatMul": 1, "Gemm": 1, "Conv": 1, "Gather": 0}

#: Maps a weight, or an Identity or Transpose of one, to (the weight's name, is transposed).
_Sources = ChainMap[str, tuple[str, bool]]


class _Compressed(NamedTuple):
    """The inputs and attributes of a DequantizeLinear, or a float16 weight's name and None."""

    names: list[str]
    attributes: dict[str, int] | None


def names_read(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
    for node in (inner for outer in nodes for inner in nested_nodes(outer)):
        yield from node.input
        yield from (value.name for graph in subgraphs(node) for value in graph.output)


class WeightCompressor:
    """Rewrites a model's graph for `dtype`, and collects the new initializers in `weights`."""

    def __init__(self, model: ModelData, dtype: str) -> None:
        self.weights: dict[str, Array] = {}
        #: The oldest opset that has what the new nodes need.
        self.opset = 0
        self._originals = model.weights
        self._dtype = dtype
        self._names = {*model.inputs, *model.weights.specs} | {
            name
            for outer in model.skeleton.graph.node
            for node in nested_nodes(outer)
            for name in (node.name, *node.input, *node.output)
        }
        self._stored: dict[tuple[str, int], _Compressed | None] = {}

    def rewrite(self, graph: onnx.GraphProto, outer: _Sources | None = None) -> None:
        """Rewrite the graph and its subgraphs in place. Each reader gets its own dequantisation."""
        outer = outer or ChainMap({name: (name, False) for name in self._originals.specs})
        own = {value.name: ("", False) for value in (*graph.input, *graph.initializer)}
        sources = outer.new_child(own)
        nodes: list[onnx.NodeProto] = []
        for node in onnx.GraphProto(node=graph.node).node:
            for inner in subgraphs(node):
                self.rewrite(inner, sources)
            is_standard = node.domain == "" and bool(node.input)
            source = sources.get(node.input[0]) if is_standard else None
            if source and node.op_type in ("Identity", "Transpose"):
                swaps = node.op_type == "Transpose" and _attribute(node, "perm", [1, 0]) != [0, 1]
                sources[node.output[0]] = source[0], source[1] != swaps
                if swaps and len(self._originals.specs.get(source[0], ((),))[0]) != 2:
                    del sources[node.output[0]]
            has_weight = is_standard and len(node.input) > 1 and node.op_type in _WEIGHT_INPUTS
            nodes += self._rewired(node, sources) if has_weight else [node]
        read, kept = {value.name for value in graph.output}, []
        for node in reversed(nodes):
            if not (node.output and node.output[0] in sources) or node.output[0] in read:
                read.update(names_read([node]))
                kept.append(node)
        del graph.node[:]
        graph.node.extend(reversed(kept))

    def _rewired(self, node: onnx.NodeProto, sources: _Sources) -> list[onnx.NodeProto]:
        index, is_table = _WEIGHT_INPUTS[node.op_type], node.op_type == "Gather"
        name, is_transposed = sources.get(node.input[index], ("", False))
        shape, dtype = self._originals.specs.get(name, ((), None))
        if dtype not in FLOATS or math.prod(shape) < _MIN_ELEMENTS or not _suits(node, shape):
            return [node]
        if is_table and _is_rotary_table(self._originals.array(name)):
            return [node]
        reads_rows = is_table or node.op_type == "Conv" or bool(_attribute(node, "transB", 0))
        key = name, 1 if self._dtype == "float16" else int(reads_rows != is_transposed)
        if key not in self._stored:
            self._stored[key] = self._store(*key)
        if (compressed := self._stored[key]) is None:
            return [node]
        nodes: list[onnx.NodeProto] = []

        def add(op_type: str, inputs: Iterable[str], **attributes: Any) -> list[str]:
            result = self._fresh(f"{name}/{op_type}")
            nodes.append(helper.make_node(op_type, list(inputs), [result], result, **attributes))
            return [result]

        value, is_half = compressed.names, compressed.attributes is None
        if compressed.attributes:
            value = add("DequantizeLinear", value, **compressed.attributes)
        if is_transposed:
            value = add("Transpose", value, perm=[1, 0])
        if is_half and not is_table:
            value = add("Cast", value, to=onnx.TensorProto.FLOAT)
        node.input[index] = value[0]
        nodes.append(node)
        if is_half and is_table:
            result, node.output[0] = node.output[0], self._fresh(node.output[0])
            nodes.append(helper.make_node("Cast", node.output, [result], to=onnx.TensorProto.FLOAT))
        return nodes

    def _store(self, name: str, k_axis: int) -> _Compressed | None:
        """Compress a weight whose products sum over `k_axis`. None if it cannot be."""
        array = self._originals.array(name)
        if not math.isfinite(peak := _peak(array)):
            return None
        if self._dtype == "float16":
            if array.dtype != FLOAT32 or peak > float(np.finfo(FLOAT16).max):
                return None
            return _Compressed([self._add_weight(f"{name}_float16", array.astype(FLOAT16))], None)
        has_whole_blocks = math.prod(array.shape[2:]) == 1 or array.shape[1] % BLOCK == 0
        if self._dtype == "int4" and has_whole_blocks:
            parts, opset = to_blocks(array, k_axis), 21
            attributes = {"axis": k_axis, "block_size": BLOCK}
        else:
            parts, opset = to_channels(array, 1 - k_axis), 19
            attributes = {"axis": 1 - k_axis}
        self.opset = max(self.opset, opset)
        roles = zip(("quantized", "scale", "zero_point"), parts, strict=False)
        names = [self._add_weight(f"{name}_{role}", part) for role, part in roles]
        return _Compressed(names, attributes)

    def _fresh(self, hint: str) -> str:
        name, count = hint, 1
        while name in self._names:
            name, count = f"{hint}_{count}", count + 1
        self._names.add(name)
        return name

    def _add_weight(self, hint: str, array: Array) -> str:
        name = self._fresh(hint)
        self.weights[name] = array
        return name


def _attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


def _suits(node: onnx.NodeProto, shape: Shape) -> bool:
    if node.op_type == "Conv":
        # Depthwise filters are few, and suffer the most.
        return len(shape) > 2 and (shape[1] > 1 or _attribute(node, "group", 1) == 1)
    return len(shape) == 2 and _attribute(node, "axis", 0) in (0, -2)


def _peak(array: Array) -> float:
    return max(float(array.max()), -float(array.min()))


def _is_rotary_table(array: Array) -> bool:
    """Whether it looks like a table of sines or cosines, which is gathered but is no embedding."""
    return bool(np.isin(array[0], (0, 1)).all()) and 0.999 < _peak(array) <= 1
