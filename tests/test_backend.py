"""`wgpu_runtime.backend`, as ONNX's own tools call it."""

import numpy as np
import pytest
from graphs import assert_same, build, floats, ints, node, noise

import wgpu_runtime as wr
from wgpu_runtime import backend

X = floats(1, -2)
MODEL = build([node("Relu", "x", "y"), node("Neg", "x", "z")], {"x": X}, "y z")


@pytest.mark.parametrize("inputs", [X, [X], {"x": X}])
def test_outputs_come_by_position_and_by_name(inputs):
    outputs = backend.prepare(MODEL, "CPU", rtol=1e-3, host_fallback=False).run(inputs)
    assert_same(outputs[0], floats(1, 0))
    assert_same(outputs["z"], -X)


def test_run_node():
    (y,) = backend.run_node(
        node("Softmax", "x", "y"), [np.zeros((1, 2, 2), "f4")], opset_version=12
    )
    assert (y == 0.25).all()
    (y,) = backend.run_node(node("SequenceAt", "s i", "y"), [[X, noise(3)], ints(1)[0]])
    assert_same(y, noise(3))


def test_what_it_cannot_do(software_device):
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA")
    assert backend.is_compatible(MODEL, software_device)
    assert not backend.is_compatible(build([node("Mystery", "x", "y")], {"x": X}))
    with pytest.raises(wr.InputError, match="2 inputs were given, but the model takes 1"):
        backend.run_model(MODEL, [X, X])
    with pytest.raises(wr.UnsupportedError, match="no device 'CUDA'"):
        backend.prepare(MODEL, "CUDA")
