"""A worker's weights on the device. Workers of one model share each upload."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from wgpu_runtime.gpu.buffer import Buffer
from wgpu_runtime.gpu.lock import LOCK
from wgpu_runtime.gpu.target import VECTOR_BYTES
from wgpu_runtime.graph.constant import Constant
from wgpu_runtime.graph.streaming import byte_pieces
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.memory.device import Device
from wgpu_runtime.memory.pool import Claim, Lease, Pool
from wgpu_runtime.ops.registry import Packing
from wgpu_runtime.ops.view import Packed, View, dense_strides
from wgpu_runtime.sizes import round_up


class Weights:
    """Views of constants, made on first use. Subclasses say where the data goes."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._views: dict[Hashable, View] = {}

    def view(self, name: str, constant: Constant, packing: Packing | None) -> View:
        key = constant.key, packing
        if key not in self._views:
            shape = packing.shape(constant.shape) if packing else constant.shape
            nbytes = round_up(max(math.prod(shape) * constant.dtype.itemsize, 1), VECTOR_BYTES)
            claim = self._place(f"The weight {name!r}", nbytes, constant, packing)
            data = BufferTensorData._over(
                Borrowed(claim), math.prod(shape), constant.dtype, None, None
            )
            data._readonly = True
            layout = data, constant.dtype, shape, dense_strides(shape), 0
            self._views[key] = Packed(*layout, constant.shape) if packing else View(*layout)
            self.nbytes += nbytes
        return self._views[key]

    def _place(
        self, label: str, nbytes: int, constant: Constant, packing: Packing | None
    ) -> Claim | None:
        return None


class Borrowed:
    """A claim that someone else gives back."""

    offset = 0
    label: object = None

    def __init__(self, claim: Claim | None) -> None:
        self._claim = claim

    @property
    def buffer(self) -> Buffer:
        assert self._claim is not None
        return self._claim.buffer

    def give_back(self, keep: bool = True) -> None:
        pass


@dataclass
class _Upload:
    lease: Lease
    users: int = 0


class DeviceWeights(Weights):
    def __init__(self, device: Device, budget: Pool) -> None:
        super().__init__()
        self._device = device
        self._budget = budget
        self._uploads: dict[Hashable, _Upload] = {}

    def _place(self, label: str, nbytes: int, constant: Constant, packing: Packing | None) -> Claim:
        key, device = (constant.key, packing), self._device
        with LOCK:
            upload: _Upload | None = device._weights.get(key)
            if upload is None or not self._budget.is_charged(upload.lease):
                self._budget.make_room(nbytes, label)
            if upload is None:
                upload = _Upload(device._pool.lease(nbytes, "weight", label, exact=True))
                try:
                    place = Borrowed(upload.lease)
                    for start, piece in byte_pieces(constant, packing):
                        place.offset = upload.lease.offset + start
                        device._gpu.write(place, piece)
                except BaseException:
                    upload.lease.give_back()
                    raise
                device._weights[key] = upload
            upload.users += 1
            self._uploads[key] = upload
            self._budget.charge(upload.lease)
            return upload.lease

    def release(self) -> None:
        with LOCK:
            self.nbytes = 0
            self._views.clear()
            while self._uploads:
                key, upload = self._uploads.popitem()
                self._budget.discharge(upload.lease)
                upload.users -= 1
                if not upload.users:
                    del self._device._weights[key]
                    upload.lease.give_back()
