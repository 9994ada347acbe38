"""`wgpu-runtime check`"""

import importlib.metadata
import json
import platform
from collections import Counter
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import track

import wgpu_runtime
from wgpu_runtime.cli import arguments
from wgpu_runtime.cli.output import print_table, printable
from wgpu_runtime.errors import DeviceError, InputError

_MOST_LISTED = 20


def check(
    only: Annotated[
        list[str] | None,
        typer.Option(help='Only the cases that start with this, such as "conv", or "rates".'),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    adapter: arguments.AdapterOption = None,
    limits: arguments.LimitsOption = None,
) -> None:
    """Compare every kernel with NumPy on this GPU, and time it. Exits with 1 if one is wrong."""
    from wgpu_runtime.checking import Supervisor, case_names  # It makes all the cases' inputs.

    names = [*case_names(), "rates"]
    for start in only or ():
        if not any(name.startswith(start) for name in names):
            families = ", ".join(dict.fromkeys(name.split("/")[0] for name in names))
            raise InputError(f"No case starts with {start!r}. The families are: {families}.")
    names = [name for name in names if name.startswith(tuple(only or [""]))]
    choice = {"WGPU_RUNTIME_ADAPTER": adapter or "", "WGPU_RUNTIME_LIMITS": limits or ""}
    with Supervisor(choice) as supervisor:
        opened = supervisor.ask("adapter")
        if opened.is_bad:
            raise DeviceError(f"No adapter could be opened: {opened.detail}")
        console = Console(stderr=True)
        bar: dict[str, Any] = {"transient": True, "disable": not console.is_terminal}
        results = [supervisor.ask(x) for x in track(names, "Checking", console=console, **bar)]
    last = results[-1]
    rates = results.pop().detail if (last.name, last.status) == ("rates", "passed") else None
    report = {
        "format": "wgpu-runtime-check",
        "version": 1,
        "passed": not any(result.is_bad for result in results),
        "system": platform.platform(),
        "versions": {
            "wgpu-runtime": wgpu_runtime.__version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in ("wgpu", "onnx", "numpy")},
        },
        "adapter": {**opened.detail, "limits": limits or None},
        "warnings": list(supervisor.warnings),
        "cases": [result._asdict() for result in results],
        "rates": rates,
    }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print_report(report)
    raise typer.Exit(0 if report["passed"] else 1)


def _print_report(report: dict[str, Any]) -> None:
    adapter, cases, rates = report["adapter"], report["cases"], report["rates"]
    counts = Counter(case["status"] for case in cases)
    rows = [
        ("System", report["system"]),
        ("Versions", ", ".join(" ".join(pair) for pair in report["versions"].items())),
        ("Adapter", adapter["summary"]),
        ("Driver", adapter["driver"] or "unknown"),
        ("Kernels", f"for {adapter['kernels']}, under {adapter['limits'] or 'its own'} limits"),
        ("Features", ", ".join(adapter["features"]) or "none"),
        ("Cases", ", ".join(f"{count} {status}" for status, count in counts.items()) or "none"),
    ]
    if rates:
        rows.append(("Copy", f"{rates['bytes_per_second'] / 1e9:,.2f} GB/s, read plus written"))
        rows.append(("Product", f"{rates['flops_per_second'] / 1e9:,.2f} GFLOP/s in float32"))
    print_table(("", ""), rows)
    notes = [f"Warning: {warning}" for warning in report["warnings"]]
    listed = sorted((x for x in cases if x["detail"]), key=lambda x: x["status"] == "skipped")
    notes += [f"{x['status']}: {x['name']}: {x['detail']}" for x in listed[:_MOST_LISTED]]
    if len(listed) > _MOST_LISTED:
        notes.append(f"--json lists {len(listed) - _MOST_LISTED} more.")
    for note in notes:
        print(printable(" ".join(note.split())[:600]))
    print(
        "No result was wrong."
        if report["passed"]
        else "Do not trust this adapter. Update its driver, or choose another from "
        "`wgpu-runtime devices`, and please paste this into a bug report."
    )
