"""`wgpu-runtime demo`"""

import statistics
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from wgpu_runtime.cli import arguments
from wgpu_runtime.cli.bench import memory_summary, milliseconds
from wgpu_runtime.cli.output import print_table
from wgpu_runtime.cli.trace import trace_with_values
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import load
from wgpu_runtime.profiling import plan
from wgpu_runtime.runtime import Worker, latest_run

#: Both are made by scripts/train_demo_model.py.
MODEL = Path(__file__).with_name("digits.onnx")
SAMPLES = Path(__file__).with_name("digits.npz")

_SHOWN = 6
_SHADES = np.array([" " * 2, "." * 2, "+" * 2, "#" * 2])


def demo(
    output: Annotated[
        Path, typer.Option("--output", "-o", help="Where to write the page of the run's memory.")
    ] = Path("wgpu-runtime-demo.html"),
    adapter: arguments.AdapterOption = None,
    limits: arguments.LimitsOption = None,
) -> None:
    """Classify handwritten digits with a small CNN. Needs no network and no GPU."""
    with np.load(SAMPLES) as samples:
        pixels, labels = samples["pixels"], samples["labels"]
    images = {"image": (pixels[:, None] / 16).astype(np.float32)}
    with Worker(load(MODEL), device=arguments.chosen_device(adapter, limits)) as worker:
        guesses = worker.run(images)["probabilities"].argmax(axis=1)
        latency = statistics.median(milliseconds(lambda: worker.run(images)) for _ in range(5))
        device = latest_run(worker.storage).prepared.device
        correct = int((guesses == labels).sum())
        _draw(pixels[:_SHOWN], guesses[:_SHOWN])
        rows = [
            ("Adapter", device.summary if device else "none: this ran on the CPU backend"),
            ("Accuracy", f"{correct / len(labels):.1%} ({correct} of {len(labels)} unseen digits)"),
            ("Latency", f"{latency:.1f} ms for all {len(labels)}, upload and readback included"),
            ("Memory", memory_summary(worker.stats)),
            ("Data", "UCI handwritten digits (Alpaydin and Kaynak, CC BY 4.0), from scikit-learn"),
        ]
        rows.append(("Explorer", _write_page(worker, images, output)))
        print_table(("", ""), rows)


def _write_page(worker: Worker, images: dict[str, np.ndarray], output: Path) -> str:
    prepared = latest_run(worker.storage).prepared
    if prepared.device:
        trace = trace_with_values(worker, images)
    else:
        trace = plan(prepared.model, {name: array.shape for name, array in images.items()})
    try:
        trace.save(output)
    except InputError as error:  # A folder that is read-only should not fail the demo.
        return str(error)
    return f"open {output} in a browser to see where that memory went"


def _draw(pixels: np.ndarray, guesses: np.ndarray) -> None:
    shades = _SHADES[np.minimum(pixels[:, :, 1:7] // 4, 3)]
    for row in range(8):
        print(" ".join("".join(digit[row]) for digit in shades))
    print(" ".join(f"reads as {guess}".center(12) for guess in guesses), end="\n\n")
