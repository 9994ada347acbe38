"""`IOBinding`: inputs and outputs that stay bound to a session from run to run."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from wgpu_runtime.errors import InputError, suggest
from wgpu_runtime.ort.errors import Subset
from wgpu_runtime.ort.values import OrtValue, is_cpu, value_at
from wgpu_runtime.runtime import declared_input

if TYPE_CHECKING:
    from wgpu_runtime.ort.session import InferenceSession


class IOBinding(Subset):
    """As in ONNX Runtime. Nothing is copied at binding, so a run sees what a value holds then."""

    def __init__(self, session: "InferenceSession") -> None:
        self._runner = session._sess
        self._inputs: dict[str, Any] = {}
        #: For each output, the value to write into, or the device type of a new one at each run.
        self._targets: dict[str, OrtValue | str] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        declared_input(self._runner.model, name)
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self.bind_cpu_input(name, value_at(buffer_ptr, device_type, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._bind(name, "cpu" if is_cpu(device_type) else "webgpu")
        elif shape is None:
            raise InputError(f"The output {name!r} has a buffer_ptr but no shape. Give both.")
        else:
            self._bind(name, value_at(buffer_ptr, device_type, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        if not isinstance(ortvalue, OrtValue):
            raise InputError(f"An OrtValue is needed, not {type(ortvalue).__name__}. Make one.")
        self._bind(name, ortvalue)

    def get_outputs(self) -> list[OrtValue]:
        """In the order of their binding. One that no run has made yet has no value."""
        return [self._results[name] for name in self._targets]

    def copy_outputs_to_cpu(self) -> list[Any]:
        outputs = self.get_outputs()
        return [x.numpy().copy() if x.is_tensor() else x._value for x in outputs]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Nothing to wait for: the device does its work in order."""

    def synchronize_outputs(self) -> None:
        """Nothing to wait for: a run returns when it is done."""

    def _bind(self, name: str, target: OrtValue | str) -> None:
        if name not in (known := self._runner.model.outputs):
            raise InputError(
                f"There is no output {name!r}.{suggest(name, known)} They are: {', '.join(known)}."
            )
        self._targets[name] = target
        self._results[name] = target if isinstance(target, OrtValue) else OrtValue(None)

    def _run(self, run_options: Any) -> None:
        if not self._targets:
            raise InputError("No output is bound. Call bind_output(name) first.")
        _, feeds = self._runner.accept(None, self._inputs, run_options)
        self._results = self._runner.execute(feeds, self._targets)
