"""Writes an elementwise function once, for one dispatch when eager and for nodes when traced."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from wgpu_runtime.arrays.arguments import Number, as_element, is_number
from wgpu_runtime.arrays.primitives import (
    NOT_FOR_COMPLEX,
    Operand,
    apply,
    assign,
    current_builder,
    device_of,
    has_shape,
    place,
    replayer_for,
    value_of,
)
from wgpu_runtime.dtypes import BOOL, FLOAT64, DType
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.memory import Tensor, check_writable, shares_memory
from wgpu_runtime.ops import (
    Call,
    Formula,
    Input,
    Instruction,
    Intermediate,
    Parameter,
    Scalar,
    broadcast_shapes,
    compile_formula,
    evaluate,
    evaluate_into,
)

_TESTS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}
#: These need no arithmetic, so every device runs them on float64.
_ON_BITS = {"Cast", "IsNaN", "IsInf", "Where", "Not", "And", "Or"}


def _operator(op_type: str, reflected: bool = False) -> Callable[["Element", Any], "Element"]:
    return lambda a, b: a.like(b).op(op_type, a) if reflected else a.op(op_type, b)


@dataclasses.dataclass(eq=False)
class Element:
    """One element in a formula under construction. Its operators are ONNX's, with no promotion."""

    steps: list[Instruction]
    argument: Input | Intermediate | Scalar | Parameter
    dtype: DType

    def op(self, op_type: str, *others: "Element | Number", **attributes: Hashable) -> "Element":
        terms = [self, *map(self.like, others)]
        return self._step(op_type, terms, BOOL if op_type in _TESTS else self.dtype, attributes)

    def like(self, value: "Element | Number") -> "Element":
        if isinstance(value, Element):
            return value
        scalar = Scalar(as_element(value, self.dtype).tobytes(), self.dtype)
        return Element(self.steps, scalar, self.dtype)

    def to(self, dtype: DType) -> "Element":
        if dtype == self.dtype:
            return self
        to = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        return self._step("Cast", [self], dtype, {"to": to})

    def copied(self) -> "Element":
        """The same value, as the latest step."""
        to = onnx.helper.np_dtype_to_tensor_dtype(self.dtype)
        return self._step("Cast", [self], self.dtype, {"to": to})

    def choose(self, if_true: "Element | Number", if_false: "Element | Number") -> "Element":
        typed = if_true if isinstance(if_true, Element) else if_false
        assert isinstance(typed, Element)
        terms = [self, typed.like(if_true), typed.like(if_false)]
        return self._step("Where", terms, typed.dtype, {})

    def equals(self, other: "Element | Number") -> "Element":
        return self.op("Equal", other)

    def _step(
        self,
        op_type: str,
        terms: Sequence["Element"],
        dtype: DType,
        attributes: dict[str, Hashable],
    ) -> "Element":
        self.steps.append(
            Instruction(op_type, tuple(t.argument for t in terms), (*attributes.items(),))
        )
        return Element(self.steps, Intermediate(len(self.steps) - 1), dtype)

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    __lt__, __gt__ = _operator("Less"), _operator("Greater")
    __and__, __or__, __xor__ = _operator("And"), _operator("Or"), _operator("Xor")

    def __invert__(self) -> "Element":
        return self.op("Not")

    def __neg__(self) -> "Element":
        return self.op("Neg")


class PreparedFormula(NamedTuple):
    """A formula's calls: for a new tensor, into one that is given first, and step by step."""

    has_shader: bool
    needs_float64: bool
    new: Call
    into: Call
    stepwise: Callable[[Sequence[Operand]], Tensor]


def compute(
    function: Callable[..., Element],
    values: Sequence[Operand | Number],
    dtypes: Sequence[DType],
    out: Tensor | None = None,
) -> Tensor:
    """`function` of an element for each value, converted to its type in `dtypes`.

    One value at least is no Python number. `out` has the result's shape and type.
    """
    operands: list[Any] = [x for x in values if not is_number(x)]
    return evaluate_now(prepare_formula(formula_of(function, values, dtypes)), operands, out)


