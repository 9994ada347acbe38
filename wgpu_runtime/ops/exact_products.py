"""The matrix product of float64 and of 32- and 64-bit integers, which float32 cannot hold."""

from collections.abc import Hashable, Mapping

from wgpu_runtime.dtypes import FLOAT64, INT32, INT64, UINT32, UINT64
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu.kernel import Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.formula import Formula, Input, Result, Step, compile_formula
from wgpu_runtime.ops.mapping import THREADS
from wgpu_runtime.ops.view import View
from wgpu_runtime.sizes import ceil_div

WIDE_INTEGERS = frozenset({INT32, UINT32, INT64, UINT64})
BEYOND_FLOAT32 = WIDE_INTEGERS | {FLOAT64}

_MULTIPLY_ADD = Formula(3, (Step("Mul", (Input(1), Input(2))), Step("Add", (Input(0), Result(0)))))
#: The rows and columns of one thread.
_TILE = 4


def multiply_exactly(
    ctx: Context,
    reads: Mapping[str, View],
    out: View,
    k: int,
    params: Mapping[str, Param],
    **constants: Hashable,
) -> None:
    """The operands, uniforms and constants are those that `gemm.multiply` gives its own kernel."""
    a, b = reads["a"].dtype, reads["b"].dtype
    if a != b:
        raise InputError(f"its inputs must have one type, and are {a} and {b}")
    ctx.check_rounds(k + _TILE * _TILE + 2)
    m, n = out.shape[-2:]
    tiles = ceil_div(n, _TILE), ceil_div(m, _TILE)
    count = out.size // (m * n) * tiles[0] * tiles[1]
    ctx.dispatch(
        "gemm/exact",
        ceil_div(count, THREADS),
        reads,
        {"y": out},
        {**params, "count": count, "tiles": tiles},
        vectors=(),
        fault=None,
        multiply_add=compile_formula(_MULTIPLY_ADD, (a,) * 3).code,
        **constants,
    )
