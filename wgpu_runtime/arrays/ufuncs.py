"""Gives an elementwise function the types that NumPy's function of that name computes in."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import numpy as np
from cachetools import FIFOCache

from wgpu_runtime.arrays.arguments import (
    as_element,
    as_numpy_would,
    as_operands,
    computable,
    is_complex,
    is_number,
)
from wgpu_runtime.arrays.complex_expressions import compute_complex
from wgpu_runtime.arrays.expressions import (
    Element,
    PreparedFormula,
    compute,
    evaluate_now,
    formula_of,
    prepare_formula,
)
from wgpu_runtime.arrays.out import check_target, check_update, stored
from wgpu_runtime.arrays.primitives import NOT_FOR_COMPLEX, array_function, as_operand, is_tracing
from wgpu_runtime.dtypes import BOOL, FLOAT32, FLOATS, UINT8, UINT64, DType
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import LOCK
from wgpu_runtime.memory import Tensor, note_write
from wgpu_runtime.ops import Parameter, broadcast_shapes
from wgpu_runtime.pytrees import key_of

ElementFunction = Callable[..., Element]


class Unary(Protocol):
    def __call__(self, x: Any, /, *, out: Tensor | None = None) -> Tensor: ...


class Binary(Protocol):
    def __call__(self, x1: Any, x2: Any, /, *, out: Tensor | None = None) -> Tensor: ...


#: By name, for the in-place operators.
BINARY_RULES: dict[str, ElementFunction] = {}
#: By name, for complex numbers. complex_math.py fills it.
COMPLEX_RULES: dict[str, Callable[..., Any]] = {}
#: These round once in any case. Without casts around them, the compiler can keep a norm wide.
_SINGLE_OPERATORS = frozenset(
    {"abs", "add", "divide", "maximum", "minimum", "multiply", "negative", "pow", "reciprocal"}
    | {"sqrt", "square", "subtract"}
)
#: These treat all floats alike, and need no float64 for narrower ones.
_PARAMETRIC = frozenset({"add", "divide", "maximum", "minimum", "multiply", "subtract"})
#: For a function, its types and its Python numbers: the formula, and the type of its result.
_formulas = FIFOCache[Hashable, tuple[PreparedFormula, DType]](1024)


def operands_and_numbers(*values: Any) -> list[Any]:
    """Python numbers stay as they are, unless there is nothing else."""
    if all(map(is_number, values)):
        return as_operands(values)
    if not any(isinstance(x, list | tuple) for x in values):
        return [x if is_number(x) else as_operand(x) for x in values]
    operands = iter(as_operands(x for x in values if not is_number(x)))
    return [x if is_number(x) else next(operands) for x in values]


@functools.cache
def _loop(name: str, kinds: tuple[Any, ...]) -> tuple[DType, ...]:
    """The types of the inputs and of the result. `int` and its kin stand for Python numbers."""
    there, back = as_numpy_would(computable(x) for x in kinds if isinstance(x, np.dtype))
    try:
        found = getattr(np, name).resolve_dtypes((*(there.get(x, x) for x in kinds), None))
    except TypeError:
        raise InputError("it is not defined for these types; convert them with astype") from None
    return tuple(back.get(dtype, dtype) for dtype in found)


def _kind(value: Any) -> Any:
    if not is_number(value):
        return value.dtype
    if isinstance(value, bool):
        return BOOL
    return next(kind for kind in (int, float, complex) if isinstance(value, kind))


def loop_types(name: str, values: Sequence[Any]) -> tuple[DType, ...]:
    return _loop(name, tuple(map(_kind, values)))


def _parameter_of(values: Sequence[Any]) -> float | None:
    """A Python float beside a tensor of floats. It often changes, as a learning rate does."""
    if len(values) != 2 or float not in map(type, values):
        return None
    number, other = values if type(values[0]) is float else values[::-1]
    if not isinstance(other, Tensor) or other.dtype not in FLOATS:
        return None
    is_in_range = other.dtype == FLOAT32 and abs(number) < 1e38  # Packing it will round it.
    return number if is_in_range else float(as_element(number, other.dtype))


def run(
    name: str, rule: ElementFunction, values: Sequence[Any], out: Tensor | None = None
) -> Tensor:
    """With `out`, the kernel writes straight into it."""
    if out is not None:
        check_target(out)
        if is_complex(out):
            return stored(run(name, rule, values), out)
    operands = [x for x in values if isinstance(x, Tensor)]
    if len(operands) < len(values):
        values = operands_and_numbers(*values)
        operands = [x for x in values if not is_number(x)]
    parameter, dtype = None, operands[0].dtype
    is_plain = name in _PARAMETRIC and (out is None or out.dtype == dtype) and not is_tracing()
    if is_plain and (parameter := _parameter_of(values)) is not None:
        values = [Parameter(dtype) if is_number(x) else x for x in values]
    given = [(key_of(x),) if is_number(x) else (type(x) is Parameter, x.dtype.num) for x in values]
    key: Any = name, rule, None if out is None else out.dtype, *given
    try:
        found = _formulas[key]
    except KeyError:
        found = None
    if found is None:
        if any(map(is_complex, values)):
            return stored(_run_complex(name, values), out)
        *dtypes, result = loop_types(name, values)

        def function(*terms: Element) -> Element:
            if name not in _SINGLE_OPERATORS:
                terms = tuple(x.to(FLOAT32) if x.dtype in FLOATS else x for x in terms)
            value = rule(*terms).to(result)
            return value if out is None else value.to(out.dtype)

        found = prepare_formula(formula_of(function, values, dtypes)), result
        with LOCK:
            _formulas[key] = found
    if out is None:
        return evaluate_now(found[0], operands, None, parameter)
    check_update(out, found[1], broadcast_shapes(*(x.shape for x in operands)))
    note_write(evaluate_now(found[0], operands, out, parameter))
    return out


def _run_complex(name: str, values: Sequence[Any]) -> Tensor:
    if name not in COMPLEX_RULES:
        raise InputError(NOT_FOR_COMPLEX)
    return compute_complex(COMPLEX_RULES[name], values, loop_types(name, values))


def named(function: Callable[..., Tensor], name: str, module: str = "numpy") -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Like `{module}.{name}`, on the device."
    return array_function(function, _parameter_of if name in _PARAMETRIC else None)


def unary(name: str, rule: ElementFunction) -> Unary:
    def function(x: Any, /, *, out: Tensor | None = None) -> Tensor:
        return run(name, rule, [x], out)

    return named(function, name)


def binary(name: str, rule: ElementFunction) -> Binary:
    def function(x1: Any, x2: Any, /, *, out: Tensor | None = None) -> Tensor:
        return run(name, rule, [x1, x2], out)

    BINARY_RULES[name] = rule
    return named(function, name)


def comparison(name: str, op_type: str, negated: bool = False) -> Binary:
    """Integers compare exactly, whatever their types."""

    def rule(a: Element, b: Element) -> Element:
        if a.dtype == b.dtype:
            a, b = (x.to(UINT8) if x.dtype == BOOL else x for x in (a, b))
            return ~a.op(op_type, b) if negated else a.op(op_type, b)
        # One is int64 and the other uint64.
        is_negative = (b if a.dtype == UINT64 else a) < 0
        then = getattr(np, name)(*((0, -1) if a.dtype == UINT64 else (-1, 0)))
        unsigned = rule(a.to(UINT64), b.to(UINT64))
        return is_negative | unsigned if then else ~is_negative & unsigned

    def function(x1: Any, x2: Any, /, *, out: Tensor | None = None) -> Tensor:
        values = operands_and_numbers(x1, x2)
        for number, other in (values, values[::-1]):
            if isinstance(number, int) and other.dtype.kind in "biu":
                limits = np.iinfo(np.int64 if other.dtype == BOOL else other.dtype)
                if not limits.min <= number <= limits.max:
                    pair = [np.int8(0) if x is other else x for x in values]
                    return stored(always(other, bool(getattr(np, name)(*pair))), out)
        return run(name, rule, values, out)

    return named(function, name)


def always(like: Any, truth: bool) -> Tensor:
    return compute(lambda x: x | True if truth else x & False, [like], [BOOL])
