"""Repeated calls of array functions. `array_checks.check` also holds their values to NumPy's."""

import gc
import weakref

import numpy as np
import pytest
from graphs import noise

import wgpu_runtime as wr
from wgpu_runtime.arrays.primitives import array_function
from wgpu_runtime.memory import as_default
from wgpu_runtime.runtime import Replayer

#: More than it takes to learn a shortcut, also on a second try.
REPEATS = 6


def repeated(function, *arguments):
    return [function(*arguments) for _ in range(REPEATS)][-1]


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: x * 0.5,
        lambda xp, x: x @ x,
        lambda xp, x: x[1:, ::-1],
        lambda xp, x: xp.sum(x, axis=0),
        lambda xp, x: xp.concat([x, x]),
        lambda xp, x: xp.astype(x, np.int32),
        lambda xp, x: xp.full((2, 3), 7),
    ],
)
def test_a_repeat_asks_for_no_recording(device, monkeypatch, function):
    repeated(function, wr, wr.tensor(noise(4, 4), device))
    monkeypatch.delattr(Replayer, "run")
    values = 9 * noise(4, 4, seed=1)
    result = function(wr, wr.tensor(values, device))
    np.testing.assert_allclose(result.numpy(), function(np, values), 1e-5, 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, np.int32])
@pytest.mark.parametrize("name", ["subtract", "divide", "maximum", "pow"])
def test_each_call_takes_its_own_float(software_device, name, dtype):
    values = np.array([1, 2, 4], dtype)
    x, function, reference = (
        wr.tensor(values, software_device),
        getattr(wr, name),
        getattr(np, name),
    )
    for number in (0.5, 0.5, 0.5, 0.1, 3.0, 2.5, 1.5):
        np.testing.assert_allclose(function(x, number).numpy(), reference(values, number), 1e-3)
        np.testing.assert_allclose(function(number, x).numpy(), reference(number, values), 1e-3)


def test_a_new_float_and_a_named_device_take_the_shortcut(fresh_device, monkeypatch):
    x = repeated(lambda: wr.ones(1, device=fresh_device))
    repeated(wr.multiply, x, 0.5)
    monkeypatch.delattr(Replayer, "run")
    numbers = [0.1, -3e38, 1e39, -np.inf, 1e-50]
    expected = [np.float32(0.1), np.float32(-3e38), np.inf, -np.inf, 0]
    assert [(x * number).item() for number in numbers] == expected
    assert wr.ones(1, device=fresh_device).device is fresh_device


def test_a_filled_tensor_takes_one_dispatch(fresh_device):
    assert wr.full((2, 3), 7, device=fresh_device).tolist() == [[7] * 3] * 2
    assert fresh_device.stats.dispatches == 1


def test_a_list_that_holds_itself_is_refused():
    endless = []
    endless.append(endless)
    with pytest.raises(wr.InputError):
        wr.negative(endless)


def test_arguments_that_are_only_equal_are_told_apart(device):
    x = wr.tensor(np.int8([1, 2]), device) > 0
    types = [repeated(wr.multiply, x, number).dtype for number in (1, True)]
    assert types == [np.int64, bool]
    zero = wr.zeros(1, device=device)
    signs = [np.signbit(repeated(wr.multiply, zero, number).numpy()[0]) for number in (0.0, -0.0)]
    assert signs == [False, True]


def test_one_tensor_twice_is_not_two_tensors(device):
    a, b = (wr.tensor(np.float32([value]), device) for value in (5, 3))
    results = [repeated(wr.subtract, *pair).item() for pair in ((a, a), (a, b), (b, a))]
    assert results == [0, 2, -2]


@pytest.mark.parametrize("source", ["device", "cache", "request"])
def test_a_function_that_looks_at_values_always_runs(device, source):
    @array_function
    def scaled_by_first(x):
        return x * float(x.numpy()[0])

    for first in range(1, REPEATS):
        x = wr.tensor(np.float32([first, 1]), device)
        if source == "cache":
            x[0]
        elif source == "request":
            x.data.schedule_async_download(2)
        assert scaled_by_first(x).numpy().tolist() == [first * first, first]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: wr.negative(x.deep_copy()),
        lambda x: wr.negative(x).deep_copy(),
        lambda x: wr.negative(wr.negative(wr.negative(x))),
        lambda x: wr.multiply(x, np.float32([-1, -1])),
        lambda x: wr.negative(x).reshape(2, 1),
    ],
)
def test_steps_around_the_recording_are_not_lost(device, function):
    function = array_function(function)
    for value in range(REPEATS):
        result = function(wr.tensor(np.float32([value, 1]), device))
        assert result.numpy().ravel().tolist() == [-value, -1]


def test_a_repeat_sees_writes_and_hands_on_faults(device):
    x = wr.tensor(np.float32([1, 2]), device)
    repeated(wr.negative, x)
    x[0] = 7
    assert wr.negative(x).numpy().tolist() == [-7, -2]
    faulty = wr.take(x, wr.tensor([0, 9], device))
    with pytest.raises(wr.InputError, match="out of range"):
        wr.negative(faulty).numpy()


def test_a_repeat_still_refuses_wrong_tensors(device, fresh_device):
    a, b = (wr.ones(2, device=device) for _ in range(2))
    repeated(wr.add, a, b)
    with pytest.raises(wr.InputError, match="different devices"):
        wr.add(a, wr.ones(2, device=fresh_device))
    b.dispose()
    with pytest.raises(wr.TensorDisposedError):
        wr.add(a, b)


def test_a_number_from_another_device_is_read_each_time(device, fresh_device):
    scaled = array_function(lambda x, factor: x * factor.item())
    x = wr.ones(1, device=device)
    results = [scaled(x, wr.tensor(float(n), fresh_device)).item() for n in range(REPEATS)]
    assert results == list(range(REPEATS))


def test_a_repeat_counts_against_the_budget_of_its_tensor(device):
    repeated(wr.negative, wr.ones(1000, device=device))
    with wr.TensorAllocator(device, budget_bytes=6000) as allocator:
        x = allocator.alloc(1000, np.float32)
        with pytest.raises(wr.OutOfMemoryError, match="budget"):
            wr.negative(x)


def test_a_repeat_makes_a_new_tensor_on_the_present_default_device(fresh_device):
    assert repeated(wr.ones, 3).device is wr.default_device()
    with as_default(fresh_device):
        made = repeated(wr.ones, 3)
    assert made.device is fresh_device and made.tolist() == [1, 1, 1]


def test_a_shortcut_keeps_no_device_alive():
    device = wr.Device()
    repeated(wr.negative, wr.ones(2, device=device))
    reference = weakref.ref(device)
    del device
    gc.collect()
    assert reference() is None
