"""The host's own work: small calls beside ONNX Runtime's, and new shapes beside old ones.

    benchmarks/run export_language_model
    benchmarks/run --lavapipe host

A run of one Relu is timed by the clock. Host time is the CPU time that the Python thread takes to
submit the work, without the wait for its result. A decoder plans its next step during that wait, so
a token's CPU time is also given with the wait.
"""

import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from catalogue import MODELS, MODELS_FOLDER, sentence
from generation import WARM_UP, generate, open_worker
from peers import onnxruntime_webgpu, ours
from scripting import host_microseconds
from timing import check_output, figure, medians, print_table, turn_about

import wgpu_runtime as wr

Row = Sequence[str]


def row(title: str, ours: float, other: float) -> Row:
    return title, figure(ours), figure(other), figure(ours / other, "×")


def small_calls() -> Iterator[Row]:
    text = 'ir_version: 10, opset_import: ["" : 21]> g (float[64] x) => (float[64] y) {y = Relu(x)}'
    inputs = {"x": np.linspace(-1, 1, 64, dtype=np.float32)}
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(f"<{text}"), path := Path(folder, "relu.onnx"))
        run, peer = ours(path, inputs), onnxruntime_webgpu(path, inputs)
    for each in (run, peer):
        check_output("Relu", each(inputs), np.maximum(inputs["x"], 0))
    x, scalars = wr.tensor(inputs["x"].reshape(8, 8)), itertools.count(0.5)
    mask, y = x > 0, x.deep_copy()
    functions = {
        "x + x": lambda: x + x,
        "x * 0.5": lambda: x * 0.5,
        "tanh(x)": lambda: wr.tanh(x),
        "clip(x, 0, 1)": lambda: wr.clip(x, 0, 1),
        "where(mask, x, 0)": lambda: wr.where(mask, x, 0),
        "flip(x)": lambda: wr.flip(x),
        "x[2:5]": lambda: x[2:5],
        "concat([x, x])": lambda: wr.concat([x, x]),
        "sum(x)": lambda: wr.sum(x),
        "argmax(x, 1)": lambda: wr.argmax(x, 1),
        "x @ x": lambda: x @ x,
        "add(y, x, out=y)": lambda: wr.add(y, x, out=y),
        "zeros(64)": lambda: wr.zeros(64),
        "x * a_new_number": lambda: x * next(scalars),
    }
    rivals, rounds = {"run": lambda: run(inputs), "peer": lambda: peer(inputs)}, []
    for _ in range(15):
        times = {name: 1000 * ms for name, ms in medians(turn_about(rivals, 1)).items()}
        rounds.append(times | {name: host_microseconds(f) for name, f in functions.items()})
    times = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    yield row("A whole `run` of one Relu", times["run"], times["peer"])
    for name in functions:
        yield row(f"`{name}`, host time", times[name], times["peer"])


def minilm() -> Iterator[Row]:
    """Five new workers each meet 50 lengths. The mean counts their specializing too."""
    model, known = wr.load(MODELS["minilm"].path()), (128, 64, 8)

    def host_ms(worker: wr.Worker, length: int) -> float:
        inputs, start = sentence(length), time.thread_time()
        worker.execute(inputs)
        spent = time.thread_time() - start
        worker.peek_output().numpy()
        return 1000 * spent

    pairs = []
    for seed in range(5):
        with wr.Worker(model, backend="gpu") as worker:
            for length in known:
                host_ms(worker, length)
            lengths = random.Random(seed).sample([n for n in range(9, 128) if n not in known], 50)
            pairs += [(host_ms(worker, n), host_ms(worker, n)) for n in lengths]
    for average in (statistics.median, statistics.mean):
        title = f"MiniLM, {average.__name__}: a new length, and one seen before"
        yield row(title, *map(average, zip(*pairs, strict=True)))


def smollm2() -> Iterator[Row]:
    caches = "growing", "plain", "fixed"
    models = [wr.load(MODELS_FOLDER / f"smollm2-{cache}.onnx") for cache in caches]
    streams = [generate(open_worker(model), model, range(100, 130), 48) for model in models]
    rounds = itertools.islice(zip(*streams, strict=True), WARM_UP, None)
    _, submitted, read = 1000 * np.median(list(rounds), axis=0).T
    for until, (*times, fixed) in (("submitted", submitted), ("read", read)):
        for cache, ms in zip(caches, times, strict=False):
            yield row(f"SmolLM2, until a token is {until}: {cache} cache, and fixed", ms, fixed)


def main() -> None:
    print(wr.default_device().summary)
    print_table(("µs", "Ours", "ORT WebGPU's Relu", "Ours / theirs"), small_calls())
    print_table(("Host ms", "First", "Second", "Ratio"), itertools.chain(minilm(), smollm2()))


if __name__ == "__main__":
    main()
