"""NumPy's commonest names that the array API standard lacks, and advice for the others."""

import importlib
from typing import Any, NoReturn

import numpy as np

from wgpu_runtime.arrays import elementwise, manipulation, statistics
from wgpu_runtime.arrays.arguments import ints, is_number, result_type
from wgpu_runtime.arrays.creation import DTypeLike, asarray, astype, in_type
from wgpu_runtime.arrays.elementwise import isfinite, isnan
from wgpu_runtime.arrays.manipulation import expand_dims, take, together
from wgpu_runtime.arrays.out import with_out
from wgpu_runtime.arrays.primitives import apply, array_function, as_operand
from wgpu_runtime.arrays.products import tensordot
from wgpu_runtime.dtypes import INTEGERS
from wgpu_runtime.errors import InputError
from wgpu_runtime.memory import Device, Tensor

__all__ = [
    "allclose", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "array",
    "concatenate", "cumprod", "cumsum", "dot", "einsum", "isclose", "outer", "pad", "power",
    "transpose",
]  # fmt: skip

arccos, arcsin, arctan = elementwise.acos, elementwise.asin, elementwise.atan
arccosh, arcsinh, arctanh = elementwise.acosh, elementwise.asinh, elementwise.atanh
arctan2, power = elementwise.atan2, elementwise.pow
concatenate, transpose = manipulation.concat, manipulation.permute_dims

_PAD_MODES = "constant", "edge", "reflect", "symmetric", "wrap"
#: What to write for names of NumPy and its submodules that are missing here.
_INSTEAD = {
    "abs": "absolute fabs", "all(a == b)": "array_equal", "asarray": "ascontiguousarray",
    "bitwise_invert": "bitwise_not invert", "bitwise_left_shift": "left_shift",
    "bitwise_right_shift": "right_shift", "bool": "bool_", "concat": "append",
    "concat or stack": "column_stack dstack hstack vstack", "conj": "conjugate",
    "divide": "true_divide", "eye": "identity", "flip": "fliplr flipud", "float64": "double",
    "linalg.cross": "cross", "linalg.diagonal": "diag diagonal", "linalg.trace": "trace",
    "max": "amax", "min": "amin", "moveaxis": "rollaxis swapaxes",
    "nonzero": "argwhere flatnonzero", "remainder": "mod", "round": "around rint",
    "searchsorted": "digitize", "tensordot": "inner", "trunc": "fix", "Tensor": "ndarray",
    "unique_values, unique_counts or unique_inverse": "unique", "vecdot": "vdot",
    "where(isnan(x), 0, x)": "nan_to_num", "x * (180 / pi)": "degrees rad2deg",
    "x * (pi / 180)": "deg2rad radians", "x.copy()": "copy", "x.ndim": "ndim",
    "x.ravel()": "ravel", "x.shape": "shape", "x.size": "size", "x[...] = values": "copyto",
    "default_rng(seed)": "RandomState seed",
    "default_rng(seed).choice": "choice",
    "default_rng(seed).integers": "randint",
    "default_rng(seed).normal": "normal randn standard_normal",
    "default_rng(seed).permutation": "permutation shuffle",
    "default_rng(seed).uniform": "rand random random_sample uniform",
}  # fmt: skip


def refuse_name(module: str, name: str) -> NoReturn:
    """For a name that our `module` lacks. The error has advice if NumPy's module has it."""
    numpys = importlib.import_module(module.replace("wgpu_runtime", "numpy"))
    message = f"module {module!r} has no attribute {name!r}"
    if name in numpys.__all__:
        if ours := next((x for x, names in _INSTEAD.items() if name in names.split()), None):
            message += f". For NumPy's {name}, use {ours}."
        elif callable(getattr(numpys, name)) and name[0].islower():
            message += f". {numpys.__name__}.{name} runs on the host, and reads tensors back."
    raise AttributeError(message)


def array(
    obj: Any, /, dtype: DTypeLike = None, *, device: Device | None = None, copy: bool | None = True
) -> Tensor:
    """`asarray`, but a copy by default."""
    return asarray(obj, dtype, device=device, copy=copy)


