"""ONNX's Attention and RotaryEmbedding."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import onnx

from wgpu_runtime.dtypes import BOOL, COMPUTABLE, FLOAT64, FLOATS, INT32, INT64, DType
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.attention.heads import (
    Band,
    Stage,
    attend_heads,
    index_range,
    merge_heads,
    per_batch,
    split_heads,
    with_past,
)
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.expression import Expression, cast, compute
from wgpu_runtime.ops.elementwise.kernel import THREADS
from wgpu_runtime.ops.index.movement import pad
from wgpu_runtime.ops.reals import NO_FLOAT64, real_type, require_float64
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View
from wgpu_runtime.sizes import ceil_div

#: The types of operators that take floats along with integer positions or lengths.
FLOATS_AND_INDICES = FLOATS | {INT32, INT64}


def _wide_softmax(layer: Layer, types: Sequence[DType | None]) -> str | None:
    is_wide = layer.attributes.get("softmax_precision") == onnx.TensorProto.DOUBLE
    return NO_FLOAT64 if is_wide else None


@operator("Attention", types=COMPUTABLE, float64=True, check=_wide_softmax)
def attention(
    ctx: Context,
    q: View,
    k: View,
    v: View,
    mask: View | None = None,
    past_key: View | None = None,
    past_value: View | None = None,
    lengths: View | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[View]:
    if min(left_window_size, right_window_size) < -1 or not 0 <= qk_matmul_output_mode <= 3:
        raise InputError("window sizes must be -1 or more, and qk_matmul_output_mode 0 to 3")
    if lengths is not None and past_key is not None:
        raise InputError("nonpad_kv_seqlen cannot be given together with a past")
    is_merged = q.ndim == 3
    q = split_heads(ctx, q, q_num_heads)
    k, v = (split_heads(ctx, x, kv_num_heads) for x in (k, v))
    new_keys = k.shape[2]
    k, v = with_past(ctx, k, v, past_key, past_value)
    batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
    is_wide = softmax_precision == onnx.TensorProto.DOUBLE
    real = FLOAT64 if is_wide else real_type(q.dtype, v.dtype)
    require_float64(ctx, real)
    band = Band(
        offset=keys - new_keys if lengths is None else -queries,
        left=None if left_window_size < 0 else left_window_size,
        right=0 if is_causal else None if right_window_size < 0 else right_window_size,
        shifts=lengths,
    )
    masks: list[Expression] = []
    biases: list[Expression] = []
    if mask is not None:
        (masks if mask.dtype == BOOL else biases).append(_padded_mask(ctx, mask, keys, real))
    if lengths is not None and band.right != 0:
        masks.append(("Less", index_range(ctx, 0, keys), per_batch(ctx, lengths, batch)))
    out, *scores = attend_heads(
        ctx,
        *(compute(ctx, cast(x, real)) if real == FLOAT64 else x for x in (q, k, v)),
        scale=scale,
        masks=masks,
        biases=biases,
        band=band,
        softcap=max(softcap, 0.0),
        stage=Stage(qk_matmul_output_mode) if ctx.output_count > 3 else None,
    )
    out, *scores = (compute(ctx, cast(x, q.dtype)) for x in (out, *scores))
    return [merge_heads(ctx, out) if is_merged else out, k, v, *scores]


def _padded_mask(ctx: Context, mask: View, keys: int, real: DType) -> View:
    """Pad a mask that is shorter than the keys, hiding the rest. Opset 23 broadcasts length 1."""
    if mask.dtype not in ({BOOL} if real == FLOAT64 else {BOOL, *FLOATS}):
        mask = compute(ctx, cast(mask, real))
    if not mask.ndim or mask.shape[-1] >= keys or (mask.shape[-1] == 1 and ctx.opset < 24):
        return mask
    hidden = 0.0 if mask.dtype == BOOL else -math.inf
    return pad(ctx, mask, (0, keys - mask.shape[-1]), None, (-1,), value=hidden)


class Sections(NamedTuple):
    """M-RoPE: how many pairs go by each position of a token: its time, height and width."""

    sizes: Sequence[int]
    #: The three take turns from pair to pair. If not, each has a run of pairs.
    alternate: bool
    #: Of the rotated values.
    scale: float


def rotate(
    ctx: Context,
    x: View,
    cos: View,
    sin: View,
    positions: View | None,
    *,
    interleaved: bool,
    first: int | None = None,
    sections: Sections | None = None,
) -> View:
    """Rotate pairs among the first values of each head of x, [batch, heads, length, size].

    `cos` and `sin` are [rows, pairs], and `positions` broadcasts to [batch, length]. With `first`,
    token i takes the row `first + i` further on. Without positions, the tables have a row for
    each token: they broadcast to [batch, length, pairs]. With `sections`, the positions are
    [3, batch, length].
    """
    batch, heads, length, size = x.shape
    if cos.shape != sin.shape or cos.ndim not in ((2,) if positions else (2, 3)):
        raise InputError(f"its tables of cosines and sines cannot have the shape {cos.shape}")
    pairs, rows = cos.shape[-1], cos.shape[-2]
    if 2 * pairs > size:
        raise InputError(f"its tables rotate {2 * pairs} values, and a head has only {size}")
    out = ctx.empty(x.shape, x.dtype, None if x.is_dense else (0, 2, 1, 3))
    if not out.size:
        return out
    shape = (batch, heads, length, ceil_div(size, 2))
    params: dict[str, Param] = {"count": math.prod(shape), "shape": shape, "size": size}
    params |= {"pairs": pairs, "x_strides": x.strides, "y_strides": out.strides}
    reads = {"x": x, "cos": cos, "sin": sin}
    for name, table in (("cos", cos), ("sin", sin)):
        table = table.unsqueezed(0) if positions else table.broadcast((batch, length, pairs))
        params[f"{name}_strides"] = table.strides
    if positions is not None:
        if positions.dtype not in (INT32, INT64):
            raise InputError(f"its positions must be int32 or int64, and are {positions.dtype}")
        reads["integers"] = positions
        if sections:
            params |= {"sections": tuple(sections.sizes), "scale": sections.scale}
            params["section_stride"], positions = positions.strides[0], positions.picked(0, 0)
        params["position_strides"] = positions.broadcast((batch, length)).strides
        params |= {"rows": rows, "first": first or 0, "advance": int(first is not None)}
    ctx.dispatch(
        "attention/rotary",
        ceil_div(math.prod(shape), THREADS),
        reads,
        {"y": out},
        params,
        fault=_beyond_tables(rows) if positions else None,
        interleaved=interleaved,
        sections=sections and ("alternating" if sections.alternate else "runs"),
    )
    return out


def _beyond_tables(rows: int) -> str:
    return (
        f"a position is out of range: the rotary tables have {rows} rows. Check the position ids, "
        "or use a shorter sequence."
    )


@operator("RotaryEmbedding", types=FLOATS_AND_INDICES)
def rotary_embedding(
    ctx: Context,
    x: View,
    cos: View,
    sin: View,
    positions: View | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> View:
    heads = split_heads(ctx, x, num_heads)
    rotated = rotary_embedding_dim or heads.shape[3]
    if cos.shape[-1:] != (rotated // 2,):
        raise InputError(f"its tables must have {rotated // 2} columns to rotate {rotated} values")
    out = rotate(ctx, heads, cos, sin, positions, interleaved=bool(interleaved))
    return merge_heads(ctx, out) if x.ndim == 3 else out
