"""The half of `ModelStorage` that keeps tensors by name, and releases them."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy.typing as npt

from wgpu_runtime.compiler import HostLayer
from wgpu_runtime.errors import InputError, TensorDisposedError
from wgpu_runtime.graph import Layer
from wgpu_runtime.memory import (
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
from wgpu_runtime.runtime.inputs import as_name, named_inputs
from wgpu_runtime.runtime.prepared import Prepared
from wgpu_runtime.runtime.run import Run


class TensorStore:
    """A model's inputs, outputs and state, and the tensors of its latest run. It runs nothing."""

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
        self._disposed_by: str | None = None
        on_reset(self._allocator, self, TensorStore._free_activations)

    @property
    def allocator(self) -> TensorAllocator:
        return self._allocator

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
