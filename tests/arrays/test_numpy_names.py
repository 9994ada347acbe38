"""NumPy's names beyond the array API standard, and `out=`."""

import inspect

import numpy as np
import onnxruntime
import pytest
from array_checks import as_onnx, assert_equal, check, values

import wgpu_runtime as wr
from wgpu_runtime.arrays import nan_reductions, numpy_names

pytestmark = pytest.mark.usefixtures("quiet_fallback")

NAN, INF = np.nan, np.inf
#: A row and a column are all NaN, and the other rows have an odd and an even count of numbers.
HOLES = np.float32([[4, NAN, -1, 2, NAN], [NAN] * 5, [3, 0.5, 7, -2, NAN]])


def noise(*shape, dtype="f4"):
    return values(shape, dtype, awkward=False)


def same(device, name, *arguments, compiles=False, **options):
    def function(xp, *given):
        return getattr(xp, name)(*given, **options)

    check(device, function, *arguments, sums=True, compiles=compiles)


def test_an_alias_names_what_numpy_means_by_it():
    aliases = {x: getattr(wr, x).__name__ for x in numpy_names.__all__}
    aliases = {alias: name for alias, name in aliases.items() if alias != name}
    assert len(aliases) == 10
    assert all(getattr(np, alias) is getattr(np, name) for alias, name in aliases.items())


def test_array_copies():
    x = wr.array([1, 2], wr.float32)
    wr.array(x)[0] = 5
    assert x.tolist() == [1, 2] and x.dtype == wr.float32 and wr.array(x, copy=None) is x


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("dot", [noise(3), noise(3)], {}),
        ("dot", [noise(2, 5, 3), noise(4, 3, 2)], {}),
        ("dot", [noise(2, 3), noise()], {}),
        ("outer", [noise(2, 3), noise(5)], {}),
        ("cumsum", [noise(2, 3)], {}),
        ("cumprod", [noise(2, 3)], {"axis": 0}),
        ("einsum", ["...ij, kj", noise(2, 5, 3), noise(2, 3)], {}),
        ("einsum", ["ii->i", noise(3, 3)], {}),
        ("einsum", ["ij,j", noise(2, 3, dtype="i1"), noise(3, dtype="u1")], {}),
        ("einsum", ["ij,j", noise(2, 3, dtype="c8"), noise(3)], {}),
        ("pad", [noise(2, 3), 1], {"constant_values": 2}),
        ("pad", [noise(2, 3), [(1, 0), (2, 1)]], {"constant_values": [(1, 2), (3, 4)]}),
        *[("pad", [noise(2, 3), (4, 1), x], {}) for x in ("edge", "reflect", "symmetric", "wrap")],
        ("pad", [noise(0, 3), [(0, 0), (1, 1)], "symmetric"], {}),
        ("median", [noise(3, 2, 5)], {"axis": (2, 0), "keepdims": True}),
        ("median", [noise(2, 3, dtype="i4")], {}),
        ("median", [np.float32([[3e38, 3e38, 0], [1, NAN, 2], [INF, 0, INF]]), 1], {}),
        ("std", [noise(2, 3)], {"ddof": 1}),
    ],
)
def test_functions_are_numpys(software_device, name, arguments, options):
    same(software_device, name, *arguments, **options, compiles=True)


def test_einsum_of_float64_keeps_no_table_of_all_its_terms(fresh_device):
    a = noise(64, 64, dtype="f8")
    with wr.record() as trace:
        same(fresh_device, "einsum", "ij,jk", a, a)
    assert trace.peak_bytes < 64**3 * 8 / 4


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", nan_reductions.__all__)
def test_nan_is_skipped_as_in_numpy(software_device, name):
    x = HOLES[::2] if "arg" in name else HOLES
    same(software_device, name, x, axis=1, compiles=True)
    same(software_device, name, x, **{} if "cum" in name else {"keepdims": True})


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_edges_of_nan_reductions(software_device):
    same(software_device, "nanvar", HOLES, axis=1, ddof=3)
    same(software_device, "nanmax", noise(5, dtype="i4"))
    same(software_device, "median", noise(2, 0), axis=1)
    assert wr.nanmean(np.float16([6e4, NAN, 6e4])).item() == 6e4
    assert wr.nanargmax(HOLES, 1).tolist() == [0, -1, 2]


@pytest.mark.parametrize("equal_nan", [False, True])
def test_closeness(software_device, equal_nan):
    a = np.float32([1, 1, 0, INF, INF, 1, NAN, 1, 10])
    b = np.float32([1.05, 1.2, 1e-9, INF, -INF, INF, NAN, NAN, 9.05])
    same(software_device, "isclose", a, b, 0.1, equal_nan=equal_nan, compiles=True)
    assert bool(wr.allclose(a, a, equal_nan=equal_nan)) is equal_nan
    assert wr.allclose(np.uint8([1]), np.uint8([2]), atol=1)


def test_bincount(software_device):
    x = abs(noise(600, dtype="i8"))
    same(software_device, "bincount", x)
    same(software_device, "bincount", x, minlength=12, compiles=True)
    same(software_device, "bincount", x[:0], minlength=2)
    weighted = wr.bincount(wr.tensor(x, software_device), noise(600))
    assert_equal(weighted, np.bincount(x, noise(600)).astype("f4"), sums=True)


@pytest.mark.parametrize("value", [-1, 3])
def test_a_compiled_bincount_drops_nothing_in_silence(value):
    with pytest.raises(wr.InputError, match="out of range"):
        wr.compile(lambda x: wr.bincount(x, minlength=3))(np.array([0, value])).numpy()


