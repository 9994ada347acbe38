"""`Run`: one execution of a model. It finds each segment's plan, and hands out the results."""

import contextlib
import enum
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from wgpu_runtime.compiler import Program, Segment
from wgpu_runtime.dtypes import STORABLE
from wgpu_runtime.errors import Error, OutOfMemoryError, UnsupportedError
from wgpu_runtime.gpu import notify, observers
from wgpu_runtime.memory import Allocation, Owner, Tensor, TensorAllocator, allocation_of, is_owned
from wgpu_runtime.ops import Value
from wgpu_runtime.runtime.capture import Capture, can_capture
from wgpu_runtime.runtime.cursor import Cursor
from wgpu_runtime.runtime.fitting.cuts import padded
from wgpu_runtime.runtime.fitting.foresight import SPILLING_NOTE
from wgpu_runtime.runtime.fitting.pieces import Piece
from wgpu_runtime.runtime.fitting.schedule import Schedule
from wgpu_runtime.runtime.fitting.search import Ends
from wgpu_runtime.runtime.fitting.tiling import Tiling
from wgpu_runtime.runtime.inputs import check_together
from wgpu_runtime.runtime.outputs import Targets, separate
from wgpu_runtime.runtime.plan_cache import BoundPlan
from wgpu_runtime.runtime.planner import Bindings
from wgpu_runtime.runtime.prepared import Prepared
from wgpu_runtime.runtime.replay import Replayer
from wgpu_runtime.runtime.scope import Scope


class Mode(enum.Enum):
    #: `Worker.run`: the outputs are read back from their places in the arena.
    READ_BACK = enum.auto()
    #: `Worker.execute`: each output is written to the buffer that the user will get.
    ON_DEVICE = enum.auto()
    #: In the places of READ_BACK. A layer's inputs can be seen until it is disposed of.
    STEPS = enum.auto()
    #: The same, but it makes no plan unless the storage was given shapes.
    BY_HAND = enum.auto()


class Thrift(enum.IntEnum):
    """A run that does not fit is tried again with the next of these."""

    NONE = enum.auto()
    #: It starts with no arena, and its state gets no room to grow in.
    TIGHT = enum.auto()
    #: All that lies between its segments waits on the host too.
    SPILLING = enum.auto()


