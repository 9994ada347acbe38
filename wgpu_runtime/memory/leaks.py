"""Finds the GPU tensors that were made after some moment, and are still held."""

import contextlib
import gc
import textwrap
import weakref
from collections.abc import Iterator

from wgpu_runtime.gpu import LOCK
from wgpu_runtime.memory.device import live_tensors
from wgpu_runtime.memory.leak_report import LeakReport, amount, report_on
from wgpu_runtime.memory.tensor import Tensor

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

    def new_tensors(self) -> LeakReport:
        """Some may only be waiting for the garbage collector."""
        with LOCK:
            return report_on([x for key, x in _held().items() if key not in self._excused])

    def report(self) -> str:
        """Empty if there is no leak."""
        for _ in range(_COLLECTIONS):
            if not (self.new_tensors() and gc.collect()):
                break
        if not (leaks := self.new_tensors()):
            return ""
        return (
            f"The test leaked {amount(leaks)}:\n{textwrap.indent(repr(leaks), '  ')}\n"
            "Something that outlives the test holds them. Drop them there, or dispose()."
        )


def _held() -> weakref.WeakValueDictionary[int, Tensor]:
    on_device = (x for x in live_tensors() if x._is_valid and x.data.on_gpu)
    with LOCK:
        return weakref.WeakValueDictionary((id(x), x) for x in on_device if not _is_borrowed(x))


def _is_borrowed(tensor: Tensor) -> bool:
    """A value of a run, such as a peeked output, which its worker's next run releases."""
    return tensor._owner is not None and bool(tensor._name)
