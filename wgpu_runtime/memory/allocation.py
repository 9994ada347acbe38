"""`Allocation`: device bytes that someone holds. They go back when the last holder drops them."""

import enum
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from wgpu_runtime.dtypes import UINT32, Array
from wgpu_runtime.errors import NOT_DEFINITE, SINGULAR, InputError, LinAlgError
from wgpu_runtime.gpu import LOCK, Copy, Range, notify, observers
from wgpu_runtime.memory.device import Device
from wgpu_runtime.memory.pool import Lease, Pool, Purpose
from wgpu_runtime.sizes import round_up

if TYPE_CHECKING:
    from wgpu_runtime.memory.buffer_data import BufferTensorData


class Owner(enum.Enum):
    #: A user's tensor, or a weight. A run only borrows it.
    USER = enum.auto()
    #: A buffer that a run took from the pool, and may write over or hand out.
    RUN = enum.auto()
    #: A slot of a plan. It must move out before the plan uses that place again.
    ARENA = enum.auto()
    #: A part of a user's own wgpu buffer, which they may change at any time.
    EXTERNAL = enum.auto()


class Allocation:
    """Tensor data and a run's values both refer to their device memory through one of these."""

    #: Bindings start at aligned offsets, so in a user's buffer the bytes may begin this far in.
    skip = 0
    #: Of the work that made the values, if one of its kernels could report a fault.
    faults: "FaultWord | None" = None
    #: The one `TensorData` through which users see it, if they do.
    data: "weakref.ref[BufferTensorData] | None" = None
    #: Set by each write through a tensor.
    written = False

    def __init__(self, device: Device, lease: Any, where: Range, nbytes: int, owner: Owner) -> None:
        self.device = device
        #: Whatever keeps the buffer ours: a pool's `Lease`, unless the owner is EXTERNAL.
        self.lease = lease
        #: What a dispatch binds. It has the `nbytes` of the values, and padding.
        self.range = where
        self.nbytes = nbytes
        self.owner = owner

    @property
    def pool(self) -> Pool:
        """Where copies of it and results made from it come from, so that they share its budget."""
        return self.lease.pool if isinstance(self.lease, Lease) else self.device._pool

    def words(self, nbytes: int | None = None) -> Range:
        """Its first `nbytes`, or all, up to the end of their last word."""
        return self.range.part(self.skip, round_up(self.nbytes if nbytes is None else nbytes, 4))

    def write(self, data: Array, keep_tail: bool = False) -> None:
        self.pool.gpu.write(self.words(), data, keep_tail)

    def copy_to(self, target: "Allocation", nbytes: int | None = None) -> None:
        """`target` is in another buffer, and may be overwritten up to the next word."""
        source = self.words(nbytes)
        if source.nbytes:
            self.pool.gpu.push([Copy(source, target.words(nbytes))])
        target.faults = self.faults

    def copy(self, nbytes: int | None = None, purpose: Purpose = "activation") -> "Allocation":
        """The first `nbytes`, or all, in a pooled buffer of their own."""
        with LOCK:
            size = self.nbytes if nbytes is None else nbytes
            copy = allocate(self.pool, size, "A copy of a tensor", purpose=purpose)
            self.copy_to(copy, size)
            return copy

    def move_to(self, target: "Allocation", owner: Owner) -> None:
        """Take the place of `target`, which has these values. Every holder follows."""
        self.lease, self.range, self.skip = target.lease, target.range, target.skip
        self.owner = owner
        if observers:
            notify("moved", self, target)

    def leave_arena(self) -> None:
        with LOCK:
            # A worker's disposal comes here, and must not raise.
            if self.owner is Owner.ARENA and self.pool.gpu.lifetime.is_alive():
                self.move_to(self.copy(), Owner.RUN)

    @property
    def shown(self) -> "BufferTensorData | None":
        """Its `TensorData`, while that is in use."""
        data = self.data and self.data()
        return data if data and data._allocation is self else None

    def flush(self) -> None:
        """Upload the writes that wait in a tensor's host cache."""
        if self.data and (data := self.shown):
            data._flush_cache()

    def overlaps(self, other: "Allocation") -> bool:
        """Whether their bindings would. Only parts of a user's own buffer can."""
        (buffer, start, size), (others, at, length) = self.range, other.range
        return buffer is others and start < at + length and at < start + size


def allocate(
    pool: Pool,
    nbytes: int,
    label: object = "A tensor",
    owner: Owner = Owner.USER,
    purpose: Purpose = "activation",
    exact: bool = False,
) -> Allocation:
    """Pooled memory with undefined values. `label` is what errors call it."""
    lease = pool.lease(nbytes, purpose, label, exact=exact)
    allocation = Allocation(pool.device(), lease, lease.range, nbytes, owner)
    if observers and purpose == "activation":
        notify("allocated", allocation)
    return allocation


class FaultWord:
    """A word on the device, in which a kernel leaves the code of a fault that only it can see.

    All results of a run share its word, which is read back with any of them.
    """

    #: Called when a fault is raised. It returns a sentence to add to the error.
    on_fault: Callable[[], str] | None = None

    def __init__(self, pool: Pool) -> None:
        self.allocation = allocate(pool, UINT32.itemsize, "A fault word", purpose="staging")

    def check(self, read_back: Array) -> None:
        if code := int(read_back.view(UINT32)[0]):
            message = list(_codes)[code - 1]
            kind = LinAlgError if message.endswith((SINGULAR, NOT_DEFINITE)) else InputError
            raise kind(message + (self.on_fault() if self.on_fault else ""))


_codes: dict[str, int] = {}


def fault_code(message: str) -> int:
    """Call it under the lock."""
    return _codes.setdefault(message, len(_codes) + 1)
