"""Reductions, and the operators that find extremes."""

import ml_dtypes
import numpy as np
import pytest
from float64 import run_float64
from graphs import assert_same, build, check_op, floats, ints, node, noise, run, run_op
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from layouts import small_device

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INF, NAN = np.inf, np.nan
REDUCTIONS = {
    "ReduceSum": np.sum,
    "ReduceMean": np.mean,
    "ReduceProd": np.prod,
    "ReduceMax": lambda x, **where: np.max(x, initial=-INF, **where),
    "ReduceMin": lambda x, **where: np.min(x, initial=INF, **where),
    "ReduceL1": lambda x, **where: np.sum(np.abs(x), **where),
    "ReduceL2": lambda x, **where: np.sqrt(np.sum(x * x, **where)),
    "ReduceSumSquare": lambda x, **where: np.sum(x * x, **where),
    "ReduceLogSum": lambda x, **where: np.log(np.sum(x, **where)),
    "ReduceLogSumExp": np.logaddexp.reduce,
}


def run_transposed(device, op_type, x, order, axes=None, **attributes):
    """The operator reads `x` from memory whose axes are in `order`."""
    inputs = {"stored": np.ascontiguousarray(x.transpose(order))}
    nodes = [
        node("Transpose", "stored", "x", perm=np.argsort(order).tolist()),
        node(op_type, "x" if axes is None else "x axes", "y", **attributes),
    ]
    constants = {} if axes is None else {"axes": ints(*axes)}
    return run(build(nodes, inputs, constants=constants), inputs, device)[0]


@settings(max_examples=40)
@given(data=st.data(), op_type=st.sampled_from(list(REDUCTIONS)), keepdims=st.booleans())
def test_any_axes_in_any_layout(device, data, op_type, keepdims):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 4, 20, 0]), min_size=1, max_size=4))
    order = data.draw(st.permutations(range(len(shape))))
    axes = data.draw(st.lists(st.sampled_from(order), unique=True))
    noop = data.draw(st.booleans())
    x = 1 + noise(*shape) / 100
    options = {"keepdims": int(keepdims), "noop_with_empty_axes": int(noop)}
    y = run_transposed(device, op_type, x, order, [a - x.ndim for a in axes], **options)
    chosen = tuple(axes if axes or noop else order)
    expected = REDUCTIONS[op_type](x.astype("f8"), axis=chosen, keepdims=keepdims)
    assert_same(y, np.asarray(expected, "f4"), 1e-4 if op_type == "ReduceProd" else 1e-5)


@given(
    op_type=st.sampled_from(["ReduceSum", "ReduceMean", "ReduceMax", "ReduceL1", "ArgMin"]),
    dtype=st.sampled_from(["float32", "int32", "int64"]),
    shape=array_shapes(min_dims=2, max_dims=2, max_side=9),
    axis=st.integers(-2, 1),
)
def test_old_opsets_agree_with_onnx_runtime(hardware_device, op_type, dtype, shape, axis):
    x = (noise(*shape) * 50).astype(dtype)
    attributes = {"axis": axis} if op_type == "ArgMin" else {"axes": [axis]}
    check_op(hardware_device, op_type, x, opset=12, **attributes)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
@pytest.mark.parametrize("shape", [(1, 1, 100_000), (2, 20, 5001), (1, 3, 70_001)])
def test_long_rows(device, shape, order):
    assert (run_transposed(device, "ReduceSum", np.ones(shape, "f4"), order, [2]) == shape[2]).all()
    x = noise(*shape)
    y = run_transposed(device, "ArgMax", x, order, axis=2)
    assert_same(y, x.argmax(2, keepdims=True))


def test_more_than_one_binding(hardware_device):
    x = np.zeros(2**25 + 8, np.float32)
    x[[5, -3]] = 1, 2
    assert run_op(hardware_device, "ReduceSum", x).tolist() == [3]
    assert run_op(hardware_device, "ArgMax", x).tolist() == [x.size - 3]


@pytest.mark.parametrize("axis", [0, 1])
def test_rows_and_centers_are_cut_into_pieces(axis):
    device, x = small_device(2048), noise(24, 1000)
    y = run_op(device, "ReduceLogSumExp", x, axes=[axis], opset=13)
    assert_same(y, np.logaddexp.reduce(x, axis, keepdims=True))
    assert_same(run_op(device, "ArgMin", x, axis=axis), x.argmin(axis, keepdims=True))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_are_summed_in_float32(device, dtype):
    y = run_op(device, "GlobalAveragePool", np.full((1, 1, 256, 256), 2, dtype), opset=22)
    assert (y.dtype, y.item()) == (dtype, 2)


