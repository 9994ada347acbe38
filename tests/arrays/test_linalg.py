"""`wr.linalg` against NumPy: eagerly, compiled, and saved and loaded again."""

import numpy as np
import pytest
import scipy.linalg
from array_checks import assert_equal, check, values

import wgpu_runtime as wr
from wgpu_runtime import linalg

pytestmark = pytest.mark.usefixtures("quiet_fallback")

INF = float("inf")


def noise(*shape, dtype="f4"):
    return values(shape, dtype, awkward=False)


def conditioned(*shape, dtype="f4"):
    """With singular values from 1 to 2, and no pattern that would spare a solver its pivoting."""
    u, s, vh = np.linalg.svd(noise(*shape, dtype=dtype), full_matrices=False)
    return ((u * np.linspace(1, 2, s.shape[-1])) @ vh).astype(dtype)


def definite(*shape, dtype="f4"):
    a = conditioned(*shape, dtype=dtype)
    return a @ a.conj().mT


def run(device, name, *operands, **options):
    results = getattr(linalg, name)(*(wr.tensor(x, device) for x in operands), **options)
    return [x.numpy() for x in results] if isinstance(results, tuple) else results.numpy()


def assert_close(actual, expected):
    assert_equal(
        np.asarray(actual)[()] if np.ndim(actual) == 0 else wr.tensor(actual), expected, True
    )


def same(device, name, *operands, compiles=False, **options):
    def function(xp, *given):
        return getattr(xp.linalg, name)(*given, **options)

    check(device, function, *operands, sums=True, compiles=compiles)


# One kernel takes the first, and the second has three panels, the last of them ragged.
SQUARES = [(70, 3, 3), (2, 40, 40)]


@pytest.mark.parametrize("shape", SQUARES)
def test_square_factorisations_are_numpys(device, shape):
    a = conditioned(*shape)
    same(device, "solve", a, noise(*shape))
    same(device, "inv", a)
    same(device, "det", a)
    same(device, "slogdet", a)
    same(device, "qr", a)
    same(device, "cholesky", np.tril(definite(*shape)) + np.triu(a, 1))


def test_float64_keeps_its_digits(software_device):
    a = conditioned(2, 20, 20, dtype="f8")
    for name in ("inv", "slogdet", "qr"):
        same(software_device, name, a)
    same(software_device, "cholesky", a @ a.mT, upper=True)


def test_complex_matrices(software_device):
    a = conditioned(2, 20, 20, dtype="c8")
    same(software_device, "solve", a, noise(20), compiles=True)
    for name in ("det", "slogdet", "eigvalsh"):
        same(software_device, name, a)
    same(software_device, "cholesky", definite(*a.shape, dtype="c8"), upper=True)
    same(software_device, "pinv", a[..., :2, :], compiles=True)
    q, r = run(software_device, "qr", a)
    assert_close(q @ r, a)
    assert_close(q.conj().mT @ a, np.triu(r))
    ones = np.ones_like(a) * (1 + 2j)
    assert not run(software_device, "det", ones).any()
    with pytest.raises(linalg.LinAlgError, match="singular"):
        run(software_device, "inv", ones)


@pytest.mark.parametrize("a", [noise(2, 4, 4), noise(3, 3, dtype="c8"), np.eye(2, dtype="f4")])
def test_eig_is_always_complex(software_device, a):
    w, v = run(software_device, "eig", a)
    assert_close(v * w[..., None, :], a @ v)
    assert np.allclose(np.linalg.norm(v, axis=-2), 1)
    assert_close(wr.compile(lambda a: linalg.eigvals(a))(a).numpy(), w.astype("c8"))


def test_a_matrix_of_several_blocks(software_device):
    """On an old lavapipe, one loop over all of it would be cut short in silence."""
    a = conditioned(600, 600)
    for name in ("inv", "slogdet"):
        same(software_device, name, a)
    same(software_device, "cholesky", a @ a.T)
    q, r = run(software_device, "qr", a)
    assert_close(q @ r, a)
    assert_close(q.T @ q, np.eye(600, dtype="f4"))


