"""After a fault at any point, nothing has leaked and the next run is right."""

import asyncio
import concurrent.futures
import contextlib
import gc
import itertools
import signal
import sys

import numpy as np
import pytest
import wgpu
from conftest import open_device
from graphs import assert_same, build, node, noise
from isolation import isolated
from ops.control.test_control_flow import recurrence
from samples import WIDTH, lookup, mlp, mlp_output, slow

import wgpu_runtime as wr
from wgpu_runtime.gpu.lock import LOCK

X = noise(2, WIDTH)


def sparse():
    """A shape that depends on data, so a run has several segments."""
    nodes = [node("Relu", "x", "r"), node("NonZero", "r", "at"), node("Add", "at at", "y")]
    return wr.load(build(nodes, {"x": X}))


MODELS = {
    "plain": (mlp, X),
    "faults": (lookup, [2, 0]),
    "segments": (sparse, X),
    "loop": (lambda: wr.load(recurrence(scan_output=False)), {"n": np.array(2), "x": X}),
}


def every_kind_of_run(worker, inputs):
    results = [worker.run(inputs)["y"]]
    worker.execute(inputs)
    results.append(worker.take_output("y").numpy())
    for _ in worker.steps(inputs):
        pass
    return [*results, worker.peek_output("y").numpy()]


def scenario(name, device):
    """A function that makes some state on the device, and one that uses and checks it."""
    if name == "script":
        return lambda: wr.tensor(X, device), check_script
    make, inputs = MODELS[name]
    model = make()
    expected = wr.Worker(model, backend="cpu").run(inputs)["y"]

    def check(worker):
        for result in every_kind_of_run(worker, inputs):
            assert_same(result, expected)

    return lambda: wr.Worker(model, device=device), check


def script(xp, x):
    y = xp.concat([x @ x.T, xp.sort(x, axis=1)[:, ::2]], axis=1)
    y[1:] += xp.take(y, xp.argmax(x[:, :2], axis=1), axis=0)[1:]
    return xp.where(y > 0, y, xp.sum(y, axis=0))


def check_script(x, expected=X):
    assert_same(script(wr, x).numpy(), script(np, expected))


def settled_bytes(device):
    gc.collect()
    device.trim()
    return device.stats.total_bytes


@pytest.mark.parametrize("name", [*MODELS, "script"])
@pytest.mark.parametrize("lasting", [False, True], ids=["once", "from then on"])
def test_a_failed_allocation_at_each_point(fresh_device, monkeypatch, name, lasting):
    make, check = scenario(name, fresh_device)
    handle, idle = fresh_device.wgpu_device, fresh_device.stats.total_bytes
    create = handle.create_buffer
    for allowed in itertools.count():
        calls, state = [], None

        def failing(calls=calls, allowed=allowed, **options):
            calls.append(options)
            if len(calls) == allowed + 1 or (lasting and len(calls) > allowed):
                raise wgpu.GPUOutOfMemoryError("injected")
            return create(**options)

        with monkeypatch.context() as patch:
            patch.setattr(handle, "create_buffer", failing)
            try:
                check(state := make())
            except wr.OutOfMemoryError as error:
                assert "could not allocate" in str(error) and "injected" in str(error)
        if state is not None:
            check(state)
            state.dispose()
        assert settled_bytes(fresh_device) == idle
        if len(calls) <= allowed:
            break
    assert allowed >= 4


def with_ctrl_c_at(moment, make, check):
    """Python looks for signals as a function starts and as a C function returns."""
    events, state = itertools.count(), None

    def count(frame, event, argument):
        if event in ("call", "c_return") and next(events) == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    with contextlib.suppress(KeyboardInterrupt):
        try:
            sys.setprofile(count)
            check(state := make())
        finally:
            sys.setprofile(None)
        with LOCK:  # One that fell into a finalizer's work arrives here.
            pass
    return state, next(events)


def interrupt_everywhere(name, trials):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    report, dropped = sys.unraisablehook, []
    # Python itself drops an interrupt that lands in a finalizer, and that finalizer's work with it.
    sys.unraisablehook = lambda lost: (
        dropped.append(True) if lost.exc_type is KeyboardInterrupt else report(lost)
    )
    device = open_device(poison=False)
    make, check = scenario(name, device)
    idle = device.stats.total_bytes
    check(make())
    gc.freeze()  # So that each collection is quick.
    total = with_ctrl_c_at(None, make, check)[1]
    for moment in range(0, total, max(total // trials, 1)):
        state, _ = with_ctrl_c_at(moment, make, check)
        assert not LOCK._depth and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        check(state := make() if state is None else state)
        state.dispose()
        if dropped:
            dropped.clear()
            idle = settled_bytes(device)
        assert settled_bytes(device) == idle


def interrupt_each_scenario():
    for name in ("plain", "segments", "loop", "script"):
        interrupt_everywhere(name, trials=25)


def test_ctrl_c_throughout_compile_run_and_readback():
    assert isolated(interrupt_each_scenario) == ""


def test_eight_threads_of_array_functions_share_an_operand(software_device):
    common = wr.tensor(X, software_device)

    def work(seed):
        for step in range(6):
            own = noise(2, WIDTH, seed=10 * seed + step)
            check_script(wr.tensor(own, software_device) + common, own + X)

    with eager_switching(), concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


@pytest.mark.parametrize("name", ["segments", "loop"])
@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
def test_eight_threads_run_models_that_read_back(software_device, name, shared):
    make, inputs = MODELS[name]
    model = make()
    common, host = wr.Worker(model, device=software_device), wr.Worker(model, backend="cpu")

    def work(seed):
        worker = common if shared else wr.Worker(model, device=software_device)
        for step in range(4):
            own = {**(inputs if name == "loop" else {}), "x": noise(2, WIDTH, seed=9 * seed + step)}
            given = {**own, "x": wr.tensor(own["x"], software_device)} if step % 2 else own
            assert_same(worker.run(given)["y"], host.run(own)["y"])

    with eager_switching(), concurrent.futures.ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


@contextlib.contextmanager
def eager_switching():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def dispose_in_flight():
    device = open_device(poison=True)
    idle, x = device.stats.total_bytes, noise(64, 64)
    for order in itertools.permutations(range(4)):
        allocator, given = wr.TensorAllocator(device), wr.tensor(x, device)
        worker = wr.Worker(slow(64), allocator=allocator)
        worker.execute(given)
        output = worker.peek_output()
        queued, awaited = given[::-1], output.numpy_async()
        output.prepare_cache_for_access(blocking=False)
        for index in order * 2:
            (given, output, worker, allocator)[index].dispose()
        assert_same(asyncio.run(awaited), x)
        assert_same(queued.numpy(), x[::-1])
        for use in (given.numpy, output.numpy, lambda worker=worker: worker.run(x)):
            with pytest.raises(wr.TensorDisposedError):
                use()
        queued.dispose()
    assert settled_bytes(device) == idle


def test_disposing_twice_in_any_order_with_work_and_readbacks_in_flight():
    assert isolated(dispose_in_flight) == ""


def test_a_tensor_from_another_device_is_refused_and_both_go_on(software_device, hardware_device):
    here, there = wr.tensor(X, software_device), wr.tensor(X, hardware_device)
    worker = wr.Worker(mlp(), device=software_device)
    for use in (worker.run, worker.execute, here.__add__, lambda x: wr.concat([here, x])):
        with pytest.raises(wr.InputError, match="device"):
            use(there)
    assert_same(worker.run(here)["y"], mlp_output(X))
    assert_same((there + there).numpy(), X + X)
