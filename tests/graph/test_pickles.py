import copy
import io
import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import assert_same, build, floats, node, noise
from onnx import numpy_helper
from processes import ROOT, script
from samples import WIDTH, mlp, mlp_output, mlp_proto

import wgpu_runtime as wr
from wgpu_runtime import errors
from wgpu_runtime.graph.model import model_data, settled

STORED = ROOT / "tests/released/odd_types.pickle"
X = noise(3, WIDTH)

pytestmark = pytest.mark.usefixtures("no_tensor_leaks")


def reopened(value, protocol=None):
    return pickle.loads(pickle.dumps(value, protocol))


def check(model):
    assert_same(wr.Worker(model).run(X)["y"], mlp_output(X))


def stored_proto():
    """What the stored pickle was made from. Never write that file again: users have such files."""
    nodes = [
        node("Constant", "", "two", value=numpy_helper.from_array(floats(2))),
        node("DequantizeLinear", "codes half", "offset"),
        node("Mul", "x two", "doubled", name="double"),
        node("Add", "doubled offset", "y"),
        node("Identity", "words", "labels"),
    ]
    constants = {
        "codes": np.array([-8, 0, 7], ml_dtypes.int4),
        "half": np.float32(0.5),
        "words": np.array(["a", "bé"], object),
    }
    return build(nodes, {"x": (np.float32, ("rows", 3))}, "y labels", constants)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_model_comes_back_the_same(protocol):
    model = mlp()
    twin = reopened(model, protocol)
    assert type(twin) is wr.Model and repr(twin) == repr(model)
    assert [repr(layer) for layer in twin.layers] == [repr(layer) for layer in model.layers]
    check(twin)


def test_a_stored_pickle_still_opens():
    model = pickle.loads(STORED.read_bytes())
    results = wr.Worker(model).run(floats(1, 2, 3)[None])
    assert results["y"].tolist() == [[-2, 4, 9.5]] and results["labels"].tolist() == ["a", "bé"]
    assert model.inputs[0].shape == ("rows", 3)
    assert [x.op_type for x in model.layers] == [x.op_type for x in stored_proto().graph.node]


def test_a_pickle_names_one_function_and_no_class():
    named = []

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.append((module, name))
            return super().find_class(module, name)

    Noting(io.BytesIO(pickle.dumps(wr.load(stored_proto())))).load()
    assert named == [("wgpu_runtime._pickles", "restore_model")]


@pytest.mark.parametrize("protocol", [4, 5])
def test_weights_of_every_type_and_shape_keep_their_bits(protocol):
    kinds = [onnx.helper.tensor_dtype_to_np_dtype(k) for k in onnx.helper.get_all_tensor_dtypes()]
    weights = {
        f"{kind}{shape}".replace(" ", ""): (np.arange(np.prod(shape)) % 2)
        .astype(kind)
        .reshape(shape)
        for kind in kinds
        for shape in ((), (0, 3), (3, 1500))
        if kind.kind != "O"
    }
    model = wr.load(build([node("Relu", "x", "y")], {"x": X}, constants=weights))
    twin = reopened(model, protocol)
    for name in weights:
        before, after = model_data(model).weights.array(name), model_data(twin).weights.array(name)
        assert (after.dtype, after.shape) == (before.dtype, before.shape)
        assert after.tobytes() == before.tobytes() and not after.flags.writeable


