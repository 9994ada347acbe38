"""Every way to run a model is the storage's layer loop, over plans that copy nothing."""

import asyncio
import dataclasses
import threading
from collections.abc import Mapping

import numpy as np
import pytest
from conftest import open_device
from graphs import assert_same, build, node, noise, oracle
from ops.control.test_control_flow import recurrence, sign_branch
from samples import MINILM, lookup, mlp, mlp_output, mlp_proto, sentences

import wgpu_runtime as wr
from wgpu_runtime.gpu import Copy, Gpu
from wgpu_runtime.memory import allocation_of
from wgpu_runtime.ops import Call
from wgpu_runtime.runtime import latest_run

X = noise(50, 32)


class Watcher(wr.ModelStorage):
    def __init__(self):
        super().__init__()
        self.seen = []

    def execute(self, layer):
        super().execute(layer)
        self.seen.append(layer)


@pytest.fixture
def moved(monkeypatch):
    """The sizes of all uploads, and of all copies between buffers."""
    sizes, push, write = [], Gpu.push, Gpu.write

    def watched_push(gpu, commands, *more):
        sizes.extend(x.source.nbytes for x in commands if isinstance(x, Copy))
        push(gpu, commands, *more)

    def watched_write(gpu, place, data, *more):
        sizes.append(data.size)
        write(gpu, place, data, *more)

    monkeypatch.setattr(Gpu, "push", watched_push)
    monkeypatch.setattr(Gpu, "write", watched_write)
    return sizes


RUNS = {
    "run": lambda worker: worker.run(X),
    "run_async": lambda worker: asyncio.run(worker.run_async(X)),
    "stream": lambda worker: list(worker.stream([X])),
    "execute": lambda worker: worker.execute(X),
    "steps": lambda worker: list(worker.steps(X)),
    "trace": lambda worker: worker.trace(X),
}


@pytest.mark.parametrize("way", RUNS)
def test_a_subclass_sees_every_layer_of_every_run(device, way):
    with wr.Worker(mlp(), device=device, storage=(storage := Watcher())) as worker:
        assert worker.storage is storage
        for _ in range(3):
            RUNS[way](worker)
        assert storage.seen == list(storage.layers) * 3
        assert_same(worker.peek_output().numpy(), mlp_output(X))


@pytest.mark.parametrize("backend", ["gpu", "cpu"])
def test_a_subclass_may_read_and_replace_tensors(software_device, backend):
    class Ablation(wr.ModelStorage):
        def execute(self, layer):
            super().execute(layer)
            if layer.outputs == ("soft",):
                sums.append(self.get_tensor("soft").numpy().sum(axis=1))
                self.store(layer, wr.tensor(0 * X, software_device))

    options, sums = {"backend": backend, "device": software_device, "optimize": False}, []
    with wr.Worker(mlp(), storage=Ablation(), **options) as worker:
        for _ in range(2):
            assert_same(worker.run(X)["y"], X)
    np.testing.assert_allclose(sums, np.ones((2, len(X))), atol=1e-5)


def test_a_bad_storage_is_refused_and_its_worker_still_works(software_device):
    with wr.Worker(mlp(), device=software_device, storage=(taken := Watcher())) as worker:
        with wr.ModelStorage() as disposed:
            pass
        for storage in (taken, disposed, Watcher, "storage"):
            with pytest.raises(wr.InputError, match="storage"):
                wr.Worker(lookup(), storage=storage)
        with pytest.raises(wr.InputError, match="allocator"):
            wr.Worker(mlp(), storage=Watcher(), allocator=wr.TensorAllocator(software_device))
        elsewhere = wr.ModelStorage(wr.TensorAllocator(open_device()))
        with pytest.raises(wr.InputError, match="device"):
            wr.Worker(mlp(), storage=elsewhere, device=software_device)
        assert_same(worker.run(X)["y"], mlp_output(X))


@pytest.mark.parametrize(
    "source, inputs",
    [
        (mlp_proto(), {"x": X}),
        (MINILM, sentences(1, 32)),
        (sign_branch(), {"x": noise(3)}),
    ],
    ids=["mlp", "minilm", "branch"],
)
def test_steps_and_a_subclass_take_the_memory_of_run(fresh_device, source, inputs):
    model, found = wr.load(source), []
    for storage, by_steps in ((None, False), (None, True), (Watcher(), False)):
        with wr.Worker(model, device=fresh_device, storage=storage) as worker:
            list(worker.steps(inputs)) if by_steps else worker.run(inputs)
            found.append((worker.stats.activation_bytes, worker.stats.dispatches))
    assert found[0] == found[1] == found[2]


def test_a_plan_is_frozen_plain_data(software_device):
    def leaves(value):
        if dataclasses.is_dataclass(value):
            assert value.__dataclass_params__.frozen, value
            value = tuple(vars(value).values())
        if isinstance(value, Mapping):
            with pytest.raises(TypeError):
                value[0] = 0
            value = tuple(value.items())
        if not isinstance(value, tuple | frozenset):
            return {type(value).__module__.partition(".")[0], type(value).__name__}
        return set().union(*map(leaves, value))

    with wr.Worker(mlp(), device=software_device) as worker, wr.tensor(X, software_device) as x:
        worker.execute(x)
        (bound,) = latest_run(worker.storage).prepared.plans.plans.values()
    kinds = leaves(bound.plan)
    assert "bytes" in kinds
    assert not kinds & {"wgpu", "Tensor", "Allocation", "Buffer", "list", "set", "method"}


