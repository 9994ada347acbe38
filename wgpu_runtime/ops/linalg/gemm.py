"""The matrix product behind MatMul, Gemm and Conv."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from wgpu_runtime.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32, Shape
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.epilogue import MAX_EPILOGUE_OPERANDS, unchanging
from wgpu_runtime.ops.elementwise.formula import IDENTITY, CompiledFormula, Formula, compile_formula
from wgpu_runtime.ops.elementwise.kernel import (
    THREADS,
    dispatch_formula,
    evaluate_into,
    lane_modes,
    vector_names,
)
from wgpu_runtime.ops.linalg.exact_products import BEYOND_FLOAT32, multiply_exactly
from wgpu_runtime.ops.linalg.panels import panel_shape
from wgpu_runtime.ops.linalg.tiles import Arithmetic, Tile, choose_tile
from wgpu_runtime.ops.quantization.encoding import Encoding, LeftCodes, QuantizedPanels
from wgpu_runtime.ops.reduce.kernel import widened
from wgpu_runtime.ops.view import Packed, View, halves, widest_axis
from wgpu_runtime.sizes import ceil_div, round_up

#: A thread adds a long sum in blocks of this many quads. In one pass, 60,000 like terms lose 5e-4.
_BLOCK = 64
#: The most quads of one pass. Models' layers with weights, where speed counts most, stay in one.
_ONE_PASS, _ONE_PASS_OF_WEIGHTS = 128, 2048
#: In int8 arithmetic, so many activations share a scale.
_RUN = 16


class LeftOperand(NamedTuple):
    """A product's left operand: its view, and the shaders/linalg/gemm/ file that reads its rows."""

    view: View
    template: str
    has_vectors: bool
    batch_strides: Shape
    params: Mapping[str, Param]


class OperandFormats(NamedTuple):
    """What the operands' views do not tell. Kept apart, as a slice of a `Packed` one is plain."""

    #: The right operand lies in panels, perhaps of codes.
    packed: bool
    encoding: Encoding | None = None
    #: Set if the left one has codes too.
    left_codes: LeftCodes | None = None
    #: Applied to each element of the left operand as it is read. It must map 0 to 0.
    prologue: Formula = IDENTITY
    #: The left operand's rows are a picture's pixels, whose number seldom changes between runs.
    has_pixel_rows: bool = False

    @classmethod
    def of(cls, b: View) -> "OperandFormats":
        if isinstance(b, QuantizedPanels):
            return cls(True, b.encoding, b.left_codes)
        return cls(isinstance(b, Packed))


def multiply_matrices(
    ctx: Context,
    a: View,
    b: View,
    formats: OperandFormats,
    out: View,
    epilogue: CompiledFormula,
    extras: Sequence[View],
) -> None:
    """`a` is [batch..., M, K]; `out` and `extras` are [batch..., M, N]. `b` is as in `multiply`."""
    if _is_too_deep(ctx, a, b) and not formats.encoding:
        _multiply_halves(ctx, a, b, formats, out, epilogue, extras)
        return
    large = [view for view in (a, out, *extras) if view.exceeds(ctx.target.max_span)]
    largest = max(large, key=lambda view: view.span_bytes, default=None)
    if largest and largest.shape[axis := widest_axis(largest, a.ndim - 1)] > 1:
        for start, count in halves(a.shape[axis]):
            rows, *results = (view.sliced(axis, start, count) for view in (a, out, *extras))
            right = b.sliced(axis, start, count) if axis < a.ndim - 2 else b
            multiply_matrices(ctx, rows, right, formats, results[0], epilogue, results[1:])
        return
    *batch_strides, row_stride, k_stride = a.strides
    has_vectors = a.shape[-1] % 4 == 0 and a.has_vectors()
    params = {"a_row": row_stride, "a_step": k_stride}
    left = LeftOperand(a, "rows_of_matrix", has_vectors, tuple(batch_strides), params)
    multiply(ctx, left, a.shape[-1], b, formats, out, epilogue, extras)


def multiply_by_weights(ctx: Context, m: int, n: int, k: int) -> None:
    """A layer's float32 product on operands of its own, for timing. The result is the last."""
    a, b, out = (ctx.empty(shape, FLOAT32) for shape in ((m, k), panel_shape(k, n), (m, n)))
    plain = compile_formula(IDENTITY, (FLOAT32,))
    multiply_matrices(ctx, a, b, OperandFormats(packed=True), out, plain, ())


