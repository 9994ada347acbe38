"""A stencil and a solver, with array functions and compiled, and what one call costs the host.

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
UNKNOWNS, ROUNDS = 256, 100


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


def conjugate_gradients() -> None:
    """The host's time to submit a solve. The rivals take turns, and each result is checked."""
    noise = np.random.default_rng(0).standard_normal((UNKNOWNS, UNKNOWNS))
    matrix = noise @ noise.T / UNKNOWNS + 0.05 * np.eye(UNKNOWNS)
    a, b = wr.tensor(matrix.astype(np.float32)), wr.ones(UNKNOWNS)

    def improve(state: Any, _: None = None) -> tuple[Any, None]:
        x, residual, direction, squares = state
        product = a @ direction
        rate = squares / (direction @ product)
        x, residual = x + rate * direction, residual - rate * product
        smaller = residual @ residual
        return (x, residual, residual + smaller / squares * direction, smaller), None

    def in_python(b: wr.Tensor) -> wr.Tensor:
        state = wr.zeros_like(b), b, b, b @ b
        for _ in range(ROUNDS):
            state, _ = improve(state)
        return state[0]

    @wr.compile
    def scanned(b: wr.Tensor, unroll: int = 1) -> wr.Tensor:
        start = wr.zeros_like(b), b, b, b @ b
        return wr.scan(improve, start, length=ROUNDS, unroll=unroll)[0][0]

    rivals = {
        "Array functions in a `for` loop": lambda: in_python(b),
        "Compiled `scan`": lambda: scanned(b),
        "Compiled `scan`, `unroll=10`": lambda: scanned(b, 10),
    }
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for name, solve in [*rivals.items()] * 16:
        start = time.thread_time()
        x = solve()
        times[name].append(1000 * (time.thread_time() - start))
        check_output(name, x.numpy(), np.linalg.solve(matrix, np.ones(UNKNOWNS)))
    eager, *_ = spent = [statistics.median(each[1:]) for each in times.values()]
    rows = (
        [name, figure(ms), figure(ms / eager, "×")] for name, ms in zip(rivals, spent, strict=True)
    )
    print_table([f"Conjugate gradients, {ROUNDS} rounds", "Host ms", "Of the loop's"], rows)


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
    conjugate_gradients()


if __name__ == "__main__":
    main()
