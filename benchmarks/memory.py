"""Activation memory against the live-set bound, and memory over many input lengths.

    benchmarks/run --lavapipe memory [NAME ...]

The bound is the largest total of non-constant tensors that are alive at one node, in the file's
own order and unfused. Their sizes come from a run of ONNX Runtime, not from this runtime.
"""

import argparse
import random
import statistics
from collections.abc import Iterator, Sequence

import onnx
import onnxruntime
from catalogue import MODELS, Benchmark, sentence
from timing import figure, print_table

import wgpu_runtime as wr

MIB = 1 << 20


def unplanned_bytes(benchmark: Benchmark) -> tuple[int, int]:
    """With no reuse at all, and the live-set bound."""
    model, inputs = onnx.load(benchmark.path()), benchmark.inputs()
    graph = model.graph
    first = dict.fromkeys(inputs, 0)
    for index, node in enumerate(graph.node):
        if any(name in first for name in node.input):
            first.update(dict.fromkeys(node.output, index))
    last = first | {name: i for i, node in enumerate(graph.node) for name in node.input}
    last.update((output.name, len(graph.node) - 1) for output in graph.output)
    inner = [name for name in first if name not in inputs]
    graph.ClearField("output")
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    values = onnxruntime.InferenceSession(model.SerializeToString(), options).run(inner, inputs)
    sizes = {name: x.nbytes for name, x in (inputs | dict(zip(inner, values, strict=True))).items()}
    alive = (
        sum(size for name, size in sizes.items() if first[name] <= index <= last[name])
        for index in range(len(graph.node))
    )
    return sum(sizes.values()), max(alive)


def model_rows(names: Sequence[str]) -> Iterator[Sequence[object]]:
    ratios = []
    for benchmark in (MODELS[name] for name in names):
        no_reuse, bound = unplanned_bytes(benchmark)
        with wr.Worker(wr.load(benchmark.path()), backend="gpu", host_fallback=False) as worker:
            worker.run(benchmark.inputs())
            stats = worker.stats
        ratios.append(stats.activation_bytes / bound)
        sizes = (figure(size / MIB) for size in (no_reuse, bound, stats.activation_bytes))
        yield benchmark.title, *sizes, figure(ratios[-1], "×"), stats.dispatches
    yield "Geometric mean", "", "", "", figure(statistics.geometric_mean(ratios), "×"), ""


def length_rows() -> Iterator[Sequence[object]]:
    model, shuffled = wr.load(MODELS["minilm"].path()), random.Random(0).sample(range(1, 257), 256)
    for title, lengths in (("256 alone", [256]), ("1 to 256, shuffled", shuffled)):
        with wr.Worker(model, backend="gpu") as worker:
            for length in lengths:
                worker.run(sentence(length))
            stats = worker.stats
        sizes = (total - stats.weight_bytes for total in (stats.total_bytes, stats.peak_bytes))
        yield title, *(figure(size / MIB) for size in sizes), stats.buffers_created


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(MODELS)}; default: all")
    names = parser.parse_args().names or list(MODELS)
    print(wr.default_device().summary)
    header = "Activations, MiB", "No reuse", "Bound", "Ours", "Ours / bound", "Dispatches"
    print_table(header, model_rows(names))
    if "minilm" in names:
        header = "MiniLM's lengths", "MiB beside weights, at the end", "At the peak", "Buffers made"
        print_table(header, length_rows())


if __name__ == "__main__":
    main()
