"""Hands out whole device buffers, keeps idle ones for reuse, and holds to a budget."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

from wgpu_runtime.errors import Error, OutOfMemoryError, TensorDisposedError
from wgpu_runtime.gpu import LOCK, VECTOR_BYTES, Buffer, Gpu, Range, native
from wgpu_runtime.memory.idle import IdleBlocks, size_class
from wgpu_runtime.memory.leak_report import report_on
from wgpu_runtime.sizes import both_units, format_bytes, round_up

Purpose: TypeAlias = Literal["weight", "activation", "staging"]

#: Idle storage may reach this multiple of the most that was ever in use at once.
_IDLE_FACTOR = 3
#: A staging buffer is soon back, so one up to this size serves any smaller readback.
_ANY_STAGING_BYTES = 1 << 20
_LISTED_IN_ERRORS = 5
_MOST_HEADROOM = 1 << 16


class Lease:
    """The right to a whole buffer of a pool. Dropping it gives the buffer back."""

    __slots__ = ("__weakref__", "holder", "label", "pool", "range", "ticket")
    pool: "Pool"
    ticket: "weakref.ref[Lease]"

    def __init__(self, buffer: Buffer, label: object) -> None:
        self.range = Range(buffer, 0, buffer.nbytes)
        #: What errors call it, unless a user's tensor holds it.
        self.label = label
        self.holder: Callable[[], Any] | None = None

    def __str__(self) -> str:
        tensor = self.holder() if self.holder else None
        if tensor is None or not tensor._is_valid:
            return str(self.label)
        return str(report_on([tensor])[0])


class _Loan(NamedTuple):
    buffer: Buffer
    purpose: Purpose
    #: The buffer becomes idle when it comes back. Otherwise it is destroyed.
    keep: bool


class Pool:
    """The queue runs in order, so a buffer can be reused at once by work that is queued later.

    Only a readback reaches a buffer out of order; its staging buffer comes back when it ends.
    """

    def __init__(self, device: Any, gpu: Gpu, budget_bytes: int | None = None) -> None:
        #: Weak, so that dropping a device frees it. Whoever allocates holds the device itself.
        self.device: Callable[[], Any] = weakref.ref(device)
        self.gpu = gpu
        self.budget_bytes = budget_bytes
        #: A run needs most of the budget, so no buffer may be larger than was asked for.
        self.is_tight = False
        self.active: dict[Purpose, int] = {"weight": 0, "activation": 0, "staging": 0}
        self.peak_bytes = self.buffers_created = self.hits = 0
        #: Once this one is closed, the pool that has its buffers.
        self.heir: Pool | None = None
        self._out: dict[weakref.ref[Lease], _Loan] = {}
        #: The leases that were dropped. Adding one runs no Python code, so Ctrl-C cannot lose it.
        self._dropped: list[weakref.ref[Lease]] = []
        #: Weights that live in the device's pool but count against this budget, with user counts.
        self._charged: Counter[Lease] = Counter()
        self.charged_bytes = 0
        self._idle = {False: IdleBlocks[Buffer](), True: IdleBlocks[Buffer]()}
        self._most_in_use = 0
        #: Staging buffers are held here while they are mapped, with the readback that wants them.
        self._mapped: dict[Lease, tuple[native.Signal, weakref.ref[Any]]] = {}

    def leases(self, purpose: Purpose | None = None) -> list[Lease]:
        out = (ticket() for ticket, loan in self._out.items() if purpose in (None, loan.purpose))
        return [lease for lease in out if lease]

    @property
    def cached_bytes(self) -> int:
        return self._idle[False].nbytes + self._idle[True].nbytes

    @property
    def total_bytes(self) -> int:
        return sum(self.active.values()) + self.charged_bytes + self.cached_bytes

    def lease(
        self,
        nbytes: int,
        purpose: Purpose,
        label: object,
        *,
        exact: bool = False,
        mappable: bool = False,
    ) -> Lease:
        """A buffer of at least `nbytes`; if `exact`, with no more than the padding."""
        needed, exact = round_up(nbytes or 1, VECTOR_BYTES), exact or self.is_tight
        limit = self.gpu.target.max_buffer
        if needed > limit:
            check_size(label, nbytes, self.gpu.target.max_buffer)
        with LOCK:
            self.gpu.check()
            if self.heir:
                raise TensorDisposedError("The allocator was disposed. Make a new one.")
            if self._dropped or self._mapped:
                self.reap()
            idle = self._idle[mappable]
            is_small_readback = mappable and 2 * needed < _ANY_STAGING_BYTES
            at_most = needed if exact else _ANY_STAGING_BYTES if is_small_readback else None
            buffer = idle.take(needed, at_most)
            if buffer is not None:
                self.hits += 1
                self.gpu.buffers_reused += 1
            else:
                wanted = needed
                if not exact and (outgrown := idle.take_outgrown(needed)):
                    self.gpu.destroy_buffer(outgrown)
                    # What creeps up, like a language model's cache, will go on so.
                    if 8 * needed < 9 * outgrown.nbytes:
                        wanted += min(needed // 2, _MOST_HEADROOM)
                # A fault word after the results must not push them into the next size.
                tail = VECTOR_BYTES if mappable else 0
                roomy = needed if exact else min(max(size_class(wanted - tail), needed), limit)
                buffer = self._create(needed, roomy, mappable, label)
            lease, loan = Lease(buffer, label), _Loan(buffer, purpose, purpose != "weight")
            self._enter(lease, loan)
            self._evict_stale()
            if self.gpu.poison:
                self._poison(loan)
            return lease

    def _create(self, needed: int, roomy: int, mappable: bool, label: object) -> Buffer:
        self.make_room(needed, label)
        if self.budget_bytes is not None and self.total_bytes + roomy > self.budget_bytes:
            roomy = needed
        try:
            buffer = self.gpu.create_buffer(roomy, mappable)
        except OutOfMemoryError:
            if not self.cached_bytes:
                raise
            self.trim()
            buffer = self.gpu.create_buffer(needed, mappable)
        self.buffers_created += 1
        return buffer

    def make_room(self, nbytes: int, label: object) -> None:
        """Evict idle buffers until `nbytes` more fit the budget, or raise."""
        if self.budget_bytes is None:
            return
        self.reap(wait=self.total_bytes + nbytes > self.budget_bytes)
        in_use = self.total_bytes - self.cached_bytes
        if in_use + nbytes > self.budget_bytes:
            self.trim()
            listing = self._largest()
            raise OutOfMemoryError(
                f"{label} needs {both_units(nbytes)}, which does not fit the budget of "
                f"{both_units(self.budget_bytes)}, of which {format_bytes(in_use)} is in use. "
                "Raise budget_bytes, use smaller inputs or dispose of tensors."
                + (f" The largest live tensors:{listing}" if listing else "")
            )
        for idle in self._idle.values():
            while self.total_bytes + nbytes > self.budget_bytes and (oldest := idle.take_oldest()):
                self.gpu.destroy_buffer(oldest)

    def _largest(self) -> str:
        """A function of its own, or the error's traceback would keep these leases out."""
        held = sorted([*self.leases(), *self._charged], key=lambda lease: -lease.range.nbytes)
        return "".join(f"\n  {x.range.nbytes:,} bytes: {x}" for x in held[:_LISTED_IN_ERRORS])

    def _enter(self, lease: Lease, loan: _Loan) -> None:
        # A buffer that is to be destroyed should not wait for the pool's next use.
        dropped = self._dropped.append if loan.keep else self._give_back_now
        lease.pool, lease.ticket = self, weakref.ref(lease, dropped)
        self._out[lease.ticket] = loan
        active = self.active
        active[loan.purpose] += loan.buffer.nbytes
        in_use = active["activation"] + active["staging"]
        if in_use > self._most_in_use:
            self._most_in_use = in_use
        total = in_use + active["weight"] + self.charged_bytes + self.cached_bytes
        if total > self.peak_bytes:
            self.peak_bytes = total

    def _leave(self, ticket: "weakref.ref[Lease]") -> _Loan | None:
        loan = self._out.pop(ticket, None)
        if loan is not None:
            self.active[loan.purpose] -= loan.buffer.nbytes
        return loan

    def _give_back_now(self, ticket: "weakref.ref[Lease]") -> None:
        self._dropped.append(ticket)
        LOCK.defer(self.reap)

    def adopt(self, lease: Lease, keep: bool = True) -> None:
        """Take over a lease of this device. Unless `keep`, its buffer is destroyed at its end."""
        with LOCK:
            if loan := lease.pool._leave(lease.ticket):
                self._enter(lease, loan._replace(keep=keep))

    def charge(self, lease: Lease, users: int) -> None:
        """Count more or fewer users of a shared weight, which counts against the budget once."""
        with LOCK:
            if self.gpu.lifetime.disposed:
                return
            if users > 0 and lease not in self._charged:
                self.make_room(lease.range.nbytes, lease.label)
                self.charged_bytes += lease.range.nbytes
            self._charged[lease] += users
            if not self._charged[lease]:
                del self._charged[lease]
                self.charged_bytes -= lease.range.nbytes
            self.peak_bytes = max(self.peak_bytes, self.total_bytes)

    def map(self, lease: Lease, nbytes: int, reader: object) -> native.Signal:
        """Map a staging buffer. That cannot be cancelled, so the pool sees it through."""
        mapped = native.map_for_reading(lease.range.buffer.handle, nbytes)
        self._mapped[lease] = mapped, weakref.ref(reader)
        return mapped

    def is_mapped(self, lease: Lease) -> bool:
        return lease in self._mapped

    def unmap(self, lease: Lease) -> None:
        """Once its mapping is done."""
        mapped, _ = self._mapped.pop(lease)
        if mapped.failure is None and not self.gpu.is_gone:
            native.unmap(lease.range.buffer.handle)
        else:
            self.adopt(lease, keep=False)

    def reap(self, wait: bool = False) -> None:
        """Take back what was dropped, under the lock. `wait` for readbacks that nobody wants."""
        if self._mapped:
            self._unmap_abandoned(wait)
        while self._dropped:
            over_budget = self.budget_bytes is not None and self.total_bytes > self.budget_bytes
            if loan := self._leave(self._dropped.pop()):
                if loan.keep and not (self.heir or over_budget):
                    if self.gpu.poison:
                        self._poison(loan)
                    self._idle[loan.buffer.mappable].put(loan.buffer)
                else:
                    self.gpu.destroy_buffer(loan.buffer)

    def _unmap_abandoned(self, wait: bool) -> None:
        for lease, (mapped, reader) in list(self._mapped.items()):
            if reader() is None:
                with contextlib.suppress(Error):
                    self.gpu.wait(mapped) if wait else self.gpu.poll(mapped)
                if not self.gpu.lifetime.is_alive() or mapped.done:
                    self.unmap(lease)

    def trim(self) -> None:
        with LOCK:
            self.reap(wait=True)
            for idle in self._idle.values():
                while oldest := idle.take_oldest():
                    self.gpu.destroy_buffer(oldest)
            self._most_in_use = 0

    def close(self, heir: "Pool") -> None:
        """Free what is idle. Buffers still out pass to `heir`, and are freed as they come back."""
        with LOCK:
            self.heir = heir
            self.trim()
            for lease in self.leases():
                heir.adopt(lease, keep=False)
            heir._mapped.update(self._mapped)
            self._mapped.clear()

    def forget_all(self) -> None:
        """The device was disposed of, and has destroyed every buffer itself."""
        for holder in (self._out, self._charged, self._mapped):
            holder.clear()
        self._idle = {mappable: IdleBlocks() for mappable in self._idle}
        self.active = dict.fromkeys(self.active, 0)
        self.charged_bytes = 0

    def _evict_stale(self) -> None:
        for idle in self._idle.values():
            if idle.nbytes:
                for buffer in idle.take_stale(_IDLE_FACTOR * self._most_in_use or idle.nbytes):
                    self.gpu.destroy_buffer(buffer)

    def _poison(self, loan: _Loan) -> None:
        if loan.purpose == "activation" and self.gpu.lifetime.is_alive():
            self.gpu.push(self.gpu.fill(Range(loan.buffer, 0, loan.buffer.nbytes)))


def check_size(label: object, nbytes: int, limit: int, end: str = ".") -> None:
    """Refuse what no buffer can hold. Without an `end`, it is a clause for an operator's error."""
    if round_up(nbytes, VECTOR_BYTES) > limit:
        raise OutOfMemoryError(
            f"{label} takes {both_units(nbytes)}, but a buffer of this device holds at most "
            f"{both_units(limit)}; use smaller inputs, or a device with higher limits{end}"
        )
