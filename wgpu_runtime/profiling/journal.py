"""Listens to the allocator, the engine and the queue, and writes down what they do.

Time is counted in layers. In a model these are its steps as they run, those of subgraphs
included. Outside one, each call from user code is a layer.
"""

import dataclasses
import itertools
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import NamedTuple, Self

from wgpu_runtime.compiler.program import Program, Segment, Step
from wgpu_runtime.dtypes import Shape
from wgpu_runtime.gpu.buffer import Buffer
from wgpu_runtime.gpu.gpu import Gpu
from wgpu_runtime.gpu.lock import LOCK
from wgpu_runtime.gpu.observers import observers
from wgpu_runtime.gpu.timing import Lap
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.memory.pool import Lease
from wgpu_runtime.profiling.lifetimes import Life, layer_row, planned_lives, tensor_rows
from wgpu_runtime.profiling.trace import Trace, TracedLayer
from wgpu_runtime.runtime.arena import ArenaClaim
from wgpu_runtime.runtime.recording import Alias, Plan

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_EXECUTION = _PACKAGE + "runtime" + os.sep, _PACKAGE + "profiling" + os.sep


class Call(NamedTuple):
    """A call from user code into the package."""

    function: str
    filename: str
    line: int
    instruction: int


@dataclasses.dataclass
class Reservation:
    nbytes: int
    first: int
    #: None until the buffer is destroyed.
    last: int | None = None


