"""`Step`: a compiled layer, with what it reads and what it is the last to read."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from wgpu_runtime.compiler.graph import Placement
from wgpu_runtime.errors import Error, InputError, OutOfMemoryError, UnsupportedError
from wgpu_runtime.graph import Layer, Packing
from wgpu_runtime.ops import Call, Control

if TYPE_CHECKING:
    from wgpu_runtime.compiler.program import Program


class Use(enum.IntEnum):
    """What an operator needs of an input."""

    DEVICE = enum.auto()
    HOST = enum.auto()
    SHAPE = enum.auto()


class StepInput(NamedTuple):
    name: str
    use: Use
    #: For a weight that the operator wants rearranged.
    packing: Packing | None = None


@dataclass(eq=False)
class Step:
    #: Operators raise these with a bare clause, for `explain`.
    ERRORS: ClassVar = InputError, UnsupportedError, OutOfMemoryError

    index: int
    layer: Layer
    placement: Placement
    #: Its operator. Layers that differ only in their inputs share one call.
    call: Call
    #: What the call is given, with None for an input that is left out.
    arguments: tuple[StepInput | None, ...]
    #: Set in place of those two if the host drives it: a loop, a long If, a sequence operator.
    control: Control | None
    #: Its subgraphs, by attribute name.
    bodies: Mapping[str, "Program"]
    #: The values that nothing reads after this step.
    dying: tuple[str, ...]
    #: The values that it needs on the host.
    host_reads: tuple[str, ...]
    #: False if it must see real data as it runs, so that no plan can hold it.
    recordable: bool

    @property
    def title(self) -> str:
        return f"the layer {self.layer.name!r} ({self.layer.op_type})"

    @property
    def is_on_host(self) -> bool:
        return self.placement is not Placement.GPU and not self.bodies

    def explain(self, error: Error, inputs: Sequence[Any]) -> Error:
        """Add the layer and its inputs to an operator's clause, once."""
        clause = str(error)
        if clause.endswith(".") or "\n" in clause:
            return error
        described = ", ".join(
            f"{x.dtype}{list(getattr(x, 'source_shape', None) or x.shape)}"
            for x in inputs
            if hasattr(x, "shape")
        )
        where = f"In {self.title}" + f", with inputs {described}" * bool(described)
        if isinstance(error, OutOfMemoryError):
            where += f", for {' and '.join(map(repr, filter(None, self.layer.outputs)))}"
        remedy = " Check the shapes and values of the model's inputs."
        return type(error)(f"{where}: {clause}.{remedy * isinstance(error, InputError)}")
