"""The explorer as one HTML file, which loads nothing and needs no kernel."""

import base64
import hashlib
import json
from string import Template

from wgpu_runtime.profiling import Trace, title_of_trace, trace_json

from .assets import PALETTE, asset, bundle
from .markup import text


def page(trace: Trace) -> str:
    script = bundle("page.js")
    return Template(asset("page.html")).substitute(
        title=text(f"{title_of_trace(trace) or 'Trace'} · wgpu-runtime"),
        style=asset("explorer.css"),
        # With no "<" in it, no name can end the element that it is in.
        trace=trace_json.dumps(trace).replace("<", "\\u003c"),
        palette=json.dumps(PALETTE),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
