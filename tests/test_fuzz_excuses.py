"""Each of the fuzzer's rules names a real difference, and lets nothing else through."""

import contextlib

import ml_dtypes
import numpy as np
import pytest
from fuzzing import judge
from fuzzing.campaign import Job
from fuzzing.excuses import RULES, excuse_for
from fuzzing.models import ModelCase
from graphs import build, declare, floats, ints, node, noise, single
from onnx import TensorProto, helper

INF, NAN = np.inf, np.nan
CONTRIB = {"domain": "com.microsoft"}
CODES = np.arange(64, dtype=np.uint8).reshape(2, 32) * 3
ONE, MIDDLE = np.float32(1), np.uint8(128)


def spiked(value, *shape, dtype=np.float32):
    x = noise(*shape, dtype=dtype)
    x.flat[1] = value
    return x


def product_of_codes(scale):
    return single(
        "QLinearMul",
        CODES,
        np.float32(scale),
        MIDDLE,
        CODES[::-1],
        ONE,
        MIDDLE,
        ONE,
        MIDDLE,
        **CONTRIB,
    )


def loop():
    inputs = {"x": noise(2, 3)}
    body = helper.make_graph(
        [node("Identity", "go", "on"), node("Add", "a a", "b"), node("Identity", "b", "row")],
        "body",
        [declare("i", np.int64(0)), declare("go", np.True_), declare("a", inputs["x"])],
        [declare("on", np.True_), declare("b", inputs["x"]), declare("row", inputs["x"])],
    )
    nodes = [node("Loop", "n yes x", "y rows", body=body)]
    return build(nodes, inputs, "y rows", {"n": np.int64(2), "yes": np.True_}, opset=6), inputs


