"""The stepper, by its methods."""

import html

import numpy as np
import pytest
from graphs import build, declare, floats, node, noise
from onnx import helper
from traced import HOSTILE, branching, layered, with_nan
from wgpu_runtime.widgets import Stepper

import wgpu_runtime as wr
from wgpu_runtime.profiling import stepping


def says(stepper):
    return html.unescape(stepper._report.value)


def peek(worker, name):
    return worker.storage.peek_tensor(name).numpy()


def test_its_buttons(device):
    model, inputs = with_nan(HOSTILE)
    with wr.Worker(model, device=device, optimize=False) as worker:
        stepper = Stepper(worker, inputs)
        assert stepper.layer is None and stepper.next_layer().name == "softmax"
        assert stepper.run_to("last").name == stepper.next_layer().name == "last"
        assert stepper.run_to(1).name == "overflow"
        assert np.isinf(peek(worker, "huge")).sum() == 2
        assert stepper.run_to_nan().name == HOSTILE
        assert HOSTILE in says(stepper) and "⚠ 2" in says(stepper)
        assert HOSTILE not in stepper._report.value
        with pytest.raises(wr.InputError, match="no layer 'lost'"):
            stepper.run_to("lost")
    model, inputs = layered()
    for backend in ("gpu", "cpu"):
        with wr.Worker(model, backend=backend, device=device) as worker:
            assert Stepper(worker, inputs).run_to_nan() is None


def test_it_owns_its_inputs_and_survives_other_runs(device):
    model, inputs = with_nan()
    x = inputs["x"].copy()
    with wr.Worker(model, device=device, optimize=False) as worker:
        worker.set_input("x", np.zeros_like(x))
        stepper = Stepper(worker, inputs)
        stepper.next_layer()
        inputs["x"][:] = np.nan
        inputs.clear()
        worker.execute()
        assert stepper.next_layer().name == "overflow"
        soft = np.exp(x) / np.exp(x).sum(1, keepdims=True)
        np.testing.assert_allclose(peek(worker, "soft"), soft, 1e-5)
        assert stepper.run_to_nan().name == "ratio"
        Stepper(worker).next_layer()
        np.testing.assert_allclose(peek(worker, "soft"), 0.25, 1e-6)


def test_it_leaves_the_state_alone_and_repeats_its_random_numbers(device):
    nodes = [node("RandomUniformLike", "past", "drawn"), node("Add", "past drawn", "y")]
    model = wr.load(build(nodes, {"past": noise(8)}, "y drawn"))
    with wr.Worker(model, device=device, state={"past": "y"}) as worker:
        first = worker.run({})["drawn"]
        stepper, seen = Stepper(worker), []
        for _ in range(2):
            stepper.restart()
            stepper.run_to(1)
            seen.append(peek(worker, "y"))
            np.testing.assert_array_equal(peek(worker, "past"), first)
        np.testing.assert_array_equal(*seen)
        np.testing.assert_array_equal(worker.run({}, ["past"])["past"], first)


@pytest.mark.parametrize(
    ("x", "w", "cause"),
    [
        (-1, 1, "starts at the node 'root' (Sqrt)."),
        (np.nan, 1, "the node 'scale' (Mul). It is already in the input 'x'."),
        (1, np.nan, "the node 'scale' (Mul). It is already in the weight 'w'."),
    ],
)
def test_it_says_where_a_nan_comes_from(device, x, w, cause):
    nodes = [
        node("Neg", "w", "folded"),
        node("Mul", "x folded", "scaled", name="scale"),
        node("Neg", "scaled", "back"),
        node("Sqrt", "back", "r", name="root"),
        node("Tanh", "r", "y"),
    ]
    inputs = {"x": floats(1, x)}
    with wr.Worker(
        wr.load(build(nodes, inputs, "y", {"w": floats(1, w)})), device=device
    ) as worker:
        stepper = Stepper(worker, inputs)
        assert "root" in stepper.run_to_nan().sources
        assert cause in says(stepper)


@pytest.mark.parametrize("length", [2, 70])
def test_it_stops_inside_a_branch(device, length, monkeypatch):
    monkeypatch.setattr(stepping, "_KEPT_STOPS", 40)
    model, inputs = branching(length)
    with wr.Worker(model, device=device) as worker:
        stepper, expected = Stepper(worker, inputs), worker.run(inputs)["y"]
        names = [stepper.next_layer().name]
        while names[-1] != "choice":
            names.append(stepper.next_layer().name)
        inner = [*(f"product{n}" for n in range(length)), "softmax"]
        assert names[-length - 2 : -1] == [f"choice/then_branch/{x}" for x in inner]
        softmax = stepper.run_to("choice/then_branch/softmax")
        np.testing.assert_array_equal(peek(worker, softmax.outputs[0]), expected)
        assert stepper.run_to("choice/else_branch/negate") is None
        assert "does not run" in says(stepper)


@pytest.mark.parametrize("backend", ["gpu", "cpu"])
def test_it_finds_the_round_of_a_loop_that_gives_a_nan(device, backend):
    body = helper.make_graph(
        [node("Identity", "go", "on"), node("Log", "a", "b", name="log")],
        "body",
        [declare("i", np.int64(0)), declare("go", np.True_), declare("a", floats(0))],
        [declare("on", np.True_), declare("b", floats(0))],
    )
    inputs, constants = {"x": floats(100)}, {"n": np.int64(9), "yes": np.True_}
    proto = build([node("Loop", "n yes x", "y", name="loop", body=body)], inputs, "y", constants)
    with wr.Worker(wr.load(proto), device=device, backend=backend) as worker:
        stepper = Stepper(worker, inputs)
        log = stepper.run_to_nan()
        assert log.name == "loop/body/log" and "inside loop" in says(stepper)
        np.testing.assert_allclose(peek(worker, log.inputs[0]), -0.8594, 1e-3)
        stepper.restart()
        for value in (100, np.log(100)):
            stepper.run_to(log)
            np.testing.assert_allclose(peek(worker, log.inputs[0]), value, 1e-5)
