"""`compile`: traces a function of tensors into a model."""

import functools
import inspect
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from wgpu_runtime.errors import InputError
from wgpu_runtime.graph.model import Model
from wgpu_runtime.memory.device import Device, device_or_default
from wgpu_runtime.memory.tensor import Tensor, active_trace
from wgpu_runtime.ops.registry import revision
from wgpu_runtime.script.calls import run_model
from wgpu_runtime.script.graphs import build_model
from wgpu_runtime.script.primitives import Operand, as_operand, assign, device_of, is_tracing
from wgpu_runtime.script.surroundings import Surroundings
from wgpu_runtime.script.traced import Builder, Capture, Traced

_MAX_TRACES = 16


@dataclass(frozen=True)
class _Hole:
    """Where a tensor was in the arguments or the result."""

    position: int


def _mapped(value: Any, function: Callable[[str, Any], Any], name: str) -> Any:
    """The same lists, tuples and dicts, with `function(name, item)` for all else in them."""
    if type(value) in (dict, OrderedDict):
        prefix = f"{name}_" if name else ""
        return type(value)((k, _mapped(x, function, f"{prefix}{k}")) for k, x in value.items())
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        keys = getattr(value, "_fields", range(len(value)))
        items = (
            _mapped(x, function, f"{name or 'output'}_{key}")
            for key, x in zip(keys, value, strict=True)
        )
        return getattr(value, "_make", type(value))(items)
    return function(name or "output", value)


def _split(value: Any) -> tuple[Any, list[tuple[str, Operand]]]:
    """The value with holes for its tensors and arrays, and those with a name each."""
    found: list[tuple[str, Operand]] = []

    def take(name: str, item: Any) -> Any:
        if isinstance(item, type) or not (
            hasattr(item, "__array__") or hasattr(item, "__dlpack__")
        ):
            return item
        found.append((name, as_operand(item)))
        return _Hole(len(found) - 1)

    return _mapped(value, take, ""), found


def _joined(outline: Any, tensors: list[Any]) -> Any:
    return _mapped(outline, lambda _, x: tensors[x.position] if isinstance(x, _Hole) else x, "")


def _key(outline: Any) -> tuple[Any, ...]:
    """Tells 1 from 1.0 and True, and 0.0 from -0.0, which compare equal."""
    if isinstance(outline, dict):
        return dict, *((key, _key(item)) for key, item in outline.items())
    if isinstance(outline, list | tuple):
        return type(outline), *map(_key, outline)
    if isinstance(outline, float | slice):
        return type(outline), repr(outline)
    if not isinstance(outline, Hashable):
        raise InputError(
            f"A compiled function cannot take a {type(outline).__name__}, since it could not tell "
            "when that changes. Pass tensors, numbers and strings, alone or in lists and dicts."
        )
    return type(outline), outline


@dataclass
class _Trace:
    model: Model
    #: The result, with holes for the model's first outputs.
    outline: Any
    #: The positions of the arguments that the function writes to. The last outputs are theirs.
    written: list[int]
    captures: list[Capture]
    device: Device | None


class CompiledFunction(Model):
    """Call it like the function. As a `Model`, it is the graph of its latest call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            self._signature = inspect.signature(function)
        except (TypeError, ValueError):
            raise InputError(f"compile() takes a Python function, not {function!r}.") from None
        self._surroundings = Surroundings()
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._traces: OrderedDict[Hashable, _Trace] = OrderedDict()
        self._latest: Model | None = None
        self._lock = threading.RLock()

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        if is_tracing():
            return self._function(*arguments, **named)
        trace, operands = self._trace_for(arguments, named)
        _check_writes(trace.written, operands)
        device = device_or_default(device_of(operands) or trace.device)
        inputs = {info.name: x for info, x in zip(trace.model.inputs, operands, strict=True)}
        results = run_model(trace.model, inputs, device)
        for position, result in zip(reversed(trace.written), reversed(results), strict=False):
            target = operands[position]
            if isinstance(target, Tensor):
                assign(target, result)
            else:
                target[...] = result.numpy()
        return _joined(trace.outline, results)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def model_for(self, /, *arguments: Any, **named: Any) -> Model:
        """The graph for arguments like these. Nothing runs, and no device is needed."""
        return self._trace_for(arguments, named)[0].model

    def _settled(self) -> Model:
        if self._latest is None:
            raise InputError(
                "This function has no graph yet. Call it first, or give compile() example "
                "arguments after the function."
            )
        return self._latest

    def __getattr__(self, name: str) -> Any:
        # The state of a Model, which its methods ask for.
        if name.startswith("_") and not name.startswith(("__", "_ipython", "_repr")):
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
        outline, found = _split(dict(call.arguments))
        operands = [operand for _, operand in found]
        key = revision(), _key(outline), *((x.shape, x.dtype) for x in operands)
        with self._lock:
            if self._surroundings.have_changed():
                self._traces.clear()
            trace = self._traces.pop(key, None)
            if trace is None or not all(capture.is_current() for capture in trace.captures):
                trace = self._trace(call, outline, found)
                self._surroundings = Surroundings(self._function)
            self._traces[key], self._latest = trace, trace.model
            if len(self._traces) > _MAX_TRACES:
                self._traces.popitem(last=False)
        return trace, operands

    def _trace(
        self, call: inspect.BoundArguments, outline: Any, found: list[tuple[str, Operand]]
    ) -> _Trace:
        builder = Builder(device_of(x for _, x in found))
        names = [builder.fresh_name(name) for name, _ in found]
        given = [builder.value(n, x.dtype, x.shape) for n, (_, x) in zip(names, found, strict=True)]
        call.arguments.update(_joined(outline, given))
        token = active_trace.set(builder)
        try:
            result, returned = _split(self._function(*call.args, **call.kwargs))
            written = [at for at, x in enumerate(given) if x._cell.name != names[at]]
            returned += [(f"{names[at]}_written", given[at]) for at in written]
            if not returned:
                raise InputError(
                    f"{self._title} neither returns a tensor nor writes to one, so there is "
                    "nothing to compile. Return its results."
                )
            outputs = dict(_named(builder, returned))
            model = build_model(builder, self._title, names, outputs)
        finally:
            builder.close()
            active_trace.reset(token)
        is_pinned = builder.device is not device_of(x for _, x in found)
        return _Trace(
            model, result, written, builder.captures, builder.device if is_pinned else None
        )


def _named(builder: Builder, results: list[tuple[str, Operand]]) -> Iterator[tuple[str, Traced]]:
    return ((builder.fresh_name(name), builder.traced(operand)) for name, operand in results)


def _check_writes(written: list[int], operands: list[Operand]) -> None:
    for position in written:
        target = operands[position]
        others = operands[:position] + operands[position + 1 :]
        if isinstance(target, Tensor):
            target.data._check_writable()
            is_shared = any(isinstance(x, Tensor) and x.data is target.data for x in others)
        else:
            arrays = (x for x in others if isinstance(x, np.ndarray))
            is_shared = not target.flags.writeable or any(
                np.may_share_memory(x, target) for x in arrays
            )
        if is_shared:
            raise InputError(
                "The function writes to an argument that is read-only, or shares its data with "
                "another. Pass a copy."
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
