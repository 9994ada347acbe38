"""Runs a small program within one layer: a branch of an If, or a user's operator."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from wgpu_runtime.compiler.step import Step, StepInput, Use
from wgpu_runtime.dtypes import Array, stand_in
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.graph import packed
from wgpu_runtime.ops import Context, Packed, Part, TensorSpec, View

if TYPE_CHECKING:
    from wgpu_runtime.compiler.program import Program


def run_inline(ctx: Context, program: "Program", inputs: Mapping[str, View]) -> list[View]:
    """For a user's operator. The program's constants are uploaded at each run."""
    if len(program.segments) > 1 or not all(step.recordable for step in program.steps):
        raise UnsupportedError(
            "A shape or branch in it depends on data. Give such a step a node of its own in the "
            "model."
        )
    given = {StepInput(name, Use.DEVICE): view for name, view in inputs.items()}
    results = _Inlined(ctx, program, given, ctx.title).run()
    return [x if isinstance(x, View) else ctx.upload(np.asarray(x)) for x in results]


def branch_arguments(branches: Sequence["Program"]) -> tuple[StepInput, ...]:
    """What the branches of an If take from outside, weights included."""
    found: dict[StepInput, None] = {}
    for branch in branches:
        made = {name for layer in branch.layers for name in layer.outputs}
        reads = [x for step in branch.steps for x in step.arguments if x]
        reads += [
            StepInput(x, Use.DEVICE if x in branch.weights else Use.HOST) for x in branch.outputs
        ]
        found.update((x, None) for x in reads if x.name not in made)
    return tuple(found)


def run_branch(
    ctx: Context,
    condition: Array,
    *inputs: View | Array,
    then_branch: "Program",
    else_branch: "Program",
    arguments: Sequence[StepInput],
) -> list[View | Array]:
    """An If whose condition the host knows when the plan is made."""
    if np.size(condition) != 1:
        raise InputError(
            f"its condition must be one value, and has the shape {np.shape(condition)}"
        )
    given = dict(zip(arguments, inputs, strict=True))
    return _Inlined(ctx, then_branch if condition else else_branch, given).run()


class _Inlined:
    """The program's intermediate values are the outer layer's scratch."""

    def __init__(
        self, ctx: Context, program: "Program", given: Mapping[StepInput, Any], title: str = ""
    ) -> None:
        self._ctx = ctx
        self._program = program
        self._known = dict(given)
        #: Of the outer layer, if faults should name that and not the inner ones.
        self._title = title
        #: What the outer layer was given may have other readers, and is never overwritten.
        self._borrowed = {x.data for x in given.values() if isinstance(x, View)}

    def run(self) -> list[View | Array]:
        ctx = self._ctx
        outer = ctx.opset, ctx.output_count, ctx.prefers_dense, ctx.title, ctx.overwritable
        for step in self._program.steps:
            self._begin_part(step)
            self._run_step(step, prefers_dense=outer[2])
        self._begin_part(self._program)
        ctx.opset, ctx.output_count, ctx.prefers_dense, ctx.title, ctx.overwritable = outer
        return list(map(self._result, self._program.outputs))

    def _begin_part(self, marker: "Step | Program") -> None:
        if not self._title:  # A user's operator stays one layer.
            ctx = self._ctx
            ctx.parts.append(Part(marker, len(ctx.dispatches), len(ctx.allocated)))

    def _note(self, name: str, view: View) -> None:
        if name and not self._title:
            part, value = self._ctx.parts.pop(), (name, TensorSpec.of(view), view.data.number)
            self._ctx.parts.append(part._replace(values=(*part.values, value)))

    def _result(self, name: str) -> View | Array:
        """From the host if it is there: a value that derives from shapes may shape later work."""
        on_host, on_device = StepInput(name, Use.HOST), StepInput(name, Use.DEVICE)
        return self._get(
            on_device if on_device in self._known and on_host not in self._known else on_host
        )

    def _run_step(self, step: Step, prefers_dense: bool) -> None:
        ctx, call, known = self._ctx, step.call, self._known
        inputs = [argument and self._get(argument) for argument in step.arguments]
        held = [(key.name, x.data) for key, x in known.items() if isinstance(x, View)]
        ctx.overwritable = {
            data
            for name, data in held
            if name in step.dying and [other for _, other in held].count(data) == 1
        } - self._borrowed
        ctx.opset, ctx.output_count = call.opset, len(call.dense)
        ctx.prefers_dense, ctx.title = prefers_dense and any(call.dense), self._title or step.title
        try:
            results = call(ctx, inputs)
        except Step.ERRORS as error:
            raise error if self._title else step.explain(error, inputs) from error.__cause__
        for name, result in zip(step.layer.outputs, results, strict=False):
            known[StepInput(name, Use.DEVICE if isinstance(result, View) else Use.HOST)] = result
            if isinstance(result, View):
                self._note(name, result)
        for key in [key for key in known if key.name in step.dying]:
            del known[key]

    def _get(self, argument: StepInput) -> Any:
        name, use, packing = argument
        known = self._known
        if argument in known:
            return known[argument]
        if use is Use.SHAPE and (view := known.get(StepInput(name, Use.DEVICE))):
            return stand_in(view.shape, view.dtype)
        constant = self._program.constants.get(name)
        array = constant.array() if constant else known[StepInput(name, Use.HOST)]
        if use is not Use.DEVICE:
            return array
        view = self._ctx.upload(packed(array, packing) if packing else np.asarray(array))
        if packing:
            view = Packed(view.data, view.dtype, view.shape, view.strides, 0, array.shape)
        known[argument] = view
        self._note(name, view)
        return view
