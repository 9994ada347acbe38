"""Snapshots of memory use, and the rows of the leak report."""

from dataclasses import dataclass

from wgpu_runtime.dtypes import DType, Shape
from wgpu_runtime.sizes import format_bytes


@dataclass(frozen=True)
class MemoryStats:
    """Sizes are those of real device buffers, padding included. Host memory is not counted."""

    weight_bytes: int = 0
    activation_bytes: int = 0
    staging_bytes: int = 0
    cached_bytes: int = 0
    total_bytes: int = 0
    peak_bytes: int = 0
    buffers_created: int = 0
    pool_hits: int = 0
    dispatches: int = 0


@dataclass(frozen=True)
class LiveTensor:
    """A tensor that holds device memory, and the line of user code that made it."""

    name: str
    shape: Shape
    dtype: DType
    nbytes: int
    filename: str
    line: int

    def __str__(self) -> str:
        name = f"{self.name!r} " if self.name else ""
        size = format_bytes(self.nbytes)
        return f"{name}{self.dtype}{list(self.shape)}, {size}, made at {self.filename}:{self.line}"