@pytest.mark.parametrize(
    ("left", "right"),
    [((3, 3), (3,)), ((2, 3, 3), (3,)), ((3, 3), (5, 3, 2)), ((2, 1, 3, 3), (4, 3, 1))],
)
def test_solve_broadcasts(software_device, left, right):
    same(software_device, "solve", conditioned(*left), noise(*right), compiles=True)


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("unit_diagonal", [False, True])
def test_solve_triangular_reads_one_triangle(device, lower, unit_diagonal):
    a, b = noise(40, 40) / 40 + 2 * np.eye(40, dtype="f4"), noise(40, 40)
    options = {"lower": lower, "unit_diagonal": unit_diagonal}
    expected = scipy.linalg.solve_triangular(a, b, **options)
    assert_close(run(device, "solve_triangular", a, b, **options), expected)
    model = wr.compile(lambda a, b: linalg.solve_triangular(a, b, **options), a, b)
    assert_close(wr.Worker(model, backend="cpu").run({"a": a, "b": b})["output"], expected)


@pytest.mark.parametrize("shape", [(2, 5, 3), (2, 3, 5), (20, 40), (40, 20), (0, 3), (3, 0)])
def test_qr_of_any_shape_is_numpys(software_device, shape):
    for mode in ("reduced", "complete", "r"):
        same(software_device, "qr", conditioned(*shape), mode=mode)


@pytest.mark.parametrize(
    "a",
    [
        noise(2, 70001, 4),
        np.ones((2050, 4), "f4"),
        np.zeros((4, 4), "f4"),
        noise(4, 4) * np.float32(1e30),
        noise(4, 4) * np.float32(1e-30),
        np.vander(np.linspace(0, 1, 40, dtype="f4")),
    ],
    ids=["tall", "tall of rank 1", "zeros", "huge", "tiny", "ill-conditioned"],
)
def test_q_is_orthonormal_whatever_the_matrix(software_device, a):
    q, r = (x.astype("f8") for x in run(software_device, "qr", a))
    assert np.array_equal(r, np.triu(r))
    assert np.abs(q @ r - a).max() <= 1e-5 * np.abs(a).max()
    assert np.abs(q.mT @ q - np.eye(a.shape[-1])).max() < 1e-5


def test_a_complete_q_of_many_like_rows_is_orthonormal(software_device):
    """It is not cut into bands, so its products have long sums."""
    q, _ = run(software_device, "qr", np.ones((2050, 4), "f4"), mode="complete")
    assert np.abs(q.T.astype("f8") @ q[:, :8] - np.eye(2050, 8)).max() < 1e-5


@pytest.mark.parametrize("shape", [(2, 5, 3), (2, 3, 5), (3, 3), (0, 3)])
@pytest.mark.parametrize("full", [False, True])
def test_svd_gives_the_matrix_back(software_device, shape, full):
    a = noise(*shape)
    u, s, vh = run(software_device, "svd", a, full_matrices=full)
    assert [x.shape for x in (u, s, vh)] == [x.shape for x in np.linalg.svd(a, full)]
    assert_close(u[..., : s.shape[-1]] * s[..., None, :] @ vh[..., : s.shape[-1], :], a)
    for gram in (u.mT @ u, vh @ vh.mT):
        assert np.allclose(gram, np.eye(gram.shape[-1]), atol=1e-5)
    same(software_device, "svdvals", a)


def test_eigh_reads_the_lower_triangle(software_device):
    a = noise(2, 5, 5)
    w, v = run(software_device, "eigh", a)
    assert_close(v * w[:, None] @ v.mT, np.tril(a) + np.tril(a, -1).mT)
    same(software_device, "eigvalsh", a)


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("cross", [(2, 3), (4, 1, 3)], {}),
        ("cross", [(3, 2), (3, 1)], {"axis": -2}),
        ("outer", [(3,), (4,)], {}),
        *[("diagonal", [(2, 3, 5)], {"offset": k}) for k in (0, 3, -1, 5, -9)],
        ("trace", [(2, 3, 5)], {"offset": 1}),
        *[("vector_norm", [(3, 5)], {"ord": p, "axis": 1}) for p in (0, 1, 2, 3, -1.5, INF, -INF)],
        ("vector_norm", [(2, 3, 5)], {"axis": (0, 2), "keepdims": True}),
        ("vector_norm", [(0,)], {"ord": INF}),
        *[("matrix_norm", [(2, 5, 3)], {"ord": p}) for p in ("fro", "nuc", 1, -1, 2, -2, INF)],
        ("matrix_norm", [(2, 5, 3)], {"ord": -INF, "keepdims": True}),
        ("norm", [(2, 5, 3)], {}),
        ("norm", [(5, 3)], {"ord": 1}),
        ("norm", [(5, 2, 3)], {"ord": 1, "axis": (2, 0), "keepdims": True}),
        ("pinv", [(2, 5, 3)], {}),
        *[(name, [(2, 0, 0)], {}) for name in ("inv", "det", "slogdet", "cholesky", "eigvalsh")],
        *[(name, [(0, 3, 3)], {}) for name in ("inv", "det", "qr", "pinv")],
    ],
)
def test_functions_are_numpys(software_device, name, shapes, options):
    same(software_device, name, *(noise(*shape) for shape in shapes), **options, compiles=True)