class Run:
    def __init__(
        self,
        prepared: Prepared,
        program: Program,
        inputs: dict[str, Any],
        mode: Mode,
        thrift: Thrift = Thrift.NONE,
    ) -> None:
        self.prepared, self.mode = prepared, mode
        replayer = Replayer(prepared.pool, "an input", prepared.counter) if prepared.pool else None
        self.scope = Scope(program, replayer, inputs)
        #: The tensors of `set_output`, once the outputs are in them.
        self.written: dict[str, Tensor] = {}
        #: If the next `Worker.run` can repeat this one.
        self.capture: Capture | None = None
        #: The plan of the model's one segment, if that was replayed in one go.
        self._replayed: BoundPlan | None = None
        self._inputs, self._thrift = inputs, thrift
        self._is_whole = mode in (Mode.READ_BACK, Mode.ON_DEVICE)
        self._targets: Targets | None = None
        self._cursor: Cursor | Tiling | None = None
        self._epoch: int | None = None

    @property
    def is_open(self) -> bool:
        """It has started, and is neither finished nor released."""
        return self._epoch is not None

    def start(self, targets: Mapping[str, Tensor]) -> None:
        scope, state, inputs = self.scope, self.prepared.state, self._inputs
        carried = state.current(inputs)
        if self.mode is not Mode.BY_HAND:
            check_together(self.prepared.model, scope.program.inputs, {**inputs, **carried})
        if self._is_whole:
            for name in filter(inputs.__contains__, scope.program.inputs):
                scope.put(name, scope.value_of(inputs[name]))
            if observers and scope.replayer:
                for name, value in scope.values.items():
                    scope.replayer.named(name, value)
        if self.mode is Mode.READ_BACK:
            scope.inputs = {}  # Or it would keep the caller's tensors alive until the next run.
        for name, value in carried.items():
            scope.put(name, value)
        if carried and scope.replayer:
            scope.replayer.hold(carried)
            if state.faults is not None:
                scope.replayer.inherit(state.faults)
        self._epoch = state.epoch
        self._targets = Targets(scope, targets, inputs) if targets else None
        if self.mode is Mode.READ_BACK:
            self._inputs = dict.fromkeys(inputs)
        if self._is_whole and self.may_spill:
            self._look_ahead()

    @property
    def may_spill(self) -> bool:
        pool = self.prepared.pool
        return self.scope.program.has_parts and pool is not None and pool.budget_bytes is not None

    def _look_ahead(self) -> None:
        """Refuse a run that cannot fit, and spill if an earlier one like it had to."""
        prepared, scope = self.prepared, self.scope
        fitter, foresight, budget = (
            prepared.fitter,
            prepared.foresight,
            scope.device.pool.budget_bytes,
        )
        assert fitter is not None and foresight is not None and budget is not None
        prepared.weights.unpin()
        taken = fitter.taken(scope.device.word_bytes)
        key = foresight.key(scope.program, scope.values), self.mode, budget - taken
        if self._thrift is Thrift.SPILLING or key in prepared.spilling:
            self._thrift = Thrift.SPILLING
            scope.device.spills = prepared.spilling[key] = True
            notify("fitted", [SPILLING_NOTE])
        outlook = foresight.outlook(scope.program, scope.values, self._handed_out(), budget - taken)
        # State that is updated in place may take less than a run that spills.
        if outlook.need and (
            scope.device.spills or (outlook.is_hopeless and not prepared.state.values)
        ):
            raise outlook.need.error(budget, taken, outlook.is_final)

    def _handed_out(self) -> frozenset[str]:
        """The results that the user gets in new device tensors."""
        results = self.scope.program.output_set - self.prepared.state.sources
        written = self._targets.tensors if self._targets else ()
        return results.difference(written) if self.mode is Mode.ON_DEVICE else frozenset()

    def finish(self, then: Callable[["Run"], Any] = lambda run: None) -> Any:
        """Hand out the outputs, call `then`, and if all that went well move the state on. Once."""
        epoch, self._epoch, self._cursor = self._epoch, None, None
        if epoch is None:
            return None
        scope, state = self.scope, self.prepared.state
        if scope.replayer and scope.replayer.spills and self.prepared.fitter:
            self.prepared.fitter.vacate()
            for name in self._handed_out() & scope.values.keys():
                if scope.values[name].is_tensor and scope.values[name].dtype in STORABLE:
                    scope.put(name, scope.on_device(name)._replace(host=None))
        made = separate(scope, state.sources, self._targets.tensors if self._targets else ())
        if self._targets is not None:
            self._targets.fill()
            self.written = self._targets.tensors
        faults = scope.replayer.faults if scope.replayer else None
        if made and faults is not None:
            faults = scope.device.fault_word()  # Not that of an input, which other runs share.
        result = then(self)
        if made and epoch == state.epoch:
            state.advance(made, self._inputs, faults)
            for name in state.outputs:
                self._inputs.pop(name, None)
        return result

    def try_capture(self, inputs: Mapping[str, Any]) -> None:
        if self._replayed and not self.prepared.state.pairs:
            commands = self._replayed.commands[0]
            if can_capture(self.scope, commands, inputs):
                self.capture = Capture(self.scope, commands, inputs, self.prepared.results)

    def close(self, reason: str, allocator: TensorAllocator) -> None:
        self._cursor = self._targets = self._epoch = self._replayed = self.capture = None
        self.written = {}
        self.scope.close(reason, allocator)
        if self.scope.replayer is not None and self.prepared.plans is not None:
            self.scope.replayer.close()
            self.prepared.plans.end_run()

    def replay(self, scope: Scope, segment: Segment) -> bool:
        """All of a segment's layers in one go. False if they do not fit, and need a cursor."""
        imports = scope.imports(segment)
        bound = self._plan(scope, segment, imports, create=True)
        if not isinstance(bound, BoundPlan):
            return False
        assert self.prepared.plans is not None
        state, targets = self.prepared.state, self._targets_in(scope, bound)
        for name, value in self.prepared.plans.replay(
            bound, scope.device, imports, targets, state
        ).items():
            scope.bind(name, value)
        for name in segment.consumed:
            scope.release(name, "the end of its last reader")
        if scope is self.scope and len(scope.program.segments) == 1:
            self._replayed = bound
        return True

    def enter(self, segment: Segment) -> Cursor | Tiling:
        """The cursor over this segment of the model."""
        if self._cursor is None or self._cursor.segment is not segment:
            self.capture, self._cursor = None, self.cursor(self.scope, segment)
        return self._cursor

    def cursor(self, scope: Scope, segment: Segment) -> Cursor | Tiling:
        prepared, plans, is_main = self.prepared, self.prepared.plans, scope is self.scope
        if segment.recordable and plans is not None:
            is_whole, by_hand = self._is_whole or not is_main, self.mode is Mode.BY_HAND
            keeps = "none" if is_whole else "shown" if by_hand and prepared.has_shapes else "all"
            # Without a plan, the layers before a faulty one still run, and can be looked at.
            with contextlib.suppress(*() if is_whole else [Error]):
                create = is_whole or not by_hand or prepared.has_shapes
                bound = self._plan(scope, segment, scope.imports(segment), create)
                if isinstance(bound, Schedule):
                    hands_out = is_main and self.mode is not Mode.READ_BACK
                    return Tiling(scope, segment, prepared, bound, hands_out)
                if bound is not None:
                    targets = self._targets_in(scope, bound)
                    plans.reserve(bound, scope.device)
                    planned = bound.plan, plans.arena
                    return Cursor(scope, segment, prepared, planned, targets, keeps)
        elif self._thrift > Thrift.NONE and prepared.fitter is not None:
            prepared.fitter.vacate()
        return Cursor(scope, segment, prepared)

    def _targets_in(self, scope: Scope, bound: BoundPlan) -> dict[int, Allocation]:
        is_direct = scope is self.scope and not scope.device.spills
        return self._targets.slots(bound.plan) if self._targets and is_direct else {}

    def _plan(
        self, scope: Scope, segment: Segment, imports: Mapping[str, Value], create: bool
    ) -> BoundPlan | Schedule | None:
        if isinstance(scope.program, Piece):
            return scope.program.bound
        state, is_main = self.prepared.state, scope is self.scope and not scope.device.spills
        # Only what the model's last segment gives to be read back can stay in the arena.
        stays = (
            is_main and self.mode is not Mode.ON_DEVICE and segment is scope.program.segments[-1]
        )
        bindings = Bindings.of(imports, state.sources if stays else None)
        if state.values and is_main:
            holders = Counter([value.data for value in scope.values.values()])
            own = frozenset(
                [
                    pair
                    for pair in state.pairs
                    if (value := imports.get(pair[0])) is not None
                    and value.data is state.values[pair[0]].data is not None
                    and holders[value.data] == 1
                ]
            )
            growable = own if self._thrift is Thrift.NONE else frozenset()
            bindings = Bindings(*bindings[:2], own, growable)
        plans, fitter = self.prepared.plans, self.prepared.fitter
        question = scope.program, segment, imports, bindings
        assert plans is not None and fitter is not None
        if not create or (scope.device.pool.budget_bytes is None and not fitter.schedules):
            try:
                return plans.find(*question, create)
            except (OutOfMemoryError, UnsupportedError):
                pass  # A tensor may be beyond the device's limits.
        return fitter.find(*question, self._ends(scope, segment), scope.device.word_bytes)

    def _ends(self, scope: Scope, segment: Segment) -> Ends:
        if scope.device.spills:
            return Ends(spilled=frozenset(segment.exports))
        if scope is not self.scope:
            return Ends()
        results = scope.program.output_set - self.prepared.state.sources
        if self.mode is Mode.ON_DEVICE:
            written = frozenset(self._targets.tensors if self._targets else ())
            return Ends(handed_out=self._handed_out(), written=written)
        if self.mode is not Mode.READ_BACK:
            return Ends()
        earlier = [scope.values[name] for name in results & scope.values.keys()]
        # One that is not the run's own is copied first.
        sizes = [
            padded(x.data.nbytes) * (1 + (x.data.owner is not Owner.RUN)) for x in earlier if x.spec
        ]
        return Ends(read_back=results, later_bytes=sum(sizes))

    def has_made(self, tensor: Tensor) -> bool:
        """Whether it is over memory of this run, as a reshape of a peeked output is."""
        memory = allocation_of(tensor) if is_owned(tensor) else None
        return memory is not None and memory.owner in (Owner.RUN, Owner.ARENA)

    def is_shared(self, name: str) -> bool:
        """Whether the tensor that is shown for this name has memory that others need."""
        memory = allocation_of(self.scope.shown[name][0])
        if memory is None or (
            self._epoch is None and self._is_whole and name in self.scope.program.output_set
        ):
            return False
        return self.scope.has_other_name(memory, name)
