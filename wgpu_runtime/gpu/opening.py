"""Opens the adapter that was asked for, or the best one that opens."""

from wgpu_runtime.callers import warn
from wgpu_runtime.errors import DeviceError
from wgpu_runtime.gpu import adapters
from wgpu_runtime.gpu.adapters import Adapter
from wgpu_runtime.gpu.gpu import Gpu
from wgpu_runtime.gpu.lock import LOCK

_REMEDY = "Update the driver, or choose an adapter from `wgpu-runtime devices`."
_warned_of: set[int] = set()


def _open(adapter: Adapter, baseline: bool, tuned: bool) -> Gpu:
    with LOCK:
        return Gpu(adapter, adapters.open_device(adapter, baseline), tuned)


def open_gpu(wanted: str | int | None, baseline: bool, tuned: bool) -> Gpu:
    best, failures = adapters.choose_adapter(wanted), {}
    ranked = sorted(adapters.list_adapters(), key=adapters.rank) if wanted is None else [best]
    for adapter in ranked:
        try:
            gpu = _open(adapter, baseline, tuned)
        except DeviceError as error:
            failures[adapter.index] = f"{adapter.summary} could not be opened: {error}."
            continue
        if not _warned_of.issuperset(failures):
            _warned_of.update(failures)
            warn(" ".join([*failures.values(), f"Using {adapter.summary}.", _REMEDY]))
        return gpu
    raise DeviceError(" ".join([*failures.values(), _REMEDY]))


def why_closed(adapter: Adapter) -> str | None:
    """Tries it. None if it opens."""
    try:
        _open(adapter, baseline=False, tuned=False).dispose()
    except DeviceError as error:
        return str(error)
    return None
