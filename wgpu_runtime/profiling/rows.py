"""The plain records that a `Trace` is made of. docs/traces.md describes their fields."""

from dataclasses import dataclass
from typing import NamedTuple

from wgpu_runtime.dtypes import Shape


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
    #: By the textbook, and the bytes of its operands, each once. None for a user's shader.
    flops: int | None = None
    bytes_moved: int | None = None
    #: Its place in the model's hierarchy, such as "encoder/layer.0/attention".
    module: str = ""
    #: It ran a shader for the first time, so `seconds` may include the driver's compilation.
    warm_up: bool = False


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
    #: For each alias, its own type, size and scope.
    alias_dtypes: tuple[str, ...] = ()
    alias_nbytes: tuple[int, ...] = ()
    alias_scopes: tuple[str, ...] = ()


@dataclass(frozen=True)
class TracedWeight:
    """A constant as it lies on the device."""

    name: str
    shape: Shape
    dtype: str
    nbytes: int
    #: It was rearranged for the kernel that reads it.
    packed: bool
    #: The model's weights that it was made from.
    sources: tuple[str, ...]
    readers: tuple[int, ...]
    #: The index of another weight with the same values in another layout.
    copy_of: int | None = None


class TracedEvent(NamedTuple):
    layer: int
    #: "allocate", "reuse", "alias", "readback" or "release".
    kind: str
    name: str
    tensor: TracedTensor


class TracedModule(NamedTuple):
    """A part of the model's hierarchy, with all that is below it. The whole model is named ""."""

    name: str
    layers: tuple[int, ...]
    seconds: float | None
    flops: int | None
    weight_bytes: int
    #: The most bytes that are alive at any of its layers, whoever made them.
    peak_bytes: int


class PeakTensor(NamedTuple):
    """A tensor that is alive at the peak."""

    name: str
    tensor: TracedTensor
    #: The layer up to which it must live, or None if it outlives the run.
    kept_by: int | None
    reason: str
    #: The most live bytes if it did not exist. That peak may be at another layer.
    peak_without: int


class Latency(NamedTuple):
    """The seconds of a warm run that nobody watches. The other four add up to `total`."""

    total: float
    #: Of the GPU's work, what the host had to wait for. 0 where the device has no timestamps.
    gpu: float
    #: The rest of the waiting: for copies on the device, and for readbacks to arrive.
    waits: float
    #: The host's copying of inputs to the driver, and of results from it.
    transfers: float
    host: float
