"""The calls that go below wgpu's public Python API, all in one place.

- Its promises have no readiness check and belong to the event loop that was running when they
  were made. `Signal` is polled instead, so it works the same in a script, a thread and a loop.
- Its encoder costs several times what the C calls do, which is most of a small model's run.
- It makes every shader count its loop rounds, which ours, being finite, do not need.
- It names C types by strings, and parsing those takes most of the time to open a device.
"""

import itertools
import os
import re
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import wgpu
from cffi import model
from wgpu.backends.wgpu_native import _api, ffi, lib

from wgpu_runtime.dtypes import Array
from wgpu_runtime.gpu.stopwatch import counts_as

WgpuError: type[Exception] = wgpu.GPUError

_parse_type = ffi._parser.parse_type


def _find_type(text: str) -> Any:
    """cffi would parse all of the header's type names again for each string, in 15 ms."""
    if not (match := re.fullmatch(r"(\w+) ?(?:(\*)|(\[(\d*)\]))? ?", text)):
        return _parse_type(text)
    name, is_pointer, is_array, length = match.groups()
    if name == "void" or name in model.PrimitiveType.ALL_PRIMITIVE_TYPES:
        named = model.void_type if name == "void" else model.PrimitiveType(name)
    elif declared := ffi._parser._declarations.get(f"typedef {name}"):
        named = declared[0]
    else:
        return _parse_type(text)
    if is_array:
        return model.ArrayType(named, int(length) if length else None)
    return model.PointerType(named) if is_pointer else named


ffi._parser.parse_type = _find_type


class Signal:
    """Set from within `poll` when the device has finished something."""

    def __init__(self) -> None:
        #: Later signals have higher ones.
        self.ticket = next(_tickets)
        self.done = False
        self.failure: str | None = None


_waiting: dict[int, Signal] = {}
_tickets = itertools.count(1)


def _finish(ticket: Any, succeeded: bool, message: Any) -> None:
    signal = _waiting.pop(int(ffi.cast("uintptr_t", ticket)))
    if not succeeded:
        signal.failure = _api.from_c_string_view(message) or "no reason given"
    signal.done = True


def _on_mapped(status: int, message: Any, ticket: Any, _: Any) -> None:
    _finish(ticket, status == lib.WGPUMapAsyncStatus_Success, message)


def _on_work_done(status: int, message: Any, ticket: Any, _: Any) -> None:
    _finish(ticket, status == lib.WGPUQueueWorkDoneStatus_Success, message)


_MAPPED = ffi.callback("WGPUBufferMapCallback", _on_mapped)
_WORK_DONE = ffi.callback("WGPUQueueWorkDoneCallback", _on_work_done)


def _callback_info(signal: Signal, callback: Any) -> dict[str, Any]:
    _waiting[signal.ticket] = signal
    return {
        "mode": lib.WGPUCallbackMode_AllowProcessEvents,
        "callback": callback,
        "userdata1": ffi.cast("void *", signal.ticket),
    }


def map_for_reading(buffer: Any, size: int) -> Signal:
    signal = Signal()
    info = _callback_info(signal, _MAPPED)
    _api.libf.wgpuBufferMapAsync(buffer._internal, lib.WGPUMapMode_Read, 0, size, info)
    return signal


@counts_as("transfers")
def copy_mapped(buffer: Any, size: int, start: int = 0) -> Array:
    pointer = _api.libf.wgpuBufferGetMappedRange(buffer._internal, start, size)
    return np.frombuffer(ffi.buffer(pointer, size), np.uint8).copy()


def unmap(buffer: Any) -> None:
    _api.libf.wgpuBufferUnmap(buffer._internal)


def when_work_is_done(device: Any) -> Signal:
    signal = Signal()
    lib.wgpuQueueOnSubmittedWorkDone(device.queue._internal, _callback_info(signal, _WORK_DONE))
    return signal


def poll(device: Any) -> None:
    """Set the signals of all finished work, without waiting."""
    lib.wgpuDevicePoll(device._internal, False, ffi.NULL)


def spin(device: Any, signal: Signal, seconds: float) -> None:
    """Poll once, and on until the signal is set or the time is over."""
    end = time.perf_counter() + seconds
    poll(device)
    while not signal.done and time.perf_counter() < end:
        if hasattr(os, "sched_yield"):
            os.sched_yield()  # A software adapter's thread may be waiting for this core.
        poll(device)


def wait(device: Any) -> None:
    """Like `poll`, once all work has finished. Nothing can interrupt it."""
    lib.wgpuDevicePoll(device._internal, True, ffi.NULL)


def timestamp_period(device: Any) -> float:
    """The seconds in one tick of a timestamp."""
    return lib.wgpuQueueGetTimestampPeriod(device.queue._internal) * 1e-9


