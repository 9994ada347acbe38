"""The errors that the runtime raises. Each says what was wrong, where, and what to do."""

import difflib
from collections.abc import Iterable

import numpy as np


class Error(Exception):
    """Base of every error of the runtime."""


class ModelError(Error):
    """The model cannot be read, or is not valid ONNX."""


class UnsupportedError(Error):
    """The model or request is valid, but this runtime or device cannot do it."""


class InputError(Error, ValueError):
    """An input or argument is missing, misnamed, or has the wrong shape, type or value."""


class TensorDisposedError(Error):
    """A tensor, or whatever held it, was used after its release."""


class OutOfMemoryError(Error):
    """The budget or the device has no room for an allocation."""


class DeviceError(Error):
    """There is no suitable adapter, or the device failed."""


class BadIndexError(InputError, IndexError):
    """Also an IndexError, as NumPy's users expect of `t[i]` and of an axis out of range."""


class LinAlgError(InputError, np.linalg.LinAlgError):
    """A matrix is singular, or otherwise unfit. It is also NumPy's error of this name."""


#: The faults that kernels report and that are raised as a LinAlgError.
SINGULAR = "a matrix is singular. Use lstsq or pinv for a least-squares solution."
NOT_DEFINITE = "a matrix is not positive definite. Add to its diagonal, or use solve or eigh."


class NotPicklableError(UnsupportedError, TypeError):
    """Also a TypeError, as callers of `pickle` and `copy` expect."""


def unsupported_nodes(message: str, reasons: dict[str, str]) -> UnsupportedError:
    """An error that also carries why each ONNX node, by name, cannot run."""
    error = UnsupportedError(message)
    vars(error)["_nodes"] = reasons
    return error


def node_reasons(error: UnsupportedError) -> dict[str, str]:
    """The reasons that `unsupported_nodes` was given. Empty for an error with another cause."""
    return vars(error).get("_nodes", {})


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, or "" if none is close."""
    close = difflib.get_close_matches(str(name), [str(other) for other in known], n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
