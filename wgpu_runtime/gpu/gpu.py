"""An open wgpu device with its queue and caches."""

import asyncio
import os
import struct
import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from wgpu_runtime.dtypes import UINT32, Array
from wgpu_runtime.errors import DeviceError, OutOfMemoryError, UnsupportedError
from wgpu_runtime.gpu import adapters, native
from wgpu_runtime.gpu.buffer import Buffer, Window
from wgpu_runtime.gpu.kernel import Operand
from wgpu_runtime.gpu.launch import Launch, Place, SelfBinding, Span, make_launch
from wgpu_runtime.gpu.lock import LOCK
from wgpu_runtime.gpu.observers import notify, observers
from wgpu_runtime.gpu.pipelines import MAX_PARAM_BYTES, Pipelines
from wgpu_runtime.gpu.queue import Command, Dispatch, Queue, Timed, uniform_bytes
from wgpu_runtime.gpu.target import ALIGNMENT, MAX_GROUPS_PER_AXIS, MIB
from wgpu_runtime.gpu.timing import Lap
from wgpu_runtime.sizes import ceil_div, format_bytes, round_up

_STORAGE = "STORAGE|COPY_SRC|COPY_DST"
_STAGING = "MAP_READ|COPY_DST"
#: wgpu stages each write in host memory until it has run, so large uploads go in pieces.
_UPLOAD_PIECE = 16 * MIB


class Gpu:
    def __init__(self, adapter: adapters.Adapter, baseline: bool) -> None:
        self.adapter = adapter
        self.poison = os.environ.get("WGPU_RUNTIME_POISON", "") not in ("", "0")
        self.allocated_bytes = self.peak_bytes = 0
        self.buffers_created = self.buffers_reused = self.dispatches = 0
        self._process = os.getpid()
        self._staged_bytes = 0
        with LOCK:
            self.handle = adapters.open_device(adapter, baseline)
            self.target = adapters.describe_target(adapter, self.handle)
            # On lavapipe, a submit returns only when the one before it has run.
            submits_wait = (adapter.kind, adapter.backend) == ("software", "Vulkan")
            self.uniforms = self._create(uniform_bytes(submits_wait), "UNIFORM|COPY_DST")
            self.pipelines = Pipelines(self.handle, self.uniforms, self.target)
            self._queue = Queue(self.handle, self.uniforms, submits_wait)

    def check(self) -> None:
        adapters.check_process(self._process)

    def create_buffer(self, nbytes: int, mappable: bool) -> Buffer:
        self.check()
        with LOCK:
            return self._create(nbytes, _STAGING if mappable else _STORAGE)

    def _create(self, nbytes: int, usage: str) -> Buffer:
        try:
            handle = self.handle.create_buffer(size=nbytes, usage=usage)
        except (native.WgpuError, MemoryError) as error:
            raise OutOfMemoryError(
                f"The device could not allocate {format_bytes(nbytes)} beside the "
                f"{format_bytes(self.allocated_bytes)} in use. Dispose of tensors and workers "
                f"that are no longer needed, or use smaller inputs. wgpu said: {error}"
            ) from error
        self.buffers_created += 1
        self.allocated_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)
        return Buffer(handle, nbytes, usage == _STAGING)

    def destroy_buffer(self, buffer: Buffer) -> None:
        if self._process != os.getpid():
            return
        with LOCK:
            self._queue.let_go_of(buffer)
            self.pipelines.forget(buffer)
            handle, buffer.handle = buffer.handle, None
            handle.destroy()
            self.allocated_bytes -= buffer.nbytes
            if observers:
                notify("destroyed", buffer)

    def bind(self, launch: Launch | SelfBinding) -> Dispatch:
        """Give a launch its pipeline and bind group. Its places must exist by now."""
        self.check()
        if not isinstance(launch, Launch):
            return launch.bind(self)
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
        with LOCK:
            pipeline = self.pipelines.pipeline(kernel)
            bind_group = self.pipelines.bind_group(pipeline.access, tuple(windows))
        padded = uniforms.ljust(round_up(len(uniforms), ALIGNMENT), b"\0")
        return Dispatch(pipeline.handle, bind_group, padded, x, y, tuple(w.buffer for w in windows))

    def run(self, launch: Launch | SelfBinding) -> None:
        with LOCK:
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
        self.check()
        with LOCK:
            self._queue.push(commands)
            self.dispatches += dispatches

    def flush(self) -> None:
        self.check()
        with LOCK:
            self._queue.flush()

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
            try:
                self._queue.write(buffer, offset, data)
            except native.WgpuError as error:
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
                native.poll(self.handle)
            finally:
                LOCK.leave()
        if signal.failure is not None:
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
    return make_launch("copy/fill", ceil_div(count, 64), operands, params, {})
