"""Finds the line of user code that called into the package, for warnings and the leak report."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType

PACKAGE = os.path.dirname(__file__) + os.sep
_warns = ContextVar("warns", default=True)


def user_line() -> tuple[str, int]:
    """The file and line of the innermost caller outside this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(PACKAGE):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("<unknown>", 0)


def code_name(filename: str) -> str:
    """As in a traceback: a notebook's cell is "Cell In[3]", since its file does not exist."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    cell = shell and shell.compile.format_code_name(filename)
    return " ".join(cell) if cell else filename


def place(filename: str, line: int) -> str:
    """Such as "script.py:2" or "Cell In[3], line 2"."""
    name = code_name(filename)
    return f"{name}, line {line}" if name.startswith("Cell In[") else f"{name}:{line}"


def warn(message: str) -> None:
    """A warning that points at the user's line, however deep it arises."""
    if _warns.get():
        warnings.warn_explicit(message, UserWarning, *user_line(), module="wgpu_runtime")


@contextlib.contextmanager
def unwarned() -> Iterator[None]:
    """For work that repeats what the user has been warned of. Other threads still warn."""
    token = _warns.set(False)
    try:
        yield
    finally:
        _warns.reset(token)
