"""Formulas written as nested tuples, such as ("Add", x, ("Mul", y, 0.5)), for use in operators."""

from collections.abc import Hashable
from typing import Any, TypeAlias

import onnx

from wgpu_runtime.dtypes import FLOAT32, DType
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.epilogue import Epilogue
from wgpu_runtime.ops.elementwise.formula import (
    Argument,
    Formula,
    Input,
    Instruction,
    Intermediate,
    Scalar,
)
from wgpu_runtime.ops.elementwise.kernel import evaluate, evaluate_into
from wgpu_runtime.ops.view import View

#: A tuple is an operator's name, its arguments, and perhaps a dict of attributes. A float is a
#: float32 constant. An `Input` stands for a value that the kernel supplies, as in an epilogue.
Expression: TypeAlias = View | Input | Scalar | float | tuple[Any, ...]


def cast(x: Expression, dtype: DType) -> Expression:
    if isinstance(x, View) and x.dtype == dtype:
        return x
    return "Cast", x, {"to": onnx.helper.np_dtype_to_tensor_dtype(dtype)}


def to_formula(expression: Expression, supplied: int = 0) -> tuple[Formula, tuple[View, ...]]:
    """The expression as a formula, and the views that are its inputs after the first `supplied`."""
    inputs: dict[View, Input] = {}
    instructions: dict[Instruction, Intermediate] = {}

    def visit(part: Expression) -> Argument:
        if isinstance(part, View):
            return inputs.setdefault(part, Input(supplied + len(inputs)))
        if isinstance(part, Input | Scalar):
            return part
        if not isinstance(part, tuple):
            return Scalar.of(part, FLOAT32)
        op_type, *arguments = part
        attributes: dict[str, Hashable] = arguments.pop() if isinstance(part[-1], dict) else {}
        instruction = Instruction(op_type, tuple(map(visit, arguments)), tuple(attributes.items()))
        return instructions.setdefault(instruction, Intermediate(len(instructions)))

    visit(expression)
    return Formula(supplied + len(inputs), tuple(instructions)), tuple(inputs)


def compute(ctx: Context, expression: Expression, *, in_place: bool = False) -> View:
    """One dispatch, or none for a bare view. `in_place` is as in `evaluate`."""
    if isinstance(expression, View):
        return expression
    formula, inputs = to_formula(expression)
    return evaluate(ctx, formula, *inputs, in_place=in_place)


def compute_into(ctx: Context, expression: Expression, out: View) -> None:
    evaluate_into(ctx, *to_formula(expression), out)


def as_epilogue(expression: Expression) -> Epilogue:
    """The expression as an epilogue, in which `Input(0)` is the kernel's result."""
    return Epilogue(*to_formula(expression, supplied=1))
