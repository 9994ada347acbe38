"""A snapshot of memory use."""

from dataclasses import dataclass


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
