"""Elementwise functions of complex numbers, as one real formula for each part of the result."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cachetools

from wgpu_runtime.arrays.arguments import is_number
from wgpu_runtime.arrays.expressions import (
    Element,
    PreparedFormula,
    evaluate_now,
    formula_of,
    prepare_formula,
    step_by_step,
)
from wgpu_runtime.arrays.pairs import from_pairs, interleaved, part_of
from wgpu_runtime.arrays.primitives import Operand
from wgpu_runtime.dtypes import BOOL, REAL_OF, DType
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import LOCK
from wgpu_runtime.memory import Tensor
from wgpu_runtime.ops import Call, Context, View, broadcast_shapes, evaluate_into
from wgpu_runtime.pytrees import key_of


@dataclasses.dataclass(eq=False)
class Complex:
    """One complex element in a formula under construction."""

    re: Element
    im: Element

    def to(self, dtype: DType) -> "Complex | Element":
        if dtype == BOOL:
            return self.re.to(BOOL) | self.im.to(BOOL)
        if dtype not in REAL_OF:
            raise InputError(f"{dtype} has no imaginary part; take real(z) or abs(z) first")
        return Complex(self.re.to(REAL_OF[dtype]), self.im.to(REAL_OF[dtype]))

    def like(self, re: float, im: float = 0) -> "Complex":
        return Complex(self.re.like(re), self.re.like(im))

    def __mul__(self, other: "Complex") -> "Complex":
        (a, b), (c, d) = self, other
        return Complex(a * c - b * d, a * d + b * c)

    def __iter__(self) -> Any:
        return iter((self.re, self.im))


def choose(condition: Element, if_true: Complex, if_false: Complex) -> Complex:
    return Complex(*map(condition.choose, if_true, if_false))


def compute_complex(
    function: Callable[..., Any], values: Sequence[Any], dtypes: Sequence[DType]
) -> Tensor:
    """As `compute`, with a `Complex` for each complex type. `dtypes` ends with the result's."""
    flat: list[Any] = []
    for value, dtype in zip(values, dtypes, strict=False):
        if is_number(value):
            flat += [value.real, value.imag] if dtype in REAL_OF else [bool(value)]
        elif value.dtype in REAL_OF:
            flat += [part_of(value, 0), part_of(value, 1)]
        else:
            flat += [value, 0] if dtype in REAL_OF else [value]
    # A complex tensor that is wanted as a real one stays complex until its parts can be combined.
    given = tuple(
        x.dtype if dtype not in REAL_OF and not is_number(x) and x.dtype in REAL_OF else dtype
        for x, dtype in zip(values, dtypes, strict=False)
    )
    kernel = _prepare(function, flat, given, tuple(dtypes))
    result = evaluate_now(kernel, [x for x in flat if not is_number(x)], None)
    return from_pairs(result) if dtypes[-1] in REAL_OF else result


def _key(function: Hashable, flat: Sequence[Any], *dtypes: Hashable) -> Hashable:
    return function, *dtypes, *[(key_of(x),) if is_number(x) else x.dtype.num for x in flat]


@cachetools.cached(cachetools.LRUCache(256), _key, LOCK)
def _prepare(
    function: Callable[..., Any],
    flat: Sequence[Any],
    given: Sequence[DType],
    dtypes: Sequence[DType],
) -> PreparedFormula:
    def of_parts(*parts: Element) -> Element:
        rest = iter(parts)
        terms = [Complex(next(rest), next(rest)) if x in REAL_OF else next(rest) for x in given]
        converted = (term.to(dtype) for term, dtype in zip(terms, dtypes, strict=False))
        result = function(*converted).to(dtypes[-1])
        if isinstance(result, Element):
            return result
        result.re.copied()
        return result.im.copied()  # So the last two steps are the two parts.

    types = [each for x in given for each in ([REAL_OF[x]] * 2 if x in REAL_OF else [x])]
    described = formula_of(of_parts, flat, types)
    kernel, formula = prepare_formula(described), described[0]
    if dtypes[-1] not in REAL_OF:
        return kernel
    real_formula = dataclasses.replace(formula, instructions=formula.instructions[:-1])

    def at_once(ctx: Context, *views: View) -> View:
        pairs = ctx.empty((*broadcast_shapes(*(x.shape for x in views)), 2), REAL_OF[dtypes[-1]])
        for index, each in enumerate((real_formula, formula)):
            evaluate_into(ctx, each, views, pairs.picked(pairs.ndim - 1, index))
        return pairs

    def stepwise(operands: Sequence[Operand]) -> Tensor:
        return interleaved(*step_by_step(formula, operands)[-2:])

    return kernel._replace(new=Call(at_once), stepwise=stepwise)
