"""ONNX Runtime's interface over a worker: `import wgpu_runtime as ort`."""

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import onnx

from wgpu_runtime.callers import warn
from wgpu_runtime.errors import InputError, NotPicklableError, UnsupportedError
from wgpu_runtime.gpu import NoAdapterError, list_adapters
from wgpu_runtime.graph import Model, ModelSource, assemble, load, model_data, settled
from wgpu_runtime.memory import Tensor, default_device, gpu_of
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
    check_run_options,
    worker_options,
)
from wgpu_runtime.runtime import Worker, latest_run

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

_WEBGPU, _CPU = "WebGpuExecutionProvider", "CPUExecutionProvider"

_Providers = Sequence[str | tuple[str, Mapping[Any, Any]]]
_Dimension = onnx.TensorShapeProto.Dimension


def get_available_providers() -> list[str]:
    """WebGPU's, if there is an adapter, and the CPU's. It opens no device."""
    return [_WEBGPU, _CPU] if list_adapters() else [_CPU]


def get_device() -> str:
    """What sessions compute on: "GPU", or "CPU" with a software adapter or none."""
    try:
        return "CPU" if gpu_of(default_device()).adapter.kind == "software" else "GPU"
    except NoAdapterError:
        return "CPU"


def set_default_logger_severity(level: int) -> None:
    """There is no log to quieten: the runtime speaks through Python's warnings and errors."""


