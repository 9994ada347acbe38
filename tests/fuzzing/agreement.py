"""When two results count as the same."""

import numpy as np

from fuzzing.mutations import is_real

#: Of the largest finite value, or of 0.1 if that is more.
_TOLERANCES = {"float64": 1e-11, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


def tolerance_of(values):
    """That of the coarsest type among them."""
    names = [value.dtype.name for value in values if isinstance(value, np.ndarray)]
    return max((_TOLERANCES.get(name, 0) for name in names), default=0)


def difference(ours, theirs, tolerance=0):
    """How they differ, or "" if they agree."""
    if isinstance(theirs, list):
        if not isinstance(ours, list) or len(ours) != len(theirs):
            return "length"
        found = (difference(*pair, tolerance) for pair in zip(ours, theirs, strict=True))
        return next(filter(None, found), "")
    if not isinstance(ours, np.ndarray) or not isinstance(theirs, np.ndarray):
        return "" if type(ours) is type(theirs) and ours == theirs else "kind"
    if ours.shape != theirs.shape:
        return "shape"
    if ours.dtype.kind in "OU" and theirs.dtype.kind in "OU":
        return "" if ours.tolist() == theirs.tolist() else "values"
    if ours.dtype != theirs.dtype:
        return "type"
    return "values" if mismatches(ours, theirs, tolerance).any() else ""


def mismatches(ours, theirs, tolerance=0):
    if not is_real(theirs):
        return np.asarray(ours != theirs)
    tolerance = max(tolerance, tolerance_of([theirs]))
    with np.errstate(all="ignore"):
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        bound = tolerance * max(largest, 0.1)
        return ~np.isclose(ours, theirs, rtol=0, atol=bound, equal_nan=True)
