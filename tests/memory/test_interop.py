"""Tensors in users' own wgpu buffers."""

import dataclasses
import gc
import threading

import numpy as np
import pytest
import wgpu
from conftest import open_device
from graphs import assert_same, noise
from hypothesis import given
from hypothesis import strategies as st
from isolation import isolated
from samples import WIDTH, mlp, mlp_output

import wgpu_runtime as wr
from wgpu_runtime.gpu import adapters
from wgpu_runtime.gpu.target import BASELINE_LIMITS

USAGE = "STORAGE|COPY_SRC|COPY_DST"
X = noise(3, WIDTH)


def buffer_of(device, array):
    return device.wgpu_device.create_buffer_with_data(data=array, usage=USAGE)


def contents(device, buffer, dtype=np.float32):
    """What the user's own next submit sees."""
    return np.frombuffer(device.wgpu_device.queue.read_buffer(buffer), dtype)


def test_a_users_device_keeps_its_limits_and_features():
    limits = {**BASELINE_LIMITS, "max-storage-buffer-binding-size": 1 << 20}
    handle = adapters.choose_adapter(None).handle.request_device_sync(required_limits=limits)
    device = wr.Device.from_wgpu(handle)
    target = device._gpu.target
    assert device.wgpu_device is handle
    assert (target.max_binding, target.subgroups, target.float64) == (1 << 20, False, False)
    assert_same(wr.Worker(mlp(), device=device).run(X)["y"], mlp_output(X))
    large = noise(300_000)
    assert_same(
        wr.from_wgpu(buffer_of(device, large), 299_999, offset=4)[::-1].numpy(), large[:0:-1]
    )


def test_a_device_that_is_too_small_or_none_at_all_is_refused():
    limits = {"max-storage-buffers-per-shader-stage": 4}
    handle = adapters.choose_adapter(None).handle.request_device_sync(required_limits=limits)
    with pytest.raises(wr.DeviceError, match=r"storage-buffers.* 4.* 8"):
        wr.Device.from_wgpu(handle)
    with pytest.raises(wr.InputError, match="GPUDevice"):
        wr.Device.from_wgpu("Vulkan")


