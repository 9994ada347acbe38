"""`plan`: a model's memory plan, with no adapter and nothing allocated."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

from wgpu_runtime.compiler import Options, Program, compile_program
from wgpu_runtime.dtypes import Array, stand_in
from wgpu_runtime.errors import Error, OutOfMemoryError
from wgpu_runtime.gpu import LARGEST_BINDING, Target, is_baseline
from wgpu_runtime.graph import Model, check_model, settled
from wgpu_runtime.memory import as_count
from wgpu_runtime.ops import Value, dense_spec
from wgpu_runtime.profiling.dry_run import DryRun
from wgpu_runtime.profiling.trace import Trace
from wgpu_runtime.runtime import DependsOnDataError, Foresight, check_precision, stand_ins

_LARGEST = Target(2 * LARGEST_BINDING, LARGEST_BINDING)


def plan(
    model: Model,
    shapes: Mapping[str, Iterable[int]] | None = None,
    limits: str | None = "baseline",
    precision: str = "float32",
    *,
    budget_bytes: int | None = None,
) -> Trace:
    """The plan for inputs of these shapes. Inputs whose shape is fixed may be left out.

    `limits=None` plans for a device whose buffers may be as large as kernels can address. Under
    `budget_bytes`, its `notes` say what is cut and streamed.
    """
    check_model(model)
    check_precision(precision)
    budget = math.inf if budget_bytes is None else as_count(budget_bytes, "budget_bytes")
    model = settled(model)
    target = Target() if is_baseline(limits) else _LARGEST
    program = _compiled(model, target, precision)
    arrays = stand_ins(model, program.inputs, {} if shapes is None else shapes)

    outlook = None
    if budget < math.inf and program.has_parts:
        inputs = {name: Value(None, dense_spec(x.dtype, x.shape)) for name, x in arrays.items()}
        outlook = Foresight(model, target).outlook(program, inputs, (), budget)
        if outlook.need:
            raise outlook.need.error(budget, 0, outlook.is_final)

    def attempt(conditions: dict[str, bool], spills: bool = False) -> Trace | Error:
        try:
            (run := DryRun(model, program, target, conditions, budget, spills)).run(arrays)
            outcome: Trace | Error = (trace := run.trace())
            fits = trace.peak_bytes + trace.weight_bytes <= budget
        except Error as error:
            outcome, fits = error, not isinstance(error, OutOfMemoryError)
        return outcome if fits or spills or not outlook else attempt(conditions, spills=True)

    def size(outcome: Trace | Error) -> int:
        return outcome.peak_bytes if isinstance(outcome, Trace) else -1

    # Each condition that depends on data is tried both ways, and the larger plan is kept.
    chosen, tried = dict[str, bool](), set[str]()
    best = attempt(chosen)
    while name := next((name for name in chosen if name not in tried), None):
        tried.add(name)
        other = {x: chosen[x] != (x == name) for x in chosen if x in tried}
        if size(outcome := attempt(other)) > size(best):
            best, chosen = outcome, other
    if isinstance(best, Error):
        raise best
    return best


def known_layouts(model: Model, shapes: Mapping[str, Iterable[int]]) -> dict[str, Array]:
    """Arrays with the shapes and types of the outputs, as far as the inputs' shapes decide them."""
    target = dataclasses.replace(_LARGEST, float64=True)
    program = _compiled(model, target, "float32")
    arrays = stand_ins(model, program.inputs, shapes)
    run = DryRun(model, program, target, None)
    with contextlib.suppress(DependsOnDataError):
        run.run(arrays)
    known: dict[str, Any] = {
        **program.constants,
        **{name: x for name, x in run.values.items() if x.is_tensor},
    }
    return {name: stand_in(x.shape, x.dtype) for name, x in known.items()}


def _compiled(model: Model, target: Target, precision: str) -> Program:
    options = Options(True, True, True, precision, target.float64)
    return compile_program(model, [x.name for x in model.outputs], options)
