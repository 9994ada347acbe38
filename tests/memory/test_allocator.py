import asyncio
import gc
import math
import threading

import numpy as np
import pytest
from conftest import open_device
from graphs import noise
from hypothesis import settings, stateful
from hypothesis import strategies as st

import wgpu_runtime as wr
from wgpu_runtime.memory import idle


@pytest.fixture
def allocator(fresh_device):
    return wr.TensorAllocator(fresh_device)


def filled(allocator, count, value=1, **options):
    tensor = allocator.alloc(count, np.float32, **options)
    tensor.data.upload(np.full(count, value), count)
    return tensor


@pytest.mark.parametrize("place", ["gpu", wr.DeviceType.CPU])
def test_released_data_is_reused_and_the_old_handles_stay_dead(allocator, place):
    first = filled(allocator, 1000, device_type=place)
    data = first.data
    allocator.release(first)
    second = allocator.alloc((30, 30), np.int32, place)
    assert second.data.unique_id == data.unique_id and allocator.stats.pool_hits == 1
    assert second.data.on_gpu == (place == "gpu") and not data.in_use
    for use in (first.numpy, lambda: data.download(1)):
        with pytest.raises(wr.TensorDisposedError, match=r"TensorAllocator\.release"):
            use()


def test_a_much_larger_buffer_is_not_wasted(allocator):
    allocator.alloc(100_000, np.float32).dispose()
    small = allocator.alloc(1000, np.float32)
    stats = allocator.stats
    assert (stats.pool_hits, stats.buffers_created) == (0, 2)
    assert 4 * small.size <= stats.activation_bytes <= 4500 and stats.cached_bytes >= 400_000
    allocator.trim()
    assert allocator.stats.total_bytes == stats.activation_bytes
    assert small.data.in_use


def test_growing_requests_do_not_pile_up(allocator):
    for count in range(1000, 100_000, 500):
        allocator.alloc(count, np.float32).dispose()
    assert allocator.stats.total_bytes <= 2 * 400_000


@pytest.mark.parametrize("limit", ["MAX_IDLE_REQUESTS", "MAX_IDLE_SECONDS"])
def test_idle_buffers_are_evicted_by_age(allocator, monkeypatch, limit):
    allocator.alloc(100_000, np.float32).dispose()
    allocator.alloc(1, np.float32).dispose()
    assert allocator.stats.cached_bytes >= 400_000
    monkeypatch.setattr(idle, limit, 0)
    allocator.alloc(1, np.float32).dispose()
    assert allocator.stats.cached_bytes < 100


def test_wrapped_data_goes_to_the_pool_with_its_last_reference(allocator, fresh_device):
    data = wr.BufferTensorData(6, device=fresh_device)
    data.upload(range(6), 6)
    first, second = (allocator.alloc(s, np.float32, data=data) for s in ((2, 3), 4))
    allocator.release(first)
    np.testing.assert_array_equal(second.numpy(), [0, 1, 2, 3])
    with pytest.raises(wr.InputError, match="7 elements"):
        allocator.alloc(7, np.float32, data=data)
    with pytest.raises(wr.InputError, match="int32"):
        allocator.alloc(6, np.int32, data=data)
    allocator.release(second)
    assert not data.in_use
    assert allocator.alloc(6, np.float32).data.unique_id == data.unique_id


def test_shared_host_memory_never_reaches_the_pool(allocator):
    array = np.ones(100, np.float32)
    allocator.alloc(100, np.float32, data=wr.ArrayTensorData(array)).dispose()
    pooled = filled(allocator, 100, device_type="cpu")
    view = wr.ArrayTensorData(pooled.data)
    pooled.dispose()
    filled(allocator, 100, 5, device_type="cpu")
    assert array.max() == view.download(100).max() == 1


def test_cleanup_releases_only_scratch(allocator):
    output = filled(allocator, 4)
    scratch, waived = (filled(allocator, 4, scope=wr.AllocScope.INTERNAL_TO_LAYER) for _ in "ab")
    allocator.waive_ownership(waived)
    allocator.post_layer_cleanup()
    assert output[0] == waived[0] == 1
    with pytest.raises(wr.TensorDisposedError, match="post_layer_cleanup"):
        scratch.numpy()


@pytest.mark.parametrize("dispose_detached", [False, True])
def test_moving_carries_the_values_and_pools_or_destroys(allocator, fresh_device, dispose_detached):
    tensor = filled(allocator, 1000)
    tensor[3] = 7
    old, roomy = tensor.data, wr.BufferTensorData(1, device=fresh_device)
    allocator.trim()
    allocator.move_to_device(tensor, roomy, dispose_detached)
    assert tensor.data is roomy and not old.in_use
    assert (allocator.stats.cached_bytes == 0) == dispose_detached
    for new in (wr.ArrayTensorData(1000), wr.BufferTensorData(1000, device=open_device())):
        allocator.move_to_device(tensor, new)
        assert tensor.data is new and tensor.numpy().sum() == 1006