class InferenceSession:
    """Runs a model on the default device, whichever `providers` are named.

    `path_or_bytes` is a Model or anything that `load` takes. `run` may be called from several
    threads.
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
    ) -> None:
        self._options = SessionOptions() if sess_options is None else sess_options
        self._worker_options = worker_options(self._options)
        self.set_providers(providers, provider_options)
        if read_config_from_model:
            raise UnsupportedError(
                "read_config_from_model is not supported. Set those options in a SessionOptions."
            )
        if disabled_optimizers:
            self._worker_options["optimize"] = False  # Ours do not map to ONNX Runtime's names.
        source = path_or_bytes
        model = settled(source) if isinstance(source, Model) else load(source)
        if overrides := getattr(self._options, "_dimensions", None):
            model = _redeclared(model, lambda dim: _fix(dim, overrides))
        self._model = model
        self._worker = Worker(model, **self._worker_options)
        self._lenient_worker: Worker | None = None
        self._lock = threading.Lock()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """The named outputs as a list of arrays, or all of them if no name is given."""
        model = self._model
        if run_options is not None:
            check_run_options(run_options, bool(model_data(model).overridable))
        if not isinstance(input_feed, Mapping):
            raise InputError(
                f"input_feed must be a dict by input name, not {type(input_feed).__name__}. Call "
                "run(None, {name: array})."
            )
        if output_names is not None and not isinstance(output_names, list | tuple):
            raise InputError(f"output_names is {output_names!r}, but it must be a list or None.")
        feeds = {name: value for name, value in input_feed.items() if value is not None}
        results = self._worker_for(feeds).run(feeds, output_names or None)
        return [results[name] for name in output_names or model.outputs]

    def get_inputs(self) -> list[NodeArg]:
        """Each has `name`, `shape`, and a `type` such as "tensor(float)"."""
        return [describe_input(info) for info in self._model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [describe_output(self._model, info) for info in self._model.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """As in ONNX Runtime, none for a file so old that it had to list all its weights."""
        data = model_data(self._model)
        listed = data.overridable.values() if data.skeleton.ir_version >= 4 else ()
        return list(map(describe_input, listed))

    def get_modelmeta(self) -> ModelMetadata:
        return model_metadata(self._model)

    def get_session_options(self) -> Any:
        return self._options

    def get_providers(self) -> list[str]:
        """Where the layers really run. The CPU is listed only if some run there."""
        if latest_run(self._worker.storage).prepared.device is None:
            return [_CPU]
        return [_WEBGPU, _CPU] if self._worker.host_layers else [_WEBGPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider: {} for provider in self.get_providers()}

    def set_providers(
        self,
        providers: _Providers | None = None,
        provider_options: Sequence[Mapping[Any, Any]] | None = None,
    ) -> None:
        """Validate the arguments and warn of provider options. The device does not change."""
        if keys := _provider_option_keys(providers or [], provider_options or []):
            warn(
                f"The provider options {', '.join(keys)} have no effect: the session runs on the "
                "default WebGPU device. WGPU_RUNTIME_ADAPTER chooses that."
            )

    def io_binding(self) -> NoReturn:
        raise UnsupportedError(
            "I/O binding is not supported. To keep tensors on the GPU, use Worker.execute and "
            "take_output."
        )

    def __reduce__(self) -> NoReturn:
        raise NotPicklableError(
            "An InferenceSession holds GPU memory, so it cannot be pickled or copied. Pickle the "
            "Model from wgpu_runtime.load, and make a session where it is to run."
        )

    def __repr__(self) -> str:
        return f"InferenceSession({self._worker!r})"

    def _worker_for(self, feeds: Mapping[str, Any]) -> Worker:
        """The worker for these feeds: a lenient one if a named dimension has two lengths.

        ONNX Runtime allows that, and some exported models need it.
        """
        if _names_agree(self._model, feeds):
            return self._worker
        with self._lock:
            if self._lenient_worker is None:
                model = _redeclared(self._model, lambda dim: dim.ClearField("dim_param"))
                device = latest_run(self._worker.storage).prepared.device
                self._lenient_worker = Worker(model, device=device, **self._worker_options)
            return self._lenient_worker


def _provider_option_keys(providers: Any, options: Any) -> list[str]:
    is_list = isinstance(providers, list | tuple) and isinstance(options, list | tuple)
    if not is_list or len(options) not in (0, len(providers)):
        raise InputError(
            "providers must be a list of names, and provider_options None or a list with a dict "
            "for each."
        )
    keys: list[str] = []
    for index, provider in enumerate(providers):
        match provider, options[index] if options else {}:
            case (str(), Mapping() as given) | ((str(), Mapping() as given), Mapping()):
                keys += map(repr, given)
            case _:
                raise InputError(
                    f"The provider {provider!r} must be a name or a (name, dict) pair, and its "
                    "options a dict."
                )
    return keys


def _names_agree(model: Model, feeds: Mapping[str, Any]) -> bool:
    lengths: dict[str, int] = {}
    for info in model_data(model).direct_inputs:
        if info.shape and info in feeds:
            value = feeds[info]
            try:
                shape = value.shape if isinstance(value, np.ndarray | Tensor) else np.shape(value)
            except (TypeError, ValueError):
                continue  # The worker says what is wrong with it.
            for name, length in zip(info.shape, shape, strict=False):
                if isinstance(name, str) and lengths.setdefault(name, length) != length:
                    return False
    return True


def _fix(dim: _Dimension, overrides: Mapping[tuple[str, str], int]) -> None:
    by_denotation = overrides.get(("denotation", dim.denotation.lower()))
    for length in (by_denotation, overrides.get(("dim_param", dim.dim_param))):
        if length is None:
            continue
        if dim.HasField("dim_value") and dim.dim_value >= 0 and dim.dim_value != length:
            raise InputError(
                f"A dimension of length {dim.dim_value} cannot be overridden with {length}. Leave "
                "that override out."
            )
        dim.dim_value = length


def _redeclared(model: Model, change: Callable[[_Dimension], None]) -> Model:
    """A model with the same graph and weights, with `change` applied to each input dimension."""
    data = model_data(model)
    skeleton = copy.deepcopy(data.skeleton)
    for value in skeleton.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            change(dim)
    redeclared = model_data(assemble(data.name, skeleton, data.weights))
    # With one identity, their workers share the uploaded weights.
    return Model(replace(redeclared, identity=data.identity))
