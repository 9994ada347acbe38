"""`wgpu-runtime trace`"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from wgpu_runtime.cli import arguments
from wgpu_runtime.cli.output import print_table
from wgpu_runtime.dtypes import Array
from wgpu_runtime.graph import load
from wgpu_runtime.profiling import Trace, add_snapshots
from wgpu_runtime.runtime import Worker
from wgpu_runtime.sizes import format_bytes

_MOST_SNAPSHOTS = 16
_MOST_SNAPSHOT_BYTES = 256 << 20


def trace(
    model: arguments.ModelArgument,
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="FILE.html (the explorer), .json, .svg or .perfetto.json."
        ),
    ],
    inputs: arguments.InputOption = None,
    random: arguments.RandomOption = False,
    shape: arguments.ShapeOption = None,
    values: Annotated[
        list[str] | None,
        typer.Option(help="A tensor whose values to keep. By default, those around the peak."),
    ] = None,
    optimize: Annotated[bool, typer.Option(help="Fuse layers, as a normal run does.")] = True,
    adapter: arguments.AdapterOption = None,
    limits: arguments.LimitsOption = None,
) -> None:
    """Record a run's tensor lifetimes and layer times. Without --input, inputs are made up."""
    loaded = load(model)
    given = arguments.read_inputs(loaded, inputs, random or not inputs, shape)
    device = arguments.chosen_device(adapter, limits)
    with Worker(loaded, backend="gpu", device=device, optimize=optimize) as worker:
        made = trace_with_values(worker, given, values)
    made.save(output)
    peak = format_bytes(max(made.live_bytes, default=0))
    rows = [
        ("Traced", f"{len(made.layers)} layers, {len(made.tensors)} tensors"),
        ("Reserved", format_bytes(made.peak_bytes)),
        ("Live peak", f"{peak} at layer {made.peak_layer}"),
        ("Saved to", output),
    ]
    print_table(("", ""), rows)


def trace_with_values(
    worker: Worker, inputs: Mapping[str, Array], names: list[str] | None = None
) -> Trace:
    """Without `names`, it keeps the values of the tensors around the peak."""
    made = worker.trace(inputs, names)
    if names is None:
        peak, names, room = made.peak_layer, [], _MOST_SNAPSHOT_BYTES
        for tensor in sorted(made.tensors, key=lambda x: max(x.first - peak, peak - x.last)):
            sizes = tensor.nbytes, *tensor.alias_nbytes
            for name, nbytes in zip((tensor.name, *tensor.aliases), sizes, strict=True):
                if tensor.scope != "scratch" and nbytes <= room and len(names) < _MOST_SNAPSHOTS:
                    names.append(name)
                    room -= nbytes
        add_snapshots(made, names)
    return made