def test_tensors_go_in_and_out_without_a_copy(fresh_device, moved):
    x, y = wr.tensor(X, fresh_device), wr.empty(X.shape, device=fresh_device)
    with wr.Worker(mlp(), device=fresh_device) as worker:
        worker.run(X)
        dispatches, before = worker.stats.dispatches, fresh_device._gpu.dispatches
        moved.clear()
        worker.execute(x)
        place, taken = allocation_of(worker.peek_output()).range, worker.take_output()
        worker.set_output("y", y)
        worker.execute(taken)
        assert worker.peek_output() is y and allocation_of(taken).range == place
        assert not moved and fresh_device._gpu.dispatches - before == 2 * dispatches
    assert_same(taken.numpy(), mlp_output(X))
    assert_same(y.numpy(), mlp_output(mlp_output(X)))


@pytest.mark.parametrize("backend", ["gpu", "cpu"])
@pytest.mark.parametrize("storage", [wr.ModelStorage, Watcher])
def test_set_output_may_be_an_input_and_takes_views_and_constants(device, backend, storage):
    nodes = [
        node("MatMul", "x x", "y"),
        node("Transpose", "x", "t"),
        node("Identity", "y", "z"),
        node("Identity", "w", "c"),
    ]
    proto = build(nodes, {"x": (first := noise(5, 5))}, "y t z c", {"w": noise(5, 5, seed=1)})
    tensors = {name: wr.tensor(first, device) for name in "ytzc"}
    with wr.Worker(wr.load(proto), backend=backend, device=device, storage=storage()) as worker:
        for name, tensor in tensors.items():
            worker.set_output(name, tensor)
        for source in "ytzy":
            expected = oracle(proto, {"x": tensors[source].numpy().copy()})
            worker.execute(tensors[source])
            for tensor, values in zip(tensors.values(), expected, strict=True):
                assert_same(tensor.numpy(), values)
        worker.set_output("y", None)
        worker.execute(first)
        assert_same(tensors["y"].numpy(), expected[0])
        assert_same(worker.peek_output("y").numpy(), first @ first)
    for tensor in tensors.values():
        tensor.dispose()


def test_a_bad_output_is_refused_and_the_worker_still_works(fresh_device):
    good, gone = (wr.zeros(X.shape, device=fresh_device) for _ in "ab")
    gone.dispose()
    with wr.Worker(mlp(), device=fresh_device) as worker:
        for name, tensor, cause in (
            ("z", good, "no output"),
            ("y", X, "Tensor"),
            ("y", wr.zeros(X.shape, wr.int32, device=fresh_device), "cannot hold"),
            ("y", wr.zeros((50, 31), device=fresh_device), "cannot hold"),
            ("y", wr.zeros(X.shape, device=open_device()), "device"),
        ):
            with pytest.raises(wr.InputError, match=cause):
                worker.set_output(name, tensor)
        with pytest.raises(wr.TensorDisposedError):
            worker.set_output("y", gone)
        worker.set_output("y", good)
        with pytest.raises(wr.InputError, match=r"float32\[7, 32\] in this run"):
            worker.execute(X[:7])
        assert not good.numpy().any()
        worker.execute(X)
    assert_same(good.numpy(), mlp_output(X))


def test_a_loop_body_and_an_array_function_are_recorded_once(fresh_device, monkeypatch):
    recorded, run = [], Call.__call__
    monkeypatch.setattr(Call, "__call__", lambda *a: recorded.append(a) or run(*a))
    with wr.Worker(wr.load(recurrence(scan_output=False)), device=fresh_device) as worker:
        worker.run({"n": 3, "x": noise(2, 32)})
        x = wr.tanh(wr.tensor(noise(3, 77), fresh_device))
        assert recorded
        recorded.clear()
        worker.run({"n": 40, "x": noise(2, 32)})
        wr.tanh(x)
    assert not recorded


def test_a_call_that_is_cancelled_while_it_waits_never_runs(software_device):
    entered, go_on = threading.Event(), threading.Event()

    class Gate(Watcher):
        def execute(self, layer):
            entered.set()
            go_on.wait()
            super().execute(layer)

    async def main(worker):
        calls = [asyncio.create_task(worker.run_async(X)) for _ in range(20)]
        await asyncio.to_thread(entered.wait)
        for call in calls[1:]:
            call.cancel()
        go_on.set()
        return await calls[0], await worker.run_async(X)

    with wr.Worker(mlp(), device=software_device, storage=Gate()) as worker:
        for result in asyncio.run(main(worker)):
            assert_same(result["y"], mlp_output(X))
        assert len(worker.storage.seen) == 2 * len(worker.storage.layers)
