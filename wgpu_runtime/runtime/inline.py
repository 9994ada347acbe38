"""Runs a small compiled program within one layer, on that layer's context."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wgpu_runtime.compiler.program import Program, Step
from wgpu_runtime.dtypes import Array, DType, Shape, stand_in
from wgpu_runtime.errors import UnsupportedError
from wgpu_runtime.gpu.launch import Launch
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.control.runner import Control
from wgpu_runtime.ops.registry import Operator, Packing
from wgpu_runtime.ops.view import Packed, View


def run_inline(ctx: Context, program: Program, inputs: Mapping[str, View]) -> list[View]:
    """Its intermediate values are the layer's scratch."""
    if len(program.segments) > 1 or not all(map(_can_be_inlined, program.steps)):
        raise UnsupportedError(
            "A shape or branch in it depends on data. Give such a step a node of its own in the "
            "model."
        )
    inner = _InnerContext(ctx, program, inputs)
    for step in program.steps:
        inner.run(step)
    return [inner.view(name) for name in program.outputs]


def _can_be_inlined(step: Step) -> bool:
    return step.recordable and not isinstance(step.operator, Control)


class _InnerContext(Context):
    def __init__(self, outer: Context, program: Program, inputs: Mapping[str, View]) -> None:
        self.target = outer.target
        self._outer = outer
        self._program = program
        self._views = dict(inputs)
        self._arrays: dict[str, Array] = {}
        #: The outer layer's inputs may have other readers, and are never overwritten.
        self._borrowed = [view.data for view in inputs.values()]
        self._dying: tuple[str, ...] = ()

    @property
    def title(self) -> str:  # type: ignore[override]
        return self._outer.title

    def run(self, step: Step) -> None:
        layer, operator = step.layer, step.operator
        if isinstance(operator, Operator):
            self.opset, self.output_count, self._dying = layer.opset, len(layer.outputs), step.dying
            self.prefers_dense = self._outer.prefers_dense and any(
                name in self._program.outputs for name in layer.outputs
            )
            arguments: list[Any] = [None] * len(layer.inputs)
            for index, name in enumerate(layer.inputs):
                if name and index in operator.host_inputs:
                    arguments[index] = self._array(name)
                elif name:
                    arguments[index] = self.view(name, step.packings.get(index))
            results = operator.run(self, *arguments, **layer.attributes)
            views = [results] if isinstance(results, View) else results
            self._views.update(zip(layer.outputs, views, strict=False))
        else:
            assert not isinstance(operator, Control)
            arrays = operator(*map(self._array, layer._reads))
            self._arrays.update(zip(layer.outputs, arrays, strict=True))
        for name in step.dying:
            self._views.pop(name, None)

    def _array(self, name: str) -> Array:
        if constant := self._program.constants.get(name):
            return constant.array()
        if name in self._arrays:
            return self._arrays[name]
        # The host asks only for the shape of what is on the device.
        return stand_in(self._views[name].shape, self._views[name].dtype)

    def view(self, name: str, packing: Packing | None = None) -> View:
        if packing:
            source = self._array(name)
            view = self.upload(packing(source))
            return Packed(view.data, view.dtype, view.shape, view.strides, 0, source.shape)
        if name not in self._views:
            self._views[name] = self.upload(np.asarray(self._array(name)))
        return self._views[name]

    def may_overwrite(self, view: View) -> bool:
        holders = [name for name, held in self._views.items() if held.data is view.data]
        return len(holders) == 1 and holders[0] in self._dying and view.data not in self._borrowed

    def _allocate(self, shape: Shape, dtype: DType) -> BufferTensorData:
        return self._outer._allocate(shape, dtype)

    def _launch(self, launch: Launch) -> None:
        self._outer._launch(launch)

    def _fault_word(self) -> BufferTensorData:
        return self._outer._fault_word()

    def upload(self, array: Array) -> View:
        return self._outer.upload(array)

    def run_counter(self) -> View:
        return self._outer.run_counter()
