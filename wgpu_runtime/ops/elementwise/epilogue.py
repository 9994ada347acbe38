"""Elementwise work that a product or convolution does on its result before storing it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from wgpu_runtime.dtypes import FLOATS, INT8, INT32, UINT8, DType, Shape
from wgpu_runtime.gpu import MAX_STORAGE_BUFFERS, Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.formula import (
    IDENTITY,
    CompiledFormula,
    Formula,
    Input,
    compile_formula,
)
from wgpu_runtime.ops.elementwise.kernel import evaluate
from wgpu_runtime.ops.view import View, broadcast_shapes

#: The bindings that remain after two operands, a bias and the result.
MAX_EPILOGUE_OPERANDS = MAX_STORAGE_BUFFERS - 4

ADD_BIAS = Formula.of("Add", Input(0), Input(1))


class Epilogue(NamedTuple):
    """A formula over a kernel's result, which is its first input, and further operands.

    That of a product may instead take two neighbouring columns first: a gated unit.
    """

    formula: Formula = IDENTITY
    operands: tuple[View, ...] = ()

    def then(self, formula: Formula, operands: Sequence[View] = ()) -> "Epilogue":
        return Epilogue(self.formula.then(formula), (*self.operands, *operands))

    @property
    def columns_per_result(self) -> int:
        return self.formula.arity - len(self.operands)

    def compile(self, dtype: DType) -> CompiledFormula:
        own = [dtype] * self.columns_per_result
        dtypes = *own, *(x.dtype for x in self.operands)
        return compile_formula(self.formula, dtypes, is_stored=True)

    def split(self, fused: "Epilogue", shape: Shape, dtype: DType) -> tuple["Epilogue", "Epilogue"]:
        """Append `fused`, and split into the part that the kernel runs and the part for `finish`.

        Fusion cannot see shapes. If `fused` turns out to broadcast the result, it runs separately.
        """
        whole = self.then(*fused)
        shapes = (x.shape for x in fused.operands)
        if broadcast_shapes(shape, (1,) * fused.formula.rank, *shapes) == shape:
            # Integer products give codes, and need one binding for a zero point.
            has_room = len(whole.operands) <= MAX_EPILOGUE_OPERANDS
            if whole.compile(dtype).dtype in FLOATS | ({INT8, UINT8, INT32} if has_room else set()):
                return whole, Epilogue()
        return self, fused

    def finish(self, ctx: Context, result: View) -> View:
        """Apply it to `result` as a dispatch of its own, unless it is empty."""
        return (
            evaluate(ctx, self.formula, result, *self.operands)
            if self.formula.instructions
            else result
        )


NO_EPILOGUE = Epilogue()


def finish_params(
    out: View, extras: Mapping[str, View], epilogue: CompiledFormula
) -> dict[str, Param]:
    """The uniforms of shaders/conv/finish.wgsl."""
    return {
        "output": out.shape[2:],
        **{f"{name}_step": view.strides[1] for name, view in extras.items()},
        **{f"{name}_strides": view.strides for name, view in {**extras, "y": out}.items()},
        **epilogue.params,
    }


def unchanging(operands: Mapping[str, View], axes: slice) -> tuple[str, ...]:
    """Those that broadcast along these axes, which a thread then loads once for all its results."""
    return tuple([name for name, view in operands.items() if not any(view.strides[axes])])
