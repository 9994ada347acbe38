"""`plan`: a model's memory plan, with no adapter and nothing allocated."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from wgpu_runtime.compiler import Options, Program, Segment, compile_program
from wgpu_runtime.dtypes import UINT8, Array, stand_in
from wgpu_runtime.errors import UnsupportedError
from wgpu_runtime.gpu import LARGEST_BINDING, Target, is_baseline
from wgpu_runtime.graph import (
    Model,
    check_model,
    guess_shape,
    infer_types,
    info_from_array,
    model_data,
    reads_of,
    settled,
)
from wgpu_runtime.memory import size_class
from wgpu_runtime.ops import TensorSpec, Value
from wgpu_runtime.profiling.lifetimes import Alias, Life, layer_row, tensor_rows, title_of
from wgpu_runtime.profiling.trace import Trace
from wgpu_runtime.runtime import Bindings, Plan, Planner, Weights, check_precision, stand_ins

_LARGEST = Target(2 * LARGEST_BINDING, LARGEST_BINDING)


class _DependsOnDataError(UnsupportedError):
    pass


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
    model = settled(model)
    target = Target() if is_baseline(limits) else _LARGEST
    program = _compiled(model, target, precision)
    weights = Weights()
    arrays = stand_ins(model, program.inputs, {} if shapes is None else shapes)
    values = {name: Value(array) for name, array in arrays.items()}
    plans = list(_plans(model, program, target, weights, values))
    return _trace_of(program, plans, weights.nbytes, title_of(model))


def known_layouts(model: Model, shapes: Mapping[str, Iterable[int]]) -> dict[str, Array]:
    """Arrays with the shapes and types of the outputs, as far as the inputs' shapes decide them."""
    target = dataclasses.replace(_LARGEST, float64=True)
    program = _compiled(model, target, "float32")
    arrays = stand_ins(model, program.inputs, shapes)
    arrays.update({name: stand_in(x.shape, x.dtype) for name, x in program.constants.items()})
    values = {name: Value(array) for name, array in arrays.items()}
    with contextlib.suppress(_DependsOnDataError):
        for _ in _plans(model, program, target, Weights(), values):
            pass
    return {name: stand_in(x.shape, x.dtype) for name, x in values.items() if x.is_tensor}


def _compiled(model: Model, target: Target, precision: str) -> Program:
    options = Options(True, True, True, precision, target.float64)
    return compile_program(model, [x.name for x in model.outputs], options)


def _plans(
    model: Model, program: Program, target: Target, weights: Weights, values: dict[str, Value]
) -> Iterator[tuple[Segment, Plan]]:
    """The plans that `Worker.run` would make. Adds what each segment exports to `values`."""
    known: set[str] = set()
    for segment in program.segments:
        if not segment.recordable:
            arrays = {x: stand_in(values[x].shape, values[x].dtype) for x in segment.imports}
            results = _inferred_results(model, program, segment, arrays)
            values.update((name, Value(array)) for name, array in results.items())
            continue
        if unknown := set(segment.by_value) - known:
            raise _depends_on_data(min(unknown))
        imports = {name: values[name] for name in segment.imports}
        bindings = Bindings.of(imports, frozenset() if segment is program.segments[-1] else None)
        made = Planner(program, segment, bindings, target, weights).plan(imports)
        yield segment, made
        for name, value in made.exports.items():
            if value.spec is None:
                known.add(name)
            else:
                slot = made.slot_of[name]
                imported = made.imports.get(slot)
                value = value._replace(data=values[imported].data if imported else (made, slot))
            values[name] = value


def _inferred_results(
    model: Model, program: Program, segment: Segment, values: Mapping[str, Array]
) -> dict[str, Array]:
    """The shapes that a host layer gives, from ONNX's inference."""
    layer = segment.steps[0].layer
    inputs = [info_from_array(name, values[name]) for name in segment.imports]
    constants = {n: program.constants[n].array() for n in reads_of(layer) if n in program.constants}
    types = infer_types(inputs, [layer], constants, model_data(model).opsets)
    results = {}
    for name in segment.exports:
        info = types.get(name)
        shape = info and guess_shape(info, -1)
        if info is None or info.dtype is None or not isinstance(shape, tuple) or -1 in shape:
            raise _depends_on_data(name)
        results[name] = stand_in(shape, info.dtype)
    return results


def _depends_on_data(name: str) -> UnsupportedError:
    return _DependsOnDataError(
        f"The shapes from {name!r} on depend on the inputs' values, so they cannot be planned "
        "ahead. Run the model and read worker.stats."
    )


def _trace_of(
    program: Program, plans: Sequence[tuple[Segment, Plan]], weight_bytes: int, title: str
) -> Trace:
    counts = {
        step.index: len(layer.recording.dispatches)
        for segment, plan in plans
        for step, layer in zip(segment.steps, plan.layers, strict=True)
    }
    layers = [layer_row(x, counts.get(index, 0)) for index, x in enumerate(program.layers)]
    columns = itertools.zip_longest(*(plan.buffer_sizes for _, plan in plans), fillvalue=0)
    sizes = [max(column) for column in columns]
    lives: list[Life] = []
    exported: dict[str, Life] = {}
    for segment, plan in plans:
        own = {slot: exported[name] for slot, name in plan.imports.items()}
        for at, slot in enumerate(plan.slots):
            nbytes, buffer = plan.sizes[at], slot.buffer
            if at in plan.outputs:  # It outlives the plan, in a buffer from the pool.
                buffer = len(sizes)
                sizes.append(size_class(nbytes))
            if buffer is not None:
                lives.append(Life((), UINT8, nbytes, buffer, slot.offset, slot.first, program))
                own[at] = lives[-1]
        _describe(segment, plan, own)
        exported.update((x, own[plan.slot_of[x]]) for x in segment.exports if plan.exports[x].spec)
        for at, life in own.items():
            life.last = plan.slots[at].last
            life.released_by = "the end of its last reader" if life.names else "its layer's end"
    for name in exported.keys() & program.output_set:
        exported[name].last = exported[name].released_by = None
    tensors = tensor_rows(layers, lives, {buffer: buffer for buffer in range(len(sizes))})
    return Trace(layers, tensors, sizes, weight_bytes, title=title)


def _describe(segment: Segment, plan: Plan, lives: Mapping[int, Life]) -> None:
    """Give each slot's life its type, shape and names."""
    for step, (signature, recording, slots) in zip(segment.steps, plan.layers, strict=True):
        for argument, spec, slot in zip(step.arguments, signature.inputs, slots, strict=False):
            if (
                argument
                and isinstance(spec, TensorSpec)
                and slot in plan.uploads
                and not (life := lives[slot]).names
            ):
                life.dtype, life.shape = spec.dtype, spec.shape
                life.names.append(Alias(argument.name, spec.shape, life.first))
        for slot, layout in zip(slots[recording.inputs :], recording.allocations, strict=True):
            lives[slot].dtype, lives[slot].shape = layout
        for name, result in zip(step.layer.outputs, recording.results, strict=True):
            if name and result.spec and plan.slot_of[name] in lives:
                lives[plan.slot_of[name]].names.append(Alias(name, result.shape, step.index))
