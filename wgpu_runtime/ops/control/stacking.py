"""Cuts values into parts and joins them, wherever they are."""

from collections.abc import Sequence

import numpy as np

from wgpu_runtime.dtypes import FLOAT32, DType, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph.layer import TensorInfo
from wgpu_runtime.ops.control.runner import Runner, Value
from wgpu_runtime.ops.elementwise.kernel import copy_into, fill
from wgpu_runtime.ops.index.movement import concat
from wgpu_runtime.ops.view import normalize_axis


def part(runner: Runner, x: Value, axis: int, start: int, count: int | None = None) -> Value:
    """Of a placed value. Without a `count`, the one entry at `start`, less the axis."""
    if x.view is None:
        index = start if count is None else slice(start, start + count)
        return Value(x.host[(*[slice(None)] * axis, index, ...)])
    view = x.view.sliced(axis, start, 1 if count is None else count)
    kept = [each for each in range(view.ndim) if each != axis or count is not None]
    return runner.hold(view.permuted(kept))


def join(runner: Runner, parts: Sequence[Value], axis: int, new_axis: bool) -> Value:
    if not all(x.is_tensor for x in parts) or len({x.dtype for x in parts}) > 1:
        raise InputError("it joins only tensors of one type")
    shapes = [x.shape for x in parts]
    axis = normalize_axis(axis, len(shapes[0]) + new_axis)
    others = {x if new_axis else (len(x), *x[:axis], *x[axis + 1 :]) for x in shapes}
    if len(others) > 1:
        raise InputError(f"tensors of the shapes {sorted(set(shapes))} do not join on axis {axis}")
    views = [view for x in parts if (view := runner.place(x).view)]
    if not views:
        return Value((np.stack if new_axis else np.concatenate)([x.host for x in parts], axis))
    views = [view.unsqueezed(axis) for view in views] if new_axis else views
    return runner.hold(concat(runner.ctx, *views, axis=axis))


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
        view = self._runner.place(item).view
        if view is None:
            self._on_host.append(item)
        else:
            if self._rows is None or self._count == self._rows.shape[0]:
                self._grow(*self._layout)
            assert self._rows is not None and self._rows.view is not None
            row = self._rows.view.sliced(0, self._count, 1)
            copy_into(self._runner.ctx, view.unsqueezed(0), row)
        self._count += 1

    def _grow(self, shape: Shape, dtype: DType) -> None:
        ctx = self._runner.ctx
        capacity = self._most if self._exact else min(max(2 * self._count, 1), self._most)
        rows = ctx.empty((capacity, *shape), dtype)
        if self._rows is not None and self._rows.view is not None:
            copy_into(ctx, self._rows.view, rows.sliced(0, 0, self._count))
        self._rows = self._runner.hold(rows)

    def result(self, axis: int = 0, *, reverse: bool = False) -> Value:
        if self._rows is None or self._rows.view is None:
            array = np.stack([x.host for x in self._on_host]) if self._count else self._no_rows()
            array = array[::-1] if reverse else array
            return Value(np.moveaxis(array, 0, normalize_axis(axis, array.ndim)))
        view = self._rows.view.sliced(0, 0, self._count)
        view = view.sliced(0, self._count - 1, self._count, -1) if reverse else view
        order = list(range(1, view.ndim))
        order.insert(normalize_axis(axis, view.ndim), 0)
        return self._runner.hold(view.permuted(order))

    def _no_rows(self) -> np.ndarray:
        """With no round to show it, the shape is what the model says, with 0 where it is open."""
        dtype = FLOAT32 if self._info.dtype is None else self._info.dtype
        return np.empty((0, *(self._info._guess_shape(0) or ())), dtype)


def pad_rows(runner: Runner, x: Value, length: int, like: Value) -> Value:
    """`length` rows like those of `like`: first those of `x`, then zeros."""
    shape, view = (length, *like.shape[1:]), runner.place(like).view
    if view is None:
        array = np.full(shape, "" if like.dtype.kind == "O" else 0, like.dtype)
        if x.shape[0]:
            array[: x.shape[0]] = x.host
        return Value(array)
    out = runner.ctx.empty(shape, like.dtype)
    fill(runner.ctx, out, 0)
    if x.view is not None:
        copy_into(runner.ctx, x.view, out.sliced(0, 0, x.shape[0]))
    return runner.hold(out)
