"""Defaults, sharing, indexing and errors of the array functions."""

import numpy as np
import pytest
from array_checks import arrays, assert_equal, check, values
from hypothesis import assume, given
from hypothesis import strategies as st

import wgpu_runtime as wr
from wgpu_runtime.runtime import Replayer

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Array functions run on")


def test_empty_shows_no_other_tensors_values(fresh_device):
    wr.full(5, 7.0, device=fresh_device).dispose()
    assert 7 not in wr.empty(5, device=fresh_device)
    like = wr.empty_like(wr.zeros((2, 0), wr.int8, device=fresh_device))
    assert (like.shape, like.dtype, like.device) == ((2, 0), np.int8, fresh_device)


def test_floats_default_to_float32_and_integers_to_int64():
    floats = wr.zeros(1), wr.ones(1), wr.eye(1), wr.arange(1.0), wr.linspace(0, 1, 2)
    floats += wr.full(1, 0.5), wr.asarray([0.5]), wr.where([True], 1.0, 0), wr.add(1.0, 2.0)
    assert {x.dtype for x in floats} == {wr.float32}
    assert wr.arange(1).dtype == wr.full(1, 1).dtype == wr.where([True], 1, 0).dtype == wr.int64
    assert wr.asarray([0.1], wr.float64).item() == 0.1


def test_sorting_downwards_keeps_equal_values_in_order():
    x = wr.tensor([1.0, 3.0, np.nan, 1.0, 3.0])
    assert wr.argsort(x, descending=True).tolist() == [2, 1, 4, 0, 3]
    assert wr.sort(x, descending=True).tolist()[1:] == [3, 3, 1, 1]


def test_only_reshapes_share_their_data():
    x = wr.zeros((2, 1))
    sharing = wr.reshape(x, -1), wr.squeeze(x), wr.expand_dims(x), x.reshape(1, 2), wr.asarray(x)
    copies = wr.reshape(x, -1, copy=True), x.astype(x.dtype), wr.roll(x, 0), wr.sum(x, ()), +x
    copies += wr.flip(x, ()), wr.permute_dims(x, (0, 1)), wr.broadcast_to(x, x.shape), x[...]
    copies += wr.concat([x]), wr.stack([x]), wr.tile(x, 1), wr.repeat(x, 1), wr.tensor(x)
    x += 1
    assert {each.sum().item() for each in sharing} == {2}
    assert {each.sum().item() for each in copies} == {0}


def test_questions_about_types():
    x = wr.zeros(1, wr.int8)
    assert wr.result_type(x, wr.uint8) == wr.int16 and wr.result_type(x, 3) == wr.int8
    assert wr.result_type(wr.bfloat16, 0.5) == wr.bfloat16
    assert wr.can_cast(x, wr.float16) and not wr.can_cast(wr.int64, wr.int32)
    assert wr.iinfo(x).max == 127 and wr.finfo(wr.float16).max == 65504
    assert wr.isdtype(wr.bfloat16, "real floating") and not wr.isdtype(
        wr.bool, ("numeric", wr.int8)
    )
    assert x.__array_namespace__() is wr


indices = st.sampled_from([0, -1, slice(None), slice(1, None), slice(None, None, -2), None, ...])
indices |= st.sampled_from([[0, -1, 1], [[1], [0]], [], True, "mask", "mask of two axes"])


@given(st.data(), st.lists(indices, max_size=4), st.booleans())
def test_any_index_reads_and_writes_as_in_numpy(software_device, data, items, on_device):
    x = data.draw(arrays(["f4", "u1", "i8"], min_rank=2, max_rank=4, min_side=2))
    masks = {"mask": values(x.shape[:1], "?"), "mask of two axes": values(x.shape[:2], "?")}
    items = [
        masks[i] if isinstance(i, str) else np.array(i, int) if type(i) is list else i
        for i in items
    ]
    try:
        part = x[tuple(items)].shape
    except IndexError:
        assume(False)
    fill = data.draw(arrays([x.dtype], data.draw(st.sampled_from([part, part[-1:], ()]))))

    def read_and_write(xp, x, fill, *given):
        index = given if on_device else tuple(items)
        before = xp.asarray(x[index], copy=True)
        x[index] = fill
        return [x] if before.ndim == 0 else [x, before]

    has_mask = any(getattr(item, "dtype", None) == np.bool_ for item in items)
    check(software_device, read_and_write, x, fill, *items, compiles=not (on_device and has_mask))


