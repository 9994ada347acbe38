"""An open wgpu device with its queue and caches."""

import asyncio
import contextlib
import operator
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from wgpu_runtime.dtypes import UINT32, Array
from wgpu_runtime.errors import DeviceError, Error, OutOfMemoryError
from wgpu_runtime.gpu import adapters, native
from wgpu_runtime.gpu.affinity import spread_compute_threads
from wgpu_runtime.gpu.buffer import Buffer, Range
from wgpu_runtime.gpu.kernel import Dispatch, KernelKey, KernelOperand, Span, make_dispatch
from wgpu_runtime.gpu.lifetime import Lifetime, hold_lock_during
from wgpu_runtime.gpu.lock import LOCK
from wgpu_runtime.gpu.observers import notify, observers
from wgpu_runtime.gpu.pipelines import Pipelines
from wgpu_runtime.gpu.queue import BoundDispatch, Command, Queue, TimedDispatch, uniform_bytes
from wgpu_runtime.gpu.receipts import Receipts
from wgpu_runtime.gpu.shared import SharedBuffer, SharedBuffers
from wgpu_runtime.gpu.stopwatch import counts_as
from wgpu_runtime.gpu.target import ALIGNMENT, MIB
from wgpu_runtime.gpu.timing import Lap
from wgpu_runtime.sizes import ceil_div, format_bytes

_STORAGE = "STORAGE|COPY_SRC|COPY_DST"
_UNIFORM = "UNIFORM|COPY_DST"
_STAGING = "MAP_READ|COPY_DST"
#: wgpu stages each write in host memory until it has run, so large uploads go in pieces.
_UPLOAD_PIECE = 16 * MIB
#: A wait first spins for so many seconds within the lock, to see a short run's end at once.
_SPIN_SECONDS = 0.0002
#: What a dispatch's bind group and fault code depend on, beside its layout.
_binding_key = operator.attrgetter("spans", "fault", "title")


