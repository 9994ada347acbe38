"""`Trace`: where and for how long each tensor of a run lives."""

from collections.abc import Sequence
from dataclasses import dataclass

from wgpu_runtime.dtypes import Shape
from wgpu_runtime.memory.planner import Request, live_bytes
from wgpu_runtime.sizes import format_bytes


@dataclass(frozen=True)
class TracedLayer:
    name: str
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: The ONNX nodes that it stands for.
    sources: tuple[str, ...]
    dispatches: int


@dataclass(frozen=True)
class TracedTensor:
    """One allocation, alive from the layer `first` to the layer `last`, both included."""

    name: str
    shape: Shape
    dtype: str
    nbytes: int
    #: "input", "output", "intermediate" or "scratch".
    scope: str
    buffer: int
    offset: int
    first: int
    last: int
    #: Its later names: views of it, and results that were written over it.
    aliases: tuple[str, ...]


class Trace:
    """The memory of one run. It holds nothing on a device."""

    def __init__(
        self,
        layers: Sequence[TracedLayer],
        tensors: Sequence[TracedTensor],
        buffer_sizes: Sequence[int],
        weight_bytes: int,
    ) -> None:
        self.layers = tuple(layers)
        self.tensors = tuple(tensors)
        self.buffer_sizes = tuple(buffer_sizes)
        self.weight_bytes = weight_bytes

    @property
    def peak_bytes(self) -> int:
        """The size of the buffers that hold the tensors: a worker's `activation_bytes`."""
        return sum(self.buffer_sizes)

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
        alive = (tensor for tensor in self.tensors if tensor.first <= layer <= tensor.last)
        return sorted(alive, key=lambda tensor: -tensor.nbytes)

    def __repr__(self) -> str:
        counts = f"{len(self.layers)} layers, {len(self.tensors)} tensors"
        return f"Trace({counts}, peak {format_bytes(self.peak_bytes)})"
