"""What control flow and sequence operators work through. They serve both backends.

Such an operator hands whole values on, and never computes with their data. A value that it drops
gives its memory back.
"""

import abc
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from wgpu_runtime.dtypes import Array
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import Layer, TensorInfo
from wgpu_runtime.ops.registry import Call
from wgpu_runtime.ops.value import Value


class Body(abc.ABC):
    """A compiled subgraph."""

    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]

    @abc.abstractmethod
    def __call__(self, *arguments: Value) -> list[Value]: ...


class Runner(abc.ABC):
    layer: Layer

    @abc.abstractmethod
    def call(self, call: Call, *values: Value) -> list[Value]:
        """Run an operator on values that are on the device."""

    @abc.abstractmethod
    def read(self, value: Value) -> Array:
        """A condition or a count. Blocks if it is on the device."""

    @abc.abstractmethod
    def place(self, value: Value) -> Value:
        """The value on the device, unless the backend or its type keeps it on the host."""

    def scalar(self, value: Value, what: str) -> int:
        if not value.is_tensor:
            raise InputError(f"its {what} must be a tensor")
        array = self.read(value)
        if array.size != 1:
            raise InputError(f"its {what} must be one value, and has the shape {array.shape}")
        return int(array.item())


@dataclass(frozen=True)
class Control:
    run: Callable[..., Any]
    #: The positions of the inputs that it reads on the host.
    host_inputs: Collection[int]
    #: Its result is on the host, and tells nothing of any tensor's data.
    is_static: bool


CONTROLS: dict[str, Control] = {}

Function = TypeVar("Function", bound=Callable[..., Any])


def control(
    op_type: str, *, host: Collection[int] = (), static: bool = False
) -> Callable[[Function], Function]:
    """Register `function(runner, *inputs, **attributes)`, which returns a Value or a list of them.

    Inputs arrive as Values, or None if left out, and each subgraph as a `Body`.
    """

    def register(function: Function) -> Function:
        CONTROLS[op_type] = Control(function, host, static)
        return function

    return register
