"""`wr.random`: exact numbers, distributions, and state through `compile`."""

import copy
import functools
import pickle

import numpy as np
import onnxruntime
import pytest
from array_checks import as_onnx
from scipy import stats

import wgpu_runtime as wr
from wgpu_runtime.random import default_rng

pytestmark = pytest.mark.filterwarnings("error")

COUNT = 20000


def splitmix64(seed, count):
    """The sequential algorithm, in Python's integers."""
    state = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
    for _ in range(count):
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


@pytest.fixture
def rng(software_device):
    return default_rng(5, device=software_device)


def test_a_seed_gives_the_same_numbers_on_every_device(device):
    rng, bits = default_rng(7, device=device), splitmix64(7, 100)
    assert rng.random(8).tolist() == [(next(bits) >> 40) / 2**24 for _ in range(8)]
    assert rng.integers(-5, 10**9, 8).tolist() == [
        (next(bits) * (10**9 + 5) >> 64) - 5 for _ in range(8)
    ]
    assert rng.integers(3 << 61, size=8).tolist() == [
        (next(bits) << 64 | next(bits)) * (3 << 61) >> 128 for _ in range(8)
    ]
    assert rng.integers(2**64, size=8, dtype=wr.uint64).tolist() == [*bits][:16:2]


def test_other_seeds_give_other_numbers():
    draws = [default_rng(seed).random(8).tolist() for seed in (0, 1, [0, 1], None, None)]
    assert len({x for draw in draws for x in draw}) == 40


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_floats_follow_their_distributions(rng, dtype):
    uniform = rng.uniform(-1, 3, COUNT, dtype=dtype).numpy()
    normal = rng.normal(2, 3, COUNT, dtype=dtype).numpy()
    assert uniform.dtype == normal.dtype == dtype
    assert stats.kstest(uniform, stats.uniform(-1, 4).cdf).pvalue > 0.01
    assert stats.kstest(normal, stats.norm(2, 3).cdf).pvalue > 0.01
    assert abs(np.corrcoef(normal[1:], normal[:-1])[0, 1]) < 3 / COUNT**0.5


def test_16_bits_never_round_up_to_1(rng):
    x = rng.random(COUNT, wr.float16).numpy()
    assert (x.dtype, x.min(), x.max()) == (np.float16, 0, 1 - 2**-11)


def test_parameters_broadcast(rng):
    assert rng.normal([0, 100.0], 0).tolist() == [0, 100]
    assert rng.integers([3, 7], [[3, 7]] * 3, endpoint=True).tolist() == [[3, 7]] * 3
    assert rng.random().shape == ()
    assert rng.random((0, 3)).shape == (0, 3)


def is_drawn_by(counts, chances):
    return stats.chisquare(counts, np.multiply(chances, sum(counts))).pvalue > 0.01


def test_choice_follows_its_chances(rng):
    counts = np.bincount(rng.choice(5, COUNT, p=[0, 0.25, 0, 0.75, 0]), minlength=5)
    assert not counts[::2].any() and is_drawn_by(counts[1::2], [0.25, 0.75])
    assert is_drawn_by(np.bincount(rng.choice([0, 1, 2, 2], COUNT)), [0.25, 0.25, 0.5])
    # Of many entries, half are three times as likely, and few are taken.
    p = np.repeat([1, 3], COUNT // 2) / (2 * COUNT)
    taken = rng.choice(COUNT, 400, replace=False, p=p).numpy()
    assert len(set(taken)) == 400 and is_drawn_by(np.bincount(taken // (COUNT // 2)), [0.25, 0.75])


def test_permutations_keep_every_entry(rng, software_device):
    keys = np.array([*splitmix64(5, COUNT)], np.uint64).view(np.int64)
    assert np.array_equal(rng.permutation(COUNT), np.argsort(keys)[::-1])
    table = np.arange(40).reshape(2, 20)
    rng.shuffle(x := wr.tensor(table, software_device), axis=1)
    assert not np.array_equal(x, table) and np.array_equal(x, table[:, x[0].numpy()])
    assert rng.permutation(0).shape == rng.choice(0, 0).shape == (0,)


def draws(rng):
    return rng.random(8), rng.integers(9, size=8), rng.permutation(8), rng.normal(size=8)


def assert_alike(actual, expected):
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, 1e-5, 1e-6)


@pytest.mark.parametrize("is_argument", [False, True])
def test_compiled_calls_draw_what_eager_ones_would(rng, is_argument):
    twin, traces = default_rng(5), []
    compiled = wr.compile(draws if is_argument else lambda: draws(rng))
    for _ in range(3):
        assert_alike(compiled(*[rng] * is_argument), draws(twin))
        assert rng.random(8).tolist() == twin.random(8).tolist()
        traces.append(compiled.layers)
    assert traces[0] is traces[2]


def test_a_generator_that_is_replaced_or_made_inside():
    rng = default_rng(1)
    compiled = wr.compile(
        lambda: (rng.random(8), default_rng(1).random(8), default_rng().random(8))
    )
    first, second = ([x.tolist() for x in compiled()] for _ in range(2))
    assert second[0] != first[0] == first[1] == second[1]
    assert first[2] != second[2]
    rng = default_rng(1)
    assert compiled()[0].tolist() == first[0]


def test_a_generator_that_is_memoized_inside_goes_on_drawing():
    shared, twin = functools.cache(lambda: default_rng(1)), default_rng(1)
    compiled = wr.compile(lambda: shared().random(8))
    assert [compiled().tolist() for _ in range(2)] == twin.random((2, 8)).tolist()


def test_a_copy_goes_on_from_the_same_state():
    wr.compile(draws)(rng := default_rng(3))
    twins = pickle.loads(pickle.dumps(rng)), copy.deepcopy(rng), rng
    assert len({x.random().item() for x in twins}) == 1


def test_a_fault_does_not_spoil_the_generator(rng):
    with pytest.raises(wr.InputError, match="out of range"):
        wr.compile(lambda at: wr.take(rng.random(8), at))(np.array(8)).numpy()
    assert rng.random(8).tolist() == default_rng(5).random(16).tolist()[8:]


def test_a_saved_function_gives_the_same_numbers_in_onnx_runtime(rng):
    session = onnxruntime.InferenceSession(as_onnx(wr.compile(draws, rng)).SerializeToString())
    state = np.random.SeedSequence(5).generate_state(1, np.uint64).reshape(())
    for _ in range(2):
        *results, state = session.run(None, {"rng_state": state})
        assert_alike(results, draws(rng))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rng: default_rng(-1), "seed"),
        (lambda rng: rng.random(3, wr.int32), "real floats"),
        (lambda rng: rng.normal(0, -1), "scale"),
        (lambda rng: rng.normal([0, 1], size=(2, 1)), "broadcast"),
        (lambda rng: rng.integers(3, 3), "one number or more"),
        (lambda rng: rng.integers(257, dtype=wr.uint8), "fit uint8"),
        (lambda rng: rng.integers(2.5), "integer"),
        (lambda rng: rng.choice(3, 4, replace=False), "4 of 3"),
        (lambda rng: rng.choice(2, p=[0.5, 0.6]), "sum to 1"),
        (lambda rng: rng.choice(2, 2, False, [0, 1]), "2 or more"),
        (wr.compile(lambda rng: copy.deepcopy(rng).random()), "cannot copy"),
        (wr.compile(lambda rng: (rng.random(), default_rng(0))), "keeps it"),
        (lambda rng: rng.shuffle([1, 2]), "permutation"),
    ],
)
def test_bad_arguments_are_named(rng, call, message):
    with pytest.raises(wr.InputError, match=message):
        call(rng)
