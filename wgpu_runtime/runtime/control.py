"""Runs a control flow or sequence layer. Its bodies are programs, with plans of their own."""

from collections.abc import Callable

from wgpu_runtime.compiler import Program, Step, StepInput, Use
from wgpu_runtime.dtypes import STORABLE, Array
from wgpu_runtime.gpu import notify, observers
from wgpu_runtime.ops import Body, Call, Runner, Value
from wgpu_runtime.runtime.scope import Scope
from wgpu_runtime.runtime.weights import Weights

#: The host waits for the device after this many rounds, so that a long loop's queue stays short.
_ROUNDS_AHEAD = 64


def run_control(
    scope: Scope, step: Step, weights: Weights, run_body: Callable[[Scope], None]
) -> list[Value]:
    assert step.control is not None
    inputs = [_handed_on(scope, weights, name) if name else None for name in step.layer.inputs]
    bodies = {name: _Body(scope, x, weights, run_body) for name, x in step.bodies.items()}
    try:
        runner, attributes = _Runner(scope, step), {**step.layer.attributes, **bodies}
        results = step.control.run(runner, *inputs, **attributes)
    except Step.ERRORS as error:
        raise step.explain(error, ()) from error.__cause__
    return [results] if isinstance(results, Value) else results


def _handed_on(scope: Scope, weights: Weights, name: str) -> Value:
    """A large constant is handed on from the device, and a small one from the host."""
    if name in scope.program.weights and not scope.device.spills:
        return weights.value(StepInput(name, Use.DEVICE), scope.program.constants[name], pin=True)
    value = scope.spilled(scope.get(name))
    return Value(value.host.copy()) if name in scope.shown and not value.spec else value


class _Runner(Runner):
    def __init__(self, scope: Scope, step: Step) -> None:
        self.layer, self._scope, self._title = step.layer, scope, step.title

    def call(self, call: Call, *values: Value) -> list[Value]:
        self._scope.device.title = self._title
        return self._scope.device.call(call, *values)

    def read(self, value: Value) -> Array:
        return self._scope.download(value)

    def place(self, value: Value) -> Value:
        device = self._scope.replayer
        is_needed = value.spec is None and device and not device.spills and value.dtype in STORABLE
        return self._scope.device.upload(value.host) if is_needed else value


class _Body(Body):
    """A subgraph, for one execution of its layer."""

    def __init__(
        self, outer: Scope, program: Program, weights: Weights, run: Callable[[Scope], None]
    ) -> None:
        self.inputs, self.outputs = program.parameters, program.results
        self._outer, self._program, self._weights, self._run = outer, program, weights, run
        self._rounds = 0

    def __call__(self, *arguments: Value) -> list[Value]:
        outer, program = self._outer, self._program
        self._rounds += 1
        if outer.replayer and self._rounds % _ROUNDS_AHEAD == 0:
            outer.replayer.wait()
        scope = Scope(program, outer.replayer, {})
        for info, value in zip(self.inputs, arguments, strict=True):
            scope.put(info.name, value)
        for name in program.captures:
            # What its kernels read is uploaded once, for all rounds.
            is_uploaded = name in program.device_reads and not outer.device.spills
            find = outer.on_device if is_uploaded else outer.get
            scope.put(name, find(name))
        if observers:
            notify("opened", dict(zip(self.inputs, arguments, strict=True)))
        self._run(scope)
        if observers:
            notify("left", program)
        return [_handed_on(scope, self._weights, name) for name in program.outputs]
