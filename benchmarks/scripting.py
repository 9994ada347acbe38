"""A stencil step with array functions and compiled, and what one call costs the host.

benchmarks/run --lavapipe scripting
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from timing import check_output, figure, medians, print_table, turn_about

import wgpu_runtime as wr

SIDE, STEPS, CALLS = 1024, 10, 200


def step(u: Any) -> None:
    around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
    u[1:-1, 1:-1] += 0.2 * (around - 4 * u[1:-1, 1:-1])


def simulate(advance: Callable[[Any], None], u: Any) -> np.ndarray:
    for _ in range(STEPS):
        advance(u)
    return np.asarray(u)


def host_microseconds(call: Callable[[], wr.Tensor]) -> float:
    """The calling thread's time, so that a software adapter's own work is left out."""
    times = []
    for _ in range(7):
        call().numpy()
        start = time.thread_time()
        for _ in range(CALLS):
            call()
        times.append((time.thread_time() - start) / CALLS * 1e6)
    return statistics.median(times)


def main() -> None:
    print(wr.default_device().summary)
    start = np.random.default_rng(0).random((SIDE, SIDE), np.float32)
    compiled = wr.compile(step)
    rivals = {
        "NumPy": lambda: simulate(step, start.copy()),
        "Array functions": lambda: simulate(step, wr.tensor(start)),
        "Compiled": lambda: simulate(compiled, wr.tensor(start)),
    }
    for name, work in rivals.items():
        check_output(name, work(), rivals["NumPy"]())
    times = medians(turn_about(rivals))
    rows = (
        [name, figure(ms / STEPS), figure(ms / times["NumPy"], "×")] for name, ms in times.items()
    )
    print_table([f"Stencil, {SIDE}²", "ms a step", "Of NumPy's time"], rows)

    x, double = wr.ones((8, 8)), wr.compile(lambda x: x + x)
    calls = {
        "`x + x`": lambda: x + x,
        "`x[1:]`": lambda: x[1:],
        "`x @ x`": lambda: x @ x,
        "A compiled function": lambda: double(x),
    }
    print_table(
        ["One call", "Host µs"], ([x, figure(host_microseconds(f))] for x, f in calls.items())
    )


if __name__ == "__main__":
    main()
