"""`ModelStorage`: named tensors, and when they die."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from wgpu_runtime.compiler.program import Options, Step
from wgpu_runtime.dtypes import STORABLE, storable
from wgpu_runtime.errors import InputError, TensorDisposedError, UnsupportedError, suggest
from wgpu_runtime.graph.layer import Layer
from wgpu_runtime.graph.model import Model, check_model
from wgpu_runtime.memory.allocator import DeviceType, TensorAllocator, as_choice, check_tensor
from wgpu_runtime.memory.array_data import ArrayTensorData
from wgpu_runtime.memory.arrays import as_shape
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.memory.device import Device
from wgpu_runtime.memory.tensor import Tensor
from wgpu_runtime.ops.control.runner import Value
from wgpu_runtime.ops.view import View
from wgpu_runtime.runtime.inputs import check_together
from wgpu_runtime.runtime.options import check_precision, runs_on_gpu
from wgpu_runtime.runtime.session import Session


class ModelStorage:
    """Holds a compiled model and its tensors. This loop gives the results of `Worker`:

    storage.dispose_on_execute()
    for layer in storage.layers:
        storage.prepare_layer(layer)
        storage.execute(layer)
        storage.dispose_after_layer(layer)
        storage.allocator.post_layer_cleanup()
    """

    def __init__(self, allocator: TensorAllocator | None = None) -> None:
        if not isinstance(allocator, TensorAllocator | None):
            raise InputError(
                f"allocator must be a TensorAllocator, not {type(allocator).__name__}."
            )
        self._allocator = allocator or TensorAllocator()
        self._owns_allocator = allocator is None
        self._prepared: Session | None = None
        #: Allocated here and not yet stored under a name.
        self._loose: list[Tensor] = []
        self._disposed_by: str | None = None

    @property
    def allocator(self) -> TensorAllocator:
        return self._allocator

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The compiled layers. Their names and number may change between releases."""
        return self._session.program.layers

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
    ) -> None:
        """Compile the model and place its weights. Given shapes, also plan its memory."""
        self._check()
        check_model(model)
        model = model._settled()
        check_precision(precision)
        on_gpu = runs_on_gpu(backend, device, self._allocator)
        float64 = on_gpu and self._allocator._device._gpu.target.float64
        options = Options(on_gpu, bool(host_fallback), bool(optimize), precision, float64)
        session = Session(model, self._allocator, options)
        try:
            if input_shapes is not None:
                session.plan_ahead(input_shapes)
        except BaseException:
            session.dispose("a failed prepare_storage()")
            raise
        if self._prepared is not None:
            self._prepared.dispose("prepare_storage()")
        self._prepared = session
        if takeover_weights:
            model._weights.release()

    def set_input(self, name: str, tensor: Any) -> None:
        """Borrow a tensor, or copy an array, until it is set again."""
        session = self._session
        session.inputs[name] = session.accept(_as_name(name), tensor, snapshot=True)
        session.frame.release(name, "set_input()")

    def prepare_layer(self, layer: Layer) -> None:
        """Make it the current layer: allocations from here on get its planned places."""
        self._session.frame.prepare(self._step(layer))

    def execute(self, layer: Layer) -> None:
        """Queue one layer's work, and bind its outputs."""
        session, step = self._session, self._step(layer)
        if step.index == 0:
            check_together(session.model, (), session.inputs)
        session.frame.execute(step)

    def gather_inputs(self, layer: Layer) -> list[Tensor | None]:
        """The layer's inputs in order, with None for an optional one that is left out."""
        return [self.get_tensor(name) if name else None for name in self._step(layer).layer.inputs]

    def peek_constants(self, layer_name: str | Layer) -> list[Tensor]:
        """The layer's constant inputs, as read-only host tensors."""
        program = self._session.program
        for layer in program.layers:
            if layer_name is layer or (isinstance(layer_name, str) and layer_name == layer.name):
                return [self.get_tensor(name) for name in layer.inputs if name in program.constants]
        names = [layer.name for layer in program.layers]
        raise InputError(
            f"There is no layer {layer_name!r}.{suggest(layer_name, names)} Take a name from "
            "storage.layers."
        )

    def allocate_tensor(
        self, shape: int | Iterable[int], dtype: npt.DTypeLike, backend: DeviceType | str = "gpu"
    ) -> Tensor:
        """A tensor with undefined values. Unless stored or set as input, it lasts one execution."""
        self._check()
        engine = self._prepared and self._prepared.engine
        if engine and as_choice(DeviceType, backend, "backend") == DeviceType.GPU:
            dims = as_shape(shape)
            tensor = self._allocator._wrap(engine.allocate(dims, storable(dtype)), dims)._expose()
        else:
            tensor = self._allocator.alloc(shape, dtype, backend)
        self._loose = [*(loose for loose in self._loose if loose._is_valid), tensor]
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
        session = self._session
        name = name.outputs[0] if isinstance(name, Layer) else _as_name(name)
        if name in session.program.constants:
            raise InputError(f"{name!r} is a weight, which cannot be replaced. Use another name.")
        session.check_device(name, check_tensor(tensor))
        self._loose = [loose for loose in self._loose if loose is not tensor]
        others = [value.tensor for key, value in session.frame.values.items() if key != name]
        if any(tensor is other for other in (*others, *session.inputs.values())):
            tensor = self._allocator._wrap(tensor.data, tensor.shape)
        elif tensor._owner is None:
            self._allocator._own(tensor)
        tensor._name = name
        session.frame.bind(name, session.frame.value_over(tensor._expose()))

    def get_tensor(self, name: str) -> Tensor:
        """Borrow a tensor, without blocking. An output is valid until the next execution."""
        session = self._session
        given = session.inputs.get(_as_name(name))
        if isinstance(given, Tensor) and name not in session.frame.values:
            given.data._check()
            return given
        value = session.frame.whole(name)
        if value.tensor is None:
            value.tensor = self._host_tensor(name, value.host)
        elif session.engine and isinstance(value.tensor.data, BufferTensorData):
            session.engine.guard(value.tensor.data)
        return value.tensor._expose()

    def peek_tensor(self, name: str) -> Tensor:
        """The same as `get_tensor`."""
        return self.get_tensor(name)

    def take_tensor_ownership(self, name: str) -> Tensor:
        """Remove the name. The tensor is the caller's, and outlives later runs and the storage."""
        frame, tensor = self._session.frame, self.get_tensor(name)
        data, reason = tensor.data, "take_tensor_ownership(), which gave it to its caller"
        if len(data._tensors) > 1 or data._readonly or name not in frame.values:
            copy = tensor.deep_copy()
            frame.release(name, reason)
            return copy
        self._allocator.waive_ownership(tensor)
        frame.forget(name, reason)
        return tensor

    def dispose_tensor(self, tensor: Tensor) -> None:
        """Give a tensor back to the pool. A borrowed input is only let go of."""
        session, reason = self._session, "dispose_tensor()"
        borrowed = [name for name, given in session.inputs.items() if given is tensor]
        bound = [name for name, value in session.frame.values.items() if value.tensor is tensor]
        for name in borrowed:
            del session.inputs[name]
        for name in borrowed + bound:
            session.frame.release(name, reason)
        if not borrowed:
            check_tensor(tensor)._release(reason)

    def dispose_after_layer(self, layer: Layer) -> None:
        """Release the tensors whose last reader is this layer."""
        self._session.frame.dispose_after(self._step(layer))

    def post_layer_cleanup(self) -> None:
        """The same as `allocator.post_layer_cleanup()`."""
        self._allocator.post_layer_cleanup()

    def dispose_on_execute(self) -> None:
        """Release what the previous execution left. Inputs stay set."""
        session, reason = self._session, "dispose_on_execute()"
        self._release_loose(reason, session.inputs.values())
        session.begin(session.program, session.inputs, reason)
        if session.engine and session.engine.guide:
            session.engine.make_room(session.engine.guide)

    def dispose(self) -> None:
        """Free the weights and all tensors that were not taken. Safe to repeat."""
        self._dispose("ModelStorage.dispose()")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.dispose()

    def _peek_apart(self, name: str) -> Tensor:
        """Like `peek_tensor`, but a write to it reaches no other output and no input."""
        frame = self._session.frame
        held = frame.values.get(name)
        was_seen = held is not None and held.tensor is not None and held.tensor._made_at is not None
        tensor = self.get_tensor(name)
        data = tensor.data
        if was_seen or not self._shares_bytes(name, tensor):
            return tensor
        if isinstance(data, BufferTensorData):
            copy = data._copy(tensor.size, self._allocator._pool)
            frame.bind_view(name, View.over(copy, tensor.shape))
        else:
            frame.bind(name, Value(tensor.numpy()))
        return self.get_tensor(name)

    def _shares_bytes(self, name: str, tensor: Tensor) -> bool:
        values, data = self._session.frame.values, tensor.data
        if name not in values or len(data._tensors) > 1:
            return True
        others = (x.tensor for x in values.values() if x.tensor is not tensor)
        start = _start_of(tensor)
        return start is not None and any(_start_of(other) == start for other in others)

    def _check(self) -> None:
        if self._disposed_by is not None:
            raise TensorDisposedError(f"This was released by {self._disposed_by}. Make a new one.")

    @property
    def _session(self) -> Session:
        self._check()
        if self._prepared is None:
            raise InputError("The storage has no model yet. Call prepare_storage(model) first.")
        return self._prepared

    def _step(self, layer: Layer) -> Step:
        step = self._session.program.step_of.get(layer) if isinstance(layer, Layer) else None
        if step is None:
            raise InputError(
                f"{layer!r} is not one of this storage's layers. Loop over storage.layers."
            )
        return step

    def _host_tensor(self, name: str, array: Any) -> Tensor:
        if not isinstance(array, np.ndarray) or array.dtype not in STORABLE:
            raise UnsupportedError(
                f"{name!r} is not a numeric tensor, so no Tensor can hold it. Get it from run()."
            )
        if name in self._session.program.constants:
            data = ArrayTensorData(np.ascontiguousarray(array), readonly=True)
        else:
            data = ArrayTensorData(np.array(array, order="C"))
        return self._allocator._wrap(data, array.shape, name=name)

    def _release_loose(self, reason: str, keep: Iterable[object] = ()) -> None:
        kept = {id(value) for value in keep}
        for tensor in self._loose:
            if id(tensor) not in kept and tensor._owner is not None:
                tensor._release(reason)
        self._loose = [tensor for tensor in self._loose if id(tensor) in kept]

    def _dispose(self, reason: str) -> None:
        with self._allocator._run_lock:
            self._disposed_by = self._disposed_by or reason
            self._release_loose(reason)
            session, self._prepared = self._prepared, None
            if session is not None:
                session.dispose(reason)
            if self._owns_allocator:
                self._allocator._dispose(reason)


def _as_name(name: object) -> str:
    if not isinstance(name, str):
        raise InputError(f"A tensor's name is a string, not {type(name).__name__}.")
    return name


def _start_of(tensor: Tensor | None) -> tuple[int, int] | None:
    """Two outputs of a plan can be separate data in one place."""
    if tensor is None or not tensor._is_valid or not isinstance(tensor.data, BufferTensorData):
        return None
    place = tensor.data._place
    return place.buffer.id, place.offset
