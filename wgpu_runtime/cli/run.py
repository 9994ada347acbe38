"""`wgpu-runtime run`"""

import zipfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from wgpu_runtime.cli import arguments
from wgpu_runtime.cli.output import print_table
from wgpu_runtime.dtypes import STORABLE
from wgpu_runtime.errors import InputError
from wgpu_runtime.files import replacing
from wgpu_runtime.graph import load
from wgpu_runtime.runtime import Worker


def run(
    model: arguments.ModelArgument,
    inputs: arguments.InputOption = None,
    random: arguments.RandomOption = False,
    shape: arguments.ShapeOption = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Save the outputs: FILE.npz, or FILE.npy for one."),
    ] = None,
    backend: Annotated[str, typer.Option(help="auto, gpu or cpu.")] = "auto",
    host_fallback: Annotated[
        bool, typer.Option(help="Run layers that have no shader on the host.")
    ] = True,
    adapter: arguments.AdapterOption = None,
    limits: arguments.LimitsOption = None,
) -> None:
    """Run a model once, and summarise or save its outputs."""
    loaded = load(model)
    if output and output.suffix.lower() == ".npy" and len(loaded.outputs) != 1:
        raise InputError(f"The model has {len(loaded.outputs)} outputs. Save them to a .npz file.")
    device = None if backend == "cpu" else arguments.chosen_device(adapter, limits)
    with Worker(loaded, backend=backend, device=device, host_fallback=host_fallback) as worker:
        results = worker.run(arguments.read_inputs(loaded, inputs, random, shape))
    header = "Output", "Type", "Shape", "Minimum", "Maximum", "Mean", "Not finite"
    print_table(header, ((name, *_summary(value)) for name, value in results.items()))
    if output:
        _save(output, results)
        print(f"Saved to {output}")


def _summary(value: Any) -> tuple[object, ...]:
    if not isinstance(value, np.ndarray):
        return (type(value).__name__,)
    if value.dtype not in STORABLE or not value.size:
        return value.dtype, value.shape
    numbers = value.astype(np.float64)
    finite = numbers[np.isfinite(numbers)]
    figures = [f"{f(finite):.6g}" if finite.size else "" for f in (np.min, np.max, np.mean)]
    return value.dtype, value.shape, *figures, value.size - finite.size


def _save(path: Path, results: dict[str, Any]) -> None:
    arrays = {name: _as_plain_array(name, value) for name, value in results.items()}
    with replacing(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, arrays.popitem()[1])
            return
        # np.savez would take an output named "file" for its own argument.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)


def _as_plain_array(name: str, value: Any) -> np.ndarray:
    """An array that NumPy's format can hold: it has no bfloat16, and would pickle objects."""
    if not isinstance(value, np.ndarray):
        raise InputError(f"The output {name!r} is no tensor. Run the model from Python to get it.")
    if value.dtype.kind == "O":
        return value.astype(str)
    return value if value.dtype.isbuiltin == 1 else value.astype(np.float32)
