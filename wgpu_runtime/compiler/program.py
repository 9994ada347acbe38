"""A model compiled for one backend: its steps, their lifetimes, and its segments."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from wgpu_runtime.compiler.graph import Graph, Site
from wgpu_runtime.compiler.passes import run_passes
from wgpu_runtime.compiler.placement import host_reads
from wgpu_runtime.errors import InputError, suggest
from wgpu_runtime.gpu.lock import LOCK
from wgpu_runtime.graph.layer import Layer
from wgpu_runtime.graph.model import Model
from wgpu_runtime.ops.control.runner import Control
from wgpu_runtime.ops.host.evaluator import HostOperator
from wgpu_runtime.ops.registry import Operator, Packing, find_operator, revision

_MAX_PROGRAMS = 8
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
class Step:
    index: int
    layer: Layer
    site: Site
    operator: Operator | HostOperator | Control
    #: For the constant inputs that the operator wants rearranged, by position.
    packings: Mapping[int, Packing]
    #: The values that nothing reads after this step.
    dying: tuple[str, ...]
    #: The values that it needs on the host.
    host_reads: tuple[str, ...]
    #: Its subgraphs, by attribute name.
    bodies: Mapping[str, "Program"]
    #: False if it must see real data as it runs.
    recordable: bool

    @property
    def title(self) -> str:
        return f"the layer {self.layer.name!r} ({self.layer.op_type})"


@dataclass(frozen=True, eq=False)
class Segment:
    """Steps that need no value back from the device, so they can be planned and replayed as one.

    A segment that is not `recordable` is a single step that runs directly.
    """

    steps: tuple[Step, ...]
    recordable: bool
    #: What it reads from before it, constants apart. Those `by_value` shape its work.
    imports: tuple[str, ...]
    by_value: frozenset[str]
    exports: tuple[str, ...]
    #: The imports that nothing reads after it.
    consumed: tuple[str, ...]


class Program:
    """Of the main graph or of a subgraph. Its constants and host layers include its subgraphs'."""

    def __init__(self, graph: Graph, on_gpu: bool) -> None:
        self.outputs = graph.outputs
        self.layers = tuple(graph.layers)
        self.steps = _make_steps(graph, on_gpu)
        self.step_of = {step.layer: step for step in self.steps}
        self.segments = tuple(_segment(steps, graph) for steps in _cut(self.steps, graph))
        read = {name for layer in self.layers for name in layer._reads}.union(self.outputs)
        self.inputs = tuple(name for name in graph.inputs if name in read)
        self.input_set, self.output_set = frozenset(self.inputs), frozenset(self.outputs)
        #: Of a subgraph: all that it takes and gives.
        self.parameters = tuple(map(graph.type_of, graph.inputs))
        self.results = graph.declared_outputs
        self.optional_inputs = frozenset(info for info in self.parameters if info._is_optional)
        self.constants = {name: graph.constants[name] for name in read & graph.constants.keys()}
        #: The values that its own kernels read.
        self.device_reads = frozenset(name for name, _ in self._operands())
        # Control flow hands a constant on from the host, or a large one from the device.
        is_subgraph = bool(self.results)
        handed_on = {*self.outputs} if is_subgraph else set()
        handed_on.update(x for s in self.steps if graph.control(s.layer) for x in s.layer.inputs)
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

    def _operands(self) -> Iterator[tuple[str, Packing | None]]:
        for step in self.steps:
            if isinstance(step.operator, Operator):
                for index, name in enumerate(step.layer.inputs):
                    if index not in step.operator.host_inputs:
                        yield name, step.packings.get(index)

    def device_constants(self) -> Iterator[tuple[str, Packing | None]]:
        yield from (operand for operand in self._operands() if operand[0] in self.constants)
        yield from ((name, None) for name in sorted(self.weights))
        for step in self.steps:
            for body in step.bodies.values():
                yield from body.device_constants()

    def all_steps(self) -> Iterator[Step]:
        """Its own, each followed by those of its subgraphs."""
        for step in self.steps:
            yield step
            for body in step.bodies.values():
                yield from body.all_steps()


def compile_program(model: Model, outputs: Sequence[str], options: Options) -> Program:
    """The model's workers share their programs, which hold nothing of a device."""
    key = tuple(outputs), options, revision()
    with LOCK:
        program: Program | None = model._programs.pop(key, None)
    if program is None:
        _check_outputs(model, outputs)
        graph = Graph(model, outputs, options.float64)
        run_passes(
            graph,
            on_gpu=options.on_gpu,
            host_fallback=options.host_fallback,
            optimize=options.optimize,
            precision=options.precision,
        )
        program = Program(graph, options.on_gpu)
    with LOCK:
        model._programs[key] = program
        if len(model._programs) > _MAX_PROGRAMS:
            model._programs.popitem(last=False)
    return program


def _check_outputs(model: Model, outputs: Sequence[str]) -> None:
    known = {name for layer in model.layers for name in layer.outputs if name}
    known.update(model.inputs, model._weights.layouts)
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
        for name in (*layer._reads, *layer.outputs)
    }
    dying = defaultdict(list)
    for name in sorted(last_use.keys() - {"", *graph.outputs}):
        dying[last_use[name]].append(name)
    steps = []
    for index, layer in enumerate(graph.layers):
        site, packings = graph.site(layer), {}
        operator = graph.control(layer) or (
            find_operator(layer) if site is Site.GPU else graph.host_operator(layer)
        )
        assert operator is not None
        if isinstance(operator, Operator) and operator.pack:
            constants = enumerate(graph.constants.get(name) for name in layer.inputs)
            packings = dict(operator.pack(layer, {i: c.shape for i, c in constants if c}))
        bodies = {name: Program(x, on_gpu) for name, x in graph.subgraphs.get(layer, {}).items()}
        if isinstance(operator, Control):
            recordable = layer.op_type == "If" and _fits_in_a_plan(graph, layer, bodies.values())
        else:
            reads_back = isinstance(operator, Operator) and operator.reads_back
            recordable = site is not Site.HOST and not reads_back
        details = tuple(dying[index]), host_reads(graph, layer), bodies, recordable
        steps.append(Step(index, layer, site, operator, packings, *details))
    return tuple(steps)


def _fits_in_a_plan(graph: Graph, layer: Layer, branches: Iterable[Program]) -> bool:
    return all(map(graph.is_tensor, (*layer._captures, *layer.outputs))) and all(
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
        elif step.site is Site.GPU:
            on_device.update(set(step.layer.outputs) - (graph.static if step.bodies else set()))
    return [run for run in runs if run]


def _segment(steps: Sequence[Step], graph: Graph) -> Segment:
    made = dict.fromkeys(name for step in steps for name in step.layer.outputs if name)
    read = dict.fromkeys(name for step in steps for name in step.layer._reads)
    dying = {name for step in steps for name in step.dying}
    imports = tuple(name for name in read if name not in made and name not in graph.constants)
    on_host = {name for step in steps for name in step.host_reads}
    return Segment(
        steps=tuple(steps),
        recordable=steps[0].recordable,
        imports=imports,
        by_value=frozenset(on_host.intersection(imports)),
        exports=tuple(name for name in made if name not in dying),
        consumed=tuple(name for name in imports if name in dying),
    )
