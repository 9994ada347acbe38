"""An open wgpu device with its queue and caches."""

import asyncio
import os
import struct
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from wgpu_runtime.dtypes import UINT32, Array
from wgpu_runtime.errors import DeviceError, Error, OutOfMemoryError, UnsupportedError
from wgpu_runtime.gpu import adapters, native
from wgpu_runtime.gpu.buffer import Buffer, Window
from wgpu_runtime.gpu.kernel import Operand
from wgpu_runtime.gpu.launch import Launch, Place, SelfBinding, Span, make_launch
from wgpu_runtime.gpu.lifetime import Lifetime, hold_lock_during
from wgpu_runtime.gpu.lock import LOCK
from wgpu_runtime.gpu.observers import notify, observers
from wgpu_runtime.gpu.pipelines import MAX_PARAM_BYTES, Pipelines
from wgpu_runtime.gpu.queue import Command, Dispatch, Queue, Timed, uniform_bytes
from wgpu_runtime.gpu.shared import SharedBuffer, SharedBuffers, stand_ins
from wgpu_runtime.gpu.target import ALIGNMENT, MAX_GROUPS_PER_AXIS, MIB
from wgpu_runtime.gpu.timing import Lap
from wgpu_runtime.sizes import ceil_div, format_bytes, round_up

_STORAGE = "STORAGE|COPY_SRC|COPY_DST"
_UNIFORM = "UNIFORM|COPY_DST"
_STAGING = "MAP_READ|COPY_DST"
#: wgpu stages each write in host memory until it has run, so large uploads go in pieces.
_UPLOAD_PIECE = 16 * MIB


