"""The scalers, encoders and maps of ai.onnx.ml, and the text operators, against ONNX Runtime."""

import numpy as np
import pytest
from graphs import assert_same, floats, ints, noise, single
from host_checks import check_host, ml, on_cpu, strings
from onnx import TensorProto, helper
from onnx.numpy_helper import from_array

import wgpu_runtime as wr

TABLE = np.array([[0, 0, 0], [-1, -4, -2], [5.5, -7, 0], [1, 2, 3]])
WORDS, NAN = strings("b", "", "é", "a").reshape(2, 2), float("nan")
NUMERIC = [
    ("Scaler", {"offset": [0.5], "scale": [0.5]}),
    ("Scaler", {"offset": [0.5, 1.0, -2.0], "scale": [0.1, 2.0, -3.0]}),
    *(("Normalizer", {"norm": norm}) for norm in ("MAX", "L1", "L2")),
    ("FeatureVectorizer", {"inputdimensions": [2]}),
    ("FeatureVectorizer", {"inputdimensions": [5]}),
]


@pytest.mark.parametrize(("op_type", "attributes"), NUMERIC)
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4", "i8"])
def test_any_numbers_give_float32(op_type, attributes, dtype):
    for x in (TABLE, TABLE[2]):
        check_host(*ml(op_type, x.astype(dtype), **attributes))


def test_a_scaler_does_not_truncate_integers():
    assert_same(*on_cpu(*ml("Scaler", ints(1, 2), offset=[0.5], scale=[0.5])), floats(0.25, 0.75))


def encoder(x, version=2, **attributes):
    return ml("LabelEncoder", x, version=version, **attributes)


def from_map(op_type, x, value_type, **attributes):
    proto, _ = ml(op_type, floats(), **attributes)
    key_type = TensorProto.STRING if isinstance(next(iter(x)), str) else TensorProto.INT64
    value = helper.make_tensor_type_proto(value_type, [])
    proto.graph.input[0].type.CopyFrom(helper.make_map_type_proto(key_type, value))
    return proto, {"x0": x}


HOLES = floats(NAN, 0, 2, 1, NAN, 0).reshape(2, 3)
CATEGORIES = {"cats_strings": ["a", "é", "a"], "cats_int64s": [7, 1, 2]}
REPEATED = {"keys_floats": [1.0, 1.0, NAN, -0.0], "values_int64s": [1, 2, 3, 4]}
TENSORS = {"keys_tensor": from_array(np.array([5.5, 1])), "version": 4}
SHORTS = {
    "values_tensor": from_array(np.int16([3, 4])),
    "default_tensor": from_array(np.int16([9])),
}
SCORES = {3: -1.75, 1: 20.1, 9: 4.0}
CASES = [
    ml("Binarizer", TABLE.astype("f4"), threshold=1.0),
    ml("Imputer", HOLES, imputed_value_floats=[7.0, 8.0, 9.0], replaced_value_float=NAN),
    ml("Imputer", HOLES, imputed_value_floats=[7.5], replaced_value_float=0.0),
    ml("Imputer", TABLE.astype("i8"), imputed_value_int64s=[7, 8, 9], replaced_value_int64=-1),
    ml("ArrayFeatureExtractor", floats(1, 2, 3), ints(2, 0)[:, None]),
    ml("ArrayFeatureExtractor", noise(2, 3, 4), ints(3, 3, 0)),
    ml("ArrayFeatureExtractor", WORDS, np.array(1)),
    ml("FeatureVectorizer", noise(2, 2, 2), noise(2, 1), inputdimensions=[3, 2]),
    ml("CategoryMapper", WORDS, **CATEGORIES, default_int64=-5),
    ml("CategoryMapper", ints(1, 3, 7), **CATEGORIES, default_string="none"),
    encoder(WORDS, 1, classes_strings=["a", "b", "a"]),
    encoder(ints(-1, 0, 1, 2), 1, classes_strings=["a", "b"]),
    encoder(HOLES, 2, **REPEATED),
    encoder(HOLES, 4, **REPEATED),
    encoder(WORDS, keys_strings=["", "a"], values_floats=[0.5, NAN], default_float=3.0),
    encoder(WORDS, keys_strings=["", "a"], values_strings=["x", "yy"]),
    encoder(np.array(2**60 + 1), keys_int64s=[2**60, 2**60 + 1], values_int64s=[1, 2]),
    encoder(ints(1, 2), keys_int64s=[1], values_floats=[2.5]),
    encoder(TABLE, **TENSORS, values_strings=["x", "y"], default_tensor=from_array(strings("z"))),
    encoder(WORDS, 4, keys_strings=["a", "b"], **SHORTS),
    ml("OneHotEncoder", WORDS, cats_strings=["é", "b", "c"]),
    ml("OneHotEncoder", floats(1.5, -0.5, NAN, 4), cats_int64s=[0, 1, 2]),
    ml("OneHotEncoder", ints(4, 0), cats_int64s=[0, 4], zeros=0),
    ml("ZipMap", noise(3, 2), classlabels_int64s=[3, 5]),
    ml("ZipMap", noise(2), classlabels_strings=["cat", "dog"]),
    from_map("DictVectorizer", {"b": 1.5, "z": 2.0}, TensorProto.FLOAT, string_vocabulary=[*"abc"]),
    from_map("DictVectorizer", {4: 0.1}, TensorProto.FLOAT, int64_vocabulary=[4, 1]),
    *(
        from_map("CastMap", SCORES, TensorProto.FLOAT, cast_to=cast_to, map_form=form, max_map=5)
        for cast_to in ("TO_FLOAT", "TO_INT64", "TO_STRING")
        for form in ("DENSE", "SPARSE")
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].graph.node[0].op_type)
def test_a_node_agrees_with_onnx_runtime(case):
    check_host(*case)


