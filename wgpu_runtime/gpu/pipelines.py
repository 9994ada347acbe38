"""One device's caches of pipelines and bind groups."""

import contextlib
import itertools
import os
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from cachetools import FIFOCache, LRUCache

from wgpu_runtime.errors import DeviceError
from wgpu_runtime.files import replacing
from wgpu_runtime.gpu import native
from wgpu_runtime.gpu.buffer import Buffer, Range
from wgpu_runtime.gpu.kernel import Dispatch, KernelKey, render
from wgpu_runtime.gpu.mappings import take_mapping
from wgpu_runtime.gpu.observers import notify, observers
from wgpu_runtime.gpu.target import ALIGNMENT, MAX_PARAM_BYTES, Target
from wgpu_runtime.sizes import round_up

_MAX_BIND_GROUPS = 8192
_MAX_USERS_PIPELINES = 256
_COMPUTE_STAGE = 4


class BindGroupLayout(NamedTuple):
    """The uniforms come first, each at the next aligned offset of the dispatch's block."""

    #: For each storage binding, whether it is read-only.
    read_only: tuple[bool, ...]
    uniform_sizes: tuple[int, ...] = (MAX_PARAM_BYTES,)
    #: The least size of each storage binding, if they are known.
    least_sizes: tuple[int, ...] = ()
    #: If not 0, these take the place of a uniform, whose binding number stays unused.
    immediate_bytes: int = 0

    @property
    def first_binding(self) -> int:
        return int(self.immediate_bytes > 0)


class Pipeline(NamedTuple):
    handle: Any
    layout: BindGroupLayout


_Key: TypeAlias = tuple[BindGroupLayout, tuple[Range, ...]]


class _BindGroups(FIFOCache[_Key, tuple[Any, frozenset[Buffer]]]):
    """Each buffer knows the keys that it is in, so that they can go when it does."""

    def __delitem__(self, key: _Key) -> None:
        super().__delitem__(key)
        for bound in key[1]:
            bound.buffer.bind_groups.discard(key)


def dump_shader(folder: Path, source: str) -> None:
    """Before it is compiled, so that the newest file is the one that crashed a driver."""
    with contextlib.suppress(OSError):  # `replacing` explains what is wrong.
        folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / f"{zlib.crc32(source.encode()):08x}.wgsl") as file:
        file.write(source.encode())


