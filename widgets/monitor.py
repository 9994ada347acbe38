"""`PoolMonitor`: a device's memory, as it changes."""

import threading
import time
from typing import ClassVar

import ipywidgets

from wgpu_runtime.gpu import LOCK
from wgpu_runtime.memory import Device, device_or_default, pending_readbacks

from .markup import card, note
from .reprs import leak_report_html, memory_bar

_REFRESH_SECONDS = 0.5


class PoolMonitor(ipywidgets.VBox):  # type: ignore[misc]
    """Follows a device, also while a cell runs, until `close()`."""

    #: One thread refreshes them all, and ends with the last.
    _open: ClassVar[list["PoolMonitor"]] = []
    _thread: ClassVar[threading.Thread | None] = None
    _guard = threading.RLock()

    def __init__(self, device: Device | None = None) -> None:
        self._device = device_or_default(device)
        self._report = ipywidgets.HTML()
        trim = ipywidgets.Button(description="Trim", tooltip="Free the cached buffers")
        trim.on_click(self._trim)
        super().__init__([self._report, trim])
        self._refresh()
        with self._guard:
            self._open.append(self)
            if PoolMonitor._thread is None:
                PoolMonitor._thread = threading.Thread(target=self._follow, daemon=True)
                PoolMonitor._thread.start()

    def close(self) -> None:
        with self._guard:
            if self in self._open:
                self._open.remove(self)
        super().close()

    def __repr__(self) -> str:
        return f"PoolMonitor({self._device!r})"

    @classmethod
    def _follow(cls) -> None:
        while True:
            time.sleep(_REFRESH_SECONDS)
            with cls._guard:
                monitors = list(cls._open)
                if not monitors:
                    PoolMonitor._thread = None
                    return
            for monitor in monitors:
                monitor._refresh()

    def _trim(self, _: object) -> None:
        self._device.trim()
        self._refresh()

    def _refresh(self) -> None:
        device = self._device
        with LOCK:
            stats, tensors = device.stats, device.live_tensors()
            pending = pending_readbacks(device)
        requests = stats.pool_hits + stats.buffers_created
        self._report.value = card(
            device.summary,
            memory_bar(stats),
            note(
                f"Hit rate: {stats.pool_hits / requests:.0%} of {requests:,} requests · "
                f"pending readbacks: {pending} · dispatches: {stats.dispatches:,}"
            ),
            leak_report_html(tensors),
        )
