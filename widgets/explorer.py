"""`LifetimeExplorer`: a trace's linked views in a notebook cell."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import anywidget
import traitlets

from wgpu_runtime.errors import InputError, suggest
from wgpu_runtime.profiling import Trace, digest, rerun_of, snapshots_of

from .assets import PALETTE, asset, bundle
from .page import explorer_json
from .picture import picture

#: A larger tensor's heat map shows blocks of values.
_MOST_CELLS = 1 << 20
#: One thread for all explorers, so that the kernel stays free and device memory bounded.
_RECOMPUTING = ThreadPoolExecutor(1, "wgpu-runtime-values")


class LifetimeExplorer(anywidget.AnyWidget):
    """`layer` and `tensor` are traits: observe them, or set them to move the page."""

    _esm = bundle("widget.js")
    _css = asset("explorer.css")

    #: An index into `trace.layers`. It starts at the peak.
    layer = traitlets.CInt(0).tag(sync=True)
    #: The name of the selected tensor, or None.
    tensor = traitlets.Unicode(None, allow_none=True).tag(sync=True)

    _trace = traitlets.Unicode().tag(sync=True)
    _palette = traitlets.Tuple(PALETTE).tag(sync=True)
    _live = traitlets.Bool().tag(sync=True)

    def __init__(self, trace: Trace, **traits: Any) -> None:
        if not isinstance(trace, Trace):
            raise InputError(
                f"A Trace is needed, not {type(trace).__name__}. Call worker.trace(inputs)."
            )
        self._shown = trace
        self._names = {name for x in trace.tensors for name in (x.name, *x.aliases)}
        self._names.update(snapshots_of(trace))
        self._wanted: object = None
        super().__init__(
            **{"layer": trace.peak_layer, **traits},
            _trace=explorer_json(trace),
            _live=rerun_of(trace) is not None,
        )
        self.on_msg(self._on_request)

    @traitlets.validate("layer")
    def _check_layer(self, proposal: Any) -> int:
        last = max(len(self._shown.layers) - 1, 0)
        if not 0 <= proposal.value <= last:
            raise InputError(f"layer is {proposal.value}, but it must be from 0 to {last}.")
        return proposal.value

    @traitlets.validate("tensor")
    def _check_tensor(self, proposal: Any) -> str | None:
        name = proposal.value
        if name is not None and name not in self._names:
            raise InputError(
                f"The trace has no tensor {name!r}.{suggest(name, self._names)} If it was fused "
                "away, name it in worker.trace(inputs, values=[...])."
            )
        return name

    def _on_request(self, _: object, request: dict[str, Any], buffers: object) -> None:
        self._wanted = request
        # At once, so that the page can tell a long run from a kernel that is not there.
        self.send({"id": request["id"], "started": True})
        _RECOMPUTING.submit(self._answer, request)

    def _answer(self, request: dict[str, Any]) -> None:
        rerun, name = rerun_of(self._shown), request["name"]
        answer: dict[str, Any] = {"error": "Another tensor was asked for. Select it again."}
        if request is self._wanted and rerun is not None:
            try:
                layer, array = rerun.values([name], request["layer"])[name]
                answer = {"digest": digest(name, array, _MOST_CELLS, layer)}
            except Exception as error:  # Nobody else would see what a thread raises.
                answer = {"error": str(error)}
        self.send({"id": request["id"], **answer})

    def __repr__(self) -> str:
        return f"LifetimeExplorer({self._shown!r})"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        data, metadata = super()._repr_mimebundle_(**options) or ({}, {})
        still = {"text/plain": repr(self._shown), "image/svg+xml": str(picture(self._shown))}
        return {**data, **still}, metadata
