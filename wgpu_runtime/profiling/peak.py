"""Why each tensor of the peak is alive, and what it adds to the peak."""

import bisect
import itertools
from collections.abc import Sequence

from wgpu_runtime.profiling.rows import PeakTensor, TracedLayer, TracedTensor


def explain_peak(
    layers: Sequence[TracedLayer], live: Sequence[int], peak: int, alive: Sequence[TracedTensor]
) -> list[PeakTensor]:
    before = [0, *itertools.accumulate(live, max)]
    after = [*reversed(list(itertools.accumulate(reversed(live), max))), 0]
    return [
        PeakTensor(
            _content(x, layers, peak),
            x,
            None if x.released_by is None else x.last,
            _reason(x, layers, peak),
            max(before[x.first], live[peak] - x.nbytes, after[x.last + 1]),
        )
        for x in alive
    ]


def name_at(tensor: TracedTensor, layer: int) -> str:
    return (tensor.name, *tensor.aliases)[bisect.bisect(tensor.alias_layers, layer)]


def _content(tensor: TracedTensor, layers: Sequence[TracedLayer], peak: int) -> str:
    """The name of the result that was last written to it. A view may be a small part of that."""
    aliases = zip(tensor.aliases, tensor.alias_layers, strict=True)
    written = [x for x, at in aliases if at <= peak and _writes(layers[at], x)]
    return written[-1] if written else tensor.name


def _writes(layer: TracedLayer, name: str) -> bool:
    return bool(layer.dispatches) and name in layer.outputs


def _reason(tensor: TracedTensor, layers: Sequence[TracedLayer], peak: int) -> str:
    if tensor.released_by is None:
        outliving = {"output": "an output of the model", "input": "an input that outlives the run"}
        return outliving.get(tensor.scope, "still held at the end")
    layer = layers[tensor.last]
    last = "this layer" if tensor.last == peak else f"layer {tensor.last} ({layer.op_type})"
    if tensor.last in tensor.readers:
        return f"read by {last}"
    if tensor.scope == "scratch" and tensor.first == tensor.last:
        return f"scratch of {last}"
    if layer.op_type == "If":
        return f"held until its branch ends, at {last}"
    return f"held until {last}"
