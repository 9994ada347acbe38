"""The public face of an open adapter."""

import contextlib
import os
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn, Self

from wgpu_runtime.errors import InputError, NotPicklableError
from wgpu_runtime.gpu import LOCK, Gpu, adapters, open_gpu
from wgpu_runtime.memory.leak_report import LiveTensor, report_on
from wgpu_runtime.memory.pool import Pool
from wgpu_runtime.memory.stats import MemoryStats
from wgpu_runtime.seam import above

if TYPE_CHECKING:
    from wgpu_runtime.memory.tensor import Tensor


class Device:
    """A GPU, or a software adapter standing in for one.

    With no `adapter` it takes a discrete GPU, else an integrated one, else a software adapter.
    One that does not open is passed over with a warning, unless you named it.
    `adapter` is "software", an index from `wgpu-runtime devices`, or part of an adapter's
    summary. `limits="baseline"` asks for WebGPU's default limits and no optional feature.
    A context manager, with `dispose()`; dropping it and all that lives on it frees it too.
    """

    def __init__(self, adapter: str | int | None = None, limits: str | None = None) -> None:
        self._request(adapter, limits, tuned=True)

    @classmethod
    def _open(cls, adapter: str | int | None, limits: str | None, *, tuned: bool) -> Self:
        """Unless `tuned`, the device ignores the tuning cache."""
        device = cls.__new__(cls)
        device._request(adapter, limits, tuned)
        return device

    @classmethod
    def from_wgpu(cls, device: Any) -> Self:
        """Work on your `wgpu.GPUDevice`, with the limits and features it has. It stays yours."""
        made = cls.__new__(cls)
        made._start(Gpu(adapters.adapter_of(device), device), baseline=False)
        made._share()
        return made

    def _request(self, wanted: str | int | None, limits: str | None, tuned: bool) -> None:
        baseline = adapters.is_baseline(limits)
        self._start(open_gpu(wanted, baseline, tuned), baseline)

    def _start(self, gpu: Gpu, baseline: bool) -> None:
        self._baseline = baseline
        self._gpu = gpu
        self._pools: weakref.WeakSet[Pool] = weakref.WeakSet()
        #: For weights, and for tensors that no allocator owns.
        self._pool = self._new_pool(None)
        with LOCK:
            open_devices.add(self)

    def _new_pool(self, budget_bytes: int | None) -> Pool:
        with LOCK:
            pool = Pool(self, self._gpu, budget_bytes)
            self._pools.add(pool)
            return pool

    @property
    def summary(self) -> str:
        """The adapter's name, kind and backend."""
        return self._gpu.adapter.summary

    @property
    def wgpu_device(self) -> Any:
        """The `wgpu.GPUDevice`, for your own buffers, textures and passes."""
        return self._share()

    def _share(self) -> Any:
        with LOCK:
            handle = self._gpu.share()
            _shared[id(handle)] = self
            return handle

    @property
    def stats(self) -> MemoryStats:
        """All buffers of the device. `dispatches` counts every one since it was opened."""
        gpu = self._gpu
        with LOCK:
            pools = list(self._pools)
            for pool in pools:
                pool.reap()
            uniforms = 0 if gpu.lifetime.disposed else gpu.uniforms.nbytes
            return MemoryStats(
                weight_bytes=sum(pool.active["weight"] for pool in pools),
                activation_bytes=sum(pool.active["activation"] for pool in pools),
                staging_bytes=sum(pool.active["staging"] for pool in pools) + uniforms,
                cached_bytes=sum(pool.cached_bytes for pool in pools),
                total_bytes=gpu.allocated_bytes,
                peak_bytes=gpu.peak_bytes,
                buffers_created=gpu.buffers_created,
                pool_hits=gpu.buffers_reused,
                dispatches=gpu.dispatches,
            )

    def trim(self) -> None:
        """Free the idle buffers of every pool on this device."""
        with LOCK:
            for pool in list(self._pools):
                pool.trim()

    def live_tensors(self) -> list[LiveTensor]:
        """The leak report: tensors that user code was given and still holds, largest first."""
        with LOCK:
            return report_on([tensor for tensor in live_tensors() if tensor._lives_on(self)])

    def dispose(self) -> None:
        """Free all its memory, and invalidate its tensors, workers, allocators and readbacks.

        Safe to repeat. A wgpu device or buffer that you hold stays usable.
        """
        with LOCK:
            self._gpu.dispose()
            for pool in list(self._pools):
                pool.forget_all()
            for tensor in live_tensors():
                if tensor._lives_on(self):
                    tensor.data._release("Device.dispose()")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.dispose()

    def __reduce__(self) -> NoReturn:
        raise NotPicklableError(
            "A Device belongs to one process, so it cannot be pickled or copied. Open one where "
            "it is needed."
        )

    def __repr__(self) -> str:
        lifetime = self._gpu.lifetime
        state = ", disposed" if lifetime.disposed else ", lost" if lifetime.lost else ""
        limits = ", limits='baseline'" if self._baseline else ""
        return f"Device({self.summary!r}{limits}{state})"

    def _repr_html_(self) -> str:
        return above("widgets.reprs", "device_html")(self)


open_devices: weakref.WeakSet[Device] = weakref.WeakSet()
all_tensors: "set[weakref.ref[Tensor]]" = set()
_default: Device | None = None
#: By the id of its wgpu device, the Device that last shared that with the user.
_shared: weakref.WeakValueDictionary[int, Device] = weakref.WeakValueDictionary()


def live_tensors() -> "list[Tensor]":
    """Every tensor that something holds, on any device or on the host."""
    found = (reference() for reference in list(all_tensors))
    return [tensor for tensor in found if tensor is not None]


def usable_devices() -> list[Device]:
    with LOCK:
        return [device for device in open_devices if not device._gpu.is_gone]


def default_device() -> Device:
    """The device used where none is named; see WGPU_RUNTIME_ADAPTER and WGPU_RUNTIME_LIMITS.

    Once it is disposed of, or known to be lost, the next call opens a new one.
    """
    global _default
    with LOCK:
        _default = default_if_open() or Device(
            os.environ.get("WGPU_RUNTIME_ADAPTER") or None,
            os.environ.get("WGPU_RUNTIME_LIMITS") or None,
        )
        return _default


def default_if_open() -> Device | None:
    return None if _default is None or _default._gpu.is_gone else _default


@contextlib.contextmanager
def as_default(device: Device) -> Iterator[None]:
    global _default
    earlier, _default = _default, device
    try:
        yield
    finally:
        _default = earlier


def device_over(handle: Any, device: Device | None, what: str) -> Device:
    """The Device for `what`, an object that the wgpu device `handle` made."""
    if device is None:
        default = default_if_open()
        device = default if default and default._gpu.handle is handle else _shared.get(id(handle))
    if device is None or device_or_default(device)._gpu.handle is not handle:
        raise InputError(
            f"{what} belongs to another wgpu device. Make it on device.wgpu_device, or pass "
            "device=wgpu_runtime.Device.from_wgpu(your_wgpu_device)."
        )
    device._gpu.check()
    return device


def device_or_default(device: Device | None) -> Device:
    if device is not None and not isinstance(device, Device):
        raise InputError(
            f"device is {device!r}, not a Device. Open one with wgpu_runtime.Device({device!r})."
        )
    return device or default_device()
