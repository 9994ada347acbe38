import concurrent.futures
import gc
import json
import pickle
import queue
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import assert_same, build, declare, node, noise
from huggingface_hub import hf_hub_download
from onnx import helper
from platforms import linux_only
from processes import NO_ADAPTER, script
from samples import WIDTH, mlp, mlp_output, mlp_proto

import wgpu_runtime as wr
from wgpu_runtime.ort.metadata import describe_output

WEBGPU, CPU = "WebGpuExecutionProvider", "CPUExecutionProvider"
X = noise(3, WIDTH)
MLP = mlp_proto().SerializeToString()

pytestmark = pytest.mark.usefixtures("no_tensor_leaks")

EMBED = """
import numpy as np
import onnxruntime as ort

options = ort.SessionOptions()
options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
options.intra_op_num_threads = 1
options.add_session_config_entry("session.intra_op.allow_spinning", "0")
providers = ["CPUExecutionProvider"]
if ort.get_device() == "GPU" and "CUDAExecutionProvider" in ort.get_available_providers():
    providers.insert(0, "CUDAExecutionProvider")
session = ort.InferenceSession(path, sess_options=options, providers=providers)

ids = np.array([[101, 7592, 2088, 102, 0, 0], [101, 1037, 4937, 2938, 2091, 102]])
encoded = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
feeds = {arg.name: encoded[arg.name] for arg in session.get_inputs()}
names = [session.get_outputs()[0].name]
(hidden,) = session.run(output_names=names, input_feed=feeds, run_options=ort.RunOptions())
embeddings = (hidden * encoded["attention_mask"][..., None].astype(np.float32)).sum(1)
embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
"""


def both(proto):
    return [each.InferenceSession(proto.SerializeToString()) for each in (wr, onnxruntime)]


def described(session):
    arguments = session.get_inputs(), session.get_outputs()
    return [[(arg.name, arg.shape, arg.type) for arg in each] for each in arguments]


def test_one_script_gives_the_same_embeddings_under_both_imports():
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    theirs, ours = {"path": path}, {"path": path}
    exec(EMBED, theirs)
    exec(EMBED.replace("import onnxruntime as", "import wgpu_runtime as"), ours)
    assert_same(ours["embeddings"], theirs["embeddings"], 1e-4)
    assert described(ours["session"]) == described(theirs["session"])
    assert ours["session"].get_providers() == [WEBGPU]


ROWS = {"x": (np.float32, (None, 3))}
GRAPHS = {
    "open dimensions": build(
        [node("Relu", "x", "y"), node("Shape", "x", "z")],
        {"x": (np.float32, (None, 3, -1))},
        "y z",
    ),
    "unknown rank": build([node("Relu", "x", "y")], {"x": (np.float32, None)}),
    "scalar": build([node("Not", "x", "y")], {"x": (bool, ())}),
    "shape from data": build([node("NonZero", "x", "y")], ROWS),
    "containers": build(
        [node("SequenceConstruct", "x", "y"), node("Optional", "x", "z")], ROWS, "y z"
    ),
    "weight as input": build(
        [node("Add", "x w", "y")], {**ROWS, "w": noise(3)}, constants={"w": noise(3)}
    ),
    **{
        kind: build([node("Identity", "x", "y")], {"x": (kind, (2,))})
        for kind in ("float16", "float64", "uint8", "int64", "object", "bfloat16", "float8_e5m2")
    },
}


@pytest.mark.parametrize("name", GRAPHS)
def test_inputs_and_outputs_are_described_as_onnx_runtime_does(name, quiet_fallback):
    ours, theirs = both(GRAPHS[name])
    assert described(ours) == described(theirs)


@pytest.mark.parametrize("shape", [("b", "c"), (None, None), (5, 3), (1, 4), None, (3,)], ids=str)
def test_a_declared_output_shape_is_completed_as_onnx_runtime_does(shape):
    proto = build([node("Relu", "x", "y")], ROWS)
    proto.graph.output[0].CopyFrom(declare("y", (np.float32, shape)))
    ours, theirs = both(proto)
    assert described(ours) == described(theirs)


def test_a_classifiers_maps_are_described_as_onnx_runtime_does():
    proto = build(
        [node("ZipMap", "x", "y", domain="ai.onnx.ml", classlabels_int64s=[4, 5, 6])], ROWS
    )
    model = wr.load(proto)
    (theirs,) = onnxruntime.InferenceSession(proto.SerializeToString()).get_outputs()
    ours = describe_output(model, model.outputs[0])
    assert (ours.type, ours.shape) == (theirs.type, theirs.shape)


