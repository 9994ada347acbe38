"""`Worker.trace` and `record`: run code under a journal."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from wgpu_runtime.callers import unwarned
from wgpu_runtime.compiler import Options, Program, compile_program
from wgpu_runtime.errors import UnsupportedError
from wgpu_runtime.graph import Layer, Model
from wgpu_runtime.memory import Device, Tensor, TensorAllocator
from wgpu_runtime.profiling.digests import digest
from wgpu_runtime.profiling.journal import Journal
from wgpu_runtime.profiling.lifetimes import title_of
from wgpu_runtime.profiling.trace import Trace
from wgpu_runtime.runtime import ModelStorage, check_input, declared_input, latest_run, named_inputs

#: A trace's snapshots share this many cells, of four bytes each.
_SNAPSHOT_CELLS = 1 << 21
_MOST_CELLS_EACH = 1 << 18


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
    kept = {n: _host_copy(check_input(declared_input(model, n), x)) for n, x in given.items()}
    kept.update((n, run.scope.download(x)) for n, x in prepared.state.current(kept).items())
    recompute = functools.partial(_recompute, model, prepared.options, weakref.ref(device), kept)
    # Keeping them in the traced run would change their lifetimes, and grow the worker's buffers.
    cells = min(max(_SNAPSHOT_CELLS // max(len(names), 1), 1), _MOST_CELLS_EACH)
    arrays = recompute(list(names)) if names else {}
    snapshots = {name: digest(name, arrays.pop(name), cells) for name in names}
    with Journal(one_run=True) as journal:
        storage.submit(given).wait()
    trace = journal.fill(Trace(), prepared.weights.nbytes, title_of(model), device.summary)
    trace._snapshots, trace._recompute = snapshots, recompute
    return trace


def draws_random_numbers(program: Program) -> bool:
    def is_random(layer: Layer) -> bool:
        if layer.op_type == "Dropout" and any(layer.inputs[2:]):
            training = program.constants.get(layer.inputs[2])
            return training is None or bool(training.array())
        return layer.op_type.startswith(("Random", "Bernoulli", "Multinomial"))

    return any(is_random(step.layer) for step in program.all_steps())


def _host_copy(value: Any) -> Any:
    return value.numpy() if isinstance(value, Tensor) else copy.deepcopy(value)


def _recompute(
    model: Model,
    options: Options,
    device: Callable[[], Device | None],
    inputs: Mapping[str, Any],
    names: list[str],
) -> dict[str, Any]:
    """In a storage of its own, which disturbs no worker and frees all that it took."""
    if draws_random_numbers(compile_program(model, names, options)):
        raise UnsupportedError(
            f"The values of {', '.join(map(repr, names))} come from a random operator, so no "
            "other run gives them again. Look at them with worker.steps(inputs)."
        )
    with TensorAllocator(device()) as allocator, ModelStorage(allocator) as storage:
        with unwarned():  # The worker has told of its host layers.
            storage.prepare_storage(
                model, backend="gpu", optimize=options.optimize, precision=options.precision
            )
            results = storage.submit(inputs, names)
        return results.wait()
