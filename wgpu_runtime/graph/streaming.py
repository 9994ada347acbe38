"""Streams a weight from its file to the device in chunks, without holding it all on the host."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from wgpu_runtime.dtypes import Array, as_bytes
from wgpu_runtime.graph.constant import Constant
from wgpu_runtime.graph.model import ModelData
from wgpu_runtime.graph.weights import ReadBytes

_PIECE_BYTES = 2 << 20


class _Streamed(Constant):
    def __init__(self, plain: Constant, read_bytes: ReadBytes) -> None:
        super().__init__(plain.key, plain.shape, plain.dtype, plain._compute)
        self.read_bytes = read_bytes


def streamed_constants(model: ModelData) -> dict[str, Constant]:
    """The model's weights as constants. `byte_pieces` can stream those that are external data."""
    constants = model.constants()
    for name, read_bytes in model.weights.byte_readers().items():
        constants[name] = _Streamed(constants[name], read_bytes)
    return constants


def byte_pieces(constant: Constant, packing: Any) -> Iterator[tuple[int, Array]]:
    """The bytes to upload, each piece with its offset, which is a multiple of 4.

    A packing with a method `pieces` gives its result in parts, so that it is never there whole.
    """
    if isinstance(constant, _Streamed) and packing is None and constant._value is None:
        for start in range(0, constant.nbytes, _PIECE_BYTES):
            yield start, constant.read_bytes(start, min(_PIECE_BYTES, constant.nbytes - start))
    elif hasattr(packing, "pieces"):
        start = 0
        for piece in packing.pieces(constant.array(), _PIECE_BYTES):
            yield start, as_bytes(piece)
            start += piece.nbytes
    else:
        array = constant.array()
        yield 0, as_bytes(packing(array) if packing else array)


def rows_of(constant: Constant, indices: Array) -> Array:
    """`array[indices]`. Of a weight in a file, only those rows are read."""
    if not isinstance(constant, _Streamed):
        return np.asarray(constant.array()[indices])
    count, *row = constant.shape
    rows, positions = np.unique(indices % count, return_inverse=True)
    size, found = constant.nbytes // count, np.empty((rows.size, *row), constant.dtype)
    for at, index in enumerate(rows.tolist()):
        found[at] = constant.read_bytes(index * size, size).view(constant.dtype).reshape(row)
    return np.asarray(found[positions.reshape(indices.shape)])
