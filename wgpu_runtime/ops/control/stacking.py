"""Cuts values into parts and joins them, wherever they are."""

from collections.abc import Sequence

import numpy as np

from wgpu_runtime.dtypes import FLOAT32, DType, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import TensorInfo, guess_shape
from wgpu_runtime.ops.context import Context
from wgpu_runtime.ops.control.runner import Runner
from wgpu_runtime.ops.elementwise.kernel import COPY_INTO, copy_into, fill
from wgpu_runtime.ops.index.movement import concat
from wgpu_runtime.ops.registry import Call
from wgpu_runtime.ops.value import Value
from wgpu_runtime.ops.view import View, normalize_axis


def part(x: Value, axis: int, start: int, count: int | None = None) -> Value:
    """Of a placed value. Without a `count`, the one entry at `start`, less the axis."""
    if x.spec is None:
        index = start if count is None else slice(start, start + count)
        return Value(x.host[(*[slice(None)] * axis, index, ...)])
    view = x.view.sliced(axis, start, 1 if count is None else count)
    kept = [each for each in range(view.ndim) if each != axis or count is not None]
    return x.viewed(view.permuted(kept))


def join(runner: Runner, parts: Sequence[Value], axis: int, new_axis: bool) -> Value:
    if not all(x.is_tensor for x in parts) or len({x.dtype for x in parts}) > 1:
        raise InputError("it joins only tensors of one type")
    shapes = [x.shape for x in parts]
    axis = normalize_axis(axis, len(shapes[0]) + new_axis)
    others = {x if new_axis else (len(x), *x[:axis], *x[axis + 1 :]) for x in shapes}
    if len(others) > 1:
        raise InputError(f"tensors of the shapes {sorted(set(shapes))} do not join on axis {axis}")
    placed = [runner.place(x) for x in parts]
    if placed[0].spec is None:
        return Value((np.stack if new_axis else np.concatenate)([x.host for x in parts], axis))
    placed = [x.viewed(x.view.unsqueezed(axis)) for x in placed] if new_axis else placed
    return runner.call(Call(concat, {"axis": axis}, is_cached=False), *placed)[0]


def _lengthen(ctx: Context, rows: View, *, length: int, zeroed: bool = False) -> View:
    out = ctx.empty((length, *rows.shape[1:]), rows.dtype)
    if zeroed:
        fill(ctx, out, 0)
    copy_into(ctx, rows, out.sliced(0, 0, rows.shape[0]))
    return out


class Stack:
    """Collects one tensor from each round of a loop, in a buffer that doubles when it is full."""

    def __init__(self, runner: Runner, info: TensorInfo, most: int, *, exact: bool) -> None:
        """There are `most` rounds if `exact`, else up to that many."""
        self._runner = runner
        self._info = info
        self._most = most
        self._exact = exact
        self._count = 0
        self._layout: tuple[Shape, DType] | None = None
        self._rows: Value | None = None
        self._on_host: list[Value] = []

    def push(self, item: Value) -> None:
        if not item.is_tensor:
            raise InputError(f"its scan output {self._info.name!r} is not a tensor")
        layout = item.shape, item.dtype
        self._layout = self._layout or layout
        for what, first, now in zip(("shape", "type"), self._layout, layout, strict=True):
            if now != first:
                raise InputError(
                    f"its scan output {self._info.name!r} changed {what} from {first} to {now} in "
                    f"round {self._count}"
                )
        item = self._runner.place(item)
        if item.spec is None:
            self._on_host.append(item)
        else:
            row, count = item.viewed(item.view.unsqueezed(0)), self._count
            rows = self._rows or part(row, 0, 0, 0)
            if count == rows.shape[0]:
                length = self._most if self._exact else min(max(2 * count, 1), self._most)
                (rows,) = self._runner.call(
                    Call(_lengthen, {"length": length}, is_cached=False), rows
                )
            self._rows = rows
            self._runner.call(COPY_INTO, row, part(rows, 0, count, 1))
        self._count += 1

    def result(self, axis: int = 0, *, reverse: bool = False) -> Value:
        if self._rows is None:
            array = np.stack([x.host for x in self._on_host]) if self._count else self._no_rows()
            array = array[::-1] if reverse else array
            return Value(np.moveaxis(array, 0, normalize_axis(axis, array.ndim)))
        view = self._rows.view.sliced(0, 0, self._count)
        view = view.sliced(0, self._count - 1, self._count, -1) if reverse else view
        order = list(range(1, view.ndim))
        order.insert(normalize_axis(axis, view.ndim), 0)
        return self._rows.viewed(view.permuted(order))

    def _no_rows(self) -> np.ndarray:
        """With no round to show it, the shape is what the model says, with 0 where it is open."""
        dtype = FLOAT32 if self._info.dtype is None else self._info.dtype
        return np.empty((0, *(guess_shape(self._info, 0) or ())), dtype)


def pad_rows(runner: Runner, x: Value, length: int, like: Value) -> Value:
    """`length` rows like those of `like`: first those of `x`, then zeros."""
    like = runner.place(like)
    if like.spec is None:
        array = np.full((length, *like.shape[1:]), "" if like.dtype.kind == "O" else 0, like.dtype)
        if x.shape[0]:
            array[: x.shape[0]] = x.host
        return Value(array)
    rows = x if x.spec else part(like, 0, 0, 0)
    return runner.call(Call(_lengthen, {"length": length, "zeroed": True}, is_cached=False), rows)[
        0
    ]
