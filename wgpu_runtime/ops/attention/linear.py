"""LinearAttention, whose function body would cost several dispatches for each token."""

from wgpu_runtime.dtypes import FLOAT32, FLOATS
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.attention.heads import merge_heads, split_heads
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.expression import cast, compute, compute_into
from wgpu_runtime.ops.elementwise.kernel import THREADS, fill, reshape
from wgpu_runtime.ops.norm.contrib import MICROSOFT
from wgpu_runtime.ops.registry import only, operator
from wgpu_runtime.ops.view import View
from wgpu_runtime.sizes import ceil_div

#: For each rule, whether it takes a decay, and whether it takes a rate `beta`.
_RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}
#: The loop iterations per thread in one dispatch, which sets how many tokens it takes.
_ROUNDS = 32768


@operator("LinearAttention", types=FLOATS)
def linear_attention(
    ctx: Context,
    q: View,
    k: View,
    v: View,
    past: View | None = None,
    decay: View | None = None,
    beta: View | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
) -> list[View]:
    if _RULES.get(update_rule) != (decay is not None, beta is not None):
        raise InputError(f"the update rule {update_rule!r} does not suit the decay and beta given")
    if any(x.ndim != 3 or x.shape[:2] != q.shape[:2] for x in (q, k, v, decay, beta) if x):
        raise InputError("its inputs must have rank 3, with one batch size and one length")
    heads = v_num_heads or kv_num_heads
    q, k = split_heads(ctx, q, q_num_heads), split_heads(ctx, k, kv_num_heads)
    reads = {"q": q, "k": k, "v": split_heads(ctx, v, heads)}
    (batch, _, length, size), width = k.shape, reads["v"].shape[3]
    group, repeats = q_num_heads // kv_num_heads, heads // kv_num_heads
    if q_num_heads % kv_num_heads or heads % kv_num_heads or min(group, repeats) > 1:
        raise InputError("its numbers of query, key and value heads do not suit each other")
    if q.shape[3] != size or not size or (past and past.shape != (batch, heads, size, width)):
        raise InputError("the sizes of its queries, keys and past state do not match")
    if decay:
        reads["decay"] = split_heads(ctx, decay, heads).broadcast((batch, heads, length, size))
    if beta:
        reads["beta"] = beta.permuted((0, 2, 1)).unsqueezed(3).broadcast((batch, heads, length, 1))
    state, dtype = ctx.empty((batch, heads, size, width), FLOAT32), (past or q).dtype
    if past:
        compute_into(ctx, ("Sum", past), state)
    else:
        fill(ctx, state, 0)
    y = ctx.empty((batch, heads * group, length, width), q.dtype, (0, 2, 1, 3))
    writes = {"state": state, "y": y}
    if ctx.output_count > 2:
        writes["states"] = ctx.empty((batch, length, *state.shape[1:]), dtype)
    params: dict[str, Param] = {
        "count": batch * heads * width,
        "shape": (batch, heads, width),
        "size": size,
        "length": length,
        "repeats": repeats,
        "scale": float(scale or size**-0.5),
        **{f"{name}_strides": view.strides for name, view in {**reads, "y": y}.items()},
    }
    ctx.check_rounds(2 * size + 3)
    tokens = ceil_div(_ROUNDS, 2 * size + 3)
    for start in range(0, length, tokens):
        stretch = {"start": start, "stop": min(start + tokens, length)}
        groups = ceil_div(batch * heads * width, THREADS)
        # For each token, the state is updated, and read by each query and by the delta rule.
        flops = 2 * state.size * (stretch["stop"] - start) * (1 + group + (beta is not None))
        ctx.dispatch(
            "attention/linear", groups, reads, writes, params | stretch, flops=flops, sharers=group
        )
    history = [writes["states"]] if "states" in writes else []
    return [merge_heads(ctx, y), compute(ctx, cast(state, dtype)), *history]


@operator("LinearAttention", domain=MICROSOFT, types=FLOATS, check=only(state_window=[0]))
def contrib_linear_attention(
    ctx: Context,
    q: View,
    k: View,
    v: View,
    past: View | None = None,
    decay: View | None = None,
    beta: View | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    state_window: int = 0,
) -> list[View]:
    """ONNX Runtime's form. `kv_num_heads` counts the states, and the keys may have fewer heads."""
    size = split_heads(ctx, q, q_num_heads).shape[3]
    key_heads = k.shape[2] // size if size and q.ndim == k.ndim == 3 else 0
    if min(key_heads, kv_num_heads) < 1:
        raise InputError("its inputs must have rank 3, with at least one head each")

    def repeated(x: View, heads: int) -> tuple[View, int]:
        """With a head for each state, if it has fewer."""
        if kv_num_heads % heads:
            return x, heads
        shape = *x.shape[:2], heads, kv_num_heads // heads, size
        each = split_heads(ctx, x, heads).permuted((0, 2, 1, 3)).unsqueezed(3).broadcast(shape)
        return reshape(ctx, each, (*x.shape[:2], kv_num_heads * size)), kv_num_heads

    if key_heads != q_num_heads:
        (q, q_num_heads), (k, key_heads) = repeated(q, q_num_heads), repeated(k, key_heads)
    return linear_attention(
        ctx,
        *(q, k, v, past, decay, beta),
        q_num_heads=q_num_heads,
        kv_num_heads=key_heads,
        v_num_heads=kv_num_heads,
        update_rule=update_rule,
        scale=scale,
    )
