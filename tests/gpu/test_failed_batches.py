"""Metal's faults, injected: work that fails in silence, and timestamps that stay zero."""

import asyncio
import dataclasses

import numpy as np
import pytest
from conftest import open_device
from graphs import assert_same, noise
from samples import WIDTH, mlp, mlp_output

import wgpu_runtime as wr
from wgpu_runtime.gpu import adapters, native

X = noise(3, WIDTH)


@pytest.fixture
def metal(monkeypatch):
    """A real device that the runtime takes for one over Metal."""
    describe = adapters._describe
    handle = open_device().wgpu_device
    monkeypatch.setattr(
        adapters, "_describe", lambda *x: dataclasses.replace(describe(*x), backend="Metal")
    )
    with wr.Device.from_wgpu(handle) as device:
        yield device


def lose(patch, part):
    """Until the patch is undone, that part of each batch has no effect."""
    if part == "pass":
        patch.setattr(native, "encode_pass", lambda encoder, dispatches, start, *timing: start)
    elif part == "uploads":
        patch.setattr(native, "write", lambda *arguments: None)
    else:
        for name in ("encode_copies", "encode_copy"):
            patch.setattr(native, name, lambda *arguments: None)


@pytest.mark.parametrize("part", ["pass", "uploads", "copies"])
@pytest.mark.parametrize("how", ["run", "run_async", "trace"])
def test_a_batch_that_failed_is_an_error_and_not_the_last_result(metal, monkeypatch, part, how):
    worker = wr.Worker(mlp(), device=metal)
    for _ in range(3):
        assert_same(worker.run(X)["y"], mlp_output(X))
    lose(monkeypatch, part)
    with pytest.raises(wr.DeviceError, match="a batch of work failed"):
        asyncio.run(worker.run_async(-X)) if how == "run_async" else getattr(worker, how)(-X)


def test_a_failure_shows_in_a_later_batch_and_spares_the_users_own_device(metal, monkeypatch):
    x, handle = wr.tensor(X, metal), metal.wgpu_device
    with monkeypatch.context() as patch:
        lose(patch, "pass")
        negated = -x
        metal._gpu.flush()
    for tensor in (negated, x):
        with pytest.raises(wr.DeviceError, match="a batch of work failed"):
            (tensor + 1).numpy()
    metal.dispose()
    assert_same((-wr.tensor(X, wr.Device.from_wgpu(handle))).numpy(), -X)


def test_a_batch_that_wgpu_refused_is_no_failure_of_the_next(metal, monkeypatch):
    x = wr.tensor(X, metal)
    (-x).numpy()

    def refuse(*arguments):
        raise native.WgpuError("refused")

    with monkeypatch.context() as patch, pytest.raises(wr.DeviceError, match="refused"):
        patch.setattr(native, "encode_copies", refuse)
        (-x).numpy()
    assert_same((-x).numpy(), -X)


def test_receipts_are_reused_when_nothing_is_read(metal):
    x, gpu = wr.tensor(X, metal), metal._gpu
    for _ in range(20):
        x += 1
        gpu.flush()
        signal = native.when_work_is_done(gpu.handle)
        while not signal.done:
            native.poll(gpu.handle)
    assert len(gpu._queue.receipts._awaited) + len(gpu._queue.receipts._idle) == 8


def test_traces_share_one_query_set_and_a_zero_stamp_is_unknown(fresh_device, monkeypatch):
    handle, made = fresh_device.wgpu_device, []
    if "timestamp-query" not in handle.features:
        pytest.skip("The adapter has no timestamps.")
    create = handle.create_query_set
    monkeypatch.setattr(handle, "create_query_set", lambda **x: made.append(x) or create(**x))
    worker = wr.Worker(mlp(), device=fresh_device)
    for _ in range(3):
        assert any(layer.seconds for layer in worker.trace(X).layers)
    assert len(made) == 1
    monkeypatch.setattr(native, "copy_mapped", lambda _, size, at=0: np.zeros(size, np.uint8))
    assert {x.seconds for x in worker.trace(X).layers if x.dispatches} == {None}
