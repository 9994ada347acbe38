"""Elementwise operators, against NumPy in the widest float, and against ONNX Runtime."""

import math

import ml_dtypes
import numpy as np
import pytest
from float64 import run_float64
from graphs import assert_same, build, check, floats, ints, node, noise, run, run_op, single
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import wgpu_runtime as wr

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NEWEST = 29
INF, NAN = np.inf, np.nan


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softplus(x):
    return np.logaddexp(x, 0)


def as_attribute(value):
    return float(np.float32(value))


UNARY = {
    "Abs": np.abs,
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Ceil": np.ceil,
    "Celu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "LeakyRelu": lambda x: np.where(x < 0, as_attribute(0.01) * x, x),
    "Log": np.log,
    "Log1p": np.log1p,
    "Mish": lambda x: x * np.tanh(softplus(x)),
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.round,
    "Selu": lambda x: (
        as_attribute(1.05070102) * np.where(x < 0, as_attribute(1.67326319) * np.expm1(x), x)
    ),
    "Shrink": lambda x: np.where(np.abs(x) > 0.5, x, 0),
    "Sigmoid": sigmoid,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Sqrt": np.sqrt,
    "Swish": lambda x: x * sigmoid(x),
    "Tan": np.tan,
    "Tanh": np.tanh,
    "ThresholdedRelu": lambda x: np.where(x > 1, x, 0),
}
#: For speed these use the built-in exp in float32, whose error grows with its argument.
FAST = ("Sigmoid", "Swish")


def arguments(dtype):
    """Of every magnitude, dense where functions change their method, and the special values."""
    limits = np.finfo(dtype)
    # Adapters may flush subnormal numbers to zero.
    magnitudes = [
        2.0 ** np.linspace(limits.minexp + 2, limits.maxexp - 3, 1500),
        np.linspace(0, 4, 1025),
        np.linspace(4, np.log(limits.max) + 2, 500),
        1 + 2.0 ** -np.arange(54),
        1 - 2.0 ** -np.arange(54),
        np.arange(1, 200) * np.pi / 2,
        [44, 1000, INF, NAN],
    ]
    x = np.concatenate(magnitudes).astype(dtype)
    return np.concatenate([x, -x])


def run_each(device, specs, *arrays):
    """Several operators, each with its attributes, on the same inputs."""
    inputs = {f"x{index}": array for index, array in enumerate(arrays)}
    names = [f"y{index}" for index in range(len(specs))]
    nodes = [
        node(op_type, " ".join(inputs), name, **attributes)
        for name, (op_type, attributes) in zip(names, specs, strict=True)
    ]
    proto = build(nodes, inputs, " ".join(names), opset=NEWEST)
    return (run_float64 if arrays[0].dtype == np.float64 else run)(proto, inputs, device)


def assert_accurate(actual, exact, ulps):
    limits = ml_dtypes.finfo(actual.dtype)
    expected = exact.astype(actual.dtype).astype(np.float64)
    rtol, atol = ulps * float(limits.eps), 1000 * float(limits.tiny) if limits.maxexp > 16 else 6e-8
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=rtol, atol=atol)


@pytest.mark.parametrize("op_type", UNARY)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_are_accurate_everywhere(software_device, op_type, dtype):
    x = arguments(dtype)
    (y,) = run_each(software_device, [(op_type, {})], x)
    ulps = 100 if op_type in FAST and dtype == "float32" else 8
    assert_accurate(y, UNARY[op_type](x.astype(np.longdouble)), ulps)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_round_once(hardware_device, dtype):
    x = np.arange(2**16).astype(np.uint16).view(dtype)
    ops = ["Exp", "Tanh", "Softplus"]
    for op_type, y in zip(ops, run_each(hardware_device, [(op, {}) for op in ops], x), strict=True):
        assert_accurate(y, UNARY[op_type](x.astype(np.float64)), ulps=1)


def test_erf_and_gelu(hardware_device):
    x = np.concatenate([arguments(np.float32), floats(-14, -100, 100)])
    specs = [("Erf", {}), ("Gelu", {}), ("Gelu", {"approximate": "tanh"})]
    erf, gelu, gelu_tanh = run_each(hardware_device, specs, x)
    exact_erf, x = np.vectorize(math.erf), x.astype(np.float64)
    assert_accurate(erf, exact_erf(x), ulps=8)
    np.testing.assert_allclose(gelu, x / 2 * (1 + exact_erf(x / 2**0.5)), rtol=1e-6, atol=5e-7)
    inner = (2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)
    np.testing.assert_allclose(gelu_tanh, x / 2 * (1 + np.tanh(inner)), rtol=1e-6, atol=1e-7)
    assert gelu_tanh[-3:].tolist() == [0, 0, 100]


