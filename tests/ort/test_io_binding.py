"""Most of these run the same steps on ONNX Runtime, which shows that they are its behaviour."""

import concurrent.futures

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import assert_same, build, node, noise
from samples import WIDTH, lookup, mlp_output, mlp_proto

import wgpu_runtime as wr

X = noise(3, WIDTH)
MLP = mlp_proto().SerializeToString()
ROWS = {"x": (np.float32, (None, 3))}
PAIR = build([node("Relu", "x", "y"), node("Neg", "x", "z")], ROWS, "y z").SerializeToString()

pytestmark = pytest.mark.usefixtures("no_tensor_leaks")
everywhere = pytest.mark.parametrize(
    "ort, place",
    [(onnxruntime, "cpu"), (wr, "cpu"), (wr, "webgpu"), (wr, "cuda")],
    ids=["theirs", "cpu", "webgpu", "cuda"],
)


@everywhere
def test_a_value_describes_itself_and_is_updated_in_place(ort, place):
    array = noise(2, 3).copy()
    value = ort.OrtValue.ortvalue_from_numpy(array, place, 0)
    assert (value.shape(), value.data_type(), value.element_type()) == ([2, 3], "tensor(float)", 1)
    assert value.is_tensor() and value.has_value() and not value.is_tensor_sequence()
    assert value.device_name() == ("cpu" if place == "cpu" else "webgpu")
    assert np.shares_memory(value.numpy(), array) == (place == "cpu")
    value.update_inplace(np.arange(6, dtype=np.float32))
    copy = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], onnx.TensorProto.FLOAT, place)
    copy.update_inplace(value)
    assert np.asarray(copy).tolist() == [[0, 1, 2], [3, 4, 5]] and copy.tensor_size_in_bytes() == 24
    assert ort.OrtValue.from_dlpack(copy).numpy().tolist() == [[0, 1, 2], [3, 4, 5]]


def test_bits_are_read_as_an_onnx_type():
    bits = np.array([0x3FC0], np.uint16)
    value = wr.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
    assert value.numpy().dtype == ml_dtypes.bfloat16 and value.numpy().tolist() == [1.5]


@everywhere
def test_outputs_come_in_the_order_of_binding_and_outlast_later_runs(ort, place):
    session, x = ort.InferenceSession(PAIR), noise(2, 3)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    for name in "zy":
        binding.bind_output(name, place)
    assert not binding.get_outputs()[0].has_value()
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [-x, np.maximum(x, 0)])
    z, _ = binding.get_outputs()
    binding.clear_binding_outputs()
    binding.bind_ortvalue_input("x", z)
    binding.bind_output("z", place)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal([z.numpy(), *binding.copy_outputs_to_cpu()], [-x, x])
    assert z.device_name() == ("cpu" if place == "cpu" else "webgpu")


@everywhere
@pytest.mark.parametrize("by_pointer", [False, True], ids=["value", "pointer"])
def test_each_run_reads_and_writes_the_bound_memory(ort, place, by_pointer):
    session = ort.InferenceSession(MLP)
    x, y = (ort.OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32, place) for _ in "xy")
    binding = session.io_binding()
    if by_pointer:
        binding.bind_input("x", x.device_name(), 0, np.float32, x.shape(), x.data_ptr())
        binding.bind_output("y", y.device_name(), 0, np.float32, y.shape(), y.data_ptr())
    else:
        binding.bind_ortvalue_input("x", x)
        binding.bind_ortvalue_output("y", y)
    for data in (X, 2 * X):
        x.update_inplace(data)
        session.run_with_iobinding(binding)
        assert_same(y.numpy(), mlp_output(data))
        assert_same(binding.get_outputs()[0].numpy(), mlp_output(data))
    assert_same(session.run(None, {"x": x})[0], mlp_output(2 * X))
    assert_same(y.numpy(), mlp_output(2 * X))


@everywhere
def test_a_pointer_may_stand_for_the_start_of_its_memory(ort, place):
    session = ort.InferenceSession(MLP)
    x, y = (ort.OrtValue.ortvalue_from_numpy(X.copy(), place) for _ in "xy")
    binding = session.io_binding()
    binding.bind_input("x", place, 0, np.float32, (2, WIDTH), x.data_ptr())
    binding.bind_output("y", place, 0, np.float32, (2, WIDTH), y.data_ptr())
    session.run_with_iobinding(binding)
    assert_same(y.numpy(), np.concatenate([mlp_output(X[:2]), X[2:]]))


@pytest.mark.parametrize("place", ["cpu", "webgpu"])
def test_an_output_that_is_fed_back_never_leaves_the_device(place):
    session, value = wr.InferenceSession(MLP), wr.OrtValue.ortvalue_from_numpy(X, "webgpu")
    binding = session.io_binding()
    binding.bind_output("y", place)
    with wr.record() as trace:
        for _ in range(3):
            binding.bind_ortvalue_input("x", value)
            session.run_with_iobinding(binding)
            (value,) = binding.get_outputs()
        result = value.numpy()
    assert [event.kind for event in trace.events].count("readback") == 1
    assert_same(result, mlp_output(mlp_output(mlp_output(X))))


