import gc
import itertools
import random
import tracemalloc

import numpy as np
import onnx
import pytest
import wgpu
from graphs import assert_same, build, node, noise
from samples import WIDTH, lookup, mlp, mlp_output, mlp_proto

import wgpu_runtime as wr

X = noise(500, WIDTH)


def bytes_alive_in_wgpu():
    gc.collect()
    return wgpu.diagnostics.object_counts.get_dict()["Buffer"].get("resource_mem", 0)


def objects_made(device):
    caches = device._gpu.pipelines
    return device.stats.buffers_created, caches.bind_groups_created, caches.pipelines_created


def test_total_bytes_is_what_wgpu_really_holds(fresh_device):
    others = bytes_alive_in_wgpu() - fresh_device.stats.total_bytes
    worker = wr.Worker(mlp(), device=fresh_device)
    for rows in (3, 500, 40):
        worker.run({"x": X[:rows]})
        stats = worker.stats
        parts = stats.weight_bytes, stats.activation_bytes, stats.staging_bytes, stats.cached_bytes
        assert stats.total_bytes == sum(parts) == fresh_device.stats.total_bytes
        assert stats.total_bytes == bytes_alive_in_wgpu() - others <= stats.peak_bytes
    worker.dispose()
    assert fresh_device.stats.total_bytes == bytes_alive_in_wgpu() - others
    assert fresh_device.stats.total_bytes == fresh_device._gpu.uniforms.nbytes


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_second_run_makes_no_buffer_bind_group_or_pipeline(fresh_device, as_tensor):
    worker = wr.Worker(mlp(), device=fresh_device)
    x = wr.tensor(X, fresh_device) if as_tensor else X
    worker.run({"x": x})
    made = objects_made(fresh_device)
    worker.run({"x": x})
    assert objects_made(fresh_device) == made
    if not as_tensor:  # Another tensor is bound where it lies, which takes bind groups.
        worker.run({"x": X[:499]})
        assert objects_made(fresh_device) == made


def test_the_plan_is_what_a_worker_then_uses_and_needs_no_device(hardware_device):
    before = hardware_device.stats
    trace = wr.plan(mlp(), {"x": X.shape})
    assert hardware_device.stats == before
    worker = wr.Worker(mlp(), device=hardware_device)
    worker.run({"x": X})
    stats = worker.stats
    assert (trace.peak_bytes, trace.weight_bytes) == (stats.activation_bytes, stats.weight_bytes)
    assert sum(layer.dispatches for layer in trace.layers) == stats.dispatches
    # x, the hidden layer at twice the width, and the second product.
    assert trace.peak_bytes == max(trace.live_bytes) == 4 * X.nbytes
    assert [t.name for t in trace.alive_at(trace.peak_layer)] == ["hidden", "x", "back"]
    with pytest.raises(wr.InputError, match="open shape"):
        wr.plan(mlp(), {})


def test_elementwise_layers_work_in_place_and_views_take_no_room():
    kinds = ["Relu", "Softmax", "Transpose", "Exp", "Transpose", "Flatten", "Neg"]
    nodes = [node(kind, f"t{i}", f"t{i + 1}") for i, kind in enumerate(kinds)]
    assert wr.plan(wr.load(build(nodes, {"t0": X}, "t7"))).peak_bytes == X.nbytes


def test_layers_are_reordered_to_lower_the_peak():
    wide = [node("MatMul", f"x w{i}", f"wide{i}") for i in range(4)]
    narrow = [node("ReduceMax", f"wide{i} axes", f"narrow{i}") for i in range(4)]
    total = node("Sum", "narrow0 narrow1 narrow2 narrow3", "y")
    constants = {f"w{i}": noise(WIDTH, 1024, seed=i) for i in range(4)} | {"axes": [1]}
    proto = build([*wide, *narrow, total], {"x": X}, constants=constants)
    assert wr.plan(wr.load(proto)).peak_bytes < 1.1 * len(X) * 1024 * 4


