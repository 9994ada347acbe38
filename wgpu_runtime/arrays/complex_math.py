"""The parts of complex numbers, and each elementwise function's formula for them.

Branch cuts, infinities and signed zeros are those of C99. The inverse functions follow Kahan,
"Branch Cuts for Complex Elementary Functions".
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from wgpu_runtime.arrays.complex_expressions import Complex, choose, compute_complex
from wgpu_runtime.arrays.creation import astype, zeros_like
from wgpu_runtime.arrays.elementwise import (
    atan2,
    atan2_of,
    expm1_of,
    hypot_of,
    is_below_zero,
    log1p_of,
)
from wgpu_runtime.arrays.expressions import Element
from wgpu_runtime.arrays.out import with_out
from wgpu_runtime.arrays.pairs import part_of
from wgpu_runtime.arrays.primitives import apply, array_function, as_operand
from wgpu_runtime.arrays.ufuncs import COMPLEX_RULES
from wgpu_runtime.dtypes import BOOL, REAL_OF
from wgpu_runtime.memory import Tensor
from wgpu_runtime.ops import Scalar

__all__ = [
    "angle", "conj", "imag", "real",
]  # fmt: skip

#: Beyond this, adding 1 to a square changes nothing, even in float64.
_LARGE = 1e9


@array_function
def real(x: Any, /) -> Tensor:
    """A copy of the real parts."""
    x = as_operand(x)
    return apply("Identity", part_of(x, 0) if x.dtype in REAL_OF else x)


@array_function
def imag(x: Any, /) -> Tensor:
    """A copy of the imaginary parts."""
    x = as_operand(x)
    return apply("Identity", part_of(x, 1)) if x.dtype in REAL_OF else zeros_like(x)


@with_out
def conj(x: Any, /) -> Tensor:
    """With the signs of the imaginary parts changed."""
    x = as_operand(x)
    return compute_complex(_conj, [x], [x.dtype] * 2) if x.dtype in REAL_OF else astype(x, x.dtype)


@array_function
def angle(x: Any, /) -> Tensor:
    """The angle from the positive real axis, from -pi to pi."""
    return atan2(imag(x), real(x))


def _conj(z: Complex) -> Complex:
    return Complex(z.re, -z.im)


def _abs(x: Element) -> Element:
    return x.op("Abs")


def _either(op_type: str, z: Complex) -> Element:
    return z.re.op(op_type) | z.im.op(op_type)


def _is_finite(x: Element) -> Element:
    return _abs(x) < math.inf


def _with_sign(magnitude: Element, sign: Element) -> Element:
    return is_below_zero(sign).choose(-_abs(magnitude), _abs(magnitude))


def _times(x: Element, y: Element) -> Element:
    """A zero stays zero, even beside an infinity or NaN."""
    product = x * y
    return product.op("IsNaN").choose(
        x.equals(0).choose(x, y.equals(0).choose(y, product)), product
    )


def _equal(z: Complex, w: Complex) -> Element:
    return z.re.equals(w.re) & z.im.equals(w.im)


def _divide(z: Complex, w: Complex) -> Complex:
    """Smith's method, which squares nothing and so does not overflow early."""
    is_tall = _abs(w.re) < _abs(w.im)
    (a, b), (c, d) = (choose(is_tall, Complex(x.im, -x.re), x) for x in (z, w))
    is_zero = _equal(w, w.like(0))
    ratio = is_zero.choose(0, d / c)
    scale = is_zero.choose(0, c + d * ratio)
    a, b = choose(is_zero, Complex(a, b), Complex(a + b * ratio, b - a * ratio))
    return Complex(a / scale, b / scale)


def _sign(z: Complex) -> Complex:
    length = hypot_of(*z)
    return Complex(*(length.equals(0).choose(0, x / length) for x in z))


