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
    rows = []
    for x in alive:
        # Results that are written in place share an allocation. The row is of the one at the peak.
        aliases = zip(x.alias_layers, x.aliases, strict=True)
        results = [(x.first, x.name), *(pair for pair in aliases if _writes(layers, *pair))]
        first, name = [result for result in results if result[0] <= peak][-1]
        heir = next((at for at, _ in results if at > peak), None)
        if heir is None:
            kept_by, reason = None if x.released_by is None else x.last, _reason(x, layers, peak)
        else:
            kept_by, reason = heir, f"read and overwritten by {_title(layers, heir, peak)}"
        without = max(before[first], live[peak] - x.nbytes, after[heir or x.last + 1])
        rows.append(PeakTensor(name, x, kept_by, reason, without))
    return rows


def name_at(tensor: TracedTensor, layer: int) -> str:
    return (tensor.name, *tensor.aliases)[bisect.bisect(tensor.alias_layers, layer)]


def _writes(layers: Sequence[TracedLayer], at: int, name: str) -> bool:
    """Or else the name is that of a view."""
    return bool(layers[at].dispatches) and name in layers[at].outputs


def _title(layers: Sequence[TracedLayer], at: int, peak: int) -> str:
    return "this layer" if at == peak else f"layer {at} ({layers[at].op_type})"


def _reason(tensor: TracedTensor, layers: Sequence[TracedLayer], peak: int) -> str:
    if tensor.released_by is None:
        outliving = {"output": "an output of the model", "input": "an input that outlives the run"}
        return outliving.get(tensor.scope, "still held at the end")
    last = _title(layers, tensor.last, peak)
    if tensor.last in tensor.readers:
        return f"read by {last}"
    if tensor.scope == "scratch" and tensor.first == tensor.last:
        return f"scratch of {last}"
    if layers[tensor.last].op_type == "If":
        return f"held until its branch ends, at {last}"
    return f"held until {last}"
