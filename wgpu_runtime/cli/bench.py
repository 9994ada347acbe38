"""`wgpu-runtime bench`"""

import statistics
import time
from collections.abc import Callable
from typing import Annotated

import typer

from wgpu_runtime.cli import arguments
from wgpu_runtime.cli.output import print_table
from wgpu_runtime.graph import load
from wgpu_runtime.memory import MemoryStats, device_or_default, gpu_of
from wgpu_runtime.profiling import Trace, planned_launches, seconds_of, totals_by_name
from wgpu_runtime.runtime import Worker
from wgpu_runtime.sizes import format_bytes

_LISTED_LAYERS = 10


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1000


def memory_summary(stats: MemoryStats) -> str:
    return (
        f"{format_bytes(stats.total_bytes)} on the device: {format_bytes(stats.weight_bytes)} of "
        f"weights, {format_bytes(stats.activation_bytes)} of activations"
    )


def bench(
    model: arguments.ModelArgument,
    inputs: arguments.InputOption = None,
    shape: arguments.ShapeOption = None,
    runs: Annotated[int, typer.Option(min=1, help="How many runs to time.")] = 10,
    precision: arguments.PrecisionOption = "float32",
    adapter: arguments.AdapterOption = None,
    limits: arguments.LimitsOption = None,
) -> None:
    """Time a model, upload and readback included. Inputs that are not given are made up."""
    loaded = load(model)
    device = device_or_default(arguments.chosen_device(adapter, limits))
    feeds = arguments.read_inputs(loaded, inputs, True, shape)
    with Worker(loaded, device=device, precision=precision) as worker:
        first = milliseconds(lambda: worker.run(feeds))
        times = [milliseconds(lambda: worker.run(feeds)) for _ in range(runs)]
        spread = f"{min(times):.2f} to {max(times):.2f} over {runs} runs"
        rows = [
            ("Adapter", device.summary),
            ("Inputs", ", ".join(f"{name} {array.shape}" for name, array in feeds.items())),
            ("First run", f"{first:.0f} ms, with shader compilation"),
            ("Latency", f"{statistics.median(times):.2f} ms median; {spread}"),
            ("Dispatches", worker.stats.dispatches),
            ("Memory", memory_summary(worker.stats)),
        ]
        trace = worker.trace(feeds)
        costs = totals_by_name(trace.layers)
        if any(seconds for *_, seconds in costs) and trace.latency:
            rows.insert(4, ("Of which", _parts(trace)))
        else:  # The device has no timestamps.
            gpu = gpu_of(device)
            alone = {x.name: seconds_of(gpu, each) for x, each in planned_launches(worker)}
            costs = [
                (x, rounds, rounds * alone[x.name]) for x, rounds, _ in costs if x.name in alone
            ]
    print_table(("", ""), rows)
    print()
    total = sum(seconds for *_, seconds in costs)
    print_table(
        ("Slowest layers, each timed alone", "Operator", "Rounds", "ms", "Share"),
        (
            (layer.name, layer.op_type, rounds, f"{seconds * 1000:.3f}", f"{seconds / total:.0%}")
            for layer, rounds, seconds in sorted(costs, key=lambda x: -x[2])[:_LISTED_LAYERS]
        ),
    )


def _parts(trace: Trace) -> str:
    assert trace.latency is not None
    total, *parts = trace.latency
    names = "GPU", "other waits", "transfers", "host"
    return ", ".join(f"{name} {x / total:.0%}" for name, x in zip(names, parts, strict=True))
