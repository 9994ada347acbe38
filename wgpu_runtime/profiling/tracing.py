"""`Worker.trace` and `record`: run code under a journal."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from wgpu_runtime.compiler.program import Options, Program
from wgpu_runtime.errors import UnsupportedError
from wgpu_runtime.graph.layer import Layer
from wgpu_runtime.graph.model import Model
from wgpu_runtime.memory.allocator import TensorAllocator
from wgpu_runtime.memory.device import Device
from wgpu_runtime.memory.tensor import Tensor
from wgpu_runtime.profiling.digests import digest
from wgpu_runtime.profiling.journal import Journal
from wgpu_runtime.profiling.lifetimes import title_of
from wgpu_runtime.profiling.trace import Trace
from wgpu_runtime.runtime.inputs import check_input, declared_input, named_inputs
from wgpu_runtime.runtime.results import Results
from wgpu_runtime.runtime.session import Session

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


def trace_run(
    session: Session, run: Callable[..., dict[str, Any]], inputs: Any, names: Sequence[str]
) -> Trace:
    """`run` is that of the session's worker."""
    engine, model = session.engine, session.model
    if engine is None:
        raise UnsupportedError(
            "A worker on the CPU has no device memory to trace. wgpu_runtime.plan(model, shapes) "
            "shows the memory plan without an adapter."
        )
    given = dict(named_inputs(model, inputs))
    kept = {n: _host_copy(check_input(declared_input(model, n), x)) for n, x in given.items()}
    recipe = functools.partial(_recompute, model, session.options, weakref.ref(engine.device), kept)
    # Keeping them in the traced run would change their lifetimes, and grow the worker's buffers.
    cells = min(max(_SNAPSHOT_CELLS // max(len(names), 1), 1), _MOST_CELLS_EACH)
    arrays = recipe(list(names)) if names else {}
    snapshots = {name: digest(name, arrays.pop(name), cells) for name in names}
    # Now, so that the copy of an input that is this worker's output stays out of the trace.
    accepted = {name: session.accept(name, value, snapshot=False) for name, value in given.items()}
    with Journal(one_run=True) as journal:
        run(accepted)
    trace = journal.fill(Trace(), engine.weights.nbytes, title_of(model), engine.device.summary)
    trace._snapshots, trace._recipe = snapshots, recipe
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
    """In a session of its own, which disturbs no worker and frees all that it took."""
    with TensorAllocator(device()) as allocator:
        session = Session(model, allocator, options, warns=False)
        try:
            program = session.compile(names)
            if draws_random_numbers(program):
                raise UnsupportedError(
                    f"The values of {', '.join(map(repr, names))} come from a random operator, so "
                    "no other run gives them again. Look at them with worker.steps(inputs)."
                )
            session.execute(program, inputs)
            return Results(session.frame, session.engine).wait()
        finally:
            session.dispose("the end of a recomputation")
