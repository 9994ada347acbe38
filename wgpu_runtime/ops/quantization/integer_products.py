"""Exact products and convolutions of 8-bit codes.

With a symmetric constant weight they are packed dot products. The float kernels sum the rest, as
float32 adds whole numbers without error up to 2^24. Where a sum could pass that, the left factor is
split into digits small enough that none can, and their products are added as int32.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx

from wgpu_runtime.dtypes import FLOAT32, FLOATS, INT8, INT32, SMALL_FLOATS, UINT8, UINT32
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.conv.convolution import conv, is_depthwise
from wgpu_runtime.ops.conv.windows import channels_last
from wgpu_runtime.ops.elementwise.epilogue import ADD_BIAS, Epilogue
from wgpu_runtime.ops.elementwise.formula import (
    IDENTITY,
    Formula,
    Input,
    Instruction,
    Intermediate,
    Scalar,
)
from wgpu_runtime.ops.elementwise.kernel import copy, evaluate, evaluate_into
from wgpu_runtime.ops.linalg.matmul import matmul
from wgpu_runtime.ops.norm.contrib import MICROSOFT
from wgpu_runtime.ops.quantization.encoding import LeftCodes
from wgpu_runtime.ops.quantization.linear import along, dynamic_quantize_linear, single_op
from wgpu_runtime.ops.quantization.quantized_weight import QuantizedWeight, pack_codes
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View, dense_strides

#: uint32 is for a packed `QuantizedWeight`, which the compiler puts in a constant's place.
_TYPES = FLOATS | {INT8, UINT8, INT32, UINT32}
_EXACT_UP_TO = 1 << 24
_TO_INT32 = Formula.of("Cast", Input(0), to=onnx.TensorProto.INT32)


def _check_codes(x: View, zero: View | None) -> None:
    if x.dtype not in (INT8, UINT8) or (zero and zero.dtype != x.dtype):
        raise InputError("each factor must be int8 or uint8, with a zero point of its type")


def _in_words(
    ctx: Context, x: View, zero: View | None, axis: int, w: View, weight: QuantizedWeight | None
) -> tuple[View, View] | None:
    """Both factors with four codes to an element along `axis` of x, if packed products apply."""
    _check_codes(x, zero)
    if not (weight and weight.encoding.has_sums and x.size and x.ndim) or (zero and zero.size != 1):
        return None
    axis, depth = axis % x.ndim, 0 if len(weight.shape) == 2 else 1
    if x.shape[axis] % weight.shape[depth]:
        return None
    order = [*(other for other in range(x.ndim) if other != axis), axis]
    x = x if x.has_order(order) and x.offset % 16 == 0 else copy(ctx, x, order)
    shape, quarter = (
        (*dims[:at], dims[at] // 4, *dims[at + 1 :])
        for dims, at in ((x.shape, axis), (weight.shape, depth))
    )
    words = View(x.data, INT32, shape, dense_strides(shape, order), x.offset // 4)
    panels = weight._replace(shape=quarter).over(w)
    return words, dataclasses.replace(panels, left_codes=LeftCodes(x.dtype, zero))


def _centered(
    ctx: Context, x: View, zero: View | None, order: Sequence[int] | None, then: Formula = IDENTITY
) -> View:
    _check_codes(x, zero)
    out = ctx.empty(x.shape, FLOAT32, order)
    evaluate_into(ctx, single_op("Center", x, zero).then(then), [x, zero] if zero else [x], out)
    return out


def _exactly(
    ctx: Context,
    multiply: Callable[..., View],
    center: Callable[[Formula], View],
    max_l1_norm: int,
    after: Epilogue,
) -> View:
    """The exact int32 product, followed by the epilogue `after`.

    `max_l1_norm` bounds the sum of magnitudes in any column of the right operand.
    """
    bits = next((n for n in (8, 4, 2, 1) if ((1 << n) - 1) * max_l1_norm <= _EXACT_UP_TO), None)
    if bits is None:
        raise UnsupportedError(
            f"its sums are too long to be exact: at most {_EXACT_UP_TO // 255:,} terms always are. "
            "Split the product, or use floats"
        )
    if bits == 8:
        formula, operands = Epilogue(_TO_INT32).then(*after)
        return multiply(center(IDENTITY), *operands, epilogue=formula)
    shifts = range(8 - bits, -1, -bits)
    digits = (Formula.of("Digit", Input(0), shift=shift, bits=bits) for shift in shifts)
    total = multiply(center(next(digits)), epilogue=_TO_INT32)
    carry = Instruction("Mul", (Input(1), Scalar.of(1 << bits, INT32)))
    horner = _TO_INT32.then(Formula(2, (carry, Instruction("Add", (Input(0), Intermediate(0))))))
    for digit in digits:
        total = evaluate(ctx, horner, multiply(center(digit)), total, in_place=True)
    return after.finish(ctx, total)


def _by_row(parameter: View) -> View:
    """A left operand's scale or zero point, shaped to broadcast over [..., M, K]."""
    return (
        parameter.unsqueezed(1)
        if parameter.ndim == 1 and parameter.size > 1
        else _by_column(parameter)
    )


