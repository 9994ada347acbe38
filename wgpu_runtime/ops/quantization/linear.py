"""QuantizeLinear and DequantizeLinear, per tensor, per axis and in blocks, and the dynamic kind."""

from collections.abc import Hashable, Sequence

from wgpu_runtime.dtypes import FLOAT32, FLOAT64, FLOATS, STORABLE, UINT8, DType
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.formula import Formula, Input, compile_formula
from wgpu_runtime.ops.elementwise.generate import element_type
from wgpu_runtime.ops.elementwise.kernel import evaluate, evaluate_into, reshape
from wgpu_runtime.ops.norm.contrib import MICROSOFT
from wgpu_runtime.ops.quantization import rules  # noqa: F401 (fills the table of rules)
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View, normalize_axis, pieces
from wgpu_runtime.sizes import ceil_div

_TYPES = STORABLE - {FLOAT64}
#: A workgroup of dynamic.wgsl finds the range of this many elements, or quantises that many.
_RANGE_ELEMENTS, _CODE_ELEMENTS = 1 << 14, 1 << 13
#: Up to this size, reading all of x in each workgroup costs less than a dispatch of its own.
_DIRECT_ELEMENTS = 1 << 16


def named_type(element: int, default: DType) -> DType:
    """The type that an ONNX element type number names, or `default` for 0."""
    return element_type(element or None, default)


def single_op(op_type: str, *inputs: View | None, **attributes: Hashable) -> Formula:
    """A formula of one operator over `inputs`, of which the last ones may be None."""
    count = sum(x is not None for x in inputs)
    return Formula.of(op_type, *map(Input, range(count)), **attributes)


def along(parameter: View, shape: Sequence[int], axis: int) -> View:
    """A per-tensor or per-axis scale or zero point, reshaped to broadcast to `shape`."""
    if parameter.size == 1:
        return parameter.restrided((), ())
    axis = normalize_axis(axis, len(shape))
    if parameter.shape != (shape[axis],):
        raise InputError(
            f"a scale or zero point must have one value, or {shape[axis]} for the axis {axis}, "
            f"and one has the shape {parameter.shape}"
        )
    ones = len(shape) - axis - 1
    return parameter.restrided((shape[axis], *[1] * ones), (*parameter.strides, *[0] * ones))


