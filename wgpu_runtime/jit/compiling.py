"""`compile`: traces a function of tensors into a model."""

import functools
import gc
import inspect
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np
from cachetools import LRUCache

from wgpu_runtime.arrays import (
    STREAMS,
    Builder,
    Operand,
    Stream,
    Traced,
    as_operand,
    assign,
    cell_of,
    device_of,
    from_pairs,
    is_tracing,
    pairs_of,
)
from wgpu_runtime.callers import warn
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import Model, settled
from wgpu_runtime.jit.calls import free_activations, run_model
from wgpu_runtime.jit.graphs import build_model
from wgpu_runtime.jit.guard_builder import GuardBuilder, hashes_by_value
from wgpu_runtime.jit.guards import Guard
from wgpu_runtime.jit.observing import CodeOrigin, origin_of
from wgpu_runtime.memory import (
    Device,
    Tensor,
    Watch,
    active_trace,
    check_writable,
    device_or_default,
    shares_memory,
)
from wgpu_runtime.ops import revision
from wgpu_runtime.pytrees import Flat, Identity, flatten, key_of, unflatten

_MAX_TRACES = 16
#: Only so many of the latest traces keep their activations' memory.
_WARM_TRACES = 3
#: So many calls in a row that each needed a trace earn a warning.
_WASTED_TRACES = 32
#: A warning names no more than so many causes of each kind.
_MAX_NAMED = 6


class _NoGraphError(InputError, AttributeError):
    """Also an AttributeError, for `hasattr` and completion in a notebook."""


@dataclass
class _Trace:
    model: Model
    #: The function's result, with placeholders for the model's first outputs.
    treedef: Any
    #: From the position of an input that the function writes to, or returns, to that output's.
    written: dict[int, int]
    returned: dict[int, int]
    captures: list[Watch]
    guards: list[Guard]
    device: Device | None
    #: The random streams that it draws from. Their states are the last inputs and outputs.
    streams: list[Stream]
    #: The positions of the inputs and outputs that are complex, which the model has as pairs.
    complex_inputs: list[int]
    complex_outputs: list[int]

    def is_current(self) -> bool:
        for read, matches in self.guards:
            if not matches(read()):
                return False
        return all(x.is_current() for x in self.captures)


