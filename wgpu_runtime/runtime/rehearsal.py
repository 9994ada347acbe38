"""Runs that leave a storage as they found it, so that a trace can warm up and time its run."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from wgpu_runtime.gpu import observers
from wgpu_runtime.memory import Readback, Tensor
from wgpu_runtime.runtime.storage import ModelStorage, latest_run


def can_rehearse(storage: ModelStorage) -> bool:
    """Not if a subclass or a recording would take the runs for real ones."""
    return not observers and not storage._has_hooks()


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
    contents = Readback(prepared.pool, [(x, x.nbytes) for x in memories]).wait()
    yield
    for memory, content in zip(memories, contents, strict=True):
        memory.write(content)
    prepared.pool.gpu.wait(prepared.pool.gpu.fence())
    vars(prepared.state).update(state)
    prepared.counter = counter
