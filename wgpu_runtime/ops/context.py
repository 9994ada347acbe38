"""What an operator works through: it asks for memory and records dispatches, and never submits."""

import abc
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import cast

from wgpu_runtime.dtypes import Array, DType, Shape
from wgpu_runtime.errors import OutOfMemoryError, UnsupportedError
from wgpu_runtime.gpu.kernel import Operand, Param
from wgpu_runtime.gpu.launch import Launch, SelfBinding, Span, make_launch
from wgpu_runtime.gpu.target import Target
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.memory.faults import fault_code
from wgpu_runtime.memory.pool import too_large
from wgpu_runtime.ops.view import View, dense_strides
from wgpu_runtime.sizes import format_bytes


class Context(abc.ABC):
    """Whatever an operator allocates and does not return is scratch, freed when it ends.

    An operator raises InputError or UnsupportedError with a clause; its caller adds the layer.
    """

    target: Target
    #: What errors call the present work, such as "the layer 'conv1' (Conv)".
    title: str
    #: The version of the layer's operator set, and how many outputs it names.
    opset: int
    output_count: int
    #: The result goes to the user, so making it row-major now saves a copy.
    prefers_dense: bool

    @abc.abstractmethod
    def _allocate(self, shape: Shape, dtype: DType) -> BufferTensorData: ...

    @abc.abstractmethod
    def _launch(self, launch: Launch) -> None: ...

    @abc.abstractmethod
    def _fault_word(self) -> BufferTensorData: ...

    @abc.abstractmethod
    def upload(self, array: Array) -> View:
        """A host array that derives from shapes and constants alone, as an operand."""

    def read(self, view: View) -> Array:
        """The counts that shape a result, for an operator that declares `reads_back`. Blocks."""
        raise UnsupportedError("a shape that depends on data needs a worker")

    def run_counter(self) -> View:
        """Two u32 for random operators: a count that differs at each use, and the worker's seed."""
        raise UnsupportedError("random numbers need a worker")

    def may_overwrite(self, view: View) -> bool:
        """Whether nothing will read this input's data after this layer."""
        return False

    def empty(self, shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None) -> View:
        """Undefined values, padded to whole vectors. `order` is as in `dense_strides`."""
        dims = tuple(shape)
        nbytes = math.prod(dims) * dtype.itemsize
        if nbytes > self.target.max_buffer:
            label = f"The tensor {dtype}{list(dims)} of {self.title}{self._purpose()}"
            raise OutOfMemoryError(too_large(label, nbytes, self.target.max_buffer))
        return View(self._allocate(dims, dtype), dtype, dims, dense_strides(dims, order))

    def _purpose(self) -> str:
        return ""

    def check_rounds(self, rounds: int) -> None:
        """Refuse a kernel whose threads would loop for longer than the driver lets them."""
        limit = self.target.max_loop_rounds
        if limit is not None and rounds >= limit:
            raise UnsupportedError(
                f"a thread would loop {rounds:,} times, and this adapter's driver can cut loops "
                f"short at {limit:,}; use a smaller size or a hardware adapter"
            )

    def dispatch(
        self,
        template: str,
        groups: int,
        reads: Mapping[str, View],
        writes: Mapping[str, View],
        params: Mapping[str, Param],
        *,
        vectors: Collection[str] = (),
        fault: str | None = None,
        **constants: Hashable,
    ) -> None:
        """Run `groups` workgroups of shaders/TEMPLATE.wgsl.

        Index 0 of an operand is its view's first element; strides are for `params` to pass.
        Operands named in `vectors` are indexed in fours. `constants` go to the template, and each
        new value compiles a pipeline. `fault` describes what `report_fault()` means.
        """
        if not groups:
            return
        operands = [
            self._operand(name, view, 4 if name in vectors else 1, name in writes)
            for name, view in {**reads, **writes}.items()
        ]
        fault_word = None
        if fault is not None:
            params = {**params, "fault_code": self._fault_code(fault)}
            fault_word = Span(self._fault_word()._place, 0, 0)
        self._launch(make_launch(template, groups, operands, params, constants, fault_word))

    def _fault_code(self, fault: str) -> int:
        """For the next launch, as its last uniform."""
        return fault_code(f"In {self.title}, {fault}")

    def launch(self, launch: SelfBinding) -> None:
        """Run a user's kernel. On its way to `Gpu.bind` it passes for any other launch."""
        self._launch(cast(Launch, launch))

    def _operand(self, name: str, view: View, lanes: int, written: bool) -> tuple[Operand, Span]:
        assert view.offset % lanes == 0
        size = view.dtype.itemsize
        low, high = (view.offset, view.offset) if 0 in view.shape else view.extent()
        if (high - low) * size > self.target.max_span:
            raise UnsupportedError(
                f"it needs {format_bytes((high - low) * size)} in one binding, and the device "
                f"binds at most {format_bytes(self.target.max_binding)}; use smaller inputs"
            )
        operand = Operand(name, view.dtype, lanes, written, view.data._readonly)
        return operand, Span(view.data._place, view.offset * size, low * size)
