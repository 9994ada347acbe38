"""Gives each of llvmpipe's compute threads CPUs of its own.

They sleep between dispatches. A scheduler that packs such threads, as those of some virtual
machines do, wakes them all on one CPU, and a run then takes as long as on a single core.
"""

import contextlib
import itertools
import os
import sys
from pathlib import Path


def spread_compute_threads(process: int | str = "self") -> None:
    """They have no names, but are made right after as many rasteriser threads, which do."""
    if sys.platform != "linux":
        return
    with contextlib.suppress(OSError):  # A thread has ended, or a sandbox hides or fixes them.
        threads = list(Path("/proc", str(process), "task").iterdir())
        is_rasteriser = [(x / "comm").read_bytes().startswith(b"llvmpipe-") for x in threads]
        end = 0
        for is_pool, run in itertools.groupby(is_rasteriser):
            end += (count := len(list(run)))
            if is_pool:
                cpus = sorted(os.sched_getaffinity(int(threads[end - count].name)))
                for at, thread in enumerate(threads[end : end + count]):
                    os.sched_setaffinity(int(thread.name), cpus[at % len(cpus) :: count])
