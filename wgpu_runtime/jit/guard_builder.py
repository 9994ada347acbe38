"""Finds the Python state that a trace can reach, and makes the guards for it.

Before each piece of code runs in a trace, the state that it can reach is recorded: its globals and
closure, the items of containers, and the attributes that any code so far has named. Whatever
differs when the trace ends is a side effect. The rest becomes guards.
"""

import enum
import functools
import gc
import operator
import os
import pickle
import random
import re
import sys
import threading
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from wgpu_runtime.dtypes import as_bytes
from wgpu_runtime.jit.guards import (
    MAX_BYTES,
    MAX_ITEMS,
    SCALARS,
    UNBOUND,
    Guard,
    content_of,
    is_constant,
    items_of,
    layout_guard,
    slot_of,
)
from wgpu_runtime.jit.observing import CodeOrigin, builtin_name, names_in, observe, origin_of

#: An object with attributes counts as so many items.
_OBJECT_ITEMS = 4
#: A larger table in a library's globals is taken to be constant.
_MAX_LIBRARY_SIZE = 256

#: Functions whose results come from outside the thread.
_IMPURE = re.compile(
    r"time\.(\w*time|monotonic|perf_counter)(_ns)?|date(time)?\.(now|utcnow|today)|numpy\.fromfile"
    r"|(posix|nt)\.(urandom|getrandom|times|read|listdir|scandir)|_?io\.open|builtins\.input"
    r"|threading\.Thread\.start|concurrent\..*\.submit|(subprocess\.Popen|socket\.socket)\.__init__"
)

#: These find globals and modules by computed names.
_LOOKUPS = {"globals", "import_module", "__import__"}
_MAX_LABEL = 100

_NO_ATTRIBUTES: Mapping[str, Any] = {}
_CONTAINERS = (OrderedDict, dict, list, tuple, set, frozenset, deque)
_RANDOM = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_VIEWS = (slice, MappingView, types.MappingProxyType)
_IMMUTABLE_TYPE = 1 << 8  # The flag of a class that is written in C.


_FAILED = Guard(object, lambda _: False)


class _Owner(enum.IntEnum):
    """Whose state it is. A change during the trace is a side effect only in the user's.

    Elsewhere it is likely a cache. Its guard then fails, and the next call traces again.
    """

    USER = 0
    LIBRARY_OBJECT = 1
    #: No warning names these, even if they cannot be watched.
    LIBRARY_GLOBALS = 2


class _Place(NamedTuple):
    #: How a warning names it: `net.layers[0].scale`.
    label: str
    owner: _Owner = _Owner.USER

    def then(self, suffix: str) -> "_Place":
        return _Place(self.label + suffix, self.owner)


@dataclass
class _Holder:
    """An object, class or module, whose attributes are watched once some code names them."""

    value: Any
    place: _Place
    origin: CodeOrigin
    #: The attributes that it had when it was found, and those that are not yet watched.
    names: frozenset[str]
    unwatched: set[str]
    slots: dict[str, Any]

    def place_of(self, name: str) -> _Place:
        owner, kind, is_private = self.place.owner, type(self.value), str(name).startswith("_")
        if is_private and issubclass(kind, enum.EnumType):
            owner = _Owner.LIBRARY_GLOBALS
        elif self.origin is not CodeOrigin.USER and (is_private or kind is types.ModuleType):
            owner = max(owner, _Owner.LIBRARY_OBJECT)
        return _Place(f"{self.place.label[-_MAX_LABEL:]}.{name}", owner)