def _is_too_deep(ctx: Context, a: View, b: View) -> bool:
    """Whether an operand exceeds a binding, and stretches over the most memory along K."""
    return any(
        x.exceeds(ctx.target.max_span) and widest_axis(x) == axis and a.shape[-1] >= 8
        for x, axis in ((a, a.ndim - 1), (b, b.ndim - 2))
    )


def _multiply_halves(
    ctx: Context,
    a: View,
    b: View,
    formats: OperandFormats,
    out: View,
    epilogue: CompiledFormula,
    extras: Sequence[View],
) -> None:
    """Cut K in two, and run the epilogue on the sum of the two products."""
    dtype = widened(a.dtype)
    plain, parts = compile_formula(IDENTITY, (dtype,)), []
    (*rows, n), step = out.shape, _columns_per_result(epilogue, extras)
    for start, count in halves(a.shape[-1]):
        parts.append(ctx.empty((*rows, n * step), dtype))
        left = a.sliced(a.ndim - 1, start, count)
        right = b.sliced(b.ndim - 2, start, round_up(count, 4) if formats.packed else count)
        multiply_matrices(ctx, left, right, formats, parts[-1], plain, ())
    evaluate_into(ctx, Formula.over("Add", 2), parts, parts[0])
    sums = (parts[0].sliced(len(rows), first, n, step) for first in range(step))
    dispatch_formula(ctx, epilogue, [*sums, *extras], out)


def _columns_per_result(epilogue: CompiledFormula, extras: Sequence[View]) -> int:
    return len(epilogue.code.input_types) - len(extras)


