"""Constant folding and dead code elimination."""

import enum
import functools
from collections.abc import Sequence

import numpy as np

from wgpu_runtime.compiler.graph import Graph
from wgpu_runtime.compiler.host_sizes import oversized_result_bytes
from wgpu_runtime.compiler.placement import reads_only_shape
from wgpu_runtime.dtypes import Array, stand_in
from wgpu_runtime.errors import Error
from wgpu_runtime.graph import Constant, Layer, node_of, reads_of, subgraphs
from wgpu_runtime.limits import MAX_FOLDED_BYTES, MAX_TOTAL_FOLDED_BYTES
from wgpu_runtime.ops import HostOperator

#: Results up to this size are always folded, and their values are kept.
_SMALL_BYTES = 4096
#: A larger result is recomputed on demand, through a chain of at most this many layers.
_LONGEST_CHAIN = 32
#: Large results are cached until their upload, up to this total. The rest are recomputed.
_MAX_WAITING_BYTES = 256 << 20
#: The folding budget grows by this multiple of the weights: each may be cast, transposed, scaled.
_FOLDS_PER_WEIGHT = 4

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
    node = node_of(layer)
    has_subgraphs = node is not None and any(subgraphs(node))
    return layer.op_type not in _NEVER_PRECOMPUTED and not has_subgraphs


def drop_dead_layers(graph: Graph) -> None:
    needed = set(graph.outputs)
    kept = []
    for layer in reversed(graph.layers):
        if not needed.isdisjoint(layer.outputs):
            needed.update(reads_of(layer))
            kept.append(layer)
    graph.layers = kept[::-1]


class FoldResult(enum.Enum):
    DONE = enum.auto()
    IMPOSSIBLE = enum.auto()
    TOO_LARGE = enum.auto()


class ConstantFolder:
    """Folds the constant layers of one model, within a memory budget."""

    def __init__(self, graph: Graph) -> None:
        weights = sum(constant.nbytes for constant in graph.constants.values())
        self._room = MAX_TOTAL_FOLDED_BYTES + _FOLDS_PER_WEIGHT * weights
        self._waiting_bytes = 0
        self._chain_lengths: dict[Constant, int] = {}

    def fold(self, graph: Graph, layer: Layer) -> FoldResult:
        """Turn the layer's outputs into constants, if all that it reads is constant."""
        if not all(name in graph.constants for name in reads_of(layer)) or not can_precompute(
            layer
        ):
            return FoldResult.IMPOSSIBLE
        parents = [graph.constants[name] for name in reads_of(layer)]
        read = sum(parent.nbytes for parent in set(parents))
        limit = max(min(max(MAX_FOLDED_BYTES, read), self._room), _SMALL_BYTES)
        if reads_only_shape(layer):
            arrays = [stand_in(x.shape, x.dtype) for x in parents]
        else:
            arrays = [parent.array() for parent in parents]
        try:
            if oversized_result_bytes(limit, layer, graph.opsets, arrays):
                return FoldResult.TOO_LARGE
            operator = graph.host_operator(layer)
            results = operator(*arrays)
        except Error:
            return FoldResult.IMPOSSIBLE  # It is reported later, with whatever else is wrong.
        if not all(isinstance(result, np.ndarray) for result in results):
            return FoldResult.IMPOSSIBLE
        # The estimate skips layers that cannot grow, but their copies count against the budget.
        if (nbytes := sum(result.nbytes for result in results)) > limit:
            return FoldResult.TOO_LARGE
        self._room -= nbytes
        self._store(graph, layer, operator, parents, results)
        return FoldResult.DONE

    def _store(
        self,
        graph: Graph,
        layer: Layer,
        operator: HostOperator,
        parents: Sequence[Constant],
        results: Sequence[Array],
    ) -> None:
        length = 1 + max((self._chain_lengths.get(parent, 0) for parent in parents), default=0)
        for index, (name, result) in enumerate(zip(layer.outputs, results, strict=True)):
            identity = (graph.identity, name), result.shape, result.dtype
            if result.nbytes <= _SMALL_BYTES or length > _LONGEST_CHAIN:
                # A copy, since a view would keep all of its input alive.
                kept = result.copy()
                graph.constants[name] = Constant(*identity, functools.partial(np.asarray, kept))
            else:
                compute = functools.partial(_one_result, operator, index)
                self._waiting_bytes += result.nbytes
                waiting = result if self._waiting_bytes <= _MAX_WAITING_BYTES else None
                graph.constants[name] = Constant(*identity, compute, parents, waiting)
                self._chain_lengths[graph.constants[name]] = length
        graph.constants.pop("", None)


def _one_result(operator: HostOperator, index: int, *arrays: Array) -> Array:
    return operator(*arrays)[index]
