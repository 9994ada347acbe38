"""ONNX Runtime's option objects, and what each option means here.

An option that only tunes ONNX Runtime's threads, arenas or logs has no effect. Any other is
honoured or refused.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import onnx

from wgpu_runtime.callers import warn
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.memory import as_count
from wgpu_runtime.ort.errors import Subset

_NO_FALLBACK = "session.disable_cpu_ep_fallback"
#: Prefixes of the config keys that only tune ONNX Runtime, and so can be ignored.
_HINTS = (
    "disable_synchronize_execution_providers",
    "ep.cuda",
    "ep.dynamic.",
    "gpu_graph_id",
    "memory.",
    "mlas.",
    "optimization.",
    "session.allow_released_opsets_only",
    "session.disable_aot_function_inlining",
    "session.disable_double_qdq_remover",
    "session.disable_prepacking",
    "session.disable_qdq_",
    "session.disable_quant_qdq",
    "session.dynamic_block_base",
    "session.enable_cpu_mem_arena",
    "session.enable_dq_matmulnbits_fusion",
    "session.enable_mem_pattern",
    "session.enable_quant_qdq_cleanup",
    "session.execution_mode",
    "session.external_data_loader.",
    "session.force_spinning_stop",
    "session.graph_optimizations_loop_level",
    "session.inter_op",
    "session.intra_op",
    "session.load_model_format",
    "session.log_",
    "session.prepack.",
    "session.qdq",
    "session.set_denormal_as_zero",  # WGSL lets every GPU do so.
    "session.strict_",
    "session.use_",
    "session.x64quantprecision",
)
#: The same for the keys of provider options.
_PROVIDER_HINTS = (
    "arena_",
    "cudnn_",
    "do_copy_in_default_stream",
    "enable_cuda_graph",
    "gpu_mem_limit",
    "nv_profile_",
    "trt_",
    "tunable_op_",
    "use_arena",
    "use_tf32",
)


class GraphOptimizationLevel(enum.IntEnum):
    """ORT_DISABLE_ALL is a Worker's `optimize=False`, and all others are `optimize=True`."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """Either gives the same run here."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """Each gives the same run here."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, kw_only=True)
class SessionOptions(Subset):
    """As in ONNX Runtime. A session reads them when it is made."""

    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    #: Every kernel is deterministic anyway.
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    _config: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    #: Dimension overrides, by ("dim_param" or "denotation", the text to match).
    _dimensions: dict[tuple[str, str], int] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        if key != _NO_FALLBACK:
            _check_hint(key)
        self._config[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return _entry(self._config, key)

    def add_free_dimension_override_by_name(self, name: str, length: int, /) -> None:
        self._dimensions["dim_param", name] = as_count(length, "The length")

    def add_free_dimension_override_by_denotation(self, denotation: str, length: int, /) -> None:
        self._dimensions["denotation", denotation.lower()] = as_count(length, "The length")

    def add_initializer(self, name: str, value: Any, /) -> NoReturn:
        raise UnsupportedError(
            f"The weight {name!r} cannot be replaced through the options. Replace it in the "
            "onnx.ModelProto, and pass that to InferenceSession."
        )

    def register_custom_ops_library(self, path: str, /) -> NoReturn:
        raise UnsupportedError(
            f"{path} holds operators for ONNX Runtime, which cannot run here. Add them with "
            "wgpu_runtime.register_op."
        )


@dataclass(slots=True, kw_only=True)
class RunOptions(Subset):
    """As in ONNX Runtime. `terminate` stops a run from starting, but not one that is under way."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    terminate: bool = False
    _config: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        _check_hint(key)
        self._config[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return _entry(self._config, key)


def _check_hint(key: str) -> None:
    if not str(key).startswith(_HINTS):
        raise UnsupportedError(
            f"The config entry {key!r} is not supported, and ignoring it might change results. "
            "Leave it out."
        )


def _entry(config: dict[str, str], key: str) -> str:
    if key not in config:
        raise _MissingEntryError(f"The options have no config entry {key!r}. Add it first.")
    return config[key]


class _MissingEntryError(InputError, RuntimeError):
    """Also a RuntimeError, by which ONNX Runtime's users learn that an entry is not set."""


def _is_foreign(options: Any, kind: type, argument: str) -> bool:
    """Whether `options` is onnxruntime's own version of `kind`. It does not import onnxruntime."""
    if isinstance(options, kind):
        return False
    for base in type(options).__mro__:
        if base.__name__ == kind.__name__ and base.__module__.startswith("onnxruntime"):
            return True
    raise InputError(f"{argument} is {options!r}, but it must be a {kind.__name__} or None.")


def worker_options(options: Any) -> dict[str, Any]:
    """The arguments of `Worker` for our SessionOptions or onnxruntime's."""
    if _is_foreign(options, SessionOptions, "sess_options"):
        warn(
            "onnxruntime's SessionOptions does not show the initializers, dimension overrides, "
            "operator libraries or config entries that were added to it, so any such are left "
            "out. Use wgpu_runtime.SessionOptions to have them honoured or refused."
        )
    if options.optimized_model_filepath:
        raise UnsupportedError(
            "optimized_model_filepath is not supported, since the optimised graph is not ONNX. "
            "Leave it empty."
        )
    try:
        level = GraphOptimizationLevel(int(options.graph_optimization_level))
    except (TypeError, ValueError):
        raise InputError(
            f"graph_optimization_level is {options.graph_optimization_level!r}, but it must be a "
            "member of GraphOptimizationLevel."
        ) from None
    try:
        host_fallback = str(options.get_session_config_entry(_NO_FALLBACK)) != "1"
    except RuntimeError:
        host_fallback = True
    return {
        "optimize": level != GraphOptimizationLevel.ORT_DISABLE_ALL,
        "host_fallback": host_fallback,
        "backend": "auto" if host_fallback else "gpu",
    }


def check_run_options(options: Any, has_replaceable_weights: bool) -> None:
    if _is_foreign(options, RunOptions, "run_options") and has_replaceable_weights:
        warn(
            "onnxruntime's RunOptions does not show its LoRA adapters, so any such are left out. "
            "Merge them into the model's weights, and use wgpu_runtime.RunOptions."
        )
    if options.terminate:
        raise InputError("The run did not start, since run_options.terminate is set. Clear it.")


def check_providers(providers: Any, options: Any) -> None:
    """Warn of the provider options that do more than tune ONNX Runtime."""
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
                keys += (repr(key) for key in given if not _is_provider_hint(key, given[key]))
            case _:
                raise InputError(
                    f"The provider {provider!r} must be a name or a (name, dict) pair, and its "
                    "options a dict."
                )
    if keys:
        warn(
            f"The provider options {', '.join(keys)} have no effect: the session runs on the "
            "default WebGPU device. WGPU_RUNTIME_ADAPTER chooses that."
        )


def _is_provider_hint(key: object, value: object) -> bool:
    return str(key).startswith(_PROVIDER_HINTS) or (key, str(value)) == ("device_id", "0")


def fix_dimension(
    overrides: Mapping[tuple[str, str], int], dim: onnx.TensorShapeProto.Dimension
) -> None:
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
