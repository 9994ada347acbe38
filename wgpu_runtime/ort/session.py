"""ONNX Runtime's interface over a worker: `import wgpu_runtime as ort`."""

import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn

from wgpu_runtime.callers import warn
from wgpu_runtime.errors import InputError, ModelError, NotPicklableError, UnsupportedError
from wgpu_runtime.gpu import NoAdapterError, list_adapters
from wgpu_runtime.graph import Model, ModelSource, load, model_data, redeclared, settled
from wgpu_runtime.memory import default_device, gpu_of
from wgpu_runtime.ort.binding import IOBinding
from wgpu_runtime.ort.errors import NoSuchFile, Subset
from wgpu_runtime.ort.metadata import (
    ModelMetadata,
    NodeArg,
    describe_input,
    describe_output,
    model_metadata,
)
from wgpu_runtime.ort.options import (
    ExecutionMode,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    check_providers,
    fix_dimension,
    worker_options,
)
from wgpu_runtime.ort.profile import Profile
from wgpu_runtime.ort.runner import CPU, WEBGPU, Runner
from wgpu_runtime.ort.values import OrtValue
from wgpu_runtime.runtime import check_present

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "RunOptions",
    "SessionOptions",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
]

PACKAGE_NAME = "wgpu-runtime"

_Providers = Sequence[str | tuple[str, Mapping[Any, Any]]]

#: For `run_async`. It starts threads only when it is given work.
_threads = ThreadPoolExecutor(thread_name_prefix="InferenceSession")


def get_available_providers() -> list[str]:
    """WebGPU's, if there is an adapter, and the CPU's. It opens no device."""
    return [WEBGPU, CPU] if list_adapters() else [CPU]


def get_device() -> str:
    """What sessions compute on: "GPU", or "CPU" with a software adapter or none."""
    try:
        return "CPU" if gpu_of(default_device()).adapter.kind == "software" else "GPU"
    except NoAdapterError:
        return "CPU"


def set_default_logger_severity(level: int) -> None:
    """There is no log to quieten: the runtime speaks through Python's warnings and errors."""