def multiply(
    ctx: Context,
    left: LeftOperand,
    k: int,
    b: View,
    formats: OperandFormats,
    out: View,
    epilogue: CompiledFormula,
    extras: Sequence[View],
) -> None:
    """Dispatch `left @ b`. `b` is [batch..., K, N], or packed [batch..., panels, K, width]."""
    *batch, m, n = out.shape
    rank, packed, step = len(batch), formats.packed, _columns_per_result(epilogue, extras)
    if b.exceeds(ctx.target.max_span):
        axis = widest_axis(b, rank + packed) if rank or packed else -1
        if 0 <= axis < rank and b.shape[axis] > 1 and b.strides[axis]:
            for start, count in halves(batch[axis]):
                skip = start * left.batch_strides[axis]
                part = left._replace(
                    view=left.view.restrided(left.view.shape, left.view.strides, skip)
                )
                right, *results = (view.sliced(axis, start, count) for view in (b, out, *extras))
                multiply(ctx, part, k, right, formats, results[0], epilogue, results[1:])
            return
        axis, width = (rank, b.shape[-1] // step) if packed else (rank + 1, 1)
        if b.shape[axis] > 1 and (packed or widest_axis(b) == axis):
            for start, count in halves(b.shape[axis]):
                columns = min(count * width, n - start * width)
                results = [view.sliced(rank + 1, start * width, columns) for view in (out, *extras)]
                right = b.sliced(axis, start, count)
                multiply(ctx, left, k, right, formats, results[0], epilogue, results[1:])
            return
    n *= step
    named = {f"x{index}": extra for index, extra in enumerate(extras, 1)}
    modes = lane_modes(named, lanes=4 // step)
    layout = "panels" if packed else _layout_of(b)
    params: dict[str, Param] = {
        "m": m,
        "n": n,
        "k": k,
        "b_steps": b.strides[rank:],
        "b_width": b.shape[-1] // 4,
        **left.params,
        **epilogue.params,
    }
    for name, view in {**named, "y": out}.items():
        params[f"{name}_row"], params[f"{name}_step"] = view.strides[rank:]
    if rank:
        params["batch"] = tuple(batch)
        params["a_batch"] = left.batch_strides
        for name, view in {**named, "b": b, "y": out}.items():
            params[f"{name}_batch"] = view.strides[:rank]
    reads = {"a": left.view, "b": b, **named}
    constants: dict[str, Hashable] = {"left": left.template, "right": layout, "modes": modes}
    if codes := formats.left_codes:
        reads |= {"zero": codes.zero} if codes.zero else {}
    elif left.view.dtype in BEYOND_FLOAT32 or b.dtype == FLOAT64:
        multiply_exactly(ctx, reads, out, k, epilogue, params, constants)
        return
    narrow = _narrow_arithmetic(ctx, left, b, formats, extras) if ctx.is_mixed else ""
    tile = choose_tile(
        ctx.target, math.prod(batch), m, n, k, bool(codes), narrow, formats.has_pixel_rows
    )
    # That tile may store a result twice.
    assert tile.loop != "stationary" or all(x.data is not out.data for x in extras)
    constants |= {"native_halves": True} if ctx.is_mixed else {}
    if tile.arithmetic == "int8":
        reads["a"], reads["a_scales"] = _quantize_rows(ctx, left.view, formats, tile)
    template = "linalg/gemm/gemm"
    run = math.gcd(formats.encoding.block, k, 32) if formats.encoding and not codes else 0
    if run >= 8 and m <= 4 and not rank and left.template == "rows_of_matrix" and left.has_vectors:
        slices = 1 if ctx.target.software and k <= 65536 else 16 if k <= 1024 else 32
        tile = Tile(1 if m == 1 else 4, 1, 8, 1, slices if m == 1 else min(slices, 16))
        template, constants["run"] = "quantization/few_rows", run
    if formats.prologue.instructions:
        prologue = compile_formula(formats.prologue, (FLOAT32,), "before")
        constants["prologue"] = prologue.code
        params |= prologue.params
    quads = ceil_div(k, (_RUN if tile.arithmetic == "int8" else 4) * tile.slices)
    is_long = quads > (_ONE_PASS_OF_WEIGHTS if packed else _ONE_PASS)
    block = _BLOCK if is_long and not codes else 0
    loop_ends = 3 * ceil_div(quads, block) if block else 0
    ctx.check_rounds(quads + loop_ends + 2 * tile.rows * tile.vectors + tile.slices)
    params["tiles"] = ceil_div(n, tile.width), ceil_div(m, tile.height)
    vectors = vector_names(modes) + ["a"] * left.has_vectors + ["b"] * (layout != "strided")
    ctx.dispatch(
        template,
        math.prod(batch) * tile.groups(m, n),
        reads,
        {"y": out},
        params,
        vectors=vectors + ["y"] * (step == 1 and n % 4 == 0 and out.has_vectors()),
        fault=None,
        flops=2 * out.size * step * k * (4 if codes else 1),
        formula=epilogue.code,
        columns_per_result=step,
        tile=tile,
        block=block,
        unchanging=unchanging(named, slice(rank, rank + 1)),
        encoding=formats.encoding,
        left_codes=codes and codes.dtype.name,
        **constants,
    )


def _narrow_arithmetic(
    ctx: Context, left: LeftOperand, b: View, formats: OperandFormats, extras: Sequence[View]
) -> Arithmetic:
    """What `precision="mixed"` allows for these operands."""
    a, encoding = left.view, formats.encoding
    if ctx.target.float16 and a.dtype == b.dtype == FLOAT16:
        return "float16"
    # With a zero point of its own, an 8-bit code would need nine bits.
    if not encoding or formats.left_codes or (encoding.bits == 8 and encoding.has_zeros):
        return ""
    is_matrix = left.template == "rows_of_matrix" and left.has_vectors and a.ndim == 2
    is_in_runs = math.gcd(a.shape[-1], encoding.block) % _RUN == 0
    has_room = len(extras) <= MAX_EPILOGUE_OPERANDS and a.size <= ctx.target.max_span
    return "int8" if is_matrix and is_in_runs and has_room and a.shape[0] > 4 else ""


def _quantize_rows(ctx: Context, a: View, formats: OperandFormats, tile: Tile) -> tuple[View, View]:
    """Words of int8 codes, and a scale for each run. The tuner times it with its `tile`."""
    m, runs = a.shape[0], a.shape[1] // _RUN
    codes, scales = ctx.empty((m, runs, _RUN // 4), INT32), ctx.empty((m, runs), FLOAT32)
    ctx.dispatch(
        "quantization/runs",
        ceil_div(scales.size, THREADS),
        {"x": a},
        {"y": codes, "scales": scales},
        {"count": scales.size, "runs": runs, "x_row": a.strides[0] // 4},
        vectors=("x", "y"),
        flops=0,
        encoding=formats.encoding,
        tile=tile,
    )
    return codes, scales


def _layout_of(b: View) -> str:
    if b.shape[-1] % 4 == 0 and b.has_vectors(-1):
        return "rows"
    return "columns" if b.shape[-2] % 4 == 0 and b.has_vectors(-2) else "strided"
