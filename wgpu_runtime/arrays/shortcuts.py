"""Repeats a call of an array function without running the function's own Python.

A call qualifies if it read no values, and all that it did was to replay one recording, on no
tensors but its own. With other values in alike tensors it would then do the very same.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from wgpu_runtime.errors import TensorDisposedError
from wgpu_runtime.memory import (
    Allocation,
    Device,
    Owner,
    Tensor,
    active_trace,
    allocation_of,
    default_if_open,
    gpu_of,
    pool_of,
)
from wgpu_runtime.ops import TensorSpec, Value, dense_spec, revision
from wgpu_runtime.pytrees import key_of
from wgpu_runtime.runtime import Recording, Replayed, Replayer, replay_log


class _Shortcut(NamedTuple):
    recording: Recording
    title: str
    #: For each input of the recording, its position among the call's tensors, or None.
    sources: tuple[int | None, ...]
    #: The result, and its number among the recording's memories.
    spec: TensorSpec
    number: int

    @classmethod
    def of(
        cls, replayed: Replayed, given: list[Allocation], device: Device, result: Any
    ) -> "_Shortcut | None":
        """If the recording read the `given` memories alone, and made the result."""
        recording, title, references = replayed
        inputs, memories = recording.inputs, list[Any](x and x() for x in references)
        made = allocation_of(result) if type(result) is Tensor else None
        if made is None or made.written or made not in memories[inputs:]:
            return None
        read = [x() for x in references[:inputs] if x]
        if not all(x in given for x in read) or not (read or made.pool is pool_of(device)):
            return None
        sources = tuple(x and given.index(x) for x in memories[:inputs])
        spec = dense_spec(result.dtype, result.shape)
        return cls(recording, title, sources, spec, memories.index(made))

    def replay(self, given: list[Allocation], device: Device, parameter: float | None) -> Tensor:
        memories: list[Any] = [None if at is None else given[at] for at in self.sources]
        first = next(filter(None, memories), None)
        replayer = Replayer(first.pool if first else pool_of(device), self.title)
        for memory in memories:
            if memory and memory.faults:
                replayer.inherit(memory.faults)
        replayer.replay(self.recording.with_parameter(parameter), memories)
        return replayer.tensor(Value(None, self.spec, memories[self.number]))


@dataclass
class _Entry:
    calls: int = 0
    shortcut: _Shortcut | None = None


@functools.lru_cache(maxsize=1024)
def _entry(*key: Hashable) -> _Entry:
    return _Entry()


class _OpaqueError(Exception):
    """An argument may change what the function does, in a way that no key shows."""


def _describe(
    tensors: list[Tensor], given: list[Allocation], devices: list[Device], x: Any
) -> Hashable:
    """For `key_of`: all of a tensor but its values. Adds it, its memory and its device."""
    kind: Any = type(x)
    if kind is Tensor:
        memory = allocation_of(x)
        if memory is None or memory.owner is Owner.EXTERNAL:
            raise _OpaqueError
        tensors.append(x)
        given.append(memory)
        devices.append(memory.device)
        return x.dtype, x.shape, memory.nbytes, given.index(memory)
    if kind is Device:
        devices.append(x)
        return kind
    if kind is type or x is ... or isinstance(x, np.dtype):
        return kind, x
    if kind is not slice:
        raise _OpaqueError  # A long list too, which is data.
    return None


def call_by_shortcut(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    options: Mapping[str, Any],
    parameter: float | None = None,
) -> Any:
    """`function(*arguments, **options)`. It uses their one float only as `parameter`."""
    tensors: list[Tensor] = []
    given: list[Allocation] = []
    devices: list[Device] = []
    device = None
    if active_trace.get() is None and options.get("out") is None:
        fixed = (
            arguments
            if parameter is None
            else [float if type(x) is float else x for x in arguments]
        )
        try:
            key = key_of(
                (*fixed, *options.values()), functools.partial(_describe, tensors, given, devices)
            )
            device = devices[0] if devices else default_if_open()
        except (_OpaqueError, TensorDisposedError, RecursionError):
            pass
    if device is None or devices.count(device) < len(devices):
        return function(*arguments, **options)
    gpu = gpu_of(device)
    entry = _entry(function, gpu.target, revision(), parameter is None, key, *options)
    if entry.shortcut:
        return entry.shortcut.replay(given, device, parameter)
    entry.calls += 1
    # Only calls 2, 4, 8, ... are watched. Reading cached values would take no readback.
    if entry.calls == 1 or entry.calls.bit_count() > 1 or any(x.has_cache for x in tensors):
        return function(*arguments, **options)
    readbacks, outer, log = gpu.readbacks, replay_log.get(), list[Replayed]()
    token = replay_log.set(log)
    try:
        result = function(*arguments, **options)
    finally:
        replay_log.reset(token)
        if outer is not None:
            outer += log
    if len(log) == 1 and gpu.readbacks == readbacks:
        entry.shortcut = _Shortcut.of(log[0], given, device, result)
    return result
