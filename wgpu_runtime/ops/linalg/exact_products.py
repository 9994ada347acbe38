"""The matrix product of float64 and of 32- and 64-bit integers, which float32 cannot hold."""

import math
from collections.abc import Hashable, Mapping

from wgpu_runtime.dtypes import FLOAT64, INT32, INT64, UINT32, UINT64
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.formula import (
    IDENTITY,
    CompiledFormula,
    Formula,
    Term,
    Writer,
    compile_formula,
)
from wgpu_runtime.ops.elementwise.kernel import THREADS, dispatch_formula
from wgpu_runtime.ops.reduce.kernel import Reduction, reduce
from wgpu_runtime.ops.view import View
from wgpu_runtime.sizes import ceil_div

WIDE_INTEGERS = frozenset({INT32, UINT32, INT64, UINT64})
BEYOND_FLOAT32 = WIDE_INTEGERS | {FLOAT64}

#: The rows and columns of one thread.
_TILE = 4
#: Split-K: add slices until there are this many threads, while each slice stays long enough.
_ENOUGH_THREADS = 16384
_SHORTEST_SLICE = 512
_LONGEST_SLICE = 32768


def _multiply_add(writer: Writer, total: Term, a: Term, b: Term) -> Term:
    return writer.apply("Add", total, writer.apply("Mul", a, b))


def multiply_exactly(
    ctx: Context,
    reads: Mapping[str, View],
    out: View,
    k: int,
    epilogue: CompiledFormula,
    params: Mapping[str, Param],
    constants: Mapping[str, Hashable],
) -> None:
    """Dispatch the exact kernel, with the arguments that `gemm.multiply` prepared for its own."""
    a, b, *extras = reads.values()
    if a.dtype != b.dtype:
        raise InputError(f"its inputs must have one type, and are {a.dtype} and {b.dtype}")
    *batch, m, n = out.shape
    tiles = ceil_div(n, _TILE), ceil_div(m, _TILE)
    threads = math.prod((*batch, *tiles))
    slices = max(min(_ENOUGH_THREADS // threads, k // _SHORTEST_SLICE), ceil_div(k, _LONGEST_SLICE))
    slices = max(min(slices, ctx.target.max_span // (out.size * a.dtype.itemsize)), 1)
    ctx.check_rounds(ceil_div(k, slices) + _TILE * _TILE + 2)
    target, formula = out, epilogue
    if slices > 1:
        target = ctx.empty((slices, *out.shape), a.dtype)
        formula = compile_formula(IDENTITY, (a.dtype,))
        reads, constants = {"a": a, "b": b}, {**constants, "modes": ()}
        params = {**params, "y_batch": target.strides[1:-2], "y_row": n, "y_step": 1}
    slicing = {"threads": threads, "slice": ceil_div(k, slices), "y_slice": out.size}
    ctx.dispatch(
        "linalg/gemm/exact",
        ceil_div(slices * threads, THREADS),
        reads,
        {"y": target},
        {**params, **slicing, "count": slices * threads, "tiles": tiles},
        vectors=(),
        fault=None,
        flops=2 * out.size * k,
        multiply_add=compile_formula(Formula.over(_multiply_add, 3), (a.dtype,) * 3).code,
        formula=formula.code,
        **constants,
    )
    if slices > 1:
        dispatch_formula(
            ctx, epilogue, [reduce(ctx, Reduction("Add"), target, [0], False), *extras], out
        )
