"""`Worker`: runs a model."""

import asyncio
import copy
import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from wgpu_runtime.compiler.program import HostLayer
from wgpu_runtime.errors import InputError, NotPicklableError, suggest
from wgpu_runtime.gpu.native import Signal
from wgpu_runtime.graph.layer import Layer
from wgpu_runtime.graph.model import Model
from wgpu_runtime.memory.allocator import TensorAllocator
from wgpu_runtime.memory.device import Device
from wgpu_runtime.memory.stats import MemoryStats
from wgpu_runtime.memory.tensor import Tensor
from wgpu_runtime.profiling.trace import Trace
from wgpu_runtime.profiling.tracing import trace_run
from wgpu_runtime.runtime.inputs import check_together, named_inputs
from wgpu_runtime.runtime.results import Results
from wgpu_runtime.runtime.storage import ModelStorage

_MAX_QUEUED_RUNS = 8


class Worker:
    """Compiles a model for one device and runs it.

    `backend` is "gpu", "cpu", or "auto", which takes the CPU only where there is no adapter.
    `allocator` brings a memory budget. `run`, `run_async` and `stream` may be called from several
    threads; the other methods from one at a time.
    """

    def __init__(
        self,
        model: Model,
        *,
        backend: str = "auto",
        device: Device | None = None,
        host_fallback: bool = True,
        takeover_weights: bool = False,
        optimize: bool = True,
        precision: str = "float32",
        allocator: TensorAllocator | None = None,
    ) -> None:
        self._storage = ModelStorage(allocator)
        self._storage.prepare_storage(
            model,
            takeover_weights=takeover_weights,
            backend=backend,
            device=device,
            host_fallback=host_fallback,
            optimize=optimize,
            precision=precision,
        )
        self._lock = self._storage.allocator._run_lock
        self._queued: deque[Signal] = deque()

    def run(self, inputs: Any, outputs: Sequence[str] | None = None) -> dict[str, Any]:
        """The model's outputs as NumPy arrays, or any tensors of its graph that `outputs` names."""
        return self._submit(inputs, outputs).wait()

    async def run_async(self, inputs: Any, outputs: Sequence[str] | None = None) -> dict[str, Any]:
        """Like `run`, while the event loop goes on."""
        # The thread starts later, by when the caller may have refilled its arrays.
        given = named_inputs(self._storage._session.model, inputs).items()
        inputs = {
            name: copy.copy(x) if isinstance(x, np.ndarray | list) else x for name, x in given
        }
        # In a thread, because a first run compiles and some drivers compute inside their submit.
        results = await asyncio.to_thread(self._submit, inputs, outputs)
        return await results.wait_async()

    def stream(self, inputs: Iterable[Any], max_in_flight: int = 2) -> Iterator[dict[str, Any]]:
        """The results of `run` for each item in order, submitting ahead of reading."""
        if not isinstance(max_in_flight, int) or max_in_flight < 1:
            raise InputError(f"max_in_flight is {max_in_flight!r}, but it must be 1 or more.")
        try:
            items = iter(inputs)
        except TypeError:
            raise InputError(
                f"stream() takes an iterable of inputs, not {type(inputs).__name__}. Pass a list."
            ) from None
        return self._stream(items, max_in_flight)

    def _stream(self, items: Iterator[Any], max_in_flight: int) -> Iterator[dict[str, Any]]:
        in_flight: deque[Results] = deque()
        failure = None
        while True:
            try:
                in_flight.append(self._submit(next(items), None))
            except StopIteration:
                break
            except Exception as error:
                failure = error  # The results that were under way come first.
                break
            if len(in_flight) == max_in_flight:
                yield in_flight.popleft().wait()
        while in_flight:
            yield in_flight.popleft().wait()
        if failure is not None:
            raise failure

    def _submit(self, inputs: Any, outputs: Sequence[str] | None) -> Results:
        with self._lock:
            session = self._storage._session
            program = session.program if outputs is None else session.compile(_names(outputs))
            given = named_inputs(session.model, inputs).items()
            checked = {name: session.accept(name, value, snapshot=False) for name, value in given}

            def run() -> Results:
                session.execute(program, checked)
                return Results(session.frame, session.engine)

            return session.retrying(run)

    def set_input(self, name: str, value: Any) -> None:
        """Borrow a Tensor, or copy an array, for every `execute` until it is set again."""
        with self._lock:
            self._storage.set_input(name, value)

    def execute(self, inputs: Any = None) -> None:
        """Submit a run. It waits only for a shape that depends on data, or for a full queue."""
        with self._lock:
            session = self._storage._session
            self._set_inputs(inputs)
            session.retrying(lambda: session.execute(session.program, session.inputs))
            if session.engine:
                self._queued.append(session.engine.gpu.fence())
                if len(self._queued) > _MAX_QUEUED_RUNS:
                    session.engine.gpu.wait(self._queued.popleft())

    def peek_output(self, name: str | None = None) -> Tensor:
        """Borrow an output until the next execution, of which it may be an input."""
        with self._lock:
            return self._storage._peek_apart(self._output_name(name))

    def take_output(self, name: str | None = None) -> Tensor:
        """An output that is the caller's, and outlives later runs and the worker."""
        with self._lock:
            return self._storage.take_tensor_ownership(self._output_name(name))

    def steps(self, inputs: Any = None) -> Iterator[Layer]:
        """Run one layer at each iteration and yield it. Its tensors are in `storage` meanwhile."""
        storage = self._storage
        with self._lock:
            session = storage._session
            self._set_inputs(inputs)
            check_together(session.model, session.program.inputs, session.inputs)
            storage.dispose_on_execute()
            frame = session.frame
        for layer in storage.layers:
            with self._lock:
                storage.prepare_layer(layer)
                storage.execute(layer)
                storage.post_layer_cleanup()
            yield layer
            with self._lock:
                if storage._session.frame is not frame:
                    raise InputError("The worker ran again during steps(). Start the steps anew.")
                storage.dispose_after_layer(layer)

    def trace(self, inputs: Any, values: Sequence[str] | None = None) -> Trace:
        """Run once, and record each tensor's life and each layer's time.

        `values` names tensors to keep bounded snapshots of, which a saved trace then shows.
        """
        with self._lock:
            names = [] if values is None else _names(values, "values")
            return trace_run(self._storage._session, self.run, inputs, names)

    @property
    def storage(self) -> ModelStorage:
        return self._storage

    @property
    def host_layers(self) -> list[HostLayer]:
        """The layers that compute data on the host, each with the reason."""
        reasons = self._storage._session.program.host_reasons
        return [HostLayer(layer.name, layer.op_type, why) for layer, why in reasons.items()]

    @property
    def stats(self) -> MemoryStats:
        """`activation_bytes` and `dispatches` are those of the last run."""
        stats, session = self._storage.allocator.stats, self._storage._prepared
        if session is None or session.engine is None:
            return stats
        engine = session.engine
        # Like the weights, the device's uniform buffer is shared and counts in each worker.
        uniforms = engine.gpu.uniforms.nbytes
        return dataclasses.replace(
            stats,
            weight_bytes=engine.weights.nbytes,
            activation_bytes=sum(list(engine.buffers_used.values())),
            staging_bytes=stats.staging_bytes + uniforms,
            total_bytes=stats.total_bytes + uniforms,
            peak_bytes=stats.peak_bytes + uniforms,
            dispatches=engine.dispatches,
        )

    def dispose(self) -> None:
        """Free the worker's memory. Taken outputs and readbacks under way stay valid."""
        self._storage._dispose("Worker.dispose()")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.dispose()

    def __reduce__(self) -> NoReturn:
        raise NotPicklableError(
            "A Worker holds GPU memory, so it cannot be pickled or copied. Pickle its Model, and "
            "make a Worker where it is to run."
        )

    def __repr__(self) -> str:
        session = self._storage._prepared
        if session is None:
            return "Worker(disposed)"
        place = session.engine.device.summary if session.engine else "the CPU"
        return f"Worker({session.model._name!r} on {place})"

    def _set_inputs(self, inputs: Any) -> None:
        if inputs is not None:
            session = self._storage._session
            given = named_inputs(session.model, inputs).items()
            session.inputs.update({n: session.accept(n, x, snapshot=True) for n, x in given})

    def _output_name(self, name: str | None) -> str:
        outputs = self._storage._session.frame.program.outputs
        if name is None and len(outputs) == 1:
            return outputs[0]
        if not isinstance(name, str) or name not in outputs:
            problem = "Name the output." if name is None else f"There is no output {name!r}."
            raise InputError(f"{problem}{suggest(name, outputs)} They are: {', '.join(outputs)}.")
        return name


def _names(outputs: Sequence[str], argument: str = "outputs") -> list[str]:
    names = [outputs] if isinstance(outputs, str) else outputs
    names = list(names) if np.iterable(names) else names
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{argument} is {outputs!r}, but it must be a list of tensor names.")
    return list(dict.fromkeys(str(name) for name in names))
