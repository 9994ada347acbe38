"""Writes an elementwise function once, for one dispatch when eager and for nodes when traced."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx

from wgpu_runtime.arrays.arguments import Number, as_element, is_number
from wgpu_runtime.arrays.primitives import (
    Operand,
    apply,
    assign,
    current_builder,
    device_of,
    eager_context,
    has_shape,
    place,
    view_of,
)
from wgpu_runtime.dtypes import BOOL, FLOAT64, DType
from wgpu_runtime.errors import UnsupportedError
from wgpu_runtime.memory.tensor import Tensor
from wgpu_runtime.ops.elementwise.formula import (
    Formula,
    Input,
    Result,
    Scalar,
    Step,
    compile_formula,
)
from wgpu_runtime.ops.elementwise.kernel import evaluate, evaluate_into
from wgpu_runtime.ops.view import broadcast_shapes

_TESTS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}
#: These need no arithmetic, so every device runs them on float64.
_ON_BITS = {"Cast", "IsNaN", "IsInf", "Where", "Not", "And", "Or"}


def _operator(op_type: str, reflected: bool = False) -> Callable[["Term", Any], "Term"]:
    return lambda a, b: a.like(b).op(op_type, a) if reflected else a.op(op_type, b)


@dataclasses.dataclass(eq=False)
class Term:
    """One element in a formula under construction. Its operators are ONNX's, with no promotion."""

    steps: list[Step]
    argument: Input | Result | Scalar
    dtype: DType

    def op(self, op_type: str, *others: "Term | Number", **attributes: Hashable) -> "Term":
        terms = [self, *map(self.like, others)]
        return self._step(op_type, terms, BOOL if op_type in _TESTS else self.dtype, attributes)

    def like(self, value: "Term | Number") -> "Term":
        if isinstance(value, Term):
            return value
        scalar = Scalar(as_element(value, self.dtype).tobytes(), self.dtype)
        return Term(self.steps, scalar, self.dtype)

    def to(self, dtype: DType) -> "Term":
        if dtype == self.dtype:
            return self
        to = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        return self._step("Cast", [self], dtype, {"to": to})

    def choose(self, if_true: "Term | Number", if_false: "Term | Number") -> "Term":
        typed = if_true if isinstance(if_true, Term) else if_false
        assert isinstance(typed, Term)
        terms = [self, typed.like(if_true), typed.like(if_false)]
        return self._step("Where", terms, typed.dtype, {})

    def equals(self, other: "Term | Number") -> "Term":
        return self.op("Equal", other)

    def _step(
        self, op_type: str, terms: Sequence["Term"], dtype: DType, attributes: dict[str, Hashable]
    ) -> "Term":
        self.steps.append(Step(op_type, tuple(t.argument for t in terms), (*attributes.items(),)))
        return Term(self.steps, Result(len(self.steps) - 1), dtype)

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    __lt__, __gt__ = _operator("Less"), _operator("Greater")
    __and__, __or__, __xor__ = _operator("And"), _operator("Or"), _operator("Xor")

    def __invert__(self) -> "Term":
        return self.op("Not")

    def __neg__(self) -> "Term":
        return self.op("Neg")


def compute(
    function: Callable[..., Term],
    values: Sequence[Operand | Number],
    dtypes: Sequence[DType],
    out: Tensor | None = None,
) -> Tensor:
    """`function` of a term for each value, converted to its type in `dtypes`.

    One value at least is no Python number. `out` has the result's shape and type.
    """
    steps: list[Step] = []
    operands: list[Any] = []
    terms = []
    for value, dtype in zip(values, dtypes, strict=True):
        if is_number(value):
            terms.append(Term(steps, Input(0), dtype).like(value))  # type: ignore[arg-type]
        else:
            operands.append(value)
            terms.append(Term(steps, Input(len(operands) - 1), operands[-1].dtype).to(dtype))
    result = function(*terms)
    if result.argument != Result(len(steps) - 1):
        to = onnx.helper.np_dtype_to_tensor_dtype(result.dtype)
        result._step("Cast", [result], result.dtype, {"to": to})
    formula = Formula(len(operands), tuple(steps))
    if not current_builder():
        ctx = eager_context("an elementwise function", operands, None)
        is_wide = FLOAT64 in (*dtypes, result.dtype) and not ctx.target.float64
        if _has_shader(formula, operands, is_wide):
            views = [view_of(ctx, operand) for operand in operands]
            if out is None or not _may_write_at_once(out, operands):
                return _into(out, ctx.result(evaluate(ctx, formula, *views)))
            evaluate_into(ctx, formula, views, ctx.view_of(out))
            ctx.wrote(out)
            return out
    return _into(out, _step_by_step(formula, operands))


def _has_shader(formula: Formula, operands: Sequence[Operand], lacks_float64: bool) -> bool:
    if lacks_float64 and any(step.op_type not in _ON_BITS for step in formula.steps):
        return False
    try:
        compile_formula(formula, tuple(x.dtype for x in operands))
    except UnsupportedError:
        return False
    return True


def _may_write_at_once(out: Tensor, operands: Sequence[Operand]) -> bool:
    """Each thread must read only the element of `out` that it writes."""
    out.data._check_writable()
    sharers = (x for x in operands if isinstance(x, Tensor) and out.data._overlaps(x.data))
    return out.data.on_gpu and all(x.data is out.data and x.shape == out.shape for x in sharers)


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is not None:
        assign(out, result)
    return result if out is None else out


def _step_by_step(formula: Formula, operands: Sequence[Operand]) -> Tensor:
    device = None if current_builder() else device_of(operands)
    inputs = [place(operand, device) for operand in operands]
    if all(map(has_shape, inputs)):
        broadcast_shapes(*(x.shape for x in inputs))
    results: list[Tensor] = []

    def value(argument: Any) -> Operand:
        if isinstance(argument, Scalar):
            return np.asarray(argument.value)
        return (inputs if isinstance(argument, Input) else results)[argument.index]

    for step in formula.steps:
        arguments = map(value, step.arguments)
        results.append(apply(str(step.op_type), *arguments, device=device, **dict(step.attributes)))
    return results[-1]
