import time

import hypothesis.extra.numpy as arrays
import numpy as np
import pytest
from graphs import noise
from hypothesis import given
from hypothesis import strategies as st

import wgpu_runtime as wr


@pytest.fixture
def grid(software_device):
    return wr.tensor(np.arange(6, dtype=np.float32).reshape(2, 3), software_device)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (5,), (1, 2) * 4])
def test_upload_and_readback_at_any_rank(shape):
    array = noise(*shape)
    tensor = wr.tensor(array)
    assert (tensor.shape, tensor.size, tensor.dtype) == (shape, array.size, np.float32)
    assert tensor.data.on_gpu
    np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
    np.testing.assert_array_equal(np.asarray(tensor.deep_copy()), array, strict=True)


def test_python_floats_become_float32_and_arrays_keep_their_type():
    assert wr.tensor([[1.5, 2]]).dtype == wr.tensor(1.5).dtype == np.float32
    assert wr.tensor([2**40]).numpy()[0] == 2**40
    assert wr.tensor(np.array([1 + 1e-12])).numpy()[0] == 1 + 1e-12
    np.testing.assert_array_equal(wr.tensor(np.arange(4, dtype=">i4")[::-1]).numpy(), [3, 2, 1, 0])
    for bad in ([[1], [2, 3]], ["a"], None):
        with pytest.raises(wr.InputError):
            wr.tensor(bad)


@pytest.mark.parametrize(("kind", "dtype"), [(wr.TensorFloat, "f4"), (wr.TensorInt, "i4")])
def test_typed_constructors(kind, dtype):
    scalar, source = kind(3), np.arange(8)
    part = kind((2, 2), source, start=3)
    source[:] = 0
    assert (scalar.shape, scalar.dtype, scalar[()]) == ((), dtype, 3)
    np.testing.assert_array_equal(part.numpy(), np.array([[3, 4], [5, 6]], dtype), strict=True)
    zeros = kind.zeros((2, 3))
    assert isinstance(zeros, kind) and isinstance(zeros.deep_copy(), kind)
    np.testing.assert_array_equal(zeros.numpy(), np.zeros((2, 3), dtype), strict=True)
    with pytest.raises(wr.InputError, match="only 8"):
        kind((2, 3), source, 3)
    with pytest.raises(wr.InputError, match="one number"):
        kind((2, 3))


def test_scalars_are_read_through_one_readback(grid):
    assert not grid.has_cache
    assert grid[1, 2] == grid[-1, -1] == grid.flat[5] == grid.flat[-1] == 5
    assert type(grid[0, 0]) is np.float32 and grid.has_cache
    for index in ((2, 0), (0, -4), (0, 0, 0)):
        with pytest.raises(IndexError) as caught:
            grid[index]
        assert isinstance(caught.value, wr.InputError)
    with pytest.raises(IndexError):
        grid.flat[6]


def test_pending_writes_reach_every_use(grid):
    uses = [
        lambda: grid.deep_copy().numpy(),
        lambda: grid[:].numpy(),
        lambda: grid.data.download((2, 3)),
        lambda: (grid.clear_cache(), grid.numpy())[1],
        lambda: (grid.upload_if_dirty(), grid.data._read(6).reshape(2, 3))[1],
        grid.numpy,
    ]
    for value, use in enumerate(uses, 10):
        grid[0, 1] = value
        grid.flat[5] = -value
        np.testing.assert_array_equal(use(), [[0, value, 2], [3, 4, -value]])


def test_the_cache_can_be_polled_for_and_refuses_writes(grid):
    while not grid.prepare_cache_for_access(blocking=False):
        assert not grid.has_cache
        time.sleep(0.001)
    array = grid.to_readonly_array()
    np.testing.assert_array_equal(array, np.arange(6))
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1
    grid.numpy()[0, 0] = 99
    assert grid[0, 0] == 0
    grid.clear_cache()
    assert not grid.has_cache and grid.prepare_cache_for_access() and grid.has_cache


def test_an_upload_outdates_the_cache_and_keeps_other_pending_writes(grid):
    grid[1, 2] = 50
    grid.data.upload([7], 1)
    assert (grid[0, 0], grid[1, 2]) == (7, 50)


@pytest.mark.parametrize("first", [0, 1])
def test_a_shallow_reshape_shares_data_and_cache(grid, first):
    pair = [grid, grid.shallow_reshape((3, -1))]
    assert pair[1].shape == (3, 2) and pair[1].data is grid.data
    pair[first].flat[3] = 30
    assert pair[1 - first].has_cache
    pair[first].dispose()
    np.testing.assert_array_equal(pair[1 - first].numpy().ravel(), [0, 1, 2, 30, 4, 5])
    with pytest.raises(wr.InputError, match="6 elements"):
        pair[1 - first].shallow_reshape((4, 2))


def test_copies_are_independent_and_made_on_the_device(grid):
    copies = grid.deep_copy(), grid[...], grid[[0, 1]]
    assert not grid.has_cache and all(copy.data.on_gpu for copy in copies)
    grid[0, 0] = 9
    grid.upload_if_dirty()
    grid.dispose()
    for copy in copies:
        np.testing.assert_array_equal(copy.numpy().ravel(), np.arange(6))


def test_a_stale_handle_says_what_it_was_and_what_released_it(grid, software_device):
    grid.dispose()
    grid.dispose()
    successor = wr.tensor(np.ones((2, 3), np.float32), software_device)
    for use in (grid.numpy, grid.deep_copy, lambda: grid[0, 0], lambda: grid[0], lambda: grid.data):
        with pytest.raises(wr.TensorDisposedError, match=r"float32\[2, 3\].*Tensor\.dispose"):
            use()
    assert "disposed" in repr(grid) and "gpu" in repr(successor)


@given(st.data(), st.sampled_from(["f4", "u1", "i8"]), st.booleans())
def test_indexing_follows_numpy(software_device, data, dtype, on_gpu):
    array = noise(*data.draw(arrays.array_shapes(max_dims=3, max_side=5)), dtype=dtype)
    basic = arrays.basic_indices(array.shape, allow_newaxis=True)
    index = data.draw(basic | arrays.integer_array_indices(array.shape) | st.just(array > 0))
    host = wr.Tensor(wr.ArrayTensorData(array.copy()), array.shape)
    tensor = wr.tensor(array, software_device) if on_gpu else host
    np.testing.assert_array_equal(np.asarray(tensor[index]), array[index], strict=True)
    tensor[index] = array[index] = noise(*array[index].shape, dtype=dtype, seed=1)
    np.testing.assert_array_equal(tensor.numpy(), array)


def test_assigning_a_tensor_to_itself_reads_before_it_writes(software_device):
    tensor = wr.tensor(np.arange(999, dtype=np.int32), software_device)
    tensor[::-1] = tensor
    np.testing.assert_array_equal(tensor.numpy(), np.arange(999)[::-1])
    with pytest.raises(wr.InputError, match="broadcasts"):
        tensor[:4] = [1, 2]


def test_only_pythons_own_floats_become_float32(software_device):
    wide = np.array([0.1, 0.2])
    for value in ([wide, wide], [[0.5, wide[0]]], (wide[0],)):
        with wr.tensor(value, software_device) as made:
            assert made.dtype == np.float64
    with wr.tensor([(0.1, 2), [True, 3.0]], software_device) as made:
        assert made.dtype == np.float32


def test_records_are_no_numbers(software_device):
    with wr.tensor([1.0], software_device) as made, pytest.raises(wr.InputError, match="holds"):
        made[0] = np.zeros((), "i4,f4")
