"""A model compiled for one backend: its steps, their lifetimes, and its segments."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from wgpu_runtime.compiler.fusion.shapes import evaluate_shapes
from wgpu_runtime.compiler.graph import Graph, Placement
from wgpu_runtime.compiler.inline import branch_arguments, run_branch
from wgpu_runtime.compiler.passes import run_passes
from wgpu_runtime.compiler.placement import host_reads, reads_only_shape
from wgpu_runtime.compiler.step import Step, StepInput, Use
from wgpu_runtime.errors import InputError, suggest
from wgpu_runtime.gpu import LOCK
from wgpu_runtime.graph import (
    Layer,
    Model,
    captures_of,
    is_optional_type,
    model_data,
    node_of,
    overriding,
    reads_of,
)
from wgpu_runtime.ops import FUSED, Call, HostOperator, find_operator, revision
from wgpu_runtime.pytrees import key_of

#: An If within a plan is one step, whose tensors cannot share memory. Longer branches get plans.
_MAX_INLINE_STEPS = 64


class Options(NamedTuple):
    on_gpu: bool
    host_fallback: bool
    optimize: bool
    precision: str
    float64: bool = False


class HostLayer(NamedTuple):
    """A layer that computes data on the host, and why."""

    name: str
    op_type: str
    reason: str


@dataclass(frozen=True, eq=False)
class Segment:
    """Steps that need no value back from the device, so they can be planned and replayed as one.

    A segment that is not `recordable` is a single step that runs directly.
    """

    steps: tuple[Step, ...]
    recordable: bool
    #: What it reads from before it, constants apart. Those `by_value` shape its work.
    imports: tuple[str, ...]
    by_value: tuple[str, ...]
    exports: tuple[str, ...]
    #: The imports that nothing reads after it.
    consumed: tuple[str, ...]

    @functools.cached_property
    def imported(self) -> frozenset[str]:
        return frozenset(self.imports)

    @functools.cached_property
    def by_shape(self) -> frozenset[str]:
        return self.imported.difference(self.by_value)


class Program:
    """Of the main graph or of a subgraph. Its constants and host layers include its subgraphs'."""

    def __init__(self, graph: Graph, on_gpu: bool) -> None:
        self.outputs = graph.outputs
        self.layers = tuple(graph.layers)
        self.steps = _make_steps(graph, on_gpu)
        self.segments = tuple(_segment(steps, graph) for steps in _cut(self.steps, graph))
        #: Whether values pass from one plan or directly run layer to another.
        self.has_parts = len(self.segments) > 1 or any(step.control for step in self.steps)
        self.step_of = {x.layer: (x, segment) for segment in self.segments for x in segment.steps}
        _share_calls(self.segments, graph)
        read = {name for layer in self.layers for name in reads_of(layer)}.union(self.outputs)
        self.inputs = tuple(name for name in graph.inputs if name in read)
        self.input_set, self.output_set = frozenset(self.inputs), frozenset(self.outputs)
        #: Of a subgraph: all that it takes and gives.
        self.parameters = tuple(map(graph.type_of, graph.inputs))
        self.results = graph.declared_outputs
        self.optional_inputs = frozenset(info for info in self.parameters if is_optional_type(info))
        self.constants = {name: graph.constants[name] for name in read & graph.constants.keys()}
        made = {name for layer in self.layers for name in layer.outputs}
        #: Of a subgraph: what it reads from the graphs around it.
        self.captures = tuple(sorted(read - made - self.constants.keys() - {*graph.inputs}))
        #: The values that its own kernels read.
        self.device_reads = frozenset(x.name for x in self._device_arguments())
        # Control flow hands a constant on from the host, or a large one from the device.
        is_subgraph = bool(self.results)
        handed_on = {*self.outputs} if is_subgraph else set()
        handed_on.update(x for s in self.steps if s.control for x in s.layer.inputs)
        self.weights = frozenset(filter(graph.is_weight, handed_on if on_gpu else ()))
        #: The constants that the host reads at run time.
        self.host_constants = self.constants.keys() & {
            *(() if is_subgraph else self.outputs),
            *(handed_on - self.weights),
            *(name for step in self.steps for name in step.host_reads),
        }
        self.host_reasons: dict[Layer, str] = {}
        for step in self.steps:
            if step.layer in graph.host_reasons:
                self.host_reasons[step.layer] = graph.host_reasons[step.layer]
            for body in step.bodies.values():
                self.constants.update(body.constants)
                self.host_constants |= body.host_constants
                self.host_reasons.update(body.host_reasons)

    def _device_arguments(self) -> Iterator[StepInput]:
        return (x for step in self.steps for x in step.arguments if x and x.use is Use.DEVICE)

    def device_constants(self) -> Iterator[StepInput]:
        yield from (x for x in self._device_arguments() if x.name in self.constants)
        yield from (StepInput(name, Use.DEVICE) for name in sorted(self.weights))
        for step in self.steps:
            for body in step.bodies.values():
                yield from body.device_constants()

    def all_steps(self) -> Iterator[Step]:
        """Its own, each followed by those of its subgraphs."""
        for step in self.steps:
            yield step
            for body in step.bodies.values():
                yield from body.all_steps()