def test_indices_on_the_device_are_not_read_back_and_fail_when_the_result_is(software_device):
    x, far = wr.arange(4.0, device=software_device), wr.tensor([1, 4], software_device)
    huge = wr.tensor(np.array([2**64 - 1], "u8"), software_device)
    for result in (x[far], wr.take(x, far), x[huge]):
        later = wr.sum(result * 2 + result)
        with pytest.raises(wr.InputError, match="out of range"):
            later.numpy()
    assert x[far - 1].tolist() == [0, 3]


def test_a_bad_index_spoils_no_tensor_for_good(software_device):
    x, far = wr.zeros(3, device=software_device), wr.tensor([1, 7], software_device)
    with pytest.raises(wr.InputError, match="out of range"):
        x[far] = 1
    assert x.tolist() == [0, 0, 0]
    x[:2] = x[far]
    with pytest.raises(wr.InputError, match="out of range"):
        x.numpy()
    x[...] = 2
    assert x.tolist() == [2, 2, 2]


def test_python_floats_keep_their_digits_beside_float64(software_device):
    def function(xp, x):
        found = x == [0.1, 0.2], xp.searchsorted(x, 0.1), xp.clip(x, [0.15], None)
        return *found, xp.diff(x, prepend=0.1), xp.concat([x, [0.3]])

    check(software_device, function, np.array([0.1, 0.2]))


def test_the_methods_are_numpys(software_device):
    def function(xp, x):
        shapes = x.copy(), x.flatten(), x.ravel(), x[None].squeeze(), x.transpose(1, 0), x.mT
        totals = x.prod(0), x.var(1, ddof=1), x.std(), x.min(0), x.argmin(1), x.all(0)
        return *shapes, *totals, x.clip(0, 1), xp.asarray([x[0], x[1]]), x[x > 0]

    check(software_device, function, values((2, 3), "f4", awkward=False), sums=True)


def test_a_count_needs_no_copy_in_64_bits(fresh_device):
    flags = wr.ones(1 << 20, wr.bool, device=fresh_device)
    assert wr.count_nonzero(flags).item() == 1 << 20
    assert fresh_device.stats.peak_bytes < 6 << 20


def test_work_on_a_taken_output_outlasts_its_worker(software_device, monkeypatch):
    worker = wr.Worker(wr.compile(wr.negative, np.ones(2, "f4")), device=software_device)
    worker.execute(np.ones(2, "f4"))
    y, value_of = worker.take_output(), Replayer.value_of
    # As if another thread, or the garbage collector, did so in the middle of the function.
    monkeypatch.setattr(Replayer, "value_of", lambda *a: (worker.dispose(), value_of(*a))[1])
    assert (y * 2).tolist() == [-2, -2]


def test_a_mask_assigns_one_value_without_counting(software_device):
    def clamp(xp, x):
        x[x < 0] = 0
        x[x[:, 0] > 1] = xp.asarray([1, 2, 3], dtype=x.dtype, copy=True, **here(xp))
        return x

    def here(xp):
        return {"device": software_device} if xp is wr else {}

    check(software_device, clamp, values((9, 3), "f4"))


def test_numpys_own_functions_read_back_and_never_write():
    x = wr.tensor([[1.0, 2.0]])
    results = np.sum(x, axis=0), np.exp(x), np.concatenate([x, x]), np.maximum(np.ones(2), x)
    assert {type(result) for result in results} == {np.ndarray}
    total = view = np.ones((1, 2))
    total += x
    assert total is view and total.tolist() == [[2, 3]] and np.shape(x) == (1, 2)
    for write in (lambda: np.add(1, total, out=x), lambda: np.clip(total, 0, 1, x)):
        with pytest.raises(ValueError, match="read-only"):
            write()
    with pytest.raises(TypeError):
        np.add.at(x, 0, 1)
    assert str(x) == "[[1. 2.]]" and np.from_dlpack(x).tolist() == [[1, 2]]
    assert (float(x.max()), int(x.argmax()), f"{x.mean():.2f}") == (2, 1, "1.50")
    assert x != None and x not in (None, "x") and {x: 1}[x]  # noqa: E711


