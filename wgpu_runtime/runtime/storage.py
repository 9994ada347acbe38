"""`ModelStorage`: owns a run, and drives its layers."""

import dataclasses
import functools
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy.typing as npt

from wgpu_runtime.callers import warn
from wgpu_runtime.compiler import HostLayer, Program, Segment, Step
from wgpu_runtime.errors import Error, InputError, OutOfMemoryError, TensorDisposedError, suggest
from wgpu_runtime.gpu import Signal, notify, observers
from wgpu_runtime.graph import Layer, Model
from wgpu_runtime.memory import (
    Device,
    DeviceType,
    MemoryStats,
    Tensor,
    TensorAllocator,
    adopt,
    allocation_of,
    check_tensor,
    dispose_allocator,
    has_aliases,
    is_owned,
    is_valid,
    on_reset,
    release,
    run_lock_of,
)
from wgpu_runtime.runtime.control import run_control
from wgpu_runtime.runtime.cursor import Cursor
from wgpu_runtime.runtime.fitting.pieces import Piece
from wgpu_runtime.runtime.fitting.tiling import Tiling
from wgpu_runtime.runtime.inputs import as_name, as_names, check_together, named_inputs
from wgpu_runtime.runtime.outputs import Results
from wgpu_runtime.runtime.prepared import Prepared
from wgpu_runtime.runtime.progress import with_progress
from wgpu_runtime.runtime.run import Mode, Run, Thrift
from wgpu_runtime.runtime.scope import Scope

Result = TypeVar("Result")

_MAX_QUEUED_RUNS = 8
#: A subclass that overrides one of these sees every layer.
_HOOKS = ("prepare_layer", "execute", "dispose_after_layer", "post_layer_cleanup")


