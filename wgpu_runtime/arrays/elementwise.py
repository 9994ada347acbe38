"""The elementwise array functions, in operators that every ONNX runtime has."""

import math
from typing import Any

import numpy as np

from wgpu_runtime.arrays.arguments import computable, is_complex, is_real, result_type
from wgpu_runtime.arrays.complex_expressions import choose, compute_complex
from wgpu_runtime.arrays.expressions import Element, compute
from wgpu_runtime.arrays.out import with_out
from wgpu_runtime.arrays.primitives import array_function, as_operand
from wgpu_runtime.arrays.ufuncs import (
    COMPLEX_RULES,
    ElementFunction,
    binary,
    comparison,
    operands_and_numbers,
    unary,
)
from wgpu_runtime.dtypes import BOOL, FLOAT32, FLOATS, INT32, INT64, SIGNED, UNSIGNED, DType
from wgpu_runtime.errors import InputError
from wgpu_runtime.memory import Tensor
from wgpu_runtime.ops import Scalar
from wgpu_runtime.seam import above

__all__ = [
    "abs",
    "acos",
    "acosh",
    "add",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "ceil",
    "clip",
    "cos",
    "cosh",
    "divide",
    "equal",
    "exp",
    "expm1",
    "floor",
    "floor_divide",
    "greater",
    "greater_equal",
    "hypot",
    "isfinite",
    "isinf",
    "isnan",
    "less",
    "less_equal",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "maximum",
    "minimum",
    "multiply",
    "negative",
    "not_equal",
    "positive",
    "pow",
    "reciprocal",
    "remainder",
    "round",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "subtract",
    "tan",
    "tanh",
    "trunc",
    "where",
]  # fmt: skip


def _op(op_type: str, bools: str = "") -> ElementFunction:
    return lambda x, *others: x.op(bools if x.dtype == BOOL else op_type, *others)


def _of_reals(rule: ElementFunction) -> ElementFunction:
    """Leaves integers as they are."""
    return lambda x: rule(x) if is_real(x.dtype) else x


def _is_real_and(op_type: str) -> ElementFunction:
    return lambda x: x.op(op_type) if is_real(x.dtype) else x.to(BOOL) & False


def _negative(x: Element) -> Element:
    return 0 - x if x.dtype in UNSIGNED else -x


def is_below_zero(x: Element) -> Element:
    """True for -0 too."""
    return (x < 0) | (1 / x < 0)


def expm1_of(x: Element) -> Element:
    half = (x * 0.5).op("Tanh")
    return (x.op("Abs") < 0.5).choose(2 * half / (1 - half), x.op("Exp") - 1)


def log1p_of(x: Element) -> Element:
    return (x.op("Abs") < 0.5).choose(2 * (x / (2 + x)).op("Atanh"), (1 + x).op("Log"))


def _logarithm(base: int) -> ElementFunction:
    def rule(x: Element) -> Element:
        # A power of the base must give a whole number, or its floor would be one too small.
        value = x.op("Log") / math.log(base)
        whole, error = value.op("Round"), 2 * float(np.finfo(x.dtype).eps)
        return ((value - whole).op("Abs") < error * whole.op("Abs")).choose(whole, value)

    return rule


def _logaddexp(a: Element, b: Element) -> Element:
    rest = log1p_of((-(a - b).op("Abs")).op("Exp"))
    return a.equals(b).choose(a + math.log(2), a.op("Max", b) + rest)


def hypot_of(a: Element, b: Element) -> Element:
    a, b = a.op("Abs"), b.op("Abs")
    large = a.op("Max", b)
    ratio = a.op("Min", b) / large
    length = large.equals(0).choose(0, large * (1 + ratio * ratio).op("Sqrt"))
    return (a.op("IsInf") | b.op("IsInf")).choose(math.inf, length)


def atan2_of(y: Element, x: Element) -> Element:
    angle = (y / x).op("Abs").op("Atan")
    angle = (y.equals(0) & x.equals(0)).choose(0, angle)
    angle = (y.op("IsInf") & x.op("IsInf")).choose(math.pi / 4, angle)
    angle = is_below_zero(x).choose(math.pi - angle, angle)
    return is_below_zero(y).choose(-angle, angle)


