"""Random operators. A number is a function of the seed, the layer, the run and the position."""

import math
import zlib
from collections.abc import Sequence

import ml_dtypes

from wgpu_runtime.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT32,
    SMALL_FLOATS,
    STORABLE,
    UINT32,
    UINT64,
    Array,
    DType,
)
from wgpu_runtime.errors import InputError
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.casts import cast_formula, convert
from wgpu_runtime.ops.elementwise.formula import (
    IDENTITY,
    Formula,
    Input,
    Rule,
    Scalar,
    Term,
    Writer,
)
from wgpu_runtime.ops.elementwise.generate import element_type, generate, one_element, one_value
from wgpu_runtime.ops.elementwise.kernel import evaluate
from wgpu_runtime.ops.reduce.extremes import position_of_key, ranking_key
from wgpu_runtime.ops.reduce.kernel import Reduction, reduce, widened
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View


def _bits(writer: Writer, key: str, counter: str) -> Term:
    writer.libraries.add("random")
    return writer.let(f"random_bits({key}, {counter})", UINT64)


def _element_bits(writer: Writer, index: Term, run: Term, seed: Term, layer: Term) -> Term:
    return _bits(writer, f"vec2u({seed.code}, {layer.code})", f"vec2u({index.code}, {run.code})")


def _draw(ctx: Context, formula: Formula, shape: Sequence[int], seed: float | None) -> View:
    """A tensor computed by `formula` from a random uint64 for each element."""
    counter = ctx.run_counter()
    run, own_seed = (counter.sliced(0, index, 1) for index in range(2))
    key = Input(2) if seed is None else Scalar.of(zlib.crc32(repr(seed).encode()), UINT32)
    layer = Scalar.of(zlib.crc32(ctx.title.encode(errors="replace")), UINT32)
    bits = Formula.of(_element_bits, Input(0), Input(1), key, layer)
    return generate(ctx, bits.then(formula), shape, run, *([own_seed] if seed is None else []))


def _fraction(writer: Writer, bits: Term, *, dtype: DType) -> Term:
    """A uniform number in [0, 1), with no more bits than `dtype` holds."""
    digits = ml_dtypes.finfo(dtype).nmant + 1
    top = writer.let(f"shift_right_u64({bits.code}, {64 - digits}u)", UINT64)
    whole = convert(writer, top, widened(dtype))
    return writer.apply("Mul", whole, writer.like(whole, 2.0**-digits))


def _stretched(writer: Writer, x: Term, scale: float, shift: float, dtype: DType) -> Term:
    scaled = writer.apply("Mul", x, writer.like(x, scale))
    return convert(writer, writer.apply("Add", scaled, writer.like(x, shift)), dtype)


def _uniform(writer: Writer, bits: Term, *, dtype: DType, low: float = 0, high: float = 1) -> Term:
    return _stretched(writer, _fraction(writer, bits, dtype=dtype), high - low, low, dtype)


def _normal(writer: Writer, bits: Term, *, dtype: DType, mean: float = 0, scale: float = 1) -> Term:
    """A normal number, by the Box-Muller transform."""
    other = writer.let(f"{bits.code}.yx", UINT64)
    if dtype == FLOAT64:
        other = _bits(writer, bits.code, "vec2u()")
    u, v = (_fraction(writer, each, dtype=widened(dtype)) for each in (bits, other))
    logarithm = writer.apply("Log", writer.apply("Sub", writer.like(u, 1), u))
    radius = writer.apply("Sqrt", writer.apply("Mul", logarithm, writer.like(u, -2)))
    cosine = writer.apply("Cos", writer.apply("Mul", v, writer.like(v, math.tau)))
    return _stretched(writer, writer.apply("Mul", radius, cosine), scale, mean, dtype)


def _register(op_type: str, distribution: Rule) -> None:
    """Register a random operator and its `Like` variant."""

    def sample(
        ctx: Context, shape: Sequence[int], dtype: DType, seed: float | None, **parameters: float
    ) -> View:
        if dtype not in FLOATS | {FLOAT64}:
            raise InputError(f"its dtype must be a floating-point type, and is {dtype}")
        return _draw(ctx, Formula.over(distribution, 1, dtype=dtype, **parameters), shape, seed)

    @operator(op_type, float64=True, titled=True)
    def shaped(
        ctx: Context,
        *,
        shape: Sequence[int],
        dtype: int | None = None,
        seed: float | None = None,
        **parameters: float,
    ) -> View:
        return sample(ctx, shape, element_type(dtype, FLOAT32), seed, **parameters)

    @operator(f"{op_type}Like", types=STORABLE, float64=True, titled=True)
    def like(
        ctx: Context,
        x: View,
        *,
        dtype: int | None = None,
        seed: float | None = None,
        **parameters: float,
    ) -> View:
        return sample(ctx, x.shape, element_type(dtype, x.dtype), seed, **parameters)


