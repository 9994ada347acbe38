"""What the tests can ask of each operating system."""

import os
import sys
from pathlib import Path

import pytest

WINDOWS = sys.platform == "win32"

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it forks, or hides the drivers")
needs_links = pytest.mark.skipif(WINDOWS, reason="symbolic links need a privilege on Windows")


def pipe_at(path):
    """A path that exists and is no file or folder. Windows has no such pipe, but it has NUL."""
    if WINDOWS:
        return Path(os.devnull)
    os.mkfifo(path)
    return path