def test_a_tensor_is_bound_where_it_lies_even_as_both_input_and_output():
    session, tensor = wr.InferenceSession(MLP), wr.tensor(X)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", wr.OrtValue(tensor))
    binding.bind_ortvalue_output("y", wr.OrtValue(tensor))
    for _ in range(2):
        session.run_with_iobinding(binding)
    assert_same(tensor.numpy(), mlp_output(mlp_output(X)))


@pytest.mark.parametrize("ort", [onnxruntime, wr], ids=["theirs", "ours"])
def test_bindings_of_one_session_know_nothing_of_each_other(ort):
    nodes = [node("Mul", "x w", "y")]
    ones = np.ones(3, np.float32)
    proto = build(nodes, {**ROWS, "w": ones}, constants={"w": ones})
    session, x = ort.InferenceSession(proto.SerializeToString()), noise(2, 3)
    for feeds, factor in (({"x": x, "w": 3 * ones}, 3), ({"x": x}, 1)):
        values = {name: ort.OrtValue.ortvalue_from_numpy(v) for name, v in feeds.items()}
        assert_same(session.run_with_ort_values(["y"], values)[0].numpy(), factor * x)


def test_threads_bind_one_session():
    session, inputs = wr.InferenceSession(MLP), [noise(3, WIDTH, seed=n) for n in range(12)]

    def run(x):
        session.run(None, {"x": X})
        return session.run_with_ort_values(None, {"x": wr.OrtValue(x)})[0].numpy()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_same(np.stack(list(pool.map(run, inputs))), np.stack(list(map(mlp_output, inputs))))


def test_what_no_tensor_can_hold_is_bound_too(quiet_fallback):
    nodes = [node("SequenceConstruct", "x x", "y"), node("Cast", "x", "z", to=8)]
    session = wr.InferenceSession(build(nodes, ROWS, "y z"))
    binding = session.io_binding()
    binding.bind_cpu_input("x", np.float32([[1.5, 2.5, 3.5]]))
    for name in "yz":
        binding.bind_output(name, "webgpu")
    session.run_with_iobinding(binding)
    (y, z), (items, texts) = binding.get_outputs(), binding.copy_outputs_to_cpu()
    assert y.is_tensor_sequence() and z.data_type() == "tensor(string)"
    assert len(items) == 2 and texts.tolist() == [["1.5", "2.5", "3.5"]]


def test_a_bad_index_is_reported_when_the_output_is_read():
    (y,) = wr.InferenceSession(lookup()).run_with_ort_values(None, {"ids": wr.OrtValue([7])})
    with pytest.raises(wr.InputError, match="embedding"):
        y.numpy()


def on(place, shape=X.shape, dtype=np.float32):
    return wr.OrtValue.ortvalue_from_shape_and_type(shape, dtype, place)


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda b: b.bind_cpu_input("z", X), "no input 'z'"),
        (lambda b: b.bind_output("x"), "no output 'x'"),
        (lambda b: b.bind_output("y", "tpu"), "device type"),
        (lambda b: b.bind_output("y", buffer_ptr=X.ctypes.data), "no shape"),
        (lambda b: b.bind_output("y", shape=[1], buffer_ptr=X.ctypes.data), "no element type"),
        (lambda b: b.bind_input("x", "cuda", 0, np.float32, X.shape, 4096), "cannot reach cuda"),
        (lambda b: b.bind_input("x", "cpu", 0, np.float32, X.shape, 0), "no float32 values"),
        (lambda b: b.bind_ortvalue_output("y", X), "OrtValue is needed"),
        (lambda b: b.bind_ortvalue_output("y", on("cpu", (WIDTH, 3))), "one that matches"),
        (lambda b: b.bind_ortvalue_output("y", on("cpu", dtype="f8")), "one that matches"),
        (lambda b: b.bind_ortvalue_output("y", on("webgpu", (2, WIDTH))), "one that matches"),
        (lambda b: b.clear_binding_inputs(), "'x' is missing"),
        (lambda b: b.clear_binding_outputs(), "No output is bound"),
        (lambda b: b.get_outputs()[0].numpy(), "holds no tensor"),
        (lambda b: on("webgpu").update_inplace(X[:1]), "type and size"),
        (lambda b: on("cpu").as_sparse_tensor(), "OrtValue.as_sparse_tensor"),
        (lambda b: wr.InferenceSession(MLP).run_with_iobinding(b), "no binding of this session"),
    ],
)
def test_a_wrong_binding_is_refused_and_the_session_goes_on(attempt, message):
    session = wr.InferenceSession(MLP)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    with pytest.raises(wr.Error, match=message):
        attempt(binding)
        session.run_with_iobinding(binding)
    assert_same(session.run_with_ort_values(None, {"x": wr.OrtValue(X)})[0].numpy(), mlp_output(X))
