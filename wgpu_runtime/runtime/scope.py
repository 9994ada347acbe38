"""`Scope`: the names of one run of a program, their values, and the tensors shown for them."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from wgpu_runtime.compiler import Program, Segment
from wgpu_runtime.dtypes import STORABLE
from wgpu_runtime.errors import InputError, TensorDisposedError, UnsupportedError, suggest
from wgpu_runtime.memory import (
    Allocation,
    Owner,
    Tensor,
    TensorAllocator,
    allocation_of,
    host_values,
    is_polled,
    is_valid,
    release,
    tensor_over,
)
from wgpu_runtime.ops import Value
from wgpu_runtime.runtime.replay import Replayer


class Scope:
    """A value is plain data, and gets a `Tensor` only when user code asks for one.

    `inputs` are looked up when a name has no value. `replayer` is None on the CPU backend.
    """

    def __init__(
        self, program: Program, replayer: Replayer | None, inputs: Mapping[str, Any]
    ) -> None:
        self.program = program
        self.replayer = replayer
        self.inputs = inputs
        #: Only `put` adds to them.
        self.values: dict[str, Value] = {}
        #: By the id of a memory, the names that have or once had it. Kept from its first use on.
        self._holders: defaultdict[int, set[str]] | None = None
        #: The tensors that user code was given, each with the memory that it had then.
        self.shown: dict[str, tuple[Tensor, Allocation | None]] = {}
        self._released: dict[str, str] = {}

    @property
    def device(self) -> Replayer:
        assert self.replayer is not None
        return self.replayer

    def get(self, name: str) -> Value:
        if name in self.shown:
            # User code may have written to the tensor, moved it or disposed of it.
            tensor, memory = self.shown[name]
            if memory is None or allocation_of(tensor) is not memory or memory.written:
                is_there = self.replayer and tensor.data.on_gpu
                return self.device.value_of(tensor) if is_there else Value(host_values(tensor))
        value = self.values.get(name)
        if value is None:
            return self._from_outside(name)
        if value.data is not None and value.data.data is not None:
            value.data.flush()  # The write may have come through another name for it.
        return value

    def _from_outside(self, name: str) -> Value:
        if constant := self.program.constants.get(name):
            return Value(constant.array())
        if name in self.inputs:
            return self.value_of(self.inputs[name])
        if name in self.program.optional_inputs:
            return Value(None)
        if name in self._released:
            raise TensorDisposedError(
                f"The tensor {name!r} was released by {self._released[name]}. To keep it, name it "
                "in run(inputs, outputs=[...]), or take ownership of it in time."
            )
        if name in self.program.inputs:
            raise InputError(f"The input {name!r} is missing. Give it to set_input first.")
        if any(name in layer.outputs for layer in self.program.layers):
            raise InputError(f"The tensor {name!r} has not been computed yet. Execute first.")
        raise InputError(
            f"There is no tensor {name!r}.{suggest(name, [*self.values, *self.program.outputs])} "
            "If it was fused away, name it in run(inputs, outputs=[...]) or pass optimize=False."
        )

    def value_of(self, given: Any) -> Value:
        """Of an input as a user gives it."""
        if isinstance(given, Tensor):
            return self.replayer.value_of(given) if self.replayer else Value(given.numpy())
        if not isinstance(given, Value):
            return Value(given)
        if given.data is not None:
            given.data.flush()
            if given.data.faults is not None:
                self.device.inherit(given.data.faults)
        return given

    def imports(self, segment: Segment) -> dict[str, Value]:
        """What a segment reads. Blocks for those that shape its work and are on the device."""
        imports = {name: self.get(name) for name in segment.imports}
        imports.update((name, self.on_host(name)) for name in segment.by_value)
        return imports

    def on_host(self, name: str) -> Value:
        value = self.get(name)
        if not value.on_host:
            value = value._replace(host=self.download(value))
            if name not in self.shown:
                self.put(name, value)
        return value

    def on_device(self, name: str, into: Allocation | None = None) -> Value:
        value = self.get(name)
        if value.spec is None:
            value = self.device.upload(value.host, into)
            self.device.named(name, value)
            if name not in self.shown:
                self.put(name, value)
        return value

    def download(self, value: Value) -> Any:
        """The value on the host, where a sequence is a list. Blocks."""
        if value.on_host:
            return value.host
        if value.items is not None:
            return [self.download(item) for item in value.items]
        return self.device.download(value)

    def spilled(self, value: Value) -> Value:
        """The value on the host alone, if the run spills."""
        if value.spec is None or not self.device.spills:
            return value
        return Value(value.host if value.on_host else self.device.download_in_chunks(value))

    def spill(self, segment: Segment) -> None:
        """Move a segment's results off the device, and what it uploaded."""
        for name in (*segment.imports, *segment.exports):
            value = self.values.get(name)
            if value and name not in self.shown and (value.on_host or name not in segment.imported):
                self.put(name, self.spilled(value))

    def put(self, name: str, value: Value) -> None:
        self.values[name] = value
        if self._holders is not None:
            self._holders[id(value.data)].add(name)

    def has_other_name(self, memory: Allocation, name: str) -> bool:
        if self._holders is None:
            index = defaultdict(set)
            for other, value in self.values.items():
                index[id(value.data)].add(other)
            self._holders = index  # Only when it is whole, since Ctrl-C may come at any time.
        holders = self._holders[id(memory)]
        holders -= {x for x in holders if x not in self.values or self.values[x].data is not memory}
        return bool(holders - {name})

    def bind(self, name: str, value: Value) -> None:
        if name in self.shown:
            self.release(name, f"the binding of another tensor to {name!r}")
        if name:
            self.put(name, value)

    def release(self, name: str, reason: str) -> None:
        value, shown = self.values.pop(name, None), self.shown.pop(name, None)
        if value is not None:
            self._released[name] = reason
            if self.replayer is not None:
                self.replayer.releasing(value, reason)
        if shown is not None:
            if is_valid(shown[0]):
                shown[0].upload_if_dirty()  # Other names for its memory live on.
            release(shown[0], reason)

    def skip(self, name: str, reason: str) -> None:
        """It will have no value, and asking for one tells why."""
        self._released[name] = reason

    def close(self, reason: str, allocator: TensorAllocator) -> None:
        """Release all. A tensor that user code is polling for becomes the user's."""
        for tensor, _ in self.shown.values():
            if is_polled(tensor):
                allocator.waive_ownership(tensor)
            else:
                release(tensor, reason, aliases=True)
        self.shown.clear()
        for name in list(self.values):
            self.release(name, reason)

    def show(self, name: str, owner: TensorAllocator, private: Collection[str]) -> Tensor:
        """A row-major tensor for the value. For a strided or `private` one, that is a copy."""
        value = self.get(name)
        if name not in self.shown:
            memory = None
            if value.spec is not None:
                is_copied = name in private or not value.is_whole
                memory = (self.device.copy(value) if is_copied else value).data
                memory.written = False
                tensor = tensor_over(memory, value.dtype, value.shape, name, owner)
            else:
                array = self._array(name, value)
                tensor = tensor_over(array, array.dtype, array.shape, name, owner)
            self.put(name, value)
            self.shown[name] = tensor, memory
        tensor, memory = self.shown[name]
        if memory is not None and memory.owner in (Owner.RUN, Owner.ARENA) and not memory.written:
            memory.faults = self.device.faults
        return tensor

    def _array(self, name: str, value: Value) -> Any:
        array = value.host
        if not isinstance(array, np.ndarray) or array.dtype not in STORABLE:
            raise UnsupportedError(
                f"{name!r} is not a numeric tensor, so no Tensor can hold it. Get it from run()."
            )
        if name not in self.program.constants:
            return np.array(array, order="C")
        constant = np.asarray(array, order="C").view()
        constant.flags.writeable = False
        return constant
