"""Measures the two roofs of a device: how fast it copies, and how fast it multiplies matrices."""

import contextlib
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from wgpu_runtime.dtypes import FLOAT32, as_bytes
from wgpu_runtime.gpu import LOCK, MIB, Gpu
from wgpu_runtime.memory import Device, gpu_of
from wgpu_runtime.ops import Context, copy, multiply_by_weights
from wgpu_runtime.profiling.tuner import seconds_of

#: A problem grows until it takes this long, so that it fills a fast GPU and spares a slow one.
_LONG_ENOUGH = 0.01
_COPIED_BYTES = (16 * MIB, 64 * MIB, 256 * MIB)
_ORDERS = (256, 512, 1024, 2048, 4096)


class Rates(NamedTuple):
    """What this runtime's own kernels reach in float32, which is less than the chip's peak."""

    #: Bytes read plus bytes written.
    bytes_per_second: float
    flops_per_second: float


_measured = weakref.WeakKeyDictionary[Gpu, Rates]()


def measure_rates(device: Device) -> Rates:
    """Takes a second or two, once for each device. `device.stats` counts none of it."""
    gpu = gpu_of(device)
    if gpu not in _measured:
        sizes = [min(nbytes, gpu.target.max_span) for nbytes in _COPIED_BYTES]
        _measured[gpu] = Rates(_rate(gpu, _copy, sizes), _rate(gpu, _product, list(_ORDERS)))
    return _measured[gpu]


def _copy(ctx: Context, nbytes: int) -> int:
    copy(ctx, ctx.empty((nbytes // 4,), FLOAT32))
    return 2 * nbytes


def _product(ctx: Context, order: int) -> int:
    multiply_by_weights(ctx, order, order, order)
    return 2 * order**3


def _rate(gpu: Gpu, record: Callable[[Context, int], int], sizes: list[int]) -> float:
    """The rate at the last size that was tried: smaller ones may run from a cache."""
    # Some GPUs compress uniform data, and all save power on it.
    noise = as_bytes(np.random.default_rng(0).standard_normal(MIB, np.float32))
    for size in sizes:
        amount = record(ctx := Context(gpu.target), size)
        with contextlib.ExitStack() as stack:
            ranges = [stack.enter_context(gpu.scratch(x.data.nbytes)) for x in ctx.allocated]
            for place in ranges[:-1]:  # The last is the result.
                for start in range(0, place.nbytes, noise.size):
                    piece = noise[: place.nbytes - start]
                    gpu.write(place.part(start, piece.size), piece)
            with LOCK:
                launches = [(x, gpu.bind(x, ranges)) for x in ctx.dispatches]
            gpu.push([command for _, command in launches])  # Drivers compile at the first run.
            gpu.wait(gpu.fence())
            seconds = seconds_of(gpu, launches)
        if seconds > _LONG_ENOUGH:
            break
    return amount / seconds