def compile_program(
    model: Model, outputs: Sequence[str], options: Options, overridden: Collection[str] = ()
) -> Program:
    """The model's workers share their programs, which hold nothing of a device."""
    key = tuple(outputs), options, frozenset(overridden), revision()
    with LOCK:
        program: Program | None = model_data(model).programs.get(key)
    if program is None:
        _check_outputs(model, outputs)
        graph = Graph(overriding(model, overridden), outputs, options.float64, options.precision)
        run_passes(
            graph,
            on_gpu=options.on_gpu,
            host_fallback=options.host_fallback,
            optimize=options.optimize,
        )
        program = Program(graph, options.on_gpu)
    with LOCK:
        model_data(model).programs[key] = program
    return program


def _check_outputs(model: Model, outputs: Sequence[str]) -> None:
    known = {name for layer in model.layers for name in layer.outputs if name}
    known.update(model.inputs, model_data(model).weights.specs)
    for name in outputs:
        if name not in known:
            raise InputError(
                f"The model has no tensor {name!r}.{suggest(name, known)} Its outputs are "
                f"{', '.join(model.outputs)}; model.layers lists the others."
            )


def _make_steps(graph: Graph, on_gpu: bool) -> tuple[Step, ...]:
    last_use = {
        name: index
        for index, layer in enumerate(graph.layers)
        for name in (*reads_of(layer), *layer.outputs)
    }
    dying = defaultdict(list)
    for name in sorted(last_use.keys() - {"", *graph.outputs}):
        dying[last_use[name]].append(name)
    return tuple(
        _make_step(graph, on_gpu, index, layer, tuple(dying[index]))
        for index, layer in enumerate(graph.layers)
    )


