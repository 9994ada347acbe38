"""The end of a wgpu device: its disposal, its loss, and the exit of the process.

wgpu aborts if it is asked for mapped bytes after a loss. It also waits for all submitted work
when it releases a device, with no way to interrupt it.
"""

import _thread
import atexit
import contextlib
import ctypes
import os
import sys
import time
import weakref
from typing import Any

from wgpu.backends.wgpu_native import _api, lib

from wgpu_runtime.errors import DeviceError, TensorDisposedError
from wgpu_runtime.gpu import native
from wgpu_runtime.gpu.buffer import Buffer
from wgpu_runtime.gpu.lock import LOCK
from wgpu_runtime.gpu.queue import Queue

#: At exit, work gets this long to end before it is abandoned.
_EXIT_SECONDS = 1.0
_PAUSE_SECONDS = 0.005

_unreleased: set["Lifetime"] = set()


class Lifetime:
    """What must outlive a `Gpu`, so that dropping one frees its memory. Call under the lock."""

    def __init__(self, handle: Any, queue: Queue, uniforms: Buffer) -> None:
        self.process = os.getpid()
        #: Those that we made and have not destroyed.
        self.buffers = {uniforms}
        #: The user has the wgpu device too, so only dropping the last reference may release it.
        self.is_shared = False
        self.disposed = self.lost = False
        self._cause = "it was destroyed, or its driver was reset"
        self._handle = handle
        self._queue = queue
        self._uniforms = uniforms
        self._last_work: native.Signal | None = None
        _unreleased.add(self)

    def check(self) -> None:
        if self.disposed:
            raise TensorDisposedError(
                "The device was released by Device.dispose(), and its tensors, workers and "
                "allocators with it. Open a new Device, and make them again there."
            )
        if self.lost:
            raise DeviceError(
                f"The device was lost: {self._cause}. Its tensors and workers are gone. Open a "
                "new Device, and make them again there."
            )

    def is_alive(self) -> bool:
        """Asks wgpu, which tells of a loss only by refusing calls, such as this empty write."""
        if not (self.disposed or self.lost):
            queue, buffer = self._handle.queue._internal, self._uniforms.handle._internal
            try:
                _api.libf.wgpuQueueWriteBuffer(queue, buffer, 0, b"", 0)
            except native.WgpuError:
                self.lost = True
            else:
                if self._queue.receipts and not self._queue.receipts.read():
                    self._give_up()
        return not (self.disposed or self.lost)

    def _give_up(self) -> None:
        """After a failed batch, any buffer may hold stale bytes. For wgpu, the device lives on."""
        self._leave_nothing_pending()
        self.lost = True
        self._cause = "a batch of work failed on the GPU, as when it hangs or runs out of memory"

    def _leave_nothing_pending(self) -> None:
        """A pending write would meet a destroyed buffer at the user's next submit."""
        with contextlib.suppress(DeviceError):
            self._queue.flush()

    def dispose(self) -> None:
        """wgpu keeps what submitted work uses, and a thread sees that work out."""
        if self.disposed or self.process != os.getpid():
            return
        if self.is_shared and self.is_alive():
            self._leave_nothing_pending()
        self.disposed = True
        while self.buffers:
            self.buffers.pop().destroy()
        if self._is_idle():
            self._release()
        else:
            # Not `threading`, whose locks a finalizer must not take. No thread starts at exit.
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(self._release_when_idle, ())

    def _is_idle(self) -> bool:
        self._last_work = self._last_work or native.when_work_is_done(self._handle)
        native.poll(self._handle)
        return self._last_work.done

    def _release(self) -> None:
        if not self.is_shared:
            self._handle._release()
        self._queue.close()
        del self._handle, self._queue
        _unreleased.discard(self)

    def _release_when_idle(self) -> None:
        while self in _unreleased:
            time.sleep(_PAUSE_SECONDS)
            with LOCK:
                if self in _unreleased and self._is_idle():
                    self._release()

    def leave_to_the_system(self, deadline: float) -> None:
        """With a reference that is never dropped, the exit does not wait for the device."""
        while self.process == os.getpid() and time.monotonic() < deadline and not self._is_idle():
            time.sleep(_PAUSE_SECONDS)
        is_done, self._last_work = self._last_work and self._last_work.done, None
        is_software = self._handle.adapter.info["adapter_type"] == "CPU"
        if self.process == os.getpid() and is_software and not is_done:
            _skip_native_destructors()
        lib.wgpuQueueAddRef(self._handle.queue._internal)
        lib.wgpuDeviceAddRef(self._handle._internal)


def _skip_native_destructors() -> None:
    """LLVM's would crash a driver's thread that still compiles. Python's own exit runs in full."""
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc is not None and hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)


@atexit.register
def _abandon_work() -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    # A daemon thread may hold the lock in a submit that waits for earlier work.
    while not (has_lock := LOCK.try_enter()) and time.monotonic() < deadline:
        time.sleep(_PAUSE_SECONDS)
    try:
        while _unreleased:
            _unreleased.pop().leave_to_the_system(deadline)
    finally:
        if has_lock:
            LOCK.leave()


def hold_lock_during(handle: Any, *methods: str) -> None:
    """Keep a user's thread from calling these between our check of `handle` and our submit."""
    reference = weakref.ref(handle)

    def locked(name: str) -> Any:
        def call(*arguments: Any, **options: Any) -> Any:
            with LOCK:
                alive = reference()
                return alive and getattr(type(alive), name)(alive, *arguments, **options)

        return call

    for name in methods:
        vars(handle).setdefault(name, locked(name))
