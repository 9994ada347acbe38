"""Runs a control flow or sequence layer: its subgraphs get frames on the same machine."""

import functools
from collections.abc import Hashable
from typing import TYPE_CHECKING

from wgpu_runtime.compiler.program import Program, Segment, Step
from wgpu_runtime.dtypes import STORABLE, Array
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.control.runner import Body, Control, Runner, Value
from wgpu_runtime.ops.view import View

if TYPE_CHECKING:
    from wgpu_runtime.runtime.frame import Frame

#: The host waits for the device after this many rounds, so that a long loop's queue stays short.
_ROUNDS_AHEAD = 64


def run_control(frame: "Frame", step: Step, operator: Control) -> None:
    layer, runner = step.layer, _Runner(frame, step)
    inputs = [frame.lend(name) if name else None for name in layer.inputs]
    bodies = {name: _Body(frame, program) for name, program in step.bodies.items()}
    results = operator.run(runner, *inputs, **{**layer.attributes, **bodies})
    values = [results] if isinstance(results, Value) else results
    for name, value in zip(layer.outputs, values, strict=False):
        if name:
            frame.bind(name, frame.share(value, name))
            if value.view is not None:
                frame.machine.note_name(name, value.view)
                if name in frame.exports:
                    frame.whole(name)


class _Runner(Runner):
    def __init__(self, frame: "Frame", step: Step) -> None:
        self.layer = step.layer
        self._frame = frame
        self._step = step

    @property
    def ctx(self) -> Context:
        return self._frame.context(self._step)

    def read(self, value: Value) -> Array:
        return self._frame.fetch(value)

    def place(self, value: Value) -> Value:
        if value.view is None and self._frame.on_gpu and value.dtype in STORABLE:
            return self.hold(View.over(self._frame.machine.upload(value.host), value.shape))
        return value

    def hold(self, view: View) -> Value:
        return self._frame.value_holding("", view)


class _Body(Body):
    """A subgraph, for one execution of its layer."""

    def __init__(self, outer: "Frame", program: Program) -> None:
        self.inputs, self.outputs = program.parameters, program.results
        self._outer = outer
        self._program = program
        self._rounds = 0
        self._signatures: dict[Segment, Hashable] = {}

    def __call__(self, *arguments: Value) -> list[Value]:
        outer, program = self._outer, self._program
        self._rounds += 1
        if outer.on_gpu and self._rounds % _ROUNDS_AHEAD == 0:
            outer.machine.wait()
        given = {info.name: value for info, value in zip(self.inputs, arguments, strict=True)}
        frame = outer.nested(program, functools.partial(self._source, given))
        try:
            for segment in program.segments:
                self._run(frame, segment)
            return [frame.lend(name) for name in program.outputs]
        finally:
            for name in list(frame.values):
                frame.release(name, "the end of its subgraph")

    def _source(self, given: dict[str, Value], frame: "Frame", name: str) -> Value:
        if name in given:
            return frame.share(given[name], name)
        if name in self._program.device_reads:
            self._outer.view(name)  # One upload for all rounds, and a plan feeds it by this name.
        return frame.share(self._outer.get(name), name)

    def _run(self, frame: "Frame", segment: Segment) -> None:
        if self._outer.on_gpu and self._outer.machine.works_in_place:
            # The machine is recording or following a plan, to which this is all one step.
            for step in segment.steps:
                frame.complete(step)
        elif self._outer.on_gpu and segment.recordable and self._repeats(frame, segment):
            frame.machine.run_segment(frame, segment)
            for name in segment.exports:
                if (view := frame.values[name].view) and isinstance(view.data, BufferTensorData):
                    view.data._leave_plan()
        else:
            frame.run(segment.steps)

    def _repeats(self, frame: "Frame", segment: Segment) -> bool:
        """A plan pays only if it is used again, so shapes that change in each round get none."""
        signature = tuple(
            frame.host(name).tobytes() if name in segment.by_value else frame.get(name).shape
            for name in segment.imports
        )
        last, self._signatures[segment] = self._signatures.get(segment, signature), signature
        return last == signature
