"""Real exports of scikit-learn models, through each front end, against ONNX Runtime."""

import numpy as np
import pytest
from graphs import assert_same, noise, oracle
from host_checks import assert_same_value, on_cpu, strings
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
from sklearn import ensemble, linear_model, preprocessing, svm, tree
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction import DictVectorizer, text
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

import wgpu_runtime as wr

pytestmark = [
    pytest.mark.usefixtures("quiet_fallback"),
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
]

X = 3 * noise(100, 4) + 1
GAPS = np.where(noise(100, 4, seed=1) > 1, np.nan, X)
Y = X[:, 0] - X[:, 1] + noise(100)
LABELS = {
    "binary": np.where(Y > 0, 7, 3),
    "multiclass": np.digitize(Y, [-3, 0, 3]),
    "strings": np.where(Y > 0, "yes", "no"),
}
FEW = {"n_estimators": 4, "random_state": 0}
HISTOGRAM = {"max_iter": 4, "min_samples_leaf": 3}


def name(model):
    return type(model).__name__


def export(model, x, y, types=None, **options):
    """Fitted on the first 70 rows."""
    model = clone(model).fit(x[:70], y[:70])
    opsets = {"": 21, "ai.onnx.ml": 3}
    return to_onnx(model, x[:1], initial_types=types, options=options or None, target_opset=opsets)


def check(proto, x):
    inputs = {"X": x}
    expected = oracle(proto, inputs)
    assert_same_value(on_cpu(proto, inputs), expected)
    assert_same_value(list(wr.Worker(wr.load(proto), backend="gpu").run(inputs).values()), expected)
    assert_same_value(wr.InferenceSession(proto.SerializeToString()).run(None, inputs), expected)


@pytest.mark.parametrize(
    "model",
    [
        linear_model.LogisticRegression(),
        svm.SVC(probability=True, random_state=0),
        tree.DecisionTreeClassifier(random_state=0),
        ensemble.RandomForestClassifier(**FEW),
        ensemble.GradientBoostingClassifier(**FEW),
        ensemble.HistGradientBoostingClassifier(**HISTOGRAM),
    ],
    ids=name,
)
@pytest.mark.parametrize(
    ("labels", "dtype", "options"),
    [
        ("strings", "f4", {}),
        ("multiclass", "f4", {"zipmap": False}),
        ("binary", "i8", {"zipmap": False}),
    ],
)
def test_classifiers(model, labels, dtype, options):
    x = X.astype(dtype)
    check(export(model, x, LABELS[labels], **options), x[70:])


@pytest.mark.parametrize(
    ("model", "x", "options"),
    [
        (ensemble.GradientBoostingClassifier(**FEW), X, {"raw_scores": True}),
        (ensemble.HistGradientBoostingClassifier(**HISTOGRAM), GAPS, {"raw_scores": True}),
        (ensemble.RandomForestClassifier(**FEW), GAPS, {}),
        (ensemble.RandomForestClassifier(**FEW), X.astype("f8"), {}),
        (svm.LinearSVC(), X, {}),
        (svm.NuSVC(kernel="poly"), X, {}),
    ],
)
def test_margins_missing_values_and_float64(model, x, options):
    check(export(model, x, LABELS["binary"], **options), x[70:])


@pytest.mark.parametrize(
    "model",
    [
        linear_model.Ridge(),
        svm.SVR(),
        svm.OneClassSVM(),
        ensemble.ExtraTreesRegressor(**FEW),
        ensemble.HistGradientBoostingRegressor(**HISTOGRAM),
        ensemble.IsolationForest(n_estimators=2, random_state=0),
    ],
    ids=name,
)
def test_regressors_and_outlier_detectors(model):
    check(export(model, X, Y), X[70:])


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_a_float64_regressor_stays_float64(backend):
    """ONNX Runtime refuses this export, so scikit-learn gives the right values."""
    model, x = ensemble.AdaBoostRegressor(**FEW), X.astype("f8")
    (y,) = wr.Worker(wr.load(export(model, x, Y)), backend=backend).run({"X": x[70:]}).values()
    assert_same(y[:, 0], model.fit(x[:70], Y[:70]).predict(x[70:]))


@pytest.mark.parametrize("x", [GAPS, X.astype("i8")], ids=["missing", "integers"])
def test_a_pipeline_over_columns(x):
    first = [SimpleImputer()] * (x is GAPS)
    columns = make_column_transformer(
        (make_pipeline(*first, preprocessing.StandardScaler()), [0, 1]),
        (make_pipeline(*first, preprocessing.Normalizer()), [2, 3]),
    )
    model = make_pipeline(columns, linear_model.LogisticRegression())
    check(export(model, x, LABELS["strings"]), x[70:])


@pytest.mark.parametrize(
    "encoder",
    [
        preprocessing.OneHotEncoder(handle_unknown="ignore"),
        preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1),
    ],
    ids=name,
)
def test_string_categories(encoder):
    x = np.random.default_rng(0).choice(strings("x", "y", "zé", ""), (100, 2))
    x[90] = "new"
    imputer = SimpleImputer(missing_values="", strategy="most_frequent")
    model = make_pipeline(imputer, encoder, linear_model.LogisticRegression())
    check(export(model, x, LABELS["strings"], [("X", StringTensorType([None, 2]))]), x[70:])


@pytest.mark.parametrize(
    "model", [text.CountVectorizer(), text.TfidfVectorizer(ngram_range=(1, 2))], ids=name
)
def test_text(model):
    rng, words = np.random.default_rng(0), ["The", "cat", "café", "sat", "on", "a", "Mat,"]
    x = strings(*(" ".join(rng.choice(words, rng.integers(6))) for _ in Y), "?")
    proto = export(model, x, Y, [("X", StringTensorType([None, 1]))], locale="C.UTF-8")
    for rows in (x[70:, None], x[-1:, None]):
        check(proto, rows)


def test_a_dictionary():
    model = make_pipeline(DictVectorizer(), linear_model.Ridge())
    types = [("X", DictionaryType(StringTensorType([1]), FloatTensorType([1])))]
    check(export(model, [{"a": a, "b": b} for a, b in X[:, :2]], Y, types), {"a": 1.0, "new": 2.0})
