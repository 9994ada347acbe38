import dataclasses
import os
import re
import warnings
from types import SimpleNamespace

import pytest
from conftest import open_device
from platforms import linux_only
from processes import NO_ADAPTER, python, script

import wgpu_runtime as wr
from wgpu_runtime.cli.devices import devices
from wgpu_runtime.gpu import adapters, opening
from wgpu_runtime.gpu.target import BASELINE_LIMITS


def test_adapters_are_chosen_by_index_or_by_part_of_their_summary():
    for adapter in adapters.list_adapters():
        for wanted in (adapter.index, str(adapter.index), adapter.summary.upper()):
            assert adapters.choose_adapter(wanted).summary == adapter.summary
    for wanted in ("no such thing", 77, "15", -1):
        with pytest.raises(wr.DeviceError, match=r"(?s)No adapter matches.*0: "):
            wr.Device(wanted)
    with pytest.raises(wr.InputError, match="baseline"):
        wr.Device(limits="low")


def test_the_best_kind_of_adapter_is_the_default(monkeypatch):
    kinds = [
        ("software", "Vulkan"),
        ("integrated", "Vulkan"),
        ("discrete", "OpenGL"),
        ("discrete", "Vulkan"),
    ]
    listed = [adapters.Adapter(i, f"card {i}", *kind, "", None) for i, kind in enumerate(kinds)]
    for count in range(1, 5):
        monkeypatch.setattr(adapters, "list_adapters", lambda count=count: listed[:count])
        assert adapters.choose_adapter(None).index == count - 1
        assert adapters.choose_adapter("software").index == 0


def test_an_adapter_that_does_not_open_is_passed_over_unless_it_was_named(monkeypatch, capsys):
    def refuse(**request):
        raise RuntimeError("Parent device\n  is lost")

    def unusable(index, kind, **limits):
        handle = SimpleNamespace(
            limits=BASELINE_LIMITS | limits, features=set(), request_device_sync=refuse
        )
        return adapters.Adapter(index, f"card {index}", kind, "Vulkan", "", handle)

    real = dataclasses.replace(open_device()._gpu.adapter, index=1, kind="software")
    no_compute = {"max-compute-invocations-per-workgroup": 0}
    listed = unusable(0, "integrated", **no_compute), real, unusable(2, "discrete")
    monkeypatch.setattr(adapters, "_enumerate", lambda: (os.getpid(), listed))
    monkeypatch.setattr(opening, "_warned_of", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [wr.Device().summary, wr.Device().summary] == [real.summary] * 2
    (message,) = (str(each.message) for each in caught)
    assert re.match("card 2 .*device is lost. card 0 .*per-workgroup at 0.* Using ", message)
    for name in (2, "card 2"):
        with pytest.raises(wr.DeviceError, match="card 2 could not be opened: Parent device"):
            wr.Device(name)
    devices()
    assert re.search(
        r"(?s)1\*.*0 does not open: it has.*2 does not open: Par", capsys.readouterr().out
    )
    listed = listed[::2]
    with pytest.raises(wr.DeviceError, match=r"card 2 .* card 0 "):
        wr.Device()


def test_baseline_has_the_default_limits_and_no_optional_feature():
    handle = open_device(limits="baseline")._gpu.handle
    assert not handle.features
    assert {name: handle.limits[name] for name in BASELINE_LIMITS} == BASELINE_LIMITS


def test_the_environment_sets_the_default_device_and_importing_opens_none():
    # Not just any adapter: one over an old OpenGL has no compute shaders.
    best = adapters.choose_adapter(None)
    last = [adapter for adapter in adapters.list_adapters() if adapter.kind == best.kind][-1]
    source = """
        import sys, wgpu_runtime as wr
        assert wr.memory.device._default is None
        assert not {"ipywidgets", "anywidget", "IPython", "huggingface_hub"} & set(sys.modules)
        print(wr.default_device(), wr.default_device() is wr.default_device())
    """
    result = script(source, WGPU_RUNTIME_ADAPTER=str(last.index), WGPU_RUNTIME_LIMITS="baseline")
    assert result.stdout == f"Device({last.summary!r}, limits='baseline') True\n"


@linux_only
def test_with_no_adapter_auto_warns_once_and_gpu_raises():
    source = """
        import warnings, pytest, samples, wgpu_runtime as wr
        from graphs import assert_same, noise
        x = noise(2, samples.WIDTH)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in "ab":
                assert_same(wr.Worker(samples.mlp()).run(x)["y"], samples.mlp_output(x))
        assert ["mesa-vulkan-drivers" in str(w.message) for w in caught] == [True]
        with pytest.raises(wr.DeviceError, match="mesa-vulkan-drivers"):
            wr.Worker(samples.mlp(), backend="gpu")
        print(wr.plan(samples.mlp(), {"x": x.shape}).peak_bytes)
    """
    assert script(source, **NO_ADAPTER).stdout == "1024\n"


@linux_only
def test_a_forked_child_is_told_to_use_spawn():
    source = """
        import os, wgpu_runtime as wr
        tensor = wr.tensor([1.0])
        if not os.fork():
            for use in (tensor.numpy, wr.Device, lambda: wr.tensor([2.0])):
                try:
                    use()
                except wr.DeviceError as error:
                    print("spawn" in str(error), flush=True)
            os._exit(0)
        os.wait()
        print(tensor.numpy())
    """
    assert script(source).stdout.split() == ["True", "True", "True", "[1.]"]


def test_exit_with_work_and_readbacks_pending_is_quiet():
    source = """
        import samples, wgpu_runtime as wr
        from graphs import noise
        worker = wr.Worker(samples.slow(128))
        worker.execute(noise(128, 128))
        output = worker.take_output()
        output.prepare_cache_for_access(blocking=False)
        unsubmitted = output[::2]
    """
    assert script(source).stderr == ""


@linux_only
def test_the_demo_says_so_when_it_has_no_adapter(tmp_path):
    result = python("-m", "wgpu_runtime", "demo", cwd=tmp_path, **NO_ADAPTER)
    assert result.returncode == 0 and "mesa-vulkan-drivers" in result.stderr
    assert "ran on the CPU backend" in result.stdout and "of 360" in result.stdout


@pytest.mark.parametrize(
    "name",
    [
        "void *",
        "char []",
        "uintptr_t",
        "uint32_t[1]",
        "WGPUChainedStruct * ",
        "WGPULimits *",
        "WGPUAdapter[]",
        "WGPUStringView",
    ],
)
def test_wgpus_type_names_are_found_without_the_parser(monkeypatch, name):
    from wgpu_runtime.gpu import native

    parsed = native._parse_type(name)
    monkeypatch.setattr(native, "_parse_type", None)
    assert native.ffi._parser.parse_type(name) == parsed