class GuardBuilder:
    """Runs one trace. `roots` are the function and those arguments that are not tensors."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.guards: list[Guard] = []
        #: For the warning: what the trace changed or called, and what no guard covers.
        self.effects: list[str] = []
        self.unwatched: list[str] = []
        self._watches: list[tuple[_Place, Guard]] = []
        self._pending = deque((root, _Place("")) for root in roots)
        self._seen: dict[tuple[int, _Owner], object] = {}
        self._holders: list[_Holder] = []
        self._attributes = {"__wrapped__"}
        self._reflects = False
        self._items_left, self._bytes_left = MAX_ITEMS, MAX_BYTES
        self._namespaces: set[int] = set()
        self._frames: set[tuple[int, int]] = set()
        self._globals: set[tuple[int, str]] = set()
        self._ran: dict[int, types.CodeType] = {}
        #: By the id of their code. A function's closure counts only once that code has run.
        self._functions: dict[int, list[types.FunctionType]] = {}
        #: Imports and memoized functions, which hold more after the trace than before it.
        self._late: list[Callable[[GuardBuilder], None]] = []
        self._generators = [
            ("np.random", Guard.of(lambda: pickle.dumps(np.random.get_state(legacy=False)))),
            ("random", Guard.of(random.getstate)),
        ]

    def run(self, call: Callable[[], Any]) -> Any:
        self._explore()
        result, was_observed = observe(call, self._enter, self._called, self._namespaces)
        if not was_observed:
            self.guards.append(_FAILED)
        for find in self._late.copy():
            find(self)
        self._explore()
        for holder in self._holders:
            self._watch_missing(holder)
        self._explore()
        self.effects += [f"draws from {name}" for name, x in self._generators if not x.holds()]
        for place, guard in self._watches:
            if place.owner is not _Owner.USER or guard.holds():
                self.guards.append(guard)
            else:
                self.effects.append(f"changes {place.label}")
        return result

    def _called(self, name: str) -> None:
        if _IMPURE.fullmatch(name):
            self.effects.append(f"calls {name}")

    def _enter(self, frame: types.FrameType, origin: CodeOrigin) -> None:
        code, namespace = frame.f_code, frame.f_globals
        if (id(code), id(namespace)) in self._frames:
            return
        self._frames.add((id(code), id(namespace)))
        self._ran[id(code)] = code
        names = names_in(code)
        self._attributes |= names.attributes
        # These two reflect a great deal, but not on their callers' state.
        if not str(namespace.get("__name__")).startswith(("numpy", "functools")):
            self._reflects |= names.reflects
        if "environ" in names.attributes | names.globals:
            self._pending.append((os.environ, _Place("os.environ")))
        if origin is not CodeOrigin.STANDARD:
            self._namespaces.add(id(namespace))
            owner = _Owner.USER if origin is CodeOrigin.USER else _Owner.LIBRARY_GLOBALS
            for name in sorted(names.globals):
                if (id(namespace), name) not in self._globals:
                    self._globals.add((id(namespace), name))
                    self._watch(partial(namespace.get, name, UNBOUND), _Place(name, owner))
            for name in _LOOKUPS & (names.globals | names.attributes):
                self._give_up(_Place(f"{name}()", owner))
            if "sys" in names.globals and "modules" in names.attributes:
                self._give_up(_Place("sys.modules", owner))
            for name in names.imports:
                place = _Place(name, owner)
                self._now_and_later(GuardBuilder._import, place, namespace.get("__package__"))
        for function in self._functions.pop(id(code), ()):
            self._visit_function(function)
        self._watch_attributes(*self._holders)
        self._explore()

    def _now_and_later(self, find: Callable[..., None], *arguments: Any) -> None:
        find(self, *arguments)
        self._late.append(lambda builder: find(builder, *arguments))

    def _import(self, place: _Place, package: str | None) -> None:
        """The modules that an import statement may mean, be it absolute or relative."""
        parents = package.split(".") if package else []
        for depth in range(len(parents) + 1):
            for name in (place.label, place.label.partition(".")[0]):
                full = ".".join([*parents[:depth], name]).strip(".")
                self._pending.append((sys.modules.get(full), place._replace(label=full)))

    def _watch(self, read: Callable[[], Any], place: _Place) -> None:
        self._watches.append((place, Guard.of(read)))
        self._pending.append((read(), place))

    def _give_up(self, place: _Place) -> None:
        if place.owner is not _Owner.LIBRARY_GLOBALS:
            self.unwatched.append(place.label)

    def _explore(self) -> None:
        """Follow values and named attributes until there is nothing new."""
        while self._pending:
            value, place = self._pending.popleft()
            if type(value) not in SCALARS and (id(value), place.owner) not in self._seen:
                self._seen[id(value), place.owner] = value
                self._visit(value, place)

    def _visit(self, value: Any, place: _Place) -> None:
        kind = type(value)  # `isinstance` would run a proxy's code.
        if issubclass(kind, types.ModuleType):
            origin = origin_of(vars(value).get("__name__"))
            if origin in (CodeOrigin.USER, CodeOrigin.INSTALLED):
                self._hold(value, place, origin)
            return
        if issubclass(kind, type):
            origin = origin_of(getattr(value, "__module__", None))
            if origin is not CodeOrigin.IGNORED and not value.__flags__ & _IMMUTABLE_TYPE:
                place = place._replace(label=value.__name__)
                self._hold(value, place, origin)
                self._pending += [(base, place) for base in (*value.__bases__, kind)]
            return
        is_function = kind is types.FunctionType
        origin = origin_of(value.__globals__.get("__name__") if is_function else kind.__module__)
        if origin is CodeOrigin.IGNORED:
            # Tensors have their own guards, a generator's state is an input, and models are fixed.
            self._pending.append((_attributes_of(value).get("__wrapped__"), place))
            return
        if not place.label and (origin is CodeOrigin.USER or not callable(value)):
            place = _Place((value if is_function else kind).__name__)
        if origin is CodeOrigin.USER:
            place = _Place(place.label)
        if origin is not CodeOrigin.STANDARD or not hashes_by_value(kind):
            self._hold(value, place, origin)
            self._pending.append((kind, place))
        if is_function:
            self._visit_function(value)
        elif issubclass(kind, _RANDOM):
            if not issubclass(kind, random.SystemRandom):  # That has no state: it calls urandom.
                state = getattr(value, "getstate", partial(pickle.dumps, value))
                self._generators.append((place.label, Guard.of(state)))
        elif base := next((x for x in _CONTAINERS if issubclass(kind, x)), None):
            self._visit_container(value, base, place)
        elif any(map(_is_native, kind.__mro__)):
            self._visit_native(value, place)

    def _visit_function(self, function: types.FunctionType) -> None:
        origin = origin_of(function.__globals__.get("__name__"))
        if origin is not CodeOrigin.STANDARD:
            self._namespaces.add(id(function.__globals__))
        if id(function.__code__) not in self._ran:
            self._functions.setdefault(id(function.__code__), []).append(function)
            return
        owner = _Owner.USER if origin is CodeOrigin.USER else _Owner.LIBRARY_GLOBALS
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                place = _Place(f"{function.__name__}.{name}", owner)
                self._watch(partial(getattr, function, name), place)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self._watch(partial(content_of, cell), _Place(name, owner))

    def _visit_container(self, value: Any, base: Any, place: _Place) -> None:
        size, is_dict = base.__len__(value), issubclass(base, dict)
        is_frozen = base in (tuple, frozenset)
        if is_frozen and all(map(is_constant, base.__iter__(value))):
            return
        if place.owner is _Owner.LIBRARY_GLOBALS and (is_dict or size > _MAX_LIBRARY_SIZE):
            if size <= _MAX_LIBRARY_SIZE:  # Caches grow, so only today's entries count.
                for key in list(base.__iter__(value)):
                    self._watch(partial(dict.get, value, key, UNBOUND), place)
            return
        if size > self._items_left:
            return self._give_up(place)
        self._items_left -= size
        if not is_frozen:
            self._watches.append((place, Guard.of(partial(items_of, base, value))))
        items = items_of(base, value)
        keys = [*items[:size]] * 2 if is_dict else range(size)
        for key, item in zip(keys, items, strict=False):
            if type(item) not in SCALARS:
                label = f"[{key!r}]" if type(key) in SCALARS else "[...]"
                self._pending.append((item, place.then(label)))

    def _visit_native(self, value: Any, place: _Place) -> None:
        """An object that keeps state outside its attributes."""
        kind = type(value)
        if issubclass(kind, np.generic) and kind is not np.void:
            return
        if issubclass(kind, weakref.ref):
            self._watch(value, place)
        elif kind is ContextVar:
            self._watch(partial(value.get, UNBOUND), place)
        elif hasattr(kind, "cache_info"):
            self._now_and_later(GuardBuilder._visit_memo, value, place)
        elif kind in weakref.ProxyTypes or issubclass(kind, Iterator):
            self._give_up(place)
        elif hasattr(kind, "__array__") or _has_buffer(value):
            self._visit_array(value, place)
        elif callable(value) or hasattr(kind, "__get__") or issubclass(kind, _VIEWS):
            # A method, partial, property or view is the sum of what it refers to.
            if kind in (operator.attrgetter, operator.methodcaller):
                self._reflects = True
                self._watch_attributes(*self._holders)
            if kind is partial and type(value.func) is types.BuiltinFunctionType:
                self._called(builtin_name(value.func))  # Calls from C are not reported.
            if kind is not np.ufunc and not hasattr(kind, "__globals__"):  # Nor Cython's functions.
                self._pending += [(part, place) for part in gc.get_referents(value)]
        elif not hashes_by_value(kind):
            self._give_up(place)

    def _visit_memo(self, function: object, place: _Place) -> None:
        """The results that `functools.cache` keeps are shared, and so may be changed."""
        place = place._replace(owner=_Owner.LIBRARY_GLOBALS)
        for part in gc.get_referents(function):
            if type(part) is dict:  # Even if it was seen: it may have grown.
                self._visit_container(part, dict, place)
            else:
                self._pending.append((part, place))

    def _visit_array(self, value: Any, place: _Place) -> None:
        try:
            array = np.asarray(value)
        except Exception:  # It is on another device, say.
            return self._give_up(place)
        limit = _MAX_LIBRARY_SIZE if place.owner is _Owner.LIBRARY_GLOBALS else self._bytes_left
        if array.nbytes > limit:
            if not _is_read_only(array):
                self._give_up(place)
        elif array.dtype.hasobject:
            self._watch(lambda: tuple(np.asarray(value).flat), place)
        else:
            self._bytes_left -= array.nbytes
            spec, copy = (array.dtype, array.shape), bytearray(as_bytes(array).data)
            guard = Guard(
                partial(np.asarray, value),
                lambda now: (now.dtype, now.shape) == spec and copy == as_bytes(now).data,
            )
            self._watches.append((place, guard))

    def _hold(self, value: Any, place: _Place, origin: CodeOrigin) -> None:
        slots = {
            name: slot
            for base in type(value).__mro__
            if "__slots__" in vars(base)
            for name, slot in vars(base).items()
            if type(slot) is types.MemberDescriptorType
        }
        attributes = _attributes_of(value)
        if not slots and attributes is _NO_ATTRIBUTES:
            return
        if self._items_left < _OBJECT_ITEMS:
            return self._give_up(place)
        self._items_left -= _OBJECT_ITEMS
        names = frozenset((*attributes, *slots))
        self._holders.append(holder := _Holder(value, place, origin, names, set(names), slots))
        if issubclass(type(value), type):  # Operators call these without naming them.
            for name, method in list(attributes.items()):
                if name.startswith("__") and (callable(method) or type(method) is classmethod):
                    self._watch_attribute(holder, name)
        self._watch_attributes(holder)

    def _watch_attributes(self, *holders: _Holder) -> None:
        for holder in holders:
            names = holder.unwatched & self._attributes
            if self._is_reflected(holder):
                names |= {name for name in holder.unwatched if not str(name).startswith("__")}
            for name in sorted(names, key=str):
                self._watch_attribute(holder, name)

    def _is_reflected(self, holder: _Holder) -> bool:
        """Whether any of its attributes may be read, named or not."""
        if issubclass(type(holder.value), types.ModuleType | type):
            return self._reflects and holder.origin is CodeOrigin.USER
        return self._reflects and holder.place.owner is not _Owner.LIBRARY_GLOBALS

    def _watch_attribute(self, holder: _Holder, name: str) -> None:
        holder.unwatched.discard(name)
        place = holder.place_of(name)
        if name in holder.slots:
            self._watch(partial(slot_of, holder.slots[name], holder.value), place)
        else:
            self._watch(partial(_attributes_of(holder.value).get, name, UNBOUND), place)

    def _watch_missing(self, holder: _Holder) -> None:
        """An attribute that is set later may hide its class's, or answer a `hasattr`."""
        value, attributes = holder.value, _attributes_of(holder.value)
        if attributes is _NO_ATTRIBUTES:
            return
        is_reflected = self._is_reflected(holder)
        for name in attributes.keys() - holder.names:
            if is_reflected or name in self._attributes:
                is_cache = isinstance(getattr(type(value), name, None), functools.cached_property)
                if is_cache or type(attributes[name]) is types.ModuleType or name[:2] == "__":
                    self._watch_attribute(holder, name)
                else:
                    self._watches.append((holder.place_of(name), _FAILED))
        if holder.place.owner is not _Owner.LIBRARY_GLOBALS:
            self.guards.append(layout_guard(value, None if is_reflected else self._attributes))


def _attributes_of(value: object) -> Mapping[str, Any]:
    kind = type(value)
    has_dict = kind.__dictoffset__ or issubclass(kind, threading.local)
    return vars(value) if has_dict else _NO_ATTRIBUTES


def hashes_by_value(kind: Any) -> bool:
    """By convention such objects, as dates and paths, do not change."""
    return kind.__hash__ not in (None, object.__hash__)


def _is_native(kind: type) -> bool:
    """Whether it is written in C and may keep state other than attributes."""
    if kind in (object, types.SimpleNamespace) or kind.__module__ in ("_thread", "_abc"):
        return False
    constructor = vars(kind).get("__new__")
    return bool(kind.__flags__ & _IMMUTABLE_TYPE) or type(constructor) is types.BuiltinFunctionType


def _has_buffer(value: Any) -> bool:
    with suppress(TypeError, ValueError), memoryview(value):
        return True
    return False


def _is_read_only(array: Any) -> bool:
    while isinstance(array, np.ndarray) and not array.flags.writeable:
        array = array.base
    return array is None or (_has_buffer(array) and memoryview(array).readonly)