def test_it_opens_in_another_process_without_its_files(tmp_path):
    onnx.save(mlp_proto(), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    pickled = pickle.dumps(wr.load(tmp_path / "m.onnx"))
    for file in tmp_path.iterdir():
        file.unlink()
    (tmp_path / "pickle").write_bytes(pickled)
    script(f"""
        import pickle
        model = pickle.load(open({str(tmp_path / "pickle")!r}, "rb"))
        from graph import test_pickles
        test_pickles.check(model)
    """)


def test_out_of_band_weights_are_never_copied():
    model, buffers = mlp(), []
    pickled = pickle.dumps(model, 5, buffer_callback=buffers.append)
    assert len(buffers) == 2 and len(pickled) < 2000
    twin = pickle.loads(pickled, buffers=buffers)
    assert np.shares_memory(
        model_data(twin).weights.array("w1"), model_data(model).weights.array("w1")
    )
    check(twin)
    check(pickle.loads(pickled, buffers=[bytearray(buffer) for buffer in buffers]))


def test_more_weights_than_one_protobuf_holds(tmp_path):
    count, last = 280_000_000, floats(7)
    proto = build([node("Gather", "b index", "y")], {"index": (np.int64, ())})
    for name in "ab":
        with open(tmp_path / name, "wb") as file:  # Sparse, so it takes no room.
            file.seek(4 * (count - 1))
            file.write(last.tobytes())
        weight = proto.graph.initializer.add(name=name, dims=[count], data_type=1, data_location=1)
        weight.external_data.add(key="location", value=name)
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    buffers = []
    pickled = pickle.dumps(wr.load(tmp_path / "m.onnx"), 5, buffer_callback=buffers.append)
    assert sum(buffer.raw().nbytes for buffer in buffers) > 2**31
    twin = pickle.loads(pickled, buffers=buffers)
    assert wr.Worker(twin, backend="cpu").run(np.int64(-1))["y"] == 7


@pytest.mark.parametrize("dtype", ["float16", "int8", "int4"])
def test_a_quantised_model_stays_narrow(dtype):
    model = wr.quantize(mlp(), dtype)
    before, after = wr.Worker(model), wr.Worker(reopened(model))
    assert np.array_equal(after.run(X)["y"], before.run(X)["y"])
    assert after.stats.weight_bytes == before.stats.weight_bytes


def test_weights_that_were_taken_over_come_from_the_file_and_stay_freed(tmp_path):
    onnx.save(mlp_proto(), tmp_path / "m.onnx")
    model = wr.load(tmp_path / "m.onnx")
    wr.Worker(model, takeover_weights=True)
    check(reopened(model))
    (tmp_path / "m.onnx").unlink()
    with pytest.raises(wr.ModelError, match="takeover_weights"):
        pickle.dumps(model)


def test_an_unpickled_model_can_be_taken_over_once():
    model = reopened(mlp())
    assert_same(wr.Worker(model, takeover_weights=True).run(X)["y"], mlp_output(X))
    with pytest.raises(wr.ModelError, match="takeover_weights"):
        pickle.dumps(model)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_keeps_its_weights_when_the_original_loses_them(duplicate):
    model = mlp()
    twin = duplicate(model)
    wr.Worker(model, takeover_weights=True)
    check(twin)


def test_a_compiled_function_becomes_the_model_of_its_latest_call():
    model = mlp()
    function = wr.compile(lambda x: 2 * model(x) + 1)
    with pytest.raises(wr.InputError, match="no graph yet"):
        pickle.dumps(function)
    assert copy.deepcopy(function) is function
    function(wr.tensor(X))
    for twin in (reopened(function), copy.deepcopy(settled(function))):
        assert type(twin) is wr.Model
        assert_same(twin(X).numpy(), 2 * mlp_output(X) + 1)
    assert_same(wr.InferenceSession(function).run(None, {"x": X})[0], 2 * mlp_output(X) + 1)


def test_a_users_kernel_travels_with_its_function(tmp_path):
    double = wr.kernel("""
        @group(0) @binding(0) var<storage, read_write> x: array<f32>;
        @compute @workgroup_size(1) fn main(@builtin(global_invocation_id) id: vec3u) {
            x[id.x] *= 2.0;
        }""")

    def function(x):
        y = x + 1
        double(x=y, threads=y.size)
        return y

    (tmp_path / "pickle").write_bytes(pickle.dumps(wr.compile(function, floats(0, 0))))
    script(f"""
        import pickle
        model = pickle.load(open({str(tmp_path / "pickle")!r}, "rb"))
        assert model([1.0, 2.0]).numpy().tolist() == [4, 6]
    """)


def test_a_newer_or_damaged_pickle_says_so():
    restore, (version, state) = mlp().__reduce_ex__(4)
    with pytest.raises(wr.ModelError, match=r"version 2.*Upgrade"):
        restore(version + 1, {})
    for damage in ({"graph": b"\xff"}, {"weights": [("w1", 1, (5,), b"1234")]}, {"weights": []}):
        with pytest.raises(wr.ModelError):
            restore(version, state | damage)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_load_never_unpickles(protocol, monkeypatch):
    pickled = pickle.dumps(mlp(), protocol)
    monkeypatch.setattr("wgpu_runtime._pickles.restore_model", pytest.fail)
    with pytest.raises(wr.ModelError):
        wr.load(pickled)


def error_classes(base=errors.Error):
    return [base, *(found for kind in base.__subclasses__() for found in error_classes(kind))]


def test_errors_cross_processes():
    dir(wr)
    for kind in error_classes():
        error = kind("What went wrong.")
        error.add_note("Where.")
        twin = reopened(error)
        assert (type(twin), str(twin), twin.__notes__) == (kind, str(error), ["Where."])
    unknown = wr.load(build([node("Nothing", "x", "y", domain="nowhere")], {"x": X}))
    with pytest.raises(wr.UnsupportedError) as caught:
        wr.Worker(unknown)
    assert vars(reopened(caught.value)) == vars(caught.value)


@pytest.mark.parametrize(
    "make",
    [lambda: wr.Worker(mlp()), lambda: wr.InferenceSession(mlp()), wr.Device, lambda: wr.tensor(X)],
    ids=["Worker", "InferenceSession", "Device", "Tensor"],
)
def test_what_holds_gpu_memory_refuses(make):
    with pytest.raises(TypeError, match="cannot be pickled") as caught:
        pickle.dumps(make())
    assert isinstance(caught.value, wr.Error)
