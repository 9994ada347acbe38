"""What the `ai.onnx.ml` predictors share: batching, and the `post_transform` of raw scores."""

import math
from collections.abc import Callable

import numpy as np

from wgpu_runtime.dtypes import FLOAT32, FLOAT64, Array
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.host.ml_attributes import choice

_BATCH_ELEMENTS = 1 << 18


def in_batches(function: Callable[[Array], Array], x: Array, row_elements: int) -> Array:
    """`function(x)` in bounded memory, where it needs `row_elements` temporaries for each row."""
    step = max(_BATCH_ELEMENTS // max(row_elements, 1), 1)
    return np.concatenate([function(x[at : at + step]) for at in range(0, len(x) or 1, step)])


def logistic(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _softmax(x: Array, counts: Array | bool = True) -> Array:
    powers = np.exp(x - x.max(1, keepdims=True)) * counts
    return powers / powers.sum(1, keepdims=True)


def _probit(p: Array) -> Array:
    """Through Winitzki's approximation of the inverse error function, as in ONNX Runtime."""
    a, log = 0.147, np.log(4 * p * (1 - p))
    middle = 2 / (math.pi * a) + log / 2
    return np.copysign(np.sqrt(2 * (np.sqrt(middle**2 - log / a) - middle)), p - 0.5)


#: In the order of TreeEnsemble's codes.
_TRANSFORMS: dict[str, Callable[[Array], Array]] = {
    "NONE": np.asarray,
    "SOFTMAX": _softmax,
    "LOGISTIC": logistic,
    "SOFTMAX_ZERO": lambda x: _softmax(x, abs(x) > 1e-7),
    "PROBIT": _probit,
}


def transformed(layer: Layer, scores: Array, dtype: np.dtype[np.generic] = FLOAT32) -> Array:
    """The `post_transform` of [rows, columns]. As in ONNX Runtime, one column takes only PROBIT."""
    transform = choice(layer, "post_transform", _TRANSFORMS, "NONE")
    applies = scores.shape[1] > 1 or transform is _probit
    return (transform(scores.astype(FLOAT64)) if applies else scores).astype(dtype)


def binary_scores(layer: Layer, score: Array, is_probability: bool) -> Array:
    """Both classes' final scores, from the raw score of the second. Softmax does not apply."""
    transform = choice(layer, "post_transform", _TRANSFORMS, "NONE")
    other = 1 - score if is_probability and transform is not logistic else -score
    pair = np.stack([other, score], 1)
    return transformed(layer, pair) if transform in (logistic, _probit) else pair.astype(FLOAT32)