def create_finite_shader(device: Any, source: str) -> Any:
    """Compile WGSL whose loops are known to end. Bounds checks stay on."""
    return _create_shader(device, source, lib.WGPUShaderRuntimeChecks_BoundsChecks)


def create_guarded_shader(device: Any, source: str) -> Any:
    """Compile a user's WGSL, with all of wgpu's checks."""
    return _create_shader(device, source, None)


def _create_shader(device: Any, source: str, checks: int | None) -> Any:
    code = ffi.new("char[]", source.encode(errors="replace"))
    wgsl = ffi.new("WGPUShaderSourceWGSL *")
    wgsl.chain.sType = lib.WGPUSType_ShaderSourceWGSL
    wgsl.code = (code, len(code) - 1)
    descriptor = ffi.new("WGPUShaderModuleDescriptor *")
    descriptor.nextInChain = ffi.addressof(wgsl, "chain")
    if checks is None:
        handle = _api.libf.wgpuDeviceCreateShaderModule(device._internal, descriptor)
    else:
        handle = _api.libf.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, checks)
    return _api.GPUShaderModule("", handle, device)


@counts_as("transfers")
def write(device: Any, buffer: Any, offset: int, data: Array | bytes) -> None:
    """`data` is contiguous bytes."""
    source = ffi.from_buffer(data)
    queue = device.queue._internal
    _api.libf.wgpuQueueWriteBuffer(queue, buffer._internal, offset, source, len(source))


def command_buffer(device: Any, encode: Callable[[Any], object]) -> Any:
    """What `encode` adds to a new encoder, with the functions below. It can be submitted once."""
    encoder = lib.wgpuDeviceCreateCommandEncoder(device._internal, ffi.NULL)
    try:
        encode(encoder)
        # The errors of all that was encoded surface here.
        commands = _api.libf.wgpuCommandEncoderFinish(encoder, ffi.NULL)
    finally:
        lib.wgpuCommandEncoderRelease(encoder)
    return ffi.gc(commands, lib.wgpuCommandBufferRelease)


@counts_as("submits")
def submit(device: Any, commands: Any) -> None:
    lib.wgpuQueueSubmit(device.queue._internal, 1, [commands])


def encode_pass(
    encoder: Any, dispatches: Iterable[Any], start: int, queries: Any = None, position: int = 0
) -> int:
    """`BoundDispatch`es whose uniforms follow each other from `start`. Returns where those end.

    With `queries`, the pass is between the two timestamps from `position`.
    """
    descriptor = ffi.NULL
    if queries is not None:
        stamps = ffi.new("WGPUPassTimestampWrites *")
        stamps.querySet = queries._internal
        stamps.beginningOfPassWriteIndex, stamps.endOfPassWriteIndex = position, position + 1
        descriptor = ffi.new("WGPUComputePassDescriptor *", {"timestampWrites": stamps})
    handle = lib.wgpuCommandEncoderBeginComputePass(encoder, descriptor)
    set_pipeline = lib.wgpuComputePassEncoderSetPipeline
    set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
    dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
    set_immediates = lib.wgpuComputePassEncoderSetImmediates
    offset, offsets, current = ffi.new("uint32_t[1]"), ffi.NULL, None
    for pipeline, bind_group, uniforms, count, (x, y, z), _, _, _ in dispatches:
        if pipeline is not current:
            set_pipeline(handle, (current := pipeline)._internal)
        if count or not uniforms:
            offset[0] = start
            offsets = offset if count == 1 else [start] * count
            start += len(uniforms)
        else:
            set_immediates(handle, 0, uniforms, len(uniforms))
        set_bind_group(handle, 0, bind_group._internal, count, offsets)
        dispatch(handle, x, y, z)
    lib.wgpuComputePassEncoderEnd(handle)
    lib.wgpuComputePassEncoderRelease(handle)
    return start


def encode_copies(encoder: Any, copies: Iterable[Any]) -> None:
    copy = lib.wgpuCommandEncoderCopyBufferToBuffer
    for (source, start, nbytes), (target, at, _), _ in copies:
        copy(encoder, source.handle._internal, start, target.handle._internal, at, nbytes)


def encode_clears(encoder: Any, clears: Iterable[Any]) -> None:
    for (buffer, offset, nbytes), _, _ in clears:
        lib.wgpuCommandEncoderClearBuffer(encoder, buffer.handle._internal, offset, nbytes)


def encode_copy(encoder: Any, source: Any, target: Any) -> None:
    """Fill one bare wgpu buffer from the start of another."""
    copy = lib.wgpuCommandEncoderCopyBufferToBuffer
    copy(encoder, source._internal, 0, target._internal, 0, target.size)


def encode_resolve(encoder: Any, queries: Any, count: int, target: Any) -> None:
    lib.wgpuCommandEncoderResolveQuerySet(encoder, queries._internal, 0, count, target._internal, 0)
