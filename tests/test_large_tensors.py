"""Tensors beyond one binding, or beyond one axis of workgroups."""

import dataclasses

import numpy as np
import pytest
from conftest import open_device
from graphs import assert_same, build, check, check_op, ints, node, noise, run, run_op

import wgpu_runtime as wr


@pytest.fixture(scope="module")
def cramped():
    """Binds 16 KiB at most, so that small tensors take the paths of huge ones."""
    device = open_device(poison=True)
    device._gpu.target = dataclasses.replace(device._gpu.target, max_binding=16384)
    return device


IMAGE = noise(2, 8, 37, 30)
ROWS = noise(301, 64)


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
    with pytest.raises(wr.UnsupportedError, match=r"CumSum.*78.12 KiB in one binding.*16.00 KiB"):
        run_op(cramped, "CumSum", noise(20_000), np.int64(0), constant=(1,))


def test_a_tensor_beyond_the_largest_buffer_is_refused_by_name(hardware_device):
    nodes = [node("Add", "column row", "y", name="outer")]
    inputs = {"column": noise(10_000, 1), "row": noise(10_000)}
    with pytest.raises(wr.OutOfMemoryError, match=r"'outer'.*400,000,000 bytes.*268,435,456"):
        run(build(nodes, inputs), inputs, hardware_device)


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
