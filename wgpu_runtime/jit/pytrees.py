"""Takes the tensors out of a call's arguments or result, and puts them back."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from wgpu_runtime.arrays.primitives import Operand, as_operand
from wgpu_runtime.errors import InputError
from wgpu_runtime.runtime.signatures import frozen


@dataclasses.dataclass(frozen=True)
class _Hole:
    position: int


class Parts(NamedTuple):
    #: The same lists, tuples and dicts, with a hole for each tensor or array.
    outline: Any
    names: list[str]
    operands: list[Operand]
    #: All else that was in them.
    others: list[Any]


def _mapped(value: Any, function: Callable[[str, Any], Any], name: str) -> Any:
    if type(value) in (dict, OrderedDict):
        prefix = f"{name}_" if name else ""
        return type(value)((k, _mapped(x, function, f"{prefix}{k}")) for k, x in value.items())
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        keys = getattr(value, "_fields", range(len(value)))
        items = (
            _mapped(x, function, f"{name or 'output'}_{key}")
            for key, x in zip(keys, value, strict=True)
        )
        return getattr(value, "_make", type(value))(items)
    return function(name or "output", value)


def split(value: Any) -> Parts:
    parts = Parts(None, [], [], [])

    def take(name: str, item: Any) -> Any:
        if not any(hasattr(type(item), method) for method in ("__array__", "__dlpack__")):
            parts.others.append(item)
            return item
        operand = as_operand(item)
        if isinstance(item, np.ndarray) and not item.dtype.isnative:
            assert isinstance(operand, np.ndarray)
            operand.flags.writeable = False  # It is a copy, where a write would be lost.
        parts.names.append(name)
        parts.operands.append(operand)
        return _Hole(len(parts.operands) - 1)

    return parts._replace(outline=_mapped(value, take, ""))


def join(outline: Any, tensors: list[Any]) -> Any:
    return _mapped(outline, lambda _, x: tensors[x.position] if isinstance(x, _Hole) else x, "")


def key_of(outline: Any) -> object:
    """Tells 1 from 1.0 and True, and 0.0 from -0.0, which compare equal."""
    if isinstance(outline, dict):
        return dict, *((key_of(key), key_of(item)) for key, item in outline.items())
    if isinstance(outline, list | tuple):
        return type(outline), *map(key_of, outline)
    if isinstance(outline, slice):
        return slice, repr(outline)
    if isinstance(outline, float) or dataclasses.is_dataclass(type(outline)):
        return frozen(outline)
    if not isinstance(outline, Hashable):
        raise InputError(
            f"A compiled function cannot take a {type(outline).__name__}, since it could not tell "
            "when that changes. Pass tensors, arrays, numbers and strings, alone or in lists and "
            "dicts."
        )
    return type(outline), outline