_register("RandomUniform", _uniform)
_register("RandomNormal", _normal)


def _fractions(ctx: Context, x: View, seed: float | None) -> View:
    return _draw(ctx, Formula.over(_fraction, 1, dtype=widened(x.dtype)), x.shape, seed)


@operator("Bernoulli", types=FLOATS, float64=True, titled=True)
def bernoulli(
    ctx: Context, chances: View, *, dtype: int | None = None, seed: float | None = None
) -> View:
    formula = Formula.over("Less", 2).then(cast_formula(element_type(dtype, chances.dtype)))
    return evaluate(ctx, formula, _fractions(ctx, chances, seed), chances)


def _perturbed(writer: Writer, logit: Term, position: Term, key: Term) -> Term:
    """The Gumbel-max trick: the argmax of logits plus Gumbel noise is a sample of their softmax."""
    bits = _bits(writer, key.code, f"vec2u({position.code}, 0u)")
    u = writer.let(f"min((f32({bits.code}.x) + 0.5) * 0x1p-32, 0x1.fffffep-1)", FLOAT32)
    waiting = writer.apply("Neg", writer.apply("Log1p", writer.apply("Neg", u)))
    score = writer.apply("Sub", logit, writer.apply("Log", waiting))
    return ranking_key(writer, score, position, largest=True, last=False)


def _below_peak(writer: Writer, logit: Term, peak: Term) -> Term:
    """The logit less the row's maximum, since noise added to a large one would be rounded away."""
    return convert(writer, writer.apply("Sub", logit, peak), FLOAT32)


@operator("Multinomial", types=FLOATS, float64=True, titled=True)
def multinomial(
    ctx: Context, logits: View, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> View:
    if logits.ndim != 2 or not logits.shape[1]:
        raise InputError("its input must have the shape (batch, classes), with one class or more")
    batch, classes = logits.shape
    keys = _draw(ctx, IDENTITY, (batch, sample_size, 1), seed)
    peaks = reduce(ctx, Reduction("Max"), logits, [1])
    scores = evaluate(ctx, Formula.over(_below_peak, 2), logits, peaks)
    result = element_type(dtype, INT32)
    after = Formula.over(position_of_key, 1, last=False, dtype=result)
    race = Reduction("Max", Formula.over(_perturbed, 3), after)
    repeated = scores.unsqueezed(1).broadcast((batch, sample_size, classes))
    return reduce(ctx, race, repeated, [2], keepdims=False, center=keys, dtype=result)


def _is_kept(writer: Writer, fraction: Term, ratio: Term) -> Term:
    return writer.apply("LessOrEqual", convert(writer, ratio, fraction.dtype), fraction)


def _dropped(writer: Writer, x: Term, is_kept: Term, ratio: Term) -> Term:
    share = writer.apply("Sub", writer.like(x, 1), convert(writer, ratio, widened(x.dtype)))
    return writer.apply("Where", is_kept, writer.apply("Div", x, share), writer.like(x, 0))


@operator("Dropout", types=FLOATS | SMALL_FLOATS, float64=True, host=["training_mode"], titled=True)
def dropout(
    ctx: Context,
    x: View,
    ratio: View | float | None = None,
    training_mode: Array | None = None,
    *,
    seed: int | None = None,
) -> list[View]:
    """Before opset 12, `ratio` is an attribute and it never trains."""
    if training_mode is None or not one_value("training_mode", training_mode):
        if ctx.output_count == 1:
            return [x]
        one = generate(
            ctx, Formula.of("Sum", Scalar.of(1, x.dtype if ctx.opset < 10 else BOOL)), ()
        )
        return [x, one.broadcast(x.shape)]
    if x.dtype in SMALL_FLOATS:
        wide = evaluate(ctx, cast_formula(FLOAT32), x)
        y, mask = dropout(ctx, wide, ratio, training_mode, seed=seed)
        return [evaluate(ctx, cast_formula(x.dtype), y), mask]
    given = [one_element("ratio", ratio)] if isinstance(ratio, View) else []
    half = Scalar.of(0.5, FLOAT32)
    keeps = Formula.of(_is_kept, Input(0), Input(1) if given else half)
    mask = evaluate(ctx, keeps, _fractions(ctx, x, seed), *given)
    drops = Formula.of(_dropped, Input(0), Input(1), Input(2) if given else half)
    return [evaluate(ctx, drops, x, mask, *given), mask]
