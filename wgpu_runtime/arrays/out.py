"""NumPy's `out=`: the result goes into a tensor that the caller has."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, cast, overload

import numpy as np

from wgpu_runtime.arrays.arguments import as_numpy_would
from wgpu_runtime.arrays.creation import astype
from wgpu_runtime.arrays.primitives import array_function, assign
from wgpu_runtime.dtypes import DType, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.memory import Tensor, note_write

P = ParamSpec("P")


class TakesOut(Protocol[P]):
    @overload
    def __call__(self, *arguments: P.args, **options: P.kwargs) -> Tensor: ...
    @overload
    def __call__(self, *arguments: Any, out: Tensor | None, **options: Any) -> Tensor: ...


def check_target(target: object) -> None:
    if not isinstance(target, Tensor):
        raise InputError(f"out must be a Tensor, not {type(target).__name__}")


def check_update(target: Tensor, dtype: DType, shape: Shape) -> None:
    there, _ = as_numpy_would((dtype, target.dtype))
    fits = np.can_cast(there.get(dtype, dtype), there.get(target.dtype, target.dtype), "same_kind")
    if not fits or shape != target.shape:
        raise InputError(
            f"the result is {dtype}{list(shape)}, which cannot be stored in place of "
            f"{target.dtype}{list(target.shape)}; make a new tensor, as in x = x + y"
        )


def stored(result: Tensor, out: Tensor | None) -> Tensor:
    """`out` with the result's values, or the result if there is no `out`."""
    if out is None:
        return result
    check_target(out)
    check_update(out, result.dtype, result.shape)
    assign(out, astype(result, out.dtype, copy=False))
    note_write(out)
    return out


def with_out(function: Callable[P, Tensor]) -> TakesOut[P]:
    """`array_function`, with the keyword `out` added."""

    @functools.wraps(function)
    def storing(*arguments: Any, out: Tensor | None = None, **options: Any) -> Tensor:
        return stored(function(*arguments, **options), out)

    own, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
    out = inspect.Parameter("out", keyword, default=None, annotation=Tensor | None)
    vars(storing)["__signature__"] = own.replace(parameters=[*own.parameters.values(), out])
    return cast(TakesOut[P], array_function(storing))
