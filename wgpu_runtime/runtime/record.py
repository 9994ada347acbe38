"""Record: asks an operator for a layer's dispatches. It needs no device, and runs nothing.

An operator sees only its `Call` and a `Signature`, so those two are also the key of its recording.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from wgpu_runtime.compiler import Step, Use
from wgpu_runtime.dtypes import INT64, STORABLE, Array, DType, Shape, stand_in
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.gpu import Dispatch, Target
from wgpu_runtime.graph import Constant
from wgpu_runtime.limits import MAX_RANK
from wgpu_runtime.ops import (
    FAULT_WORD,
    RUN_COUNTER,
    Call,
    Context,
    Memory,
    Part,
    TensorSpec,
    Value,
    View,
    copy,
    dense_spec,
)
from wgpu_runtime.pytrees import key_of
from wgpu_runtime.symbolic import has_symbols

#: A larger constant is told from others by where it comes from, and not by its elements.
_MAX_COMPARED_BYTES = 1 << 16


class ByValue(tuple[Hashable]):
    """An input that the operator reads on the host. It compares as the key of its elements."""

    _source: Any

    def __new__(cls, source: Any) -> "ByValue":
        if not isinstance(source, Constant):
            key = key_of(source)
        else:
            key = source if source.nbytes > _MAX_COMPARED_BYTES else key_of(source.array())
        self = tuple.__new__(cls, (key,))
        self._source = source
        return self

    def get(self) -> Any:
        return self._source.array() if isinstance(self._source, Constant) else self._source


class ByShape(NamedTuple):
    """An input of which the operator reads only the shape."""

    dtype: DType
    shape: Shape

    def get(self) -> Array:
        return stand_in(self.shape, self.dtype)


class ByLengths(NamedTuple):
    """The same as `ByValue`, for a few int64s such as a shape, which may be symbols."""

    lengths: tuple[int, ...]

    def get(self) -> Array:
        return np.array(self.lengths, object if has_symbols(self.lengths) else INT64)


InputSpec = TensorSpec | ByValue | ByLengths | ByShape | None


class Signature(NamedTuple):
    """A layer's inputs, as its operator sees them. The other fields count their positions."""

    inputs: tuple[InputSpec, ...]
    #: For each input, the first that is in the same memory.
    aliases: tuple[int, ...]
    #: See `Context.may_overwrite` and `Context.grow`.
    overwritable: tuple[int, ...] = ()
    growable: tuple[int, ...] = ()


class Recording(NamedTuple):
    """What a layer does. Its memories are numbered: its inputs, and then its allocations."""

    signature: Signature
    dispatches: tuple[Dispatch, ...]
    #: The type, shape and bytes of each allocation, and what the host puts into some, by number.
    allocations: tuple[tuple[DType, Shape], ...]
    sizes: tuple[int, ...]
    uploads: tuple[tuple[int, Array], ...]
    #: Its outputs, and the memory of each, or None if it is on the host.
    results: tuple[Value, ...]
    memories: tuple[int | None, ...]
    #: The inputs that it writes over.
    overwritten: tuple[int, ...]
    #: Those of RUN_COUNTER and FAULT_WORD that it binds.
    run_memories: frozenset[int]
    #: All of it that lifetimes and slots depend on. A plan's revisions keep this.
    structure: Hashable
    #: Of an If: the layers of the branch that it takes.
    parts: tuple[Part, ...] = ()

    @property
    def inputs(self) -> int:
        return len(self.signature.inputs)

    def stretches(self) -> Iterator[tuple[Part, slice, slice]]:
        """Each part with its dispatches and allocations. The first, with no marker, is its own."""
        starts = Part(None, 0, 0), *self.parts
        ends = *self.parts, Part(None, len(self.dispatches), len(self.allocations))
        for part, end in zip(starts, ends, strict=True):
            yield (
                part,
                slice(part.dispatches, end.dispatches),
                slice(part.allocations, end.allocations),
            )

    def with_parameter(self, value: float | None) -> "Recording":
        """With this value for the `Parameter` of its formula, if it has one."""
        if value is None:
            return self
        dispatches = tuple([x.with_float("parameter", value) for x in self.dispatches])
        return tuple.__new__(Recording, (self.signature, dispatches, *self[2:]))

    @property
    def flops(self) -> int:
        return sum(dispatch.flops for dispatch in self.dispatches)