def _sqrt(z: Complex) -> Complex:
    a, b = z
    # Scaled by a square, so that the sum neither overflows nor underflows.
    root = (_abs(a).op("Max", _abs(b)) > 1).choose(a.like(0.5), 2)
    x, y = _abs(a) * root * root, b * root * root
    large = ((x + hypot_of(x, y)) * 0.5).op("Sqrt") / root
    small = large.equals(0).choose(0, _abs(b) / (2 * large))
    result = Complex((a < 0).choose(small, large), _with_sign((a < 0).choose(large, small), b))
    return choose(b.op("IsInf"), Complex(_abs(b), b), result)


def _cos_sin(z: Complex) -> tuple[Element, Element]:
    """Of the imaginary part. An infinite real part stays infinite at an angle that is unknown."""
    is_unknown = z.re.op("IsInf") & ~_is_finite(z.im)
    return is_unknown.choose(1, z.im.op("Cos")), z.im.op("Sin")


def _exp(z: Complex) -> Complex:
    cos, sin = _cos_sin(z)
    sin = (z.re.equals(-math.inf) & sin.op("IsNaN")).choose(0, sin)
    # The length may overflow where a part does not, so it comes in two factors.
    rest = (z.re > 64).choose(z.re * 0.5, 0)
    first, second = (z.re - z.re.op("IsInf").choose(0, rest)).op("Exp"), rest.op("Exp")
    return Complex(first * cos * second, z.im.equals(0).choose(z.im, first * sin * second))


def _expm1(z: Complex) -> Complex:
    whole, half = _exp(z), (z.im * 0.5).op("Sin")
    near_zero = expm1_of(z.re) * z.im.op("Cos") - 2 * half * half + 0
    return Complex((_abs(z.re) < 1).choose(near_zero, whole.re - 1), whole.im)


def _log_abs(z: Complex) -> Element:
    a, b = map(_abs, z)
    large = a.op("Max", b)
    ratio = large.equals(0).choose(0, a.op("Min", b) / large)
    return _either("IsInf", z).choose(math.inf, large.op("Log") + 0.5 * log1p_of(ratio * ratio))


def _log(z: Complex, base: float | None = None) -> Complex:
    parts = _log_abs(z), atan2_of(z.im, z.re)
    return Complex(*(x / math.log(base) if base else x for x in parts))


def _log1p(z: Complex) -> Complex:
    a, b = z
    whole, near_zero = _log(Complex(1 + a, b)), 0.5 * log1p_of(a * (2 + a) + b * b)
    return Complex((_abs(a) + _abs(b) < 0.5).choose(near_zero, whole.re), whole.im)


def _pow(z: Complex, w: Complex) -> Complex:
    count, turn = (x.argument.value if isinstance(x.argument, Scalar) else None for x in w)
    if turn == 0 and count is not None and count in range(-16, 17) and count:
        power = functools.reduce(Complex.__mul__, [z] * abs(int(count)))
        return power if count > 0 else _divide(z.like(1), power)
    zero = z.like(0)
    of_zero = choose(w.re > 0, zero, z.like(math.nan, math.nan))
    return choose(_equal(w, zero), z.like(1), choose(_equal(z, zero), of_zero, _exp(w * _log(z))))


def _sinh(z: Complex) -> Complex:
    cos, sin = _cos_sin(z)
    return Complex(_times(z.re.op("Sinh"), cos), _times(z.re.op("Cosh"), sin))


def _cosh(z: Complex) -> Complex:
    cos, sin = _cos_sin(z)
    return Complex(z.re.op("Cosh") * cos, _times(z.re.op("Sinh"), sin))


def _tanh(z: Complex) -> Complex:
    a, b = z
    tan, sinh, is_far = b.op("Tan"), a.op("Sinh"), _abs(a) > 20
    secant = 1 + tan * tan
    scale = 1 + secant * sinh * sinh
    re = is_far.choose(a.op("Sign") + 0 * tan, secant * a.op("Cosh") * sinh / scale)
    im = is_far.choose(4 * tan / secant * (-2 * _abs(a)).op("Exp"), tan / scale)
    result = Complex(a.equals(0).choose(a, re), b.equals(0).choose(b, im))
    return choose(a.op("IsInf"), Complex(a.op("Sign"), _with_sign(a.like(0), b)), result)


