"""Fused layers that read a packed quantised weight directly. compiler/quantization makes them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from wgpu_runtime.dtypes import DType, Shape
from wgpu_runtime.graph import Layer, Packing
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.conv.convolution import conv
from wgpu_runtime.ops.elementwise.epilogue import ADD_BIAS
from wgpu_runtime.ops.elementwise.formula import IDENTITY, Formula
from wgpu_runtime.ops.index.gather import gather_columns
from wgpu_runtime.ops.linalg.matmul import gemm, matmul
from wgpu_runtime.ops.linalg.panels import FilterPanels, MatrixPanels
from wgpu_runtime.ops.quantization.encoding import Encoding, QuantizedPanels
from wgpu_runtime.ops.registry import FUSED, Packer, operator
from wgpu_runtime.ops.view import Packed, View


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


def pack_codes(at: int) -> Packer:
    """For a layer whose input `at` may be a `weight`, with a row of words for each column."""

    def pack(layer: Layer, constants: Mapping[int, Shape]) -> dict[int, Packing]:
        if (weight := layer.attributes.get("weight")) is None:
            return {}
        groups = layer.attributes.get("group", 1)
        return {at: FilterPanels(groups) if len(weight.shape) > 2 else MatrixPanels(True)}

    return pack


_PRODUCTS = {"MatMul": matmul, "Gemm": gemm, "Conv": conv}


@operator("QuantizedProduct", domain=FUSED, pack=pack_codes(1))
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


@operator("QuantizedGather", domain=FUSED, pack=pack_codes(0))
def quantized_gather(
    ctx: Context, words: Packed, indices: View, *, weight: QuantizedWeight
) -> View:
    shape = words.source_shape[0], weight.shape[1]
    return gather_columns(ctx, words, indices, shape, weight.dtype, weight.encoding)