@given(
    dtype=st.sampled_from([np.uint8, np.float16, np.float32, np.int64]),
    words=st.tuples(st.integers(0, 5), st.integers(0, 9), st.integers(0, 3)),
    way=st.sampled_from(["assign", "fill", "reverse", "upload", "element", "move"]),
)
def test_writes_land_at_once_and_touch_no_other_byte(device, dtype, words, way):
    word = max(np.dtype(dtype).itemsize, 4)
    before, count, after = (n * word // np.dtype(dtype).itemsize for n in words)
    expected = np.full(max(before + count + after, 4 * (count == 0)), 77, dtype)
    buffer, values = buffer_of(device, expected), np.arange(count).astype(dtype)
    tensor = wr.from_wgpu(buffer, count, dtype, offset=before * expected.itemsize)
    part = expected[before : before + count]
    if way == "assign":
        tensor[...], part[...] = wr.tensor(values, device), values
    elif way == "fill":
        tensor[1:] = part[1:] = 5
    elif way == "reverse":
        tensor[::-1], part[::-1] = wr.tensor(values, device), values
    elif way == "upload":
        tensor.data.upload(values, len(values[:-1]))
        part[:-1] = values[:-1]
    elif way == "element" and count:
        tensor[-1] = part[-1] = 9
    elif way == "move":
        moved, part[...] = wr.tensor(values, device), values
        wr.TensorAllocator(device).move_to_device(moved, tensor.data)
    assert_same(contents(device, buffer, dtype), expected)
    for read in (tensor, tensor[:], tensor.deep_copy()):
        assert_same(read.numpy(), part)


def test_no_cache_hides_the_users_own_writes(software_device):
    buffer = buffer_of(software_device, np.zeros(4, np.float32))
    tensor = wr.from_wgpu(buffer, 4)
    assert tensor[0] == 0
    software_device.wgpu_device.queue.write_buffer(buffer, 0, np.ones(4, np.float32))
    tensor[1] = 5
    assert tensor[0] == 1 and tensor.numpy().tolist() == [1, 5, 1, 1]


@pytest.mark.parametrize("shift", [4, 16, -16])
@pytest.mark.parametrize("adds", [False, True])
def test_overlapping_tensors_are_read_before_they_are_written(
    software_device, shift, adds, monkeypatch
):
    gpu = software_device._gpu  # The work goes in pieces, each of which could spoil the next.
    monkeypatch.setattr(gpu, "target", dataclasses.replace(gpu.target, max_binding=8192))
    expected = np.arange(5000, dtype=np.float32)
    buffer = buffer_of(software_device, expected)
    source, target = (wr.from_wgpu(buffer, 4096, offset=at) for at in (256, 256 + shift))
    part = expected[64 + shift // 4 :][:4096]
    part[...] = part * adds + expected[64:][:4096]
    if adds:
        target += source
    else:
        target[...] = source
    assert_same(contents(software_device, buffer), expected)


def test_a_model_reads_from_and_writes_to_a_users_buffer(device):
    buffer = buffer_of(device, np.concatenate([[7], X.ravel(), X.ravel(), [7]], dtype=np.float32))
    x, y = (wr.from_wgpu(buffer, X.shape, offset=4 + n * X.nbytes) for n in range(2))
    worker = wr.Worker(mlp(), device=device)
    for run in (worker.execute, lambda inputs: list(worker.steps(inputs))):
        y[...] = 0
        run(x)
        y[...] = worker.peek_output()
        expected = np.concatenate([[7], X.ravel(), mlp_output(X).ravel(), [7]], dtype=np.float32)
        assert_same(contents(device, buffer), expected)


def test_a_buffer_that_is_handed_over_follows_its_tensor_and_outlives_it(fresh_device):
    worker = wr.Worker(mlp(), device=fresh_device)
    worker.execute(X)
    tensor = worker.take_output()
    tensor[0, 0] = 5
    buffer = wr.to_wgpu(tensor)
    assert buffer is wr.to_wgpu(tensor) and buffer.usage & wgpu.BufferUsage.VERTEX
    assert_same(contents(fresh_device, buffer)[1:], mlp_output(X).ravel()[1:])
    assert contents(fresh_device, buffer)[0] == 5
    tensor[...] = wr.tensor(X, fresh_device)
    handle = fresh_device.wgpu_device
    tensor.dispose()
    worker.run(X)
    fresh_device.dispose()
    assert bytes(handle.queue.read_buffer(buffer)) == X.tobytes()


def test_bad_buffers_are_refused_with_a_remedy(software_device, hardware_device):
    handle = software_device.wgpu_device
    good = handle.create_buffer(size=64, usage=USAGE)
    stranger = adapters.choose_adapter(None).handle.request_device_sync()
    for buffer, options, message in [
        (X, {}, "GPUBuffer"),
        (handle.create_buffer(size=64, usage="STORAGE|VERTEX"), {}, "COPY_SRC and COPY_DST"),
        (handle.create_buffer(size=64, usage=USAGE, mapped_at_creation=True), {}, "Unmap"),
        (stranger.create_buffer(size=64, usage=USAGE), {}, "another wgpu device"),
        (good, {"device": hardware_device}, "another wgpu device"),
        (good, {"offset": 2}, "multiple of 4"),
        (good, {"offset": 4, "dtype": np.int64}, "multiple of 8"),
        (good, {"offset": -4}, "offset"),
        (good, {"offset": 56}, "12 bytes from offset 56.* 64"),
        (good, {"dtype": np.uint8}, "whole words"),
    ]:
        with pytest.raises(wr.InputError, match=message):
            wr.from_wgpu(buffer, 3, **options)
    with pytest.raises(wr.InputError, match="cannot grow"):
        wr.from_wgpu(good, 3).data.reserve(4)
    with pytest.raises(wr.InputError, match="host memory"):
        wr.to_wgpu(wr.Tensor(wr.ArrayTensorData(3), 3))


def destroy_between_uses():
    device = open_device(poison=True)
    worker, ours = wr.Worker(mlp(), device=device), wr.tensor(X, device)
    kernel = wr.kernel(DOUBLE)
    uses = [
        lambda t: t.numpy(),
        lambda t: t[::2],
        lambda t: t.deep_copy(),
        lambda t: t.__setitem__(..., ours),
        lambda t: t.__setitem__((0, 0), 1),
        lambda t: t.data.upload(X, X.shape),
        lambda t: t.prepare_cache_for_access(blocking=False) or t.numpy() is None,
        lambda t: worker.run(t),
        lambda t: list(worker.steps(t)),
        lambda t: kernel(y=t, threads=1),
        double_in_place,
        wr.compile(double_in_place),
        wr.to_wgpu,
    ]
    for offset in (0, 4):
        for use in uses:
            buffer = device.wgpu_device.create_buffer(label="mine", size=512, usage=USAGE)
            tensor = wr.from_wgpu(buffer, X.shape, offset=offset)
            use(tensor)  # So that its bind groups are cached.
            tensor[...] = ours
            earlier, queued = tensor[::-1], ours[::-1]
            type(buffer).destroy(buffer)
            with pytest.raises(wr.TensorDisposedError, match="'mine' was destroyed"):
                use(tensor)
            assert_same(earlier.numpy(), X[::-1])
            assert_same(queued.numpy(), X[::-1])
            assert_same(worker.run(X)["y"], mlp_output(X))
    with pytest.raises(wr.TensorDisposedError):
        wr.from_wgpu(buffer, 1)
    del tensor
    worker.dispose()
    gc.collect()
    assert not device._gpu.shared.in_use


def destroy_from_another_thread():
    device = open_device()
    ours = wr.tensor(X, device)
    for round_ in range(60):
        buffer = buffer_of(device, X)
        tensor = wr.from_wgpu(buffer, X.shape)
        threading.Timer(round_ / 20_000, buffer.destroy).start()
        with pytest.raises(wr.TensorDisposedError):
            while True:
                tensor[...] = ours
                tensor.data.upload(X, X.shape)
    assert_same(ours.numpy(), X)


def map_between_uses():
    adapter = adapters.choose_adapter(None).handle
    device = wr.Device.from_wgpu(adapter.request_device_sync())
    tensor = wr.from_wgpu(buffer := buffer_of(device, X), X.shape)
    with pytest.raises(wgpu.GPUError):
        buffer.map_sync("READ")
    assert_same(tensor[::2].numpy(), X[::2])
    # Only this feature lets a storage buffer be mapped after its creation.
    if features := {"mappable-primary-buffers"} & adapter.features:
        device = wr.Device.from_wgpu(adapter.request_device_sync(required_features=list(features)))
        buffer = device.wgpu_device.create_buffer(size=X.nbytes, usage=USAGE + "|MAP_READ")
        tensor = wr.from_wgpu(buffer, X.shape)
        tensor[...] = X
        mapping = buffer.map_async("READ")
        for step in (mapping.sync_wait, buffer.unmap):
            with pytest.raises(wr.InputError, match="mapped"):
                tensor[...] = 0
            step()
        assert_same(tensor.numpy(), X)


def test_what_a_user_does_to_their_buffer_never_aborts():
    assert isolated(destroy_between_uses, destroy_from_another_thread, map_between_uses) == ""


DOUBLE = """
@group(0) @binding(0) var<storage, read_write> y: array<f32>;
@compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < arrayLength(&y) { y[id.x] *= 2; }
}"""


def double_in_place(x):
    x *= 2


def assign_through_a_mask(x):
    x[x > 0] = 0


@pytest.mark.parametrize("start", [0, 1, 4, 64])
@pytest.mark.parametrize("count", [7, 8])
def test_scripts_and_kernels_write_in_place(software_device, start, count):
    expected = noise(start + count + 4).copy()
    buffer, part = buffer_of(software_device, expected), expected[start : start + count]
    tensor, kernel = wr.from_wgpu(buffer, count, offset=4 * start), wr.kernel(DOUBLE)
    assert_same(wr.sum(tensor * tensor).numpy(), np.sum(part * part))
    for ours, numpys in [
        (double_in_place, double_in_place),
        (wr.compile(double_in_place), double_in_place),
        (lambda y: kernel(y=y, threads=64), double_in_place),
        (assign_through_a_mask, assign_through_a_mask),
    ]:
        ours(tensor)
        numpys(part)
        assert_same(contents(software_device, buffer), expected)
    with pytest.raises(wr.InputError, match="argument"):
        wr.compile(lambda x: x + tensor)(part)
