"""Tree ensembles of `ai.onnx.ml`. Both encodings become one table, walked a level at a time."""

from typing import NamedTuple

import numpy as np

from wgpu_runtime.dtypes import INT64, Array
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import Layer
from wgpu_runtime.ops.host.evaluator import replaces_reference
from wgpu_runtime.ops.host.ml_attributes import (
    ML,
    choice,
    class_labels,
    feature_rows,
    invalid,
    per_layer,
    vector,
)
from wgpu_runtime.ops.host.ml_scores import binary_scores, in_batches, transformed

#: Whether a branch is true of a value that is unordered with, below, at or above its threshold.
#: In the order of TreeEnsemble's codes. A member of a set counts as equal to the threshold.
_MODES = {
    "BRANCH_LEQ": (0, 1, 1, 0),
    "BRANCH_LT": (0, 1, 0, 0),
    "BRANCH_GTE": (0, 0, 1, 1),
    "BRANCH_GT": (0, 0, 0, 1),
    "BRANCH_EQ": (0, 0, 1, 0),
    "BRANCH_NEQ": (1, 1, 0, 1),
    "BRANCH_MEMBER": (0, 0, 1, 0),
}
_EQUAL, _MISSING, _MEMBER = 2, 4, 6
#: In the order of TreeEnsemble's codes. An average is divided afterwards.
_AGGREGATES = {"AVERAGE": np.add, "SUM": np.add, "MIN": np.minimum, "MAX": np.maximum}


class _Forest(NamedTuple):
    """Nodes are numbered across all trees: first the branches, then the leaves."""

    roots: Array
    features: Array
    thresholds: Array
    #: [branch, outcome]: the next node. The outcomes are those of `_MODES`, then `_MISSING`.
    children: Array
    #: The sorted `_member_keys` of all the sets. Empty if no branch tests membership.
    members: Array
    #: Leaf i has the entries from `starts[i]` to `starts[i + 1]` of `targets` and `weights`.
    starts: Array
    targets: Array
    weights: Array


def _in_range(layer: Layer, what: str, indices: Array, count: Array | float) -> Array:
    if ((indices < 0) | (indices >= count)).any():
        raise invalid(layer, f"a {what} is out of range")
    return indices


def _children(layer: Layer, modes: Array, missing: Array, true: Array, false: Array) -> Array:
    truth = np.array([*_MODES.values()], bool)[_in_range(layer, "node mode", modes, len(_MODES))]
    truth = np.column_stack([truth, truth[:, 0] | (missing != 0)])
    return np.where(truth, true[:, None], false[:, None])


def _member_keys(branches: Array, values: Array) -> Array:
    """Pairs as complex numbers, which NumPy sorts and searches by their real part first."""
    return np.column_stack([branches, values]).astype(np.float64).view(np.complex128)[:, 0]


@per_layer
def _indexed_forest(layer: Layer) -> _Forest:
    """From TreeEnsemble, which numbers its branches and leaves separately."""
    modes, weights = vector(layer, "nodes_modes"), vector(layer, "leaf_weights")

    def column(name: str, default: int | None = None) -> Array:
        return vector(layer, f"nodes_{name}", size=len(modes), default=default)

    def child(side: str) -> Array:
        is_leaf = column(f"{side}leafs") != 0
        counts = np.where(is_leaf, len(weights), len(modes))
        return _in_range(layer, "child", column(f"{side}nodeids"), counts) + is_leaf * len(modes)

    values, owners = vector(layer, "membership_values", default=()), np.where(modes == _MEMBER)[0]
    is_end = np.isnan(values)
    sets = _in_range(layer, "set of membership_values", is_end.cumsum()[~is_end], len(owners))
    missing = column("missing_value_tracks_true", 0)
    return _Forest(
        _in_range(layer, "root", vector(layer, "tree_roots"), len(modes)),
        _in_range(layer, "feature id", column("featureids"), np.inf),
        np.where(modes == _MEMBER, np.nan, column("splits")),
        _children(layer, modes, missing, child("true"), child("false")),
        np.sort(_member_keys(owners[sets], values[~is_end])),
        np.arange(len(weights) + 1),
        vector(layer, "leaf_targetids", size=len(weights)),
        weights,
    )


@per_layer
def _named_forest(layer: Layer) -> _Forest:
    """From the classifier and the regressor, which name a node by its tree id and node id."""
    names = vector(layer, "nodes_modes")
    is_branch = names != "LEAF"

    def column(name: str, default: int | None = None) -> Array:
        spellings = f"nodes_{name}_as_tensor", f"nodes_{name}"
        return vector(layer, *spellings, size=len(names), default=default)

    def numbers(trees: Array, nodes: Array) -> Array:
        try:
            return np.array([table[key] for key in ids(trees, nodes)], INT64)
        except KeyError as error:
            raise invalid(layer, f"it lacks the node with the tree and node ids {error}") from None

    def ids(trees: Array, nodes: Array) -> list[tuple[int, int]]:
        return list(zip(trees.tolist(), nodes.tolist(), strict=True))

    trees, nodes = column("treeids"), column("nodeids")
    order = np.argsort(~is_branch, kind="stable")
    table = {key: number for number, key in enumerate(ids(trees[order], nodes[order]))}
    if len(table) < len(names):
        raise invalid(layer, "two nodes of a tree have the same id")
    roots = np.sort(np.unique(trees, return_index=True)[1])
    sides = (numbers(trees[is_branch], column(f"{x}nodeids")[is_branch]) for x in ("true", "false"))
    codes = {name: code for code, name in enumerate(_MODES) if code != _MEMBER}
    modes = np.array([codes.get(name, -1) for name in names[is_branch]], INT64)

    prefix = "class" if layer.op_type == "TreeEnsembleClassifier" else "target"
    weights = vector(layer, f"{prefix}_weights_as_tensor", f"{prefix}_weights")
    targets, *owners = (
        vector(layer, f"{prefix}_{name}", size=len(weights))
        for name in ("ids", "treeids", "nodeids")
    )
    leaves = numbers(*owners)
    by_leaf = np.argsort(leaves, kind="stable")
    return _Forest(
        numbers(trees[roots], nodes[roots]),
        _in_range(layer, "feature id", column("featureids")[is_branch], np.inf),
        column("values")[is_branch],
        _children(layer, modes, column("missing_value_tracks_true", 0)[is_branch], *sides),
        np.empty(0),
        np.searchsorted(leaves[by_leaf], np.arange(len(modes), len(names) + 1)),
        targets[by_leaf],
        weights[by_leaf],
    )


