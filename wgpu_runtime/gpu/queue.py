"""Collects commands and submits them in batches."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from wgpu_runtime.dtypes import Array
from wgpu_runtime.errors import DeviceError
from wgpu_runtime.gpu import native
from wgpu_runtime.gpu.buffer import Buffer
from wgpu_runtime.gpu.pipelines import MAX_PARAM_BYTES
from wgpu_runtime.gpu.target import ALIGNMENT
from wgpu_runtime.gpu.timing import Lap, encode_timed

_BATCH_COMMANDS = 512


def uniform_bytes(submits_wait: bool) -> int:
    """A batch goes out when its uniforms fill the buffer: early, unless that would mean a wait."""
    return (256 if submits_wait else 64) * ALIGNMENT + MAX_PARAM_BYTES


class Dispatch(NamedTuple):
    pipeline: Any
    bind_group: Any
    #: Padded to a multiple of ALIGNMENT.
    uniforms: bytes
    x: int
    y: int
    buffers: tuple[Buffer, ...]
    z: int = 1
    #: How many bindings `uniforms` fills.
    uniform_count: int = 1


class Timed(Dispatch):
    """A dispatch of a traced run."""

    lap: Lap


class Copy(NamedTuple):
    source: Buffer
    source_offset: int
    target: Buffer
    target_offset: int
    nbytes: int


class Clear(NamedTuple):
    target: Buffer


Command: TypeAlias = Dispatch | Copy | Clear


class Queue:
    """Commands and writes take effect in the order of the calls. Call under the lock."""

    def __init__(self, device: Any, uniforms: Buffer, submits_wait: bool) -> None:
        self._device = device
        self._uniforms = uniforms
        self._batch_bytes = uniforms.nbytes - MAX_PARAM_BYTES
        self._submits_wait = submits_wait
        #: Where a submit waits for the one before it: the end of that one.
        self.in_the_way: native.Signal | None = None
        self._pending: list[Command] = []
        self._pending_bytes = 0
        self._has_writes = False

    def push(self, commands: Iterable[Command]) -> None:
        for command in commands:
            if isinstance(command, Dispatch):
                # Only a user's kernel has more uniforms than the room past the batch holds.
                if self._pending_bytes + len(command.uniforms) > self._uniforms.nbytes:
                    self.flush()
                self._pending_bytes += len(command.uniforms)
            self._pending.append(command)
            if self._pending_bytes >= self._batch_bytes or len(self._pending) >= _BATCH_COMMANDS:
                self.flush()

    def write(self, buffer: Buffer, offset: int, data: Array) -> None:
        # wgpu puts a write ahead of all commands of the next submit, so earlier ones go first.
        if self._uses(buffer):
            self.flush()
        self._has_writes = True
        self._device.queue.write_buffer(buffer.handle, offset, data)

    def _uses(self, buffer: Buffer) -> bool:
        return any(buffer in _buffers_of(command) for command in self._pending)

    def let_go_of(self, buffer: Buffer) -> None:
        """wgpu keeps a destroyed buffer for work that is submitted, but aborts on other work."""
        if self._has_writes or self._uses(buffer):
            self.flush()

    def flush(self) -> None:
        if not (self._pending or self._has_writes):
            return
        try:
            encoded = self._encode()
        except (native.WgpuError, DeviceError) as error:
            self._start_batch()
            raise DeviceError(f"The device refused a batch of work: {error}") from error
        # After an interrupt above, the batch is still pending and goes out with the next one.
        try:
            self._device.queue.submit([encoded])
        finally:
            self._start_batch()
        if self._submits_wait:
            self.in_the_way = native.when_work_is_done(self._device)

    def _start_batch(self) -> None:
        self._pending, self._pending_bytes, self._has_writes = [], 0, False

    def _encode(self) -> Any:
        # An error at submit aborts the process, so this one is caught here instead.
        for command in self._pending:
            for buffer in _buffers_of(command):
                if buffer.handle is None:
                    raise DeviceError("it uses a buffer that was destroyed")
        encoder = self._device.create_command_encoder()
        uniforms = bytearray()
        for kind, run in itertools.groupby(self._pending, type):
            commands: list[Any] = list(run)
            if kind is Dispatch or kind is Timed:
                rows = []
                for pipeline, bind_group, params, x, y, _, z, count in commands:
                    rows.append((pipeline, bind_group, len(uniforms), x, y, z, count))
                    uniforms += params
                if kind is Timed:
                    encode_timed(self._device, encoder, rows, [timed.lap for timed in commands])
                    continue
                compute_pass = encoder.begin_compute_pass()
                native.encode_dispatches(compute_pass, rows)
                compute_pass.end()
            elif kind is Copy:
                native.encode_copies(encoder, commands)
            else:
                for (target,) in commands:
                    encoder.clear_buffer(target.handle)
        encoded = encoder.finish()
        if uniforms:
            # Earlier submits are ordered before this write, so one buffer serves them all.
            self._device.queue.write_buffer(self._uniforms.handle, 0, uniforms)
        return encoded


def _buffers_of(command: Command) -> tuple[Buffer, ...]:
    if isinstance(command, Dispatch):
        return command.buffers
    return (command.source, command.target) if isinstance(command, Copy) else (command.target,)