class Gpu:
    def __init__(self, adapter: adapters.Adapter, handle: Any, tuned: bool = True) -> None:
        self.adapter = adapter
        self.poison = os.environ.get("WGPU_RUNTIME_POISON", "") not in ("", "0")
        self.allocated_bytes = self.peak_bytes = 0
        self.buffers_created = self.buffers_reused = self.dispatches = 0
        self._staged_bytes = 0
        with LOCK:
            self.handle = handle
            self.target = adapters.describe_target(adapter, handle, tuned)
            # On lavapipe, a submit returns only when the one before it has run.
            submits_wait = (adapter.kind, adapter.backend) == ("software", "Vulkan")
            try:
                block = handle.create_buffer(size=uniform_bytes(submits_wait), usage=_UNIFORM)
            except native.WgpuError as error:
                raise DeviceError(
                    f"The device is lost or has no memory left. Open another. wgpu said: {error}"
                ) from error
            self.uniforms = self._counted(block, mappable=False)
            self.pipelines = Pipelines(self.handle, self.uniforms, self.target)
            self._queue = Queue(self.handle, self.uniforms, submits_wait)
            self.shared = SharedBuffers(self.handle)
            self.lifetime = Lifetime(self.handle, self._queue, self.uniforms)
            weakref.finalize(self, LOCK.defer, self.lifetime.dispose).atexit = False

    def share(self) -> Any:
        """The wgpu device, for a user who may destroy it at any time."""
        with LOCK:
            self.check()
            self.lifetime.is_shared = True
            hold_lock_during(self.handle, "destroy")
            return self.handle

    def dispose(self) -> None:
        with LOCK:
            self.lifetime.dispose()
            self.pipelines = Pipelines(self.handle, self.uniforms, self.target)
            self.allocated_bytes = 0

    @property
    def is_gone(self) -> bool:
        return self.lifetime.disposed or self.lifetime.lost

    def check(self) -> None:
        """Raise if the device is known to be of no use."""
        adapters.check_process(self.lifetime.process)
        self.lifetime.check()

    def check_alive(self) -> None:
        """Like `check`, but asks wgpu. Call it under the lock, and wherever wgpu refused a call."""
        adapters.check_process(self.lifetime.process)
        self.lifetime.is_alive()
        self.lifetime.check()

    def create_buffer(self, nbytes: int, mappable: bool) -> Buffer:
        with LOCK:
            self.check()
            handle = self.allocate(nbytes, _STAGING if mappable else _STORAGE)
            self.lifetime.buffers.add(buffer := self._counted(handle, mappable))
            return buffer

    def _counted(self, handle: Any, mappable: bool) -> Buffer:
        self.buffers_created += 1
        self.allocated_bytes += handle.size
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)
        return Buffer(handle, handle.size, mappable)

    def allocate(self, nbytes: int, usage: str) -> Any:
        """A bare wgpu buffer, which no statistic counts."""
        try:
            return self.handle.create_buffer(size=nbytes, usage=usage)
        except (native.WgpuError, MemoryError) as error:
            self.check_alive()
            raise OutOfMemoryError(
                f"The device could not allocate {format_bytes(nbytes)} beside the "
                f"{format_bytes(self.allocated_bytes)} in use. Dispose of tensors and workers "
                f"that are no longer needed, or use smaller inputs. wgpu said: {error}"
            ) from error

    def destroy_buffer(self, buffer: Buffer) -> None:
        if self.lifetime.process != os.getpid():
            return
        with LOCK:
            if self.lifetime.disposed:
                return
            if self.lifetime.is_alive():
                self._queue.let_go_of(buffer)
            self.pipelines.forget(buffer)
            self.lifetime.buffers.remove(buffer)
            buffer.destroy()
            self.allocated_bytes -= buffer.nbytes
            if observers:
                notify("destroyed", buffer)

    def bind(self, launch: Launch | SelfBinding) -> Dispatch:
        """Give a launch its pipeline and bind group. Its places must exist by now."""
        with LOCK:
            self.check()
            try:
                return self._bind(launch) if isinstance(launch, Launch) else launch.bind(self)
            except (native.WgpuError, Error) as error:
                self.check_alive()
                if isinstance(error, Error):
                    raise
                raise DeviceError(f"The device refused a kernel's buffers: {error}") from error

    def _bind(self, launch: Launch) -> Dispatch:
        kernel, limit = launch.kernel, self.target.max_binding
        x = min(launch.groups, MAX_GROUPS_PER_AXIS)
        y = ceil_div(launch.groups, x)
        x = ceil_div(launch.groups, y)
        header = [launch.groups, x]
        units = [operand.dtype.itemsize * operand.lanes for operand in kernel.operands]
        windows = []
        for span, unit in zip(launch.spans, units + [4] * kernel.reports_faults, strict=True):
            buffer, offset = span.place.buffer, span.place.offset
            start = 0 if buffer.nbytes <= limit else (offset + span.low) // ALIGNMENT * ALIGNMENT
            windows.append(Window(buffer, start, min(buffer.nbytes - start, limit)))
            header.append((offset + span.origin - start) // unit & 0xFFFFFFFF)
        uniforms = struct.pack(f"<{len(header)}I", *header) + launch.params
        if len(uniforms) > MAX_PARAM_BYTES:
            raise UnsupportedError(
                f"The kernel {kernel.template} needs {len(uniforms)} bytes of uniforms, over the "
                f"limit of {MAX_PARAM_BYTES}. Use tensors of lower rank."
            )
        pipeline = self.pipelines.pipeline(kernel)
        bind_group = self.pipelines.bind_group(pipeline.access, tuple(windows))
        padded = uniforms.ljust(round_up(len(uniforms), ALIGNMENT), b"\0")
        return Dispatch(pipeline.handle, bind_group, padded, x, y, tuple(w.buffer for w in windows))

    def run(self, launch: Launch | SelfBinding) -> None:
        with LOCK:
            if self.shared.in_use and isinstance(launch, Launch):
                with stand_ins(self, launch) as safe:
                    self._run(safe)
            else:
                self._run(launch)

    def _run(self, launch: Launch | SelfBinding) -> None:
        dispatch = self.bind(launch)
        if observers:
            dispatch = self.timed(dispatch, lap := Lap())
            notify("launched", self, lap)
        self.push([dispatch], dispatches=1)

    def timed(self, dispatch: Dispatch, lap: Lap) -> Dispatch:
        """The same dispatch, which sets `lap` if the device has timestamps."""
        if "timestamp-query" not in self.handle.features:
            return dispatch
        timed = Timed(*dispatch)
        timed.lap = lap
        return timed

    def push(self, commands: Iterable[Command], dispatches: int = 0) -> None:
        """A device that is gone takes commands in silence, so that clean-up never raises."""
        adapters.check_process(self.lifetime.process)
        with LOCK:
            if self.is_gone:
                return
            shared = self.shared.in_use and self.shared.among(commands := list(commands))
            try:
                for buffer in shared or ():
                    buffer.check()
                self._queue.push(commands)
                if shared:
                    self._queue.flush()
            except Error:
                self.check_alive()
                raise
            self.dispatches += dispatches

    def flush(self) -> None:
        with LOCK:
            self.check()
            try:
                self._queue.flush()
            except DeviceError:
                self.check_alive()
                raise

    def write(self, place: Place, data: Array, keep_tail: bool = False) -> None:
        """Upload bytes. The rest of their last word is zeroed, unless `keep_tail`."""
        self.check()
        whole = data.size // 4 * 4
        for start in range(0, whole, _UPLOAD_PIECE):
            piece = data[start : min(start + _UPLOAD_PIECE, whole)]
            self._write(place.buffer, place.offset + start, piece)
        if tail := data[whole:].tobytes():
            if keep_tail:
                mask = (1 << 8 * len(tail)) - 1
                self.run(fill_launch(place, whole, 4, int.from_bytes(tail, "little"), mask))
            else:
                word = np.frombuffer(tail.ljust(4, b"\0"), np.uint8)
                self._write(place.buffer, place.offset + whole, word)

    def _write(self, buffer: Buffer, offset: int, data: Array) -> None:
        if self._staged_bytes + data.size > 4 * _UPLOAD_PIECE:
            self._staged_bytes = 0
            self.wait(self.fence())
        with LOCK:
            self.check()
            if isinstance(buffer, SharedBuffer):
                self.check_alive()
                buffer.check()
            try:
                self._queue.write(buffer, offset, data)
                if isinstance(buffer, SharedBuffer):
                    self._queue.flush()
            except (native.WgpuError, DeviceError) as error:
                self.check_alive()
                raise DeviceError(f"The device refused an upload: {error}") from error
            # Small writes are not worth a wait, which would stall runs that are in flight.
            self._staged_bytes += data.size if data.size >= MIB else 0

    def poison_launches(self, place: Place, nbytes: int) -> Iterator[Launch]:
        """Launches that fill storage with bits that are NaN in every floating-point type."""
        piece = self.target.max_span
        for start in range(0, nbytes, piece):
            yield fill_launch(place, start, min(piece, nbytes - start), 0xFFFFFFFF)

    def can_submit(self) -> bool:
        """Whether a flush would return at once."""
        in_the_way = self._queue.in_the_way
        return in_the_way is None or self.poll(in_the_way)

    def fence(self) -> native.Signal:
        """Submit what is pending. The signal is set when all work so far is done."""
        with LOCK:
            self.flush()
            return native.when_work_is_done(self.handle)

    def poll(self, signal: native.Signal) -> bool:
        """Whether the signal is set. Never waits, not even for the lock."""
        self.check()
        if not signal.done and LOCK.try_enter():
            try:
                self.check_alive()
                native.poll(self.handle)
            finally:
                LOCK.leave()
        if signal.failure is not None:
            with LOCK:
                self.check_alive()
            raise DeviceError(f"The device failed ({signal.failure}). Make a new Device.")
        if signal.done:
            self._staged_bytes = 0
        return signal.done

    def wait(self, signal: native.Signal) -> None:
        for pause in self._pauses(lambda: self.poll(signal)):
            if pause:
                time.sleep(pause)

    async def wait_async(self, ready: Callable[[], bool]) -> None:
        for pause in self._pauses(ready):
            await asyncio.sleep(pause)

    def _pauses(self, ready: Callable[[], bool]) -> Iterator[float]:
        """Polling, unlike wgpu's own wait, leaves room for Ctrl-C and for other threads' submits.

        A sleep overshoots by more than a fast GPU's whole run, so the first moments spin. A
        software adapter needs the cores itself.
        """
        spin = 0.0 if self.adapter.kind == "software" else 0.005
        start = time.perf_counter()
        while not ready():
            waited = time.perf_counter() - start
            yield 0.0 if waited < spin else min(0.00002 + waited / 32, 0.002)


def fill_launch(place: Place, start: int, nbytes: int, word: int, mask: int = -1) -> Launch:
    """Set the bits in `mask` of each word to those of `word`."""
    count = ceil_div(nbytes, 4)
    operand = Operand("y", UINT32, lanes=1, written=True, constant=False)
    params = {"count": count, "word": word, "mask": mask}
    operands = [(operand, Span(place, start, start))]
    return make_launch("common/fill", ceil_div(count, 64), operands, params, {})
