"""Whoever is recording a trace. Hooks test `if observers:` first, and so cost nothing when off."""

from typing import Any

from wgpu_runtime.gpu.lock import LOCK

#: Each has a method for every event that it wants. profiling/journal.py has most.
observers: list[Any] = []


def notify(event: str, *details: object) -> None:
    with LOCK:
        for observer in observers:
            if method := getattr(observer, event, None):
                method(*details)
