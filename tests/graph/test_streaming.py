"""Weights go from their file to the device in pieces, however they are packed."""

import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import assert_same, build, ints, node, noise, oracle

import wgpu_runtime as wr
from wgpu_runtime.graph import streaming

MICROSOFT = "com.microsoft"
IDS = ints([3, -1, 2047, 3])


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 8, shape, np.uint8).astype(dtype)


def convolution():
    norm = {name: np.abs(noise(508, seed=n)) + 1 for n, name in enumerate("abcd")}
    nodes = [node("Conv", "x w", "h", group=2), node("BatchNormalization", "h a b c d", "y")]
    return nodes, noise(1, 512, 3, 3), {"w": noise(508, 256, 3, 3), **norm}


def transposed_convolution():
    return [node("ConvTranspose", "x w", "y")], noise(1, 512, 2, 2), {"w": noise(512, 250, 3, 3)}


def merged_projections():
    nodes = [node("MatMul", f"x {name}", f"{name}x") for name in "qk"]
    nodes.append(node("Einsum", "qx kx", "y", equation="ij,kl->ik"))
    return nodes, noise(2, 1024), {"q": noise(1024, 1028), "k": noise(1024, 996)}


def integer_product():
    return [node("MatMulInteger", "x w", "y")], codes(2, 2048), {"w": codes(2048, 2050)}


def four_bit_product():
    nodes = [node("DequantizeLinear", "w s", "v", axis=0, block_size=128)]
    weights = {"w": codes(4096, 2050, dtype=ml_dtypes.int4), "s": noise(32, 2050)}
    return [*nodes, node("MatMul", "x v", "y")], noise(2, 4096), weights


def n_bits():
    sizes = {"K": 4096, "N": 2050, "bits": 4, "block_size": 32, "domain": MICROSOFT}
    weights = {"w": codes(2050, 128, 16), "s": noise(2050 * 128), "z": codes(2050, 64)}
    return [node("MatMulNBits", "x w s z", "y", **sizes)], noise(2, 4096), weights


def eight_bit_table():
    nodes = [node("DequantizeLinear", "w s", "v", axis=0), node("Gather", "v x", "y")]
    return nodes, IDS, {"w": codes(2048, 2050, dtype=np.int8), "s": noise(2048)}


def blocked_table(dtype=ml_dtypes.uint4, width=4096, zeros=32):
    weights = {"w": codes(2048, width, dtype=dtype), "s": noise(2048, 32)}
    weights["z"] = codes(2048, zeros, dtype=dtype)
    return [node("GatherBlockQuantized", "w x s z", "y", domain=MICROSOFT)], IDS, weights


def table_of_bytes():
    return blocked_table(np.uint8, 2048, 16)


TABLES = [eight_bit_table, blocked_table, table_of_bytes]
PRODUCTS = [convolution, transposed_convolution, merged_projections, integer_product]


def saved(case, folder):
    nodes, x, weights = case()
    proto = build(nodes, {"x": (x.dtype, [None] * x.ndim)}, constants=weights)
    (expected,) = oracle(proto, {"x": x})
    largest = max(len(weight.raw_data) for weight in proto.graph.initializer)
    onnx.save(proto, folder / "model.onnx", save_as_external_data=True)
    return folder / "model.onnx", x, expected, largest


@pytest.mark.parametrize("case", [*PRODUCTS, four_bit_product, n_bits, *TABLES])
def test_loading_takes_the_largest_weight_and_a_fixed_amount(
    software_device, tmp_path, monkeypatch, case
):
    monkeypatch.setattr(streaming, "_PIECE_BYTES", 1 << 14)
    path, x, expected, largest = saved(case, tmp_path)
    options = {"device": software_device, "takeover_weights": True}
    with wr.Worker(wr.load(path), **options) as worker:
        assert_same(worker.run(x)["y"], expected, 2e-5)
    tracemalloc.start()
    with wr.Worker(wr.load(path), **options):
        _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert largest >= 4 << 20 and peak < largest + (3 << 19)


@pytest.mark.parametrize("takeover", [False, True])
@pytest.mark.parametrize("case", TABLES)
def test_a_quantised_table_beyond_the_budget_goes_by_rows(
    software_device, tmp_path, case, takeover
):
    path, ids, expected, largest = saved(case, tmp_path)
    model, budget = wr.load(path), largest // 16
    options = {"device": software_device, "takeover_weights": takeover}
    with wr.Worker(model, budget_bytes=budget, **options) as worker:
        assert_same(worker.run(ids)["y"], expected)
        assert_same(worker.run(np.tile(ids, (20, 1)))["y"], np.tile(expected, (20, 1, 1)))
        assert_same(worker.run(ids[:0])["y"], expected[:0])
        with pytest.raises(wr.InputError, match="out of range"):
            worker.run(ids + 1)
        assert worker.storage.allocator.stats.peak_bytes <= budget
    assert "rows of the table 'w" in " ".join(
        wr.plan(model, {"x": (1, 4)}, budget_bytes=budget).notes
    )