class CompiledFunction(Model):
    """Call it like the function. As a `Model`, it is the graph of its latest call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            self._signature = inspect.signature(function)
        except (TypeError, ValueError):
            raise InputError(f"compile() takes a Python function, not {function!r}.") from None
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._traces: LRUCache[Hashable, _Trace] = LRUCache(_MAX_TRACES)
        #: The models that keep their activations, the latest last.
        self._warm: list[Model] = []
        self._warned: set[str] = set()
        self._latest: Model | None = None
        self._misses = 0
        self._lock = threading.RLock()

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if is_tracing():
            return self._function(*arguments, **named)
        trace, operands = self._trace_for(arguments, named)
        _check_writes(trace, operands)
        device = device_or_default(device_of(operands) or trace.device)
        inputs = {info.name: x for info, x in zip(trace.model.inputs, operands, strict=False)}
        for position in trace.complex_inputs:
            inputs[trace.model.inputs[position].name] = pairs_of(operands[position])
        if trace.streams:
            results = _run_and_draw(trace, inputs, device)
        else:
            results = run_model(trace.model, inputs, device)
        for position in trace.complex_outputs:
            results[position] = from_pairs(results[position])
        for position, output in trace.written.items():
            if isinstance(target := operands[position], Tensor):
                assign(target, results[output])
            else:
                target[...] = results[output].numpy()
        for position, output in trace.returned.items():
            if isinstance(same := operands[position], Tensor):
                results[output] = same
        return unflatten(trace.treedef, results)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def model_for(self, /, *arguments: Any, **named: Any) -> Model:
        """The graph for arguments like these. Nothing runs, and no device is needed."""
        return self._trace_for(arguments, named)[0].model

    def _settled(self) -> Model:
        if self._latest is None:
            raise _NoGraphError(
                "This function has no graph yet. Call it first, or give compile() example "
                "arguments after the function."
            )
        return self._latest

    def __repr__(self) -> str:
        return f"CompiledFunction({self._title!r}, {self._latest or 'not yet traced'})"

    def _repr_html_(self) -> Any:
        return self._latest and self._latest._repr_html_()

    @property
    def _title(self) -> str:
        return getattr(self._function, "__name__", "function").strip("<>")

    def _trace_for(self, arguments: Any, named: Any) -> tuple[_Trace, list[Operand]]:
        call = self._signature.bind(*arguments, **named)
        flat = flatten(dict(call.arguments), _is_array)
        operands = list(map(_as_operand, flat.leaves))
        key = revision(), _static_key(flat), *[(x.shape, x.dtype) for x in operands]
        with self._lock:
            trace = self._traces.get(key)
            if trace is not None and trace.is_current():
                self._misses = 0
            else:
                if stale := self._traces.pop(key, None):
                    self._warm = [x for x in self._warm if x is not stale.model]
                trace = self._traces[key] = self._trace(call, flat._replace(leaves=operands))
                self._count_miss()
            if self._latest is not trace.model:
                self._latest = trace.model
                self._warm = [*(x for x in self._warm if x is not trace.model), trace.model]
                if len(self._warm) > _WARM_TRACES:
                    free_activations(self._warm.pop(0))
        return trace, operands

    def _count_miss(self) -> None:
        self._misses += 1
        if self._misses == _WASTED_TRACES:
            warn(
                f"{self._title} was traced anew in {_WASTED_TRACES} calls in a row, which is slow. "
                "Keep its shapes the same, and pass whatever changes as a tensor or a NumPy "
                "argument, such as np.float32(value)."
            )

    def _trace(self, call: inspect.BoundArguments, flat: Flat, is_retry: bool = False) -> _Trace:
        builder = Builder(given_device := device_of(flat.leaves))
        names = list(map(builder.fresh_name, _names(flat)))
        given = [
            builder.value(name, x.dtype, x.shape)
            for name, x in zip(names, flat.leaves, strict=True)
        ]
        guards = GuardBuilder([self._function, *flat.static])
        call.arguments.update(unflatten(flat.treedef, given))
        token = active_trace.set(builder)
        try:
            value = guards.run(functools.partial(self._function, *call.args, **call.kwargs))
            _check_containers(flat, given, flatten(dict(call.arguments), _is_array))
            result = flatten(value, _is_array)
            results = list(zip(_names(result), map(as_operand, result.leaves), strict=True))
            positions = {id(x): at for at, x in enumerate(given)}
            found = enumerate(positions.get(id(x)) for x in result.leaves)
            returned = {at: output for output, at in found if at is not None}
            written = {}
            for at in (at for at, x in enumerate(given) if cell_of(x).name != names[at]):
                written[at] = returned.get(at, len(results))
                if at not in returned:
                    results.append((f"{names[at]}_written", given[at]))
            if not results:
                raise InputError(
                    f"{self._title} neither returns a tensor nor writes to one, so there is "
                    "nothing to compile. Return its results."
                )
            states = {stream: entry for stream, entry in builder.states.items() if entry[0]}
            names += [name for name, _ in states.values()]
            results += [(f"{name}_written", state) for name, state in states.values()]
            outputs = {builder.fresh_name(name): builder.traced(x) for name, x in results}
            model = build_model(builder, self._title, names, outputs)
        finally:
            builder.close()
            active_trace.reset(token)
        if builder.seeded:
            gc.collect()  # Perhaps only a cycle keeps them.
        if builder.seeded and not is_retry:
            # The function memoized a generator, which a second trace finds outside and draws on.
            return self._trace(call, flat, is_retry=True)
        if builder.seeded:
            raise InputError(
                f"{self._title} seeds a generator in each call and keeps it, which a compiled "
                "function cannot do. Make the generator outside."
            )
        self._warn_of(guards.effects, guards.unwatched)
        device = None if given_device else builder.device
        ends = (
            [at for at, x in enumerate(each) if x.dtype.kind == "c"]
            for each in (given, outputs.values())
        )
        outside = builder.captures, guards.guards, device, list(states)
        return _Trace(model, result.treedef, written, returned, *outside, *ends)

    def _warn_of(self, effects: list[str], unwatched: list[str]) -> None:
        """One warning for a trace, unless those of earlier traces have named it all."""
        if self._warned.issuperset(effects + unwatched):
            return
        sentences = []
        if effects:
            sentences.append(
                f"{self._title} {_listed(effects)}. That happens only while it is traced: later "
                "calls skip it and reuse the values from then. Do it outside the function, and "
                "pass the result as a tensor or a NumPy argument, such as np.float32(value)."
            )
        if unwatched:
            sentences.append(
                f"{self._title} uses {_listed(unwatched)}, which compile() cannot watch for "
                "changes, being too large or opaque. Pass what changes as an argument, and keep "
                "a large constant in a tensor, a tuple or a read-only array."
            )
        warn(" ".join(sentences))
        self._warned.update(effects + unwatched)


def _run_and_draw(trace: _Trace, inputs: dict[str, Operand], device: Device) -> list[Tensor]:
    first = -len(trace.streams)
    with STREAMS:
        for name, stream in zip(trace.model.inputs[first:], trace.streams, strict=True):
            inputs[name] = stream.on(device)
        results = run_model(trace.model, inputs, device)
        for stream, state in zip(trace.streams, results[first:], strict=True):
            stream.resume(state)
    return results


def _listed(phrases: list[str]) -> str:
    unique = list(dict.fromkeys(phrases))
    rest = f" and {len(unique) - _MAX_NAMED} more" if len(unique) > _MAX_NAMED else ""
    return ", ".join(unique[:_MAX_NAMED]) + rest


def _is_array(value: object) -> bool:
    return hasattr(type(value), "__array__") or hasattr(type(value), "__dlpack__")


def _as_operand(value: Any) -> Operand:
    operand = as_operand(value)
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        assert isinstance(operand, np.ndarray)
        operand.flags.writeable = False  # It is a copy, where a write would be lost.
    return operand


def _names(flat: Flat) -> list[str]:
    """`parts_0` for `parts[0]`. A path that starts with no dict's key starts with `output`."""
    prefix = () if isinstance(flat.treedef, dict) else ("output",)
    return ["_".join(map(str, (*prefix, *path))) or "output" for path in flat.paths]