def _by_column(parameter: View) -> View:
    return parameter.restrided((), ()) if parameter.size == 1 else parameter


def _product(
    ctx: Context,
    a: View,
    a_zero: View | None,
    b: View,
    b_zero: View | None,
    weight: QuantizedWeight | None,
    after: Epilogue,
) -> View:
    if words := _in_words(ctx, a, a_zero, -1, b, weight):
        return matmul(ctx, *words, *after.operands, epilogue=after.formula)
    right = weight.over(b) if weight else _centered(ctx, b, b_zero and _by_column(b_zero), None)
    return _exactly(
        ctx,
        lambda left, *extras, **fused: matmul(ctx, left, right, *extras, **fused),
        functools.partial(_centered, ctx, a, a_zero and _by_row(a_zero), None),
        weight.max_l1_norm if weight else 255 * math.prod(a.shape[-1:]),
        after,
    )


def _convolution(
    ctx: Context,
    x: View,
    x_zero: View | None,
    w: View,
    w_zero: View | None,
    weight: QuantizedWeight | None,
    after: Epilogue,
    attributes: dict[str, Any],
) -> View:
    if x.ndim < 3 or (not weight and w.ndim != x.ndim) or (x_zero and x_zero.size != 1):
        raise InputError("it needs images and filters of one rank, and one zero point for images")
    if words := _in_words(ctx, x, x_zero, 1, w, weight):
        return conv(ctx, *words, None, *after.operands, **attributes, epilogue=after.formula)
    filters: View
    if weight:
        filters = weight.over(w)
    else:
        # In the order that the kernel reads them.
        by_tap = is_depthwise(w.shape, attributes.get("group", 1))
        order = (*range(1, w.ndim), 0) if by_tap else channels_last(w.ndim)
        filters = _centered(ctx, w, w_zero and along(w_zero, w.shape, 0), order)
    return _exactly(
        ctx,
        lambda left, *extras, **fused: conv(
            ctx, left, filters, None, *extras, **attributes, **fused
        ),
        functools.partial(_centered, ctx, x, x_zero and _by_column(x_zero), channels_last(x.ndim)),
        weight.max_l1_norm if weight else 255 * math.prod(w.shape[1:]),
        after,
    )


def _rescaling(
    bias: View | None,
    a_scale: View,
    b_scale: View,
    y_scale: View | None = None,
    y_zero: View | None = None,
    alpha: float = 1.0,
) -> Epilogue:
    """The epilogue from int32 sums to floats, or to codes if there is a `y_scale`."""
    after = Epilogue(ADD_BIAS, (bias,)) if bias else Epilogue()
    factor = Scalar.of(alpha, FLOAT32)
    scales = [a_scale, b_scale, *([_by_column(y_scale)] if y_scale else [])]
    inputs = map(Input, range(1, 1 + len(scales)))
    after = after.then(Formula.of("Rescale", Input(0), factor, *inputs), scales)
    if not y_scale:
        return after
    if not y_zero:
        raise InputError("its y_scale needs a y_zero_point")
    return after.then(single_op("ToCode", y_scale, y_zero, to=y_zero.dtype), [_by_column(y_zero)])


@operator("MatMulInteger", types=_TYPES, pack=pack_codes(1))
def matmul_integer(
    ctx: Context,
    a: View,
    b: View,
    a_zero: View | None = None,
    b_zero: View | None = None,
    *extras: View,
    weight: QuantizedWeight | None = None,
    epilogue: Formula = IDENTITY,
) -> View:
    return _product(ctx, a, a_zero, b, b_zero, weight, Epilogue(epilogue, extras))