@pytest.mark.parametrize("op_type", ["ReduceMax", "ReduceMin", "ReduceLogSumExp"])
def test_nan_and_infinity(device, op_type):
    x = np.array([[1, NAN, 2], [INF, 1, -INF], [-INF] * 3, [1000, 1000, -1000]], np.float32)
    assert_same(run_op(device, op_type, x, ints(1), keepdims=0), REDUCTIONS[op_type](x, axis=1))


def test_integers_are_exact(hardware_device):
    def reduced(op_type, *values, dtype=np.int64):
        return run_op(hardware_device, op_type, np.array(values, dtype)).item()

    assert reduced("ReduceSum", 2**60, 1, -(2**32)) == 2**60 + 1 - 2**32
    assert reduced("ReduceProd", 2**31 + 1, -3, 2**20) == (2**31 + 1) * -3 * 2**20
    assert reduced("ReduceMin", 2**63, 2**63 - 1, dtype=np.uint64) == 2**63 - 1
    assert reduced("ReduceMax", -128, -5, dtype=np.int8) == -5
    assert reduced("ReduceMin", True, False, dtype=bool) is False
    assert reduced("ReduceMean", -(2**31), -(2**31), -3, dtype=np.int32) == -((2**32 + 3) // 3)
    assert reduced("ReduceL2", 2**30 + 1, 1, dtype=np.int32) == 2**30 + 1
    assert reduced("ReduceLogSum", 20, 1) == 3
    assert reduced("ReduceLogSumExp", *[2**60] * 3, -(2**63)) == 2**60 + 1
    assert reduced("ReduceLogSumExp", -9, -9) == -8


def test_float64_keeps_its_digits(software_device):
    x = 1 + noise(3, 50, dtype="f8") * 1e-9
    for op_type in ("ReduceMean", "ReduceMax", "ReduceL2", "ReduceLogSumExp"):
        proto = build([node(op_type, "x axes", "y")], {"x": x}, constants={"axes": ints(1)})
        (y,) = run_float64(proto, {"x": x}, software_device)
        assert_same(y, REDUCTIONS[op_type](x, axis=1, keepdims=True), 1e-15)


@given(
    dtype=st.sampled_from(["float32", "float16", "int8", "uint32", "int64"]),
    largest=st.booleans(),
    last=st.booleans(),
    axis=st.integers(0, 1),
    seed=st.integers(0, 9),
)
def test_extremes_with_ties(hardware_device, dtype, largest, last, axis, seed):
    pool = floats(0, -0.0, -1, 2, INF, -INF, NAN) if "float" in dtype else noise(4, dtype=dtype)
    x = np.random.default_rng(seed).choice(pool.astype(dtype), (3, 20))
    op_type, find = ("ArgMax", np.argmax) if largest else ("ArgMin", np.argmin)
    expected = x.shape[axis] - 1 - find(np.flip(x, axis), axis) if last else find(x, axis)
    y = run_op(hardware_device, op_type, x, axis=axis, keepdims=0, select_last_index=int(last))
    assert_same(y, expected)


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_hardmax(hardware_device, opset, axis):
    check_op(hardware_device, "Hardmax", noise(3, 4, 5).round(), axis=axis, opset=opset)


@pytest.mark.parametrize("p", [1, 2, 5])
def test_global_lp_pool(hardware_device, p):
    check_op(hardware_device, "GlobalLpPool", noise(2, 3, 4, 5), p=p)


@pytest.mark.parametrize("shape", [(1, 1), (70, 3, 3), (2, 2, 12, 12), (3, 40, 40)])
def test_determinants(hardware_device, shape):
    x = noise(*shape)
    expected = np.asarray(np.linalg.det(x.astype("f8")), "f4")
    assert_same(run_op(hardware_device, "Det", x), expected, 1e-4)


def test_determinants_at_the_edges(hardware_device):
    x = np.stack([np.ones((4, 4)), np.diag([1e30, 1e30, 1e-30, 1e-30])[::-1], np.eye(4) * 1e30])
    y = run_op(hardware_device, "Det", np.concatenate([x, x[:1] * NAN]).astype("f4"))
    assert_same(y, floats(0, 1, INF, NAN))
