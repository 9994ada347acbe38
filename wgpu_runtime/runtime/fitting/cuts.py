"""Finds how to cut one stretch of layers: by estimates, and then by real plans."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from wgpu_runtime.errors import OutOfMemoryError, UnsupportedError
from wgpu_runtime.gpu import VECTOR_BYTES, Target
from wgpu_runtime.ops import Box, shape_of
from wgpu_runtime.runtime.fitting.dataflow import MAX_TILES, Dataflow
from wgpu_runtime.runtime.fitting.pieces import PieceBuilder, Residence, Tile
from wgpu_runtime.runtime.fitting.schedule import Stretch
from wgpu_runtime.sizes import ceil_div, round_up

_MOST_AXES = 6


class Prices(NamedTuple):
    """Rough costs, in the arithmetic that the device could do in that time."""

    byte_moved: float
    byte_transferred: float
    dispatch: float
    tile: float

    @classmethod
    def of(cls, target: Target) -> "Prices":
        return cls(4, 20, 2e6, 3e7) if target.software else cls(20, 1000, 1e8, 3e9)


class Estimate(NamedTuple):
    #: The length of a tile along each axis that may be cut.
    lengths: tuple[int, ...]
    #: The bytes at its peak, those of its largest tensor, and its time in `Prices`.
    need: float
    largest: float
    cost: float


class Cutter:
    """The tensors' axes that the layers link to each other are cut alike, and count as one."""

    def __init__(
        self,
        flow: Dataflow,
        builder: PieceBuilder,
        residence: Residence,
        target: Target,
        span: range,
    ) -> None:
        self._flow, self._builder, self._residence, self._span = flow, builder, residence, span
        self._prices, self._exports = Prices.of(target), flow.exports(span)
        #: The bytes of the tensors that stay on the device while it runs, its own results too.
        self.held = sum(
            padded(flow.nbytes(name))
            for name in residence.tensors & flow.maker.keys()
            if flow.maker[name] < span.start <= flow.end[name] or name in self._exports
        )
        roots: dict[Hashable, Hashable] = {}

        def root(end: Hashable) -> Hashable:
            while (above := roots.get(end, end)) != end:
                end, roots[end] = above, roots.get(above, above)
            return end

        for position in span:
            for made, read in flow.links[position]:
                roots[root(made)] = root(read)
        # For each such axis, where it is in the results. One that nothing is linked to is no use.
        members: dict[Hashable, dict[str, int]] = {}
        for name in self._exports:
            for axis in range(len(flow.specs[name].shape)):
                if (name, axis) in roots:
                    members.setdefault(root((name, axis)), {}).setdefault(name, axis)
        self._axes = sorted(members.values(), key=lambda x: -sum(map(flow.nbytes, x)))[:_MOST_AXES]
        self._whole = tuple(
            max(flow.specs[x].shape[at] for x, at in each.items()) for each in self._axes
        )
        self._path = [self._estimate(self._whole)]

    @functools.cached_property
    def finest(self) -> Estimate:
        """No cut needs less."""
        return self._estimate((1,) * len(self._whole))

    def path(self) -> Iterator[Estimate]:
        """Ever finer cuts. Each is the step that saves most for what it costs."""
        for index in itertools.count():
            if index == len(self._path):
                if (finer := self._finer(self._path[-1])) is None:
                    return
                self._path.append(finer)
            yield self._path[index]

    def _finer(self, last: Estimate) -> Estimate | None:
        options = []
        for at, whole in enumerate(self._whole):
            lengths = (
                *last.lengths[:at],
                _shorter(whole, last.lengths[at]),
                *last.lengths[at + 1 :],
            )
            if lengths[at] and math.prod(self._counts(lengths)) <= MAX_TILES:
                options.append(self._estimate(lengths))
        gains = [x for x in options if x.need < last.need]
        return min(gains, key=lambda x: (x.cost - last.cost) / (last.need - x.need), default=None)

    def _counts(self, lengths: tuple[int, ...]) -> list[int]:
        return list(map(ceil_div, self._whole, lengths))

    def _box(self, name: str, lengths: tuple[int, ...], tile: tuple[int, ...]) -> Box:
        box = {}
        for axes, whole, length, at in zip(self._axes, self._whole, lengths, tile, strict=True):
            if name in axes and length < whole:
                dim = self._flow.specs[name].shape[axes[name]]
                start, stop = (min(ceil_div(n * length * dim, whole), dim) for n in (at, at + 1))
                box[axes[name]] = range(start, stop)
        return box

    def _estimate(self, lengths: tuple[int, ...]) -> Estimate:
        """From the uncut plan's sizes and lifetimes, scaled to a tile in the middle."""
        flow, span, prices, counts = self._flow, self._span, self._prices, self._counts(lengths)
        middle = tuple((count - 1) // 2 for count in counts)
        wanted = {x: self._box(x, lengths, middle) for x in self._exports}
        wanted = {
            x: {at: part or range(1) for at, part in box.items()} for x, box in wanted.items()
        }
        demands, boxes = flow.demands(span, wanted)
        lives, imported = [], {}
        work = transferred = dispatches = 0.0
        for position, demand in demands.items():
            operation = flow.operations[position]
            share = math.prod([len(x) / operation.shape[at] for at, x in demand.made.items()])
            lives += [(nbytes * share, position, last) for nbytes, last in operation.allocations]
            work += operation.flops * share
            dispatches += max(operation.dispatches * share, min(operation.dispatches, 2))
            looks_up = self._builder.looks_up(operation, span)
            for at, argument in operation.operands.items():
                name, nbytes = argument.name, flow.nbytes(argument.name, demand.reads[at])
                if self._builder.is_streamed(argument, demand.reads[at]):
                    if looks_up and at != 1:
                        picked = math.prod(shape_of(demand.reads[1], operation.inputs[1].shape))
                        nbytes = nbytes // max(operation.inputs[at].shape[0], 1) * picked
                    lives.append((nbytes, span.start, position))
                    transferred += nbytes
                elif name not in flow.constants and flow.maker.get(name, -1) not in span:
                    imported[name] = flow.nbytes(name, boxes[name])
                work += (
                    prices.byte_moved
                    * nbytes
                    * bool(operation.dispatches and not flow.tables(operation))
                )
        staging = 0
        for name, nbytes in [*imported.items(), *[(x, flow.nbytes(x, boxes[x])) for x in wanted]]:
            is_there = name in self._residence.tensors
            work += prices.byte_moved * nbytes
            transferred += nbytes * (not is_there)
            if name in imported:
                lives.append(
                    (nbytes, span.start, span.stop if is_there else flow.life.get(name, span.stop))
                )
            elif not is_there:
                staging = max(staging, nbytes)
        changes = Counter[int]()
        for size, first, last in lives:
            changes[first] += int(size)
            changes[last + 1] -= int(size)
        peak = max(itertools.accumulate(changes[at] for at in span))
        each = (work + prices.byte_transferred * transferred) * math.prod(
            [whole / length for whole, length in zip(self._whole, lengths, strict=True)]
        )
        cost = each + math.prod(counts) * (prices.tile + prices.dispatch * dispatches)
        largest = max([nbytes for nbytes, *_ in lives], default=0)
        return Estimate(lengths, peak + staging + self.held, largest, cost)

    def stretch(self, lengths: tuple[int, ...]) -> Stretch | None:
        """With real plans. None if the device's limits do not allow them."""
        tiles = []
        for tile in itertools.product(*map(range, self._counts(lengths))):
            # A result that lacks an axis is whole along it, and the first tile there makes it.
            moved = [axes for axes, at in zip(self._axes, tile, strict=True) if at]
            boxes = {
                x: self._box(x, lengths, tile)
                for x in self._exports
                if all(x in axes for axes in moved)
            }
            if wanted := {name: box for name, box in boxes.items() if all(box.values())}:
                try:
                    tiles.append(self._builder.tile(self._span, wanted))
                except (OutOfMemoryError, UnsupportedError):
                    return None
        pieces = Counter(tile.piece.bound for tile in tiles)
        columns = itertools.zip_longest(*(x.plan.buffer_sizes for x in pieces), fillvalue=0)
        flops = sum(n * x.flops for piece, n in pieces.items() for x in piece.plan.recordings)
        streamed = sum(
            tile.piece.imports[name].host.nbytes
            for tile in tiles
            for name, feed in tile.feeds.items()
            if feed.name in self._flow.constants
        )
        pooled = self.held + max(map(self._beside_arena, tiles), default=0)
        return Stretch(self._span, tiles, tuple(map(max, columns)), pooled, flops, streamed)

    def _beside_arena(self, tile: Tile) -> int:
        """The copies of its device inputs, and its largest readback."""
        flow, there = self._flow, self._residence.tensors
        copies = [x for x in tile.feeds.values() if x.name in there]
        read = [(name, held) for name, held, _ in tile.results.values() if name not in there]
        read += [(x.rows.name, {}) for x in tile.feeds.values() if x.rows and x.rows.name in there]
        readback = max([padded(flow.nbytes(*each)) for each in read], default=0)
        return readback + sum(padded(flow.nbytes(x.name, x.box)) for x in copies)


def padded(nbytes: int) -> int:
    return round_up(nbytes or 1, VECTOR_BYTES)


def _shorter(whole: int, length: int) -> int:
    """The next length of a tile, or 0. Round ones keep strides in step, so that tiles are alike."""
    count = ceil_div(whole, length)
    for more in range(max(count + 1, count * 5 // 4), whole + 1):
        even = ceil_div(whole, more)
        if (rounded := round_up(even, 1 << max(even.bit_length() - 4, 0))) < length:
            return rounded
    return int(length > 1)
