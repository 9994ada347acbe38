"""The WGSL of each elementwise operator. Helper functions are in shaders/elementwise/."""

import functools
from collections.abc import Callable
from typing import Any

import onnx

from wgpu_runtime.dtypes import (
    BOOL,
    COMPUTABLE,
    FLOAT32,
    FLOATS,
    INT64,
    SIGNED,
    UINT64,
    DType,
    wgsl_type,
)
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.ops.formula import RULES, Rule, Term, Writer

#: The kinds of type, and the keywords of `simple` that give each its code, most specific first.
_KEYWORDS = {
    "float": ("floats", "small"),
    "signed": ("signed", "ints", "small"),
    "unsigned": ("unsigned", "ints", "small"),
    "int64": ("int64", "wide"),
    "uint64": ("uint64", "wide"),
    "bool": ("bools",),
}


def kind_of(dtype: DType) -> str:
    if dtype not in COMPUTABLE:
        raise UnsupportedError(f"no shader computes with {dtype}")
    if dtype in (INT64, UINT64, BOOL):
        return dtype.name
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


def simple(
    op_type: str,
    result: DType | None = None,
    defaults: dict[str, float] | None = None,
    needs: str = "",
    **codes: str,
) -> None:
    """An operator that is one expression for each kind of type.

    {0} and {1} stand for the inputs, and {alpha} for an attribute listed in `defaults`. The
    keywords are those of `_KEYWORDS`: `small` is any number up to 32 bits, `wide` any of 64.
    """

    @rule(op_type)
    def write(writer: Writer, *terms: Term, **attributes: float) -> Term:
        dtype = common_type(*terms)
        code = next((codes[key] for key in _KEYWORDS[kind_of(dtype)] if key in codes), None)
        if code is None:
            raise UnsupportedError(f"no shader takes {dtype} here")
        writer.libraries.update(needs.split())
        values = {**(defaults or {}), **attributes}
        named = {name: writer.scalar(value, FLOAT32).code for name, value in values.items()}
        return writer.let(code.format(*(term.code for term in terms), **named), result or dtype)


# fmt: off
simple("Add", small="{0} + {1}", wide="add64({0}, {1})")
simple("Sub", small="{0} - {1}", wide="sub64({0}, {1})")
simple("Mul", small="{0} * {1}", wide="mul64({0}, {1})")
simple("Div", small="{0} / {1}", int64="div_i64({0}, {1})", uint64="divmod_u64({0}, {1}).xy")
simple("Neg", floats="-{0}", signed="-{0}", int64="neg64({0})")
simple("Abs", small="abs({0})", int64="abs_i64({0})", uint64="{0}")
simple("Floor", floats="floor({0})")
simple("Ceil", floats="ceil({0})")
simple("Round", floats="round({0})")
simple("Sin", needs="circular", floats="sin_of({0})")
simple("Cos", needs="circular", floats="cos_of({0})")
simple("Tan", needs="circular", floats="tan_of({0})")
simple("Reciprocal", floats="1.0 / {0}")
simple("Sqrt", floats="sqrt({0})")
simple("Exp", floats="exp_of({0})")
simple("Log", floats="log_of({0})")
simple("Erf", floats="erf_of({0})")
simple("Tanh", floats="tanh_of({0})")
simple("Sigmoid", floats="sigmoid_of({0})")
simple("Relu", floats="select({0}, 0.0, {0} < 0.0)", signed="max({0}, 0)", int64="select({0}, vec2u(), is_negative64({0}))")  # noqa: E501
simple("LeakyRelu", defaults={"alpha": 0.01}, floats="select({0}, {alpha} * {0}, {0} < 0.0)")
simple("HardSigmoid", defaults={"alpha": 0.2, "beta": 0.5}, floats="unit_clamp({alpha} * {0} + {beta})")  # noqa: E501
simple("HardSwish", floats="{0} * unit_clamp({0} / 6.0 + 0.5)")
simple("IsNaN", BOOL, floats="is_nan({0})")
simple("Not", bools="!{0}")
simple("And", bools="{0} & {1}")
simple("Or", bools="{0} | {1}")
simple("Xor", bools="{0} != {1}")
simple("Equal", BOOL, small="{0} == {1}", bools="{0} == {1}", wide="all({0} == {1})")
simple("Less", BOOL, small="{0} < {1}", int64="less_i64({0}, {1})", uint64="less_u64({0}, {1})")
simple("LessOrEqual", BOOL, small="{0} <= {1}", int64="!less_i64({1}, {0})", uint64="!less_u64({1}, {0})")  # noqa: E501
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
        wins += f" | is_nan({b.code})" if dtype in FLOATS else ""
        return writer.let(f"select({a.code}, {b.code}, {wins})", dtype)

    return functools.reduce(pick, terms)


