"""Fused layers that read a packed quantised weight directly. compiler/quantization makes them."""

from typing import Any, NamedTuple

from wgpu_runtime.dtypes import DType, Shape
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.conv.convolution import conv
from wgpu_runtime.ops.elementwise.epilogue import ADD_BIAS
from wgpu_runtime.ops.elementwise.formula import IDENTITY, Formula
from wgpu_runtime.ops.index.gather import gather_columns
from wgpu_runtime.ops.linalg.matmul import gemm, matmul
from wgpu_runtime.ops.quantization.encoding import Encoding, QuantizedPanels
from wgpu_runtime.ops.registry import FUSED, operator
from wgpu_runtime.ops.view import View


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
    return gather_columns(ctx, words, indices, weight.shape, weight.dtype, weight.encoding)
