"""MatMul and Gemm."""

from collections.abc import Mapping, Sequence

from wgpu_runtime.dtypes import FLOAT32, FLOAT64, FLOATS, DType, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import Layer, Packing
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.casts import cast_formula
from wgpu_runtime.ops.elementwise.epilogue import ADD_BIAS, Epilogue
from wgpu_runtime.ops.elementwise.formula import (
    IDENTITY,
    Formula,
    Input,
    Instruction,
    Intermediate,
    Scalar,
)
from wgpu_runtime.ops.elementwise.kernel import copy, evaluate
from wgpu_runtime.ops.linalg.exact_products import BEYOND_FLOAT32, WIDE_INTEGERS
from wgpu_runtime.ops.linalg.gemm import OperandFormats, multiply_matrices
from wgpu_runtime.ops.linalg.panels import MatrixPanels
from wgpu_runtime.ops.reals import NO_FLOAT64, require_float64
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import Packed, View, broadcast_shapes, coalesce


def _pack_weight(layer: Layer, constants: Mapping[int, Shape]) -> dict[int, Packing]:
    shape = constants.get(1, ())
    transposed = bool(layer.attributes.get("transB"))
    return {1: MatrixPanels(transposed)} if len(shape) == 2 and 0 not in shape else {}


def product(ctx: Context, a: View, b: View, b_shape: Shape, own: Epilogue, fused: Epilogue) -> View:
    """NumPy's `a @ b`, then the operator's `own` epilogue, then what was `fused` into it."""
    if not a.ndim or not b_shape or a.shape[-1] != b_shape[-2 if len(b_shape) > 1 else 0]:
        raise InputError(f"the shapes {a.shape} and {b_shape} cannot be multiplied")
    batch = broadcast_shapes(a.shape[:-2], b_shape[:-2])
    m, n = a.shape[-2:-1], (b_shape[-1] // fused.columns_per_result,) if len(b_shape) > 1 else ()
    shape = (*batch, *m, *n)
    epilogue, rest = own.split(fused, shape, a.dtype)
    compiled = epilogue.compile(a.dtype)
    order = None if ctx.prefers_dense else _order_of_heads(shape, b, *epilogue.operands)
    out = ctx.empty(shape, compiled.dtype, order)
    if not out.size:
        return rest.finish(ctx, out)
    results = [view.broadcast(shape) for view in (out, *epilogue.operands)]
    if not m:
        a, results = a.unsqueezed(0), [view.unsqueezed(len(batch)) for view in results]
    if not n:
        b, results = b.unsqueezed(1), [view.unsqueezed(view.ndim) for view in results]
    formats = OperandFormats.of(b)
    if (
        not formats.packed
        and b.restrided(b.shape[-2:], b.strides[-2:]).span_bytes > ctx.target.max_span
    ):
        # A matrix is cut by columns, so they must lie one after another.
        by_columns = (*range(b.ndim - 2), b.ndim - 1, b.ndim - 2)
        b = b if b.has_order(by_columns) else copy(ctx, b, by_columns)
    matrix = b.shape[-3:] if formats.packed else b.shape[-2:]
    # To B, the rows of A are one more batch axis. Where B is the same for all, they merge.
    leading = results[0].shape[:-1]
    b = b.broadcast((*batch, *matrix)).unsqueezed(len(batch)).broadcast((*leading, *matrix))
    a, b, *results = coalesce([a.broadcast((*leading, a.shape[-1])), b, *results], len(leading))
    rows = a.ndim - 2
    if b.strides[rows] and a.shape[rows] > 1:
        rows += 1
        a, *results = (view.unsqueezed(rows) for view in (a, *results))
    else:
        b = b.permuted([axis for axis in range(b.ndim) if axis != rows])
    multiply_matrices(ctx, a, b, formats, results[0], compiled, results[1:])
    return rest.finish(ctx, out)


def _order_of_heads(shape: Shape, *operands: View) -> Shape | None:
    """Heads that lie side by side in an operand do so in the result: merging them is then free."""
    for x in operands if len(shape) == 4 else ():
        if x.ndim == 4 and x.shape[1::2] == shape[1::2] and x.strides[1::2] == (shape[3], 1):
            return 0, 2, 1, 3
    return None


def source_shape(weight: View) -> Shape:
    return weight.source_shape if isinstance(weight, Packed) else weight.shape


@operator("MatMul", types=FLOATS | WIDE_INTEGERS, float64=True, pack=_pack_weight)
def matmul(ctx: Context, a: View, b: View, *extras: View, epilogue: Formula = IDENTITY) -> View:
    return product(ctx, a, b, source_shape(b), Epilogue(), Epilogue(epilogue, extras))


def _are_whole(*factors: float) -> bool:
    return all(float(factor).is_integer() and abs(factor) < 1 << 31 for factor in factors)


def _scales_in_float64(layer: Layer, types: Sequence[DType | None]) -> str | None:
    factors = (layer.attributes.get(name, 1.0) for name in ("alpha", "beta"))
    return NO_FLOAT64 if types[0] in WIDE_INTEGERS and not _are_whole(*factors) else None


@operator(
    "Gemm", types=FLOATS | WIDE_INTEGERS, float64=True, check=_scales_in_float64, pack=_pack_weight
)
def gemm(
    ctx: Context,
    a: View,
    b: View,
    c: View | None = None,
    *extras: View,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    epilogue: Formula = IDENTITY,
) -> View:
    b_shape = source_shape(b)[:: -1 if transB else 1]
    if len(b_shape) != 2:
        raise InputError("its second input must be a matrix")
    a = a.transposed() if transA and a.ndim > 1 else a
    b = b.transposed() if transB and not isinstance(b, Packed) else b
    own, factor_type = Epilogue(), a.dtype if a.dtype in BEYOND_FLOAT32 else FLOAT32
    is_fractional = a.dtype in WIDE_INTEGERS and not _are_whole(alpha, beta)
    if is_fractional:
        require_float64(ctx, FLOAT64)
        own, factor_type = Epilogue(cast_formula(FLOAT64)), FLOAT64
        c = c and evaluate(ctx, cast_formula(FLOAT64), c)
    if alpha != 1:
        own = own.then(Formula.of("Mul", Input(0), Scalar.of(alpha, factor_type)))
    if c is not None and beta != 0:
        scale = Instruction("Mul", (Input(1), Scalar.of(beta, factor_type)))
        add_scaled = Formula(2, (scale, Instruction("Add", (Input(0), Intermediate(0)))))
        own = own.then(ADD_BIAS if beta == 1 else add_scaled, [c])
    own = own.then(cast_formula(a.dtype)) if is_fractional else own
    return product(ctx, a, b, b_shape, own, Epilogue(epilogue, extras))
