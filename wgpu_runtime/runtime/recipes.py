"""Records one step alone, in terms of its operands, so that alike steps can share the result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wgpu_runtime.compiler.program import Program, Step
from wgpu_runtime.dtypes import Array, DType, Shape
from wgpu_runtime.errors import OutOfMemoryError
from wgpu_runtime.gpu.buffer import Buffer
from wgpu_runtime.gpu.launch import Launch, Place, SelfBinding, Span
from wgpu_runtime.gpu.target import Target
from wgpu_runtime.memory.allocator import TensorAllocator
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.memory.pool import Claim, too_large
from wgpu_runtime.ops.view import View
from wgpu_runtime.runtime.frame import Frame, Value, fault_code_in
from wgpu_runtime.runtime.machine import Machine, RunState
from wgpu_runtime.runtime.signatures import Form, Known, Signature, frozen
from wgpu_runtime.runtime.weights import Weights


class Port:
    """Stands for the place of an operand, which differs from one use of a recipe to the next."""

    label: object = None
    place: Place

    @property
    def buffer(self) -> Buffer:
        return self.place.buffer

    @property
    def offset(self) -> int:
        return self.place.offset

    def give_back(self, keep: bool = True) -> None:
        pass


@dataclass(eq=False)
class Work:
    """What a step does on the device.

    Its operands are numbered: its reads, then its weights, then what it allocates. Names and fault
    codes are those of the step that it was recorded on.
    """

    signature: Signature
    operands: dict[Place, int] = field(default_factory=dict)
    launches: list[Launch | SelfBinding] = field(default_factory=list)
    #: What each launch that reports a fault means by it, by position.
    faults: dict[int, str] = field(default_factory=dict)
    allocations: list[tuple[Shape, DType]] = field(default_factory=list)
    #: The allocations that the host fills, by operand, with the name of the value if it has one.
    uploads: dict[int, tuple[str, Array]] = field(default_factory=dict)
    aliases: list[tuple[int, str, Shape]] = field(default_factory=list)
    reports_faults: bool = False
    is_random: bool = False

    def launches_of(self, step: Step, places: Sequence[Any]) -> list[Launch | SelfBinding]:
        """`places` has an entry for each operand."""
        moved = {port: places[operand] for port, operand in self.operands.items()}
        made: list[Launch | SelfBinding] = []
        for position, launch in enumerate(self.launches):
            if not isinstance(launch, Launch):
                made.append(_Redirected(launch, moved))
                continue
            kernel, spans, params, groups = launch
            spans = tuple([Span(moved.get(at, at), origin, low) for at, origin, low in spans])
            if position in self.faults and step is not self.signature.step:
                code = fault_code_in(step, self.faults[position])
                params = params[:-4] + code.to_bytes(4, "little")
            made.append(Launch(kernel, spans, params, groups))
        return made

    def names_in(self, signature: Signature) -> dict[str, str]:
        """An alike step's counterparts of the names. Those inside subgraphs have none."""
        return dict(zip(self.signature.names, signature.names, strict=True))


class _Redirected(NamedTuple):
    """The places in a launch of another make cannot be replaced, so its ports lead there."""

    launch: SelfBinding
    moved: dict[Place, Place]

    def bind(self, gpu: Any) -> Any:
        for port, place in self.moved.items():
            if isinstance(port, Port):
                port.place = place
        return self.launch.bind(gpu)


class Recipe(NamedTuple):
    work: Work
    #: The bytes of each allocation.
    sizes: tuple[int, ...]
    #: The values that it makes or uploads: each one's position in `Signature.names`.
    positions: tuple[int, ...]
    results: tuple[Known, ...]
    #: Where each is: an operand, a weight of a subgraph, or None on the host alone.
    places: tuple[int | Claim | None, ...]
    #: Recipes of one step that agree in this give all tensors the same lifetimes.
    structure: object
    #: It holds for this step alone, and not for others of its kind.
    is_personal: bool


class Setting(NamedTuple):
    """What all steps of a segment are recorded in."""

    program: Program
    exports: frozenset[str]
    target: Target
    weights: Weights
    allocator: TensorAllocator


def record_step(
    setting: Setting,
    state: RunState,
    signature: Signature,
    inputs: Sequence[Known],
    sharing: Sequence[tuple[int, bool]],
) -> Recipe:
    """Run the step in a frame that holds nothing but what these arguments say.

    For each read, `sharing` has the first read over the same data, and whether a value that the
    step does not read lies there too.
    """
    machine = _StepRecorder(setting, state, signature)
    work, step = machine.work, signature.step
    frame = Frame(setting.program, setting.allocator, machine, lambda *_: None)
    frame.exports = setting.exports
    data: dict[int, BufferTensorData] = {}
    other_holders = []
    for name, by_value, (form, content, host), (first, has_others) in zip(
        signature.reads, signature.by_value, inputs, sharing, strict=True
    ):
        value = Value(host)
        if form is not None:
            if first not in data:
                work.operands[port := Port()] = first
                data[first] = form.data_at(port)
            value = frame.value_holding(name, form.over(data[first]))
            if has_others:
                other_holders.append(frame.value_holding("", form.over(data[first])))
            if by_value and content is not None:
                value.host, value.on_host = host, True
        frame.values[name] = value
    try:
        frame.prepare(step)
        frame.execute(step)
        made = []
        for position, name in enumerate(signature.names):
            found = frame.values.get(name)
            if found and position >= len(inputs):
                made.append((position, *machine.describe(found, frozen(found.host))))
            elif found and found.view and inputs[position].form is None:
                made.append((position, *machine.describe(found, inputs[position].content)))
    finally:
        setting.allocator.post_layer_cleanup()
    positions, results, places = zip(*made, strict=True) if made else ((), (), ())
    sizes = tuple(math.prod(shape) * dtype.itemsize for shape, dtype in work.allocations)
    uploads = tuple(work.uploads)
    on_host = tuple(result.content is not None for result in results)
    flags = work.reports_faults, work.is_random
    structure = positions, places, on_host, len(sizes), uploads, flags
    return Recipe(work, sizes, positions, results, places, structure, machine.is_personal)


class _StepRecorder(Machine):
    works_in_place = True

    def __init__(self, setting: Setting, state: RunState, signature: Signature) -> None:
        self.target = setting.target
        self.weights = setting.weights
        self.work = Work(signature)
        self.work.operands.update(
            (claim, operand)
            for operand, claim in enumerate(signature.weights, len(signature.reads))
        )
        self.is_personal = False
        self._given = len(signature.reads) + len(signature.weights)
        self._state = state

    def describe(self, value: Value, content: object) -> tuple[Known, int | Claim | None]:
        content = content if value.on_host else None
        if value.view is None:
            return Known(None, content, value.host), None
        claim = value.view.data._place
        return Known(Form.of(value.view), content, value.host), self.work.operands.get(claim, claim)

    def allocate(self, shape: Shape, dtype: DType) -> BufferTensorData:
        self.work.operands[port := Port()] = self._given + len(self.work.allocations)
        self.work.allocations.append((shape, dtype))
        return BufferTensorData._over(port, math.prod(shape), dtype, None, None)

    def upload(self, array: Array, name: str = "") -> BufferTensorData:
        if array.nbytes > self.target.max_buffer:
            label = f"The tensor {name!r} {array.dtype}{list(array.shape)}"
            raise OutOfMemoryError(too_large(label, array.nbytes, self.target.max_buffer))
        data = self.allocate(array.shape, array.dtype)
        self.work.uploads[self.work.operands[data._place]] = name, array
        return data

    def launch(self, launch: Launch | SelfBinding) -> None:
        self.is_personal |= not isinstance(launch, Launch)
        self.work.launches.append(launch)

    def fault_word(self) -> BufferTensorData:
        self.work.reports_faults = True
        return self._state.fault_word()

    def run_counter(self) -> BufferTensorData:
        self.work.is_random = True
        return self._state.run_counter()

    def read(self, view: View) -> Array:
        raise AssertionError("A segment ends before any value is read back.")

    def note_fault(self, fault: str) -> None:
        self.work.faults[len(self.work.launches)] = fault

    def note_title(self) -> None:
        self.is_personal = True

    def note_name(self, name: str, view: View) -> None:
        if isinstance(port := view.data._claim, Port):
            self.work.aliases.append((self.work.operands[port], name, view.shape))