def formula_of(
    function: Callable[..., Element], values: Sequence[Any], dtypes: Sequence[DType]
) -> tuple[Formula, tuple[DType, ...], bool]:
    """Also the types of its inputs, and whether any step has float64."""
    steps: list[Instruction] = []
    types: list[DType] = []
    elements = []
    for value, dtype in zip(values, dtypes, strict=True):
        if dtype.kind == "c":
            raise InputError(NOT_FOR_COMPLEX)
        if isinstance(value, Parameter):
            elements.append(Element(steps, value, dtype))
        elif is_number(value):
            elements.append(Element(steps, Input(0), dtype).like(value))
        else:
            types.append(value.dtype)
            elements.append(Element(steps, Input(len(types) - 1), value.dtype).to(dtype))
    result = function(*elements)
    if result.argument != Intermediate(len(steps) - 1):
        result.copied()
    return Formula(len(types), tuple(steps)), tuple(types), FLOAT64 in (*dtypes, result.dtype)


@functools.lru_cache(maxsize=1024)
def prepare_formula(described: tuple[Formula, tuple[DType, ...], bool]) -> PreparedFormula:
    formula, types, has_float64 = described
    try:
        has_shader = bool(compile_formula(formula, types))
    except UnsupportedError:
        has_shader = False
    needs_float64 = has_float64 and any(x.op_type not in _ON_BITS for x in formula.instructions)
    new = Call(lambda ctx, *views: evaluate(ctx, formula, *views), copies_views=True)
    into = Call(lambda ctx, out, *views: evaluate_into(ctx, formula, views, out), dense=())
    return PreparedFormula(
        has_shader, needs_float64, new, into, lambda operands: step_by_step(formula, operands)[-1]
    )


def evaluate_now(
    kernel: PreparedFormula,
    operands: Sequence[Operand],
    out: Tensor | None,
    parameter: float | None = None,
) -> Tensor:
    if kernel.has_shader and not current_builder():
        replayer = replayer_for("an elementwise function", [*operands, out])
        if replayer.gpu.target.float64 or not kernel.needs_float64:
            given = [value_of(replayer, operand) for operand in operands]
            if out is None or not _may_write_at_once(out, operands):
                (result,) = replayer.call(kernel.new, *given, parameter=parameter)
                return _into(out, replayer.tensor(result))
            target = replayer.value_of(out)
            replayer.call(kernel.into, target, *given, parameter=parameter)
            replayer.wrote(out, target)
            return out
    return _into(out, kernel.stepwise(operands))


def _may_write_at_once(out: Tensor, operands: Sequence[Operand]) -> bool:
    """Each thread must read only the element of `out` that it writes."""
    check_writable(out)
    sharers = (x for x in operands if isinstance(x, Tensor) and shares_memory(out, x))
    return out.data.on_gpu and all(x.data is out.data and x.shape == out.shape for x in sharers)


def _into(out: Tensor | None, result: Tensor) -> Tensor:
    if out is not None:
        assign(out, result)
    return result if out is None else out


def step_by_step(formula: Formula, operands: Sequence[Operand]) -> list[Tensor]:
    """The result of each instruction."""
    device = None if current_builder() else device_of(operands)
    inputs = [place(operand, device) for operand in operands]
    if all(map(has_shape, inputs)):
        broadcast_shapes(*(x.shape for x in inputs))
    results: list[Tensor] = []

    def value(argument: Any) -> Operand:
        if isinstance(argument, Scalar):
            return np.asarray(argument.value)
        return (inputs if isinstance(argument, Input) else results)[argument.index]

    for step in formula.instructions:
        arguments = map(value, step.arguments)
        results.append(apply(str(step.op_type), *arguments, device=device, **dict(step.attributes)))
    return results