def test_workers_of_one_model_share_one_upload(fresh_device):
    model = mlp()
    first, second = (wr.Worker(model, device=fresh_device) for _ in "ab")
    size = (2 * WIDTH * 64 + 64) * 4
    assert first.stats.weight_bytes == second.stats.weight_bytes == size
    assert fresh_device.stats.weight_bytes == size
    first.dispose()
    assert_same(second.run({"x": X})["y"], mlp_output(X))
    del second
    assert fresh_device.stats.total_bytes == fresh_device._gpu.uniforms.nbytes


def test_external_weights_are_read_and_uploaded_in_pieces(tmp_path, fresh_device, monkeypatch):
    table = noise(9000, 1024)
    proto = build(
        [node("Gather", "table ids", "y")], {"ids": np.zeros(2, "i8")}, constants={"table": table}
    )
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True)
    writes, queue = [], fresh_device._gpu._queue
    write = queue.write
    monkeypatch.setattr(queue, "write", lambda *args: (writes.append(args[2].size), write(*args)))
    tracemalloc.start()
    worker = wr.Worker(wr.load(tmp_path / "model.onnx"), device=fresh_device)
    _, host_peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert host_peak < table.nbytes / 4 and max(writes) < table.nbytes / 2
    np.testing.assert_array_equal(worker.run({"ids": [8999, 4500]})["y"], table[[8999, 4500]])


@pytest.mark.parametrize("shuffled", [False, True])
def test_memory_levels_off_over_hundreds_of_lengths(fresh_device, shuffled):
    def footprint(lengths):
        with wr.Worker(mlp(), device=fresh_device) as worker:
            for rows in lengths:
                worker.run({"x": X[:rows]})
            return worker.stats.peak_bytes - worker.stats.weight_bytes

    lengths = list(range(1, 501, 2))
    if shuffled:
        random.Random(0).shuffle(lengths)
    assert footprint(lengths) <= 2 * footprint([500])


def test_memory_shrinks_again_after_one_huge_run(fresh_device):
    worker = wr.Worker(mlp(), device=fresh_device)
    worker.run({"x": X})
    huge = worker.stats.activation_bytes
    for rows in itertools.islice(itertools.cycle([5, 6]), 40):
        assert_same(worker.run({"x": X[:rows]})["y"], mlp_output(X[:rows]))
    assert worker.stats.activation_bytes < huge / 20


def test_device_and_host_memory_stay_level_over_many_runs_and_workers(fresh_device):
    model, x = mlp(), X[:5]
    worker = wr.Worker(model, device=fresh_device)

    def churn():
        for _ in range(500):
            worker.run({"x": x})
            worker.execute({"x": x})
            worker.take_output()
        for _ in range(100):
            with wr.Worker(model, device=fresh_device) as other:
                other.run({"x": x})
        gc.collect()
        counts = {
            kind: row["count"] for kind, row in wgpu.diagnostics.object_counts.get_dict().items()
        }
        return fresh_device.stats.total_bytes, counts, len(gc.get_objects())

    churn()
    (device_before, *before, host_before), (device_after, *after, host_after) = churn(), churn()
    assert (device_before, before) == (device_after, after)
    assert host_after - host_before < 50


@pytest.mark.parametrize("fetch", ["peek_output", "take_output"])
def test_state_that_is_fed_back_never_leaves_the_device(fresh_device, monkeypatch, fetch):
    worker, expected = wr.Worker(mlp(), device=fresh_device), mlp_output(X)
    worker.execute({"x": X})
    with monkeypatch.context() as patch:
        patch.delattr("wgpu_runtime.memory.Pool.map")
        patch.delattr("wgpu_runtime.gpu.gpu.Gpu.write")
        for _ in range(20):
            worker.execute({"x": getattr(worker, fetch)()})
            expected = mlp_output(expected)
    assert_same(worker.peek_output().numpy(), expected, 1e-4)
    assert worker.stats.buffers_created <= 5


