"""Registers every rule as an operator, with the few elementwise operators that need more."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from wgpu_runtime.dtypes import (
    COMPUTABLE,
    FLOAT32,
    NUMBERS,
    SMALL_FLOATS,
    SMALL_INTEGERS,
    STORABLE,
    Array,
    DType,
)
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.casts import cast_formula
from wgpu_runtime.ops.elementwise.formula import RULES, Formula, Input, Scalar, compile_formula
from wgpu_runtime.ops.elementwise.kernel import MAX_FORMULA_INPUTS, evaluate, fill
from wgpu_runtime.ops.registry import FUSED, operator
from wgpu_runtime.ops.view import View

#: Variadic operators that can be computed in batches of inputs.
_ASSOCIATIVE = ("Sum", "Max", "Min")
#: These work on the bits of any type, so they take float64 on every device.
_ON_BITS = ("Cast", "IsInf", "IsNaN", "Where")


def _formula(op_type: str, inputs: Sequence[object], attributes: Mapping[str, Hashable]) -> Formula:
    count = iter(range(len(inputs)))
    arguments = [None if given is None else Input(next(count)) for given in inputs]
    return Formula.of(op_type, *arguments, **attributes)


def _refusal(layer: Layer, types: Sequence[DType | None]) -> str | None:
    given = [dtype for name, dtype in zip(layer.inputs, types, strict=True) if name]
    if any(dtype is None for dtype in given):
        return None
    try:
        formula = _formula(layer.op_type, [name or None for name in layer.inputs], layer.attributes)
        compile_formula(formula, tuple(given))
    except UnsupportedError as error:
        return str(error)
    except InputError:
        pass  # The layer raises it when it runs, with its name.
    return None


def _run(op_type: str, ctx: Context, *inputs: View | None, **attributes: Hashable) -> View:
    formula = _formula(op_type, inputs, attributes)
    return evaluate(ctx, formula, *(x for x in inputs if x is not None), in_place=True)


def _combine(op_type: str, ctx: Context, *inputs: View) -> View:
    pending = list(inputs)
    while len(pending) > MAX_FORMULA_INPUTS:
        batch, pending = pending[:MAX_FORMULA_INPUTS], pending[MAX_FORMULA_INPUTS:]
        pending.insert(0, evaluate(ctx, _formula(op_type, batch, {}), *batch))
    return _run(op_type, ctx, *pending)


@operator("Mean", types=NUMBERS, float64=True)
def mean(ctx: Context, *inputs: View) -> View:
    total = _combine("Sum", ctx, *inputs)
    return evaluate(ctx, Formula.of("Div", Input(0), Scalar.of(len(inputs), total.dtype)), total)


@operator("CastLike", types=STORABLE)
def cast_like(
    ctx: Context, x: View, like: View, *, saturate: int = 1, round_mode: str = "up"
) -> View:
    formula = cast_formula(like.dtype, saturate=saturate, round_mode=round_mode)
    return x if x.dtype == like.dtype else evaluate(ctx, formula, x)


def _bit_width(dtype: DType) -> int:
    if dtype in SMALL_FLOATS:
        return int(ml_dtypes.finfo(dtype).bits)
    return int(ml_dtypes.iinfo(dtype).bits) if dtype in SMALL_INTEGERS else 8 * dtype.itemsize


def _unstorable_target(layer: Layer, types: Sequence[DType | None]) -> str | None:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(layer.attributes["to"])
    return None if dtype in STORABLE else f"no shader takes {dtype} here"


@operator("BitCast", types=STORABLE, check=_unstorable_target)
def bit_cast(ctx: Context, x: View, *, to: int) -> View:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(to)
    if _bit_width(dtype) != _bit_width(x.dtype):
        raise InputError(f"{x.dtype} and {dtype} differ in width; use Cast to convert values")
    return View(x.data, dtype, x.shape, x.strides, x.offset)


#: The operators that fusion may join into one formula.
FUSIBLE = frozenset(RULES)

for _op_type in sorted(FUSIBLE):
    _function = functools.partial(_combine if _op_type in _ASSOCIATIVE else _run, _op_type)
    _is_bitwise = _op_type in _ON_BITS
    operator(
        _op_type,
        types=STORABLE if _is_bitwise else COMPUTABLE,
        float64=not _is_bitwise,
        check=_refusal,
    )(_function)


@operator("Elementwise", domain=FUSED, types=STORABLE)
def fused(ctx: Context, *inputs: View, formula: Formula) -> View:
    return evaluate(ctx, formula, *inputs, in_place=True)


def _unstorable_value(layer: Layer, types: Sequence[DType | None]) -> str | None:
    dtype = layer.attributes["value"].dtype if "value" in layer.attributes else FLOAT32
    return None if dtype in STORABLE else f"no shader takes {dtype} here"


@operator("ConstantOfShape", host=["shape"], check=_unstorable_value)
def constant_of_shape(ctx: Context, shape: Array, *, value: Any = None) -> View:
    value = np.zeros(1, FLOAT32) if value is None else value
    dims = tuple(shape.reshape(-1).tolist())
    if min(dims, default=0) < 0:
        raise InputError(f"the shape {dims} has a negative dimension")
    # One element is enough for the layers that read it.
    is_whole = ctx.prefers_dense or 0 in dims
    y = ctx.empty(dims if is_whole else (1,), value.dtype)
    fill(ctx, y, value.reshape(()))
    return y if is_whole else y.restrided(dims, (0,) * len(dims))
