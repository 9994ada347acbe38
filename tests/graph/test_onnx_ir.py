"""PyTorch is too heavy for these tests: benchmarks/pytorch.py checks what leads to an IR model."""

import numpy as np
import onnx
import onnx_ir
import pytest
from graphs import assert_same, noise
from samples import WIDTH, mlp_output, mlp_proto

import wgpu_runtime as wr

X = noise(3, WIDTH)


def test_a_model_keeps_its_nodes_metadata_and_not_its_memory(tmp_path):
    source = onnx_ir.from_proto(mlp_proto())
    source.graph.node("first").metadata_props["namespace"] = "net/first"
    bias = noise(64).copy()
    source.graph.initializers["bias"].const_value = onnx_ir.tensor(bias)
    model = wr.load(source)
    bias[:] = 0
    assert_same(wr.Worker(model).run(X)["y"], mlp_output(X))
    model.save(tmp_path / "m.onnx")
    (entry,) = onnx.load(tmp_path / "m.onnx").graph.node[0].metadata_props
    assert (entry.key, entry.value) == ("namespace", "net/first")


def test_external_data_is_read_and_stays_external_in_the_source(tmp_path):
    onnx.save(mlp_proto(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    source = onnx_ir.load(tmp_path / "m.onnx")
    assert_same(wr.InferenceSession(source).run(None, {"x": X})[0], mlp_output(X))
    assert isinstance(source.graph.initializers["w1"].const_value, onnx_ir.ExternalTensor)
    (tmp_path / "m.data").unlink()
    with pytest.raises(wr.ModelError, match=r"m\.data"):
        wr.load(onnx_ir.load(tmp_path / "m.onnx"))


def test_nodes_may_be_in_any_order():
    proto = mlp_proto()
    proto.graph.node.reverse()
    assert_same(wr.Worker(wr.load(onnx_ir.from_proto(proto))).run(X)["y"], mlp_output(X))


@pytest.mark.parametrize("source", [mlp_proto(), np.tanh], ids=["proto", "function"])
def test_examples_are_for_modules_alone(source):
    with pytest.raises(wr.InputError, match=r"for a torch\.nn\.Module"):
        wr.load(source, example_inputs=(X,))
