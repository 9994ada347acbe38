"""`Trace`: where and for how long each tensor of a run lives."""

import contextlib
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from wgpu_runtime.errors import Error, InputError
from wgpu_runtime.files import as_path, replacing
from wgpu_runtime.memory import Request, live_bytes
from wgpu_runtime.profiling import trace_json
from wgpu_runtime.profiling.diff import Diff
from wgpu_runtime.profiling.digests import Digest
from wgpu_runtime.profiling.modules import roll_up
from wgpu_runtime.profiling.peak import explain_peak, name_at
from wgpu_runtime.profiling.perfetto import perfetto_text
from wgpu_runtime.profiling.rates import measure_rates
from wgpu_runtime.profiling.rows import (
    Latency,
    PeakTensor,
    TracedEvent,
    TracedLayer,
    TracedModule,
    TracedTensor,
    TracedWeight,
)
from wgpu_runtime.seam import above
from wgpu_runtime.sizes import format_bytes

if TYPE_CHECKING:
    from wgpu_runtime.profiling.reruns import Rerun


class Trace:
    """The memory and time of one run. It holds nothing on a device."""

    def __init__(
        self,
        layers: Sequence[TracedLayer] = (),
        tensors: Sequence[TracedTensor] = (),
        buffer_sizes: Sequence[int] = (),
        weight_bytes: int = 0,
        *,
        reserved_bytes: Sequence[int] | None = None,
        peak_bytes: int | None = None,
        title: str = "",
        adapter: str = "",
    ) -> None:
        self.layers = tuple(layers)
        self.tensors = tuple(tensors)
        self.buffer_sizes = tuple(buffer_sizes)
        self.weight_bytes = weight_bytes
        #: Largest first.
        self.weights: tuple[TracedWeight, ...] = ()
        self.latency: Latency | None = None
        #: What a plan had to assume, and what was cut or streamed to fit.
        self.notes: tuple[str, ...] = ()
        self._peak_bytes = sum(buffer_sizes) if peak_bytes is None else peak_bytes
        self._reserved = tuple(reserved_bytes or [self._peak_bytes] * len(layers))
        self._title = title
        self._adapter = adapter
        self._snapshots: Mapping[str, Digest] = {}
        #: The fields of the JSON format that only the views read.
        self._details: dict[str, Any] = {**dict.fromkeys(trace_json.DETAILS), "kind": "run"}
        self._rerun: Rerun | None = None

    @property
    def peak_bytes(self) -> int:
        """The size of the buffers that hold the tensors: a worker's `activation_bytes`."""
        return self._peak_bytes

    @property
    def live_bytes(self) -> list[int]:
        """For each layer, the bytes of the tensors that are alive at it."""
        live = live_bytes([Request(t.nbytes, t.first, t.last) for t in self.tensors])
        return live + [0] * (len(self.layers) - len(live))

    @property
    def peak_layer(self) -> int:
        """The index of the first layer at which the most bytes are alive."""
        live = self.live_bytes
        return live.index(max(live)) if live else 0

    def alive_at(self, layer: int) -> list[TracedTensor]:
        """The tensors that are alive at the layer with this index, largest first."""
        if not isinstance(layer, numbers.Integral):
            raise InputError(f"{layer!r:.80} is not the index of a layer. Pass an integer.")
        alive = (tensor for tensor in self.tensors if tensor.first <= layer <= tensor.last)
        return sorted(alive, key=lambda tensor: -tensor.nbytes)

    @property
    def peak_tensors(self) -> list[PeakTensor]:
        """Those alive at `peak_layer`, largest first, each with what keeps it alive."""
        peak = self.peak_layer
        return explain_peak(self.layers, self.live_bytes, peak, self.alive_at(peak))

    @property
    def modules(self) -> list[TracedModule]:
        """The model's own hierarchy, depth first. The first row is the whole model."""
        return roll_up(self.layers, self.weights, self.live_bytes)

    def diff(self, other: "Trace") -> Diff:
        """This run beside another, matched by ONNX node. For errors, both models run again."""
        if not isinstance(other, Trace):
            raise InputError(
                f"A Trace is needed, not {type(other).__name__}. Call worker.trace(inputs), or "
                "Trace.load(path)."
            )
        return Diff(self, other)

    @property
    def events(self) -> list[TracedEvent]:
        """Each allocation, reuse, alias, readback and release, by layer."""
        events = []
        for x in self.tensors:
            kind = "allocate" if x.reuses is None else "reuse"
            events.append(TracedEvent(x.first, kind, x.name, x))
        for x in self.tensors:
            aliases = zip(x.alias_layers, x.aliases, strict=True)
            events += [TracedEvent(layer, "alias", name, x) for layer, name in aliases]
            events += [TracedEvent(at, "readback", name_at(x, at), x) for at in x.readbacks]
        released = (x for x in self.tensors if x.released_by is not None)
        events += [TracedEvent(x.last, "release", x.name, x) for x in released]
        return sorted(events, key=lambda event: event.layer)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the format that the name ends in: .html, .json, .svg or .perfetto.json."""
        name = as_path(path).name.lower()
        if name.endswith(".perfetto.json"):
            text = perfetto_text(self)
        elif name.endswith(".json"):
            text = trace_json.dumps(self)
        elif name.endswith(".html"):
            text = above("widgets.page", "page")(self)
        elif name.endswith(".svg"):
            text = above("widgets.picture", "picture")(self)
        else:
            raise InputError(
                f"{path} names no format of a trace. End it in .html (the explorer), "
                ".json (for Trace.load), .svg (a picture) or .perfetto.json."
            )
        with replacing(path) as file:
            file.write(text.encode(errors="backslashreplace"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote as .json."""
        saved = trace_json.read(path)
        trace = cls(
            [TracedLayer(**layer) for layer in saved["layers"]],
            [TracedTensor(**tensor) for tensor in saved["tensors"]],
            saved["buffer_sizes"],
            saved["weight_bytes"],
            reserved_bytes=saved["reserved_bytes"],
            peak_bytes=saved["peak_bytes"],
            title=saved["title"],
            adapter=saved["adapter"],
        )
        trace._snapshots = {digest["name"]: digest for digest in saved["values"]}
        trace.weights = tuple(TracedWeight(**weight) for weight in saved["weights"])
        trace.latency = saved["latency"] and Latency(**saved["latency"])
        trace.notes = saved["notes"]
        trace._details = {key: saved[key] for key in trace_json.DETAILS}
        return trace

    def _measure_rates(self) -> None:
        """Only views need the adapter's limits, so they are measured for showing or saving."""
        if self._rerun and not self._details["rates"] and any(x.seconds for x in self.layers):
            with contextlib.suppress(Error):  # A device that is full or lost leaves them unknown.
                self._details["rates"] = measure_rates(self._rerun.device)._asdict()

    def __repr__(self) -> str:
        counts = f"{len(self.layers)} layers, {len(self.tensors)} tensors"
        return f"Trace({counts}, peak {format_bytes(self.peak_bytes)})"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        explorer = above("widgets", "LifetimeExplorer")(self)
        return explorer._repr_mimebundle_(**options)


def reserved_bytes(trace: Trace) -> tuple[int, ...]:
    """For each layer, the size of the buffers that exist at it."""
    return trace._reserved


def title_of_trace(trace: Trace) -> str:
    return trace._title


def adapter_of(trace: Trace) -> str:
    return trace._adapter


def details_of(trace: Trace) -> Mapping[str, Any]:
    """The fields `trace_json.DETAILS`."""
    return trace._details


def snapshots_of(trace: Trace) -> Mapping[str, Digest]:
    return trace._snapshots


def rerun_of(trace: Trace) -> "Rerun | None":
    """None unless the trace is of a worker's run in this process."""
    return trace._rerun
