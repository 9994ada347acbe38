"""Operators that run as their ONNX function body, and functions of the model's own."""

import numpy as np
import onnx.parser
import pytest
from graphs import build, check, node, noise, single
from onnx import helper

import wgpu_runtime as wr
from wgpu_runtime.ops.registry import OPERATORS


@pytest.fixture
def without_kernel(monkeypatch):
    return lambda op_type: monkeypatch.delitem(OPERATORS, ("", op_type), raising=False)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    ("op_type", "shapes", "opset", "attributes"),
    [
        ("LayerNormalization", [(3, 8), (8,)], 17, {"epsilon": 0.1}),
        ("Selu", [(5,)], 7, {"alpha": 3.0}),
        ("MeanVarianceNormalization", [(2, 3, 2, 2)], 13, {}),
    ],
)
def test_a_body_runs_on_the_gpu(without_kernel, op_type, shapes, opset, attributes, optimize):
    without_kernel(op_type)
    arrays = [noise(*shape) for shape in shapes]
    check(*single(op_type, *arrays, opset=opset, **attributes), optimize=optimize)


def test_a_body_keeps_its_source_and_shares_the_weights(without_kernel):
    without_kernel("PRelu")
    nodes = [node("PRelu", "x w", "a", name="first"), node("PRelu", "a w", "y", name="second")]
    worker = wr.Worker(wr.load(build(nodes, {"x": noise(4096)}, constants={"w": noise(4096)})))
    assert {name for x in worker.storage.layers for name in x.sources} == {"first", "second"}
    assert 4 * 4096 <= worker.stats.weight_bytes < 5 * 4096


def test_a_body_that_would_need_the_host_is_not_used(without_kernel, quiet_fallback):
    without_kernel("PRelu")
    without_kernel("Where")
    proto = build([node("PRelu", "x x", "y", name="act")], {"x": noise(4)})
    assert wr.Worker(wr.load(proto)).host_layers == [("act", "PRelu", "it has no shader")]


def test_local_functions_nest_and_take_attributes():
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    leaky = node("LeakyRelu", "a", "b")
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=1)
    twice = [node("Inner", pair[0], pair[1], domain="local", slope=0.5) for pair in ("ab", "bc")]
    proto = build([node("Outer", "x", "y", domain="local")], {"x": (np.float32, [6])})
    proto.functions.extend(
        [
            helper.make_function("local", "Inner", ["a"], ["b"], [leaky], imports, ["slope"]),
            helper.make_function("local", "Outer", ["a"], ["c"], twice, imports),
        ]
    )
    check(proto, {"x": noise(6)})


def test_a_subgraphs_own_name_is_not_the_input_that_it_hides():
    loop = """Loop<body = b (int64 i, bool c, float[2] a) => (bool c2, float[2] v) {
        c2 = Identity(c)
        v = Add(a, k)
    }>(n, , a)"""
    head = '<ir_version: 10, opset_import: ["": 21, "local": 1]>'
    calling = onnx.parser.parse_model(f"""{head}
        g (float[2] x) => (float[2] y) <int64 n = {{3}}> {{ y = local.f(x, x, n) }}
        <domain: "local", opset_import: ["": 21]> f (a, k, n) => (y) {{ y = {loop} }}""")
    plain = onnx.parser.parse_model(f"""{head}
        g (float[2] a, float[2] k) => (float[2] y) <int64 n = {{3}}> {{ y = {loop} }}""")
    model, x = wr.load(plain), np.float32([1, 2])
    assert wr.load(calling)(x).tolist() == wr.compile(lambda x: model(x, x))(x).tolist() == [4, 8]


@pytest.mark.parametrize("op_type", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_a_loss_needs_a_label_for_each_row(op_type):
    declared = {"x": ("f4", ["n", 3]), "labels": ("i8", ["m"])}
    worker = wr.Worker(
        wr.load(build([node(op_type, "x labels", "y")], declared)), host_fallback=False
    )
    with pytest.raises(wr.InputError, match="labels"):
        worker.run({"x": noise(4, 3), "labels": [0, 1]})
