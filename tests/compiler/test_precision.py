import dataclasses

import numpy as np
import pytest
from graphs import assert_same, build, check, ints, node, noise, run
from samples import MINILM, sentences

import wgpu_runtime as wr
from wgpu_runtime.gpu import Tuning
from wgpu_runtime.ops import cast_formula
from wgpu_runtime.ops.elementwise.formula import compile_formula
from wgpu_runtime.profiling import tuner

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


class Narrow(Tuning):
    """Takes the n-th of the tiles with narrow arithmetic, as if the tuner had found it fastest."""

    def __init__(self, number):
        super().__init__()
        self.number, self.taken = number, set()

    def choose(self, problem, default, candidates):
        narrow = [x for x in candidates if getattr(x, "arithmetic", "")]
        self.taken.update(x.arithmetic for x in narrow)
        return narrow[self.number] if narrow else default


@pytest.fixture(params=[0, -1])
def narrow(request, device, monkeypatch):
    tuning = Narrow(request.param)
    monkeypatch.setattr(
        device._gpu, "target", dataclasses.replace(device._gpu.target, tuning=tuning)
    )
    return tuning


def test_mixed_precision_multiplies_in_float16_where_it_can_and_sums_in_float32(device, narrow):
    x, w = np.ones((9, 128), np.float32), np.ones((128, 4096), np.float32) / 32
    nodes = [node("MatMul", "x w", "t"), node("MatMul", "t v", "y")]
    proto = build(nodes, {"x": x}, constants={"w": w, "v": np.full((4096, 5), 9, np.float32)})
    check(proto, {"x": x}, device, 0, precision="float16")
    assert not narrow.taken
    (y,) = check(proto, {"x": x}, device, 0, precision="mixed")
    assert y.min() > np.finfo(np.float16).max
    assert narrow.taken == ({"float16"} if device._gpu.target.float16 else set())


@pytest.mark.parametrize("bits", [4, 8])
def test_mixed_precision_multiplies_quantised_weights_in_int8(device, narrow, bits):
    x = noise(2, 11, 64) * np.float32(10) ** np.arange(-30, 36, 3, "f4").reshape(2, 11, 1)
    x[0, 1], x[0, 2, 5], x[0, 3, 40] = 0, np.nan, np.inf
    constants = {"w": noise(37, 2, 4 * bits, dtype=np.uint8), "scales": noise(37, 2) / 2**bits}
    constants |= {"zeros": noise(37, 1, dtype=np.uint8)} if bits == 4 else {}
    options = {"K": 64, "N": 37, "bits": bits, "block_size": 32, "domain": "com.microsoft"}
    nodes = [node("MatMulNBits", " ".join(["x", *constants]), "y", **options)]
    proto = build(nodes, {"x": x}, constants=constants)
    (exact,), (rough,) = (run(proto, {"x": x}, device, precision=p) for p in ("float16", "mixed"))
    assert narrow.taken == {"int8"}
    for actual, expected in zip(rough.reshape(22, 37), exact.reshape(22, 37), strict=True):
        if np.isfinite(expected).all():
            assert_same(actual, expected, 0.02)  # Each activation is rounded to 1 part in 254.
        else:
            assert not np.isfinite(actual).any()


def test_tuning_for_mixed_precision_leaves_the_other_precisions_alone(fresh_device, monkeypatch):
    x = {"x": noise(8, 64)}
    model = wr.load(build([node("MatMul", "x w", "y")], x, constants={"w": noise(64, 32)}))
    model, real = wr.quantize(model, "int8"), tuner.seconds_of

    def results():
        workers = (wr.Worker(model, device=fresh_device, precision=p) for p in ("float32", "mixed"))
        return [worker.run(x)["y"] for worker in workers]

    def handicapped(gpu, launches):
        return real(gpu, launches) + 10 * (not dict(launches[0][0].constants)["tile"].arithmetic)

    before = results()
    monkeypatch.setattr(tuner, "seconds_of", handicapped)
    (finding,) = tuner.tune(model, x, fresh_device, "mixed")
    assert finding.best.endswith("int8")
    exact, rough = results()
    assert_same(exact, before[0], 0)
    assert_same(rough, exact, 0.02)
    assert (rough != before[1]).any()


@pytest.mark.filterwarnings("ignore:invalid value")
def test_every_float16_value_is_read_exactly(device):
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    (y,) = run(build([node("Cast", "x", "y", to=1)], {"x": x}), {"x": x}, device)
    assert_same(y, x.astype(np.float32), 0)


def test_a_result_that_its_store_rounds_is_not_rounded_before(device):
    """Ties, subnormals and overflow come out as if it were."""
    x = np.float32([1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25, 65519, 65520, -np.inf, 0])
    nodes = [node("Neg", "x", "n"), node("Cast", "n", "y", to=10)]
    with np.errstate(over="ignore"):
        expected = (-x).astype(np.float16)
    assert run(build(nodes, {"x": x}), {"x": x}, device)[0].tobytes() == expected.tobytes()
    narrowing, types = cast_formula(expected.dtype), (x.dtype,)
    assert compile_formula(narrowing, types, is_stored=True).code.result == "x0"
    assert compile_formula(narrowing, types).code.result != "x0"
