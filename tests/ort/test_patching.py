import importlib
import sys
import types
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import assert_same, build, node, noise
from processes import script
from samples import WIDTH, lookup, mlp_output, mlp_proto

import wgpu_runtime as wr

X = noise(3, WIDTH)
MLP = mlp_proto().SerializeToString()
REAL_SESSION = onnxruntime.InferenceSession

pytestmark = pytest.mark.filterwarnings("ignore:The WebGPU adapter is a software one")


@pytest.fixture
def ort():
    with wr.patch_onnxruntime():
        yield importlib.import_module("onnxruntime")


def test_it_needs_no_real_package_and_says_once_where_it_runs(tmp_path):
    site = Path(onnxruntime.__file__).parents[1]
    for entry in site.iterdir():
        if not entry.name.startswith("onnxruntime"):
            (tmp_path / entry.name).symlink_to(entry)
    lookup().save(tmp_path / "m.onnx")
    source = """
        import importlib.metadata, importlib.util, os, sys
        import wgpu_runtime as wr

        sys.path[sys.path.index(os.environ["SITE"])] = os.environ["OTHERS"]
        assert importlib.util.find_spec("onnxruntime") is None

        wr.patch_onnxruntime()
        assert not wr.memory.device.open_devices
        import onnxruntime
        from onnxruntime.transformers.io_binding_helper import TypeHelper

        assert importlib.util.find_spec("onnxruntime")
        assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
        assert TypeHelper.ort_type_to_numpy_type("tensor(float)").__name__ == "float32"
        for _ in range(2):
            wr.patch_onnxruntime()
            session = onnxruntime.InferenceSession(os.environ["OTHERS"] + "/m.onnx")
            assert session.run(None, {"ids": [1]})[0] == 40
        print(wr.default_device().summary)
    """
    result = script(source, SITE=str(site), OTHERS=str(tmp_path))
    adapter = result.stdout.strip()
    assert result.stderr.count(adapter) == 1
    assert result.stderr.count("is a software one") == ("(CPU)" in adapter)


def test_modules_that_imported_the_real_one_switch_and_switch_back(monkeypatch):
    package = types.ModuleType("package")
    monkeypatch.setitem(sys.modules, "package", package)
    imports = """
import onnxruntime as ort
from onnxruntime import InferenceSession, InferenceSession as Reference
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
class SessionOptions: ...
"""
    exec(imports, vars(package))
    before, earlier = dict(vars(package)), REAL_SESSION(MLP)
    with pytest.raises(KeyError), wr.patch_onnxruntime():
        with wr.patch_onnxruntime():
            pass
        assert importlib.import_module("onnxruntime").InferenceSession is wr.InferenceSession
        assert package.ort.InferenceSession is package.InferenceSession is wr.InferenceSession
        assert package.InvalidArgument is wr.InputError
        assert package.ort.capi.onnxruntime_pybind11_state.InvalidArgument is wr.InputError
        assert package.Reference is REAL_SESSION
        assert package.SessionOptions is before["SessionOptions"]
        assert_same(earlier.run(None, {"x": X})[0], mlp_output(X))
        raise KeyError
    assert vars(package) == before and importlib.import_module("onnxruntime") is onnxruntime
    assert onnxruntime.InferenceSession is REAL_SESSION


def test_a_subclass_of_the_real_session_is_warned_of():
    class Early(REAL_SESSION): ...

    with pytest.warns(UserWarning, match="Early derives from the real"), wr.patch_onnxruntime():
        Early.__bases__ = REAL_SESSION.__bases__  # Or later tests would be warned too.


def test_each_name_is_one_of_onnx_runtimes():
    real = dict(vars(onnxruntime))
    errors = vars(onnxruntime.capi.onnxruntime_pybind11_state).items()
    errors = {name for name, x in errors if isinstance(x, type) and issubclass(x, Exception)}
    with wr.patch_onnxruntime():
        import onnxruntime as ort
        from onnxruntime.capi import _pybind_state, onnxruntime_pybind11_state

        for name, ours in vars(ort).items():
            if not name.startswith("_") and hasattr(real[name], "__members__"):
                theirs = {key: int(x) for key, x in real[name].__members__.items()}
                assert ours.__members__ == theirs
        for module in (_pybind_state, onnxruntime_pybind11_state):
            assert all(issubclass(getattr(module, name), wr.Error) for name in errors)


