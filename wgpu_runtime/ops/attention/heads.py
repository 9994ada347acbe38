"""What the multi-head attention operators share: heads, caches, masks and the choice of kernel."""

import enum
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wgpu_runtime.dtypes import FLOATS, INT32, DType
from wgpu_runtime.errors import InputError
from wgpu_runtime.limits import MAX_HOST_BYTES
from wgpu_runtime.memory import check_size
from wgpu_runtime.ops.attention.kernel import MAX_HEAD_SIZE, attend
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.epilogue import Epilogue
from wgpu_runtime.ops.elementwise.expression import Expression, as_epilogue, cast, compute
from wgpu_runtime.ops.elementwise.formula import Input, Scalar
from wgpu_runtime.ops.elementwise.kernel import reshape
from wgpu_runtime.ops.index.movement import concat
from wgpu_runtime.ops.linalg.matmul import product
from wgpu_runtime.ops.norm.rows import over_rows, softmax
from wgpu_runtime.ops.reals import real_type
from wgpu_runtime.ops.reduce.kernel import Reduction, reduce
from wgpu_runtime.ops.view import View


class Stage(enum.IntEnum):
    """A stage of the scores that can be an output, numbered as in `qk_matmul_output_mode`."""

    SCALED = 0
    CAPPED = 1
    MASKED = 2
    PROBABILITIES = 3


class Band(NamedTuple):
    """A causal or sliding-window mask.

    Query i is at position i + offset, and sees `left` keys before and `right` after. None is all.
    """

    offset: int = 0
    left: int | None = None
    right: int | None = None
    #: Integers, one for each batch entry, that are added to `offset`.
    shifts: View | None = None