def scaled(
    ctx: Context,
    formula: Formula,
    dtype: DType,
    x: View,
    given: Sequence[View | None],
    axis: int,
    block: int,
) -> View:
    """Evaluate `formula` on `x` and its scale and zero point: per tensor, per axis or in blocks."""
    parameters = [view for view in given if view is not None]
    if not block or all(view.size == 1 for view in parameters):
        return evaluate(ctx, formula, x, *(along(view, x.shape, axis) for view in parameters))
    axis = normalize_axis(axis, x.ndim)
    length = x.shape[axis]
    shape = (*x.shape[:axis], ceil_div(length, block), *x.shape[axis + 1 :])
    if block < 0 or any(view.shape != shape for view in parameters):
        raise InputError(f"blocks of {block} need scales and zero points of the shape {shape}")
    out = ctx.empty(x.shape, dtype)
    for first, count, size in ((0, length // block, block), (length // block, 1, length % block)):
        source, target = (_blocks(view, axis, first * block, count, size) for view in (x, out))
        own = (view.sliced(axis, first, count).unsqueezed(axis + 1) for view in parameters)
        evaluate_into(ctx, formula, [source, *own], target)
    return out


def _blocks(x: View, axis: int, start: int, count: int, size: int) -> View:
    stride = x.strides[axis]
    shape = (*x.shape[:axis], count, size, *x.shape[axis + 1 :])
    return x.restrided(shape, (*x.strides[:axis], stride * size, *x.strides[axis:]), start * stride)


def _unstorable_result(layer: Layer, types: Sequence[DType | None]) -> str | None:
    dtype = named_type(layer.attributes.get("output_dtype", 0), UINT8)
    return None if dtype in _TYPES else f"no shader makes {dtype} here"


@operator("QuantizeLinear", domain=MICROSOFT, types=_TYPES, check=_unstorable_result)
@operator("QuantizeLinear", types=_TYPES, check=_unstorable_result)
def quantize_linear(
    ctx: Context,
    x: View,
    scale: View,
    zero: View | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> View:
    dtype = named_type(output_dtype, zero.dtype if zero else UINT8)
    if zero and zero.dtype != dtype:
        raise InputError(f"its output_dtype {dtype} is not the type of its zero point")
    divided_in = named_type(precision, scale.dtype if scale.dtype in FLOATS else FLOAT32)
    formula = single_op(
        "Quantize", x, scale, zero, to=dtype, precision=divided_in, saturate=saturate
    )
    return scaled(ctx, formula, dtype, x, (scale, zero), axis, block_size)


@operator("DequantizeLinear", domain=MICROSOFT, types=_TYPES)
@operator("DequantizeLinear", types=_TYPES)
def dequantize_linear(
    ctx: Context,
    x: View,
    scale: View,
    zero: View | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> View:
    dtype = named_type(output_dtype, scale.dtype if scale.dtype in FLOATS else FLOAT32)
    formula = single_op("Dequantize", x, scale, zero, to=dtype)
    return scaled(ctx, formula, dtype, x, (scale, zero), axis, block_size)


@operator("DynamicQuantizeLinear", types={FLOAT32})
def dynamic_quantize_linear(ctx: Context, x: View) -> list[View]:
    """Each workgroup that quantises finds the range for itself: in x, or in its parts' ranges."""
    order = range(x.ndim) if ctx.prefers_dense else x.memory_order()
    out, scale, zero = (
        ctx.empty(x.shape, UINT8, order),
        ctx.empty((), FLOAT32),
        ctx.empty((), UINT8),
    )
    flat, codes = (reshape(ctx, view.permuted(order), (x.size,)) for view in (x, out))
    ends, limit = flat, ctx.target.max_span
    while (
        ends.size > (_DIRECT_ELEMENTS if ends is flat else _RANGE_ELEMENTS)
        or ends.span_bytes > limit
    ):
        parts = [part for (part,) in pieces([ends], limit)]
        counts = [ceil_div(part.size, _RANGE_ELEMENTS) for part in parts]
        ends = ctx.empty((2 * sum(counts),), FLOAT32)
        for index, (part, count) in enumerate(zip(parts, counts, strict=True)):
            found = ends.sliced(0, 2 * sum(counts[:index]), 2 * count)
            _in_shares(ctx, count, {"ends": part}, {"ranges": found})
    for part, target in pieces([flat, codes], limit):
        # On a software adapter, workgroups take turns, so each search for the range adds time.
        groups = 2 if ctx.target.software and ends is flat else ceil_div(part.size, _CODE_ELEMENTS)
        results = {"y": target, "scale": scale, "zero": zero}
        _in_shares(ctx, max(groups, 1), {"ends": ends, "x": part}, results)
    return [out, scale, zero]


def _in_shares(ctx: Context, groups: int, reads: dict[str, View], writes: dict[str, View]) -> None:
    rows = {name: x for name, x in (reads | writes).items() if name in ("ends", "x", "y")}
    lanes = 4 if all(x.size % 4 == 0 and x.has_vectors() for x in rows.values()) else 1
    params = {f"{name}_count": x.size // lanes for name, x in reads.items()}
    params |= {f"{name}_step": x.strides[0] for name, x in reads.items()}
    formula = compile_formula(Formula.over("Quantize", 3, to=UINT8), (FLOAT32, FLOAT32, UINT8))
    ctx.dispatch(
        "quantization/dynamic",
        groups,
        reads,
        writes,
        {**params, **formula.params},
        vectors=rows if lanes == 4 else (),
        formula=formula.code,
        threads=8 if ctx.target.software else 256,
    )
