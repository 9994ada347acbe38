"""A progress bar for slow work, in a notebook or a terminal. Quick work shows none."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

Item = TypeVar("Item")

_QUIET_SECONDS = 1.0
_REDRAW_SECONDS = 0.1
_WIDTH = 24
_is_hidden = ContextVar("is_hidden", default=False)


@contextlib.contextmanager
def without_progress() -> Iterator[None]:
    """For work in the midst of a line of output, which a terminal's bar would write over."""
    token = _is_hidden.set(True)
    try:
        yield
    finally:
        _is_hidden.reset(token)


def with_progress(items: Sequence[Item], title: str) -> Iterator[Item]:
    """The bar is gone again at the end. WGPU_RUNTIME_PROGRESS=0 turns it off."""
    due = time.monotonic() + _QUIET_SECONDS
    bar: _NotebookBar | _TerminalBar | None = None
    try:
        for done, item in enumerate(items):
            if time.monotonic() >= due:
                if bar := bar or _open_bar():
                    bar.show(title, done, len(items))
                due = time.monotonic() + _REDRAW_SECONDS
            yield item
    finally:
        if bar:
            bar.close()


def _open_bar() -> "_NotebookBar | _TerminalBar | None":
    # What another thread shows would land in the midst of unrelated output.
    is_background = threading.current_thread() is not threading.main_thread()
    if is_background or _is_hidden.get() or os.environ.get("WGPU_RUNTIME_PROGRESS") == "0":
        return None
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return _NotebookBar(sys.modules["IPython.display"].DisplayHandle())
    return _TerminalBar() if sys.stderr and sys.stderr.isatty() else None


class _NotebookBar:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        handle.display({"text/plain": ""}, raw=True)

    def show(self, title: str, done: int, total: int) -> None:
        html = f'<label>{title} <progress value="{done}" max="{total}"></progress></label>'
        self._handle.update({"text/html": html, "text/plain": f"{title} {done}/{total}"}, raw=True)

    def close(self) -> None:
        self._handle.update({"text/html": "", "text/plain": ""}, raw=True)


class _TerminalBar:
    _length = 0

    def show(self, title: str, done: int, total: int) -> None:
        line = f"{title} [{'#' * (_WIDTH * done // total):{_WIDTH}}] {done}/{total}"
        self._length = len(line)
        print(f"\r{line}", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        print(f"\r{' ' * self._length}\r", end="", file=sys.stderr, flush=True)