def split_heads(ctx: Context, x: View, heads: int | None) -> View:
    """[batch, length, heads * size] as [batch, heads, length, size]. Rank 4 is that already."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not heads or heads < 0 or x.shape[2] % heads:
        raise InputError(f"the shape {x.shape} does not split into {heads} heads")
    return reshape(ctx, x, (*x.shape[:2], heads, x.shape[2] // heads)).permuted((0, 2, 1, 3))


def merge_heads(ctx: Context, x: View) -> View:
    batch, heads, length, size = x.shape
    return reshape(ctx, x.permuted((0, 2, 1, 3)), (batch, length, heads * size))


def with_past(
    ctx: Context, k: View, v: View, past_key: View | None, past_value: View | None
) -> tuple[View, View]:
    """The keys and values, appended to the past ones if there are any."""
    if past_key is None and past_value is None:
        return k, v
    if past_key is None or past_value is None:
        raise InputError("past keys and past values must be given together")
    with ctx.together():
        return concat(ctx, past_key, k, axis=2), concat(ctx, past_value, v, axis=2)


def index_range(ctx: Context, start: int, stop: int) -> View:
    check_size("a row of positions", (stop - start) * INT32.itemsize, MAX_HOST_BYTES, "")
    return ctx.upload(np.arange(start, stop, dtype=INT32))


def per_batch(ctx: Context, values: View, batch: int, rank: int = 4) -> Expression:
    """One integer for each batch entry, as int32 along the first of `rank` axes."""
    if values.size != batch or values.dtype.kind != "i":
        raise InputError(f"its sequence lengths must be {batch} integers, one for each batch entry")
    column = reshape(ctx, values, (batch, *[1] * (rank - 1)))
    if column.dtype.itemsize <= 4:
        return cast(column, INT32)
    low, high = (Scalar.of(limit, column.dtype) for limit in (-(2**30), 2**30))
    return cast(("Clip", column, low, high), INT32)


def attend_heads(
    ctx: Context,
    q: View,
    k: View,
    v: View,
    *,
    scale: float | None,
    masks: Sequence[Expression] = (),
    biases: Sequence[Expression] = (),
    band: Band | None = None,
    softcap: float = 0.0,
    sinks: View | None = None,
    stage: Stage | None = None,
) -> list[View]:
    """Attention over [batch, heads, length, size], then the scores at `stage` if that is given.

    Several query heads may share a key head. `masks` are true for the keys to keep, `biases` are
    added to the scores, and `sinks` has for each head one more score, whose value is zero.
    A query that sees no key gives zeros.
    """
    batch, heads, queries, size = q.shape
    _, key_heads, keys, value_size = v.shape
    if k.shape != (batch, key_heads, keys, size) or v.shape[0] != batch:
        raise InputError("the sizes of its queries, keys and values do not match")
    if not key_heads or heads % key_heads:
        raise InputError(f"{heads} query heads cannot share {key_heads} key heads")
    scale = 1 / math.sqrt(max(size, 1)) if scale is None else scale
    is_fused = (
        not softcap
        and q.dtype in FLOATS
        and sinks is None
        and stage is None
        and max(size, value_size) <= MAX_HEAD_SIZE
        and all(x.size for x in (q, k, v))
    )
    band, causal_offset = band or Band(), None
    if is_fused and band.right is not None and band.shifts is None:
        causal_offset = min(band.offset + band.right, keys)
        band = band._replace(right=None)
    is_next_token = queries == 1 and band[:3] == (0, None, 0) and not (masks or biases)
    if is_fused and is_next_token and band.shifts and band.shifts.dtype == INT32:
        mask: View | None = compute(ctx, per_batch(ctx, band.shifts, batch))
    else:
        if band.left is not None or band.right is not None:
            masks = [*masks, _band_mask(ctx, band, batch, queries, keys)]
        mask = _combine(ctx, masks, biases, real_type(q.dtype), as_bias=not is_fused)

    def grouped(x: View) -> View:
        return reshape(ctx, x, (batch, key_heads, heads // key_heads, *x.shape[2:]))

    def ungrouped(x: View) -> View:
        return reshape(ctx, x, (batch, heads, *x.shape[3:]))

    q, k, v = grouped(q), k.unsqueezed(2), v.unsqueezed(2)
    mask = mask and grouped(mask.broadcast((batch, heads, queries, keys)))
    if is_fused:
        return [ungrouped(_fused(ctx, q, k, v, scale, mask, causal_offset))]
    sinks = sinks and grouped(
        reshape(ctx, sinks, (sinks.size, 1, 1)).broadcast((batch, heads, queries, 1))
    )
    stages = _scores(ctx, q, k, scale, softcap, mask, sinks)
    out = product(ctx, stages[-1], v, v.shape, as_epilogue(cast(Input(0), q.dtype)), Epilogue())
    scores = [] if stage is None else [compute(ctx, cast(stages[stage], q.dtype))]
    return [ungrouped(x) for x in (out, *scores)]


def _fused(
    ctx: Context, q: View, k: View, v: View, scale: float, mask: View | None, offset: int | None
) -> View:
    may_see_nothing = mask is not None
    if q.shape[3] > 1 or (offset is not None and offset < k.shape[3] - 1):
        return attend(ctx, q, k, v, scale, mask, offset, may_see_nothing)
    # A single query would leave the tile's rows idle, so the group's heads fill them.
    swap = (0, 1, 3, 2, 4)
    mask = mask and mask.permuted(swap)
    return attend(ctx, q.permuted(swap), k, v, scale, mask, None, may_see_nothing).permuted(swap)


def _scores(
    ctx: Context,
    q: View,
    k: View,
    scale: float,
    softcap: float,
    bias: View | None,
    sinks: View | None,
) -> tuple[Expression, Expression, Expression, View]:
    """The unfused scores at each `Stage`, widened. All but the last are lazy expressions."""
    real = real_type(q.dtype)
    zero, cap, factor = (Scalar.of(value, real) for value in (0, softcap, scale))
    k = k.permuted((0, 1, 2, 4, 3))
    scaled = product(
        ctx, q, k, k.shape, as_epilogue(("Mul", cast(Input(0), real), factor)), Epilogue()
    )
    capped: Expression = ("Mul", ("Tanh", ("Div", scaled, cap)), cap) if softcap else scaled
    masked: Expression = ("Add", capped, bias) if bias else capped
    logits = compute(ctx, masked if isinstance(masked, tuple) else ("Sum", masked))
    keys = logits.shape[4]
    if sinks is not None:
        logits = concat(ctx, logits, compute(ctx, cast(sinks, real)), axis=4)
    if real in FLOATS:
        weights = over_rows(ctx, "norm/softmax", logits, 4, {}, {}, {}, logarithm=False)
    else:
        weights = softmax(ctx, logits, axis=4)
    weights = weights.sliced(4, 0, keys)
    if bias is not None and bias.size:
        sees_nothing = "Equal", reduce(ctx, Reduction("Max"), bias, [4]), Scalar.of(-math.inf, real)
        weights = compute(ctx, ("Where", sees_nothing, zero, weights))
    return scaled, capped, masked, weights


def _band_mask(ctx: Context, band: Band, batch: int, queries: int, keys: int) -> View:
    """The band as a bool mask. It depends only on key - query, so its rows are views of one row."""
    distance: Expression = index_range(ctx, -queries - band.offset, keys + 1 - band.offset)
    if band.shifts is not None:
        distance = "Sub", distance, per_batch(ctx, band.shifts, batch, rank=2)
    tests: list[Expression] = []
    if band.left is not None:
        tests.append(("GreaterOrEqual", distance, Scalar.of(-min(band.left, 2**30), INT32)))
    if band.right is not None:
        tests.append(("LessOrEqual", distance, Scalar.of(min(band.right, 2**30), INT32)))
    row = compute(ctx, _chain("And", tests)).broadcast((batch, queries + keys + 1))
    between, step = row.strides
    return row.restrided((batch, 1, queries, keys), (between, 0, -step, step), queries * step)


def _combine(
    ctx: Context,
    masks: Sequence[Expression],
    biases: Sequence[Expression],
    real: DType,
    *,
    as_bias: bool,
) -> View | None:
    """Merge masks and biases into one operand: a bool mask if that is enough, else a bias."""
    if not masks:
        return compute(ctx, _chain("Add", biases)) if biases else None
    keep = _chain("And", masks)
    if not biases and not as_bias:
        return compute(ctx, keep)
    kept = _chain("Add", biases) if biases else Scalar.of(0, real)
    return compute(ctx, ("Where", keep, kept, Scalar.of(-math.inf, real)))


def _chain(op_type: str, parts: Sequence[Expression]) -> Expression:
    return functools.reduce(lambda a, b: (op_type, a, b), parts)
