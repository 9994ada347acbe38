"""Lowering: turns a model's layers into layers that the backend can run.

It validates each layer, opens subgraphs, expands decompositions and function bodies, folds
constants, and marks the static values: those that derive from shapes and constants alone.
"""

import copy
import dataclasses
from collections.abc import Mapping, Sequence

from onnx import NodeProto, helper

from wgpu_runtime.compiler.decompositions import decompose
from wgpu_runtime.compiler.folding import (
    ConstantFolder,
    FoldResult,
    can_precompute,
    drop_dead_layers,
)
from wgpu_runtime.compiler.fragments import add_nodes
from wgpu_runtime.compiler.graph import Graph
from wgpu_runtime.compiler.legacy import upgrade
from wgpu_runtime.compiler.placement import reads_only_shape, why_no_shader
from wgpu_runtime.compiler.subgraphs import open_subgraph
from wgpu_runtime.compiler.validation import check_layer
from wgpu_runtime.dtypes import FLOATS
from wgpu_runtime.errors import Error, UnsupportedError
from wgpu_runtime.graph import (
    SUBGRAPH_ATTRIBUTES,
    Layer,
    Origin,
    function_body,
    node_of,
    onnx_type,
    operator_name,
    reads_of,
    to_layers,
)
from wgpu_runtime.ops import as_custom, find_operator


class Lowering:
    """One pass in topological order, as each layer's lowering depends on what was folded before."""

    def __init__(self, graph: Graph, *, on_gpu: bool, optimize: bool) -> None:
        self._folder = ConstantFolder(graph)
        self._on_gpu = on_gpu
        self._optimize = optimize

    def lower(self, graph: Graph) -> None:
        drop_dead_layers(graph)
        graph.layers = [new for old in graph.layers for new in self._lowered(graph, old)]
        drop_dead_layers(graph)

    def _lowered(self, graph: Graph, layer: Layer) -> Sequence[Layer]:
        if self._on_gpu and (custom := as_custom(layer)):
            return [custom]
        if upgraded := upgrade(graph, layer):
            layers = self._inlined(graph, layer, *upgraded, may_use_host=True)
            if layer not in layers:
                return layers
        check_layer(graph, layer)
        if control := graph.control(layer):
            graph.static.update(layer.outputs if control.is_static else ())
            return self._with_subgraphs(graph, layer)
        has_kernel = self._on_gpu and not self._optimize and find_operator(layer)
        if not has_kernel and (decomposition := decompose(graph, layer)):
            return self._inlined(graph, layer, *decomposition, may_use_host=True)
        layer = _plain_cast(graph, layer) if self._optimize else layer
        fold = self._folder.fold(graph, layer) if self._optimize else FoldResult.IMPOSSIBLE
        if fold is FoldResult.DONE:
            return []
        is_derived = all(map(graph.is_static, reads_of(layer))) and can_precompute(layer)
        is_derived = is_derived and not (self._on_gpu and _has_only_a_shader(graph, layer))
        # What is too large to fold is data like any, and the device computes it.
        if (is_derived and fold is not FoldResult.TOO_LARGE) or reads_only_shape(layer):
            graph.static.update(filter(None, layer.outputs))
        elif self._on_gpu and why_no_shader(graph, layer):
            return self._expanded(graph, layer)
        return [layer]

    def _with_subgraphs(self, graph: Graph, layer: Layer) -> Sequence[Layer]:
        attributes = SUBGRAPH_ATTRIBUTES.get(layer.op_type, ())
        is_if = layer.op_type == "If" and bool(layer.inputs)
        if is_if and self._optimize and (condition := graph.scalar(layer.inputs[0])) is not None:
            taken = open_subgraph(graph, layer, attributes[not condition.item()], layer.outputs)
            self.lower(taken)
            return taken.layers
        bodies = {attribute: open_subgraph(graph, layer, attribute) for attribute in attributes}
        for body in bodies.values():
            # A Loop's iteration number is static, and so is its condition: true in the body.
            graph.static.update(body.inputs[:2] if layer.op_type == "Loop" else ())
            self.lower(body)
        graph.subgraphs[layer] = bodies
        if is_if and graph.is_static(layer.inputs[0]):
            for name, *results in zip(
                layer.outputs, *(body.outputs for body in bodies.values()), strict=False
            ):
                if name and all(_stays_on_host(graph, result) for result in results):
                    graph.static.add(name)
        return [layer]

    def _expanded(self, graph: Graph, layer: Layer) -> Sequence[Layer]:
        """The layer's function body if all of that has shaders, and else the layer."""
        input_types = [onnx_type(graph.type_of(name)) for name in layer.inputs]
        prefix = layer.name + "/"
        function = function_body(layer, input_types, lambda x: graph.fresh_name(f"{prefix}{x}'"))
        return self._inlined(graph, layer, *function) if function else [layer]

    def _inlined(
        self,
        graph: Graph,
        layer: Layer,
        nodes: Sequence[NodeProto],
        opsets: Mapping[str, int],
        may_use_host: bool = False,
    ) -> Sequence[Layer]:
        """The lowered `nodes` that replace the layer, or on failure the layer itself."""
        outputs = tuple(filter(None, layer.outputs))
        body, origin = copy.copy(graph), Origin(f"the body of {layer.op_type}")
        body.outputs, body.opsets = outputs, {**graph.opsets, **opsets}
        known_constants = len(graph.constants)
        try:
            body.layers = add_nodes(body, nodes, reads_of(layer), origin, layer.sources)
            made = {name for node in nodes for name in node.output}
            self.lower(body)
            if made.issuperset(outputs) and (may_use_host or not _needs_host(body)):
                return body.layers
        except Error:
            pass  # Some bodies read an optional input that this layer leaves out.
        while len(graph.constants) > known_constants:
            graph.constants.popitem()
        graph.static.difference_update(outputs)
        return [layer]


def _plain_cast(graph: Graph, layer: Layer) -> Layer:
    """Rewrite CastLike as Cast, which fuses and folds without depending on a second input."""
    dtype = graph.dtype(layer.inputs[1]) if operator_name(layer) == "CastLike" else None
    if dtype is None or (original := node_of(layer)) is None:
        return layer
    to, inputs = helper.np_dtype_to_tensor_dtype(dtype), layer.inputs[:1]
    node = helper.make_node("Cast", inputs, layer.outputs, layer.name, to=to)
    node.attribute.extend(original.attribute)
    (cast,) = to_layers([node], {"": layer.opset})
    return dataclasses.replace(cast, sources=layer.sources)


def _has_only_a_shader(graph: Graph, layer: Layer) -> bool:
    """Whether the host cannot run it, as for most contrib operators. It then cannot be static."""
    if why_no_shader(graph, layer):
        return False
    try:
        graph.host_operator(layer)
    except UnsupportedError:
        return True
    return False


def _stays_on_host(graph: Graph, name: str) -> bool:
    is_small = graph.is_static(name) and not graph.is_weight(name)
    return is_small and graph.dtype(name) not in FLOATS


def _needs_host(graph: Graph) -> bool:
    return any(
        why_no_shader(inner, layer) and graph.static.isdisjoint(layer.outputs)
        for inner in graph.with_subgraphs()
        for layer in inner.layers
    )