class Pipelines:
    """Shapes travel in uniforms, so both caches outlive a change of shape."""

    def __init__(self, device: Any, uniforms: Buffer, target: Target, is_llvmpipe: bool) -> None:
        self._device, self._is_llvmpipe = device, is_llvmpipe
        self._uniforms = uniforms
        self._target = target
        self.compiled: dict[KernelKey, Pipeline] = {}
        self._layouts: dict[BindGroupLayout, tuple[Any, Any]] = {}
        self._bind_groups = _BindGroups(_MAX_BIND_GROUPS)
        #: Users edit their kernels without end, so only the latest stay.
        self._users_pipelines = LRUCache[Hashable, Pipeline](_MAX_USERS_PIPELINES)
        #: The users' kernels that need no more warning, and how far a probe's long loop got.
        self.checked_for_loops: weakref.WeakSet[Any] = weakref.WeakSet()
        self.loop_rounds = 0
        self.pipelines_created = 0
        self.bind_groups_created = 0

    def pipeline(self, kernel: KernelKey) -> Pipeline:
        found = self.compiled.get(kernel)
        if found is None:
            found = self._compile(kernel, render(kernel, self._target))
        return found

    def missing(self, dispatches: Iterable[Dispatch]) -> list[KernelKey]:
        """Those of their built-in kernels that are not compiled yet."""
        kernels = dict.fromkeys(x.kernel for x in dispatches if type(x.kernel) is KernelKey)
        return [kernel for kernel in kernels if kernel not in self.compiled]

    def compile_in_parallel(self, kernels: Sequence[KernelKey], threads: int) -> None:
        """Call it under the lock. What fails is left for `pipeline` to compile, or to explain."""
        # Python starts no thread once it has begun to exit.
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(threads) as pool:
            for kernel in kernels:
                self._layout(self._layout_of(kernel))  # Or two threads might each make one.
                pool.submit(self._compile, kernel, render(kernel, self._target))

    def users_pipeline(self, key: Hashable, make: Callable[[], Pipeline]) -> Pipeline:
        found = self._users_pipelines.get(key)
        if found is None:
            found = self._users_pipelines[key] = make()
        return found

    def _layout_of(self, kernel: KernelKey) -> BindGroupLayout:
        access = dict(sorted((operand.binding, operand.read_only) for operand in kernel.operands))
        layout = BindGroupLayout((*access.values(), *[False] * kernel.reports_faults))
        if kernel.has_immediates(self._target):
            return layout._replace(uniform_sizes=(), immediate_bytes=self._target.immediate_bytes)
        return layout

    def _compile(self, kernel: KernelKey, source: str) -> Pipeline:
        if folder := os.environ.get("WGPU_RUNTIME_DUMP_SHADERS"):
            dump_shader(Path(folder, kernel.template), source)
        try:
            module = native.create_finite_shader(self._device, source)
            stage = {"module": module, "entry_point": "main"}
            self.compiled[kernel] = self.create(kernel.template, self._layout_of(kernel), stage)
            return self.compiled[kernel]
        except native.WgpuError as error:
            raise DeviceError(
                f"The kernel {kernel.template} did not compile on this adapter. Please report "
                f"it; another adapter may work.\n{error}"
            ) from error

    def create(self, label: str, layout: BindGroupLayout, stage: dict[str, Any]) -> Pipeline:
        whole = self._layout(layout)[1]
        handle = self._device.create_compute_pipeline(label=label, layout=whole, compute=stage)
        self.pipelines_created += 1
        if observers:
            notify("compiled")
        return Pipeline(handle, layout)

    def _layout(self, layout: BindGroupLayout) -> tuple[Any, Any]:
        if layout not in self._layouts:
            uniform = {"type": "uniform", "has_dynamic_offset": True}
            buffers = [uniform] * len(layout.uniform_sizes) + [
                {"type": "read-only-storage" if only else "storage", "min_binding_size": size}
                for only, size in itertools.zip_longest(layout.read_only, layout.least_sizes)
            ]
            group = self._device.create_bind_group_layout(
                entries=[
                    {"binding": index, "visibility": _COMPUTE_STAGE, "buffer": buffer}
                    for index, buffer in enumerate(buffers, layout.first_binding)
                ]
            )
            whole = self._device.create_pipeline_layout(
                bind_group_layouts=[group], immediate_size=layout.immediate_bytes
            )
            self._layouts[layout] = group, whole
        return self._layouts[layout]

    def bind_group(
        self, layout: BindGroupLayout, ranges: tuple[Range, ...]
    ) -> tuple[Any, frozenset[Buffer]]:
        """The bind group and its buffers. A range is bound as far as a binding reaches."""
        key = layout, ranges
        try:
            return self._bind_groups[key]
        except KeyError:
            pass
        if self._is_llvmpipe:
            take_mapping()
        uniforms, start, most = [], 0, self._target.max_binding
        for size in layout.uniform_sizes:
            uniforms.append(Range(self._uniforms, start, round_up(size, 16)))
            start += round_up(size, ALIGNMENT)
        resources = (
            {"buffer": buffer.handle, "offset": offset, "size": min(size, most)}
            for buffer, offset, size in (*uniforms, *ranges)
        )
        handle = self._device.create_bind_group(
            layout=self._layout(layout)[0],
            entries=[
                {"binding": index, "resource": x}
                for index, x in enumerate(resources, layout.first_binding)
            ],
        )
        self.bind_groups_created += 1
        found = self._bind_groups[key] = handle, frozenset(bound.buffer for bound in ranges)
        for buffer in found[1]:
            buffer.bind_groups.add(key)
        return found

    def forget(self, buffer: Buffer) -> None:
        for key in list(buffer.bind_groups):
            del self._bind_groups[key]
