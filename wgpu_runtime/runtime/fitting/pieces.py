"""Builds the small programs that each compute one part of what a stretch of layers gives."""

import math
import re
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from wgpu_runtime.compiler import Program, Segment, Step, StepInput, Use
from wgpu_runtime.dtypes import Shape, stand_in
from wgpu_runtime.gpu import Target
from wgpu_runtime.graph import Packing
from wgpu_runtime.ops import (
    Box,
    Call,
    Context,
    Demand,
    Packed,
    TensorSpec,
    Value,
    View,
    copy,
    cropped,
    dense_spec,
    on_picked_rows,
    shape_of,
    within,
)
from wgpu_runtime.pytrees import key_of
from wgpu_runtime.runtime.fitting.dataflow import Dataflow, Operation
from wgpu_runtime.runtime.plan_cache import BoundPlan
from wgpu_runtime.runtime.planner import Bindings, Planner
from wgpu_runtime.runtime.weights import Weights, weight_key


def whole_name(name: str) -> str:
    """Of the tensor or weight of which a piece has a part under this name."""
    return re.sub(r" \((part|streamed|rows)\)'*$", "", name)


class Residence(NamedTuple):
    """What stays on the device from one stretch to the next. The host holds the rest."""

    #: By `weight_key`.
    weights: frozenset[Hashable]
    tensors: frozenset[str]


class Feed(NamedTuple):
    """A part of a tensor or weight that a piece is given."""

    name: str
    box: Box
    packing: Packing | None = None
    #: For a table: the part of the indices that pick the rows.
    rows: "Feed | None" = None


class Piece(Program):
    """It runs as the body of a loop does, in the one plan that was made for it."""

    bound: BoundPlan

    def __init__(self, flow: Dataflow, segment: Segment, imports: Mapping[str, Value]) -> None:
        self.steps, self.segments, self.outputs = segment.steps, (segment,), segment.exports
        self.constants, self.weights, self.imports = flow.constants, frozenset(), imports


class Tile(NamedTuple):
    """One run of a piece."""

    piece: Piece
    feeds: dict[str, Feed]
    #: For each of its results: the whole tensor, the part that it holds, and the part to keep.
    results: dict[str, tuple[str, Box, Box]]


class PieceBuilder:
    """Tiles whose layers do the same share a piece, and so a plan and its bind groups."""

    def __init__(self, flow: Dataflow, residence: Residence, target: Target) -> None:
        self._flow, self._residence, self._target = flow, residence, target
        self._calls: dict[Hashable, Call] = {}
        self._pieces: dict[Hashable, Piece] = {}
        self._recordings: dict[Any, Any] = {}

    def is_streamed(self, argument: StepInput, read: Box) -> bool:
        """A packed weight cannot be cropped on the device, so a part of one comes from the host."""
        constant = self._flow.constants.get(argument.name)
        return constant is not None and (
            weight_key(argument, constant) not in self._residence.weights
            or bool(argument.packing and read)
        )

    def looks_up(self, operation: Operation, span: range) -> bool:
        """Whether only the rows that it names are uploaded. Their numbers must be known by then."""
        return (
            any(self.is_streamed(x, {}) for x in self._flow.tables(operation).values())
            and self._flow.maker.get(operation.operands[1].name, -1) not in span
        )

    def tile(self, span: range, wanted: Mapping[str, Box]) -> Tile:
        flow, drafts = self._flow, []
        demands, boxes = flow.demands(span, wanted)
        names = {name: name + " (part)" * bool(box) for name, box in boxes.items()}
        feeds: dict[str, Feed] = {}

        def operand(at: int, argument: StepInput, read: Box) -> tuple[StepInput, _Crop]:
            name, _, packing = argument
            if self.is_streamed(argument, read):
                feed = Feed(name, read, packing)
                source = self._shape(feed) if packing else None
                return _fed(feeds, f"{name} (streamed)", feed), _Crop(at, {}, (), source)
            if name in flow.constants:
                return argument, _Crop(at, read)
            crop = _Crop(at, within(read, boxes[name]))
            if flow.maker.get(name, -1) in span:
                return StepInput(names[name], Use.DEVICE), crop
            feed = Feed(name, boxes[name])
            return _fed(feeds, names[name], feed), crop._replace(order=flow.orders.get(name, ()))

        for position, demand in demands.items():
            operation, reads = flow.operations[position], demand.reads
            if self.looks_up(operation, span):
                operands = self._picked(operation, demand, feeds)
            else:
                operands = [operand(at, x, reads[at]) for at, x in operation.operands.items()]
            call = self._call(operation, demand, [crop for _, crop in operands], wanted)
            outputs = [
                names[x] if x in operation.outputs else "" for x in operation.step.layer.outputs
            ]
            drafts.append((operation.step, call, tuple(x for x, _ in operands), tuple(outputs)))
        imports = {name: self._described(feed) for name, feed in feeds.items()}
        exports = tuple(names[name] for name in wanted)
        key = *drafts, *[(name, x.shape) for name, x in imports.items()], exports
        if key not in self._pieces:
            self._pieces[key] = self._planned(_segment(drafts, tuple(imports), exports), imports)
        results = {names[name]: (name, boxes[name], box) for name, box in wanted.items()}
        return Tile(self._pieces[key], feeds, results)

    def _picked(
        self, operation: Operation, demand: Demand, feeds: dict[str, Feed]
    ) -> list[tuple[StepInput, "_Crop"]]:
        """Has a lookup run on the rows that the host picks from its tables."""
        layer, operands = operation.step.layer, []
        indices = Feed(layer.inputs[1], demand.reads[1])
        is_plain = layer.op_type == "Gather"  # Its rows are its result, so they are not packed.
        for at, (name, _, packing) in self._flow.tables(operation).items():
            feed = Feed(name, demand.reads[at], None if is_plain else packing, indices)
            crop = _Crop(at, {}, (), self._shape(feed) if feed.packing else None)
            operands.append((_fed(feeds, f"{name} (rows)", feed), crop))
        shape, kind = self._shape(indices), (layer.domain, layer.op_type)
        demand.run(on_picked_rows, kind=kind, shape=shape, **layer.attributes)
        return operands

    def _shape(self, feed: Feed) -> Shape:
        """Before any packing."""
        shape = shape_of(feed.box, self._flow.specs[feed.name].shape)
        return (math.prod(self._shape(feed.rows)), *shape[1:]) if feed.rows else shape

    def _described(self, feed: Feed) -> Value:
        dtype, shape = self._flow.specs[feed.name].dtype, self._shape(feed)
        if feed.packing:
            shape = feed.packing.shape(shape)
        elif order := self._flow.orders.get(feed.name):
            shape = tuple(shape[axis] for axis in order)
        if feed.name in self._residence.tensors:
            return Value(None, dense_spec(dtype, shape))
        return Value(stand_in(shape, dtype))

    def _planned(self, segment: Segment, imports: Mapping[str, Value]) -> Piece:
        piece = Piece(self._flow, segment, imports)
        bindings = Bindings(tuple(at if x.spec else None for at, x in enumerate(imports.values())))
        planner = Planner(piece, segment, bindings, self._target, Weights())
        plan = planner.plan(imports, self._recordings)
        piece.bound = BoundPlan(piece, segment, plan)
        return piece

    def _call(
        self, operation: Operation, demand: Demand, crops: list["_Crop"], exports: Collection[str]
    ) -> Call:
        whole, outputs = operation.step.call, operation.step.layer.outputs
        orders = [self._flow.orders.get(name, ()) if name in exports else None for name in outputs]
        parts = crops, shape_of(demand.made, operation.shape), orders
        fixed = [None if isinstance(x, TensorSpec) else x for x in operation.signature.inputs]
        key = whole, *fixed, demand.function, key_of([demand.attributes, *parts])
        if key not in self._calls:
            attributes = {**({} if demand.function else whole.attributes), **demand.attributes}
            call = Call(demand.function or whole.function, attributes)
            function, dense = (
                _OnParts(call, operation.inputs, *parts),
                tuple(x == () for x in orders),
            )
            self._calls[key] = replace(whole, function=function, attributes={}, dense=dense)
        return self._calls[key]


