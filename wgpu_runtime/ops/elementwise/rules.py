"""The WGSL of each elementwise operator. Helper functions are in shaders/elementwise/."""

import functools
import math
from collections.abc import Callable
from typing import Any

import onnx

from wgpu_runtime.dtypes import (
    BOOL,
    COMPUTABLE,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT64,
    INTEGERS,
    SIGNED,
    UINT64,
    DType,
    wgsl_type,
)
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.ops.elementwise.casts import convert, unpacked
from wgpu_runtime.ops.elementwise.formula import RULES, Rule, Term, Writer

#: The kinds of type, and the keywords of `expression` that give each its code, most specific first.
_KEYWORDS = {
    "float": ("floats", "reals", "native"),
    "float64": ("reals", "native"),
    "signed": ("signed", "ints", "native"),
    "unsigned": ("unsigned", "ints", "native"),
    "int64": ("int64", "wide"),
    "uint64": ("uint64", "wide"),
    "bool": ("bools",),
}


def kind_of(dtype: DType) -> str:
    if dtype in (INT64, UINT64, FLOAT64, BOOL):
        return dtype.name
    if dtype not in COMPUTABLE:
        raise UnsupportedError(f"no shader computes with {dtype}")
    return "float" if dtype in FLOATS else "signed" if dtype in SIGNED else "unsigned"


def common_type(*terms: Term) -> DType:
    """Floats of different widths may meet, since all are computed in float32."""
    first = terms[0].dtype
    for term in terms:
        if term.dtype != first and not (first in FLOATS and term.dtype in FLOATS):
            raise InputError(f"its inputs must have one type, and are {first} and {term.dtype}")
    return first


