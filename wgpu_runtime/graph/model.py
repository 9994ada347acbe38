"""`Model`: a checked, immutable ONNX graph."""

import functools
import os
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import onnx

from wgpu_runtime.graph.constant import Constant
from wgpu_runtime.graph.layer import Layer, TensorInfo
from wgpu_runtime.graph.weights import HostWeights
from wgpu_runtime.graph.writing import without_weights, write_model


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
        nodes = (layer._node for layer in self._layers if layer._operator_name != "Constant")
        proto = without_weights(self._skeleton, filter(None, nodes), self._inputs)
        write_model(
            proto, {name: self._weights.array(name) for name in self._weights.layouts}, path
        )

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
