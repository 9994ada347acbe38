"""Small models that many tests share."""

import numpy as np
from graphs import build, ints, node, noise

import wgpu_runtime as wr

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
WIDTH = 32


def mlp_proto():
    """x [rows, WIDTH] to y of the same shape, so that it can feed itself."""
    nodes = [
        node("MatMul", "x w1", "product", name="first"),
        node("Add", "product bias", "sum", name="bias"),
        node("Relu", "sum", "hidden", name="relu"),
        node("MatMul", "hidden w2", "back", name="second"),
        node("Softmax", "back", "soft", name="softmax"),
        node("Add", "soft x", "y", name="residual"),
    ]
    weights = {"w1": noise(WIDTH, 64) / 8, "bias": noise(64), "w2": noise(64, WIDTH) / 8}
    return build(nodes, {"x": (np.float32, ("rows", WIDTH))}, constants=weights)


def mlp():
    return wr.load(mlp_proto())


def mlp_tensors(x):
    """Its values, from NumPy."""
    product = x @ (noise(WIDTH, 64) / 8)
    hidden = np.maximum(product + noise(64), 0)
    powers = np.exp(hidden @ (noise(64, WIDTH) / 8))
    return {"product": product, "hidden": hidden, "y": powers / powers.sum(1, keepdims=True) + x}


def mlp_output(x):
    return mlp_tensors(x)["y"]


def lookup():
    """y = 2 * table[ids], for a table of 10, 20, 30."""
    nodes = [
        node("Gather", "table ids", "found", name="embedding"),
        node("Add", "found found", "y"),
    ]
    constants = {"table": ints(10, 20, 30).astype(np.float32)}
    return wr.load(build(nodes, {"ids": (np.int64, ("n",))}, constants=constants))


def slow(side=512, depth=6):
    """A chain of products that keeps a software adapter busy for a good while."""
    nodes = [node("MatMul", f"h{i} w", f"h{i + 1}") for i in range(depth)]
    identity = {"w": np.eye(side, dtype=np.float32)}
    inputs = {"h0": (np.float32, ("rows", side))}
    return wr.load(build(nodes, inputs, f"h{depth}", identity))


def sentences(batch, length):
    generator = np.random.default_rng([batch, length])
    ids = generator.integers(1000, 30000, (batch, length))
    mask = (np.arange(length) < generator.integers(1, length + 1, (batch, 1))).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
