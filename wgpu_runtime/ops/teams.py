"""Kernels in which a team of threads works through each row. See shaders/common/team.wgsl."""

from typing import NamedTuple

from wgpu_runtime.gpu import Target
from wgpu_runtime.sizes import ceil_div

#: A thread sums about this many values at most, which bounds rounding error and loop length.
ITEMS_PER_THREAD = 1024
LARGEST_TEAM = 256


class Team(NamedTuple):
    """The threads that cooperate on one row, and the size of their workgroup."""

    #: Threads for each row.
    size: int
    #: Threads in a workgroup.
    threads: int

    def groups(self, rows: int) -> int:
        return ceil_div(rows, self.threads // self.size)


def choose_team(target: Target, items: int) -> Team:
    """The team for rows of `items` loads."""
    if target.software:
        # A barrier costs more than it saves, until rows are too long for one thread.
        return Team(1, 16) if items <= ITEMS_PER_THREAD else Team(64, 64)
    if items <= 4:
        return Team(1, 64)
    return Team(32, 64) if items <= 256 else Team(LARGEST_TEAM, LARGEST_TEAM)
