"""The public face of an open adapter."""

import os
import weakref
from collections.abc import Hashable
from importlib import import_module
from typing import TYPE_CHECKING, Any

from wgpu_runtime.errors import InputError
from wgpu_runtime.gpu import adapters
from wgpu_runtime.gpu.gpu import Gpu
from wgpu_runtime.gpu.lock import LOCK
from wgpu_runtime.memory.pool import Pool
from wgpu_runtime.memory.stats import LiveTensor, MemoryStats

if TYPE_CHECKING:
    from wgpu_runtime.memory.tensor import Tensor


class Device:
    """A GPU, or a software adapter standing in for one.

    With no `adapter` it takes a discrete GPU, else an integrated one, else a software adapter.
    `adapter` is "software", an index from `wgpu-runtime devices`, or part of an adapter's
    summary. `limits="baseline"` asks for WebGPU's default limits and no optional feature.
    """

    def __init__(self, adapter: str | int | None = None, limits: str | None = None) -> None:
        self._baseline = adapters.is_baseline(limits)
        self._gpu = Gpu(adapters.choose_adapter(adapter), self._baseline)
        self._pools: weakref.WeakSet[Pool] = weakref.WeakSet()
        #: For weights, and for tensors that no allocator owns.
        self._pool = self._new_pool(None)
        self._tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        #: Uploaded weights, shared by all workers. See execution/weights.py.
        self._weights: dict[Hashable, Any] = {}

    def _new_pool(self, budget_bytes: int | None) -> Pool:
        with LOCK:
            pool = Pool(self._gpu, budget_bytes)
            self._pools.add(pool)
            return pool

    @property
    def summary(self) -> str:
        """The adapter's name, kind and backend."""
        return self._gpu.adapter.summary

    @property
    def stats(self) -> MemoryStats:
        """All buffers of the device. `dispatches` counts every one since it was opened."""
        gpu = self._gpu
        with LOCK:
            pools = list(self._pools)
            for pool in pools:
                pool.reap()
            return MemoryStats(
                weight_bytes=sum(pool.active["weight"] for pool in pools),
                activation_bytes=sum(pool.active["activation"] for pool in pools),
                staging_bytes=sum(pool.active["staging"] for pool in pools) + gpu.uniforms.nbytes,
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
            tensors = [tensor for tensor in self._tensors.values() if tensor._lives_on(self)]
            return sorted((tensor._describe() for tensor in tensors), key=lambda t: -t.nbytes)

    def __repr__(self) -> str:
        return f"Device({self.summary!r}{', limits=' + repr('baseline') if self._baseline else ''})"

    def _repr_html_(self) -> str:
        return import_module("wgpu_runtime.widgets.reprs").device_html(self)


_default: Device | None = None


def default_device() -> Device:
    """The device used where none is named; see WGPU_RUNTIME_ADAPTER and WGPU_RUNTIME_LIMITS."""
    global _default
    with LOCK:
        if _default is None:
            _default = Device(
                os.environ.get("WGPU_RUNTIME_ADAPTER") or None,
                os.environ.get("WGPU_RUNTIME_LIMITS") or None,
            )
        return _default


def device_or_default(device: Device | None) -> Device:
    if device is not None and not isinstance(device, Device):
        raise InputError(
            f"device is {device!r}, not a Device. Open one with wgpu_runtime.Device({device!r})."
        )
    return device or default_device()