def flattened(x: Any, axis: int | None = None) -> Tensor:
    """As a vector, unless there is an axis. For reading only."""
    return manipulation.reshape(x, -1) if axis is None else asarray(x)


@with_out
def cumsum(x: Any, /, axis: int | None = None, dtype: DTypeLike = None) -> Tensor:
    """`cumulative_sum`, of the flattened tensor if there is no axis."""
    return statistics.cumulative_sum(flattened(x, axis), axis, dtype=dtype)


@with_out
def cumprod(x: Any, /, axis: int | None = None, dtype: DTypeLike = None) -> Tensor:
    """`cumulative_prod`, of the flattened tensor if there is no axis."""
    return statistics.cumulative_prod(flattened(x, axis), axis, dtype=dtype)


@with_out
def dot(a: Any, b: Any, /) -> Tensor:
    """Sums over the last axis of `a`, and the last but one of `b` or its only one."""
    a, b = together([a, b])
    return tensordot(a, b, ([-1], [-min(b.ndim, 2)])) if a.ndim and b.ndim else a * b


@with_out
def outer(a: Any, b: Any, /) -> Tensor:
    """The product of each pair of elements, as a matrix."""
    a, b = map(flattened, together([a, b]))
    return expand_dims(a, 1) * b


@with_out
def einsum(subscripts: str, /, *operands: Any, optimize: Any = True) -> Tensor:
    """Whatever `optimize` says, it first multiplies the pair whose product is the smallest."""
    if not isinstance(subscripts, str):
        raise InputError('its first argument must be a string, such as "ij,jk->ik"')
    dtype = result_type(*(factors := together(operands)))
    terms = (statistics.summable(astype(x, dtype, copy=False)) for x in factors)
    return astype(apply("Einsum", *terms, equation=subscripts.replace(" ", "")), dtype, copy=False)


def _for_each_side(values: Any, rank: int, name: str) -> Any:
    try:
        return np.broadcast_to(values, (rank, 2))
    except ValueError:
        raise InputError(f"{name} must be one number, a pair, or a pair for each axis") from None


@array_function
def pad(x: Any, /, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """With `pad_width` more elements before and after: one count, a pair, or a pair an axis."""
    x = asarray(x)
    widths = _for_each_side(pad_width, x.ndim, "pad_width")
    if widths.dtype not in INTEGERS or (widths < 0).any():
        raise InputError("pad_width must be integers of 0 or more")
    if not isinstance(mode, str) or mode not in _PAD_MODES:
        raise InputError(f"mode is {mode!r}, but it must be one of {', '.join(_PAD_MODES)}")
    value = constant_values if is_number(constant_values) else as_operand(constant_values)
    if not widths.any():
        return x.deep_copy()
    if mode == "symmetric" and x.size:  # ONNX lacks it.
        for axis, pair in enumerate(widths):
            x = take(x, np.pad(np.arange(x.shape[axis]), pair, "symmetric"), axis)
        return x
    if mode != "constant":
        return apply("Pad", x, ints(widths.T.ravel().tolist()), mode=mode if x.size else "edge")
    if not np.ndim(value):
        return apply("Pad", x, ints(widths.T.ravel().tolist()), in_type(value, x.dtype, x.device))
    for side, each in np.ndenumerate(_for_each_side(constant_values, x.ndim, "constant_values")):
        only = np.zeros_like(widths)
        only[side] = widths[side]
        x = pad(x, only, constant_values=each.item())
    return x


@array_function
def isclose(
    a: Any, b: Any, /, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Where `abs(a - b) <= atol + rtol * abs(b)`, or both are the same infinity."""
    a, b = together([a, b])
    b = astype(b, result_type(b, 0.0), copy=False)
    is_close = (abs(a - b) <= atol + rtol * abs(b)) & isfinite(b) | (a == b)
    return is_close | isnan(a) & isnan(b) if equal_nan else is_close


@array_function
def allclose(
    a: Any, b: Any, /, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `isclose` holds everywhere, as a tensor of rank 0."""
    return statistics.all(isclose(a, b, rtol, atol, equal_nan))
