import operator
import os

import ml_dtypes
import numpy as np
import pytest
from array_checks import TYPES, arrays, assert_equal, check, values
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import wgpu_runtime as wr
from wgpu_runtime.arrays import elementwise, float_bits, primitives

NAMES = sorted({*elementwise.__all__, *float_bits.__all__} - {"where", "clip"})
UNARY = [name for name in NAMES if getattr(getattr(np, name), "nin", 1) == 1]
BINARY = [name for name in NAMES if name not in UNARY]

#: Each pair of a function and a type is a shader of its own.
few = settings(max_examples=int(os.environ.get("EXAMPLES", "25")) // 6)
pytestmark = pytest.mark.filterwarnings("ignore:Array functions run on the host")


def refuses_too(name, device, *operands):
    """Whether NumPy refuses these, after checking that we then do."""
    try:
        with np.errstate(all="ignore"):
            getattr(np, name)(*operands)
    except (TypeError, OverflowError):
        with pytest.raises(wr.InputError, match="astype"):
            getattr(wr, name)(
                *(wr.tensor(x, device) if hasattr(x, "shape") else x for x in operands)
            )
        return True
    return False


def broadcastable(count):
    both = mutually_broadcastable_shapes(num_shapes=count, min_side=0, max_side=5, max_dims=3)
    return both.map(lambda found: found.input_shapes)


def check_function(device, name, *operands):
    if name == "pow" and np.result_type(*operands).kind in "iu":
        assume(np.all(np.asarray(operands[1]) >= 0))
    if not refuses_too(name, device, *operands):
        terms = 0.7 * (name == "logaddexp")  # It adds up to log(2) to the larger operand.
        check(device, lambda xp, *given: getattr(xp, name)(*given), *operands, sums=terms)


@pytest.mark.parametrize("name", UNARY)
@few
@given(x=arrays())
def test_a_unary_function_is_numpys(software_device, name, x):
    assume(name != "reciprocal" or x.dtype.kind == "f" or x.all())
    assume(name != "round" or x.dtype != bool)
    check_function(software_device, name, x)


@pytest.mark.parametrize("name", BINARY)
@few
@given(data=st.data())
def test_a_binary_function_is_numpys(software_device, name, data):
    first, second = data.draw(broadcastable(2))
    a = data.draw(arrays(shape=first))
    b = data.draw(
        arrays([a.dtype], second) | arrays(shape=second) | st.sampled_from([2, 0.5, -3, True])
    )
    check_function(software_device, name, *data.draw(st.permutations([a, b])))


@pytest.mark.parametrize("name", NAMES)
def test_every_pair_of_awkward_values(software_device, name):
    dtype = "i1" if name.startswith("bitwise") else "f4"
    x = np.unique(values((200,), dtype).view(f"u{dtype[1]}")).view(dtype)
    check_function(software_device, name, *([x] if name in UNARY else [x[:, None], x]))


@pytest.mark.parametrize("dtype", ["i1", "u4", "i8"])
@pytest.mark.parametrize("name", ["floor_divide", "remainder", "bitwise_right_shift"])
def test_integers_follow_numpy_at_zero_and_at_their_limits(device, name, dtype):
    x = np.unique(values((200,), dtype))
    check_function(device, name, x[:, None], x)


@given(st.data())
def test_where_and_clip(software_device, data):
    dtype = data.draw(st.sampled_from(TYPES))
    x, low, high = (data.draw(arrays([dtype], shape)) for shape in data.draw(broadcastable(3)))
    check(software_device, lambda xp, *given: xp.where(*given), x, low, high)
    limits = data.draw(st.sampled_from([(low, high), (None, high), (1, 3), (-999, None), (0.5, 2)]))
    check(software_device, lambda xp, *given: xp.clip(*given), x, *limits)


OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne"


@pytest.mark.parametrize("name", OPERATORS.split())
def test_an_operator_takes_tensors_arrays_and_numbers_on_either_side(software_device, name):
    a, b = np.array([[1, 2, 7]], "i4"), np.array([[3], [2]], "i4")
    function = getattr(operator, name)

    def all_ways(xp, x, y):
        pairs = (x, y), (x, 2), (2, y), (x, b), (a, y), (np.int32(3), y)
        return [function(*pair) for pair in pairs]

    check(software_device, all_ways, a, b)


def test_in_place_operators_write_to_the_tensor_that_others_see(software_device):
    def update(xp, x, y, flags):
        alias = x.reshape(-1)
        x += y
        x *= x
        x /= np.float64(3)
        x[0] -= 1
        x @= x.T @ x
        flags ^= ~flags
        return alias, -x, +x, abs(x), flags

    x, y = values((2, 3), "f4", awkward=False), values((3,), "f2", awkward=False)
    check(software_device, update, x, y, values((5,), "?"), sums=True)


def test_an_in_place_result_must_fit(software_device):
    x = wr.tensor([1, 2], software_device)
    for other in (0.5, [[1], [2]]):
        with pytest.raises(wr.InputError, match="in place"):
            x += other
    assert x.tolist() == [1, 2]


def test_in_place_work_reads_an_overlapping_operand_first(software_device):
    x = wr.tensor(np.arange(1, 1001, dtype="i4"), software_device)
    x += wr.Tensor(x.data, (1,))
    np.testing.assert_array_equal(x.numpy(), np.arange(2, 1002))


def test_integers_compare_exactly_whatever_their_types(software_device):
    signed, unsigned = np.array([-1, 2**62 + 1, 0]), np.array([[2**64 - 1], [2**62]], "u8")

    def compare(xp, a, b, small):
        return a < b, a == b, b >= a, b != a, small < 300, small <= -1, small == 2**70

    check(software_device, compare, signed, unsigned, np.array([0, 255], "u1"))


def test_logarithms_of_powers_are_whole(software_device):
    for name, base, powers in (("log2", 2, np.arange(-126, 128)), ("log10", 10, np.arange(39))):
        x = wr.tensor((float(base) ** powers).astype("f4"), software_device)
        np.testing.assert_array_equal(getattr(wr, name)(x).numpy(), powers)


def test_bfloat16_keeps_its_type_beside_numbers(software_device):
    x = values((7,), ml_dtypes.bfloat16, awkward=False)
    tensor = wr.tensor(x, software_device)
    assert_equal(wr.tanh(tensor * 0.5), np.tanh(x.astype("f4") * 0.5).astype(x.dtype))
    assert (tensor + np.float16(1)).dtype == np.float32


def test_float64_runs_on_the_host_with_a_warning_where_the_device_has_none(hardware_device):
    primitives._warn_of_host.cache_clear()
    x = np.array([2**53 - 1, 3])
    with pytest.warns(UserWarning, match="on the host.*float64") as caught:
        halves = wr.tensor(x, hardware_device) / 2
    assert caught[0].filename == __file__ and halves.device is hardware_device
    np.testing.assert_array_equal(halves.numpy(), x / 2, strict=True)


def test_a_function_of_several_operators_is_one_dispatch(fresh_device):
    x = wr.tensor([0.5, 2.0], fresh_device)
    before = fresh_device.stats.dispatches
    wr.logaddexp(x, 1)
    x += x
    assert fresh_device.stats.dispatches == before + 2


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide", "maximum", "minimum"])
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_python_floats_share_a_recording_and_keep_their_bits(device, monkeypatch, name, dtype):
    values, function = np.array([-2.5, 0.1, 3, 7e3], dtype), getattr(wr, name)
    x, out = wr.tensor(values, device), wr.empty(4, dtype, device=device)

    def results(number):
        return function(x, number), function(number, x), function(x, number, out=out)

    results(0.25)
    monkeypatch.delattr("wgpu_runtime.runtime.replay.record")
    for number in (0.1, -3.0, 1e-3, 1e300, float("nan"), 0.1, 0.1, 0.1, 0.7):
        with np.errstate(all="ignore"):
            plain, turned = (
                getattr(np, name)(*pair) for pair in ((values, number), (number, values))
            )
        for result, expected in zip(results(number), (plain, turned, plain), strict=True):
            np.testing.assert_array_equal(result.numpy(), expected, strict=True)
