"""Keeps lavapipe within Linux's limit on memory mappings.

Mesa 26 maps memory for each bind group, and crashes the process when that is refused.
"""

from pathlib import Path

from wgpu_runtime.errors import OutOfMemoryError

LIMIT, MAPPINGS = Path("/proc/sys/vm/max_map_count"), Path("/proc/self/maps")
#: Left for the rest of the process.
_SPARE = 2048
#: Counting is slow, so it waits until half of those that were free may have been taken.
_unchecked = 0


def take_mapping() -> None:
    """Call it under the lock, before making a bind group."""
    global _unchecked
    if not _unchecked and LIMIT.exists():
        limit, taken = int(LIMIT.read_text()), MAPPINGS.read_bytes().count(b"\n")
        if taken + _SPARE > limit:
            raise OutOfMemoryError(
                f"lavapipe maps memory for each dispatch of a plan, and this process has {taken:,} "
                f"of the {limit:,} mappings that Linux allows. Dispose of workers and devices, or "
                "raise the limit: sysctl vm.max_map_count=1048576."
            )
        _unchecked = (limit - taken - _SPARE) // 2 + 1
    _unchecked -= 1
