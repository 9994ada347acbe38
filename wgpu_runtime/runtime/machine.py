"""What the layer loop runs on: the device itself, or a recorder in its place."""

import abc
from typing import TYPE_CHECKING

from wgpu_runtime.compiler.program import Segment, Step
from wgpu_runtime.dtypes import UINT32, Array, DType, Shape
from wgpu_runtime.gpu.launch import Launch
from wgpu_runtime.gpu.target import Target
from wgpu_runtime.memory.buffer_data import BufferTensorData
from wgpu_runtime.ops.view import View
from wgpu_runtime.runtime.weights import Weights

if TYPE_CHECKING:
    from wgpu_runtime.runtime.frame import Frame


class RunState(abc.ABC):
    """The few words on the device that outlast a plan."""

    @abc.abstractmethod
    def fault_word(self) -> BufferTensorData: ...

    @abc.abstractmethod
    def run_counter(self) -> BufferTensorData: ...


class Machine(RunState):
    target: Target
    weights: Weights
    #: The current step, to which allocations belong.
    step: Step | None = None

    def enter(self, step: Step) -> None:
        self.step = step

    @property
    @abc.abstractmethod
    def works_in_place(self) -> bool:
        """Whether a layer may write its result over an input that dies with it."""

    @abc.abstractmethod
    def allocate(self, shape: Shape, dtype: DType) -> BufferTensorData: ...

    @abc.abstractmethod
    def upload(self, array: Array, name: str = "") -> BufferTensorData:
        """Data with the values of `array`, which is the value `name` if it has one."""

    @abc.abstractmethod
    def launch(self, launch: Launch) -> None: ...

    @abc.abstractmethod
    def read(self, view: View) -> Array:
        """The values of a whole view. Blocks."""

    def wait(self) -> None:
        """Block until the queued work is done, and raise its faults."""
        self.read(View.over(self.allocate((1,), UINT32), (1,)))

    def run_segment(self, frame: "Frame", segment: Segment) -> None:
        """Run it from a plan, if this machine keeps plans."""
        frame.run(segment.steps)

    def note_fault(self, fault: str) -> None:
        """The next launch reports this fault, by a code that stands for its layer too."""

    def note_title(self) -> None:
        """The operator has read its layer's title, so its work may depend on that."""

    def note_name(self, name: str, view: View) -> None:
        """A name was bound to this view."""
