"""Opens the files that users name, and writes a file whole or not at all."""

import contextlib
import ctypes
import errno
import io
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from wgpu_runtime.errors import InputError


def as_path(path: object) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise InputError(f"{path!r:.80} is not a path. Pass the path of a file.")
    return Path(os.path.expanduser(os.fsdecode(path)))


def reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error)


def open_regular(path: Path) -> io.FileIO:
    """Raises OSError for a pipe or a device, which could block or never end."""
    _check_regular(path.stat())
    return io.FileIO(path, opener=_open_removable)


def _open_removable(path: str, flags: int) -> int:
    """On Windows, `os.open` would keep everyone from deleting or renaming the file."""
    if sys.platform != "win32":
        return os.open(path, flags)
    else:
        import msvcrt

        create = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
        create.restype = ctypes.c_ssize_t
        read_data, share_all, open_existing = 0x120089, 7, 3
        handle = create(os.fspath(path), read_data, share_all, None, open_existing, 0, None)
        if handle == -1:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, flags)


def _check_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe, socket or device"
        raise OSError(errno.EINVAL, f"it is {kind}, not a file")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only if the block ends without an error."""
    target = as_path(path)
    try:
        target = target.resolve()
        old = target.stat() if target.exists() else None
        if old:
            _check_regular(old)
    except (OSError, ValueError, RuntimeError) as error:
        raise _unwritable(path, error) from error
    draft = target.with_name(f".{target.name[:48]}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as file:
            if old:
                with contextlib.suppress(OSError):  # Some file systems have no modes.
                    draft.chmod(stat.S_IMODE(old.st_mode))
            yield file
            # A full disk may show only now.
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise _unwritable(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _unwritable(path: object, error: Exception) -> InputError:
    return InputError(
        f"{path} cannot be written: {reason(error)}. Choose a file in a folder that exists and "
        "has room."
    )
