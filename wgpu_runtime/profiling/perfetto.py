"""A trace in the Trace Event format, which Perfetto and chrome://tracing open."""

import itertools
import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wgpu_runtime.profiling.trace import Trace

#: In microseconds: the least that a layer takes on the axis, so that each can be selected.
_SHORTEST = 1.0


def perfetto_text(trace: "Trace") -> str:
    """Layers lie end to end, each as long as its GPU time."""
    durations = [max((layer.seconds or 0) * 1e6, _SHORTEST) for layer in trace.layers]
    # Whole nanoseconds, so that rounding makes no layer overlap the next.
    ticks = [0, *itertools.accumulate(round(duration * 1000) for duration in durations)]
    events: list[dict[str, Any]] = []

    def add(phase: str, name: str, layer: int, **fields: Any) -> None:
        time = ticks[layer] / 1000
        events.append({"ph": phase, "name": name, "pid": 1, "tid": 1, "ts": time, **fields})

    add("M", "process_name", 0, args={"name": trace._title or "wgpu-runtime"})
    add("M", "thread_name", 0, args={"name": "Layers"})
    for index, (layer, live) in enumerate(zip(trace.layers, trace.live_bytes, strict=True)):
        add("B", layer.name, index, cat=layer.op_type, args=vars(layer))
        add("C", "Live", index, args={"bytes": live})
        add("C", "Reserved", index, args={"bytes": trace._reserved[index]})
        add("E", layer.name, index + 1, cat=layer.op_type)
    for index, tensor in enumerate(trace.tensors):
        identity = {"cat": "tensor", "id2": {"local": hex(index)}}
        add("b", tensor.name, tensor.first, args=vars(tensor), **identity)
        add("e", tensor.name, tensor.last + 1, **identity)
    events.sort(key=lambda event: event["ts"])
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, default=int)
