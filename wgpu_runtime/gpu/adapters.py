"""Lists the adapters, chooses one, and opens a wgpu device on it."""

import contextlib
import ctypes
import functools
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from wgpu_runtime.errors import DeviceError, InputError
from wgpu_runtime.gpu.lock import LOCK
from wgpu_runtime.gpu.target import ALIGNMENT, BASELINE_LIMITS, MAX_WORK, Target
from wgpu_runtime.gpu.tuning import Tuning

INSTALL_HINT = (
    "Install your GPU's Vulkan, Metal or D3D12 driver, or a software adapter: on Debian and "
    "Ubuntu, `apt-get install mesa-vulkan-drivers libvulkan1`."
)

_KINDS = {
    "DiscreteGPU": "discrete",
    "IntegratedGPU": "integrated",
    "Unknown": "unknown",
    "CPU": "software",
}
_OPTIONAL_FEATURES = ("shader-f16", "shader-f64", "shader-int64", "subgroup", "timestamp-query")
# Kernels index with 32-bit integers, so a larger binding would not help.
LARGEST_BINDING = (1 << 31) - ALIGNMENT
_LLVMPIPE_LOOP_ROUNDS = 65535
#: Small dispatches would leave part of a discrete GPU idle, and nothing resets a software adapter.
_MAX_WORK = {"discrete": 5 * MAX_WORK, "software": sys.maxsize}
_NEEDED_LIMITS = (
    "max-compute-invocations-per-workgroup",
    "max-compute-workgroup-size-x",
    "max-compute-workgroup-storage-size",
    "max-compute-workgroups-per-dimension",
    "max-storage-buffers-per-shader-stage",
    "min-storage-buffer-offset-alignment",
    "min-uniform-buffer-offset-alignment",
)


@dataclass(frozen=True)
class Adapter:
    index: int
    summary: str
    kind: str
    backend: str
    driver: str
    handle: Any

    @property
    def is_llvmpipe(self) -> bool:
        return "llvmpipe" in self.summary


@contextlib.contextmanager
def _runtime_folder() -> Iterator[None]:
    """Without XDG_RUNTIME_DIR, Mesa complains on stderr while it looks for a display."""
    if sys.platform != "linux" or "XDG_RUNTIME_DIR" in os.environ:
        yield
        return
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_RUNTIME_DIR"] = folder
        try:
            yield
        finally:
            del os.environ["XDG_RUNTIME_DIR"]


def _load_dxc() -> None:
    """wgpu takes DXC over FXC if it loads by name. This adds the folders that wgpu-py looks in."""
    from wgpu._coreutils import get_library_filename

    with contextlib.suppress(RuntimeError, OSError):
        ctypes.CDLL(get_library_filename("dxcompiler.dll"))


@functools.cache
def _enumerate() -> tuple[int, tuple[Adapter, ...]]:
    import wgpu

    if sys.platform == "win32":
        _load_dxc()
    with _runtime_folder():
        handles = wgpu.gpu.enumerate_adapters_sync()
    return os.getpid(), tuple(_describe(index, handle) for index, handle in enumerate(handles))


def _describe(index: int, handle: Any) -> Adapter:
    info = handle.info
    kind = _KINDS.get(info["adapter_type"], "unknown")
    return Adapter(index, handle.summary, kind, info["backend_type"], info["description"], handle)


def adapter_of(device: Any) -> Adapter:
    """The adapter of a user's wgpu device, which must have the limits that our kernels assume."""
    import wgpu

    if not isinstance(device, wgpu.GPUDevice):
        raise InputError(
            f"A wgpu.GPUDevice is needed, not {type(device).__name__}. Get one from "
            "adapter.request_device_sync(), or from your renderer."
        )
    if lack := _lacking_limit(device):
        raise DeviceError(
            f"The wgpu device has {lack}. Request it with WebGPU's default limits, or better ones."
        )
    return _describe(-1, device.adapter)


def _lacking_limit(owner: Any) -> str | None:
    for name in _NEEDED_LIMITS:
        has, needs = owner.limits[name], BASELINE_LIMITS[name]
        if has > needs if name.startswith("min-") else has < needs:
            return f"the limit {name} at {has}, and the kernels need {needs}"
    return None


def check_process(opened_in: int) -> None:
    if opened_in != LOCK.process:
        raise DeviceError(
            "The GPU was opened before this process was forked, and a fork cannot use it. "
            'Start processes with multiprocessing.get_context("spawn").'
        )


def list_adapters() -> tuple[Adapter, ...]:
    with LOCK:
        opened_in, adapters = _enumerate()
    check_process(opened_in)
    return adapters


class NoAdapterError(DeviceError):
    """The machine has no adapter at all."""


