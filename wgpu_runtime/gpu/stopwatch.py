"""Tells how long a thread spends in transfers, submits and waits, and its work on the GPU."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class Stopwatch:
    def __init__(self) -> None:
        #: By the names of `counts_as`, and at the end of the block those of the "total".
        self.seconds = defaultdict[str, float](float)
        #: A `Lap` for each compute pass that was submitted, if the device has timestamps.
        self.passes: list[Any] = []


running = ContextVar[Stopwatch | None]("stopwatch", default=None)


@contextlib.contextmanager
def stopwatch() -> Iterator[Stopwatch]:
    token, start = running.set(watch := Stopwatch()), time.perf_counter()
    try:
        yield watch
    finally:
        watch.seconds["total"] = time.perf_counter() - start
        running.reset(token)


def counts_as(name: str) -> Callable[[Function], Function]:
    """For functions that do not call one another."""

    def decorate(function: Function) -> Function:
        def counted(*arguments: Any) -> Any:
            if (watch := running.get()) is None:
                return function(*arguments)
            start = time.perf_counter()
            result = function(*arguments)
            watch.seconds[name] += time.perf_counter() - start
            return result

        return cast(Function, counted)

    return decorate