def _fed(feeds: dict[str, Feed], name: str, feed: Feed) -> StepInput:
    while feeds.setdefault(name, feed) != feed:
        name += "'"
    return StepInput(name, Use.DEVICE)


class _Crop(NamedTuple):
    """An operator's input: its position, and the part that it reads of what the piece holds."""

    at: int
    box: Box
    #: If it arrives with its axes in another order; and the shape of a weight before its packing.
    order: Shape = ()
    source_shape: Shape | None = None


@dataclass(frozen=True, eq=False)
class _OnParts:
    """An operator that is given parts of its device inputs, and knows those from the host."""

    call: Call
    inputs: list[Any]
    crops: list[_Crop]
    shape: Shape
    #: For each result that leaves the piece, its order in memory.
    orders: list[Shape | None]

    def __call__(self, ctx: Context, *views: View) -> list[Any]:
        inputs = self.inputs.copy()
        for (at, box, order, source), x in zip(self.crops, views, strict=True):
            x = x.permuted([order.index(axis) for axis in range(x.ndim)]) if order else x
            layout = x.data, x.dtype, x.shape, x.strides, x.offset
            inputs[at] = cropped(x, box) if source is None else Packed(*layout, source)
        results = list(self.call(ctx, inputs))
        made = next(x.shape for x in results if isinstance(x, View))
        assert made == self.shape, f"A rule promised the part {self.shape}, and got {made}."
        for at, leaving in enumerate(self.orders):
            if leaving and not results[at].permuted(leaving).is_whole:
                results[at] = copy(ctx, results[at], leaving)
        return results


def _segment(drafts: list[Any], imports: tuple[str, ...], exports: tuple[str, ...]) -> Segment:
    last_use = {
        name: index
        for index, (_, _, arguments, outputs) in enumerate(drafts)
        for name in (*[x.name for x in arguments], *outputs)
        if name and name not in exports
    }
    steps: list[Step] = []
    for index, (step, call, arguments, outputs) in enumerate(drafts):
        inputs = tuple(x.name for x in arguments)
        layer = replace(step.layer, inputs=inputs, outputs=outputs, _captures=())
        dying = tuple(x for x in dict.fromkeys(inputs + outputs) if last_use.get(x) == index)
        changed: dict[str, Any] = {"layer": layer, "call": call, "arguments": arguments}
        steps.append(replace(step, index=index, dying=dying, host_reads=(), **changed))
    return Segment(tuple(steps), True, imports, (), exports, imports)
