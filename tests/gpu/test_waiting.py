"""Nothing can interrupt wgpu's own wait, so it is only for work that is known to end soon."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
from graphs import assert_same, floats

import wgpu_runtime as wr
from wgpu_runtime.gpu import Gpu, native, queue


@pytest.fixture
def blocks(fresh_device, monkeypatch):
    """Reads a result back, and tells whether that blocked. The first polls find nothing."""
    fresh_device._gpu._queue._submits_wait = True
    x, real_poll, real_wait = wr.tensor(floats(1, 2), fresh_device), native.poll, native.wait

    def read():
        waits, sleeps = [], []
        with monkeypatch.context() as patch:
            patch.setattr(native, "poll", lambda device: (waits or sleeps) and real_poll(device))
            patch.setattr(native, "wait", lambda device: waits.append(real_wait(device)))
            patch.setattr("time.sleep", sleeps.append)
            assert_same((x + x).numpy(), floats(2, 4))
        return bool(waits)

    return read


def test_the_main_thread_blocks_for_short_work(blocks):
    assert blocks()
    with ThreadPoolExecutor() as threads:
        assert not threads.submit(blocks).result()


def test_long_work_is_polled_for(blocks, monkeypatch):
    monkeypatch.setattr(queue, "MAX_WORK", 1)
    assert not blocks()


def test_work_is_polled_for_where_batches_can_pile_up(blocks, fresh_device):
    fresh_device._gpu._queue._submits_wait = False
    assert not blocks()


def test_work_is_polled_for_once_the_user_can_submit(blocks, fresh_device):
    assert fresh_device.wgpu_device is not None
    assert not blocks()


def test_work_is_polled_for_once_a_users_kernel_has_run(blocks, fresh_device):
    kernel = wr.kernel("""
        @group(0) @binding(0) var<storage, read_write> y: array<f32>;
        @compute @workgroup_size(1) fn main() { y[0] = 1.0; }""")
    kernel(y=wr.tensor(floats(0), fresh_device), threads=1)
    assert not blocks()


def test_only_lavapipe_is_taken_to_run_one_batch_at_a_time(fresh_device):
    """SwiftShader's submits return at once, so long work may lie behind a short batch."""
    gpu = fresh_device._gpu
    for name, waits in (("llvmpipe (LLVM 15.0.6, 256 bits)", True), ("SwiftShader Device", False)):
        adapter = dataclasses.replace(gpu.adapter, summary=name, kind="software", backend="Vulkan")
        assert Gpu(adapter, gpu.adapter.handle.request_device_sync())._queue._submits_wait is waits
