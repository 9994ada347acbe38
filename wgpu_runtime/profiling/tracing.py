"""`Worker.trace` and `record`: run code under a journal."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from wgpu_runtime.errors import OutOfMemoryError, UnsupportedError
from wgpu_runtime.gpu import Gpu, stopwatch
from wgpu_runtime.graph import Model
from wgpu_runtime.memory import gpu_of
from wgpu_runtime.profiling.digests import Digest, digest
from wgpu_runtime.profiling.journal import Journal
from wgpu_runtime.profiling.lifetimes import title_of
from wgpu_runtime.profiling.modules import nodes_of
from wgpu_runtime.profiling.reruns import Rerun, has_nan, host_inputs
from wgpu_runtime.profiling.rows import Latency, TracedLayer
from wgpu_runtime.profiling.trace import Trace
from wgpu_runtime.profiling.weights import weight_rows
from wgpu_runtime.runtime import (
    ModelStorage,
    can_rehearse,
    lasting,
    latest_run,
    named_inputs,
    rehearsal,
)

#: A trace's snapshots share this many cells, of four bytes each.
_SNAPSHOT_CELLS = 1 << 21
_MOST_CELLS_EACH = 1 << 18
#: The latency is the median of this many runs, or of as many as it takes to fill this time.
_MOST_RUNS, _ENOUGH_SECONDS = 5, 0.05
#: In a shorter run than this, one hiccup could make any layer the slowest, so each is timed thrice.
_NOISY_SECONDS = 0.1


@contextlib.contextmanager
def record() -> Iterator[Trace]:
    """Trace the device tensors that any thread allocates in the block, those of workers too.

    The trace is empty until the block ends.
    """
    trace, journal = Trace(), Journal(one_run=False)
    try:
        with journal:
            yield trace
    finally:
        journal.fill(trace, 0, "Recorded code")
        trace._details["kind"] = "record"


def trace_run(storage: ModelStorage, inputs: Any, names: Sequence[str]) -> Trace:
    """`Worker.trace`."""
    run = latest_run(storage)
    prepared, model, device = run.prepared, run.prepared.model, run.prepared.device
    if device is None:
        raise UnsupportedError(
            "A worker on the CPU has no device memory to trace. wgpu_runtime.plan(model, shapes) "
            "shows the memory plan without an adapter."
        )
    given = dict(named_inputs(model, inputs))
    rerun = Rerun(prepared, host_inputs(storage, given))
    # Keeping them in the traced run would change their lifetimes, and grow the worker's buffers.
    snapshots = _snapshots(rerun, names)
    latency, samples = None, []
    if can_rehearse(storage):
        given = lasting(storage, given)
        latency = _time_warm_run(storage, given, gpu_of(device))
        if latency.total < _NOISY_SECONDS:
            samples = [_time_layers(storage, given) for _ in range(2)]
    with Journal(one_run=True) as journal:
        results = storage.submit(given).wait()
    trace = journal.fill(Trace(), prepared.weights.nbytes, title_of(model), device.summary)
    if samples:
        trace.layers = _with_least_times(trace.layers, samples)
    steps = [stage.step for stage in journal.timeline]
    trace.weights = tuple(weight_rows(model, prepared.program_for(given), steps))
    trace.latency = latency
    trace._rerun = rerun
    _attach(trace, model, snapshots)
    spoiled, first = [name for name, value in results.items() if has_nan(value)], None
    with contextlib.suppress(OutOfMemoryError):  # The trace is worth having without that.
        first = rerun.first_nan() if spoiled else None
    trace._details.update(
        inputs_hash=rerun.fingerprint(),
        nan_outputs=spoiled,
        first_nan=first and {"layer": first[0], "name": first[1]},
    )
    return trace


def add_snapshots(trace: Trace, names: Sequence[str]) -> None:
    """To a trace that `trace_run` made in this process."""
    assert trace._rerun is not None
    _attach(trace, trace._rerun.model, _snapshots(trace._rerun, names))


def _snapshots(rerun: Rerun, names: Sequence[str]) -> dict[str, Digest]:
    cells = min(max(_SNAPSHOT_CELLS // max(len(names), 1), 1), _MOST_CELLS_EACH)
    found = rerun.values(names) if names else {}
    return {x: digest(x, found[x].array, cells, found.pop(x).layer) for x in dict.fromkeys(names)}


def _attach(trace: Trace, model: Model, snapshots: Mapping[str, Digest]) -> None:
    """A tensor that was fused away belongs to the last layer that stands for its node."""
    for name, snapshot in snapshots.items():
        if snapshot["layer"] is None:
            makers = {key for key, node in nodes_of(model).items() if name in node.outputs}
            found = (at for at, x in enumerate(trace.layers) if not makers.isdisjoint(x.sources))
            snapshot["layer"] = max(found, default=None)
    trace._snapshots = snapshots


def _time_warm_run(storage: ModelStorage, inputs: Any, gpu: Gpu) -> Latency:
    """The traced run goes layer by layer, so its own length would say little."""

    def timed() -> Latency:
        with rehearsal(storage), stopwatch() as watch:
            storage.submit(inputs).wait()
        seconds = watch.seconds
        # A software adapter computes, or waits for earlier work, within a submit.
        waited = seconds["waits"] + seconds["submits"] * (gpu.adapter.kind == "software")
        busy = min(sum(lap.seconds(gpu.wait) or 0 for lap in watch.passes), waited)
        total, transfers = seconds["total"] - seconds["timestamps"], seconds["transfers"]
        return Latency(total, busy, waited - busy, transfers, total - waited - transfers)

    def built() -> tuple[int, int]:
        return gpu.pipelines.pipelines_created, gpu.pipelines.bind_groups_created

    before, runs = built(), [timed()]
    if built() != before:  # That was the warm-up.
        runs.clear()
    while len(runs) < _MOST_RUNS and sum(x.total for x in runs) < _ENOUGH_SECONDS:
        runs.append(timed())
    return sorted(runs)[(len(runs) - 1) // 2]


def _time_layers(storage: ModelStorage, inputs: Any) -> tuple[TracedLayer, ...]:
    with rehearsal(storage), Journal(one_run=True) as journal:
        storage.submit(inputs).wait()
    return journal.fill(Trace(), 0, "").layers


def _with_least_times(
    layers: tuple[TracedLayer, ...], samples: Sequence[Sequence[TracedLayer]]
) -> tuple[TracedLayer, ...]:
    def least(layer: TracedLayer, *others: TracedLayer) -> TracedLayer:
        times = [x.seconds for x in (layer, *others) if x.seconds is not None]
        return dataclasses.replace(layer, seconds=min(times, default=None))

    # A user's operator on the host may send each run another way.
    names = [layer.name for layer in layers]
    return tuple(map(least, layers, *(x for x in samples if [y.name for y in x] == names)))