@pytest.mark.parametrize("keep", [False, True])
def test_reset_invalidates_what_it_owns(allocator, keep):
    owned, waived = filled(allocator, 1000), filled(allocator, 1000, 2)
    alias = owned.shallow_reshape((10, 100))
    allocator.waive_ownership(waived)
    allocator.reset(keep_cached_memory=keep)
    assert allocator.stats.activation_bytes == 0 and (allocator.stats.total_bytes > 0) == keep
    for tensor in (owned, alias):
        with pytest.raises(wr.TensorDisposedError, match="reset"):
            tensor.numpy()
    filled(allocator, 1000, 3)
    allocator.dispose()
    allocator.dispose()
    assert waived.numpy().max() == 2 and allocator.stats.total_bytes == 0
    with pytest.raises(wr.TensorDisposedError, match="allocator"):
        allocator.alloc(1, np.float32)


def test_over_budget_it_evicts_and_then_names_the_largest_tensors(fresh_device):
    allocator = wr.TensorAllocator(fresh_device, budget_bytes=1_000_000)
    allocator.alloc(200_000, np.float32).dispose()
    held = allocator.alloc((300, 200), np.float32), allocator.alloc(100, np.int32)
    assert allocator.stats.peak_bytes <= 1_000_000
    with pytest.raises(wr.OutOfMemoryError) as caught:
        allocator.alloc(200_000, np.float32)
    message = str(caught.value)
    assert "800,000 bytes" in message and "1,000,000 bytes" in message and __file__ in message
    assert message.index("float32[300, 200]") < message.index("int32[100]")
    held[0].dispose()
    assert allocator.alloc(200_000, np.float32).size == 200_000


def test_a_tensor_larger_than_any_buffer_is_refused_with_both_numbers():
    allocator = wr.TensorAllocator(open_device(limits="baseline"))
    with pytest.raises(wr.OutOfMemoryError, match=r"4,000,000,000 bytes.*268,435,456 bytes"):
        allocator.alloc(10**9, np.float32)


def test_a_tensor_collected_on_another_thread_gives_its_memory_back(allocator):
    cycle = [allocator.alloc(1000, np.float32)]
    cycle.append(cycle)
    del cycle
    collector = threading.Thread(target=gc.collect)
    collector.start()
    collector.join()
    assert allocator.stats.activation_bytes == 0 and allocator.stats.cached_bytes >= 4000


def test_destroying_a_buffer_that_queued_work_reads_is_safe(allocator, fresh_device):
    source = filled(allocator, 1000, 4)
    part = source[::2]
    source.data.dispose()
    fresh_device.trim()
    np.testing.assert_array_equal(part.numpy(), np.full(500, 4))


def test_the_leak_report_names_the_users_lines_largest_first(fresh_device, allocator):
    small = wr.tensor([1.0], fresh_device)
    line = test_the_leak_report_names_the_users_lines_largest_first.__code__.co_firstlineno
    large = allocator.alloc((10, 10), np.int64)
    wr.tensor([1.0, 2.0], fresh_device)
    report = [(t.shape, t.nbytes, t.filename, t.line) for t in fresh_device.live_tensors()]
    assert report == [((10, 10), 800, __file__, line + 3), ((1,), 4, __file__, line + 1)]
    small.dispose()
    large.dispose()
    assert fresh_device.live_tensors() == []


def test_the_leak_report_adds_up_a_line_and_counts_a_view_once(fresh_device):
    base = wr.tensor(np.zeros(512, np.float32), fresh_device)
    view = base.reshape((2, 256))
    many = [wr.tensor(np.zeros(16, np.float32), fresh_device) for _ in range(64)]
    report = fresh_device.live_tensors()
    assert [(x.shape, x.is_view) for x in report[:2]] == [((512,), False), (view.shape, True)]
    lines = repr(report).splitlines()
    assert f"and {len(many) - 1} tensors (3.94 KiB) more" in lines[0] and "many = [" in lines[1]
    assert "2.00 KiB" in lines[2] and "a view" in lines[4]
    assert "66, of 6.00 KiB" in report._repr_html_()
    del base
    assert "65, of 6.00 KiB" in fresh_device.live_tensors()._repr_html_()


def test_poison_fills_fresh_and_released_memory(software_device):
    allocator = wr.TensorAllocator(software_device)
    assert np.isnan(allocator.alloc(500, np.float16).numpy()).all()
    used = filled(allocator, 1000)
    buffer = used.data.unique_id
    used.dispose()
    again = allocator.alloc(1000, np.float32)
    assert again.data.unique_id == buffer and np.isnan(again.numpy()).all()


