"""The `%%wgsl` cell magic."""

import keyword
from typing import Any

from wgpu_runtime.custom import kernel
from wgpu_runtime.errors import InputError


def register(shell: Any) -> None:
    def wgsl(line: str, cell: str) -> None:
        """`%%wgsl NAME [ENTRY_POINT]` makes NAME the cell's compute shader, as `kernel` does."""
        words = line.split()
        if len(words) not in (1, 2) or not words[0].isidentifier() or keyword.iskeyword(words[0]):
            raise InputError(
                "Start the cell with %%wgsl NAME, or %%wgsl NAME ENTRY_POINT. The kernel becomes "
                "the Python variable NAME."
            )
        # The line of the magic counts, so that an error's line number is the cell's.
        shell.user_ns[words[0]] = kernel("\n" + cell, *words[1:])

    shell.register_magic_function(wgsl, magic_kind="cell")
