"""Gives operators that have no epilogue of their own one over their result and any scalars.

Their kernels know nothing of it: `store_y` applies the formula. See common/access.wgsl.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.cutting import independent, movement  # noqa: F401 (register their rules)
from wgpu_runtime.ops.cutting.demand import CUT_RULES, Demand
from wgpu_runtime.ops.elementwise.formula import Formula, compile_formula
from wgpu_runtime.ops.elementwise.kernel import evaluate
from wgpu_runtime.ops.index import gather  # noqa: F401 (register their operators)
from wgpu_runtime.ops.norm import rows  # noqa: F401
from wgpu_runtime.ops.reduce import operators, scan  # noqa: F401
from wgpu_runtime.ops.registry import FUSED, OPERATORS
from wgpu_runtime.ops.view import View

#: The name of each one's fused layer, whose scalars come last. They store all of their result.
WITH_EPILOGUE = {
    (domain, name): f"Fused{name}"
    for domain, names in (
        ("", "CumSum GatherND LogSoftmax Pad ReduceMax ReduceMean ReduceSum Softmax"),
        (FUSED, "Reduce"),
    )
    for name in names.split()
}


def _split(inputs: Sequence[Any], epilogue: Formula) -> tuple[list[Any], Sequence[View]]:
    """The operator's own inputs, and the scalars."""
    own = list(inputs[: (count := len(inputs) + 1 - epilogue.arity)])
    while own[-1] is None:  # An older opset gives these as attributes.
        own.pop()
    return own, inputs[count:]


def _run(
    function: Callable[..., View], ctx: Context, *inputs: Any, epilogue: Formula, **attributes: Any
) -> View:
    own, scalars = _split(inputs, epilogue)
    result = function(ctx, *own, **attributes)
    compiled = compile_formula(epilogue, tuple(x.dtype for x in (result, *scalars)), "stored", True)
    if compiled.dtype == result.dtype and result.dtype.itemsize >= 4:
        reads = {f"scalar{at}": x for at, x in enumerate(scalars)}
        if ctx.amend(result, reads, compiled.params, on_store=compiled.code):
            return result
    ctx.overwritable |= {x.data for x in ctx.allocated}
    return evaluate(ctx, epilogue, result, *scalars, in_place=True)


def _cut(kind: tuple[str, str], it: Demand, *inputs: Any, epilogue: Formula, **more: Any) -> None:
    CUT_RULES[kind](it, *_split(inputs, epilogue)[0], **more)
    if it.function:
        it.run(_then(it.function), epilogue=epilogue, **it.attributes)


@functools.cache
def _then(function: Callable[..., View]) -> Callable[..., View]:
    return functools.partial(_run, function)


for _kind, _name in WITH_EPILOGUE.items():
    OPERATORS[FUSED, _name] = dataclasses.replace(
        OPERATORS[_kind], run=_then(OPERATORS[_kind]), takes_epilogue=True
    )
    if _kind in CUT_RULES:
        CUT_RULES[FUSED, _name] = functools.partial(_cut, _kind)
