import os
import signal
import warnings
import zlib

import bind_groups
import hypothesis
import pytest

import wgpu_runtime as wr

# Or every process that imports onnxruntime, the tests' oracle, reports to its maker.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("EXAMPLES", "25")),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

#: The fuzzer needs POSIX's signals and limits.
collect_ignore = ["test_fuzz.py"] if os.name == "nt" else []


def pytest_collection_modifyitems(items):
    """With ONE_IN=N, only about each N-th test runs, and always the same ones."""
    step = int(os.environ.get("ONE_IN", "1"))
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % step == 0]


@pytest.fixture(scope="session", autouse=True)
def no_tuning_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WGPU_RUNTIME_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def watch_bind_groups():
    with pytest.MonkeyPatch.context() as patch:
        bind_groups.watch(patch)
        yield


@pytest.fixture(autouse=True)
def bind_groups_are_valid():
    yield
    found, bind_groups.violations[:] = bind_groups.violations.copy(), []
    assert not found


@pytest.fixture
def interruptible():
    """A process that was started in the background ignores Ctrl-C."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def open_device(adapter=None, limits=None, kernels=None, poison=None):
    """A device like the default one, but for what is given.

    The plugin has put --wgpu-adapter and --wgpu-limits into the environment.
    """
    with pytest.MonkeyPatch.context() as patch:
        if kernels:
            patch.setenv("WGPU_RUNTIME_KERNELS", kernels)
        if poison is not None:
            patch.setenv("WGPU_RUNTIME_POISON", str(int(poison)))
        adapter = adapter or os.environ.get("WGPU_RUNTIME_ADAPTER")
        return wr.Device(adapter, limits or os.environ.get("WGPU_RUNTIME_LIMITS"))


@pytest.fixture(scope="session")
def software_device():
    return open_device(kernels="software", poison=True)


@pytest.fixture(scope="session")
def hardware_device():
    return open_device(limits="baseline", kernels="hardware", poison=True)


@pytest.fixture(scope="session", params=["software", "hardware"])
def device(request):
    """Each set of kernels, with unused memory poisoned. The second has baseline limits."""
    return request.getfixturevalue(f"{request.param}_device")


@pytest.fixture(autouse=True)
def shared_devices_stay_clean(request):
    if "device" in request.fixturenames:
        request.getfixturevalue("no_tensor_leaks")


@pytest.fixture
def fresh_device():
    """A device whose statistics no other test has touched."""
    return open_device(poison=False)


@pytest.fixture
def quiet_fallback():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "These layers run on the host")
        yield