class InferenceSession(Subset):
    """Runs a model on the default device, whichever `providers` are named.

    `path_or_bytes` is a Model or anything that `load` takes. Several threads may run it at once.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource | Model,
        sess_options: Any = None,
        providers: _Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
        *,
        enable_fallback: bool = True,
        disabled_optimizers: Any = None,
        read_config_from_model: bool = False,
        **ignored: Any,  # As in ONNX Runtime. Packages pass their own arguments through.
    ) -> None:
        source, options = path_or_bytes, SessionOptions() if sess_options is None else sess_options
        arguments = worker_options(options)
        check_providers(providers or [], provider_options or [])
        if read_config_from_model:
            raise UnsupportedError(
                "read_config_from_model is not supported. Set those options in a SessionOptions."
            )
        if disabled_optimizers:
            arguments["optimize"] = False  # Ours do not map to ONNX Runtime's names.
        profile = Profile(options.profile_file_prefix if options.enable_profiling else None)
        with profile.span("session_initialization"):
            self._sess = Runner(_model_of(source, options), arguments, profile)
        # Packages read these private members of ONNX Runtime's class, and subclasses avoid them.
        self._sess_options = options
        self._model_path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
        self._model_bytes = source if isinstance(source, bytes) else None
        self._providers = self._sess.providers()
        self._provider_options: dict[str, dict[str, str]] = {x: {} for x in self._providers}
        model = self._sess.model
        self._inputs_meta = [describe_input(info) for info in model.inputs]
        self._outputs_meta = [describe_output(model, info) for info in model.outputs]
        self._model_meta = model_metadata(model)
        if is_patched() and (device := self._sess.device):
            _announce(device.summary, gpu_of(device).adapter.kind)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The named outputs as a list of arrays, or all of them if no name is given."""
        names, feeds = self._sess.accept(output_names, input_feed, run_options)
        results = self._sess.run(names, feeds)
        return [results[name] for name in names]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Return at once. A thread calls `callback(outputs, user_data, error message or "")`."""
        names, feeds = self._sess.accept(output_names, input_feed, run_options)
        check_present(self._sess.model, self._sess.model.inputs, feeds)

        def work() -> None:
            try:
                results = self._sess.run(names, feeds)
            except Exception as error:
                callback([], user_data, f"{type(error).__name__}: {error}")
            else:
                callback([results[name] for name in names], user_data, "")

        # Asking for the result there logs an exception of the callback, which would be lost.
        _threads.submit(work).add_done_callback(Future.result)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: Any = None,
    ) -> list[OrtValue]:
        """Like `run`, but each output stays on the device until it is read."""
        names, feeds = self._sess.accept(output_names, input_dict_ort_values, run_options)
        results = self._sess.execute(feeds, dict.fromkeys(names, "cpu"))
        return [results[name] for name in names]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        """Run on the bound inputs and fill the bound outputs. It waits for the device."""
        if not isinstance(iobinding, IOBinding) or iobinding._runner is not self._sess:
            raise InputError("That is no binding of this session. Get one from its io_binding().")
        iobinding._run(run_options)

    def get_inputs(self) -> list[NodeArg]:
        """Each has `name`, `shape`, and a `type` such as "tensor(float)"."""
        return [arg.copy() for arg in self._inputs_meta]

    def get_outputs(self) -> list[NodeArg]:
        return [arg.copy() for arg in self._outputs_meta]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """As in ONNX Runtime, none for a file so old that it had to list all its weights."""
        data = model_data(self._sess.model)
        listed = data.overridable.values() if data.skeleton.ir_version >= 4 else ()
        return list(map(describe_input, listed))

    def get_modelmeta(self) -> ModelMetadata:
        return model_metadata(self._sess.model)

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_providers(self) -> list[str]:
        """Where the layers really run. The CPU is listed only if some run there."""
        return self._sess.providers()

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider: {} for provider in self._sess.providers()}

    def set_providers(
        self,
        providers: _Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        """Validate the arguments and warn of provider options. The device does not change."""
        check_providers(providers or [], provider_options or [])

    def enable_fallback(self) -> None:
        """No effect: a run that fails is never tried again on another provider."""

    def disable_fallback(self) -> None:
        """No effect, as `enable_fallback`."""

    def end_profiling(self) -> str:
        """Write the profile of `enable_profiling`, and return its path. "" if there is none."""
        return self._sess.profile.end()

    def get_profiling_start_time_ns(self) -> int:
        return self._sess.profile.start_time_ns

    def __getstate__(self) -> NoReturn:
        # Not in __reduce__, since subclasses make themselves picklable by overriding this.
        raise NotPicklableError(
            "An InferenceSession holds GPU memory, so it cannot be pickled or copied. Pickle the "
            "Model from wgpu_runtime.load, and make a session where it is to run."
        )

    def __repr__(self) -> str:
        return f"InferenceSession({self._sess.worker!r})"


def is_patched() -> bool:
    """Whether `import onnxruntime` gives this runtime."""
    return getattr(sys.modules.get("onnxruntime"), "package_name", "") == PACKAGE_NAME


def _model_of(source: ModelSource | Model, options: Any) -> Model:
    try:
        model = settled(source) if isinstance(source, Model) else load(source)
    except ModelError as error:
        if isinstance(error.__cause__, FileNotFoundError):
            raise NoSuchFile(*error.args) from error.__cause__
        raise
    overrides = getattr(options, "_dimensions", None)
    return redeclared(model, functools.partial(fix_dimension, overrides)) if overrides else model


@functools.cache
def _announce(adapter: str, kind: str) -> None:
    """Once for each adapter, since the package that made the session does not know of it."""
    print(f"wgpu-runtime: onnxruntime's sessions run on {adapter}.", file=sys.stderr)
    if kind == "software":
        warn(
            "The WebGPU adapter is a software one, which is slower than ONNX Runtime on the CPU. "
            "Install your GPU's driver, or leave out patch_onnxruntime()."
        )
