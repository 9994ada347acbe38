"""All arithmetic on one tensor's shape is one layer, with the results of the layers it replaces."""

import numpy as np
import pytest
from graphs import assert_same, build, ints, node, noise, oracle, run
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.numpy_helper import from_array
from ops.control.test_control_flow import branch
from samples import MINILM

import wgpu_runtime as wr

OPEN = {"x": (np.float32, ("a", "b", "c")), "z": (np.float32, ("d", "e", "f"))}
CONSTANTS = {"first": ints(0), "second": ints(1), "back": ints(-1), "far": ints(-99)}
CONSTANTS |= {"order": ints(2, -3, 1), "numbers": ints(3, -7, 2), "divisors": ints(2, 3, 1)}
CONSTANTS |= {"one": np.int64(1), "column": ints(3, 1)}
ONES = from_array(ints(1))
#: Each makes `y`, three integers, from two others.
STEPS = {
    "Add": lambda a, b, y: [node("Add", f"{a} {b}", y)],
    "Sub": lambda a, b, y: [node("Sub", f"{a} {b}", y)],
    "Scale": lambda a, b, y: [node("Mul", f"numbers {a}", y)],
    "Div": lambda a, b, y: [node("Div", f"{a} divisors", y)],
    "Div by a negative": lambda a, b, y: [node("Div", f"{a} numbers", y)],
    "Gather": lambda a, b, y: [node("Gather", f"{a} order", y)],
    "Reverse": lambda a, b, y: [node("Slice", f"{a} back far first back", y)],
    "Spread": lambda a, b, y: [node("Gather", f"{a} one", f"{y}s"), node("Add", f"{y}s {b}", y)],
    "Join": lambda a, b, y: [
        node("Gather", f"{a} one", f"{y}s"),
        node("Unsqueeze", f"{y}s first", f"{y}u"),
        node("Slice", f"{b} first second", f"{y}h"),
        node("Concat", f"{y}u back {y}h", y, axis=0),
    ],
    "Turn": lambda a, b, y: [
        node("Reshape", f"{a} column", f"{y}c"),
        node("Transpose", f"{y}c", f"{y}r"),
        node("Squeeze", f"{y}r first", y),
    ],
    "As in expand()": lambda a, b, y: [
        node("Shape", a, f"{y}n"),
        node("ConstantOfShape", f"{y}n", f"{y}o", value=ONES),
        node("Mul", f"{y}o back", f"{y}m"),
        node("Equal", f"{a} {y}m", f"{y}e"),
        node("Where", f"{y}e {y}o {a}", y),
    ],
    "Count": lambda a, b, y: [node("Equal", f"{a} {b}", f"{y}e"), node("Cast", f"{y}e", y, to=7)],
    "Wrap": lambda a, b, y: [node("Cast", a, f"{y}b", to=2), node("Cast", f"{y}b", y, to=7)],
}


def operators_of(proto, *cases, **options):
    """The compiled operators of a model that agrees with ONNX Runtime on these inputs."""
    with wr.Worker(wr.load(proto), backend="gpu", host_fallback=False, **options) as worker:
        for inputs in cases:
            for pair in zip(worker.run(inputs).values(), oracle(proto, inputs), strict=True):
                assert_same(*pair)
        return [layer.op_type for layer in worker.storage.layers]


@settings(max_examples=settings().max_examples * 4)
@given(st.data())
def test_random_arithmetic_on_two_shapes(data):
    nodes, names = [node("Shape", "x", "p"), node("Shape", "z", "q")], ["q", "p"]
    for index in range(data.draw(st.integers(1, 10))):
        a, b = (data.draw(st.sampled_from(names[::-1])) for _ in "ab")
        nodes += STEPS[data.draw(st.sampled_from(list(STEPS)))](a, b, f"y{index}")
        names.append(f"y{index}")
    made = [name for each in nodes for name in each.output]
    outputs = {names[-1], *data.draw(st.lists(st.sampled_from(made), max_size=3))}
    shapes = st.tuples(*[st.sampled_from([0, 1, 2, 7])] * 3)
    cases = [{name: noise(*data.draw(shapes)) for name in OPEN} for _ in range(3)]
    operators_of(build(nodes, OPEN, " ".join(sorted(outputs)), CONSTANTS), *cases)


@pytest.mark.parametrize("step", sorted(STEPS.keys() - {"Div by a negative", "Wrap"}))
def test_each_step_joins_the_layer(step):
    nodes = [node("Shape", "x", "p"), node("Shape", "x", "q"), *STEPS[step]("p", "q", "y")]
    proto = build(nodes, {"x": OPEN["x"]}, "y", CONSTANTS)
    assert operators_of(proto, {"x": noise(2, 5, 0)}) == ["Shapes"]


def test_a_term_that_doubles_at_each_layer_stays_small():
    nodes = [node("Add", f"y{n} y{n}", f"y{n + 1}") for n in range(55)]
    proto = build([node("Shape", "x", "y0"), *nodes], {"x": OPEN["x"]}, "y55")
    assert operators_of(proto, {"x": noise(2, 1, 3)}).count("Add") > 40


def test_a_branch_reads_the_results():
    nodes = [node("Shape", "x", "p", start=-2), node("Mul", "p back", "negated")]
    nodes += [node("Gather", "p one", "last"), node("Equal", "last one", "is_one")]
    choice = branch("is_one", node("Abs", "negated", "a"), node("Shape", "x", "s", end=2), "y")
    proto = build([*nodes, choice], {"x": OPEN["x"]}, "y", CONSTANTS)
    assert operators_of(proto, {"x": noise(2, 3, 1)}, {"x": noise(2, 3, 4)}) == ["Shapes", "If"]


@pytest.mark.parametrize(
    ("last", "problem"),
    [
        (node("Gather", "p numbers", "y", name="bad"), "'bad'.*out of bounds"),
        (node("Mul", "p huge", "y"), "does not fit int64"),
    ],
)
def test_what_cannot_be_computed_is_an_error(last, problem):
    constants = {**CONSTANTS, "huge": ints(2**62)}
    proto = build([node("Shape", "x", "p"), last], {"x": OPEN["x"]}, "y", constants)
    with pytest.raises(wr.InputError, match=problem):
        run(proto, {"x": noise(2, 3, 4)})


def test_ranks_are_known_after_the_reshapes_of_old_opsets():
    with wr.Worker(wr.load(MINILM), backend="gpu") as worker:
        operators = {layer.op_type for layer in worker.storage.layers}
    assert "Shapes" in operators and operators.isdisjoint({"Shape", "Concat"})


@pytest.mark.parametrize("allowzero", [0, 1])
@pytest.mark.parametrize(
    ("source", "order", "is_constant"),
    [("x", (0, 1), True), ("x", (1, 0), False), ("z", (0, 1), False)],
)
def test_a_reshape_that_keeps_its_own_lengths_needs_no_shape(source, order, is_constant, allowzero):
    nodes = [node("Shape", source, "p"), node("Gather", "p order", "kept")]
    nodes += [node("Concat", "kept heads", "target", axis=0)]
    nodes += [node("Reshape", "x target", "y", allowzero=allowzero)]
    inputs = {name: OPEN[name] for name in ("x", source)}
    proto = build(nodes, inputs, "y", {"order": ints(*order), "heads": ints(2, 3)})
    shapes = [(4, 5, 6), (1, 7, 6), (0, 0, 6)]
    operators = operators_of(proto, *({name: noise(*x) for name in inputs} for x in shapes))
    assert operators == (["Reshape"] if is_constant else ["Shapes", "Reshape"])
