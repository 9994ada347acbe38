import gc
import time

import numpy as np
import pytest
from graphs import floats, noise

import wgpu_runtime as wr
from wgpu_runtime.dtypes import STORABLE


@pytest.fixture(params=["host", "gpu"])
def make(request, software_device):
    if request.param == "host":
        return wr.ArrayTensorData
    return lambda *args, **options: wr.BufferTensorData(*args, **options, device=software_device)


def test_new_data_is_zeroed_and_describes_itself(make):
    make(6).upload(np.ones(6), 6)
    data, other = make((2, 3)), make(5, np.int64)
    assert (data.capacity, data.dtype, data.in_use) == (6, np.float32, True)
    assert (other.capacity, other.dtype) == (5, np.int64)
    assert data.on_gpu == (make is not wr.ArrayTensorData)
    assert data.unique_id != other.unique_id
    assert f"id={data.unique_id}" in repr(data) and "capacity=6" in repr(data)
    np.testing.assert_array_equal(data.download((2, 3)), np.zeros((2, 3)))


def test_upload_copies_from_start_and_leaves_the_rest(make):
    data, source = make(6), np.arange(10, dtype=np.float32)
    data.upload([9] * 6, 6)
    data.upload(source, (2, 2), start=3)
    source[:] = -1
    np.testing.assert_array_equal(data.download(6), [3, 4, 5, 6, 9, 9])


@pytest.mark.parametrize("dtype", [np.uint8, np.bool_, np.int16, np.float16])
@pytest.mark.parametrize("count", [1, 3, 5])
def test_upload_of_part_of_a_word_leaves_its_neighbours(make, dtype, count):
    data = make(8, dtype)
    data.upload(np.ones(8, dtype), 8)
    data.upload(np.zeros(count, dtype), count)
    np.testing.assert_array_equal(data.download(8), np.arange(8) >= count)


@pytest.mark.parametrize("dtype", sorted(STORABLE, key=str), ids=str)
def test_every_type_keeps_its_bits(make, dtype):
    raw = noise(7 * dtype.itemsize, dtype=np.uint8) & (1 if dtype == np.bool_ else 255)
    data = make(7, dtype)
    data.upload(raw.view(dtype), 7)
    assert data.download(7).tobytes() == raw.tobytes()


def test_reserve_grows_and_never_shrinks(make):
    data = make(4)
    data.upload([1, 2, 3, 4], 4)
    data.reserve(2)
    assert data.capacity == 4
    np.testing.assert_array_equal(data.download(4), [1, 2, 3, 4])
    data.reserve(1000)
    data.upload(np.arange(1000), 1000)
    assert data.capacity == 1000
    np.testing.assert_array_equal(data.download(1000), np.arange(1000))


def test_bad_sizes_and_values_are_refused_and_nothing_is_lost(make):
    data = make(4, np.int32)
    data.upload([1, 2, 3, 4], 4)
    for call, message in [
        (lambda: data.upload([1, 2], 4), "has only 2"),
        (lambda: data.upload([1, 2, 3, 4], 4, start=1), "from index 1"),
        (lambda: data.upload(range(9), 9), r"reserve\(9\)"),
        (lambda: data.upload([0.5], 1), "0.5"),
        (lambda: data.upload([2**40], 1), "cannot represent"),
        (lambda: data.upload(["a"], 1), "Pass numbers"),
        (lambda: data.download(5), "5 elements"),
        (lambda: data.schedule_async_download(-1), "count"),
        (lambda: make((2, -3)), "negative"),
        (lambda: make(2, "M8[s]"), "datetime64"),
    ]:
        with pytest.raises(wr.InputError, match=message):
            call()
    np.testing.assert_array_equal(data.download(4), [1, 2, 3, 4])


def test_a_scheduled_download_arrives_and_an_upload_outdates_it(make):
    data = make(3)
    data.upload([1, 2, 3], 3)
    while not data.schedule_async_download(3):
        time.sleep(0.001)
    np.testing.assert_array_equal(data.download(2), [1, 2])
    data.schedule_async_download(3)
    data.upload([7], 1)
    np.testing.assert_array_equal(data.download(3), [7, 2, 3])


def test_dispose_is_idempotent_and_later_use_raises(make):
    data = make(3)
    tensor = wr.Tensor(data, 3)
    data.dispose()
    data.dispose()
    assert not data.in_use and "disposed" in repr(data)
    for use in (lambda: data.download(1), lambda: data.reserve(9), tensor.numpy):
        with pytest.raises(wr.TensorDisposedError, match=r"TensorData\.dispose"):
            use()


def test_data_that_nobody_refers_to_is_freed(fresh_device):
    data = wr.BufferTensorData(1000, device=fresh_device)
    assert fresh_device.stats.activation_bytes >= 4000
    del data
    gc.collect()
    assert fresh_device.stats.activation_bytes == 0


def test_host_data_shares_memory_with_its_source():
    array = np.arange(6, dtype=np.float32)
    outer = wr.ArrayTensorData(array, offset=1)
    inner = wr.ArrayTensorData(outer, 2, 2)
    assert (outer.capacity, inner.capacity) == (5, 2)
    inner.upload([30], 1)
    array[4] = 40
    assert array[3] == 30
    np.testing.assert_array_equal(inner.download(2), [30, 40])
    outer.dispose()
    np.testing.assert_array_equal(inner.download(2), [30, 40])
    with pytest.raises(wr.InputError, match="reach past"):
        wr.ArrayTensorData(array, offset=4, count=3)
    with pytest.raises(wr.InputError, match="contiguous"):
        wr.ArrayTensorData(array[::2])


def test_read_only_data_refuses_every_write():
    array = floats(1, 2)
    data = wr.ArrayTensorData(array, readonly=True)
    for view in (data, wr.ArrayTensorData(data)):
        tensor = wr.Tensor(view, 2)
        for write, arguments in [
            (view.upload, ([0], 1)),
            (view.reserve, (9,)),
            (tensor.__setitem__, (0, 5)),
            (tensor.__setitem__, (slice(None), 5)),
        ]:
            with pytest.raises(wr.InputError, match="read-only"):
                write(*arguments)
    assert array.flags.writeable
    np.testing.assert_array_equal(array, [1, 2])
