import os
import re

import pytest
from platforms import linux_only
from processes import NO_ADAPTER, ROOT

from wgpu_runtime.gpu.adapters import list_adapters


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs pytest in a process of its own, with this plugin alone."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)

    def run(source, *options):
        pytester.makepyfile(test_it=source)
        return pytester.runpytest_subprocess("-p", "wgpu_runtime.pytest_plugin", "-rfE", *options)

    return run


def test_it_imports_nothing_heavy_until_it_is_used(run):
    source = """
        import sys

        def test_light():
            assert not {"numpy", "onnx", "wgpu", "jinja2"} & sys.modules.keys()
    """
    run(source, "--wgpu-adapter=software", "--wgpu-limits=baseline").assert_outcomes(passed=1)


def test_its_device_is_the_default_and_ignores_tuning(run, monkeypatch, tmp_path):
    monkeypatch.setenv("WGPU_RUNTIME_CACHE", str(tmp_path))
    source = """
        import pytest
        import wgpu_runtime as wr

        tuning = wr.Device()._gpu.target.tuning
        tuning.choices["problem"] = "variant"
        tuning.save()
        ordinary = wr.default_device()
        assert ordinary._gpu.target.tuning.choices

        @pytest.fixture(scope="class")
        def shared(wgpu_device):
            return wr.tensor([1.0, 2.0])

        def test_default(wgpu_device):
            assert wr.default_device() is wgpu_device is not ordinary
            assert not wgpu_device._gpu.target.tuning.choices

        def test_failing(wgpu_device):
            assert False

        def test_restored():
            assert wr.default_device() is ordinary

        class TestShared:
            @pytest.mark.parametrize("again", range(2))
            def test_it(self, shared, again):
                assert [each.shape for each in wr.default_device().live_tensors()] == [(2,)]
                assert ordinary.live_tensors() == []
    """
    run(source).assert_outcomes(passed=4, failed=1)


def test_options_win_over_the_environment_and_reach_the_default_device(run, monkeypatch):
    last = list_adapters()[-1]
    monkeypatch.setenv("WGPU_RUNTIME_ADAPTER", "no such adapter")
    source = f"""
        import wgpu_runtime as wr

        def check(device):
            assert device.summary == {last.summary!r} and "baseline" in repr(device)

        def test_fixture(wgpu_device):
            check(wgpu_device)

        def test_default():
            check(wr.default_device())
    """
    options = "--wgpu-adapter", str(last.index), "--wgpu-limits", "baseline"
    run(source, *options).assert_outcomes(passed=2)
    assert run(source, "--wgpu-limits=high").ret == pytest.ExitCode.USAGE_ERROR


@linux_only
def test_without_an_adapter_tests_fail_and_say_what_to_install(run, monkeypatch):
    for name, value in NO_ADAPTER.items():
        monkeypatch.setenv(name, value)
    source = """
        def test_device(wgpu_device): pass
        def test_leaks(no_tensor_leaks): pass
        def test_neither(): pass
    """
    result = run(source)
    result.assert_outcomes(passed=1, errors=2)
    result.stdout.fnmatch_lines(["wgpu_device: No WebGPU adapter*mesa-vulkan-drivers*"])


LEAKS = """
import unittest

import numpy as np
import pytest
import samples
import wgpu_runtime as wr

pytestmark = pytest.mark.usefixtures("no_tensor_leaks")
KEPT = [wr.tensor([0.0])]
X = np.ones((1, samples.WIDTH), np.float32)

@pytest.fixture(scope="module")
def worker(wgpu_device):
    return wr.Worker(samples.mlp())

@pytest.fixture(scope="module")
def shared():
    return wr.tensor([1.0])

@pytest.fixture(scope="module")
def late():
    return wr.tensor([1.0])

@pytest.fixture
def box():
    return [wr.tensor([1.0])]

@pytest.fixture
def careless():
    KEPT.append(wr.tensor([1.0]))  # leak

@pytest.fixture
def tidy():
    yield
    KEPT.pop()

def test_leaks_in_a_loop():
    for _ in range(3):
        KEPT.append(wr.tensor(np.zeros(256, np.float32)))  # leak

def test_earlier_leaks_are_not_this_ones(): pass

def test_locals_and_cycles_die():
    cycle = [wr.tensor([1.0])]
    cycle.append(cycle)
    with pytest.raises(wr.InputError) as caught:
        cycle[0].shallow_reshape(5)

def test_disposed():
    with wr.tensor([1.0]) as tensor:
        KEPT.append(tensor)

def test_fixtures_own_theirs(request, shared, box):
    box.append(wr.tensor([1.0]))
    request.getfixturevalue("late")

def test_teardown_cleans_up(tidy, monkeypatch):
    KEPT.append(wr.tensor([1.0]))
    monkeypatch.setattr(samples, "WIDTH", wr.tensor([1.0]))

def test_a_worker_owns_peeked_outputs(worker):
    worker.execute(X)
    worker.peek_output()
    worker.take_output()

def test_a_run_keeps_no_input(worker):
    worker.run(wr.tensor(X))

def test_leaks_a_taken_output(worker):
    worker.execute(X)
    KEPT.append(worker.take_output())  # leak

def test_leaks_through_a_fixture(careless): pass

def test_leaks_on_another_device():
    KEPT.append(wr.tensor([1.0], wr.Device()))  # leak

def test_leaks_as_many_as_it_frees():
    KEPT[0] = None
    KEPT[0] = wr.tensor([0.0])  # leak

def test_fails():
    tensor = wr.tensor([1.0])
    assert False

def test_after_a_failure(): pass

def test_skips():
    tensor = wr.tensor([1.0])
    pytest.skip()

@pytest.mark.xfail
def test_is_expected_to_fail():
    tensor = wr.tensor([1.0])
    assert False

class TestMethod:
    def test_self_dies(self):
        self.tensor = wr.tensor([1.0])

class TestUnit(unittest.TestCase):
    def test_self_dies(self):
        self.tensor = wr.tensor([1.0])
"""


def test_leaks_are_blamed_on_their_lines_and_nothing_else_is(run, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    result = run(LEAKS)
    output = result.stdout.str()
    assert re.findall(r"^ERROR \S+::(\w+)", output, re.M) == re.findall(r"test_leaks\w+", LEAKS)
    result.assert_outcomes(passed=15, failed=1, errors=5, skipped=1, xfailed=1)
    lines = enumerate(LEAKS.strip().splitlines(), 1)
    expected = {str(number) for number, line in lines if line.endswith("# leak")}
    assert set(re.findall(r"made at \S*test_it.py:(\d+)", output)) == expected
    result.stdout.fnmatch_lines(
        ["The test leaked 3 tensors (3* KiB):", "*and 2 tensors*", "*KEPT*"]
    )


def test_the_documented_example_passes(run):
    (example,) = re.findall(
        r"```py\n(.*?)```", (ROOT / "docs/testing.md").read_text("utf-8"), re.DOTALL
    )
    run(example, "-o", "usefixtures=no_tensor_leaks").assert_outcomes(passed=1)
