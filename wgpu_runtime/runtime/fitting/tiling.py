"""Runs a schedule: feeds each tile its parts, and puts their results together."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from wgpu_runtime.compiler import Segment, Step
from wgpu_runtime.dtypes import Array
from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import notify, observers
from wgpu_runtime.graph import Constant, Slicer, packed, rows_of
from wgpu_runtime.ops import COPY_INTO, Box, Value, cropped, out_of_range, slices, within
from wgpu_runtime.runtime.fitting.pieces import Feed, Tile
from wgpu_runtime.runtime.fitting.schedule import Schedule, Stretch
from wgpu_runtime.runtime.prepared import Prepared
from wgpu_runtime.runtime.scope import Scope

_IN_PIECES = "the cutting of its layers, which makes it only piece by piece"

_Slicers = Callable[[Constant, int], Slicer]


class Tiling:
    """It takes a cursor's place. A stretch does all its work at its first layer."""

    def __init__(
        self,
        scope: Scope,
        segment: Segment,
        prepared: Prepared,
        schedule: Schedule,
        hands_out: bool,
    ) -> None:
        """If it `hands_out` device tensors, it leaves the arena's room for the work on them."""
        self.segment, self._hands_out = segment, hands_out
        self._scope, self._prepared, self._schedule = scope, prepared, schedule
        self._flow = flow = schedule.flow
        self._starts = {flow.operations[x.span.start].step: x for x in schedule.stretches}
        # All pieces draw the random numbers of one run.
        self._count = scope.device.next_count() if flow.draws else None
        if observers:
            notify("fitted", schedule.notes())

    def execute(self, step: Step, run_piece: Callable[[Scope], None]) -> None:
        scope = self._scope
        if stretch := self._starts.get(step):
            scope.device.fixed_count = self._count
            try:
                self._run(stretch, run_piece)
            finally:
                scope.device.fixed_count = None
        for name in filter(None, step.layer.outputs):
            if name in self._flow.static:
                scope.bind(name, self._flow.static[name])
            elif name not in scope.values:
                scope.skip(name, _IN_PIECES)

    def _run(self, stretch: Stretch, run_piece: Callable[[Scope], None]) -> None:
        scope, flow, prepared = self._scope, self._flow, self._prepared
        assert prepared.plans is not None and prepared.fitter is not None
        prepared.fitter.make_room(stretch.buffer_sizes, stretch.pooled, self._schedule.weights)
        prepared.plans.arena.reserve(stretch.buffer_sizes, lambda: "The planned memory of a piece")
        wholes, before = {}, sum(scope.device.buffers.values())
        for name in flow.exports(stretch.span):
            spec = flow.specs[name]
            if name in self._schedule.residence.tensors:
                wholes[name] = Value(None, spec, scope.device.allocate(flow.nbytes(name)))
                scope.device.named(name, wholes[name], is_filled=False)
            else:
                order = self._order(name)
                array = np.empty([spec.shape[axis] for axis in order], spec.dtype)
                wholes[name] = Value(array.transpose(np.argsort(order)))
        read = functools.cache(Constant.slicer)  # A weight that comes whole serves all tiles.
        for tile in stretch.tiles:
            self._run_tile(tile, wholes, read, run_piece)
        for name, value in wholes.items():
            scope.bind(name, value)
            scope.device.named(name, value)
        if self._hands_out and stretch is self._schedule.stretches[-1]:
            prepared.plans.arena.free()
        # Its buffers replace those of other stretches, so their sizes do not add up.
        scope.device.buffers = {-1: max(before, stretch.need)}

    def _run_tile(
        self,
        tile: Tile,
        wholes: dict[str, Value],
        read: _Slicers,
        run_piece: Callable[[Scope], None],
    ) -> None:
        device = self._scope.device
        inner = Scope(tile.piece, device, {})
        for name, feed in tile.feeds.items():
            inner.put(name, self._part(feed, read))
        if observers:
            notify("opened", inner.values)
        run_piece(inner)
        for part, (name, held, kept) in tile.results.items():
            value, whole, order = inner.get(part), wholes[name], self._order(name)
            if whole.spec:
                device.call(COPY_INTO, _cropped(value, within(kept, held)), _cropped(whole, kept))
            else:
                array = device.download(value.viewed(value.view.permuted(order)))
                array = array.transpose(np.argsort(order))[slices(within(kept, held), len(order))]
                whole.host[slices(kept, len(order))] = array

    def _order(self, name: str) -> Sequence[int]:
        return self._flow.orders.get(name) or range(len(self._flow.specs[name].shape))

    def _part(self, feed: Feed, read: _Slicers) -> Value:
        if feed.name in self._flow.constants:
            return Value(self._streamed(feed, read))
        scope, value, order = self._scope, self._tensor(feed.name), self._order(feed.name)
        if feed.name not in self._schedule.residence.tensors:
            return Value(scope.download(value)[slices(feed.box, len(order))].transpose(order))
        value = value if value.spec else scope.device.upload(value.host)
        return scope.device.copy(value.viewed(cropped(value.view, feed.box).permuted(order)))

    def _tensor(self, name: str) -> Value:
        value, spec = self._flow.static.get(name) or self._scope.get(name), self._flow.specs[name]
        if (value.dtype, value.shape) != (spec.dtype, spec.shape):
            raise InputError(
                f"{name!r} was replaced by a tensor of another type or shape, in a run that is cut "
                "to fit its memory. Keep both, or raise budget_bytes."
            )
        return value

    def _streamed(self, feed: Feed, read: _Slicers) -> Array:
        constant, kept = self._flow.constants[feed.name], self._prepared.weights.on_host
        rank, key = len(constant.shape), (constant.key, feed.packing, *feed.box.items())
        if feed.rows is None:
            if kept is not None and key in kept:
                return kept[key]
            if rank:
                axis, span = next(iter(feed.box.items()), (0, range(constant.shape[0])))
                rest = {at: x for at, x in feed.box.items() if at != axis}
                part = read(constant, axis)(span)[slices(rest, rank)]
            else:
                part = constant.array()
            part = packed(part, feed.packing) if feed.packing else np.asarray(part, order="C")
            return part if kept is None else kept.setdefault(key, part)
        indices = self._scope.download(self._tensor(feed.rows.name))
        indices, count = indices[slices(feed.rows.box, indices.ndim)], constant.shape[0]
        if ((indices < -count) | (indices >= count)).any():
            raise InputError(f"In the lookup in the table {feed.name!r}, {out_of_range(count)}")
        if kept is None:
            rows = rows_of(constant, indices.ravel())
        else:
            rows = self._streamed(Feed(feed.name, {}), read)[indices.ravel()]
        rows = rows[slices(feed.box, rank)]
        return packed(rows, feed.packing) if feed.packing else rows


def _cropped(value: Value, box: Box) -> Value:
    return value.viewed(cropped(value.view, box))
