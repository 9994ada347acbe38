"""`ModelStorage`: owns a run, and drives its layers."""

import functools
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from wgpu_runtime.callers import warn
from wgpu_runtime.compiler import Program, Segment, Step
from wgpu_runtime.errors import Error, InputError, OutOfMemoryError, suggest
from wgpu_runtime.gpu import Signal, notify, observers
from wgpu_runtime.graph import Layer, Model
from wgpu_runtime.memory import (
    Device,
    Tensor,
    TensorAllocator,
)
from wgpu_runtime.runtime.control import run_control
from wgpu_runtime.runtime.cursor import Cursor
from wgpu_runtime.runtime.fitting.pieces import Piece
from wgpu_runtime.runtime.fitting.tiling import Tiling
from wgpu_runtime.runtime.inputs import as_names, check_together, named_inputs
from wgpu_runtime.runtime.outputs import Results, read_back
from wgpu_runtime.runtime.prepared import Prepared
from wgpu_runtime.runtime.progress import with_progress
from wgpu_runtime.runtime.run import Mode, Run, Thrift
from wgpu_runtime.runtime.scope import Scope
from wgpu_runtime.runtime.tensor_store import TensorStore

Result = TypeVar("Result")

_MAX_QUEUED_RUNS = 8
#: A subclass that overrides one of these sees every layer.
_HOOKS = ("prepare_layer", "execute", "dispose_after_layer", "post_layer_cleanup")


