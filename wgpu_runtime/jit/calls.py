"""Calls a model with tensors: at once, or as a part of the function that is being compiled."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from wgpu_runtime.arrays import astype, current_builder, device_of, place
from wgpu_runtime.dtypes import FLOAT32, FLOAT64, stand_in
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.gpu import LOCK
from wgpu_runtime.graph import Model, overriding
from wgpu_runtime.jit.graphs import inline_model
from wgpu_runtime.memory import Device, Tensor, device_or_default, run_lock_of
from wgpu_runtime.ops import revision
from wgpu_runtime.runtime import (
    Worker,
    check_input,
    check_together,
    declared_input,
    drop_activations,
    forget_inputs,
)

#: The worker of each model's latest call. It goes with the model.
_workers: weakref.WeakKeyDictionary[Model, tuple[object, Worker]] = weakref.WeakKeyDictionary()


def call_model(model: Model, positional: Sequence[Any], named: Mapping[str, Any]) -> Any:
    inputs = _by_name(model, positional, named)
    if builder := current_builder():
        traced = {name: builder.traced(_checked(model, name, x)) for name, x in inputs.items()}
        check_together(model, model.inputs, traced)
        results: Sequence[Tensor] = inline_model(builder, overriding(model, traced), traced)
    else:
        results = run_model(model, inputs, device_or_default(device_of(inputs.values())))
    return results[0] if len(results) == 1 else tuple(results)


def _by_name(model: Model, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    if len(positional) == 1 and isinstance(positional[0], Mapping):
        named, positional = {**positional[0], **named}, []
    inputs = {info.name: value for info, value in zip(model.inputs, positional, strict=False)}
    if len(inputs) < len(positional) or inputs.keys() & named.keys():
        raise InputError(
            f"The model takes {', '.join(model.inputs) or 'no inputs'}. Give each once, in that "
            "order or by name."
        )
    inputs.update(named)
    for name, value in inputs.items():
        wanted = declared_input(model, name).dtype
        if isinstance(value, Tensor) and wanted is not None and value.dtype != wanted:
            is_wider = value.dtype.kind in "iu" and wanted.kind == "i"
            is_wider &= value.dtype.itemsize < wanted.itemsize
            if is_wider or (value.dtype, wanted) == (FLOAT64, FLOAT32):
                inputs[name] = astype(value, wanted)
    return inputs


def _checked(model: Model, name: str, value: Any) -> Any:
    info = declared_input(model, name)
    if info.dtype is not None and info.dtype.kind == "c":
        raise UnsupportedError(
            f"The input {name!r} is complex, which a model holds only on the host. Run that model "
            "with Worker.run, outside the compiled function."
        )
    if not isinstance(value, Tensor):
        return check_input(info, value)
    if info.dtype is not None and value.dtype != info.dtype:
        raise InputError(
            f"The input {name!r} is a {value.dtype} tensor, but the model takes {info.dtype}. "
            "Convert it with astype."
        )
    check_input(info, stand_in(value.shape, value.dtype))
    return value


def free_activations(model: Model) -> None:
    """Of its worker, if it has one. Its weights and plans stay."""
    with LOCK:
        _, worker = _workers.get(model, (None, None))
    if worker is not None:
        with run_lock_of(worker.storage.allocator):
            drop_activations(worker.storage, "the calls of other traces")
            worker.storage.allocator.trim()


def run_model(model: Model, inputs: Mapping[str, Any], device: Device) -> list[Tensor]:
    """Queue one run. Its outputs are the caller's, and its inputs are not kept."""
    with LOCK:
        made_for, worker = _workers.get(model, (None, None))
    if worker is None or made_for != (device, revision()):
        # The worker gets a twin, since a hold on the model would keep both alive for ever.
        twin = object.__new__(type(model))
        vars(twin).update(vars(model))
        worker = Worker(twin, backend="gpu", device=device)
        with LOCK:
            _workers[model] = (device, revision()), worker
    with run_lock_of(worker.storage.allocator):
        try:
            worker.execute(inputs)
            taken = {name: worker.take_output(name) for name in dict.fromkeys(model.outputs)}
        finally:
            forget_inputs(worker.storage)
    return [place(taken[name], device) for name in model.outputs]
