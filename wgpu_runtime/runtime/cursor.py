"""Runs a segment's layers one at a time: in the places of its plan, or else from the pool."""

from collections.abc import Mapping
from typing import Any

from wgpu_runtime.compiler import Segment, Step, Use
from wgpu_runtime.gpu import notify, observers
from wgpu_runtime.memory import Allocation, Owner, has_aliases
from wgpu_runtime.ops import RUN_COUNTER, Value
from wgpu_runtime.runtime.arena import Arena
from wgpu_runtime.runtime.plan import Plan, PlannedLayer
from wgpu_runtime.runtime.prepared import Prepared
from wgpu_runtime.runtime.record import InputSpec, Signature, aliases_of, host_inputs, input_of
from wgpu_runtime.runtime.scope import Scope


class Cursor:
    """A layer strays from the plan if user code has replaced its inputs, or gone back to it.

    `targets` fill some of the plan's outputs. `keeps` says of an input that a layer is about to
    write over whether user code may still look at it: "all" do, those "shown", or "none".
    """

    def __init__(
        self,
        scope: Scope,
        segment: Segment,
        prepared: Prepared,
        planned: tuple[Plan, Arena] | None = None,
        targets: Mapping[int, Allocation] | None = None,
        keeps: str = "none",
    ) -> None:
        self.segment = segment
        self._scope, self._planned = scope, planned
        self._weights, self._state = prepared.weights, prepared.state
        self._targets, self._keeps = targets or {}, keeps
        self._next = segment.steps[0].index
        self._uploads = set(planned[0].uploads if planned else ())
        self._counter = planned and RUN_COUNTER in planned[0].users and scope.device.next_count()

    def execute(self, step: Step) -> list[Value]:
        if step.index < self._next:
            self._planned = None
        self._next, layer = step.index + 1, None
        if self._planned:
            plan, arena = self._planned
            arena.evict(before=step.index)
            layer = plan.layer(step.index - self.segment.steps[0].index)
        signature = Signature((), ())
        try:
            signature, memories = self._gather(step, layer)
            if step.is_on_host:
                return [Value(x) for x in step.call(None, host_inputs(signature))]
            self._scope.device.title = step.title
            if layer is None or not self._follows(layer, signature, memories):
                return self._scope.device.run(step.call, signature, memories)
            return self._replay(step, layer, memories)
        except Step.ERRORS as error:
            raise step.explain(error, host_inputs(signature)) from error.__cause__

    def _gather(self, step: Step, layer: PlannedLayer | None) -> tuple[Signature, list[Any]]:
        scope, constants = self._scope, self._scope.program.constants
        inputs: list[InputSpec] = [None] * len(step.arguments)
        memories: list[Any] = [None] * len(inputs)
        weights = {}
        for at, argument in enumerate(step.arguments):
            if argument is None:
                continue
            name, use, _ = argument
            if constant := constants.get(name):
                inputs[at] = self._weights.input(argument, constant)
                if use is Use.DEVICE:
                    weights[at] = self._weights.value(argument, constant).data
                continue
            value = scope.on_host(name) if use is Use.HOST else scope.get(name)
            inputs[at] = input_of(value, use)
            if use is Use.DEVICE:
                slot = layer and layer.slots[at]
                if (
                    not value.spec
                    and layer
                    and slot in self._uploads
                    and inputs[at] == layer.recording.signature.inputs[at]
                ):
                    self._uploads.remove(slot)
                    value = scope.on_device(name, self._place(slot, step))
                value = value if value.spec else scope.on_device(name)
                memories[at] = value.data
        signature = Signature(tuple(inputs), aliases_of(memories))
        return signature, [weights.get(at, memory) for at, memory in enumerate(memories)]

    def _follows(self, layer: PlannedLayer, signature: Signature, memories: list[Any]) -> bool:
        """Whether the layer has its planned inputs, and those that it writes to are the run's."""
        assert self._planned is not None
        plan, arena = self._planned
        for at in (*layer.recording.overwritten, *layer.recording.signature.growable):
            memory, slot = memories[at], plan.slots[layer.slots[at]]
            if memory.owner is Owner.ARENA:
                is_ours = slot.buffer is not None and memory.range == arena.range_of(slot)
            else:
                is_ours = memory.owner is Owner.RUN or memory is self._targets.get(layer.slots[at])
            if not is_ours:
                return False
        return signature[:2] == layer.recording.signature[:2]

    def _replay(self, step: Step, layer: PlannedLayer, memories: list[Any]) -> list[Value]:
        scope, recording, gone = self._scope, layer.recording, []
        for at in recording.overwritten:
            name = step.arguments[at].name  # type: ignore[union-attr]
            if self._is_wanted(name, memories[at]):
                memories[at] = self._set_aside(memories[at], layer.slots[at])
            else:
                gone.append(name)
        memories += [self._place(slot, step) for slot in layer.slots[recording.inputs :]]
        self._state.is_overwritten |= any(name in self._state.values for name in gone)
        results = scope.device.replay(recording, memories, self._counter)
        for name in gone:
            scope.release(name, f"{step.title}, which wrote its result over it")
        return results

    def _place(self, number: Any, step: Step) -> Allocation:
        assert self._planned is not None
        plan, arena = self._planned
        slot, nbytes = plan.slots[number], plan.sizes[number]
        if slot.buffer is None:
            memory = self._targets.get(number) or self._scope.device.allocate(nbytes)
        else:
            memory = arena.occupy(slot, nbytes)
        if observers:
            notify("planned", memory, step.index - slot.first)
        return memory

    def _is_wanted(self, name: str, memory: Allocation) -> bool:
        scope = self._scope
        if memory.owner is Owner.USER or memory.owner is Owner.EXTERNAL:
            return False  # An output that the caller has lent for this.
        if self._keeps == "all" or (
            name in scope.shown and (self._keeps == "shown" or has_aliases(scope.shown[name][0]))
        ):
            return True
        is_seen = memory.shown is not None and name not in scope.shown
        return is_seen or scope.has_other_name(memory, name)

    def _set_aside(self, memory: Allocation, number: Any) -> Allocation:
        """Move the values to a staging copy, and return their old place for the layer's result."""
        assert self._planned is not None
        plan, arena = self._planned
        copy = memory.copy(purpose="staging")
        place = Allocation(memory.device, memory.lease, memory.range, memory.nbytes, memory.owner)
        if place.owner is Owner.ARENA:
            arena.track(place, plan.slots[number])
        if observers:
            notify("succeeded", memory, place)
        memory.move_to(copy, Owner.RUN)
        return place
