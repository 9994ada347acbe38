"""Checks what a run is given against what the model declares."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from wgpu_runtime.dtypes import FLOAT32, FLOAT64, INTEGERS, Shape, stand_in
from wgpu_runtime.errors import InputError, suggest
from wgpu_runtime.graph import (
    Model,
    TensorInfo,
    format_shape,
    guess_shape,
    info_from_onnx,
    is_optional_type,
    is_tensor_type,
    model_data,
    onnx_type,
)
from wgpu_runtime.memory import Tensor, as_array, as_shape, convert, is_python_data


class DimensionConflictError(InputError):
    """Two inputs give one named dimension different lengths."""


def named_inputs(model: Model, inputs: Any) -> Mapping[str, Any]:
    """A model with one input also takes the value alone."""
    if isinstance(inputs, Mapping):
        return inputs
    if len(model.inputs) != 1 or inputs is None:
        raise InputError(
            f"The inputs must be a dict by name, not {type(inputs).__name__}. {_takes(model)}"
        )
    return {model.inputs[0].name: inputs}


def declared_input(model: Model, name: str) -> TensorInfo:
    data = model_data(model)
    if isinstance(name, str) and (info := data.input_by_name.get(name)) is not None:
        return info
    if isinstance(name, str) and name in data.overridable:
        return data.overridable[name]
    if isinstance(name, str) and name in data.weights:
        raise InputError(f"{name!r} is a weight of the model, not an input. {_takes(model)}")
    raise InputError(
        f"The model has no input {name!r}.{suggest(name, model.inputs)} {_takes(model)}"
    )


def check_input(info: TensorInfo, value: Any) -> Any:
    """The value as the model takes it: a Tensor as it is, anything else as an array."""
    if info.dtype is None and not is_tensor_type(info):
        return _check_container(info, value)
    if type(value) is np.ndarray and value.dtype is info.dtype and info.shape is not None:
        pass
    elif not isinstance(value, Tensor):
        value = _as_declared_type(info, value)
    elif info.dtype not in (None, value.data.dtype):
        raise InputError(
            f"The input {info.name!r} is a {value.dtype} tensor, but the model takes "
            f"{info.dtype}. Upload it as that type."
        )
    elif value.dtype.kind == "c":
        value = value.numpy()  # A model holds complex numbers on the host.
    check_shape(info, value.shape)
    return value


def _check_container(info: TensorInfo, value: Any) -> Any:
    """A sequence becomes a list of arrays of our own, and an empty optional stays None."""
    if is_optional_type(info):
        element = info_from_onnx(info.name, onnx_type(info).optional_type.elem_type)
        return None if value is None else check_input(element, value)
    if not onnx_type(info).HasField("sequence_type"):
        return value
    if not isinstance(value, list | tuple):
        raise InputError(
            f"The input {info.name!r} is a sequence, not {type(value).__name__}. Pass a list."
        )
    items = []
    for index, item in enumerate(value):
        element = info_from_onnx(f"{info.name}[{index}]", onnx_type(info).sequence_type.elem_type)
        element.shape = None  # Exporters declare that of the first element.
        checked = check_input(element, item)
        items.append(np.array(checked) if is_tensor_type(element) else checked)
    return items


def _as_declared_type(info: TensorInfo, value: Any) -> Any:
    what = f"The input {info.name!r}"
    array, wanted = as_array(value, what), info.dtype
    if wanted is None or array.dtype == wanted:
        return array
    if wanted.kind == "O" and array.dtype.kind in "US":
        return array.astype(str).astype(object)
    narrows_floats = (array.dtype, wanted) == (FLOAT64, FLOAT32)
    if narrows_floats or {array.dtype, wanted} <= INTEGERS or is_python_data(value):
        return convert(array, wanted, what)
    raise InputError(
        f"{what} has the type {array.dtype}, but the model takes {wanted}. Convert it with "
        f"x.astype(np.{wanted}) if those are the values you mean."
    )


def check_shape(info: TensorInfo, shape: Shape) -> None:
    if fits(shape, info.shape):
        return
    remedy = "Reshape or resize it."
    if fits((1, *shape), info.shape):
        remedy = "The batch axis looks missing: try x[None]."
    elif len(shape) == 4 and fits((shape[0], shape[3], *shape[1:3]), info.shape):
        remedy = "The channels look last: try x.transpose(0, 3, 1, 2)."
    elif len(shape) == 4 and fits((shape[0], *shape[2:], shape[1]), info.shape):
        remedy = "The channels look first: try x.transpose(0, 2, 3, 1)."
    raise InputError(
        f"The input {info.name!r} has shape {shape}, but the model takes {format_shape(info)}. "
        + remedy
    )


@functools.lru_cache(maxsize=256)
def fits(shape: tuple[object, ...] | None, declared: tuple[object, ...] | None) -> bool:
    """Whether the two can be the same shape. What is unknown or open fits anything."""
    if shape is None or declared is None or shape == declared:
        return True
    for dim, wanted in zip(shape, declared, strict=False):
        if dim != wanted and type(wanted) is int and type(dim) is int:
            return False
    return len(shape) == len(declared)


def known_output(model: Model, name: str) -> TensorInfo:
    """What inference says of an output. Shapes that a file declares for them are often stale."""
    return model_data(model).types.get(name) or info_from_onnx(name, onnx.TypeProto())


def as_name(name: object) -> str:
    if not isinstance(name, str):
        raise InputError(f"A tensor's name is a string, not {type(name).__name__}.")
    return name


def as_names(given: Sequence[str], argument: str) -> list[str]:
    names = [given] if isinstance(given, str) else given
    names = list(names) if np.iterable(names) else names
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{argument} is {given!r}, but it must be a list of tensor names.")
    return list(dict.fromkeys(str(name) for name in names))


def check_present(model: Model, needed: Collection[str], given: Collection[str]) -> None:
    absent = [name for name in needed if name not in given]
    if missing := [repr(str(x)) for x in absent if not is_optional_type(declared_input(model, x))]:
        subject = (
            f"input {missing[0]} is" if len(missing) == 1 else f"inputs {', '.join(missing)} are"
        )
        raise InputError(f"The {subject} missing. {_takes(model)}")


def check_together(model: Model, needed: Collection[str], values: Mapping[str, Any]) -> None:
    """All needed inputs are there, and they agree on each named dimension."""
    check_present(model, needed, values)
    seen: dict[str, tuple[int, str]] = {}
    # Of alike inputs, such as those of a cache, the first stands for all.
    firsts: dict[tuple[Any, Shape], TensorInfo] = {}
    for info in model_data(model).direct_inputs:
        if info.shape is not None and info in values:
            firsts.setdefault((info.shape, values[info].shape), info)
    for (declared, shape), info in firsts.items():
        for label, dim in zip(declared, shape, strict=True):
            if isinstance(label, str) and seen.setdefault(label, (dim, info.name))[0] != dim:
                raise DimensionConflictError(
                    f"The dimension {label!r} is {dim} in the input {info.name!r}, but "
                    f"{seen[label][0]} in {seen[label][1]!r}. Give them the same length."
                )


def stand_ins(model: Model, needed: Collection[str], shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Arrays without memory for the given shapes. Inputs whose shape is fixed may be left out."""
    if not isinstance(shapes, Mapping):
        raise InputError(f"The shapes must be a dict by input name. {_takes(model)}")
    dims = {declared_input(model, name): as_shape(shape) for name, shape in shapes.items()}
    arrays, needed = {}, dict.fromkeys(needed)
    for info in model.inputs:
        is_fixed = info.shape is not None and all(isinstance(dim, int) for dim in info.shape)
        shape = dims.get(info, guess_shape(info, 1) if is_fixed else None)
        if shape is not None and info.dtype is not None:
            check_shape(info, shape)
            arrays[info.name] = stand_in(shape, info.dtype)
        elif info in needed:
            raise InputError(
                f"The input {info.name!r} has the open shape {format_shape(info)}. Give its shape."
            )
    check_together(model, needed, arrays)
    return arrays


def _type_text(info: TensorInfo) -> str:
    if is_tensor_type(info):
        return f"{info.dtype}{format_shape(info)}"
    return str(onnx_type(info).WhichOneof("value")).removesuffix("_type")


def _takes(model: Model) -> str:
    listing = ", ".join(f"{x.name!r} {_type_text(x)}" for x in model.inputs)
    return f"The model takes {listing or 'no inputs'}."