class ModelStorage:
    """Holds a compiled model and its tensors. Every run is this loop, or has its results:

    storage.dispose_on_execute()
    for layer in storage.layers:
        storage.prepare_layer(layer)
        storage.execute(layer)
        storage.dispose_after_layer(layer)
        storage.post_layer_cleanup()
    """

    def __init__(self, allocator: TensorAllocator | None = None) -> None:
        if not isinstance(allocator, TensorAllocator | None):
            raise InputError(
                f"allocator must be a TensorAllocator, not {type(allocator).__name__}."
            )
        self._allocator = allocator or TensorAllocator()
        self._owns_allocator = allocator is None
        #: The model with its weights, plans and state, and the latest run of it.
        self._model: Prepared | None = None
        self._latest: Run | None = None
        #: Those of `set_input` and `set_output`, which stay from one run to the next.
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Tensor] = {}
        #: Allocated here and not yet stored under a name.
        self._loose: list[Tensor] = []
        self._queued: deque[Signal] = deque()
        self._disposed_by: str | None = None
        on_reset(self._allocator, self, ModelStorage._free_activations)

    @property
    def allocator(self) -> TensorAllocator:
        return self._allocator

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
        names = prepared.results if outputs is None else as_names(outputs, "outputs")
        given = self._accept(named_inputs(prepared.model, inputs), snapshot=False)
        program = prepared.program_for(given, None if outputs is None else names)
        return self._run_all(Mode.READ_BACK, program, given, lambda run: Results(run.scope, names))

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

    # Inputs, outputs and state.

    def set_input(self, name: str, tensor: Any) -> None:
        """Borrow a tensor, or copy an array, until it is set again."""
        self._inputs.update(self._accept({as_name(name): tensor}, snapshot=True))
        self._run.scope.release(name, "set_input()")

    def set_output(self, name: str, tensor: Tensor | None) -> None:
        """Have each `execute_all` write this output into the caller's tensor. None ends that."""
        self._prepared.check_target(name, tensor, self._outputs)
        self._outputs.pop(name, None)
        if tensor is not None:
            self._outputs[name] = tensor

    def reset_state(self) -> None:
        """The next run starts from the state that it is given, or else from zeros."""
        self._prepared.state.reset()
        for name in self._prepared.state.outputs:
            self._inputs.pop(name, None)

    def _set_inputs(self, inputs: Any) -> None:
        if inputs is not None:
            given = named_inputs(self._prepared.model, inputs)
            self._inputs.update(self._accept(given, snapshot=True))

    def _accept(self, given: Mapping[str, Any], snapshot: bool) -> dict[str, Any]:
        """Checked inputs. One that the last run lent out is held as a value, which outlasts it."""
        prepared, scope = self._prepared, self._run.scope
        accepted = {name: prepared.check_input(name, x, snapshot) for name, x in given.items()}
        lent = {id(tensor) for tensor, _ in scope.shown.values()}
        for name, x in accepted.items():
            if isinstance(x, Tensor) and (id(x) in lent or self._run.has_made(x)):
                accepted[name] = scope.value_of(x)
        return accepted

    # Named tensors.

    def allocate_tensor(
        self, shape: int | Iterable[int], dtype: npt.DTypeLike, backend: DeviceType | str = "gpu"
    ) -> Tensor:
        """A tensor with undefined values. Unless stored or set as input, it lasts one execution."""
        self._check()
        tensor = self._allocator.alloc(shape, dtype, backend)
        self._loose = [*filter(is_valid, self._loose), tensor]
        return tensor

    def allocate_tensor_and_store(
        self,
        name: str | Layer,
        shape: int | Iterable[int],
        dtype: npt.DTypeLike,
        backend: DeviceType | str = "gpu",
    ) -> Tensor:
        tensor = self.allocate_tensor(shape, dtype, backend)
        self.store(name, tensor)
        return tensor

    def store(self, name: str | Layer, tensor: Tensor) -> None:
        """Bind a name, or a layer's first output, and release what it was bound to."""
        scope = self._run.scope
        name = name.outputs[0] if isinstance(name, Layer) else as_name(name)
        if name in scope.program.constants:
            raise InputError(f"{name!r} is a weight, which cannot be replaced. Use another name.")
        self._prepared.check_device(name, check_tensor(tensor))
        if name in scope.shown and scope.shown[name][0] is tensor:
            return
        self._loose = [loose for loose in self._loose if loose is not tensor]
        others = (*(other for other, _ in scope.shown.values()), *self._inputs.values())
        tensor = adopt(tensor, name, self._allocator, any(tensor is other for other in others))
        scope.bind(name, scope.value_of(tensor))
        scope.shown[name] = tensor, None

    def get_tensor(self, name: str) -> Tensor:
        """Borrow a tensor, without blocking. An output is valid until the next execution."""
        run = self._run
        given = run.written.get(as_name(name), self._inputs.get(name))
        if isinstance(given, Tensor) and name not in run.scope.values:
            allocation_of(given)  # It raises if the tensor was disposed of.
            return given
        return run.scope.show(name, self._allocator, run.prepared.state.names)

    def peek_tensor(self, name: str) -> Tensor:
        """The same as `get_tensor`."""
        return self.get_tensor(name)

    def take_tensor_ownership(self, name: str) -> Tensor:
        """Remove the name. The tensor is the caller's, and outlives later runs and the storage."""
        run, tensor = self._run, self.get_tensor(name)
        scope, reason = run.scope, "take_tensor_ownership(), which gave it to its caller"
        if run.written.pop(name, None) is not None:
            return tensor
        if name not in scope.shown or has_aliases(tensor) or run.is_shared(name):
            tensor = tensor.deep_copy()
        else:
            self._allocator.waive_ownership(tensor)
            del scope.shown[name]
        if name not in run.prepared.state.names:
            scope.release(name, reason)
        return tensor

    def dispose_tensor(self, tensor: Tensor) -> None:
        """Give a tensor back to the pool. A borrowed input is only let go of."""
        scope, reason = self._run.scope, "dispose_tensor()"
        borrowed = [name for name, given in self._inputs.items() if given is tensor]
        for name in borrowed:
            del self._inputs[name]
        for name in borrowed + [name for name, (x, _) in scope.shown.items() if x is tensor]:
            scope.release(name, reason)
        if not borrowed:
            release(check_tensor(tensor), reason)

    # Reports, and the end.

    @property
    def host_layers(self) -> list[HostLayer]:
        """The layers that compute data on the host, each with the reason."""
        reasons = self._prepared.program.host_reasons
        return [HostLayer(layer.name, layer.op_type, why) for layer, why in reasons.items()]

    @property
    def stats(self) -> MemoryStats:
        """`activation_bytes` and `dispatches` are those of the last run."""
        stats, run = self._allocator.stats, self._latest
        if run is None or (replayer := run.scope.replayer) is None:
            return stats
        # Like the weights, the device's uniform buffer is shared and counts in each worker.
        uniforms = replayer.gpu.uniforms.nbytes
        return dataclasses.replace(
            stats,
            weight_bytes=run.prepared.weights.nbytes,
            activation_bytes=sum(list(replayer.buffers.values())),
            staging_bytes=stats.staging_bytes + uniforms,
            total_bytes=stats.total_bytes + uniforms,
            peak_bytes=stats.peak_bytes + uniforms,
            dispatches=replayer.dispatches,
        )

    def dispose(self) -> None:
        """Free the weights and all tensors that were not taken. Safe to repeat."""
        reason = "Worker.dispose() or ModelStorage.dispose()"
        with run_lock_of(self._allocator):
            self._disposed_by = reason
            self._unprepare(reason)
            self._end_run(reason)
            if self._owns_allocator:
                dispose_allocator(self._allocator, reason)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.dispose()

    def _end_run(self, reason: str, kept: Mapping[str, Any] | None = None) -> None:
        if self._loose:
            inputs = {
                id(x)
                for x in (*self._inputs.values(), *self._outputs.values(), *(kept or {}).values())
            }
            for tensor in self._loose:
                if id(tensor) not in inputs and is_owned(tensor):
                    release(tensor, reason)
            self._loose = [tensor for tensor in self._loose if id(tensor) in inputs]
        self._allocator.post_layer_cleanup()
        if self._latest is not None:
            self._latest.close(reason, self._allocator)

    def _free_activations(self, reason: str) -> bool:
        """Whether it had plans, which a smaller arena might replace."""
        if self._latest is not None:
            self._latest.close(reason, self._allocator)
        return self._model is not None and self._model.forget_plans()

    def _unprepare(self, reason: str) -> None:
        self._inputs.clear()
        self._outputs.clear()
        self._free_activations(reason)
        if self._model is not None:
            self._model.dispose()
        self._model = self._latest = None

    def _check(self) -> None:
        if self._disposed_by is not None:
            raise TensorDisposedError(f"This was released by {self._disposed_by}. Make a new one.")

    @property
    def _run(self) -> Run:
        if self._latest is None:
            self._check()
            raise InputError("The storage has no model yet. Call prepare_storage(model) first.")
        return self._latest

    @property
    def _prepared(self) -> Prepared:
        return self._run.prepared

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
