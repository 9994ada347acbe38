"""Notices when a variable that a function reads from outside is bound to something else.

In a notebook that happens all the time, and a trace would go on with the old value in silence.
"""

import dis
import functools
import inspect
import os
import sysconfig
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

_UNBOUND = object()
#: Longer lists and dicts would take too long to compare at each call.
_MAX_ITEMS = 256
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = tuple(
    folder + os.sep for folder in (_PACKAGE, *map(sysconfig.get_path, ("stdlib", "purelib")))
)

Read = Callable[[], object]


class Surroundings:
    """The globals, enclosing variables, attributes and items that users' code leads to."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._seen = [(read, _remembered(read())) for read in _Search().variables(roots)]

    def settle(self) -> None:
        """Forget what the trace itself changed, such as a count of its calls."""
        self._seen = [(read, is_same) for read, is_same in self._seen if is_same(read())]

    def have_changed(self) -> bool:
        return not all(is_same(read()) for read, is_same in self._seen)


def _remembered(then: object) -> Callable[[object], bool]:
    """A test for the same value. It keeps no tensor or model alive."""
    if type(then) is tuple and len(then) <= 2 * _MAX_ITEMS:
        tests = [_remembered(item) for item in then]
        return lambda now: (
            type(now) is tuple
            and len(now) == len(tests)
            and all(test(item) for test, item in zip(tests, now, strict=True))
        )
    if isinstance(then, int | float | str):
        return lambda now: now is then or (type(now) is type(then) and repr(now) == repr(then))
    try:
        reference = weakref.ref(then)
    except TypeError:
        return lambda now: now is then
    return lambda now: now is not None and now is reference()


class _Search:
    """Follows only the attributes that some code names: an object has many that play no part."""

    def __init__(self) -> None:
        self._visited: dict[int, object] = {}
        self._names = {"__call__"}
        self._holders: list[tuple[object, set[str]]] = []

    def variables(self, roots: Iterable[object]) -> Iterator[Read]:
        pending = list(roots)
        while pending:
            for read in (*self._within(pending.pop(), pending), *self._attributes(pending)):
                pending.append(read())
                yield read

    def _within(self, value: Any, pending: list[object]) -> Iterator[Read]:
        if id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if isinstance(value, functools.partial):
            pending += [value.func, value.args, tuple(value.keywords.values())]
        elif inspect.ismethod(value):
            pending += [value.__func__, value.__self__]
        elif isinstance(value, property):
            pending.append(value.fget)
        elif isinstance(value, tuple):
            pending += value[: 2 * _MAX_ITEMS]
        elif isinstance(value, list | dict):
            if len(value) <= _MAX_ITEMS:
                yield functools.partial(_items, value)
        elif isinstance(value, FunctionType) and not _is_library(value.__code__.co_filename):
            yield from self._read_by(value, pending)
        elif wrapped := inspect.getattr_static(value, "__wrapped__", None):
            pending.append(wrapped)
        elif isinstance(value, staticmethod | classmethod):
            pending.append(value.__func__)
        elif _is_users(value):
            self._holders.append((value, set()))

    def _read_by(self, function: FunctionType, pending: list[object]) -> Iterator[Read]:
        pending += [function.__defaults__, tuple((function.__kwdefaults__ or {}).values())]
        global_names, other_names = _names_in(function.__code__)
        self._names |= other_names
        for name in global_names:
            yield functools.partial(function.__globals__.get, name, _UNBOUND)
        for cell in function.__closure__ or ():
            yield functools.partial(_content, cell)

    def _attributes(self, pending: list[object]) -> Iterator[Read]:
        """They come last, when most names are known."""
        for holder, followed in () if pending else self._holders:
            for name in self._names - followed:
                if name in getattr(holder, "__dict__", ()):
                    yield functools.partial(vars(holder).get, name, _UNBOUND)
                elif inspect.getattr_static(holder, name, _UNBOUND) is not _UNBOUND:
                    yield functools.partial(inspect.getattr_static, holder, name, _UNBOUND)
            followed |= self._names


def _is_library(filename: str) -> bool:
    return filename.startswith(_LIBRARIES)


def _is_users(value: object) -> bool:
    """A module, class or object of the user's own, or a plain namespace."""
    kind = value if isinstance(value, type) else type(value)
    if kind.__name__ in ("SimpleNamespace", "Namespace"):
        return True
    module = value if isinstance(value, ModuleType) else inspect.getmodule(kind)
    filename = getattr(module, "__file__", None)
    return not _is_library(filename) if filename else getattr(module, "__spec__", None) is None


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that it reads, and all names that it has."""
    loads = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return (
        frozenset(loads).union(*(names[0] for names in inner)),
        frozenset(code.co_names).union(*(names[1] for names in inner)),
    )


def _items(container: list[Any] | dict[Any, Any]) -> tuple[Any, ...]:
    return (*container, *container.values()) if isinstance(container, dict) else (*container,)


def _content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNBOUND
