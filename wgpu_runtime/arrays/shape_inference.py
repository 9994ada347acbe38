"""Finds the shapes and types of a traced node's results, with no device."""

from collections.abc import Sequence

from wgpu_runtime.arrays.traced import Builder, Traced
from wgpu_runtime.dtypes import STORABLE, Array, DType, Shape
from wgpu_runtime.errors import UnsupportedError
from wgpu_runtime.gpu import LARGEST_BINDING, Target
from wgpu_runtime.graph import Layer, TensorInfo, guess_shape, infer_types, reads_of, values_of
from wgpu_runtime.ops import Context, View, find_operator, refusal

#: The shape is None where it depends on data.
_Inferred = tuple[DType, Shape | None]


_TARGET = Target(2 * LARGEST_BINDING, LARGEST_BINDING, float64=True)


def result_layouts(
    builder: Builder, layer: Layer, inputs: Sequence[Traced | None]
) -> list[_Inferred]:
    """From the operator itself where it can say, so that errors are those of an eager call."""
    operator = find_operator(layer)
    types = [None if x is None else x.dtype for x in inputs]
    if operator is None or operator.reads_back or refusal(layer, types, True):
        return _inferred(builder, layer)
    ctx, arguments = Context(_TARGET), list[View | Array | None]()
    ctx.title, ctx.opset, ctx.output_count = layer.op_type, layer.opset, len(layer.outputs)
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


def _inferred(builder: Builder, layer: Layer) -> list[_Inferred]:
    given = dict.fromkeys(reads_of(layer))
    weights = {name: builder.weights[name] for name in given if name in builder.weights}
    infos = [builder.types[name] for name in given if name not in weights]
    types = infer_types(infos, [layer], weights, builder.opsets)
    builder.types.update((name, types[name]) for name in layer.outputs if name in types)
    return [layout_of(types.get(name), f"A result of {layer.op_type}") for name in layer.outputs]


def layout_of(info: TensorInfo | None, what: str) -> _Inferred:
    if info is None or info.dtype is None or info.dtype not in STORABLE:
        raise UnsupportedError(
            f"{what} is not known to be a numeric tensor, so a script cannot hold it. Check the "
            "types of its inputs, or run it in a model with Worker.run."
        )
    shape = guess_shape(info, -1)
    return info.dtype, None if shape is None or -1 in shape else shape
