"""Gives an empty bin of a spectrum the phase 0, as atan2 does.

ONNX has no atan2, and what exporters write for it is 0 / 0 there. Speech models with it work only
while rounding keeps each bin from being exactly 0, but our FFT cancels exactly, and one NaN would
fill their whole output. No result changes that would have been a number.
"""

import dataclasses

from wgpu_runtime.compiler.decompositions import Body
from wgpu_runtime.compiler.graph import Graph, Links
from wgpu_runtime.graph.layer import Layer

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


def settle_phases(graph: Graph) -> None:
    links = Links(graph)
    replacements: dict[Layer, list[Layer]] = {}
    for layer in graph.layers:
        ratio = links.is_gpu(layer, "Atan") and links.made_by(layer.inputs[0], "Div")
        spectra = {_spectrum(links, name) for name in ratio.inputs} if ratio else set()
        if not ratio or None in spectra or len(spectra) != 1:
            continue
        body, (imaginary, real) = Body(graph, ratio), ratio.inputs
        is_empty = body("And", *(body("Equal", x, body.like(real, 0)) for x in ratio.inputs))
        divisor = body("Where", is_empty, body.like(real, 1), real)
        guarded = dataclasses.replace(ratio, inputs=(imaginary, divisor))
        replacements[ratio] = [*body.layers(), guarded]
    graph.replace(replacements)


def _spectrum(links: Links, name: str) -> Layer | None:
    """The transform whose result `name` is a part of."""
    while (layer := links.producers.get(name)) and links.is_gpu(layer, *_SELECTIONS):
        name = layer.inputs[0]
    return layer if layer and links.is_gpu(layer, "DFT", "STFT") else None
