"""Checks Python values against WGSL types, and lays them out as a shader reads them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wgpu_runtime.custom.wgsl_types import Type
from wgpu_runtime.dtypes import Array, DType, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.memory import Tensor, as_array, convert


def pack(of: Type, value: Any, name: str) -> bytes:
    """`name` is what errors call the value."""
    memory = bytearray(of.size)
    _place(memory, 0, of, value, name)
    return bytes(memory)


def numbers(value: Any, dtype: DType, name: str) -> Array:
    """The values as `dtype`, which may round them but no more."""
    what = f"The value of {name!r}"
    if _holds_tensor(value):
        raise InputError(
            f"{what} holds a Tensor, which can only stand for a whole binding. Pass numbers."
        )
    given = as_array(value, what)
    converted = convert(given, dtype, what)
    if dtype.kind == "f" and np.any(overflowed := np.isinf(converted) & np.isfinite(given)):
        raise InputError(
            f"{what} holds {given[overflowed].flat[0]}, which is too large for {dtype}. Use values "
            "that fit."
        )
    return converted


def _holds_tensor(value: Any) -> bool:
    is_list = isinstance(value, list | tuple)
    return any(map(_holds_tensor, value)) if is_list else isinstance(value, Tensor)


def _place(memory: bytearray, offset: int, of: Type, value: Any, name: str) -> None:
    if of.kind == "struct":
        members = [member.name for member in of.members]
        if not isinstance(value, Mapping) or value.keys() != set(members):
            given = (
                f"the keys {list(value)}" if isinstance(value, Mapping) else type(value).__name__
            )
            raise InputError(
                f"{name!r} is the struct {of.name}, and was given {given}. Pass a dict with the "
                f"keys {members}."
            )
        for key, part, start in of.members:
            _place(memory, offset + start, part, value[key], f"{name}.{key}")
    elif of.element and of.has("struct"):
        if not isinstance(value, list | tuple) or len(value) != of.count:
            raise InputError(f"{name!r} is {of.name}. Pass a list of {of.count} items.")
        for index, item in enumerate(value):
            _place(memory, offset + index * of.element.stride, of.element, item, f"{name}[{index}]")
    else:
        dtype, (shape, strides) = of.dtype, _axes(of)
        values = numbers(value, dtype, name)
        if values.shape != shape:
            wanted = f"values of shape {shape}" if shape else "one number"
            raise InputError(
                f"{name!r} is {of.name}, and was given the shape {values.shape}. Pass {wanted}."
            )
        np.ndarray(shape, dtype, memory, offset, strides)[...] = values


def _axes(of: Type) -> tuple[Shape, Shape]:
    """Its shape and strides. A matrix has rows first, so that `m * v` is NumPy's `m @ v`."""
    if of.element is None:
        return (), ()
    shape, strides = _axes(of.element)
    step = -1 if of.kind == "matrix" else 1
    return (of.count or 1, *shape)[::step], (of.element.stride, *strides)[::step]
