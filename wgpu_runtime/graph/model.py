"""`Model`, a validated and immutable ONNX graph, and the `ModelData` behind it."""

import copy
import functools
import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, SupportsIndex

import onnx
from cachetools import LRUCache

from wgpu_runtime.errors import InputError
from wgpu_runtime.graph.constant import Constant
from wgpu_runtime.graph.layer import (
    Layer,
    TensorInfo,
    format_shape,
    info_from_onnx,
    node_of,
    operator_name,
)
from wgpu_runtime.graph.weights import HostWeights
from wgpu_runtime.graph.writing import write_model
from wgpu_runtime.seam import above

_MAX_PROGRAMS = 8


@dataclass(frozen=True, eq=False, repr=False)
class ModelData:
    """Everything that the runtime knows of a model. Get it with `model_data`."""

    #: What messages call the model.
    name: str
    #: The ModelProto without its weights, and with its local functions inlined.
    skeleton: onnx.ModelProto
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    layers: tuple[Layer, ...]
    weights: HostWeights
    #: The inferred type of each value. The shapes are only hints: a run never relies on them.
    types: Mapping[str, TensorInfo]
    #: Part of every constant's cache key. Models with one identity share their uploaded weights.
    identity: object = field(default_factory=object)
    #: By name, the cache keys of weights that come from another model and share its uploads.
    weight_keys: Mapping[str, Hashable] = field(default_factory=dict)
    #: The compiled programs, shared by the model's workers. The compiler holds a lock to use it.
    programs: LRUCache[Hashable, Any] = field(
        default_factory=lambda: LRUCache(_MAX_PROGRAMS), init=False
    )

    @functools.cached_property
    def input_by_name(self) -> Mapping[str, TensorInfo]:
        return {info.name: info for info in self.inputs}

    @functools.cached_property
    def overridable(self) -> Mapping[str, TensorInfo]:
        """The weights that the file also lists as inputs, for which a run may give other values."""
        listed = (x for x in self.skeleton.graph.input if x.name in self.weights)
        return {x.name: info_from_onnx(x.name, x.type) for x in listed}

    @functools.cached_property
    def direct_inputs(self) -> tuple[TensorInfo, ...]:
        """Those that the main graph reads. Others may be dummies for a branch that is not taken."""
        read = {name for layer in self.layers for name in layer.inputs}
        return tuple(x for x in self.inputs if x in read or x in self.outputs)

    @functools.cached_property
    def opsets(self) -> Mapping[str, int]:
        return {entry.domain: entry.version for entry in self.skeleton.opset_import}

    def constants(self) -> dict[str, Constant]:
        """The weights by name, each read only when its value is needed."""
        return {
            name: Constant(
                self.weight_keys.get(name, (self.identity, name)),
                shape,
                dtype,
                functools.partial(self.weights.array, name),
                slicing=functools.partial(self.weights.slicer, name),
            )
            for name, (shape, dtype) in self.weights.specs.items()
        }

    def without_weights(self) -> onnx.ModelProto:
        """A sorted copy of the skeleton. It is valid ONNX once the weights are added to it."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self.skeleton)
        proto.producer_name = "wgpu-runtime"
        # Before version 4, each initializer had to be an input too.
        proto.ir_version = max(proto.ir_version, 4)
        graph = proto.graph
        graph.name = graph.name or "graph"
        del graph.node[:], graph.input[:]
        nodes = (node_of(layer) for layer in self.layers if operator_name(layer) != "Constant")
        graph.node.extend(filter(None, nodes))
        kept = {*self.inputs, *(self.overridable if self.skeleton.ir_version >= 4 else ())}
        graph.input.extend(x for x in self.skeleton.graph.input if x.name in kept)
        return proto


class Model:
    """The plain graph, as `load` returns it. One model serves many workers."""

    def __init__(self, data: ModelData) -> None:
        self._data = data

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """What a run must be given. Weights that the file also lists as inputs are left out."""
        return model_data(self).inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return model_data(self).outputs

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The ONNX nodes, in topological order."""
        return model_data(self).layers

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write plain ONNX. Over 2 GB, the weights go into a data file beside it.

        If this fails, what was at `path` stays whole.
        """
        data = model_data(self)
        write_model(data.without_weights(), data.weights, path)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Run on tensors or arrays, or become part of a function that is being compiled.

        Gives a Tensor, or a tuple of them in the order of `outputs`.
        """
        return above("jit", "call_model")(self, inputs, named)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """A pickle holds the graph and every weight, so it opens without the model's files."""
        return above("_pickles", "reduce_model")(self, protocol)

    def __copy__(self) -> "Model":
        """Shares the read-only weights, but keeps them when a worker takes the original's over."""
        if "_data" not in vars(self):
            return self  # A compiled function, which is copied as functions are.
        weights = copy.copy(self._data.weights)
        return Model(replace(self._data, weights=weights, identity=object(), weight_keys={}))

    def __deepcopy__(self, memo: object) -> "Model":
        return self.__copy__()

    def __repr__(self) -> str:
        data = model_data(self)
        inputs = ", ".join(f"{x}: {x.dtype}{format_shape(x)}" for x in data.inputs)
        outputs = ", ".join(data.outputs)
        return f"Model({data.name!r}, {len(data.layers)} layers, [{inputs}] -> [{outputs}])"

    def _repr_html_(self) -> str:
        return above("widgets.reprs", "model_html")(self)


@functools.singledispatch
def settled(model: Model) -> Model:
    """The fixed graph that `model` stands for now: itself, or a compiled function's latest trace.

    A subclass that has no `ModelData` of its own registers its answer with `settled.register`.
    """
    return model


def model_data(model: Model) -> ModelData:
    """The runtime's view of a model, or of a compiled function's latest trace."""
    return (model if type(model) is Model else settled(model))._data


def check_model(model: Model) -> None:
    if not isinstance(model, Model):
        raise InputError(
            f"A Model is needed, not {type(model).__name__}. Call wgpu_runtime.load() first."
        )
