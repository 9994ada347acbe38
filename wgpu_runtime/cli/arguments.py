"""The options that several commands share, and the inputs that they describe."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from wgpu_runtime.dtypes import BOOL, INTEGERS, Array, Shape
from wgpu_runtime.errors import InputError, OutOfMemoryError, suggest
from wgpu_runtime.graph import Model, TensorInfo
from wgpu_runtime.memory import Device
from wgpu_runtime.runtime import check_shape

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="An ONNX file, or hf://OWNER/NAME/FILE.")
]
InputOption = Annotated[
    list[str] | None,
    typer.Option("--input", "-i", help="NAME=FILE.npy, FILE.npy for a single input, or FILE.npz."),
]
RandomOption = Annotated[
    bool, typer.Option("--random", help="Make up the inputs that are not given.")
]
ShapeOption = Annotated[
    list[str] | None,
    typer.Option(
        "--shape", help="INPUT=1x3x224x224, or DIMENSION=128 by its name. Open ones default to 1."
    ),
]
AdapterOption = Annotated[
    str | None,
    typer.Option(envvar="WGPU_RUNTIME_ADAPTER", help='"software", an index, or part of a summary.'),
]
PrecisionOption = Annotated[str, typer.Option(help="float32, float16 or mixed.")]
LimitsOption = Annotated[
    str | None,
    typer.Option(envvar="WGPU_RUNTIME_LIMITS", help='"baseline" for WebGPU\'s default limits.'),
]


def chosen_device(adapter: str | None, limits: str | None) -> Device | None:
    """The device that the options name. None lets the worker choose, or fall back to the CPU."""
    return Device(adapter or None, limits or None) if adapter or limits else None


def input_shapes(
    model: Model, options: Sequence[str] | None, given: dict[str, Array] | None = None
) -> dict[str, Shape]:
    """A shape for every input: from its array, from `--shape`, or else from the model."""
    shapes = {name: array.shape for name, array in (given or {}).items()}
    labels = {dim for info in model.inputs for dim in info.shape or () if isinstance(dim, str)}
    sizes: dict[str, int] = {}
    for option in options or ():
        name, dims = _parse_shape(model, option)
        if name in model.inputs:
            shapes.setdefault(name, dims)
        elif name in labels and len(dims) == 1:
            sizes[name] = dims[0]
        else:
            known = [*model.inputs, *sorted(labels)]
            raise InputError(
                f"--shape {option} names no input, or no dimension with one size."
                f"{suggest(name, known)} The model has: {', '.join(known)}."
            )
    for info in model.inputs:
        if info in shapes and info.shape is not None:
            check_shape(info, shapes[info])
            pairs = zip(info.shape, shapes[info], strict=True)
            sizes = {dim: size for dim, size in pairs if isinstance(dim, str)} | sizes
    return {x.name: shapes[x] if x in shapes else _filled(x, sizes) for x in model.inputs}


def _parse_shape(model: Model, option: str) -> tuple[str, Shape]:
    name, _, text = option.rpartition("=")
    if not name and len(model.inputs) == 1:
        name = model.inputs[0].name
    parts = [part for part in re.split(r"[x×,\s]+", text.strip("()[] ").lower()) if part]
    if not name or not all(part.isdecimal() for part in parts):
        raise InputError(
            f"--shape {option} cannot be read. Write INPUT=1x3x224x224 or DIMENSION=128."
        )
    return name.strip(), tuple(map(int, parts))


def _filled(info: TensorInfo, sizes: dict[str, int]) -> Shape:
    if info.shape is None:
        raise InputError(f"The input {info.name!r} has no rank. Give --shape {info.name}=2x3.")
    return tuple(dim if isinstance(dim, int) else sizes.get(dim or "", 1) for dim in info.shape)


def read_inputs(
    model: Model, files: Sequence[str] | None, random: bool, shapes: Sequence[str] | None
) -> dict[str, Array]:
    inputs: dict[str, Array] = {}
    for option in files or ():
        inputs.update(_read_option(model, option))
    missing = [info for info in model.inputs if info not in inputs]
    if random:
        dims, generator = input_shapes(model, shapes, inputs), np.random.default_rng(0)
        inputs.update({info.name: _made_up(info, dims[info], generator) for info in missing})
    elif shapes:
        raise InputError("--shape describes made-up inputs. Add --random, or leave it out.")
    elif missing and all(name in model.inputs for name in inputs):
        raise InputError(
            f"No values were given for {', '.join(repr(info.name) for info in missing)}. Pass "
            "--input NAME=FILE.npy, --input FILE.npz, or --random."
        )
    return inputs


def _read_option(model: Model, option: str) -> dict[str, Array]:
    name, path = (
        ("", option) if Path(option).is_file() or "=" not in option else option.split("=", 1)
    )
    try:
        loaded = np.load(Path(path).expanduser(), allow_pickle=False)
        if not isinstance(loaded, np.ndarray):
            with loaded:
                arrays = dict(loaded)
            if not name:
                return arrays
            loaded = arrays[name] if name in arrays or len(arrays) != 1 else arrays.popitem()[1]
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except (ValueError, EOFError, KeyError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} does not hold {f'the array {name!r}' if name else 'plain arrays'} in NumPy's "
            "format. Write it with np.save or np.savez; pickled objects are never loaded."
        ) from error
    if not name and len(model.inputs) != 1:
        raise InputError(
            f"The model has several inputs: {', '.join(model.inputs)}. Write --input NAME={path}."
        )
    return {name or model.inputs[0].name: loaded}


def _made_up(info: TensorInfo, shape: Shape, generator: np.random.Generator) -> Array:
    if info.dtype is None or info.dtype.kind == "O":
        raise InputError(f"The input {info.name!r} is not numeric. Run the model from Python.")
    try:
        if info.dtype in INTEGERS or info.dtype == BOOL:
            # Zeros and ones are valid as ids, masks and indices. The first is 1, so no mask is
            # empty.
            values = generator.integers(0, 2, shape)
            values.flat[:1] = 1
            return values.astype(info.dtype)
        return np.asarray(generator.standard_normal(shape, np.float32), info.dtype)
    except (MemoryError, ValueError) as error:
        raise OutOfMemoryError(
            f"The input {info.name!r} of shape {shape} does not fit in memory. Use a smaller one."
        ) from error
