"""Hands out whole device buffers, keeps idle ones for reuse, and holds to a budget."""

import contextlib
import weakref
from typing import Literal, Protocol, TypeAlias

from wgpu_runtime.errors import DeviceError, OutOfMemoryError, TensorDisposedError
from wgpu_runtime.gpu import native
from wgpu_runtime.gpu.buffer import Buffer
from wgpu_runtime.gpu.gpu import Gpu
from wgpu_runtime.gpu.launch import Place
from wgpu_runtime.gpu.lock import LOCK
from wgpu_runtime.gpu.target import VECTOR_BYTES
from wgpu_runtime.memory.idle import IdleBlocks, size_class
from wgpu_runtime.sizes import format_bytes, round_up

Purpose: TypeAlias = Literal["weight", "activation", "staging"]

#: Idle storage may reach this multiple of the most that was ever in use at once.
_IDLE_FACTOR = 3
#: A staging buffer is soon back, so one up to this size serves any smaller readback.
_ANY_STAGING_BYTES = 1 << 20
_LISTED_IN_ERRORS = 5
_MOST_HEADROOM = 1 << 16


class Claim(Place, Protocol):
    """A place that some tensor data holds until it gives it back."""

    #: What errors call the holder.
    label: object

    def give_back(self, keep: bool = True) -> None: ...


class Lease:
    """A claim on a whole buffer of a pool."""

    __slots__ = ("__weakref__", "buffer", "label", "pool", "purpose", "ticket")
    offset = 0
    ticket: "weakref.ref[Lease]"

    def __init__(self, pool: "Pool", buffer: Buffer, purpose: Purpose, label: object) -> None:
        self.pool = pool
        self.buffer = buffer
        self.purpose = purpose
        self.label = label

    def give_back(self, keep: bool = True) -> None:
        self.pool.give_back(self, keep)


