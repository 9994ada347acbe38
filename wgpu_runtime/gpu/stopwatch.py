"""Tells how long a thread spends in transfers, submits and waits, without changing how it runs."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_seconds = ContextVar[defaultdict[str, float] | None]("seconds", default=None)


@contextlib.contextmanager
def stopwatch() -> Iterator[defaultdict[str, float]]:
    """The block's seconds by the names of `counts_as`, and at its end those of the "total"."""
    seconds = defaultdict[str, float](float)
    token, start = _seconds.set(seconds), time.perf_counter()
    try:
        yield seconds
    finally:
        seconds["total"] = time.perf_counter() - start
        _seconds.reset(token)


def counts_as(name: str) -> Callable[[Function], Function]:
    """For functions that do not call one another."""

    def decorate(function: Function) -> Function:
        def counted(*arguments: Any) -> Any:
            if (seconds := _seconds.get()) is None:
                return function(*arguments)
            start = time.perf_counter()
            result = function(*arguments)
            seconds[name] += time.perf_counter() - start
            return result

        return cast(Function, counted)

    return decorate
