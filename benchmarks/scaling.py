"""Seconds to load, plan and trace graphs of 5,000 and 50,000 nodes. A ratio near 10 is linear.

`plan` includes compiling. `trace` is a new worker's first run, and `save` writes that as JSON and
as HTML. `arrays` times array functions on a hundred thousand values and on a million.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from timing import check_output, figure, medians, print_table, seconds, turn_about

import wgpu_runtime as wr

X = np.ones((2, 4), np.float32)
STAGES = ("load", "plan", "trace", "save")


def _node(op_type: str, inputs: list[str], output: str, **attributes: object) -> onnx.NodeProto:
    return helper.make_node(op_type, inputs, [output], **attributes)


def _graph(
    nodes: list[onnx.NodeProto], inputs: list[str], outputs: list[str], **weights: np.ndarray
) -> onnx.GraphProto:
    return helper.make_graph(
        nodes,
        "scaling",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, X.shape) for name in inputs],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )


def chain(count: int, op_type: str = "Neg", step: int = 1) -> onnx.GraphProto:
    nodes = [_node(op_type, [f"t{i}"], f"t{i + 1}") for i in range(count)]
    return _graph(nodes[::step], ["t0"], [f"t{count}"])


def fan(count: int) -> onnx.GraphProto:
    names = [f"t{i}" for i in range(count - 1)]
    nodes = [_node("Neg", ["x"], name) for name in names]
    return _graph([*nodes, _node("Concat", names, "y", axis=0)], ["x"], ["y"])


def folded_chain(count: int) -> onnx.GraphProto:
    """Each constant derives from the one before, and is read on the device."""
    nodes = [_node("Neg", [f"c{i}"], f"c{i + 1}") for i in range(count // 2)]
    nodes += [_node("Add", [f"t{i}", f"c{i}"], f"t{i + 1}") for i in range(count // 2)]
    return _graph(nodes, ["t0"], [f"t{count // 2}"], c0=X)


def many_ends(count: int) -> onnx.GraphProto:
    inputs, outputs = ([f"{prefix}{i}" for i in range(count)] for prefix in "xy")
    nodes = [_node("Neg", [x], y) for x, y in zip(inputs, outputs, strict=True)]
    return _graph(nodes, inputs, outputs)


def branches(count: int) -> onnx.GraphProto:
    """Each If has two nodes within, and a condition that is known from the shape."""
    nodes = [_node("Size", ["t0"], "size"), _node("Cast", ["size"], "go", to=onnx.TensorProto.BOOL)]
    for i in range(count // 3):
        yes, no = (_graph([_node(op, [f"t{i}"], "r")], [], ["r"]) for op in ("Neg", "Abs"))
        nodes.append(_node("If", ["go"], f"t{i + 1}", then_branch=yes, else_branch=no))
    return _graph(nodes, ["t0"], [f"t{count // 3}"])


FORMS: dict[str, Callable[[int], onnx.GraphProto]] = {
    "chain": chain,
    "unfusable": lambda count: chain(count, "Softmax"),
    "unsorted": lambda count: chain(count, step=-1),
    "fan": fan,
    "folded": folded_chain,
    "ends": many_ends,
    "branches": branches,
}


def model_bytes(form: str, count: int) -> bytes:
    imports = [helper.make_opsetid("", 21)]
    return helper.make_model(FORMS[form](count), opset_imports=imports).SerializeToString()


def measure(content: bytes, timer: Callable[[Callable[[], object]], float]) -> list[float]:
    """What `timer` says of each of the stages."""
    models, traces = [], []

    def trace() -> None:
        with wr.Worker(models[0], backend="gpu") as worker:
            traces.append(worker.trace(dict.fromkeys(models[0].inputs, X)))

    def save() -> None:
        with tempfile.TemporaryDirectory() as folder:
            for name in ("trace.json", "trace.html"):
                traces[0].save(Path(folder, name))

    stages = (lambda: models.append(wr.load(content)), lambda: wr.plan(models[0]), trace, save)
    return [timer(stage) for stage in stages]


#: Functions of a namespace and a vector. 100,003 and 1,000,003 are primes.
ARRAY_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "fft": lambda xp, x: xp.fft.fft(x),
    "sort": lambda xp, x: xp.sort(x),
    "unique_values": lambda xp, x: xp.unique_values(x) if xp is wr else np.unique(x),
    "fft of a prime length": lambda xp, x: xp.fft.fft(x, x.size + 3),
}


def array_row(name: str) -> list[str]:
    """The values are on the device already. Each call ends with reading its last result."""
    function, random = ARRAY_FUNCTIONS[name], np.random.default_rng(0)
    rivals = {}
    for count in (100_000, 1_000_000):
        x = wr.tensor(array := random.standard_normal(count, np.float32))
        check_output(name, function(wr, x).numpy(), function(np, array))
        rivals[str(count)] = lambda x=x: function(wr, x)[-1:].numpy()
    few, many = medians(turn_about(rivals, rounds=9, turn_seconds=0.3)).values()
    return [name, figure(few), figure(many), figure(many / few, "x")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*FORMS, "arrays"]
    parser.add_argument("forms", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--nodes", type=int, nargs=2, default=[5_000, 50_000])
    options = parser.parse_args()

    def row(form: str) -> list[str]:
        # The first compiles the pipelines.
        _, few, many = (measure(model_bytes(form, n), seconds) for n in (100, *options.nodes))
        return [form, *(f"{a:.2f}, {b:.2f} ({b / a:.0f}x)" for a, b in zip(few, many, strict=True))]

    if forms := [form for form in options.forms if form != "arrays"]:
        print(f"Seconds for {options.nodes[0]:,} and {options.nodes[1]:,} nodes, and their ratio.")
        print_table(["Graph", *STAGES], map(row, forms))
    if "arrays" in options.forms:
        print_table(["ms", "100,000", "1,000,000", "Ratio"], map(array_row, ARRAY_FUNCTIONS))


if __name__ == "__main__":
    main()