def _truncated_rest(a: Element, b: Element) -> tuple[Element, Element]:
    """What is left of a division towards zero, and whether flooring would go one further."""
    rest = a.op("Mod", b, fmod=1)
    return rest, ~rest.equals(0) & ((rest < 0) ^ (b < 0))


def _remainder(a: Element, b: Element) -> Element:
    if not is_real(a.dtype):
        return a.op("Mod", b)
    rest, is_opposite = _truncated_rest(a, b)
    zero = (b < 0).choose(b.like(-0.0), 0)
    return rest.equals(0).choose(zero, is_opposite.choose(rest + b, rest))


def _floor_divide(a: Element, b: Element) -> Element:
    if a.dtype in UNSIGNED:
        return a / b
    rest, is_opposite = _truncated_rest(a, b)
    if a.dtype in SIGNED:
        return a / b - is_opposite.to(a.dtype)
    # floor(a / b) would be one too large where the division rounds up to a whole number.
    quotient = ((a - rest) / b - is_opposite.to(a.dtype)).op("Round")
    ratio = a / b
    return b.equals(0).choose(ratio, quotient.equals(0).choose(ratio * 0, quotient))


def _pow(base: Element, exponent: Element) -> Element:
    if is_real(base.dtype):
        return base.op("Pow", exponent)
    if isinstance(exponent.argument, Scalar) and exponent.argument.value < 0:
        raise InputError("an integer has no negative power; convert it to a float with astype")
    return base.to(INT32 if base.dtype.itemsize <= 4 else INT64).op("Pow", exponent)


def _unsigned(x: Element) -> Element:
    return x.to(np.dtype(f"u{x.dtype.itemsize}"))


def _shift_left(x: Element, count: Element) -> Element:
    return _unsigned(x).op("BitShift", _unsigned(count), direction="LEFT")


def _shift_right(x: Element, count: Element) -> Element:
    def shifted(value: Element) -> Element:
        return _unsigned(value).op("BitShift", _unsigned(count), direction="RIGHT").to(x.dtype)

    if x.dtype in UNSIGNED:
        return shifted(x)
    return (x < 0).choose(shifted(x.op("BitwiseNot")).op("BitwiseNot"), shifted(x))


def _logical(op_type: str) -> ElementFunction:
    return lambda x, *others: x.to(BOOL).op(op_type, *(other.to(BOOL) for other in others))


abs = unary("abs", lambda x: x if x.dtype == BOOL else x.op("Abs"))
negative = unary("negative", _negative)
positive = unary("positive", lambda x: x)
sign = unary("sign", lambda x: x.op("Sign") + 0 if is_real(x.dtype) else x.op("Sign"))  # Not -0.
square = unary("square", lambda x: x * x)
sqrt = unary("sqrt", _op("Sqrt"))
reciprocal = unary("reciprocal", lambda x: 1 / x)
ceil = unary("ceil", _of_reals(_op("Ceil")))
floor = unary("floor", _of_reals(_op("Floor")))
trunc = unary("trunc", _of_reals(lambda x: (x < 0).choose(x.op("Ceil"), x.op("Floor"))))
exp = unary("exp", _op("Exp"))
expm1 = unary("expm1", expm1_of)
log = unary("log", _op("Log"))
log1p = unary("log1p", log1p_of)
log2 = unary("log2", _logarithm(2))
log10 = unary("log10", _logarithm(10))
sin = unary("sin", _op("Sin"))
cos = unary("cos", _op("Cos"))
tan = unary("tan", _op("Tan"))
asin = unary("asin", _op("Asin"))
acos = unary("acos", _op("Acos"))
atan = unary("atan", _op("Atan"))
sinh = unary("sinh", _op("Sinh"))
cosh = unary("cosh", _op("Cosh"))
tanh = unary("tanh", _op("Tanh"))
asinh = unary("asinh", _op("Asinh"))
acosh = unary("acosh", _op("Acosh"))
atanh = unary("atanh", _op("Atanh"))
isnan = unary("isnan", _is_real_and("IsNaN"))
isinf = unary("isinf", _is_real_and("IsInf"))
isfinite = unary("isfinite", lambda x: ~(_is_real_and("IsNaN")(x) | _is_real_and("IsInf")(x)))
logical_not = unary("logical_not", _logical("Not"))
bitwise_invert = unary("bitwise_invert", _op("BitwiseNot", bools="Not"))

