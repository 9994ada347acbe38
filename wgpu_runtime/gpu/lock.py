"""The one lock around wgpu calls and memory bookkeeping, with a way in for finalizers."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps each call in slow enum look-ups.
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from threading import get_ident
from typing import Any


class RuntimeLock:
    """A re-entrant lock that also runs clean-up work at safe moments.

    A finalizer can fire on any thread, even in the middle of the code that it would call. So it
    only queues its work, which runs as soon as no thread is inside the lock.

    Ctrl-C waits likewise. Inside, it would be swallowed by a wgpu callback, drop a batch of
    commands, or leave the lock held.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        #: Kept here, since asking for it is a system call.
        self.process = os.getpid()
        self._lock = threading.RLock()
        self._holder: int | None = None
        self._depth = 0
        self._deferred: deque[Callable[[], None]] = deque()
        self._main_thread = threading.main_thread().ident
        self._main_depth = 0
        self._handler: Any = None
        self._interrupt: tuple[Any, ...] | None = None

    def __enter__(self) -> None:
        if self._holder == get_ident():
            self._depth += 1
        else:
            self.try_enter(blocking=True)

    def __exit__(self, *exception: object) -> None:
        if self._depth > 1:
            self._depth -= 1
        else:
            self.leave()

    def try_enter(self, deliver: bool = True, blocking: bool = False) -> bool:
        """Take the lock if that needs no wait. Pair a true result with `leave`."""
        thread = get_ident()
        if self._holder != thread:
            if thread == self._main_thread:
                self._hold_interrupts()
            if not self._lock.acquire(blocking):
                self._allow_interrupts(deliver)
                return False
        self._depth, self._holder = self._depth + 1, thread
        return True

    def leave(self, deliver: bool = True) -> None:
        if self._depth > 1:
            self._depth -= 1
            return
        try:
            while self._deferred:
                self._deferred.popleft()()
        finally:
            self._depth, self._holder = 0, None
            self._lock.release()
            self._allow_interrupts(deliver)

    def _hold_interrupts(self) -> None:
        if not self._main_depth and callable(_signal.getsignal(_signal.SIGINT)):
            self._handler = _signal.signal(_signal.SIGINT, self._note_interrupt)
        self._main_depth += 1

    def _note_interrupt(self, *arguments: Any) -> None:
        self._interrupt = arguments

    def _allow_interrupts(self, deliver: bool) -> None:
        if get_ident() == self._main_thread:
            self._main_depth -= 1
            if not self._main_depth and self._handler is not None:
                handler, self._handler = self._handler, None
                _signal.signal(_signal.SIGINT, handler)
                if deliver and self._interrupt:
                    interrupt, self._interrupt = self._interrupt, None
                    handler(*interrupt)

    def defer(
        self, work: Callable[[], None], _finalizing: Callable[[], bool] = sys.is_finalizing
    ) -> None:
        """Run `work` under the lock: now if the lock is free, else when its holder leaves."""
        if _finalizing():
            return
        self._deferred.append(work)
        # A finalizer would swallow an interrupt, so it waits for the next use of the lock.
        if self.try_enter(deliver=False):
            self.leave(deliver=False)


LOCK = RuntimeLock()

if hasattr(os, "register_at_fork"):
    # The thread that held the lock does not exist in the child.
    os.register_at_fork(after_in_child=LOCK.reset)
