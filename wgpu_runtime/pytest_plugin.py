"""The pytest plugin: `wgpu_device`, `no_tensor_leaks`, `--wgpu-adapter` and `--wgpu-limits`.

pytest loads it for every project in the environment, so it imports the runtime only when a test
asks for one of its fixtures.
"""

import contextlib
import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from wgpu_runtime.memory import Device, LeakWatch

_VARIABLES = {"wgpu_adapter": "WGPU_RUNTIME_ADAPTER", "wgpu_limits": "WGPU_RUNTIME_LIMITS"}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("wgpu-runtime")
    group.addoption(
        "--wgpu-adapter",
        metavar="ADAPTER",
        help='"software", an index from `wgpu-runtime devices`, or part of an adapter\'s summary.',
    )
    group.addoption(
        "--wgpu-limits",
        choices=["baseline"],
        help="Use WebGPU's default limits and no optional feature.",
    )


def pytest_configure(config: pytest.Config) -> None:
    # Through the environment they also reach the default device, and processes that tests start.
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    for option, variable in _VARIABLES.items():
        if value := config.getoption(option):
            patch.setenv(variable, value)
    config.stash[_RUN] = run = _Run()
    config.pluginmanager.register(run)


@pytest.fixture(scope="session")
def wgpu_device(pytestconfig: pytest.Config) -> "Device":
    """A Device that ignores the tuning cache, and is the default one in each test that asks for it.

    Where there is no adapter, the test fails.
    """
    return pytestconfig.stash[_RUN].open_device()


@pytest.fixture
def no_tensor_leaks(wgpu_device: "Device", pytestconfig: pytest.Config) -> None:
    """Fails a test whose GPU tensors outlive it and its fixtures, and names their lines."""
    pytestconfig.stash[_RUN].watch()


class _Run:
    """The state of one pytest run, and the hooks around each of its tests."""

    def __init__(self) -> None:
        # Read now, so that no test's changes to the environment choose the device of the others.
        self._arguments = [os.environ.get(variable) or None for variable in _VARIABLES.values()]
        self._device: Device | None = None
        self._until_teardown = contextlib.ExitStack()
        self._watch: LeakWatch | None = None
        self._passed = True

    def open_device(self) -> "Device":
        from wgpu_runtime.errors import Error
        from wgpu_runtime.memory import open_untuned

        try:
            self._device = self._device or open_untuned(*self._arguments)
        except Error as error:
            raise pytest.fail.Exception(f"wgpu_device: {error}", pytrace=False) from None
        self._make_default()
        return self._device

    def watch(self) -> None:
        from wgpu_runtime.memory import LeakWatch

        self._make_default()
        self._watch = self._watch or LeakWatch()

    def _make_default(self) -> None:
        if self._device is not None:
            from wgpu_runtime.memory import as_default

            self._until_teardown.enter_context(as_default(self._device))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        # Ahead of all fixtures, so that their order does not matter.
        self._passed = True
        names = getattr(item, "fixturenames", ())
        if "no_tensor_leaks" in names:
            self.watch()
        elif "wgpu_device" in names:
            self._make_default()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        is_shared = self._watch is not None and fixturedef.scope != "function"
        with self._watch.excusing() if self._watch and is_shared else contextlib.nullcontext():
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._passed &= report.passed
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        watch, self._watch = self._watch, None
        with self._until_teardown:
            yield
        # The traceback of a test that did not pass still holds its locals.
        if watch is not None and self._passed and watch.new_tensors():
            _drop_references(item)
            if report := watch.report():
                pytest.fail(report, pytrace=False)


_RUN = pytest.StashKey[_Run]()


def _drop_references(item: pytest.Item) -> None:
    """pytest itself still holds the finished fixtures' values, and a test method's `self`."""
    arguments = getattr(item, "funcargs", None) or {}
    for name, value in arguments.items():
        if not isinstance(value, pytest.FixtureRequest):
            arguments[name] = None
    getattr(getattr(item, "_instance", None), "__dict__", {}).clear()