def choose_adapter(wanted: str | int | None) -> Adapter:
    adapters = list_adapters()
    if not adapters:
        error = NoAdapterError if wanted is None else DeviceError
        raise error(f"No WebGPU adapter was found. {INSTALL_HINT}")
    text = "" if wanted is None else str(wanted).strip().lower()
    if text == "software":
        matches = [adapter for adapter in adapters if adapter.kind == "software"]
    elif isinstance(wanted, int) or text in {str(adapter.index) for adapter in adapters}:
        matches = [adapter for adapter in adapters if str(adapter.index) == text]
    elif text.isdigit() and len(text) < 3:
        matches = []  # An index that is out of range must not match a digit of some name.
    else:
        matches = [adapter for adapter in adapters if text in adapter.summary.lower()]
    if not matches:
        listing = "".join(f"\n  {adapter.index}: {adapter.summary}" for adapter in adapters)
        raise DeviceError(
            f"No adapter matches {wanted!r}. Give an index or part of a summary:{listing}"
        )
    return min(matches, key=rank)


def rank(adapter: Adapter) -> tuple[int, bool]:
    """Lower is better."""
    return list(_KINDS.values()).index(adapter.kind), adapter.backend == "OpenGL"


def is_baseline(limits: str | None) -> bool:
    if limits not in (None, "baseline"):
        raise InputError(f'limits is {limits!r}, but it must be "baseline" or None.')
    return limits == "baseline"


def open_device(adapter: Adapter, baseline: bool) -> Any:
    """Its error is a clause that says why not."""
    if lack := _lacking_limit(adapter.handle):
        raise DeviceError(f"it has {lack}")
    # Immediates are Vulkan's push constants. On other back ends they are untried.
    wanted = [*_OPTIONAL_FEATURES, *["immediates"] * (adapter.backend == "Vulkan")]
    features = [] if baseline else [name for name in wanted if name in adapter.handle.features]
    try:
        return adapter.handle.request_device_sync(
            required_features=features, required_limits=BASELINE_LIMITS if baseline else {}
        )
    except Exception as error:
        raise DeviceError(" ".join(str(error).split())) from error


def describe_target(adapter: Adapter, device: Any, tuned: bool = True) -> Target:
    kernels = os.environ.get("WGPU_RUNTIME_KERNELS") or None
    if kernels not in (None, "software", "hardware"):
        raise InputError(f"WGPU_RUNTIME_KERNELS is {kernels!r}: use software or hardware.")
    software = kernels == "software" if kernels else adapter.kind == "software"
    # wgpu reports only a range of subgroup sizes. llvmpipe's is its vector width, in its name.
    llvmpipe = re.search(r"llvmpipe \(.*?(\d+) bits\)", adapter.summary)
    lanes = int(llvmpipe[1]) // 32 if llvmpipe and "subgroup" in device.features else 0
    max_buffer = min(device.limits["max-buffer-size"], 2 * LARGEST_BINDING)
    max_binding = min(device.limits["max-storage-buffer-binding-size"], LARGEST_BINDING)
    has_immediates = adapter.backend == "Vulkan" and "immediates" in device.features
    for_llvmpipe = bool(llvmpipe) and software
    wide_words = for_llvmpipe and "shader-int64" in device.features
    cpu_features = np.show_config("dicts").get("SIMD Extensions", {}).get("found", ())
    # Stored tunings name their setup without immediates, which change no choice of tile.
    options = ["software" if software else "hardware", *sorted({*device.features} - {"immediates"})]
    setup = f"{adapter.summary}; {adapter.driver}; {' '.join(options)}"
    return Target(
        tuning=Tuning.load(setup) if tuned else Tuning(setup),
        max_buffer=max_buffer // ALIGNMENT * ALIGNMENT,
        max_binding=min(max_binding, max_buffer) // ALIGNMENT * ALIGNMENT,
        workgroup_bytes=device.limits["max-compute-workgroup-storage-size"],
        immediate_bytes=min(device.limits["max-immediate-size"], ALIGNMENT) * has_immediates,
        software=software,
        subgroups="subgroup" in device.features,
        subgroup_size=lanes,
        exact_division=for_llvmpipe,
        native_halves=for_llvmpipe,
        float16="shader-f16" in device.features,
        fast_math=not for_llvmpipe,
        wide_words=wide_words,
        wide_products=wide_words and "AVX512_ICL" in cpu_features,
        float64={"shader-f64", "shader-int64"} <= set(device.features),
        max_loop_rounds=_LLVMPIPE_LOOP_ROUNDS if llvmpipe else None,
        max_work=_MAX_WORK.get(adapter.kind, MAX_WORK),
    )
