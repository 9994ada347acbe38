"""`compile`: traces a function of tensors into a model."""

import functools
import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from wgpu_runtime.arrays.primitives import Operand, assign, device_of, is_tracing
from wgpu_runtime.arrays.traced import Builder, Capture, Traced
from wgpu_runtime.callers import warn
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph.model import Model
from wgpu_runtime.jit.calls import free_activations, run_model
from wgpu_runtime.jit.graphs import build_model
from wgpu_runtime.jit.guards import Surroundings
from wgpu_runtime.jit.pytrees import Parts, join, key_of, split
from wgpu_runtime.memory.device import Device, device_or_default
from wgpu_runtime.memory.tensor import Tensor, active_trace
from wgpu_runtime.ops.registry import revision

_MAX_TRACES = 16
#: Only so many of the latest traces keep their activations' memory.
_WARM_TRACES = 3
#: So many calls in a row that each needed a trace earn a warning.
_WASTED_TRACES = 32


class _NoGraphError(InputError, AttributeError):
    """Also an AttributeError, for `hasattr` and completion in a notebook."""


@dataclass
class _Trace:
    model: Model
    #: The result, with holes for the model's first outputs.
    outline: Any
    #: For each argument that the function writes to or returns, by position, its output.
    written: dict[int, int]
    returned: dict[int, int]
    captures: list[Capture]
    surroundings: Surroundings
    device: Device | None

    def is_current(self) -> bool:
        return not self.surroundings.have_changed() and all(x.is_current() for x in self.captures)


class CompiledFunction(Model):
    """Call it like the function. As a `Model`, it is the graph of its latest call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            self._signature = inspect.signature(function)
        except (TypeError, ValueError):
            raise InputError(f"compile() takes a Python function, not {function!r}.") from None
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._traces: OrderedDict[object, _Trace] = OrderedDict()
        self._latest: Model | None = None
        self._misses = 0
        self._lock = threading.RLock()

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if is_tracing():
            return self._function(*arguments, **named)
        trace, operands = self._trace_for(arguments, named)
        _check_writes(trace, operands)
        device = device_or_default(device_of(operands) or trace.device)
        inputs = {info.name: x for info, x in zip(trace.model.inputs, operands, strict=True)}
        results = run_model(trace.model, inputs, device)
        for position, output in trace.written.items():
            if isinstance(target := operands[position], Tensor):
                assign(target, results[output])
            else:
                target[...] = results[output].numpy()
        for position, output in trace.returned.items():
            if isinstance(same := operands[position], Tensor):
                results[output] = same
        return join(trace.outline, results)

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

    def __getattr__(self, name: str) -> Any:
        """The state of a Model, which its methods and properties ask for."""
        if hasattr(Model, name) or (name.startswith("_") and not name.startswith("__")):
            return getattr(self._settled(), name)
        raise AttributeError(f"'CompiledFunction' object has no attribute {name!r}")

    def _constants(self) -> Any:
        return self._settled()._constants()

    def __repr__(self) -> str:
        return f"CompiledFunction({self._title!r}, {self._latest or 'not yet traced'})"

    def _repr_html_(self) -> Any:
        return self._latest and self._latest._repr_html_()

    @property
    def _title(self) -> str:
        return getattr(self._function, "__name__", "function").strip("<>")

    def _trace_for(self, arguments: Any, named: Any) -> tuple[_Trace, list[Operand]]:
        call = self._signature.bind(*arguments, **named)
        parts = split(dict(call.arguments))
        key = revision(), key_of(parts.outline), *((x.shape, x.dtype) for x in parts.operands)
        with self._lock:
            trace = self._traces.pop(key, None)
            if trace is not None and trace.is_current():
                self._misses = 0
            else:
                trace = self._trace(call, parts)
                self._count_miss()
            self._traces[key] = trace
            if self._latest is not trace.model and len(self._traces) > _WARM_TRACES:
                free_activations(list(self._traces.values())[-_WARM_TRACES - 1].model)
            self._latest = trace.model
            if len(self._traces) > _MAX_TRACES:
                self._traces.popitem(last=False)
        return trace, parts.operands

    def _count_miss(self) -> None:
        self._misses += 1
        if self._misses == _WASTED_TRACES:
            warn(
                f"{self._title} was traced anew in {_WASTED_TRACES} calls in a row, which is slow. "
                "Keep its shapes the same, and pass whatever changes as a tensor or a NumPy "
                "argument, such as np.float32(value)."
            )

    def _trace(self, call: inspect.BoundArguments, parts: Parts) -> _Trace:
        builder = Builder(given_device := device_of(parts.operands))
        names = [builder.fresh_name(name) for name in parts.names]
        given = [
            builder.value(name, x.dtype, x.shape)
            for name, x in zip(names, parts.operands, strict=True)
        ]
        surroundings = Surroundings([self._function, *parts.others])
        call.arguments.update(join(parts.outline, given))
        token = active_trace.set(builder)
        try:
            result = split(self._function(*call.args, **call.kwargs))
            _check_containers(parts, given, split(dict(call.arguments)))
            positions = {id(x): at for at, x in enumerate(given)}
            found = enumerate(positions.get(id(x)) for x in result.operands)
            returned = {at: output for output, at in found if at is not None}
            written = {}
            for at in (at for at, x in enumerate(given) if x._cell.name != names[at]):
                written[at] = returned.get(at, len(result.operands))
                if at not in returned:
                    result.names.append(f"{names[at]}_written")
                    result.operands.append(given[at])
            if not result.operands:
                raise InputError(
                    f"{self._title} neither returns a tensor nor writes to one, so there is "
                    "nothing to compile. Return its results."
                )
            outputs = {
                builder.fresh_name(name): builder.traced(x)
                for name, x in zip(result.names, result.operands, strict=True)
            }
            model = build_model(builder, self._title, names, outputs)
        finally:
            builder.close()
            active_trace.reset(token)
        surroundings.settle()
        device = None if given_device else builder.device
        return _Trace(
            model, result.outline, written, returned, builder.captures, surroundings, device
        )


def _check_containers(before: Parts, given: list[Traced], after: Parts) -> None:
    is_same = list(map(id, given)) == list(map(id, after.operands))
    if not is_same or key_of(before.outline) != key_of(after.outline):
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
            target.data._check_writable()
            is_shared = any(target.data._overlaps(x.data) for x in others if isinstance(x, Tensor))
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
