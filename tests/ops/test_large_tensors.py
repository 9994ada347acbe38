"""Tensors beyond one binding, or beyond one axis of workgroups."""

import dataclasses

import numpy as np
import pytest
from conftest import open_device
from graphs import (
    assert_same,
    build,
    check,
    check_op,
    floats,
    ints,
    node,
    noise,
    oracle,
    run,
    run_op,
    single,
)

import wgpu_runtime as wr


@pytest.fixture(scope="module")
def cramped():
    """Binds 16 KiB at most, so that small tensors take the paths of huge ones."""
    device = open_device(poison=True)
    device._gpu.target = dataclasses.replace(device._gpu.target, max_binding=16384)
    return device


IMAGE = noise(2, 8, 37, 30)
ROWS = noise(301, 64)
LONG = noise(19_999)


@pytest.mark.parametrize(
    ("op_type", "arrays", "options"),
    [
        ("Sub", (ROWS, noise(64)), {}),
        ("Neg", (noise(19_999),), {}),
        ("Transpose", (IMAGE,), {"perm": [3, 1, 0, 2]}),
        ("Concat", (ROWS, ROWS), {"axis": 1}),
        ("Softmax", (ROWS,), {}),
        ("LayerNormalization", (ROWS, noise(64)), {}),
        ("ReduceSum", (ROWS, ints(0)), {"constant": (1,)}),
        ("ReduceMax", (ROWS, ints(1)), {"constant": (1,)}),
        ("ReduceMean", (IMAGE,), {}),
        ("Gather", (ROWS, np.arange(-300, 300, 3)), {"constant": (0,)}),
        ("Gather", (ROWS, ints(63, 0)), {"axis": 1}),
        ("MatMul", (ROWS, noise(64, 301)), {"constant": (1,)}),
        ("MatMul", (noise(5, 64), noise(64, 301)), {}),
        ("MatMul", (noise(9, 20, 32), noise(9, 32, 40)), {}),
        ("MatMul", (LONG, LONG), {}),
        ("MatMul", (LONG.astype("f2"), LONG.astype("f2")), {"tolerance": 1e-3}),
        ("MatMul", (noise(19_999, dtype="i8"),) * 2, {}),
        ("MatMul", (noise(2, 3, 5001), noise(5001, 5)), {"constant": (1,)}),
        ("MatMul", (noise(2, 3, 5001), noise(2, 5001, 5)), {}),
        ("MatMul", (noise(2, 3), noise(3, 5001)), {}),
        ("Gemm", (ROWS, ROWS, noise(64)), {"transA": 1, "alpha": 0.5}),
        ("Einsum", (LONG, LONG), {"equation": "i,i"}),
        ("CumSum", (LONG, np.int64(0)), {"constant": (1,)}),
        ("CumSum", (noise(2, 9001), np.int64(1)), {"constant": (1,), "reverse": 1, "exclusive": 1}),
        ("CumSum", (noise(99_001, dtype="i8"), np.int64(0)), {"constant": (1,)}),
        ("CumSum", (ROWS, np.int64(0)), {"constant": (1,)}),
        ("CumSum", (noise(5001, 2), np.int64(0)), {"constant": (1,)}),
        ("TopK", (ROWS, ints(200)), {"constant": (1,), "axis": 0, "outputs": 2}),
        ("TopK", (LONG.round(), ints(50)), {"constant": (1,), "outputs": 2}),
        ("TopK", (noise(9001, 2), ints(3)), {"constant": (1,), "axis": 0, "outputs": 2}),
        ("ArgMax", (LONG,), {}),
        ("Softmax", (LONG,), {}),
        ("DFT", (noise(1, 64, 301, 2), None, np.int64(1)), {"constant": (2,)}),
        ("Det", (noise(1001, 3, 3),), {}),
        ("Gemm", (noise(5, 64), ROWS, noise(301)), {"transB": 1}),
        ("Conv", (IMAGE, noise(12, 8, 3, 3)), {"constant": (1,), "pads": [2, 1, 3, 1]}),
        ("Conv", (IMAGE, noise(12, 8, 1, 1), noise(12)), {"constant": (1,)}),
        ("Conv", (IMAGE[:, :3], noise(4, 3, 3, 3)), {"strides": [2, 1], "dilations": [2, 1]}),
        ("Conv", (IMAGE, noise(8, 1, 3, 3)), {"group": 8, "pads": [1] * 4}),
        ("MaxPool", (noise(1, 2, 90, 70),), {"kernel_shape": [3, 3], "pads": [1] * 4}),
        (
            "AveragePool",
            (noise(1, 2, 90, 70),),
            {"kernel_shape": [3, 3], "pads": [1] * 4, "count_include_pad": 1},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_work_is_done_in_pieces(cramped, op_type, arrays, options):
    check_op(cramped, op_type, *arrays, **options)


def test_an_epilogue_follows_the_pieces(cramped):
    nodes = [node("Conv", "x w", "c", pads=[1] * 4), node("Add", "c x", "y")]
    check(build(nodes, {"x": IMAGE}, constants={"w": noise(8, 8, 3, 3)}), {"x": IMAGE}, cramped)


def test_what_cannot_be_cut_is_refused_clearly(cramped):
    with pytest.raises(wr.UnsupportedError, match=r"TopK.*KiB in one binding.*16.00 KiB"):
        run_op(cramped, "TopK", noise(20_000), ints(20_000), constant=(1,), outputs=2)


def test_a_dot_product_beyond_a_baseline_binding():
    x = np.ones(2**25 + 2**20, np.float32)
    proto = build([node("MatMul", "x x", "y")], {"x": x})
    with open_device(limits="baseline", poison=False) as device:
        assert run(proto, {"x": x}, device)[0] == 34_603_008


def test_a_device_output_beyond_the_largest_buffer_is_refused_by_name(hardware_device):
    nodes = [node("Add", "column row", "y", name="outer")]
    inputs = {"column": noise(10_000, 1), "row": noise(10_000)}
    with pytest.raises(wr.OutOfMemoryError, match=r"'outer'.*400,000,000 bytes.*268,435,456"):
        wr.Worker(wr.load(build(nodes, inputs)), device=hardware_device).execute(inputs)


def test_more_workgroups_than_one_axis_holds():
    x = np.arange(65_535 * 256 + 1, dtype=np.float32) % 1000 - 500
    np.testing.assert_array_equal(run_op(open_device(limits="baseline"), "Relu", x), x.clip(0))


def test_a_table_over_128_mib_in_gather_and_matmul():
    table = np.resize(noise(1009, 768).ravel()[:-1], (50_257, 768))
    nodes = [node("Gather", "table ids", "rows"), node("Gemm", "rows table", "y", transB=1)]
    inputs = {"ids": ints(0, 50_256, 43_691)}
    proto = build(nodes, inputs, "rows y", {"table": table})
    rows, logits = run(proto, inputs, open_device(limits="baseline"))
    np.testing.assert_array_equal(rows, table[inputs["ids"]])
    assert_same(logits, rows @ table.T)


@pytest.fixture(scope="module")
def segmentation():
    """256 MiB: all that a baseline buffer holds, and twice a binding."""
    return np.resize(noise(100_003), (1, 64, 1024, 1024))


SPARSE_WINDOWS = {"kernel_shape": [2, 2], "strides": [7, 7]}


@pytest.mark.parametrize(
    ("op_type", "arrays", "options"),
    [
        ("Slice", (ints(-1), ints(0), ints(3), ints(-31)), {}),
        ("Mul", (noise(64, 1, 1),), {}),
        ("ReduceMax", (ints(1),), {}),
        ("Gather", (ints(1023, 0),), {"axis": 3}),
        ("MatMul", (noise(1024),), {}),
        ("Conv", (noise(4, 64, 3, 3),), {"strides": [11, 11], "pads": [1] * 4}),
        ("Resize", (None, floats(1, 1, 0.125, 0.125)), {"mode": "linear"}),
        ("MaxPool", (), SPARSE_WINDOWS),
        ("AveragePool", (), SPARSE_WINDOWS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_family_at_a_segmentation_models_size(segmentation, op_type, arrays, options):
    proto, inputs = single(op_type, segmentation, *arrays, constant=range(1, 5), **options)
    with open_device(limits="baseline", poison=False) as device:
        (actual,) = run(proto, inputs, device)
    (expected,) = oracle(proto, inputs)
    for channel in range(expected.shape[1]):  # The comparison takes many times its memory.
        assert_same(actual[:, channel], expected[:, channel])


@pytest.mark.parametrize(
    ("op_type", "argument", "options"),
    [("CumSum", np.int64(1), {}), ("TopK", ints(1), {"axis": 1, "outputs": 2})],
)
def test_rows_that_stride_through_that_size_are_planned(segmentation, op_type, argument, options):
    proto, _ = single(op_type, segmentation, argument, constant=(1,), **options)
    assert wr.plan(wr.load(proto)).layers
