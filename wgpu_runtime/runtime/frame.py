"""The named values of one execution, and the running of one layer over them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from wgpu_runtime.compiler.placement import reads_only_shape
from wgpu_runtime.compiler.program import Program, Step
from wgpu_runtime.dtypes import FLOAT64, STORABLE, Array, DType, Shape, stand_in
from wgpu_runtime.errors import (
    InputError,
    OutOfMemoryError,
    TensorDisposedError,
    UnsupportedError,
    suggest,
)
from wgpu_runtime.gpu.launch import Launch
from wgpu_runtime.limits import MAX_RANK, check_rank
from wgpu_runtime.memory.allocator import AllocScope, TensorAllocator
from wgpu_runtime.memory.array_data import ArrayTensorData
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.memory.faults import fault_code
from wgpu_runtime.memory.tensor import Tensor
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.control.runner import Control, Value
from wgpu_runtime.ops.elementwise.kernel import copy
from wgpu_runtime.ops.registry import Operator, Packing
from wgpu_runtime.ops.view import View
from wgpu_runtime.runtime.control import run_control
from wgpu_runtime.runtime.machine import Machine


@functools.lru_cache(maxsize=256)
def fault_code_in(step: Step, fault: str) -> int:
    return fault_code(f"In {step.title}, {fault}")


class Frame:
    """`source` gives the value of a name that no layer here makes, or None."""

    def __init__(
        self,
        program: Program,
        allocator: TensorAllocator,
        machine: Machine | None,
        source: Callable[["Frame", str], Value | None],
    ) -> None:
        self.program = program
        self.allocator = allocator
        self.values: dict[str, Value] = {}
        #: These leave the frame row-major, in data of their own.
        self.exports = program.output_set
        self._machine = machine
        self._source = source
        self._released: dict[str, str] = {}

    @property
    def machine(self) -> Machine:
        assert self._machine is not None
        return self._machine

    @property
    def on_gpu(self) -> bool:
        return self._machine is not None

    def nested(self, program: Program, source: Callable[["Frame", str], Value]) -> "Frame":
        return Frame(program, self.allocator, self._machine, source)

    def context(self, step: Step) -> Context:
        return LayerContext(self, step)

    def run(self, steps: Iterable[Step]) -> None:
        """The layer loop."""
        try:
            for step in steps:
                self.prepare(step)
                self.complete(step)
        finally:
            self.allocator.post_layer_cleanup()

    def complete(self, step: Step) -> None:
        self.execute(step)
        self.dispose_after(step)
        self.allocator.post_layer_cleanup()

    def prepare(self, step: Step) -> None:
        if self._machine is not None:
            self._machine.enter(step)

    def execute(self, step: Step) -> None:
        layer = step.layer
        if isinstance(step.operator, Control):
            inputs: list[Any] = []
        elif isinstance(step.operator, Operator):
            inputs = [self._argument(step, index) for index in range(len(layer.inputs))]
        elif reads_only_shape(layer):
            inputs = [self._shape_alone(layer.inputs[0])]
        else:
            inputs = [self.host(name) for name in layer._reads]
        try:
            if isinstance(step.operator, Control):
                run_control(self, step, step.operator)
            elif isinstance(step.operator, Operator):
                self._execute_on_device(step, step.operator, inputs)
            else:
                for name, result in zip(layer.outputs, step.operator(*inputs), strict=True):
                    self.bind(name, Value(result))
        except (InputError, UnsupportedError, OutOfMemoryError) as error:
            raise _in_layer(error, step, inputs) from error.__cause__

    def dispose_after(self, step: Step) -> None:
        for name in step.dying:
            self.release(name, f"the end of its last reader, {step.title}")

    def get(self, name: str) -> Value:
        value = self.values.get(name)
        if value is None:
            constant = self.program.constants.get(name)
            value = Value(constant.array()) if constant else self._source(self, name)
            if value is None and name not in self.program.optional_inputs:
                raise self._missing(name)
            value = value or Value(None)
            self.values[name] = value
        elif value.tensor is not None:
            # A user may have disposed of the tensor, written to it, or moved it.
            data = value.tensor.data
            data._flush_cache()
            if value.tensor._made_at is not None:
                value = self.values[name] = self.value_over(value.tensor)
        return value

    def value_over(self, tensor: Tensor) -> Value:
        data = tensor.data
        data._flush_cache()
        if isinstance(data, BufferTensorData):
            return Value(view=View.over(data, tensor.shape), tensor=tensor)
        if isinstance(data, ArrayTensorData):
            data._block = None  # A host layer may give a view of it, so no pool may hand it on.
        return Value(data._cached(tensor.size).reshape(tensor.shape), tensor=tensor)

    def bind(self, name: str, value: Value) -> None:
        old = self.values.get(name)
        if old is not None and old.tensor is not value.tensor:
            self.release(name, f"the binding of another tensor to {name!r}")
        if name:
            self.values[name] = value

    def bind_view(self, name: str, view: View) -> Value:
        value = self.value_holding(name, view)
        self.bind(name, value)
        self.machine.note_name(name, view)
        return value

    def value_holding(self, name: str, view: View) -> Value:
        if view.data._readonly:
            return Value(view=view)
        shape = view.shape if view.is_whole else (view.data.capacity,)
        return Value(view=view, tensor=self.allocator._wrap(view.data, shape, name=name))

    def share(self, value: Value, name: str = "") -> Value:
        """The same data, with a hold on it that outlasts the release of `value`."""
        if value.view is None:
            host = value.host if value.tensor is None else value.host.copy()
            return Value(host) if value.items is None else Value(items=value.items)
        shared = self.value_holding(name, value.view)
        shared.host, shared.on_host = value.host, value.on_host
        return shared

    def lend(self, name: str) -> Value:
        """A value for control flow to hand on."""
        if name in self.program.weights:
            return Value(view=self.view(name))
        return self.share(self.get(name))

    def release(self, name: str, reason: str) -> None:
        value = self.values.pop(name, None)
        if value is not None:
            self._released[name] = reason
            if value.tensor is not None:
                value.tensor._release(reason)

    def forget(self, name: str, reason: str) -> None:
        """Unbind a name and leave its tensor alone."""
        del self.values[name]
        self._released[name] = reason

    def view(self, name: str, packing: Packing | None = None) -> View:
        constant = self.program.constants.get(name)
        if constant is not None:
            return self.machine.weights.view(name, constant, packing)
        value = self.get(name)
        if value.view is not None:
            return value.view
        if not isinstance(value.host, np.ndarray) or value.host.dtype not in STORABLE:
            raise UnsupportedError(
                f"The value {name!r} is not a numeric tensor, so the device cannot take it. "
                'Use backend="cpu".'
            )
        view = View.over(self.machine.upload(value.host, name), value.shape)
        if value.tensor is None:
            value.view, value.tensor = view, self.allocator._wrap(view.data, view.shape, name=name)
        return view

    def host(self, name: str) -> Any:
        value = self.get(name)
        return value.host if value.on_host else self.fetch(self.whole(name))

    def fetch(self, value: Value) -> Any:
        """The value on the host, where a sequence is a list. Blocks."""
        if not value.on_host:
            if value.view is not None:
                value.host = LayerContext(self, None).read(value.view)
            else:
                value.host = [self.fetch(item) for item in value.items or ()]
            value.on_host = True
        return value.host

    def whole(self, name: str) -> Value:
        """The value as it leaves the frame: a tensor row-major, and a sequence on the host."""
        value = self.get(name)
        if value.items is not None:
            self.fetch(value)
        if value.view is not None and not value.view.is_whole:
            return self.bind_view(name, copy(LayerContext(self, None), value.view))
        return value

    def _argument(self, step: Step, index: int) -> View | Array | None:
        assert isinstance(step.operator, Operator)
        name = step.layer.inputs[index]
        if not name:
            return None
        if index in step.operator.host_inputs:
            return self.host(name)
        return self.view(name, step.packings.get(index))

    def _shape_alone(self, name: str) -> Array:
        known = self.program.constants.get(name) or self.get(name)
        return stand_in(known.shape, known.dtype)

    def _execute_on_device(self, step: Step, operator: Operator, inputs: Sequence[Any]) -> None:
        layer = step.layer
        types = [x.dtype if isinstance(x, View) else None for x in inputs]
        if reason := operator.refused_type(types):
            raise UnsupportedError(reason)
        has_float64 = any(dtype is not None and dtype == FLOAT64 for dtype in types)
        if has_float64 and operator.float64 and not self.machine.target.float64:
            raise UnsupportedError('the device has no float64; use backend="cpu"')
        ctx = LayerContext(self, step)
        results = operator.run(ctx, *inputs, **layer.attributes)
        views = [results] if isinstance(results, View) else results
        if len(views) < len(layer.outputs):
            raise InputError(f"the model names {len(layer.outputs)} outputs of its {len(views)}")
        for name, view in zip(layer.outputs, views, strict=False):
            if view.ndim > MAX_RANK:
                check_rank(view.ndim, f"The tensor {name!r} of {step.title}")
            if name:
                is_ready = view.is_whole or name not in self.exports
                self.bind_view(name, view if is_ready else copy(ctx, view))
        for name in ctx.overwritten:
            self.release(name, f"{step.title}, which wrote its result over it")

    def _missing(self, name: str) -> Exception:
        if name in self._released:
            return TensorDisposedError(
                f"The tensor {name!r} was released by {self._released[name]}. To keep it, name it "
                "in run(inputs, outputs=[...]), or take ownership of it in time."
            )
        if name in self.program.inputs:
            return InputError(f"The input {name!r} is missing. Give it to set_input first.")
        if any(name in layer.outputs for layer in self.program.layers):
            return InputError(f"The tensor {name!r} has not been computed yet. Execute first.")
        return InputError(
            f"There is no tensor {name!r}.{suggest(name, [*self.values, *self.exports])} If it "
            "was fused away, name it in run(inputs, outputs=[...]) or pass optimize=False."
        )


class LayerContext(Context):
    def __init__(self, frame: Frame, step: Step | None) -> None:
        self._frame = frame
        self._machine = frame.machine
        self._step = step
        self.target = frame.machine.target
        self.opset = step.layer.opset if step else 0
        self.output_count = len(step.layer.outputs) if step else 1
        self.prefers_dense = step is None or not frame.exports.isdisjoint(step.layer.outputs)
        self.overwritten: list[str] = []

    @functools.cached_property
    def title(self) -> str:  # type: ignore[override]
        self._machine.note_title()
        return self._step.title if self._step else "a copy"

    def _purpose(self) -> str:
        names = self._step.layer.outputs if self._step else ()
        return f", for {' and '.join(map(repr, filter(None, names)))}," if any(names) else ""

    def _fault_code(self, fault: str) -> int:
        assert self._step is not None
        self._machine.note_fault(fault)
        return fault_code_in(self._step, fault)

    def _as_scratch(self, data: BufferTensorData, shape: Shape) -> BufferTensorData:
        if self._step is not None:
            self._frame.allocator._wrap(data, shape, AllocScope.INTERNAL_TO_LAYER)
        return data

    def _allocate(self, shape: Shape, dtype: DType) -> BufferTensorData:
        return self._as_scratch(self._machine.allocate(shape, dtype), shape)

    def _launch(self, launch: Launch) -> None:
        self._machine.launch(launch)

    def _fault_word(self) -> BufferTensorData:
        return self._machine.fault_word()

    def read(self, view: View) -> Array:
        return self._machine.read(view if view.is_whole else copy(self, view))

    def run_counter(self) -> View:
        return View.over(self._machine.run_counter(), (2,))

    def upload(self, array: Array) -> View:
        return View.over(self._as_scratch(self._machine.upload(array), array.shape), array.shape)

    def may_overwrite(self, view: View) -> bool:
        if self._step is None or not self._machine.works_in_place:
            return False
        holders = list(view.data._tensors.values())
        if len(holders) != 1 or holders[0]._made_at is not None:
            return False
        name = holders[0]._name
        if name not in self._step.dying:
            return False
        self.overwritten.append(name)
        return True


def _in_layer(error: Exception, step: Step, inputs: Sequence[Any]) -> Exception:
    """Operators raise a bare clause. This adds the layer and its inputs, once."""
    clause = str(error)
    if clause.endswith(".") or "\n" in clause:
        return error
    described = ", ".join(
        f"{x.dtype}{list(getattr(x, 'source_shape', x.shape))}"
        for x in inputs
        if hasattr(x, "shape")
    )
    remedy = " Check the shapes and values of the model's inputs." * isinstance(error, InputError)
    given = f", with inputs {described}" if described else ""
    return type(error)(f"In {step.title}{given}: {clause}.{remedy}")
