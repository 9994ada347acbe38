"""The attention operators and RotaryEmbedding of the com.microsoft domain."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from wgpu_runtime.dtypes import FLOAT32, INT32, Array, DType, Shape
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.gpu import Param
from wgpu_runtime.graph import Layer, Packing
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
from wgpu_runtime.ops.attention.operators import FLOATS_AND_INDICES, Sections, rotate
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.epilogue import ADD_BIAS, Epilogue
from wgpu_runtime.ops.elementwise.expression import Expression, compute
from wgpu_runtime.ops.elementwise.formula import Scalar
from wgpu_runtime.ops.elementwise.kernel import THREADS, copy_into, reshape
from wgpu_runtime.ops.index.movement import split_into
from wgpu_runtime.ops.linalg.matmul import product, source_shape
from wgpu_runtime.ops.linalg.panels import MatrixPanels
from wgpu_runtime.ops.norm.contrib import MICROSOFT
from wgpu_runtime.ops.norm.rows import normalize
from wgpu_runtime.ops.registry import Check, only, operator
from wgpu_runtime.ops.view import View
from wgpu_runtime.sizes import ceil_div


def _without(attributes: Collection[str], inputs: Collection[int] = ()) -> Check:
    """A check that refuses a layer with one of these attributes set, or one of these inputs."""

    def check(layer: Layer, types: Sequence[DType | None]) -> str | None:
        for name in attributes:
            if layer.attributes.get(name, 0) not in (0, "NONE"):
                return f"no shader takes the attribute {name!r}"
        given = [name for index, name in enumerate(layer.inputs) if name and index in inputs]
        return f"no shader takes the input {given[0]!r}" if given else None

    return check


def _padding_bias(ctx: Context, mask: View, q: View, keys: int, hidden: float) -> Expression:
    """A key padding mask as an additive bias: 0 for the keys to keep, and else `hidden`.

    A 1-D mask holds lengths, or ends and then starts. Any other is positive for the keys to keep.
    """
    batch, _, queries, _ = q.shape
    keep: Expression
    if mask.ndim == 1:
        if mask.size not in (batch, 2 * batch, 3 * batch + 2):
            raise InputError(f"a mask of {mask.size} lengths does not suit a batch of {batch}")
        index = index_range(ctx, 0, keys)
        keep = "Less", index, per_batch(ctx, mask.sliced(0, 0, batch), batch)
        if mask.size == 2 * batch:
            starts = per_batch(ctx, mask.sliced(0, batch, batch), batch)
            keep = "And", keep, ("GreaterOrEqual", index, starts)
    else:
        if mask.ndim == 4 and min(mask.shape[2:]) >= keys >= queries:
            mask = mask.sliced(2, keys - queries, queries).sliced(3, 0, keys)
        while mask.ndim < 4:
            mask = mask.unsqueezed(1)
        keep = "Greater", mask, Scalar.of(0, mask.dtype)
    return "Where", keep, 0.0, hidden


def _attend_padded(
    ctx: Context,
    q: View,
    k: View,
    v: View,
    mask: View | None,
    bias: View | None,
    hidden: float,
    scale: float,
    causal_offset: int | None,
    stage: Stage | None = None,
) -> list[View]:
    biases: list[Expression] = [_padding_bias(ctx, mask, q, k.shape[2], hidden)] if mask else []
    biases += [bias] if bias else []
    band = None if causal_offset is None or q.shape[2] == 1 else Band(causal_offset, right=0)
    out, *scores = attend_heads(
        ctx, q, k, v, scale=scale or None, biases=biases, band=band, stage=stage
    )
    return [merge_heads(ctx, out), *scores]


def _pack_projection(layer: Layer, constants: Mapping[int, Shape]) -> dict[int, Packing]:
    shape = constants.get(1, ())
    return {1: MatrixPanels()} if len(shape) == 2 and 0 not in shape else {}


@operator(
    "Attention",
    domain=MICROSOFT,
    types=FLOATS_AND_INDICES,
    pack=_pack_projection,
    check=_without(["past_present_share_buffer"]),
)
def projected_attention(
    ctx: Context,
    x: View,
    weights: View,
    bias: View | None = None,
    mask: View | None = None,
    past: View | None = None,
    attention_bias: View | None = None,
    past_length: View | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
) -> list[View]:
    if x.ndim != 3 or (past and (past.ndim != 5 or past.shape[0] != 2)):
        raise InputError(
            "its input must have rank 3, and its past be [2, batch, heads, past, size]"
        )
    own = Epilogue(ADD_BIAS, (bias,)) if bias else Epilogue()
    projected = product(ctx, x, weights, source_shape(weights), own, Epilogue())
    sizes = qkv_hidden_sizes or [projected.shape[-1] // 3] * 3
    q, k, v = (split_heads(ctx, t, num_heads) for t in split_into(ctx, projected, sizes, axis=2))
    start = past.shape[3] if past else 0
    if do_rotary:
        tables = _standard_tables(ctx, start, x.shape[1], rotary_embedding_dim or q.shape[3])
        q, k = (rotate(ctx, t, *tables, None, interleaved=False) for t in (q, k))
    present = []
    if past or ctx.output_count > 1:
        if k.shape != v.shape or (
            past and (*past.shape[1:3], x.shape[1], past.shape[4]) != k.shape
        ):
            raise InputError("its past, its keys and its values must have one size of head")
        present = [ctx.empty((2, *k.shape[:2], start + k.shape[2], k.shape[3]), k.dtype)]
        halves = [present[0].sliced(0, index, 1).permuted((1, 2, 3, 4)) for index in range(2)]
        if past:
            copy_into(ctx, past, present[0].sliced(3, 0, start))
        for new, half in zip((k, v), halves, strict=True):
            copy_into(ctx, new, half.sliced(2, start, new.shape[2]))
        k, v = halves
    offset = start if unidirectional else None
    results = _attend_padded(ctx, q, k, v, mask, attention_bias, mask_filter_value, scale, offset)
    return results + present


def _standard_tables(ctx: Context, start: int, length: int, size: int) -> tuple[View, View]:
    angles = np.outer(np.arange(start, start + length), 10000.0 ** (-np.arange(0, size, 2) / size))
    return ctx.upload(np.cos(angles).astype(FLOAT32)), ctx.upload(np.sin(angles).astype(FLOAT32))


@operator(
    "MultiHeadAttention", domain=MICROSOFT, types=FLOATS_AND_INDICES, check=_without([], [8, 9])
)
def multi_head_attention(
    ctx: Context,
    q: View,
    k: View | None = None,
    v: View | None = None,
    bias: View | None = None,
    mask: View | None = None,
    attention_bias: View | None = None,
    past_key: View | None = None,
    past_value: View | None = None,
    past_length: None = None,
    cache_indirection: None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    unidirectional: int = 0,
) -> list[View]:
    # Keys and values of rank 4 come from a cache, so their bias is already added.
    biased = 1 if k and k.ndim == 4 else 3
    if k is None:
        q, k, v = _unpack(q, 3)
    elif v is None:
        k, v = _unpack(k, 2)
    parts = [split_heads(ctx, x, num_heads) for x in (q, k, v)]
    if bias is not None:
        sizes = [x.shape[1] * x.shape[3] for x in parts]
        if bias.shape != (sum(sizes),):
            raise InputError(f"its bias must have {sum(sizes)} values")
        for index, x in enumerate(parts[:biased]):
            own = bias.sliced(0, sum(sizes[:index]), sizes[index])
            parts[index] = compute(ctx, ("Add", x, reshape(ctx, own, (x.shape[1], 1, x.shape[3]))))
    q = parts[0]
    if unidirectional and q.shape[2] not in (1, parts[1].shape[2]):
        raise UnsupportedError(
            "unidirectional does not say how to align queries with another number of new keys; "
            "give the earlier keys as past_key, or use a mask"
        )
    k, v = with_past(ctx, parts[1], parts[2], past_key, past_value)
    offset = k.shape[2] - parts[1].shape[2] if unidirectional else None
    stage = Stage.MASKED if ctx.output_count > 3 else None
    out, *scores = _attend_padded(
        ctx, q, k, v, mask, attention_bias, mask_filter_value, scale, offset, stage
    )
    return [out, k, v, *scores]


def _unpack(packed: View, count: int) -> list[View]:
    if packed.ndim != 5 or packed.shape[3] != count:
        raise InputError(f"a packed input must be [batch, length, heads, {count}, size]")
    return [packed.sliced(3, index, 1).permuted((0, 2, 1, 4)) for index in range(count)]


@operator(
    "GroupQueryAttention",
    domain=MICROSOFT,
    types=FLOATS_AND_INDICES,
    host=["total_length"],
    check=_without(["sliding_window_cache", "k_quant_type", "v_quant_type"], [12, 13, 16]),
)
def group_query_attention(
    ctx: Context,
    q: View,
    k: View | None,
    v: View | None,
    past_key: View | None,
    past_value: View | None,
    last_positions: View,
    total_length: Array,
    cos: View | None = None,
    sin: View | None = None,
    position_ids: View | None = None,
    attention_bias: View | None = None,
    head_sink: View | None = None,
    k_scale: None = None,
    v_scale: None = None,
    q_norm: View | None = None,
    k_norm: View | None = None,
    query_lengths: None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> list[View]:
    if k is None or v is None:
        packed = split_heads(ctx, q, num_heads + 2 * kv_num_heads)
        q = packed.sliced(1, 0, num_heads)
        k, v = (packed.sliced(1, num_heads + n * kv_num_heads, kv_num_heads) for n in range(2))
    q = _normalize_heads(
        ctx, split_heads(ctx, q, num_heads), q_norm, q_norm_epsilon or qk_norm_epsilon
    )
    k = _normalize_heads(
        ctx, split_heads(ctx, k, kv_num_heads), k_norm, k_norm_epsilon or qk_norm_epsilon
    )
    batch, _, queries, _ = q.shape
    if total_length.size != 1 or last_positions.size != batch or last_positions.dtype != INT32:
        raise InputError(f"it needs one total length, and {batch} int32 values in seqlens_k")
    total, last = int(total_length.item()), reshape(ctx, last_positions, (batch, 1))
    if total < k.shape[2]:
        raise InputError(f"the total length {total} is less than the {k.shape[2]} new keys")
    is_prompt = total == queries
    if do_rotary:
        if cos is None or sin is None:
            raise InputError("do_rotary needs the tables of cosines and sines")
        positions, first = _token_positions(ctx, position_ids, last, queries, is_prompt)
        turn: dict[str, Any] = {"interleaved": bool(rotary_interleaved), "first": first}
        with ctx.together():
            q, k = (rotate(ctx, x, cos, sin, positions, **turn) for x in (q, k))
    # A layer that shares another's cache has no new keys: its past already holds the prompt.
    starts_cache = is_prompt and k.shape[2] > 0
    caches = (past_key, k), (past_value, split_heads(ctx, v, kv_num_heads))
    with ctx.together():
        present = [_append(ctx, past, fresh, last, total, starts_cache) for past, fresh in caches]
    left = local_window_size - 1 if local_window_size > 0 else None
    band = Band(0, left, 0) if is_prompt else Band(1 - queries, left, 0, last)
    if attention_bias and attention_bias.ndim == 4 and attention_bias.shape[3] > total:
        attention_bias = attention_bias.sliced(3, 0, total)
    stage = Stage.MASKED if qk_output == 1 else Stage.PROBABILITIES
    out, *scores = attend_heads(
        ctx,
        q,
        present[0].sliced(2, 0, total),
        present[1].sliced(2, 0, total),
        scale=scale or None,
        masks=[]
        if causal
        else [("LessOrEqual", index_range(ctx, 0, total), per_batch(ctx, last, batch))],
        biases=[attention_bias] if attention_bias else [],
        band=band if causal else None,
        softcap=max(softcap, 0.0),
        sinks=head_sink or (ctx.upload(np.zeros(1, FLOAT32)) if smooth_softmax == 1 else None),
        stage=stage if ctx.output_count > 3 else None,
    )
    return [merge_heads(ctx, out), *present, *scores]


def _normalize_heads(ctx: Context, x: View, weight: View | None, epsilon: float) -> View:
    return normalize(ctx, x, weight, None, -1, epsilon, centered=False)[0] if weight else x


def _token_positions(
    ctx: Context, given: View | None, last: View, length: int, is_prompt: bool
) -> tuple[View, int | None]:
    """The `positions` and `first` of `rotate`."""
    if given is not None and given.size and is_prompt:
        # A first prompt counts on from its first position, and the others are not read.
        return given.restrided((), ()), 0
    if given is not None:
        return given, None
    return (index_range(ctx, 0, 1), 0) if is_prompt else (last, 1 - length)


def _append(
    ctx: Context, past: View | None, fresh: View, last: View, total: int, is_prompt: bool
) -> View:
    batch, heads, added, size = fresh.shape
    if past and (past.ndim != 4 or (*past.shape[:2], added, past.shape[3]) != fresh.shape):
        raise InputError(f"its past must be [{batch}, {heads}, length, {size}]")
    past_rows = past.shape[2] if past else 0
    rows = max(total, past_rows)
    # A shorter batch entry gets its new rows among the old ones, which counts as writing over them.
    is_state = past and past.data in ctx.growable and past.dtype == fresh.dtype and not is_prompt
    grown = past and is_state and ctx.may_overwrite(past) and ctx.grow(past, 2, rows)
    out, is_in_place = grown or (ctx.empty((batch, heads, rows, size), fresh.dtype), False)
    reads = {"fresh": fresh, **({"past": past} if past and past.size and not is_in_place else {})}
    written = (batch, heads, added + rows - past_rows if is_in_place else rows)
    lanes = 4 if size % 4 == 0 and all(x.has_vectors() for x in reads.values()) else 1
    params: dict[str, Param] = {
        "count": math.prod(written) * size // lanes,
        "shape": (*written, size // lanes),
        "integer_stride": last.strides[0],
        "added": added,
        "total": total,
        "past_rows": past_rows,
        "is_prompt": int(is_prompt),
    }
    for name, view in {**reads, "y": out}.items():
        params[f"{name}_strides"] = (*(s // lanes for s in view.strides[:3]), view.strides[3])
    ctx.dispatch(
        "attention/append",
        ceil_div(math.prod(written) * size // lanes, THREADS),
        {**reads, "integers": last},
        {"y": out},
        params,
        vectors=(*reads, "y") if lanes == 4 else (),
        fault="seqlens_k does not fit the cache. Check the attention mask against the past.",
        in_place=is_in_place,
    )
    return out


@operator(
    "RotaryEmbedding",
    domain=MICROSOFT,
    types=FLOATS_AND_INDICES,
    check=_without(["is_packed_batching"]),
)
def rotary_embedding(
    ctx: Context,
    x: View,
    positions: View,
    cos: View,
    sin: View,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> View:
    if x.ndim not in (3, 4) or cos.ndim != 2 or 2 * cos.shape[1] < max(rotary_embedding_dim, 1):
        raise InputError("its input must have rank 3 or 4, and its tables a column for each pair")
    if rotary_embedding_dim and cos.shape == sin.shape:
        cos, sin = (table.sliced(1, 0, rotary_embedding_dim // 2) for table in (cos, sin))
    heads = split_heads(ctx, x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    # A lone position is that of the first token.
    first = 0 if positions.ndim < 2 and positions.size == 1 else None
    out = rotate(ctx, heads, cos, sin, positions, interleaved=bool(interleaved), first=first)
    return merge_heads(ctx, out) if x.ndim == 3 else out


@operator(
    "MRotaryEmbedding",
    domain=MICROSOFT,
    types=FLOATS_AND_INDICES,
    check=only(is_packed_batching=[0], mrope_layout=[0, 1]),
)
def multimodal_rotary_embedding(
    ctx: Context,
    x: View,
    positions: View,
    cos: View,
    sin: View,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> View:
    heads = split_heads(ctx, x, num_heads)
    batch, _, length, size = heads.shape
    pairs = (rotary_embedding_dim or size) // 2
    if len(mrope_section) != 3 or min(mrope_section) < 0 or sum(mrope_section) != pairs:
        raise InputError(f"its mrope_section must be three sizes that add up to {pairs}")
    if positions.shape != (3, batch, length) or cos.shape[1:] != (pairs,):
        raise InputError(
            f"its positions need the shape {(3, batch, length)}, and its tables {pairs} columns"
        )
    sections = Sections(mrope_section, bool(mrope_layout), scale)
    out = rotate(ctx, heads, cos, sin, positions, interleaved=bool(interleaved), sections=sections)
    return merge_heads(ctx, out) if x.ndim == 3 else out
