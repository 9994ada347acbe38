"""The stored form of a trace, which the explorer also draws from. See docs/notebooks.md."""

import base64
import json
import math
import os
import sys
from typing import TYPE_CHECKING, Any

from wgpu_runtime.errors import InputError
from wgpu_runtime.files import as_path, open_regular, reason

if TYPE_CHECKING:
    from wgpu_runtime.profiling.trace import Trace

FORMAT = "wgpu-runtime-trace"
VERSION = 1

# A dict stands for an object, a list for any number of its item, a tuple for a choice, and
# `int` for a count.
_LAYER = {
    "name": str,
    "op_type": str,
    "inputs": [str],
    "outputs": [str],
    "sources": [str],
    "dispatches": int,
    "seconds": (None, float),
}
_TENSOR = {
    **dict.fromkeys(("name", "dtype", "scope"), str),
    **dict.fromkeys(("nbytes", "buffer", "offset", "first", "last"), int),
    **{key: [int] for key in ("shape", "alias_layers", "readers", "readbacks")},
    "aliases": [str],
    "alias_shapes": [[int]],
    "producer": (None, int),
    "reuses": (None, int),
    "released_by": (None, str),
}
_DIGEST = {
    **dict.fromkeys(("name", "dtype", "sample"), str),
    **dict.fromkeys(("min", "max", "mean"), (None, float)),
    **dict.fromkeys(("nans", "infinities"), int),
    **{key: [int] for key in ("shape", "histogram", "steps")},
}
_TRACE = {
    **dict.fromkeys(("title", "adapter"), str),
    **dict.fromkeys(("peak_bytes", "weight_bytes"), int),
    "buffer_sizes": [int],
    "reserved_bytes": [int],
    "layers": [_LAYER],
    "tensors": [_TENSOR],
    "values": [_DIGEST],
}


def dumps(trace: "Trace") -> str:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "title": trace._title,
        "adapter": trace._adapter,
        "peak_bytes": trace.peak_bytes,
        "weight_bytes": trace.weight_bytes,
        "buffer_sizes": trace.buffer_sizes,
        "reserved_bytes": trace._reserved,
        "layers": [vars(layer) for layer in trace.layers],
        "tensors": [vars(tensor) for tensor in trace.tensors],
        "values": list(trace._snapshots.values()),
    }
    return json.dumps(document, separators=(",", ":"), allow_nan=False, default=int)


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The checked fields of a file, with tuples for its lists."""
    name, remedy = as_path(path), "Give a file that Trace.save wrote as .json."
    try:
        with open_regular(name) as file:
            content = file.readall()
    except (OSError, ValueError) as error:
        raise InputError(f"{name} cannot be read: {reason(error)}. {remedy}") from error
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON, or is truncated. {remedy}") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{name} is not a trace. {remedy}")
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise InputError(f"{name} is damaged: it has no valid version. Save the trace again.")
    if version > VERSION:
        raise InputError(
            f"{name} is a trace of format version {version}, but this release "
            f"reads version {VERSION}. Upgrade wgpu-runtime."
        )
    try:
        saved = _checked(document, _TRACE, "the trace")
        _check_references(saved)
    except ValueError as error:
        raise InputError(f"{name} is damaged: {error}. Save the trace again.") from error
    return saved


def _checked(value: Any, kind: Any, where: str) -> Any:
    if isinstance(kind, tuple):
        return None if value is None else _checked(value, kind[1], where)
    if isinstance(kind, dict) and isinstance(value, dict):
        return {key: _checked(value.get(key), inner, repr(key)) for key, inner in kind.items()}
    if isinstance(kind, list) and isinstance(value, list):
        return tuple(_checked(item, kind[0], where) for item in value)
    if kind is float and type(value) in (int, float) and abs(value) <= sys.float_info.max:
        return value
    if kind is not float and type(value) is kind and (kind is str or 0 <= value < 1 << 63):
        return value
    raise ValueError(f"{where} is missing or has a wrong value")


def _check_references(saved: dict[str, Any]) -> None:
    layers = len(saved["layers"])
    if len(saved["reserved_bytes"]) != layers:
        raise ValueError("'reserved_bytes' has a wrong length")
    for x in saved["tensors"]:
        named = (x["last"], x["producer"] or 0, *x["alias_layers"], *x["readers"], *x["readbacks"])
        if not (
            x["first"] <= x["last"]
            and max(named) < layers
            and x["buffer"] < len(saved["buffer_sizes"])
            and (x["reuses"] or 0) < len(saved["tensors"])
            and len(x["aliases"]) == len(x["alias_layers"]) == len(x["alias_shapes"])
        ):
            raise ValueError(f"the tensor {x['name']!r} refers to what is not there")
    for x in saved["values"]:
        cells = (-(-dim // max(step, 1)) for dim, step in zip(x["shape"], x["steps"], strict=True))
        if 0 in x["steps"] or len(base64.b64decode(x["sample"])) != 4 * math.prod(cells):
            raise ValueError(f"the values of {x['name']!r} do not fit their shape")
