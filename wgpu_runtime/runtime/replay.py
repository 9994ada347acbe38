"""Replay: queues recorded work on the device, and places its memory from the pool."""

import functools
import secrets
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from cachetools import FIFOCache

from wgpu_runtime.dtypes import UINT32, Array, as_bytes
from wgpu_runtime.gpu import LOCK, VECTOR_BYTES, BoundDispatch, Clear, Gpu, Range, notify, observers
from wgpu_runtime.memory import (
    Allocation,
    FaultWord,
    Owner,
    Pool,
    Readback,
    Staging,
    Tensor,
    allocate,
    allocation_of,
    fault_code,
    mark_written,
    tensor_over,
)
from wgpu_runtime.ops import (
    FAULT_WORD,
    RUN_COUNTER,
    Call,
    Context,
    Formula,
    Input,
    Value,
    View,
    copy,
    dense_spec,
    evaluate_into,
)
from wgpu_runtime.runtime.record import (
    ByValue,
    Recording,
    Signature,
    aliases_of,
    record,
    spec_of_upload,
)
from wgpu_runtime.sizes import round_up

#: The recordings of single layers. Each counts as a few KiB, and the tables that it uploads.
#: Reading a FIFO cache changes nothing, so that needs no lock.
_recordings = FIFOCache[Hashable, Recording](
    16 << 20, lambda x: min(8192 + sum(array.nbytes for _, array in x.uploads), 16 << 20)
)


class Replayed(NamedTuple):
    recording: Recording
    title: str
    memories: list[weakref.ref[Allocation] | None]


#: If it is set, each replay from the pool is added to it.
replay_log = ContextVar[list[Replayed] | None]("replay_log", default=None)


def bind(
    gpu: Gpu, recording: Recording, memories: Sequence[Any], title: str
) -> list[BoundDispatch]:
    """Call it under the lock. The two last `memories` are the run counter and the fault word."""
    return [
        gpu.bind(x, memories, fault_code(f"In {x.title or title}, {x.fault}") if x.fault else 0)
        for x in recording.dispatches
    ]


@functools.cache
def plain_call(function: Callable[..., Any], outputs: int = 1) -> Call:
    """For `function(ctx, *views)`, whose results are row-major and in memory of their own."""
    return Call(function, dense=(True,) * outputs, copies_views=True)


class RunCounter:
    """The count and the seed that random operators read. See `Context.run_counter`."""

    def __init__(self, count: int = 0) -> None:
        self._words = np.array([count, secrets.randbits(32)], UINT32)
        self._memory: Allocation | None = None

    def set_seed(self, seed: int) -> None:
        self._words[1] = seed % 2**32

    def copy(self) -> "RunCounter":
        """One that gives the same random numbers from here on."""
        twin = RunCounter()
        twin._words = self._words.copy()
        return twin

    def advance(self, pool: Pool) -> Range:
        self._memory = self._memory or allocate(pool, 8, "A counter of runs", purpose="staging")
        self._words[:1] += 1
        self._memory.write(as_bytes(self._words))
        return self._memory.range