#: By the start of the rule's name.
EXAMPLES = {
    "Runtimes draw other ones": single("Bernoulli", floats(*[0.5] * 64, 0)),
    "In training": single("Dropout", noise(64), np.float32(0.5), np.True_, outputs=2),
    "Runtimes draw other numbers between": single("RandomUniformLike", noise(9), low=2.0, high=3.0),
    "Runtimes draw other numbers, within": single("RandomNormalLike", noise(9), mean=4.0),
    "Runtimes draw other classes": single("Multinomial", floats([0, 0, -INF]), sample_size=64),
    "ONNX gives NaN": single("DynamicQuantizeLinear", spiked(-INF, 2, 4), outputs=3),
    "ONNX Runtime goes through int32": product_of_codes(1e30),
    "ONNX Runtime clips": single(
        "LSTM", spiked(NAN, 3, 2, 4), noise(1, 12, 4), noise(1, 12, 3), noise(1, 24), hidden_size=3
    ),
    "A NaN wins": single("MaxPool", spiked(NAN, 1, 1, 6), kernel_shape=[2], strides=[2]),
    "ONNX Runtime masks": single(
        "Attention",
        spiked(1e30, 2, 3, 4),
        noise(4, 12),
        noise(12),
        np.int32([2, 3]),
        num_heads=2,
        **CONTRIB,
    ),
    "Infinity times": single("DFT", spiked(INF, 2, 10, 1)),
    "The powers": single("GlobalLpPool", spiked(1e30, 1, 2, 4), opset=22),
    "An attribute of": single("Selu", floats(0, -1, 1), alpha=INF),
    "NaN, infinity and": single("ArgMax", spiked(NAN, 2, 4), axis=1),
    "An alpha of 0": single("Celu", floats(-1, 0, 1), alpha=0.0),
    "ONNX leaves it undefined which integer": single("Cast", floats(1e30, 2), to=TensorProto.INT32),
    "ONNX Runtime takes the reduction": single(
        "ScatterND", noise(2, 2), ints([0], [0]), noise(2, 2, seed=1), reduction="mean"
    ),
    "ONNX leaves the mean": single("ReduceMean", noise(2, 0), ints(1)),
    "ONNX Runtime forgets": single(
        "AveragePool",
        noise(1, 1, 6),
        auto_pad="SAME_LOWER",
        dilations=[2],
        kernel_shape=[3],
        strides=[2],
    ),
    "Going backward": single(
        "Slice", noise(2, 3), ints(0, -1), ints(2, 2**31 - 1), ints(0, 1), ints(1, -1)
    ),
    "ONNX Runtime gives a scalar": single("NonZero", ONE),
    "ONNX Runtime leaves the result": single(
        "MatMulIntegerToFloat",
        CODES[:, :0],
        CODES[:0],
        ONE,
        ONE,
        MIDDLE,
        MIDDLE,
        noise(32),
        **CONTRIB,
    ),
    "Without channels": single(
        "QLinearConv",
        *(np.zeros((1, 0, 4), np.uint8), ONE, MIDDLE, np.zeros((8, 0, 1), np.uint8)),
        *(ONE, MIDDLE, ONE, MIDDLE, np.arange(8, dtype=np.int32) + 3),
    ),
    "On some CPUs": single("MatMulInteger", CODES | 200, np.full((32, 4), 120, np.int8)),
    "A code within": single(
        "QLinearGlobalAveragePool",
        np.uint8([128, 255] * 10 + [128] * 20).reshape(1, 2, 4, 5),
        *(np.float32(-1e30), MIDDLE) * 2,
        **CONTRIB,
    ),
    "ONNX Runtime saturates a product": single(
        "ReduceProd", np.int32([[99999] * 2, [2, 3]]), ints(1)
    ),
    "Among the scores": single(
        "Attention",
        *noise(3, 1, 1, 3, 4),
        noise(3, 5),
        *noise(2, 1, 1, 2, 4),
        is_causal=1,
        qk_matmul_output_mode=2,
        outputs=4,
        opset=23,
    ),
    "Before opset 11": single("OneHot", ints(-1, 1), np.int64(3), floats(0, 1), opset=9),
    "Both oracles": single("Erf", noise(8, dtype=np.float64)),
    "ONNX Runtime computes a part": single(
        "Attention", *noise(3, 1, 1, 3, 4, dtype=np.float64), opset=23
    ),
    "The oracles take integers": single("ReduceL1", ints([2**60 + 1, 2], [1, 2]), ints(1)),
    "onnx.reference ignores": single(
        "QuantizeLinear", noise(4), ONE, ONE.astype(ml_dtypes.float8_e4m3fn)
    ),
    "Without `saturate`": single(
        "Cast", floats(0, 2), to=TensorProto.FLOAT8E8M0, saturate=0, opset=24
    ),
    "ONNX Runtime rounds after": single(
        "QLinearMul",
        *(CODES, np.float32(0.5), MIDDLE, np.uint8(129), ONE, MIDDLE, ONE, np.uint8(101)),
        **CONTRIB,
    ),
    "ONNX Runtime leaves out": single("MeanVarianceNormalization", noise(1, 2, 1, 1), opset=10),
    "The oracles keep": single(
        "GroupNormalization",
        noise(2, 4, 3, dtype=np.float64),
        *noise(2, 4, dtype=np.float64),
        num_groups=2,
    ),
    "onnx.reference wraps": single("Optional", noise(3), opset=28),
    "onnx.reference joins": loop(),
    "ONNX does not say where": single(
        "GridSample", noise(1, 1, 8, 2), floats(np.nan, 1, 0, 0).reshape(1, 1, 2, 2), mode="cubic"
    ),
    "Unless it is asked": single(
        "TopK", floats(2, 0.75, -2.75, 1.875, -0.75), ints(2), outputs=2, sorted=0
    ),
    "onnx.reference cuts": single("GridSample", CODES.reshape(1, 1, 8, 8), noise(1, 3, 3, 2) / 3),
}


@pytest.fixture(scope="module")
def job():
    with contextlib.closing(Job()) as job:
        yield job


@pytest.mark.parametrize("name", RULES)
def test_a_rule_excuses_its_example_and_not_a_wrong_last_element(job, monkeypatch, name):
    ((proto, inputs),) = (x for start, x in EXAMPLES.items() if name.startswith(start))
    disputes = []
    monkeypatch.setattr(judge, "excuse_for", lambda it: disputes.append(it) or excuse_for(it))
    case = ModelCase("", proto.SerializeToString(), [inputs], "software", {"precision": "float32"})
    verdict = job.run(case)
    if name.startswith(("On some CPUs", "Without channels")) and not disputes:
        return  # This CPU, or the memory that it left unwritten, hides the fault.
    assert verdict.kind == name, verdict.detail

    spoiled = disputes[0].ours[0].copy()
    if spoiled.size and "no code" not in name:  # There, every code depends on the one scale.
        spoiled.flat[-1] = 2 if "classes" in name else 100
    else:
        spoiled = np.ones((3, 3), spoiled.dtype)
    wrong = disputes[0]._replace(ours=[spoiled, *disputes[0].ours[1:]], reference_agrees=False)
    assert excuse_for(wrong) is None
