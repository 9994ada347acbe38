"""Checks what a run is given against what the model declares."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from wgpu_runtime.dtypes import FLOAT32, FLOAT64, INTEGERS, Shape, stand_in
from wgpu_runtime.errors import InputError, suggest
from wgpu_runtime.graph.layer import TensorInfo
from wgpu_runtime.graph.model import Model
from wgpu_runtime.memory.arrays import as_array, as_shape, convert, is_python_data
from wgpu_runtime.memory.tensor import Tensor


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
    if isinstance(name, str) and name in model._input_by_name:
        return model._input_by_name[name]
    if isinstance(name, str) and name in model._weights:
        raise InputError(f"{name!r} is a weight of the model, not an input. {_takes(model)}")
    raise InputError(
        f"The model has no input {name!r}.{suggest(name, model.inputs)} {_takes(model)}"
    )


def check_input(info: TensorInfo, value: Any) -> Any:
    """The value as the model takes it: a Tensor as it is, anything else as an array."""
    if not info._is_tensor:
        return _check_container(info, value)
    if not isinstance(value, Tensor):
        value = _as_declared_type(info, value)
    elif info.dtype not in (None, value.data.dtype):
        raise InputError(
            f"The input {info.name!r} is a {value.dtype} tensor, but the model takes "
            f"{info.dtype}. Upload it as that type."
        )
    check_shape(info, value.shape)
    return value


def _check_container(info: TensorInfo, value: Any) -> Any:
    """A sequence becomes a list of arrays of our own, and an empty optional stays None."""
    if info._is_optional:
        element = TensorInfo._from_onnx(info.name, info._type.optional_type.elem_type)
        return None if value is None else check_input(element, value)
    if not info._type.HasField("sequence_type"):
        return value
    if not isinstance(value, list | tuple):
        raise InputError(
            f"The input {info.name!r} is a sequence, not {type(value).__name__}. Pass a list."
        )
    items = []
    for index, item in enumerate(value):
        element = TensorInfo._from_onnx(f"{info.name}[{index}]", info._type.sequence_type.elem_type)
        element.shape = None  # Exporters declare that of the first element.
        checked = check_input(element, item)
        items.append(np.array(checked) if element._is_tensor else checked)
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
    if info.shape is None or _fits(shape, info.shape):
        return
    remedy = "Reshape or resize it."
    if _fits((1, *shape), info.shape):
        remedy = "The batch axis looks missing: try x[None]."
    elif len(shape) == 4 and _fits((shape[0], shape[3], *shape[1:3]), info.shape):
        remedy = "The channels look last: try x.transpose(0, 3, 1, 2)."
    elif len(shape) == 4 and _fits((shape[0], *shape[2:], shape[1]), info.shape):
        remedy = "The channels look first: try x.transpose(0, 2, 3, 1)."
    raise InputError(
        f"The input {info.name!r} has shape {shape}, but the model takes {info._shape_text()}. "
        + remedy
    )


def _fits(shape: Shape, declared: Sequence[int | str | None]) -> bool:
    return len(shape) == len(declared) and all(
        not isinstance(wanted, int) or wanted == dim
        for dim, wanted in zip(shape, declared, strict=True)
    )


def check_together(model: Model, needed: Collection[str], values: Mapping[str, Any]) -> None:
    """All needed inputs are there, and they agree on each named dimension."""
    known = {*values, *(info for info in model.inputs if info._is_optional)}
    if missing := [repr(str(name)) for name in needed if name not in known]:
        subject = (
            f"input {missing[0]} is" if len(missing) == 1 else f"inputs {', '.join(missing)} are"
        )
        raise InputError(f"The {subject} missing. {_takes(model)}")
    seen: dict[str, tuple[int, str]] = {}
    for info in model.inputs:
        if info in values and info.shape is not None:
            for label, dim in zip(info.shape, values[info].shape, strict=True):
                if isinstance(label, str) and seen.setdefault(label, (dim, info.name))[0] != dim:
                    raise InputError(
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
        shape = dims.get(info, info._guess_shape(1) if is_fixed else None)
        if shape is not None and info.dtype is not None:
            check_shape(info, shape)
            arrays[info.name] = stand_in(shape, info.dtype)
        elif info in needed:
            raise InputError(
                f"The input {info.name!r} has the open shape {info._shape_text()}. Give its shape."
            )
    check_together(model, needed, arrays)
    return arrays


def _type_text(info: TensorInfo) -> str:
    if info._is_tensor:
        return f"{info.dtype}{info._shape_text()}"
    return str(info._type.WhichOneof("value")).removesuffix("_type")


def _takes(model: Model) -> str:
    listing = ", ".join(f"{x.name!r} {_type_text(x)}" for x in model.inputs)
    return f"The model takes {listing or 'no inputs'}."