class ModelStorage(TensorStore):
    """Holds a compiled model and its tensors. Every run is this loop, or has its results:

    storage.dispose_on_execute()
    for layer in storage.layers:
        storage.prepare_layer(layer)
        storage.execute(layer)
        storage.dispose_after_layer(layer)
        storage.post_layer_cleanup()
    """

    def __init__(self, allocator: TensorAllocator | None = None) -> None:
        super().__init__(allocator)
        self._queued: deque[Signal] = deque()

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The compiled layers. Their names and number may change between releases."""
        return self._prepared.program_for(self._inputs).layers

    def prepare_storage(
        self,
        model: Model,
        input_shapes: Mapping[str, Iterable[int]] | None = None,
        takeover_weights: bool = False,
        *,
        backend: str = "auto",
        device: Device | None = None,
        host_fallback: bool = True,
        optimize: bool = True,
        precision: str = "float32",
        state: Mapping[str, str] | None = None,
    ) -> None:
        """Compile the model and place its weights. Given shapes, also plan its memory."""
        self._check()
        options = backend, device, host_fallback, optimize, precision
        prepared = Prepared(model, self._allocator, options, state, input_shapes)
        self._unprepare("prepare_storage()")
        self._model = prepared
        self._latest = Run(prepared, prepared.program, self._inputs, Mode.BY_HAND)
        if takeover_weights:
            prepared.take_over_weights()

    # A whole run.

    def submit(self, inputs: Any, outputs: Sequence[str] | None = None) -> Results:
        """Queue a run on these inputs, and the readback of its results: see `Worker.run`."""
        prepared = self._prepared
        inputs = named_inputs(prepared.model, inputs)
        is_plain = outputs is None and not (self._loose or observers or self._has_hooks())
        if is_plain and self._run.capture and self._run.capture.fits(inputs):
            self._allocator.post_layer_cleanup()
            return self._run.capture.repeat(inputs)
        names = prepared.results if outputs is None else as_names(outputs, "outputs")
        given = self._accept(inputs, snapshot=False)
        program = prepared.program_for(given, None if outputs is None else names)
        results = self._run_all(Mode.READ_BACK, program, given, lambda x: read_back(x.scope, names))
        if is_plain:
            self._run.try_capture(given)
        return results

    def execute_all(self, inputs: Any = None) -> None:
        """Queue a run whose outputs stay on the device: see `Worker.execute`."""
        self._set_inputs(inputs)
        prepared = self._prepared
        self._run_all(
            Mode.ON_DEVICE, prepared.program_for(self._inputs), self._inputs, lambda run: None
        )
        if prepared.pool is not None:
            self._queued.append(prepared.pool.gpu.fence())
            if len(self._queued) > _MAX_QUEUED_RUNS:
                prepared.pool.gpu.wait(self._queued.popleft())

    def steps(self, inputs: Any = None) -> Iterator[Layer]:
        """Run one layer at each iteration and yield it: see `Worker.steps`."""
        self._set_inputs(inputs)
        program = self._prepared.program_for(self._inputs)
        run = self._begin(Mode.STEPS, program, self._inputs, "dispose_on_execute()")
        for layer in self._loop(run, run.scope):
            yield layer
            self._check()
            if self._latest is not run:
                raise InputError("The worker ran again during steps(). Start the steps anew.")
        run.finish()

    def _run_all(
        self, mode: Mode, program: Program, inputs: dict[str, Any], then: Callable[[Run], Result]
    ) -> Result:
        prepared, thrift = self._prepared, Thrift.NONE
        while True:
            try:
                run = self._begin(mode, program, inputs, "the next execution of its worker", thrift)
                self._drain(run, run.scope)
                return run.finish(then)
            except BaseException as error:
                was_reset = prepared.state.abandon()
                if is_full := isinstance(error, OutOfMemoryError):
                    traceback.clear_frames(error.__traceback__)  # Their values hold memory.
                last = Thrift.SPILLING if self._run.may_spill else Thrift.TIGHT
                if is_full and not was_reset and thrift < last:
                    thrift = Thrift(thrift + 1)
                    if self._free_activations("a run that did not fit"):
                        continue
                for name in prepared.state.outputs:
                    self._inputs.pop(name, None)
                if isinstance(error, MemoryError):
                    raise OutOfMemoryError(
                        f"The host has no memory for this run: {error}. Use smaller inputs, or "
                        f"fewer outputs.{was_reset}"
                    ) from error
                if was_reset and isinstance(error, Error):
                    raise type(error)(f"{error}{was_reset}") from error
                if was_reset:
                    error.add_note(was_reset.strip())
                raise

    def _begin(
        self,
        mode: Mode,
        program: Program,
        inputs: dict[str, Any],
        reason: str,
        thrift: Thrift = Thrift.NONE,
    ) -> Run:
        """Release what the last run left, and start a new one."""
        prepared = self._prepared
        if was_reset := prepared.state.abandon():
            warn(f"The last run stopped while it was changing its state.{was_reset}")
        self._end_run(reason, kept=inputs)
        if observers:
            notify("began", program, prepared.model)
        targets = self._outputs if mode is Mode.ON_DEVICE else {}
        run = self._latest = Run(prepared, program, inputs, mode, thrift)
        run.start(targets)
        return run

    def _drain(self, run: Run, scope: Scope) -> None:
        deque(self._loop(run, scope), maxlen=0)

    def _loop(self, run: Run, scope: Scope) -> Iterator[Layer]:
        """The layer loop, for the model and for each round of a body.

        Where nobody watches single layers, a segment is replayed from its plan in one go.
        """
        is_main = scope is run.scope
        is_watched = bool(observers) or (is_main and (run.mode is Mode.STEPS or self._has_hooks()))
        for segment in scope.program.segments:
            if is_watched or not segment.recordable or not run.replay(scope, segment):
                yield from self._layers(run, scope, segment)
            if scope.replayer and scope.replayer.spills and not isinstance(scope.program, Piece):
                scope.spill(segment)

    def _layers(self, run: Run, scope: Scope, segment: Segment) -> Iterator[Layer]:
        cursor = None if scope is run.scope else run.cursor(scope, segment)
        is_unseen = cursor is None and run.mode is not Mode.STEPS
        for step in with_progress(segment.steps, "Running") if is_unseen else segment.steps:
            if cursor is None:
                self.prepare_layer(step.layer)
                self.execute(step.layer)
                yield step.layer
                self.dispose_after_layer(step.layer)
                self.post_layer_cleanup()
            else:
                self._execute(scope, step, cursor)
                self._dispose_after(scope, step)

    def _has_hooks(self) -> bool:
        kind = type(self)
        is_overridden = kind is not ModelStorage and any(
            getattr(kind, name) is not getattr(ModelStorage, name) for name in _HOOKS
        )
        return is_overridden or not vars(self).keys().isdisjoint(_HOOKS)

    # One layer.

    def dispose_on_execute(self) -> None:
        """Release what the previous execution left. Inputs stay set."""
        program = self._prepared.program_for(self._inputs)
        self._begin(Mode.BY_HAND, program, self._inputs, "dispose_on_execute()")

    def prepare_layer(self, layer: Layer) -> None:
        """Make it the current layer, and look for the plan that it is part of."""
        self._run.enter(self._step(layer)[1])

    def execute(self, layer: Layer) -> None:
        """Queue one layer's work, and bind its outputs."""
        run, (step, segment) = self._run, self._step(layer)
        if step.index == 0 and run.mode is Mode.BY_HAND:
            check_together(run.prepared.model, (), self._inputs)
        self._execute(run.scope, step, run.enter(segment))

    def _execute(self, scope: Scope, step: Step, cursor: Cursor | Tiling) -> None:
        run = self._run
        if isinstance(cursor, Tiling):
            return cursor.execute(step, functools.partial(self._drain, run))
        if observers:
            notify("entered", step)
        if step.control is None:
            results = cursor.execute(step)
        else:
            results = run_control(
                scope, step, run.prepared.weights, functools.partial(self._drain, run)
            )
        for name, value in zip(step.layer.outputs, results, strict=False):
            scope.bind(name, value)
            if value.data is not None and name:
                scope.device.named(name, value)
        if observers:
            notify("executed", step, scope)

    def dispose_after_layer(self, layer: Layer) -> None:
        """Release the tensors whose last reader is this layer."""
        run, (step, _) = self._run, self._step(layer)
        self._dispose_after(run.scope, step)
        if run.mode is Mode.BY_HAND and step is run.scope.program.steps[-1]:
            run.finish()

    def _dispose_after(self, scope: Scope, step: Step) -> None:
        for name in step.dying:
            scope.release(name, f"the end of its last reader, {step.title}")

    def post_layer_cleanup(self) -> None:
        """The same as `allocator.post_layer_cleanup()`."""
        self._allocator.post_layer_cleanup()

    def gather_inputs(self, layer: Layer) -> list[Tensor | None]:
        """The layer's inputs in order, with None for an optional one that is left out."""
        return [self.get_tensor(x) if x else None for x in self._step(layer)[0].layer.inputs]

    def peek_constants(self, layer_name: str | Layer) -> list[Tensor]:
        """The layer's constant inputs, as read-only host tensors."""
        program = self._run.scope.program
        for layer in program.layers:
            if layer_name is layer or (isinstance(layer_name, str) and layer_name == layer.name):
                return [self.get_tensor(name) for name in layer.inputs if name in program.constants]
        names = [layer.name for layer in program.layers]
        raise InputError(
            f"There is no layer {layer_name!r}.{suggest(layer_name, names)} Take a name from "
            "storage.layers."
        )

    def _step(self, layer: Layer) -> tuple[Step, Segment]:
        found = self._run.scope.program.step_of.get(layer) if isinstance(layer, Layer) else None
        if found is None:
            raise InputError(
                f"{layer!r} is not one of this storage's layers. Loop over storage.layers."
            )
        return found


def budgeted_storage(budget_bytes: int) -> ModelStorage:
    storage = ModelStorage(TensorAllocator(budget_bytes=budget_bytes))
    storage._owns_allocator = True
    return storage


def latest_run(storage: ModelStorage) -> Run:
    """For the packages above, which look into a storage: its model, its plans and its values."""
    return storage._run


def drop_activations(storage: ModelStorage, reason: str) -> None:
    """Its weights and plans stay."""
    storage._end_run(reason)
    if plans := storage._prepared.plans:
        plans.arena.free()


def forget_inputs(storage: ModelStorage) -> None:
    storage._inputs.clear()


def is_disposed(storage: ModelStorage) -> bool:
    return storage._disposed_by is not None