class Journal:
    """An observer while it is entered. Its hooks run under the lock."""

    def __init__(self, *, one_run: bool) -> None:
        #: For one run, other threads' work is not ours, and nothing is user code.
        self._thread = threading.get_ident() if one_run else None
        self._layers: list[TracedLayer] = []
        self._lives: list[Life] = []
        self._open: dict[object, Life] = {}
        self._exports: dict[tuple[int, int], Life] = {}
        self._buffers: dict[int, Reservation] = {}
        self._laps: defaultdict[int, list[tuple[Gpu, Lap]]] = defaultdict(list)
        self._program: Program | None = None
        self._call: Call | None = None
        self._call_released = False
        self._user_tensors = itertools.count(1)

    def __enter__(self) -> Self:
        with LOCK:
            observers.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        with LOCK:
            observers.remove(self)
            self._open.clear()

    # Events of the engine.

    def began(self, program: Program) -> None:
        if self._is_ours:
            self._program = program

    def entered(self, step: Step) -> None:
        if self._is_ours:
            self._layers.append(layer_row(step.layer))
            self._call, self._exports = None, {}

    def reserved(self, buffers: Sequence[Buffer]) -> None:
        """These hold planned tensors, and so are no tensors themselves."""
        if self._is_ours:
            for claim in list(self._open):
                if isinstance(claim, Lease) and claim.buffer in buffers:
                    self._lives.remove(self._open.pop(claim))
            for buffer in buffers:
                self._buffers.setdefault(buffer.id, Reservation(buffer.nbytes, len(self._layers)))

    def replayed(
        self,
        gpu: Gpu,
        segment: Segment,
        plan: Plan,
        buffers: Sequence[Buffer],
        laps: Mapping[int, Sequence[Lap]],
    ) -> None:
        program = self._program
        if not self._is_ours or program is None:
            return
        shift = len(self._layers) - segment.steps[0].index
        for step in segment.steps:
            self.entered(step)
            self._laps[step.index + shift] += [(gpu, lap) for lap in laps.get(step.index, ())]
        lives = planned_lives(program, plan, [buffer.id for buffer in buffers], shift)
        self._lives += lives.values()
        exports = (lives[export.slot] for export in plan.exports.values())
        self._exports = {(life.buffer, life.offset): life for life in exports}

    def launched(self, gpu: Gpu, lap: Lap) -> None:
        if self._is_ours:
            self._laps[self._now()].append((gpu, lap))

    # Events of memory.

    def allocated(self, data: BufferTensorData) -> None:
        claim = data._claim
        is_pooled = isinstance(claim, Lease) and claim.purpose == "activation"
        if not (self._is_ours and (is_pooled or isinstance(claim, ArenaClaim))):
            return
        assert claim is not None
        if export := self._exports.get((claim.buffer.id, claim.offset)):
            export.last, self._open[claim] = None, export
            return
        in_model = self._thread is not None or _user_call() is None
        now = self._now(allocates=True)
        nbytes, place = data.capacity * data.dtype.itemsize, (claim.buffer.id, claim.offset)
        program = self._program if in_model else None
        life = self._open[claim] = Life((data.capacity,), data.dtype, nbytes, *place, now, program)
        if program is None:
            life.names.append(Alias(f"tensor {next(self._user_tensors)}", life.shape, now))
        self._lives.append(life)
        self._buffers.setdefault(claim.buffer.id, Reservation(claim.buffer.nbytes, now))

    def moved(self, data: BufferTensorData, old: object) -> None:
        before = self._open.get(old)
        self.allocated(data)
        if before and (life := self._open.get(data._claim)):
            life.shape, life.program, life.was_moved = before.shape, before.program, True
            life.names = [alias._replace(first=life.first) for alias in before.names[-1:]]
        self.released(old, "a move to another buffer")

    def wrapped(self, data: object, shape: Shape, name: str) -> None:
        """A tensor was made over the data."""
        life = self._open.get(getattr(data, "_claim", None))
        if life is None:
            return
        if life.program is not None:
            life.shape = life.shape if life.names else shape
            if name and all(alias.name != name for alias in life.names):
                life.names.append(Alias(name, shape, self._now()))
        elif isinstance(data, BufferTensorData) and len(data._tensors) == 1:
            life.names[0] = life.names[0]._replace(shape=shape)
        else:
            name = name or f"view {len(life.names)} of {life.names[0].name}"
            life.names.append(Alias(name, shape, self._now()))

    def named(self, data: BufferTensorData, shape: Shape, name: str) -> None:
        """The true shape of a strided view, whose tensor is flat."""
        if life := self._open.get(data._claim):
            life.names = [x._replace(shape=shape) if x.name == name else x for x in life.names]

    def read_back(self, place: object) -> None:
        if life := self._open.get(place):
            life.readbacks.append(self._now())

    def released(self, claim: object, reason: str) -> None:
        if life := self._open.pop(claim, None):
            life.last, life.released_by = max(self._now(), life.first), reason
            self._call_released = True

    def destroyed(self, buffer: Buffer) -> None:
        if reservation := self._buffers.get(buffer.id):
            reservation.last = len(self._layers) - 1

    # The result.

    def fill(self, trace: Trace, weight_bytes: int, title: str, adapter: str = "") -> Trace:
        """Wait for the timestamps, and make `trace` the record of what was heard."""
        layers = self._layers or [TracedLayer("start", "", (), (), (), 0)] * bool(self._lives)
        for gpu in {gpu for laps in self._laps.values() for gpu, _ in laps}:
            gpu.flush()
            adapter = adapter or gpu.adapter.summary
        for index, laps in self._laps.items():
            if laps and layers:
                times = [lap.seconds(gpu.wait) for gpu, lap in laps]
                seconds = None if None in times else sum(filter(None, times))
                row = dataclasses.replace(layers[index], dispatches=len(laps), seconds=seconds)
                layers[index] = row
        changes = [0] * (len(layers) + 1)
        for held in self._buffers.values():
            changes[held.first] += held.nbytes
            changes[-1 if held.last is None else max(held.last + 1, held.first)] -= held.nbytes
        reserved = list(itertools.accumulate(changes[:-1]))
        Trace.__init__(
            trace,
            layers,
            tensor_rows(layers, self._lives, {key: n for n, key in enumerate(self._buffers)}),
            [held.nbytes for held in self._buffers.values()],
            weight_bytes,
            reserved_bytes=reserved,
            peak_bytes=max(reserved, default=0) if self._thread is None else None,
            title=title,
            adapter=adapter,
        )
        return trace

    @property
    def _is_ours(self) -> bool:
        return self._thread in (None, threading.get_ident())

    def _now(self, allocates: bool = False) -> int:
        """The current layer, which is a new one if user code has made a new call."""
        call = _user_call() if self._thread is None else None
        # An allocation after a release is the next round of a loop over one line.
        if call is not None and (call != self._call or (allocates and self._call_released)):
            name = f"{os.path.basename(call.filename)}:{call.line}"
            self._layers.append(TracedLayer(name, call.function, (), (), (), 0))
            self._call, self._call_released, self._exports = call, False, {}
        return max(len(self._layers) - 1, 0)


def _user_call() -> Call | None:
    """None if the call runs a model, whose steps are the layers."""
    entry: FrameType = sys._getframe()
    while entry.f_back and entry.f_back.f_code.co_filename.startswith(_PACKAGE):
        entry = entry.f_back
    user = entry.f_back
    if user is None or entry.f_code.co_filename.startswith(_EXECUTION):
        return None
    function = entry.f_code.co_qualname.replace("BufferTensorData.__del__", "last reference")
    return Call(function, user.f_code.co_filename, user.f_lineno, user.f_lasti)
