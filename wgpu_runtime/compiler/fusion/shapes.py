"""Fuses all arithmetic on one tensor's shape into one layer.

Exporters spell out each `x.view(batch, length, -1, 64)` in a dozen layers. Those are most of a
language model's graph, and each new length would run them all.
"""

import dataclasses
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from wgpu_runtime.compiler.folding import ConstantFolder, FoldResult
from wgpu_runtime.compiler.fragments import literal
from wgpu_runtime.compiler.graph import Graph, Placement, UseDef, fused_layer
from wgpu_runtime.dtypes import BOOL, INT64, Array, DType, Shape, stand_in
from wgpu_runtime.errors import Error, InputError
from wgpu_runtime.graph import SMALL_ELEMENTS, Layer, operator_name

#: These only move elements: those of their first input, or for Concat of all.
_MOVES = frozenset(
    {"Concat", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
)
_FUNCTIONS: dict[str, Callable[..., int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda a, b: a // b if a >= 0 else -(-a // b),
    "Equal": operator.eq,
    "Where": lambda condition, a, b: a if condition else b,
    "Cast": int,
}
#: Terms are trees, which a long chain of layers would make slow to evaluate.
_MAX_TERM_SIZE = 32


@dataclasses.dataclass(frozen=True)
class SymbolicInt:
    """A term: a "number", the length of an "axis", or one of the functions of other terms."""

    kind: str
    operands: tuple[Any, ...]
    size: int = 1

    def value(self, shape: Shape) -> int:
        if self.kind in _FUNCTIONS:
            return _FUNCTIONS[self.kind](*[x.value(shape) for x in self.operands])
        return shape[self.operands[0]] if self.kind == "axis" else self.operands[0]


class _SymbolicArray(NamedTuple):
    """An array of terms in the shape of the tensor `source`. A constant has none."""

    source: str | None
    terms: Array


def evaluate_shapes(
    ctx: object,
    x: Array,
    *,
    rank: int,
    results: Sequence[tuple[DType, Shape, Sequence[SymbolicInt]]],
) -> list[Array]:
    """The operator of the fused layer, which runs on the host."""
    if x.ndim != rank:
        raise InputError(f"the model's own operators give its input the rank {rank}")
    try:
        return [
            np.array([term.value(x.shape) for term in terms], dtype).reshape(shape)
            for dtype, shape, terms in results
        ]
    except OverflowError:
        raise InputError("a size that it computes does not fit int64") from None


def fuse_shape_arithmetic(graph: Graph) -> None:
    known: dict[str, _SymbolicArray] = {}
    groups = defaultdict[str, list[Layer]](list)
    folder, replacements = ConstantFolder(graph), dict[Layer, list[Layer]]()
    for layer in graph.layers:
        if graph.placement(layer) is not Placement.STATIC:
            if reshape := _with_constant_target(graph, layer, known):
                replacements[layer] = [reshape]
            continue
        name, source = layer.outputs[0], layer.inputs[0] if layer.inputs else ""
        if operator_name(layer) == "Shape" and source in known:
            (shape,) = graph.host_operator(layer)(stand_in(known[source].terms.shape, INT64))
            graph.constants[name], replacements[layer] = literal(shape), []
        elif folder.fold(graph, layer) is FoldResult.DONE:
            replacements[layer] = []
        elif (result := _follow(graph, layer, known)) and result.source:
            known[name] = result
            groups[result.source].append(layer)
    graph.replace(replacements)
    use_def = UseDef(graph)
    for source, parts in groups.items():
        inside = set(parts)
        names = [
            name
            for (name,) in (layer.outputs for layer in parts)
            if use_def.is_output(name) or not inside.issuperset(use_def.readers[name])
        ]
        if names and len(parts) > 1:
            results = [
                (graph.dtype(x), known[x].terms.shape, (*known[x].terms.flat,)) for x in names
            ]
            fused = fused_layer("Shapes", parts, [source], rank=graph.rank(source), results=results)
            fused = dataclasses.replace(fused, outputs=tuple(names))
            graph.placements[fused] = Placement.STATIC
            # In the place of the first, so that the tensor lives no longer than before.
            replacements |= {layer: [] for layer in parts} | {parts[0]: [fused]}
    graph.replace(replacements)


def _with_constant_target(
    graph: Graph, layer: Layer, known: dict[str, _SymbolicArray]
) -> Layer | None:
    """A Reshape that keeps some of its input's own lengths can say so with zeros."""
    if operator_name(layer) != "Reshape" or graph.placement(layer) is not Placement.GPU:
        return None
    x, target = layer.inputs[0], known.get(layer.inputs[-1])
    if target is None or target.source != x:
        return None
    lengths = []
    for axis, term in enumerate(target.terms.flat):
        is_kept = term == SymbolicInt("axis", (axis,))
        if not is_kept and (term.kind != "number" or term.operands == (0,)):
            return None
        lengths.append(0 if is_kept else term.operands[0])
    name = graph.add_constant(f"{layer.name}/shape", literal(np.array(lengths, INT64)))
    return dataclasses.replace(layer, inputs=(x, name), attributes=MappingProxyType({}))


def _follow(graph: Graph, layer: Layer, known: dict[str, _SymbolicArray]) -> _SymbolicArray | None:
    """The layer's result, if it derives from one tensor's shape and from small constants."""
    op_type, names = operator_name(layer), [name for name in layer.inputs if name]
    if op_type == "Shape":
        if (rank := graph.rank(names[0])) is None:
            return None
        axes = range(rank)[layer.attributes.get("start") : layer.attributes.get("end")]
        return _SymbolicArray(
            names[0], np.array([SymbolicInt("axis", (axis,)) for axis in axes], object)
        )
    if op_type not in (*_MOVES, *_FUNCTIONS):
        return None
    count = 1 if op_type in _MOVES - {"Concat"} else len(names)
    inputs = [x for name in names[:count] if (x := known.get(name) or _constant(graph, name))]
    sources, others = {x.source for x in inputs} - {None}, names[count:]
    if len(inputs) < count or len(sources) != 1 or not all(x in graph.constants for x in others):
        return None
    try:
        if op_type in _MOVES:
            terms = _moved(graph, layer, [x.terms for x in inputs], others)
        else:
            terms = _computed(graph, layer, [x.terms for x in inputs])
    except (Error, ValueError):
        return None  # The layer stays, and reports it when it runs.
    if terms is None or terms.size > SMALL_ELEMENTS:
        return None
    return _SymbolicArray(sources.pop(), terms)


def _constant(graph: Graph, name: str) -> _SymbolicArray | None:
    constant = graph.constants.get(name)
    if not constant or constant.size > SMALL_ELEMENTS or constant.dtype != INT64:
        return None
    terms = [SymbolicInt("number", (x,)) for x in constant.array().ravel().tolist()]
    return _SymbolicArray(None, np.array(terms, object).reshape(constant.shape))


def _moved(graph: Graph, layer: Layer, inputs: list[Array], others: list[str]) -> Array | None:
    """The operator itself moves the terms' positions."""
    if graph.dtype(layer.outputs[0]) != INT64:
        return None
    terms = np.concatenate([x.ravel() for x in inputs])
    parts = np.split(np.arange(terms.size), np.cumsum([x.size for x in inputs])[:-1])
    positions = [part.reshape(x.shape) for part, x in zip(parts, inputs, strict=True)]
    (moved,) = graph.host_operator(layer)(*positions, *(graph.constants[x].array() for x in others))
    return np.asarray(terms[moved], object)


def _computed(graph: Graph, layer: Layer, inputs: list[Array]) -> Array | None:
    op_type = layer.op_type
    if graph.dtype(layer.outputs[0]) != (BOOL if op_type == "Equal" else INT64) or layer.opset < 7:
        return None
    if op_type == "Div" and not all(
        x.kind == "number" and x.operands > (0,) for x in inputs[1].flat
    ):
        return None
    combine = np.vectorize(
        lambda *x: SymbolicInt(op_type, x, 1 + sum(each.size for each in x)), "O"
    )
    terms: Array = combine(*inputs)
    return terms if all(term.size <= _MAX_TERM_SIZE for term in terms.flat) else None
