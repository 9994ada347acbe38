"""The com.microsoft operators that ONNX Runtime's quantisers write, apart from products."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from wgpu_runtime.dtypes import BOOL, FLOAT32, INT8, UINT8, Array
from wgpu_runtime.errors import InputError
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.conv.windows import channels_last as last_order
from wgpu_runtime.ops.elementwise.formula import (
    Argument,
    Formula,
    Input,
    Instruction,
    Intermediate,
    Scalar,
)
from wgpu_runtime.ops.elementwise.kernel import evaluate, reshape
from wgpu_runtime.ops.norm.contrib import MICROSOFT
from wgpu_runtime.ops.quantization.linear import dequantize_linear, quantize_linear
from wgpu_runtime.ops.registry import OPERATORS, operator
from wgpu_runtime.ops.view import View, normalize_axis

_TYPES = {INT8, UINT8, FLOAT32}

#: Codes, their scale and any zero point. Scalars on the host need no binding.
_Operand = tuple[View, Array, Array | None]


def _run_standard(ctx: Context, op_type: str, *inputs: View, **attributes: Any) -> View:
    result = OPERATORS["", op_type].run(ctx, *inputs, **attributes)
    return result if isinstance(result, View) else result[0]


def _scalars(*values: Array | None) -> list[Argument]:
    if any(value is not None and value.size != 1 for value in values):
        raise InputError("each scale and zero point must be a single value")
    return [Scalar(value.tobytes(), value.dtype) for value in values if value is not None]


def _elementwise(
    ctx: Context,
    op_type: str,
    operands: Sequence[_Operand],
    result: tuple[Array, Array | None],
    condition: Sequence[View] = (),
    **attributes: Any,
) -> View:
    count = len(operands)
    instructions = [
        Instruction("Dequantize", (Input(index), *_scalars(scale, zero)))
        for index, (_, scale, zero) in enumerate(operands)
    ]
    arguments: tuple[Argument, ...] = (
        *[Input(count)] * len(condition),
        *map(Intermediate, range(count)),
    )
    instructions.append(Instruction(op_type, arguments, tuple(attributes.items())))
    codes = [view for view, _, _ in operands]
    instructions.append(
        Instruction(
            "Quantize", (Intermediate(count), *_scalars(*result)), (("to", codes[0].dtype),)
        )
    )
    return evaluate(ctx, Formula(count + len(condition), tuple(instructions)), *codes, *condition)


def _binary(
    op_type: str,
    ctx: Context,
    a: View,
    a_scale: Array,
    a_zero: Array | None,
    b: View,
    b_scale: Array,
    b_zero: Array | None,
    y_scale: Array,
    y_zero: Array | None = None,
) -> View:
    operands = (a, a_scale, a_zero), (b, b_scale, b_zero)
    return _elementwise(ctx, op_type, operands, (y_scale, y_zero))


def _unary(
    op_type: str,
    ctx: Context,
    a: View,
    a_scale: Array,
    a_zero: Array | None,
    y_scale: Array,
    y_zero: Array | None = None,
    **attributes: Any,
) -> View:
    return _elementwise(ctx, op_type, [(a, a_scale, a_zero)], (y_scale, y_zero), **attributes)


def _parameters(names: str) -> list[str]:
    return [f"{name}_{part}" for name in names for part in ("scale", "zero")]


for _name in ("Add", "Mul", "Sigmoid", "LeakyRelu"):
    _function, _names = (_binary, "aby") if _name in ("Add", "Mul") else (_unary, "ay")
    _register = operator(
        f"QLinear{_name}", domain=MICROSOFT, types=_TYPES, host=_parameters(_names)
    )
    _register(functools.partial(_function, _name))


@operator("QLinearWhere", domain=MICROSOFT, types={*_TYPES, BOOL}, host=_parameters("aby"))
def qlinear_where(
    ctx: Context,
    condition: View,
    a: View,
    a_scale: Array,
    a_zero: Array,
    b: View,
    b_scale: Array,
    b_zero: Array,
    y_scale: Array,
    y_zero: Array,
) -> View:
    operands = (a, a_scale, a_zero), (b, b_scale, b_zero)
    return _elementwise(ctx, "Where", operands, (y_scale, y_zero), [condition])


def _pool(
    op_type: str,
    ctx: Context,
    x: View,
    x_scale: View,
    x_zero: View | None,
    y_scale: View,
    y_zero: View | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> View:
    order = last_order(x.ndim) if channels_last else range(x.ndim)
    values = dequantize_linear(ctx, x, x_scale, x_zero).permuted(np.argsort(order).tolist())
    pooled = _run_standard(ctx, op_type, values, **attributes).permuted(order)
    return _like(ctx, x, pooled, y_scale, y_zero)


def _like(ctx: Context, codes: View, values: View, scale: View, zero: View | None) -> View:
    """Quantise `values` to the type of `codes`."""
    return quantize_linear(ctx, values, scale, zero or ctx.upload(np.zeros((), codes.dtype)))


for _name in ("AveragePool", "GlobalAveragePool"):
    operator(f"QLinear{_name}", domain=MICROSOFT, types=_TYPES)(functools.partial(_pool, _name))


@operator("QLinearSoftmax", domain=MICROSOFT, types=_TYPES)
def qlinear_softmax(
    ctx: Context,
    x: View,
    x_scale: View,
    x_zero: View | None,
    y_scale: View,
    y_zero: View,
    *,
    axis: int = -1,
    opset: int = 13,
) -> View:
    axis = normalize_axis(axis, x.ndim)
    # Before opset 13, all axes from this one on count as one.
    end = axis + 1 if opset >= 13 else x.ndim
    shape = math.prod(x.shape[:axis]), math.prod(x.shape[axis:end]), math.prod(x.shape[end:])
    rows = reshape(ctx, dequantize_linear(ctx, x, x_scale, x_zero), shape).permuted((0, 2, 1))
    shares = _run_standard(ctx, "Softmax", rows, axis=-1).permuted((0, 2, 1))
    return _like(ctx, x, reshape(ctx, shares, x.shape), y_scale, y_zero)


@operator("QLinearConcat", domain=MICROSOFT, types=_TYPES)
def qlinear_concat(ctx: Context, y_scale: View, y_zero: View, *triples: View, axis: int) -> View:
    if not triples or len(triples) % 3:
        raise InputError("each of its tensors needs a scale and a zero point")
    parts = (dequantize_linear(ctx, *triples[at : at + 3]) for at in range(0, len(triples), 3))
    return quantize_linear(ctx, _run_standard(ctx, "Concat", *parts, axis=axis), y_scale, y_zero)
