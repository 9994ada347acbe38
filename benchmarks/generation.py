"""Greedy text generation with SmolLM2-135M-Instruct: speed, host time and memory.

    benchmarks/run export_language_model
    benchmarks/run --lavapipe generation [--tokens N] [--caches ...] [--weights ...]

The cache stays on the device, and only each new token is read back. Host time is the CPU time that
the Python thread takes to submit a token's step; waiting for the token is not in it.
The run fails if float32 strays from PyTorch's tokens, or if a token after the first few
compiles a shader. With a fixed cache, each token replays one plan. A growing cache gives each new
shapes, so the last plan is revised, during the wait for the token before. "plain" is such a cache
in an export of transformers' own code.
"""

import argparse
import itertools
import json
import statistics
import time
from collections.abc import Iterator, Sequence

import numpy as np
from catalogue import MODELS_FOLDER
from timing import figure, print_table

import wgpu_runtime as wr
from wgpu_runtime.sizes import format_bytes

#: The prompt and the first tokens compile the shaders, and are not timed.
WARM_UP = 3
CACHES = ("fixed", "growing", "plain")
WEIGHTS = ("float32", "float16", "int8", "int4")


def open_worker(model: wr.Model) -> wr.Worker:
    state = {x: x.replace("past", "present") for x in model.inputs if x.startswith("past")}
    return wr.Worker(model, backend="gpu", host_fallback=False, state=state)


def generate(
    worker: wr.Worker, model: wr.Model, prompt: Sequence[int], count: int
) -> Iterator[tuple[int, float, float]]:
    """Each token, with the host's CPU seconds until it was submitted, and until it was read."""
    is_fixed = "positions" in model.inputs
    rows = len(prompt) + count if is_fixed else 0
    slots = [info for info in model.inputs if info.startswith("past")]
    cache = {x: np.zeros((*x.shape[:2], rows, x.shape[3]), x.dtype) for x in slots}
    ids, start = np.array([prompt], np.int64), 0
    for _ in range(count):
        positions = {"positions": np.arange(start, start + ids.size)} if is_fixed else {}
        host_start = time.thread_time()
        worker.execute({"input_ids": ids, **positions, **cache})
        host = time.thread_time() - host_start
        ids, start, cache = worker.peek_output("next_token").numpy(), start + ids.size, {}
        yield int(ids.item()), host, time.thread_time() - host_start


def measure(cache: str, weights: str, count: int) -> Sequence[object]:
    reference = json.loads((MODELS_FOLDER / "smollm2.json").read_text())
    model = wr.load(MODELS_FOLDER / f"smollm2-{cache}.onnx")
    model = model if weights == "float32" else wr.quantize(model, weights)
    pipelines = wr.default_device()._gpu.pipelines
    tokens, wall, host, compiled = [], [], [], []
    with open_worker(model) as worker:
        stream = generate(worker, model, reference["prompt"], count)
        for _ in range(count):
            start = time.perf_counter()
            token, seconds, _ = next(stream)
            wall.append(time.perf_counter() - start)
            tokens.append(token)
            host.append(seconds)
            compiled.append(pipelines.pipelines_created)
        stats = worker.stats
    pairs = list(zip(tokens, reference["tokens"], strict=False))
    agreed = next((i for i, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))
    if weights == "float32" and agreed < len(pairs):
        raise SystemExit(f"Token {agreed} is not PyTorch's: {tokens} for {reference['tokens']}.")
    if late := compiled[-1] - compiled[WARM_UP - 1]:
        raise SystemExit(f"{late} shaders were compiled after the first {WARM_UP} tokens.")
    return (
        f"{cache}, {weights}",
        figure(1 / statistics.mean(wall[WARM_UP:])),
        figure(1000 * statistics.median(host[WARM_UP:])),
        figure(1000 * statistics.mean(host[WARM_UP:])),
        stats.dispatches,
        *map(format_bytes, (stats.weight_bytes, stats.activation_bytes, stats.peak_bytes)),
        f"{agreed} of {len(pairs)}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--caches", nargs="+", choices=CACHES, default=CACHES)
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=["float32", "int4"])
    parser.add_argument("--tokens", type=int, default=64)
    arguments = parser.parse_args()
    if not all((MODELS_FOLDER / f"smollm2-{cache}.onnx").exists() for cache in arguments.caches):
        raise SystemExit("Run benchmarks/run export_language_model first.")
    if arguments.tokens <= WARM_UP:
        parser.error(f"--tokens must be more than {WARM_UP}")
    print(wr.default_device().summary)
    speed = "Cache, weights", "Tokens/s", "Host ms a token, median", "Mean", "Dispatches"
    runs = itertools.product(arguments.caches, arguments.weights, [arguments.tokens])
    header = *speed, "Weights", "Activations", "Peak", "First tokens as PyTorch"
    print_table(header, itertools.starmap(measure, runs))


if __name__ == "__main__":
    main()
