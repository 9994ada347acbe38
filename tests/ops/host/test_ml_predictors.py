"""The trees, linear models and support vector machines of ai.onnx.ml, against ONNX Runtime."""

import numpy as np
import pytest
from graphs import assert_same, declare, floats, ints, noise
from host_checks import check_host, ml, on_cpu
from onnx.numpy_helper import from_array

import wgpu_runtime as wr
from wgpu_runtime.compiler import host_sizes

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
MODES = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
AGGREGATES = ["AVERAGE", "SUM", "MIN", "MAX"]
DTYPES = ["f4", "f8", "i4", "i8"]
#: Whole numbers, so that many lie on a threshold.
GRID = np.round(1.5 * noise(60, 3))
GAPS = np.where(noise(60, 3, seed=1) > 1, np.nan, GRID)
SIDES = floats(-1, 1)[:, None]


def numbers(count, seed=0):
    return noise(count, seed=seed).tolist()


def forest(prefix, count, low=-1.0, high=1.0, trees=6, modes=MODES):
    """Random trees of 7 nodes. Each leaf has weights for some of the `count` targets."""
    rng = np.random.default_rng(count)
    entries = [
        (tree, leaf, target)
        for tree in range(trees)
        for leaf in (2, 3, 5, 6)
        for target in rng.permutation(count)[: rng.integers(1, 3)].tolist()
    ]
    columns = zip(("treeids", "nodeids", "ids"), zip(*entries, strict=True), strict=True)
    return {
        "nodes_treeids": np.repeat(range(trees), 7).tolist(),
        "nodes_nodeids": [*range(7)] * trees,
        "nodes_truenodeids": [1, 2, 0, 0, 5, 0, 0] * trees,
        "nodes_falsenodeids": [4, 3, 0, 0, 6, 0, 0] * trees,
        "nodes_modes": [str(rng.choice(modes)) if c == "b" else "LEAF" for c in "bb..b.." * trees],
        "nodes_featureids": rng.integers(0, 3, 7 * trees).tolist(),
        "nodes_values": rng.integers(-1, 2, 7 * trees).astype(float).tolist(),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, 7 * trees).tolist(),
        f"{prefix}_weights": rng.uniform(low, high, len(entries)).tolist(),
        **{f"{prefix}_{name}": column for name, column in columns},
    }


def regressor(x, count=2, options=None, **attributes):
    attributes = forest("target", count, **options or {}) | attributes
    return ml("TreeEnsembleRegressor", x, n_targets=count, **attributes)


