"""What the views draw from, and each view as one HTML file that loads nothing."""

import base64
import hashlib
import json
import math
from string import Template
from typing import Any

from wgpu_runtime.profiling import Diff, Trace, adapter_of, title_of_trace, trace_json

from .assets import PALETTE, asset, bundle
from .markup import text


def explorer_json(trace: Trace) -> str:
    """The saved form, and what Python derives from it."""
    numbers = {id(tensor): at for at, tensor in enumerate(trace.tensors)}
    return trace_json.dumps(
        trace,
        modules=[module._asdict() for module in trace.modules],
        peak_tensors=[{**x._asdict(), "tensor": numbers[id(x.tensor)]} for x in trace.peak_tensors],
    )


def diff_json(diff: Diff) -> str:
    def side(trace: Trace) -> dict[str, Any]:
        times = [layer.seconds for layer in trace.layers if layer.seconds is not None]
        return {
            "title": title_of_trace(trace),
            "adapter": adapter_of(trace),
            "inputs": [(x.name, x.shape) for x in trace.tensors if x.scope == "input"],
            "largest_weight": trace.weights[0].dtype if trace.weights else None,
            "latency": trace.latency and trace.latency.total,
            "seconds": sum(times) if times else None,
            "warm_up": any(layer.warm_up for layer in trace.layers),
            "weight_bytes": trace.weight_bytes,
            "peak_bytes": trace.peak_bytes,
        }

    def finite(error: float | None) -> float | str | None:
        return "Infinity" if error == math.inf else error

    rows = [
        {**x._asdict(), "absolute_error": None, "relative_error": finite(x.relative_error)}
        for x in diff.rows
    ]
    outputs = [(name, finite(error)) for name, (_, error) in diff.output_errors.items()]
    sides = list(map(side, diff.traces))
    document = {"sides": sides, "rows": rows, "outputs": outputs, "note": diff.note}
    return json.dumps(document, separators=(",", ":"), allow_nan=False, default=int)


def page(trace: Trace) -> str:
    return _page("page.js", title_of_trace(trace) or "Trace", explorer_json(trace))


def diff_page(diff: Diff) -> str:
    title = " against ".join(title_of_trace(trace) or "Trace" for trace in diff.traces)
    return _page("diff_page.js", title, diff_json(diff))


def _page(entry: str, title: str, data: str) -> str:
    script = bundle(entry)
    return Template(asset("page.html")).substitute(
        title=text(f"{title} · wgpu-runtime"),
        style=asset("explorer.css"),
        # With no "<" in it, no name can end the element that it is in.
        trace=data.replace("<", "\\u003c"),
        palette=json.dumps(PALETTE),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
