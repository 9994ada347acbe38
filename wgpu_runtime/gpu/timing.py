"""Times single dispatches with timestamp queries."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from wgpu_runtime.gpu import native
from wgpu_runtime.gpu.lock import LOCK

_STAMP_BYTES = 8


class Lap:
    """The duration of one dispatch. It stays unknown where the device has no timestamps."""

    def __init__(self) -> None:
        self.stamps: _Stamps | None = None
        self.position = 0

    def seconds(self, wait: Callable[[native.Signal], None]) -> float | None:
        """Call it after the dispatch was submitted."""
        return self.stamps.durations(wait)[self.position] if self.stamps else None


class _Stamps:
    """A batch's timestamps. Its buffers are no part of any pool, and go when it is dropped."""

    def __init__(self, device: Any, count: int) -> None:
        self._nbytes = count * _STAMP_BYTES
        self._period = native.timestamp_period(device)
        self.staging = device.create_buffer(size=self._nbytes, usage="MAP_READ|COPY_DST")
        self._mapped: native.Signal | None = None
        self._durations: list[float] | None = None

    def durations(self, wait: Callable[[native.Signal], None]) -> list[float]:
        if self._durations is None:
            with LOCK:
                self._mapped = self._mapped or native.map_for_reading(self.staging, self._nbytes)
            wait(self._mapped)
            with LOCK:
                ticks = native.copy_mapped(self.staging, self._nbytes).view(np.int64)
            # A driver may reset its counter between two stamps.
            self._durations = (np.maximum(ticks[1::2] - ticks[::2], 0) * self._period).tolist()
        assert self._durations is not None
        return self._durations


def encode_timed(device: Any, encoder: Any, dispatches: Sequence[Any], start: int) -> int:
    """Like `native.encode_pass`, with each dispatch in a pass of its own between two timestamps."""
    count = 2 * len(dispatches)
    queries = device.create_query_set(type="timestamp", count=count)
    stamps = _Stamps(device, count)
    for position, dispatch in enumerate(dispatches):
        start = native.encode_pass(encoder, [dispatch], start, queries, 2 * position)
        dispatch.lap.stamps, dispatch.lap.position = stamps, position
    resolved = device.create_buffer(size=count * _STAMP_BYTES, usage="QUERY_RESOLVE|COPY_SRC")
    native.encode_resolve(encoder, queries, resolved, stamps.staging)
    return start