class AllocatorModel(stateful.RuleBasedStateMachine):
    """Each tensor has a NumPy twin. Reshapes share theirs, as they share their data."""

    device = None
    tensors = stateful.Bundle("tensors")

    def __init__(self):
        super().__init__()
        self.allocator = wr.TensorAllocator(self.device)
        self.twins, self.owned, self.scratch, self.pending = {}, set(), set(), []
        self.seed = 0

    def values(self, shape, dtype):
        self.seed += 1
        return noise(*shape, dtype=dtype, seed=self.seed)

    @stateful.rule(
        target=tensors,
        shape=st.lists(st.integers(0, 9), max_size=3),
        dtype=st.sampled_from(["f4", "u1", "i8"]),
        place=st.sampled_from(wr.DeviceType),
        scope=st.sampled_from(wr.AllocScope),
    )
    def alloc(self, shape, dtype, place, scope):
        tensor = self.allocator.alloc(shape, dtype, place, scope)
        self.twins[tensor] = self.values(shape, dtype)
        tensor.data.upload(self.twins[tensor], shape)
        self.owned.add(tensor)
        if scope == wr.AllocScope.INTERNAL_TO_LAYER:
            self.scratch.add(tensor)
        return tensor

    @stateful.rule(target=tensors, tensor=tensors, deep=st.booleans())
    def reshape_or_copy(self, tensor, deep):
        if tensor not in self.twins:
            return stateful.multiple()
        made = tensor.deep_copy() if deep else tensor.shallow_reshape(tensor.size)
        self.twins[made] = self.twins[tensor].copy() if deep else self.twins[tensor].reshape(-1)
        if tensor in self.owned and not deep:
            self.owned.add(made)
        return made

    @stateful.rule(tensor=tensors, position=st.integers(0, 999), by_upload=st.booleans())
    def write(self, tensor, position, by_upload):
        if tensor in self.twins and tensor.size:
            flat, position = self.twins[tensor].reshape(-1), position % tensor.size
            if by_upload:
                flat[:position] = self.values([position], tensor.dtype)
                tensor.data.upload(flat, position)
            else:
                tensor.flat[position] = flat[position] = self.values([], tensor.dtype)

    def forget(self, tensors):
        for tensor in list(tensors):
            self.twins.pop(tensor, None)
            self.owned.discard(tensor)
            self.scratch.discard(tensor)

    @stateful.rule(tensor=tensors)
    def release(self, tensor):
        self.allocator.release(tensor)
        self.forget([tensor])

    @stateful.rule(tensor=tensors)
    def waive(self, tensor):
        if tensor in self.twins:
            self.allocator.waive_ownership(tensor)
            self.owned.discard(tensor)
            self.scratch.discard(tensor)

    @stateful.rule(tensor=tensors, to_gpu=st.booleans(), dispose=st.booleans())
    def move(self, tensor, to_gpu, dispose):
        if tensor in self.twins:
            count = math.ceil(tensor.size / 2)
            host = wr.ArrayTensorData(count, tensor.dtype)
            data = wr.BufferTensorData(count, tensor.dtype, self.device) if to_gpu else host
            self.allocator.move_to_device(tensor, data, dispose)
            self.twins[tensor] = self.twins[tensor].copy()

    @stateful.rule(action=st.sampled_from(["cleanup", "trim", "keep", "free"]))
    def tidy(self, action):
        if action == "trim":
            self.allocator.trim()
        elif action == "cleanup":
            self.allocator.post_layer_cleanup()
            self.forget(self.scratch)
        else:
            self.allocator.reset(action == "keep")
            self.forget(self.owned)

    @stateful.rule(tensor=tensors, form=st.sampled_from(["block", "poll", "await", "clear"]))
    def read(self, tensor, form):
        if tensor not in self.twins:
            with pytest.raises(wr.TensorDisposedError):
                tensor.numpy()
        elif form == "poll":
            tensor.prepare_cache_for_access(blocking=False)
        elif form == "await":
            self.pending.append((tensor.numpy_async(), self.twins[tensor].copy()))
        elif form == "clear":
            tensor.clear_cache()
        else:
            np.testing.assert_array_equal(tensor.numpy(), self.twins[tensor], strict=True)

    def teardown(self):
        for awaitable, expected in self.pending:
            np.testing.assert_array_equal(asyncio.run(awaitable), expected, strict=True)
        for tensor, twin in self.twins.items():
            np.testing.assert_array_equal(tensor.numpy(), twin, strict=True)
            tensor.dispose()
        self.allocator.dispose()
        self.device.trim()
        assert self.device.stats.total_bytes == self.device._gpu.uniforms.nbytes


def test_the_allocator_agrees_with_a_numpy_model():
    AllocatorModel.device = open_device(poison=True)
    budget = settings(max_examples=4 * settings.default.max_examples, stateful_step_count=40)
    stateful.run_state_machine_as_test(AllocatorModel, settings=budget)
