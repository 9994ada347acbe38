"""`Runner`: the worker behind an `InferenceSession`, and the two ways to run it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from wgpu_runtime.dtypes import STORABLE
from wgpu_runtime.errors import InputError
from wgpu_runtime.graph import Model, model_data, redeclared
from wgpu_runtime.memory import Device, gpu_of, run_lock_of
from wgpu_runtime.ort.options import check_run_options
from wgpu_runtime.ort.profile import Profile
from wgpu_runtime.ort.values import OrtValue
from wgpu_runtime.runtime import DimensionConflictError, Worker, forget_inputs, latest_run

WEBGPU, CPU = "WebGpuExecutionProvider", "CPUExecutionProvider"

Result = TypeVar("Result")


class Runner:
    """`arguments` are those of `Worker`."""

    #: That of `onnxruntime.set_seed`. Each new session starts its random numbers from it.
    seed: ClassVar[int | None] = None

    def __init__(self, model: Model, arguments: Mapping[str, Any], profile: Profile) -> None:
        self.model, self.profile, self._arguments = model, profile, arguments
        self._seed = Runner.seed
        self.worker = self._new_worker(model)
        self.device = latest_run(self.worker.storage).prepared.device
        types = model_data(model).types
        #: The outputs that a device tensor can hold, unlike strings or sequences.
        self._storable = {x for x in model.outputs if types.get(x, x).dtype in STORABLE}

    def providers(self) -> list[str]:
        if self.device is None:
            return [CPU]
        return [WEBGPU, CPU] if self.worker.host_layers else [WEBGPU]

    def accept(
        self, names: Sequence[str] | None, feeds: Mapping[str, Any], options: Any
    ) -> tuple[Sequence[str], dict[str, Any]]:
        """Check a run's arguments. Gives the outputs' names, and the inputs for a worker."""
        if options is not None:
            check_run_options(options, bool(model_data(self.model).overridable))
        if not isinstance(feeds, Mapping):
            raise InputError(
                f"input_feed must be a dict by input name, not {type(feeds).__name__}. Call "
                "run(None, {name: array})."
            )
        if names is not None and not isinstance(names, list | tuple):
            raise InputError(f"output_names is {names!r}, but it must be a list or None.")
        values = ((name, x._value if isinstance(x, OrtValue) else x) for name, x in feeds.items())
        return tuple(names or self.model.outputs), {name: x for name, x in values if x is not None}

    def run(self, names: Sequence[str], feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs on the host."""
        some = None if names == self.model.outputs else names
        return self._on_a_worker(lambda worker: worker.run(feeds, some))

    def execute(
        self, feeds: Mapping[str, Any], targets: Mapping[str, OrtValue | str]
    ) -> dict[str, OrtValue]:
        """Each output goes into its OrtValue, or into a new one of that device type."""
        if self.device and targets.keys() <= self._storable:
            made = self._on_a_worker(functools.partial(self._execute, feeds, targets))
        else:
            made = self.run(list(targets), feeds)
        return {name: _deliver(name, made[name], target) for name, target in targets.items()}

    def _execute(
        self, feeds: Mapping[str, Any], targets: Mapping[str, OrtValue | str], worker: Worker
    ) -> dict[str, Any]:
        values = {name: x for name, x in targets.items() if isinstance(x, OrtValue)}
        in_place = {name: x._value for name, x in values.items() if not x._is_on_cpu}
        with run_lock_of(worker.storage.allocator):
            try:
                for name, tensor in in_place.items():
                    worker.set_output(name, tensor)
                worker.execute(feeds)
                made = {name: worker.take_output(name) for name in targets}
            finally:
                forget_inputs(worker.storage)
                for name in in_place:
                    worker.set_output(name, None)
        assert self.device is not None
        gpu = gpu_of(self.device)
        gpu.wait(gpu.fence())
        return made

    def _on_a_worker(self, call: Callable[[Worker], Result]) -> Result:
        with self.profile.run():
            try:
                return call(self.worker)
            except DimensionConflictError:
                pass  # ONNX Runtime allows that, and some exported models need it.
            return call(self._lenient_worker)

    @functools.cached_property
    def _lenient_worker(self) -> Worker:
        """For the model without names for its dimensions. It shares the weights."""
        model = redeclared(self.model, lambda dim: dim.ClearField("dim_param"))
        return self._new_worker(model, self.device)

    def _new_worker(self, model: Model, device: Device | None = None) -> Worker:
        worker = Worker(model, device=device, **self._arguments)
        if self._seed is not None:
            latest_run(worker.storage).prepared.counter.set_seed(self._seed)
        return worker


def _deliver(name: str, result: Any, target: OrtValue | str) -> OrtValue:
    value = OrtValue(result)
    if isinstance(target, str):
        value._is_on_cpu |= target == "cpu"
        return value
    if result is not target._value:
        if (value.data_type(), value.shape()) != (target.data_type(), target.shape()):
            raise InputError(
                f"The output {name!r} is {value.data_type()} {value.shape()} in this run, but it "
                f"is bound to {target!r}. Bind one that matches."
            )
        target.update_inplace(value)
    return target
