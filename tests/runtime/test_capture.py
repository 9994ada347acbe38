"""A `run` that repeats the one before it has the results and the effects of any other."""

import numpy as np
import pytest
from graphs import assert_same, build, node, noise
from samples import WIDTH, lookup, mlp, mlp_output

import wgpu_runtime as wr
from wgpu_runtime.gpu import native
from wgpu_runtime.runtime import latest_run

BATCHES = noise(6, 3, WIDTH)


def warmed(model, inputs, device):
    worker = wr.Worker(model, device=device)
    for _ in range(3):
        worker.run(inputs)
    return worker


@pytest.fixture
def worker(fresh_device):
    return warmed(mlp(), BATCHES[0], fresh_device)


def test_each_repeat_has_its_own_inputs_and_results(worker):
    run, stats = latest_run(worker.storage), worker.stats
    given = [*BATCHES, np.asfortranarray(BATCHES[1]), BATCHES[2][::-1]]
    results = [worker.run(x)["y"] for x in given] + [x["y"] for x in worker.stream(given, 3)]
    assert latest_run(worker.storage) is run
    assert_same(np.stack(results), np.stack([mlp_output(x) for x in given * 2]))
    assert_same(worker.peek_output().numpy(), results[-1])
    assert worker.stats.dispatches == stats.dispatches


def test_a_repeat_is_encoded_after_the_submit_before_it(worker, monkeypatch):
    calls = []
    for name in "submit", "command_buffer":
        real = getattr(native, name)
        monkeypatch.setattr(native, name, lambda *x, n=name, f=real: calls.append(n) or f(*x))
    worker.run(BATCHES[1])
    has_receipts = "Vulkan" not in latest_run(worker.storage).prepared.device.summary
    assert calls == ["submit", "command_buffer"][:: -1 if has_receipts else 1]


def hold_a_view(worker):
    view = worker.peek_output().reshape(-1)
    worker.storage.dispose_tensor(worker.peek_output())
    return view


@pytest.mark.parametrize("keep", [wr.Worker.take_output, hold_a_view])
def test_a_result_that_the_user_keeps_is_not_overwritten(worker, keep):
    kept = keep(worker)
    assert_same(worker.run(BATCHES[1])["y"], mlp_output(BATCHES[1]))
    assert_same(kept.numpy().reshape(3, -1), mlp_output(BATCHES[0]))


def test_what_lasts_one_execution_ends_at_the_next(worker):
    for borrow in worker.peek_output, lambda: worker.storage.allocate_tensor(4, "float32"):
        tensor = borrow()
        worker.run(BATCHES[1])
        with pytest.raises(wr.TensorDisposedError):
            tensor.numpy()


@pytest.mark.parametrize(
    "between",
    [
        lambda worker, device: worker.run(BATCHES[2, :2]),
        lambda worker, device: worker.run(BATCHES[2].astype(np.float64)),
        lambda worker, device: worker.execute(BATCHES[2]),
        lambda worker, device: worker.storage.allocator.reset(False),
        lambda worker, device: wr.tensor(BATCHES[2], device=device).sum().numpy(),
        lambda worker, device: wr.tensor(BATCHES[2], device=device) + 1,
        lambda worker, device: wr.tensor(BATCHES[2], device=device),
        lambda worker, device: device.trim(),
    ],
)
def test_other_work_may_come_between(worker, fresh_device, between):
    for x in BATCHES:
        between(worker, fresh_device)
        assert_same(worker.run(x)["y"], mlp_output(x))
        assert_same(worker.run(-x)["y"], mlp_output(-x))


def test_bad_inputs_are_refused_as_ever(worker):
    for inputs in {}, {"x": BATCHES[0], "z": BATCHES[0]}, BATCHES[0].T, BATCHES[0].view(np.int32):
        worker.run(BATCHES[0])
        with pytest.raises(wr.InputError):
            worker.run(inputs)


def test_a_fault_belongs_to_its_own_repeat(fresh_device):
    good = np.array([2, 0])
    worker = warmed(lookup(), good, fresh_device)
    right = worker.run(good)["y"]
    with pytest.raises(wr.InputError, match="out of"):
        worker.run(np.array([2, 1000]))
    assert_same(worker.run(good)["y"], right)


def test_values_that_the_host_reads_or_draws_are_not_captured(fresh_device):
    inputs = {"x": noise(12), "shape": np.array([3, 4])}
    model = wr.load(build([node("Reshape", "x shape", "r"), node("Neg", "r", "y")], inputs))
    result = warmed(model, inputs, fresh_device).run({**inputs, "shape": np.array([2, 6])})
    assert result["y"].shape == (2, 6)
    inputs = {"x": noise(12)}
    worker = warmed(
        wr.load(build([node("RandomUniformLike", "x", "y")], inputs)), inputs, fresh_device
    )
    assert not np.array_equal(worker.run(inputs)["y"], worker.run(inputs)["y"])


def test_a_recording_after_repeats_has_its_times(worker, fresh_device):
    has_times = "timestamp-query" in fresh_device._gpu.handle.features
    with wr.record() as trace:
        worker.run(BATCHES[0])
    layers = [x for x in trace.layers if x.dispatches]
    assert layers and all(bool(x.seconds) == has_times for x in layers)