def test_a_run_over_budget_fails_alone(fresh_device):
    allocator = wr.TensorAllocator(fresh_device, budget_bytes=100_000)
    worker = wr.Worker(mlp(), allocator=allocator)
    for _ in range(2):
        # Its output must lie on the device as a whole.
        with pytest.raises(
            wr.OutOfMemoryError, match=r"at least 1\d\d,\d{3} bytes.*100,000.*layer"
        ):
            worker.execute({"x": np.tile(X, (2, 1))})
        assert_same(worker.run({"x": X[:5]})["y"], mlp_output(X[:5]))
    assert allocator.stats.peak_bytes <= 100_000
    allocator.reset(keep_cached_memory=False)
    assert_same(worker.run({"x": X[:5]})["y"], mlp_output(X[:5]))
    worker.dispose()
    assert allocator.stats.total_bytes == allocator.stats.cached_bytes
    with pytest.raises(wr.OutOfMemoryError, match="at least"):
        wr.Worker(mlp(), device=fresh_device, budget_bytes=1000).run({"x": X})
    assert fresh_device.stats.weight_bytes == 0


@pytest.mark.parametrize("make", [lambda: (wr.load(mlp_proto()), X), lambda: (lookup(), [1, 2])])
def test_a_failed_allocation_at_any_point_leaks_nothing(fresh_device, monkeypatch, make):
    model, x = make()
    expected = wr.Worker(model, backend="cpu").run(x)["y"]
    handle, idle = fresh_device._gpu.handle, fresh_device.stats.total_bytes
    create = handle.create_buffer

    def use(worker):
        worker.execute(x)
        assert_same(worker.take_output().numpy(), expected)
        assert_same(worker.run(x)["y"], expected)

    for allowed in itertools.count():
        calls, worker = itertools.count(), None

        def failing(calls=calls, allowed=allowed, **options):
            if next(calls) >= allowed:
                raise wgpu.GPUOutOfMemoryError("injected")
            return create(**options)

        monkeypatch.setattr(handle, "create_buffer", failing)
        try:
            use(worker := wr.Worker(model, device=fresh_device))
            break
        except wr.OutOfMemoryError as error:
            assert "injected" in str(error)
        monkeypatch.undo()
        if worker is not None:
            use(worker)
            worker.dispose()
        gc.collect()
        assert fresh_device.stats.total_bytes == idle
    assert allowed >= 5


def test_a_tensor_that_no_buffer_holds_is_named(hardware_device):
    shape = np.array([1 << 15, 1 << 15])
    proto = build([node("Expand", "x shape", "huge")], {"x": noise(1)}, "huge", {"shape": shape})
    with pytest.raises(wr.OutOfMemoryError, match=r"'huge'.*4,294,967,296.*268,435,456"):
        wr.Worker(wr.load(proto), device=hardware_device).run(noise(1))


@pytest.mark.parametrize("rows", [(1200, 1500, 1800, 1900, 2256), (1200, 2661, 1200, 530)])
def test_whatever_fits_a_budget_runs_whatever_ran_before(fresh_device, rows):
    nodes = [node("MatMul", "x w", "a"), node("Softmax", "a", "b"), node("MatMul", "b w", "c")]
    nodes += [node("Concat", "c a x", "d", axis=1), node("ReduceSum", "d", "y", keepdims=0)]
    model = wr.load(build(nodes, {"x": ("f4", ["n", 64])}, "y c", {"w": noise(64, 64)}))

    def budgeted():
        return wr.Worker(model, allocator=wr.TensorAllocator(fresh_device, 4 << 20))

    def outcome(worker, count):
        try:
            return worker.run(noise(count, 64))["c"].tobytes()
        except wr.OutOfMemoryError:
            return None

    worker = budgeted()
    outcomes = [outcome(worker, count) for count in rows]
    assert outcomes == [outcome(budgeted(), count) for count in rows]
    assert [count for count, found in zip(rows, outcomes, strict=True) if not found] in ([], [2661])
