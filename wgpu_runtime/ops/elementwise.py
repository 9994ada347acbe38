"""Registers every rule as an operator, with the few elementwise operators that need more."""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from wgpu_runtime.dtypes import COMPUTABLE, FLOAT32, NUMBERS, STORABLE, Array, DType
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.graph.layer import Layer
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.formula import RULES, Formula, Input, Scalar, compile_formula
from wgpu_runtime.ops.mapping import MAX_FORMULA_INPUTS, evaluate, fill
from wgpu_runtime.ops.registry import FUSED, operator
from wgpu_runtime.ops.view import View

#: These take any number of inputs, in any grouping.
_ASSOCIATIVE = ("Sum", "Max", "Min")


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


@operator("Mean", types=NUMBERS)
def mean(ctx: Context, *inputs: View) -> View:
    total = _combine("Sum", ctx, *inputs)
    return evaluate(ctx, Formula.of("Div", Input(0), Scalar.of(len(inputs), total.dtype)), total)


@operator("CastLike", check=_refusal)
def cast_like(ctx: Context, x: View, like: View, **float8_options: Hashable) -> View:
    formula = Formula.of("CastLike", Input(0), Scalar.of(0, like.dtype))
    return x if x.dtype == like.dtype else evaluate(ctx, formula, x)


#: The operators that fusion may join into one formula.
FUSIBLE = frozenset(RULES) - {"CastLike"}

for _op_type in sorted(FUSIBLE):
    _function = functools.partial(_combine if _op_type in _ASSOCIATIVE else _run, _op_type)
    operator(_op_type, types=COMPUTABLE, check=_refusal)(_function)


@operator("Elementwise", domain=FUSED)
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
    element = ctx.empty((1,), value.dtype)
    fill(ctx, element, value.reshape(()))
    return (
        element.restrided(dims, (0,) * len(dims))
        if math.prod(dims)
        else ctx.empty(dims, value.dtype)
    )
