"""Category encoders of `ai.onnx.ml`, and its conversions between tensors and maps."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from wgpu_runtime.dtypes import FLOAT32, INT64, Array
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.host.evaluator import replaces_reference
from wgpu_runtime.ops.host.ml_attributes import ML, choice, class_labels, feature_rows, vector

#: By the kind of the values: the attribute that holds their default, and its own default.
_DEFAULTS = {
    "O": ("default_string", "_Unused"),
    "i": ("default_int64", -1),
    "f": ("default_float", -0.0),
}


def _positions(keys: Array, x: Array) -> Array:
    """The last position of each element of `x` in `keys`, or -1. NaN matches nothing."""
    if (keys.dtype == object) != (x.dtype == object):
        raise InputError(f"it takes {'strings' if keys.dtype == object else 'numbers'}")
    table = dict(zip(keys.tolist(), range(len(keys)), strict=True))
    return np.array([table.get(key, -1) for key in x.ravel().tolist()], INT64).reshape(x.shape)


def _values_at(layer: Layer, values: Array, positions: Array) -> Array:
    """The position -1 gives the layer's default."""
    default = [layer.attributes.get(*_DEFAULTS[values.dtype.kind])]
    default_array = vector(layer, "default_tensor", default=np.array(default, object))
    return np.append(values, default_array.astype(values.dtype))[positions, ...]


def _between(layer: Layer, strings: Array, integers: Array, x: Array) -> list[Array]:
    keys, values = (strings, integers) if x.dtype == object else (integers, strings)
    return [_values_at(layer, values, _positions(keys, x))]


@replaces_reference("CategoryMapper", domain=ML)
def category_mapper(layer: Layer, x: Array) -> list[Array]:
    strings = vector(layer, "cats_strings")
    return _between(layer, strings, vector(layer, "cats_int64s", size=len(strings)), x)


@replaces_reference("LabelEncoder", domain=ML)
def label_encoder(layer: Layer, x: Array) -> list[Array]:
    if layer.opset < 2:
        strings = vector(layer, "classes_strings")
        return _between(layer, strings, np.arange(len(strings), dtype=INT64), x)
    kinds = "tensor", "strings", "int64s", "floats"
    # Reversed, since ONNX Runtime takes the first of repeated keys.
    keys = vector(layer, *(f"keys_{kind}" for kind in kinds))[::-1]
    values = vector(layer, *(f"values_{kind}" for kind in kinds), size=len(keys))[::-1]
    positions = _positions(keys, x)
    if layer.opset >= 4 and keys.dtype.kind == "f":
        positions[np.isnan(x)] = np.flatnonzero(np.isnan(keys)).max(initial=-1)
    return [_values_at(layer, values, positions)]


@replaces_reference("OneHotEncoder", domain=ML)
def one_hot_encoder(layer: Layer, x: Array) -> list[Array]:
    categories = vector(layer, "cats_strings", "cats_int64s")
    positions = _positions(categories, np.trunc(x) if x.dtype.kind == "f" else x)
    if not layer.attributes.get("zeros", 1) and (unknown := x[positions < 0].tolist()):
        raise InputError(
            f"{unknown[0]!r} is none of its {len(categories)} categories, and it was exported to "
            "refuse unknown ones"
        )
    return [(positions[..., None] == np.arange(len(categories))).astype(FLOAT32)]


@replaces_reference("ZipMap", domain=ML)
def zip_map(layer: Layer, x: Array) -> list[Any]:
    labels, rows = class_labels(layer).tolist(), feature_rows(x)
    if rows.shape[1] != len(labels):
        raise InputError(f"it takes a score for each of its {len(labels)} labels")
    return [[dict(zip(labels, row, strict=True)) for row in rows.tolist()]]


@replaces_reference("DictVectorizer", domain=ML)
def dict_vectorizer(layer: Layer, x: Any) -> list[Array]:
    """A map gives one row. A list of maps gives a row for each."""
    keys = vector(layer, "string_vocabulary", "int64_vocabulary").tolist()
    maps = [x] if isinstance(x, Mapping) else x
    is_text = any(isinstance(value, str) for each in maps for value in each.values())
    rows = [[each.get(key, "" if is_text else 0) for key in keys] for each in maps]
    return [np.array(rows, object if is_text else None).reshape(len(maps), len(keys))]


@replaces_reference("CastMap", domain=ML)
def cast_map(layer: Layer, x: Mapping[int, Any]) -> list[Array]:
    casts: dict[str, tuple[Any, Any, Any]] = {
        "TO_FLOAT": (FLOAT32, float, 0),
        "TO_INT64": (INT64, _to_integer, 0),
        "TO_STRING": (object, lambda v: v if isinstance(v, str) else f"{np.float32(v):f}", "0.f"),
    }
    dtype, cast, padding = choice(layer, "cast_to", casts, "TO_FLOAT")
    is_sparse = choice(layer, "map_form", {"DENSE": False, "SPARSE": True}, "DENSE")
    if is_sparse and min(x, default=0) < 0:
        raise InputError(f"the keys of a sparse map are positions, so {min(x)} cannot be one")
    keys = range(layer.attributes.get("max_map", 1)) if is_sparse else sorted(x)
    return [np.array([[cast(x[key]) if key in x else padding for key in keys]], dtype)]


def _to_integer(value: str | float) -> int:
    return int(value.partition(".")[0] if isinstance(value, str) else np.float32(value))