def _make_step(
    graph: Graph, on_gpu: bool, index: int, layer: Layer, dying: tuple[str, ...]
) -> Step:
    placement, control = graph.placement(layer), graph.control(layer)
    bodies = {name: Program(x, on_gpu) for name, x in graph.subgraphs.get(layer, {}).items()}
    arguments: tuple[StepInput | None, ...] = ()
    recordable = on_gpu and placement is not Placement.HOST
    if (
        control
        and recordable
        and layer.op_type == "If"
        and _fits_in_a_plan(graph, layer, bodies.values())
    ):
        needed, control = branch_arguments(list(bodies.values())), None
        call = Call(run_branch, {**bodies, "arguments": needed})
        arguments = StepInput(layer.inputs[0], Use.HOST), *needed
    elif control:
        call, recordable = Call(control.run), False
    elif placement is Placement.GPU:
        operator = find_operator(layer)
        assert operator is not None
        constants = enumerate(graph.constants.get(name) for name in layer.inputs)
        packings = (
            operator.pack(layer, {i: c.shape for i, c in constants if c}) if operator.pack else {}
        )
        arguments = tuple(
            StepInput(
                name, Use.HOST if at in operator.host_inputs else Use.DEVICE, packings.get(at)
            )
            if name
            else None
            for at, name in enumerate(layer.inputs)
        )
        call = Call(operator, layer.attributes, layer.opset, is_cached=not operator.reads_back)
        recordable = not operator.reads_back
    else:
        use = Use.SHAPE if reads_only_shape(layer) else Use.HOST
        arguments = tuple(StepInput(name, use) for name in reads_of(layer))
        if layer.domain == FUSED:
            call = Call(evaluate_shapes, layer.attributes)
        else:
            call = Call(_on_host, {"operator": graph.host_operator(layer)})
    details = control, bodies, dying, host_reads(graph, layer), recordable
    return Step(index, layer, placement, call, arguments, *details)


def _on_host(ctx: object, *inputs: Any, operator: HostOperator) -> list[Any]:
    return operator(*inputs)


def _share_calls(segments: Iterable[Segment], graph: Graph) -> None:
    """Complete each step's call, and give steps whose calls are equal the same one."""
    calls: dict[Hashable, Call] = {}
    is_mixed = graph.precision == "mixed"
    for segment in segments:
        exports = set(segment.exports)
        for step in segment.steps:
            layer, call = step.layer, step.call
            title = step.title * getattr(call.function, "titled", False)
            dense = tuple(name in exports for name in layer.outputs)
            call = dataclasses.replace(call, dense=dense, title=title, is_mixed=is_mixed)
            key: Hashable = call.function, call.opset, dense, title, key_of(dict(call.attributes))
            if call.function is _on_host and (node := node_of(layer)) and not captures_of(layer):
                # Each layer has an evaluator of its own, which is made from these.
                attributes = [each.SerializeToString() for each in node.attribute]
                ends = [list(map(bool, layer.inputs)), list(map(graph.dtype, layer.outputs))]
                key = layer.domain, layer.op_type, layer.opset, dense, key_of([attributes, ends])
            step.call = calls.setdefault(key, call)


def _fits_in_a_plan(graph: Graph, layer: Layer, branches: Iterable[Program]) -> bool:
    return all(map(graph.is_tensor, (*captures_of(layer), *layer.outputs))) and all(
        len(branch.segments) <= 1
        and all(step.recordable for step in branch.steps)
        and len(list(branch.all_steps())) <= _MAX_INLINE_STEPS
        for branch in branches
    )


def _cut(steps: Sequence[Step], graph: Graph) -> list[list[Step]]:
    """Cut around each direct step, and before each that needs a device value read back."""
    runs: list[list[Step]] = [[]]
    on_device: set[str] = set()
    for step in steps:
        if not step.recordable or not on_device.isdisjoint(step.host_reads):
            runs.append([])
            on_device.clear()
        runs[-1].append(step)
        if not step.recordable:
            runs.append([])
        elif step.placement is Placement.GPU:
            on_device.update(set(step.layer.outputs) - (graph.static if step.bodies else set()))
    return [run for run in runs if run]


def _segment(steps: Sequence[Step], graph: Graph) -> Segment:
    made = dict.fromkeys(name for step in steps for name in step.layer.outputs if name)
    read = dict.fromkeys(name for step in steps for name in reads_of(step.layer))
    dying = {name for step in steps for name in step.dying}
    imports = tuple(name for name in read if name not in made and name not in graph.constants)
    on_host = {name for step in steps for name in step.host_reads}
    return Segment(
        steps=tuple(steps),
        recordable=steps[0].recordable,
        imports=imports,
        by_value=tuple(name for name in imports if name in on_host),
        exports=tuple(name for name in made if name not in dying),
        consumed=tuple(name for name in imports if name in dying),
    )
