"""Runs that leave the inputs and state of a storage as they were, for traces and steppers."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from wgpu_runtime.gpu import observers
from wgpu_runtime.graph import Layer
from wgpu_runtime.memory import Readback, Staging, Tensor
from wgpu_runtime.runtime.replay import RunCounter
from wgpu_runtime.runtime.run import Mode, Run
from wgpu_runtime.runtime.storage import ModelStorage, latest_run


def can_rehearse(storage: ModelStorage) -> bool:
    """Not if a subclass or a recording would take the runs for real ones."""
    return not observers and not storage._has_hooks()


def set_inputs_of(storage: ModelStorage) -> dict[str, Any]:
    return storage._inputs


def private_steps(
    storage: ModelStorage, inputs: dict[str, Any], counter: RunCounter
) -> tuple[Run, Iterator[Layer]]:
    """A run like that of `steps`, with the random numbers of `counter`. It is never finished."""
    prepared = latest_run(storage).prepared
    own, prepared.counter = prepared.counter, counter.copy()
    try:
        run = storage._begin(Mode.STEPS, prepared.program_for(inputs), inputs, "a stepper")
    finally:
        prepared.counter = own
    return run, storage._loop(run, run.scope)


def lasting(storage: ModelStorage, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs, with copies of the tensors that the next run would take back."""
    accepted = storage._accept(inputs, snapshot=False)
    return {
        name: x.deep_copy() if isinstance(x, Tensor) and accepted[name] is not x else x
        for name, x in inputs.items()
    }


@contextlib.contextmanager
def rehearsal(storage: ModelStorage) -> Iterator[None]:
    """After a run in the block, the state and the random numbers are set back."""
    prepared = latest_run(storage).prepared
    assert prepared.pool is not None
    state, counter = dict(vars(prepared.state)), prepared.counter.copy()
    memories = [x.data for x in prepared.state.values.values() if x.data is not None]
    # The run may write over them.
    contents = Readback(Staging(prepared.pool, [(x, x.nbytes) for x in memories])).wait()
    yield
    for memory, content in zip(memories, contents, strict=True):
        memory.write(content)
    prepared.pool.gpu.wait(prepared.pool.gpu.fence())
    vars(prepared.state).update(state)
    prepared.counter = counter
