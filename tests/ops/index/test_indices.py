"""Every operator that takes indices or lengths from data refuses one that is out of range."""

import numpy as np
import pytest
from graphs import build, floats, node, noise, single

import wgpu_runtime as wr

TABLE, ROW, IMAGE = noise(3, 3), noise(3), noise(1, 1, 4, 4)
ANGLES, HEADS = noise(3, 4), noise(1, 2, 1, 8)
MICROSOFT, ML = {"domain": "com.microsoft"}, {"domain": "ai.onnx.ml"}
#: Each stands where the index goes.
AT, AT32, REAL_AT = (np.full((), -7, dtype) for dtype in ("i8", "i4", "f4"))
CASES = [
    ("Gather", (TABLE, AT), {}),
    ("GatherElements", (ROW, AT[None]), {}),
    ("GatherND", (TABLE, AT[None]), {}),
    ("Scatter", (ROW, AT[None], ROW[:1]), {"opset": 9}),
    ("ScatterElements", (ROW, AT[None], ROW[:1]), {}),
    ("ScatterND", (TABLE, AT[None], ROW), {}),
    ("ReverseSequence", (TABLE[:, :1], AT[None]), {}),
    ("TensorScatter", (TABLE[None], TABLE[None, :1], AT[None]), {"opset": 24}),
    ("MaxUnpool", (ROW[None, None, :1], AT[None, None, None]), {"kernel_shape": [2]}),
    ("RoiAlign", (IMAGE, floats(0, 0, 2, 2)[None], AT[None]), {}),
    ("MaxRoiPool", (IMAGE, floats(-7, 0, 0, 2, 2)[None]), {"pooled_shape": [1, 1]}),
    ("RotaryEmbedding", (HEADS, ANGLES, ANGLES, AT[None, None]), {"opset": 23}),
    ("RotaryEmbedding", (HEADS, AT[None, None], ANGLES, ANGLES), MICROSOFT),
    ("RNN", (noise(2, 1, 3), TABLE[None], TABLE[None], None, AT32[None]), {"hidden_size": 3}),
    ("NegativeLogLikelihoodLoss", (ROW[None], AT[None]), {}),
    ("SoftmaxCrossEntropyLoss", (ROW[None], AT[None]), {}),
    ("ArrayFeatureExtractor", (TABLE, AT[None]), ML),
    (
        "EmbedLayerNormalization",
        (AT32[None, None], None, TABLE, TABLE, None, ROW, ROW),
        {"outputs": 2, **MICROSOFT},
    ),
    (
        "GatherBlockQuantized",
        (noise(3, 16, dtype="u1"), AT[None], TABLE[:, :1]),
        {"block_size": 16, "bits": 8, "constant": (0, 2), **MICROSOFT},
    ),
    (
        "GroupQueryAttention",
        (*[noise(1, 1, 8)] * 3, *[noise(1, 1, 2, 8)] * 2, AT32[None], np.int32(3)),
        {"num_heads": 1, "kv_num_heads": 1, "outputs": 3, **MICROSOFT},
    ),
]


def with_index(inputs, index):
    return {
        name: np.where(x == -7, index, x).astype(x.dtype) if (x == -7).any() else x
        for name, x in inputs.items()
    }


@pytest.mark.parametrize("backend", ["gpu", "cpu"])
@pytest.mark.parametrize(("op_type", "arrays", "options"), CASES, ids=[x[0] for x in CASES])
def test_an_index_out_of_range_names_the_layer(
    hardware_device, quiet_fallback, backend, op_type, arrays, options
):
    proto, inputs = single(op_type, *arrays, **options)
    proto.graph.node[0].name = "picky"
    if backend == "cpu" and options.get("domain") == "com.microsoft":
        with pytest.raises(wr.UnsupportedError):
            wr.Worker(wr.load(proto), backend=backend)
        return
    worker = wr.Worker(wr.load(proto), backend=backend, device=hardware_device)
    good = with_index(inputs, 2 if op_type == "GroupQueryAttention" else 0)
    expected = worker.run(good)
    is_wide = any(x.dtype == np.int64 for x in inputs.values())
    for index in (5, -5, 2**31 - 1, -(2**31), *(2**32, -(2**32)) * is_wide):
        with pytest.raises(wr.InputError, match="'picky"):
            worker.run(with_index(inputs, index))
    np.testing.assert_equal(worker.run(good), expected)


@pytest.mark.parametrize("op_type", ["SequenceAt", "SequenceErase", "SequenceInsert"])
@pytest.mark.parametrize("backend", ["gpu", "cpu"])
def test_a_position_outside_a_sequence_names_the_layer(op_type, backend):
    operands = "items x at" if op_type == "SequenceInsert" else "items at"
    nodes = [node("SequenceConstruct", "x x", "items"), node(op_type, operands, "y", name="picky")]
    worker = wr.Worker(wr.load(build(nodes, {"x": ROW, "at": AT})), backend=backend)
    for index in (3, -3, 2**32):
        with pytest.raises(wr.InputError, match="'picky'"):
            worker.run({"x": ROW, "at": index})


def test_a_stray_write_spares_the_tensors_around_its_target(device):
    """All lie in one buffer, and the indices reach over the whole of it."""
    nodes = [
        node("Neg", "x", "before"),
        node("ScatterElements", "before at ones", "y"),
        node("Abs", "x", "after"),
    ]
    inputs = {"x": noise(64), "at": np.r_[64:4096, -4096:-64], "ones": np.ones(8064, np.float32)}
    worker = wr.Worker(wr.load(build(nodes, inputs, "before y after")), device=device)
    worker.execute(inputs)
    with pytest.raises(wr.InputError, match="out of range"):
        worker.peek_output("y").numpy()
    for name, expected in (("before", -inputs["x"]), ("after", abs(inputs["x"]))):
        neighbour = worker.take_output(name)
        neighbour.data._allocation.faults = None  # Every result of the run reports the fault.
        np.testing.assert_array_equal(neighbour.numpy(), expected)