@pytest.mark.parametrize(
    ("value_type", "expected"),
    [
        (TensorProto.INT64, ints(0, 2**60 + 1)),
        (TensorProto.DOUBLE, np.array([0, 0.1])),
        (TensorProto.STRING, strings("", "x")),
    ],
)
def test_a_map_of_another_type_than_float32(value_type, expected):
    """ONNX Runtime's Python interface cannot feed these."""
    case = from_map("DictVectorizer", {4: expected.item(1)}, value_type, int64_vocabulary=[1, 4])
    np.testing.assert_array_equal(*on_cpu(*case), expected[None], strict=True)


def test_a_map_of_strings_is_parsed():
    for cast_to, expected in [("TO_FLOAT", floats(20, -1.75)), ("TO_INT64", ints(20, -1))]:
        case = from_map("CastMap", {3: "-1.75", 1: "20"}, TensorProto.STRING, cast_to=cast_to)
        assert_same(*on_cpu(*case), expected[None])


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        (ml("Scaler", noise(2, 1), offset=[1.0, 2.0], scale=[1.0]), wr.InputError, "2 features"),
        (ml("Normalizer", noise(2, 2), norm="L3"), wr.ModelError, "'L3', not one of"),
        (ml("Normalizer", noise(2, 2, 2)), wr.InputError, "a row for each sample"),
        (ml("OneHotEncoder", WORDS, cats_strings=["b"], zeros=0), wr.InputError, "'' is none of"),
        (ml("OneHotEncoder", ints(1), cats_strings=["1"]), wr.InputError, "takes strings"),
        (ml("ZipMap", noise(2, 3), classlabels_int64s=[1]), wr.InputError, "its 1 labels"),
        (ml("Imputer", HOLES), wr.ModelError, "lacks the attribute 'imputed_value_floats'"),
    ],
)
def test_bad_input_is_refused(case, error, message):
    with pytest.raises(error, match=message):
        on_cpu(*case)


TEXTS = strings("The café, the Straße", "", "the", "a  b-cd.éf", "THE")


@pytest.mark.parametrize("action", ["NONE", "LOWER", "UPPER"])
@pytest.mark.parametrize("is_sensitive", [0, 1])
def test_string_normalizer(action, is_sensitive):
    options = {"case_change_action": action, "is_case_sensitive": is_sensitive, "locale": "C.UTF-8"}
    for x in (TEXTS, TEXTS[None], TEXTS[2:3]):
        check_host(*single("StringNormalizer", x, stopwords=["the"], **options))


def tokenizer(x, **attributes):
    attributes = {"mark": 0, "mincharnum": 1, "pad_value": "#", **attributes}
    return single("Tokenizer", x, domain="com.microsoft", **attributes)


@pytest.mark.parametrize(
    "attributes",
    [
        {"tokenexp": r"\w+", "mincharnum": 2},
        {"tokenexp": "([a-z|])+"},
        {"tokenexp": "."},
        {"separators": [""]},
        {"separators": [" ", r"\.", r"\|", "(-)"], "mincharnum": 2},
    ],
)
@pytest.mark.parametrize("mark", [0, 1])
def test_tokenizer(attributes, mark):
    for x in (TEXTS, TEXTS[:4].reshape(2, 2), TEXTS[1:2]):
        check_host(*tokenizer(x, mark=mark, **attributes))


@pytest.mark.parametrize("pattern", ["a|ab", "a+?", "[[:alpha:]]+", r"\p{L}+"])
def test_a_pattern_that_python_reads_differently_is_refused(pattern):
    with pytest.raises(wr.UnsupportedError, match="RE2"):
        on_cpu(*tokenizer(TEXTS, tokenexp=pattern))
