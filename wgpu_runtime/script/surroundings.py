"""Notices when a variable that a function reads from outside is bound to something else.

In a notebook that happens all the time, and a trace would go on with the old value in silence.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

_UNBOUND = object()


class Surroundings:
    """The globals and closure of a function, and of those that it calls in its own module."""

    def __init__(self, function: Callable[..., Any] | None = None) -> None:
        self._seen: list[tuple[Callable[[], object], object]] = []
        first = _plain(function)
        pending, visited = [first] if first else [], {first}
        while pending:
            for read in _variables(pending.pop()):
                self._seen.append((read, value := read()))
                called = _plain(value)
                if first and called not in visited and called and _are_neighbours(first, called):
                    visited.add(called)
                    pending.append(called)

    def have_changed(self) -> bool:
        return not all(_is_same(read(), value) for read, value in self._seen)


def _plain(value: object) -> FunctionType | None:
    """The Python function behind a method, a partial or a compiled function."""
    while isinstance(value, functools.partial) or inspect.ismethod(value):
        value = value.func if isinstance(value, functools.partial) else value.__func__
    if callable(value):
        value = inspect.getattr_static(value, "__wrapped__", value)
    return value if isinstance(value, FunctionType) else None


def _are_neighbours(a: FunctionType, b: FunctionType) -> bool:
    return a.__globals__ is b.__globals__


def _variables(function: FunctionType) -> Iterator[Callable[[], object]]:
    for name in _global_names(function.__code__):
        yield functools.partial(function.__globals__.get, name, _UNBOUND)
    for cell in function.__closure__ or ():
        yield functools.partial(_content, cell)


def _global_names(code: CodeType) -> set[str]:
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    return names.union(*(_global_names(x) for x in code.co_consts if isinstance(x, CodeType)))


def _content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND


def _is_same(now: object, then: object) -> bool:
    if now is then:
        return True
    return (
        type(now) is type(then) and isinstance(now, int | float | str) and repr(now) == repr(then)
    )
