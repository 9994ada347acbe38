"""What a step's recording depends on, as keys. Steps with equal keys record the same work.

A key that leaves something out gives wrong answers in silence. So whatever is not understood here
equals only itself.
"""

import dataclasses
import enum
from collections.abc import Collection, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from wgpu_runtime.compiler.program import Program, Step
from wgpu_runtime.dtypes import Array, DType, Shape
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.memory.pool import Claim
from wgpu_runtime.ops.control.runner import Control
from wgpu_runtime.ops.host.evaluator import HostOperator
from wgpu_runtime.ops.registry import CUSTOM, Operator
from wgpu_runtime.ops.view import View
from wgpu_runtime.runtime.weights import Weights

#: A larger array is not worth comparing.
_MAX_COMPARED_BYTES = 1 << 16


class Form(NamedTuple):
    """All that an operator can see of a view, which is all but where its data is."""

    stored: DType
    capacity: int
    readonly: bool
    view_type: type[View]
    fields: tuple[Any, ...]

    @classmethod
    def of(cls, view: View) -> "Form":
        fields = tuple(getattr(view, field.name) for field in dataclasses.fields(view)[1:])
        return cls(view.data.dtype, view.data.capacity, view.data._readonly, type(view), fields)

    @property
    def shape(self) -> Shape:
        shape: Shape = self.fields[1]
        return shape

    def data_at(self, claim: Claim) -> BufferTensorData:
        data = BufferTensorData._over(claim, self.capacity, self.stored, None, None)
        data._readonly = self.readonly
        return data

    def over(self, data: BufferTensorData) -> View:
        return self.view_type(data, *self.fields)


class Known(NamedTuple):
    """What a recording knows of a value."""

    #: None unless it is on the device.
    form: Form | None
    #: Equal for equal values of `host`. None unless it is on the host.
    content: object = None
    host: Any = None


def content_of(array: Array) -> object:
    elements = tuple(array.flat) if array.dtype.kind == "O" else array.tobytes()
    return array.dtype, array.shape, elements


def frozen(value: Any) -> object:
    """Stricter than `==`, to which 1 is 1.0 and 0.0 is -0.0."""
    kind = type(value)
    if value is None or kind in (int, bool, str, bytes) or isinstance(value, enum.Enum | np.dtype):
        return kind, value
    if isinstance(value, float | np.generic):
        return kind, np.asarray(value).tobytes()
    if isinstance(value, tuple | list):
        return kind, *map(frozen, value)
    if kind is np.ndarray and value.nbytes <= _MAX_COMPARED_BYTES and value.dtype.kind != "O":
        return content_of(value)
    if dataclasses.is_dataclass(kind):
        return kind, *(frozen(getattr(value, field.name)) for field in dataclasses.fields(kind))
    return _Itself(value)


class _Itself:
    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def repeats(items: Iterable[Hashable]) -> tuple[int, ...]:
    """For each item, the position of the first that equals it."""
    first: dict[Hashable, int] = {}
    return tuple([first.setdefault(item, position) for position, item in enumerate(items)])


class Signature(NamedTuple):
    """What is the same of a step at every shape."""

    step: Step
    #: Each once, constants apart.
    reads: tuple[str, ...]
    #: For each of these, whether the step may use its elements on the host.
    by_value: tuple[bool, ...]
    #: Its reads, then its outputs. Alike steps have their counterparts at the same positions.
    names: tuple[str, ...]
    #: Where the constants are that its kernels read.
    weights: tuple[Claim, ...]
    #: Equal for steps that differ only in their names and the values of those weights. An
    #: operator that comes to see more of its layer must have that added here.
    kind: object


def signature_of(
    step: Step, program: Program, exports: Collection[str], weights: Weights
) -> Signature:
    layer, operator, constants = step.layer, step.operator, program.constants
    reads = tuple(name for name in dict.fromkeys(layer._reads) if name not in constants)
    on_host = set(reads if isinstance(operator, Control) else step.host_reads)
    details = step, reads, tuple(name in on_host for name in reads), reads + layer.outputs
    # Subgraphs are a layer's own, and a user's function may depend on anything.
    if isinstance(operator, Control) or layer._captures or layer.domain.startswith(CUSTOM):
        return Signature(*details, (), step)
    views, fixed = [], []
    for index, name in enumerate(layer.inputs):
        if constant := constants.get(name):
            if isinstance(operator, Operator) and index not in operator.host_inputs:
                views.append(weights.view(name, constant, step.packings.get(index)))
            is_compared = name in on_host and constant.nbytes <= _MAX_COMPARED_BYTES
            value = frozen(constant.array()) if is_compared else name in on_host and constant
            fixed.append((index, constant.dtype, constant.shape, value))
    dying = set(step.dying)
    kind = (
        (layer.domain, layer.op_type, layer.opset),
        _host_details(step, operator) if isinstance(operator, HostOperator) else operator.run,
        tuple((name, frozen(value)) for name, value in layer.attributes.items()),
        repeats(("", *layer.inputs)),
        tuple(name in dying for name in reads),
        tuple((bool(name), name in exports) for name in layer.outputs),
        (tuple(fixed), tuple(map(Form.of, views)), repeats(views)),
    )
    return Signature(*details, tuple(view.data._place for view in views), kind)


def _host_details(step: Step, operator: HostOperator) -> object:
    node = step.layer._node
    attributes = tuple(each.SerializeToString() for each in node.attribute) if node else ()
    return attributes, frozen(operator._dtypes)