@operator("QLinearMatMul", types=_TYPES | SMALL_FLOATS, pack=pack_codes(3))
def qlinear_matmul(
    ctx: Context,
    a: View,
    a_scale: View,
    a_zero: View,
    b: View,
    b_scale: View,
    b_zero: View,
    y_scale: View,
    y_zero: View,
    *,
    weight: QuantizedWeight | None = None,
) -> View:
    after = _rescaling(None, _by_row(a_scale), _by_column(b_scale), y_scale, y_zero)
    if SMALL_FLOATS & {a.dtype, b.dtype}:
        # Float8 codes are no whole numbers, so their sums are ordinary floats.
        left = evaluate(ctx, single_op("Center", a, a_zero), a, _by_row(a_zero))
        center = single_op("Center", b, b_zero)
        right = weight.over(b) if weight else evaluate(ctx, center, b, _by_column(b_zero))
        return matmul(ctx, left, right, *after.operands, epilogue=after.formula)
    return _product(ctx, a, a_zero, b, b_zero, weight, after)


@operator("QGemm", domain=MICROSOFT, types=_TYPES, pack=pack_codes(3))
def qgemm(
    ctx: Context,
    a: View,
    a_scale: View,
    a_zero: View,
    b: View,
    b_scale: View,
    b_zero: View,
    bias: View | None = None,
    y_scale: View | None = None,
    y_zero: View | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    weight: QuantizedWeight | None = None,
) -> View:
    if a.ndim != 2 or (b.ndim != 2 and not weight):
        raise InputError("its factors must be matrices")
    a = a.permuted((1, 0)) if transA else a
    b = b.permuted((1, 0)) if transB and not weight else b
    after = _rescaling(bias, _by_row(a_scale), _by_column(b_scale), y_scale, y_zero, alpha)
    return _product(ctx, a, a_zero, b, b_zero, weight, after)


@operator("MatMulIntegerToFloat", domain=MICROSOFT, types=_TYPES, pack=pack_codes(1))
def matmul_integer_to_float(
    ctx: Context,
    a: View,
    b: View,
    a_scale: View,
    b_scale: View,
    a_zero: View | None = None,
    b_zero: View | None = None,
    bias: View | None = None,
    *,
    weight: QuantizedWeight | None = None,
) -> View:
    after = _rescaling(None, _by_row(a_scale), _by_column(b_scale))
    after = after.then(ADD_BIAS, [bias]) if bias else after
    element = onnx.helper.np_dtype_to_tensor_dtype(a_scale.dtype)
    after = after.then(Formula.of("Cast", Input(0), to=element))
    return _product(ctx, a, a_zero, b, b_zero, weight, after)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT, types=_TYPES, pack=pack_codes(1))
def dynamic_quantize_matmul(
    ctx: Context,
    a: View,
    b: View,
    b_scale: View,
    b_zero: View | None = None,
    bias: View | None = None,
    *,
    weight: QuantizedWeight | None = None,
) -> View:
    codes, scale, zero = dynamic_quantize_linear(ctx, a)
    return matmul_integer_to_float(ctx, codes, b, scale, b_scale, zero, b_zero, bias, weight=weight)


@operator("ConvInteger", types=_TYPES, pack=pack_codes(1))
def conv_integer(
    ctx: Context,
    x: View,
    w: View,
    x_zero: View | None = None,
    w_zero: View | None = None,
    *extras: View,
    weight: QuantizedWeight | None = None,
    epilogue: Formula = IDENTITY,
    **attributes: Any,
) -> View:
    return _convolution(ctx, x, x_zero, w, w_zero, weight, Epilogue(epilogue, extras), attributes)


@operator("QLinearConv", types=_TYPES, pack=pack_codes(3))
def qlinear_conv(
    ctx: Context,
    x: View,
    x_scale: View,
    x_zero: View,
    w: View,
    w_scale: View,
    w_zero: View,
    y_scale: View,
    y_zero: View,
    bias: View | None = None,
    *,
    weight: QuantizedWeight | None = None,
    **attributes: Any,
) -> View:
    # Shaped like one image's result, [channels, spatial...], so that they broadcast over it.
    channels = (weight or w).shape[: x.ndim - 1]
    bias, w_scale = bias and along(bias, channels, 0), along(w_scale, channels, 0)
    after = _rescaling(bias, _by_column(x_scale), w_scale, y_scale, y_zero)
    return _convolution(ctx, x, x_zero, w, w_zero, weight, after, attributes)
