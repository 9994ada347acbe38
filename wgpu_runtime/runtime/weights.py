"""A storage's constants, as operators are given them. Workers of one model share each upload."""

import weakref
from collections.abc import Collection, Hashable, Mapping

from wgpu_runtime.compiler import Program, StepInput, Use
from wgpu_runtime.dtypes import Array, as_bytes
from wgpu_runtime.gpu import LOCK, VECTOR_BYTES
from wgpu_runtime.graph import Constant, pieces_of
from wgpu_runtime.limits import MAX_HOST_BYTES
from wgpu_runtime.memory import Allocation, Pool, allocate, pool_of
from wgpu_runtime.ops import TensorSpec, Value, dense_spec
from wgpu_runtime.runtime.record import ByShape, ByValue, InputSpec
from wgpu_runtime.sizes import round_up

#: By device, constant and packing.
_uploads: weakref.WeakValueDictionary[Hashable, Allocation] = weakref.WeakValueDictionary()


def weight_key(argument: StepInput, constant: Constant) -> Hashable:
    return constant.key, argument.packing


def weight_spec(argument: StepInput, constant: Constant) -> TensorSpec:
    packing = argument.packing
    spec = dense_spec(constant.dtype, packing.shape(constant.shape) if packing else constant.shape)
    return spec._replace(readonly=True, source_shape=constant.shape if packing else None)


def weight_bytes(argument: StepInput, constant: Constant) -> int:
    count = weight_spec(argument, constant).capacity
    return round_up(count * constant.dtype.itemsize or 1, VECTOR_BYTES)


class Weights:
    """They count against the budget of `pool`. Without one, they are only described."""

    def __init__(self, pool: Pool | None = None) -> None:
        #: The bytes of each that is on the device, and how often some were evicted from there.
        self.sizes: dict[Hashable, int] = {}
        self.evictions = 0
        #: The parts that are streamed, packed as they are uploaded. None if the host keeps none.
        self.on_host: dict[Hashable, Array] | None = {}
        self._pool = pool
        self._values: dict[Hashable, Value] = {}
        self._pinned: set[Hashable] = set()
        self._by_value: dict[Constant, ByValue] = {}

    @property
    def nbytes(self) -> int:
        return sum(list(self.sizes.values()))

    def unpinned(self, sizes: Mapping[Hashable, int]) -> int:
        return sum(sizes.values()) - sum([sizes.get(key, 0) for key in self._pinned])

    def upload_all(self, program: Program) -> bool:
        """Afterwards the host keeps only the constants that it reads at run time.

        False if not all have room: runs then upload those that they keep, and stream the rest.
        """
        constants, pool = program.constants, self._pool
        arguments = {weight_key(x, constants[x.name]): x for x in program.device_constants()}
        sizes = [weight_bytes(x, constants[x.name]) for x in arguments.values()]
        is_whole = True
        if pool is not None and pool.budget_bytes is not None:
            with LOCK:
                pool.reap()
            is_whole = sum(sizes) + pool.total_bytes - pool.cached_bytes <= pool.budget_bytes
        for argument, nbytes in zip(arguments.values(), sizes, strict=True) if is_whole else ():
            if pool is not None and pool.gpu.target.max_buffer < nbytes <= MAX_HOST_BYTES:
                is_whole = False
            else:
                self.value(argument, constants[argument.name])
        needed = {name: constants[name].array() for name in program.host_constants}
        for constant in constants.values():
            constant.forget()
        for name, array in needed.items():
            constants[name].keep(array)
        return is_whole

    def input(self, argument: StepInput, constant: Constant) -> InputSpec:
        if argument.use is Use.DEVICE:
            return weight_spec(argument, constant)
        if argument.use is Use.SHAPE:
            return ByShape(constant.dtype, constant.shape)
        if constant not in self._by_value:
            self._by_value[constant] = ByValue(constant)
        return self._by_value[constant]

    def value(self, argument: StepInput, constant: Constant, pin: bool = False) -> Value:
        """On the device, uploaded at its first use. `pin` it if a run holds on to it."""
        value = self._values.get(key := weight_key(argument, constant))
        if value is None:
            nbytes = weight_bytes(argument, constant)
            with LOCK:
                data = self._pool and self._upload(self._pool, argument, constant, nbytes)
                value = self._values[key] = Value(None, weight_spec(argument, constant), data)
                self.sizes[key] = nbytes
        if pin:
            self._pinned.add(key)
        return value

    def _upload(
        self, pool: Pool, argument: StepInput, constant: Constant, nbytes: int
    ) -> Allocation:
        key, label = (pool.gpu, constant.key, argument.packing), f"The weight {argument.name!r}"
        data = _uploads.get(key)
        if data is None:
            pool.make_room(nbytes, label)
            data = allocate(pool_of(pool.device()), nbytes, label, purpose="weight", exact=True)
            start = 0
            for piece in map(as_bytes, pieces_of(constant, argument.packing)):
                pool.gpu.write(data.range.part(start, piece.size), piece)
                start += piece.size
            _uploads[key] = data
        pool.charge(data.lease, 1)
        return data

    def evict(self, kept: Collection[Hashable]) -> None:
        with LOCK:
            for key in self._values.keys() - self._pinned - {*kept}:
                self.evictions += 1
                del self.sizes[key]
                value = self._values.pop(key)
                if self._pool is not None:
                    self._pool.charge(value.data.lease, -1)

    def unpin(self) -> None:
        """Between runs."""
        self._pinned.clear()

    def release(self) -> None:
        self.unpin()
        self.on_host = None
        self.evict(kept=())