def rule(*op_types: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


def expression(
    result: DType | None = None,
    defaults: dict[str, float] | None = None,
    needs: str = "",
    float64_needs: str = "",
    **codes: str,
) -> Rule:
    """A rule that is one expression for each kind of type.

    {0} and {1} stand for the inputs, {alpha} for an attribute listed in `defaults`, and {w} ends
    the name of a function that has a float64 twin. `needs` names libraries of float32 functions,
    and `float64_needs` of their twins. The keywords are those of `_KEYWORDS`: `reals` is any
    float, `native` any number with a WGSL type, and `wide` a 64-bit integer.
    """

    def write(writer: Writer, *terms: Term, **attributes: float) -> Term:
        dtype = common_type(*terms)
        code = next((codes[key] for key in _KEYWORDS[kind_of(dtype)] if key in codes), None)
        if code is None:
            raise UnsupportedError(f"no shader takes {dtype} here")
        values = {name: attributes.get(name, value) for name, value in (defaults or {}).items()}
        named = {name: writer.scalar(value, FLOAT32).code for name, value in values.items()}
        if dtype != FLOAT64:
            writer.libraries.update(needs.split())
            return writer.let(code.format(*(t.code for t in terms), w="", **named), result or dtype)
        writer.libraries.update(["float64", *float64_needs.split()])
        named = {name: f"f64({value})" for name, value in named.items()}
        code = code.format(*(f"as_f64({term.code})" for term in terms), w="_f64", **named)
        return writer.let(code, result) if result else writer.let(f"as_words({code})", dtype)

    return write


def simple(op_type: str, *arguments: Any, **keywords: Any) -> None:
    RULES[op_type] = expression(*arguments, **keywords)


# fmt: off
simple("Add", native="{0} + {1}", wide="add64({0}, {1})")
simple("Sub", native="{0} - {1}", wide="sub64({0}, {1})")
simple("Mul", native="{0} * {1}", wide="mul64({0}, {1})")
simple("Div", needs="division", floats="divide_exactly({0}, {1})", reals="{0} / {1}", ints="select({0} / {1}, 0, {1} == 0)", int64="div_i64({0}, {1})", uint64="divmod_u64({0}, {1}).xy")  # noqa: E501
simple("Neg", reals="-{0}", signed="-{0}", int64="neg64({0})")
simple("Abs", native="abs({0})", unsigned="{0}", int64="abs_i64({0})", uint64="{0}")
simple("Floor", reals="floor({0})")
simple("Ceil", reals="ceil({0})")
simple("Round", floats="round({0})", reals="round_f64({0})")
simple("Reciprocal", reals="1.0 / {0}")
simple("Sqrt", reals="sqrt({0})")
for _name in ("Exp", "Log", "Tanh", "Sigmoid"):
    simple(_name, reals=_name.lower() + "_of{w}({0})")
for _name in ("Sin", "Cos", "Tan"):
    simple(_name, needs="circular", reals=_name.lower() + "_of{w}({0})")
for _name in ("Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Expm1", "Log1p", "Softplus"):  # noqa: E501
    simple(_name, needs="functions", reals=_name.lower() + "_of{w}({0})")
simple(
    "Sign",
    reals="select({0}, with_sign_of{w}(1.0, {0}), ({0} != 0.0) & !is_nan{w}({0}))",
    signed="clamp({0}, -1, 1)",
    unsigned="min({0}, 1u)",
    int64="select(vec2u(min({0}.x | {0}.y, 1u), 0u), vec2u(~0u), is_negative64({0}))",
    uint64="vec2u(min({0}.x | {0}.y, 1u), 0u)",
)
simple("Relu", floats="relu_of({0})", reals="select({0}, 0.0, ({0} < 0.0) & !is_nan{w}({0}))", signed="max({0}, 0)", int64="select({0}, vec2u(), is_negative64({0}))")  # noqa: E501
simple("PRelu", native="select({0}, {1} * {0}, {0} < 0)", int64="select({0}, mul64({0}, {1}), is_negative64({0}))", uint64="{0}")  # noqa: E501
simple("LeakyRelu", defaults={"alpha": 0.01}, reals="select({0}, {alpha} * {0}, {0} < 0.0)")
simple("ThresholdedRelu", defaults={"alpha": 1.0}, floats="select(0.0, {0}, ({0} > {alpha}) & are_ordered({0}, {alpha}))", reals="select(0.0, {0}, {0} > {alpha})")  # noqa: E501
simple("Elu", defaults={"alpha": 1.0}, needs="functions", reals="select({0}, {alpha} * expm1_of{w}({0}), {0} < 0.0)")  # noqa: E501
simple("Celu", defaults={"alpha": 1.0}, needs="functions", reals="select({0}, {alpha} * expm1_of{w}({0} / {alpha}), {0} < 0.0)")  # noqa: E501
simple("Selu", defaults={"alpha": 1.6732632, "gamma": 1.050701}, needs="functions", reals="{gamma} * select({0}, {alpha} * expm1_of{w}({0}), {0} < 0.0)")  # noqa: E501
simple("HardSigmoid", defaults={"alpha": 0.2, "beta": 0.5}, reals="unit_clamp{w}({alpha} * {0} + {beta})")  # noqa: E501
simple("HardSwish", reals="{0} * unit_clamp{w}({0} / 6.0 + 0.5)")
simple("Softsign", reals="{0} / (1.0 + abs({0}))")
simple("Mish", needs="functions", reals="{0} * tanh_of{w}(softplus_of{w}({0}))")
simple("Swish", defaults={"alpha": 1.0}, reals="{0} * sigmoid_of{w}({alpha} * {0})")
simple("Not", bools="!{0}")
simple("And", bools="{0} & {1}")
simple("Or", bools="{0} | {1}")
simple("Xor", bools="{0} != {1}")
simple("BitwiseNot", ints="~{0}", wide="~{0}")
simple("BitwiseAnd", ints="{0} & {1}", wide="{0} & {1}")
simple("BitwiseOr", ints="{0} | {1}", wide="{0} | {1}")
simple("BitwiseXor", ints="{0} ^ {1}", wide="{0} ^ {1}")
# Shader compilers may assume x == x, so NaN is tested apart.
simple("Equal", BOOL, floats="({0} == {1}) & !is_nan({0}) & are_ordered({0}, {1})", reals="({0} == {1}) & !is_nan{w}({0})", ints="{0} == {1}", bools="{0} == {1}", wide="all({0} == {1})")  # noqa: E501
simple("Less", BOOL, floats="({0} < {1}) & are_ordered({0}, {1})", native="{0} < {1}", int64="less_i64({0}, {1})", uint64="less_u64({0}, {1})")  # noqa: E501
simple("LessOrEqual", BOOL, floats="({0} <= {1}) & !is_nan({0}) & are_ordered({0}, {1})", reals="({0} <= {1}) & !is_nan{w}({0})", ints="{0} <= {1}", int64="!less_i64({1}, {0})", uint64="!less_u64({1}, {0})")  # noqa: E501
# The built-in remainder of a negative number is undefined on some drivers.
_truncated_mod = expression(needs="functions", reals="fmod_of{w}({0}, {1})", ints="select({0} - {0} / {1} * {1}, 0, {1} == 0)", int64="rem_i64({0}, {1})", uint64="divmod_u64({0}, {1}).zw")  # noqa: E501
_floored_mod = expression(needs="functions", reals="mod_of{w}({0}, {1})")
_real_power = expression(float64_needs="pow_float64", reals="pow_of{w}({0}, {1})")
_with_sign = expression(reals="with_sign_of{w}({0}, {1})")
_is_count = expression(BOOL, reals="({0} >= 0.0) & (floor({0}) == {0}) & ({0} <= 0x1p+64)")
_real_erf = expression(float64_needs="erf_float64", reals="erf_of{w}({0})")
_exact_gelu = expression(float64_needs="erf_float64", reals="gelu_erf{w}({0})")
_tanh_gelu = expression(reals="{0} * sigmoid_of{w}(1.5957691216057308 * ({0} + 0.044715 * {0} * {0} * {0}))")  # noqa: E501
# fmt: on
RULES["Greater"] = lambda writer, a, b: writer.apply("Less", b, a)
RULES["GreaterOrEqual"] = lambda writer, a, b: writer.apply("LessOrEqual", b, a)
RULES["Sum"] = lambda writer, *terms: functools.reduce(
    functools.partial(writer.apply, "Add"), terms
)


@rule("Where")
def where(writer: Writer, condition: Term, a: Term, b: Term) -> Term:
    if condition.dtype != BOOL:
        raise InputError(f"its condition must be bool, and is {condition.dtype}")
    return writer.let(f"select({b.code}, {a.code}, {condition.code})", common_type(a, b))


def _extreme(largest: bool, writer: Writer, *terms: Term) -> Term:
    def pick(a: Term, b: Term) -> Term:
        dtype = common_type(a, b)
        if dtype == BOOL:
            return writer.apply("Or" if largest else "And", a, b)
        wins = writer.apply("Less", *((a, b) if largest else (b, a))).code
        # The built-in min and max would hide a NaN.
        wins += "" if dtype in INTEGERS else f" | {is_nan(writer, b).code}"
        return writer.let(f"select({a.code}, {b.code}, {wins})", dtype)

    return functools.reduce(pick, terms)


RULES["Max"] = functools.partial(_extreme, True)
RULES["Min"] = functools.partial(_extreme, False)


@rule("Clip")
def clip(
    writer: Writer, x: Term, low: Term | None = None, high: Term | None = None, **limits: float
) -> Term:
    # Else compilers make a min or max of each step, which hides a NaN.
    guard = "" if x.dtype in INTEGERS else f" & !{is_nan(writer, x).code}"
    for bound, name, comparison in ((low, "min", "Less"), (high, "max", "Greater")):
        if bound := writer.scalar(limits[name], x.dtype) if name in limits else bound:
            beyond = writer.apply(comparison, x, bound).code + guard
            x = writer.let(f"select({x.code}, {bound.code}, {beyond})", x.dtype)
    return x


@rule("Erf")
def erf(writer: Writer, x: Term) -> Term:
    if x.dtype not in INTEGERS:
        return _real_erf(writer, x)
    # Before opset 13 it takes integers. The float32 result is cut towards zero.
    return convert(writer, _real_erf(writer, convert(writer, x, FLOAT32)), x.dtype)


@rule("Gelu")
def gelu(writer: Writer, x: Term, approximate: str = "none") -> Term:
    if approximate not in ("none", "tanh"):
        raise InputError(f"its approximate must be none or tanh, not {approximate!r}")
    return (_tanh_gelu if approximate == "tanh" else _exact_gelu)(writer, x)


def _gated(activation: str, writer: Writer, gate: Term, value: Term, **attributes: Any) -> Term:
    return writer.apply("Mul", writer.apply(activation, gate, **attributes), value)


RULES["SwiGLU"] = functools.partial(_gated, "Swish")
RULES["GeGLU"] = functools.partial(_gated, "Gelu")


@rule("Shrink")
def shrink(writer: Writer, x: Term, bias: float = 0.0, lambd: float = 0.5) -> Term:
    real = convert(writer, x, FLOAT32) if x.dtype in INTEGERS else x

    def constant(value: float, like: Term = real) -> Term:
        number = writer.scalar(value, FLOAT32)
        return number if like.dtype in FLOATS else convert(writer, number, like.dtype)

    def plus(amount: float) -> Term:
        if x.dtype not in INTEGERS:
            return writer.apply("Add", x, constant(amount))
        # The sum is cut towards zero, without passing a large integer through a float.
        is_negative = writer.apply("Less", real, constant(-amount))
        whole = (constant(cut(amount), x) for cut in (math.ceil, math.floor))
        return writer.apply("Add", x, where(writer, is_negative, *whole))

    below, above = (
        writer.apply("Less", real, constant(-lambd)),
        writer.apply("Less", constant(lambd), real),
    )
    result = where(writer, below, plus(bias), where(writer, above, plus(-bias), constant(0, x)))
    return Term(result.code, x.dtype)


@rule("Mod")
def modulo(writer: Writer, a: Term, b: Term, fmod: int = 0) -> Term:
    if not fmod and a.dtype not in INTEGERS:
        return _floored_mod(writer, a, b)
    rest = _truncated_mod(writer, a, b)
    if fmod or a.dtype not in SIGNED:
        return rest
    signs = writer.apply("BitwiseXor", rest, b)
    differ = writer.apply("Less", signs, Term(f"{wgsl_type(a.dtype)}()", a.dtype))
    is_opposite = writer.apply("And", differ, convert(writer, rest, BOOL))
    return where(writer, is_opposite, writer.apply("Add", rest, b), rest)


@rule("BitShift")
def bit_shift(writer: Writer, x: Term, count: Term, direction: str = "") -> Term:
    if direction not in ("LEFT", "RIGHT"):
        raise InputError(f"its direction must be LEFT or RIGHT, not {direction!r}")
    dtype = common_type(x, count)
    value, steps = (convert(writer, term, INT64).code for term in (x, count))
    is_arithmetic = direction == "RIGHT" and dtype in SIGNED
    fill = f"vec2u(select(0u, ~0u, is_negative64({value})))" if is_arithmetic else "vec2u()"
    shift = "shift_left64" if direction == "LEFT" else "shift_right_u64"
    fits = f"less_u64({steps}, vec2u(64u, 0u))"
    code = f"select({fill}, {shift}({value} ^ {fill}, {steps}.x) ^ {fill}, {fits})"
    return convert(writer, writer.let(code, INT64), dtype)


@rule("IsNaN")
def is_nan(writer: Writer, x: Term) -> Term:
    if x.dtype == FLOAT64:
        writer.libraries.add("conversions")
        return writer.let(f"float64_is_nan({x.code})", BOOL)
    return writer.let(f"is_nan({_float(writer, x).code})", BOOL)


@rule("IsInf")
def is_inf(writer: Writer, x: Term, detect_negative: int = 1, detect_positive: int = 1) -> Term:
    signs = ["0xf"] * bool(detect_negative) + ["0x7"] * bool(detect_positive)
    if x.dtype == FLOAT64:
        tests = [f"all({x.code} == vec2u(0u, {sign}ff00000u))" for sign in signs]
    else:
        bits = f"bits_of({_float(writer, x).code})"
        tests = [f"({bits} == {sign}f800000u)" for sign in signs]
    return writer.let(" | ".join(tests) or "false", BOOL)


def _float(writer: Writer, x: Term) -> Term:
    x = unpacked(writer, x)
    if x.dtype not in FLOATS:
        raise UnsupportedError(f"no shader takes {x.dtype} here")
    return x


@rule("Pow")
def power(writer: Writer, base: Term, exponent: Term) -> Term:
    if exponent.known is not None and exponent.known in (1, 2, 3):
        return functools.reduce(
            functools.partial(writer.apply, "Mul"), [base] * int(exponent.known)
        )
    real = FLOAT64 if FLOAT64 in (base.dtype, exponent.dtype) else FLOAT32
    x, y = (convert(writer, term, real) for term in (base, exponent))
    rounded = _real_power(writer, x, y)
    if base.dtype not in INTEGERS:
        if exponent.dtype in INTEGERS:
            # As a float, a large exponent would seem even.
            is_odd = writer.let(f"({convert(writer, exponent, UINT64).code}.x & 1u) != 0u", BOOL)
            rounded = where(writer, is_odd, _with_sign(writer, rounded, x), rounded)
        is_ready = real == FLOAT32
        return Term(rounded.code, base.dtype) if is_ready else convert(writer, rounded, base.dtype)
    wide = [convert(writer, term, INT64).code for term in (base, exponent)]
    exact = convert(writer, writer.let(f"pow64({wide[0]}, {wide[1]})", INT64), base.dtype)
    return where(writer, _is_count(writer, y), exact, convert(writer, rounded, base.dtype))


@rule("Cast")
def cast(writer: Writer, x: Term, to: int, **small_float_options: Any) -> Term:
    return convert(writer, x, onnx.helper.tensor_dtype_to_np_dtype(to), **small_float_options)
