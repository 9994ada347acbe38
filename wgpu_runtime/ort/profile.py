"""The profile of `enable_profiling`: Chrome's trace events, named as ONNX Runtime names them."""

import contextlib
import datetime
import json
import os
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wgpu_runtime.files import replacing
from wgpu_runtime.profiling import Journal, Trace


class Profile:
    """Records nothing if `prefix` is None. Unless it is ended, it is written when it is dropped."""

    def __init__(self, prefix: str | None) -> None:
        self.start_time_ns = 0 if prefix is None else time.time_ns()
        self._origin = time.perf_counter_ns()
        self._events: list[dict[str, Any]] = []
        self._is_on = prefix is not None
        if self._is_on:
            self._path = f"{prefix}_{datetime.datetime.now():%Y-%m-%d_%H-%M-%S_%f}.json"
            self._at_drop = weakref.finalize(
                self, _write, Path(self._path).absolute(), self._events
            )

    @contextlib.contextmanager
    def span(self, name: str) -> Iterator[int]:
        """Record the block's wall time. Yields its start."""
        start = self._now()
        yield start
        if self._is_on:
            self._add("Session", name, start, self._now() - start, {})

    def run(self) -> contextlib.AbstractContextManager[None]:
        return self._traced_run() if self._is_on else contextlib.nullcontext()

    def end(self) -> str:
        if not self._is_on:
            return ""
        self._is_on = False
        self._at_drop()
        return self._path

    @contextlib.contextmanager
    def _traced_run(self) -> Iterator[None]:
        """Layers lie end to end from the run's start, each as long as its GPU time."""
        with self.span("model_run") as start, Journal(one_run=True) as journal:
            yield
        for index, layer in enumerate(journal.fill(Trace(), 0, "").layers):
            if layer.seconds is not None:
                duration = round(layer.seconds * 1e6)
                details = {
                    "op_name": layer.op_type,
                    "provider": "WebGpuExecutionProvider",
                    "node_index": str(index),
                    "sources": layer.sources,
                }
                self._add("Node", f"{layer.name}_kernel_time", start, duration, details)
                start += duration

    def _now(self) -> int:
        """In microseconds."""
        return (time.perf_counter_ns() - self._origin) // 1000

    def _add(self, kind: str, name: str, start: int, duration: int, args: dict[str, Any]) -> None:
        place = {"pid": os.getpid(), "tid": threading.get_native_id()}
        event = {"cat": kind, "name": name, "ph": "X", "ts": start, "dur": duration, "args": args}
        self._events.append(event | place)


def _write(path: Path, events: list[dict[str, Any]]) -> None:
    if events:  # A session that could not be made has none.
        with replacing(path) as file:
            file.write(json.dumps(events).encode())
