"""Python's operators and NumPy's usual methods for `Tensor`. Each calls an array function."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from wgpu_runtime.errors import InputError
from wgpu_runtime.pytrees import tree_map
from wgpu_runtime.seam import above

if TYPE_CHECKING:
    from wgpu_runtime.memory.tensor import Tensor

Axes = int | tuple[int, ...] | None

_API_VERSIONS = "2021.12", "2022.12", "2023.12", "2024.12", "2025.12"

#: The functions that NumPy calls for an operator, and which have the same name here.
_OPERATOR_NAMES = (
    "add subtract multiply divide floor_divide remainder pow matmul bitwise_and bitwise_or "
    "bitwise_xor bitwise_left_shift bitwise_right_shift equal not_equal less less_equal greater "
    "greater_equal"
)
_OPERATOR_UFUNCS = {getattr(np, name): name for name in _OPERATOR_NAMES.split()}


def _array_function(name: str) -> Any:
    return above("arrays", name)


def _is_operand(value: object) -> bool:
    kinds = int, float, complex, list, tuple, range
    return isinstance(value, kinds) or hasattr(value, "__array__") or hasattr(value, "__dlpack__")


def _binary(name: str, reflected: bool = False) -> Callable[[Any, Any], "Tensor"]:
    def method(self: Any, other: Any) -> Any:
        if not _is_operand(other):
            return NotImplemented
        return (
            _array_function(name)(other, self) if reflected else _array_function(name)(self, other)
        )

    return method


def _arithmetic(name: str) -> tuple[Callable[[Any, Any], "Tensor"], ...]:
    def in_place(self: Any, other: Any) -> Any:
        if not _is_operand(other):
            return NotImplemented
        return _array_function("update")(name, self, other)

    return _binary(name), _binary(name, reflected=True), in_place


def _on_host(value: Any) -> Any:
    """The arrays refuse writes, which would be lost."""
    if isinstance(value, list | tuple):  # A subclass, which NumPy looks into as well.
        return tree_map(_on_host, list(value) if isinstance(value, list) else tuple(value))
    if not isinstance(value, ArrayOperators):
        return value
    array = np.asarray(value)
    array.flags.writeable = False
    return array


def _call_numpy(function: Any, arguments: Any, options: dict[str, Any]) -> Any:
    arguments, options = tree_map(_on_host, (arguments, options))
    return function(*arguments, **options)


class ArrayOperators:
    """Operators give tensors. NumPy's own functions read the values back, and give arrays."""

    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("subtract")
    __mul__, __rmul__, __imul__ = _arithmetic("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic("floor_divide")
    __mod__, __rmod__, __imod__ = _arithmetic("remainder")
    __pow__, __rpow__, __ipow__ = _arithmetic("pow")
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic("matmul")
    __and__, __rand__, __iand__ = _arithmetic("bitwise_and")
    __or__, __ror__, __ior__ = _arithmetic("bitwise_or")
    __xor__, __rxor__, __ixor__ = _arithmetic("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _arithmetic("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _arithmetic("bitwise_right_shift")
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__ = _binary("equal")  # type: ignore[assignment]
    __ne__ = _binary("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> "Tensor":
        return _array_function("negative")(self)

    def __pos__(self) -> "Tensor":
        return _array_function("positive")(self)

    def __abs__(self) -> "Tensor":
        return _array_function("abs")(self)

    def __invert__(self) -> "Tensor":
        return _array_function("bitwise_invert")(self)

    def __contains__(self, value: Any) -> bool:
        return _is_operand(value) and bool((self == value).any())

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        if api_version is not None and api_version not in _API_VERSIONS:
            raise InputError(
                f"The array API version {api_version!r} is not supported. Ask for one of "
                f"{', '.join(_API_VERSIONS)}."
            )
        return sys.modules["wgpu_runtime"]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        is_operator = method == "__call__" and not options and ufunc in _OPERATOR_UFUNCS
        if is_operator and not isinstance(inputs[0], ArrayOperators):
            return _array_function(_OPERATOR_UFUNCS[ufunc])(*inputs)  # This is `array + tensor`.
        if method == "at" and isinstance(inputs[0], ArrayOperators):
            return NotImplemented  # It writes even to an array that is read-only.
        return _call_numpy(getattr(ufunc, method), inputs, options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function in (np.shape, np.ndim):
            return getattr(self, function.__name__)
        return _call_numpy(function, arguments, options)

    @property
    def T(self) -> "Tensor":
        """With its axes in reverse order."""
        return self.transpose()

    @property
    def mT(self) -> "Tensor":
        """With its last two axes swapped."""
        return _array_function("matrix_transpose")(self)

    @property
    def real(self) -> "Tensor":
        return _array_function("real")(self)

    @property
    def imag(self) -> "Tensor":
        return _array_function("imag")(self)

    def conj(self) -> "Tensor":
        return _array_function("conj")(self)

    def astype(self, dtype: Any, *, copy: bool = True) -> "Tensor":
        return _array_function("astype")(self, dtype, copy=copy)

    def reshape(self, *shape: Any) -> "Tensor":
        """Shares the data, as `shallow_reshape` does."""
        return _array_function("reshape")(self, shape[0] if len(shape) == 1 else shape)

    def copy(self) -> "Tensor":
        return _array_function("asarray")(self, copy=True)

    def flatten(self) -> "Tensor":
        return self.copy().ravel()

    def ravel(self) -> "Tensor":
        return self.reshape(-1)

    def squeeze(self, axis: Axes = None) -> "Tensor":
        return _array_function("squeeze")(self, axis)

    def clip(self, min: Any = None, max: Any = None) -> "Tensor":
        return _array_function("clip")(self, min, max)

    def transpose(self, *axes: Any) -> "Tensor":
        given = axes[0] if len(axes) == 1 and np.iterable(axes[0]) else axes
        return _array_function("permute_dims")(self, given or None)

    def sum(self, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> "Tensor":
        return _array_function("sum")(self, axis, dtype=dtype, keepdims=keepdims)

    def prod(self, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> "Tensor":
        return _array_function("prod")(self, axis, dtype=dtype, keepdims=keepdims)

    def cumsum(self, axis: int | None = None, dtype: Any = None) -> "Tensor":
        return _array_function("cumsum")(self, axis, dtype)

    def dot(self, other: Any) -> "Tensor":
        return _array_function("dot")(self, other)

    def var(self, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> "Tensor":
        return _array_function("var")(self, axis, correction=ddof, keepdims=keepdims)

    def std(self, axis: Axes = None, *, ddof: float = 0, keepdims: bool = False) -> "Tensor":
        return _array_function("std")(self, axis, correction=ddof, keepdims=keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        return _array_function("mean")(self, axis, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        return _array_function("max")(self, axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        return _array_function("min")(self, axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> "Tensor":
        return _array_function("argmax")(self, axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> "Tensor":
        return _array_function("argmin")(self, axis, keepdims=keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        return _array_function("any")(self, axis, keepdims=keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> "Tensor":
        return _array_function("all")(self, axis, keepdims=keepdims)
