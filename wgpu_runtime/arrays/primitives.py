"""What all array functions are made of: ONNX operators, run at once or added to a trace."""

import copy
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np
from cachetools import FIFOCache

from wgpu_runtime.arrays.indexing import write_part
from wgpu_runtime.arrays.shape_inference import result_layouts
from wgpu_runtime.arrays.shortcuts import call_by_shortcut
from wgpu_runtime.arrays.traced import OPSET, Builder, Traced, make_node, opset_of
from wgpu_runtime.callers import warn
from wgpu_runtime.dtypes import Array, storable
from wgpu_runtime.errors import Error, InputError, OutOfMemoryError, UnsupportedError
from wgpu_runtime.gpu import LOCK, notify
from wgpu_runtime.graph import LINALG, Layer, infer_types, info_from_array, to_layers
from wgpu_runtime.memory import (
    Device,
    Part,
    Tensor,
    active_trace,
    allocation_of,
    device_or_default,
    pool_of,
    with_default_type,
)
from wgpu_runtime.ops import (
    NO_FLOAT64,
    Call,
    HostOperator,
    Value,
    dense_strides,
    find_operator,
    refusal,
    revision,
)
from wgpu_runtime.pytrees import key_of
from wgpu_runtime.runtime import Replayer
from wgpu_runtime.seam import above

#: A NumPy array is a constant, which goes to the device of the tensors beside it.
Operand: TypeAlias = Tensor | Array

NOT_FOR_COMPLEX = "it is not defined for complex numbers; take real(z), imag(z) or abs(z)"

P = ParamSpec("P")
R = TypeVar("R")

#: For each operator, attributes and types: the call, and the inputs that it reads on the host.
_calls = FIFOCache[Hashable, tuple[Call, frozenset[int]]](1024)


def is_tracing() -> bool:
    return active_trace.get() is not None


def current_builder() -> Builder | None:
    return active_trace.get()


def as_operand(value: Any) -> Operand:
    if isinstance(value, Tensor):
        return value
    array = with_default_type(value)
    storable(array.dtype)
    return array


def has_shape(value: object) -> bool:
    return not isinstance(value, Traced) or value._known_shape is not None


def array_function(
    function: Callable[P, R], parameter_of: Callable[[Sequence[Any]], float | None] | None = None
) -> Callable[P, R]:
    """Operators and checks raise a bare clause. This adds the function and its arguments.

    `parameter_of(arguments)` is the value that the function gives its formula's `Parameter`.
    """

    @functools.wraps(function)
    def named(*arguments: P.args, **options: P.kwargs) -> R:
        try:
            parameter = None if parameter_of is None else parameter_of(arguments)
            return call_by_shortcut(function, arguments, options, parameter)
        except (InputError, UnsupportedError, OutOfMemoryError) as error:
            raise in_function(error, function.__name__, arguments) from error.__cause__

    return named


def in_function(error: Error, name: str, arguments: Iterable[object]) -> Error:
    clause = str(error)
    if clause.endswith(".") or "\n" in clause:
        return error
    flat = (x for each in arguments for x in (each if isinstance(each, list) else [each]))
    known = filter(has_shape, flat)
    described = ", ".join(
        f"{x.dtype}{list(x.shape)}" for x in known if isinstance(x, Tensor | np.ndarray)
    )
    return type(error)(f"In {name}({described}): {clause}.")


def device_of(operands: Iterable[object]) -> Device | None:
    """That of the tensors among them, if any is on a device."""
    devices = {x.device for x in operands if isinstance(x, Tensor)} - {None}
    if len(devices) > 1:
        raise InputError(
            "These tensors are on different devices. Move them to one with t.to_device(device)."
        )
    return next(iter(devices), None)


def replayer_for(title: str, operands: Sequence[object], device: Device | None = None) -> Replayer:
    """Results come from the pool of the first tensor, so they count against its budget."""
    first = None
    for operand in operands:
        if isinstance(operand, Tensor) and (memory := allocation_of(operand)):
            first = first or memory
            if memory.device is not first.device:
                device_of(operands)
    return Replayer(first.pool if first else pool_of(device_or_default(device)), title)


def value_of(replayer: Replayer, operand: Operand) -> Value:
    if type(operand) is Part:
        value = replayer.value_of(operand)
        view, strides = value.view, dense_strides((*operand.shape, 2))
        pairs = view.restrided((*operand.shape, 2), strides)
        return value.viewed(pairs.picked(view.ndim, operand.index))
    return replayer.value_of(operand) if isinstance(operand, Tensor) else Value(operand)


def place(operand: Operand, device: Device | None = None) -> Tensor:
    """The operand as a tensor on a device, or in the trace. Only host values are copied."""
    if builder := current_builder():
        builder.device = builder.device or (device and device_or_default(device))
        return builder.traced(operand)
    if isinstance(operand, Tensor) and operand.data.on_gpu:
        return operand
    if operand.dtype.kind == "c":
        return above("arrays", "place_complex")(operand, device)
    replayer = replayer_for("an upload", (), device)
    return replayer.tensor(replayer.upload(np.asarray(operand)))