add = binary("add", _op("Add", bools="Or"))
subtract = binary("subtract", _op("Sub"))
multiply = binary("multiply", _op("Mul", bools="And"))
divide = binary("divide", _op("Div"))
floor_divide = binary("floor_divide", _floor_divide)
remainder = binary("remainder", _remainder)
pow = binary("pow", _pow)
maximum = binary("maximum", _op("Max", bools="Or"))
minimum = binary("minimum", _op("Min", bools="And"))
atan2 = binary("atan2", atan2_of)
hypot = binary("hypot", hypot_of)
logaddexp = binary("logaddexp", _logaddexp)
logical_and = binary("logical_and", _logical("And"))
logical_or = binary("logical_or", _logical("Or"))
logical_xor = binary("logical_xor", _logical("Xor"))
bitwise_and = binary("bitwise_and", _op("BitwiseAnd", bools="And"))
bitwise_or = binary("bitwise_or", _op("BitwiseOr", bools="Or"))
bitwise_xor = binary("bitwise_xor", _op("BitwiseXor", bools="Xor"))
bitwise_left_shift = binary("bitwise_left_shift", _shift_left)
bitwise_right_shift = binary("bitwise_right_shift", _shift_right)

equal = comparison("equal", "Equal")
not_equal = comparison("not_equal", "Equal", negated=True)
less = comparison("less", "Less")
less_equal = comparison("less_equal", "LessOrEqual")
greater = comparison("greater", "Greater")
greater_equal = comparison("greater_equal", "GreaterOrEqual")


@with_out
def round(x: Any, /) -> Tensor:
    """To the nearest whole number, and halves to the even one."""
    x = as_operand(x)
    if is_complex(x):
        return compute_complex(COMPLEX_RULES["round"], [x], [x.dtype] * 2)
    wide = FLOAT32 if x.dtype in FLOATS else computable(x.dtype)
    return compute(lambda term: _of_reals(_op("Round"))(term).to(x.dtype), [x], [wide])


@array_function
def where(condition: Any, x1: Any = None, x2: Any = None, /) -> Any:
    """`x1` where the condition holds, and `x2` elsewhere. With neither, it is `nonzero`."""
    if x1 is None and x2 is None:
        return above("arrays", "nonzero")(condition)
    condition, *choices = operands_and_numbers(as_operand(condition), x1, x2)
    dtype = result_type(*choices)
    if dtype.kind == "c":
        return compute_complex(choose, [condition, *choices], [BOOL, dtype, dtype, dtype])
    if is_complex(condition):
        condition = not_equal(condition, 0)
    return compute(Element.choose, [condition, *choices], [BOOL, dtype, dtype])


@with_out
def clip(x: Any, /, min: Any = None, max: Any = None) -> Tensor:
    """Each element moved into the range from `min` to `max`, either of which may be None."""
    x = as_operand(x)
    limits = {"Max": min, "Min": max}
    given = {name: at for name, at in limits.items() if _limits(x.dtype, name, at)}
    values = operands_and_numbers(x, *given.values())

    def rule(value: Element, *bounds: Element) -> Element:
        for name, bound in zip(given, bounds, strict=True):
            value = _op(name, bools="Or" if name == "Max" else "And")(value, bound)
        return value

    return compute(rule, values, [computable(result_type(*values))] * len(values))


def _limits(dtype: DType, op_type: str, bound: Any) -> bool:
    if type(bound) is int and dtype.kind in "iu":
        return bound > np.iinfo(dtype).min if op_type == "Max" else bound < np.iinfo(dtype).max
    return bound is not None
