"""ONNX Runtime's option objects, and what each option means here.

An option that only tunes ONNX Runtime's threads, arenas or logs has no effect. Any other is
honoured or refused.
"""

import enum
from dataclasses import dataclass, field
from typing import Any, NoReturn

from wgpu_runtime.callers import warn
from wgpu_runtime.errors import InputError, UnsupportedError
from wgpu_runtime.memory import as_count

_NO_FALLBACK = "session.disable_cpu_ep_fallback"
#: Prefixes of the config keys that only tune ONNX Runtime, and so can be ignored.
_HINTS = (
    "disable_synchronize_execution_providers",
    "gpu_graph_id",
    "memory.",
    "mlas.",
    "optimization.",
    "session.allow_released_opsets_only",
    "session.disable_aot_function_inlining",
    "session.disable_double_qdq_remover",
    "session.disable_prepacking",
    "session.disable_quant_qdq",
    "session.dynamic_block_base",
    "session.force_spinning_stop",
    "session.inter_op",
    "session.intra_op",
    "session.load_model_format",
    "session.qdqisint8allowed",
    "session.set_denormal_as_zero",  # WGSL lets every GPU do so.
    "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
    "session.x64quantprecision",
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


@dataclass(slots=True, kw_only=True)
class SessionOptions:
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
class RunOptions:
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
    if options.enable_profiling:
        raise UnsupportedError(
            "enable_profiling is not supported. For each layer's time, use "
            'Worker(model).trace(inputs) or "wgpu-runtime trace".'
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
