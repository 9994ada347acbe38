"""Sequences and optionals. The list is on the host, and its tensors stay where they are."""

import itertools
from typing import Any

import numpy as np

from wgpu_runtime.dtypes import INT64
from wgpu_runtime.errors import InputError
from wgpu_runtime.ops.control.runner import Body, Runner, control
from wgpu_runtime.ops.control.stacking import join, part
from wgpu_runtime.ops.value import Value
from wgpu_runtime.ops.view import normalize_axis


def _items(sequence: Value) -> tuple[Value, ...]:
    if sequence.items is not None:
        return sequence.items
    if not isinstance(sequence.host, list):
        raise InputError("it takes a sequence, and was given something else")
    return tuple(map(Value, sequence.host))


def _sequence(*items: Value) -> Value:
    return Value(items=items)


def _check_alike(*items: Value) -> None:
    if not all(item.is_tensor for item in items) or len({item.dtype for item in items}) > 1:
        raise InputError("a sequence holds tensors of one type")


def _position(runner: Runner, position: Value, length: int, last: int) -> int:
    index = runner.scalar(position, "position")
    if not -length <= index <= last:
        raise InputError(f"the position {index} is out of range for a sequence of {length}")
    return index + length if index < 0 else index


@control("SequenceEmpty")
def sequence_empty(runner: Runner, *, dtype: int = 0) -> Value:
    return _sequence()


@control("SequenceConstruct")
def sequence_construct(runner: Runner, *tensors: Value) -> Value:
    _check_alike(*tensors)
    return _sequence(*tensors)


@control("SequenceInsert", host=[2])
def sequence_insert(
    runner: Runner, sequence: Value, tensor: Value, position: Value | None = None
) -> Value:
    items = _items(sequence)
    _check_alike(tensor, *items[:1])
    at = len(items) if position is None else _position(runner, position, len(items), len(items))
    return _sequence(*items[:at], tensor, *items[at:])


@control("SequenceErase", host=[1])
def sequence_erase(runner: Runner, sequence: Value, position: Value | None = None) -> Value:
    items = _items(sequence)
    at = _position(runner, position or Value(np.array(-1)), len(items), len(items) - 1)
    return _sequence(*items[:at], *items[at + 1 :])


@control("SequenceAt", host=[1])
def sequence_at(runner: Runner, sequence: Value, position: Value) -> Value:
    items = _items(sequence)
    return items[_position(runner, position, len(items), len(items) - 1)]


@control("SequenceLength", static=True)
def sequence_length(runner: Runner, sequence: Value) -> Value:
    return Value(np.array(len(_items(sequence)), INT64))


@control("SplitToSequence", host=[1])
def split_to_sequence(
    runner: Runner, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> Value:
    axis = normalize_axis(axis, len(x.shape))
    x, dim = runner.place(x), x.shape[axis]
    if split is None:
        return _sequence(*(part(x, axis, i, 1 if keepdims else None) for i in range(dim)))
    given = runner.read(split)
    sizes = given.reshape(-1).tolist()
    if given.ndim == 0 and (each := sizes[0]) > 0:
        sizes = [min(each, dim - start) for start in range(0, dim, each)]
    if sum(sizes) != dim or min(sizes, default=0) < 0:
        raise InputError(f"a length of {dim} cannot be split by {given.tolist()}")
    spans = zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
    return _sequence(*(part(x, axis, start, size) for start, size in spans))


@control("ConcatFromSequence")
def concat_from_sequence(runner: Runner, sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    if not (items := _items(sequence)):
        raise InputError("the sequence is empty, so the result has no shape")
    return join(runner, items, axis, bool(new_axis))


@control("SequenceMap")
def sequence_map(runner: Runner, first: Value, *others: Value, body: Body) -> list[Value]:
    items = _items(first)
    columns = [(runner.place(x),) * len(items) if x.is_tensor else _items(x) for x in others]
    if any(len(column) != len(items) for column in columns):
        lengths = [len(column) for column in (items, *columns)]
        raise InputError(f"its sequences must have one length, and have {lengths}")
    rows = [body(*arguments) for arguments in zip(items, *columns, strict=True)]
    return [_sequence(*(row[index] for row in rows)) for index in range(len(body.outputs))]


def _has_element(optional: Value | None) -> bool:
    return optional is not None and not (optional.on_host and optional.host is None)


@control("Optional")
def optional(runner: Runner, element: Value | None = None, *, type: Any = None) -> Value:
    return element or Value(None)


@control("OptionalHasElement", static=True)
def optional_has_element(runner: Runner, optional: Value | None = None) -> Value:
    return Value(np.array(_has_element(optional)))


@control("OptionalGetElement")
def optional_get_element(runner: Runner, optional: Value) -> Value:
    if not _has_element(optional):
        raise InputError("the optional is empty")
    return optional


@control("Identity")
def identity(runner: Runner, value: Value) -> Value:
    """Of a sequence or an optional."""
    return value
