"""Numeric preprocessing of `ai.onnx.ml`: scale, impute, normalise, select and join features."""

import math
from collections.abc import Callable

import numpy as np

from wgpu_runtime.dtypes import FLOAT32, FLOAT64, Array
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.host.evaluator import replaces_reference
from wgpu_runtime.ops.host.ml_attributes import ML, choice, feature_rows, vector

_NORMS: dict[str, Callable[[Array], Array]] = {
    "MAX": lambda x: np.fmax.reduce(x, 1, initial=-np.inf),
    "L1": lambda x: abs(x).sum(1),
    "L2": lambda x: np.sqrt((x * x).sum(1)),
}


def _per_feature(values: Array, x: Array) -> Array:
    """One value for all features or one for each, shaped to broadcast against `x`."""
    if values.size == 1:
        return values[0]
    if x.shape[-1:] != values.shape:
        raise InputError(f"it takes {values.size} features on the last axis")
    return values


@replaces_reference("Scaler", domain=ML)
def scaler(layer: Layer, x: Array) -> list[Array]:
    offset = _per_feature(vector(layer, "offset", default=[0.0]), x)
    scale = _per_feature(vector(layer, "scale", default=[1.0]), x)
    # Integers are rounded to float32 first, as in ONNX Runtime: a tree may split on the result.
    x = x if x.dtype == FLOAT64 else x.astype(FLOAT32, copy=False)
    return [((x - offset) * scale).astype(FLOAT32)]


@replaces_reference("Imputer", domain=ML)
def imputer(layer: Layer, x: Array) -> list[Array]:
    values = vector(layer, "imputed_value_floats", "imputed_value_int64s")
    kind = "float" if values.dtype == FLOAT32 else "int64"
    marker = layer.attributes.get(f"replaced_value_{kind}", 0)
    is_missing = np.isnan(x) if math.isnan(marker) else x == marker
    return [np.where(is_missing, _per_feature(values, x).astype(x.dtype), x)]


@replaces_reference("Normalizer", domain=ML)
def normalizer(layer: Layer, x: Array) -> list[Array]:
    rows = feature_rows(x).astype(FLOAT64)
    norms = choice(layer, "norm", _NORMS, "MAX")(rows)[:, None]
    return [(rows / np.where(norms == 0, 1, norms)).reshape(x.shape).astype(FLOAT32)]


@replaces_reference("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(layer: Layer, x: Array, indices: Array) -> list[Array]:
    """Negative indices count from the end: exports of radius neighbours models rely on -1."""
    x = np.atleast_2d(x)
    if (outside := indices[(indices < -x.shape[-1]) | (indices >= x.shape[-1])]).size:
        raise InputError(f"the index {outside[0]} is out of range for {x.shape[-1]} features")
    return [x.take(indices.ravel(), -1)]


@replaces_reference("FeatureVectorizer", domain=ML)
def feature_vectorizer(layer: Layer, *inputs: Array) -> list[Array]:
    """Each input is cut, or padded with zeros, to its declared width."""
    parts = []
    for x, width in zip(inputs, vector(layer, "inputdimensions", size=len(inputs)), strict=True):
        x = np.atleast_2d(x)
        x = x.reshape(len(x), math.prod(x.shape[1:]))[:, :width]
        parts.append(np.pad(x.astype(FLOAT32), [(0, 0), (0, width - x.shape[1])]))
    if len({len(part) for part in parts}) > 1:
        raise InputError("its inputs must have the same number of rows")
    return [np.concatenate(parts, 1)]
