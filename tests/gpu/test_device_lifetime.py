"""Disposal, loss and exit. Whatever could abort or hang runs in a process of its own."""

import asyncio
import gc
import textwrap
import threading
import weakref

import numpy as np
import pytest
from conftest import open_device
from graphs import assert_same, noise
from isolation import isolated
from processes import python, script
from samples import WIDTH, lookup, mlp, mlp_output, slow

import wgpu_runtime as wr
from wgpu_runtime.gpu.tuning import Tuning
from wgpu_runtime.memory.device import as_default

X = noise(3, WIDTH)


def poll(tensor):
    while not tensor.data.schedule_async_download(tensor.size):
        pass


class Busy:
    """One of everything on a device, with work submitted, work queued and readbacks under way."""

    def __init__(self, device):
        self.device = device
        self.allocator = wr.TensorAllocator(device)
        self.owned = self.allocator.alloc((4,), np.float32)
        self.data = wr.BufferTensorData(4, device=device)
        self.worker = wr.Worker(mlp(), device=device)
        self.faulty = wr.Worker(lookup(), device=device)
        self.faulty.execute([7])
        self.arrived = wr.tensor(X, device)
        poll(self.arrived)
        self.peeked_at = wr.Worker(mlp(), device=device)
        self.peeked_at.execute(X)
        self.polled = self.peeked_at.peek_output()
        self.polled.data.schedule_async_download(X.size)
        self.slow = wr.Worker(slow(128), device=device)
        self.slow.execute(noise(128, 128))
        self.taken = self.slow.take_output()
        self.awaited = self.taken.numpy_async()
        self.taken.numpy_async().close()
        self.queued = wr.tensor(X, device)[::2]

    def uses(self):
        device = self.device
        return [
            self.arrived.numpy,
            self.polled.numpy,
            self.taken.numpy,
            self.queued.numpy,
            self.queued.deep_copy,
            lambda: self.queued[::-1],
            lambda: poll(self.owned),
            lambda: asyncio.run(self.awaited),
            lambda: self.data.download(4),
            lambda: self.data.upload([1, 2], 2),
            lambda: self.worker.run(X),
            lambda: self.worker.run(noise(9, WIDTH)),
            lambda: self.worker.execute(X),
            lambda: self.worker.trace(X),
            lambda: list(self.worker.steps(X)),
            lambda: asyncio.run(self.worker.run_async(X)),
            lambda: self.allocator.alloc((9,), np.float32),
            lambda: wr.Worker(mlp(), device=device),
            lambda: wr.tensor(X, device),
            lambda: wr.to_wgpu(self.taken),
        ]

    def clean_up(self):
        device = self.device
        for looked_at in (device, self.worker, self.allocator):
            repr(looked_at), looked_at.stats
        device.trim()
        for held in vars(self).values():
            if held is not device and hasattr(held, "dispose"):
                held.dispose()
        self.awaited.close()
        device.dispose()
        assert device.stats.total_bytes == self.allocator.stats.total_bytes == 0
        assert device.live_tensors() == []


def dispose_while_busy():
    with open_device(poison=True) as device:
        busy = Busy(device)
    for use in busy.uses():
        with pytest.raises(wr.TensorDisposedError, match=r"Device\.dispose\(\)"):
            use()
    assert repr(device).endswith("disposed)") and device.stats.weight_bytes == 0
    busy.clean_up()
    assert_same(wr.Worker(mlp(), device=open_device()).run(X)["y"], mlp_output(X))


def test_a_busy_device_can_be_disposed_of_twice_and_later_use_raises():
    assert isolated(dispose_while_busy) == ""


def lose_while_busy():
    # Each use in turn is the first to meet the loss, and lastly the clean-up is.
    for first in range(21):
        busy = Busy(open_device(poison=first % 2))
        busy.device.wgpu_device.destroy()
        uses = busy.uses()
        for use in uses[first:] + uses[:first] if first < len(uses) else ():
            with pytest.raises(wr.DeviceError, match="was lost"):
                # Work that is only queued meets the loss when it is read.
                result = use()
                isinstance(result, wr.Tensor) and result.numpy()
        busy.clean_up()


def test_a_lost_device_raises_at_every_use():
    assert "Traceback" not in isolated(lose_while_busy)


def end_under_other_threads():
    for how in ("dispose", "destroy") * 4:
        device, model, errors = open_device(), mlp(), []
        handle, started = device.wgpu_device, threading.Semaphore(0)

        def work(device=device, model=model, errors=errors, started=started):
            try:
                worker = wr.Worker(model, device=device)
                while True:
                    assert_same(worker.run(X)["y"], mlp_output(X))
                    assert_same(wr.tensor(X, device)[::2].numpy(), X[::2])
                    started.release()
            except Exception as raised:
                errors.append(raised)

        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        for _ in range(8):
            assert started.acquire(timeout=300)
        device.dispose() if how == "dispose" else handle.destroy()
        for thread in threads:
            thread.join()
        wanted = wr.TensorDisposedError if how == "dispose" else wr.DeviceError
        assert [type(error) for error in errors] == [wanted] * 4, errors