def stump(weights, ids=(0, 0), labels=(5, 7), **attributes):
    return ml(
        "TreeEnsembleClassifier",
        SIDES,
        nodes_treeids=[0] * 3,
        nodes_nodeids=[0, 1, 2],
        nodes_featureids=[0] * 3,
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"],
        nodes_values=[0.0] * 3,
        nodes_truenodeids=[1, 0, 0],
        nodes_falsenodeids=[2, 0, 0],
        class_treeids=[0] * len(ids),
        class_nodeids=[1, 2] * (len(ids) // 2),
        class_ids=ids,
        class_weights=weights,
        classlabels_int64s=labels,
        **attributes,
    )


@pytest.mark.parametrize("mode", MODES)
def test_each_comparison_with_missing_values(mode):
    check_host(*regressor(GAPS, options={"modes": [mode]}))


@pytest.mark.parametrize("aggregate", AGGREGATES)
def test_each_aggregate(aggregate):
    check_host(*regressor(GAPS, 9, aggregate_function=aggregate))
    for count in (1, 2):
        options = {"aggregate_function": aggregate, "base_values": numbers(count)}
        check_host(*regressor(GAPS, count, {"trees": 12}, **options))


def test_a_target_that_no_leaf_scores_has_its_base_value():
    """ONNX Runtime drops it."""
    (plain,) = on_cpu(*regressor(GAPS, 9))
    assert 0 in plain
    assert_same(*on_cpu(*regressor(GAPS, 9, base_values=numbers(9))), plain + noise(9))


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("count", [1, 4])
def test_each_transform_of_a_regressor(transform, count):
    options = {"post_transform": transform}
    check_host(*regressor(GAPS, count, {"low": 0.01, "high": 0.04}, **options))
    options |= {"coefficients": [0.01, -0.02, 0.01] * count, "intercepts": [0.2] * count}
    check_host(*ml("LinearRegressor", GRID, targets=count, **options))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("base", [{}, {"base_values": [0.1, -0.2, 0.3, 0.0]}])
def test_a_forest_of_many_classes(dtype, base):
    """With only negative weights, a class that no leaf scores would have the highest score."""
    attributes = forest("class", 4, high=0.0, trees=2) | base
    attributes["classlabels_strings"] = [*"abcd"]
    check_host(*ml("TreeEnsembleClassifier", GRID.astype(dtype), **attributes))


def test_float64_thresholds_keep_their_digits():
    attributes = forest("target", 2) | {"base_values": [1.0, 2.0]}
    for name in ("nodes_values", "target_weights", "base_values"):
        attributes[f"{name}_as_tensor"] = from_array(np.array(attributes.pop(name)) + 1e-12)
    check_host(*ml("TreeEnsembleRegressor", GAPS.astype("f8"), n_targets=2, **attributes))


def test_an_output_that_inference_cannot_type_has_its_declared_type():
    proto, inputs = regressor(GAPS.astype("f8"), version=1)
    proto.graph.output[0].CopyFrom(declare("y0", ("f8", None)))
    assert on_cpu(proto, inputs)[0].dtype == np.float64


def test_sizes_are_inferred_once_for_each_shape(monkeypatch):
    proto, inputs = regressor(GAPS)
    proto.graph.input[0].CopyFrom(declare("x0", ("f4", None)))
    worker, calls = wr.Worker(wr.load(proto), backend="cpu"), []
    monkeypatch.setattr(host_sizes, "infer_types", lambda *given: calls.append(given) or {})
    for rows in (GAPS[:1], GAPS[1:2], GAPS[:2]):
        worker.run(dict.fromkeys(inputs, rows))
    assert len(calls) == 2


def test_more_rows_than_a_batch_and_none():
    check_host(*regressor(np.tile(GAPS, (200, 1)), options={"trees": 30}))
    assert_same(*on_cpu(*regressor(GAPS[:0])), np.zeros((0, 2), "f4"))


@pytest.mark.parametrize("transform", TRANSFORMS[:4])
@pytest.mark.parametrize("weights", [[-0.3, 0.3], [0.3, 0.8]])
@pytest.mark.parametrize("options", [{}, {"base_values": [0.25]}, {"ids": [1, 1]}])
def test_a_binary_forest_with_one_score(transform, weights, options):
    check_host(*stump(weights, post_transform=transform, **options))


def test_a_positive_margin_gives_the_second_label():
    assert_same(on_cpu(*stump([-0.3, 0.3], labels=[0, 1]))[0], ints(0, 1))


def test_a_binary_forest_with_two_scores_takes_the_higher():
    """ONNX Runtime gives 1 for both rows, which is not even a label."""
    labels, scores = on_cpu(*stump([0.9, 0.3, 0.1, 0.7], ids=[0, 0, 1, 1]))
    assert_same(labels, ints(5, 7))
    assert_same(scores, floats(0.9, 0.1, 0.3, 0.7).reshape(2, 2))


def test_a_tied_vote_is_rounded_as_in_onnx_runtime():
    attributes = forest("class", 1, trees=10)
    attributes["class_weights"] = [0.1 * (leaf % 2) for leaf in attributes["class_nodeids"]]
    case = ml("TreeEnsembleClassifier", GRID, classlabels_int64s=[0, 1], **attributes)
    assert 0.5 in on_cpu(*case)[1]
    check_host(*case)


def tree_ensemble(dtype="f4", count=2, **options):
    attributes = {
        "tree_roots": [0, 3, 6],
        "nodes_modes": from_array(np.uint8([6, 0, 1, 2, 6, 3, 4, 5])),
        "nodes_featureids": [0, 1, 2, 0, 1, 2, 0, 1],
        "nodes_splits": from_array(np.array([0, 1, 0, -1, 1, 0, 1, 0], dtype)),
        "nodes_trueleafs": [0, 1, 1, 0, 1, 1, 0, 1],
        "nodes_truenodeids": [1, 0, 2, 4, 4, 6, 7, 9],
        "nodes_falseleafs": [0, 1, 1, 0, 1, 1, 1, 1],
        "nodes_falsenodeids": [2, 1, 3, 5, 5, 7, 8, 10],
        "nodes_missing_value_tracks_true": [1, 0, 1, 0, 0, 1, 1, 0],
        "membership_values": from_array(np.array([2, -1, np.nan, 0, np.nan], dtype)),
        "leaf_targetids": [leaf % count for leaf in range(11)],
        "leaf_weights": from_array(np.linspace(0.1, 0.3, 11, dtype=dtype)),
    }
    x = GAPS.astype(dtype)
    return ml("TreeEnsemble", x, version=5, n_targets=count, **attributes, **options)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("aggregate", "transform"), [(0, 0), (1, 0), (2, 0), (3, 3)])
