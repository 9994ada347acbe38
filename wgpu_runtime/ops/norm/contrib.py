"""The activations and normalisations among ONNX Runtime's contrib operators."""

import numpy as np

from wgpu_runtime.dtypes import FLOATS, INT32
from wgpu_runtime.errors import InputError
from wgpu_runtime.ops.attention.operators import FLOATS_AND_INDICES
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.expression import Expression, cast, compute
from wgpu_runtime.ops.elementwise.formula import Scalar
from wgpu_runtime.ops.elementwise.kernel import copy, fill, reshape
from wgpu_runtime.ops.index.gather import gather
from wgpu_runtime.ops.norm.rows import normalize
from wgpu_runtime.ops.reduce.kernel import Reduction, reduce
from wgpu_runtime.ops.registry import only, operator
from wgpu_runtime.ops.view import View

MICROSOFT = "com.microsoft"


def _sum(*parts: View | None) -> Expression:
    return "Sum", *(part for part in parts if part is not None)


@operator("Gelu", "BiasGelu", domain=MICROSOFT, types=FLOATS)
def gelu(ctx: Context, x: View, bias: View | None = None) -> View:
    return compute(ctx, ("Gelu", _sum(x, bias)), in_place=True)


@operator("FastGelu", domain=MICROSOFT, types=FLOATS)
def fast_gelu(ctx: Context, x: View, bias: View | None = None) -> View:
    return compute(ctx, ("Gelu", _sum(x, bias), {"approximate": "tanh"}), in_place=True)


@operator("QuickGelu", domain=MICROSOFT, types=FLOATS)
def quick_gelu(ctx: Context, x: View, *, alpha: float = 1.702) -> View:
    return compute(ctx, ("Mul", x, ("Sigmoid", ("Mul", x, alpha))), in_place=True)


@operator("SimplifiedLayerNormalization", types=FLOATS)
def simplified_layer_normalization(
    ctx: Context,
    x: View,
    scale: View,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[View]:
    wanted = ("inverse_deviation",)[: ctx.output_count - 1]
    out, *rest = normalize(ctx, x, scale, None, axis, epsilon, centered=False, statistics=wanted)
    return [compute(ctx, cast(out, scale.dtype)), *rest]


def _normalize_sum(
    ctx: Context, total: Expression, scale: View, shift: View | None, epsilon: float, centered: bool
) -> list[View]:
    """The outputs of the Skip operators: the result, two statistics, and the sum."""
    x = compute(ctx, total)
    wanted = ("mean", "inverse_deviation")[: ctx.output_count - 1]
    results = normalize(ctx, x, scale, shift, -1, epsilon, centered=centered, statistics=wanted)
    return [*results, x][: ctx.output_count]


@operator("SkipLayerNormalization", domain=MICROSOFT, types=FLOATS)
def skip_layer_normalization(
    ctx: Context,
    x: View,
    skip: View,
    scale: View,
    shift: View | None = None,
    bias: View | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[View]:
    skip = skip.broadcast(x.shape)
    return _normalize_sum(ctx, _sum(x, skip, bias), scale, shift, epsilon, centered=True)


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT, types=FLOATS)
def skip_simplified_layer_normalization(
    ctx: Context,
    x: View,
    skip: View,
    scale: View,
    bias: View | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[View]:
    skip = skip.broadcast(x.shape)
    return _normalize_sum(ctx, _sum(x, skip, bias), scale, None, epsilon, centered=False)


@operator(
    "GatedRMSNorm",
    domain=MICROSOFT,
    types=FLOATS,
    check=only(activation=["silu", "swish", "sigmoid"]),
)
def gated_rms_norm(
    ctx: Context,
    x: View,
    scale: View,
    gate: View,
    *,
    activation: str = "silu",
    epsilon: float = 1e-5,
) -> View:
    """Each run of values as long as `scale` is normalised by itself."""
    size = scale.size
    if not x.ndim or scale.ndim != 1 or not size or x.shape[-1] % size or gate.shape != x.shape:
        raise InputError("its gate must be shaped as its input, whose rows its scale must divide")
    # Copied if the gate lies in the same memory, which the normalisation may write over.
    runs = reshape(ctx, copy(ctx, x) if gate.data is x.data else x, (x.size // size, size))
    (normal,) = normalize(ctx, runs, scale, None, 1, epsilon, centered=False)
    factor = "Sigmoid" if activation == "sigmoid" else "Swish", gate
    return compute(ctx, ("Mul", reshape(ctx, normal, x.shape), factor))


def _embedded(ctx: Context, table: View, ids: View) -> View:
    """A negative id is out of range here, where Gather would count it from the end."""
    is_negative = "Less", ids, Scalar.of(0, ids.dtype)
    beyond = Scalar.of(np.iinfo(ids.dtype).max, ids.dtype)
    return gather(ctx, table, compute(ctx, ("Where", is_negative, beyond, ids)))


@operator("EmbedLayerNormalization", domain=MICROSOFT, types=FLOATS_AND_INDICES)
def embed_layer_normalization(
    ctx: Context,
    ids: View,
    segment_ids: View | None,
    words: View,
    positions: View,
    segments: View | None,
    scale: View,
    shift: View,
    mask: View | None = None,
    position_ids: View | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[View]:
    if ids.ndim != 2 or positions.ndim != 2 or (segment_ids is None) != (segments is None):
        raise InputError("its ids and tables must be matrices, and segment ids need their table")
    batch, length = ids.shape
    if position_ids is not None:
        positions = _embedded(ctx, positions, position_ids)
    elif length <= positions.shape[0]:
        positions = positions.sliced(0, 0, length)
    else:
        raise InputError(f"it has embeddings for {positions.shape[0]} positions, not {length}")
    segments = _embedded(ctx, segments, segment_ids) if segments and segment_ids else None
    total = compute(ctx, _sum(_embedded(ctx, words, ids), positions, segments))
    (out,) = normalize(ctx, total, scale, shift, -1, epsilon, centered=True)
    if mask is None:
        fill(ctx, lengths := ctx.empty((batch,), INT32), 0)
    else:
        is_token = "Equal", mask.broadcast(ids.shape), Scalar.of(1, mask.dtype)
        lengths = reduce(ctx, Reduction("Add"), compute(ctx, cast(is_token, INT32)), [1], False)
    return [out, lengths, total]
