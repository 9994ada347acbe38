"""Turns a model's tensors into read-only arrays, mapping external data instead of reading it."""

import math
from collections.abc import Callable
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
import onnx
from onnx import numpy_helper

from wgpu_runtime.dtypes import COMPUTABLE, FLOAT64, Array
from wgpu_runtime.errors import ModelError
from wgpu_runtime.graph.source import Source

_ALWAYS_KEPT_BYTES = 4096


class HostWeights:
    """The host's copy of a model's weights, which a worker may take over."""

    def __init__(self, arrays: dict[str, Array], reread: Callable[[], dict[str, Array]]) -> None:
        self.layouts = {name: (array.shape, array.dtype) for name, array in arrays.items()}
        self._arrays = arrays
        self._reread = reread

    def array(self, name: str) -> Array:
        arrays = self._arrays
        if name not in arrays:
            arrays = self._arrays = self._reread()
        return arrays[name]

    def release(self) -> None:
        self._arrays = {
            name: array
            for name, array in self._arrays.items()
            if array.nbytes <= _ALWAYS_KEPT_BYTES
        }


def read_tensor(tensor: onnx.TensorProto, name: str, source: Source) -> Array:
    try:
        if any(dim < 0 for dim in tensor.dims):
            raise ValueError("a dimension is negative")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            array = _read_external(tensor, name, source)
        else:
            array = numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise ModelError(
            f"The weight {name!r} of {source.name} has data that does not match its shape "
            f"{tuple(tensor.dims)} and type: {error}. Export the model again."
        ) from error
    array.flags.writeable = False
    return array


def read_sparse(sparse: onnx.SparseTensorProto, name: str, source: Source) -> Array:
    values = read_tensor(sparse.values, name, source)
    indices = read_tensor(sparse.indices, name, source)
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
    except (ValueError, IndexError, MemoryError) as error:
        raise ModelError(
            f"The sparse weight {name!r} of {source.name} does not fit its shape: {error}. "
            "Export the model again."
        ) from error
    dense.flags.writeable = False
    return dense


def _read_external(tensor: onnx.TensorProto, name: str, source: Source) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = _external_path(entries.get("location", ""), name, source)
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    is_plain = dtype in COMPUTABLE or dtype == FLOAT64
    offset, available = int(entries.get("offset", 0)), path.stat().st_size
    rest = math.prod(tensor.dims) * dtype.itemsize if is_plain else max(available - offset, 0)
    length = int(entries.get("length", rest))
    if offset < 0 or length < 0 or offset + length > available:
        raise ModelError(
            f"The external data {path} is too short: the weight {name!r} needs bytes {offset:,} "
            f"to {offset + length:,}, and it has {available:,}. Download or export it again."
        )
    raw = np.memmap(path, np.uint8, "r", offset, (length,)) if length else np.empty(0, np.uint8)
    if is_plain:
        return np.asarray(raw).view(dtype).reshape(tuple(tensor.dims))
    inline = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw.tobytes())
    return numpy_helper.to_array(inline)


def _external_path(location: str, name: str, source: Source) -> Path:
    if source.path is None:
        raise ModelError(
            f"The weight {name!r} is external data in {location!r}, but {source.name} has no "
            "folder to look in. Pass the model's path to load()."
        )
    relative = PurePosixPath(location.replace("\\", "/"))
    escapes = ModelError(
        f"The external data {location!r} of the weight {name!r} lies outside the model's folder. "
        "Put it beside the model, and refer to it by a relative path."
    )
    if relative.is_absolute() or PureWindowsPath(location).drive or ".." in relative.parts:
        raise escapes
    path = source.sibling(str(relative))
    if not path.is_file():
        raise ModelError(
            f"The external data {path} of the weight {name!r} is missing. Copy it beside the model."
        )
    # In the Hugging Face cache, model and data are both links into one folder of blobs.
    folders = (source.path.parent.resolve(), source.path.resolve().parent)
    if not any(path.resolve().is_relative_to(folder) for folder in folders):
        raise escapes
    return path