def _leaves(layer: Layer, forest: _Forest, x: Array) -> Array:
    """The leaf that each row reaches in each tree, as a flat [rows, trees]."""
    nodes, branches = np.tile(forest.roots, len(x)), len(forest.features)
    walking = np.arange(len(nodes))
    for _ in range(branches + 1):
        walking = walking[nodes[walking] < branches]
        if not walking.size:
            return nodes - branches
        at = nodes[walking]
        value, split = x[walking // len(forest.roots), forest.features[at]], forest.thresholds[at]
        outcome = np.select([value < split, value == split, value > split], [1, _EQUAL, 3], 0)
        if forest.members.size:
            keys = _member_keys(at, value)
            found = forest.members.take(forest.members.searchsorted(keys), mode="clip")
            outcome[found == keys] = _EQUAL
        outcome[np.isnan(value)] = _MISSING
        nodes[walking] = forest.children[at, outcome]
    raise invalid(layer, "a tree has a cycle")


def _aggregated(layer: Layer, forest: _Forest, x: Array, count: int, unreached: float = 0) -> Array:
    """The raw scores, as [rows, count]. A target to which no leaf contributes is `unreached`.

    Weights are summed in the order of the trees and in the type of the features, as in ONNX
    Runtime, because that rounding decides a tied vote.
    """
    x, trees = feature_rows(x), len(forest.roots)
    if x.shape[1] < (needed := forest.features.max(initial=-1) + 1):
        raise InputError(f"it takes at least {needed} features a row, not {x.shape[1]}")
    _in_range(layer, "class or target id", forest.targets, count)
    combine = choice(layer, "aggregate_function", _AGGREGATES, "SUM")

    def aggregate(rows: Array) -> Array:
        leaves = _leaves(layer, forest, rows)
        sizes = forest.starts[leaves + 1] - forest.starts[leaves]
        entries = np.repeat(forest.starts[leaves + 1] - sizes.cumsum(), sizes)
        entries += np.arange(len(entries))
        cells = np.repeat(np.arange(len(leaves)) // trees * count, sizes) + forest.targets[entries]
        weights = forest.weights[entries].astype(x.dtype)
        scores = np.full(len(rows) * count, unreached, x.dtype)
        scores[cells] = 0 if combine is np.add else weights
        combine.at(scores, cells, weights)
        return scores.reshape(len(rows), count)

    scores = in_batches(aggregate, x, trees * -(-len(forest.weights) // len(forest.starts)))
    is_average = layer.attributes.get("aggregate_function") in ("AVERAGE", 0)
    return scores / trees if is_average else scores


def _base_values(layer: Layer, count: int) -> Array:
    values = vector(layer, "base_values_as_tensor", "base_values", default=())
    if values.size not in (0, 1, count):
        raise invalid(layer, f"it has {values.size} base values for {count} scores")
    return values


@replaces_reference("TreeEnsemble", domain=ML)
def tree_ensemble(layer: Layer, x: Array) -> list[Array]:
    scores = _aggregated(layer, _indexed_forest(layer), x, layer.attributes.get("n_targets", 1))
    return [transformed(layer, scores, x.dtype)]


@replaces_reference("TreeEnsembleRegressor", domain=ML)
def tree_ensemble_regressor(layer: Layer, x: Array) -> list[Array]:
    """ONNX gives float32, but skl2onnx's float64 models go on in float64.

    So float64 stays, unless the evaluator knows the output's type and casts to that.
    """
    count = layer.attributes.get("n_targets", 1)
    scores, base = _aggregated(layer, _named_forest(layer), x, count), _base_values(layer, count)
    return [transformed(layer, scores + base if base.size else scores, scores.dtype)]


@replaces_reference("TreeEnsembleClassifier", domain=ML)
def tree_ensemble_classifier(layer: Layer, x: Array) -> list[Array]:
    labels, forest = class_labels(layer), _named_forest(layer)
    base = _base_values(layer, len(labels))
    ranks = _aggregated(layer, forest, x, len(labels), unreached=-np.inf)
    scores = np.where(ranks == -np.inf, 0, ranks)
    scores[:, : base.size] += base
    if len(labels) != 2 or np.ptp(forest.targets):
        # A class with neither a leaf nor a base value cannot win.
        ranks[:, : base.size] = scores[:, : base.size]
        return [labels[ranks.argmax(1)], transformed(layer, scores)]
    # Exporters give a binary model one score, that of the second label, usually under class id 0.
    # Nothing says whether it is a probability or a margin, so ONNX Runtime goes by the signs.
    score, is_probability = scores[:, forest.targets[0]], bool(forest.weights.min() >= 0)
    winners = labels[(score > (0.5 if is_probability else 0)).astype(INT64)]
    if forest.targets[0]:
        return [winners, transformed(layer, scores * [0, 1])]
    return [winners, binary_scores(layer, score, is_probability)]
