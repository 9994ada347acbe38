"""`Trace`: where and for how long each tensor of a run lives."""

import bisect
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from wgpu_runtime.dtypes import Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.files import as_path, replacing
from wgpu_runtime.memory import Request, live_bytes
from wgpu_runtime.profiling import trace_json
from wgpu_runtime.profiling.digests import Digest, Recompute
from wgpu_runtime.profiling.perfetto import perfetto_text
from wgpu_runtime.seam import above
from wgpu_runtime.sizes import format_bytes


@dataclass(frozen=True)
class TracedLayer:
    """A compiled layer or, under `record`, a call that user code made."""

    name: str
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: The ONNX nodes that it stands for.
    sources: tuple[str, ...]
    dispatches: int
    #: The GPU time of its dispatches. None in a plan, and where the device has no timestamps.
    seconds: float | None = None


@dataclass(frozen=True)
class TracedTensor:
    """One allocation, alive from the layer `first` to the layer `last`, both included."""

    name: str
    shape: Shape
    dtype: str
    nbytes: int
    #: "input", "output", "intermediate", "scratch", or "user" for one made outside a model.
    scope: str
    buffer: int
    offset: int
    first: int
    last: int
    #: Its later names: views of it, and results that were written over it.
    aliases: tuple[str, ...]
    #: For each alias, the layer that made it and its shape.
    alias_layers: tuple[int, ...] = ()
    alias_shapes: tuple[Shape, ...] = ()
    #: None for what was uploaded or copied here.
    producer: int | None = None
    readers: tuple[int, ...] = ()
    #: The index of the latest tensor that had some of these bytes before.
    reuses: int | None = None
    #: The layers at which it was copied to the host.
    readbacks: tuple[int, ...] = ()
    #: None if it outlived the trace.
    released_by: str | None = None


class TracedEvent(NamedTuple):
    layer: int
    #: "allocate", "reuse", "alias", "readback" or "release".
    kind: str
    name: str
    tensor: TracedTensor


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
        self._peak_bytes = sum(buffer_sizes) if peak_bytes is None else peak_bytes
        self._reserved = tuple(reserved_bytes or [self._peak_bytes] * len(layers))
        self._title = title
        self._adapter = adapter
        self._snapshots: Mapping[str, Digest] = {}
        self._recompute: Recompute | None = None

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
    def events(self) -> list[TracedEvent]:
        """Each allocation, reuse, alias, readback and release, by layer."""
        events = []
        for x in self.tensors:
            kind = "allocate" if x.reuses is None else "reuse"
            events.append(TracedEvent(x.first, kind, x.name, x))
        for x in self.tensors:
            aliases = zip(x.alias_layers, x.aliases, strict=True)
            events += [TracedEvent(layer, "alias", name, x) for layer, name in aliases]
            for layer in x.readbacks:  # Under the name that it had by then.
                name = (x.name, *x.aliases)[bisect.bisect(x.alias_layers, layer)]
                events.append(TracedEvent(layer, "readback", name, x))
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
        return trace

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


def recompute_of(trace: Trace) -> Recompute | None:
    """None unless the trace is of a worker's run in this process."""
    return trace._recompute
