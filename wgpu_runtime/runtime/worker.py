"""`Worker`: runs a model."""

import asyncio
import copy
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from wgpu_runtime.compiler import HostLayer
from wgpu_runtime.errors import Error, InputError, NotPicklableError, suggest
from wgpu_runtime.graph import Layer, Model, model_data
from wgpu_runtime.memory import Device, MemoryStats, Tensor, TensorAllocator, run_lock_of
from wgpu_runtime.runtime.inputs import as_names, named_inputs
from wgpu_runtime.runtime.outputs import Results
from wgpu_runtime.runtime.storage import ModelStorage, budgeted_storage, is_disposed, latest_run
from wgpu_runtime.seam import above

if TYPE_CHECKING:
    from wgpu_runtime.profiling import Trace

#: The worker that runs on each storage, by the storage's id.
_workers: "weakref.WeakValueDictionary[int, Worker]" = weakref.WeakValueDictionary()


class Worker:
    """Compiles a model for one device and runs it: a `ModelStorage`, a lock and conveniences.

    `backend` is "gpu", "cpu", or "auto", which takes the CPU only where there is no adapter.
    Under `budget_bytes`, or an `allocator` with a budget, a run is cut up until it fits. `state`
    feeds each of its inputs from that output of the run before. `run`, `run_async` and `stream`
    may be called from several threads; the other methods from one at a time.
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
        storage: ModelStorage | None = None,
        state: Mapping[str, str] | None = None,
        budget_bytes: int | None = None,
    ) -> None:
        if budget_bytes is not None:
            if allocator is not None or storage is not None:
                raise InputError(
                    "budget_bytes is short for an allocator of the worker's own. With your "
                    "allocator or storage, give it to TensorAllocator(budget_bytes=...) instead."
                )
            self._storage = budgeted_storage(budget_bytes)
        elif storage is None:
            self._storage = ModelStorage(allocator)
        else:
            self._storage = _checked(storage, allocator)
        self._lock = run_lock_of(self._storage.allocator)
        # A subclass's own prepare_storage may not know of state.
        more: dict[str, Any] = {} if state is None else {"state": state}
        self._storage.prepare_storage(
            model,
            takeover_weights=takeover_weights,
            backend=backend,
            device=device,
            host_fallback=host_fallback,
            optimize=optimize,
            precision=precision,
            **more,
        )
        _workers[id(self._storage)] = self
        #: For each event loop with calls of `run_async` under way, their turn to submit.
        self._turns = weakref.WeakValueDictionary[int, asyncio.Lock]()

    def run(self, inputs: Any, outputs: Sequence[str] | None = None) -> dict[str, Any]:
        """The model's outputs as NumPy arrays, or any tensors of its graph that `outputs` names."""
        return self._submit(inputs, outputs).wait()

    async def run_async(self, inputs: Any, outputs: Sequence[str] | None = None) -> dict[str, Any]:
        """Like `run`, while the event loop goes on. A call that is cancelled in time never runs."""
        # The thread starts later, by when the caller may have refilled its arrays.
        given = named_inputs(latest_run(self._storage).prepared.model, inputs).items()
        inputs = {
            name: copy.copy(x) if isinstance(x, np.ndarray | list) else x for name, x in given
        }
        # In threads, because a first run compiles and some drivers compute inside their submit.
        async with self._turns.setdefault(id(asyncio.get_running_loop()), asyncio.Lock()):
            results = await asyncio.to_thread(self._submit, inputs, outputs)
        return await asyncio.to_thread(results.wait)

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
            return self._storage.submit(inputs, outputs)

    def set_input(self, name: str, value: Any) -> None:
        """Borrow a Tensor, or copy an array, for every `execute` until it is set again."""
        with self._lock:
            self._storage.set_input(name, value)

    def set_output(self, name: str, tensor: Tensor | None) -> None:
        """Have every `execute` write this output into your tensor. None ends that."""
        with self._lock:
            self._storage.set_output(name, tensor)

    def reset_state(self) -> None:
        """The next run starts from the state that it is given, or else from zeros."""
        with self._lock:
            self._storage.reset_state()

    def execute(self, inputs: Any = None) -> None:
        """Submit a run. It waits only for a shape that depends on data, or for a full queue."""
        with self._lock:
            self._storage.execute_all(inputs)

    def peek_output(self, name: str | None = None) -> Tensor:
        """Borrow an output until the next execution, of which it may be an input."""
        with self._lock:
            return self._storage.peek_tensor(self._output_name(name))

    def take_output(self, name: str | None = None) -> Tensor:
        """An output that is the caller's, and outlives later runs and the worker."""
        with self._lock:
            return self._storage.take_tensor_ownership(self._output_name(name))

    def steps(self, inputs: Any = None) -> Iterator[Layer]:
        """Run one layer at each iteration and yield it. Its tensors are in `storage` meanwhile."""
        layers = self._storage.steps(inputs)
        while True:
            with self._lock:
                layer = next(layers, None)
            if layer is None:
                return
            yield layer

    def trace(self, inputs: Any, values: Sequence[str] | None = None) -> "Trace":
        """Record each tensor's life and each layer's time in one run, after a warm-up.

        `values` names tensors to keep bounded snapshots of, which a saved trace then shows.
        """
        with self._lock:
            names = [] if values is None else as_names(values, "values")
            return above("profiling", "trace_run")(self._storage, inputs, names)

    @property
    def storage(self) -> ModelStorage:
        return self._storage

    @property
    def host_layers(self) -> list[HostLayer]:
        """The layers that compute data on the host, each with the reason."""
        return self._storage.host_layers

    @property
    def stats(self) -> MemoryStats:
        """`activation_bytes` and `dispatches` are those of the last run."""
        return self._storage.stats

    def dispose(self) -> None:
        """Free the worker's memory. Taken outputs and readbacks under way stay valid."""
        self._storage.dispose()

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
        try:
            prepared = latest_run(self._storage).prepared
        except Error:
            return "Worker(disposed)"
        place = prepared.device.summary if prepared.device else "the CPU"
        return f"Worker({model_data(prepared.model).name!r} on {place})"

    def _output_name(self, name: str | None) -> str:
        run = latest_run(self._storage)
        program = run.scope.program
        if isinstance(name, str) and name in program.output_set:
            return name
        outputs = [x for x in program.outputs if x not in run.prepared.state.sources]
        if name is None and len(outputs) == 1:
            return outputs[0]
        problem = "Name the output." if name is None else f"There is no output {name!r}."
        raise InputError(f"{problem}{suggest(name, outputs)} They are: {', '.join(outputs)}.")


def _checked(storage: ModelStorage, allocator: TensorAllocator | None) -> ModelStorage:
    if not isinstance(storage, ModelStorage):
        raise InputError(f"storage must be a ModelStorage, not {storage!r:.80}. Make one.")
    if allocator not in (None, storage.allocator):
        raise InputError(
            "The storage has its own allocator. Give yours to ModelStorage(allocator)."
        )
    if id(storage) in _workers or is_disposed(storage):
        raise InputError("The storage is disposed of, or serves another worker. Make a new one.")
    return storage
