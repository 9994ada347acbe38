"""The operators that compute shapes. They run at each new length, where the reference is slow."""

from typing import Any

import numpy as np

from wgpu_runtime.dtypes import INT64, Array
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.host.evaluator import replaces_reference
from wgpu_runtime.ops.index.movement import slice_ranges

_UFUNCS: dict[str, np.ufunc] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "And": np.logical_and,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}


@replaces_reference(*_UFUNCS)
def binary(layer: Layer, a: Array, b: Array) -> list[Array]:
    if a.dtype != b.dtype:
        raise InputError(f"its inputs must have one type, and are {a.dtype} and {b.dtype}")
    return [_UFUNCS[layer.op_type](a, b)]


def _axes(layer: Layer, given: Array | None) -> tuple[int, ...]:
    """Before opset 13 they are an attribute."""
    return tuple(layer.attributes.get("axes", ()) if given is None else given.ravel().tolist())


@replaces_reference("Shape")
def shape(layer: Layer, x: Array) -> list[Array]:
    start, end = layer.attributes.get("start"), layer.attributes.get("end")
    return [np.array(x.shape[start:end], INT64)]


@replaces_reference("Squeeze")
def squeeze(layer: Layer, x: Array, axes: Array | None = None) -> list[Array]:
    return [x.squeeze(_axes(layer, axes) or None)]


@replaces_reference("Unsqueeze")
def unsqueeze(layer: Layer, x: Array, axes: Array | None = None) -> list[Array]:
    return [np.expand_dims(x, _axes(layer, axes))]


@replaces_reference("Gather")
def gather(layer: Layer, x: Array, indices: Array) -> list[Array]:
    return [np.asarray(x.take(indices, layer.attributes.get("axis", 0)), x.dtype)]


@replaces_reference("Slice")
def slice_of(layer: Layer, x: Array, *given: Array | None) -> list[Array]:
    """Before opset 10 the bounds are attributes."""
    bounds: Any = given or [layer.attributes.get(name) for name in ("starts", "ends", "axes")]
    index: list[Any] = [slice(None)] * x.ndim
    for axis, kept in slice_ranges(x.shape, *bounds):
        index[axis] = slice(kept.start, None if kept.stop < 0 else kept.stop, kept.step)
    return [np.asarray(x[tuple(index)], x.dtype)]
