"""Neither fusion nor the choice of outputs changes a result."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from graphs import assert_same, build, floats, ints, node, noise, run
from hypothesis import given
from hypothesis import strategies as st

import wgpu_runtime as wr

SPECIAL = np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, -4, 0.1, 3, 2048, 6e4, 1e8, -3e38, 1e-30, 1e-4
DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16]


def pairs(dtype):
    """Every pair of special values, as the inputs a and b."""
    with np.errstate(over="ignore"):
        a, b = np.array([*itertools.product(SPECIAL, repeat=2)]).T.astype(dtype)
    return {"a": a.reshape(-1, 1), "b": b.reshape(-1, 1)}


def assert_identical(actual, expected):
    """To the bit, but that all NaN are alike."""
    assert actual.dtype == expected.dtype
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(*(np.signbit(x) & (x == 0) for x in (actual, expected)))


FORMULAS = {
    "finite": lambda xp, a, b: xp.where(a - a == 0, a, 0),
    "absorbed": lambda xp, a, b: (a + b) - a,
    "two_sum": lambda xp, a, b: (a - ((a + b) - ((a + b) - a))) + (b - ((a + b) - a)),
    "times_zero": lambda xp, a, b: a * 0 + 0,
    "masked": lambda xp, a, b: xp.astype(b > 0, a.dtype) * a,
    "over_itself": lambda xp, a, b: a / a,
    "undone": lambda xp, a, b: a * b / b,
    "root_squared": lambda xp, a, b: xp.sqrt(a) ** 2,
    "root_of_square": lambda xp, a, b: xp.sqrt(a * a),
    "distributed": lambda xp, a, b: a * b + a * -b,
    "no_fused_multiply_add": lambda xp, a, b: a * b - b * a,
    "negated": lambda xp, a, b: -(a - b),
    "not_less": lambda xp, a, b: xp.where(~(a < b), a, b),
    "minimum": lambda xp, a, b: xp.where(a < b, a, b),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
@pytest.mark.usefixtures("quiet_fallback")
def test_a_compiled_formula_gives_numpys_bits(formula, dtype):
    a, b = pairs(dtype).values()
    with np.errstate(all="ignore"):
        expected = formula(np, a, b)
    compiled = wr.compile(lambda a, b: formula(wr, a, b))
    assert_identical(compiled(wr.asarray(a), wr.asarray(b)).numpy(), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_epilogue_keeps_its_roundings(device, dtype):
    nodes = [node("MatMul", "a w", "p"), node("Add", "p b", "s"), node("Sub", "s p", "d")]
    nodes += [node("Sub", "p p", "zero"), node("Add", "d zero", "y")]
    proto = build(nodes, inputs := pairs(dtype), constants={"w": np.full((1, 4), 3.3, dtype)})
    assert_identical(*(run(proto, inputs, device, optimize=each)[0] for each in (True, False)))


def test_batch_norm_of_no_variance_gives_infinity():
    nodes = [
        node("Conv", "x w", "c"),
        node("BatchNormalization", "c one zero zero zero", "y", epsilon=0.0),
    ]
    inputs = {"x": floats(2, 1).reshape(1, 2, 1)}
    constants = {"w": floats(1, -1).reshape(1, 2, 1), "one": floats(1), "zero": floats(0)}
    assert run(build(nodes, inputs, constants=constants), inputs)[0] == np.inf


def attention(device, q, k, v):
    nodes = [node("MatMul", "q k", "s"), node("Softmax", "s", "p"), node("MatMul", "p v", "y")]
    inputs = {"q": q, "k": k, "v": v}
    return run(build(nodes, inputs), inputs, device)[0]


def test_attention_passes_an_infinite_value_on(device):
    v = noise(6, 8)
    v[-1, -1] = np.inf
    assert (attention(device, noise(4, 8), noise(8, 6), v)[:, -1] == np.inf).all()


def test_attention_over_many_equal_keys_does_not_drift(device):
    """As over the silence that pads a clip of speech."""
    k, v = np.repeat(noise(8, 1), 1500, axis=1), np.repeat(noise(1, 8), 1500, axis=0)
    k[:, 0] = 0
    assert_same(attention(device, noise(16, 8), k, v), v[:16], 3e-6)


UNARY = "negative", "abs", "sqrt", "square", "reciprocal", "exp", "log", "tanh", "floor", "sign"
BINARY = *["add", "subtract", "multiply", "divide"] * 3, "maximum", "minimum", "pow"
STEPS = [
    *(lambda a, b, name=name: getattr(wr, name)(a) for name in UNARY),
    *(getattr(wr, name) for name in BINARY),
    *(lambda a, b, n=n: a * n for n in (0, 1, -1)),
    *(lambda a, b, n=n: a + n for n in (0, 1e4)),
    *(lambda a, b, n=n: a**n for n in (2, 3, 0.5)),
    lambda a, b: wr.where(a < b, a, b),
    lambda a, b: wr.where(a != b, b, a),
    lambda a, b: wr.astype(~(a >= b), a.dtype),
]
#: A step reads two of the three latest values, so that terms often meet again and cancel.
chains = st.lists(
    st.tuples(st.sampled_from(STEPS), st.integers(1, 3), st.integers(1, 3)), min_size=2, max_size=6
)


@given(st.lists(chains, min_size=3, max_size=3), st.sampled_from(DTYPES))
def test_random_formulas_are_the_same_fused_unfused_and_eager(formulas, dtype):
    def function(a, b):
        results = []
        for chain in formulas:
            values = [a, b, a]
            for step, first, second in chain:
                values.append(step(values[-first], values[-second]))
            results.append(values[-1])
        return results

    inputs = pairs(dtype)
    tensors = [wr.asarray(x) for x in inputs.values()]
    compiled = wr.compile(function)
    eager, fused = function(*tensors), compiled(*tensors)
    with wr.Worker(compiled, optimize=False) as worker:
        unfused = worker.run(inputs).values()
    for expected, *others in zip(unfused, eager, fused, strict=True):
        for actual in others:
            assert_identical(actual.numpy(), expected)


#: Each takes `x` to `y`, all [2, 4, 4]. One layer a line: its result, operator and inputs.
BLOCKS = [
    "p MatMul x w; s Add p row; y Relu s",
    "a Add x large; y Sub a large",
    "d Sub x x; y Add d x",
    "s Mul x x; y Div s x",
    "q MatMul x w; k MatMul x v; y Max q k",
    "c Conv x filters; y BatchNormalization c row row row positive",
    "m ReduceMean x last; d Sub x m; s Pow d two; u ReduceMean s last; p Add u two; r Sqrt p;"
    "n Div d r; y Mul n row",
    "k Transpose x; s MatMul x k; t Div s two; m Add t mask; p Softmax m; y MatMul p x",
    "s Mul x x; t ReduceSum s last; r Sqrt t; y Div x r",
]
WEIGHTS = {"w": noise(4, 4), "v": noise(4, 4, seed=1), "filters": noise(4, 4, 1), "row": noise(4)}
WEIGHTS |= {"positive": noise(4) ** 2 + 1, "two": 2, "large": 4096, "mask": [0, 0, -np.inf, 0]}


@st.composite
def models_and_outputs(draw):
    dtype, nodes, source = draw(st.sampled_from(["f4", "f2"])), [], "x"
    for index, block in enumerate(draw(st.lists(st.sampled_from(BLOCKS), min_size=1, max_size=3))):
        names = {"x": source}
        for result, op_type, *reads in map(str.split, block.split(";")):
            reads = " ".join(names.get(name, name) for name in reads)
            names[result] = source = f"{result}{index}"
            order = {"perm": [0, 2, 1]} if op_type == "Transpose" else {}
            nodes.append(node(op_type, reads, source, **order))
    x = noise(2, 4, 4).astype(dtype) * draw(st.sampled_from([1, 300]))
    x[0, 0, 0] = draw(st.sampled_from([0, np.nan, np.inf]))
    constants = {name: np.asarray(value, dtype) for name, value in WEIGHTS.items()}
    proto = build(nodes, {"x": x}, source, constants | {"last": ints(-1)})
    extras = st.sets(st.sampled_from([each.output[0] for each in nodes]), min_size=1)
    return proto, x, sorted(draw(extras) | {source})


@given(models_and_outputs())
def test_more_outputs_leave_the_others_the_same(case):
    proto, x, outputs = case
    with wr.Worker(wr.load(proto)) as worker:
        together = worker.run({"x": x}, outputs)
        for name in (outputs[0], proto.graph.output[0].name):
            alone = worker.run({"x": x}, [name])[name]
            assert_same(together[name], alone, 1e-4 if x.dtype == np.float32 else 1e-2)