@pytest.mark.parametrize("filled", [False, True])
def test_metadata(filled):
    proto = mlp_proto()
    if filled:
        proto.producer_name, proto.domain, proto.model_version = "maker", "org.example", 3
        proto.doc_string, proto.graph.doc_string = "A model.", "Its graph."
        helper.set_model_props(proto, {"names": "{0: 'cat'}", "stride": "32"})
    ours, theirs = (session.get_modelmeta() for session in both(proto))
    fields = [name for name in dir(theirs) if not name.startswith("_")]
    assert vars(ours) == {name: getattr(theirs, name) for name in fields}


def test_it_takes_a_path_bytes_or_a_model(tmp_path):
    onnx.save(mlp_proto(), tmp_path / "m.onnx", save_as_external_data=True)
    for source in (tmp_path / "m.onnx", str(tmp_path / "m.onnx"), MLP, mlp()):
        (y,) = wr.InferenceSession(path_or_bytes=source).run(None, {"x": X})
        assert_same(y, mlp_output(X))


@pytest.mark.parametrize("names", [None, [], ["z"], ["z", "y"], ("y", "z", "y")], ids=str)
def test_outputs_come_in_the_order_asked_for(names):
    proto = build([node("Relu", "x", "y"), node("Neg", "x", "z")], ROWS, "y z")
    feeds = {"x": noise(2, 3).tolist(), "unused": None}
    ours, theirs = (session.run(names, feeds) for session in both(proto))
    assert type(ours) is list and ours[0].flags.writeable
    np.testing.assert_array_equal(ours, theirs, strict=True)


def test_dimensions_of_one_name_may_differ(wgpu_device):
    nodes = [node("Concat", "x past", "all", axis=0), node("MatMul", "all w", "y")]
    named = np.float32, ("length", 3)
    proto = build(nodes, {"x": named, "past": named}, constants={"w": noise(3, 2048)})
    ours, theirs = both(proto)
    weight_bytes = wgpu_device.stats.weight_bytes
    for rows in (2, 5, 2):
        feeds = {"x": noise(2, 3), "past": noise(rows, 3)}
        assert_same(ours.run(None, feeds)[0], theirs.run(None, feeds)[0])
    assert wgpu_device.stats.weight_bytes <= weight_bytes


