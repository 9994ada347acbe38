"""Runs under a memory budget against runs without one, and the host's memory while loading.

    benchmarks/run --lavapipe budget [NAME ...]

Each budgeted result is checked against the other before it is timed.
"""

import argparse
import functools
import multiprocessing
import resource
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from catalogue import MODELS, sentence
from pictures import Network, unet, upscaler
from timing import check_output, figure, medians, print_table, seconds, turn_about

import wgpu_runtime as wr

MIB = 1 << 20
Inputs = dict[str, np.ndarray]


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def resnet() -> tuple[wr.Model, Inputs]:
    """The export has a batch of 1, in its declarations and in the shape of its one Reshape."""
    graph = (proto := onnx.load(MODELS["resnet50"].path())).graph
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    for node in graph.node:
        if node.op_type == "Reshape":
            node.CopyFrom(onnx.helper.make_node("Flatten", node.input[:1], node.output))
    return wr.load(proto), {graph.input[0].name: noise(16, 3, 224, 224)}


def minilm(batch: int, length: int) -> tuple[wr.Model, Inputs]:
    inputs = {name: np.repeat(x, batch, 0) for name, x in sentence(length).items()}
    inputs["input_ids"] = np.random.default_rng(0).permuted(inputs["input_ids"], axis=1)
    return wr.load(MODELS["minilm"].path()), inputs


def picture(network: Callable[[], onnx.ModelProto]) -> tuple[wr.Model, Inputs]:
    return wr.load(network()), {"picture": noise(1, 3, 2048, 2048)}


def distilgpt2() -> tuple[wr.Model, Inputs]:
    return wr.load(MODELS["distilgpt2"].path()), MODELS["distilgpt2"].inputs()


#: The title, the model with its inputs, and the budget's shares of the weights and activations.
CASES = {
    "resnet50": ("ResNet-50, batch 16", resnet, 1, 1 / 8),
    "minilm": ("MiniLM, 32 × 256 tokens", functools.partial(minilm, 32, 256), 1, 1 / 8),
    "unet": ("U-Net, 2048²", functools.partial(picture, unet), 1, 1 / 16),
    "upscaler": ("Upscaler, 2048² to 4096²", functools.partial(picture, upscaler), 1, 1 / 16),
    "distilgpt2": ("distilgpt2, 32 tokens", distilgpt2, 1 / 4, 0),
}


def first_output(worker: wr.Worker, inputs: Inputs) -> np.ndarray:
    return next(iter(worker.run(inputs).values()))


def budget_rows(names: Sequence[str], rounds: int) -> Iterator[Sequence[str]]:
    for title, make, of_weights, of_activations in (CASES[name] for name in names):
        model, inputs = make()
        with wr.Worker(model) as whole:
            expected, stats = first_output(whole, inputs), whole.stats
            budget = int(stats.weight_bytes * of_weights + stats.activation_bytes * of_activations)
            # A device of its own, or the two workers would share their weights.
            with wr.Device() as device, wr.Worker(model, device=device, budget_bytes=budget) as cut:
                check_output(title, first_output(cut, inputs), expected)
                rivals = {"whole": whole, "cut": cut}
                runs = {name: functools.partial(x.run, inputs) for name, x in rivals.items()}
                times, peak = (
                    medians(turn_about(runs, rounds)),
                    cut.storage.allocator.stats.peak_bytes,
                )
        sizes = (
            figure(x / MIB) for x in (stats.weight_bytes + stats.activation_bytes, budget, peak)
        )
        yield (
            title,
            *sizes,
            *map(figure, times.values()),
            figure(times["cut"] / times["whole"], "×"),
        )


def beyond_limits() -> None:
    model, inputs = minilm(64, 512)
    with wr.Device(limits="baseline") as device, wr.Worker(model, device=device) as worker:
        results = []
        took = seconds(lambda: results.append(first_output(worker, inputs)))
        peak = worker.stats.peak_bytes
        last = first_output(worker, {name: x[-1:] for name, x in inputs.items()})
    check_output("MiniLM beyond the limits", results[0][-1:], last)
    print(f"\nMiniLM at 64 × 512 tokens under baseline limits: {took:.0f} s, {peak / MIB:.0f} MiB")


def _growth_while_loading(path: Path) -> tuple[int, int]:
    wr.Worker(wr.load(upscaler())).run(noise(1, 3, 8, 8))  # Imports and the driver.
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    worker = wr.Worker(wr.load(path), takeover_weights=True)
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    ) << 10, worker.stats.weight_bytes


def _matrix(net: Network, x: str, side: int) -> str:
    return net.node("MatMul", x, np.ones((side, side), np.float32))


def _filters(net: Network, x: str, side: int) -> str:
    wide = net.node("Conv", x, np.ones((side, 3, 1, 1), np.float32))
    deep = net.node("Conv", wide, np.ones((side // 4, side, 2, 2), np.float32))
    return net.node("Conv", deep, np.ones((3, side // 4, 1, 1), np.float32))


def _codes(net: Network, x: str, side: int) -> str:
    codes, scales = np.ones((side, side), ml_dtypes.int4), np.ones((side // 32, side), np.float32)
    weight = net.node("DequantizeLinear", codes, scales, axis=0, block_size=32)
    return net.node("MatMul", x, weight)


def loading_rows() -> Iterator[Sequence[str]]:
    """1 GiB of weights. On a software adapter the device's buffers are host memory too."""
    for kind, add, side, mib in (
        ("Matrices", _matrix, 4096, 64),
        ("Matrices", _matrix, 8192, 256),
        ("Filters", _filters, 8192, 256),
        ("int4 matrices, with their scales", _codes, 16384, 160),
    ):
        net, x = Network(), "picture"
        for _ in range(1024 // mib):
            x = add(net, x, side)
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(net.model(x), path := Path(folder, "large.onnx"), save_as_external_data=True)
            del net
            with multiprocessing.get_context("forkserver").Pool(1) as pool:
                growth, weights = pool.apply(_growth_while_loading, [path])
        on_device = weights * ("(CPU)" in wr.default_device().summary)
        yield kind, str(mib), figure((growth - on_device) / MIB)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(CASES)}, limits, loading")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    names = arguments.names or [*CASES, "limits", "loading"]
    print(wr.default_device().summary)
    header = "", "Whole, MiB", "Budget", "Peak", "Whole, ms", "In budget", "Ratio"
    print_table(header, budget_rows([name for name in names if name in CASES], arguments.rounds))
    if "limits" in names:
        beyond_limits()
    if "loading" in names:
        print_table(("", "Largest weight, MiB", "Host memory beside the device's"), loading_rows())


if __name__ == "__main__":
    main()
