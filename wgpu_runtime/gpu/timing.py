"""Times compute passes with timestamp queries."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wgpu_runtime.gpu import native
from wgpu_runtime.gpu.lock import LOCK
from wgpu_runtime.gpu.stopwatch import counts_as

_STAMP_BYTES = 8


class Lap:
    """The duration of one pass. It stays unknown where the device gives no timestamps."""

    def __init__(self) -> None:
        self.stamps: _Stamps | None = None
        self.position = 0

    def seconds(self, wait: Callable[[native.Signal], None]) -> float | None:
        """Call it after the pass was submitted."""
        return self.stamps.durations(wait)[self.position] if self.stamps else None


class _Stamps:
    """A batch's timestamps. Its buffers are no part of any pool, and go when it is dropped."""

    @counts_as("timestamps")
    def __init__(self, device: Any, count: int) -> None:
        self._nbytes = count * _STAMP_BYTES
        self._period = native.timestamp_period(device)
        self.staging = device.create_buffer(size=self._nbytes, usage="MAP_READ|COPY_DST")
        self._mapped: native.Signal | None = None
        self._durations: list[float | None] | None = None

    def durations(self, wait: Callable[[native.Signal], None]) -> list[float | None]:
        if self._durations is None:
            with LOCK:
                self._mapped = self._mapped or native.map_for_reading(self.staging, self._nbytes)
            wait(self._mapped)
            with LOCK:
                ticks = native.copy_mapped(self.staging, self._nbytes).view(np.int64)
            # Metal leaves a stamp that it did not take at zero, and a driver may reset its counter.
            self._durations = [
                (end - start) * self._period if 0 < start <= end else None
                for start, end in ticks.reshape(-1, 2).tolist()
            ]
        assert self._durations is not None
        return self._durations


class Timer:
    """One query set serves all batches, since Metal loses a device that has more than 32."""

    def __init__(self, device: Any, most_dispatches: int) -> None:
        self._device, count = device, 2 * most_dispatches
        self._queries = device.create_query_set(type="timestamp", count=count)
        usage = "QUERY_RESOLVE|COPY_SRC"
        self._resolved = device.create_buffer(size=count * _STAMP_BYTES, usage=usage)

    def encode(
        self,
        encoder: Any,
        passes: Sequence[tuple[Sequence[Any], Lap]],
        start: int,
        encode_pass: Callable[..., int],
    ) -> int:
        """Like `encode_pass` for each list of dispatches, between two timestamps."""
        stamps = _Stamps(self._device, count := 2 * len(passes))
        for position, (dispatches, lap) in enumerate(passes):
            start = encode_pass(encoder, dispatches, start, self._queries, 2 * position)
            lap.stamps, lap.position = stamps, position
        native.encode_resolve(encoder, self._queries, count, self._resolved)
        native.encode_copy(encoder, self._resolved, stamps.staging)
        return start
