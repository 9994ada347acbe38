"""All that counts on a real GPU, beside the peers, with no network and within eight minutes.

    benchmarks/run hardware [NAME ...]

It needs torch, transformers, onnxscript and onnxruntime, and takes the peers that are installed.
The models have their real graphs and random weights, and are exported at the first run. Each result
is checked before it is timed. Rows that time does not allow are marked: run those by name.
"""

import argparse
import functools
import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from catalogue import CONVOLUTIONAL, MODELS, MODELS_FOLDER, Inputs, decoding_step, noise
from contest import QUANTIZED_TOLERANCE, against, contest
from peers import PEERS, Run, ncnn_vulkan, ours
from timing import TOLERANCE, figure, print_table

FOLDER = MODELS_FOLDER / "random"
RIVALS = "ORT WebGPU", "ncnn", "PyTorch"
NAMES = *MODELS, "smollm2", "products"
_FLOAT16_TOLERANCE = 0.05


class Row(NamedTuple):
    title: str
    inputs: Inputs
    path: Path
    #: For a quantised model, the float32 one that it is made from.
    source: Path | None = None
    precision: str = "float32"


def rows_of(name: str, batches: list[int]) -> Iterator[Row]:
    path = FOLDER / f"{name}_1.onnx"
    if name == "products":
        yield Row("Eight products of 2048³", noise("x", 2048)(), path)
    elif name == "smollm2":
        title, inputs = "SmolLM2, the 65th token", decoding_step(64)
        yield Row(title, inputs, path)
        yield Row(f"{title}, int4", inputs, FOLDER / f"{name}_int4.onnx", path)
    else:
        title, inputs = MODELS[name].title, MODELS[name].inputs()
        if name == "minilm":
            yield Row(f"{title}, int8", inputs, FOLDER / f"{name}_int8.onnx", path)
        for batch in sorted({1, *batches}):
            repeated = {key: np.repeat(x, batch, 0) for key, x in inputs.items()}
            row = Row(f"{title}, batch {batch}", repeated, FOLDER / f"{name}_{batch}.onnx")
            yield row
        yield row._replace(title=f"{row.title}, mixed", precision="mixed")


def export_rows(name: str, batches: list[int]) -> None:
    from export_models import export
    from networks import build
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.INFO)  # The quantiser reports on every node.
    for row in rows_of(name, batches):
        if not (plain := row.source or row.path).exists():
            export(build(name, published=False), row.inputs, plain)
        if row.path.exists():
            continue
        if row.title.endswith("int8"):
            quantize_dynamic(plain, row.path)
        else:
            quantizer = MatMulNBitsQuantizer(str(plain), block_size=32, is_symmetric=True)
            quantizer.process()
            quantizer.model.save_model_to_file(str(row.path))


def pytorch(name: str, path: Path, sample: Inputs) -> Run:
    """Eager float32, without TF32."""
    import torch
    from networks import build

    if (device := torch.accelerator.current_accelerator(check_available=True)) is None:
        raise RuntimeError("it finds no GPU")
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    module = build(name, published=False).to(device)
    cache = [torch.from_numpy(x).to(device) for key, x in sample.items() if key.startswith("past")]

    @torch.inference_mode()
    def run(inputs: Inputs) -> np.ndarray:
        fresh = [torch.from_numpy(x) for key, x in inputs.items() if not key.startswith("past")]
        result = module(*(x.to(device) for x in fresh), *cache)
        return (result[0] if cache else result).cpu().numpy()

    return run


def time_rows(name: str, batches: list[int]) -> None:
    for row in rows_of(name, batches):
        rivals, tolerance = {}, _FLOAT16_TOLERANCE
        if row.precision == "float32":
            rivals, tolerance = {"ORT WebGPU": PEERS["ORT WebGPU"]}, QUANTIZED_TOLERANCE
            if name in CONVOLUTIONAL:
                rivals["ncnn"] = {"": lambda _, x: ncnn_vulkan(FOLDER / f"{name}_1.onnx", x)}
            if row.source is None:
                rivals["PyTorch"], tolerance = {"": functools.partial(pytorch, name)}, TOLERANCE
        own = functools.partial(ours, precision=row.precision)
        ms, error, best = contest(row.path, row.inputs, own, rivals, 3, tolerance)
        cells = row.title, figure(ms), f"{error:.0e}", *(against(ms, best.get(x)) for x in RIVALS)
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}; default: all")
    parser.add_argument("--batches", type=int, nargs="+", default=[32], help="beside 1")
    parser.add_argument("--seconds", type=float, default=470)
    parser.add_argument("--stage", choices=("export", "time"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    names, end = arguments.names or NAMES, time.monotonic() + arguments.seconds
    if arguments.stage:
        {"export": export_rows, "time": time_rows}[arguments.stage](names[0], arguments.batches)
        return

    def run_stage(stage: str, name: str) -> bool:
        """In a process of its own, which can be stopped, and may crash."""
        command = [sys.executable, __file__, name, f"--stage={stage}", "--batches"]
        command += map(str, arguments.batches)
        try:
            subprocess.run(command, check=True, timeout=end - time.monotonic())
        except subprocess.SubprocessError as error:
            cause = "out of time" if isinstance(error, subprocess.TimeoutExpired) else "failed"
            print(f"| {name}: {cause} |", flush=True)
            return False
        return True

    import wgpu_runtime as wr

    print(wr.default_device().summary)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        exported = list(pool.map(functools.partial(run_stage, "export"), names))
    print_table(("Warm, ms", "Ours", "Our error", *RIVALS), ())
    done = [ok and run_stage("time", name) for name, ok in zip(names, exported, strict=True)]
    sys.exit(not all(done))


if __name__ == "__main__":
    main()
