"""Layers of one kind that do not depend on each other, as one layer whose dispatches merge."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from wgpu_runtime.ops.attention import contrib, rotary  # noqa: F401 (register their operators)
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.cutting.demand import CUT_RULES, Demand
from wgpu_runtime.ops.index import gather  # noqa: F401
from wgpu_runtime.ops.norm.contrib import MICROSOFT
from wgpu_runtime.ops.registry import FUSED, OPERATORS
from wgpu_runtime.ops.view import View

#: The name of the fused layer for each operator. It has the inputs of one member after the other.
SIBLINGS = {
    ("", "Concat"): "Concats",
    ("", "GatherElements"): "ElementGathers",
    ("", "RotaryEmbedding"): "RotaryEmbeddings",
    (MICROSOFT, "RotaryEmbedding"): "ContribRotaryEmbeddings",
    (FUSED, "Rotation"): "Rotations",
}
MAX_SIBLINGS = 4


def _members(inputs: Sequence[Any], count: int) -> list[Sequence[Any]]:
    each = len(inputs) // count
    return [inputs[start : start + each] for start in range(0, len(inputs), each)]


def _run(kind: tuple[str, str], ctx: Context, *inputs: Any, **attributes: Any) -> list[View]:
    ctx.overwritable = set()  # What dies with this layer may still be read by a later member.
    with ctx.together():
        members = _members(inputs, ctx.output_count)
        return [OPERATORS[kind](ctx, *own, **attributes) for own in members]


def _cut(kind: tuple[str, str], it: Demand, *inputs: Any, **attributes: Any) -> None:
    """Each member by its own rule, along the axes that all results share."""
    if kind not in CUT_RULES or len(set(map(len, it.shapes))) > 1:
        return
    wanted = {x: part for x, part in it.wanted.items() if len({y[x] for y in it.shapes}) == 1}
    demands = []
    for own, shape in zip(_members(inputs, len(it.shapes)), it.shapes, strict=True):
        demands.append(Demand(own, [shape], wanted, it.layer))
        CUT_RULES[kind](demands[-1], *own, **attributes)
    if all(each.made == demands[0].made for each in demands):
        it.made, it.reads = demands[0].made, [box for each in demands for box in each.reads]


for _kind, _name in SIBLINGS.items():
    _member = OPERATORS[_kind]
    _starts = [index * _member.arity for index in range(MAX_SIBLINGS)]
    OPERATORS[FUSED, _name] = dataclasses.replace(
        _member,
        run=functools.partial(_run, _kind),
        host_inputs=frozenset(start + at for start in _starts for at in _member.host_inputs),
    )
    CUT_RULES[FUSED, _name] = functools.partial(_cut, _kind)
