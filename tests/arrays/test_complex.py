"""Complex tensors against NumPy: eagerly, compiled, and as saved ONNX."""

import numpy as np
import onnx
import onnxruntime
import pytest
from array_checks import COMPLEX, as_onnx, assert_close_complex, assert_equal, check, values

import wgpu_runtime as wr
from wgpu_runtime.arrays.ufuncs import COMPLEX_RULES
from wgpu_runtime.dtypes import as_pairs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Array functions run on")

BINARY = [name for name in COMPLEX_RULES if getattr(getattr(np, name), "nin", 1) == 2]
UNARY = [*(name for name in COMPLEX_RULES if name not in BINARY), "real", "imag", "conj", "angle"]


def grid(dtype, *magnitudes):
    """All pairs of these parts, in both signs."""
    parts = np.array([*magnitudes, *(-x for x in magnitudes)], np.finfo(dtype).dtype)
    return np.stack(np.meshgrid(parts, parts), -1).view(dtype).reshape(-1)


def expected_of(name, z):
    """NumPy's result, but for the cases where it departs from the standard or loses digits."""
    wide = z.astype(np.clongdouble)
    result = 1 / wide if name == "reciprocal" else getattr(np, name)(wide)
    if name == "log1p":
        series = wide - wide**2 / 2 + wide**3 / 3
        result = np.where((abs(wide) < 1e-5) & (wide != 0), series, result)
    if name == "expm1":
        result = np.where(abs(wide.real) < 1, result, np.exp(wide) - 1)
        result = np.where(np.isfinite(wide.imag), result, np.exp(wide) - 1)
    if name == "sign":
        length = abs(wide)
        result = np.where(length == 0, 0, wide)
        result.real, result.imag = (x / np.where(length, length, 1) for x in (wide.real, wide.imag))
    return result.astype(getattr(np, name)(z).dtype)


def awkward(name, dtype):
    large = 1e15 if name == "square" else 1e30  # Products overflow on their own, as in NumPy.
    z = grid(dtype, 0.0, 1e-30, 1e-6, 0.3, 1.0, 2.5, 30.0, large, np.inf, np.nan)
    return z, expected_of(name, z)


def assert_same_values(name, z, actual, expected):
    if expected.dtype.kind != "c":
        return assert_equal(actual, expected)
    actual = np.array(actual)
    # Beside NaN, the sign of an infinity is not specified.
    for result in (actual, expected):
        for part, other in ((result.real, result.imag), (result.imag, result.real)):
            part[np.isnan(other)] = abs(part[np.isnan(other)])
    assert_close_complex(actual, expected)


@pytest.mark.parametrize("name", UNARY)
def test_functions_keep_branch_cuts_and_special_values(software_device, name):
    z, expected = awkward(name, "c8")
    assert_same_values(name, z, getattr(wr, name)(wr.tensor(z, software_device)), expected)


@pytest.mark.parametrize("name", ["abs", "sqrt", "exp", "log"])
def test_functions_in_double_precision(software_device, name):
    z, expected = awkward(name, "c16")
    assert_same_values(name, z, getattr(wr, name)(wr.tensor(z, software_device)), expected)


@pytest.mark.parametrize("name", BINARY)
def test_binary_functions_broadcast(software_device, name):
    z = grid("c8", 0.0, 0.5, 2.0, *[1e30, np.inf, np.nan] * (name != "pow"))
    if name in ("multiply", "divide"):  # NumPy may fuse the products, so none must overflow.
        z = z[np.isfinite(z) & (abs(z) < 9)]
    given = [wr.tensor(x, software_device) for x in (z[:, None], z)]
    assert_equal(getattr(wr, name)(*given), getattr(np, name)(z[:, None], z))


def test_division_does_not_overflow_early(software_device):
    z = wr.tensor([3e30 + 4e30j, 3e-30 + 4e-30j], software_device)
    assert_equal(z / z.conj(), np.full(2, -0.28 + 0.96j, "c8"))


def test_every_function_is_saved_in_operators_that_onnx_runtime_has(tmp_path):
    z = values((7,), "c8", awkward=False)

    def everything(xp, z):
        unary = [getattr(xp, name)(z) for name in UNARY]
        return unary + [getattr(xp, name)(z, z[::-1]) for name in BINARY] + [z @ z, xp.prod(z)]

    wr.compile(lambda z: everything(wr, z), z).save(tmp_path / "complex.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "complex.onnx")
    results = session.run(None, {"z": as_pairs(z)})
    for actual, expected in zip(results, everything(np, z), strict=True):
        expected = as_pairs(np.asarray(expected)) if expected.dtype.kind == "c" else expected
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-5)


def test_types_are_promoted_as_in_numpy(software_device):
    def function(xp, z, x, n):
        numbers = x * 1j, 2 - z, z**2, z**-1, xp.where(x > 0, z, 1.5), xp.where(z, x, 0)
        return *numbers, z + x, z + n, z.astype("c16"), z.astype(bool), n.astype("c8")

    operands = (values((5,), dtype, awkward=False) for dtype in ("c8", "f4", "i4"))
    check(software_device, function, *operands)
    defaults = wr.asarray([1j, 2]), wr.full(2, 1j), wr.linspace(0, 1j, 3), wr.add(1.0, 1j)
    assert {x.dtype for x in defaults} == {wr.complex64, wr.result_type(1j, 2.0)}
    assert wr.asarray(0.1j, wr.complex128).item() == 0.1j
    assert wr.isdtype(wr.complex64, "complex floating") and wr.finfo(wr.complex128).bits == 64