class Pool:
    """The queue runs in order, so a buffer can be reused at once by work that is queued later.

    Only a readback reaches a buffer out of order; its staging buffer comes back when it ends.
    """

    def __init__(self, gpu: Gpu, budget_bytes: int | None = None) -> None:
        self.gpu = gpu
        self.budget_bytes = budget_bytes
        self.active: dict[Purpose, int] = {"weight": 0, "activation": 0, "staging": 0}
        self.peak_bytes = self.buffers_created = self.hits = 0
        self.closed = False
        self._out: dict[weakref.ref[Lease], tuple[Buffer, Purpose]] = {}
        #: Leases that were dropped and not given back, as when Ctrl-C came before one had a holder.
        self._orphans: list[weakref.ref[Lease]] = []
        #: Weights that live in the device's pool but count against this budget, with user counts.
        self._charged: dict[Lease, int] = {}
        self.charged_bytes = 0
        self._idle = {False: IdleBlocks[Buffer](), True: IdleBlocks[Buffer]()}
        self._most_in_use = 0
        self._abandoned: list[tuple[Lease, native.Signal]] = []

    @property
    def leases(self) -> list[Lease]:
        return [lease for ticket in self._out if (lease := ticket())]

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
        needed = round_up(max(nbytes, 1), VECTOR_BYTES)
        limit = self.gpu.target.max_buffer
        if needed > limit:
            raise OutOfMemoryError(too_large(label, nbytes, limit))
        with LOCK:
            self.gpu.check()
            if self.closed:
                raise TensorDisposedError("The allocator was disposed. Make a new one.")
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
                roomy = needed if exact else min(size_class(wanted), limit)
                buffer = self._create(needed, roomy, mappable, label)
            lease = Lease(self, buffer, purpose, label)
            self._enter(lease)
            self._evict_stale()
            self._poison(lease)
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
        if self.total_bytes + nbytes > self.budget_bytes:
            self.reap(wait=True)
        in_use = self.total_bytes - self.cached_bytes
        if in_use + nbytes > self.budget_bytes:
            self.trim()
            largest = sorted([*self.leases, *self._charged], key=lambda held: -held.buffer.nbytes)
            listing = "".join(
                f"\n  {held.buffer.nbytes:,} bytes: {held.label}"
                for held in largest[:_LISTED_IN_ERRORS]
            )
            raise OutOfMemoryError(
                f"{label} needs {_both_units(nbytes)}, which does not fit the budget of "
                f"{_both_units(self.budget_bytes)}, of which {format_bytes(in_use)} is in use. "
                "Raise budget_bytes, use smaller inputs or dispose of tensors."
                + (f" The largest live tensors:{listing}" if listing else "")
            )
        for idle in self._idle.values():
            while self.total_bytes + nbytes > self.budget_bytes and (oldest := idle.take_oldest()):
                self.gpu.destroy_buffer(oldest)

    def _enter(self, lease: Lease) -> None:
        lease.pool = self
        lease.ticket = weakref.ref(lease, self._orphans.append)
        self._out[lease.ticket] = lease.buffer, lease.purpose
        self.active[lease.purpose] += lease.buffer.nbytes
        self.peak_bytes = max(self.peak_bytes, self.total_bytes)
        in_use = self.active["activation"] + self.active["staging"]
        self._most_in_use = max(self._most_in_use, in_use)

    def _leave(self, ticket: "weakref.ref[Lease]") -> Buffer:
        buffer, purpose = self._out.pop(ticket)
        self.active[purpose] -= buffer.nbytes
        return buffer

    def adopt(self, lease: Lease) -> None:
        """Take over a lease from another pool of the same device."""
        with LOCK:
            if lease.ticket in lease.pool._out:
                lease.pool._leave(lease.ticket)
                self._enter(lease)

    def give_back(self, lease: Lease, keep: bool) -> None:
        with LOCK:
            if lease.ticket not in self._out:
                return
            over_budget = self.budget_bytes is not None and self.total_bytes > self.budget_bytes
            self._leave(lease.ticket)
            if keep and not (self.closed or over_budget or lease.purpose == "weight"):
                self._poison(lease)
                self._idle[lease.buffer.mappable].put(lease.buffer)
                self._evict_stale()
            else:
                self.gpu.destroy_buffer(lease.buffer)

    def charge(self, lease: Lease) -> None:
        """Count a shared weight against the budget. Call `make_room` first."""
        with LOCK:
            if lease not in self._charged:
                self.charged_bytes += lease.buffer.nbytes
            self._charged[lease] = self._charged.get(lease, 0) + 1
            self.peak_bytes = max(self.peak_bytes, self.total_bytes)

    def is_charged(self, lease: Lease) -> bool:
        return lease in self._charged

    def discharge(self, lease: Lease) -> None:
        with LOCK:
            if self.gpu.lifetime.disposed:
                return
            self._charged[lease] -= 1
            if not self._charged[lease]:
                del self._charged[lease]
                self.charged_bytes -= lease.buffer.nbytes

    def abandon(self, lease: Lease, mapped: native.Signal) -> None:
        """Take back a staging buffer whose mapping, which cannot be cancelled, may be pending."""
        if lease.ticket in self._out:
            self._abandoned.append((lease, mapped))
            self.reap(wait=self.closed)

    def reap(self, wait: bool = False) -> None:
        with LOCK:
            while self._orphans:
                if (ticket := self._orphans.pop()) in self._out and not self._is_abandoned(ticket):
                    self.gpu.destroy_buffer(self._leave(ticket))
            if not self._abandoned:
                return
            native.poll(self.gpu.handle)
            for entry in list(self._abandoned):
                lease, mapped = entry
                if wait and not mapped.done:
                    with contextlib.suppress(DeviceError):
                        self.gpu.wait(mapped)
                is_alive = self.gpu.lifetime.is_alive()
                if mapped.done or not is_alive:
                    self._abandoned.remove(entry)
                    if is_mapped := is_alive and mapped.failure is None:
                        native.unmap(lease.buffer.handle)
                    lease.give_back(keep=is_mapped)

    def _is_abandoned(self, ticket: "weakref.ref[Lease]") -> bool:
        """The garbage collector clears a ticket before the finalizers that bring a lease back."""
        return any(lease.ticket is ticket for lease, _ in self._abandoned)

    def trim(self) -> None:
        with LOCK:
            self.reap(wait=True)
            for idle in self._idle.values():
                while oldest := idle.take_oldest():
                    self.gpu.destroy_buffer(oldest)
            self._most_in_use = 0

    def close(self) -> None:
        """Free what is idle. Buffers still out are freed as they come back."""
        with LOCK:
            self.closed = True
            self.trim()

    def forget_all(self) -> None:
        """The device was disposed of, and has destroyed every buffer itself."""
        for holder in (self._out, self._charged, self._abandoned):
            holder.clear()
        self._idle = {mappable: IdleBlocks() for mappable in self._idle}
        self.active = dict.fromkeys(self.active, 0)
        self.charged_bytes = 0

    def _evict_stale(self) -> None:
        for idle in self._idle.values():
            keep_bytes = _IDLE_FACTOR * self._most_in_use if self._most_in_use else idle.nbytes
            for buffer in idle.take_stale(keep_bytes):
                self.gpu.destroy_buffer(buffer)

    def _poison(self, lease: Lease) -> None:
        if self.gpu.poison and lease.purpose == "activation" and self.gpu.lifetime.is_alive():
            launches = self.gpu.poison_launches(lease, lease.buffer.nbytes)
            self.gpu.push([self.gpu.bind(launch) for launch in launches])


def _both_units(nbytes: int) -> str:
    return f"{nbytes:,} bytes" + (f" ({format_bytes(nbytes)})" if nbytes >= 1024 else "")


def too_large(label: object, nbytes: int, limit: int) -> str:
    return (
        f"{label} takes {_both_units(nbytes)}, but a buffer of this device holds at most "
        f"{_both_units(limit)}. Use smaller inputs, or a device with higher limits."
    )
