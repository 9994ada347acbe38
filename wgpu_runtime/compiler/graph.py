"""The compiler's mutable graph, and the helpers with which passes match and replace patterns."""

import enum
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import onnx

from wgpu_runtime.compiler.host_sizes import BoundedHostOperator
from wgpu_runtime.dtypes import COMPUTABLE, STORABLE, Array, DType, stand_in
from wgpu_runtime.graph import (
    Constant,
    Layer,
    Model,
    TensorInfo,
    info_from_array,
    info_from_onnx,
    is_tensor_type,
    model_data,
    reads_of,
    renamed_info,
)
from wgpu_runtime.ops import CONTROLS, FUSED, Control, HostOperator

#: Constants up to this size may be shapes or conditions, and are cheap to upload again.
_HOST_BYTES = 4096


class Placement(enum.Enum):
    """Where a layer runs."""

    GPU = enum.auto()
    #: On the host, because it derives from shapes and constants alone.
    STATIC = enum.auto()
    #: On the host, though it computes with a tensor's data.
    HOST = enum.auto()


class Graph:
    """A model's layers, constants and types, which the passes change in place.

    A subgraph is a shallow copy: it has its own layers, inputs and outputs, and shares the tables.
    """

    def __init__(self, model: Model, outputs: Sequence[str], float64: bool, precision: str) -> None:
        data = model_data(model)
        self.precision = precision
        #: Whether the device computes with float64.
        self.float64 = float64
        self.inputs: tuple[str, ...] = tuple(info.name for info in data.inputs)
        self.outputs = tuple(outputs)
        #: For a subgraph, its output types, under the names that the file gives them.
        self.declared_outputs: tuple[TensorInfo, ...] = ()
        self.constants = data.constants()
        self.layers = [
            layer for layer in data.layers if (layer.domain, layer.op_type) != ("", "Constant")
        ]
        self.types = dict(data.types)
        self.opsets: Mapping[str, int] = data.opsets
        self.identity = data.identity
        #: The layers that run on the host. All others run on the GPU.
        self.placements: dict[Layer, Placement] = {}
        self.host_reasons: dict[Layer, str] = {}
        #: The subgraphs of each control-flow layer, by attribute name.
        self.subgraphs: dict[Layer, Mapping[str, Graph]] = {}
        #: The results of layers that derive from shapes and constants alone.
        self.static: set[str] = set()
        self._host_operators: dict[Layer, HostOperator] = {}

    def with_subgraphs(self) -> Iterator["Graph"]:
        yield self
        for layer in self.layers:
            for body in self.subgraphs.get(layer, {}).values():
                yield from body.with_subgraphs()

    def control(self, layer: Layer) -> Control | None:
        """The layer's operator, if it is control flow or works on sequences or optionals."""
        if layer.domain or (layer.op_type == "Identity" and self.is_tensor(layer.inputs[0])):
            return None
        return CONTROLS.get(layer.op_type)

    def is_tensor(self, name: str) -> bool:
        return name not in self.types or is_tensor_type(self.types[name])

    def is_static(self, name: str) -> bool:
        return name in self.static or name in self.constants

    def is_weight(self, name: str) -> bool:
        """Whether it is a constant so large that control flow passes it on as a device tensor."""
        constant = self.constants.get(name)
        return constant is not None and constant.dtype in STORABLE and constant.nbytes > _HOST_BYTES

    def placement(self, layer: Layer) -> Placement:
        return self.placements.get(layer, Placement.GPU)

    def host_operator(self, layer: Layer) -> HostOperator:
        if layer not in self._host_operators:
            self._host_operators[layer] = BoundedHostOperator(layer, self.opsets, self.types)
        return self._host_operators[layer]

    def dtype(self, name: str) -> DType | None:
        if name in self.constants:
            return self.constants[name].dtype
        return self.types[name].dtype if name in self.types else None

    def rank(self, name: str) -> int | None:
        if name in self.constants:
            return len(self.constants[name].shape)
        shape = self.types[name].shape if name in self.types else None
        return None if shape is None else len(shape)

    def type_of(self, name: str) -> TensorInfo:
        """All that is known of a value, which may be nothing."""
        if constant := self.constants.get(name):
            return info_from_array(name, stand_in(constant.shape, constant.dtype))
        return self.types.get(name) or info_from_onnx(name, onnx.TypeProto())

    def scalar(self, name: str) -> Array | None:
        """The value, if it is a constant with one element."""
        constant = self.constants.get(name)
        is_scalar = constant is not None and constant.size == 1 and constant.dtype in COMPUTABLE
        return constant.array() if constant is not None and is_scalar else None

    def add_constant(self, hint: str, constant: Constant) -> str:
        name = self.fresh_name(hint)
        self.constants[name] = constant
        return name

    def new_value(self, hint: str, like: DType | str) -> str:
        """A fresh name for a tensor of unknown shape, with this type or that of another value."""
        name = self.fresh_name(hint)
        self.types[name] = (
            renamed_info(self.type_of(like), name)
            if isinstance(like, str)
            else info_from_array(name, stand_in((), like))
        )
        self.types[name].shape = None
        return name

    def fresh_name(self, hint: str) -> str:
        while hint in self.constants or hint in self.types:
            hint += "'"
        return hint

    def replace(self, replacements: Mapping[Layer, Sequence[Layer]]) -> None:
        self.layers = [new for old in self.layers for new in replacements.get(old, (old,))]


class UseDef:
    """Use-def chains: each value's producer and readers. A snapshot, which edits do not update."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._outputs = frozenset(graph.outputs)
        self.producers = {name: layer for layer in graph.layers for name in layer.outputs if name}
        self.readers: defaultdict[str, list[Layer]] = defaultdict(list)
        for layer in graph.layers:
            for name in dict.fromkeys(reads_of(layer)):
                self.readers[name].append(layer)

    def is_output(self, name: str) -> bool:
        return name in self._outputs

    def is_private(self, name: str, readers: int = 1) -> bool:
        """Whether it has exactly so many readers, and is no graph output."""
        return len(self.readers[name]) == readers and not self.is_output(name)

    def is_gpu(self, layer: Layer, *op_types: str) -> bool:
        """Whether the layer is one of these standard operators, and runs on the GPU."""
        is_match = layer.domain == "" and layer.op_type in op_types
        return is_match and self._graph.placement(layer) is Placement.GPU

    def match_producer(self, name: str, *op_types: str, readers: int = 1) -> Layer | None:
        """The producer of a private `name`, if it is one of `op_types` on the GPU."""
        layer, is_private = self.producers.get(name), self.is_private(name, readers)
        return layer if layer and is_private and self.is_gpu(layer, *op_types) else None

    def match_reader(self, name: str, *op_types: str) -> Layer | None:
        """The only reader of `name`, on the same conditions as `match_producer`."""
        readers = self.readers[name]
        return readers[0] if self.is_private(name) and self.is_gpu(readers[0], *op_types) else None


def sources_of(layers: Sequence[Layer]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(source for layer in layers for source in layer.sources))


def fused_layer(
    op_type: str, parts: Sequence[Layer], inputs: Sequence[str], **attributes: Any
) -> Layer:
    """One layer in place of `parts`, with the name and outputs of the last."""
    last = parts[-1]
    details = FUSED, MappingProxyType(attributes), last.opset, sources_of(parts)
    return Layer(last.name, op_type, tuple(inputs), last.outputs, *details)


def other_input(layer: Layer, name: str) -> str:
    """The input of a binary layer that is not `name`."""
    return layer.inputs[layer.inputs[0] == name]
