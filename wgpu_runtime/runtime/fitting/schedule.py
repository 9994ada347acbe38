"""`Schedule`: how a segment runs that does not fit as a whole."""

from collections.abc import Hashable
from typing import NamedTuple

from wgpu_runtime.runtime.fitting.dataflow import Dataflow
from wgpu_runtime.runtime.fitting.pieces import Residence, Tile
from wgpu_runtime.sizes import format_bytes

_LISTED_STRETCHES = 6


class Stretch(NamedTuple):
    """Layers in a row that run together, once for each tile."""

    span: range
    tiles: list[Tile]
    #: The arena's buffers, and the bytes beside them: of tensors that stay, copies and readbacks.
    buffer_sizes: tuple[int, ...]
    pooled: int
    #: Its arithmetic with all halos, and the bytes that it uploads from weights.
    flops: int
    streamed: int

    @property
    def need(self) -> int:
        return sum(self.buffer_sizes) + self.pooled


class Schedule(NamedTuple):
    flow: Dataflow
    residence: Residence
    stretches: list[Stretch]
    #: The bytes of each weight that stays on the device.
    weights: dict[Hashable, int]

    @property
    def need(self) -> int:
        return sum(self.weights.values()) + max([x.need for x in self.stretches], default=0)

    def notes(self) -> list[str]:
        """What was cut and streamed, and what that costs."""
        flow = self.flow
        cut = [stretch for stretch in self.stretches if len(stretch.tiles) > 1]
        notes = [self._note(stretch) for stretch in cut[:_LISTED_STRETCHES]]
        if len(cut) > len(notes):
            notes.append(f"{len(cut) - len(notes)} more stretches of layers are cut too.")
        flops, uncut = (sum(x.flops for x in each) for each in (self.stretches, flow.operations))
        if cut and uncut:
            notes.append(
                f"The pieces take {flops / uncut:.2f} times the arithmetic of a whole run."
            )
        if streamed := sum(stretch.streamed for stretch in self.stretches):
            notes.append(
                f"Weights are streamed: each run uploads {format_bytes(streamed)} of them, and "
                f"{format_bytes(sum(self.weights.values()))} stay on the device."
            )
        feeds = [x for each in self.stretches for x in each.tiles[0].feeds.values()]
        notes += dict.fromkeys(
            f"The host picks the rows of the table {name!r} that a run reads."
            for name in [x.name.rstrip("'") for x in feeds if x.rows]
        )
        waiting = {x.name for x in feeds if x.name in flow.maker} - self.residence.tensors
        if waiting:
            nbytes = format_bytes(sum(map(flow.nbytes, waiting)))
            notes.append(f"Between stretches, {nbytes} of tensors go to the host and back.")
        return notes

    def _note(self, stretch: Stretch) -> str:
        first, last = (self.flow.operations[stretch.span[at]].step.layer.name for at in (0, -1))
        name, _, box = max(stretch.tiles[0].results.values(), key=lambda result: len(result[2]))
        layers = (
            f"layer {first!r} runs" if first == last else f"layers from {first!r} to {last!r} run"
        )
        axes = f"ax{'is' if len(box) == 1 else 'es'} {' and '.join(map(str, sorted(box)))}"
        return f"The {layers} in {len(stretch.tiles)} pieces, cut along {axes} of {name!r}."
