import asyncio
import concurrent.futures
import gc
import time

import numpy as np
import pytest
from conftest import open_device
from graphs import assert_same, build, node, noise
from samples import WIDTH, mlp, mlp_output, slow

import wgpu_runtime as wr
from wgpu_runtime.gpu import native
from wgpu_runtime.memory import Pool, pool_of

X = noise(9, WIDTH)


def polled(tensor):
    while not tensor.prepare_cache_for_access(blocking=False):
        time.sleep(0.001)
    return tensor.to_readonly_array().reshape(tensor.shape)


def in_thread(work):
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        return threads.submit(work).result()


def in_loop(work):
    async def main():
        return work()

    return asyncio.run(main())


@pytest.mark.parametrize("place", [lambda work: work(), in_thread, in_loop])
def test_blocking_and_polled_readback_work_anywhere(place):
    worker = wr.Worker(mlp())
    assert_same(place(lambda: worker.run({"x": X})["y"]), mlp_output(X))
    for read in (wr.Tensor.numpy, polled):
        np.testing.assert_array_equal(place(lambda read=read: read(wr.tensor(X))), X)


@pytest.mark.parametrize("place", [lambda work: work(), in_thread])
@pytest.mark.parametrize("backend", ["gpu", "cpu"])
def test_overlapping_awaited_runs_each_get_their_own_result(place, backend):
    worker, inputs = wr.Worker(mlp(), backend=backend), [noise(9, WIDTH, seed=i) for i in range(4)]

    async def main():
        runs = asyncio.gather(*(worker.run_async({"x": x}) for x in inputs))
        return await runs, await wr.tensor(X).numpy_async()

    results, array = place(lambda: asyncio.run(main()))
    np.testing.assert_array_equal(array, X)
    for x, result in zip(inputs, results, strict=True):
        assert_same(result["y"], mlp_output(x))


def test_a_readback_has_the_values_as_of_its_request(software_device):
    worker = wr.Worker(mlp(), device=software_device)
    worker.execute({"x": X})
    awaited = worker.peek_output().numpy_async()
    worker.execute({"x": -X})
    watched = worker.peek_output()
    watched.data.schedule_async_download(watched.size)
    worker.execute({"x": 2 * X})
    worker.dispose()
    assert_same(asyncio.run(awaited), mlp_output(X))
    assert_same(polled(watched), mlp_output(-X))


def test_only_the_bytes_asked_for_are_copied(fresh_device, monkeypatch):
    data, mapped, real = wr.BufferTensorData(100_000, device=fresh_device), [], Pool.map
    monkeypatch.setattr(Pool, "map", lambda *given: mapped.append(given[2]) or real(*given))
    data.download(3)
    data.schedule_async_download(5)
    data.download(5)
    wr.Tensor(data, (2, 4)).numpy()
    assert mapped == [12, 20, 32]
    assert fresh_device.stats.cached_bytes < 1000


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_cancelled_and_abandoned_readbacks_leak_nothing(fresh_device):
    worker, x = wr.Worker(slow(), device=fresh_device), noise(64, 512)
    worker.run(x)
    fresh_device.trim()
    settled = fresh_device.stats.total_bytes

    async def main():
        worker.execute(x)
        tasks = [asyncio.ensure_future(worker.peek_output().numpy_async()) for _ in "ab"]
        tasks.append(asyncio.ensure_future(worker.run_async(x)))
        tasks[0].cancel()
        await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    asyncio.run(main())
    worker.execute(x)
    worker.peek_output().numpy_async()
    worker.take_output().prepare_cache_for_access(blocking=False)
    gc.collect()
    fresh_device.trim()
    assert fresh_device.stats.total_bytes == settled
    np.testing.assert_array_equal(worker.run(x)["h6"], x)


def test_other_tasks_go_on_while_a_run_is_awaited(monkeypatch):
    """The device is held back until the other task has had its turns, so no clock is needed."""
    worker, real_poll, turns = wr.Worker(mlp()), native.poll, []
    monkeypatch.setattr(native, "poll", lambda device: len(turns) >= 20 and real_poll(device))

    async def main():
        run = asyncio.ensure_future(worker.run_async({"x": X}))
        while not run.done():
            turns.append(await asyncio.sleep(0.001))
        return run.result()

    assert_same(asyncio.run(main())["y"], mlp_output(X))
    assert len(turns) >= 20