def test_any_onnx_operator_runs_on_tensors(software_device):
    x = values((2, 5), "f4", awkward=False)

    def top_two(x):
        return wr.op("TopK", wr.op("Softmax", x, axis=-1), np.array([2]), outputs=2)

    shares = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    expected = -np.sort(-shares)[:, :2], np.argsort(-x)[:, :2]
    for function in (top_two, wr.compile(top_two)):
        assert_equal(function(wr.tensor(x, software_device)), expected)
    with pytest.raises(wr.InputError, match="axes"):
        wr.op("Softmax", x, axes=1)
    with pytest.raises(wr.UnsupportedError, match="Softmux"):
        wr.op("Softmux", x)


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OnlyArray:
    def __array__(self, dtype=None, copy=None):
        return np.arange(3, dtype="i2")


def test_other_libraries_arrays_are_taken():
    source = np.arange(6, dtype="f2").reshape(2, 3).T
    assert_equal(wr.tensor(OnlyDLPack(source)), source)
    assert_equal(wr.tensor(OnlyArray()) + OnlyArray(), np.array([0, 2, 4], "i2"))
    with pytest.raises(wr.InputError, match="OnlyDLPack cannot be read"):
        wr.tensor(OnlyDLPack(np.array(["text"])))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x + wr.zeros(2), wr.InputError, r"add\(float32\[2, 3\], float32\[2\]\).*broadc"),
        (lambda x: x @ x, wr.InputError, "cannot be multiplied"),
        (lambda x: x.sum(2), wr.InputError, "axis 2 is out of range"),
        (lambda x: x.sum("0"), wr.InputError, "must be an integer"),
        (lambda x: x[:0].max(), wr.InputError, "empty axis"),
        (lambda x: x & x, wr.InputError, "not defined for these types"),
        (lambda x: x.astype(wr.uint8) + 256, wr.InputError, "uint8 cannot hold the number 256"),
        (lambda x: x.astype(wr.int8) ** -1, wr.InputError, "no negative power"),
        (lambda x: wr.concat([]), wr.InputError, "at least one"),
        (lambda x: wr.sin("x"), wr.InputError, "cannot hold"),
        (lambda x: x[[0.5]], IndexError, "integers"),
        (lambda x: x[[2]], IndexError, "out of bounds"),
        (lambda x: bool(x > 0), wr.InputError, "any()"),
        (lambda x: wr.zeros((1 << 20, 1 << 20)), wr.OutOfMemoryError, "at most"),
        (lambda x: wr.tile(x, 1 << 70), wr.OutOfMemoryError, "no device can hold"),
        (lambda x: wr.compile(int, x), wr.InputError, "Python function"),
        (lambda x: wr.op("Softmax", x, axis=np.array(None)), wr.InputError, "attributes"),
        (lambda x: wr.TensorInt([[1], [2, 3]]), wr.InputError, "not an array"),
        (lambda x: wr.arange(1 << 40), wr.OutOfMemoryError, "at most"),
        (lambda x: (x.dispose(), x + 1), wr.TensorDisposedError, "dispose"),
    ],
)
def test_misuse_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(wr.ones((2, 3)))


def test_tensors_of_two_devices_do_not_meet(software_device, hardware_device):
    a, b = wr.ones(2, device=software_device), wr.ones(2, device=hardware_device)
    for call in (
        wr.add,
        wr.matmul,
        lambda a, b: wr.stack([a, b]),
        lambda a, b: a.__setitem__(..., b),
    ):
        with pytest.raises(wr.InputError, match="to_device"):
            call(a, b)
    assert (a + b.to_device(software_device)).tolist() == [2, 2]


def test_eager_steps_go_out_in_batches_and_memory_stays_level(fresh_device, monkeypatch):
    queue, submits = fresh_device._gpu.handle.queue, []
    submit = queue.submit
    monkeypatch.setattr(queue, "submit", lambda work: (submits.append(1), submit(work)))
    x, levels = wr.ones(64, device=fresh_device), []
    for _ in range(10_000):
        x = x * 0.5 + 1
        levels.append(fresh_device.stats.total_bytes)
    assert max(levels) == max(levels[:3]) and len(submits) < 400
    assert x.tolist() == [2] * 64