def _static_key(flat: Flat) -> Hashable:
    """The key of all in the arguments but their tensors and arrays."""
    states = []
    for value in flat.static:
        kind = type(value)
        has_fields = is_dataclass(kind) or isinstance(value, dict | list | slice)
        if kind.__hash__ is None and not has_fields:
            raise InputError(
                f"A compiled function cannot take a {kind.__name__}, since it could not tell when "
                "that changes. Pass tensors, arrays, numbers and strings, alone or in lists and "
                "dicts."
            )
        # Equal objects share a trace, and neither `==` nor a dataclass's fields need cover all.
        if (has_fields or hashes_by_value(kind)) and origin_of(kind.__module__) is CodeOrigin.USER:
            states.append(getattr(value, "__dict__", None))
    return key_of((flat.treedef, states), _leaf_key)


def _leaf_key(value: Any) -> Hashable | None:
    """A large array in a dataclass is left to the guards. What defines `==` is keyed by that."""
    if isinstance(value, np.ndarray) and value.nbytes > 1 << 16:
        return Identity(value)
    kind: Any = type(value)
    is_strict = isinstance(value, float | complex | tuple | frozenset | np.generic)
    if is_strict or is_dataclass(kind) or not hashes_by_value(kind):
        return None
    return kind, value


settled.register(CompiledFunction, CompiledFunction._settled)


def _check_containers(before: Flat, given: list[Traced], after: Flat) -> None:
    is_same = list(map(id, given)) == list(map(id, after.leaves))
    if not is_same or key_of(before.treedef, _leaf_key) != key_of(after.treedef, _leaf_key):
        raise InputError(
            "A compiled function cannot change a list or dict that it is given, since only its "
            "tensors are written back. Return the new values, or assign with t[...] = value."
        )


def _check_writes(trace: _Trace, operands: list[Operand]) -> None:
    for position in trace.written:
        target = operands[position]
        others = [*operands[:position], *operands[position + 1 :]]
        others += [x for capture in trace.captures if (x := capture.tensor()) is not None]
        if isinstance(target, Tensor):
            check_writable(target)
            is_shared = any(shares_memory(target, x) for x in others if isinstance(x, Tensor))
        else:
            arrays = (x for x in others if isinstance(x, np.ndarray))
            is_shared = any(np.may_share_memory(x, target) for x in arrays)
            is_shared |= not target.flags.writeable
        if is_shared:
            raise InputError(
                "The function writes to an argument that is read-only, or shares its data with "
                "another tensor that it uses. Pass a copy."
            )


def compile(function: Callable[..., Any], /, *examples: Any, **named: Any) -> CompiledFunction:
    """Trace a function of tensors into a model that is fused, planned and replayed.

    It is traced again for new shapes, types or other arguments. Given example arguments, it is
    traced at once.
    """
    compiled = CompiledFunction(function)
    if examples or named:
        compiled.model_for(*examples, **named)
    return compiled
