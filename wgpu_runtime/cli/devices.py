"""`wgpu-runtime devices`"""

from wgpu_runtime.cli.output import print_table, printable
from wgpu_runtime.gpu import adapters, choose_adapter, list_adapters, why_closed
from wgpu_runtime.sizes import format_bytes


def devices() -> None:
    """List the adapters, and why any does not open. A star marks the one chosen by default."""
    choose_adapter(None)  # It raises if there is none.
    listed = list_adapters()
    reasons = [why_closed(adapter) for adapter in listed]
    best = min((x for x in listed if not reasons[x.index]), key=adapters.rank, default=None)
    rows = (
        (
            f"{adapter.index}{'*' * (adapter is best)}",
            adapter.summary,
            adapter.kind,
            adapter.driver,
            format_bytes(adapter.handle.limits["max-storage-buffer-binding-size"]),
        )
        for adapter in listed
    )
    print_table(("Index", "Adapter", "Kind", "Driver", "Largest binding"), rows)
    for index, reason in enumerate(reasons):
        if reason:
            print(f"Adapter {index} does not open: {printable(reason)}")
