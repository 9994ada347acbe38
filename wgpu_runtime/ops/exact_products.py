"""MatMul and Gemm of float64 and of 32- and 64-bit integers, which float32 cannot hold."""

import math
from collections.abc import Sequence

from wgpu_runtime.dtypes import INT32, INT64, UINT32, UINT64, DType, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu.kernel import Param
from wgpu_runtime.graph.layer import Layer
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.formula import Formula, Input, Result, Step, compile_formula
from wgpu_runtime.ops.mapping import THREADS, reshape
from wgpu_runtime.ops.view import Packed, View, pieces
from wgpu_runtime.sizes import ceil_div

WIDE_INTEGERS = frozenset({INT32, UINT32, INT64, UINT64})

_MULTIPLY_ADD = Formula(3, (Step("Mul", (Input(1), Input(2))), Step("Add", (Input(0), Result(0)))))


def fractional_factor(layer: Layer, types: Sequence[DType | None]) -> str | None:
    factors = (layer.attributes.get(name, 1.0) for name in ("alpha", "beta"))
    is_whole = all(factor.is_integer() and abs(factor) < 1 << 31 for factor in factors)
    is_integer = types[0] in WIDE_INTEGERS
    return "no shader scales integers by a fraction" if is_integer and not is_whole else None


def multiply_exactly(ctx: Context, a: View, b: View, b_shape: Shape, batch: Shape) -> View:
    """NumPy's `a @ b`, as [batch..., M, N] even where a factor is a vector."""
    if isinstance(b, Packed):
        count, depth, width = b.shape
        b = reshape(ctx, b.permuted((1, 0, 2)), (depth, count * width))
        b = b.restrided(b_shape, b.strides)
    a, b = a.unsqueezed(0) if a.ndim == 1 else a, b.unsqueezed(1) if b.ndim == 1 else b
    out = ctx.empty((*batch, a.shape[-2], b.shape[-1]), a.dtype)
    if out.size:
        a, b = (x.broadcast((*batch, *x.shape[-2:])) for x in (a, b))
        _multiply(ctx, a, b, out)
    return out


def _multiply(ctx: Context, a: View, b: View, out: View) -> None:
    if a.dtype != b.dtype:
        raise InputError(f"its inputs must have one type, and are {a.dtype} and {b.dtype}")
    ctx.check_rounds(a.shape[-1])
    code = compile_formula(_MULTIPLY_ADD, (a.dtype,) * 3).code
    # With the axes (batch..., M, N, K) in common, all three can be cut together.
    rank = out.ndim
    shape = (*out.shape, a.shape[-1])
    factors = (
        a.unsqueezed(rank - 1).broadcast(shape),
        b.transposed().unsqueezed(rank - 2).broadcast(shape),
    )
    for left, right, part in pieces([*factors, out], ctx.target.max_span, rank):
        *batch, m, n = part.shape
        tiles = ceil_div(m, 4), ceil_div(n, 4)
        count = math.prod((*batch, *tiles))
        params: dict[str, Param] = {
            "count": count,
            "m": m,
            "n": n,
            "k": shape[-1],
            "tiles": tiles,
            "batch": (1, *batch),
            "a_steps": (left.strides[-3], left.strides[-1]),
            "b_steps": (right.strides[-1], right.strides[-2]),
            "y_steps": part.strides[-2:],
        }
        for name, view in {"a": left, "b": right, "y": part}.items():
            params[f"{name}_batch"] = (0, *view.strides[: rank - 2])
        reads, groups = {"a": left, "b": right}, ceil_div(count, THREADS)
        ctx.dispatch("gemm/exact", groups, reads, {"y": part}, params, formula=code)
