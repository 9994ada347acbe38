"""A float16 norm does not overflow, however it is spelled."""

import numpy as np
import pytest
from graphs import assert_same, build, ints, node, noise, oracle, run

import wgpu_runtime as wr

X = (300 * noise(2, 4, 8) + 100).astype(np.float16)
CONSTANTS = {"two": 2.0, "half": 0.5, "minus_half": -0.5, "eighth": 0.125, "epsilon": 1e-3}
CONSTANTS |= {"ones": np.ones((8, 1)), "box": np.full((4, 1, 3), 1 / 3), "identity": np.eye(8)}

#: One layer a line: its result, its operator and its inputs.
SPELLINGS = {
    "two subtractions": """m ReduceMean x last; a Sub x m; b Sub x m; s Pow a two;
        v ReduceMean s last; p Add v epsilon; r Sqrt p; y Div b r""",
    "one subtraction": """m ReduceMean x last; a Sub x m; s Mul a a; v ReduceMean s last;
        p Add v epsilon; r Sqrt p; y Div a r""",
    "moments": """m ReduceMean x last; s Mul x x; e ReduceMean s last; q Mul m m; v Sub e q;
        i Pow v minus_half; a Mul x i; b Mul m i; y Sub a b""",
    "sum and scale": """s Mul x x; t ReduceSum s last; v Mul t eighth; r Pow v half;
        i Reciprocal r; y Mul i x""",
    "sum of squares": "t ReduceSumSquare x last; c Max t epsilon; r Sqrt c; y Div x r",
    "length": "s Mul x x; n ReduceL2 s last; y Div s n",
    "moved": """s Mul x x; u Unsqueeze s last; t ReduceSum u third; w Squeeze t last; r Sqrt w;
        y Div x r""",
    "two squares": "n Neg x; s Mul x x; q Mul n n; b Add s q; t ReduceSum b last; y Sqrt t",
    "cosine": """n Abs x; p Mul x n; d ReduceSum p last; a ReduceL2 x last; b ReduceL2 n last;
        c Mul a b; y Div d c""",
    "product with ones": "s Pow x two; t MatMul s ones; r Sqrt t; y Div x r",
    "gram": "a Unsqueeze x third; b Unsqueeze x last; t MatMul a b; y Sqrt t",
    "einsum": "t Einsum x x; y Sqrt t",
    "pool": "s Mul x x; v GlobalAveragePool s; r Sqrt v; y Div x r",
    "convolution": "s Mul x x; v Conv s box; y Sqrt v",
    "running": "s Mul x x; t CumSum s axis; r Sqrt t; y Div x r",
    "attention": "k Transpose x; s MatMul x k; c Mul s eighth; w Softmax c; y MatMul w x",
}
ATTRIBUTES = {"Einsum": {"equation": "abc,abc->ab"}, "Conv": {"group": 4}}
ATTRIBUTES["Transpose"] = {"perm": [0, 2, 1]}


def spelled(text, dtype, source="input"):
    """The model and its inputs. `x` is an "input", a "weight" or the result of a "product"."""
    text = "x MatMul given identity;" * (source == "product") + text
    rows = [line.split(maxsplit=2) for line in text.split(";")]
    nodes = [node(op, reads, name, **ATTRIBUTES.get(op, {})) for name, op, reads in rows]
    constants = {name: np.asarray(value, dtype) for name, value in CONSTANTS.items()}
    constants |= {"last": ints(-1), "third": ints(2), "axis": np.int64(2)}
    inputs = {}
    name = "given" if source == "product" else "x"
    (constants if source == "weight" else inputs)[name] = X.astype(dtype)
    return build(nodes, inputs, constants=constants), inputs


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
@pytest.mark.parametrize(
    ("dtype", "source", "options"),
    [
        ("f2", "input", {}),
        ("f2", "input", {"optimize": False}),
        ("f2", "input", {"backend": "cpu"}),
        ("f2", "weight", {}),
        ("f4", "product", {"precision": "float16"}),
        ("f4", "product", {"precision": "float16", "optimize": False}),
    ],
    ids=str,
)
def test_a_norm_is_that_of_float32(text, dtype, source, options):
    (expected,) = oracle(*spelled(text, "f4"))
    proto, inputs = spelled(text, dtype, source)
    with wr.Worker(wr.load(proto), **options) as worker:
        for outputs in (["y"], [each.output[0] for each in proto.graph.node]):
            assert_same(worker.run(inputs, outputs)["y"], expected.astype(dtype), 2e-3)


@pytest.mark.parametrize("optimize", [True, False])
def test_a_square_stays_wide_up_to_a_float32_sum_but_a_cast_to_float16_rounds(optimize):
    nodes = [node("Mul", "x x", "s"), node("Cast", "s", "w", to=1), node("ReduceMean", "w", "v")]
    nodes += [node("Sqrt", "v", "y"), node("Cast", "v", "n", to=10), node("Sqrt", "n", "z")]
    y, z = run(build(nodes, {"x": X}, "y z"), {"x": X}, optimize=optimize)
    assert_same(y, np.sqrt(np.mean(X.astype("f4") ** 2, keepdims=True)))
    assert z == np.inf


def test_a_square_that_is_asked_for_still_overflows():
    proto, inputs = spelled("s Mul x x; u Mul s eighth; t ReduceMean u last; y Sqrt t", "f2")
    with wr.Worker(wr.load(proto)) as worker, np.errstate(over="ignore"):
        for outputs in (["u"], ["u", "y"]):
            np.testing.assert_array_equal(worker.run(inputs, outputs)["u"], X * X / 8)


@pytest.mark.parametrize("text", ["m GlobalAveragePool x; y Flatten m", "y Softmax x"])
def test_a_sum_that_nothing_follows_is_left_alone(text):
    proto, _ = spelled(text, "f2")
    assert len(wr.Worker(wr.load(proto)).storage.layers) == len(proto.graph.node)


def test_a_compiled_norm_does_not_overflow(software_device):
    norm = wr.compile(lambda x: x / wr.sqrt(wr.mean(x * x) + 1e-3))
    assert norm(wr.tensor(np.float16([-300, 300]), software_device)).tolist() == [-1, 1]
