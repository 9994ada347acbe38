"""Fuses the MatMul-Softmax-MatMul pattern of exported attention into one layer."""

import math

from wgpu_runtime.compiler.graph import Graph, UseDef, fused_layer, other_input
from wgpu_runtime.dtypes import FLOATS
from wgpu_runtime.graph import Layer


def fuse_attention(graph: Graph) -> None:
    """Match MatMul, optional scales and additive mask, Softmax, optional NaN guard, and MatMul."""
    use_def = UseDef(graph)
    replacements: dict[Layer, list[Layer]] = {}
    for layer in graph.layers:
        if use_def.is_gpu(layer, "Softmax") and (found := _attention_at(graph, use_def, layer)):
            replacements[found[0]] = [found[1]]
    graph.replace(replacements)


def _attention_at(graph: Graph, use_def: UseDef, softmax: Layer) -> tuple[Layer, Layer] | None:
    """The last layer of the pattern around this Softmax, and the layer that replaces it."""
    scores, rank = softmax.inputs[0], graph.rank(softmax.inputs[0])
    axis = softmax.attributes.get("axis", 1 if softmax.opset < 13 else -1)
    guard = _nan_guard(graph, use_def, softmax.outputs[0])
    weights = guard[-1].outputs[0] if guard else softmax.outputs[0]
    last = use_def.match_reader(weights, "MatMul")
    # Where the rank is unknown, the operator finds out whether the axis is the last.
    is_last = axis in (-1, rank - 1) if rank else axis >= -1
    if not is_last or not last or last.inputs[1] == weights:
        return None
    add = use_def.match_producer(scores, "Add")
    for scaled in add.inputs if add else (scores,):
        products, scale, scalings = _unscaled(graph, use_def, scaled)
        first = use_def.match_producer(products, "MatMul")
        # With constant keys or values, a plain product with a packed weight is faster.
        if first is None or not graph.constants.keys().isdisjoint(
            (first.inputs[1], last.inputs[1])
        ):
            continue
        factors = [_unscaled(graph, use_def, name) for name in first.inputs]
        inputs = [factor[0] for factor in factors] + [last.inputs[1]]
        mask, masking = _mask(graph, use_def, other_input(add, scaled)) if add else ("", [])
        inputs += [mask] if add else []
        scale *= math.prod(factor[1] for factor in factors)
        parts = [
            *factors[0][2],
            *factors[1][2],
            first,
            *scalings,
            *masking,
            *([add] if add else []),
            softmax,
            *guard,
            last,
        ]
        if (add and add.inputs[0] == add.inputs[1]) or graph.dtype(scores) not in FLOATS:
            return None
        attributes = {"scale": scale, "axis": axis, "guarded": bool(guard)}
        return last, fused_layer("Attention", parts, inputs, **attributes)
    return None


def _mask(graph: Graph, use_def: UseDef, name: str) -> tuple[str, list[Layer]]:
    """The condition of a Where(keep, 0, -inf), and that layer. Any other mask as it is."""
    where = use_def.match_producer(name, "Where")
    values = [graph.scalar(x) for x in where.inputs[1:]] if where else []
    if where and [x.item() for x in values if x is not None and x.ndim <= 1] == [0, -math.inf]:
        return where.inputs[0], [where]
    return name, []


def _unscaled(graph: Graph, use_def: UseDef, name: str) -> tuple[str, float, list[Layer]]:
    """Strip scalar Mul and Div layers from `name`. Returns (their input, scale, the layers)."""
    scale = 1.0
    layers: list[Layer] = []
    while layer := use_def.match_producer(name, "Mul", "Div"):
        candidates = layer.inputs[::-1] if layer.op_type == "Mul" else layer.inputs[1:]
        factor = next((x for x in candidates if graph.scalar(x) is not None), None)
        if factor is None or len(graph.constants[factor].shape) > 1:
            break
        value = float(graph.constants[factor].array().item())
        if not 1e-6 < abs(value) < 1e6:
            break
        scale *= value if layer.op_type == "Mul" else 1 / value
        name = other_input(layer, factor)
        layers.insert(0, layer)
    return name, scale, layers


def _nan_guard(graph: Graph, use_def: UseDef, name: str) -> list[Layer]:
    """Where(IsNaN(x), 0, x), if nothing else reads x."""
    readers = use_def.readers[name]
    if len(readers) != 2 or use_def.is_output(name) or not use_def.is_gpu(readers[0], "IsNaN"):
        return []
    test, where = readers
    if use_def.match_reader(test.outputs[0], "Where") is not where or where.inputs[2] != name:
        return []
    zero = graph.scalar(where.inputs[1])
    return readers if zero is not None and zero.ndim <= 1 and zero.item() == 0 else []