def test_threads_share_a_session():
    session, inputs = wr.InferenceSession(MLP), [noise(3, WIDTH, seed=n) for n in range(8)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for x, (y,) in zip(
            inputs, pool.map(lambda x: session.run(None, {"x": x}), inputs), strict=True
        ):
            assert_same(y, mlp_output(x))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("providers", [None, [CPU], [("CUDAExecutionProvider", {}), CPU]], ids=str)
def test_any_providers_run_on_the_device_and_say_so(wgpu_device, providers):
    session = wr.InferenceSession(MLP, None, providers)
    session.set_providers([CPU], [{"arena_extend_strategy": "kSameAsRequested", "device_id": 0}])
    session.disable_fallback()
    before = wgpu_device.stats.dispatches
    session.run(None, {"x": X})
    assert wgpu_device.stats.dispatches > before and wgpu_device.summary in repr(session)
    assert session.get_providers() == [WEBGPU] and session.get_provider_options() == {WEBGPU: {}}
    assert wr.get_available_providers() == [WEBGPU, CPU]
    assert wr.get_device() == ("CPU" if "(CPU)" in wgpu_device.summary else "GPU")


def test_provider_options_are_not_dropped_in_silence():
    for arguments in ([[("CUDAExecutionProvider", {"device_id": 1})]], [[CPU], [{"device_id": 1}]]):
        with pytest.warns(UserWarning, match="'device_id' have no effect"):
            wr.InferenceSession(MLP, None, *arguments)


def test_layers_on_the_host_are_reported_or_refused():
    nodes = [node("StringConcat", "x x", "y")]
    content = build(nodes, {"x": (object, ("n",))}).SerializeToString()
    with pytest.warns(UserWarning, match="on the host"):
        session = wr.InferenceSession(content)
    assert session.get_providers() == [WEBGPU, CPU]
    assert session.run(None, {"x": np.array(["a", "bc"])})[0].tolist() == ["aa", "bcbc"]
    options = wr.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with pytest.raises(wr.UnsupportedError, match="StringConcat"):
        wr.InferenceSession(content, options)


@linux_only
def test_without_an_adapter_it_says_that_it_is_on_the_cpu():
    source = """
        import numpy as np, samples, wgpu_runtime as ort
        assert ort.get_available_providers() == ["CPUExecutionProvider"]
        assert ort.get_device() == "CPU"
        session, y = ort.InferenceSession(samples.lookup()), np.zeros(1, np.float32)
        assert session.get_providers() == ["CPUExecutionProvider"]
        binding = session.io_binding()
        binding.bind_cpu_input("ids", np.array([2]))
        binding.bind_output("y", "cpu", 0, np.float32, [1], y.ctypes.data)
        session.run_with_iobinding(binding)
        assert y.tolist() == [60]
    """
    assert "No WebGPU adapter" in script(source, **NO_ADAPTER).stderr


@pytest.mark.parametrize("kind", ["SessionOptions", "RunOptions"])
def test_options_have_onnx_runtimes_defaults(kind):
    ours, theirs = getattr(wr, kind)(), getattr(onnxruntime, kind)()
    for name in ours.__slots__:
        if not name.startswith("_"):
            value, expected = getattr(ours, name), getattr(theirs, name)
            assert value == getattr(expected, "value", expected)
    with pytest.raises(AttributeError):
        ours.log_severity = 3


@pytest.mark.parametrize("module", [wr, onnxruntime], ids=["ours", "theirs"])
def test_options_of_either_package_are_honoured(module, wgpu_device, recwarn):
    dispatches = []
    for level in ("ORT_ENABLE_BASIC", "ORT_DISABLE_ALL"):
        options, run_options = module.SessionOptions(), module.RunOptions()
        options.graph_optimization_level = getattr(module.GraphOptimizationLevel, level)
        session = wr.InferenceSession(MLP, options)
        before = wgpu_device.stats.dispatches
        assert_same(session.run(None, {"x": X}, run_options)[0], mlp_output(X))
        dispatches.append(wgpu_device.stats.dispatches - before)
    assert dispatches[0] < dispatches[1] and session.get_session_options() is options
    assert any("does not show" in str(each.message) for each in recwarn) == (module is onnxruntime)
    run_options.terminate = True
    with pytest.raises(wr.InputError, match="terminate"):
        session.run(None, {"x": X}, run_options)
    options.optimized_model_filepath = "fast.onnx"
    with pytest.raises(wr.UnsupportedError, match="optimized_model_filepath"):
        wr.InferenceSession(MLP, options)


def profiled(tmp_path):
    options = wr.SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "p"))
    return wr.InferenceSession(MLP, options)


def test_a_profile_has_each_run_and_each_layers_time(tmp_path):
    session, layers = profiled(tmp_path), wr.Worker(mlp()).trace({"x": X}).layers
    assert_same(session.run(None, {"x": X})[0], mlp_output(X))
    session.run_with_ort_values(None, {"x": wr.OrtValue.ortvalue_from_numpy(X)})
    assert 0 < session.get_profiling_start_time_ns() < time.time_ns()
    path = Path(session.end_profiling())
    session.run(None, {"x": X})
    assert session.end_profiling() == wr.InferenceSession(MLP).end_profiling() == ""
    assert list(tmp_path.iterdir()) == [path] and path.match("p_*.json")
    events = json.loads(path.read_text())
    spans = [event["name"] for event in events if event["cat"] == "Session"]
    assert spans == ["session_initialization", "model_run", "model_run"]
    nodes = [event for event in events if event["cat"] == "Node"]
    timed = [(f"{x.name}_kernel_time", x.op_type) for x in layers if x.seconds is not None]
    assert [(x["name"], x["args"]["op_name"]) for x in nodes] == 2 * timed
    assert not timed or sum(x["dur"] for x in nodes) > 0


def test_a_profile_that_is_not_ended_is_written_with_the_sessions_end(tmp_path):
    profiled(tmp_path).run(None, {"x": X})
    gc.collect()
    (path,) = tmp_path.iterdir()
    assert "model_run" in path.read_text()


