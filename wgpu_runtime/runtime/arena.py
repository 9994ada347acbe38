"""The buffers that all of a worker's plans share."""

import weakref
from collections.abc import Callable, Sequence

from wgpu_runtime.dtypes import UINT8, DType
from wgpu_runtime.errors import OutOfMemoryError
from wgpu_runtime.gpu.buffer import Buffer
from wgpu_runtime.gpu.target import ALIGNMENT
from wgpu_runtime.memory.allocator import TensorAllocator
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.memory.planner import Placement
from wgpu_runtime.memory.tensor import Tensor
from wgpu_runtime.sizes import round_up

#: A buffer that must grow takes this much more, so that a growing sequence seldom rebinds.
_HEADROOM = 1.25
#: Buffers shrink after this many changes of plan in a row that needed under a quarter of them.
_SHRINK_AFTER = 32


class ArenaClaim:
    """A planned range. It fails loudly once the buffer under it is gone."""

    label: object = "A result of a run"

    def __init__(self, whole: BufferTensorData, offset: int, nbytes: int) -> None:
        self.whole = whole
        self.offset = offset
        self.nbytes = nbytes

    @property
    def buffer(self) -> Buffer:
        return self.whole._place.buffer

    def give_back(self, keep: bool = True) -> None:
        pass


class Arena:
    def __init__(self, allocator: TensorAllocator) -> None:
        self._allocator = allocator
        self._tensors: list[Tensor | None] = []
        self._occupants: weakref.WeakSet[BufferTensorData] = weakref.WeakSet()
        self._last_sizes: Sequence[int] = ()
        self._small_plans = 0

    def data(self, index: int) -> BufferTensorData:
        tensor = self._tensors[index]
        assert tensor is not None and isinstance(tensor.data, BufferTensorData)
        return tensor.data

    def ensure(self, sizes: Sequence[int], label: Callable[[], str]) -> tuple[Buffer, ...]:
        """Buffers of at least these sizes. Call it only while the arena is vacant."""
        held = [t.size if t is not None and t._is_valid else 0 for t in self._tensors]
        if sizes != self._last_sizes:
            self._last_sizes = sizes
            self._small_plans = self._small_plans + 1 if 4 * sum(sizes) < sum(held) else 0
        held += [0] * (len(sizes) - len(held))
        self._tensors += [None] * (len(held) - len(self._tensors))
        if self._small_plans >= _SHRINK_AFTER:
            self._small_plans = 0
            self._replace(sizes, label())
        elif any(size > have for size, have in zip(sizes, held, strict=False)):
            limit = self._allocator._device._gpu.target.max_binding
            roomy = [
                have
                if have >= size
                else max(size, min(round_up(int(have * _HEADROOM), ALIGNMENT), limit))
                for size, have in zip(sizes, held, strict=False)
            ]
            try:
                self._replace(roomy, label())
            except OutOfMemoryError:
                self.free()
                self._replace(sizes, label())
        return tuple(self.data(index)._place.buffer for index in range(len(sizes)))

    def _replace(self, sizes: Sequence[int], label: str) -> None:
        allocator = self._allocator
        for index, tensor in enumerate(self._tensors):
            is_right = tensor is not None and index < len(sizes) and tensor.size == sizes[index]
            if tensor is not None and not (is_right and tensor._is_valid):
                self._free(index)
        for index, size in enumerate(sizes):
            if self._tensors[index] is None:
                pool = allocator._pool
                data = BufferTensorData._leased(
                    allocator._device, pool, size, UINT8, label, exact=True
                )
                self._tensors[index] = allocator._wrap(data, (size,))

    def _free(self, index: int) -> None:
        tensor, self._tensors[index] = self._tensors[index], None
        if tensor is not None and tensor._is_valid:
            tensor.data.dispose()

    def free(self) -> None:
        for index in range(len(self._tensors)):
            self._free(index)

    def occupy(self, placement: Placement, count: int, dtype: DType) -> BufferTensorData:
        whole = self.data(placement.buffer)
        claim = ArenaClaim(whole, placement.offset, count * dtype.itemsize)
        data = BufferTensorData._over(claim, count, dtype, whole._device, whole._home)
        self._occupants.add(data)
        return data

    def is_vacant(self, placement: Placement, nbytes: int) -> bool:
        tensor = self._tensors[placement.buffer]
        if tensor is None or not tensor._is_valid or placement.offset + nbytes > tensor.size:
            return False
        return not any(
            isinstance(claim := data._claim, ArenaClaim)
            and claim.whole is tensor.data
            and claim.offset < placement.offset + nbytes
            and placement.offset < claim.offset + claim.nbytes
            for data in self._occupants
        )

    def holds(self, data: object) -> bool:
        return (
            isinstance(data, BufferTensorData)
            and data in self._occupants
            and isinstance(data._claim, ArenaClaim)
        )

    def vacate(self, reason: str) -> None:
        """Invalidate all data in the arena, whoever still has a tensor over it."""
        for data in list(self._occupants):
            if isinstance(data._claim, ArenaClaim):
                data._release(reason)
        self._occupants.clear()
