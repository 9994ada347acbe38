"""The time axis of a trace: its layers in the order that they run, with their work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from wgpu_runtime.compiler import Program, Step
from wgpu_runtime.gpu import Dispatch
from wgpu_runtime.graph import body_prefix, reads_of
from wgpu_runtime.profiling.modules import Node, module_of
from wgpu_runtime.profiling.rows import TracedLayer

#: These kernels touch only as much of any operand as they have results, or else updates.
_LOOKUPS = ("index/gather/", "quantization/gather", "attention/rotary")
_UPDATES = ("index/scatter/replace", "index/scatter/reduce", "index/scatter/sequence")


@dataclass(eq=False)
class Stage:
    """A layer while it is being followed."""

    name: str
    op_type: str
    inputs: tuple[str, ...] = ()
    module: str = ""
    #: None for a call of user code.
    step: Step | None = None
    outputs: tuple[str, ...] = ()
    dispatches: list[Dispatch] = field(default_factory=list)
    seconds: float | None = None
    warm_up: bool = False

    def gives(self, name: str) -> None:
        """Control flow gives its outputs only where its last round ends."""
        if self.step and self.step.bodies and name in self.step.layer.outputs:
            self.outputs = tuple(filter(None, self.step.layer.outputs))

    def row(self) -> TracedLayer:
        is_counted = all(dispatch.extents for dispatch in self.dispatches)
        return TracedLayer(
            self.name,
            self.op_type,
            self.inputs,
            self.outputs,
            self.step.layer.sources if self.step else (),
            len(self.dispatches),
            self.seconds,
            sum(dispatch.flops for dispatch in self.dispatches) if is_counted else None,
            bytes_moved(self.dispatches) if is_counted else None,
            self.module,
            self.warm_up,
        )


class Timeline(list[Stage]):
    """A control-flow layer has a stage before its bodies, and one after each branch or round."""

    def __init__(self) -> None:
        super().__init__()
        #: Of the model that is running.
        self.nodes: Mapping[str, Node] = {}
        self._owners: dict[Program, tuple[Step, str]] = {}

    def begin(self, marker: Step | Program) -> Stage:
        """Start a step, or go on with the one whose body has just ended."""
        if isinstance(marker, Step):
            step, name, inputs = marker, marker.layer.name, reads_of(marker.layer)
            self._owners.update((body, (step, key)) for key, body in step.bodies.items())
        else:
            step, attribute = self._owners[marker]
            name, inputs = body_prefix(step.layer.name, attribute) + "end", marker.outputs
        layer = step.layer
        stage = Stage(name, layer.op_type, inputs, module_of(layer.sources, self.nodes), step)
        if step.bodies:
            stage.module = f"{stage.module}/{layer.name.rpartition('/')[2]}".lstrip("/")
        else:
            stage.outputs = tuple(filter(None, layer.outputs))
        self.append(stage)
        return stage


def bytes_moved(dispatches: Sequence[Dispatch]) -> int:
    """The least that these must read and write: what several of them read counts once."""
    touched = set()
    for dispatch in dispatches:
        kernel = dispatch.kernel
        sizes = {x.name: n for x, (_, n) in zip(kernel.operands, dispatch.extents, strict=True)}
        most = max(sizes.values())
        if kernel.template.startswith(_LOOKUPS):
            most = max(sizes[x.name] for x in kernel.operands if x.written)
        elif kernel.template.startswith(_UPDATES):
            most = sizes.get("updates") or sizes["x"]
        for operand, (offset, nbytes) in zip(kernel.operands, dispatch.extents, strict=True):
            memory = dispatch.spans[operand.binding].memory
            touched.add((min(nbytes, most), memory, offset, operand.written))
    return sum(nbytes for nbytes, *_ in touched)
