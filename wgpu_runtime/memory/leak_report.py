"""The leak report: the tensors that user code holds, and the lines that made them."""

import functools
import linecache
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from wgpu_runtime.callers import code_name, place
from wgpu_runtime.dtypes import DType, Shape
from wgpu_runtime.seam import above
from wgpu_runtime.sizes import format_bytes

if TYPE_CHECKING:
    from wgpu_runtime.memory.tensor import Tensor

LISTED_LINES = 20


@dataclass(frozen=True)
class LiveTensor:
    """A tensor that holds device memory, and the line of user code that made it."""

    name: str
    shape: Shape
    dtype: DType
    nbytes: int
    #: A path, or a notebook's "Cell In[3]".
    filename: str
    line: int
    #: The text of that line.
    source: str = ""
    #: Its bytes are those of another tensor in the report, and are counted there.
    is_view: bool = False

    def __str__(self) -> str:
        name = f"{self.name!r} " if self.name else ""
        size = "a view" if self.is_view else format_bytes(self.nbytes)
        where = place(self.filename, self.line)
        return f"{name}{self.dtype}{list(self.shape)}, {size}, made at {where}"


class LeakReport(list[LiveTensor]):
    """A list, largest first, that shows itself grouped by line."""

    def __repr__(self) -> str:
        groups, lines = by_line(self), []
        for first, *others in groups[:LISTED_LINES]:
            lines.append(f"{first}" + (f", and {amount(others)} more" if others else ""))
            lines += [f"  {first.source}"] * bool(first.source)
        if len(groups) > LISTED_LINES:
            lines.append(f"and others from {len(groups) - LISTED_LINES} more lines")
        return "\n".join(lines) or "[]"

    def _repr_html_(self) -> str:
        return above("widgets.reprs", "leak_report_html")(self)


def report_on(tensors: "Sequence[Tensor]") -> LeakReport:
    """Of the tensors over the same data, the largest counts, and of those the oldest."""
    listed, origins = set(map(id, tensors)), functools.cache(_origin)
    bases = {
        id(max((x for x in data._tensors() if id(x) in listed), key=lambda x: x.nbytes))
        for data in {id(tensor.data): tensor.data for tensor in tensors}.values()
    }
    rows = (
        LiveTensor(x._name, x.shape, x.dtype, x.nbytes, *origins(*x._made_at), id(x) not in bases)
        for x in tensors
    )
    return LeakReport(sorted(rows, key=lambda row: (-row.nbytes, row.is_view)))


def _origin(filename: str, line: int) -> tuple[str, int, str]:
    return code_name(filename), line, linecache.getline(filename, line).strip()


def by_line(tensors: Iterable[LiveTensor]) -> list[list[LiveTensor]]:
    """The lines that hold the most come first, so that a leak of many small tensors shows."""
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.filename, tensor.line].append(tensor)
    return sorted(groups.values(), key=held_bytes, reverse=True)


def held_bytes(tensors: Iterable[LiveTensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors if not tensor.is_view)


def amount(tensors: Sequence[LiveTensor]) -> str:
    count = len(tensors)
    return f"{count:,} tensor{'s' * (count != 1)} ({format_bytes(held_bytes(tensors))})"
