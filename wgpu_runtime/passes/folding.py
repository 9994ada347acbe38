"""Removes the work that no run needs to do."""

import functools
import math

import numpy as np

from wgpu_runtime.dtypes import Array
from wgpu_runtime.errors import Error
from wgpu_runtime.graph.constant import Constant
from wgpu_runtime.graph.layer import Layer
from wgpu_runtime.graph.nodes import subgraphs
from wgpu_runtime.ops.host import HostOperator
from wgpu_runtime.passes.graph import Graph

#: A layer is not folded if its result is larger than this and than its inputs.
MAX_FOLDED_BYTES = 64 << 20

_NEVER_PRECOMPUTED = frozenset(
    {
        "Bernoulli",
        "Dropout",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
        # Dequantised weights would take several times the memory.
        "DequantizeLinear",
    }
)


def can_precompute(layer: Layer) -> bool:
    """Whether the host may compute it once, given inputs that never change."""
    has_subgraphs = layer._node is not None and any(subgraphs(layer._node))
    return layer.op_type not in _NEVER_PRECOMPUTED and not has_subgraphs


def drop_dead_layers(graph: Graph) -> None:
    needed = set(graph.outputs)
    kept = []
    for layer in reversed(graph.layers):
        if not needed.isdisjoint(layer.outputs):
            needed.update(layer._reads)
            kept.append(layer)
    graph.layers = kept[::-1]


def fold_layer(graph: Graph, layer: Layer) -> bool:
    """Make its outputs constants, if it reads nothing else and they are not too large."""
    if not all(name in graph.constants for name in layer._reads) or not can_precompute(layer):
        return False
    parents = [graph.constants[name] for name in layer._reads]
    limit = max(MAX_FOLDED_BYTES, sum(parent.nbytes for parent in parents))
    if _expected_bytes(graph, layer, parents) > limit:
        return False
    try:
        operator = graph.host_operator(layer)
        results = operator(*(parent.array() for parent in parents))
    except Error:
        return False  # It is reported later, with whatever else is wrong.
    if not all(isinstance(result, np.ndarray) for result in results):
        return False
    for index, (name, result) in enumerate(zip(layer.outputs, results, strict=True)):
        compute = functools.partial(_one_result, operator, index)
        key = graph.identity, name
        graph.constants[name] = Constant(key, result.shape, result.dtype, compute, parents, result)
    graph.constants.pop("", None)
    return True


def _one_result(operator: HostOperator, index: int, *arrays: Array) -> Array:
    return operator(*arrays)[index]


def _expected_bytes(graph: Graph, layer: Layer, parents: list[Constant]) -> int:
    dtype = graph.dtype(layer.outputs[0])
    if dtype is None:
        return 0
    # Inference cannot see a shape that was itself only just folded.
    if layer.op_type in ("ConstantOfShape", "Expand", "Tile"):
        count = math.prod(parents[-1].array().reshape(-1).tolist())
        return count * dtype.itemsize * (parents[0].size if layer.op_type == "Tile" else 1)
    return math.prod(graph.types[layer.outputs[0]]._guess_shape(1) or ()) * dtype.itemsize
