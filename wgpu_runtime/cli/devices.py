"""`wgpu-runtime devices`"""

from wgpu_runtime.cli.output import print_table
from wgpu_runtime.gpu import choose_adapter, list_adapters
from wgpu_runtime.sizes import format_bytes


def devices() -> None:
    """List the adapters. A star marks the one that is chosen by default."""
    best = choose_adapter(None)
    rows = (
        (
            f"{adapter.index}{'*' * (adapter is best)}",
            adapter.summary,
            adapter.kind,
            adapter.driver,
            format_bytes(adapter.handle.limits["max-storage-buffer-binding-size"]),
        )
        for adapter in list_adapters()
    )
    print_table(("Index", "Adapter", "Kind", "Driver", "Largest binding"), rows)
