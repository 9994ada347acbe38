"""One model prepared for one backend: the state behind a `ModelStorage`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from wgpu_runtime.callers import warn
from wgpu_runtime.compiler.placement import summarize
from wgpu_runtime.compiler.program import Options, Program, Segment, compile_program
from wgpu_runtime.errors import InputError, OutOfMemoryError
from wgpu_runtime.gpu.observers import notify, observers
from wgpu_runtime.graph.model import Model
from wgpu_runtime.memory.allocator import TensorAllocator
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.memory.tensor import Tensor
from wgpu_runtime.runtime.engine import Engine
from wgpu_runtime.runtime.frame import Frame, Value
from wgpu_runtime.runtime.inputs import check_input, check_together, declared_input, stand_ins

Result = TypeVar("Result")


class Session:
    def __init__(
        self, model: Model, allocator: TensorAllocator, options: Options, warns: bool = True
    ) -> None:
        self.model = model
        self.allocator = allocator
        self.options = options
        self.engine = Engine(allocator) if options.on_gpu else None
        #: Set by `set_input`, and kept from one execution to the next.
        self.inputs: dict[str, Any] = {}
        self._declared = {info.name: info for info in model.inputs}
        self._warns = warns
        self._warned: set[str] = set()
        try:
            self.program = self.compile([output.name for output in model.outputs])
            self._place_weights()
        except BaseException:
            if self.engine:
                self.engine.dispose()
            raise
        self.frame = self._new_frame(self.program, self.inputs)

    def compile(self, outputs: Sequence[str]) -> Program:
        program = compile_program(self.model, outputs, self.options)
        news = {x: why for x, why in program.host_reasons.items() if x.name not in self._warned}
        if news and self.engine and self._warns:
            self._warned.update(layer.name for layer in news)
            warn(
                f"These layers run on the host, which is slow:{summarize(news)}\n"
                "worker.host_layers lists them; host_fallback=False makes this an error."
            )
        return program

    def _place_weights(self) -> None:
        constants = self.program.constants
        for name, packing in self.program.device_constants():
            assert self.engine is not None
            self.engine.weights.view(name, constants[name], packing)
        needed = {name: constants[name].array() for name in self.program.host_constants}
        for constant in constants.values():
            constant.forget()
        for name, array in needed.items():
            constants[name].keep(array)

    def plan_ahead(self, shapes: Mapping[str, Any]) -> None:
        """Plan the first segment, if shapes alone decide it."""
        arrays = stand_ins(self.model, self.program.inputs, shapes)
        for segment in self.program.segments[:1]:
            if self.engine and segment.recordable and not segment.by_value:
                imports = {name: arrays[name] for name in segment.imports}
                self.engine.guide = self.engine.plan(self.program, segment, imports)
                self.engine.make_room(self.engine.guide)

    def accept(self, name: str, value: Any, *, snapshot: bool) -> Any:
        """A checked input, which the next execution will not disturb."""
        value = check_input(self._declared.get(name) or declared_input(self.model, name), value)
        if not isinstance(value, Tensor):
            return value.copy() if snapshot and isinstance(value, np.ndarray) else value
        self.check_device(name, value)
        is_ours = any(held.tensor is value for held in self.frame.values.values())
        if is_ours or (self.engine and self.engine.arena.holds(value.data)):
            if isinstance(value.data, BufferTensorData):
                return Tensor._internal(value.data._copy(value.size), value.shape, name)
            return value.numpy()
        return value

    def check_device(self, name: str, tensor: Tensor) -> None:
        if self.engine and tensor.data.on_gpu and not tensor._lives_on(self.engine.device):
            raise InputError(
                f"The tensor given for {name!r} is on another device. Pass tensor.numpy(), or "
                "upload it with wgpu_runtime.tensor(array, device)."
            )

    def begin(self, program: Program, inputs: Mapping[str, Any], reason: str) -> None:
        """Release what the last execution left, and start a new one."""
        for name, value in list(self.frame.values.items()):
            data = (
                value.tensor.data if value.tensor is not None and value.tensor._is_valid else None
            )
            if isinstance(data, BufferTensorData) and data._scheduled is not None:
                # Someone is polling for these values, so the tensor becomes theirs.
                assert value.tensor is not None
                if value.tensor._made_at is not None:
                    self.allocator.waive_ownership(value.tensor)
                    continue
            self.frame.release(name, reason)
        self.allocator.post_layer_cleanup()
        if self.engine:
            self.engine.begin(reason)
        if observers:
            notify("began", program)
        self.frame = self._new_frame(program, inputs)

    def execute(self, program: Program, inputs: Mapping[str, Any]) -> None:
        """A whole run: each segment is replayed from its plan, or run directly."""
        check_together(self.model, program.inputs, inputs)
        given = dict(inputs)
        is_set = inputs is self.inputs
        self.begin(program, inputs if is_set else given, "the next execution of its worker")
        try:
            for segment in program.segments:
                if self.engine and segment.recordable:
                    self.engine.run_segment(self.frame, segment, self._lend(segment, given))
                else:
                    self.frame.run(segment.steps)
            for name in () if is_set else given.keys() & program.output_set:
                self.frame.get(name)
        finally:
            given.clear()  # Or the frame would keep the caller's tensors alive until the next run.

    def retrying(self, run: Callable[[], Result]) -> Result:
        """What earlier runs left in the arena, or planned for growth, must not fail this one."""
        has_slack = self.engine is not None and self.engine.has_plans
        try:
            return run()
        except OutOfMemoryError:
            if self.engine is None:
                raise
            self.begin(self.program, self.inputs, "a run that did not fit")
            self.engine.forget_plans()
            if not has_slack:
                raise
        return self.retrying(run)

    def _lend(self, segment: Segment, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """The inputs on the device that this segment only copies in, and is the last to read."""
        assert self.engine is not None
        lent = {}
        for name in segment.consumed:
            given = inputs.get(name)
            is_wanted = name in segment.by_value or name in self.frame.values
            data = given.data if isinstance(given, Tensor) and not is_wanted else None
            if isinstance(data, BufferTensorData):
                data._flush_cache()
                self.engine.inherit_faults(data)
                lent[name] = inputs[name]
        return lent

    def dispose(self, reason: str) -> None:
        self.inputs.clear()
        self.begin(self.program, {}, reason)
        if self.engine:
            self.engine.dispose()

    def _new_frame(self, program: Program, inputs: Mapping[str, Any]) -> Frame:
        source = functools.partial(_input_value, self.engine, inputs)
        return Frame(program, self.allocator, self.engine, source)


def _input_value(
    engine: Engine | None, inputs: Mapping[str, Any], frame: Frame, name: str
) -> Value | None:
    if name not in inputs:
        return None
    given = inputs[name]
    if not isinstance(given, Tensor):
        return Value(given)
    if engine is None or not isinstance(given.data, BufferTensorData):
        return Value(given.numpy())
    engine.inherit_faults(given.data)
    # A second tensor over the same data: releasing it leaves the user's own alone.
    return frame.value_over(frame.allocator._wrap(given.data, given.shape, name=name))
