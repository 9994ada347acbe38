"""Bounded summaries of tensors' values."""

import base64
from typing import Any, TypeAlias

import numpy as np

from wgpu_runtime.dtypes import Array
from wgpu_runtime.errors import UnsupportedError

#: Plain JSON. Its fields are listed in docs/traces.md.
Digest: TypeAlias = dict[str, Any]

_BINS = 48


def is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OUSc"


def statistics(array: Array) -> dict[str, Any]:
    """The minimum, maximum and mean are those of the finite values."""
    return _statistics(array.astype(np.float64))[0]


def _statistics(wide: Array) -> tuple[dict[str, Any], Array]:
    finite = wide[np.isfinite(wide)]
    nans = int(np.isnan(wide).sum())
    found = {
        "min": float(finite.min()) if finite.size else None,
        "max": float(finite.max()) if finite.size else None,
        # Divided first, so that the sum cannot overflow.
        "mean": float((finite / finite.size).sum()) if finite.size else None,
        "nans": nans,
        "infinities": wide.size - finite.size - nans,
    }
    return found, finite


def digest(name: str, array: Any, max_cells: int, layer: int | None = None) -> Digest:
    """Statistics and a histogram of all values, and a sample of at most `max_cells`."""
    if not is_numeric(array):
        raise UnsupportedError(f"{name!r} is not a tensor of real numbers. Get it from run().")
    wide = array.astype(np.float64)
    found, finite = _statistics(wide)
    histogram = []
    if finite.size:
        low, half_range = found["min"] / 2, (found["max"] / 2 - found["min"] / 2) or 1.0
        bins = ((finite / 2 - low) / half_range * _BINS).astype(np.intp).clip(0, _BINS - 1)
        histogram = np.bincount(bins, minlength=_BINS).tolist()
    steps = [1] * wide.ndim
    while wide.size > max_cells:
        axis = int(np.argmax(wide.shape))
        wide = _halved(wide, axis)
        steps[axis] *= 2
    limit = np.finfo(np.float32).max
    sample = np.where(np.isfinite(wide), wide.clip(-limit, limit), wide).astype("<f4")
    return {
        "name": name,
        "layer": layer,
        "dtype": array.dtype.name,
        "shape": list(array.shape),
        **found,
        "histogram": histogram,
        "steps": steps,
        "sample": base64.b64encode(sample.tobytes()).decode(),
    }


def _halved(array: Array, axis: int) -> Array:
    """Each pair gives its NaN or else its larger magnitude, so that no outlier is lost."""
    evens = np.arange(0, array.shape[axis], 2)
    left = array.take(evens, axis)
    right = array.take(evens + 1, axis, mode="clip")
    return np.where(np.isnan(right) | (np.abs(right) > np.abs(left)), right, left)