def input_of(value: Value, use: Use) -> InputSpec:
    """A host value that is read on the device counts as the tensor that it will be there."""
    if use is Use.DEVICE:
        return value.spec or spec_of_upload(value.host)
    if use is Use.SHAPE:
        return ByShape(value.dtype, value.shape)
    x = value.host
    is_short = type(x) is np.ndarray and x.ndim == 1 and x.size <= MAX_RANK and x.dtype == INT64
    return ByLengths(tuple(x.tolist())) if is_short else ByValue(x)


def spec_of_upload(array: Any) -> TensorSpec:
    if not isinstance(array, np.ndarray) or array.dtype not in STORABLE:
        raise UnsupportedError(
            'an input is not a numeric tensor, so the device cannot take it; use backend="cpu"'
        )
    return dense_spec(array.dtype, array.shape)


def aliases_of(memories: Sequence[Hashable]) -> tuple[int, ...]:
    """For each position, the first that has the same memory. None is no memory."""
    first: dict[Hashable, int] = {}
    return tuple([at if x is None else first.setdefault(x, at) for at, x in enumerate(memories)])


def record(
    call: Call,
    signature: Signature,
    target: Target,
    read: Callable[[Recording], Array] | None = None,
) -> Recording:
    """`read` runs what is recorded so far, and reads its one result back."""
    ctx = Context(target, len(signature.inputs))
    ctx.opset, ctx.output_count, ctx.title = call.opset, len(call.dense), call.title
    ctx.prefers_dense, ctx.is_mixed = any(call.dense), call.is_mixed
    memories: dict[int, Memory] = {}
    inputs: list[Any] = []
    for given, first in zip(signature.inputs, signature.aliases, strict=True):
        if isinstance(given, TensorSpec):
            inputs.append(given.view(memories.setdefault(first, given.memory(first))))
        else:
            inputs.append(given and given.get())
    ctx.overwritable = {memories[at] for at in signature.overwritable}
    ctx.growable = {memories[at] for at in signature.growable}
    if read is not None:
        ctx.read = lambda x: read(
            _recording(ctx, signature, [x if x.is_whole else copy(ctx, x)], memories)
        )
    results = call(ctx, inputs)
    if len(results) < len(call.dense):
        raise InputError(f"the model names {len(call.dense)} outputs of its {len(results)}")
    results, taken = list(results[: len(call.dense)]), set(memories.values())
    for at, (view, is_dense) in enumerate(zip(results, call.dense, strict=True)):
        if isinstance(view, View):
            if view.ndim > MAX_RANK:
                raise UnsupportedError(
                    f"its result has rank {view.ndim}, and the limit is {MAX_RANK}; merge some axes"
                )
            is_strided = is_dense and view.data not in ctx.grown and not view.is_whole
            if is_strided or (call.copies_views and view.data in taken):
                results[at] = copy(ctx, view)
            taken.add(view.data)
    recording = _recording(ctx, signature, results, memories)
    vars(ctx).pop("read", None)
    return recording


def _recording(
    ctx: Context, signature: Signature, results: Sequence[Any], inputs: dict[int, Memory]
) -> Recording:
    bound = {span.memory for dispatch in ctx.dispatches for span in dispatch.spans}
    places = (
        tuple([x.data.number if isinstance(x, View) else None for x in results]),
        tuple([at for at, memory in inputs.items() if memory in ctx.overwritten]),
        frozenset(bound & {RUN_COUNTER, FAULT_WORD}),
    )
    return Recording(
        signature,
        tuple(ctx.dispatches),
        tuple([(view.dtype, view.shape) for view in ctx.allocated]),
        tuple([view.data.nbytes for view in ctx.allocated]),
        tuple(ctx.uploads.items()),
        tuple(
            [Value(None, TensorSpec.of(x)) if isinstance(x, View) else Value(x) for x in results]
        ),
        *places,
        (*places, len(ctx.allocated), bool(ctx.dispatches), *ctx.uploads),
        tuple(ctx.parts),
    )


def record_step(step: Step, target: Target, signature: Signature) -> Recording:
    """For a plan. A layer on the host is simply evaluated. An error names the layer."""
    try:
        if not step.is_on_host:
            return record(step.call, signature, target)
        results = tuple(map(Value, step.call(None, host_inputs(signature))))
    except Step.ERRORS as error:
        raise step.explain(error, host_inputs(signature)) from error.__cause__
    return Recording(
        signature, (), (), (), (), results, (None,) * len(results), (), frozenset(), ()
    )


def host_inputs(signature: Signature) -> list[Any]:
    """Its inputs as a host operator takes them. One on the device stays a spec."""
    return [x if x is None or isinstance(x, TensorSpec) else x.get() for x in signature.inputs]
