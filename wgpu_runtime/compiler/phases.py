"""Gives a zero bin of a spectrum the phase 0, as atan2 does.

ONNX has no atan2, so exporters write Atan(imaginary / real), which is NaN for a zero bin. Speech
models work with that only because rounding keeps bins from being exactly 0. Our FFT cancels
exactly, and one NaN would fill their whole output. Only results that were NaN change.
"""

import dataclasses

from wgpu_runtime.compiler.decompositions import NodeBuilder
from wgpu_runtime.compiler.folding import drop_dead_layers
from wgpu_runtime.compiler.graph import Graph, UseDef
from wgpu_runtime.graph import Layer

_SELECTIONS = (
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)


def guard_phases(graph: Graph) -> None:
    use_def = UseDef(graph)
    replacements: dict[Layer, list[Layer]] = {}
    for layer in graph.layers:
        ratio = use_def.is_gpu(layer, "Atan") and use_def.producers.get(layer.inputs[0])
        if not ratio or not use_def.is_gpu(ratio, "Div"):
            continue
        spectra = {_spectrum(use_def, name) for name in ratio.inputs}
        if None in spectra or len(spectra) != 1:
            continue
        # The Atan gets a ratio of its own, so the model's is the same whoever else reads it.
        op = NodeBuilder(graph, dataclasses.replace(ratio, name=layer.name))
        imaginary, real = ratio.inputs
        is_empty = op("And", *(op("Equal", x, op.like(real, 0)) for x in ratio.inputs))
        guarded = op("Div", imaginary, op("Where", is_empty, op.like(real, 1), real))
        replacements[layer] = [*op.layers(), dataclasses.replace(layer, inputs=(guarded,))]
    graph.replace(replacements)
    drop_dead_layers(graph)


def _spectrum(use_def: UseDef, name: str) -> Layer | None:
    """The DFT or STFT layer whose result `name` was selected from, if any."""
    while (layer := use_def.producers.get(name)) and use_def.is_gpu(layer, *_SELECTIONS):
        name = layer.inputs[0]
    return layer if layer and use_def.is_gpu(layer, "DFT", "STFT") else None
