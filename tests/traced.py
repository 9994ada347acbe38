"""Small models for the tests of traces and widgets."""

import numpy as np
from graphs import build, floats, node, noise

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
