"""A Model's pickled form. Stored pickles name this module and `restore_model`: never move them.

Version 1 is made of built-in types alone:

- `name`;
- `graph`: a serialised ModelProto with no initializers, and no attributes in its Constant nodes;
- `weights`: for each initializer and Constant, `(name, ONNX element type, shape, data)`. The data
  is a list of strings, or row-major little-endian elements of a whole number of bytes each.
"""

import copy
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper

import wgpu_runtime.custom  # noqa: F401 (a saved model may have Kernel nodes)
from wgpu_runtime.dtypes import Array, Shape, as_bytes
from wgpu_runtime.errors import ModelError
from wgpu_runtime.graph import HostWeights, Model, assemble, model_data

_VERSION = 1
#: A smaller weight is not worth a buffer of its own.
_OUT_OF_BAND_BYTES = 4096


def reduce_model(model: Model, protocol: int) -> tuple[Any, ...]:
    data = model_data(model)
    # Through a copy, so that weights which a worker took over do not stay on the host again.
    weights = copy.copy(data.weights)
    state = {
        "name": data.name,
        "graph": data.skeleton.SerializeToString(),
        "weights": [_stored(name, array, protocol) for name, array in weights.items()],
    }
    return restore_model, (_VERSION, state)


def _stored(name: str, array: Array, protocol: int) -> tuple[str, int, Shape, Any]:
    data: Any
    if array.dtype == object:
        data = list(array.flat)
    elif protocol >= 5 and array.nbytes >= _OUT_OF_BAND_BYTES:
        data = pickle.PickleBuffer(as_bytes(array).data.toreadonly())
    else:
        data = array.tobytes()
    return str(name), int(helper.np_dtype_to_tensor_dtype(array.dtype)), array.shape, data


def restore_model(version: int, state: Mapping[str, Any]) -> Model:
    if version != _VERSION:
        raise ModelError(
            f"This pickled model has format version {version!r}, and this release reads up to "
            f"{_VERSION}. Upgrade wgpu-runtime."
        )
    try:
        name, skeleton = str(state["name"]), onnx.ModelProto.FromString(state["graph"])
        arrays = {weight: _restored(*stored) for weight, *stored in state["weights"]}
    except (DecodeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"This pickled model is damaged: {error}. Pickle it again.") from error
    return assemble(name, skeleton, HostWeights(arrays))


def _restored(element: int, shape: Shape, data: Any) -> Array:
    dtype = helper.tensor_dtype_to_np_dtype(element)
    flat = np.array(data, object) if dtype.kind == "O" else np.frombuffer(data, dtype)
    array = flat.reshape(shape)
    array.flags.writeable = False
    return array
