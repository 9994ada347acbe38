"""What control flow and sequence operators work through. They serve both backends.

Such an operator hands whole values on, and never computes with their data. A value that it drops
gives its memory back.
"""

import abc
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from wgpu_runtime.dtypes import Array, DType, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph.layer import Layer, TensorInfo
from wgpu_runtime.memory.tensor import Tensor
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.view import View


class Value:
    """What a name is bound to: an array or other object on the host, a view on the device, or both.

    `tensor` keeps the data alive. Users are shown it only if the view covers it row by row.
    A sequence that an operator made has `items`. An empty optional is None on the host.
    """

    __slots__ = ("host", "items", "on_host", "tensor", "view")

    def __init__(
        self,
        host: Any = None,
        view: View | None = None,
        tensor: Tensor | None = None,
        items: tuple["Value", ...] | None = None,
    ) -> None:
        self.host = host
        self.on_host = view is None and items is None
        self.view = view
        self.tensor = tensor
        self.items = items

    @property
    def shape(self) -> Shape:
        return self.view.shape if self.view else np.shape(self.host)

    @property
    def dtype(self) -> DType:
        if self.view:
            return self.view.dtype
        if not isinstance(self.host, np.ndarray | np.generic):
            raise InputError(
                "A layer that takes a tensor was given a sequence, a map or an empty optional. "
                "Check the model and its inputs."
            )
        return self.host.dtype

    @property
    def is_tensor(self) -> bool:
        return self.view is not None or isinstance(self.host, np.ndarray)


class Body(abc.ABC):
    """A compiled subgraph."""

    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]

    @abc.abstractmethod
    def __call__(self, *arguments: Value) -> list[Value]: ...


class Runner(abc.ABC):
    layer: Layer

    @property
    @abc.abstractmethod
    def ctx(self) -> Context:
        """For work on values that have a view. Use what it allocates through `hold`."""

    @abc.abstractmethod
    def read(self, value: Value) -> Array:
        """A condition or a count. Blocks if it is on the device."""

    @abc.abstractmethod
    def place(self, value: Value) -> Value:
        """A tensor with a view, unless the backend or its type keeps it on the host."""

    @abc.abstractmethod
    def hold(self, view: View) -> Value: ...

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
