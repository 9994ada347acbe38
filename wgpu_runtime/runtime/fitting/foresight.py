"""Finds what a run of several segments needs at the least, before any of them runs.

That is the most that one segment needs if the run *spills*: if all that lies between segments waits
on the host, where control flow then hands it on too.
"""

import contextlib
import math
from collections.abc import Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from wgpu_runtime.compiler import Program, Segment
from wgpu_runtime.dtypes import STORABLE, Array, stand_in
from wgpu_runtime.errors import Error, OutOfMemoryError, UnsupportedError
from wgpu_runtime.gpu import ALIGNMENT, Target
from wgpu_runtime.graph import (
    Layer,
    Model,
    guess_shape,
    infer_types,
    info_from_array,
    model_data,
    reads_of,
)
from wgpu_runtime.ops import Body, Call, Runner, Value, dense_spec
from wgpu_runtime.pytrees import key_of
from wgpu_runtime.runtime.fitting.cuts import padded
from wgpu_runtime.runtime.fitting.search import WORDS, Ends, Need, Search, beside_arena
from wgpu_runtime.runtime.plan_cache import BoundPlan, plan_key
from wgpu_runtime.runtime.planner import Bindings, Planner
from wgpu_runtime.runtime.record import Signature, aliases_of, record
from wgpu_runtime.runtime.weights import Weights

SPILLING_NOTE = "Tensors wait on the host around each loop, branch and layer of the host."

#: Inputs of up to so many integers may be counts, conditions or shapes, so their values are used.
_SMALL_INPUT = 8
_MOST_SEGMENTS = 20_000


class DependsOnDataError(UnsupportedError):
    @classmethod
    def at(cls, name: str) -> "DependsOnDataError":
        return cls(
            f"The shapes from {name!r} on depend on the inputs' values, so they cannot be planned "
            "ahead. Run the model and read worker.stats."
        )


def infer_results(
    model: Model, program: Program, segment: Segment, values: Mapping[str, Value]
) -> dict[str, Array]:
    """Stand-ins for what a layer that runs directly gives, from ONNX's inference."""
    layer, inputs = segment.steps[0].layer, []
    for name in segment.imports:
        if (value := values.get(name)) is None or not value.is_tensor:
            raise DependsOnDataError.at(name)
        inputs.append(info_from_array(name, stand_in(value.shape, value.dtype)))
    read = program.constants.keys() & reads_of(layer)
    constants = {name: program.constants[name].array() for name in read}
    types = infer_types(inputs, [layer], constants, model_data(model).opsets)
    results = {}
    for name in segment.exports:
        info = types.get(name)
        shape = info and guess_shape(info, -1)
        if info is None or info.dtype is None or not isinstance(shape, tuple) or -1 in shape:
            raise DependsOnDataError.at(name)
        results[name] = stand_in(shape, info.dtype)
    return results


def as_spilled(value: Value) -> Value:
    return Value(value.host if value.on_host else stand_in(value.shape, value.dtype))


def _unknown(like: Any) -> Value:
    """A tensor whose elements only a run can tell has a spec, and nothing on the host."""
    return Value(None, dense_spec(like.dtype, like.shape))


class Outlook(NamedTuple):
    #: None if the room is enough, as far as can be seen.
    need: Need | None = None
    #: It would not fit without spilling either, which takes a little room itself.
    is_hopeless: bool = False
    #: No layer was out of sight, behind a shape or a condition that depends on data.
    is_final: bool = False


