"""Listens to the allocator, the layer loop and the queue, and writes down what they do.

Time is counted in layers. In a model these are its steps as they run, those of subgraphs
included. Outside one, each call from user code is a layer.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType
from typing import NamedTuple, Self

from wgpu_runtime.callers import PACKAGE, place
from wgpu_runtime.compiler import Program, Step
from wgpu_runtime.dtypes import UINT8, DType, Shape
from wgpu_runtime.gpu import LOCK, Buffer, Dispatch, Gpu, Lap, observers
from wgpu_runtime.graph import Model
from wgpu_runtime.memory import Allocation, Owner
from wgpu_runtime.ops import Value
from wgpu_runtime.profiling.lifetimes import Alias, Life, tensor_rows
from wgpu_runtime.profiling.modules import nodes_of
from wgpu_runtime.profiling.timeline import Stage, Timeline
from wgpu_runtime.profiling.trace import Trace

#: Calls into these files run models.
_RUNTIME = tuple(
    os.path.join(PACKAGE, x) for x in ("runtime", os.path.join("profiling", "comparison"))
)


class _UserCall(NamedTuple):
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
    #: It holds a user's input, which is shown but is none of the run's memory.
    is_borrowed: bool = False


class Journal:
    """An observer while it is entered. Its hooks run under the lock."""

    def __init__(self, *, one_run: bool) -> None:
        #: For one run, other threads' work is not ours, and nothing is user code.
        self._thread = threading.get_ident() if one_run else None
        self.timeline = Timeline()
        #: The stage at which each step began, less the steps within a planned If.
        self._starts: list[int] = []
        #: What was uploaded at the start of its plan.
        self._early: set[Life] = set()
        self._lives: list[Life] = []
        #: By the id of their allocation, with the reference that tells of its end.
        self._open: dict[int, tuple[Life, weakref.ref[Allocation]]] = {}
        self._reasons: dict[Life, str] = {}
        self._buffers: dict[int, Reservation] = {}
        self._laps: list[tuple[int, Gpu, Lap]] = []
        self._program: Program | None = None
        self._call: _UserCall | None = None
        self._call_released = self._is_starting = False
        self._user_tensors = itertools.count(1)
        #: Of the runs that were cut to fit.
        self._notes: dict[str, None] = {}

    def __enter__(self) -> Self:
        with LOCK:
            observers.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        with LOCK:
            observers.remove(self)
            self._open.clear()

    # Events of a run.

    def began(self, program: Program, model: Model) -> None:
        if self._is_ours:
            self._program, self._is_starting = program, True
            self.timeline.nodes = nodes_of(model)

    def fitted(self, notes: Iterable[str]) -> None:
        if self._is_ours:
            self._notes.update(dict.fromkeys(notes))

    def entered(self, step: Step) -> None:
        if self._is_ours:
            self._starts.append(len(self.timeline))
            self.inlined(step)

    def inlined(self, marker: Step | Program) -> None:
        """A step of a planned If begins, or its branch has ended."""
        if self._is_ours:
            # A recording may begin while another thread is within a body.
            with contextlib.suppress(KeyError):
                self.timeline.begin(marker)
            self._call, self._is_starting = None, False

    left = inlined

    def opened(self, arguments: Mapping[str, Value]) -> None:
        """A round of a body begins with these."""
        for name, value in arguments.items():
            if value.data is not None and (life := self._life_of(value.data)):
                life.name(str(name), value.dtype, value.shape, len(self.timeline))

    def worked(self, dispatches: Sequence[Dispatch]) -> None:
        if stage := self._stage():
            stage.dispatches += dispatches

    def compiled(self) -> None:
        if stage := self._stage():
            stage.warm_up = True

    def dispatched(self, gpu: Gpu, lap: Lap) -> None:
        if self._stage():
            self._laps.append((len(self.timeline) - 1, gpu, lap))

    def ran_on_host(self, op_type: str) -> None:
        """A step of an array function."""
        if self._is_ours and (now := self._now(True)) < len(self.timeline):
            self.timeline[now].op_type += f", {op_type} on the host"

    def planned(self, allocation: Allocation, layers_ago: int) -> None:
        """An upload has its place from the start of its plan."""
        if layers_ago and (life := self._life_of(allocation)):
            life.first = min([life.first, *self._starts[-1 - layers_ago :][:1]])
            self._early.add(life)

    def named(self, allocation: Allocation, dtype: DType, shape: Shape, name: str) -> None:
        """A layer gave it this type and shape, and unless it is scratch this name."""
        program = self._program
        if (
            self._is_ours
            and not self._life_of(allocation)
            and program
            and name in program.input_set
        ):
            self.allocated(allocation, is_borrowed=allocation.owner is not Owner.RUN)
        if name and self._is_ours and self.timeline:
            self.timeline[-1].gives(name)
        if (life := self._life_of(allocation)) and life.program is not None:
            if not name and life not in self._early:
                life.first = self._now()  # An If has the places of all its layers from its start.
            life.name(name, dtype, shape, self._now())
        elif life and not name:
            life.dtype, life.names[0] = dtype, life.names[0]._replace(shape=shape)

    # Events of memory.

    def allocated(self, allocation: Allocation, is_borrowed: bool = False) -> None:
        if not self._is_ours:
            return
        program = self._program if self._thread is not None or _user_call() is None else None
        (buffer, offset, _), nbytes, now = allocation.range, allocation.nbytes, self._now(True)
        life = Life((nbytes,), UINT8, nbytes, buffer.id, offset + allocation.skip, now, program)
        if program is None:
            life.name(f"tensor {next(self._user_tensors)}", UINT8, life.shape, now)
        self._lives.append(life)
        self._follow(allocation, life)
        held = self._buffers.setdefault(buffer.id, Reservation(buffer.nbytes, now, None, True))
        held.is_borrowed &= is_borrowed

    def succeeded(self, allocation: Allocation, successor: Allocation) -> None:
        """Its place goes on as another allocation."""
        if found := self._open.pop(id(allocation), None):
            self._follow(successor, found[0])

    def moved(self, allocation: Allocation, target: Allocation) -> None:
        before = self._life_of(allocation)
        self._end(id(allocation), "a move to another buffer")
        if before and (life := self._life_of(target)):
            life.shape, life.dtype, life.program = before.shape, before.dtype, before.program
            life.names = [alias._replace(first=life.first) for alias in before.names[-1:]]
            life.was_moved = True
        self.succeeded(target, allocation)

    def wrapped(self, allocation: Allocation, dtype: DType, shape: Shape, name: str) -> None:
        """User code was given a tensor over it."""
        life = self._life_of(allocation)
        if life is None or life.program is not None:
            return
        if life.is_wrapped:
            name = name or f"view {len(life.names)} of {life.names[0].name}"
            life.names.append(Alias(name, dtype, shape, self._now()))
        else:
            life.is_wrapped = True
            self.named(allocation, dtype, shape, "")

    def read_back(self, allocation: Allocation) -> None:
        if life := self._life_of(allocation):
            life.readbacks.append(self._now())

    def releasing(self, allocation: Allocation, reason: str) -> None:
        """One of its holders lets go. It ends with the last."""
        if life := self._life_of(allocation):
            self._reasons[life] = reason

    def _life_of(self, allocation: Allocation) -> Life | None:
        life, reference = self._open.get(id(allocation), (None, None))
        return life if reference and reference() is allocation else None

    def _follow(self, allocation: Allocation, life: Life) -> None:
        self._end(key := id(allocation))
        self._open[key] = life, weakref.ref(allocation, functools.partial(self._dropped, key))

    def _dropped(self, key: int, reference: object) -> None:
        def end() -> None:
            if self._open.get(key, (None, None))[1] is reference:
                self._end(key)

        LOCK.defer(end)

    def _end(self, key: int, reason: str = "") -> None:
        if found := self._open.pop(key, None):
            life = found[0]
            unsaid = "the end of its last reference" if life.names else "its layer's end"
            life.released_by = reason or self._reasons.pop(life, unsaid)
            life.last, self._call_released = max(self._now(), life.first), True

    def destroyed(self, buffer: Buffer) -> None:
        if reservation := self._buffers.get(buffer.id):
            reservation.last = len(self.timeline) - 1

    # The result.

    def fill(self, trace: Trace, weight_bytes: int, title: str, adapter: str = "") -> Trace:
        """Wait for the timestamps, and make `trace` the record of what was heard."""
        for gpu in {gpu for _, gpu, _ in self._laps}:
            gpu.flush()
            adapter = adapter or gpu.adapter.summary
        for index, laps in itertools.groupby(self._laps, lambda lap: lap[0]):
            times = [lap.seconds(gpu.wait) for _, gpu, lap in laps]
            self.timeline[index].seconds = None if None in times else sum(filter(None, times))
        stages = self.timeline or [Stage("start", "")] * bool(self._lives)
        layers = [stage.row() for stage in stages]
        changes = [0] * (len(layers) + 1)
        counted = [held for held in self._buffers.values() if not held.is_borrowed]
        for life in self._lives:  # A run may have begun, and failed before its first layer.
            life.first = min(life.first, len(layers) - 1)
            life.last = life.last and min(life.last, len(layers) - 1)
            life.names = [x._replace(first=min(x.first, len(layers) - 1)) for x in life.names]
        for held in counted:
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
            peak_bytes=max(reserved, default=0)
            if self._thread is None or self._notes
            else sum(x.nbytes for x in counted),
            title=title,
            adapter=adapter,
        )
        trace.notes = tuple(self._notes)
        return trace

    @property
    def _is_ours(self) -> bool:
        return self._thread in (None, threading.get_ident())

    def _stage(self) -> Stage | None:
        """The one that present work counts for."""
        if not self._is_ours:
            return None
        self._now()
        if not self.timeline:
            self.timeline.append(Stage("start", ""))
        return self.timeline[-1]

    def _now(self, allocates: bool = False) -> int:
        """The current layer, which is a new one if user code has made a new call."""
        call = _user_call() if self._thread is None else None
        # An allocation after a release is the next round of a loop over one line.
        if call is not None and (call != self._call or (allocates and self._call_released)):
            name = os.path.basename(place(call.filename, call.line))
            self.timeline.append(Stage(name, call.function))
            self._call, self._call_released, self._is_starting = call, False, False
        return max(len(self.timeline) - 1 + self._is_starting, 0)


def _user_call() -> _UserCall | None:
    """None if the call runs a model, whose steps are the layers."""
    entry: FrameType = sys._getframe()
    while entry.f_back and entry.f_back.f_code.co_filename.startswith(PACKAGE):
        entry = entry.f_back
    user = entry.f_back
    if user is None or entry.f_code.co_filename.startswith(_RUNTIME):
        return None
    function = entry.f_code.co_qualname.replace("Journal._dropped", "last reference")
    return _UserCall(function, user.f_code.co_filename, user.f_lineno, user.f_lasti)
