"""A run's outputs on their way out: into the caller's tensors, or to the host."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from wgpu_runtime.errors import InputError
from wgpu_runtime.memory import (
    Allocation,
    Owner,
    Readback,
    Tensor,
    allocation_of,
    check_writable,
    shares_memory,
)
from wgpu_runtime.ops import COPY_INTO, TensorSpec, Value
from wgpu_runtime.runtime.plan import Plan
from wgpu_runtime.runtime.scope import Scope


def separate(scope: Scope, state: Collection[str], skipped: Collection[str]) -> dict[str, Value]:
    """Give each output memory of its own. Most have it already, and the rest are copied.

    Only the outputs that are `state` may stay strided. Returns those.
    """
    taken, kept = set(), {}
    for name in (*state, *(x for x in scope.program.outputs if x not in state)):
        is_there = name in scope.values or name in scope.inputs
        if name in skipped or (name not in state and (name in scope.shown or not is_there)):
            continue
        value = scope.get(name)
        if value.spec is not None:
            is_own = value.data.owner is Owner.RUN or (
                value.data.owner is Owner.ARENA and name not in state
            )
            if (
                not is_own
                or value.data in taken
                or name in scope.shown
                or not (name in state or value.is_whole)
            ):
                value = scope.device.copy(value)
                scope.device.named(name, value)
                scope.put(name, value)
            taken.add(value.data)
        elif name in state and value.is_tensor:
            value = Value(np.array(value.host))
        else:
            scope.put(name, value)  # If it is an input too, it is now shown as a copy.
        if name in state:
            kept[name] = value
    return kept


class Targets:
    """The tensors of `set_output`, for one run."""

    def __init__(
        self, scope: Scope, tensors: Mapping[str, Tensor], inputs: Mapping[str, Any]
    ) -> None:
        self.tensors = dict(tensors)
        self._scope = scope
        self._inputs = inputs
        for tensor in tensors.values():
            check_writable(tensor)

    def slots(self, plan: Plan) -> dict[int, Allocation]:
        """The outputs that the plan can write straight into their tensors. Others are copied."""
        slots: dict[int, Allocation] = {}
        for name, tensor in self.tensors.items():
            if name in plan.exports and plan.exports[name].spec:
                self._check(name, plan.exports[name])
                slot, memory = plan.slot_of[name], allocation_of(tensor)
                is_read = any(
                    isinstance(x, Tensor) and shares_memory(x, tensor)
                    for x in self._inputs.values()
                )
                if memory and slot in plan.outputs and slot not in slots and not is_read:
                    value = self._scope.device.value_of(tensor, is_read=False)
                    if value.data is memory and value.spec == plan.exports[name].spec:
                        slots[slot] = memory
        return slots

    def _check(self, name: str, value: Value) -> None:
        tensor = self.tensors[name]
        if (tensor.dtype, tensor.shape) != (value.dtype, value.shape):
            raise InputError(
                f"The output {name!r} is {value.dtype}{list(value.shape)} in this run, but the "
                f"tensor of set_output is {tensor.dtype}{list(tensor.shape)}. Set one that matches."
            )

    def fill(self) -> None:
        """At the end of the run."""
        scope = self._scope
        values = {name: scope.get(name) for name in self.tensors}
        for name, value in values.items():
            self._check(name, value)
            # An output that is a view of an input could be overwritten by another's copy.
            if value.spec and value.data.owner in (Owner.USER, Owner.EXTERNAL):
                is_there = value.data is allocation_of(self.tensors[name]) and value.is_whole
                values[name] = value if is_there else scope.device.copy(value)
        for name, value in values.items():
            tensor = self.tensors[name]
            if value.spec is None:
                tensor.data.upload(value.host, tensor.shape)
            else:
                target = scope.device.value_of(tensor, is_read=False)
                if value.data is not target.data:
                    scope.device.call(COPY_INTO, value, target)
                scope.device.wrote(tensor, target)
            scope.release(name, "set_output()")


class Results:
    """The outputs of a run as they are now, whatever is run next, on their way to the host."""

    def __init__(self, outputs: Mapping[str, Any], readback: Readback | None) -> None:
        """Copies of those on the host, and the specs of those that it brings, in its order."""
        self._outputs, self._readback = outputs, readback

    def wait(self) -> dict[str, Any]:
        """The arrays by name. Blocks until they arrive."""
        arrived = iter(self._readback.wait() if self._readback else ())
        return {
            name: next(arrived).view(x.dtype).reshape(x.shape) if type(x) is TensorSpec else x
            for name, x in self._outputs.items()
        }


def read_back(scope: Scope, names: Sequence[str]) -> Results:
    outputs: dict[str, Any] = {}
    on_device = []
    for name in names:
        value = scope.get(name)
        if value.spec is not None and value.host is None:
            outputs[name] = value.spec
            on_device.append(scope.device.whole(value))
        else:
            host = scope.download(value)
            is_array = isinstance(host, np.ndarray)
            outputs[name] = np.array(host, order="C") if is_array else copy.deepcopy(host)
    return Results(outputs, scope.device.start_reading(on_device) if scope.replayer else None)