class Replayer:
    """The device's side of one run of a model, or of one call of an array function."""

    #: What its results report when they are read, if any kernel so far could set a fault.
    faults: FaultWord | None = None
    dispatches = 0
    #: Set while pieces run, so that they do not each count as a run.
    fixed_count: Range | None = None
    #: Whether tensors wait on the host between segments, to fit a budget.
    spills = False

    def __init__(self, pool: Pool, title: str = "", counter: RunCounter | None = None) -> None:
        self.pool, self.gpu = pool, pool.gpu
        #: What faults call the present work.
        self.title = title
        #: The size of each buffer that it has used, by id.
        self.buffers: dict[int, int] = {}
        self._counter = counter
        self._merged: set[FaultWord] | None = None
        self._external: dict[Allocation, Allocation] = {}

    # One layer.

    def call(
        self, call: Call, *arguments: Value | Array | None, parameter: float | None = None
    ) -> list[Value]:
        """Run an operator. It gets a `Value` as a view on the device, and an array as it is."""
        inputs: list[Any] = []
        memories = []
        for argument in arguments:
            if isinstance(argument, Value):
                argument = argument if argument.spec else self.upload(argument.host)
                inputs.append(argument.spec)
                memories.append(argument.data)
            else:
                inputs.append(None if argument is None else ByValue(np.array(argument)))
                memories.append(None)
        return self.run(call, Signature(tuple(inputs), aliases_of(memories)), memories, parameter)

    def run(
        self, call: Call, signature: Signature, memories: list[Any], parameter: float | None = None
    ) -> list[Value]:
        """Record it, unless that was done for such inputs before, and replay it from the pool.

        `parameter` is the value of the `Parameter` in the call's formula.
        """
        target, done = self.gpu.target, [0]
        if not call.is_cached:

            def read(so_far: Recording) -> Array:
                (value,) = self.replay(_without(so_far, done[0], len(memories)), memories)
                done[0] = len(so_far.dispatches)
                return self.download(value)

            whole = record(call, signature, target, read)
            return self.replay(_without(whole, done[0], len(memories)), memories)
        try:
            recording = _recordings[key := (call, signature, target)]
        except KeyError:
            recording = None
        if recording is None:
            recording = record(call, signature, target)
            with LOCK:
                _recordings[key] = recording
        return self.replay(recording.with_parameter(parameter), memories)

    def replay(self, recording: Recording, memories: list[Any], counter: Any = None) -> list[Value]:
        """`memories` has the allocations of its inputs. Its own are added, if they lack."""
        with LOCK:
            for nbytes in recording.sizes[len(memories) - recording.inputs :]:
                memories.append(self.allocate(nbytes))
            for number, array in recording.uploads:
                memories[number].write(as_bytes(array))
            if recording.dispatches or observers:
                needs = recording.run_memories
                ranges = [memory and memory.range for memory in memories]
                ranges.append(counter or (RUN_COUNTER in needs and self.next_count()))
                ranges.append(FAULT_WORD in needs and self.fault_word().allocation.range)
                if observers:
                    self._push_observed(recording, memories, ranges)
                else:
                    self.push(bind(self.gpu, recording, ranges, self.title))
        if (log := replay_log.get()) is not None:
            log.append(Replayed(recording, self.title, [x and weakref.ref(x) for x in memories]))
        return [
            result if number is None else Value(None, result.spec, memories[number])
            for result, number in zip(recording.results, recording.memories, strict=True)
        ]

    def _push_observed(self, recording: Recording, memories: list[Any], ranges: list[Any]) -> None:
        """Timed, and part by part, so that observers see the layers within an If."""
        made = list(zip(memories[recording.inputs :], recording.allocations, strict=True))
        for part, dispatches, allocations in recording.stretches():
            if part.marker is not None:
                notify("inlined", part.marker)
            for memory, layout in made[allocations]:
                notify("named", memory, *layout, "")
            if work := recording.dispatches[dispatches]:
                commands = bind(self.gpu, recording._replace(dispatches=work), ranges, self.title)
                notify("worked", work)
                self.push(list(map(self.gpu.timed, commands)))
            for name, spec, number in part.values:
                self.named(name, Value(None, spec, memories[number]))

    def push(self, commands: Sequence[BoundDispatch]) -> None:
        self.gpu.push(commands, len(commands))
        self.dispatches += len(commands)

    # Memory.

    def allocate(self, nbytes: int) -> Allocation:
        with LOCK:  # The pool's allocator may be dropped, by any thread, at any other moment.
            pool = self.pool.heir or self.pool
            allocation = allocate(pool, nbytes, f"A tensor of {self.title}", Owner.RUN)
        buffer = allocation.range.buffer
        self.buffers[buffer.id] = buffer.nbytes
        return allocation

    def upload(self, array: Array, into: Allocation | None = None) -> Value:
        spec = spec_of_upload(array)
        data = into or self.allocate(array.nbytes)
        data.write(as_bytes(array))
        return Value(array, spec, data)

    def whole(self, value: Value) -> Value:
        return value if value.is_whole else self.copy(value)

    def copy(self, value: Value) -> Value:
        return self.call(plain_call(copy), value)[0]

    def download(self, value: Value) -> Array:
        """Blocks, and raises the faults so far."""
        value = self.whole(value)
        (raw,) = self.start_reading([value]).wait()
        return raw.view(value.dtype).reshape(value.shape)

    def download_in_chunks(self, value: Value) -> Array:
        """Like `download`, with no more staging than the budget has room for."""
        value, pool = self.whole(value), self.pool
        self.start_reading([]).wait()
        array = np.empty(value.shape, value.dtype)
        raw, data = as_bytes(array), value.data
        with LOCK:
            pool.reap()
            room = (pool.budget_bytes or 0) - pool.total_bytes + pool.cached_bytes
        pool.is_tight, step = True, max(room // VECTOR_BYTES, 1) * VECTOR_BYTES
        for start in range(0, raw.size, step):
            part = raw[start : start + step]
            where = data.words().part(start, round_up(part.size, 4))
            chunk = Allocation(data.device, data.lease, where, part.size, data.owner)
            (part[:],) = Readback(Staging(pool, [(chunk, part.size)])).wait()
        return array

    def start_reading(self, values: Sequence[Value]) -> Readback:
        """For values that are whole."""
        return Readback(Staging(self.pool, [(x.data, x.nbytes) for x in values], self.faults))

    def wait(self) -> None:
        """Block until the queued work is done, and raise its faults."""
        self.gpu.wait(self.gpu.fence())
        self.start_reading([]).wait()

    def hold(self, values: Mapping[str, Value]) -> None:
        """Count memory that an earlier run allocated as this one's too."""
        for name, value in values.items():
            if value.data is not None:
                buffer = value.data.range.buffer
                self.buffers[buffer.id] = buffer.nbytes
                self.named(name, value)

    def named(self, name: str, value: Value, is_filled: bool = True) -> None:
        if observers and value.data is not None:
            notify("named", value.data, value.dtype, value.shape, name)
            if is_filled:
                notify("gave", self, name, value)

    def releasing(self, value: Value, reason: str) -> None:
        if observers and value.data is not None:
            notify("releasing", value.data, reason)

    def close(self) -> None:
        """Let go of all memory. The counts stay."""
        self.faults = self._merged = None
        self._external.clear()

    # Users' tensors.

    def value_of(self, tensor: Tensor, is_read: bool = True) -> Value:
        """A tensor where it lies. If it `is_read`, the faults that it came with carry over."""
        data = allocation_of(tensor)
        if data is None:
            return Value(tensor.numpy())
        if is_read and data.faults is not None:
            self.inherit(data.faults)
        dtype = tensor.dtype
        if data.owner is not Owner.EXTERNAL:
            return Value(None, dense_spec(dtype, tensor.shape, data.nbytes // dtype.itemsize), data)
        data = self._bindable(data)
        skip, count = data.skip // dtype.itemsize, data.nbytes // dtype.itemsize
        return Value(
            None, dense_spec(dtype, tensor.shape, skip + count)._replace(offset=skip), data
        )

    def _bindable(self, part: Allocation) -> Allocation:
        """A part of a user's buffer, or a copy if kernels cannot work on it directly.

        They read and write whole, aligned vectors, and no two of their bindings may overlap.
        """
        if part not in self._external:
            is_ragged = part.skip % VECTOR_BYTES or part.nbytes % VECTOR_BYTES or not part.nbytes
            is_large = part.range.buffer.nbytes > self.gpu.target.max_binding
            clashes = any(
                part.overlaps(other) or (is_large and other.range.buffer is part.range.buffer)
                for other in self._external.values()
            )
            self._external[part] = part.copy() if is_ragged or clashes else part
        return self._external[part]

    def wrote(self, tensor: Tensor, value: Value) -> None:
        """Call it after work that changed `value`, which `value_of` gave for the tensor."""
        own = allocation_of(tensor)
        if own is not value.data:
            value.data.copy_to(own)
        mark_written(tensor, self.faults)

    def tensor(self, value: Value) -> Tensor:
        """A result of `call` as a tensor that is the user's."""
        value.data.owner, value.data.faults = Owner.USER, self.faults
        return tensor_over(value.data, value.dtype, value.shape)

    # The two memories of the run.

    def next_count(self) -> Range:
        self._counter = self._counter or RunCounter(secrets.randbits(31))
        return self.fixed_count or self._counter.advance(self.pool.heir or self.pool)

    @property
    def word_bytes(self) -> int:
        """Of those of the two that it has."""
        has_counter = self._counter is not None and self._counter._memory is not None
        return VECTOR_BYTES * (has_counter + (self._merged is not None))

    def fault_word(self) -> FaultWord:
        """One that this run may write to. Until now it may have shared that of an input."""
        if self._merged is None:
            with LOCK:
                word = FaultWord(self.pool.heir or self.pool)
                self.gpu.push([Clear(word.allocation.words())])
                inherited, self.faults, self._merged = self.faults, word, {word}
            if inherited is not None:
                self.inherit(inherited)
        assert self.faults is not None
        return self.faults

    def inherit(self, word: FaultWord) -> None:
        if self.faults is None or self.faults is word:
            self.faults = word
        elif word not in (self._merged or ()):
            words = word, self.fault_word()
            self._merged.add(word)  # type: ignore[union-attr]
            values = (Value(None, dense_spec(UINT32, (1,)), x.allocation) for x in words)
            dispatches = self.dispatches  # Those count the model's own work.
            self.call(plain_call(_merge_faults, 0), *values)
            self.dispatches = dispatches


def _merge_faults(ctx: Context, source: View, target: View) -> None:
    evaluate_into(ctx, Formula.of("Max", Input(0), Input(1)), [source, target], target)


def _without(recording: Recording, dispatches: int, memories: int) -> Recording:
    """What is left when so many dispatches have run, and so many memories exist."""
    uploads = tuple(upload for upload in recording.uploads if upload[0] >= memories)
    return recording._replace(dispatches=recording.dispatches[dispatches:], uploads=uploads)