class Gpu:
    def __init__(self, adapter: adapters.Adapter, handle: Any, tuned: bool = True) -> None:
        self.adapter = adapter
        self.poison = os.environ.get("WGPU_RUNTIME_POISON", "") not in ("", "0")
        self.allocated_bytes = self.peak_bytes = 0
        self.buffers_created = self.buffers_reused = self.dispatches = self.readbacks = 0
        self._staged_bytes = 0
        #: Once a user's kernel has been bound, any batch may be endless.
        self._has_foreign_kernels = False
        #: OpenGL has one context, and wgpu aborts if a thread waits long for it.
        self.compiler_threads = 1 if adapter.backend == "OpenGL" else os.cpu_count() or 1
        with LOCK:
            self.handle = handle
            self.target = adapters.describe_target(adapter, handle, tuned)
            # On lavapipe, a submit returns only when the one before it has run. Not on SwiftShader.
            submits_wait = adapter.is_llvmpipe and adapter.backend == "Vulkan"
            try:
                block = handle.create_buffer(size=uniform_bytes(submits_wait), usage=_UNIFORM)
                # Vulkan's fences tell of a failure, so only there is work done when wgpu says so.
                receipts = None if adapter.backend == "Vulkan" else Receipts(handle)
            except native.WgpuError as error:
                raise DeviceError(
                    f"The device is lost or has no memory left. Open another. wgpu said: {error}"
                ) from error
            self.uniforms = self._counted(block, mappable=False)
            self.pipelines = self._new_pipelines()
            self._queue = Queue(
                self.handle, self.uniforms, submits_wait, self.target.max_work, receipts
            )
            self.shared = SharedBuffers(self.handle)
            self.lifetime = Lifetime(self.handle, self._queue, self.uniforms)
            weakref.finalize(self, LOCK.defer, self.lifetime.dispose).atexit = False
        if adapter.is_llvmpipe:
            spread_compute_threads()

    def _new_pipelines(self) -> Pipelines:
        return Pipelines(self.handle, self.uniforms, self.target, self.adapter.is_llvmpipe)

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
            self.pipelines = self._new_pipelines()
            self.allocated_bytes = 0

    @property
    def is_gone(self) -> bool:
        return self.lifetime.disposed or self.lifetime.lost

    def check(self) -> None:
        """Raise if the device is known to be of no use."""
        lifetime = self.lifetime
        if lifetime.process != LOCK.process or lifetime.disposed or lifetime.lost:
            adapters.check_process(lifetime.process)
            lifetime.check()

    def check_alive(self) -> None:
        """Like `check`, but asks wgpu. Call it under the lock, and wherever wgpu refused a call."""
        if self.lifetime.process != LOCK.process or not self.lifetime.is_alive():
            self.check()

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

    @contextlib.contextmanager
    def scratch(self, nbytes: int) -> Iterator[Range]:
        """Storage for a measurement, which no statistic or trace counts."""
        with LOCK:
            self.check()
            buffer = Buffer(self.allocate(nbytes, _STORAGE), nbytes, mappable=False)
        try:
            yield Range(buffer, 0, nbytes)
        finally:
            with LOCK:
                self._destroy(buffer)

    def _destroy(self, buffer: Buffer) -> None:
        if self.lifetime.is_alive():
            self._queue.let_go_of(buffer)
        self.pipelines.forget(buffer)
        buffer.destroy()

    def destroy_buffer(self, buffer: Buffer) -> None:
        if self.lifetime.process != os.getpid():
            return
        with LOCK:
            if self.lifetime.disposed:
                return
            self._destroy(buffer)
            self.lifetime.buffers.remove(buffer)
            self.allocated_bytes -= buffer.nbytes
            if observers:
                notify("destroyed", buffer)

    def bind(self, dispatch: Dispatch, memories: Sequence[Range], code: int = 0) -> BoundDispatch:
        """Give a dispatch its pipeline and bind group, under the lock.

        Its spans count into `memories`, and `code` is what it reports as its fault.
        """
        kernel, spans, uniforms, grid = dispatch[:4]
        ranges = tuple(
            [
                memories[at] if size is None else memories[at].part(start, size)
                for at, start, size in spans
            ]
        )
        is_ours = type(kernel) is KernelKey
        self._has_foreign_kernels |= not is_ours
        try:
            self.check()
            pipeline = self.pipelines.pipeline(kernel) if is_ours else kernel.pipeline(self, ranges)
            bind_group, buffers = self.pipelines.bind_group(pipeline.layout, ranges)
        except (native.WgpuError, Error) as error:
            self.check_alive()
            for bound in ranges:
                if isinstance(bound.buffer, SharedBuffer):
                    bound.buffer.check()
            if isinstance(error, Error):
                raise
            if is_ours:
                raise DeviceError(f"The device refused a kernel's buffers: {error}") from error
            raise kernel.refusal(error) from None
        if code:
            uniforms = code.to_bytes(4, "little") + uniforms[4:]
        count = len(pipeline.layout.uniform_sizes)
        cost = self._queue.share_of(dispatch), dispatch.work
        uniforms = uniforms[: pipeline.layout.immediate_bytes or None]
        return BoundDispatch(pipeline.handle, bind_group, uniforms, count, grid, buffers, *cost)

    def revise(
        self, commands: list[BoundDispatch], positions: Iterable[int], old: Dispatch, new: Dispatch
    ) -> bool:
        """Turn these commands of `old` into ones of `new`, if their bind groups serve for that."""
        compiled = self.pipelines.compiled
        before, after = compiled.get(old.kernel), compiled.get(new.kernel)
        is_same_layout = before and after and before.layout == after.layout
        if not (after and is_same_layout) or _binding_key(old) != _binding_key(new):
            return False
        handle, uniforms = after.handle, new.uniforms[: after.layout.immediate_bytes or None]
        grid, share, work = new.grid, self._queue.share_of(new), new.work
        for at in positions:
            _, group, own, count, _, buffers, _, _ = commands[at]
            own = own[:4] + uniforms[4:] if new.fault else uniforms  # The code is its layer's.
            fields = handle, group, own, count, grid, buffers, share, work
            commands[at] = tuple.__new__(BoundDispatch, fields)
        return True

    def timed(self, dispatch: BoundDispatch) -> BoundDispatch:
        """The same dispatch for a trace, which is told of its time if the device has timestamps."""
        notify("dispatched", self, lap := Lap())
        if "timestamp-query" not in self.handle.features:
            return dispatch
        timed = TimedDispatch(*dispatch)
        timed.lap = lap
        return timed

    def fill(self, target: Range, word: int = 0xFFFFFFFF, mask: int = -1) -> list[BoundDispatch]:
        """Commands that set the bits in `mask` of each word. All ones are NaN as any float."""
        commands, piece = [], self.target.max_span
        operands = (KernelOperand("y", UINT32, lanes=1, written=True, binding=0, read_only=False),)
        for start in range(0, target.nbytes, piece):
            count, skip = min(piece, target.nbytes - start) // 4, target.offset % ALIGNMENT
            spans = (Span(0, start - skip, skip + 4 * count),)
            params, groups = {"count": count, "word": word, "mask": mask}, ceil_div(count, 64)
            fill = make_dispatch("common/fill", groups, operands, [skip // 4], spans, params, {})
            with LOCK:
                commands.append(self.bind(fill, [target]))
        return commands

    def push(self, commands: Sequence[Command], dispatches: int = 0) -> None:
        """A device that is gone takes commands in silence, so that clean-up never raises."""
        with LOCK:
            lifetime = self.lifetime
            if lifetime.process != LOCK.process or lifetime.disposed or lifetime.lost:
                return adapters.check_process(lifetime.process)
            shared = self.shared.in_use and self.shared.among(commands)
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

    def flush(self, repeated: list[Command] | None = None) -> None:
        """Submit what is pending, and then those commands: see `Queue.repeat`."""
        with LOCK:
            self.check()
            try:
                if repeated:
                    self._queue.repeat(repeated)
                else:
                    self._queue.flush()
            except DeviceError:
                self.check_alive()
                raise

    def write(self, place: Range, data: Array, keep_tail: bool = False) -> None:
        """Upload bytes. The rest of their last word is zeroed, unless `keep_tail`."""
        self.check()
        whole = data.size // 4 * 4
        for start in range(0, whole, _UPLOAD_PIECE):
            piece = data[start : min(start + _UPLOAD_PIECE, whole)]
            self._write(place.buffer, place.offset + start, piece)
        if tail := data[whole:].tobytes():
            if keep_tail:
                mask = (1 << 8 * len(tail)) - 1
                self.push(self.fill(place.part(whole, 4), int.from_bytes(tail, "little"), mask), 1)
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

    def can_submit(self) -> bool:
        """Whether a flush would return at once."""
        if not LOCK.try_enter():
            return False
        try:
            self.check()
            in_the_way = self._queue.in_the_way()
        finally:
            LOCK.leave()
        return in_the_way is None or self.poll(in_the_way)

    def fence(self) -> native.Signal:
        """Submit what is pending. The signal is set when all work so far is done."""
        with LOCK:
            self.flush()
            return native.when_work_is_done(self.handle)

    def poll(self, signal: native.Signal, seconds: float = 0) -> bool:
        """Whether the signal is set, or is within these `seconds`. Never waits for the lock."""
        self.check()
        receipts = self._queue.receipts
        if (receipts or not signal.done) and LOCK.try_enter():
            try:
                self.check_alive()
                native.spin(self.handle, signal, seconds)
                if receipts:
                    self.check_alive()  # It reads them.
            finally:
                LOCK.leave()
        if signal.failure is not None:
            with LOCK:
                self.check_alive()
            raise DeviceError(f"The device failed ({signal.failure}). Make a new Device.")
        is_done = signal.done and (receipts is None or signal.ticket < receipts.proven_until)
        if is_done:
            self._staged_bytes = 0
        return is_done

    @counts_as("waits")
    def wait(self, signal: native.Signal) -> None:
        if not self.poll(signal, _SPIN_SECONDS):
            for pause in self._pauses(lambda: self.poll(signal)):
                if pause and not self._block():
                    time.sleep(pause)

    def _block(self) -> bool:
        """Wait within wgpu, if that ends soon. Polls would take a twentieth of lavapipe's time.

        Only the main thread does so: another would keep the lock from an event loop.
        """
        if threading.current_thread() is not threading.main_thread() or not LOCK.try_enter():
            return False
        try:
            is_foreign = self._has_foreign_kernels or self.lifetime.is_shared
            if ends_soon := self._queue.ends_soon and not is_foreign:
                self.check_alive()
                native.wait(self.handle)
            return ends_soon
        finally:
            LOCK.leave()

    async def wait_async(self, ready: Callable[[], bool]) -> None:
        for pause in self._pauses(ready):
            await asyncio.sleep(pause)

    def _pauses(self, ready: Callable[[], bool]) -> Iterator[float]:
        """Polling, unlike wgpu's own wait, leaves room for Ctrl-C and for other threads' submits.

        A sleep overshoots by more than a fast GPU's whole run, so the first moments spin. A
        software adapter needs the cores itself, so there they are few.
        """
        spin = 0.0001 if self.adapter.kind == "software" else 0.005
        start = time.perf_counter()
        while not ready():
            waited = time.perf_counter() - start
            yield 0.0 if waited < spin else min(0.00002 + waited / 32, 0.002)
