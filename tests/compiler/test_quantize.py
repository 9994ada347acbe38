"""`quantize`, and the kernels that read its weights."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import assert_same, build, check, declare, floats, ints, node, noise, oracle
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import small_device

import wgpu_runtime as wr
from wgpu_runtime.compiler.quantization.quantize import quantize


def saved(model, tmp_path):
    model.save(tmp_path / "model.onnx")
    return onnx.load(tmp_path / "model.onnx")


def language_model(opset=17, dtype=np.float32):
    """An embedding, two products, and an output layer that is tied to the embedding."""
    nodes = [
        node("Gather", "table ids", "embedded"),
        node("MatMul", "embedded up", "wide"),
        node("Relu", "wide", "active"),
        node("Gemm", "active down bias", "hidden", transB=1),
        node("ReduceMean", "hidden", "mean", axes=[1]),
        node("Sub", "hidden mean", "centered"),
        node("Transpose", "table", "head"),
        node("MatMul", "centered head", "y"),
    ]
    shapes = {"table": (301, 128), "up": (128, 256), "down": (128, 256), "bias": (128,)}
    constants = {name: (noise(*shape) / 8).astype(dtype) for name, shape in shapes.items()}
    return build(nodes, {"ids": (np.int64, ["length"])}, "y", constants, opset)


@pytest.mark.parametrize(
    ("dtype", "share", "error"),
    [("float16", 0.51, 2e-3), ("int8", 0.27, 0.03), ("int4", 0.17, 0.3)],
)
def test_weights_stay_narrow_on_the_device(device, tmp_path, dtype, share, error):
    original = wr.load(language_model())
    model = quantize(original, dtype)
    proto = saved(model, tmp_path)
    assert [(x, x.dtype, x.shape) for x in model.inputs] == [("ids", np.int64, ("length",))]
    assert proto.ByteSize() < share * language_model().ByteSize()
    with wr.Worker(model, device=device, host_fallback=False) as worker:
        for ids in (ints(300), ints(0, -1, 7, 33, 150, 299)):
            y = worker.run({"ids": ids})["y"]
            assert_same(y, oracle(proto, {"ids": ids})[0])
            assert_same(y, oracle(language_model(), {"ids": ids})[0], error)
        # Panels are padded, and only a float16 table is stored twice.
        assert worker.stats.weight_bytes < 1.45 * share * language_model().ByteSize()
        assert worker.stats.activation_bytes < 32 << 10
        with pytest.raises(wr.InputError, match="out of range"):
            worker.run({"ids": ints(301)})
    optimized = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_same(optimized.run(None, {"ids": ids})[0], y, 0.05)
    assert original.layers[1].inputs == ("embedded", "up")


@pytest.mark.parametrize("options", [{"optimize": False}, {"backend": "cpu"}])
@pytest.mark.parametrize("dtype", ["float16", "int8", "int4"])
def test_quantized_models_run_unfused(software_device, tmp_path, dtype, options):
    model, inputs = quantize(wr.load(language_model(11)), dtype), {"ids": ints(5, 6)}
    device = None if "backend" in options else software_device
    with wr.Worker(model, device=device, host_fallback=False, **options) as worker:
        assert_same(worker.run(inputs)["y"], oracle(saved(model, tmp_path), inputs)[0])


def test_a_float16_model_keeps_its_types(software_device, tmp_path):
    proto = saved(quantize(wr.load(language_model(dtype=np.float16)), "int4"), tmp_path)
    (y,) = check(proto, {"ids": ints(1, 2)}, software_device, 5e-3)
    assert y.dtype == np.float16


@pytest.mark.parametrize("dtype", ["float16", "int8", "int4"])
def test_convolutions(device, tmp_path, dtype):
    nodes = [
        node("Conv", "x stem", "a", pads=[2] * 4),
        node("Conv", "a grouped bias", "b", group=2, strides=[2, 2]),
        node("Conv", "b depthwise", "c", group=120),
        node("Conv", "c pointwise", "y"),
    ]
    shapes = {
        "stem": (64, 3, 3, 3),
        "grouped": (120, 32, 3, 3),
        "bias": (120,),
        "depthwise": (120, 1, 3, 3),
        "pointwise": (10, 120, 1, 1),
    }
    inputs = {"x": noise(1, 3, 7, 7)}
    model = wr.load(build(nodes, inputs, "y", {name: noise(*s) for name, s in shapes.items()}, 12))
    proto = saved(quantize(model, dtype), tmp_path)
    check(proto, inputs, device)
    with wr.Worker(wr.load(proto), device=device) as worker:
        assert len(worker.storage.layers) == 4
    assert {t.name for t in proto.graph.initializer} & set(shapes) == {"bias", "depthwise"}


def test_what_cannot_be_narrowed_is_left_alone(tmp_path):
    angles = np.arange(64)[:, None] * 0.8 ** np.arange(32)
    constants = {
        "cosines": np.cos(angles).astype(np.float32),
        "mask": np.triu(np.full((64, 64), -np.inf, np.float32), 1),
        "huge": noise(32, 64) * 1e6,
        "small": noise(64, 4),
    }
    nodes = [
        node("Gather", "cosines ids", "a"),
        node("Gather", "mask ids", "b"),
        node("MatMul", "a huge", "c"),
        node("MatMul", "c small", "y"),
    ]
    model = wr.load(build(nodes, {"ids": ints(1)}, "y b", constants))
    for dtype, changed in (("float16", set()), ("int4", {"huge"})):
        proto = saved(quantize(model, dtype), tmp_path)
        assert set(constants) - {t.name for t in proto.graph.initializer} == changed


def test_a_weight_with_other_readers_survives(software_device, tmp_path):
    nodes = [node("MatMul", "x w", "y"), node("ReduceMax", "w", "z")]
    inputs, w = {"x": noise(2, 32)}, noise(32, 32)
    w[:, 3] = 0
    model = quantize(wr.load(build(nodes, inputs, "y z", {"w": w})), "int4")
    y, z = check(saved(model, tmp_path), inputs, software_device)
    assert z == w.max() and not y[:, 3].any()


def test_weights_inside_branches(software_device, tmp_path):
    def branch(name, op_type):
        nodes = [node("MatMul", "x w", f"{name}_product"), node(op_type, f"{name}_product", name)]
        return onnx.helper.make_graph(nodes, name, [], [declare(name, (np.float32, None))])

    choice = node(
        "If", "flag", "y", then_branch=branch("a", "Relu"), else_branch=branch("b", "Neg")
    )
    inputs = {"x": noise(1, 64), "flag": np.array(False)}
    original = build([choice], inputs, "y", {"w": noise(64, 256)}, 14)
    proto = saved(quantize(wr.load(original), "int4"), tmp_path)
    assert proto.ByteSize() < 64 * 256
    (y,) = check(proto, inputs, software_device)
    assert_same(y, oracle(original, inputs)[0], 0.15)


def test_weights_larger_than_a_binding(tmp_path):
    proto = saved(quantize(wr.load(language_model()), "int4"), tmp_path)
    device = small_device()
    for ids in (ints(300), np.arange(0, 300, 15)):
        check(proto, {"ids": ids}, device)


@pytest.mark.parametrize(
    ("opset", "op_type", "constants", "attributes"),
    [
        (10, "Resize", {"scales": floats(1, 1, 0.6)}, {}),
        (18, "GroupNormalization", {"scale": floats(1), "shift": floats(0)}, {"num_groups": 1}),
    ],
)
def test_an_opset_is_not_raised_wrongly(opset, op_type, constants, attributes):
    nodes = [
        node("MatMul", "x w", "a"),
        node(op_type, f"a {' '.join(constants)}", "y", **attributes),
    ]
    proto = build(nodes, {"x": noise(1, 2, 32)}, "y", {"w": noise(32, 32), **constants}, opset)
    with pytest.raises(wr.UnsupportedError, match=f"{op_type} would change its meaning"):
        quantize(wr.load(proto), "int4")


def test_wrong_arguments():
    with pytest.raises(wr.InputError, match='"float16", "int8" or "int4"'):
        quantize(wr.load(language_model()), "int3")
    with pytest.raises(wr.InputError):
        quantize("model.onnx", "int8")


@settings(max_examples=9)
@given(st.data())
def test_dequantized_weights_against_onnx_runtime(device, data):
    dtype = data.draw(st.sampled_from([ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8]))
    m, k, n = (data.draw(st.sampled_from(s)) for s in ([1, 1, 19], [7, 64, 100], [3, 40, 70]))
    transposed, has_zeros = data.draw(st.integers(0, 1)), data.draw(st.booleans())
    k_axis, shape = transposed, (n, k) if transposed else (k, n)
    block = data.draw(st.sampled_from([None, 0, 6, 16, 32]))
    grid = () if block is None else (n,)
    if block:
        grid = tuple(-(-k // block) if axis == k_axis else n for axis in range(2))
    limits, generator = ml_dtypes.iinfo(dtype), np.random.default_rng(k * n)
    codes, zeros = (generator.integers(limits.min, limits.max + 1, s) for s in (shape, grid))
    constants = {"q": codes.astype(dtype), "s": noise(*grid), "z": zeros.astype(dtype)}
    axes = {"axis": k_axis, "block_size": block} if block else {"axis": 1 - k_axis}
    nodes = [
        node("DequantizeLinear", "q s z" if has_zeros else "q s", "w", **axes),
        node("Gemm", "x w bias", "y", transB=transposed),
    ]
    inputs = {"x": noise(m, k)}
    check(build(nodes, inputs, "y", {**constants, "bias": noise(n)}), inputs, device)
