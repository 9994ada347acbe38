"""Guards: the checks, made at each call, that the Python state behind a trace is unchanged."""

import operator
import types
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from wgpu_runtime.pytrees import key_of

#: What one trace's guards compare at each call, at most: items of containers, and bytes of arrays.
MAX_ITEMS = 1 << 14
MAX_BYTES = 1 << 22
UNBOUND = object()
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})


class Guard(NamedTuple):
    read: Callable[[], Any]
    matches: Callable[[Any], bool]

    @classmethod
    def of(cls, read: Callable[[], Any]) -> "Guard":
        return cls(read, _matcher(read()))

    def holds(self) -> bool:
        return self.matches(self.read())


def layout_guard(value: object, names: set[str] | None) -> Guard:
    """Fails when `value` gets one of these attributes (None: any), another class or `__dict__`."""
    then, kind = vars(value), type(value)
    present, is_class = frozenset(then), issubclass(kind, type)

    def matches(now: Mapping[str, Any]) -> bool:
        if type(value) is not kind or (now is not then and not is_class):
            return False
        return present.issuperset(now) or (
            names is not None and names.isdisjoint(now.keys() - present)
        )

    return Guard(partial(vars, value), matches)


def _matcher(then: Any) -> Callable[[Any], bool]:
    """A test for the same value. It keeps no tensor or model alive."""
    kind = type(then)
    if kind is tuple and is_constant(then):
        return lambda now: (
            now is then
            or (type(now) is tuple and len(now) == len(then) and all(map(operator.is_, now, then)))
            or (type(now) is tuple and key_of(now) == key_of(then))
        )
    if kind is tuple and len(then) <= 2 * MAX_ITEMS:
        tests = [_matcher(item) for item in then]
        return lambda now: (
            type(now) is tuple and len(now) == len(tests) and all(map(operator.call, tests, now))
        )
    if is_constant(then):
        return lambda now: now is then or (type(now) is kind and key_of(now) == key_of(then))
    try:
        reference = weakref.ref(then)
    except TypeError:
        return partial(operator.is_, then)
    return lambda now: now is not None and now is reference()


def is_constant(value: Any) -> bool:
    kind = type(value)
    if kind is tuple:
        return all(map(is_constant, value))
    return kind in SCALARS or issubclass(kind, np.number)


def items_of(base: Any, container: Any) -> tuple[Any, ...]:
    """A dict's values follow its keys. A subclass's own methods are not called."""
    values = base.values(container) if issubclass(base, dict) else ()
    return (*base.__iter__(container), *values)


def content_of(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND


def slot_of(slot: Any, value: object) -> object:
    try:
        return slot.__get__(value)
    except AttributeError:
        return UNBOUND