def all_pairs(values, dtype):
    return [grid.ravel() for grid in np.meshgrid(*[np.array(values, dtype)] * 2)]


SPECIAL = [0, 0.3, 0.5, 1, 2, 3, 7.25, 33, 1e-20, 1e20, 12345.678, INF, NAN]
SPECIAL += [-value for value in SPECIAL]
COMPARISONS = [
    ("Equal", {}, np.equal),
    ("Less", {}, np.less),
    ("LessOrEqual", {}, np.less_equal),
    ("Greater", {}, np.greater),
    ("GreaterOrEqual", {}, np.greater_equal),
]
EXACT = [
    ("Add", {}, np.add),
    ("Sub", {}, np.subtract),
    ("Max", {}, np.maximum),
    ("Min", {}, np.minimum),
    ("Mod", {}, np.mod),
    ("Mod", {"fmod": 1}, np.fmod),
]


def check_table(device, table, *arrays):
    results = run_each(device, [row[:2] for row in table], *arrays)
    for (op_type, attributes, function), y in zip(table, results, strict=True):
        expected = function(*arrays)
        assert y.dtype == expected.dtype
        np.testing.assert_array_equal(y, expected, err_msg=f"{op_type} {attributes}")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float_pairs_are_exact_at_the_edges(software_device, dtype):
    check_table(software_device, EXACT + COMPARISONS, *all_pairs(SPECIAL, dtype))


def test_pow_at_the_edges(hardware_device):
    a, b = all_pairs(SPECIAL, np.float32)
    assert_accurate(run_op(hardware_device, "Pow", a, b), a.astype("f8") ** b, ulps=100)
    assert run_op(hardware_device, "Pow", floats(-2, -2, 0), floats(2, 3, 0)).tolist() == [4, -8, 1]
    y = run_op(hardware_device, "Pow", floats(-1, -1, -2), ints(2**40 + 1, 2**40, -3))
    assert y.tolist() == [-1, 1, -0.125]
    y = run_op(hardware_device, "Pow", ints(3, -2, 2, -1, 0), ints(39, 63, -1, -3, 0))
    assert y.tolist() == [3**39, -(2**63), 0, -1, 1]


def truncated_quotient(a, b):
    return (a - np.fmod(a, b)) // b


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integer_pairs_are_exact(hardware_device, dtype):
    limits = np.iinfo(dtype)
    values = [0, 1, 2, 7, 8, 31, 32, 33, 63, 64, -1, -7, 2**32, 2**40, -(2**32), limits.min]
    values = [v for v in (*values, limits.max) if limits.min <= v <= limits.max]
    table = [
        *EXACT,
        *COMPARISONS[:3],
        ("Mul", {}, np.multiply),
        ("Div", {}, truncated_quotient),
        ("BitwiseAnd", {}, np.bitwise_and),
        ("BitwiseOr", {}, np.bitwise_or),
        ("BitShift", {"direction": "LEFT"}, np.left_shift),
        ("BitShift", {"direction": "RIGHT"}, np.right_shift),
    ]
    a, b = all_pairs([*values, *noise(12, dtype=dtype).tolist()], dtype)
    check_table(hardware_device, table, a, b)
    table = [("Abs", {}, np.abs), ("Sign", {}, np.sign), ("BitwiseNot", {}, np.invert)]
    check_table(hardware_device, table, a)


def test_shrink_and_prelu_keep_large_integers(hardware_device):
    x = ints(-(2**60) - 1, -3, -1, 0, 1, 2, 2**60 + 1)
    y = run_op(hardware_device, "Shrink", x, bias=2.5, lambd=1.5)
    assert y.tolist() == [-(2**60) + 2, 0, 0, 0, 0, 0, 2**60 - 2]
    assert_same(run_op(hardware_device, "PRelu", x, ints(3)), np.where(x < 0, 3 * x, x))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", ml_dtypes.float8_e5m2])
def test_nan_and_infinity_are_found(hardware_device, dtype):
    x = floats(NAN, 1, INF, -INF).astype(dtype)
    assert run_op(hardware_device, "IsNaN", x).tolist() == [True, False, False, False]
    y = run_op(hardware_device, "IsInf", x, detect_positive=0)
    assert y.tolist() == [False, False, False, True]


def test_nan_differs_from_itself_in_a_fused_formula(device):
    x = {"x": floats(NAN, 1, INF)}
    nodes = [node("Equal", "x x", "same"), node("Not", "same", "y")]
    assert run(build(nodes, x), x, device)[0].tolist() == [True, False, False]


@pytest.mark.parametrize("op_type", ["Clip", "HardSigmoid", "HardSwish"])
def test_clamps_keep_nan(hardware_device, op_type):
    bounds = [np.float32(0), np.float32(6)] if op_type == "Clip" else []
    assert np.isnan(run_op(hardware_device, op_type, floats(NAN), *bounds, constant=(1, 2)))


def test_clamps_in_float64(software_device):
    x = np.array([NAN, -9, 0.75, 9])
    sigmoid, swish = run_each(
        software_device, [("HardSigmoid", {"alpha": 0.5}), ("HardSwish", {})], x
    )
    assert_same(
        np.stack([sigmoid, swish]), np.array([[NAN, 0, 0.875, 1], [NAN, 0, 0.46875, 9]]), 1e-7
    )


def test_float64_without_the_feature_is_declared(hardware_device):
    proto, inputs = single("Add", np.array([1.0]), np.array([2.0**-50]))
    with pytest.raises(wr.UnsupportedError, match="float64"):
        run(proto, inputs, hardware_device)
    with pytest.warns(match="host"):
        worker = wr.Worker(wr.load(proto), device=hardware_device)
    assert worker.run(inputs)["y0"] == 1 + 2.0**-50


@given(
    shapes=mutually_broadcastable_shapes(num_shapes=3, max_dims=4, min_side=0, max_side=5),
    dtype=st.sampled_from(["float32", "uint8", "int64"]),
)
def test_inputs_broadcast(hardware_device, shapes, dtype):
    mask, a, b = shapes.input_shapes
    inputs = {"m": noise(*mask, dtype=bool), "a": noise(*a, dtype=dtype)}
    inputs["b"] = noise(*b, dtype=dtype, seed=1)
    proto = build([node("Add", "a b", "sum"), node("Where", "m sum b", "y")], inputs)
    expected = np.where(inputs["m"], inputs["a"] + inputs["b"], inputs["b"])
    assert_same(run(proto, inputs, hardware_device)[0], expected)


ATTRIBUTES = {
    "Celu": ["alpha"],
    "Elu": ["alpha"],
    "HardSigmoid": ["alpha", "beta"],
    "HardSwish": [],
    "LeakyRelu": ["alpha"],
    "Selu": ["alpha", "gamma"],
    "Shrink": ["bias", "lambd"],
    "ThresholdedRelu": ["alpha"],
}


@settings(max_examples=10)
@given(data=st.data(), optimize=st.booleans())
def test_activations_follow_their_attributes(hardware_device, data, optimize):
    x = {"x": noise(5, 12) * 3, "slope": noise(12)}
    nodes = [node("PRelu", "x slope", "PRelu")]
    for op_type, names in ATTRIBUTES.items():
        attributes = {name: data.draw(st.floats(0.25, 2, width=32)) for name in names}
        nodes.append(node(op_type, "x", op_type, **attributes))
    nodes.append(node("Mean", " ".join(["PRelu", *ATTRIBUTES]), "y"))
    check(build(nodes, x), x, hardware_device, optimize=optimize)


def test_gated_units(hardware_device):
    a, b = noise(7), noise(7, seed=1)
    specs = [("SwiGLU", {"alpha": 2.0}), ("GeGLU", {})]
    swiglu, geglu = run_each(hardware_device, specs, a, b)
    assert_same(swiglu, a * sigmoid(2 * a) * b)
    assert_same(geglu, a / 2 * (1 + floats(*map(math.erf, a / 2**0.5))) * b)


@pytest.mark.parametrize(("op_type", "function"), [("Sum", np.sum), ("Min", np.min)])
def test_more_inputs_than_bindings(hardware_device, op_type, function):
    arrays = [noise(8, seed=seed) for seed in range(64)]
    assert_same(run_op(hardware_device, op_type, *arrays), function(arrays, axis=0))


def test_more_than_one_binding(hardware_device):
    x = np.resize(noise(1001), 2**25 + 5)
    assert np.array_equal(run_op(hardware_device, "Relu", x), np.maximum(x, 0))


@pytest.mark.parametrize("backend", ["gpu", "cpu"])
def test_prelu_leaves_zero_alone_whatever_its_slope(software_device, backend):
    proto, inputs = single("PRelu", floats(0, -1, 2), floats(-np.inf))
    with wr.Worker(wr.load(proto), backend=backend, device=software_device) as worker:
        assert next(iter(worker.run(inputs).values())).tolist() == [0, np.inf, 2]
