"""If, Loop and Scan."""

import sys
from collections.abc import Sequence

import numpy as np

from wgpu_runtime.dtypes import BOOL, INT64
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import TensorInfo, guess_shape
from wgpu_runtime.ops.control.runner import Body, Runner, control
from wgpu_runtime.ops.control.stacking import Stack, join, pad_rows, part
from wgpu_runtime.ops.elementwise.kernel import copy
from wgpu_runtime.ops.registry import Call
from wgpu_runtime.ops.value import Value
from wgpu_runtime.ops.view import normalize_axis

_COPY = Call(copy)


@control("If", host=[0])
def branch(
    runner: Runner, condition: Value, *, then_branch: Body, else_branch: Body
) -> list[Value]:
    return then_branch() if runner.scalar(condition, "condition") else else_branch()


@control("Loop", host=[0, 1])
def loop(
    runner: Runner,
    trips: Value | None = None,
    condition: Value | None = None,
    *initial: Value,
    body: Body,
) -> list[Value]:
    most = sys.maxsize if trips is None else runner.scalar(trips, "trip count")
    goes_on = condition is None or runner.scalar(condition, "condition")
    state, count = list(initial), len(initial)
    stacks = [Stack(runner, info, most, exact=False) for info in body.outputs[1 + count :]]
    number_shape, condition_shape = (guess_shape(info, 1) or () for info in body.inputs[:2])
    true = Value(np.ones(condition_shape, BOOL))
    for number in range(most if goes_on else 0):
        _check_types(body.inputs[2:], state)
        verdict, *state = body(Value(np.full(number_shape, number, INT64)), true, *state)
        for stack in reversed(stacks):
            stack.push(state.pop())
        if number + 1 < most and not runner.scalar(verdict, "condition"):
            break
    return [*state, *(stack.result() for stack in stacks)]


@control("Scan")
def scan(
    runner: Runner,
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    state, scanned = inputs[:-num_scan_inputs], [runner.place(x) for x in inputs[-num_scan_inputs:]]
    if runner.layer.opset < 9:
        return _scan_batches(runner, body, state[0], state[1:], scanned, directions)
    pairs = zip(_one_each(scan_input_axes, scanned), scanned, strict=True)
    axes = [normalize_axis(axis, len(x.shape)) for axis, x in pairs]
    final, stacks = _scan(runner, body, state, scanned, axes, scan_input_directions)
    layouts = _one_each(scan_output_axes, stacks), _one_each(scan_output_directions, stacks)
    triples = zip(stacks, *layouts, strict=True)
    return final + [stack.result(axis, reverse=bool(way)) for stack, axis, way in triples]


def _check_types(declared: Sequence[TensorInfo], given: Sequence[Value]) -> None:
    """A body is compiled for the types of its first round."""
    for info, value in zip(declared, given, strict=False):
        if info.dtype is not None and value.is_tensor and value.dtype != info.dtype:
            raise InputError(f"its body takes {info.dtype} for {info.name!r}, not {value.dtype}")


def _one_each(given: Sequence[int], things: Sequence[object]) -> Sequence[int]:
    if given and len(given) != len(things):
        raise InputError(f"the axes or directions {list(given)} must have {len(things)} entries")
    return given or [0] * len(things)


def _scan(
    runner: Runner,
    body: Body,
    initial: Sequence[Value],
    scanned: Sequence[Value],
    axes: Sequence[int],
    directions: Sequence[int],
) -> tuple[list[Value], list[Stack]]:
    length, *others = {x.shape[axis] for x, axis in zip(scanned, axes, strict=True)}
    if others:
        raise InputError(f"its scan inputs have different lengths: {sorted([length, *others])}")
    sources = list(zip(scanned, axes, _one_each(directions, scanned), strict=True))
    stacks = [Stack(runner, info, length, exact=True) for info in body.outputs[len(initial) :]]
    state = list(initial)
    for i in range(length):
        rows = [part(x, axis, length - 1 - i if way else i) for x, axis, way in sources]
        # A plan is for one offset, so a view would need a new plan in each round.
        rows = [runner.call(_COPY, x)[0] if x.spec else x for x in rows]
        _check_types(body.inputs, [*state, *rows])
        state = body(*state, *rows)
        for stack in reversed(stacks):
            stack.push(state.pop())
    return state, stacks


def _scan_batches(
    runner: Runner,
    body: Body,
    lengths: Value | None,
    initial: Sequence[Value],
    scanned: Sequence[Value],
    directions: Sequence[int],
) -> list[Value]:
    """Opset 8: everything has a batch axis first, and each row of it has a length of its own."""
    leading = {x.shape[:2] for x in scanned}
    batch, longest = (*scanned[0].shape, 0, 0)[:2]
    if leading != {(batch, longest)} or not batch or any(x.shape[:1] != (batch,) for x in initial):
        raise InputError("its inputs must share a batch axis, and the scanned ones a second axis")
    counts = [longest] * batch if lengths is None else runner.read(lengths).reshape(-1).tolist()
    if len(counts) != batch or not all(0 <= count <= longest for count in counts):
        raise InputError(f"the lengths {counts} do not suit {batch} rows of {longest}")
    initial = [runner.place(x) for x in initial]
    results = []
    for row, count in enumerate(counts):
        state = [part(x, 0, row) for x in initial]
        inputs = [part(part(x, 0, row), 0, 0, count) for x in scanned]
        final, stacks = _scan(runner, body, state, inputs, [0] * len(inputs), directions)
        results.append(final + [stack.result() for stack in stacks])
    columns = [list(column) for column in zip(*results, strict=True)]
    for column in columns[len(initial) :]:
        like = column[counts.index(max(counts))]
        column[:] = [pad_rows(runner, x, longest, like) for x in column]
    return [join(runner, column, 0, new_axis=True) for column in columns]
