"""Warns of `t[0][1] = 5`, which NumPy writes through to `t`, and which here changes a copy."""

import warnings

from wgpu_runtime.callers import user_line


class UnreadWrite:
    """Held by a tensor that indexing made, from a write to it until its next use."""

    #: Ctrl-C may end `__init__` before it is set.
    line: tuple[str, int] | None = None

    def __init__(self) -> None:
        self.line = user_line()

    def __del__(self) -> None:
        if self.line is not None:
            message = (
                "This writes to a copy that is never read, since indexing a tensor copies. Index "
                "once, as in t[0, 1] = 5 for t[0][1] = 5, or assign the copy back."
            )
            warnings.warn_explicit(message, UserWarning, *self.line, module="wgpu_runtime")
