"""Gives the bins of a spectrum with a part that is exactly 0 the phase that atan2 gives them.

ONNX has no atan2, and what exporters write for it gives NaN for an empty bin and -pi for a negative
real one. Speech models with it work only while rounding keeps each part from being exactly 0, but
our FFT cancels exactly, and one NaN would fill their whole output.
"""

import dataclasses

from wgpu_runtime.graph.layer import Layer
from wgpu_runtime.passes.compositions import Body
from wgpu_runtime.passes.graph import Graph, Links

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
        for test in links.readers[imaginary]:
            if _chooses_the_half_turn(graph, links, test, layer):
                body = Body(graph, test)
                body("GreaterOrEqual", *test.inputs)
                body.nodes[-1].output[:] = test.outputs
                replacements[test] = body.layers()
    graph.replace(replacements)


def _chooses_the_half_turn(graph: Graph, links: Links, test: Layer, angle: Layer) -> bool:
    """Whether it is the test of Where(imaginary > 0, angle + pi, angle - pi)."""
    if not links.is_gpu(test, "Greater") or graph.scalar(test.inputs[1]) != 0:
        return False
    choice = links.read_by(test.outputs[0], "Where")
    turns = [links.made_by(name, "Add", "Sub") for name in choice.inputs[1:]] if choice else [None]
    return all(turn and angle.outputs[0] in turn.inputs for turn in turns)


def _spectrum(links: Links, name: str) -> Layer | None:
    """The transform whose result `name` is a part of."""
    while (layer := links.producers.get(name)) and links.is_gpu(layer, *_SELECTIONS):
        name = layer.inputs[0]
    return layer if layer and links.is_gpu(layer, "DFT", "STFT") else None
