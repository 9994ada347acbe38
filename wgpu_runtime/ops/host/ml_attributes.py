"""Reads and checks the attributes and the feature matrix of an `ai.onnx.ml` layer."""

import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from wgpu_runtime.dtypes import FLOAT32, FLOAT64, INT64, Array
from wgpu_runtime.errors import InputError, ModelError
from wgpu_runtime.graph import Layer, operator_name

ML = "ai.onnx.ml"
_Value = TypeVar("_Value")
_LIST_TYPES: dict[type, Any] = {float: FLOAT32, int: INT64, str: object}


def per_layer(function: Callable[[Layer], _Value]) -> Callable[[Layer], _Value]:
    """Cache the function's result for as long as the layer lives."""
    cache: weakref.WeakKeyDictionary[Layer, _Value] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def cached(layer: Layer) -> _Value:
        if layer not in cache:
            cache[layer] = function(layer)
        return cache[layer]

    return cached


def invalid(layer: Layer, problem: str) -> ModelError:
    return ModelError(
        f"The node {layer.name!r} ({operator_name(layer)}) is not valid ONNX: {problem}. "
        "Export the model again."
    )


@per_layer
def _vectors(layer: Layer) -> dict[str, Array]:
    return {
        name: np.ravel(np.array(value, _LIST_TYPES[type(value[0])]) if is_list else value)
        for name, value in layer.attributes.items()
        if ((is_list := isinstance(value, tuple)) and value) or isinstance(value, np.ndarray)
    }


def vector(layer: Layer, *names: str, size: int | None = None, default: Any = None) -> Array:
    """The first of these list or tensor attributes that is present, as a flat array.

    It is required unless there is a `default`, and must have `size` values if that is given.
    """
    vectors = _vectors(layer)
    for name in names:
        if name in vectors:
            if size not in (None, found := vectors[name].size):
                raise invalid(layer, f"its attribute {name!r} has {found} values, and needs {size}")
            return vectors[name]
    if default is None and size != 0:
        raise invalid(layer, f"it lacks the attribute {' or '.join(map(repr, names))}")
    return np.empty(0, INT64) if default is None else np.full(size or np.shape(default), default)


def choice(layer: Layer, name: str, options: Mapping[str, _Value], default: str) -> _Value:
    """The option that an attribute selects, by its name or, in TreeEnsemble, by its position."""
    given = layer.attributes.get(name, default)
    key = dict(enumerate(options)).get(given, given)
    if key not in options:
        raise invalid(layer, f"its attribute {name!r} is {given!r}, not one of {[*options]}")
    return options[key]


def class_labels(layer: Layer) -> Array:
    return vector(layer, "classlabels_strings", "classlabels_int64s", "classlabels_ints")


def feature_rows(x: Array) -> Array:
    """The input as [rows, features], in float32 unless it is float64. A vector is one row."""
    if x.ndim not in (1, 2):
        raise InputError("it takes a matrix with a row for each sample, or one such row")
    return np.atleast_2d(x if x.dtype == FLOAT64 else x.astype(FLOAT32, copy=False))
