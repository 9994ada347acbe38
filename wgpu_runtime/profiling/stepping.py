"""Goes through a worker's run a layer at a time, those inside control flow included."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from wgpu_runtime.callers import unwarned
from wgpu_runtime.compiler import Program, Step
from wgpu_runtime.errors import Error
from wgpu_runtime.gpu import LOCK, observers
from wgpu_runtime.graph import Layer, model_data, reads_of
from wgpu_runtime.memory import run_lock_of
from wgpu_runtime.ops import Value
from wgpu_runtime.profiling.reruns import has_nan, host_inputs
from wgpu_runtime.runtime import ModelStorage, Run, Scope, latest_run, private_steps, set_inputs_of

#: A run cannot pause within a body, so the values of the next stops there are kept, up to this.
_KEPT_STOPS, _KEPT_BYTES = 256, 64 << 20


class Stop(NamedTuple):
    """The moment after a layer has run."""

    layer: Layer
    #: The model's layer that it is or lies within, and how many stops came before it in there.
    outer: int
    number: int
    #: None for the model's own layers, whose tensors are still in the storage.
    values: Mapping[str, Any] | None = None


class Walk:
    """It has its own copy of the inputs and the state, and so can always run again to its stop."""

    def __init__(self, storage: ModelStorage, inputs: Any = None) -> None:
        self._storage, self._lock = storage, run_lock_of(storage.allocator)
        self.prepared = latest_run(storage).prepared
        self._inputs = host_inputs(storage, inputs, set_inputs_of(storage))
        self.program = self.prepared.program_for(self._inputs)
        self._counter = self.prepared.counter.copy()
        self._run: Run | None = None
        self._layers: Iterator[Layer] = iter(())
        #: How many of the model's layers that run has done, and the stops that it has passed.
        self._done, self._ahead = 0, deque[Stop]()
        self.stop: Stop | None = None

    def seek(self, is_wanted: Callable[[Stop], bool], anew: bool = False) -> Stop | None:
        """Go on, or start `anew`, to the next stop that is wanted. If none is, go to the end."""
        with self._lock:
            start = None if anew else self.stop
            for name in (self.stop and self.stop.values) or ():
                self._scope.release(name, "the stepper's next move")
            index, number = (0, 0) if start is None else (start.outer, start.number + 1)
            if start is not None and start.values is None:
                index, number = index + 1, 0
            try:
                while index < len(self.program.layers):
                    if not (number and self._ahead and self._is_running):
                        self._execute(index, number, is_wanted)
                    stop = self.stop = self._ahead.popleft()
                    if is_wanted(stop):
                        for name, array in (stop.values or {}).items():
                            self._scope.bind(name, Value(array))  # For `peek_tensor`.
                        return stop
                    index, number = (
                        (index + 1, 0) if stop.values is None else (index, stop.number + 1)
                    )
                if start is not None and not self._is_running:
                    self._execute(index - 1, 0, lambda stop: False)
            except BaseException:
                self._run = self.stop = None
                raise
            return None

    def value(self, stop: Stop, name: str) -> Any:
        """On the host, for a tensor that is alive at the stop."""
        if stop.values is not None and name in stop.values:
            return stop.values[name]
        return self._scope.download(self._scope.get(name))

    def gives_nan(self, stop: Stop) -> bool:
        names = (
            stop.layer.outputs if stop.values is None else stop.values.keys() & stop.layer.outputs
        )
        return any(has_nan(self.value(stop, name)) for name in names if name)

    def explain_nan(self, stop: Stop) -> str:
        """Where the NaN of the first stop that has one comes from."""
        node = self._node_with_nan(stop.layer) if len(stop.layer.sources) > 1 else None
        within = (
            f"Within it, the NaN starts at the node {node.name!r} ({node.op_type}). "
            if node
            else ""
        )
        return within + self._origin(stop)

    def _node_with_nan(self, fused: Layer) -> Layer | None:
        """From a run without fusion. None if that does not fit, or its weights are gone."""
        prepared, nodes = self.prepared, set(fused.sources)
        with contextlib.suppress(Error), ModelStorage() as storage, unwarned():
            storage.prepare_storage(
                prepared.model,
                backend="gpu" if prepared.device else "cpu",
                device=prepared.device,
                optimize=False,
                precision=prepared.options.precision,
            )
            walk = Walk(storage, self._inputs)
            if stop := walk.seek(lambda x: nodes.issuperset(x.layer.sources) and walk.gives_nan(x)):
                return stop.layer
        return None

    def _origin(self, stop: Stop) -> str:
        weights = model_data(self.prepared.model).weights
        for name in reads_of(stop.layer):
            with contextlib.suppress(Error):
                if name in self._inputs and has_nan(self._inputs[name]):
                    return f"It is already in the input {name!r}."
                if name in self.program.constants and has_nan(self.value(stop, name)):
                    # The compiler may have folded the weight into a constant of another name.
                    spoiled = (x for x in weights if has_nan(weights[x]))
                    name = name if name in weights else next(spoiled, name)
                    kind = "weight" if name in weights else "constant"
                    return f"It is already in the {kind} {name!r}."
        return ""

    @property
    def _scope(self) -> Scope:
        assert self._run is not None
        return self._run.scope

    @property
    def _is_running(self) -> bool:
        return self._run is latest_run(self._storage) and self._run.is_open

    def _execute(self, index: int, skipped: int, is_wanted: Callable[[Stop], bool]) -> None:
        """Run one of the model's layers, and keep its stops from the first that is wanted."""
        if self._done > index or not self._is_running:
            self._run, self._layers = private_steps(self._storage, self._inputs, self._counter)
            self._done = 0
        for _ in range(index - self._done):
            next(self._layers)
        step, probe = self.program.steps[index], None
        if step.bodies:
            probe = _Probe(self._scope, step, lambda x: x.number >= skipped and is_wanted(x))
        with probe.listening() if probe else contextlib.nullcontext():
            next(self._layers)
        self._done, self._ahead = index + 1, deque(probe.stops if probe else ())
        if not (probe and probe.is_full):
            self._ahead.append(Stop(step.layer, index, probe.count if probe else 0))


