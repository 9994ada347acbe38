"""What an operator works through. It asks for memory and notes dispatches; nothing runs."""

import contextlib
import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from wgpu_runtime.dtypes import UINT32, Array, DType
from wgpu_runtime.errors import UnsupportedError
from wgpu_runtime.gpu import (
    ALIGNMENT,
    MAX_STORAGE_BUFFERS,
    VECTOR_BYTES,
    Dispatch,
    KernelOperand,
    Param,
    Span,
    Target,
    make_dispatch,
    split_dispatch,
)
from wgpu_runtime.memory import check_size
from wgpu_runtime.ops.jobs import Job, add_job, merged
from wgpu_runtime.ops.view import Memory, TensorSpec, View, dense_strides
from wgpu_runtime.sizes import format_bytes, round_up

#: The numbers of the two memories that belong to the run, and not to a layer.
RUN_COUNTER, FAULT_WORD = -2, -1
#: State that outgrows its memory moves to one this much larger, so that it seldom moves.
_GROWTH = 1.5
_LEAST_ROWS = 16


class Part(NamedTuple):
    """A stretch of an If that is recorded as one layer, which a trace shows as a layer itself."""

    #: The `Step` of a branch that starts here, or the `Program` of a branch that has just ended.
    marker: Any
    #: How many dispatches and allocations came before it.
    dispatches: int
    allocations: int
    #: The values that it makes on the device, each with the number of its memory.
    values: tuple[tuple[str, TensorSpec, int], ...] = ()


