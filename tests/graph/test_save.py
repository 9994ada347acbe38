import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import assert_same, build, node, noise, oracle
from onnx import numpy_helper
from platforms import pipe_at

import wgpu_runtime as wr
from wgpu_runtime.compiler.quantization.quantize import quantize
from wgpu_runtime.graph import writing

INPUTS = {"x": noise(2, 64)}


def affine(seed=0):
    nodes = [
        node("Add", "product bias", "y"),
        node("MatMul", "x w", "product"),
        node("Constant", "", "bias", value=numpy_helper.from_array(noise(48))),
    ]
    proto = build(nodes, INPUTS, "y", {"w": noise(64, 48, seed=seed)})
    proto.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, (2, 48)))
    onnx.helper.set_model_props(proto, {"labels": "cat, dog"})
    return proto


def result_of(path):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (y,) = onnxruntime.InferenceSession(path, options).run(None, INPUTS)
    assert_same(wr.Worker(wr.load(path), backend="cpu").run(INPUTS)["y"], y)
    return y


def test_a_saved_model_is_plain_onnx(tmp_path):
    wr.load(affine()).save(str(tmp_path / "m.onnx"))
    assert_same(result_of(tmp_path / "m.onnx"), oracle(affine(), INPUTS)[0])
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    assert onnx.load(tmp_path / "m.onnx").metadata_props[0].value == "cat, dog"


def test_large_weights_become_external_data(tmp_path, monkeypatch):
    path, model = tmp_path / "m.onnx", quantize(wr.load(affine()), "int4")
    model.save(path)
    expected = result_of(path)
    monkeypatch.setattr(writing, "MAX_INLINE_BYTES", 100)
    model.save(path)
    # Over its own files, whose data is mapped.
    wr.load(path).save(path)
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".data", ".onnx"]
    assert path.stat().st_size < 64 * 48 // 2
    np.testing.assert_array_equal(result_of(path), expected)


@pytest.mark.parametrize("limit", [100, writing.MAX_INLINE_BYTES])
def test_a_failed_save_leaves_the_old_model_whole(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(writing, "MAX_INLINE_BYTES", limit)
    path = tmp_path / "m.onnx"
    wr.load(affine()).save(path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    replace = type(path).replace

    def fail_on_the_model(draft, target):
        if target.suffix == ".onnx":
            raise OSError(28, "No space left on device")
        return replace(draft, target)

    monkeypatch.setattr(type(path), "replace", fail_on_the_model)
    with pytest.raises(wr.InputError, match="No space left"):
        wr.load(affine(seed=1)).save(path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_bad_paths(tmp_path):
    model = wr.load(affine())
    pipe = pipe_at(tmp_path / "pipe")
    for path in (tmp_path / "missing" / "m.onnx", tmp_path, pipe, tmp_path / "a\0", "", None):
        with pytest.raises(wr.InputError):
            model.save(path)
    assert set(tmp_path.iterdir()) <= {pipe} and pipe.exists() and not pipe.is_file()
