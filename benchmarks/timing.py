"""Times rivals turn about, and prints Markdown tables."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

TOLERANCE = 1e-4


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def turn_about(
    rivals: Mapping[str, Callable[[], object]], rounds: int = 5, turn_seconds: float = 0.1
) -> dict[str, list[float]]:
    """Each rival's times in ms. A turn repeats its work until `turn_seconds` have passed."""
    from wgpu_runtime.gpu.affinity import spread_compute_threads  # A child may be another version.

    # The rivals' drivers get what ours does, so that no ratio depends on the scheduler.
    for process in ("self", *(child.pid for child in multiprocessing.active_children())):
        spread_compute_threads(process)
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, work in rivals.items():
            end = time.perf_counter() + turn_seconds
            while True:
                times[name].append(seconds(work) * 1000)
                if time.perf_counter() >= end:
                    break
    return times


def medians(times: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in times.items()}


def error_of(actual: np.ndarray, expected: np.ndarray) -> float:
    """As a share of the largest value."""
    return float(np.abs(actual.reshape(expected.shape) - expected).max() / np.abs(expected).max())


def check_output(name: str, actual: np.ndarray, expected: np.ndarray) -> float:
    """A wrong result is not worth timing."""
    error = error_of(actual, expected)
    if not error <= TOLERANCE:
        raise SystemExit(f"{name} is off by {error:.1e} of the largest value, over {TOLERANCE}.")
    return error


def figure(value: float | None, unit: str = "") -> str:
    if value is None:
        return ""
    digits = 0 if value >= 100 else 1 if value >= 10 else 2
    return f"{value:,.{digits}f}{unit}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("\n| " + " | ".join(header) + " |\n|---|" + "--:|" * (len(header) - 1), flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