class Context:
    """Whatever an operator allocates and does not return is scratch, freed when it ends.

    An operator raises InputError or UnsupportedError with a clause; its caller adds the layer.
    """

    #: The version of the layer's operator set, and how many outputs it names.
    opset = 0
    output_count = 1
    #: The result goes to the user, so making it row-major now saves a copy.
    prefers_dense = True
    #: Under `precision="mixed"`, products may use the device's own float16 arithmetic.
    is_mixed = False
    #: Such as "the layer 'conv1' (Conv)". Only an operator that is `titled` is told it.
    title = ""
    #: Runs the dispatches so far and reads a view back, for an operator that `reads_back`.
    read: Callable[[View], Array]
    #: Within `together`, the dispatches so far, each as its jobs.
    _jobs: list[list[Job]] | None = None
    #: The latest job, and where its dispatches start.
    _latest: tuple[Job, int] | None = None

    def __init__(self, target: Target, inputs: int = 0) -> None:
        self.target = target
        self.dispatches: list[Dispatch] = []
        self.allocated: list[View] = []
        self.parts: list[Part] = []
        #: By the number of their memory.
        self.uploads: dict[int, Array] = {}
        #: The inputs' memories that may be written over or appended to, and those that were.
        self.overwritable: set[Memory] = set()
        self.growable: set[Memory] = set()
        self.overwritten: set[Memory] = set()
        self.grown: set[Memory] = set()
        self.inputs = inputs

    def empty(self, shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None) -> View:
        """Undefined values, padded to whole vectors. `order` is as in `dense_strides`."""
        dims = tuple(shape)
        data = Memory(self.inputs + len(self.allocated), dtype, math.prod(dims))
        if data.nbytes > self.target.max_buffer:
            check_size(f"the tensor {dtype}{list(dims)}", data.nbytes, self.target.max_buffer, "")
        self.allocated.append(view := View(data, dtype, dims, dense_strides(dims, order)))
        return view

    def upload(self, array: Array) -> View:
        """A host array that derives from shapes and constants alone, as an operand."""
        view = self.empty(array.shape, array.dtype)
        self.uploads[view.data.number] = array
        return view

    def run_counter(self) -> View:
        """Two u32 for random operators: a count that differs in each run, and the worker's seed."""
        return View.over(Memory(RUN_COUNTER, UINT32, 2), (2,))

    def may_overwrite(self, view: View) -> bool:
        """Whether nothing reads this input's memory after this layer. Ask only to do so."""
        if view.data in self.overwritable:
            self.overwritten.add(view.data)
        return view.data in self.overwritable

    def grow(self, past: View, axis: int, length: int) -> tuple[View, bool] | None:
        """A worker's state at a new `length` along `axis`, with room to go on. None for the rest.

        The flag says that it is in the memory of `past`, so that only the new part needs writing.
        """
        if past.data not in self.growable or length < past.shape[axis]:
            return None
        self.growable.remove(past.data)
        before, after = past.shape[:axis], past.shape[axis + 1 :]
        row = math.prod(before + after)
        if not row:
            return None
        rows = past.data.capacity // row
        whole = View.over(past.data, (*before, rows, *after))
        fits = length <= rows and (past.strides, past.offset) == (whole.strides, 0)
        if not fits:
            rows = round_up(int(length * _GROWTH) + 1, _LEAST_ROWS)
            rows = max(min(rows, self.target.max_span // (row * past.dtype.itemsize)), length)
            whole = self.empty((*before, rows, *after), past.dtype)
        self.grown.add(whole.data)
        return whole.sliced(axis, 0, length), fits

    def check_rounds(self, rounds: int) -> None:
        """Refuse a kernel whose threads would loop for longer than the driver lets them."""
        limit = self.target.max_loop_rounds
        if limit is not None and rounds >= limit:
            raise UnsupportedError(
                f"a thread would loop {rounds:,} times, and this adapter's driver can cut loops "
                f"short at {limit:,}; use a smaller size or a hardware adapter"
            )

    def dispatch(
        self,
        template: str,
        groups: int,
        reads: Mapping[str, View],
        writes: Mapping[str, View],
        params: Mapping[str, Param],
        *,
        vectors: Collection[str] = (),
        fault: str | None = None,
        flops: int | None = None,
        **constants: Hashable,
    ) -> None:
        """Run `groups` workgroups of shaders/TEMPLATE.wgsl.

        Index 0 of an operand is its view's first element; strides are for `params` to pass.
        Operands named in `vectors` are indexed in fours. `constants` go to the template, and each
        new value compiles a pipeline. `fault` describes what `report_fault()` means.

        `flops` is the textbook count of its arithmetic, by default one for each result. A kernel
        that loops over much must give it, since long work is cut up by that count.
        """
        if not groups:
            return
        if flops is None:
            flops = max([view.size for view in writes.values()], default=0)
        job = Job(template, groups, reads, writes, params, vectors, fault, flops, constants)
        if self._jobs is None:
            self._note(job)
        else:
            add_job(self._jobs, job, self.target.max_span)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Within this, dispatches merge where none reads what another writes.

        Their kernels must use `for_each_item`, and no two may write the same element.
        """
        if self._jobs is not None:
            yield
            return
        groups = self._jobs = []
        try:
            yield
        finally:
            self._jobs = None
        for jobs in groups:
            self._note(merged(jobs))

    def amend(
        self, y: View, reads: Mapping[str, View], params: Mapping[str, Param], **constants: Hashable
    ) -> bool:
        """Add these to the latest dispatch, if that alone wrote `y`, and has room for them."""
        if self._latest is None:
            return False
        job, first = self._latest
        earlier = [span.memory for x in self.dispatches[:first] for span in x.spans]
        writes = [(name, x.data, x.size, x.dtype.itemsize) for name, x in job.writes.items()]
        if writes != [("y", y.data, y.size, y.dtype.itemsize)] or y.data.number in earlier:
            return False
        if len(job.views) + len(reads) + bool(job.fault) > MAX_STORAGE_BUFFERS:
            return False
        del self.dispatches[first:]
        job = job._replace(reads={**job.reads, **reads}, params={**job.params, **params})
        self._note(job._replace(constants={**job.constants, **constants}))
        return True

    def _note(self, job: Job) -> None:
        self._latest = job, len(self.dispatches)
        template, groups, reads, writes, params, vectors, fault, flops, constants = job
        views = {**reads, **writes}
        bindings: dict[Span, int] = {}
        operands, firsts = [], []
        for name, view in views.items():
            data, lanes, size = view.data, 4 if name in vectors else 1, view.dtype.itemsize
            assert view.offset % lanes == 0
            span, read_only = Span(data.number), data.readonly
            if data.nbytes > self.target.max_span:
                span, read_only = self._span_of_large(view, views.values(), writes.values())
            binding = bindings.setdefault(span, len(bindings))
            operands.append(
                KernelOperand(name, view.dtype, lanes, name in writes, binding, read_only)
            )
            firsts.append((view.offset - span.start // size) // lanes)
        spans = (*bindings, Span(FAULT_WORD)) if fault else tuple(bindings)
        whole = make_dispatch(
            template,
            groups,
            tuple(operands),
            firsts,
            spans,
            params,
            constants,
            fault,
            self.title,
            flops,
            tuple([(view.offset, view.distinct_bytes) for view in views.values()]),
        )
        self.dispatches += split_dispatch(whole, groups, self.target.max_work)

    def recount(self, first: int, flops: int) -> None:
        """Share out the textbook's `flops` among the dispatches from `first` on, by their own."""
        counted = sum(x.flops for x in self.dispatches[first:])
        for at, dispatch in enumerate(self.dispatches[first:], first):
            share = flops * dispatch.flops // max(counted, 1)
            self.dispatches[at] = dispatch._replace(flops=share)
            flops, counted = flops - share, counted - dispatch.flops

    def _span_of_large(
        self, view: View, views: Collection[View], written: Collection[View]
    ) -> tuple[Span, bool]:
        """The binding for a view of memory that may be too large for one, and if it is read-only.

        Views that are near each other share a binding. Where there are several, they are either
        all read-only or cut so that they do not overlap.
        """
        data, limit = view.data, self.target.max_binding
        total = round_up(data.nbytes, VECTOR_BYTES)
        groups: list[list[int]] = []
        for low, high in sorted(self._bytes_of(x) for x in views if x.data is data):
            if groups and high <= groups[-1][0] + limit:
                groups[-1][1] = max(groups[-1][1], high)
            else:
                groups.append([0 if total <= limit else low // ALIGNMENT * ALIGNMENT, high])
        low, high = self._bytes_of(view)
        index = next(i for i, (start, end) in enumerate(groups) if start <= low and high <= end)
        start, end = groups[index][0], min(groups[index][0] + limit, total)
        is_written = any(x.data is data for x in written)
        if is_written and index + 1 < len(groups):
            end = min(end, groups[index + 1][0])
            if end < groups[index][1]:
                raise self._too_wide(groups[index + 1][1] - start)
        # Nothing else lives in a buffer while it holds memory larger than a binding.
        return Span(data.number, start, end - start), data.readonly or (
            len(groups) > 1 and not is_written
        )

    def _bytes_of(self, view: View) -> tuple[int, int]:
        low, high = (view.offset, view.offset) if 0 in view.shape else view.extent()
        size = view.dtype.itemsize
        if (high - low) * size > self.target.max_span:
            raise self._too_wide((high - low) * size)
        return low * size, round_up(high * size, VECTOR_BYTES)

    def _too_wide(self, nbytes: int) -> UnsupportedError:
        return UnsupportedError(
            f"it needs {format_bytes(nbytes)} in one binding, and the device binds at most "
            f"{format_bytes(self.target.max_binding)}; use smaller inputs"
        )
