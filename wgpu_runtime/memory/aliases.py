"""The bytes of a device tensor under another element type, as complex numbers need."""

from wgpu_runtime.dtypes import REAL_OF, Array, DType, Shape
from wgpu_runtime.gpu import LOCK
from wgpu_runtime.memory.access import allocation_of
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.memory.data import TensorData
from wgpu_runtime.memory.tensor import Tensor


class Pairs(Tensor):
    """A complex tensor as real numbers, with a last axis of 2.

    It is only for reading, within one call: it does not share the complex tensor's host cache.
    """

    def __init__(self, whole: Tensor) -> None:
        memory = allocation_of(whole)
        assert memory is not None
        with LOCK:
            shown = memory.data
            data = BufferTensorData._over(memory, REAL_OF[whole.dtype])
            memory.data = shown
        self._attach(data, (*whole.shape, 2))

    def _move_to(self, data: TensorData) -> None:
        self._data = data  # Reports and traces go on naming the complex tensor.


class Part(Pairs):
    """The real parts (`index` 0) or the imaginary ones (1), which only an operator may be given."""

    def __init__(self, whole: Tensor, index: int) -> None:
        super().__init__(whole)
        self.index, self._shape, self._size = index, whole.shape, whole.size

    def numpy(self) -> Array:
        return self.data.download((*self._shape, 2))[..., self.index]


def retyped(tensor: Tensor, dtype: DType, shape: Shape) -> Tensor:
    """Takes over the memory of a new device tensor, which must not be used again."""
    memory = allocation_of(tensor)
    assert memory is not None and memory.shown is tensor.data
    return Tensor._over(BufferTensorData._over(memory, dtype), shape)