RULES["Max"] = functools.partial(_extreme, True)
RULES["Min"] = functools.partial(_extreme, False)


@rule("Clip")
def clip(
    writer: Writer, x: Term, low: Term | None = None, high: Term | None = None, **limits: float
) -> Term:
    for bound, name, comparison in ((low, "min", "Less"), (high, "max", "Greater")):
        if bound := writer.scalar(limits[name], x.dtype) if name in limits else bound:
            beyond = writer.apply(comparison, x, bound)
            x = writer.let(f"select({x.code}, {bound.code}, {beyond.code})", x.dtype)
    return x


@rule("Gelu")
def gelu(writer: Writer, x: Term, approximate: str = "none") -> Term:
    return writer.let(f"gelu_{'tanh' if approximate == 'tanh' else 'erf'}({x.code})", x.dtype)


@rule("IsInf")
def is_inf(writer: Writer, x: Term, detect_negative: int = 1, detect_positive: int = 1) -> Term:
    wanted = ["0xff800000u"] * bool(detect_negative) + ["0x7f800000u"] * bool(detect_positive)
    tests = [f"(bitcast<u32>({x.code}) == {bits})" for bits in wanted]
    return writer.let(" | ".join(tests) or "false", BOOL)


@rule("Pow")
def power(writer: Writer, base: Term, exponent: Term) -> Term:
    if exponent.known is not None and exponent.known in (1, 2, 3):
        return functools.reduce(
            functools.partial(writer.apply, "Mul"), [base] * int(exponent.known)
        )
    as_float = [convert(writer, term, FLOAT32).code for term in (base, exponent)]
    rounded = writer.let(f"pow_of({as_float[0]}, {as_float[1]})", FLOAT32)
    if base.dtype in FLOATS:
        return Term(rounded.code, base.dtype)
    wide = [convert(writer, term, INT64).code for term in (base, exponent)]
    exact = convert(writer, writer.let(f"pow64({wide[0]}, {wide[1]})", INT64), base.dtype)
    is_whole = writer.let(f"({as_float[1]} >= 0.0) & (fract({as_float[1]}) == 0.0)", BOOL)
    return where(writer, is_whole, exact, convert(writer, rounded, base.dtype))


@rule("Cast")
def cast(writer: Writer, x: Term, to: int, **float8_options: Any) -> Term:
    return convert(writer, x, onnx.helper.tensor_dtype_to_np_dtype(to))


@rule("CastLike")
def cast_like(writer: Writer, x: Term, like: Term, **float8_options: Any) -> Term:
    return convert(writer, x, like.dtype)


def convert(writer: Writer, x: Term, dtype: DType) -> Term:
    source, target = kind_of(x.dtype), kind_of(dtype)
    is_wide, code = x.dtype.itemsize == 8, x.code
    if target == "bool":
        code = f"any({code} != vec2u())" if is_wide else code
        code = f"(bitcast<u32>({code}) << 1u) != 0u" if source == "float" else f"bool({code})"
    elif target == "float":
        code = f"{source}_to_float({code})" if is_wide else f"f32({code})"
        if dtype != FLOAT32:
            code = f"{dtype.name}_value({dtype.name}_bits({code}))"
    elif dtype.itemsize == 8:
        widen = {"float": "float_to_64({})", "signed": "sign_extend({})"}
        code = code if is_wide else widen.get(source, "vec2u(u32({}), 0u)").format(code)
    else:
        if source == "float":
            code = f"float_to_64({code}).x"
        code = f"{code}.x" if is_wide else f"u32({code})" if source == "bool" else code
        code = f"bitcast<{wgsl_type(dtype)}>({code})"
    return writer.let(code, dtype)
