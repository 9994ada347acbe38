"""Collects commands and submits them in batches."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from wgpu_runtime.dtypes import Array
from wgpu_runtime.errors import DeviceError
from wgpu_runtime.gpu import native
from wgpu_runtime.gpu.buffer import Buffer, Range
from wgpu_runtime.gpu.kernel import Dispatch
from wgpu_runtime.gpu.receipts import Receipts
from wgpu_runtime.gpu.stopwatch import running
from wgpu_runtime.gpu.target import ALIGNMENT, MAX_PARAM_BYTES, MAX_WORK
from wgpu_runtime.gpu.timing import Lap, Timer

_BATCH_COMMANDS = 512
#: A batch copies at most this much, which even a slow bus does in a fraction of a second.
_BATCH_COPY_BYTES = 1 << 30
_buffers_of, _share_of, _work_of = map(operator.attrgetter, ("buffers", "share", "work"))


def uniform_bytes(submits_wait: bool) -> int:
    """A batch goes out when its uniforms fill the buffer: early, unless that would mean a wait."""
    return (256 if submits_wait else 64) * ALIGNMENT + MAX_PARAM_BYTES


class BoundDispatch(NamedTuple):
    pipeline: Any
    bind_group: Any
    #: Padded to a multiple of ALIGNMENT, and how many bindings they fill. With 0, immediates.
    uniforms: bytes
    uniform_count: int
    grid: tuple[int, int, int]
    buffers: frozenset[Buffer]
    #: How much of a batch it fills; see `Queue.share_of`.
    share: float
    #: See `Dispatch.work`.
    work: int


class TimedDispatch(BoundDispatch):
    """A dispatch of a traced run."""

    lap: Lap


class Copy(NamedTuple):
    """Whole words, between two buffers."""

    source: Range
    target: Range
    work: int = 0

    @property
    def share(self) -> float:
        return self.source.nbytes / _BATCH_COPY_BYTES

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.source.buffer, self.target.buffer


class Clear(NamedTuple):
    target: Range
    share: float = 0
    work: int = 0

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (self.target.buffer,)


Command: TypeAlias = BoundDispatch | Copy | Clear


class Queue:
    """Commands and writes take effect in the order of the calls. Call under the lock."""

    def __init__(
        self,
        device: Any,
        uniforms: Buffer,
        submits_wait: bool,
        max_work: int,
        receipts: Receipts | None,
    ) -> None:
        self._device = device
        self._uniforms = uniforms
        self._submits_wait = submits_wait
        self.receipts = receipts
        self._timer: Timer | None = None
        self._max_work, self._max_bytes = max_work, uniforms.nbytes - MAX_PARAM_BYTES
        self._last_batch: native.Signal | None = None
        #: All that may still be running is one batch with little work.
        self.ends_soon = False
        #: What the uniform buffer holds.
        self._last_uniforms = b""
        #: The commands of `repeat`, and their command buffer, if nothing was submitted since.
        self._ahead: tuple[list[Command], Any] | None = None
        self._start_batch()

    def _start_batch(self) -> None:
        self._pending: list[Command] = []
        self._filled = 0.0
        self._used: set[Buffer] = set()
        self._has_writes = False

    def share_of(self, dispatch: Dispatch) -> float:
        """The larger of its shares of a batch's uniforms and work, so that one sum bounds both."""
        return max(len(dispatch.uniforms) / self._max_bytes, dispatch.work / self._max_work)

    def _has_room(self, commands: Sequence[Command], share: float) -> bool:
        return self._filled + share <= 1 and len(self._pending) + len(commands) <= _BATCH_COMMANDS

    def push(self, commands: Sequence[Command]) -> None:
        share = sum(map(_share_of, commands))
        if not self._has_room(commands, share):
            if half := len(commands) // 2:
                self.push(commands[:half])
                return self.push(commands[half:])
            self.flush()
        self._filled += share
        self._pending += commands
        self._used.update(*map(_buffers_of, commands))

    def write(self, buffer: Buffer, offset: int, data: Array | bytes) -> None:
        # wgpu puts a write ahead of all commands of the next submit, so earlier ones go first.
        if buffer in self._used:
            self.flush()
        self._has_writes = True
        native.write(self._device, buffer.handle, offset, data)

    def let_go_of(self, buffer: Buffer) -> None:
        """wgpu keeps a destroyed buffer for work that is submitted, but aborts on other work."""
        self._ahead = None
        if self._has_writes or buffer in self._used:
            self.flush()

    def flush(self) -> None:
        if not (self._pending or self._has_writes):
            return
        try:
            # An error at submit aborts the process, so this one is caught here instead.
            for buffer in self._used:
                if buffer.handle is None:
                    raise DeviceError("it uses a buffer that was destroyed")
            self._submit(self._pending, self._command_buffer(self._pending))
        except (native.WgpuError, DeviceError) as error:
            raise DeviceError(f"The device refused a batch of work: {error}") from error
        finally:
            self._ahead = None
            self._start_batch()

    def _submit(self, batch: list[Command], encoded: Any) -> None:
        native.submit(self._device, encoded)
        self.ends_soon = self._submits_wait and sum(map(_work_of, batch)) <= MAX_WORK
        if self.receipts:
            self.receipts.submitted()
        self._last_batch, self._has_writes = None, False

    def repeat(self, commands: list[Command]) -> None:
        """Submit a list that keeps coming, and encode it for next time while the device works."""
        # Receipts and timestamps are encoded for one submit alone.
        is_plain = not (self.receipts or running.get())
        ahead, self._ahead = self._ahead, None
        if ahead and ahead[0] is commands and is_plain and not self._pending:
            self._submit(*ahead)
        else:
            self.push(commands)
            self.flush()
        if is_plain and self._has_room(commands, sum(map(_share_of, commands))):
            with contextlib.suppress(native.WgpuError):  # The next flush will meet it again.
                self._ahead = commands, self._command_buffer(commands)

    def in_the_way(self) -> native.Signal | None:
        """Where a submit waits for the one before it: the end of that one."""
        if self._submits_wait and self._last_batch is None:
            self._last_batch = native.when_work_is_done(self._device)
        return self._last_batch

    def _command_buffer(self, batch: list[Command]) -> Any:
        return native.command_buffer(self._device, functools.partial(self._encode, batch))

    def _encode(self, batch: list[Command], encoder: Any) -> None:
        blocks: list[bytes] = []
        start, receipts = 0, self.receipts
        if receipts:
            receipts.begin_batch()
        encode_pass = receipts.encode_pass if receipts else native.encode_pass
        for kind, run in itertools.groupby(batch, type):
            commands: list[Any] = list(run)
            if kind is Copy:
                native.encode_copies(encoder, commands)
            elif kind is Clear:
                native.encode_clears(encoder, commands)
            else:
                blocks += [x.uniforms for x in commands if x.uniform_count]
                if passes := self._timed_passes(commands):
                    self._timer = self._timer or Timer(self._device, _BATCH_COMMANDS)
                    start = self._timer.encode(encoder, passes, start, encode_pass)
                else:
                    start = encode_pass(encoder, commands, start)
        uniforms = b"".join(blocks)
        if not self._last_uniforms.startswith(uniforms):
            # Earlier submits are ordered before this write, so one buffer serves them all.
            self._last_uniforms = b""
            self.write(self._uniforms, 0, uniforms)
            self._last_uniforms = uniforms
        if receipts:
            receipts.end_batch(encoder)

    def _timed_passes(self, dispatches: list[Any]) -> list[tuple[list[Any], Lap]]:
        """A trace times each dispatch alone. A stopwatch times the pass as it always runs."""
        if type(dispatches[0]) is TimedDispatch:
            return [([dispatch], dispatch.lap) for dispatch in dispatches]
        if (watch := running.get()) and "timestamp-query" in self._device.features:
            watch.passes.append(lap := Lap())
            return [(dispatches, lap)]
        return []

    def close(self) -> None:
        """Let go of the wgpu objects that would keep a released device alive."""
        self.receipts = self._timer = self._ahead = None
