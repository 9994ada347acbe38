"""`plan`: a model's memory plan, with no adapter and nothing allocated."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping

from wgpu_runtime.compiler.program import Options, Program, Segment, compile_program
from wgpu_runtime.dtypes import UINT32, Array, stand_in
from wgpu_runtime.errors import UnsupportedError
from wgpu_runtime.gpu.adapters import LARGEST_BINDING, is_baseline
from wgpu_runtime.gpu.target import Target
from wgpu_runtime.graph.inference import infer_types
from wgpu_runtime.graph.layer import TensorInfo
from wgpu_runtime.graph.model import Model, check_model
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.profiling.lifetimes import layer_row, planned_lives, tensor_rows, title_of
from wgpu_runtime.profiling.trace import Trace
from wgpu_runtime.runtime.inputs import stand_ins
from wgpu_runtime.runtime.machine import RunState
from wgpu_runtime.runtime.options import check_precision
from wgpu_runtime.runtime.recording import Plan, record
from wgpu_runtime.runtime.weights import Borrowed, Weights

_LARGEST = Target(2 * LARGEST_BINDING, LARGEST_BINDING)


class _DependsOnDataError(UnsupportedError):
    pass


class _NoState(RunState):
    def fault_word(self) -> BufferTensorData:
        return BufferTensorData._over(Borrowed(None), 2, UINT32, None, None)

    run_counter = fault_word


def plan(
    model: Model,
    shapes: Mapping[str, Iterable[int]] | None = None,
    limits: str | None = "baseline",
    precision: str = "float32",
) -> Trace:
    """The plan for inputs of these shapes. Inputs whose shape is fixed may be left out.

    `limits=None` plans for a device whose buffers may be as large as kernels can address.
    """
    check_model(model)
    check_precision(precision)
    model = model._settled()
    target = Target() if is_baseline(limits) else _LARGEST
    program = _compiled(model, target, precision)
    values = stand_ins(model, program.inputs, {} if shapes is None else shapes)
    weights = Weights()
    plans = list(_plans(model, program, target, weights, values))
    return trace_of(program, plans, weights.nbytes, title_of(model))


def known_layouts(model: Model, shapes: Mapping[str, Iterable[int]]) -> dict[str, Array]:
    """Arrays with the shapes and types of the outputs, as far as the inputs' shapes decide them."""
    target = dataclasses.replace(_LARGEST, float64=True)
    program = _compiled(model, target, "float32")
    values = stand_ins(model, program.inputs, shapes)
    values.update({name: stand_in(x.shape, x.dtype) for name, x in program.constants.items()})
    with contextlib.suppress(_DependsOnDataError):
        for _ in _plans(model, program, target, Weights(), values):
            pass
    return values


def _compiled(model: Model, target: Target, precision: str) -> Program:
    options = Options(True, True, True, precision, target.float64)
    return compile_program(model, [x.name for x in model.outputs], options)


def _plans(
    model: Model, program: Program, target: Target, weights: Weights, values: dict[str, Array]
) -> Iterator[Plan]:
    """Adds what each segment exports to `values`."""
    known: set[str] = set()
    for segment in program.segments:
        if not segment.recordable:
            values.update(_inferred_results(model, program, segment, values))
            continue
        if unknown := segment.by_value - known:
            raise _depends_on_data(min(unknown))
        imports = {name: values[name] for name in segment.imports}
        yield (made := record(program, segment, imports, target, weights, _NoState()))
        values.update(made.host_exports)
        known.update(made.host_exports)
        values.update({name: stand_in(x.shape, x.slot.dtype) for name, x in made.exports.items()})


def _inferred_results(
    model: Model, program: Program, segment: Segment, values: Mapping[str, Array]
) -> dict[str, Array]:
    """The shapes that a host layer gives, from ONNX's inference."""
    layer = segment.steps[0].layer
    inputs = [TensorInfo._of(name, values[name]) for name in segment.imports]
    constants = {n: program.constants[n].array() for n in layer._reads if n in program.constants}
    types = infer_types(inputs, [layer], constants, model._opsets)
    results = {}
    for name in segment.exports:
        info = types.get(name)
        shape = info and info._guess_shape(-1)
        if info is None or info.dtype is None or not isinstance(shape, tuple) or -1 in shape:
            raise _depends_on_data(name)
        results[name] = stand_in(shape, info.dtype)
    return results


def _depends_on_data(name: str) -> UnsupportedError:
    return _DependsOnDataError(
        f"The shapes from {name!r} on depend on the inputs' values, so they cannot be planned "
        "ahead. Run the model and read worker.stats."
    )


def trace_of(program: Program, plans: Iterable[Plan], weight_bytes: int, title: str = "") -> Trace:
    plans = list(plans)
    launches = {index: len(made) for each in plans for index, made in each.launches.items()}
    layers = [layer_row(x, launches.get(index, 0)) for index, x in enumerate(program.layers)]
    columns = itertools.zip_longest(*(each.buffer_sizes for each in plans), fillvalue=0)
    sizes = [max(column) for column in columns]
    buffers = range(len(sizes))
    lives = [life for each in plans for life in planned_lives(program, each, buffers).values()]
    tensors = tensor_rows(layers, lives, {buffer: buffer for buffer in buffers})
    return Trace(layers, tensors, sizes, weight_bytes, title=title)
