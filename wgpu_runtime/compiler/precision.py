"""Stores weights and activations as float16. Kernels still compute and accumulate in float32."""

import dataclasses
from types import MappingProxyType

import numpy as np

from wgpu_runtime.compiler.fusion.elementwise import as_formula
from wgpu_runtime.compiler.graph import Graph, Placement, UseDef, fused_layer
from wgpu_runtime.compiler.placement import reads_only_shape
from wgpu_runtime.dtypes import FLOAT16, FLOAT32, Array
from wgpu_runtime.graph import Constant, Layer, operator_name
from wgpu_runtime.ops import FUSED, FUSIBLE, IDENTITY, cast_formula

_ELEMENTWISE = f"{FUSED}.Elementwise"
_PRODUCTS = frozenset({"MatMul", "Gemm", "Conv"})
#: Operators that take mixed float widths, and give the type of their first input.
_TYPE_PRESERVING = frozenset(
    {
        *(f"{FUSED}.Attention", f"{FUSED}.Normalization", "LayerNormalization", "Softmax"),
        *("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "ReduceMean"),
        *("Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze"),
        *("Transpose", "Unsqueeze"),
    }
)
#: Smaller weights save nothing worth their rounding.
_SMALLEST_WEIGHT = 1024


def store_as_float16(graph: Graph, sums: set[str]) -> None:
    """Make products and embedding lookups give float16, and propagate that downstream.

    Masks, positions and other side computations stay float32 and keep their range, as do the
    values in `sums`. A float16 value gets a new name, and a cast restores the old name for any
    reader that needs float32.
    """
    narrow: dict[str, str] = {}
    replacements: dict[Layer, list[Layer]] = {}
    wide = _kept_wide(graph) | sums
    for layer in graph.layers:
        if reads_only_shape(layer) and layer.inputs[0] in narrow:
            replacement = dataclasses.replace(layer, inputs=(narrow[layer.inputs[0]],))
            graph.placements[replacement] = graph.placement(layer)
            replacements[layer] = [replacement]
        elif operator_name(layer) in _TYPE_PRESERVING and layer.outputs[0] in sums:
            continue
        elif graph.placement(layer) is Placement.GPU and graph.dtype(layer.outputs[0]) == FLOAT32:
            replacements[layer] = _narrowed(graph, layer, narrow, wide)
    graph.replace(replacements)


def _kept_wide(graph: Graph) -> set[str]:
    """The values that stay float32: outputs, masked scores, and those with no float16 reader."""
    wide, readers = set(graph.outputs), UseDef(graph).readers
    takers = _PRODUCTS | _TYPE_PRESERVING | {_ELEMENTWISE, *FUSIBLE}
    for layer in reversed(graph.layers):
        name, kind = layer.outputs[0], operator_name(layer)
        if kind in ("Softmax", "LogSoftmax"):
            wide.add(layer.inputs[0])
        if not any(operator_name(reader) in takers for reader in readers[name]):
            wide.add(name)
    return wide


def _narrowed(graph: Graph, layer: Layer, narrow: dict[str, str], wide: set[str]) -> list[Layer]:
    """The layer's float16 form and its casts back. `narrow` maps names to their float16 twins."""
    kind = operator_name(layer)
    takes_narrow = any(name in narrow and name not in graph.constants for name in layer.inputs)
    if takes_narrow and kind in FUSIBLE and (fused := as_formula(graph, layer)):
        layer, kind = fused, _ELEMENTWISE
    attributes = dict(layer.attributes)
    inputs = [name if name in graph.constants else narrow.get(name, name) for name in layer.inputs]
    if kind in _PRODUCTS or kind == "Gather":
        index = int(kind != "Gather")
        inputs[index] = _narrow_weight(graph, inputs[index], narrow)
    has_formula = kind == _ELEMENTWISE or (kind in _TYPE_PRESERVING and "epilogue" in attributes)
    if kind in _PRODUCTS or (has_formula and takes_narrow):
        is_narrow = layer.outputs[0] not in wide
        key = "formula" if kind == _ELEMENTWISE else "epilogue"
        cast = FLOAT16 if is_narrow else FLOAT32
        attributes[key] = attributes.get(key, IDENTITY).then(cast_formula(cast))
    elif kind in _TYPE_PRESERVING:
        is_narrow = inputs[0] != layer.inputs[0]
    else:
        return [layer]
    # The statistics of LayerNormalization are float32 in any case.
    results = layer.outputs[: None if kind == "Split" else 1] if is_narrow else ()
    casts = []
    for name in filter(None, results):
        narrow[name] = graph.fresh_name(f"{name}/float16")
        cast_back = fused_layer(
            "Elementwise", [layer], [narrow[name]], formula=cast_formula(FLOAT32)
        )
        casts.append(dataclasses.replace(cast_back, name=f"{name}/float32", outputs=(name,)))
    outputs = tuple(narrow.get(name, name) for name in layer.outputs)
    frozen = MappingProxyType(attributes)
    return [
        dataclasses.replace(layer, inputs=tuple(inputs), outputs=outputs, attributes=frozen),
        *casts,
    ]


def _narrow_weight(graph: Graph, name: str, narrow: dict[str, str]) -> str:
    weight = graph.constants.get(name)
    if weight is None or weight.dtype != FLOAT32 or weight.size < _SMALLEST_WEIGHT:
        return name
    if name not in narrow and _fits_float16(weight.array()):
        rounded = Constant.derive("float16", weight.shape, FLOAT16, _to_float16, [weight], (0, 1))
        narrow[name] = graph.add_constant(f"{name}/float16", rounded)
    return narrow.get(name, name)


def _fits_float16(array: Array) -> bool:
    limits = np.finfo(FLOAT16)
    return bool(limits.smallest_normal <= max(array.max(), -array.min()) <= limits.max)


def _to_float16(array: Array) -> Array:
    return array.astype(FLOAT16)
