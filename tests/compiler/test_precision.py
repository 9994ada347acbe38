import numpy as np
import pytest
from graphs import assert_same, build, check, ints, node, noise, run
from samples import MINILM, sentences

import wgpu_runtime as wr

#: A few roundings to float16, whose spacing is about 1e-3.
TOLERANCE = 5e-3


@pytest.mark.parametrize("optimize", [True, False])
def test_float16_storage_gives_float32_results_from_every_kind_of_layer(device, optimize):
    x = noise(2, 8, 9, 9)
    nodes = [
        node("Conv", "x filters", "conv", pads=[1] * 4),
        node("Relu", "conv", "relu"),
        node("MaxPool", "relu", "pooled", kernel_shape=[2, 2]),
        node("Shape", "pooled", "dims"),
        node("Concat", "pooled pooled", "joined", axis=0),
        node("Reshape", "pooled flat", "rows"),
        node("MatMul", "rows w", "product"),
        node("Split", "product", "left right", axis=1, num_outputs=2),
        node("Mul", "left right", "both"),
        node("Greater", "both huge", "never"),
        node("Softmax", "both", "y"),
    ]
    constants = {"filters": noise(16, 8, 3, 3) / 9, "w": noise(64, 32) / 9}
    constants |= {"flat": ints(-1, 64), "huge": np.float32(1e9)}
    proto = build(nodes, {"x": x}, "y joined dims right never", constants)
    check(proto, {"x": x}, device, TOLERANCE, precision="float16", optimize=optimize)


def test_sums_are_float32_and_weights_out_of_range_stay_so():
    x, w = np.ones((2, 4096), np.float32), np.ones((4096, 4), np.float32)
    for scale in (1, 2**20):
        proto = build(
            [node("MatMul", "x w", "y")], {"x": x}, constants={"w": w * np.float32(scale)}
        )
        assert_same(
            run(proto, {"x": x}, precision="float16")[0], np.full((2, 4), 4096 * scale, "f4")
        )


def test_minilm_takes_about_half_the_memory_and_keeps_its_mask():
    model, inputs = wr.load(MINILM), sentences(3, 16)
    full, half = (wr.Worker(model, precision=name) for name in ("float32", "float16"))
    assert_same(*(each.run(inputs)["last_hidden_state"] for each in (half, full)), TOLERANCE)
    assert half.stats.weight_bytes < 0.51 * full.stats.weight_bytes
    assert half.stats.activation_bytes < 0.55 * full.stats.activation_bytes


def test_masked_scores_squares_and_tiny_weights_keep_their_range():
    inputs = {"x": noise(2, 64) * 100, "keep": np.array([[True], [False]])}
    nodes = [
        node("MatMul", "x w", "a"),
        node("Where", "keep zero low", "mask"),
        node("Add", "a mask", "scores"),
        node("Softmax", "scores", "y"),
        node("Mul", "a a", "squares"),
        node("ReduceSum", "squares", "total"),
        node("MatMul", "x tiny", "small"),
    ]
    constants = {"w": noise(64, 16), "tiny": noise(64, 16) * np.float32(1e-9)}
    constants |= {"zero": np.float32(0), "low": np.finfo(np.float32).min}
    proto = build(nodes, inputs, "y total small", constants)
    check(proto, inputs, tolerance=TOLERANCE, precision="float16")
