"""The normalisations of tensors whose second axis is channels. They keep any memory layout."""

from collections.abc import Sequence

from wgpu_runtime.dtypes import FLOATS, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.casts import cast_formula
from wgpu_runtime.ops.elementwise.epilogue import Epilogue
from wgpu_runtime.ops.elementwise.formula import IDENTITY, Formula, Term, Writer
from wgpu_runtime.ops.elementwise.kernel import THREADS, evaluate, reshape
from wgpu_runtime.ops.index.movement import Integers, distinct_axes
from wgpu_runtime.ops.norm.moments import in_type, mean_and_variance, standardize
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View, pieces
from wgpu_runtime.sizes import ceil_div


def _channels(x: View) -> int:
    if x.ndim < 2:
        raise InputError(f"its input needs a batch and a channel axis, and has {x.ndim} axes")
    return x.shape[1]


def _check_factors(factors: Sequence[View], expected: Shape) -> None:
    if any(factor.shape != expected for factor in factors):
        raise InputError(f"its inputs after the first must have the shape {expected}")


def _normalize_groups(
    ctx: Context, x: View, groups: int, factors: Sequence[View], epsilon: float, epilogue: Epilogue
) -> View:
    """`factors` are the scale and the bias, with a value for each channel or for each group."""
    if not x.size:
        return epilogue.finish(ctx, x)
    grouped = reshape(ctx, x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    shape = (groups, factors[0].size // groups, *[1] * (x.ndim - 2))
    scale, bias = (reshape(ctx, factor, shape) for factor in factors)
    mean, variance = mean_and_variance(ctx, grouped, range(2, grouped.ndim))
    # An epilogue's operands do not line up with groups, but an activation needs none.
    is_inline = not epilogue.operands and epilogue.formula.rank <= x.ndim
    after = epilogue.formula if is_inline else IDENTITY
    out = reshape(
        ctx, standardize(ctx, grouped, mean, variance, epsilon, scale, bias, after), x.shape
    )
    return out if is_inline else epilogue.finish(ctx, out)


@operator("InstanceNormalization", types=FLOATS, float64=True)
def instance_normalization(
    ctx: Context,
    x: View,
    scale: View,
    bias: View,
    *extras: View,
    epsilon: float = 1e-5,
    epilogue: Formula = IDENTITY,
) -> View:
    _check_factors([scale, bias], (_channels(x),))
    return _normalize_groups(ctx, x, x.shape[1], [scale, bias], epsilon, Epilogue(epilogue, extras))


@operator("GroupNormalization", types=FLOATS, float64=True)
def group_normalization(
    ctx: Context,
    x: View,
    scale: View,
    bias: View,
    *extras: View,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    epilogue: Formula = IDENTITY,
) -> View:
    if num_groups < 1 or _channels(x) % num_groups:
        raise InputError(f"its channels cannot be split into {num_groups} groups")
    _check_factors([scale, bias], (num_groups if ctx.opset < 21 else x.shape[1],))
    return _normalize_groups(ctx, x, num_groups, [scale, bias], epsilon, Epilogue(epilogue, extras))


def _score(writer: Writer, x: Term, mean: Term, variance: Term, *, epsilon: float) -> Term:
    deviation = writer.apply("Add", writer.apply("Sqrt", variance), writer.like(variance, epsilon))
    return writer.apply("Div", writer.apply("Sub", x, mean), deviation)


@operator("MeanVarianceNormalization", types=FLOATS, float64=True)
def mean_variance_normalization(
    ctx: Context, x: View, *, axes: Integers = (0, 2, 3), epsilon: float = 1e-9
) -> View:
    mean, variance = mean_and_variance(ctx, x, distinct_axes(axes, x.ndim) or range(x.ndim))
    assert mean is not None
    return evaluate(ctx, Formula.over(_score, 3, epsilon=epsilon), x, mean, variance, in_place=True)


def _running(writer: Writer, new: Term, old: Term, *, momentum: float) -> Term:
    kept = writer.apply("Mul", old, writer.like(old, momentum))
    added = writer.apply("Mul", new, writer.like(new, 1 - momentum))
    return writer.apply("Add", kept, in_type(writer, added, old.dtype))


@operator("BatchNormalization", types=FLOATS, float64=True)
def batch_normalization(
    ctx: Context,
    x: View,
    scale: View,
    bias: View,
    mean: View,
    variance: View,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[View]:
    expected = (x.shape[1:2] or (1,)) if spatial else x.shape[1:]
    _check_factors([scale, bias, mean, variance], expected)
    shape = (*expected, *[1] * (x.ndim - 1 - len(expected)))
    scale, bias, center, spread = (reshape(ctx, v, shape) for v in (scale, bias, mean, variance))
    statistics = []
    if training_mode or (ctx.opset < 14 and ctx.output_count > 1):
        found, spread = mean_and_variance(ctx, x, [0, *range(1 + len(expected), x.ndim)])
        assert found is not None
        center = found
        # The running statistics, and before opset 14 the batch's own after them.
        update, saved = Formula.over(_running, 2, momentum=momentum), cast_formula(mean.dtype)
        pairs = [(reshape(ctx, center, expected), mean), (reshape(ctx, spread, expected), variance)]
        outputs = [(formula, pair) for formula in (update, saved) for pair in pairs]
        statistics = [
            evaluate(ctx, formula, *pair[: formula.arity])
            for formula, pair in outputs[: ctx.output_count - 1]
        ]
    return [standardize(ctx, x, center, spread, epsilon, scale, bias), *statistics]


@operator("LRN", types=FLOATS, float64=True)
def local_response_normalization(
    ctx: Context, x: View, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> View:
    if size < 1:
        raise InputError(f"its size must be 1 or more, and is {size}")
    ctx.check_rounds(min(size, _channels(x)))
    order = range(x.ndim) if ctx.prefers_dense else x.memory_order()
    out = ctx.empty(x.shape, x.dtype, order)
    # Pieces are cut along every axis but the channels.
    swap = [0, *range(2, x.ndim), 1]
    back = [swap.index(axis) for axis in order]
    for piece in pieces([x.permuted(swap), out.permuted(swap)], ctx.target.max_span, x.ndim - 1):
        source, target = (view.permuted(back) for view in piece)
        params: dict[str, Param] = {
            "count": target.size,
            "shape": target.shape,
            "x_strides": source.strides,
            "y_strides": target.strides,
            "below": (size - 1) // 2,
            "above": size // 2,
            "alpha": float(alpha),
            "size": size,
            "beta": float(beta),
            "bias": float(bias),
        }
        groups = ceil_div(target.size, THREADS)
        reads, writes = {"x": source}, {"y": target}
        ctx.dispatch("norm/lrn", groups, reads, writes, params, channel_axis=order.index(1))
    return out
