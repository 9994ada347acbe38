"""Linear models and support vector machines of `ai.onnx.ml`."""

from collections.abc import Callable

import numpy as np

from wgpu_runtime.dtypes import FLOAT32, FLOAT64, INT64, Array
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.host.evaluator import replaces_reference
from wgpu_runtime.ops.host.ml_attributes import (
    ML,
    choice,
    class_labels,
    feature_rows,
    invalid,
    vector,
)
from wgpu_runtime.ops.host.ml_scores import binary_scores, in_batches, logistic, transformed


def _weights(layer: Layer, name: str, count: int, x: Array) -> Array:
    """The attribute as `count` rows that are as wide as those of `x`."""
    values = vector(layer, name)
    if count < 1 or values.size % count:
        raise invalid(layer, f"the {values.size} values of {name!r} do not make {count} rows")
    if values.size != count * x.shape[1]:
        raise InputError(f"it takes {values.size // count} features a row, not {x.shape[1]}")
    return values.reshape(count, -1).astype(FLOAT64)


def _linear(layer: Layer, x: Array, count: int) -> Array:
    products = x @ _weights(layer, "coefficients", count, x).T
    return products + vector(layer, "intercepts", size=count, default=0.0)


@replaces_reference("LinearRegressor", domain=ML)
def linear_regressor(layer: Layer, x: Array) -> list[Array]:
    return [transformed(layer, _linear(layer, feature_rows(x), layer.attributes.get("targets", 1)))]


@replaces_reference("LinearClassifier", domain=ML)
def linear_classifier(layer: Layer, x: Array) -> list[Array]:
    labels, x = class_labels(layer), feature_rows(x)
    if len(labels) == 2 and vector(layer, "coefficients").size == x.shape[1]:
        score = _linear(layer, x, 1)[:, 0]
        return [labels[(score > 0).astype(INT64)], binary_scores(layer, score, is_probability=True)]
    scores = _linear(layer, x, len(labels))
    return [labels[scores.argmax(1)], transformed(layer, scores)]


def _squared_distances(x: Array, vectors: Array) -> Array:
    centre = vectors.mean(0)  # Far from the origin, the three terms would cancel.
    x, vectors = x - centre, vectors - centre
    return (x * x).sum(1, keepdims=True) - 2 * x @ vectors.T + (vectors * vectors).sum(1)


def _kernel(layer: Layer, x: Array, count: int) -> Callable[[Array], Array]:
    """The function from rows like those of `x` to their kernel values, as [rows, count]."""
    vectors = _weights(layer, "support_vectors", count, x)
    gamma, offset, degree = vector(layer, "kernel_params", size=3, default=0.0)
    kernels: dict[str, Callable[[Array], Array]] = {
        "LINEAR": lambda rows: rows @ vectors.T,
        "POLY": lambda rows: (gamma * (rows @ vectors.T) + offset) ** degree,
        "RBF": lambda rows: np.exp(-gamma * _squared_distances(rows, vectors)),
        "SIGMOID": lambda rows: np.tanh(gamma * (rows @ vectors.T) + offset),
    }
    return choice(layer, "kernel_type", kernels, "LINEAR")


@replaces_reference("SVMRegressor", domain=ML)
def svm_regressor(layer: Layer, x: Array) -> list[Array]:
    """As in ONNX Runtime, `post_transform` has no effect."""
    x, rho = feature_rows(x), vector(layer, "rho")[0]
    if count := layer.attributes.get("n_supports", 0):
        kernel, coefficients = _kernel(layer, x, count), vector(layer, "coefficients", size=count)
        y = in_batches(lambda rows: kernel(rows) @ coefficients[:, None], x, count) + rho
    else:
        y = _linear(layer, x, 1) + rho
    return [(np.where(y > 0, 1, -1) if layer.attributes.get("one_class") else y).astype(FLOAT32)]


@replaces_reference("SVMClassifier", domain=ML)
def svm_classifier(layer: Layer, x: Array) -> list[Array]:
    """One against one, in LIBSVM's layout. Without support vectors it is a linear model."""
    labels, x = class_labels(layer), feature_rows(x)
    classes = len(labels)
    counts = vector(layer, "vectors_per_class", size=classes, default=0)
    if not (total := counts.sum()):
        scores = _linear(layer, x, classes) + vector(layer, "rho")[0]
        return [labels[scores.argmax(1)], transformed(layer, scores)]
    kernel, (first, second) = _kernel(layer, x, total), np.triu_indices(classes, 1)
    coefficients = vector(layer, "coefficients", size=(classes - 1) * total).reshape(-1, total)
    spans = [slice(end - count, end) for count, end in zip(counts, counts.cumsum(), strict=True)]

    def decide(rows: Array) -> Array:
        values = kernel(rows)
        # [row, class, other]: the share of a class's vectors in its contest with each other class.
        shares = np.stack([values[:, span] @ coefficients[:, span].T for span in spans], 1)
        return shares[:, first, second - 1] + shares[:, second, first]

    scores = in_batches(decide, x, total + classes**2) + vector(layer, "rho", size=len(first))
    votes = np.zeros((len(x), classes), INT64)
    np.add.at(votes, (np.arange(len(x))[:, None], np.where(scores > 0, first, second)), 1)
    winners = labels[votes.argmax(1)]
    if layer.attributes.get("prob_a"):
        slope, offset = (vector(layer, name, size=len(first)) for name in ("prob_a", "prob_b"))
        pairwise = logistic(-(scores * slope + offset)).clip(1e-7, 1 - 1e-7)
        scores = in_batches(lambda rows: _coupled(rows, classes), pairwise, classes**2)
    elif classes == 2:
        is_raw = layer.attributes.get("post_transform", "NONE") == "NONE"
        return [winners, binary_scores(layer, scores[:, 0], is_probability=not is_raw)]
    return [winners, transformed(layer, scores)]


def _coupled(pairwise: Array, classes: int) -> Array:
    """Class probabilities from those of each pair, by Wu, Lin and Weng's second method.

    It minimises p·Qp one class at a time. Each row stops at LIBSVM's tolerance, which is coarse
    enough to show in the result.
    """
    (first, second), diagonal = np.triu_indices(classes, 1), np.arange(classes)
    wins = np.zeros((len(pairwise), classes, classes))
    wins[:, first, second], wins[:, second, first] = pairwise, 1 - pairwise
    q = -wins * wins.swapaxes(1, 2)
    q[:, diagonal, diagonal] = (wins * wins).sum(1)
    p = np.full((len(pairwise), classes), 1 / classes)

    def residuals() -> Array:
        qp = np.einsum("nij,nj->ni", q, p)
        return (p * qp).sum(1, keepdims=True) - qp

    for _ in range(100):
        unsettled = abs(residuals()).max(1) >= 0.005 / classes
        if not unsettled.any():
            break
        for i in diagonal:
            p[:, i] += unsettled * residuals()[:, i] / q[:, i, i]
            p /= p.sum(1, keepdims=True)
    return np.where(np.isnan(pairwise).any(1, keepdims=True), np.nan, p)
