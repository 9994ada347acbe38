"""Fused layers that read a packed quantised weight directly. compiler/quantization makes them."""

from typing import Any, NamedTuple

from wgpu_runtime.dtypes import DType, Shape
from wgpu_runtime.gpu import Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.conv.convolution import conv
from wgpu_runtime.ops.elementwise.epilogue import ADD_BIAS
from wgpu_runtime.ops.elementwise.formula import IDENTITY, Formula
from wgpu_runtime.ops.elementwise.kernel import THREADS, reshape
from wgpu_runtime.ops.index.gather import check_indices, out_of_range
from wgpu_runtime.ops.linalg.matmul import gemm, matmul
from wgpu_runtime.ops.quantization.encoding import Encoding, QuantizedPanels
from wgpu_runtime.ops.registry import FUSED, operator
from wgpu_runtime.ops.view import View, halves, pieces
from wgpu_runtime.sizes import ceil_div


class QuantizedWeight(NamedTuple):
    """Describes a packed constant: its encoding, and the shape and type that it decodes to."""

    encoding: Encoding
    shape: Shape
    dtype: DType
    #: For integer products, the largest L1 norm of a column, which bounds their sums.
    max_l1_norm: int = 0

    def over(self, words: View) -> QuantizedPanels:
        layout = words.data, words.dtype, words.shape, words.strides, words.offset
        return QuantizedPanels(*layout, self.shape, self.encoding)


_PRODUCTS = {"MatMul": matmul, "Gemm": gemm, "Conv": conv}


@operator("QuantizedProduct", domain=FUSED)
def quantized_product(
    ctx: Context,
    x: View,
    words: View,
    bias: View | None = None,
    *extras: View,
    kind: str,
    weight: QuantizedWeight,
    epilogue: Formula = IDENTITY,
    **attributes: Any,
) -> View:
    rest = (bias, *extras)
    if kind == "MatMul":
        # MatMulNBits has a bias.
        rest, epilogue = (rest, ADD_BIAS.then(epilogue)) if bias else (extras, epilogue)
    product: Any = _PRODUCTS[kind]
    return product(ctx, x, weight.over(words), *rest, epilogue=epilogue, **attributes)


@operator("QuantizedGather", domain=FUSED)
def quantized_gather(ctx: Context, words: View, indices: View, *, weight: QuantizedWeight) -> View:
    """An embedding lookup. Its rows are the panels' columns, so a tied output layer shares them."""
    check_indices(indices)
    length = weight.shape[1]
    out = ctx.empty((*indices.shape, length), weight.dtype)
    if out.size:
        whole = reshape(ctx, out, (indices.size, length)), reshape(ctx, indices, (indices.size,))
        for rows, positions in pieces(whole, ctx.target.max_span, 1):
            _gather(ctx, words, 0, positions, rows, weight)
    return out


def _gather(
    ctx: Context, panels: View, first: int, indices: View, out: View, weight: QuantizedWeight
) -> None:
    count, _, width = panels.shape
    if panels.span_bytes > ctx.target.max_span and count > 1:
        for start, part in halves(count):
            _gather(ctx, panels.sliced(0, start, part), first + start * width, indices, out, weight)
        return
    dim, length = weight.shape
    items = indices.size * ceil_div(length, 4)
    params: dict[str, Param] = {
        "count": items,
        "k": length,
        "b_width": width // 4,
        "panel_step": panels.strides[0] // 4,
        "index_stride": indices.strides[0],
        "dim": dim,
        "first": first,
        "entries": count * width,
    }
    ctx.dispatch(
        "quantization/gather",
        ceil_div(items, THREADS),
        {"b": panels, "indices": indices},
        {"y": out},
        params,
        vectors=["b"] + ["y"] * (length % 4 == 0),
        fault=out_of_range(dim),
        encoding=weight.encoding,
    )
