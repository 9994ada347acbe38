import sys
import threading

import pytest
from graphs import build, check, node, noise, run

import wgpu_runtime as wr
from wgpu_runtime.gpu import native, pipelines

X = {"x": noise(5, 8)}
NODES = [node("Softmax", "x", "a"), node("MatMul", "a w", "b"), node("ReduceMax", "b", "y")]
THREE_KERNELS = build(NODES, X, constants={"w": noise(8, 4)})


@pytest.fixture
def compilers(fresh_device, monkeypatch):
    """The thread of each compilation."""
    threads, create = [], native.create_finite_shader
    monkeypatch.setattr(fresh_device._gpu, "compiler_threads", 2)
    monkeypatch.setattr(
        native,
        "create_finite_shader",
        lambda *given: threads.append(threading.current_thread()) or create(*given),
    )
    return threads


def test_the_kernels_of_a_plan_are_each_compiled_once_by_other_threads(fresh_device, compilers):
    check(THREE_KERNELS, X, fresh_device)
    assert len(compilers) == 3 and threading.current_thread() not in compilers


def test_without_threads_they_are_compiled_in_turn(fresh_device, compilers, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    check(THREE_KERNELS, X, fresh_device)
    assert compilers == [threading.current_thread()] * 3


def test_a_kernel_that_fails_in_a_thread_is_named(fresh_device, compilers, monkeypatch):
    render = pipelines.render
    with monkeypatch.context() as patch, pytest.raises(wr.DeviceError, match="norm/softmax"):
        patch.setattr(pipelines, "render", lambda x, y: render(x, y) + "}" * ("soft" in x.template))
        run(THREE_KERNELS, X, fresh_device)
    check(THREE_KERNELS, X, fresh_device)


def test_immediates_and_uniform_buffers_take_turns_in_one_batch(fresh_device):
    """The strides of six operands of rank 8 are too many for immediates."""
    shapes = (2, 1) * 4, (1, 2) * 4, (2, 2, 1, 1) * 2, (2,) * 8, (1, 1, 2, 2) * 2, (2, 1, 1, 2) * 2
    inputs = {f"x{at}": noise(*shape, seed=at) for at, shape in enumerate(shapes)}
    nodes = [node("Softmax", "x3", "a"), node("Sum", "x0 x1 x2 a x4 x5", "b")]
    nodes += [node("Softmax", "b", "c"), node("Max", "x0 x1 x2 c x4 x5", "y")]
    check(build(nodes, inputs), inputs, fresh_device)
    made = fresh_device._gpu.pipelines.compiled.values()
    assert {x.layout.immediate_bytes for x in made} == {0, fresh_device._gpu.target.immediate_bytes}


@pytest.mark.skipif(sys.platform != "linux", reason="The limit is Linux's.")
def test_lavapipe_is_stopped_before_it_runs_out_of_mappings(fresh_device, monkeypatch, tmp_path):
    x, limit = wr.tensor([1.0, -2.0], fresh_device), tmp_path / "max_map_count"
    monkeypatch.setattr("wgpu_runtime.gpu.mappings.LIMIT", limit)
    monkeypatch.setattr("wgpu_runtime.gpu.mappings._unchecked", 0)
    monkeypatch.setattr(fresh_device._gpu.pipelines, "_is_llvmpipe", True)
    limit.write_text("2000\n")
    for _ in range(2):
        with pytest.raises(wr.OutOfMemoryError, match=r"of the 2,000 mappings.*vm\.max_map_count"):
            wr.negative(x)
    limit.write_text("65530\n")
    assert wr.negative(x).tolist() == [-1, 2]
