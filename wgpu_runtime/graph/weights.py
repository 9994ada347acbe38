"""Turns a model's tensors into read-only arrays. External data is read when it is needed."""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TypeAlias

import numpy as np
import onnx
from onnx import numpy_helper

from wgpu_runtime.dtypes import Array, DType, Shape
from wgpu_runtime.errors import ModelError, UnsupportedError
from wgpu_runtime.files import reason
from wgpu_runtime.graph.constant import Slicer, Slicing
from wgpu_runtime.graph.data_file import DataFile
from wgpu_runtime.graph.source import Origin
from wgpu_runtime.limits import MAX_HOST_BYTES, check_rank
from wgpu_runtime.sizes import round_up

_ALWAYS_KEPT_BYTES = 4096
#: Some exporters write a file for each weight, and a process may open only so many.
_MAX_OPEN_FILES = 16
#: The types of which ONNX stores several in a byte.
_PACKED_BITS = {
    **dict.fromkeys(("int2", "uint2"), 2),
    **dict.fromkeys(("int4", "uint4", "float4_e2m1fn"), 4),
    **dict.fromkeys(("float6_e2m3fn", "float6_e3m2fn"), 6),
}


class StoredWeight:
    """A weight that is read on demand. The array is cached only while someone else holds it."""

    def __init__(
        self,
        shape: Shape,
        dtype: DType,
        read: Callable[[], Array],
        slicing: Slicing,
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.size = math.prod(shape)
        self.slicing = slicing
        self._read = read
        self._held: Callable[[], Array | None] = lambda: None

    def array(self) -> Array:
        array = self._held()
        if array is None:
            array = self._read()
            array.flags.writeable = False
            self._held = weakref.ref(array)
        return array


Weight: TypeAlias = Array | StoredWeight


def values_of(weight: Weight) -> Array:
    return weight.array() if isinstance(weight, StoredWeight) else weight


def _gone() -> Mapping[str, Weight]:
    raise ModelError(
        "A worker with takeover_weights=True freed the model's weights, and there is no file to "
        "read again. Load the model again, or leave takeover_weights off."
    )


class HostWeights(Mapping[str, Array]):
    """The host's copy of a model's weights.

    A worker with `takeover_weights` releases it, and `reread` then restores it on demand. `specs`
    has each weight's shape and type, and needs no read.
    """

    def __init__(
        self,
        arrays: Mapping[str, Weight],
        reread: Callable[[], Mapping[str, Weight]] = _gone,
        has_file: bool = False,
    ) -> None:
        self.has_file = has_file
        self.specs = {name: (array.shape, array.dtype) for name, array in arrays.items()}
        self._arrays = arrays
        self._reread = reread

    def array(self, name: str) -> Array:
        arrays = self._arrays
        if name not in arrays and name in self.specs:
            arrays = self._arrays = {**self._reread(), **arrays}
        return values_of(arrays[name])

    def unread(self) -> dict[str, StoredWeight]:
        """Every weight as a lazy handle, so that shapes and types can be used without a read."""
        return {
            name: StoredWeight(shape, dtype, partial(self.array, name), partial(self.slicer, name))
            for name, (shape, dtype) in self.specs.items()
        }

    def plus(self, arrays: Mapping[str, Array]) -> "HostWeights":
        """These weights and some more, for a model that takes this one's place."""
        return HostWeights({**self._arrays, **arrays}, self._reread)

    def slicer(self, name: str, axis: int) -> Slicer | None:
        weight = self._arrays.get(name)
        return weight.slicing(axis) if isinstance(weight, StoredWeight) else None

    def release(self) -> None:
        """Drop the large arrays."""
        self._arrays = {
            name: array
            for name, array in self._arrays.items()
            if isinstance(array, StoredWeight) or array.nbytes <= _ALWAYS_KEPT_BYTES
        }

    def __getitem__(self, name: str) -> Array:
        return self.array(name)

    def __contains__(self, name: object) -> bool:
        return name in self.specs

    def __iter__(self) -> Iterator[str]:
        return iter(self.specs)

    def __len__(self) -> int:
        return len(self.specs)


def read_tensor(tensor: onnx.TensorProto, name: str, origin: Origin) -> Array:
    return values_of(open_tensor(tensor, name, origin))


def open_tensor(tensor: onnx.TensorProto, name: str, origin: Origin) -> Weight:
    """Validate a tensor and return it as a weight. Large external data is not read yet."""
    check_rank(len(tensor.dims), f"The weight {name!r} of {origin.name}")
    try:
        if any(dim < 0 for dim in tensor.dims):
            raise ValueError("a dimension is negative")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return _open_external(tensor, dtype, name, origin)
        if dtype.name in _PACKED_BITS and tensor.HasField("raw_data"):
            _check_length(len(tensor.raw_data), tensor, dtype)
        array = numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        cause = f"the type {error} is unknown" if isinstance(error, KeyError) else error
        raise ModelError(
            f"The weight {name!r} of {origin.name} has data that does not match its shape "
            f"{tuple(tensor.dims)} and type: {cause}. Export the model again."
        ) from error
    array.flags.writeable = False
    return array


def read_sparse(sparse: onnx.SparseTensorProto, name: str, origin: Origin) -> Array:
    label, shape = f"The sparse weight {name!r} of {origin.name}", tuple(sparse.dims)
    check_rank(len(shape), label)
    values = read_tensor(sparse.values, name, origin)
    indices = read_tensor(sparse.indices, name, origin) if values.size else np.empty(0, np.int64)
    size = math.prod(shape)
    origin.dense_bytes += size * values.itemsize
    if origin.dense_bytes > MAX_HOST_BYTES and min(shape, default=0) >= 0:
        raise UnsupportedError(
            f"{label} has the shape {shape}. With it the sparse weights take "
            f"{origin.dense_bytes:,} bytes once dense, and the limit is {MAX_HOST_BYTES:,}. Store "
            "them dense, as external data."
        )
    try:
        if values.ndim != 1 or indices.shape not in ((values.size,), (values.size, len(shape))):
            raise ValueError(f"it has values {values.shape} and indices {indices.shape}")
        bounds = shape if indices.ndim == 2 else size
        if indices.dtype.kind not in "iu" or ((indices < 0) | (indices >= bounds)).any():
            raise ValueError("an index is out of range")
        dense = np.full(shape, "", object) if values.dtype.kind == "O" else None
        dense = np.zeros(shape, values.dtype) if dense is None else dense
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
    except (ValueError, IndexError, MemoryError) as error:
        raise ModelError(
            f"{label} does not fit its shape {shape}: {error}. Export the model again."
        ) from error
    dense.flags.writeable = False
    return dense


def _stored_length(tensor: onnx.TensorProto, dtype: DType) -> int:
    return (math.prod(tensor.dims) * _PACKED_BITS.get(dtype.name, 8 * dtype.itemsize) + 7) // 8


def _check_length(length: int, tensor: onnx.TensorProto, dtype: DType) -> None:
    if length != (needed := _stored_length(tensor, dtype)):
        raise ValueError(f"it has {length:,} bytes, and needs {needed:,}")


def _open_external(tensor: onnx.TensorProto, dtype: DType, name: str, origin: Origin) -> Weight:
    if dtype.kind == "O":
        raise ValueError("strings cannot be external data")
    entries = {entry.key: entry.value for entry in tensor.external_data}
    file = _data_file(entries.get("location", ""), name, origin)
    offset = int(entries.get("offset", 0))
    length = int(entries.get("length", _stored_length(tensor, dtype)))
    _check_length(length, tensor, dtype)
    if offset < 0 or offset + length > file.version.size:
        raise ModelError(
            f"The external data {file.path} is too short: the weight {name!r} needs bytes "
            f"{offset:,} to {offset + length:,}, and it has {file.version.size:,}. Download or "
            "export it again."
        )
    shape, element = tuple(tensor.dims), tensor.data_type
    bits = _PACKED_BITS.get(dtype.name, 8 * dtype.itemsize)
    row, odd_bits = divmod(math.prod(shape[1:]) * bits, 8)

    def decoded(raw: Array, dims: Shape) -> Array:
        if bits >= 8:
            return raw.view(dtype).reshape(dims)
        inline = onnx.TensorProto(dims=dims, data_type=element, raw_data=raw.tobytes())
        return numpy_helper.to_array(inline)

    def rows(span: range) -> Array:
        raw = file.read(offset + span.start * row, len(span) * row, name)
        return decoded(raw, (len(span), *shape[1:]))

    def columns(raw: Array, span: range) -> Array:
        first = span.start // 8 * 8  # Eight elements are whole bytes.
        count = min(round_up(span.stop, 8), shape[1]) - first
        part = decoded(raw[:, first * bits // 8 :][:, : count * bits // 8], (len(raw), count))
        return part[:, span.start - first : span.stop - first]

    def slicing(axis: int) -> Slicer | None:
        if axis and not odd_bits and len(shape) == 2 and bits < 8:
            return partial(columns, file.read(offset, length, name).reshape(-1, row))
        return None if axis or odd_bits else rows

    stored = StoredWeight(
        shape, dtype, lambda: decoded(file.read(offset, length, name), shape), slicing
    )
    return stored if length > _ALWAYS_KEPT_BYTES else stored.array()


def _data_file(location: str, name: str, origin: Origin) -> DataFile:
    """Open the external data at `location`, unless that escapes the model's folder."""
    if location in origin.data_files:
        return origin.data_files[location]
    if origin.path is None:
        raise ModelError(
            f"The weight {name!r} is external data in {location!r}, but {origin.name} has no "
            "folder to look in. Pass the model's path to load()."
        )
    relative = PurePosixPath(location.replace("\\", "/"))
    escapes = ModelError(
        f"The external data {location!r} of the weight {name!r} lies outside the model's folder. "
        "Put it beside the model, and refer to it by a relative path."
    )
    if relative.is_absolute() or PureWindowsPath(location).drive or ".." in relative.parts:
        raise escapes
    folders = (origin.path.parent.resolve(), origin.path.resolve().parent)
    path = origin.path.parent / relative
    try:
        found = origin.sibling(str(relative))
        real = found.resolve(strict=True)
        if not any(map(real.is_relative_to, folders)) and not _in_hub_cache(origin.path, found):
            raise escapes
        file = DataFile(real, stays_open=len(origin.data_files) < _MAX_OPEN_FILES)
    except (OSError, ValueError, RuntimeError) as error:
        is_missing = isinstance(error, FileNotFoundError)
        state = "is missing" if is_missing else f"cannot be read: {reason(error)}"
        raise ModelError(
            f"The external data {path} of the weight {name!r} {state}. Copy it beside the model."
        ) from error
    origin.data_files[location] = file
    return file


def _in_hub_cache(model: Path, data: Path) -> bool:
    """Whether both are files of one repository in a Hugging Face cache.

    There each file links to CACHE/models--OWNER--NAME/blobs/ETAG. That is either the content, or
    a link into the store that all repositories share, CACHE/blobs/XX/HASH.
    """
    if not (model.is_symlink() and data.is_symlink()):
        return False
    blobs, data_blobs = ((x.parent / x.readlink()).parent.resolve() for x in (model, data))
    if blobs != data_blobs or not blobs.match("*--*/blobs"):
        return False
    folder = data.resolve().parent
    return folder == blobs or folder.parent == (blobs.parent.parent / "blobs").resolve()
