"""Small models for the tests of traces and widgets."""

import numpy as np
from graphs import build, declare, floats, node, noise
from onnx import helper

import wgpu_runtime as wr

HOSTILE = "</script><img src=x onerror=alert(1)>"


def layered(depth=6, second="h1"):
    """Products with a skip connection over them, so that buffers are reused."""
    names = ["x", *(f"h{index}" for index in range(depth))]
    names[2] = second
    nodes = []
    for index in range(depth):
        nodes.append(node("MatMul", "_ w", "_"))
        nodes[-1].input[0], nodes[-1].output[0] = names[index], names[index + 1]
        nodes[-1].name = second if index == 1 and second == HOSTILE else f"product{index}"
    nodes += [
        node("Softmax", names[-1], "soft", name="softmax"),
        node("Add", "soft h0", "y", name="skip"),
    ]
    inputs = {"x": noise(2, 16, 32)}
    return wr.load(build(nodes, inputs, constants={"w": noise(32, 32) / 6})), inputs


def hidden(inputs, index):
    """What `layered` gives as h{index}."""
    weight = (noise(32, 32) / 6).astype(np.float64)
    return inputs["x"] @ np.linalg.matrix_power(weight, index + 1)


def with_nan(name="ratio"):
    """The third layer takes the difference of two infinities."""
    nodes = [
        node("Softmax", "x", "soft", name="softmax"),
        node("Add", "soft offsets", "huge", name="overflow"),
        node("Sub", "huge huge", "_"),
        node("Softmax", "_", "y", name="last"),
    ]
    nodes[2].name = nodes[2].output[0] = nodes[3].input[0] = name
    inputs = {"x": noise(2, 4)}
    return wr.load(build(nodes, inputs, constants={"offsets": floats(0, np.inf, 0, 0)})), inputs


def blocks(rows=16, prefix="/net"):
    """Two residual blocks, named as PyTorch's older exporter names them.

    The head has the table's rows in reverse, so the device holds it twice.
    """
    nodes = [node("Gather", "table ids", "s0", name=f"{prefix}/embed/Gather")]
    constants = {"table": noise(160, 32), "back": [-1], "end": [-161], "first": [0]}
    for n in range(2):
        block = f"{prefix}/blocks.{n}"
        nodes += [
            node("MatMul", f"s{n} up{n}", f"raw{n}", name=f"{block}/up/MatMul"),
            node("Relu", f"raw{n}", f"wide{n}", name=f"{block}/Relu"),
            node("MatMul", f"wide{n} down{n}", f"narrow{n}", name=f"{block}/down/MatMul"),
            node("Add", f"narrow{n} s{n}", f"s{n + 1}", name=f"{block}/Add"),
        ]
        constants[f"up{n}"] = noise(32, 256, seed=n) / 6
        constants[f"down{n}"] = noise(256, 32, seed=n) / 16
    nodes += [
        node("Slice", "table back end first back", "reversed", name=f"{prefix}/head/Slice"),
        node("Transpose", "reversed", "tied", name=f"{prefix}/head/Transpose"),
        node("MatMul", "s2 tied", "y", name=f"{prefix}/head/MatMul"),
    ]
    inputs = {"ids": np.arange(rows)}
    return wr.load(build(nodes, inputs, constants=constants)), inputs


def branching(length=2):
    """One If, as Silero VAD is. Its first branch has `length` products, and its second none."""
    like = noise(8, 32)
    nodes = [node("Identity", "x", "p0")]
    for n in range(length):
        nodes.append(node("MatMul", f"p{n} w", f"p{n + 1}", name=f"product{n}"))
    nodes.append(node("Softmax", f"p{length}", "soft", name="softmax"))
    branches = {
        "then_branch": helper.make_graph(nodes, "then", [], [declare("soft", like)]),
        "else_branch": helper.make_graph(
            [node("Neg", "x", "minus", name="negate")], "else", [], [declare("minus", like)]
        ),
    }
    inputs = {"flag": np.array(True), "x": like}
    choice = node("If", "flag", "y", name="choice", **branches)
    return wr.load(build([choice], inputs, constants={"w": noise(32, 32) / 6})), inputs


def looping(rounds=3):
    """Each round doubles `carried` as `twice`, and hands on the running sums of that."""
    like = noise(4, 8)
    nodes = [
        node("Identity", "go", "on"),
        node("Add", "carried carried", "twice", name="double"),
        node("CumSum", "twice axis", "sums", name="sum"),
    ]
    flags = [declare("i", (np.int64, [])), declare("go", (bool, []))]
    results = [declare("on", (bool, [])), declare("sums", like)]
    body = helper.make_graph(nodes, "body", [*flags, declare("carried", like)], results)
    loop = node("Loop", "rounds _ x", "y", name="loop", body=body)
    constants = {"rounds": np.array(rounds), "axis": np.array(1)}
    return wr.load(build([loop], {"x": like}, constants=constants)), {"x": like}
