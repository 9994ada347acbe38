"""A model compiled for one backend: its steps, their lifetimes, and its segments."""

import difflib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu.lock import LOCK
from wgpu_runtime.graph.layer import Layer
from wgpu_runtime.graph.model import Model
from wgpu_runtime.ops.host import HostOperator
from wgpu_runtime.ops.registry import Operator, Packing, find_operator
from wgpu_runtime.passes import run_passes
from wgpu_runtime.passes.graph import Graph, Site
from wgpu_runtime.passes.sites import host_reads

_MAX_PROGRAMS = 8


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
    operator: Operator | HostOperator
    #: For the constant inputs that the operator wants rearranged, by position.
    packings: Mapping[int, Packing]
    #: The values that nothing reads after this step.
    dying: tuple[str, ...]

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
    def __init__(self, model: Model, outputs: Sequence[str], options: Options) -> None:
        graph = Graph(model, outputs, options.float64)
        run_passes(
            graph,
            on_gpu=options.on_gpu,
            host_fallback=options.host_fallback,
            optimize=options.optimize,
        )
        self.outputs = graph.outputs
        self.layers = tuple(graph.layers)
        read = {name for layer in self.layers for name in layer._reads}.union(self.outputs)
        self.inputs = tuple(info.name for info in model.inputs if info in read)
        self.constants = {name: graph.constants[name] for name in read & graph.constants.keys()}
        self.steps = _make_steps(graph)
        self.step_of = {step.layer: step for step in self.steps}
        self.segments = tuple(_segment(graph, steps) for steps in _cut(self.steps))
        self.host_reasons = {
            layer: graph.host_reasons[layer] for layer in self.layers if layer in graph.host_reasons
        }
        #: The constants that the host reads at run time.
        self.host_constants = self.constants.keys() & {
            *self.outputs,
            *(name for step in self.steps for name in host_reads(step.layer, step.site)),
        }

    def device_constants(self) -> Iterable[tuple[str, Packing | None]]:
        for step in self.steps:
            if isinstance(step.operator, Operator):
                for index, name in enumerate(step.layer.inputs):
                    if name in self.constants and index not in step.operator.host_inputs:
                        yield name, step.packings.get(index)


def compile_program(model: Model, outputs: Sequence[str], options: Options) -> Program:
    """The model's workers share their programs, which hold nothing of a device."""
    key = tuple(outputs), options
    with LOCK:
        program: Program | None = model._programs.pop(key, None)
    if program is None:
        _check_outputs(model, outputs)
        program = Program(model, outputs, options)
    with LOCK:
        model._programs[key] = program
        if len(model._programs) > _MAX_PROGRAMS:
            model._programs.popitem(last=False)
    return program


def suggest(name: object, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(name), [str(other) for other in known], n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _check_outputs(model: Model, outputs: Sequence[str]) -> None:
    known = {name for layer in model.layers for name in layer.outputs if name}
    known.update(model.inputs, model._weights.layouts)
    for name in outputs:
        if name not in known:
            raise InputError(
                f"The model has no tensor {name!r}.{suggest(name, known)} Its outputs are "
                f"{', '.join(model.outputs)}; model.layers lists the others."
            )


def _make_steps(graph: Graph) -> tuple[Step, ...]:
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
        operator = find_operator(layer) if site is Site.GPU else graph.host_operator(layer)
        assert operator is not None
        if isinstance(operator, Operator) and operator.pack:
            constants = enumerate(graph.constants.get(name) for name in layer.inputs)
            packings = dict(operator.pack(layer, {i: c.shape for i, c in constants if c}))
        steps.append(Step(index, layer, site, operator, packings, tuple(dying[index])))
    return tuple(steps)


def _cut(steps: Sequence[Step]) -> list[list[Step]]:
    """Cut around each host layer, and before each layer that needs a device value read back."""
    runs: list[list[Step]] = [[]]
    on_device: set[str] = set()
    for step in steps:
        is_host = step.site is Site.HOST
        if is_host or not on_device.isdisjoint(host_reads(step.layer, step.site)):
            runs.append([])
            on_device.clear()
        runs[-1].append(step)
        if is_host:
            runs.append([])
        elif step.site is Site.GPU:
            on_device.update(step.layer.outputs)
    return [run for run in runs if run]


def _segment(graph: Graph, steps: Sequence[Step]) -> Segment:
    made = dict.fromkeys(name for step in steps for name in step.layer.outputs if name)
    read = dict.fromkeys(name for step in steps for name in step.layer._reads)
    dying = {name for step in steps for name in step.dying}
    imports = tuple(name for name in read if name not in made and name not in graph.constants)
    on_host = {name for step in steps for name in host_reads(step.layer, step.site)}
    return Segment(
        steps=tuple(steps),
        recordable=steps[0].site is not Site.HOST,
        imports=imports,
        by_value=frozenset(on_host.intersection(imports)),
        exports=tuple(name for name in made if name not in dying),
        consumed=tuple(name for name in imports if name in dying),
    )
