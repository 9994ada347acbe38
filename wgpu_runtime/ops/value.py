"""`Value`: what a name of the graph stands for during a run."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from wgpu_runtime.dtypes import DType, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.ops.view import TensorSpec, View


class Value(NamedTuple):
    """An array or other object on the host, a tensor on the device, or both.

    A sequence that an operator made has `items`. An empty optional is None on the host.
    """

    host: Any = None
    #: None unless it is on the device.
    spec: TensorSpec | None = None
    #: The `Allocation` that it keeps alive. In a plan, which has no memory, this is None.
    data: Any = None
    items: tuple["Value", ...] | None = None

    @property
    def on_host(self) -> bool:
        return self.host is not None or (self.spec is None and self.items is None)

    @property
    def shape(self) -> Shape:
        return self.spec.shape if self.spec else np.shape(self.host)

    @property
    def dtype(self) -> DType:
        if self.spec:
            return self.spec.dtype
        if not isinstance(self.host, np.ndarray | np.generic):
            raise InputError(
                "A layer that takes a tensor was given a sequence, a map or an empty optional. "
                "Check the model and its inputs."
            )
        return self.host.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_tensor(self) -> bool:
        return self.spec is not None or isinstance(self.host, np.ndarray)

    @property
    def is_whole(self) -> bool:
        """Whether a user can be given it as it is. See `View.is_whole`."""
        return self.spec is None or _is_whole(self.spec)

    @property
    def view(self) -> View:
        assert self.spec is not None
        return self.spec.view()

    def viewed(self, view: View) -> "Value":
        """The same memory through another view, made from `view`."""
        return Value(None, TensorSpec.of(view), self.data)


@functools.lru_cache(maxsize=1024)
def _is_whole(spec: TensorSpec) -> bool:
    return spec.view().is_whole
