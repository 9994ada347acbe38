"""A storage's constants, as operators are given them. Workers of one model share each upload."""

import math
import weakref
from collections.abc import Hashable

from wgpu_runtime.compiler import Program, StepInput, Use
from wgpu_runtime.gpu import LOCK, VECTOR_BYTES
from wgpu_runtime.graph import Constant, byte_pieces
from wgpu_runtime.memory import Allocation, Pool, allocate, pool_of
from wgpu_runtime.ops import Value, dense_spec
from wgpu_runtime.runtime.record import ByShape, ByValue, InputSpec
from wgpu_runtime.sizes import round_up

#: By device, constant and packing.
_uploads: weakref.WeakValueDictionary[Hashable, Allocation] = weakref.WeakValueDictionary()


class Weights:
    """Weights count against the budget of `pool`. Without one, they are only counted."""

    def __init__(self, pool: Pool | None = None) -> None:
        self.nbytes = 0
        self._pool = pool
        self._values: dict[Hashable, Value] = {}
        self._by_value: dict[Constant, ByValue] = {}

    def upload_all(self, program: Program) -> None:
        """Afterwards the host keeps only the constants that it reads at run time."""
        constants = program.constants
        for argument in program.device_constants():
            self.value(argument, constants[argument.name])
        needed = {name: constants[name].array() for name in program.host_constants}
        for constant in constants.values():
            constant.forget()
        for name, array in needed.items():
            constants[name].keep(array)

    def input(self, argument: StepInput, constant: Constant) -> InputSpec:
        if argument.use is Use.DEVICE:
            return self.value(argument, constant).spec
        if argument.use is Use.SHAPE:
            return ByShape(constant.dtype, constant.shape)
        if constant not in self._by_value:
            self._by_value[constant] = ByValue(constant)
        return self._by_value[constant]

    def value(self, argument: StepInput, constant: Constant) -> Value:
        """The constant on the device, uploaded at its first use."""
        packing = argument.packing
        value = self._values.get(key := (constant.key, packing))
        if value is None:
            shape = packing.shape(constant.shape) if packing else constant.shape
            source_shape = constant.shape if packing else None
            spec = dense_spec(constant.dtype, shape)._replace(
                readonly=True, source_shape=source_shape
            )
            nbytes = round_up(math.prod(shape) * constant.dtype.itemsize or 1, VECTOR_BYTES)
            with LOCK:
                data = self._pool and self._upload(self._pool, argument, constant, nbytes)
                value = self._values[key] = Value(None, spec, data)
            self.nbytes += nbytes
        return value

    def _upload(
        self, pool: Pool, argument: StepInput, constant: Constant, nbytes: int
    ) -> Allocation:
        key, label = (pool.gpu, constant.key, argument.packing), f"The weight {argument.name!r}"
        data = _uploads.get(key)
        if data is None:
            pool.make_room(nbytes, label)
            data = allocate(pool_of(pool.device()), nbytes, label, purpose="weight", exact=True)
            for start, piece in byte_pieces(constant, argument.packing):
                pool.gpu.write(data.range.part(start, piece.size), piece)
            _uploads[key] = data
        pool.charge(data.lease, 1)
        return data

    def release(self) -> None:
        with LOCK:
            self.nbytes = 0
            while self._values:
                _, value = self._values.popitem()
                if self._pool is not None:
                    self._pool.charge(value.data.lease, -1)
