"""Proves that each batch has run, where wgpu would report a failed one as done.

wgpu makes separate command buffers of a batch's uploads, of each pass and of its last copies, and
any of them can fail alone. So the batch's number is uploaded, each pass ends by counting itself,
and the last copy brings both words back as a receipt. A part that did not run leaves an old value.
"""

import math
import struct
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from wgpu_runtime.gpu import native
from wgpu_runtime.gpu.buffer import Buffer
from wgpu_runtime.gpu.kernel import render_template

_WORDS = struct.Struct("<2I")
_WRAP = 1 << 32


class _Receipt(NamedTuple):
    staging: Any
    mapped: native.Signal
    expected: bytes


class Receipts:
    """Call under the lock. Its few bytes are no part of any pool."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._words = device.create_buffer(size=_WORDS.size, usage="STORAGE|COPY_SRC|COPY_DST")
        module = native.create_finite_shader(device, render_template("common/count_pass", {}))
        pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module})
        binding = {"binding": 0, "resource": {"buffer": self._words, "offset": 0, "size": 4}}
        group = device.create_bind_group(
            layout=pipeline.get_bind_group_layout(0), entries=[binding]
        )
        #: The fields of a `BoundDispatch`.
        self._count_pass = pipeline, group, b"", 0, (1, 1, 1), frozenset[Buffer](), 0.0, 0
        #: A batch that wgpu refuses is never submitted, so its passes are counted apart.
        self._passes = self._batches = self._new_passes = 0
        self._awaited: deque[_Receipt] = deque()
        #: Enough for most runs, so that a submit needs no memory when there may be none.
        self._idle = [self._new_staging() for _ in range(8)]
        self._has_failed = False
        #: Signals with a lower ticket come after proven batches alone. Read it without the lock.
        self.proven_until = math.inf

    def _new_staging(self) -> Any:
        return self._device.create_buffer(size=_WORDS.size, usage="MAP_READ|COPY_DST")

    def begin_batch(self) -> None:
        self._new_passes = 0

    def encode_pass(self, encoder: Any, dispatches: Iterable[Any], *placement: Any) -> int:
        """As `native.encode_pass`."""
        self._new_passes += 1
        return native.encode_pass(encoder, [*dispatches, self._count_pass], *placement)

    def end_batch(self, encoder: Any) -> None:
        number = (self._batches + 1) % _WRAP
        native.write(self._device, self._words, 4, number.to_bytes(4, "little"))
        self.read()  # The write would have raised if the device were lost.
        if not self._idle:
            self._idle.append(self._new_staging())
        native.encode_copy(encoder, self._words, self._idle[-1])

    def submitted(self) -> None:
        self._passes = (self._passes + self._new_passes) % _WRAP
        self._batches = (self._batches + 1) % _WRAP
        staging, expected = self._idle.pop(), _WORDS.pack(self._passes, self._batches)
        mapped = native.map_for_reading(staging, _WORDS.size)
        self._awaited.append(_Receipt(staging, mapped, expected))
        self.proven_until = min(self.proven_until, mapped.ticket)

    def read(self) -> bool:
        """Whether all that have arrived are right. The device must be alive."""
        while self._awaited and self._awaited[0].mapped.done and not self._has_failed:
            staging, mapped, expected = self._awaited.popleft()
            if mapped.failure or native.copy_mapped(staging, _WORDS.size).tobytes() != expected:
                self._has_failed = True
            else:
                native.unmap(staging)
                self._idle.append(staging)
                self.proven_until = self._awaited[0].mapped.ticket if self._awaited else math.inf
        return not self._has_failed
