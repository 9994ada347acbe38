"""A segment's device layers at fixed shapes, and what they need to give a part of their results."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from wgpu_runtime.compiler import Program, Segment, Step, StepInput, Use
from wgpu_runtime.dtypes import Shape
from wgpu_runtime.gpu import Target
from wgpu_runtime.limits import MAX_HOST_BYTES
from wgpu_runtime.ops import (
    CUT_RULES,
    RUN_COUNTER,
    Box,
    Demand,
    TensorSpec,
    Value,
    dense_spec,
    hull,
    is_lookup,
)
from wgpu_runtime.runtime.planner import Bindings, Planner
from wgpu_runtime.runtime.record import Signature, host_inputs
from wgpu_runtime.runtime.weights import Weights

MAX_TILES = 256
_UNLIMITED = 1 << 60


class Operation(NamedTuple):
    """A step that gives a tensor on the device, as the uncut plan has it."""

    step: Step
    signature: Signature
    #: What its operator is given, with each tensor as the model has it.
    inputs: list[Any]
    operands: dict[int, StepInput]
    outputs: list[str]
    shapes: list[Shape]
    flops: int
    dispatches: int
    #: The bytes of each of its allocations, and the last position at which that is alive.
    allocations: list[tuple[int, int]]

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def demand(self, wanted: Box) -> Demand:
        layer = self.step.layer
        demand = Demand(self.inputs, self.shapes, wanted, layer)
        if (
            wanted
            and 0 not in self.shape
            and (rule := CUT_RULES.get((layer.domain, layer.op_type)))
        ):
            rule(demand, *self.inputs, **layer.attributes)
            demand.made = _trimmed(demand.made, self.shape)
            for at in self.operands:
                demand.reads[at] = _trimmed(demand.reads[at], self.inputs[at].shape)
        return demand


def _trimmed(box: Box, shape: Shape) -> Box:
    return {axis: part for axis, part in box.items() if len(part) < shape[axis]}


class Dataflow:
    """Positions count its operations. It is planned as if the device had no limits."""

    def __init__(
        self, program: Program, segment: Segment, imports: Mapping[str, Value], target: Target
    ) -> None:
        self.program, self.constants = program, program.constants
        limits: dict[str, Any] = {"max_binding": _UNLIMITED, "max_work": _UNLIMITED}
        limits["max_buffer"] = MAX_TILES * target.max_buffer  # No cut makes a larger tensor fit.
        # The hardware's kernels take few dispatches, whatever the size, and so plan quickly.
        unlimited = dataclasses.replace(target, software=False, max_loop_rounds=None, **limits)
        planner = Planner(program, segment, Bindings.of(imports, None), unlimited, Weights())
        plan = planner.plan(imports)
        self.draws = RUN_COUNTER in plan.users
        self.operations: list[Operation] = []
        #: The values that the host works out from shapes, and the type and shape of all tensors.
        self.static: dict[str, Value] = {}
        self.specs: dict[str, TensorSpec] = {}
        #: The order in memory of those that are not row-major, which they keep between stretches.
        self.orders: dict[str, Shape] = {}
        #: For each tensor, the position that makes it, that last reads it, and that ends its name.
        self.maker: dict[str, int] = {}
        self.last_reader: dict[str, int] = {}
        self.end: dict[str, int] = {}
        positions, count = {}, 0
        for step, recording in zip(segment.steps, plan.recordings, strict=True):
            count += any(result.spec for result in recording.results)
            positions[step.index] = count - 1
            self.end.update(dict.fromkeys(step.dying, count - 1))
        for step, recording, slots in zip(
            segment.steps, plan.recordings, plan.layer_slots, strict=True
        ):
            results = dict(zip(step.layer.outputs, recording.results, strict=True))
            self.static.update((name, x) for name, x in results.items() if name and not x.spec)
            if not (shapes := [x.shape for x in recording.results if x.spec]):
                continue
            position, inputs = len(self.operations), host_inputs(recording.signature)
            operands = {at: x for at, x in enumerate(step.arguments) if x and x.use is Use.DEVICE}
            for at, (name, *_) in operands.items():
                shape = inputs[at].source_shape or inputs[at].shape
                spec = self.specs[name] = dense_spec(inputs[at].dtype, shape)
                inputs[at], self.last_reader[name] = spec.view(), position
            outputs = [name for name, result in results.items() if name and result.spec]
            for name in outputs:
                self.specs[name] = dense_spec(results[name].dtype, results[name].shape)
                self.maker[name], view = position, results[name].view
                if not view.is_dense and view.has_order(view.memory_order()):
                    self.orders[name] = view.memory_order()
            own = slots[recording.inputs :]
            allocations = [(plan.sizes[at], positions[plan.slots[at].last]) for at in own]
            work = recording.flops, len(recording.dispatches), allocations
            self.operations.append(
                Operation(step, recording.signature, inputs, operands, outputs, shapes, *work)
            )
        self.last_reader.update(dict.fromkeys(self.maker.keys() & segment.exports, count))
        self.end.update(dict.fromkeys(segment.exports, count))
        #: The last position at which a tensor's memory is alive, through its views too.
        self.life = {name: positions[plan.slots[at].last] for name, at in plan.slot_of.items()}
        #: For each position, the pairs of (tensor, axis) of which a part reads only a part.
        self.links = [list(self._links(x)) if x.outputs else [] for x in self.operations]
        self.total_bytes = sum(plan.sizes)
        self.has_huge_tensors = any(self.nbytes(name) > MAX_HOST_BYTES for name in self.maker)

    def nbytes(self, name: str, box: Box | None = None) -> int:
        spec = self.specs[name]
        nbytes = spec.capacity * spec.dtype.itemsize
        for axis, part in (box or {}).items():
            nbytes = nbytes // spec.shape[axis] * len(part)
        return nbytes

    def exports(self, span: range) -> list[str]:
        """What these operations make for later ones."""
        made = (name for at in span for name in self.operations[at].outputs)
        return [name for name in made if self.last_reader.get(name, -1) >= span.stop]

    def tables(self, operation: Operation) -> dict[int, StepInput]:
        """The weights of which it needs only the rows that its second input names, if any."""
        tables = {at: x for at, x in operation.operands.items() if at != 1}
        if not is_lookup(operation.step.layer):
            return {}
        are_weights = all(x.name in self.constants for x in tables.values())
        counts = {operation.inputs[at].shape[:1] for at in tables}
        return tables if are_weights and len(counts) == 1 else {}

    def demands(
        self, span: range, wanted: Mapping[str, Box]
    ) -> tuple[dict[int, Demand], dict[str, Box]]:
        """Work back from parts of the results: each operation's demand, and each tensor's part."""
        demands, boxes = {}, dict(wanted)
        for position in reversed(span):
            operation = self.operations[position]
            if not (asked := [boxes[name] for name in operation.outputs if name in boxes]):
                continue
            for other in asked[1:]:
                asked[0] = hull(asked[0], other)
            demand = demands[position] = operation.demand(asked[0])
            boxes.update(dict.fromkeys(operation.outputs, demand.made))
            for at, (name, *_) in operation.operands.items():
                read = demand.reads[at]
                boxes[name] = hull(boxes[name], read) if name in boxes else read
        return dict(reversed(demands.items())), boxes

    def _links(self, operation: Operation) -> Iterable[tuple[Hashable, Hashable]]:
        for axis, dim in enumerate(operation.shape):
            demand = operation.demand({axis: range(1)} if dim > 1 else {})
            if axis in demand.made:
                ends: list[Hashable] = [(name, axis) for name in operation.outputs]
                ends += [
                    (x.name, own)
                    for at, x in operation.operands.items()
                    for own in demand.reads[at]
                    if x.name not in self.constants
                ]
                yield from ((ends[0], other) for other in ends)