def apply(op_type: str, /, *inputs: Operand | None, **attributes: Any) -> Tensor:
    return apply_many(op_type, inputs, **attributes)[0]


def apply_many(
    op_type: str,
    inputs: Sequence[Operand | None],
    /,
    *,
    outputs: int = 1,
    domain: str = "",
    device: Device | None = None,
    **attributes: Any,
) -> list[Tensor]:
    """One ONNX operator. `device` serves where no input is on one."""
    if builder := current_builder():
        builder.device = builder.device or (device and device_or_default(device))
        if _has_complex(inputs):
            return _on_parts(op_type, inputs, device, outputs=outputs, domain=domain, **attributes)
        return _add_to_trace(builder, op_type, inputs, outputs, domain, attributes)
    replayer, types = (
        replayer_for(op_type, inputs, device),
        [x if x is None else x.dtype for x in inputs],
    )
    key = (
        op_type,
        domain,
        outputs,
        *types,
        key_of(attributes),
        replayer.gpu.target.float64,
        revision(),
    )
    try:
        found = _calls[key]
    except KeyError:
        found = None
    if found is None:
        if _has_complex(inputs):
            return _on_parts(op_type, inputs, device, outputs=outputs, domain=domain, **attributes)
        names = tuple("" if x is None else f"x{index}" for index, x in enumerate(inputs))
        results, opset = tuple(f"y{index}" for index in range(outputs)), opset_of(op_type, domain)
        layer = Layer(op_type, op_type, names, results, domain, copy.deepcopy(attributes), opset)
        operator = find_operator(layer)
        if (reason := refusal(layer, types, replayer.gpu.target.float64)) or operator is None:
            return _on_host(replayer, layer, inputs, reason)
        call = Call(
            operator,
            layer.attributes,
            opset,
            (True,) * outputs,
            True,
            not operator.reads_back,
            op_type,
        )
        with LOCK:
            found = _calls[key] = call, operator.host_inputs
    call, on_host = found
    arguments = [
        None if x is None else np.asarray(x) if index in on_host else value_of(replayer, x)
        for index, x in enumerate(inputs)
    ]
    return list(map(replayer.tensor, replayer.call(call, *arguments)))


def _has_complex(inputs: Sequence[Operand | None]) -> bool:
    return any(x is not None and x.dtype.kind == "c" for x in inputs)


def _on_parts(*arguments: Any, **options: Any) -> list[Tensor]:
    return above("arrays", "apply_to_parts")(*arguments, **options)


def _add_to_trace(
    builder: Builder,
    op_type: str,
    inputs: Sequence[Operand | None],
    outputs: int,
    domain: str,
    attributes: dict[str, Any],
) -> list[Tensor]:
    traced = [None if x is None else builder.traced(x) for x in inputs]
    given = ["" if x is None else builder.name_of(x) for x in traced]
    names = builder.add_node(op_type, given, outputs, domain, attributes)
    (layer,) = to_layers(builder.nodes[-1:], builder.opsets)
    layouts = result_layouts(builder, layer, traced)
    return [builder.value(name, *layout) for name, layout in zip(names, layouts, strict=False)]


def _on_host(
    replayer: Replayer, layer: Layer, inputs: Sequence[Operand | None], reason: str | None
) -> list[Tensor]:
    node = make_node(layer.op_type, layer.inputs, layer.outputs, layer.domain, layer.attributes)
    opsets = {"": OPSET, layer.domain: layer.opset}
    (layer,) = to_layers([node], opsets)
    given = {f"x{index}": np.asarray(x) for index, x in enumerate(inputs) if x is not None}
    types = infer_types([info_from_array(*pair) for pair in given.items()], [layer], {}, opsets)
    results = HostOperator(layer, opsets, types)(*given.values())
    notify("ran_on_host", layer.op_type)
    if reason == NO_FLOAT64:
        _warn_of_host(
            "Array functions run on the host, which is slow, for float64 that the device lacks. "
            "Convert with astype(float32) first."
        )
    elif layer.domain != LINALG:  # Its host steps are by design, and have no remedy.
        _warn_of_host(
            f"Array functions run on the host, which is slow, for {layer.op_type}: {reason}."
        )
    arrays = [as_operand(result) for result in results]
    return [replayer.tensor(replayer.upload(np.asarray(array))) for array in arrays]


_warn_of_host = functools.cache(warn)


def assign(target: Tensor, value: Operand) -> None:
    """Make `target` hold the elements of `value`, which has its shape and type."""
    builder = current_builder()
    if builder is None:
        write_part(target, ..., value)
        return
    cell = builder.traced(target)._cell if isinstance(target, Traced) else None
    if cell is None or cell.is_captured:
        raise InputError(
            "A compiled function cannot write to a tensor from outside it. Pass the tensor as an "
            "argument."
        )
    cell.name, cell.shape = builder.name_of(value), builder.traced(value)._known_shape
