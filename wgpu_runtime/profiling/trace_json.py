"""The stored form of a trace, which the explorer also draws from. See docs/traces.md."""

import base64
import json
import math
import os
import sys
from typing import TYPE_CHECKING, Any

from wgpu_runtime.errors import InputError
from wgpu_runtime.files import as_path, open_regular, reason
from wgpu_runtime.profiling.modules import module_of

if TYPE_CHECKING:
    from wgpu_runtime.profiling.trace import Trace

FORMAT = "wgpu-runtime-trace"
VERSION = 2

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
    **dict.fromkeys(("flops", "bytes_moved"), (None, int)),
    "module": str,
    "warm_up": bool,
}
_TENSOR = {
    **dict.fromkeys(("name", "dtype", "scope"), str),
    **dict.fromkeys(("nbytes", "buffer", "offset", "first", "last"), int),
    **{key: [int] for key in ("shape", "alias_layers", "alias_nbytes", "readers", "readbacks")},
    **{key: [str] for key in ("aliases", "alias_dtypes", "alias_scopes")},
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
    "layer": (None, int),
}
_WEIGHT = {
    **dict.fromkeys(("name", "dtype"), str),
    **{key: [int] for key in ("shape", "readers")},
    "nbytes": int,
    "packed": bool,
    "sources": [str],
    "copy_of": (None, int),
}
DETAILS = {
    "kind": str,
    "rates": (None, dict.fromkeys(("bytes_per_second", "flops_per_second"), float)),
    "inputs_hash": (None, str),
    "nan_outputs": (None, [str]),
    "first_nan": (None, {"layer": int, "name": str}),
}
_TRACE = {
    **dict.fromkeys(("title", "adapter"), str),
    **dict.fromkeys(("peak_bytes", "weight_bytes"), int),
    "buffer_sizes": [int],
    "reserved_bytes": [int],
    "layers": [_LAYER],
    "tensors": [_TENSOR],
    "values": [_DIGEST],
    "weights": [_WEIGHT],
    "latency": (None, dict.fromkeys(("total", "gpu", "waits", "transfers", "host"), float)),
    "notes": [str],
    **DETAILS,
}


def dumps(trace: "Trace", **more: Any) -> str:
    trace._measure_rates()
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
        "weights": [vars(weight) for weight in trace.weights],
        "latency": trace.latency and trace.latency._asdict(),
        "notes": trace.notes,
        **trace._details,
        **more,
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
        if version == 1:
            _upgrade(document)
        saved = _checked(document, _TRACE, "the trace")
        _check_references(saved)
    except ValueError as error:
        raise InputError(f"{name} is damaged: {error}. Save the trace again.") from error
    return saved


def _upgrade(document: dict[str, Any]) -> None:
    """Give a document of version 1 the later fields: what it implies, and else nothing."""
    is_recorded, has_run = document.get("title") == "Recorded code", document.get("adapter")
    document.update(kind="record" if is_recorded else "run" if has_run else "plan")
    document.update(weights=[], notes=[])
    for layer in _checked(document.get("layers"), [dict], "'layers'"):
        sources = _checked(layer.get("sources"), [str], "'sources'")
        layer.update(module=module_of(sources, {}), warm_up=False)
    for tensor in _checked(document.get("tensors"), [dict], "'tensors'"):
        tensor.update(alias_dtypes=[], alias_nbytes=[], alias_scopes=[])


def _checked(value: Any, kind: Any, where: str) -> Any:
    if isinstance(kind, tuple):
        return None if value is None else _checked(value, kind[1], where)
    if isinstance(kind, dict) and isinstance(value, dict):
        return {key: _checked(value.get(key), inner, repr(key)) for key, inner in kind.items()}
    if isinstance(kind, list) and isinstance(value, list):
        return tuple(_checked(item, kind[0], where) for item in value)
    if kind is float and type(value) in (int, float) and abs(value) <= sys.float_info.max:
        return value
    if kind is not float and type(value) is kind and (kind is not int or 0 <= value < 1 << 63):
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
            and len(x["alias_dtypes"]) == len(x["alias_nbytes"]) == len(x["alias_scopes"])
            and len(x["alias_dtypes"]) in (0, len(x["aliases"]))
        ):
            raise ValueError(f"the tensor {x['name']!r} refers to what is not there")
    for x in saved["weights"]:
        if max(x["readers"], default=-1) >= layers or (x["copy_of"] or 0) >= len(saved["weights"]):
            raise ValueError(f"the weight {x['name']!r} refers to what is not there")
    for x in filter(None, (*saved["values"], saved["first_nan"])):
        if x["layer"] is not None and x["layer"] >= layers:
            raise ValueError(f"the values of {x['name']!r} refer to what is not there")
    for x in saved["values"]:
        cells = (-(-dim // max(step, 1)) for dim, step in zip(x["shape"], x["steps"], strict=True))
        if 0 in x["steps"] or len(base64.b64decode(x["sample"])) != 4 * math.prod(cells):
            raise ValueError(f"the values of {x['name']!r} do not fit their shape")