@pytest.mark.parametrize("power", [0, 1, 5, -2])
def test_matrix_power(software_device, power):
    a = conditioned(2, 3, 3)
    check(software_device, lambda xp, x: xp.linalg.matrix_power(x, power), a, sums=True)


def test_rank_deficient_matrices(software_device):
    a, b = noise(5, 2) @ noise(2, 3), noise(5)
    same(software_device, "matrix_rank", a)
    same(software_device, "matrix_rank", np.stack([a, a]), rtol=np.float32([1e-5, 0.99]))
    same(software_device, "pinv", a, rtol=1e-5)
    x, residuals, rank, _ = run(software_device, "lstsq", a, b)
    assert_close(x, np.linalg.lstsq(a, b, 1e-5)[0])
    assert_close(residuals, np.sum((a @ x - b) ** 2, keepdims=True))
    assert rank == 2


def test_integers_give_float64_and_16_bits_stay(software_device):
    same(software_device, "inv", np.array([[1, 2], [3, 4]]))
    a = conditioned(3, 3).astype("f2")
    assert_close(run(software_device, "inv", a), np.linalg.inv(a.astype("f4")).astype("f2"))


def test_the_logarithm_of_a_determinant_that_no_float_holds(software_device):
    a = np.stack([np.diag(np.float32([-1e30, 1e30, 3e38])), np.ones((3, 3), "f4")])
    sign, logarithm = run(software_device, "slogdet", a)
    assert sign.tolist() == [-1, 0]
    assert np.allclose(logarithm, np.linalg.slogdet(a).logabsdet)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (linalg.inv, "singular"),
        (linalg.cholesky, "not positive definite"),
        (lambda a: linalg.solve_triangular(a - 1, a), "singular"),
        (lambda a: linalg.svdvals(a * INF), "converge"),
    ],
)
def test_an_unfit_matrix_raises_numpys_error(device, function, message):
    a = wr.tensor(np.stack([2 * np.eye(3), np.ones((3, 3))]).astype("f4"), device)
    with pytest.raises(np.linalg.LinAlgError, match=message):
        function(a)
    with pytest.raises(linalg.LinAlgError, match=message):
        wr.compile(lambda x: function(x))(a).numpy()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linalg.inv(noise(2, 3)), "same length"),
        (lambda: linalg.qr(noise(3)), "takes a matrix"),
        (lambda: linalg.qr(noise(3, 3), mode="raw"), "mode is"),
        (lambda: linalg.solve(noise(3, 3), noise(2)), "as many rows"),
        (lambda: linalg.cross(noise(2), noise(2)), "length 3"),
        (lambda: linalg.matrix_norm(noise(2, 2), ord=3), "ord is"),
        (lambda: linalg.vector_norm(noise(2), ord="fro"), "ord is"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(wr.InputError, match=message):
        call()


def everything(a):
    gram = a.mT @ a
    parts = [linalg.inv(gram), linalg.cholesky(gram), linalg.qr(a).R, linalg.pinv(a) @ a]
    return sum(parts) * linalg.slogdet(gram).logabsdet + linalg.eigvalsh(gram)


def test_a_saved_function_loads_and_names_its_host_layers(software_device, tmp_path):
    a = conditioned(5, 3)
    expected = everything(wr.tensor(a, software_device)).numpy()
    wr.compile(everything, a).save(tmp_path / "linalg.onnx")
    model = wr.load(tmp_path / "linalg.onnx")
    assert_close(wr.Worker(model, backend="cpu").run({"a": a})["output"], expected)
    with wr.Worker(model, device=software_device) as worker:
        assert_close(worker.run({"a": a})["output"], expected)
        assert sorted(layer.op_type for layer in worker.host_layers) == ["Eigh", "Svd"]


def test_a_trace_tells_the_hosts_steps_from_the_devices(software_device):
    a = wr.tensor(conditioned(5, 3), software_device)
    with wr.record() as trace:
        linalg.qr(a)
    assert not any("host" in layer.op_type for layer in trace.layers)
    with wr.record() as trace:
        linalg.svd(a)
    assert sum("Svd on the host" in layer.op_type for layer in trace.layers) == 1
    assert sum(layer.dispatches for layer in trace.layers)
