"""A file of external data, read on demand.

It is not memory-mapped: a mapping kills the process when the file is truncated, and shows other
weights in silence when it is overwritten.
"""

import contextlib
import io
import os
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wgpu_runtime.dtypes import Array
from wgpu_runtime.errors import ModelError, OutOfMemoryError
from wgpu_runtime.files import open_regular, reason

#: Some systems refuse a read of 2 GiB.
_MOST_AT_ONCE = 1 << 30
_SEEKING = threading.Lock()


class FileVersion(NamedTuple):
    """What tells a file from a later state of it."""

    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, file: io.FileIO) -> "FileVersion":
        status = os.fstat(file.fileno())
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


class DataFile:
    """An external data file. With `stays_open`, it stays readable if it is deleted or replaced."""

    def __init__(self, path: Path, *, stays_open: bool) -> None:
        self.path = path
        file = open_regular(path)
        self.version = FileVersion.of(file)
        self._file = file if stays_open else None
        if stays_open:
            weakref.finalize(self, file.close)
        else:
            file.close()

    def read(self, offset: int, length: int, name: str) -> Array:
        """The bytes of the weight `name`, as they were when the file was opened."""
        try:
            data = np.empty(length, np.uint8)
            opened = contextlib.nullcontext(self._file) if self._file else open_regular(self.path)
            with opened as file:
                is_intact = _fill(data, file, offset) and FileVersion.of(file) == self.version
        except MemoryError as error:
            raise OutOfMemoryError(
                f"The host has no room for the {length:,} bytes of the weight {name!r}. Free some "
                "memory, or use a smaller model."
            ) from error
        except OSError as error:
            raise ModelError(
                f"The weight {name!r} cannot be read from {self.path}: {reason(error)}. Put the "
                "file back, and load the model again."
            ) from error
        if not is_intact:
            raise ModelError(
                f"The external data {self.path} has changed since the model was loaded, so the "
                f"weight {name!r} is gone. Load the model again."
            )
        return data


def _fill(data: Array, file: io.FileIO, offset: int) -> bool:
    """Read `data` from `offset` on. False if the file ends first."""
    done = 0
    while done < data.size:
        part = data[done : done + _MOST_AT_ONCE].data
        if hasattr(os, "preadv"):
            # Threads and forked children share the file's position, so leave that alone.
            count = os.preadv(file.fileno(), [part], offset + done)
        else:
            with _SEEKING:
                file.seek(offset + done)
                count = file.readinto(part)
        if not count:
            return False
        done += count
    return True