def test_polling_and_executing_do_not_wait_for_the_device(monkeypatch):
    worker = wr.Worker(mlp(), device=open_device())
    with monkeypatch.context() as patch:
        patch.setattr(native, "poll", lambda device: None)
        patch.setattr("wgpu_runtime.gpu.gpu.Gpu.wait", lambda *_: pytest.fail("It waited."))
        worker.execute({"x": X})
        output = worker.take_output()
        assert not output.prepare_cache_for_access(blocking=False)
    assert_same(polled(output), mlp_output(X))


@pytest.mark.parametrize("in_flight", [1, 2, 3])
def test_a_stream_submits_ahead_and_keeps_its_order(fresh_device, in_flight):
    worker, events, buffer = wr.Worker(mlp(), device=fresh_device), [], np.empty_like(X)

    def items():
        for index in range(30):
            buffer[:] = X + index
            yield {"x": buffer}

    for index, result in enumerate(worker.stream(items(), max_in_flight=in_flight)):
        events.append(fresh_device.stats.dispatches // worker.stats.dispatches)
        assert_same(result["y"], mlp_output(X + index), 1e-4)
    assert events == [min(index + in_flight, 30) for index in range(30)]
    assert worker.stats.buffers_created == 1 + in_flight


def test_a_stream_yields_what_was_under_way_before_it_raises():
    worker, results = wr.Worker(mlp()), []
    with pytest.raises(wr.InputError, match="has shape"):
        results.extend(worker.stream([X, X, X.T, X], max_in_flight=3))
    assert len(results) == 2
    with pytest.raises(wr.InputError, match="max_in_flight"):
        worker.stream([X], max_in_flight=0)


def test_an_awaited_run_takes_its_inputs_when_it_starts():
    worker, buffer = wr.Worker(mlp()), np.empty_like(X)

    async def main():
        runs = []
        with worker.storage.allocator._run_lock:  # No thread can submit meanwhile.
            for index in range(3):
                buffer[:] = X + index
                runs.append(asyncio.ensure_future(worker.run_async({"x": buffer})))
                await asyncio.sleep(0)
        return await asyncio.gather(*runs)

    for index, result in enumerate(asyncio.run(main())):
        assert_same(result["y"], mlp_output(X + index))


def test_a_readback_that_must_not_wait_never_submits_behind_running_work(monkeypatch):
    """On lavapipe such a submit would wait. The device is held back to keep the work running."""
    device = open_device()
    device._gpu._queue._submits_wait = True
    worker = wr.Worker(mlp(), device=device)
    with monkeypatch.context() as patch:
        patch.setattr(native, "poll", lambda device: None)
        worker.execute({"x": X})
        patch.setattr(device._gpu.handle.queue, "submit", lambda _: pytest.fail("It submitted."))
        output = worker.take_output()
        awaited = output.numpy_async()
        assert not output.prepare_cache_for_access(blocking=False)
    worker.run({"x": -X})
    assert_same(asyncio.run(awaited), mlp_output(X))
    assert_same(polled(output), mlp_output(X))


def test_many_outputs_share_staging_buffers_and_each_owns_its_bytes(device):
    sizes = [1, 0, 3, 17, 700_001, 5, 700_003, 2_000_000, *range(20)]
    inputs = {f"x{at}": noise(size, seed=at) > 0 for at, size in enumerate(sizes)}
    nodes = [node("Not", name, f"y{name}") for name in inputs]
    model = wr.load(build(nodes, inputs, " ".join(f"y{name}" for name in inputs)))
    with wr.Worker(model, device=device) as worker:
        outputs = worker.run(inputs)
        for name, x in inputs.items():
            np.testing.assert_array_equal(y := outputs[f"y{name}"], ~x)
            assert y.base.nbytes < x.nbytes + 4
        assert pool_of(worker.storage.allocator).buffers_created <= 5
