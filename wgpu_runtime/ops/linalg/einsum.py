"""Einsum, as a chain of matrix products over strided views."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from wgpu_runtime.dtypes import FLOAT32, FLOATS, NUMBERS
from wgpu_runtime.errors import InputError
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise.epilogue import Epilogue
from wgpu_runtime.ops.elementwise.expression import as_epilogue, cast, compute
from wgpu_runtime.ops.elementwise.formula import Input
from wgpu_runtime.ops.elementwise.kernel import apply, reshape
from wgpu_runtime.ops.linalg.exact_products import BEYOND_FLOAT32
from wgpu_runtime.ops.linalg.matmul import product
from wgpu_runtime.ops.reduce.kernel import Reduction, reduce
from wgpu_runtime.ops.registry import operator
from wgpu_runtime.ops.view import View

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Factor(NamedTuple):
    """A view with a distinct label for each axis. No axis has length 1, so none broadcasts."""

    view: View
    labels: tuple[str, ...]

    def arranged(self, labels: Sequence[str]) -> View:
        """With these axes in this order. Those that it lacks get length 1."""
        shape = dict(zip(self.labels, self.view.shape, strict=True))
        strides = dict(zip(self.labels, self.view.strides, strict=True))
        return self.view.restrided(
            [shape.get(label, 1) for label in labels], [strides.get(label, 0) for label in labels]
        )


@operator("Einsum", types=NUMBERS, float64=True)
def einsum(ctx: Context, *inputs: View, equation: str) -> View:
    terms, result = _parse(equation, [x.ndim for x in inputs])
    lengths: dict[str, int] = {}
    factors = [_factor(x, term, lengths) for x, term in zip(inputs, terms, strict=True)]

    def needed(*apart: _Factor) -> set[str]:
        others = (factor for factor in factors if not any(factor is one for one in apart))
        return {*result, *(label for factor in others for label in factor.labels)}

    def result_size(pair: tuple[_Factor, _Factor]) -> int:
        return math.prod(lengths[x] for x in needed(*pair) & {*pair[0].labels, *pair[1].labels})

    factors = [_sum_out(ctx, factor, needed(factor)) for factor in factors]
    while len(factors) > 1:
        a, b = min(itertools.combinations(factors, 2), key=result_size)
        joined = _contract(ctx, a, b, needed(a, b), lengths)
        factors = [joined, *(factor for factor in factors if factor is not a and factor is not b)]
    return compute(ctx, cast(factors[0].arranged(result), inputs[0].dtype))


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """Each input's labels, and the result's. An ellipsis stands for labels that are numbers."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    mismatch = InputError(f"the equation {equation!r} does not suit inputs of ranks {ranks}")

    def labels(text: str, unnamed: int) -> list[str]:
        if not (match := _TERM.fullmatch(text)):
            raise mismatch
        return [*match[1], *(map(str, range(-unnamed, 0)) if match[2] else ()), *match[3]]

    if len(texts) != len(ranks):
        raise mismatch
    unnamed = [rank - len(text.replace(".", "")) for text, rank in zip(texts, ranks, strict=True)]
    terms = [labels(text, count) for text, count in zip(texts, unnamed, strict=True)]
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        right = "..." + "".join(sorted(x for x, n in counts.items() if n == 1 and x.isalpha()))
    result = labels(right, max(unnamed))
    is_distinct = len(counts.keys() & result) == len(result)
    if not is_distinct or [len(term) for term in terms] != list(ranks):
        raise mismatch
    return terms, result


def _factor(x: View, labels: Sequence[str], lengths: dict[str, int]) -> _Factor:
    """Label the axes of `x`. A repeated label is a diagonal: its stride is the sum of its axes'."""
    strides: dict[str, int] = {}
    for label, dim, stride in zip(labels, x.shape, x.strides, strict=True):
        if dim != x.shape[labels.index(label)] or (
            dim != 1 and lengths.setdefault(label, dim) != dim
        ):
            raise InputError(f"the axes with the label {label!r} differ in length")
        if dim != 1:
            strides[label] = strides.get(label, 0) + stride
    return _Factor(
        x.restrided([lengths[label] for label in strides], [*strides.values()]), (*strides,)
    )


def _sum_out(ctx: Context, factor: _Factor, kept: Collection[str]) -> _Factor:
    """Sum over the axes whose labels are not in `kept`."""
    axes = [axis for axis, label in enumerate(factor.labels) if label not in kept]
    if not axes:
        return factor
    x = compute(ctx, cast(factor.view, FLOAT32)) if factor.view.dtype in FLOATS else factor.view
    total = reduce(ctx, Reduction("Add"), x, axes, keepdims=False)
    return _Factor(total, tuple(label for label in factor.labels if label in kept))


def _contract(
    ctx: Context, a: _Factor, b: _Factor, kept: Collection[str], lengths: Mapping[str, int]
) -> _Factor:
    batch = [label for label in a.labels if label in b.labels and label in kept]
    summed = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = (*batch, *rows, *columns)
    if not summed or a.view.dtype not in FLOATS | BEYOND_FLOAT32:
        every = (*labels, *summed)
        return _sum_out(
            ctx, _Factor(apply(ctx, "Mul", a.arranged(every), b.arranged(every)), every), kept
        )

    def matrices(factor: _Factor, *sides: Sequence[str]) -> View:
        shape = [lengths[x] for x in batch] + [math.prod(lengths[x] for x in s) for s in sides]
        return reshape(ctx, factor.arranged([*batch, *itertools.chain(*sides)]), tuple(shape))

    left, right = matrices(a, rows, summed), matrices(b, summed, columns)
    is_narrow = left.dtype.itemsize < 4
    widen = as_epilogue(cast(Input(0), FLOAT32)) if is_narrow else Epilogue()
    out = product(ctx, left, right, right.shape, widen, Epilogue())
    return _Factor(reshape(ctx, out, tuple(lengths[label] for label in labels)), labels)
