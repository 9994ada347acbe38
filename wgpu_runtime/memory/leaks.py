"""Finds the GPU tensors that were made after some moment, and are still held."""

import contextlib
import gc
import linecache
import weakref
from collections import defaultdict
from collections.abc import Iterator

from wgpu_runtime.gpu import LOCK
from wgpu_runtime.memory.device import live_tensors
from wgpu_runtime.memory.stats import LiveTensor
from wgpu_runtime.memory.tensor import Tensor
from wgpu_runtime.sizes import format_bytes

#: A finalizer that one collection runs may let go of more.
_COLLECTIONS = 3


class LeakWatch:
    """Watches every device, and keeps no tensor alive."""

    def __init__(self) -> None:
        self._excused = _held()

    @contextlib.contextmanager
    def excusing(self) -> Iterator[None]:
        """The tensors that are made inside are meant to last."""
        before = _held()
        try:
            yield
        finally:
            self._excused.update({key: x for key, x in _held().items() if key not in before})

    def new_tensors(self) -> list[LiveTensor]:
        """Some may only be waiting for the garbage collector."""
        return [tensor._describe() for key, tensor in _held().items() if key not in self._excused]

    def report(self, max_lines: int) -> str:
        """The leaks by the line that made them, largest first. Empty if there is none."""
        for _ in range(_COLLECTIONS):
            if not (self.new_tensors() and gc.collect()):
                break
        leaks = self.new_tensors()
        if not leaks:
            return ""
        by_line = defaultdict(list)
        for leak in leaks:
            by_line[leak.filename, leak.line].append(leak)
        groups = sorted(by_line.values(), key=_bytes, reverse=True)
        lines = [f"The test leaked {_amount(leaks)}:"]
        for first, *others in groups[:max_lines]:
            lines.append(f"  {first}" + (f", and {_amount(others)} more" if others else ""))
            if source := linecache.getline(first.filename, first.line).strip():
                lines.append(f"    {source}")
        if len(groups) > max_lines:
            lines.append(f"  and others from {len(groups) - max_lines} more lines")
        lines.append("Something that outlives the test holds them. Drop them there, or dispose().")
        return "\n".join(lines)


def _held() -> weakref.WeakValueDictionary[int, Tensor]:
    on_device = (x for x in live_tensors() if x._is_valid and x.data.on_gpu)
    with LOCK:
        return weakref.WeakValueDictionary((id(x), x) for x in on_device if not _is_borrowed(x))


def _is_borrowed(tensor: Tensor) -> bool:
    """A value of a run, such as a peeked output, which its worker's next run releases."""
    return tensor._owner is not None and bool(tensor._name)


def _bytes(tensors: list[LiveTensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _amount(tensors: list[LiveTensor]) -> str:
    return f"{len(tensors):,} tensor{'s' * (len(tensors) > 1)} ({format_bytes(_bytes(tensors))})"
