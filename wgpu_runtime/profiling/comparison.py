"""`compare`: the GPU against the CPU backend, tensor by tensor."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from wgpu_runtime.dtypes import Array, Shape
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import Layer, Model
from wgpu_runtime.memory import Device
from wgpu_runtime.profiling.digests import is_numeric
from wgpu_runtime.runtime import Worker, latest_run
from wgpu_runtime.seam import above

_ROWS_IN_TEXT = 10


class Difference(NamedTuple):
    layer: Layer
    tensor: str
    shape: Shape
    #: Infinite where shapes, types, NaNs or infinities disagree.
    absolute_error: float
    #: The absolute error over the CPU tensor's largest finite magnitude.
    relative_error: float
    diverges: bool


class Comparison:
    """`rows` follow the GPU's layers. A notebook shows them as a table and a plot."""

    def __init__(self, rows: Sequence[Difference], tolerance: float) -> None:
        self.rows = tuple(rows)
        self.tolerance = tolerance

    @property
    def first_divergence(self) -> Difference | None:
        return next((row for row in self.rows if row.diverges), None)

    def __repr__(self) -> str:
        worst = sorted(self.rows, key=lambda row: -row.relative_error)
        shown = ([row for row in self.rows if row.diverges] or worst)[:_ROWS_IN_TEXT]
        lines = [verdict_of(self), f"{'relative':>9} {'absolute':>9}  {'operator':16} tensor"]
        for layer, tensor, _, absolute, relative, _ in shown:
            lines.append(f"{relative:9.2g} {absolute:9.2g}  {layer.op_type:16} {tensor!r}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return above("widgets.reprs", "comparison_html")(self)


def verdict_of(comparison: Comparison) -> str:
    if first := comparison.first_divergence:
        return (
            f"The first layer that diverges is {first.layer.name!r} ({first.layer.op_type}): "
            f"{first.tensor!r} has a relative error of {first.relative_error:.2g}."
        )
    return f"All {len(comparison.rows)} tensors agree within {comparison.tolerance:g}."


def compare(
    model: Model,
    inputs: Any,
    *,
    tolerance: float = 1e-3,
    device: Device | None = None,
    optimize: bool = True,
) -> Comparison:
    """Run both backends layer by layer, and compare each tensor that the GPU's layers give.

    Floats diverge beyond `tolerance` times the tensor's largest magnitude, other types at any
    difference. `optimize=False` also compares the tensors inside fused layers.
    """
    if not isinstance(tolerance, int | float) or not 0 <= tolerance < math.inf:
        raise InputError(f"tolerance is {tolerance!r}, but it must be a number of 0 or more.")
    with (
        Worker(model, backend="gpu", device=device, optimize=optimize) as gpu,
        Worker(model, backend="cpu", optimize=False) as cpu,
    ):
        names = _made_by(gpu) & _made_by(cpu)
        references = _values(cpu, inputs, names)
        # The two order their layers differently, so the CPU is sometimes ahead.
        ahead: dict[str, Any] = {}
        rows = []
        for layer, name, actual in _values(gpu, inputs, names):
            while name not in ahead:
                _, made, ahead[made] = next(references)
            expected = ahead.pop(name)
            if is_numeric(actual) and is_numeric(expected):
                absolute, relative = errors_of(actual, expected)
                allowed = 0 if expected.dtype.kind in "biu" else tolerance
                diverges = relative > allowed
                rows.append(Difference(layer, name, actual.shape, absolute, relative, diverges))
    return Comparison(rows, tolerance)


def _made_by(worker: Worker) -> set[str]:
    return {name for layer in worker.storage.layers for name in layer.outputs if name}


def _values(
    worker: Worker, inputs: Any, names: Collection[str]
) -> Iterator[tuple[Layer, str, Any]]:
    for layer in worker.steps(inputs):
        for name in layer.outputs:
            if name in names:
                yield layer, name, latest_run(worker.storage).scope.on_host(name).host


def errors_of(actual: Array, expected: Array) -> tuple[float, float]:
    """The largest difference, and that over the largest finite magnitude of `expected`."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf, math.inf
    wide, reference = actual.astype(np.float64), expected.astype(np.float64)
    differs = (actual != expected) & ~(np.isnan(wide) & np.isnan(reference))
    if not differs.any():
        return 0.0, 0.0
    with np.errstate(over="ignore", invalid="ignore"):
        absolute = float(np.abs(wide[differs] - reference[differs]).max())
    # Large integers that differ may be equal as floats.
    absolute = math.inf if math.isnan(absolute) else absolute or 1.0
    scale = float(np.abs(reference[np.isfinite(reference)]).max(initial=0))
    return absolute, absolute / (scale or 1.0)
