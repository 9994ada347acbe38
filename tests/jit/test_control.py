"""`cond`, `while_loop` and `scan`: eagerly, compiled, and saved for ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from array_checks import as_onnx

import wgpu_runtime as wr
from wgpu_runtime.memory import Staging
from wgpu_runtime.pytrees import flatten

pytestmark = pytest.mark.filterwarnings("error")

X = np.float32([1, 2, 3, 4, 5])


def check(device, function, *arguments, expected, nodes=None):
    """`nodes` are the control operators of the main graph."""
    compiled, wanted = wr.compile(function), flatten(expected, lambda x: x is not None)
    for run in (function, compiled):
        found = flatten(run(*(wr.tensor(x, device) for x in arguments)), lambda x: x is not None)
        by_path = dict(zip(found.paths, found.leaves, strict=True))
        assert by_path.keys() == set(wanted.paths)
        assert all(x.device is device for x in found.leaves)
        for actual, value in zip(map(by_path.get, wanted.paths), wanted.leaves, strict=True):
            np.testing.assert_allclose(
                actual.numpy(), np.asarray(value, actual.dtype), 1e-6, strict=True
            )
    onnx.checker.check_model(proto := as_onnx(compiled), full_check=True)
    if nodes is not None:
        assert [x.op_type for x in proto.graph.node if x.op_type in ("If", "Loop", "Scan")] == nodes
        session = onnxruntime.InferenceSession(proto.SerializeToString())
        results = session.run(None, dict(zip(compiled.inputs, arguments, strict=True)))
        for pair in zip(results, wanted.leaves, strict=False):
            np.testing.assert_allclose(*pair, 1e-6)


@pytest.mark.parametrize("sign", [1, -1])
def test_cond_takes_one_branch(device, sign):
    def function(x):
        return wr.cond(x.sum() > 0, lambda x: {"a": x, "b": 1.0}, lambda x: {"b": 2, "a": x * x}, x)

    expected = {"a": X, "b": 1} if sign > 0 else {"a": X * X, "b": 2}
    check(device, function, sign * X, expected=expected, nodes=["If"])


@pytest.mark.parametrize(("start", "steps"), [(6, 8), (1, 0)])
def test_while_loop_counts_collatzs_steps(device, start, steps):
    def step(state):
        n, count = state
        return wr.cond(n % 2, lambda: 3 * n + 1, lambda: n // 2), count + 1

    def function(n):
        return wr.while_loop(lambda state: state[0] != 1, step, (n, 0))

    check(device, function, np.array(start), expected=(1, steps), nodes=["Loop"])


def running(total, x):
    total += x["a"] * x["b"]
    return total, (total, None)


@pytest.mark.parametrize(
    ("unroll", "nodes"), [(1, ["Scan"]), (2, ["Scan"]), (True, []), (False, ["Scan"])]
)
@pytest.mark.parametrize("reverse", [False, True])
def test_scan_stacks_its_results(software_device, reverse, unroll, nodes):
    def function(start, x):
        return wr.scan(running, start, {"a": x, "b": x}, None, reverse, unroll), start

    way = slice(None, None, -1 if reverse else 1)
    expected = (56, (1 + np.cumsum(X[way] ** 2)[way], None)), 1
    check(software_device, function, np.ones((), "f4"), X, expected=expected, nodes=nodes)


def test_scan_of_a_length_alone(device):
    def function(x):
        return wr.scan(lambda pair, _: (pair[::-1], pair[0]), (x, -x), length=3)

    check(device, function, X, expected=((-X, X), np.stack([X, -X, X])), nodes=["Loop"])


def test_scan_of_no_rounds_has_the_right_shapes(software_device):
    def function(x, rows):
        return wr.scan(lambda x, row: (x + row, x * x), x, rows)

    none = np.zeros((0, 5), "f4")
    check(software_device, function, X, none, expected=(X, none))


def test_complex_values_are_carried(software_device):
    def function(z):
        return wr.scan(lambda c, row: (c * row, c), z[0:1], z)

    z = (X + 1j).astype("c8")
    products = z[0] * np.cumprod([1, *z])[:, None]
    check(software_device, function, z, expected=(products[-1], products[:-1]))


def test_bodies_may_write_to_the_tensors_around_them(software_device):
    def function(x):
        before, grid = x.copy(), x.reshape(1, 5)

        def double():
            grid[0, :2] *= 2

        def step(count, _):
            wr.cond(count != 1, double, lambda: None)
            return count + 1, x.sum() - before.sum()

        return wr.scan(step, 0, length=3)[1], x

    expected = np.array([3, 3, 9]), np.array([4, 8, 3, 4, 5])
    check(software_device, function, X, expected=expected, nodes=["Loop"])


def test_loops_draw_the_numbers_of_eager_ones(software_device):
    def walk(rng):
        def until_large(_, __):
            return None, wr.while_loop(lambda x: x < 0.7, lambda _: rng.random(), 0.0)

        return wr.scan(until_large, None, length=4)[1], rng.random()

    rng, twin, compiled = wr.random.default_rng(0), wr.random.default_rng(0), wr.compile(walk)
    for _ in range(2):
        assert [x.tolist() for x in compiled(rng)] == [x.tolist() for x in walk(twin)]


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("has_rows", [False, True])
def test_a_loop_of_known_length_reads_nothing_back(fresh_device, monkeypatch, compiles, has_rows):
    def function(x, rows):
        return wr.scan(lambda x, _: (x + 1, x), x, rows if has_rows else None, 70)

    x, rows, read = wr.tensor(X, fresh_device), wr.zeros(70, device=fresh_device), []
    start = Staging.__init__
    with monkeypatch.context() as patch:
        patch.setattr(Staging, "__init__", lambda *x: read.extend(x[2]) or start(*x))
        last, _ = (wr.compile(function) if compiles else function)(x, rows)
        assert not read
        assert np.array_equal(last, X + 70) and read


def leak(x):
    kept = []
    wr.scan(lambda x, _: (x, kept.append(x + 1)), x, length=2)
    return kept[0] + 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("function", "message", "eagerly"),
    [
        (lambda x: wr.cond(x > 0, lambda: x, lambda: x), "any or all", True),
        (lambda x: wr.cond(x.sum() > 0, lambda: x, lambda: (x, x)), "differ in structure", False),
        (
            lambda x: wr.while_loop(lambda x: True, lambda x: x[1:], x),
            r"\[5\] and float32\[4\]",
            True,
        ),
        (lambda x: wr.scan(lambda c, x: (c + x, None), 0, x), "int64.* and float64", True),
        (lambda x: wr.scan(lambda c, x: c, x, x), "a pair", True),
        (lambda x: wr.scan(lambda c, x: (c, x), x, x, length=4), "one number of rounds", True),
        (lambda x: wr.scan(lambda c, x: (c, x), x), "one number of rounds", True),
        (leak, "exists only there", False),
    ],
)
def test_misuse_is_named(function, message, eagerly):
    for run in [wr.compile(function)] + [function] * eagerly:
        with pytest.raises(wr.InputError, match=message):
            run(wr.tensor(X))