class Foresight:
    def __init__(self, model: Model, target: Target) -> None:
        self._model, self._target = model, target
        self._known = LRUCache[Hashable, Any](256)
        self._outlook, self._room, self._segments = Outlook(), math.inf, 0

    @staticmethod
    def key(program: Program, inputs: Mapping[str, Value]) -> Hashable:
        """Runs with the same key have the same outlook."""
        return program, *[
            (name, x.spec, x.data is None, key_of(x.host)) if x.is_tensor else object()
            for name, x in zip(inputs, map(_seen, inputs.values()), strict=True)
        ]

    def outlook(
        self, program: Program, inputs: Mapping[str, Value], staying: Collection[str], room: float
    ) -> Outlook:
        """`staying` are the outputs that must end on the device."""
        key = self.key(program, inputs), frozenset(staying), room
        if key not in self._known:
            self._outlook, self._room, self._segments = Outlook(), room, 0
            values = {name: _seen(x) for name, x in inputs.items()}
            with contextlib.suppress(Error):  # The run will say what is wrong, if anything is.
                self.walk(program, values)
                kept = [values[x] for x in staying if x in values and values[x].is_tensor]
                total = sum(padded(x.nbytes) for x in kept)
                self._meet(Need(total + WORDS, "its outputs, which stay on the device"), total)
                self._outlook = self._outlook._replace(is_final=True)
            self._known[key] = self._outlook
        outlook: Outlook = self._known[key]
        return outlook

    def walk(self, program: Program, values: dict[str, Value]) -> None:
        for segment in program.segments:
            self._segments += 1
            step = segment.steps[0]
            if self._segments > _MOST_SEGMENTS or not step.call.is_cached:
                raise DependsOnDataError.at(step.layer.name)
            if segment.recordable:
                values.update(self._planned(program, segment, values))
            elif step.control:
                layer = step.layer
                inputs = [_handed_on(program, values, x) if x else None for x in layer.inputs]
                bodies = {key: _Body(self, x, program, values) for key, x in step.bodies.items()}
                runner = _Runner(layer, self._target)
                given = step.control.run(runner, *inputs, **{**layer.attributes, **bodies})
                results = [given] if isinstance(given, Value) else given
                values.update(zip(layer.outputs, results, strict=False))
            else:
                arrays = infer_results(self._model, program, segment, values)
                values.update((name, _unknown(x)) for name, x in arrays.items())

    def _planned(
        self, program: Program, segment: Segment, values: Mapping[str, Value]
    ) -> Mapping[str, Value]:
        imports = {name: _value(program, values, name) for name in segment.imports}
        for name in segment.by_value:
            if not imports[name].on_host:
                raise DependsOnDataError.at(name)
        # The caller's tensors and the state are on the device, and stay there.
        imports = {name: x if x.data else as_spilled(x) for name, x in imports.items()}
        bindings = Bindings.of(imports, None)
        key = plan_key(segment, imports, bindings), self._room
        if key not in self._known:
            self._known[key] = self._measured(program, segment, imports, bindings)
        exports, need, without_spilling = self._known[key]
        if need:
            self._meet(need, without_spilling)
        return dict(exports)

    def _measured(
        self, program: Program, segment: Segment, imports: Mapping[str, Value], bindings: Bindings
    ) -> tuple[Mapping[str, Value], Need | None, float]:
        ends, bare = Ends(spilled=frozenset(segment.exports)), math.inf
        plain: int | Error
        try:
            plan = Planner(program, segment, bindings, self._target, Weights()).plan(imports)
            bare = sum(plan.buffer_sizes) + sum(BoundPlan(program, segment, plan).weights.values())
            plain = int(bare) + beside_arena(plan, ends)
            if plain <= self._room:
                return plan.exports, None, 0
            bare += sum(plan.sizes[at] for at in plan.outputs) - ALIGNMENT * len(plan.uploads)
        except (OutOfMemoryError, UnsupportedError) as error:
            plain = error
        search = Search(program, segment, imports, ends, self._target, plain)
        need, flow = search.shortfall(self._room), search.flow
        exports = {x: flow.static.get(x) or _unknown(flow.specs[x]) for x in segment.exports}
        return exports, need, min(bare, need.nbytes) if need else 0

    def _meet(self, need: Need, without_spilling: float) -> None:
        if need.nbytes > self._room:
            most = max(self._outlook.need or need, need, key=lambda x: x.nbytes)
            self._outlook = Outlook(
                most, self._outlook.is_hopeless or without_spilling > self._room
            )


def _seen(value: Value) -> Value:
    """What is used of an input."""
    if value.spec or not value.is_tensor:
        return value._replace(host=None) if value.spec else value
    is_small = value.host.size <= _SMALL_INPUT and value.dtype.kind in "biu"
    return Value(np.array(value.host)) if is_small else _unknown(value)


def _value(program: Program, values: Mapping[str, Value], name: str) -> Value:
    if name in program.weights:
        return _unknown(program.constants[name])
    if name in values:
        return values[name]
    return Value(program.constants[name].array() if name in program.constants else None)


def _handed_on(program: Program, values: Mapping[str, Value], name: str) -> Value:
    return _value(program, values, name)._replace(data=None)


class _Runner(Runner):
    def __init__(self, layer: Layer, target: Target) -> None:
        self.layer, self._target = layer, target

    def call(self, call: Call, *values: Value) -> list[Value]:
        inputs = tuple(self.place(value).spec for value in values)
        signature = Signature(inputs, aliases_of([None] * len(inputs)))
        return list(record(call, signature, self._target).results)

    def read(self, value: Value) -> Array:
        if not value.on_host:
            raise DependsOnDataError.at(self.layer.name)
        return value.host

    def place(self, value: Value) -> Value:
        return value if value.spec or value.dtype not in STORABLE else _unknown(value)


class _Body(Body):
    def __init__(
        self, foresight: Foresight, program: Program, outer: Program, values: Mapping[str, Value]
    ) -> None:
        self.inputs, self.outputs = program.parameters, program.results
        self._walk, self._program = foresight.walk, program
        self._captures = {name: _value(outer, values, name) for name in program.captures}

    def __call__(self, *arguments: Value) -> list[Value]:
        given = zip(self.inputs, arguments, strict=True)
        values = {**self._captures, **{info.name: x for info, x in given}}
        self._walk(self._program, values)
        return [_handed_on(self._program, values, x) for x in self._program.outputs]