def test_the_end_of_a_device_reaches_running_threads_as_an_error():
    assert "Traceback" not in isolated(end_under_other_threads)


def test_the_default_device_is_replaced_after_its_disposal():
    before = wr.default_device()
    with as_default(first := open_device()):
        assert wr.tensor(X).data._device is first
        first.dispose()
        assert wr.default_device() is not first
        assert_same(wr.tensor(X).numpy(), X)
    assert wr.default_device() is before


def test_dropping_a_device_frees_it_after_all_that_lives_on_it():
    device = open_device()
    worker, tensor = wr.Worker(mlp(), device=device), wr.tensor(X, device)
    awaited = tensor.numpy_async()
    lifetime, reference = device._gpu.lifetime, weakref.ref(device)
    del device
    assert_same(worker.run(tensor)["y"], mlp_output(X))
    del worker, tensor
    gc.collect()
    assert reference() is None
    assert_same(asyncio.run(awaited), X)
    del awaited
    gc.collect()
    assert lifetime.disposed and not lifetime.buffers


def test_a_device_can_ignore_the_tuning_cache(monkeypatch):
    monkeypatch.setattr(Tuning, "load", lambda setup: Tuning(setup, {"problem": "variant"}))
    assert wr.Device()._gpu.target.tuning.choices
    assert not wr.Device._open(None, None, tuned=False)._gpu.target.tuning.choices


def keep_a_users_device():
    handle = wr.default_device()._gpu.adapter.handle.request_device_sync()
    buffer = handle.create_buffer(size=16, usage="STORAGE|COPY_SRC|COPY_DST")
    for end in (wr.Device.dispose, lambda device: None):
        device = wr.Device.from_wgpu(handle)
        wr.from_wgpu(buffer, 4)[...] = [1, 2, 3, 4]
        unsubmitted = wr.tensor(X, device)
        end(device)
        del device, unsubmitted
        gc.collect()
        assert np.frombuffer(handle.queue.read_buffer(buffer), np.float32).tolist() == [1, 2, 3, 4]
    handle.destroy()
    with pytest.raises(wr.DeviceError, match="lost"):
        wr.Device.from_wgpu(handle)


def test_a_users_wgpu_device_outlives_ours():
    assert "Traceback" not in isolated(keep_a_users_device)


@pytest.mark.parametrize("ending", ["", "device.dispose()", "del device, handle; gc.collect()"])
def test_nothing_waits_for_work_that_would_take_hours(ending):
    source = '''
        import gc, os, wgpu_runtime as wr
        device = wr.Device(os.environ.get("WGPU_RUNTIME_ADAPTER") or None)
        handle = device._gpu.handle
        # A real GPU's watchdog would answer such work with a reset.
        groups = (60000, 1000) if device._gpu.adapter.kind == "software" else (1, 1)
        module = handle.create_shader_module(code="""
            @group(0) @binding(0) var<storage, read_write> y: f32;
            @compute @workgroup_size(64) fn main() {
                for (var i = 0; i < 60000; i++) { y = sin(y); }
            }""")
        pipeline = handle.create_compute_pipeline(layout="auto", compute={"module": module})
        entry = {"binding": 0, "resource": handle.create_buffer(size=4, usage="STORAGE")}
        group = handle.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=[entry])
        encoder = handle.create_command_encoder()
        work = encoder.begin_compute_pass()
        work.set_pipeline(pipeline)
        work.set_bind_group(0, group)
        # Over OpenGL, a software adapter computes inside the submit.
        work.dispatch_workgroups(*groups if "OpenGL" not in device.summary else (1, 1))
        work.end()
        handle.queue.submit([encoder.finish()])
    '''
    assert script(textwrap.dedent(source) + ending).stderr == ""


def test_exit_while_the_driver_compiles_keeps_its_status_and_output():
    source = """
        import wgpu_runtime as wr
        from wgpu_runtime.gpu import lifetime
        lifetime._EXIT_SECONDS = 0
        x = wr.ones((300, 300))
        wr.to_wgpu(wr.cumulative_sum(wr.sort(x @ x), axis=0))
        print("submitted")
        raise SystemExit(3)
    """
    result = python("-c", textwrap.dedent(source), MESA_SHADER_CACHE_DISABLE="true")
    assert (result.returncode, result.stdout, result.stderr) == (3, "submitted\n", "")