@pytest.mark.parametrize("dtype", COMPLEX)
def test_elements_move_with_their_bits(software_device, dtype):
    def function(xp, z, at):
        here = {"device": software_device} if xp is wr else {}
        made = xp.eye(2, dtype=dtype, **here), xp.full_like(z, 1 - 2j), xp.tril(z)
        parts = z[1:, ::-1], z[..., 0], z[None, 1], z[at], z[at, at], z[:0], z.T, z.reshape(-1)
        joined = xp.concat([z, z[:1]]), xp.stack([z, z], -1), xp.tile(z, 2), xp.roll(z, 1)
        parts = [part.copy() for part in parts]
        z[0, 1:] = z[1, :-1]
        z[at, 0] = 3j
        z[..., -1] = [1j, 2, 3]
        return *made, *parts, *joined, xp.take_along_axis(z, at[None], 1), z

    check(software_device, function, values((3, 4), dtype), np.array([2, 0]))
    z = values((3, 4), dtype)
    check(software_device, lambda xp, z: (z[z != 0], *xp.nonzero(z)), z, compiles=False)
    check(software_device, lambda xp, z: z[z != 0] * 2, values((3,), dtype, awkward=False))


def test_sums_and_products(software_device):
    def function(xp, z, x):
        totals = z.sum(), z.mean(0), z.prod(1), z[:0].prod(), z.var(), z.std(1), z.any()
        running = xp.cumulative_sum(z, axis=1), xp.cumulative_prod(z, axis=1), xp.diff(z)
        return *totals, *running, z @ z.T, z @ x.T, xp.vecdot(z, z[0]), xp.tensordot(z, z)

    z, x = (values((3, 5), dtype, awkward=False) for dtype in ("c8", "f4"))
    check(software_device, function, z, x, sums=True)


def test_a_compiled_chain_is_fused_and_writes_to_its_argument(software_device):
    c = wr.tensor(values((6,), "c8", awkward=False) / 4, software_device)

    def orbit(z):
        for _ in range(3):
            z *= z
            z += c
        return z, abs(z)

    eager, z = (wr.zeros(6, wr.complex64, device=software_device) for _ in range(2))
    compiled = wr.compile(orbit)
    assert compiled(z)[0] is z and z.tolist() == orbit(eager)[0].tolist()
    onnx.checker.check_model(as_onnx(compiled), full_check=True)
    assert [x.shape for x in compiled.inputs] == [(6, 2)]
    before = software_device.stats.dispatches
    compiled(z)
    assert software_device.stats.dispatches - before < 12  # Of over 40 operators.


def test_results_share_nothing(software_device):
    z = wr.tensor([1j, 2j], software_device)
    twice = wr.compile(lambda z: (z.copy(), (y := z + 1), y.copy()))
    results = [*twice(z), z.real, z.imag, z.conj(), z.astype(z.dtype), wr.prod(z, ()), z[:]]
    for index, result in enumerate(results):
        result[...] = index
    assert [x.tolist() for x in results] == [[index] * 2 for index in range(len(results))]
    assert z.tolist() == [1j, 2j]


def test_single_elements_and_the_host(software_device):
    z = wr.zeros(2, wr.complex64, device=software_device)
    z[1] = 3 + 4j
    assert abs(z).tolist() == [0, 5] and z[1] == 3 + 4j and complex(z.sum()) == 3 + 4j
    assert repr(z) == "Tensor(complex64[2], gpu)" and "3.+4.j" in str(z) in z._repr_html_()
    on_host = wr.Tensor(wr.ArrayTensorData(np.array([1j, 2], "c8")), 2)
    assert (on_host * z).tolist() == [0, 6 + 8j] and np.from_dlpack(z).tolist() == [0, 3 + 4j]


@pytest.mark.filterwarnings("ignore:These layers run on the host")
def test_without_float64_the_host_computes_complex128(hardware_device):
    check(hardware_device, lambda xp, z: (z * z, z[::-1]), values((3,), "c16", awkward=False))


@pytest.mark.filterwarnings("ignore:These layers run on the host")
def test_a_model_with_a_complex_input_takes_a_tensor():
    model = wr.load(
        onnx.parser.parse_model(
            '<ir_version: 10, opset_import: ["": 21]> g (complex64[2] z) => (complex64[2] y)'
            "{ y = Identity(z) }"
        )
    )
    assert wr.Worker(model).run(wr.tensor([1j, 2]))["y"].tolist() == [1j, 2]
    with pytest.raises(wr.UnsupportedError, match="only on the host"):
        wr.compile(lambda z: model(z), wr.tensor([1j, 2]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda z: z < z, "not defined for complex"),
        (lambda z: z.max(), "not defined for complex"),
        (lambda z: z.clip(0, 1), "not defined for complex"),
        (lambda z: wr.sort(z), "not defined for complex"),
        (lambda z: wr.op("Softmax", z), "not defined for complex"),
        (lambda z: wr.copysign(z, z), "not defined"),
        (lambda z: z.astype(wr.float32), "no imaginary part"),
        (lambda z: z.real.__iadd__(z), "cannot be stored in place"),
        (lambda z: z.real.__setitem__(..., z), "no imaginary part"),
        (lambda z: z.real.__setitem__(0, 1j), "Pass numbers that fit"),
        (lambda z: wr.full(2, 1j, wr.float32), "cannot hold"),
        (lambda z: z + wr.zeros(3), "broadcast"),
    ],
)
def test_what_has_no_meaning_is_refused(call, message):
    with pytest.raises(wr.InputError, match=message):
        call(wr.tensor([1j, 2]))