class _Probe:
    """Listens to one control-flow layer, and copies what the layers within it read and give."""

    def __init__(self, scope: Scope, outer: Step, is_wanted: Callable[[Stop], bool]) -> None:
        self._scope, self._outer, self._is_wanted = scope, outer, is_wanted
        self._thread = threading.get_ident()
        self._known: dict[str, Any] = {}
        #: The step of a planned If whose values are arriving.
        self._inlined: Step | None = None
        self.stops: list[Stop] = []
        self.count = self._nbytes = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with LOCK:
            observers.append(self)
        try:
            yield
        finally:
            with LOCK:
                observers.remove(self)

    @property
    def is_full(self) -> bool:
        return len(self.stops) >= _KEPT_STOPS or self._nbytes >= _KEPT_BYTES

    @property
    def _listens(self) -> bool:
        return self._thread == threading.get_ident() and not self.is_full

    def opened(self, arguments: Mapping[str, Value]) -> None:
        if self._listens:
            self._known.update((str(x), self._scope.download(arguments[x])) for x in arguments)

    def executed(self, step: Step, scope: Scope) -> None:
        if self._listens and step is not self._outer:
            self.opened({name: scope.get(name) for name in step.layer.outputs if name})
            self._passed(step)

    def inlined(self, marker: Step | Program) -> None:
        if self._listens:
            if self._inlined is not None:
                self._passed(self._inlined)
            self._inlined = marker if isinstance(marker, Step) else None

    def gave(self, replayer: object, name: str, value: Value) -> None:
        if self._inlined is not None:
            self.opened({name: value})

    def _passed(self, step: Step) -> None:
        names = self._known.keys() & {*reads_of(step.layer), *step.layer.outputs}
        values = {name: self._known[name] for name in names}
        stop = Stop(step.layer, self._outer.index, self.count, values)
        self.count += 1
        if self.stops or self._is_wanted(stop):
            self.stops.append(stop)
            self._nbytes += sum(getattr(x, "nbytes", 0) for x in values.values())
