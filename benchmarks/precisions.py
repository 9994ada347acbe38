"""The speed and the error of each precision, against our own float32.

    benchmarks/run export_decoders genai
    benchmarks/run --lavapipe precisions

The last column takes narrow arithmetic wherever it applies, whether it pays or not.
"""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from catalogue import MODELS, QUANTIZED, Inputs, decoding_step, tokens
from timing import error_of, figure, medians, print_table, turn_about

import wgpu_runtime as wr
from wgpu_runtime.gpu import Tuning
from wgpu_runtime.memory import gpu_of


class AlwaysNarrow(Tuning):
    def choose(self, problem: str, default: Any, candidates: Sequence[Any]) -> Any:
        narrow = [tile for tile in candidates if getattr(tile, "arithmetic", "")]
        alike = (tile for tile in narrow if tile[:-1] == default[:-1])
        return next(alike, narrow[0] if narrow else default)


def row(title: str, path: Path, inputs: Inputs, narrow: wr.Device) -> Sequence[str]:
    model = wr.load(path)
    workers = {name: wr.Worker(model, precision=name) for name in ("float32", "float16", "mixed")}
    workers["narrow"] = wr.Worker(model, precision="mixed", device=narrow)
    runs = {name: functools.partial(worker.run, inputs) for name, worker in workers.items()}
    exact, *results = (run()[model.outputs[0]] for run in runs.values())
    wide, *times = medians(turn_about(runs, 9)).values()
    pairs = zip(times, results, strict=True)
    return title, *(f"{figure(wide / ms, '×')}, {error_of(y, exact):.0e}" for ms, y in pairs)


def main() -> None:
    gpu = gpu_of(narrow := wr.Device())
    gpu.target = dataclasses.replace(gpu.target, tuning=AlwaysNarrow())
    cases = [(x.title, x.path(), x.inputs()) for x in list(MODELS.values())[:3]]
    prompt = {"input_ids": tokens(64), "attention_mask": np.ones((1, 64), np.int64)}
    path = QUANTIZED["smollm2_int4"].path()
    cases.append(("SmolLM2 in int4, a prompt of 64 random tokens", path, decoding_step(0) | prompt))
    print(narrow.summary)
    header = "Speed, error", "float16", "mixed", "mixed, always narrow"
    print_table(header, (row(*case, narrow) for case in cases))


if __name__ == "__main__":
    main()