def test_run_async_calls_back_with_outputs_or_an_error():
    session, calls = wr.InferenceSession(MLP), queue.Queue()

    def callback(*arguments):
        calls.put((threading.current_thread(), *arguments))

    session.run_async(["y"], {"x": X}, callback, "mine")
    thread, (y,), user_data, error = calls.get(timeout=60)
    assert_same(y, mlp_output(X))
    assert (user_data, error) == ("mine", "") and thread is not threading.current_thread()
    session.run_async(None, {"x": X[:, :5]}, callback, None)
    _, outputs, _, error = calls.get(timeout=60)
    assert outputs == [] and "has shape (3, 5)" in error
    with pytest.raises(ValueError, match="'x' is missing"):
        session.run_async(None, {}, callback, None)


class Picklable(wr.InferenceSession):
    """As insightface's subclass."""

    def __init__(self, path, **options):
        super().__init__(path, **options)
        self._model = self._lock = self._options = "its own"

    def __getstate__(self):
        return self._model_path

    def __setstate__(self, path):
        self.__init__(path, an_argument_of_the_package=1)


def test_a_subclass_has_the_private_members_that_packages_use(tmp_path):
    onnx.save(mlp_proto(), tmp_path / "m.onnx")
    session = pickle.loads(pickle.dumps(Picklable(tmp_path / "m.onnx")))
    assert_same(session.run(None, {"x": X})[0], mlp_output(X))
    assert (session._model_path, session._model_bytes) == (str(tmp_path / "m.onnx"), None)
    assert (session._providers, session._provider_options) == ([WEBGPU], {WEBGPU: {}})
    session.get_inputs()[0].shape[0] = "None"
    assert session._inputs_meta[0].shape == session.get_inputs()[0].shape == ["rows", WIDTH]


@pytest.mark.parametrize("by, key", [("name", "rows"), ("denotation", "DATA_BATCH")])
def test_a_dimension_override_fixes_the_shape(by, key):
    proto, sessions = mlp_proto(), []
    proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    for module in (wr, onnxruntime):
        options = module.SessionOptions()
        getattr(options, f"add_free_dimension_override_by_{by}")(key, 3)
        sessions.append(module.InferenceSession(proto.SerializeToString(), options))
    assert described(sessions[0]) == described(sessions[1])
    assert_same(sessions[0].run(None, {"x": X})[0], mlp_output(X))
    with pytest.raises(wr.InputError, match="shape"):
        sessions[0].run(None, {"x": X[:2]})


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda: wr.SessionOptions().add_initializer("w1", X), "cannot be replaced"),
        (lambda: wr.SessionOptions().register_custom_ops_library("ops.so"), "register_op"),
        (lambda: wr.SessionOptions().add_session_config_entry("session.new", "1"), "session.new"),
        (lambda: wr.RunOptions().add_run_config_entry("new", "1"), "not supported"),
        (lambda: wr.RunOptions().get_run_config_entry("gpu_graph_id"), "no config entry"),
        (lambda: wr.InferenceSession(MLP, read_config_from_model=True), "read_config"),
        (lambda: wr.InferenceSession(MLP, [CPU]), "must be a SessionOptions"),
        (lambda: wr.InferenceSession(MLP, wr.SessionOptions(graph_optimization_level=7)), "level"),
        (lambda: wr.InferenceSession(MLP, providers=CPU), "list of names"),
        (lambda: wr.InferenceSession(MLP, providers=[3]), "must be a name"),
        (lambda: wr.InferenceSession(MLP, None, [CPU], [{}, {}]), "a dict for each"),
        (lambda: wr.InferenceSession(MLP).get_tuning_results(), "Session.get_tuning_results"),
        (lambda: wr.RunOptions().add_active_adapter(None), "add_active_adapter"),
        (lambda: wr.InferenceSession(MLP).run("y", {"x": X}), "list or None"),
        (lambda: wr.InferenceSession(MLP).run(["z"], {"x": X}), "'z'"),
        (lambda: wr.InferenceSession(MLP).run(None, X), "dict by input name"),
        (lambda: wr.InferenceSession(MLP).run(None, {}), "'x' is missing"),
        (lambda: wr.InferenceSession(MLP).run(None, {"x": [[1], []]}), "not an array"),
        (lambda: wr.InferenceSession(MLP).run(None, {"x": X, "bias": X[0]}), "is a weight"),
        (lambda: wr.InferenceSession(MLP).run(None, {"x": X}, {}), "must be a RunOptions"),
    ],
)
def test_what_cannot_be_done_is_refused(attempt, message):
    with pytest.raises(wr.Error, match=message):
        attempt()
