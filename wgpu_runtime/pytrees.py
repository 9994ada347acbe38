"""Pytrees, which are nested lists, tuples and dicts, and the cache keys of any values."""

import dataclasses
import enum
import hashlib
import struct
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

#: The dict keys, field names and indices that lead to a leaf.
Path = tuple[Any, ...]

#: The key of a larger array holds a digest in place of a copy.
_MAX_COPIED_BYTES = 1 << 16
#: `override` is asked about a longer list, which may be data that it would rather refuse.
_MAX_UNASKED_ITEMS = 16


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same containers, with `function(leaf)` for each leaf."""
    return _map_with_path(lambda _, leaf: function(leaf), tree, ())


def _map_with_path(function: Callable[[Path, Any], Any], tree: Any, path: Path) -> Any:
    """Subclasses, named tuples apart, are leaves: there is no general way to rebuild one."""
    kind = type(tree)
    if kind is dict or kind is OrderedDict:
        return kind([(k, _map_with_path(function, x, (*path, k))) for k, x in tree.items()])
    if kind is list or kind is tuple:
        return kind([_map_with_path(function, x, (*path, k)) for k, x in enumerate(tree)])
    if isinstance(tree, tuple) and hasattr(kind, "_fields"):
        fields = zip(kind._fields, tree, strict=True)
        return kind._make([_map_with_path(function, x, (*path, k)) for k, x in fields])
    return function(path, tree)


@dataclasses.dataclass(frozen=True, slots=True)
class _Placeholder:
    index: int


class Flat(NamedTuple):
    #: The same containers, with a placeholder for each of `leaves`.
    treedef: Any
    leaves: list[Any]
    paths: list[Path]
    #: The leaves that were not selected. They stay in `treedef`.
    static: list[Any]


def flatten(tree: Any, select: Callable[[Any], bool] = lambda _: True) -> Flat:
    """Take the leaves that `select` accepts out of a tree."""
    leaves: list[Any] = []
    paths, static = [], []

    def take(path: Path, leaf: Any) -> Any:
        if not select(leaf):
            static.append(leaf)
            return leaf
        paths.append(path)
        leaves.append(leaf)
        return _Placeholder(len(leaves) - 1)

    return Flat(_map_with_path(take, tree, ()), leaves, paths, static)


def unflatten(treedef: Any, leaves: Sequence[Any]) -> Any:
    """The inverse of `flatten`, with these leaves."""
    return _map_with_path(
        lambda _, x: leaves[x.index] if type(x) is _Placeholder else x, treedef, ()
    )


def key_of(value: Any, override: Callable[[Any], Hashable | None] | None = None) -> Hashable:
    """A hashable snapshot that is equal only for interchangeable values.

    It is stricter than `==`: 1 is not 1.0 or True, and 0.0 is not -0.0. Containers, dataclasses
    and arrays count by content, and anything else by identity. `override` is asked first about
    all but the built-in scalars, dicts and short sequences, and returns a key of its own or None.
    """
    kind: Any = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is np.ndarray and not override:
        return kind, value.dtype, value.shape, _content(value)
    if (kind is tuple or kind is list) and not (override and len(value) > _MAX_UNASKED_ITEMS):
        return kind, *[x if type(x) is int else key_of(x, override) for x in value]
    if kind is float:
        return kind, struct.pack("d", value)
    if kind is bool or kind is bytes:
        return kind, value
    if kind is _Placeholder:
        return kind, value.index
    if override and kind is not dict and (key := override(value)) is not None:
        return key_of, key
    if isinstance(value, dict):
        return kind, *[(key_of(k, override), key_of(x, override)) for k, x in value.items()]
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, _content(value)
    if isinstance(value, enum.Enum | np.dtype):
        return kind, value
    if isinstance(value, float | complex):
        return kind, struct.pack("dd", value.real, value.imag)
    if isinstance(value, tuple | list | set | frozenset):
        return kind, *[key_of(x, override) for x in value]
    if kind is slice or kind is range:
        return kind, key_of((value.start, value.stop, value.step), override)
    if hasattr(kind, "__dataclass_fields__"):
        fields = dataclasses.fields(kind)
        return kind, *[key_of(getattr(value, field.name, None), override) for field in fields]
    return Identity(value)


def _content(array: Any) -> Hashable:
    if array.dtype.hasobject:
        return key_of(array.tolist())
    data = array.tobytes()
    return data if len(data) <= _MAX_COPIED_BYTES else hashlib.sha256(data).digest()


class Identity:
    """A key that is equal for the very same object. It keeps that alive, so its id stays unique."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)
