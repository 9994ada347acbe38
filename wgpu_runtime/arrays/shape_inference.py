"""Finds the shapes and types of a traced node's results, with no device."""

import math
from collections.abc import Sequence

from wgpu_runtime.arrays.traced import Builder, Traced
from wgpu_runtime.dtypes import STORABLE, UINT32, Array, DType, Shape
from wgpu_runtime.errors import UnsupportedError
from wgpu_runtime.gpu.adapters import LARGEST_BINDING
from wgpu_runtime.gpu.target import Target
from wgpu_runtime.graph.inference import infer_types
from wgpu_runtime.graph.layer import Layer, TensorInfo
from wgpu_runtime.graph.weights import values_of
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.refusals import refusal
from wgpu_runtime.ops.registry import find_operator
from wgpu_runtime.ops.view import View
from wgpu_runtime.runtime.weights import Borrowed

#: The shape is None where it depends on data.
Layout = tuple[DType, Shape | None]


class _DryContext(Context):
    """Lets an operator work out its results, and drops its work."""

    target = Target(2 * LARGEST_BINDING, LARGEST_BINDING, float64=True)
    prefers_dense = True

    def __init__(self, layer: Layer) -> None:
        self.title, self.opset, self.output_count = layer.op_type, layer.opset, len(layer.outputs)

    def _allocate(self, shape: Shape, dtype: DType) -> BufferTensorData:
        return BufferTensorData._over(Borrowed(None), math.prod(shape), dtype, None, None)

    def _launch(self, launch: object) -> None:
        pass

    def _fault_word(self) -> BufferTensorData:
        return self._allocate((1,), UINT32)

    def upload(self, array: Array) -> View:
        return self.empty(array.shape, array.dtype)

    def run_counter(self) -> View:
        return self.empty((2,), UINT32)


def result_layouts(builder: Builder, layer: Layer, inputs: Sequence[Traced | None]) -> list[Layout]:
    """From the operator itself where it can say, so that errors are those of an eager call."""
    operator = find_operator(layer)
    types = [None if x is None else x.dtype for x in inputs]
    if operator is None or operator.reads_back or refusal(layer, types, True):
        return _inferred(builder, layer)
    ctx, arguments = _DryContext(layer), list[View | Array | None]()
    for index, (name, x) in enumerate(zip(layer.inputs, inputs, strict=False)):
        on_host = index in operator.host_inputs
        if x is None:
            arguments.append(None)
        elif x._known_shape is None or (on_host and name not in builder.weights):
            return _inferred(builder, layer)
        elif on_host:
            arguments.append(values_of(builder.weights[name]))
        else:
            arguments.append(ctx.empty(x.shape, x.dtype))
    results = operator.run(ctx, *arguments, **layer.attributes)
    return [(x.dtype, x.shape) for x in ([results] if isinstance(results, View) else results)]


def _inferred(builder: Builder, layer: Layer) -> list[Layout]:
    given = dict.fromkeys(layer._reads)
    weights = {name: builder.weights[name] for name in given if name in builder.weights}
    infos = [builder.types[name] for name in given if name not in weights]
    types = infer_types(infos, [layer], weights, builder.opsets)
    builder.types.update((name, types[name]) for name in layer.outputs if name in types)
    return [layout_of(types.get(name), f"A result of {layer.op_type}") for name in layer.outputs]


def layout_of(info: TensorInfo | None, what: str) -> Layout:
    if info is None or info.dtype is None or info.dtype not in STORABLE:
        raise UnsupportedError(
            f"{what} is not known to be a numeric tensor, so a script cannot hold it. Check the "
            "types of its inputs, or run it in a model with Worker.run."
        )
    shape = info._guess_shape(-1)
    return info.dtype, None if shape is None or -1 in shape else shape
