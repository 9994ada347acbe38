"""The kernel behind all elementwise work and all copies: a formula over strided views."""

import math
from collections.abc import Sequence

import numpy as np

from wgpu_runtime.dtypes import UINT32, DType, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import ALIGNMENT, MAX_STORAGE_BUFFERS, Param
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.elementwise import rules  # noqa: F401 (fills the table of rules)
from wgpu_runtime.ops.elementwise.formula import (
    IDENTITY,
    CompiledFormula,
    Formula,
    Input,
    Scalar,
    compile_formula,
)
from wgpu_runtime.ops.registry import Call
from wgpu_runtime.ops.view import View, broadcast_shapes, coalesce, pieces
from wgpu_runtime.sizes import ceil_div

MAX_FORMULA_INPUTS = MAX_STORAGE_BUFFERS - 1
THREADS = 64


def evaluate(ctx: Context, formula: Formula, *inputs: View, in_place: bool = False) -> View:
    """The formula over broadcast inputs.

    With `in_place`, the result may take the memory of an input that dies with this layer. Pass it
    only where the operator reads none of these inputs again.
    """
    compiled = compile_formula(formula, tuple(x.dtype for x in inputs), is_stored=True)
    shape = broadcast_shapes((1,) * formula.rank, *(x.shape for x in inputs))
    size = math.prod(shape)
    views = [x.broadcast(shape) for x in inputs]
    full = [view for view in views if size and view.has_order(view.memory_order())]
    # The result keeps the order of an input, such as channels-last, even if that has gaps.
    like = full or [view for view in views if view.distinct_bytes == size * view.dtype.itemsize]
    order = like[0].memory_order() if like and not ctx.prefers_dense else range(len(shape))
    for view in full if in_place else ():
        fits = view.dtype == compiled.dtype and view.offset == 0 and view.has_order(order)
        alone = all(x.data is not view.data or _same_elements(x, view) for x in views)
        if fits and alone and ctx.may_overwrite(view):
            out = view
            break
    else:
        out = ctx.empty(shape, compiled.dtype, order)
    dispatch_formula(ctx, compiled, views, out)
    return out


def evaluate_into(ctx: Context, formula: Formula, inputs: Sequence[View], out: View) -> None:
    compiled = compile_formula(formula, tuple(x.dtype for x in inputs))
    dispatch_formula(ctx, compiled, [x.broadcast(out.shape) for x in inputs], out)


def apply(ctx: Context, op_type: str, *inputs: View, **attributes: float | str) -> View:
    """One elementwise operator, as a step of a larger one."""
    arguments = [Input(index) for index in range(len(inputs))]
    return evaluate(ctx, Formula.of(op_type, *arguments, **attributes), *inputs)


def copy_into(ctx: Context, source: View, out: View) -> None:
    """The strided copy. It moves bits, so it serves every type, and `source` may broadcast."""
    if source.dtype != out.dtype:
        raise InputError(f"its inputs must have one type, and are {out.dtype} and {source.dtype}")
    views = coalesce([source.broadcast(out.shape), out], order=out.memory_order())
    source, out = _as_words(views) or [as_bits(view) for view in views]
    dispatch_formula(ctx, compile_formula(IDENTITY, (out.dtype,)), [source], out)


COPY_INTO = Call(copy_into, dense=())


def fill(ctx: Context, out: View, value: object) -> None:
    bits = as_bits(out)
    scalar = Scalar(np.asarray(value).astype(out.dtype).tobytes(), bits.dtype)
    evaluate_into(ctx, Formula.of("Sum", scalar), [], bits)


def copy(ctx: Context, x: View, order: Sequence[int] | None = None) -> View:
    out = ctx.empty(x.shape, x.dtype, order)
    copy_into(ctx, x, out)
    return out


def dense(ctx: Context, x: View) -> View:
    """`x` itself if it is row-major and starts on a vector, else such a copy."""
    return (
        x.restrided(x.shape, View.over(x.data, x.shape).strides) if _is_plain(x) else copy(ctx, x)
    )


def reshape(ctx: Context, x: View, shape: Shape) -> View:
    """A view if the strides allow it, and else a copy."""
    reshaped = x.try_reshape(shape) or copy(ctx, x).try_reshape(shape)
    assert reshaped is not None
    return reshaped


def as_bits(view: View) -> View:
    dtype: DType = np.dtype(f"u{view.dtype.itemsize}")
    return View(view.data, dtype, view.shape, view.strides, view.offset)


def _is_plain(x: View) -> bool:
    return x.is_dense and x.offset % 4 == 0


def _same_elements(a: View, b: View) -> bool:
    return (a.offset, a.strides, a.dtype) == (b.offset, b.strides, b.dtype)


def _as_words(views: Sequence[View]) -> list[View] | None:
    """The fast path for contiguous runs of any type: the same bytes as 32-bit words."""
    words = []
    for view in views:
        *outer, length = view.shape
        counts = [n * view.dtype.itemsize for n in (view.offset, length, *view.strides[:-1])]
        if view.strides[-1] != 1 or any(count % 4 for count in counts):
            return None
        offset, length, *strides = (count // 4 for count in counts)
        words.append(View(view.data, UINT32, (*outer, length), (*strides, 1), offset))
    return words


def lane_modes(
    views: dict[str, View], axis: int = -1, lanes: int = 4
) -> tuple[tuple[str, str], ...]:
    """How each operand yields `lanes` neighbours along `axis`: see `load_lanes` in formula.wgsl."""
    if lanes == 1:
        return tuple((name, "same") for name in views)
    modes = {name: "strided" if x.strides[axis] else "same" for name, x in views.items()}
    modes |= {name: "vector" for name, x in views.items() if lanes == 4 and x.has_vectors(axis)}
    return tuple(modes.items())


def vector_names(modes: Sequence[tuple[str, str]]) -> list[str]:
    return [name for name, mode in modes if mode == "vector"]


def dispatch_formula(
    ctx: Context, compiled: CompiledFormula, inputs: Sequence[View], out: View
) -> None:
    """Run a compiled formula into `out`. The inputs must already have its shape."""
    if out.size == 0:
        return
    whole = coalesce([*inputs, out], order=out.memory_order())
    limit = ctx.target.max_span
    if out.data.nbytes > limit and any(x.data is out.data for x in inputs):
        limit = limit // 2 - ALIGNMENT  # A source that overlaps the target shares its binding.
    for *sources, target in pieces(whole, limit):
        reads = {f"x{index}": source for index, source in enumerate(sources)}
        *outer, length = target.shape
        # A last, partial vector may spill into the padding at the end of the data.
        end = (target.offset + length) * target.dtype.itemsize
        spills = not outer and end == target.data.capacity * target.data.dtype.itemsize
        lanes = 4 if target.has_vectors() and (length % 4 == 0 or spills) else 1
        modes = lane_modes(reads, lanes=lanes)
        shape = (*outer, ceil_div(length, lanes))
        params: dict[str, Param] = {"count": math.prod(shape), "shape": shape, **compiled.params}
        for name, view in {**reads, "y": target}.items():
            params[f"{name}_strides"] = (*view.strides[:-1], view.strides[-1] * lanes)
            params[f"{name}_step"] = view.strides[-1]
        ctx.dispatch(
            "elementwise/map",
            ceil_div(math.prod(shape), THREADS),
            reads,
            {"y": target},
            params,
            vectors=vector_names(modes) + ["y"] * (lanes == 4),
            flops=target.size if compiled.code.lines else 0,  # A copy computes nothing.
            formula=compiled.code,
            modes=modes,
        )
