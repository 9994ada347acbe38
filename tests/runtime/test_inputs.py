"""Inputs that a model declares loosely: weights with a default, and dummies for a branch."""

import pickle

import numpy as np
import pytest
from graphs import assert_same, build, floats, ints, node, noise, oracle
from ops.control.test_control_flow import branch

import wgpu_runtime as wr

X = floats(1, 2)


def with_defaults():
    """Its weights `w` and `shape` are inputs too, and would be folded if they were constant."""
    nodes = [node("Mul", "w two", "v"), node("Mul", "x v", "p"), node("Reshape", "p shape", "y")]
    weights = {"w": floats(1, 1), "shape": ints(1, 2)}
    return build(nodes, {"x": X, **weights}, constants={**weights, "two": floats(2)})


FEEDS = [{}, {"w": floats(3, 3)}, {"w": floats(4, 5), "shape": ints(2, 1)}, {"w": floats(6, 7)}, {}]


@pytest.mark.parametrize("options", [{}, {"backend": "cpu"}, {"takeover_weights": True}])
def test_a_feed_overrides_a_weight_for_that_run(device, options):
    with wr.Worker(wr.load(proto := with_defaults()), device=device, **options) as worker:
        for feed in FEEDS:
            assert_same(worker.run({"x": X, **feed})["y"], oracle(proto, {"x": X, **feed})[0])
        for start in (worker.execute, lambda inputs: list(worker.steps(inputs))):
            start({"x": X, "w": floats(3, 3)})
            assert worker.peek_output().tolist() == [[6, 12]]
        for feed, cause in (({"w": floats(1, 2, 3)}, "has shape"), ({"two": X}, "is a weight")):
            with pytest.raises(wr.InputError, match=cause):
                worker.run({"x": X, **feed})


def test_sessions_calls_and_stored_models_override_too(tmp_path):
    model, feed = wr.load(with_defaults()), {"x": X, "w": floats(3, 3)}
    model.save(tmp_path / "model.onnx")
    for each in (model, wr.load(tmp_path / "model.onnx"), pickle.loads(pickle.dumps(model))):
        session = wr.InferenceSession(each)
        assert [x.name for x in session.get_overridable_initializers()] == ["w", "shape"]
        assert session.run(None, feed)[0].tolist() == each(**feed).tolist() == [[6, 12]]
    compiled = wr.compile(lambda x, w: (model(x=x, w=w), model(x=x)))
    assert [y.tolist() for y in compiled(**feed)] == [[[6, 12]], [[2, 4]]]


def test_a_dummy_cache_need_not_agree_with_the_other_inputs(device):
    nodes = [branch("cached", node("Concat", "past x", "a", axis=1), node("Neg", "x", "b"))]
    declared = {"x": (np.float32, ("batch", 3)), "past": (np.float32, ("batch", "length"))}
    proto = build(nodes, {**declared, "cached": np.array(True)})
    with wr.Worker(wr.load(proto), device=device) as worker:
        for cached, past in ((False, noise(1, 0)), (False, noise(1, 1)), (True, noise(2, 4))):
            inputs = {"x": noise(2, 3), "past": past, "cached": np.array(cached)}
            assert_same(worker.run(inputs)["y"], oracle(proto, inputs)[0])


def test_the_result_of_a_call_shows_the_outputs_plain_name():
    model = wr.load(build([node("Neg", "x", "y")], {"x": np.ones(2, np.float32)}))
    assert repr(model([1.0, 2.0])) == "Tensor('y' float32[2], gpu)"