def _arcs(z: Complex) -> tuple[Element, Element, Element]:
    """The real parts of asin and of acos, and the imaginary part of asin."""
    a, b = z
    (p, q), (r, s) = _sqrt(Complex(1 - a, -b)), _sqrt(Complex(1 + a, b))
    is_large = (_abs(a) > _LARGE) | (_abs(b) > _LARGE)
    sine = atan2_of(a, is_large.choose(_abs(b), p * r - q * s))
    cosine = is_large.choose(atan2_of(_abs(b), a), 2 * atan2_of(p, r))
    height = is_large.choose(_log_abs(z) + math.log(2), (p * s - q * r).op("Asinh"))
    is_zero = a.equals(0)
    return is_zero.choose(a, sine), is_zero.choose(math.pi / 2, cosine), _with_sign(height, b)


def _asin(z: Complex) -> Complex:
    sine, _, height = _arcs(z)
    return Complex(sine, height)


def _acos(z: Complex) -> Complex:
    _, cosine, height = _arcs(z)
    return Complex(cosine, -height)


def _acosh(z: Complex) -> Complex:
    _, cosine, height = _arcs(z)
    return Complex(_abs(height), _with_sign(cosine, z.im))


def _atanh(z: Complex) -> Complex:
    a, b, is_infinite = _abs(z.re), z.im, _either("IsInf", z)
    distance = hypot_of(1 - a, b)
    near_one = 0.5 * (_log_abs(Complex(1 + a, b)) - distance.op("Log"))
    re = (distance < 0.5).choose(near_one, 0.25 * log1p_of(a / distance / distance * 4))
    re = (is_infinite | a.equals(0)).choose(0, re)
    im = 0.5 * atan2_of(b, ((1 - a) * (1 + a) - b * b) * 0.5)
    im = (is_infinite & ~b.op("IsNaN")).choose(_with_sign(a.like(math.pi / 2), b), im)
    return Complex(_with_sign(re, z.re), im)


def _mirrored(rule: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """A circular function from its hyperbolic twin, or back: the parts swap, before and after."""

    def mirrored(z: Complex) -> Complex:
        result = rule(Complex(z.im, z.re))
        return Complex(result.im, result.re)

    return mirrored


COMPLEX_RULES.update(
    abs=lambda z: hypot_of(*z),
    acos=_acos,
    acosh=_acosh,
    add=lambda z, w: Complex(z.re + w.re, z.im + w.im),
    asin=_asin,
    asinh=_mirrored(_asin),
    atan=_mirrored(_atanh),
    atanh=_atanh,
    cos=lambda z: _cosh(Complex(-z.im, z.re)),
    cosh=_cosh,
    divide=_divide,
    equal=_equal,
    exp=_exp,
    expm1=_expm1,
    isfinite=lambda z: ~(_either("IsNaN", z) | _either("IsInf", z)),
    isinf=functools.partial(_either, "IsInf"),
    isnan=functools.partial(_either, "IsNaN"),
    log=_log,
    log1p=_log1p,
    log2=functools.partial(_log, base=2),
    log10=functools.partial(_log, base=10),
    logical_and=lambda z, w: z.to(BOOL) & w.to(BOOL),
    logical_not=lambda z: ~z.to(BOOL),
    logical_or=lambda z, w: z.to(BOOL) | w.to(BOOL),
    logical_xor=lambda z, w: z.to(BOOL) ^ w.to(BOOL),
    multiply=Complex.__mul__,
    negative=lambda z: Complex(-z.re, -z.im),
    not_equal=lambda z, w: ~_equal(z, w),
    positive=lambda z: z,
    pow=_pow,
    reciprocal=lambda z: _divide(z.like(1), z),
    round=lambda z: Complex(z.re.op("Round"), z.im.op("Round")),
    sign=_sign,
    sin=_mirrored(_sinh),
    sinh=_sinh,
    sqrt=_sqrt,
    square=lambda z: z * z,
    subtract=lambda z, w: Complex(z.re - w.re, z.im - w.im),
    tan=_mirrored(_tanh),
    tanh=_tanh,
)