def test_faults_are_caught_by_the_classes_that_catch_them_in_onnx_runtime(tmp_path):
    def check():
        import onnxruntime as ort
        from onnxruntime.capi import onnxruntime_pybind11_state as errors

        with pytest.raises(errors.NoSuchFile):
            ort.InferenceSession(tmp_path / "missing.onnx")
        with pytest.raises(errors.InvalidProtobuf) as caught:
            ort.InferenceSession(b"not a model")
        assert not isinstance(caught.value, errors.NoSuchFile)
        with pytest.raises(errors.InvalidArgument):
            ort.InferenceSession(MLP).run(None, {"x": X[:, :5]})
        with pytest.raises(ValueError, match="missing"):
            ort.InferenceSession(MLP).run(None, {})

    check()
    with wr.patch_onnxruntime():
        check()


@pytest.mark.filterwarnings("error", "ignore:The WebGPU adapter is a software one")
def test_what_only_tunes_onnx_runtime_is_accepted(ort, wgpu_device):
    ort.disable_telemetry_events()
    ort.preload_dlls(cuda=True)
    ort.set_global_thread_pool_sizes(2, 1)
    kinds = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    ort.create_and_register_allocator(ort.OrtMemoryInfo("Cpu", *kinds), ort.OrtArenaCfg({}))
    options = ort.SessionOptions()
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.add_session_config_entry("session.use_env_allocators", "1")
    session = ort.InferenceSession(MLP, options, ["CPUExecutionProvider"])
    memory = ort.OrtMemoryInfo("WebGPU_Buffer", *kinds)
    x = ort.OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32, memory_info=memory)
    ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(X)], [x])
    before = wgpu_device.stats.dispatches
    assert_same(session.run(None, {"x": x})[0], mlp_output(X))
    assert wgpu_device.stats.dispatches > before and x.device_name() == "webgpu"
    assert ort.get_version_string() == ort.__version__ and "wgpu-runtime" in ort.get_build_info()


def test_a_seed_makes_new_sessions_repeat_their_random_numbers():
    model = build([node("RandomUniformLike", "x", "y")], {"x": X})

    def two_runs():
        session = wr.InferenceSession(model)
        return [session.run(None, {"x": X})[0].tobytes() for _ in range(2)]

    with wr.patch_onnxruntime():
        ort = importlib.import_module("onnxruntime")
        ort.set_seed(-1)
        other = two_runs()
        ort.set_seed(2**40 + 5)
        first = two_runs()
        assert two_runs() == first
    assert len({*first, *other, *two_runs()}) == 6


def test_what_is_lacking_is_named(ort):
    with pytest.raises(wr.UnsupportedError, match=r"onnxruntime\.LoraAdapter"):
        ort.LoraAdapter()
    with pytest.raises(ImportError, match="SparseTensor"):
        from onnxruntime import SparseTensor  # noqa: F401
    assert not hasattr(ort, "get_ep_devices")


def test_the_real_packages_tools_run_on_ours(ort, tmp_path, wgpu_device):
    from onnxruntime.quantization import create_calibrator

    onnx.save(mlp_proto(), tmp_path / "m.onnx")
    calibrator = create_calibrator(tmp_path / "m.onnx", [], str(tmp_path / "augmented.onnx"))
    batches, before = iter([{"x": X}]), wgpu_device.stats.dispatches
    calibrator.collect_data(types.SimpleNamespace(get_next=lambda: next(batches, None)))
    assert wgpu_device.stats.dispatches > before
    assert_same(calibrator.compute_data()["y"].highest, mlp_output(X).max(keepdims=True)[0])
