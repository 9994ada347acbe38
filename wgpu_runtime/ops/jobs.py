"""Several independent runs of one kernel as a single dispatch. See `Context.together`."""

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

from wgpu_runtime.gpu import MAX_PARAM_BYTES, MAX_STORAGE_BUFFERS, Param
from wgpu_runtime.ops.view import View

#: The uniforms that every dispatch has, beside one for each operand.
_HEADER_WORDS = 4
#: A job may join one of so many dispatches before it, which keeps a long Concat linear.
_LOOK_BACK = 4


class Job(NamedTuple):
    """The arguments of `Context.dispatch`."""

    template: str
    groups: int
    reads: Mapping[str, View]
    writes: Mapping[str, View]
    params: Mapping[str, Param]
    vectors: Collection[str]
    fault: str | None
    flops: int
    constants: Mapping[str, Hashable]

    @property
    def views(self) -> dict[str, View]:
        return {**self.reads, **self.writes}

    def kernel(self) -> tuple[object, ...]:
        types = [(name, view.dtype) for name, view in self.views.items()]
        lengths = [(name, isinstance(x, tuple) and len(x)) for name, x in self.params.items()]
        return self.template, types, lengths, self.vectors, self.fault, self.constants


def add_job(dispatches: list[list[Job]], job: Job, max_span: int) -> None:
    """To an earlier dispatch that can take it, if it depends on none from there on."""
    for jobs in dispatches[: -_LOOK_BACK - 1 : -1]:
        if any(_feeds(job, other) or _feeds(other, job) for other in jobs):
            break
        if _fit_one_dispatch([*jobs, job], max_span):
            jobs.append(job)
            return
    dispatches.append([job])


def _feeds(writer: Job, reader: Job) -> bool:
    return any(x.data is y.data for x in reader.reads.values() for y in writer.writes.values())


def _fit_one_dispatch(jobs: Sequence[Job], max_span: int) -> bool:
    """Only jobs of one kernel merge: each mixture would be one more shader to compile."""
    first, last = jobs[0], jobs[-1]
    memories = {view.data for job in jobs for view in job.views.values()}
    words = 1 + len(last.views)
    words += sum(len(x) if isinstance(x, tuple) else 1 for x in last.params.values())
    return (
        len(memories) + bool(last.fault) <= MAX_STORAGE_BUFFERS
        and 4 * (_HEADER_WORDS + len(jobs) * words) <= MAX_PARAM_BYTES
        and all(memory.nbytes <= max_span for memory in memories)
        and first.kernel() == last.kernel()
    )


def merged(jobs: Sequence[Job]) -> Job:
    if len(jobs) == 1:
        return jobs[0]
    named = [(f"job{index}_", job) for index, job in enumerate(jobs)]
    *starts, groups = itertools.accumulate((job.groups for job in jobs), initial=0)
    params = {prefix + name: x for prefix, job in named for name, x in job.params.items()}
    return jobs[0]._replace(
        groups=groups,
        reads={prefix + name: x for prefix, job in named for name, x in job.reads.items()},
        writes={prefix + name: x for prefix, job in named for name, x in job.writes.items()},
        params={**params, "starts": tuple(starts)},
        vectors=[prefix + name for prefix, job in named for name in job.vectors],
        flops=sum(job.flops for job in jobs),
        constants={**jobs[0].constants, "jobs": len(jobs)},
    )