@pytest.mark.parametrize("count", [1, 2])
def test_tree_ensemble(dtype, aggregate, transform, count):
    check_host(*tree_ensemble(dtype, count, aggregate_function=aggregate, post_transform=transform))


def test_the_transform_codes_are_those_of_the_standard():
    """ONNX Runtime swaps these two."""
    raw, softmax, logistic = (on_cpu(*tree_ensemble(post_transform=code))[0] for code in range(3))
    assert_same(softmax, np.exp(raw) / np.exp(raw).sum(1, keepdims=True))
    assert_same(logistic, 1 / (1 + np.exp(-raw)))


@pytest.mark.parametrize("transform", TRANSFORMS[:4])
@pytest.mark.parametrize(("count", "labels"), [(1, "ab"), (2, "ab"), (3, "abc")])
def test_linear_classifier(transform, count, labels):
    weights = {"coefficients": numbers(3 * count), "intercepts": numbers(count)}
    options = {"classlabels_strings": [*labels], "post_transform": transform}
    for dtype in DTYPES:
        check_host(*ml("LinearClassifier", GRID.astype(dtype), **weights, **options))


def kernel(name, count):
    return {
        "kernel_type": name,
        "kernel_params": [0.2, 0.5, 3.0],
        "support_vectors": numbers(3 * count),
    }


@pytest.mark.parametrize("name", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("one_class", [0, 1])
def test_svm_regressor(name, one_class):
    options = {"rho": [0.1], "one_class": one_class, **kernel(name, 5)}
    check_host(*ml("SVMRegressor", GRID, n_supports=5, coefficients=numbers(5), **options))
    check_host(*ml("SVMRegressor", GRID, coefficients=numbers(3), **options))


@pytest.mark.parametrize("transform", TRANSFORMS[:3])
@pytest.mark.parametrize("counts", [[2, 3], [2, 1, 3, 2]])
@pytest.mark.parametrize("has_probabilities", [False, True])
def test_svm_classifier(transform, counts, has_probabilities):
    classes, total = len(counts), sum(counts)
    pairs = classes * (classes - 1) // 2
    attributes = {
        "classlabels_ints": [*range(5, 5 + classes)],
        "vectors_per_class": counts,
        "coefficients": numbers((classes - 1) * total),
        "rho": numbers(pairs),
        "post_transform": transform,
        **kernel("RBF", total),
    }
    if has_probabilities:
        attributes |= {"prob_a": numbers(pairs, 1), "prob_b": numbers(pairs, 2)}
    for dtype in DTYPES:
        check_host(*ml("SVMClassifier", GRID.astype(dtype), **attributes))


def test_svm_classifier_without_support_vectors():
    attributes = {"coefficients": numbers(9), "rho": [0.5], "kernel_params": [0.0] * 3}
    check_host(*ml("SVMClassifier", GRID, classlabels_strings=[*"abc"], **attributes))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"nodes_truenodeids": [0] * 42}, "cycle"),
        ({"nodes_truenodeids": [9] * 42}, r"lacks the node .* \(0, 9\)"),
        ({"nodes_nodeids": [0] * 42}, "the same id"),
        ({"nodes_featureids": [-1] * 42}, "feature id is out of range"),
        ({"nodes_modes": ["BRANCH"] * 42}, "node mode is out of range"),
        ({"nodes_values": [0.0]}, "'nodes_values' has 1 values, and needs 42"),
        ({"target_ids": [1] * 24}, "target id is out of range"),
        ({"base_values": [0.0, 0.0]}, "2 base values for 1 scores"),
        ({"post_transform": "TANH"}, "'TANH', not one of"),
    ],
)
def test_a_broken_forest_is_refused(attributes, message):
    with pytest.raises(wr.ModelError, match=message):
        on_cpu(*regressor(GRID, 1, **attributes))


def test_too_few_features_are_refused():
    for case in (regressor(SIDES), ml("LinearRegressor", SIDES, coefficients=numbers(3))):
        with pytest.raises(wr.InputError, match="3 features a row, not 1"):
            on_cpu(*case)
