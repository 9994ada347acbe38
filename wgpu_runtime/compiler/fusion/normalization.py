"""Folds BatchNormalization into Conv, and fuses decomposed layer and RMS normalisations."""

import dataclasses
import functools

import numpy as np

from wgpu_runtime.compiler.graph import Graph, UseDef, fused_layer, other_input, sources_of
from wgpu_runtime.dtypes import FLOAT32, FLOAT64, FLOATS, Array
from wgpu_runtime.graph import Constant, Layer


def fold_batch_norm(graph: Graph) -> None:
    use_def = UseDef(graph)
    replacements: dict[Layer, list[Layer]] = {}
    for norm in graph.layers:
        conv = use_def.is_gpu(norm, "BatchNormalization") and use_def.match_producer(
            norm.inputs[0], "Conv"
        )
        if not conv or not all(
            name in graph.constants for name in conv.inputs[1:] + norm.inputs[1:]
        ):
            continue
        if norm.attributes.get("training_mode") or len(norm.outputs) > 1:
            continue  # It takes its statistics from the batch.
        filters, *bias = (graph.constants[name] for name in conv.inputs[1:])
        scale, shift, mean, variance = (graph.constants[name] for name in norm.inputs[1:])
        channels = filters.shape[:1]
        if filters.dtype != FLOAT32 or {c.shape for c in (scale, shift, mean, variance, *bias)} != {
            channels
        }:
            continue
        epsilon = norm.attributes.get("epsilon", 1e-5)
        gain = Constant.derive(
            ("gain", epsilon),
            channels,
            FLOAT64,
            functools.partial(_gain, epsilon),
            (scale, variance),
        )
        if not np.isfinite(gain.array()).all():
            continue  # Infinite filters would give NaN where the layers give infinity.
        weights = (
            Constant.derive(
                "scaled filters", filters.shape, FLOAT32, _scaled, (filters, gain), [0]
            ),
            Constant.derive(
                "shifted bias", channels, FLOAT32, _shifted, (gain, shift, mean, *bias)
            ),
        )
        names = [graph.add_constant(f"{norm.name}/{i}", weight) for i, weight in enumerate(weights)]
        replacements[norm] = [
            dataclasses.replace(
                conv,
                inputs=(conv.inputs[0], *names),
                outputs=norm.outputs,
                sources=sources_of([conv, norm]),
            )
        ]
    graph.replace(replacements)


def _gain(epsilon: float, scale: Array, variance: Array) -> Array:
    with np.errstate(all="ignore"):
        return scale.astype(FLOAT64) / np.sqrt(variance.astype(FLOAT64) + epsilon)


def _scaled(filters: Array, gain: Array) -> Array:
    return filters * gain.astype(FLOAT32).reshape(-1, *[1] * (filters.ndim - 1))


def _shifted(gain: Array, shift: Array, mean: Array, bias: Array | float = 0.0) -> Array:
    return ((bias - mean.astype(FLOAT64)) * gain + shift.astype(FLOAT64)).astype(FLOAT32)


def fuse_normalization(graph: Graph) -> None:
    """Match x / sqrt(mean(x²) + epsilon), with optional centring, scale and bias."""
    use_def = UseDef(graph)
    replacements: dict[Layer, list[Layer]] = {}
    for layer in graph.layers:
        if use_def.is_gpu(layer, "Sqrt") and (found := _normalization_at(graph, use_def, layer)):
            replacements[found[0]] = [found[1]]
    graph.replace(replacements)


def _normalization_at(graph: Graph, use_def: UseDef, root: Layer) -> tuple[Layer, Layer] | None:
    """The last layer of the pattern around this square root, and what replaces it."""
    add = use_def.match_producer(root.inputs[0], "Add")
    epsilons = [name for name in add.inputs if graph.scalar(name) is not None] if add else []
    if add is None or len(epsilons) != 1 or graph.constants[epsilons[0]].shape not in ((), (1,)):
        return None
    variance = use_def.match_producer(other_input(add, epsilons[0]), "ReduceMean")
    square = variance and use_def.match_producer(variance.inputs[0], "Pow", "Mul")
    if variance is None or square is None:
        return None
    x, second = square.inputs
    axes = _kept_axes(graph, variance)
    is_square = second == x if square.op_type == "Mul" else _is_plainly(graph, second, 2)
    division = _division(graph, use_def, x, root.outputs[0])
    if not axes or not is_square or not division or graph.dtype(x) not in FLOATS:
        return None
    parts = [square, variance, add, root, *division]
    centring = use_def.match_producer(x, "Sub", readers=2)
    mean = centring and use_def.match_producer(centring.inputs[1], "ReduceMean")
    centered = False
    if centring and mean and mean.inputs[0] == centring.inputs[0]:
        centered = _kept_axes(graph, mean) == axes
        if centered:
            x, parts = centring.inputs[0], [mean, centring, *parts]
    factors = []
    for op_type in ("Mul", "Add"):
        result = parts[-1].outputs[0]
        reader = use_def.match_reader(result, op_type)
        if reader and other_input(reader, result) in graph.constants:
            parts.append(reader)
            factors.append(other_input(reader, result))
        else:
            factors.append("")
    epsilon = float(graph.constants[epsilons[0]].array().item())
    attributes = {"axes": axes, "epsilon": epsilon, "centered": centered}
    return parts[-1], fused_layer("Normalization", parts, (x, *factors), **attributes)


def _is_plainly(graph: Graph, name: str, value: float) -> bool:
    scalar = graph.scalar(name)
    return scalar is not None and scalar.ndim <= 1 and bool(scalar.item() == value)


def _division(graph: Graph, use_def: UseDef, x: str, root: str) -> list[Layer]:
    """The layers that divide `x` by `root`, directly or by way of a reciprocal."""
    first = use_def.match_reader(root, "Div", "Reciprocal")
    if first is None:
        return []
    if first.inputs == (x, root):
        return [first]
    is_reciprocal = first.op_type == "Reciprocal" or _is_plainly(graph, first.inputs[0], 1)
    product = use_def.match_reader(first.outputs[0], "Mul")
    is_match = is_reciprocal and product and other_input(product, first.outputs[0]) == x
    return [first, product] if product and is_match else []


def _kept_axes(graph: Graph, mean: Layer) -> tuple[int, ...]:
    """The axes of a ReduceMean with keepdims, counted from the end if the rank is known."""
    axes = mean.attributes.get("axes")
    if len(mean.inputs) > 1 and mean.inputs[1] in graph.constants:
        axes = graph.constants[mean.inputs[1]].array().reshape(-1).tolist()
    if not axes or not mean.attributes.get("keepdims", 1):
        return ()
    rank = graph.rank(mean.inputs[0]) or 0
    return tuple(sorted(axis - rank if 0 <= axis < rank else axis for axis in axes))
