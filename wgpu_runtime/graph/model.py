"""`Model`: a checked, immutable ONNX graph."""

import copy
import functools
import os
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from importlib import import_module
from typing import Any, SupportsIndex

import onnx

from wgpu_runtime.errors import InputError
from wgpu_runtime.graph.constant import Constant
from wgpu_runtime.graph.layer import Layer, TensorInfo
from wgpu_runtime.graph.weights import HostWeights
from wgpu_runtime.graph.writing import write_model


class Model:
    """The plain graph, as `load` returns it. One model serves many workers."""

    def __init__(
        self,
        name: str,
        skeleton: onnx.ModelProto,
        inputs: tuple[TensorInfo, ...],
        outputs: tuple[TensorInfo, ...],
        layers: tuple[Layer, ...],
        weights: HostWeights,
        types: Mapping[str, TensorInfo],
    ) -> None:
        self._name = name
        #: The model without its weights.
        self._skeleton = skeleton
        self._inputs = inputs
        self._input_by_name = {info.name: info for info in inputs}
        self._outputs = outputs
        self._layers = layers
        self._weights = weights
        #: What inference found of each value. Shapes here are hints, and never trusted.
        self._types = types
        self._opsets = {entry.domain: entry.version for entry in skeleton.opset_import}
        #: Part of every constant's key.
        self._identity = object()
        #: The latest compilations, shared by the model's workers.
        self._programs: OrderedDict[Hashable, Any] = OrderedDict()

    def _settled(self) -> "Model":
        """The graph that this stands for now. That of a compiled function follows its calls."""
        return self

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """What a run must be given. Weights that the file also lists as inputs are left out."""
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._outputs

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The ONNX nodes, each after those that it reads from."""
        return self._layers

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write plain ONNX. Over 2 GB, the weights go into a data file beside it.

        If this fails, what was at `path` stays whole.
        """
        write_model(self._without_weights(), self._weights, path)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Run on tensors or arrays, or become part of a function that is being compiled.

        Gives a Tensor, or a tuple of them in the order of `outputs`.
        """
        return import_module("wgpu_runtime.jit.calls").call_model(self, inputs, named)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """A pickle holds the graph and every weight, so it opens without the model's files."""
        return import_module("wgpu_runtime._pickles").reduce_model(self._settled(), protocol)

    def __copy__(self) -> "Model":
        """Shares the read-only weights, but keeps them when a worker takes the original's over."""
        if "_weights" not in vars(self):
            return self  # A compiled function, which is copied as functions are.
        graph = self._skeleton, self._inputs, self._outputs, self._layers
        return Model(self._name, *graph, copy.copy(self._weights), self._types)

    def __deepcopy__(self, memo: object) -> "Model":
        return self.__copy__()

    def _without_weights(self) -> onnx.ModelProto:
        """A copy, its nodes in order, that is valid once the weights are its initializers."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self._skeleton)
        proto.producer_name = "wgpu-runtime"
        # Before version 4, each initializer had to be an input too.
        proto.ir_version = max(proto.ir_version, 4)
        graph = proto.graph
        graph.name = graph.name or "graph"
        del graph.node[:], graph.input[:]
        graph.node.extend(
            x._node for x in self._layers if x._node and x._operator_name != "Constant"
        )
        graph.input.extend(x for x in self._skeleton.graph.input if x.name in self._input_by_name)
        return proto

    def _constants(self) -> dict[str, Constant]:
        read = self._weights.array
        return {
            name: Constant((self._identity, name), shape, dtype, functools.partial(read, name))
            for name, (shape, dtype) in self._weights.layouts.items()
        }

    def __repr__(self) -> str:
        inputs = ", ".join(f"{x}: {x.dtype}{x._shape_text()}" for x in self._inputs)
        outputs = ", ".join(self._outputs)
        return f"Model({self._name!r}, {len(self._layers)} layers, [{inputs}] -> [{outputs}])"

    def _repr_html_(self) -> str:
        return import_module("wgpu_runtime.widgets.reprs").model_html(self)


def check_model(model: Model) -> None:
    if not isinstance(model, Model):
        raise InputError(
            f"A Model is needed, not {type(model).__name__}. Call wgpu_runtime.load() first."
        )
