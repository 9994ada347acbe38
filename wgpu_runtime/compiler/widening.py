"""Keeps the values around a float16 sum in float32, so that no spelling of a norm overflows.

Three kinds of value stay wide:

- a *product* on its way into a sum or a softmax: a square, say, and what is made of it;
- a *total*: the sum itself, and what follows from it elementwise;
- a *root* of a total. Dividing by one completes the norm, and its result is narrow again.

A wide value is a twin with a name of its own. What a layer reads depends on its ancestors alone,
so it is the same whichever outputs are asked for.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from onnx import helper

from wgpu_runtime.compiler.graph import Graph, Placement
from wgpu_runtime.dtypes import FLOAT16, FLOAT32, FLOATS, DType
from wgpu_runtime.graph import Constant, Layer, info_from_onnx, operator_name, reads_of, to_layers
from wgpu_runtime.ops import FUSED, FUSIBLE

_MOVES = frozenset(
    {"Concat", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Slice", "Split"}
    | {"Squeeze", "Tile", "Transpose", "Unsqueeze"}
)
#: These pass a wide value on. A Cast to float16 always rounds.
_CARRIERS = (FUSIBLE - {"Cast"}) | _MOVES | {"Mean", "ReduceMax", "ReduceMin"}
_PRODUCTS = frozenset({"Exp", "Mul", "Pow"})
_LENGTHS = frozenset({"GlobalLpPool", "LpPool", "ReduceL2"})
_SUMS = _LENGTHS | {
    *("AveragePool", "CumSum", "GlobalAveragePool", "ReduceL1", "ReduceLogSum", "ReduceLogSumExp"),
    *("ReduceMean", "ReduceSum", "ReduceSumSquare"),
}
#: These count as sums only if they add up squares.
_CONTRACTIONS = frozenset({"Conv", "Einsum", "Gemm", "MatMul"})
_CAST_OPSET = 21
#: These hold a sum and the division by it.
_NORMS = frozenset({"LogSoftmax", "LpNormalization", "Softmax", f"{FUSED}.Normalization"})


class _Regions:
    """Finds the wide values among those of `layers` that have the type `dtype`."""

    def __init__(self, graph: Graph, layers: Sequence[Layer], dtype: DType) -> None:
        self._graph = graph
        self._dtype = dtype
        #: The layers that read wide values, in place of the narrow ones.
        self.readers: set[Layer] = set()
        #: The products and totals, which such a layer may ask for.
        self.available: set[str] = set()
        self._totals: set[str] = set()
        self._roots: set[str] = set()
        self._squares: set[str] = set()
        #: For a value that was only moved, where it came from.
        self._origins: dict[str, str] = {}
        for layer in layers:
            result = graph.dtype(layer.outputs[0]) if layer.outputs else None
            # The model may itself go on in float32, after a square has overflowed.
            goes_on = result == FLOAT32 and not self.available.isdisjoint(layer.inputs)
            if result == dtype or goes_on:
                self._classify(layer)
        #: The values that some reader does ask for.
        self.wide: set[str] = set()
        for layer in reversed(layers):
            if layer in self.readers or not self.wide.isdisjoint(layer.outputs):
                self.wide.update(self.available.intersection(layer.inputs))

    def _classify(self, layer: Layer) -> None:
        kind, results = operator_name(layer), list(filter(None, layer.outputs))
        if kind == "Cast" and self._graph.dtype(layer.outputs[0]) == FLOAT32:
            kind = "Identity"
        variables = [
            name
            for name in layer.inputs
            if self._graph.dtype(name) in FLOATS and self._graph.scalar(name) is None
        ]
        origins = [self._origins.get(name, name) for name in variables]
        multiplies_itself = len(set(origins)) < len(origins)
        has_square = not self._squares.isdisjoint(origins)
        if kind in _MOVES and len(origins) == 1:
            self._origins.update(dict.fromkeys(results, origins[0]))
        elif kind == "Pow" or (kind == "Mul" and (multiplies_itself or has_square)):
            self._squares.update(results)
        is_sum = kind in _SUMS or (
            kind in _CONTRACTIONS and (multiplies_itself or has_square or len(layer.inputs) == 1)
        )
        follows = kind in _CARRIERS and not self._totals.isdisjoint(variables)
        if is_sum or (follows and kind not in _MOVES) or kind in _NORMS:
            self.readers.add(layer)
        roots = [name in self._roots for name in variables]
        completes_norm = kind in ("Div", "Mul") and any(roots) and not all(roots)
        if is_sum or (follows and not completes_norm):
            self._totals.update(results)
            self.available.update(results)
            if kind in _LENGTHS or self._takes_root(layer) or (follows and all(roots)):
                self._roots.update(results)
        elif not follows and (
            kind in _PRODUCTS
            or (kind in _CONTRACTIONS and self._graph.constants.keys().isdisjoint(variables))
            or (kind in _CARRIERS and not self.available.isdisjoint(variables))
        ):
            self.available.update(results)

    def _takes_root(self, layer: Layer) -> bool:
        exponent = self._graph.scalar(layer.inputs[-1]) if layer.op_type == "Pow" else None
        return layer.op_type == "Sqrt" or (exponent is not None and abs(exponent.item()) < 1)


def values_around_sums(graph: Graph) -> set[str]:
    """The float32 values that would have to be widened if they were float16."""
    return _Regions(graph, graph.layers, FLOAT32).wide


def widen_sums(graph: Graph) -> None:
    layers = [x for x in graph.layers if graph.placement(x) is not Placement.STATIC]
    _widen(graph, layers, is_placed=True)


def widen_constant_sums(graph: Graph) -> None:
    """The same for the layers that derive from weights alone, before they are folded."""
    known, layers = set(graph.constants), []
    for layer in graph.layers:
        if layer.inputs and known.issuperset(reads_of(layer)):
            known.update(layer.outputs)
            layers.append(layer)
    _widen(graph, layers, is_placed=False)


def _widen(graph: Graph, layers: Sequence[Layer], *, is_placed: bool) -> None:
    regions = _Regions(graph, layers, FLOAT16)
    twins: dict[str, str] = {}
    copies: dict[str, str] = {}
    replacements: dict[Layer, list[Layer]] = {}
    for layer in layers:
        is_reader = layer in regions.readers
        if regions.wide.isdisjoint((*layer.outputs, *(layer.inputs if is_reader else ()))):
            continue
        new = []
        is_kernel = is_placed and graph.placement(layer) is Placement.GPU
        takes_narrow_weights = is_kernel and layer.op_type in ("Conv", "Gemm", "MatMul")
        for index, name in enumerate(layer.inputs):
            is_weight = index and takes_narrow_weights and name in graph.constants
            is_done = name in twins or name in copies or is_weight
            if graph.dtype(name) == FLOAT16 and not is_done:
                copies[name] = _twin(graph, name)
                new += _cast(graph, layer, name, copies[name])
        inputs = tuple(twins.get(name) or copies.get(name, name) for name in layer.inputs)
        is_wide = is_reader and graph.dtype(layer.outputs[0]) == FLOAT32
        outputs = tuple(x if is_wide or not x else _twin(graph, x) for x in layer.outputs)
        title = layer.name if is_reader else f"{layer.name}/float32"
        new.append(dataclasses.replace(layer, name=title, inputs=inputs, outputs=outputs))
        for name, twin in zip(layer.outputs, outputs, strict=True):
            if name in regions.wide:
                twins[name] = twin
            if is_reader and twin != name:
                new += _cast(graph, layer, twin, name)
        if layer in graph.host_reasons:
            graph.placements.update(dict.fromkeys(new, Placement.HOST))
            graph.host_reasons.update(dict.fromkeys(new, graph.host_reasons[layer]))
        # A product's other readers still get what the model says.
        replacements[layer] = new if is_reader else [*new, layer]
    graph.replace(replacements)


def _twin(graph: Graph, name: str) -> str:
    """A new float32 value with the shape of `name`."""
    twin = graph.fresh_name(f"{name}/float32")
    declared = helper.make_tensor_type_proto(_element(FLOAT32), graph.type_of(name).shape)
    graph.types[twin] = info_from_onnx(twin, declared)
    return twin


def _cast(graph: Graph, layer: Layer, source: str, target: str) -> list[Layer]:
    """The layers that convert `source` into `target`: none for a scalar, which stays a constant."""
    dtype = FLOAT32 if graph.dtype(source) == FLOAT16 else FLOAT16
    if graph.scalar(source) is not None:
        parent, convert = graph.constants[source], functools.partial(np.asarray, dtype=dtype)
        graph.constants[target] = Constant.derive(dtype, parent.shape, dtype, convert, (parent,))
        return []
    node = helper.make_node("Cast", [source], [target], f"{target}/Cast", to=_element(dtype))
    (cast,) = to_layers([node], {"": _CAST_OPSET})
    return [dataclasses.replace(cast, sources=layer.sources)]


def _element(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))