def test_histogram(software_device):
    # Many lie on an edge, or next to one.
    x = np.concatenate([noise(300), np.linspace(-1, 1, 21, dtype="f4")])
    odd = np.append(x, np.float32([NAN, INF, -INF])).reshape(2, -1)
    same(software_device, "histogram", x)
    same(software_device, "histogram", x[:0], 2)
    same(software_device, "histogram", odd, 10, (-1, 1), compiles=True)
    same(software_device, "histogram", x, np.float32([-3, 0, 0.5, 1]), None, False, x * x)
    assert wr.histogram(x, 1, weights=x == x)[0].tolist() == [321]
    density, _ = wr.histogram(x, [-3, 0.5, 1], density=True)
    assert_equal(density, np.histogram(x, [-3, 0.5, 1], density=True)[0].astype("f4"))


def test_a_saved_function_runs_in_onnx_runtime():
    def function(xp, x):
        return xp.nanmedian(xp.pad(x, 1, "wrap"), 0), xp.histogram(x, 3, (0, 6))[0], xp.nanstd(x)

    x = HOLES[::2, :4].copy()
    model = as_onnx(wr.compile(lambda x: function(wr, x), x)).SerializeToString()
    results = onnxruntime.InferenceSession(model).run(None, {"x": x})
    for pair in zip(results, function(np, x), strict=True):
        np.testing.assert_allclose(*pair, 1e-6)


def test_every_ufunc_of_numpy_takes_out():
    ufuncs = [name for name in wr.__all__ if isinstance(getattr(np, name, None), np.ufunc)]
    assert len(ufuncs) > 70
    assert [x for x in ufuncs if "out" not in inspect.signature(getattr(wr, x)).parameters] == []


def test_out_gets_the_result(software_device):
    def function(xp, a, b, half, z):
        given = [
            xp.add(a, 1, out=b),
            xp.matmul(a, b, out=a),
            xp.less(a, b, out=half),
            xp.multiply(a, 2, out=z),
            xp.cumsum(b, 0, out=b),
        ]
        assert [*map(id, given)] == [*map(id, (b, a, half, z, b))]
        return a, b, half, z

    check(software_device, function, *(noise(3, 3, dtype=x) for x in ("f4", "f4", "f2", "c8")))


def test_an_elementwise_out_needs_no_other_memory(fresh_device):
    x, out = (wr.ones(1000, device=fresh_device) for _ in "ab")
    with wr.record() as trace:
        wr.add(x, x, out=out)
    assert trace.peak_bytes == 0 and sum(x.dispatches for x in trace.layers) == 1
    assert wr.negative(np.arange(1000, dtype="f4"), out=out).tolist()[:2] == [0, -1]


@pytest.mark.parametrize("write", [wr.negative, wr.cumsum, None])
def test_a_write_to_a_slice_that_is_lost_gets_a_warning(write):
    x = wr.ones(4)
    with pytest.warns(UserWarning, match="never read"):
        write(x[:2], out=x[2:]) if write else wr.random.default_rng(0).shuffle(x[2:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: wr.add(x, x, out=np.ones(3)), "must be a Tensor"),
        (lambda x: wr.sum(x, out=x), r"float32\[\], which cannot be stored in place of float32\[3"),
        (lambda x: wr.sqrt(x, out=x.astype(wr.int32)), "cannot be stored"),
        (lambda x: wr.var(x, correction=1, ddof=1), "only one"),
        (lambda x: wr.var(x, correction=1j), "a real number"),
        (lambda x: wr.einsum(x, [0]), "must be a string"),
        (lambda x: wr.einsum("ij", x), "does not suit"),
        (lambda x: wr.pad(x, -1), "0 or more"),
        (lambda x: wr.pad(x, [1, 2, 3]), "a pair"),
        (lambda x: wr.pad(x, 1, "mean"), "symmetric"),
        (lambda x: wr.bincount(x), "must be integers"),
        (lambda x: wr.bincount([-1]), "one is -1"),
        (lambda x: wr.bincount([1], x), "shape of the values"),
        (lambda x: wr.histogram(x, "auto"), "must be an integer"),
        (lambda x: wr.histogram(x, [1, 0]), "must increase"),
        (lambda x: wr.histogram(x * NAN), "not finite"),
        (wr.compile(lambda x: wr.histogram(x)), "needs a range"),
        (wr.compile(lambda x: wr.bincount(x > 0)), "needs a minlength"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(wr.InputError, match=message):
        call(wr.ones(3))


@pytest.mark.parametrize(
    ("module", "name", "ending"),
    [
        (wr, "amax", "use max."),
        (wr, "trace", "use linalg.trace."),
        (wr, "polyfit", "numpy.polyfit runs on the host, and reads tensors back."),
        (wr, "nonsense", "has no attribute 'nonsense'"),
        (wr.random, "randint", "use default_rng(seed).integers."),
    ],
)
def test_a_missing_name_gets_advice(module, name, ending):
    with pytest.raises(AttributeError) as caught:
        getattr(module, name)
    assert str(caught.value).endswith(ending)


def test_advice_is_only_for_names_that_numpy_has_and_we_lack():
    names = {name for each in numpy_names._INSTEAD.values() for name in each.split()}
    assert names <= {*np.__all__, *np.random.__all__} - {*wr.__all__, *wr.random.__all__}
